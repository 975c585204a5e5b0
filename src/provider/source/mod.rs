//! Origins that are not brokers, as providers that only receive.
//!
//! A [`Source`] opens a [`Tap`] on its origin, and [`provider`] does the rest: competing
//! subscriptions, credit, redelivery in order, and dead letters in the embedded broker. A
//! destination has one tap at a time, and has it only while it has a subscription.

mod adapter;
mod books;
mod checkpoint;
pub mod directory;
mod files;
mod flow;
pub mod framing;
pub mod heartbeat;
pub mod listener;
pub mod log;
#[cfg(feature = "postgres")]
pub mod outbox;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;

pub use self::{adapter::provider, checkpoint::check_format};
use super::{Credit, Page, Provider};
use crate::{
    body::Bodies,
    error::{Error, Reason, Result},
    message::{Destination, Message},
};

/// What the server gives a source.
#[derive(Clone)]
pub struct Site {
    /// The connection's name.
    pub name: String,
    /// The source's own place in the data directory. It may not exist yet.
    pub dir: PathBuf,
    /// The embedded broker, and its bodies.
    pub local: Arc<dyn Provider>,
    pub bodies: Arc<Bodies>,
}

/// One configured origin. It holds nothing open itself.
#[async_trait]
pub trait Source: Send + Sync + 'static {
    type Tap: Tap;

    /// The kind of source, such as `heartbeat`.
    const NAME: &'static str;
    /// Other servers may take its messages at the same time.
    const SHARED: bool = false;

    /// Refuses a queue's name that can never be opened.
    fn check(&self, _destination: &Destination) -> Result<()> {
        Ok(())
    }

    /// May be cancelled. Fail with [`Reason::BrokerUnavailable`]; the receiver tries again.
    async fn open(&self, destination: &Destination) -> Result<Self::Tap>;

    /// The unacknowledged messages, taken or not; `None` if only those that were read can be
    /// counted.
    async fn depth(&self, _destination: &Destination) -> Result<Option<u64>> {
        Ok(None)
    }

    /// As [`Provider::browse`].
    async fn browse(&self, _: &Destination, _token: &str, _: Credit) -> Result<Page> {
        Err(Reason::Unsupported.because(format!("a {} source cannot be browsed", Self::NAME)))
    }
}

/// An open origin. Any failure ends its subscriptions and closes it.
///
/// `wait` and `read` take turns. One `acknowledge` at a time runs beside them. Only `wait` is ever
/// cancelled.
#[async_trait]
pub trait Tap: Send + Sync + 'static {
    /// Tells the origin which message is acknowledged.
    type Receipt: Send + 'static;

    /// Messages that have been read and that nobody fetches go to [`take_back`](Self::take_back).
    const TAKES_BACK: bool = false;

    /// Waits until `read`, which last found nothing, may find something. Cancel-safe.
    async fn wait(&self) -> Result<()>;

    /// The next messages, in order and each once. Less than the credit means that there are no
    /// more now. Each needs an id and a send time, and a body of at most
    /// [`MAX_INLINE_BODY`](crate::message::MAX_INLINE_BODY).
    async fn read(&self, credit: Credit) -> Result<Vec<Item<Self::Receipt>>>;

    /// Makes acknowledgements durable. They come in any order, gathered during the last call.
    async fn acknowledge(&self, receipts: Vec<Self::Receipt>) -> Result<()>;

    /// Leaves messages to other servers. A later `read` may give them again. It takes turns with
    /// `read`.
    async fn take_back(&self, _unwanted: Vec<Item<Self::Receipt>>) -> Result<()> {
        Ok(())
    }

    /// Whether a one-shot run has nothing more to read. Once all is acknowledged too, its
    /// subscriptions end with [`Reason::Finished`].
    fn is_exhausted(&self) -> bool {
        false
    }

    /// The last call, after which the tap is dropped. An origin that cannot give `unsettled` again
    /// must keep them for its next tap.
    async fn close(&self, _unsettled: Vec<Item<Self::Receipt>>) {}
}

pub struct Item<R> {
    pub message: Message,
    /// What its next delivery carries: 1 if it has never been delivered, 0 if nobody can tell.
    pub delivery_count: u32,
    pub receipt: R,
}

/// Runs file operations off the runtime's threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(Error::shutting_down()))
}
