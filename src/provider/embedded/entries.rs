//! One backlog's index: twelve bytes a message, in small chunks that go as their messages do.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
};

use super::record::{self, Slot};
use crate::provider::Tag;

const CHUNK: usize = 256;

/// A subscription holds it, or its removal is being written.
pub const TAKEN: u32 = 1 << 31;
pub const DELAYED: u32 = 1 << 30;
pub const GONE: u32 = 1 << 29;
const FLAGS: u32 = TAKEN | DELAYED | GONE;

#[derive(Clone, Copy)]
pub struct Entry {
    /// From the chunk's key to this entry's tag.
    step: u16,
    pub deliveries: u16,
    offset: u32,
    len_and_flags: u32,
}

impl Entry {
    pub fn len(&self) -> u32 {
        self.len_and_flags & !FLAGS
    }

    pub fn is(&self, flags: u32) -> bool {
        self.len_and_flags & flags != 0
    }

    pub fn is_ready(&self) -> bool {
        !self.is(FLAGS)
    }

    pub fn set(&mut self, flag: u32) {
        self.len_and_flags |= flag;
    }

    pub fn clear(&mut self, flag: u32) {
        self.len_and_flags &= !flag;
    }
}

/// An entry with what its chunk knows about it.
#[derive(Clone, Copy)]
pub struct Located {
    pub tag: Tag,
    pub segment: u64,
    pub entry: Entry,
}

impl Located {
    pub fn slot(&self) -> Slot {
        let sequence = record::sequence_of(self.tag);
        Slot { sequence, offset: self.entry.offset, len: self.entry.len() }
    }
}

/// Neighbours of one priority in one segment.
struct Chunk {
    segment: u64,
    entries: Vec<Entry>,
    live: u32,
    ready: u32,
}

impl Chunk {
    fn within(&self, key: Tag, tags: RangeInclusive<Tag>) -> impl Iterator<Item = Located> {
        let tag = move |entry: &Entry| key + Tag::from(entry.step);
        let start = self.entries.partition_point(|entry| tag(entry) < *tags.start());
        let live = self.entries[start..].iter().filter(|entry| !entry.is(GONE));
        live.map(move |&entry| Located { tag: tag(&entry), segment: self.segment, entry })
            .take_while(move |found| found.tag <= *tags.end())
    }
}

#[derive(Default)]
pub struct Entries {
    chunks: BTreeMap<Tag, Chunk>,
    /// The chunks with a ready entry, so that a fetch never walks over held or delayed ones.
    ready: BTreeSet<Tag>,
    len: u64,
}

impl Entries {
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Adds messages that are later than all others.
    pub fn push(&mut self, lane: u32, segment: u64, mut slots: &[Slot], flags: u32) {
        self.len += slots.len() as u64;
        let step = |key: Tag, slot: &Slot| u16::try_from(record::tag(lane, slot.sequence) - key);
        while let Some(first) = slots.first() {
            let tag = record::tag(lane, first.sequence);
            let (key, chunk) = match self.chunks.range_mut(..=tag).next_back() {
                Some((&key, last))
                    if last.segment == segment
                        && last.entries.len() < CHUNK
                        && step(key, first).is_ok() =>
                {
                    (key, last)
                }
                _ => {
                    let empty = Chunk { segment, entries: Vec::new(), live: 0, ready: 0 };
                    (tag, self.chunks.entry(tag).or_insert(empty))
                }
            };
            let before = chunk.entries.len();
            let capacity = (before + slots.len()).next_power_of_two().min(CHUNK);
            chunk.entries.reserve_exact(capacity - before);
            chunk.entries.extend(slots.iter().take(CHUNK - before).map_while(|slot| {
                let (offset, len_and_flags) = (slot.offset, slot.len | flags);
                Some(Entry { step: step(key, slot).ok()?, deliveries: 0, offset, len_and_flags })
            }));
            let added = chunk.entries.len() - before;
            chunk.live += added as u32;
            if flags == 0 {
                if chunk.ready == 0 {
                    self.ready.insert(key);
                }
                chunk.ready += added as u32;
            }
            slots = &slots[added..];
        }
    }

    /// Calls `change` with the tag, segment and entry of each of `tags` that is here. Neighbouring
    /// tags share one look-up.
    pub fn update(
        &mut self,
        tags: impl IntoIterator<Item = Tag>,
        mut change: impl FnMut(Tag, u64, &mut Entry),
    ) {
        let mut tags = tags.into_iter().peekable();
        while let Some(&first) = tags.peek() {
            let found = self.chunks.range_mut(..=first).next_back();
            let found = found.and_then(|(&key, chunk)| {
                let span = key..=key + Tag::from(chunk.entries.last()?.step);
                span.contains(&first).then_some((key, span, chunk))
            });
            let Some((key, span, chunk)) = found else {
                tags.next();
                continue;
            };
            let (was_ready, mut next) = (chunk.ready > 0, 0);
            while let Some(tag) = tags.next_if(|tag| span.contains(tag)) {
                let step = (tag - key) as u16;
                if chunk.entries.get(next).is_none_or(|entry| entry.step != step) {
                    next = chunk.entries.partition_point(|entry| entry.step < step);
                }
                let entry = &mut chunk.entries[next];
                next += 1;
                if entry.step == step && !entry.is(GONE) {
                    chunk.ready -= u32::from(entry.is_ready());
                    change(tag, chunk.segment, entry);
                    chunk.ready += u32::from(entry.is_ready());
                    chunk.live -= u32::from(entry.is(GONE));
                    self.len -= u64::from(entry.is(GONE));
                }
            }
            match (was_ready, chunk.ready > 0) {
                (false, true) => self.ready.insert(key),
                (true, false) => self.ready.remove(&key),
                _ => false,
            };
            if chunk.live == 0 {
                self.chunks.remove(&key);
            } else if chunk.live as usize * 4 <= chunk.entries.len() {
                chunk.entries.retain(|entry| !entry.is(GONE));
                chunk.entries.shrink_to_fit();
            }
        }
    }

    /// The keys of the chunks that may hold some of `tags`.
    fn keys(&self, tags: &RangeInclusive<Tag>) -> RangeInclusive<Tag> {
        let start = *tags.start().min(tags.end());
        self.chunks.range(..=start).next_back().map_or(start, |(&key, _)| key)..=*tags.end()
    }

    pub fn range(&self, tags: RangeInclusive<Tag>) -> impl Iterator<Item = Located> {
        let chunks = self.chunks.range(self.keys(&tags));
        chunks.flat_map(move |(&key, chunk)| chunk.within(key, tags.clone()))
    }

    pub fn get(&self, tag: Tag) -> Option<Located> {
        self.range(tag..=tag).next()
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn ready(&self, tags: RangeInclusive<Tag>) -> impl Iterator<Item = Located> {
        let chunks = self.ready.range(self.keys(&tags)).map(|key| (*key, &self.chunks[key]));
        chunks
            .flat_map(move |(key, chunk)| chunk.within(key, tags.clone()))
            .filter(|found| found.entry.is_ready())
    }

    /// The bytes of each chunk's messages, with their segment.
    pub fn usage(&self) -> impl Iterator<Item = (u64, u64)> {
        self.chunks.values().map(|chunk| {
            let live = chunk.entries.iter().filter(|entry| !entry.is(GONE));
            (chunk.segment, live.map(|entry| u64::from(entry.len())).sum())
        })
    }

    /// Points the entries among `tags`, which span whole segments, at `segment`. `slots` are in
    /// order and include every one of them. Returns the bytes that they take there.
    pub fn relocate(&mut self, tags: RangeInclusive<Tag>, segment: u64, slots: &[Slot]) -> u64 {
        let mut bytes = 0;
        for (&key, chunk) in self.chunks.range_mut(self.keys(&tags)) {
            chunk.entries.retain(|entry| !entry.is(GONE));
            for entry in &mut chunk.entries {
                let tag = key + Tag::from(entry.step);
                let found = slots.binary_search_by_key(&record::sequence_of(tag), |s| s.sequence);
                if let Some(slot) = found.ok().filter(|_| tags.contains(&tag)).map(|at| slots[at]) {
                    chunk.segment = segment;
                    entry.offset = slot.offset;
                    entry.len_and_flags = entry.len_and_flags & FLAGS | slot.len;
                    bytes += u64::from(slot.len);
                }
            }
        }
        bytes
    }
}
