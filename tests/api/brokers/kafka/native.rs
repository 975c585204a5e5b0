//! What a program with rdkafka alone does.

use rdkafka::{
    ClientConfig, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewPartitions, NewTopic, TopicReplication},
    client::DefaultClientContext,
    consumer::{BaseConsumer, CommitMode, Consumer},
    message::OwnedMessage,
    producer::{FutureProducer, FutureRecord},
};
use triggerd::provider::remote::Settings;

use super::{PATIENCE, until};

pub struct Native {
    config: ClientConfig,
    admin: AdminClient<DefaultClientContext>,
}

pub type Record<'a> = FutureRecord<'a, [u8], [u8]>;

fn at(topic: &str, partition: i32, offset: Offset) -> TopicPartitionList {
    [(topic.to_owned(), partition, offset)].into_iter().collect()
}

pub async fn produce(producer: &FutureProducer, record: Record<'_>) {
    producer.send(record, PATIENCE).await.unwrap();
}

impl Native {
    pub fn new(settings: &Settings) -> Self {
        let (credentials, mut config) = (settings.credentials().unwrap(), ClientConfig::new());
        config
            .set("bootstrap.servers", format!("127.0.0.1:{}", settings.url.port().unwrap()))
            .set("security.protocol", "sasl_plaintext")
            .set("sasl.mechanism", "PLAIN")
            .set("sasl.username", credentials.username)
            .set("sasl.password", credentials.password);
        Self { admin: config.create().unwrap(), config }
    }

    pub fn producer(&self, settings: &[(&str, &str)]) -> FutureProducer {
        let mut config = self.config.clone();
        config.set("linger.ms", "0");
        config.extend(settings.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())));
        config.create().unwrap()
    }

    fn consumer(&self, group: &str) -> BaseConsumer {
        let mut config = self.config.clone();
        config.set("group.id", group).set("enable.auto.commit", "false").create().unwrap()
    }

    /// Each topic with its number of partitions.
    pub fn topics(&self) -> Vec<(String, usize)> {
        let all = self.admin.inner().fetch_metadata(None, PATIENCE).unwrap();
        all.topics().iter().map(|topic| (topic.name().into(), topic.partitions().len())).collect()
    }

    pub fn partitions(&self, topic: &str) -> Option<usize> {
        self.topics().into_iter().find(|(name, _)| name == topic).map(|(_, count)| count)
    }

    pub async fn create(&self, topic: &str, partitions: usize, settings: &[(&str, &str)]) {
        let mut new = NewTopic::new(topic, partitions as i32, TopicReplication::Fixed(1));
        new.config = settings.to_vec();
        let created = self.admin.create_topics([&new], &AdminOptions::new()).await;
        created.unwrap().remove(0).unwrap();
        until(async || self.partitions(topic) == Some(partitions)).await;
    }

    pub async fn widen(&self, topic: &str, partitions: usize) {
        let more = NewPartitions::new(topic, partitions);
        let widened = self.admin.create_partitions([&more], &AdminOptions::new()).await;
        widened.unwrap().remove(0).unwrap();
        until(async || self.partitions(topic) == Some(partitions)).await;
    }

    pub async fn delete(&self, topic: &str) {
        self.admin.delete_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        until(async || self.partitions(topic).is_none()).await;
    }

    /// As retention does.
    pub async fn delete_below(&self, topic: &str, offset: i64) {
        let limit = at(topic, 0, Offset::Offset(offset));
        self.admin.delete_records(&limit, &AdminOptions::new()).await.unwrap();
    }

    /// Gives each partition records with the bodies `partition/offset`.
    pub async fn fill(&self, topic: &str, partitions: i32, count: usize) {
        let producer = self.producer(&[]);
        for (partition, offset) in (0..partitions).flat_map(|p| (0..count).map(move |n| (p, n))) {
            let body = format!("{partition}/{offset}");
            produce(&producer, Record::to(topic).partition(partition).payload(body.as_bytes()))
                .await;
        }
    }

    pub fn first_record(&self, topic: &str, partition: i32) -> OwnedMessage {
        let consumer = self.consumer("native");
        consumer.assign(&at(topic, partition, Offset::Beginning)).unwrap();
        consumer.poll(PATIENCE).unwrap().unwrap().detach()
    }

    pub fn commit(&self, group: &str, topic: &str, partition: i32, offset: i64) {
        let offsets = at(topic, partition, Offset::Offset(offset));
        self.consumer(group).commit(&offsets, CommitMode::Sync).unwrap();
    }

    pub fn committed(&self, group: &str, topic: &str, partition: i32) -> i64 {
        let asked = at(topic, partition, Offset::Invalid);
        let found = self.consumer(group).committed_offsets(asked, PATIENCE).unwrap();
        found.elements()[0].offset().to_raw().unwrap()
    }
}
