//! One simulated file: what the page cache has of it, and what the disk has.

use std::ops::Range;

use rand::{RngExt, rngs::StdRng, seq::IndexedRandom};

#[derive(Clone, Default)]
pub struct Pages {
    pub cached: Vec<u8>,
    pub durable: Vec<u8>,
    /// Whole sectors that the next sync writes. After a failed one, others may differ too.
    dirty: Vec<Range<usize>>,
    /// The sizes that it has had since its last sync.
    sizes: Vec<usize>,
}

/// How many of the changed sectors reached the disk, and how many did not.
pub struct Landed {
    pub kept: usize,
    pub lost: usize,
}

/// `Vec::resize` is slow in a build without optimisation.
fn resize(bytes: &mut Vec<u8>, size: usize) {
    bytes.truncate(size);
    bytes.extend_from_slice(&vec![0; size - bytes.len()]);
}

impl Pages {
    pub fn write(&mut self, bytes: &[u8], start: usize, sector: usize) {
        let (end, size) = (start + bytes.len(), self.cached.len());
        if end > size {
            self.sizes.push(size.midpoint(end).max(size + 1));
            self.resize(end);
        }
        self.cached[start..end].copy_from_slice(bytes);
        self.dirty.push(start - start % sector..end.next_multiple_of(sector));
    }

    pub fn resize(&mut self, size: usize) {
        resize(&mut self.cached, size);
        self.sizes.push(size);
    }

    pub fn sync(&mut self) {
        self.settle_size(self.sizes.len());
        for range in std::mem::take(&mut self.dirty) {
            self.write_back(range);
        }
    }

    /// As on Linux, what was not written no longer counts as dirty. The cache may go on showing it.
    pub fn fail_sync(&mut self, sector: usize, rng: &mut StdRng) {
        if rng.random() {
            self.settle_size(self.sizes.len());
            self.write_back_some(sector, rng);
            if rng.random() {
                self.cached.clone_from(&self.durable);
            }
        }
        self.dirty.clear();
    }

    pub fn lose_power(&mut self, sector: usize, rng: &mut StdRng) -> Landed {
        let changes = if rng.random() { 0 } else { self.sizes.len() };
        self.settle_size(rng.random_range(changes..=self.sizes.len()));
        let landed = self.write_back_some(sector, rng);
        self.cached.clone_from(&self.durable);
        landed
    }

    pub fn forget_unsynced(&mut self) {
        self.dirty.clear();
        self.sizes.clear();
    }

    /// Makes the first `changes` of size durable, and forgets the rest.
    fn settle_size(&mut self, changes: usize) {
        for size in std::mem::take(&mut self.sizes).into_iter().take(changes) {
            resize(&mut self.durable, size);
        }
    }

    fn write_back(&mut self, range: Range<usize>) {
        let end = range.end.min(self.cached.len()).min(self.durable.len());
        let range = range.start.min(end)..end;
        self.durable[range.clone()].copy_from_slice(&self.cached[range]);
    }

    /// Sectors land in any order, and each whole or not at all.
    fn write_back_some(&mut self, sector: usize, rng: &mut StdRng) -> Landed {
        let mut landed = Landed { kept: 0, lost: 0 };
        let share = *[0.0, 0.5, 0.9, 1.0].choose(rng).unwrap();
        let dirty = std::mem::take(&mut self.dirty).into_iter();
        let mut starts: Vec<_> = dirty.flat_map(|range| range.step_by(sector)).collect();
        starts.sort_unstable();
        starts.dedup();
        for start in starts {
            let range = start..self.cached.len().min(start + sector);
            if range.is_empty()
                || self.durable.get(range.clone()) == Some(&self.cached[range.clone()])
            {
                continue;
            }
            if start < self.durable.len() && rng.random_bool(share) {
                self.write_back(range);
                landed.kept += 1;
            } else {
                landed.lost += 1;
            }
        }
        landed
    }
}
