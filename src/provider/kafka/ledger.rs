//! The books of one partition: what waits, what is held and what is settled. No I/O.
//!
//! Every offset below the cursor is settled, ready or held. A message that is given back is ready
//! again if its copy was kept; otherwise the cursor goes back to it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::settled::Settled;
use crate::{message::Message, numbered::Numbered, provider::Settlement};

/// Seeking costs less than reading this many settled offsets.
pub const WORTH_A_SEEK: i64 = 10_000;

/// One of the subscriptions that share a member.
pub type Seat = u64;

/// A message with its weight.
pub type Weighed = (Box<Message>, usize);

pub struct Ledger {
    settled: Settled,
    /// Where reading goes on.
    cursor: i64,
    /// What is read now does not follow on from the cursor, and is ignored.
    astray: bool,
    ready: BTreeMap<i64, Weighed>,
    held: Numbered<(Seat, Option<Weighed>)>,
    /// How often each unsettled message was released.
    releases: FxHashMap<i64, u32>,
    ready_bytes: usize,
    kept_bytes: usize,
    uncommitted: bool,
}

pub struct Taken {
    pub offset: i64,
    pub message: Message,
    pub weight: usize,
    pub releases: u32,
}

impl Ledger {
    /// Reading must start at the floor.
    pub fn new(settled: Settled) -> Self {
        Self {
            cursor: settled.floor(),
            settled,
            astray: false,
            ready: BTreeMap::new(),
            held: Numbered::default(),
            releases: FxHashMap::default(),
            ready_bytes: 0,
            kept_bytes: 0,
            uncommitted: false,
        }
    }

    pub fn cursor(&self) -> i64 {
        self.cursor
    }

    pub fn ready_bytes(&self) -> usize {
        self.ready_bytes
    }

    /// The weight of the copies of held messages.
    pub fn kept_bytes(&self) -> usize {
        self.kept_bytes
    }

    pub fn holders(&self) -> impl Iterator<Item = (i64, Seat)> {
        self.held.iter().map(|(offset, &(seat, _))| (offset as i64, seat))
    }

    /// Reading has stopped, or a seek has failed.
    pub fn lose_place(&mut self) {
        self.astray = true;
    }

    /// Where to seek to before anything more is read, if anywhere.
    pub fn take_seek(&mut self) -> Option<i64> {
        std::mem::take(&mut self.astray).then_some(self.cursor)
    }

    pub fn is_uncommitted(&self) -> bool {
        self.uncommitted
    }

    /// The offset and metadata to commit, if they have changed.
    pub fn take_commit(&mut self) -> Option<(i64, String)> {
        std::mem::take(&mut self.uncommitted)
            .then(|| (self.settled.floor(), self.settled.metadata()))
    }

    pub fn handle_failed_commit(&mut self) {
        self.uncommitted = true;
    }

    /// There is no further message below `offset`.
    pub fn handle_gap(&mut self, offset: i64) {
        if !self.astray && offset > self.cursor {
            self.settled.insert(self.cursor..offset);
            (self.cursor, self.uncommitted) = (offset, true);
        }
    }

    pub fn handle_record(&mut self, offset: i64, record: Weighed) {
        if self.astray || offset < self.cursor {
            return;
        }
        self.handle_gap(offset);
        self.cursor = offset + 1;
        let open = self.settled.next_open(offset);
        if open - offset >= WORTH_A_SEEK {
            (self.cursor, self.astray) = (open, true);
        } else if open == offset && self.held.get(offset as u64).is_none() {
            self.ready_bytes += record.1;
            self.ready.insert(offset, record);
        }
    }

    /// Hands out the oldest ready message, and keeps a copy if it weighs at most `room`.
    pub fn take(&mut self, seat: Seat, room: usize) -> Option<Taken> {
        let (offset, (message, weight)) = self.ready.pop_first()?;
        self.ready_bytes -= weight;
        let (message, copy) = if weight <= room {
            self.kept_bytes += weight;
            (Message::clone(&message), Some((message, weight)))
        } else {
            (*message, None)
        };
        self.held.insert(offset as u64, (seat, copy));
        let releases = self.releases.get(&offset).copied().unwrap_or(0);
        Some(Taken { offset, message, weight, releases })
    }

    /// Does nothing unless `seat` holds the message.
    pub fn settle(&mut self, seat: Seat, offset: i64, settlement: Settlement) {
        if self.held.get(offset as u64).is_none_or(|(holder, _)| *holder != seat) {
            return;
        }
        let copy = self.held.remove(offset as u64).and_then(|(_, copy)| copy);
        self.kept_bytes -= copy.as_ref().map_or(0, |(_, weight)| *weight);
        match settlement {
            Settlement::Acknowledge => {
                self.settled.insert(offset..offset + 1);
                self.releases.remove(&offset);
                self.uncommitted = true;
                return;
            }
            Settlement::Release => {
                let releases = self.releases.entry(offset).or_default();
                *releases = releases.saturating_add(1);
            }
            Settlement::Return => {}
        }
        match copy {
            _ if offset >= self.cursor => {}
            Some(copy) => {
                self.ready_bytes += copy.1;
                self.ready.insert(offset, copy);
            }
            None => {
                let newer = self.ready.split_off(&offset);
                self.ready_bytes -= newer.values().map(|(_, weight)| weight).sum::<usize>();
                (self.cursor, self.astray) = (offset, true);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{prelude::*, sample::Index};

    use super::*;

    const END: i64 = 40;
    /// The copies that there is room for, each of weight 1.
    const KEPT: usize = 3;

    #[derive(Clone, Debug)]
    enum Step {
        Read,
        Seek,
        Pause,
        Take(Seat),
        Settle(Index, Settlement),
        Commit,
        Restart,
    }

    fn step() -> impl Strategy<Value = Step> {
        use Settlement::{Acknowledge, Release, Return};
        let how = prop::sample::select(vec![Acknowledge, Acknowledge, Release, Return]);
        prop_oneof![
            12 => Just(Step::Read),
            4 => Just(Step::Seek),
            1 => Just(Step::Pause),
            10 => (0..2u64).prop_map(Step::Take),
            8 => (any::<Index>(), how).prop_map(|(which, how)| Step::Settle(which, how)),
            3 => Just(Step::Commit),
            1 => Just(Step::Restart),
        ]
    }

    /// A ledger, with a partition that has gaps, a fetcher and a group's commit.
    struct World {
        ledger: Ledger,
        log: BTreeSet<i64>,
        position: i64,
        held: BTreeMap<i64, Seat>,
        open: BTreeSet<i64>,
        /// The last commit, and what was open then.
        committed: (Option<(i64, String)>, BTreeSet<i64>),
    }

    impl World {
        fn perform(&mut self, step: Step) {
            match step {
                Step::Read => match self.log.range(self.position..).next() {
                    Some(&offset) => {
                        let message = Message { id: offset.to_string(), ..Message::default() };
                        self.ledger.handle_record(offset, (Box::new(message), 1));
                        self.position = offset + 1;
                    }
                    None => self.ledger.handle_gap(END),
                },
                Step::Seek => self.position = self.ledger.take_seek().unwrap_or(self.position),
                Step::Pause => self.ledger.lose_place(),
                Step::Take(seat) => {
                    if let Some(taken) = self.ledger.take(seat, KEPT - self.ledger.kept_bytes()) {
                        let oldest = self.open.iter().find(|n| !self.held.contains_key(n));
                        assert_eq!(Some(&taken.offset), oldest);
                        assert_eq!(taken.message.id, taken.offset.to_string());
                        self.held.insert(taken.offset, seat);
                    }
                }
                Step::Settle(..) if self.held.is_empty() => {}
                Step::Settle(which, how) => {
                    let offset = *which.get(&Vec::from_iter(self.held.keys().copied()));
                    let seat = self.held.remove(&offset).unwrap();
                    self.ledger.settle(seat + 1, offset, Settlement::Acknowledge);
                    self.ledger.settle(seat, offset, how);
                    if how == Settlement::Acknowledge {
                        self.open.remove(&offset);
                    }
                }
                Step::Commit => {
                    let commit = self.ledger.take_commit().or(self.committed.0.take());
                    let floor = commit.as_ref().map_or(0, |(offset, _)| *offset);
                    assert!(floor <= *self.open.first().unwrap_or(&END));
                    self.committed = (commit, self.open.clone());
                }
                Step::Restart => {
                    self.ledger = Ledger::new(Settled::restore(self.committed.0.clone(), 0..END));
                    (self.position, self.open) = (self.ledger.cursor(), self.committed.1.clone());
                    self.held.clear();
                }
            }
            assert_eq!(self.ledger.ready_bytes(), self.ledger.ready.len());
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(100))]
        #[test]
        fn the_oldest_open_message_is_always_next_and_no_commit_passes_it(
            log in prop::collection::btree_set(0..END, 0..35),
            steps in prop::collection::vec(step(), 0..300),
        ) {
            let mut world = World {
                ledger: Ledger::new(Settled::below(0)),
                position: 0,
                held: BTreeMap::new(),
                open: log.clone(),
                committed: (None, log.clone()),
                log,
            };
            steps.into_iter().for_each(|step| world.perform(step));
            for _ in 0..2 * END {

                if let Some((offset, seat)) = world.held.pop_first() {
                    world.ledger.settle(seat, offset, Settlement::Acknowledge);
                    world.open.remove(&offset);
                }
                [Step::Seek, Step::Read, Step::Take(0)].into_iter().for_each(|step| world.perform(step));
            }
            prop_assert!(world.open.is_empty());
            prop_assert_eq!((world.ledger.settled.floor(), world.ledger.kept_bytes()), (END, 0));
        }
    }

    #[test]
    fn a_long_settled_range_is_skipped_by_a_seek() {
        let mut settled = Settled::below(0);
        settled.insert(1..1_000_000);
        let mut ledger = Ledger::new(settled);
        (0..3).for_each(|offset| ledger.handle_record(offset, (Box::default(), 1)));
        assert_eq!((ledger.ready_bytes(), ledger.take_seek()), (1, Some(1_000_000)));
    }
}
