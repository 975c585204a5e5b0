//! A Bloom filter of the joins in redb, so that a new join costs no read however many are open.
//!
//! It is only in memory. Keys cannot be taken out, so a crowded filter is built anew.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Bound,
};

use redb::ReadTransaction;

use super::{
    disk::Stored,
    joins::{self, StoredJoins},
    layer::Layer,
    runs::filter_place,
};

/// When the filter is crowded. About one absent key in two hundred then passes.
const KEYS_IN_A_WORD: u64 = 4;
/// 8 MiB. Past four million joins, ever more absent keys cost a read.
const MOST_WORDS: u64 = 1 << 20;
/// Tests take small sizes, so that their filters are built anew too.
const LEAST_KEYS: u64 = if cfg!(test) { 8 } else { 1 << 15 };
const STEP_KEYS: usize = if cfg!(test) { 3 } else { 1 << 15 };

pub struct KeyFilter {
    hasher: RandomState,
    words: Vec<u64>,
    /// How many more keys it takes before it is crowded.
    room: u64,
}

/// A filter that is being built, in steps of bounded size. It must be shown each layer that is
/// flushed meanwhile.
pub struct Survey {
    pub filter: KeyFilter,
    /// The last is being read, from `next` on.
    triggers: Vec<String>,
    next: Bound<String>,
}

impl KeyFilter {
    fn with_room_for(keys: u64) -> Self {
        let room = keys.max(LEAST_KEYS);
        let words = vec![0; (room / KEYS_IN_A_WORD).min(MOST_WORDS) as usize];
        Self { hasher: RandomState::new(), words, room }
    }

    pub fn of(transaction: &ReadTransaction) -> Stored<Self> {
        let mut survey = Survey::begin(transaction)?;
        while !survey.is_done() {
            survey.step(transaction)?;
        }
        Ok(survey.filter)
    }

    pub fn is_crowded(&self) -> bool {
        self.room == 0
    }

    pub fn may_hold(&self, trigger: &str, key: &str) -> bool {
        let (word, bits) = self.place(trigger, key);
        self.words[word] & bits == bits
    }

    pub fn add_layer(&mut self, layer: &Layer) {
        for (trigger, edits) in &layer.triggers {
            let open = edits.joins.iter().filter(|(_, edit)| edit.join.is_some());
            open.for_each(|(key, _)| self.add(trigger, key));
        }
    }

    fn add(&mut self, trigger: &str, key: &str) {
        let (word, bits) = self.place(trigger, key);
        self.room = self.room.saturating_sub((self.words[word] & bits != bits).into());
        self.words[word] |= bits;
    }

    fn place(&self, trigger: &str, key: &str) -> (usize, u64) {
        filter_place(self.hasher.hash_one((trigger, key)), self.words.len())
    }
}

impl Survey {
    pub fn begin(transaction: &ReadTransaction) -> Stored<Self> {
        let (triggers, mut count) = (joins::triggers(transaction)?, 0);
        for trigger in &triggers {
            if let Some(stored) = StoredJoins::open(transaction, trigger)? {
                count += stored.count()?;
            }
        }
        Ok(Self { filter: KeyFilter::with_room_for(2 * count), triggers, next: Bound::Unbounded })
    }

    pub fn is_done(&self) -> bool {
        self.triggers.is_empty()
    }

    /// Each step may see a later transaction.
    pub fn step(&mut self, transaction: &ReadTransaction) -> Stored<()> {
        let Some(trigger) = self.triggers.last() else { return Ok(()) };
        let mut last = None;
        if let Some(stored) = StoredJoins::open(transaction, trigger)? {
            for key in stored.keys(self.next.as_ref().map(String::as_str))?.take(STEP_KEYS) {
                self.filter.add(trigger, last.insert(key?));
            }
        }
        if last.is_none() {
            self.triggers.pop();
        }
        self.next = last.map_or(Bound::Unbounded, Bound::Excluded);
        Ok(())
    }
}
