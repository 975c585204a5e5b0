//! The queue under Dapr: the native client's kind, with components that keep its guarantees.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lapin::{
    ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
};
use tokio::time::sleep;

use super::{Receiver, daprd::Daprd};
use crate::{
    peers::{Broker, Client, Kind, Queue, nats::Nats, rabbitmq::RabbitMq},
    process::{PATIENCE, until},
};

/// For Dapr's last acknowledgements, which RabbitMQ shows to no other client.
const SETTLING: Duration = Duration::from_secs(1);

pub enum Backlog {
    Nats(Box<Nats>),
    RabbitMq(Box<RabbitMq>),
}

impl Backlog {
    pub async fn create(broker: &Broker, queue: &Queue) -> Result<Self> {
        match broker.kind {
            Kind::Nats => Ok(Self::Nats(Nats::open(&broker.url, queue.clone()).await?.into())),
            Kind::Rabbitmq => {
                let client = RabbitMq::open(&broker.url, queue.clone()).await?;
                // Dapr publishes to an exchange that is named like the topic.
                let (channel, name) = (&client.channel, || queue.name.as_str().into());
                let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
                let kind = ExchangeKind::Fanout;
                channel.exchange_declare(name(), kind, durable, Default::default()).await?;
                let options = Default::default();
                channel.queue_bind(name(), name(), "".into(), options, Default::default()).await?;
                Ok(Self::RabbitMq(client.into()))
            }
            other => bail!("the benchmark has no Dapr component for {other}"),
        }
    }

    /// The type of Dapr's component, and its settings.
    pub fn component(
        &self,
        broker: &Broker,
        queue: &Queue,
        receiver: Receiver,
    ) -> (&'static str, Vec<(&'static str, String)>) {
        let authority = broker.url.authority();
        let (concurrency, most_pending) = match receiver {
            Receiver::Batches => ("parallel", queue.window.into()),
            // More would only wait inside Dapr, and slow it.
            Receiver::Streams(count) => ("single", 4 * count),
        };
        let concurrency = ("concurrencyMode", concurrency.into());
        match self {
            Self::Nats(_) => (
                "pubsub.jetstream",
                vec![
                    ("natsURL", format!("nats://{authority}")),
                    ("streamName", queue.name.clone()),
                    ("durableName", "bench".into()),
                    ("queueGroupName", "bench".into()),
                    ("ackWait", format!("{PATIENCE:?}")),
                    ("maxAckPending", most_pending.to_string()),
                    concurrency,
                ],
            ),
            Self::RabbitMq(_) => (
                "pubsub.rabbitmq",
                vec![
                    ("connectionString", format!("amqp://{authority}")),
                    ("queueDeclareMode", "passive".into()),
                    ("durable", "true".into()),
                    ("deletedWhenUnused", "false".into()),
                    ("deliveryMode", "2".into()),
                    ("publisherConfirm", "true".into()),
                    ("requeueInFailure", "true".into()),
                    // Dapr takes 255 at most. With none, a quorum queue allows 2,000.
                    ("prefetchCount", "0".into()),
                    concurrency,
                ],
            ),
        }
    }

    /// Ends `daprd`, and fails unless it has acknowledged every message.
    pub async fn ensure_drained(&self, name: &str, daprd: Daprd) -> Result<()> {
        match self {
            Self::Nats(client) => {
                let depth = async || anyhow::Ok(client.stream.get_info().await?.state.messages);
                let emptied = until(async || Ok((depth().await? == 0).then_some(())));
                emptied.await.context("messages stay unacknowledged")
            }
            Self::RabbitMq(client) => {
                sleep(SETTLING).await;
                // What it still holds goes back into the queue.
                drop(daprd);
                let passive = QueueDeclareOptions { passive: true, ..Default::default() };
                let left = until(async || {
                    let asked =
                        client.channel.queue_declare(name.into(), passive, Default::default());
                    let queue = asked.await?;
                    Ok((queue.consumer_count() == 0).then(|| queue.message_count()))
                });
                let left = left.await?;
                ensure!(left == 0, "{left} messages were not acknowledged");
                Ok(())
            }
        }
    }
}
