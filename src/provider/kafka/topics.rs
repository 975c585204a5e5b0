//! Finding and creating topics, and asking for their offsets.

use std::{
    ops::Range,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    admin::{AdminClient, AdminOptions, NewTopic, TopicReplication},
    client::Client,
    consumer::{BaseConsumer, Consumer, ConsumerContext},
    error::{KafkaResult, RDKafkaErrorCode as Code},
    producer::Producer,
};

use super::{
    cluster::{CALL_LIMIT, Cluster, Owned, Quiet, answer_of, create, failure},
    config::REPLY_TOPIC,
    settled::Settled,
};
use crate::{
    error::{Error, Reason, Result, quote},
    provider::remote::{missing, unavailable},
};

const REPLY_RETENTION_MS: &str = "600000";
const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub type Partition = i32;

/// Which client is about to use a topic. Asking through it also corrects its cache.
#[derive(Clone, Copy)]
pub enum Use {
    Sending,
    Reading,
}

/// What a group has done with a partition.
pub struct Progress {
    pub partition: Partition,
    pub settled: Settled,
    /// Where the partition ends.
    pub end: i64,
    /// Whether the group has committed an offset.
    pub known: bool,
}

/// Creates the topic if it is missing and may be created, and returns its partitions.
pub async fn ensure(cluster: &Arc<Cluster>, topic: &str, by: Use) -> Result<Vec<Partition>> {
    let name = topic.to_owned();
    if let Some(found) = cluster.run(move |cluster| partitions(cluster, &name, by)).await? {
        return Ok(found);
    }
    let replicas = TopicReplication::Fixed(-1);
    let new = match topic {
        REPLY_TOPIC => NewTopic::new(topic, 1, replicas)
            .set("retention.ms", REPLY_RETENTION_MS)
            .set("segment.ms", REPLY_RETENTION_MS),
        _ if cluster.config.create => NewTopic::new(topic, cluster.config.partitions, replicas),
        _ => return Err(missing(format_args!("topic {}", quote(topic)))),
    };
    let action = format!("create the topic {}", quote(topic));
    let admin = admin(cluster).await?;
    let created = admin.create_topics([&new], &admin_options());
    match created.await.map_err(|cause| failure(&action, cause))?.pop() {
        Some(Err((_, code))) if code != Code::TopicAlreadyExists => {
            return Err(answer_of(action, code));
        }
        _ => {}
    }
    let name = topic.to_owned();
    let unseen = move || unavailable(&action, "the brokers do not show it yet");
    cluster
        .run(move |cluster| {
            persist(cluster, || partitions(cluster, &name, by)?.ok_or_else(&unseen))
        })
        .await
}

pub async fn admin(cluster: &Arc<Cluster>) -> Result<Owned<AdminClient<Quiet>>> {
    cluster.run(|cluster| Ok(cluster.own(create(cluster.config.plain(), Quiet)?))).await
}

pub fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(CALL_LIMIT)).operation_timeout(Some(CALL_LIMIT))
}

/// Blocks. `None` if there is no such topic.
pub fn partitions(cluster: &Cluster, topic: &str, by: Use) -> Result<Option<Vec<Partition>>> {
    persist(cluster, || {
        let clients = cluster.clients()?;
        match by {
            Use::Sending => look_up(clients.producer.client(), topic),
            Use::Reading => look_up(clients.inspector.client(), topic),
        }
    })
}

/// Blocks. A consumer that is assigned a topic it has not heard of can take a second to start.
pub fn introduce(consumer: &BaseConsumer<impl ConsumerContext>, topic: &str) -> Result<()> {
    look_up(consumer.client(), topic).map(drop)
}

fn look_up(client: &Client<impl ClientContext>, topic: &str) -> Result<Option<Vec<Partition>>> {
    let action = || format!("look up the topic {}", quote(topic));
    let metadata = client.fetch_metadata(Some(topic), CALL_LIMIT);
    let metadata = metadata.map_err(|cause| failure(action(), cause))?;
    let Some(found) = metadata.topics().first() else { return Ok(None) };
    match found.error().map(Code::from) {
        None => Ok(Some((0..).take(found.partitions().len()).collect())),
        Some(Code::UnknownTopicOrPartition) => Ok(None),
        Some(code) => Err(answer_of(action(), code)),
    }
}

/// Blocks. Where each partition starts or ends. An open transaction counts as the end.
pub fn offsets(cluster: &Cluster, topic: &str, of: &[Partition], at: Offset) -> Result<Vec<i64>> {
    if of.is_empty() {
        return Ok(Vec::new());
    }
    let action = || format!("read the offsets of the topic {}", quote(topic));
    persist(cluster, || {
        let ask = list(topic, of.iter().map(|&partition| (partition, at)));
        let found = cluster.clients()?.inspector.offsets_for_times(ask, CALL_LIMIT);
        match found.and_then(|found| numbers(&found)) {
            Ok(Some(found)) => Ok(found),
            _ if partitions(cluster, topic, Use::Reading)?.is_none() => Err(deleted(topic)),
            Ok(None) => Err(unavailable(action(), "a partition has no leader")),
            Err(cause) => match failure(action(), cause) {
                // A new partition's leader may not have heard of it yet.
                early if early.reason() == Reason::NotFound => Err(unavailable(action(), early)),
                cause => Err(cause),
            },
        }
    })
}

fn numbers(list: &TopicPartitionList) -> KafkaResult<Option<Vec<i64>>> {
    let all = list.elements();
    all.iter().try_for_each(|entry| entry.error())?;
    Ok(all.iter().map(|entry| number(entry.offset())).collect())
}

pub fn number(offset: Offset) -> Option<i64> {
    offset.to_raw().filter(|&raw| raw >= 0)
}

/// Blocks. What the consumer's group has committed for each partition, with its metadata.
pub fn committed(
    consumer: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    of: &[Partition],
) -> Result<Vec<Option<(i64, String)>>> {
    if of.is_empty() {
        return Ok(Vec::new());
    }
    let failed = |cause| failure(format_args!("read a group's offsets in {}", quote(topic)), cause);
    let ask = list(topic, of.iter().map(|&partition| (partition, Offset::Invalid)));
    let found = consumer.committed_offsets(ask, CALL_LIMIT).map_err(failed)?;
    let entries = found.elements().into_iter().map(|entry| {
        entry.error().map_err(failed)?;
        Ok(number(entry.offset()).map(|offset| (offset, entry.metadata().to_owned())))
    });
    entries.collect()
}

/// Blocks. Without a commit, the consumer's group has everything before it.
pub fn progress(
    cluster: &Cluster,
    consumer: &BaseConsumer<impl ConsumerContext>,
    topic: &str,
    of: &[Partition],
) -> Result<Vec<Progress>> {
    // First, so that no commit can be ahead of the ends.
    let commits = persist(cluster, || committed(consumer, topic, of))?;
    let starts = offsets(cluster, topic, of, Offset::Beginning)?;
    let ends = offsets(cluster, topic, of, Offset::End)?;
    let stored = starts.into_iter().zip(ends).map(|(start, end)| Range { start, end });
    let all = of.iter().zip(commits).zip(stored).map(|((&partition, commit), stored)| Progress {
        partition,
        known: commit.is_some(),
        end: stored.end,
        settled: Settled::restore(commit, stored),
    });
    Ok(all.collect())
}

pub fn list(topic: &str, at: impl IntoIterator<Item = (Partition, Offset)>) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (partition, offset) in at {
        // It refuses only a negative number, and then leaves the offset invalid.
        let _ = list.add_partition(topic, partition).set_offset(offset);
    }
    list
}

pub fn deleted(topic: &str) -> Error {
    Reason::NotFound.because(format!("the topic {} was deleted", quote(topic)))
}

/// Blocks. Rides out the moments in which a partition or group has no leader.
pub fn persist<T>(cluster: &Cluster, mut call: impl FnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + CALL_LIMIT;
    loop {
        cluster.check()?;
        match call() {
            Err(cause) if cause.reason().is_transient() && Instant::now() < deadline => {
                thread::sleep(RETRY_PAUSE);
            }
            done => return done,
        }
    }
}
