//! What is known about each segment: how much of it is needed, and by what. No I/O.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    sync::Arc,
};

use super::{files::SegmentFile, record::Slot};

pub struct Segment {
    pub file: Arc<SegmentFile>,
    pub size: u64,
    /// The bytes of its messages, counted once for each backlog that they went to.
    pub written: u64,
    /// The part of `written` that is still unacknowledged.
    pub live: u64,
    /// From its first message to its last.
    pub sequences: Option<RangeInclusive<u64>>,
    /// The earlier segments whose messages its marks apply to. While one of those exists, the
    /// marks must too.
    pub marks_on: BTreeSet<u64>,
}

impl Segment {
    pub fn new(file: Arc<SegmentFile>, size: u64) -> Self {
        Self { file, size, written: 0, live: 0, sequences: None, marks_on: BTreeSet::new() }
    }

    /// Accounts for messages that went to `copies` backlogs.
    pub fn add(&mut self, slots: &[Slot], copies: u64) {
        let (Some(first), Some(last)) = (slots.first(), slots.last()) else { return };
        let start = self.sequences.as_ref().map_or(first.sequence, |known| *known.start());
        self.sequences = Some(start..=last.sequence);
        let bytes = copies * slots.iter().map(|slot| u64::from(slot.len)).sum::<u64>();
        self.written += bytes;
        self.live += bytes;
    }
}

#[derive(Default)]
pub struct Segments {
    pub by_id: BTreeMap<u64, Segment>,
    /// The one being appended to.
    pub active: u64,
    last_id: u64,
}

impl Segments {
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn insert(&mut self, segment: Segment) {
        let id = segment.file.name.id;
        self.last_id = self.last_id.max(id);
        self.by_id.insert(id, segment);
    }

    pub fn release(&mut self, id: u64, bytes: u64) {
        if let Some(segment) = self.by_id.get_mut(&id) {
            segment.live -= bytes;
        }
    }

    /// The sequence number of the newest message.
    pub fn last_sequence(&self) -> u64 {
        let ends = self.by_id.values().filter_map(|segment| segment.sequences.as_ref());
        ends.map(|sequences| *sequences.end()).max().unwrap_or(0)
    }

    pub fn in_log_order(&self) -> Vec<&Segment> {
        let mut segments: Vec<_> = self.by_id.values().collect();
        segments.sort_unstable_by_key(|segment| segment.file.name);
        segments
    }

    /// Whether deleting the segment would change nothing that recovery finds.
    pub fn is_spent(&self, id: u64) -> bool {
        let unneeded = |segment: &Segment| {
            segment.live == 0 && !segment.marks_on.iter().any(|id| self.by_id.contains_key(id))
        };
        id != self.active && self.by_id.get(&id).is_some_and(unneeded)
    }

    /// Forgets segments that `new` replaces. It reflects their marks up to when segment `as_of` was
    /// active; the marks from there on now apply to it.
    pub fn replace(&mut self, old: &[u64], new: u64, as_of: u64) {
        self.by_id.retain(|id, _| !old.contains(id));
        for segment in self.by_id.values_mut() {
            let marked = old.iter().filter(|id| segment.marks_on.remove(id)).count() > 0;
            if marked && segment.file.name.last >= as_of {
                segment.marks_on.insert(new);
            }
        }
    }
}
