//! History in redb: for each trigger a few immutable runs, of which the newest has the last word.
//!
//! An entry is the keyed 128-bit digest of its key and a [`Stamp`], as three little-endian `u64`s.
//! A run is sorted by digest and cut into blocks of about a page. Digests are uniform, so a digest
//! gives its block's number by itself, and ascending and random keys cost the same. Each block has
//! a Bloom filter, so an absent key seldom costs a read.

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use redb::{ReadOnlyTable, ReadableTable, TableDefinition, WriteTransaction};
use rustc_hash::FxHashMap;
use siphasher::sip128::SipHasher13;

use super::{
    database::{Catalog, Snapshot},
    disk::{Stored, damaged},
    layer::Edits,
};
use crate::state::Mark;

/// The average. A page holds 169, which few blocks exceed.
const BLOCK_ENTRIES: u64 = 144;
const ENTRY_BYTES: usize = 24;
/// For each block. About one absent key in a hundred passes.
const FILTER_WORDS: usize = 28;
/// Filters are stored for this many blocks together, which fills a page.
const FILTER_ROW_BLOCKS: usize = 18;
/// Holds the filters of about five million entries. Lookups in further runs read a block.
const FILTER_BUDGET: usize = 8 << 20;

/// By run and block.
pub type Blocks = TableDefinition<'static, (u64, u64), &'static [u8]>;
pub const BLOCKS: Blocks = TableDefinition::new("history");
pub const FILTERS: Blocks = TableDefinition::new("history-filters");

/// The store's own hash key, without which nobody can make two keys collide.
#[derive(Clone, Copy)]
pub struct Secret(pub u64, pub u64);

impl Secret {
    pub fn digest(self, bytes: &[u8]) -> Digest {
        let hash = SipHasher13::new_with_keys(self.0, self.1).hash(bytes);
        Digest(hash.h1, hash.h2)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub u64, pub u64);

impl Digest {
    /// Which word of its block's filter holds this digest, and in which bits.
    fn filter_bits(self) -> (usize, u64) {
        filter_place(self.1, FILTER_WORDS)
    }
}

/// Which of a Bloom filter's `words` holds this hash, and in which five bits. History's filters are
/// stored, so it must not change.
pub fn filter_place(hash: u64, words: usize) -> (usize, u64) {
    let bits = (0..5).fold(0, |bits, n| bits | 1 << ((hash >> (6 * n)) & 63));
    ((hash >> 32) as usize % words, bits)
}

/// An expiry time above one bit for the mark. A removed entry is one that expired in 1970.
#[derive(Clone, Copy)]
pub struct Stamp(pub u64);

impl Stamp {
    pub fn new(mark: Option<Mark>, expires: i64) -> Self {
        Self(
            mark.map_or(0, |mark| {
                (expires.max(0) as u64) << 1 | u64::from(mark == Mark::Completed)
            }),
        )
    }

    pub fn expires(self) -> i64 {
        (self.0 >> 1) as i64
    }

    pub fn mark(self, now: i64) -> Option<Mark> {
        let mark = if self.0 & 1 == 1 { Mark::Completed } else { Mark::Started };
        (self.expires() > now.max(0)).then_some(mark)
    }
}

pub type Entry = (Digest, Stamp);

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Run {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(uint64, tag = "2")]
    pub blocks: u64,
    #[prost(uint64, tag = "3")]
    pub entries: u64,
    /// When the last of its entries expires.
    #[prost(int64, tag = "4")]
    pub expires: i64,
}

impl Run {
    /// An empty run with room for `entries`.
    pub fn new(id: u64, entries: u64) -> Self {
        Self { id, blocks: entries.div_ceil(BLOCK_ENTRIES).max(1), entries: 0, expires: 0 }
    }

    pub fn block_of(&self, digest: Digest) -> u64 {
        ((u128::from(digest.0) * u128::from(self.blocks)) >> 64) as u64
    }

    /// Writes `blocks`, whose entries are given in order.
    pub fn write(
        &mut self,
        transaction: &WriteTransaction,
        blocks: Range<u64>,
        mut entries: &[Entry],
    ) -> Stored<()> {
        let mut block_table = transaction.open_table(BLOCKS)?;
        let mut filter_table = transaction.open_table(FILTERS)?;
        let (mut bytes, mut filters) = (Vec::new(), Vec::new());
        for block in blocks.clone() {
            let count = entries.iter().take_while(|entry| self.block_of(entry.0) == block).count();
            let mut filter = [0; FILTER_WORDS];
            bytes.clear();
            for (digest, stamp) in &entries[..count] {
                bytes.extend([digest.0, digest.1, stamp.0].map(u64::to_le_bytes).as_flattened());
                let (word, bits) = digest.filter_bits();
                filter[word] |= bits;
                self.expires = self.expires.max(stamp.expires());
            }
            entries = &entries[count..];
            self.entries += count as u64;
            block_table.insert((self.id, block), &*bytes)?;
            filters.push(filter.map(u64::to_le_bytes));
            if filters.len() == FILTER_ROW_BLOCKS || block + 1 == blocks.end {
                filter_table.insert((self.id, block), filters.as_flattened().as_flattened())?;
                filters.clear();
            }
        }
        Ok(())
    }

    /// Passes the entries of one block, in order, to `read`.
    pub fn read<T>(
        &self,
        table: &impl ReadableTable<(u64, u64), &'static [u8]>,
        block: u64,
        read: impl FnOnce(&[[u8; ENTRY_BYTES]]) -> T,
    ) -> Stored<T> {
        let row = table.get((self.id, block))?.ok_or_else(|| damaged("history lacks a block"))?;
        Ok(read(row.value().as_chunks().0))
    }

    fn filter_bytes(&self) -> usize {
        self.blocks as usize * FILTER_WORDS * 8
    }
}

pub fn entry(bytes: &[u8; ENTRY_BYTES]) -> Entry {
    let [high, low, stamp] = [0, 1, 2].map(|n| u64::from_le_bytes(bytes.as_chunks().0[n]));
    (Digest(high, low), Stamp(stamp))
}

pub fn create_tables(transaction: &WriteTransaction) -> Stored<()> {
    transaction.open_table(BLOCKS)?;
    transaction.open_table(FILTERS)?;
    Ok(())
}

/// Drops the expired entries, unless they may be hiding live ones in `older` runs.
pub fn drop_expired(entries: &mut Vec<Entry>, older: &[Run], now: i64) {
    if older.iter().all(|run| run.expires <= now) {
        entries.retain(|entry| entry.1.expires() > now);
    }
}

/// Adds a layer's marks as a new run.
pub fn flush(
    transaction: &WriteTransaction,
    catalog: &mut Catalog,
    trigger: &str,
    edits: &Edits,
    now: i64,
) -> Stored<()> {
    if edits.forgotten
        && let Some(history) = catalog.histories.remove(trigger)
    {
        catalog.garbage.extend(history.runs.iter().map(|run| run.id));
    }
    let mut entries: Vec<Entry> = edits.marks.iter().map(|(key, stamp)| (*key, *stamp)).collect();
    drop_expired(&mut entries, catalog.runs(trigger), now);
    if !entries.is_empty() {
        entries.sort_unstable_by_key(|entry| entry.0);
        let mut run = Run::new(catalog.new_id(), entries.len() as u64);
        run.write(transaction, 0..run.blocks, &entries)?;
        catalog.histories.entry(trigger.to_owned()).or_default().runs.push(run);
    }
    Ok(())
}

fn all_runs(catalog: &Catalog) -> impl Iterator<Item = &Run> {
    catalog.histories.values().flat_map(|history| &history.runs)
}

pub fn next_expiry(catalog: &Catalog, now: i64) -> Option<i64> {
    all_runs(catalog).map(|run| run.expires).filter(|&expires| expires > now).min()
}

/// The filters that fit in memory, by run. Each is loaded by its first lookup.
pub struct Filters(FxHashMap<u64, Arc<OnceLock<Vec<u64>>>>);

impl Filters {
    pub fn new(catalog: &Catalog, before: Option<&Self>) -> Self {
        // Every filter saves one read a lookup, so the small ones earn their memory best.
        let mut runs: Vec<_> = all_runs(catalog).collect();
        runs.sort_by_key(|run| run.blocks);
        let mut used = 0;
        let fitting = runs.into_iter().take_while(|run| {
            used += run.filter_bytes();
            used <= FILTER_BUDGET
        });
        let kept = |id| before.and_then(|before| before.0.get(&id).cloned()).unwrap_or_default();
        Self(fitting.map(|run| (run.id, kept(run.id))).collect())
    }

    fn of(&self, run: &Run, snapshot: &Snapshot) -> Stored<Option<&[u64]>> {
        let Some(slot) = self.0.get(&run.id) else { return Ok(None) };
        if let Some(words) = slot.get() {
            return Ok(Some(words));
        }
        let mut words = Vec::with_capacity(run.filter_bytes() / 8);
        let table = snapshot.transaction.open_table(FILTERS)?;
        for row in table.range((run.id, 0)..(run.id + 1, 0))? {
            words.extend(row?.1.value().as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
        }
        if words.len() * 8 != run.filter_bytes() {
            return Err(damaged("history lacks a filter"));
        }
        Ok(Some(slot.get_or_init(|| words)))
    }
}

/// Fills in the stamps that are still unknown from the trigger's runs.
pub fn look_up(
    snapshot: &Snapshot,
    trigger: &str,
    digests: &[Digest],
    stamps: &mut [Option<Stamp>],
) -> Stored<()> {
    let table: ReadOnlyTable<_, _> = snapshot.transaction.open_table(BLOCKS)?;
    for run in snapshot.catalog.runs(trigger).iter().rev() {
        let filter = snapshot.filters.of(run, snapshot)?;
        for (&digest, stamp) in digests.iter().zip(&mut *stamps) {
            let block = run.block_of(digest);
            let (word, bits) = digest.filter_bits();
            let word = block as usize * FILTER_WORDS + word;
            if stamp.is_none() && filter.is_none_or(|filter| filter[word] & bits == bits) {
                *stamp = run.read(&table, block, |entries| {
                    let found = entries.binary_search_by_key(&digest, |bytes| entry(bytes).0);
                    found.ok().map(|index| entry(&entries[index]).1)
                })?;
            }
        }
    }
    Ok(())
}
