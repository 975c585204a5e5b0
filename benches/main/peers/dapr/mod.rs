//! Dapr's sidecar in front of a real broker.

mod backlog;
mod callback;
mod daprd;
mod send;
mod streams;
mod wire;

use std::{fmt, path::Path};

use anyhow::Result;

pub use self::daprd::version;
use self::{
    backlog::Backlog,
    wire::{Metadata, Subscription},
};
use super::{Broker, Queue};
use crate::{Options, measure::Sample, process::patiently};

/// What decides Dapr's speed.
#[derive(Clone, Copy)]
pub struct Settings {
    /// How many components share the sending. On RabbitMQ, each has one message in flight.
    pub senders: u64,
    pub receiver: Receiver,
    /// By what percentage Go lets the heap grow between collections.
    pub gogc: u32,
}

#[derive(Clone, Copy)]
pub enum Receiver {
    /// The bulk callback, with `concurrencyMode: parallel`. On JetStream that mode acknowledges a
    /// message before the application has it.
    Batches,
    /// This many streaming subscriptions, with `concurrencyMode: single`.
    Streams(u64),
}

impl fmt::Display for Receiver {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batches => formatter.write_str("bulk callback"),
            Self::Streams(count) => write!(formatter, "{count} streams"),
        }
    }
}

/// The filling and draining of one queue.
struct Run<'a> {
    options: &'a Options,
    program: &'a Path,
    broker: &'a Broker,
    queue: Queue,
    backlog: Backlog,
    settings: Settings,
}

impl Run<'_> {
    /// For a publish or a subscription. A CloudEvents envelope would slow both.
    fn metadata(&self) -> Metadata {
        [("rawPayload".into(), "true".into()), ("queueName".into(), self.queue.name.clone())].into()
    }

    fn subscription(&self, component: String) -> Subscription {
        let topic = self.queue.name.clone();
        Subscription { component, topic, metadata: self.metadata(), bulk: None }
    }
}

impl Broker {
    /// Measures sending `count` messages and then receiving them, each through a new `daprd`.
    ///
    /// The clock stops at the last delivery, which spares Dapr its last acknowledgements.
    pub async fn measure_dapr(
        &self,
        options: &Options,
        program: &Path,
        settings: Settings,
        queue: Queue,
        count: u64,
    ) -> Result<(Sample, Sample)> {
        let backlog = patiently(Backlog::create(self, &queue)).await?;
        let run = Run { options, program, broker: self, queue, backlog, settings };
        let (sent, ids) = (run.measure_send(count).await?, 0..count + 1);
        let received = match settings.receiver {
            Receiver::Batches => run.measure_callback(ids).await?,
            Receiver::Streams(streams) => run.measure_streams(streams, ids).await?,
        };
        Ok((sent, received))
    }
}
