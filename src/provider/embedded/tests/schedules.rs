//! Random work on a faulty disk, compared with a model of what must survive.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use rand::{RngExt, seq::SliceRandom};

use super::*;
use crate::{
    disk::schedule::{self, Flip, MISMATCH, Schedule},
    error::Reason,
};

const BACKLOGS: [&str; 4] = ["a", "b", "topic://t x", "topic://t y"];

/// A backlog, an inverted priority and a message's number, which is the order of delivery.
type Key = (usize, u32, u32);
/// Each message's deliveries: from those that were confirmed to those that were attempted.
type Model = BTreeMap<Key, RangeInclusive<u32>>;

/// One atomic write.
#[derive(Default)]
struct Change {
    added: Vec<Key>,
    removed: Vec<Key>,
}

impl Change {
    fn apply(&self, model: &mut Model) {
        model.extend(self.added.iter().map(|&key| (key, 0..=0)));
        model.retain(|key, _| !self.removed.contains(key));
    }
}

fn prioritised(number: u32) -> Message {
    Message { priority: Some(3 + number * number / 5 % 3), ..message(number) }
}

/// Also checks that the message is as it was sent.
fn key(at: usize, message: &Message) -> Key {
    assert!(*message == prioritised(number(message)), "{MISMATCH}: a message has changed");
    (at, 9 - message.priority.unwrap(), number(message))
}

fn agrees(model: &Model, found: &Model) -> bool {
    model.keys().eq(found.keys()) && found.iter().all(|(key, n)| model[key].contains(n.start()))
}

struct Taker {
    subscription: Arc<dyn Subscription>,
    held: Vec<(Key, Tag)>,
}

struct Run {
    schedule: Schedule,
    disk: SimDisk,
    limits: Limits,
    model: Model,
    /// The writes whose outcome is unknown, in order.
    doubts: Vec<Change>,
    acknowledged: BTreeSet<Key>,
    takers: Vec<Taker>,
    sent: u32,
}

impl Run {
    fn messages(&mut self, to: usize) -> (Change, Vec<Message>) {
        let first = self.sent;
        self.sent += self.schedule.rng.random_range(1..6);
        let messages: Vec<_> = (first..self.sent).map(prioritised).collect();
        let backlogs = if to < 2 { to..to + 1 } else { 2..4 };
        let added = backlogs.flat_map(|at| messages.iter().map(move |message| key(at, message)));
        (Change { added: added.collect(), removed: Vec::new() }, messages)
    }

    fn conclude(&mut self, change: Change, result: Result<()>) -> Result<()> {
        match &result {
            Ok(()) => {
                change.apply(&mut self.model);
                self.schedule.tally.add("confirmed writes", 1);
                self.acknowledged.extend(change.removed);
            }
            Err(error) if error.reason() == Reason::OutcomeUnknown => self.doubts.push(change),
            Err(_) => self.schedule.tally.add("refused writes", 1),
        }
        result
    }

    /// The sends may share a sync.
    async fn send(&mut self, broker: &Embedded, backlogs: &[usize]) -> Result<()> {
        let mut sends = Vec::new();
        for &to in backlogs {
            let (change, messages) = self.messages(to);
            sends.push((change, broker.send(&backlog(BACKLOGS[to]).destination, messages)));
        }
        let mut outcome = Ok(());
        for (change, confirmation) in sends {
            outcome = outcome.and(self.conclude(change, confirmation.await));
        }
        outcome
    }

    async fn step(&mut self, broker: &Embedded) -> Result<()> {
        let rng = &mut self.schedule.rng;
        let (at, other) = (rng.random_range(0..4), rng.random_range(0..4));
        let (subscription, held) =
            (self.takers[at].subscription.clone(), &mut self.takers[at].held);
        held.shuffle(rng);
        let some = held.len().saturating_sub(rng.random_range(0..2));
        let (keys, tags): (Vec<_>, Vec<_>) = held[..some].iter().copied().unzip();
        match rng.random_range(0..20) {
            0..3 => self.send(broker, &[at, other]).await?,
            // A failure here shows in the next write.
            3..5 if !self.limits.cleaning_pause.is_zero() => {
                let died = clean(broker).await.is_err() && self.disk.is_off();
                self.schedule.tally.add("crashes in cleaning or compaction", died.into());
            }
            choice if choice < 7 || keys.is_empty() => {
                let count = rng.random_range(1..20);
                let fetched = subscription.fetch(Credit { count, ..ALL }).await?;
                let found: Vec<_> = fetched.iter().map(|r| (key(at, &r.message), r.tag)).collect();
                let is_free = |free: &&Key| free.0 == at && held.iter().all(|h| h.0 != **free);
                let expected = self.model.keys().filter(is_free).take(count);
                assert!(found.iter().map(|f| &f.0).eq(expected), "{MISMATCH}: fetched {found:?}");
                held.extend(found);
            }
            7..10 => {
                let result = subscription.count_delivery(tags).await;
                for key in &keys {
                    let counts = self.model.get_mut(key).unwrap();
                    *counts = counts.start() + u32::from(result.is_ok())..=counts.end() + 1;
                }
                result?;
            }
            10 => {
                held.drain(..some);
                subscription.settle(tags, Settlement::Release).await?;
            }
            11..13 => {
                held.drain(..some);
                let (change, messages) = self.messages(other);
                let sends = messages.into_iter().map(|m| (backlog(BACKLOGS[other]).destination, m));
                let result = subscription.commit(tags, sends.collect()).await;
                self.conclude(Change { removed: keys, ..change }, result)?;
            }
            _ => {
                held.drain(..some);
                let result = subscription.settle(tags, Settlement::Acknowledge).await;
                self.conclude(Change { removed: keys, added: Vec::new() }, result)?;
            }
        }
        Ok(())
    }

    /// Works until the broker stops, or for some `steps`.
    async fn work(&mut self, broker: &Embedded, steps: usize) {
        for _ in 0..steps {
            let Err(error) = self.step(broker).await else { continue };
            if !self.schedule.survives(&self.disk, &error) || !self.doubts.is_empty() {
                return;
            }
            let relieved = self.schedule.makes_room(&self.disk);
            let mut result = self.check(broker, None).await;
            if relieved && result.is_ok() {
                result = self.send(broker, &[0]).await;
            }
            if let Err(error) = result {
                return assert!(self.disk.is_broken(), "it fails on a sound disk: {error}");
            }
        }
    }

    /// Checks that the broker holds what the model allows, and attaches to it anew.
    async fn check(&mut self, broker: &Embedded, flip: Option<&Flip>) -> Result<()> {
        let mut found = Model::new();
        self.takers.clear();
        for (at, name) in BACKLOGS.into_iter().enumerate() {
            for shown in broker.browse(&backlog(name), "", ALL).await?.messages {
                let (key, deliveries) = (key(at, &shown.message), shown.delivery_count - 1);
                assert!(found.keys().next_back() < Some(&key), "{MISMATCH}: {key:?} is late");
                found.insert(key, deliveries..=deliveries);
            }
            let subscription = broker.subscribe(&backlog(name)).await?;
            self.takers.push(Taker { subscription, held: Vec::new() });
        }
        for doubt in std::mem::take(&mut self.doubts) {
            if !agrees(&self.model, &found) {
                doubt.apply(&mut self.model);
                self.acknowledged.extend(doubt.removed);
            }
        }
        if agrees(&self.model, &found) {
            return Ok(());
        }
        let Some(flip) = flip else { panic!("{MISMATCH}: {found:?}\nis not {:?}", self.model) };
        flip.check_set_aside(
            &self.disk,
            self.model.keys().filter(|key| !found.contains_key(key)).map(|key| key.2),
        );
        let is_known = |key| self.model.contains_key(key) || self.acknowledged.contains(key);
        assert!(found.keys().all(is_known), "{MISMATCH}: {} made up a message", flip.place);
        self.schedule.tally.add("flips that were set aside", 1);
        self.model = found;
        Ok(())
    }

    async fn start(&mut self) -> Embedded {
        let limits = self.limits;
        let open = async |disk: &SimDisk| Embedded::on(Arc::new(disk.clone()), limits);
        let broker = self.schedule.start(&mut self.disk, 14, open).await;
        self.check(&broker, None).await.unwrap();
        broker
    }
}

async fn follow(mut schedule: Schedule) {
    // The cleaner either races the writer, or runs as a step of its own.
    let cleaning_pause = if schedule.rng.random() { Duration::ZERO } else { SMALL.cleaning_pause };
    let mut run = Run {
        disk: schedule.disk(64),
        schedule,
        limits: Limits { segment_bytes: 1500, reserve_bytes: 512, cleaning_pause },
        model: Model::new(),
        doubts: Vec::new(),
        acknowledged: BTreeSet::new(),
        takers: Vec::new(),
        sent: 0,
    };
    for _ in 0..3 {
        let broker = run.start().await;
        run.schedule.arm(&run.disk, 120);
        run.work(&broker, 60).await;
        run.schedule.crash(&mut run.disk);
    }
    let broker = run.start().await;
    run.work(&broker, 5).await;
    if run.schedule.rng.random() {
        broker.close().await;
    }
    run.schedule.crash(&mut run.disk);

    let flip = run.schedule.flip(&run.disk, |_| true);
    let broker = Embedded::on(Arc::new(run.disk.clone()), run.limits).expect(&flip.place);
    run.check(&broker, Some(&flip)).await.unwrap();
    run.work(&broker, 10).await;
    run.check(&broker, None).await.unwrap();
}

#[test]
fn survives_crash_schedules() {
    schedule::run("the log", follow);
}

#[test]
fn the_model_notices_a_skipped_sync() {
    schedule::check_notices_skipped_syncs(|path| path.ends_with(".log"), follow);
    schedule::check_notices_skipped_syncs(|path| path.is_empty(), follow);
}
