//! The thread that reads a member's partitions into its books. Everything here blocks.

use std::{
    convert::Infallible,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rdkafka::{
    Message as _, Offset,
    config::RDKafkaLogLevel,
    consumer::Consumer,
    error::{KafkaError, RDKafkaErrorCode as Code},
};

use super::{
    cluster::{CALL_LIMIT, create, failure, refusal},
    group::{Context, GroupConsumer},
    member::{Books, Member},
    record,
    settled::Settled,
    topics::{self, Partition, Progress, Use},
};
use crate::{
    error::{Result, quote},
    provider::remote::unavailable,
};

/// What is read ahead of the subscriptions, besides librdkafka's own buffer.
const READY_BYTES: usize = 2 << 20;
const BATCH: usize = 256;
/// How soon a waiting thread notices a seek or an end.
const TICK: Duration = Duration::from_millis(100);
/// A pause throws away what librdkafka has fetched, so for this long its full buffer must do.
const PAUSE_AFTER: Duration = Duration::from_secs(1);
/// How often a plain subscription looks for new partitions.
const SURVEY_EVERY: Duration = Duration::from_secs(5);
/// librdkafka assigns nothing without a group's name. This one is never joined.
const NO_GROUP: &str = "triggerd";

struct Poller<'a> {
    member: &'a Member,
    consumer: &'a GroupConsumer,
}

pub fn run(member: &Arc<Member>, partitions: &[Partition], from_end: bool) {
    let _gone = member.gone.drop_guard_ref();
    let mut config = member.cluster.config.consumer(member.group.as_deref().unwrap_or(NO_GROUP));
    // The context learns from this log that a topic was replaced.
    config.set("debug", "metadata").set_log_level(RDKafkaLogLevel::Debug);
    let consumer: GroupConsumer = match create(&config, Context::new(member.clone())) {
        Ok(consumer) => consumer,
        Err(cause) => return member.end(cause),
    };
    thread::scope(|scope| {
        if member.group.is_some() {
            scope.spawn(|| consumer.context().keep_committing(&consumer));
        }
        let Err(cause) = Poller { member, consumer: &consumer }.serve(partitions, from_end);
        member.end(cause);
    });
    if member.group.is_some() && member.books.lock().wanted && member.cluster.check().is_err() {
        await_coordinator(member, &consumer);
    }
}

/// A member that closed before it had reconnected could not say that it leaves, and its successor
/// would wait until its session ran out.
fn await_coordinator(member: &Member, consumer: &GroupConsumer) {
    let deadline = Instant::now() + member.cluster.config.session_timeout;
    while let Err(cause) = topics::committed(consumer, &member.topic, &[0])
        && cause.reason().is_transient()
        && Instant::now() < deadline
    {
        thread::sleep(TICK);
    }
}

impl Poller<'_> {
    fn serve(&self, partitions: &[Partition], from_end: bool) -> Result<Infallible> {
        let member = self.member;
        match member.group {
            None => self.assign(partitions, Offset::End)?,
            Some(_) if from_end => {
                self.consumer.context().start_at_end(self.consumer, partitions)?
            }
            Some(_) => {}
        }
        member.books.lock().started = true;
        member.announce();
        if member.group.is_some() {
            while !self.wait(TICK, |books| books.wanted)? {
                self.read(Duration::ZERO)?;
            }
            let joining = self.consumer.subscribe(&[&member.topic]);
            joining.map_err(|cause| failure("join a group", cause))?;
        }
        let (mut surveyed, mut paused) = (Instant::now(), false);
        loop {
            let (patience, most) =
                if paused { (TICK, READY_BYTES / 2) } else { (PAUSE_AFTER, READY_BYTES) };
            paused = !self.wait(patience, |books| books.ready_bytes() < most)?;
            if paused {
                self.pause()?;
            } else {
                self.seek()?;
            }
            // Also while paused, or it would miss rebalances and be put out of the group.
            self.read(if paused { TICK / 20 } else { TICK })?;
            if member.group.is_none() && surveyed.elapsed() > SURVEY_EVERY {
                self.survey()?;
                surveyed = Instant::now();
            }
        }
    }

    /// Tells whether `wish` came true in time. An error means that the member has ended.
    fn wait(&self, patience: Duration, wish: impl Fn(&Books) -> bool) -> Result<bool> {
        let (mut books, deadline) = (self.member.books.lock(), Instant::now() + patience);
        loop {
            self.member.end_if_idle(&mut books);
            self.member.cluster.check()?;
            books.check()?;
            if wish(&books) {
                return Ok(true);
            }
            if self.member.wake_poller.wait_until(&mut books, deadline).timed_out() {
                return Ok(wish(&books));
            }
        }
    }

    fn assign(&self, partitions: &[Partition], at: Offset) -> Result<()> {
        topics::introduce(self.consumer, &self.member.topic)?;
        let starts = topics::offsets(&self.member.cluster, &self.member.topic, partitions, at)?;
        let all = partitions.iter().zip(starts).map(|(&partition, start)| Progress {
            partition,
            settled: Settled::below(start),
            end: start,
            known: false,
        });
        self.consumer.context().adopt(self.consumer, all.collect())
    }

    fn survey(&self) -> Result<()> {
        let Member { cluster, topic, books, .. } = self.member;
        let all = topics::partitions(cluster, topic, Use::Reading)?;
        let mut new = all.ok_or_else(|| topics::deleted(topic))?;
        new.retain(|partition| !books.lock().partitions.contains_key(partition));
        if new.is_empty() { Ok(()) } else { self.assign(&new, Offset::Beginning) }
    }

    fn pause(&self) -> Result<()> {
        let mut flowing = Vec::new();
        for (&partition, share) in &mut self.member.books.lock().partitions {
            if !share.paused {
                share.paused = true;
                share.ledger.lose_place();
                flowing.push((partition, Offset::Invalid));
            }
        }
        if flowing.is_empty() {
            return Ok(());
        }
        let paused = self.consumer.pause(&topics::list(&self.member.topic, flowing));
        paused.map_err(|cause| failure("pause partitions", cause))
    }

    /// Takes the fetcher to where each ledger needs it, and lets it go on.
    fn seek(&self) -> Result<()> {
        let mut places = Vec::new();
        for (&partition, share) in &mut self.member.books.lock().partitions {
            if let Some(offset) = share.ledger.take_seek() {
                share.paused = false;
                places.push((partition, Offset::Offset(offset)));
            }
        }
        if places.is_empty() {
            return Ok(());
        }
        let places = topics::list(&self.member.topic, places);
        let sought = self.consumer.seek_partitions(places, CALL_LIMIT);
        let sought = sought.map_err(|cause| failure("seek", cause))?;
        // A partition that was only just assigned refuses, and is tried again.
        for entry in sought.elements().iter().filter(|entry| entry.error().is_err()) {
            if let Some(share) = self.member.books.lock().partitions.get_mut(&entry.partition()) {
                share.ledger.lose_place();
            }
        }
        self.consumer.resume(&sought).map_err(|cause| failure("resume partitions", cause))
    }

    /// Reads what has been fetched. A rebalance ends the batch, so no record outlives its owner.
    fn read(&self, mut patience: Duration) -> Result<()> {
        let (mut records, mut bytes, mut event) = (Vec::new(), 0, None);
        while records.len() < BATCH && bytes < READY_BYTES / 4 && event.is_none() {
            match self.consumer.poll(std::mem::take(&mut patience)) {
                Some(Ok(record)) => {
                    let message = Box::new(record::decode(&record, &self.member.topic));
                    let weight = message.weight();
                    bytes += weight;
                    records.push((record.partition(), record.offset(), (message, weight)));
                }
                Some(Err(error)) => event = Some(error),
                None => break,
            }
        }
        if !records.is_empty() {
            let mut books = self.member.books.lock();
            for (partition, offset, record) in records {
                if let Some(share) = books.partitions.get_mut(&partition) {
                    share.ledger.handle_record(offset, record);
                }
            }
            drop(books);
            self.member.changed.notify_waiters();
        }
        event.map_or(Ok(()), |event| self.handle_event(event))
    }

    fn handle_event(&self, event: KafkaError) -> Result<()> {
        let action = || format!("read the topic {}", quote(&self.member.topic));
        match event {
            KafkaError::PartitionEOF(partition) => self.handle_end(partition),
            KafkaError::MessageConsumption(Code::AutoOffsetReset | Code::LogTruncation) => {
                Err(unavailable(action(), "it no longer holds the next offset"))
            }
            // librdkafka recovers from these by itself.
            KafkaError::MessageConsumption(code) if is_passing(code) => Ok(()),
            event => Err(failure(action(), event)),
        }
    }

    /// Steps over what follows the last message: transaction markers, and what was compacted.
    fn handle_end(&self, partition: Partition) -> Result<()> {
        let positions = self.consumer.position().map_err(|cause| failure("read on", cause))?;
        let position = positions.find_partition(&self.member.topic, partition);
        let position = position.and_then(|entry| topics::number(entry.offset()));
        if let Some(share) = self.member.books.lock().partitions.get_mut(&partition) {
            share.ledger.handle_gap(position.unwrap_or(0).max(share.first_end));
        }
        self.member.wake_committer.notify_one();
        self.member.changed.notify_waiters();
        Ok(())
    }
}

fn is_passing(code: Code) -> bool {
    let stuck = matches!(
        code,
        Code::BadMessage
            | Code::BadCompression
            | Code::NotImplemented
            | Code::UnsupportedCompressionType
            | Code::Fatal
    );
    !stuck && refusal(code).is_none()
}
