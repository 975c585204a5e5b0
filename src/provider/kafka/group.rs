//! A member's dealings with its group: rebalances and commits. Everything here blocks.

use std::{mem, sync::Arc, thread, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    ClientContext, Offset, TopicPartitionList,
    config::RDKafkaLogLevel,
    consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode as Code},
    types::RDKafkaRespErr,
};

use super::{
    cluster::{Quiet, failure},
    member::{Member, Share},
    topics::{self, Partition, Progress},
};
use crate::{
    error::{Result, quote},
    provider::remote::unconfirmed,
};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The id of a topic that librdkafka has not looked up yet.
const NO_ID: &str = "AAAAAAAAAAAAAAAAAAAAAA";

pub type GroupConsumer = BaseConsumer<Context>;

pub struct Context {
    member: Arc<Member>,
    /// Held over a commit, so that none is made for a partition that has been given up.
    committing: Mutex<()>,
}

impl Context {
    pub fn new(member: Arc<Member>) -> Self {
        Self { member, committing: Mutex::new(()) }
    }

    /// Commits the partitions' ends, unless the group has offsets. It is not joined for this.
    pub fn start_at_end(&self, consumer: &GroupConsumer, partitions: &[Partition]) -> Result<()> {
        let Member { cluster, topic, group, .. } = &*self.member;
        // First, so that they are no later than those of a rival whose commit is not seen.
        let ends = topics::offsets(cluster, topic, partitions, Offset::End)?;
        let skips = ends.iter().any(|&end| end > 0);
        let ends = partitions.iter().copied().zip(ends.into_iter().map(Offset::Offset));
        let ends = topics::list(topic, ends);
        topics::persist(cluster, || {
            if topics::committed(consumer, topic, partitions)?.iter().any(Option::is_some) {
                return Ok(());
            }
            self.send_commit(consumer, &ends)?;
            // Nothing in Kafka tells a group that it has forgotten from a new one.
            if skips {
                tracing::warn!(
                    group = group.as_deref(),
                    "a durable subscription starts at its topic's end; unless it is new, \
                     Kafka forgot it after offsets.retention.minutes and its backlog was skipped"
                );
            }
            Ok(())
        })
    }

    /// Commits whenever something has changed or somebody waits, until the member ends.
    pub fn keep_committing(&self, consumer: &GroupConsumer) {
        loop {
            let mut books = self.member.books.lock();
            if books.end.is_some() {
                return;
            }
            let changed = books.partitions.values().any(|share| share.ledger.is_uncommitted());
            if books.waiters.is_empty() && !changed {
                self.member.wake_committer.wait(&mut books);
            }
            drop(books);
            let committed = {
                let _committing = self.committing.lock();
                self.commit(consumer)
            };
            match committed {
                Ok(()) => {}
                Err(cause) if cause.reason().is_transient() => thread::sleep(RETRY_PAUSE),
                Err(cause) => self.member.end(cause),
            }
        }
    }

    /// Saves what has changed, and answers those who waited. After a failure they still wait.
    fn commit(&self, consumer: &GroupConsumer) -> Result<()> {
        let (mut books, mut changes) = (self.member.books.lock(), TopicPartitionList::new());
        let mut waiters = mem::take(&mut books.waiters);
        for (&partition, share) in &mut books.partitions {
            if let Some((offset, metadata)) = share.ledger.take_commit() {
                let mut entry = changes.add_partition(&self.member.topic, partition);
                // It refuses only a negative number.
                let _ = entry.set_offset(Offset::Offset(offset));
                if !metadata.is_empty() {
                    entry.set_metadata(metadata);
                }
            }
        }
        drop(books);
        if changes.count() > 0
            && let Err(cause) = self.send_commit(consumer, &changes)
        {
            let mut books = self.member.books.lock();
            books.partitions.values_mut().for_each(|share| share.ledger.handle_failed_commit());
            if books.end.is_none() {
                books.waiters.append(&mut waiters);
            }
            return Err(cause);
        }
        waiters.into_iter().for_each(|waiter| drop(waiter.send(Ok(()))));
        Ok(())
    }

    fn send_commit(&self, consumer: &GroupConsumer, offsets: &TopicPartitionList) -> Result<()> {
        let committed = consumer.commit(offsets, CommitMode::Sync);
        let topic = &self.member.topic;
        committed.map_err(|cause| failure(format_args!("commit in {}", quote(topic)), cause))
    }

    fn assign(&self, consumer: &GroupConsumer, partitions: &[Partition]) -> Result<()> {
        let Member { cluster, topic, books, .. } = &*self.member;
        books.lock().check()?;
        let progress = topics::progress(cluster, consumer, topic, partitions)?;
        self.adopt(consumer, progress)
    }

    /// Begins to read partitions, each from its lowest unsettled offset.
    pub fn adopt(&self, consumer: &GroupConsumer, partitions: Vec<Progress>) -> Result<()> {
        let starts = partitions.iter().map(|p| (p.partition, Offset::Offset(p.settled.floor())));
        let starts = topics::list(&self.member.topic, starts);
        // A pause outlasts a revocation.
        let adopted = consumer.resume(&starts.clone()).and(consumer.incremental_assign(&starts));
        adopted.map_err(|cause| failure("take over partitions", cause))?;
        let mut books = self.member.books.lock();
        let shares = partitions.into_iter().map(|p| (p.partition, Share::new(p.settled, p.end)));
        books.partitions.extend(shares);
        books.assigned = true;
        self.member.announce();
        Ok(())
    }

    fn revoke(&self, consumer: &GroupConsumer, partitions: &[Partition]) {
        let _committing = self.committing.lock();
        if !consumer.assignment_lost() && self.member.books.lock().end.is_none() {
            let _ = self.commit(consumer);
        }
        let mut books = self.member.books.lock();
        let late = unconfirmed("the group took a partition back first");
        books.waiters.drain(..).for_each(|waiter| drop(waiter.send(Err(late.clone()))));
        partitions.iter().for_each(|&partition| books.revoke(partition));
        books.assigned = false;
        books.linger();
        self.member.announce();
    }
}

impl ClientContext for Context {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        Quiet.log(level, facility, text);
        // librdkafka would go on at the old topic's offsets, and tells of this in no other way.
        if text.split_once(" changed id from ").is_some_and(|(_, id)| !id.starts_with(NO_ID)) {
            self.member.end(topics::deleted(&self.member.topic));
        }
    }

    fn error(&self, error: KafkaError, text: &str) {
        match error.rdkafka_error_code() {
            Some(Code::Authentication) => self.member.cluster.loss.handle_error(&error, text),
            _ => Quiet.error(error, text),
        }
    }
}

impl ConsumerContext for Context {
    /// librdkafka waits until it is told to assign or unassign, also by a member that has ended.
    fn rebalance(
        &self,
        consumer: &GroupConsumer,
        event: RDKafkaRespErr,
        of: &mut TopicPartitionList,
    ) {
        let partitions: Vec<_> = of.elements().iter().map(|entry| entry.partition()).collect();
        if event != RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS {
            self.revoke(consumer, &partitions);
            let _ = consumer.incremental_unassign(of);
        } else if let Err(cause) = self.assign(consumer, &partitions) {
            self.member.end(cause);
            let _ = consumer.incremental_assign(of);
        }
    }
}
