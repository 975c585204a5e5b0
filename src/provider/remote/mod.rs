//! What the providers of brokers on a network have in common.
//!
//! Such a provider implements [`Broker`], [`Session`], [`Sender`] and [`Reader`], each plain
//! sequential code for one live connection. [`Remote`] makes a [`Provider`](super::Provider) of
//! them: it reconnects, keeps calls in order, limits how long the broker may stay silent, and ends
//! everything that belonged to a lost connection.

mod lanes;
mod link;
pub mod names;
mod provider;
mod pump;
mod settings;
mod stock;
mod subscription;
pub mod text;
mod tls;

use std::{fmt::Display, sync::Arc, time::Duration};

use async_trait::async_trait;

pub use self::{
    provider::Remote,
    settings::{Credentials, Settings},
    stock::Refunds,
    tls::{Socket, TlsFiles},
};
use super::{
    Backlog, Capabilities, Credit, Depth, Page, Received, Settlement, SubscriptionSpec, Tag,
};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    message::{Destination, Message},
};

/// How long a broker may take over any one call.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(30);

/// The way to one broker.
#[async_trait]
pub trait Broker: Send + Sync + 'static {
    fn name(&self) -> &'static str;

    /// Known without the broker, which may be away.
    fn capabilities(&self) -> Capabilities;

    /// See [`Provider::header_bytes`](super::Provider::header_bytes).
    fn header_bytes(&self, message: &Message) -> usize {
        message.header_bytes()
    }

    /// Whether the broker counts a [returned](Settlement::Return) message as delivered. If so, this
    /// process takes its own returns off the counts that it sees.
    fn counts_returns(&self) -> bool;

    /// Whether browsing a backlog's first message is cheap, and leaves it as it was.
    fn peeks(&self) -> bool {
        false
    }

    /// Makes one attempt. It may be cancelled.
    async fn connect(&self) -> Result<Arc<dyn Session>>;
}

/// One connection, which is never repaired. See [`Provider`](super::Provider) for what the calls
/// of the same names mean. Any call may be cancelled.
#[async_trait]
pub trait Session: Send + Sync + 'static {
    /// Waits until the connection is lost, also in silence, and tells why.
    async fn lost(&self) -> Error;

    /// Why a connected broker takes no messages now, if it does not.
    fn health(&self) -> Result<()> {
        Ok(())
    }

    /// Prepares to send. A missing destination is created, or is [`missing`].
    async fn sender(&self, destination: &Destination) -> Result<Box<dyn Sender>>;

    async fn reader(&self, spec: &SubscriptionSpec) -> Result<Box<dyn Reader>>;

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()>;

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>>;

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>>;

    async fn backlog_depth(&self, backlog: &Backlog) -> Result<Option<u64>> {
        Ok(self.depth(&backlog.destination).await?.and_then(|depth| depth.of(backlog)))
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page>;

    async fn check_reach(&self, _backlog: &Backlog) -> Result<()> {
        Ok(())
    }

    /// `None` if the broker cannot purge by itself. A reader then takes the messages.
    async fn purge(&self, _backlog: &Backlog) -> Result<Option<u64>> {
        Ok(None)
    }

    /// Frees the connection, also a lost one.
    async fn close(&self);
}

/// Sends to one destination. It is replaced after any failure, and closed when idle.
#[async_trait]
pub trait Sender: Send + 'static {
    /// Set if the broker spends much on each send. Calls beyond this many wait, and go as one.
    fn most_under_way(&self) -> Option<usize> {
        None
    }

    /// Refuses a call before it can be joined with others.
    fn check(&self, _messages: &[Message]) -> Result<()> {
        Ok(())
    }

    /// Puts the messages on their way, behind all earlier ones, and does not wait for the broker's
    /// answer. An `Err` says that none of them left.
    async fn start(&mut self, messages: Vec<Message>) -> Result<Confirmation>;

    /// Whether it is known that the next send would fail, where a new sender's might not.
    fn is_spent(&self) -> bool {
        false
    }

    /// Called once its confirmations have ended.
    async fn close(self: Box<Self>) {}
}

/// Takes messages from one queue or subscription. One task makes all calls, and any error ends it.
/// Only [`arrivals`](Self::arrivals) is cancelled in the normal course.
#[async_trait]
pub trait Reader: Send + 'static {
    /// See [`Subscription::keep_order`](super::Subscription::keep_order).
    fn keep_order(&mut self) {}

    /// Lets the broker send up to `credit` from now on, in place of any earlier credit.
    async fn grant(&mut self, credit: Credit) -> Result<()>;

    /// Waits for what the broker sends under a grant, or for a failure. A broker that can only say
    /// "there may be something" answers with no messages, once a grant. Cancel-safe.
    async fn arrivals(&mut self) -> Result<Vec<Received>>;

    /// Takes what the broker has now, and so also what was given back before. It returns less than
    /// `credit` only if there is no more; what it returns beyond that is kept for the next fetch.
    async fn fetch(&mut self, credit: Credit) -> Result<Vec<Received>>;

    /// Takes all credit back, and returns what was already on its way.
    async fn rest(&mut self) -> Result<Vec<Received>>;

    /// Starts to settle held messages, at least one. The confirmation is polled beside later calls.
    async fn settle(&mut self, tags: Vec<Tag>, settlement: Settlement) -> Result<Confirmation>;

    /// Acknowledges and sends, all or nothing. Needs [`Capabilities::transactions`].
    async fn commit(
        &mut self,
        _tags: Vec<Tag>,
        _sends: Vec<(Destination, Message)>,
    ) -> Result<Confirmation> {
        Err(super::no_transactions())
    }

    /// Renews the broker's lease on held messages.
    async fn extend(&mut self, _tags: Vec<Tag>) -> Result<()> {
        Ok(())
    }

    /// Detaches. Unless a call has failed, the reader holds no message by now.
    async fn close(self: Box<Self>);
}

/// The broker could not be reached, and nothing happened.
pub fn unavailable(action: impl Display, cause: impl Display) -> Error {
    Reason::BrokerUnavailable.because(format!("cannot {action}: {cause}"))
}

/// A write left, and the broker's answer did not come.
pub fn unconfirmed(cause: impl Display) -> Error {
    Reason::OutcomeUnknown.because(format!("the broker did not confirm: {cause}; try again"))
}

/// The refusal of a destination that does not exist and may not be created.
pub fn missing(what: impl Display) -> Error {
    let message =
        format!("the broker has no {what}; create it there, or set create on the connection");
    Reason::NotFound.because(message).at("destination")
}

/// A confirmation that is already there.
pub fn answered(result: Result<()>) -> Confirmation {
    Box::pin(std::future::ready(result))
}

/// Gives up on a broker that stays silent.
async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(ANSWER_LIMIT, call).await.unwrap_or_else(|_| Err(silent()))
}

fn silent() -> Error {
    unavailable("reach the broker", format_args!("no answer in {ANSWER_LIMIT:?}"))
}
