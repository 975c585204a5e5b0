//! The bytes of a file's preamble and of a record. Numbers are little-endian.
//!
//! ```text
//! preamble: magic 8 | version u32 | salt u64 | CRC32C of those u32
//! record:   stamp u64 | CRC32C of note and payload u32 | length u32 | sequence u64
//!           | note length u24 | flags u8 | note | payload
//! ```
//!
//! The stamp is the header's own CRC32C, mixed with the log's secret salt and the record's
//! position. Bytes inside a message therefore never pass for a record, even if copied from the log.

use std::ops::RangeInclusive;

use bytes::{Buf, BufMut};
use crc_fast::crc32_iscsi as crc;
use prost::Message as _;

use crate::provider::Tag;

pub const VERSION: u32 = 1;
pub const PREAMBLE: usize = 24;
pub const HEADER: usize = 28;
const MAGIC: &[u8; 8] = b"triggerd";

/// Everything before this record was durable when it was written.
pub const AFTER_SYNC: u8 = 1;
/// The last record of an atomic batch.
pub const ENDS_BATCH: u8 = 2;

/// One for each priority, the highest first.
pub const LANES: u32 = 10;
const SEQUENCE_BITS: u32 = 56;
pub const LAST_SEQUENCE: u64 = (1 << SEQUENCE_BITS) - 1;

/// Tags sort in delivery order, and stay the same when a message is moved.
pub fn tag(lane: u32, sequence: u64) -> Tag {
    u64::from(lane) << SEQUENCE_BITS | sequence
}

pub fn lane_of(tag: Tag) -> u32 {
    (tag >> SEQUENCE_BITS) as u32
}

pub fn sequence_of(tag: Tag) -> u64 {
    tag & LAST_SEQUENCE
}

pub fn lane_tags(lane: u32, sequences: &RangeInclusive<u64>) -> RangeInclusive<Tag> {
    tag(lane, *sequences.start())..=tag(lane, *sequences.end())
}

pub fn preamble(salt: u64) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    bytes.put_u32_le(VERSION);
    bytes.put_u64_le(salt);
    with_checksum(bytes)
}

/// The version and salt of an intact preamble.
pub fn parse_preamble(bytes: &[u8]) -> Option<(u32, u64)> {
    let mut fields = checked(bytes.get(..PREAMBLE)?)?.strip_prefix(MAGIC)?;
    Some((fields.get_u32_le(), fields.get_u64_le()))
}

pub fn with_checksum(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.put_u32_le(crc(&bytes));
    bytes
}

/// What was given to [`with_checksum`], if it is intact.
pub fn checked(bytes: &[u8]) -> Option<&[u8]> {
    let (content, sum) = bytes.split_last_chunk()?;
    (crc(content) == u32::from_le_bytes(*sum)).then_some(content)
}

/// What a record means: a message for some backlogs or, with `tags`, a mark on earlier messages.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Note {
    /// The queue concerned, unless `subscriptions` are.
    #[prost(string, tag = "1")]
    pub queue: String,
    #[prost(uint64, repeated, tag = "2")]
    pub subscriptions: Vec<u64>,
    #[prost(uint32, tag = "3")]
    pub lane: u32,
    /// The delivery time in milliseconds, or 0.
    #[prost(int64, tag = "4")]
    pub due: i64,
    /// The body that the message's manifest names.
    #[prost(string, tag = "5")]
    pub body: String,
    /// Runs of tags, each as its distance from the previous run and its length.
    #[prost(uint64, repeated, tag = "6")]
    pub tags: Vec<u64>,
    /// How often the marked messages have been delivered, or [`REMOVED`].
    #[prost(uint32, tag = "7")]
    pub deliveries: u32,
}

pub const REMOVED: u16 = 0;

/// How the log names a backlog.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Address {
    Queue(String),
    Subscription(u64),
}

impl Note {
    pub fn mark(address: &Address, tags: &[Tag], deliveries: u16) -> Self {
        let mut note = Self { deliveries: deliveries.into(), ..Self::default() };
        match address {
            Address::Queue(name) => note.queue.clone_from(name),
            Address::Subscription(id) => note.subscriptions.push(*id),
        }
        let mut previous = 0;
        for run in tags.chunk_by(|a, b| a + 1 == *b) {
            note.tags.extend([run[0].wrapping_sub(previous), run.len() as u64]);
            previous = run[0];
        }
        note
    }

    pub fn is_mark(&self) -> bool {
        !self.tags.is_empty()
    }

    /// The backlog of a mark.
    pub fn address(&self) -> Address {
        let queue = || Address::Queue(self.queue.clone());
        self.subscriptions.first().map_or_else(queue, |&id| Address::Subscription(id))
    }

    pub fn marked(&self) -> impl Iterator<Item = Tag> {
        let mut first = 0u64;
        self.tags.as_chunks::<2>().0.iter().flat_map(move |run| {
            first = first.wrapping_add(run[0]);
            first..first.saturating_add(run[1])
        })
    }
}

/// Where a record is in its segment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Slot {
    pub sequence: u64,
    pub offset: u32,
    pub len: u32,
}

impl Slot {
    pub fn end(&self) -> u32 {
        self.offset + self.len
    }
}

/// Makes and checks the stamps of one segment.
#[derive(Clone, Copy)]
pub struct Stamper(u64);

impl Stamper {
    pub fn new(salt: u64, segment: u64) -> Self {
        Self(salt ^ segment.rotate_left(32))
    }

    fn stamp(self, header: &[u8], offset: u32) -> [u8; 8] {
        (self.0 ^ u64::from(offset ^ crc(&header[8..HEADER]))).to_le_bytes()
    }

    /// The intact record that `bytes` starts with, given that they were read at `offset`.
    pub fn verify(self, bytes: &[u8], offset: u32) -> Option<Record<'_>> {
        let header = bytes.get(..HEADER)?;
        // Half of the stamp needs no checksum, which keeps a search through damage quick.
        if header[4..8] != self.0.to_le_bytes()[4..] || header[..8] != self.stamp(header, offset) {
            return None;
        }
        let record = Record::at(bytes, offset)?;
        (crc(&bytes[HEADER..record.slot.len as usize]) == (&header[8..]).get_u32_le())
            .then_some(record)
    }
}

pub struct Record<'a> {
    pub slot: Slot,
    pub flags: u8,
    pub note: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> Record<'a> {
    fn at(bytes: &'a [u8], offset: u32) -> Option<Self> {
        let mut fields = bytes.get(12..HEADER)?;
        let (len, sequence) = (fields.get_u32_le(), fields.get_u64_le());
        let (note_len, flags) = (fields.get_uint_le(3), fields.get_u8());
        let content = bytes.get(HEADER..len as usize)?;
        let (note, payload) = content.split_at_checked(note_len as usize)?;
        Some(Self { slot: Slot { sequence, offset, len }, flags, note, payload })
    }
}

/// Records that take effect together. They are encoded first, and placed in a segment later.
#[derive(Default)]
pub struct Batch {
    bytes: Vec<u8>,
    offset: u32,
}

impl Batch {
    pub fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes);
    }

    /// A record with no note. It only proves that what precedes it was durable.
    pub fn full_stop() -> Self {
        let mut batch = Self::default();
        batch.push(&[], |_| {});
        batch
    }

    pub fn push(&mut self, note: &[u8], payload: impl FnOnce(&mut Vec<u8>)) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; HEADER]);
        self.bytes.extend_from_slice(note);
        payload(&mut self.bytes);
        let (header, content) = self.bytes[start..].split_at_mut(HEADER);
        let mut fields = &mut header[8..];
        fields.put_u32_le(crc(content));
        fields.put_u32_le((HEADER + content.len()) as u32);
        fields.put_u64_le(0);
        fields.put_uint_le(note.len() as u64, 3);
    }

    pub fn push_marks(&mut self, address: &Address, tags: &[Tag], deliveries: u16) {
        const TAGS_A_RECORD: usize = 16_384;
        for tags in tags.chunks(TAGS_A_RECORD) {
            self.push(&Note::mark(address, tags, deliveries).encode_to_vec(), |_| {});
        }
    }

    /// Marks each tag with its own number of deliveries.
    pub fn push_counts(&mut self, address: &Address, mut counts: Vec<(u16, Tag)>) {
        counts.sort_unstable();
        for alike in counts.chunk_by(|a, b| a.0 == b.0) {
            let tags: Vec<_> = alike.iter().map(|&(_, tag)| tag).collect();
            self.push_marks(address, &tags, alike[0].0);
        }
    }

    /// Numbers and stamps the records for `offset`, and returns where they end.
    pub fn place(
        &mut self,
        stamper: Stamper,
        offset: u32,
        after_sync: bool,
        mut sequence: impl FnMut() -> u64,
    ) -> u32 {
        self.offset = offset;
        let (mut start, total) = (0, self.bytes.len());
        while start < total {
            let header = &mut self.bytes[start..start + HEADER];
            let end = start + (&header[12..]).get_u32_le() as usize;
            header[16..24].copy_from_slice(&sequence().to_le_bytes());
            header[27] = if after_sync && start == 0 { AFTER_SYNC } else { 0 }
                | if end == total { ENDS_BATCH } else { 0 };
            let stamp = stamper.stamp(header, offset + start as u32);
            header[..8].copy_from_slice(&stamp);
            start = end;
        }
        offset + total as u32
    }

    /// Each record's slot and note, as last placed.
    pub fn notes(&self) -> impl Iterator<Item = (Slot, &[u8])> {
        let mut start = 0;
        std::iter::from_fn(move || {
            let record = Record::at(&self.bytes[start..], self.offset + start as u32)?;
            start += record.slot.len as usize;
            Some((record.slot, record.note))
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}
