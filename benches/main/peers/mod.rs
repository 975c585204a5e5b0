//! The baselines, each in its own process.

mod artemis;
pub mod bare;
mod broker;
pub mod dapr;
#[cfg(feature = "kafka")]
mod kafka;
pub mod nats;
mod rabbitmq;
mod redis;

use std::{collections::VecDeque, time::Instant};

use anyhow::Result;
use url::Url;

pub use self::broker::{Broker, Kind};
use crate::{
    measure::{Amount, Latencies, Sample, measure},
    messages::Ids,
    process::patiently,
};

/// A new queue, and how a client uses it.
#[derive(Clone)]
pub struct Queue {
    pub name: String,
    /// How many messages are in flight.
    pub window: u32,
    /// Whether each message has an id in a header too.
    pub with_ids: bool,
}

/// A broker's own client library, on one durable queue.
trait Client: Sized {
    /// Connects, and creates the queue.
    async fn open(url: &Url, queue: Queue) -> Result<Self>;

    /// Sends in order. Returns when every message is confirmed.
    async fn send(&mut self, ids: Ids) -> Result<Latencies>;

    /// Subscribes and takes exactly `ids`. Returns when the broker has every acknowledgement.
    async fn receive(&mut self, ids: Ids) -> Result<Latencies>;
}

impl Broker {
    /// Measures sending `count` messages with the native client, and then receiving them.
    pub async fn measure_native(&self, queue: Queue, count: u64) -> Result<(Sample, Sample)> {
        match self.kind {
            Kind::Artemis => self.measure::<artemis::Artemis>(queue, count).await,
            #[cfg(feature = "kafka")]
            Kind::Kafka => self.measure::<kafka::Kafka>(queue, count).await,
            #[cfg(not(feature = "kafka"))]
            Kind::Kafka => anyhow::bail!("this build has no Kafka client"),
            Kind::Nats => self.measure::<nats::Nats>(queue, count).await,
            Kind::Postgres => anyhow::bail!("PostgreSQL is not a broker"),
            Kind::Rabbitmq => self.measure::<rabbitmq::RabbitMq>(queue, count).await,
            Kind::Redis => self.measure::<redis::Redis>(queue, count).await,
        }
    }

    async fn measure<C: Client>(&self, queue: Queue, count: u64) -> Result<(Sample, Sample)> {
        let mut client = patiently(C::open(&self.url, queue)).await?;
        // The first message waits for whatever the client and the broker set up lazily.
        client.send(0..1).await?;
        let end = count + 1;
        let sent = measure(&self.process, Amount::Messages(count), client.send(1..end)).await?;
        Ok((sent, measure(&self.process, Amount::Messages(end), client.receive(0..end)).await?))
    }
}

/// Keeps `window` sends unconfirmed. `send` returns the future of a confirmation.
async fn pipeline<C: Future<Output = Result<()>>>(
    mut ids: Ids,
    window: u32,
    mut send: impl AsyncFnMut(u64) -> Result<C>,
) -> Result<Latencies> {
    let (mut unconfirmed, mut latencies) = (VecDeque::new(), Vec::new());
    loop {
        for id in ids.by_ref().take(window as usize - unconfirmed.len()) {
            unconfirmed.push_back((Instant::now(), patiently(send(id)).await?));
        }
        let Some((sent, confirmation)) = unconfirmed.pop_front() else { return Ok(latencies) };
        patiently(confirmation).await?;
        latencies.push(sent.elapsed());
    }
}
