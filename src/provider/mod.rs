//! What triggerd needs from a broker.
//!
//! A provider connects, sends, grants credit, settles, extends and browses, always in batches,
//! and declares its [`Capabilities`]. Prefetch, leases, expiry, retries, dead letters, large
//! bodies and resubscribing are written once above it.
//!
//! Methods that return a [`Confirmation`] start their work before they return, in call order, and
//! never block. The caller bounds how much is under way.
//!
//! For a broker on a network, implement the narrower traits of [`remote`] instead, and for an
//! origin that is no broker, those of [`source`].

#[cfg(feature = "amqp")]
pub mod amqp;
pub mod conformance;
pub mod embedded;
#[cfg(feature = "kafka")]
pub mod kafka;
#[cfg(feature = "nats")]
pub mod nats;
#[cfg(feature = "rabbitmq")]
pub mod rabbitmq;
#[cfg(feature = "redis")]
pub mod redis;
pub mod registry;
pub mod remote;
pub mod sift;
pub mod source;
mod types;

use std::sync::Arc;

use async_trait::async_trait;

pub use self::types::*;
use crate::{
    error::{Confirmation, Error, Reason, Result, quote},
    message::{Destination, Message},
    selector::Selector,
};

/// See [`Provider::header_bytes`].
pub const MAX_EXPANSION: usize = 6;

/// One broker. It reconnects by itself; meanwhile calls fail with
/// [`Reason::BrokerUnavailable`].
#[async_trait]
pub trait Provider: Send + Sync + 'static {
    /// The kind of broker, such as `embedded`.
    fn name(&self) -> &'static str;

    fn capabilities(&self) -> Capabilities;

    /// What a message takes of [`Capabilities::max_message_bytes`] besides its body. At most
    /// [`MAX_EXPANSION`] times what its headers add to its [weight](Message::weight).
    fn header_bytes(&self, message: &Message) -> usize {
        message.header_bytes()
    }

    /// Why the broker cannot take messages now, if it cannot.
    fn health(&self) -> Result<()>;

    /// Refuses a destination that can never be subscribed to.
    fn check_destination(&self, _destination: &Destination) -> Result<()> {
        Ok(())
    }

    /// Sends messages, which keep their order within and across calls. It confirms only what is
    /// durable. A message that may have arrived fails with [`Reason::OutcomeUnknown`], and mixed
    /// results are reported through [`Error::batch`](crate::error::Error::batch).
    fn send(&self, destination: &Destination, messages: Vec<Message>) -> Confirmation;

    /// Attaches to a queue or topic, creating what is missing. Messages sent to a topic after this
    /// returns reach the subscription. Subscriptions to one queue, or to one durable subscription,
    /// compete. A durable one that exists keeps its backlog and takes the new selector.
    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Subscription>>;

    /// Removes a durable subscription with its backlog, and ends what is attached to it. Removing
    /// one that does not exist succeeds.
    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()>;

    /// Up to `limit` destinations, in order, that sort after `after`.
    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>>;

    /// `None` if the broker does not know the destination.
    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>>;

    /// The unacknowledged messages of one backlog, whatever its selector; `None` if the broker does
    /// not know it. It is 0 only if discarding the backlog would lose nothing.
    async fn backlog_depth(&self, backlog: &Backlog) -> Result<Option<u64>> {
        Ok(self.depth(&backlog.destination).await?.and_then(|depth| depth.of(backlog)))
    }

    /// Shows unacknowledged messages from `token` on (from the first, if it is empty) and takes
    /// none. An unknown backlog is empty. Without [`Capabilities::selectors`] it may ignore the
    /// selector.
    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page>;

    /// Since when the backlog's oldest message has [waited](Message::waiting_since), whatever its
    /// selector; `None` if it is empty, or the broker cannot tell cheaply and without disturbing it.
    async fn oldest(&self, _backlog: &Backlog) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Removes the messages that no subscription holds, durably, and counts them.
    async fn purge(&self, backlog: &Backlog) -> Result<u64> {
        sift::take_all(self, backlog, |_| async { Ok(()) }).await
    }

    /// Asked once a subscription has drained a backlog. It fails if the broker kept messages from
    /// that subscription because it had given their part of the backlog to another process.
    async fn check_reach(&self, _backlog: &Backlog) -> Result<()> {
        Ok(())
    }

    /// Whether a stored message still carries a manifest of this body; `None` if the broker cannot
    /// tell. A message counts from its `send` until its acknowledgement is durable.
    async fn holds_body(&self, _body: &str) -> Result<Option<bool>> {
        Ok(None)
    }

    /// Finishes the writes under way and disconnects.
    async fn close(&self);
}

/// One attachment to a queue or topic.
///
/// It ends when it is closed or dropped, or when any of its calls fails. Its unsettled messages
/// then go back to the broker, and every later call fails, so a tag can never settle another
/// delivery. Settlements made before the end still take effect.
#[async_trait]
pub trait Subscription: Send + Sync + 'static {
    /// Says, before the first fetch, that order is worth reading ahead for.
    fn keep_order(&self) {}

    /// Lets the broker send up to `count` messages, and waits until [`fetch`](Self::fetch) may
    /// find one. With 0 it takes the credit back and returns only when the subscription fails.
    /// Cancel-safe.
    async fn wait(&self, count: usize) -> Result<()>;

    /// Takes what the broker has now, highest priority first and then in order. The answer is empty
    /// only if no confirmed message is available. One call runs at a time.
    async fn fetch(&self, credit: Credit) -> Result<Vec<Received>>;

    /// Tells the broker that messages are reaching a client or service, so that their next
    /// delivery counts one more, also after a crash. Brokers that count at fetch do nothing.
    fn count_delivery(&self, _tags: Vec<Tag>) -> Confirmation {
        Box::pin(async { Ok(()) })
    }

    /// Confirms once these settlements, and all earlier ones, are durable. `tags` may be empty.
    /// Giving back also gives back what the subscription has read ahead.
    fn settle(&self, tags: Vec<Tag>, settlement: Settlement) -> Confirmation;

    /// Acknowledges and sends, all or nothing. Needs [`Capabilities::transactions`].
    fn commit(&self, _tags: Vec<Tag>, _sends: Vec<(Destination, Message)>) -> Confirmation {
        Box::pin(async { Err(no_transactions()) })
    }

    /// Renews the broker's lease. Called only with a [`Capabilities::lease`].
    async fn extend(&self, _tags: Vec<Tag>) -> Result<()> {
        Ok(())
    }

    /// Reads unsettled messages again, in the order given. Needs [`Capabilities::rereads`].
    async fn reread(&self, _tags: Vec<Tag>) -> Result<Vec<Message>> {
        Err(Reason::Unsupported.because("this broker cannot read a held message again"))
    }

    /// Ends the subscription, and returns once its unsettled messages are back with the broker.
    async fn close(&self);
}

/// The refusal of a provider that is [`Capabilities::send_only`].
pub fn only_sends() -> Error {
    let message = "this connection only sends; ask the server on its far side";
    Reason::Unsupported.because(message).at("connection")
}

/// The refusal of a provider that is [`Capabilities::receive_only`].
pub fn only_receives(connection: &str) -> Error {
    let name = quote(connection);
    let message = format!("the connection {name} is a source and takes no sends; name a broker's");
    Reason::Unsupported.because(message).at("connection")
}

fn no_transactions() -> Error {
    Reason::Unsupported.because("this broker has no transactions")
}

/// Whether `message` passes an optional selector.
pub fn selects(selector: Option<&Selector>, message: &Message) -> bool {
    selector.is_none_or(|selector| selector.matches(message))
}
