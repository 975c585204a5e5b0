//! Finds a segment's records, and tells a torn tail from damage.

use std::ops::Range;

use super::{
    record::{AFTER_SYNC, ENDS_BATCH, PREAMBLE, Record, Stamper},
    summary::Summary,
};

pub struct Scan {
    pub summary: Summary,
    /// Stretches that were once durable and no longer hold a record.
    pub damage: Vec<Range<usize>>,
    /// All before this offset is known to have been synced.
    pub durable: usize,
    /// Where the last record that counts ends.
    pub end: usize,
    /// Whether whole batches follow a hole in the tail. A crash can leave that, but so can damage.
    pub doubtful_tail: bool,
}

/// Reads a segment. Only one that is not `sealed` can have a torn tail.
pub fn scan(bytes: &[u8], stamper: Stamper, sealed: bool) -> Scan {
    let durable = if sealed {
        bytes.len()
    } else {
        let proofs = records(bytes, stamper, PREAMBLE).filter(|r| r.flags & AFTER_SYNC != 0);
        proofs.last().map_or(PREAMBLE, |record| record.slot.offset as usize)
    };
    let (mut end, mut reached, mut doubtful_tail) = (durable, durable, false);
    for record in records(bytes, stamper, durable) {
        let ends_batch = record.flags & ENDS_BATCH != 0;
        if record.slot.offset as usize != reached {
            doubtful_tail |= ends_batch;
        } else if !record.note.is_empty() {
            reached = record.slot.end() as usize;
            end = if ends_batch { reached } else { end };
        }
    }

    let (mut summary, mut damage, mut reached) = (Summary::default(), Vec::new(), PREAMBLE);
    for record in records(&bytes[..end.min(bytes.len())], stamper, PREAMBLE) {
        damage.extend(Some(reached..record.slot.offset as usize).filter(|gap| !gap.is_empty()));
        summary.push(record.slot, record.note);
        reached = record.slot.end() as usize;
    }
    damage.extend(Some(reached..end).filter(|gap| !gap.is_empty()));
    Scan { summary, damage, durable, end, doubtful_tail }
}

/// Every intact record from `offset` on.
fn records(bytes: &[u8], stamper: Stamper, mut offset: usize) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        let record =
            (offset..bytes.len()).find_map(|at| stamper.verify(&bytes[at..], at as u32))?;
        offset = record.slot.end() as usize;
        Some(record)
    })
}
