//! How far a subscription with a selector has looked, so that it reads each message once.

use std::collections::BTreeSet;

use super::{
    entries::{Entries, Located},
    record::{self, LANES, LAST_SEQUENCE},
};
use crate::provider::Tag;

/// Past this the cursor steps back instead, so that one that is never used stays small.
const MAX_REVISITS: usize = 1 << 16;

pub struct Cursor {
    /// The first tag of each lane that has not been looked at.
    next: [Tag; LANES as usize],
    /// Messages behind `next` that have become ready.
    revisit: BTreeSet<Tag>,
}

impl Cursor {
    pub fn new() -> Self {
        let next = std::array::from_fn(|lane| record::tag(lane as u32, 0));
        Self { next, revisit: BTreeSet::new() }
    }

    pub fn revisit(&mut self, tags: impl IntoIterator<Item = Tag>) {
        let behind = |tag: &Tag| *tag < self.next[record::lane_of(*tag) as usize];
        self.revisit.extend(tags.into_iter().filter(behind));
        if self.revisit.len() > MAX_REVISITS {
            for tag in std::mem::take(&mut self.revisit) {
                let next = &mut self.next[record::lane_of(tag) as usize];
                *next = tag.min(*next);
            }
        }
    }

    pub fn has_more(&self, entries: &Entries) -> bool {
        let unseen = |&next: &Tag| entries.ready(next..=next | LAST_SEQUENCE);
        !self.revisit.is_empty() || self.next.iter().flat_map(unseen).next().is_some()
    }

    /// Passes over ready messages in delivery order, for as long as `accept` takes them.
    pub fn advance(&mut self, entries: &Entries, mut accept: impl FnMut(Located) -> bool) {
        for next in &mut self.next {
            while let Some(&tag) = self.revisit.first().filter(|&tag| tag < next) {
                let ready = entries.get(tag).filter(|found| found.entry.is_ready());
                if ready.is_some_and(|found| !accept(found)) {
                    return;
                }
                self.revisit.pop_first();
            }
            for found in entries.ready(*next..=*next | LAST_SEQUENCE) {
                if !accept(found) {
                    return;
                }
                *next = found.tag + 1;
            }
        }
    }
}
