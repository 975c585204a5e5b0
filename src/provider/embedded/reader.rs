//! Reads messages, neighbours together, and sets damaged ones aside.

use std::{io, ops::Range, sync::Arc};

use bytes::Bytes;
use prost::Message as _;

use super::{
    entries::Located, files::SegmentFile, record::Slot, segments::Segments, shared::Shared,
    write::Write,
};
use crate::{
    error::{Error, Reason, Result},
    message::Message,
    provider::{Credit, Tag, selects},
    selector::Selector,
};

/// The most that one read takes in for several records, and so the most that one message pins.
const MAX_READ: u32 = 64 << 10;
/// Reading over a gap this small costs less than another system call.
const MAX_GAP: u32 = 2 << 10;
/// More than this is read off the async runtime even if it is cached.
const MAX_INLINE: usize = 2 << 20;
/// This much of the log's end was just written, and is taken to be cached.
const HOT_TAIL: u64 = 4 << 20;
/// The most that a search with a selector reads in one step.
pub const SEARCH_STEP: Credit = Credit { count: 2048, bytes: 1 << 20 };

/// Counts messages against a credit.
pub struct Allowance {
    left: Credit,
    first: bool,
}

impl Allowance {
    pub fn new(credit: Credit) -> Self {
        Self { left: credit, first: true }
    }

    pub fn is_spent(&self) -> bool {
        self.left.count == 0 || self.left.bytes == 0 && !self.first
    }

    /// Takes one message, unless the credit is spent.
    pub fn take(&mut self, weight: usize) -> bool {
        if self.is_spent() {
            return false;
        }
        self.left =
            Credit { count: self.left.count - 1, bytes: self.left.bytes.saturating_sub(weight) };
        self.first = false;
        true
    }

    /// As [`take`](Self::take), for a message that has not been read.
    pub fn take_unread(&mut self, found: &Located) -> bool {
        // A message's weight exceeds its record's length by a little more than this.
        const OVERHEAD: usize = 448;
        self.take(found.entry.len() as usize + OVERHEAD)
    }
}

struct Span {
    segment: Arc<SegmentFile>,
    bytes: Range<u32>,
    /// The records in it, as positions in [`Plan::slots`].
    records: Range<usize>,
    hot: bool,
}

/// The reads that fetch some records. It keeps their segments open, so it outlives a rewrite.
#[derive(Default)]
pub struct Plan {
    spans: Vec<Span>,
    slots: Vec<Slot>,
}

/// A record as it was read.
pub struct Raw<'a> {
    pub segment: &'a SegmentFile,
    pub slot: Slot,
    buffer: &'a Bytes,
    bytes: &'a [u8],
    /// Most of the buffer is wanted, so the message may share it.
    dense: bool,
}

impl Raw<'_> {
    /// The note and the payload, if they are intact.
    pub fn verify(&self) -> Option<(&[u8], &[u8])> {
        let record = self.segment.stamper.verify(self.bytes, self.slot.offset)?;
        (record.slot == self.slot).then_some((record.note, record.payload))
    }

    pub fn set_aside(&self, shared: &Shared) {
        shared.files.set_aside(&self.segment.name.log(), self.slot.offset as usize, self.bytes);
    }

    /// `None` if it is damaged.
    fn decode(&self, selector: Option<&Selector>) -> Option<Found> {
        let (_, payload) = self.verify()?;
        let message = Message::decode(self.buffer.slice_ref(payload)).ok()?;
        Some(if !selects(selector, &message) {
            Found::Unselected
        } else if self.dense && selector.is_none() {
            Found::Message(message)
        } else {
            Found::Message(Message::decode(payload).ok()?)
        })
    }
}

#[allow(clippy::large_enum_variant, reason = "nearly every value is a message")]
pub enum Found {
    Message(Message),
    Unselected,
    Damaged,
}

impl Plan {
    pub fn of(segments: &Segments, wanted: &[Located]) -> Self {
        let mut plan = Self { spans: Vec::new(), slots: Vec::with_capacity(wanted.len()) };
        for neighbours in wanted.chunk_by(|a, b| a.segment == b.segment) {
            // A segment is forgotten only once no entry points at it.
            let segment = &segments.by_id[&neighbours[0].segment];
            let active = neighbours[0].segment == segments.active;
            for slot in neighbours.iter().map(Located::slot) {
                let hot = active && u64::from(slot.offset) + HOT_TAIL >= segment.size;
                plan.push(&segment.file, slot, hot);
            }
        }
        plan
    }

    pub fn push(&mut self, segment: &Arc<SegmentFile>, slot: Slot, hot: bool) {
        let position = self.slots.len();
        self.slots.push(slot);
        match self.spans.last_mut() {
            Some(span)
                if Arc::ptr_eq(&span.segment, segment)
                    && (span.bytes.end..=span.bytes.end + MAX_GAP).contains(&slot.offset)
                    && slot.end() - span.bytes.start <= MAX_READ =>
            {
                span.bytes.end = slot.end();
                span.records.end += 1;
            }
            _ => self.spans.push(Span {
                segment: segment.clone(),
                bytes: slot.offset..slot.end(),
                records: position..position + 1,
                hot,
            }),
        }
    }

    /// Shows `visit` each record in order. Unless it may `wait`, it fails rather than do so.
    pub fn read(
        &self,
        wait: bool,
        mut visit: impl FnMut(Raw<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        for span in &self.spans {
            let (file, start) = (&span.segment.file, span.bytes.start);
            let mut buffer = vec![0; span.bytes.len()];
            if wait || span.hot {
                file.read(&mut buffer, start.into())?;
            } else if !file.read_cached(&mut buffer, start.into()) {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let (buffer, slots) = (Bytes::from(buffer), &self.slots[span.records.clone()]);
            let dense = 4 * slots.iter().map(|s| s.len as usize).sum::<usize>() >= 3 * buffer.len();
            for &slot in slots {
                let bytes = &buffer[(slot.offset - start) as usize..][..slot.len as usize];
                visit(Raw { segment: &span.segment, slot, buffer: &buffer, bytes, dense })?;
            }
        }
        Ok(())
    }

    /// Reads the messages, in order. Damaged ones are set aside; the caller [`discard`]s them.
    /// Cancel-safe.
    pub async fn messages(
        self,
        shared: &Arc<Shared>,
        selector: Option<&Selector>,
    ) -> Result<Vec<Found>> {
        let bytes: usize = self.spans.iter().map(|span| span.bytes.len()).sum();
        let limit = if selector.is_some() { MAX_READ as usize } else { MAX_INLINE };
        if bytes <= limit
            && let Ok(found) = self.decode(None, selector)
        {
            return Ok(found);
        }
        let selector = selector.cloned();
        let read = shared.blocking(move |shared| {
            let found = self.decode(Some(shared), selector.as_ref());
            found.map_err(|cause| Error::io(Reason::BrokerUnavailable, "read the log", &cause))
        });
        read.await
    }

    /// Without `shared` it does nothing that takes long, such as setting damage aside.
    fn decode(
        &self,
        shared: Option<&Shared>,
        selector: Option<&Selector>,
    ) -> io::Result<Vec<Found>> {
        let mut found = Vec::with_capacity(self.slots.len());
        self.read(shared.is_some(), |raw| {
            match raw.decode(selector) {
                Some(decoded) => found.push(decoded),
                None => {
                    raw.set_aside(shared.ok_or(io::ErrorKind::WouldBlock)?);
                    found.push(Found::Damaged);
                }
            }
            Ok(())
        })?;
        Ok(found)
    }
}

/// Takes the damaged ones among `wanted` out of their backlog for good.
pub fn discard(shared: &Shared, backlog: u64, wanted: &[Located], found: &[Found]) {
    let damaged = wanted.iter().zip(found).filter(|(_, found)| matches!(found, Found::Damaged));
    let tags: Vec<Tag> = damaged.map(|(wanted, _)| wanted.tag).collect();
    if tags.is_empty() {
        return;
    }
    let address = shared.with(|state| {
        let queue = state.backlogs.get_mut(&backlog)?;
        queue.take(tags.iter().copied());
        Some(queue.address.clone())
    });
    if let Some(address) = address {
        // If this write fails they stay taken, and are found damaged again after a restart.
        let mut write = Write::default();
        write.batch.push_marks(&address, &tags, super::record::REMOVED);
        drop(shared.enqueue(write));
    }
}
