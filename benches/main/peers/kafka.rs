//! A Kafka topic and a consumer group, through rdkafka.

use anyhow::{Context, Result};
use rdkafka::{
    ClientConfig, Message,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    consumer::{CommitMode, Consumer, StreamConsumer},
    message::{Header, OwnedHeaders},
    producer::{FutureProducer, FutureRecord},
};
use url::Url;

use super::{Client, Queue, pipeline};
use crate::{
    measure::Latencies,
    messages::{Ids, Tally, body, message_id},
    process::next,
};

const BROKER_DEFAULT: i32 = -1;

pub struct Kafka {
    queue: Queue,
    producer: FutureProducer,
    /// Kept here, so that leaving the group is not timed.
    consumer: StreamConsumer,
}

impl Client for Kafka {
    async fn open(url: &Url, queue: Queue) -> Result<Self> {
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &url[url::Position::BeforeHost..url::Position::AfterPort])
            .set("security.protocol", "sasl_plaintext")
            .set("sasl.mechanism", "PLAIN")
            .set("sasl.username", url.username())
            .set("sasl.password", url.password().unwrap_or_default());
        let admin: AdminClient<DefaultClientContext> = config.create()?;
        let topic = NewTopic::new(&queue.name, 1, TopicReplication::Fixed(BROKER_DEFAULT));
        for created in admin.create_topics([&topic], &AdminOptions::new()).await? {
            created.map_err(|(_, code)| code).context("cannot create the topic")?;
        }
        let producer = config
            .clone()
            .set("acks", "all")
            .set("enable.idempotence", "true")
            // With the default of 5, a full window would wait for messages that cannot come.
            .set("linger.ms", "1")
            .create()?;
        let consumer = config
            .set("group.id", &queue.name)
            .set("auto.offset.reset", "earliest")
            .set("enable.auto.commit", "false")
            .set("queued.min.messages", queue.window.to_string())
            // The default pauses for a second whenever that many wait.
            .set("fetch.queue.backoff.ms", "1")
            .create()?;
        Ok(Self { queue, producer, consumer })
    }

    async fn send(&mut self, ids: Ids) -> Result<Latencies> {
        pipeline(ids, self.queue.window, async |id| {
            let body = body(id);
            let mut record = FutureRecord::<(), [u8]>::to(&self.queue.name).payload(&body);
            if self.queue.with_ids {
                let header = Header { key: "id", value: Some(&message_id(id)) };
                record = record.headers(OwnedHeaders::new_with_capacity(1).insert(header));
            }
            let delivery = self.producer.send_result(record).map_err(|(cause, _)| cause)?;
            Ok(async { Ok(delivery.await?.map(drop).map_err(|(cause, _)| cause)?) })
        })
        .await
    }

    async fn receive(&mut self, ids: Ids) -> Result<Latencies> {
        self.consumer.subscribe(&[&self.queue.name])?;
        let (mut messages, mut tally) =
            (self.consumer.stream(), Tally::new(ids, self.queue.window));
        // A commit covers all before it in the one partition, so two a window are enough.
        let commit_every = u64::from(self.queue.window / 2);
        while tally.missing() > 0 {
            let message = next(&mut messages).await.with_context(|| tally.progress())?;
            tally.tick(message.payload().unwrap_or_default())?;
            if tally.missing().is_multiple_of(commit_every) {
                let mode = if tally.missing() == 0 { CommitMode::Sync } else { CommitMode::Async };
                self.consumer.commit_message(&message, mode)?;
            }
        }
        tally.finish()
    }
}
