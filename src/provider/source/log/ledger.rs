//! What has been acknowledged of each of a log's files, and how to know the file again.

use std::{collections::BTreeMap, fs::File, io, ops::Range, path::Path};

use parking_lot::Mutex;
use prost::Message as _;

use crate::{
    disk::read_up_to, error::Result, message::Destination, provider::source::checkpoint::Checkpoint,
};

/// Names a file for as long as it is followed, whatever it is called. Later files have higher ones.
pub type Serial = u64;

/// Some of a file's bytes, by their checksum.
#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Proof {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(uint64, tag = "2")]
    pub size: u64,
    #[prost(fixed32, tag = "3")]
    pub crc32c: u32,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Identity {
    #[prost(uint64, tag = "1")]
    pub inode: u64,
    /// When the file was created, in nanoseconds; 0 where the file system does not tell.
    #[prost(uint64, tag = "2")]
    pub birth: u64,
    #[prost(message, required, tag = "3")]
    pub head: Proof,
    /// The size that it was last seen to have.
    #[prost(uint64, tag = "4")]
    pub size: u64,
    /// It was last seen under the log's own name.
    #[prost(bool, tag = "5")]
    pub live: bool,
    /// It is a copy that ends before what was read of its original.
    #[prost(bool, tag = "6")]
    pub short: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Mark {
    #[prost(message, required, tag = "1")]
    pub identity: Identity,
    /// The start and end of each acknowledged run. No two touch.
    #[prost(btree_map = "uint64, uint64", tag = "2")]
    pub done: BTreeMap<u64, u64>,
    /// The furthest acknowledged entry that is not empty.
    #[prost(message, required, tag = "3")]
    pub anchor: Proof,
}

#[derive(prost::Message)]
pub struct Marks {
    #[prost(btree_map = "uint64, message", tag = "1")]
    pub files: BTreeMap<Serial, Mark>,
}

pub struct Receipt {
    pub serial: Serial,
    pub body: Proof,
    /// With the line ending.
    pub length: u64,
}

/// Its methods block.
pub struct Ledger {
    pub marks: Mutex<Marks>,
    checkpoint: Mutex<Checkpoint>,
}

impl Proof {
    pub fn new(offset: u64, data: &[u8]) -> Self {
        Self { offset, size: data.len() as u64, crc32c: crc_fast::crc32_iscsi(data) }
    }

    /// Of as much of `range` as the file has.
    pub fn take(file: &File, range: Range<u64>) -> io::Result<Self> {
        Ok(Self::new(range.start, &read_up_to(file, range.start, range.end - range.start)?))
    }

    pub fn holds(&self, file: &File) -> io::Result<bool> {
        Ok(Self::take(file, self.offset..self.offset + self.size)? == *self)
    }
}

impl Mark {
    pub fn acknowledge(&mut self, Range { start, mut end }: Range<u64>) {
        while let Some((&first, last)) = self.done.range_mut(..=end).next_back()
            && *last >= start
        {
            end = end.max(*last);
            if first <= start {
                *last = end;
                return;
            }
            self.done.remove(&first);
        }
        self.done.insert(start, end);
    }
}

impl Ledger {
    /// Also tells whether the destination is new.
    pub fn open(dir: &Path, destination: &Destination) -> Result<(Self, bool)> {
        let (checkpoint, saved) = Checkpoint::open::<Marks>(dir, "log", destination)?;
        let is_new = saved.is_none();
        Ok((
            Self { marks: saved.unwrap_or_default().into(), checkpoint: checkpoint.into() },
            is_new,
        ))
    }

    /// Those of a file that is gone have nothing left to say.
    pub fn acknowledge(&self, receipts: &[Receipt]) -> Result<()> {
        let mut marks = self.marks.lock();
        for together in receipts.chunk_by(|a, b| a.serial == b.serial) {
            let Some(mark) = marks.files.get_mut(&together[0].serial) else { continue };
            for Receipt { body, length, .. } in together {
                mark.acknowledge(body.offset..body.offset + length);
                if body.size > 0 && body.offset >= mark.anchor.offset {
                    mark.anchor = *body;
                }
            }
        }
        drop(marks);
        self.save()
    }

    pub fn save(&self) -> Result<()> {
        let mut checkpoint = self.checkpoint.lock();
        let content = self.marks.lock().encode_to_vec();
        checkpoint.save(content)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_runs_are_exactly_the_acknowledged_bytes(
            ranges in prop::collection::vec((0..100u64, 1..12u64), 0..40),
        ) {
            let (mut mark, mut model) = (Mark::default(), std::collections::BTreeSet::new());
            for (start, length) in ranges {
                mark.acknowledge(start..start + length);
                model.extend(start..start + length);
                prop_assert!(mark.done.iter().flat_map(|(&a, &b)| a..b).eq(model.iter().copied()));
                prop_assert!(mark.done.values().all(|end| !mark.done.contains_key(end)));
            }
        }
    }
}
