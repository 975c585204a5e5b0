//! The write-ahead journal.
//!
//! A record is three little-endian `u32`s and a payload: the payload's length, its CRC-32C, and a
//! seal over those two, the journal's number and the record's offset. The seal is keyed, so that
//! neither stale blocks nor a message's own bytes can pass for a record.

use std::{io, sync::Arc};

use crc_fast::CrcAlgorithm;

use super::{
    disk::{Disk, Stored, damaged, failure},
    layer::Layer,
    runs::Secret,
};
use crate::{
    disk::{File, TRIMMED, whereabouts},
    error::{Reason, Result},
};

const PREFIX: &str = "journal-";
const HEADER: usize = 12;
/// Zeros written ahead of small records. Syncing an overwrite needs no metadata, and is quicker.
/// Tests write few, so that they also pass their end.
const PADDING: usize = if cfg!(test) { 1 << 10 } else { 128 << 10 };
const SMALL_RECORD: usize = 8 << 10;

pub struct Journal {
    disk: Disk,
    secret: Secret,
    generation: u64,
    /// The very first is created by the first append.
    file: Option<Arc<dyn File>>,
    /// Where the last confirmed record ends, and where the zeros after it do.
    end: u64,
    padded: u64,
    /// Unconfirmed bytes may follow `end`.
    torn: bool,
}

/// The numbers of the journals on disk, in order.
pub fn generations(disk: &Disk) -> io::Result<Vec<u64>> {
    let names = disk.files.list()?;
    let numbers = names.iter().filter_map(|name| name.strip_prefix(PREFIX)?.parse().ok());
    let mut found: Vec<u64> = numbers.collect();
    found.sort_unstable();
    Ok(found)
}

pub fn file_name(generation: u64) -> String {
    format!("{PREFIX}{generation}")
}

/// Deletes the journals whose layers are in redb.
pub fn remove_flushed(disk: &Disk, flushed: u64) -> io::Result<()> {
    let mut old = generations(disk)?.into_iter().filter(|&generation| generation <= flushed);
    old.try_for_each(|generation| disk.files.remove(&file_name(generation)))
}

fn checksum(payload: &[u8]) -> u32 {
    crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, payload) as u32
}

impl Journal {
    /// Replays the journals after `flushed`, into the active layer and perhaps a frozen one.
    pub fn recover(
        disk: &Disk,
        secret: Secret,
        flushed: u64,
    ) -> Stored<(Self, Layer, Option<Layer>)> {
        let mut found = generations(disk)?;
        found.retain(|&generation| generation > flushed);
        if !found.iter().copied().eq((flushed + 1..=flushed + 2).take(found.len())) {
            return Err(damaged(format!("journals {found:?} do not follow number {flushed}")));
        }
        let (disk, generation) = (disk.clone(), flushed + 1);
        let mut journal =
            Self { disk, secret, generation, file: None, end: 0, padded: 0, torn: false };
        let mut frozen = None;
        if found.len() == 2 {
            frozen = Some(journal.replay(false)?);
            journal.generation += 1;
        }
        let mut active = Layer::new(generation);
        if !found.is_empty() {
            active = journal.replay(true)?;
            // What a killed process left unsynced is visible from now on, so it must last.
            journal.trim()?;
        }
        remove_flushed(&journal.disk, flushed)?;
        Ok((journal, active, frozen))
    }

    fn replay(&mut self, is_last: bool) -> Stored<Layer> {
        let name = file_name(self.generation);
        let bytes = self.disk.files.view(&name)?.read_all()?;
        let mut layer = Layer::new(self.generation);
        let (mut last, mut end) = (0, 0);
        while let Some(payload) = self.record_at(&bytes, end) {
            layer.apply(payload, |_, _| true)?;
            (last, end) = (end, end + HEADER + payload.len());
        }
        if bytes[end..].iter().any(|&byte| byte != 0) {
            if !is_last || (end..bytes.len()).any(|at| self.record_at(&bytes, at).is_some()) {
                return Err(damaged(format!("{name} has a bad record at byte {end}")));
            }
            let kept = whereabouts(self.disk.files.keep_copy(TRIMMED, &name, end, &bytes[end..]));
            tracing::warn!(journal = name, offset = end, "trimming an incomplete record; {kept}");
        }
        if is_last {
            // If its sync failed, the page cache alone has it, and no later sync would write it.
            self.open()?.write(&[&bytes[last..end]], last as u64)?;
        }
        self.end = end as u64;
        Ok(layer)
    }

    fn record_at<'a>(&self, bytes: &'a [u8], at: usize) -> Option<&'a [u8]> {
        let (header, rest) = bytes[at..].split_first_chunk::<HEADER>()?;
        let [length, sum, seal] = [0, 1, 2].map(|n| u32::from_le_bytes(header.as_chunks().0[n]));
        let payload = rest.get(..length as usize).filter(|payload| !payload.is_empty())?;
        (seal == self.seal(at as u64, length, sum) && sum == checksum(payload)).then_some(payload)
    }

    fn seal(&self, offset: u64, length: u32, sum: u32) -> u32 {
        let fields = [self.generation, offset, length.into(), sum.into()].map(u64::to_le_bytes);
        self.secret.digest(fields.as_flattened()).0 as u32
    }

    pub fn len(&self) -> u64 {
        self.end
    }

    /// Writes `commits` as one record and syncs it.
    pub fn append(&mut self, commits: &[&[u8]]) -> Result<()> {
        let length = u32::try_from(commits.iter().map(|commit| commit.len()).sum::<usize>())
            .map_err(|_| {
                Reason::LimitExceeded.because("a commit to the state is above 4 GiB; split it")
            })?;
        if length == 0 {
            return Ok(());
        }
        let refused = |cause: io::Error| failure("write the state", cause.into());
        self.trim_if_torn().map_err(refused)?;
        let record = self.frame(commits, length);
        let (end, written) = (self.end, record.len() as u64);
        let file = self.open().map_err(refused)?;
        if let Err(cause) = file.write(&[&record], end).and_then(|()| file.sync()) {
            self.torn = true;
            // Unless it is cut off, the record may be replayed after a restart.
            return Err(match self.trim() {
                Ok(()) => refused(cause),
                Err(_) => Reason::OutcomeUnknown
                    .because(format!("cannot write the state: {cause}; check its disk")),
            });
        }
        self.padded = self.padded.max(end + written);
        self.end += HEADER as u64 + u64::from(length);
        Ok(())
    }

    fn frame(&self, commits: &[&[u8]], length: u32) -> Vec<u8> {
        let size = HEADER + length as usize;
        let mut record = Vec::with_capacity(size);
        record.resize(HEADER, 0);
        commits.iter().for_each(|commit| record.extend_from_slice(commit));
        let sum = checksum(&record[HEADER..]);
        let header = [length, sum, self.seal(self.end, length, sum)].map(u32::to_le_bytes);
        record[..HEADER].copy_from_slice(header.as_flattened());
        if size <= SMALL_RECORD && self.end + size as u64 > self.padded {
            record.resize(size + PADDING, 0);
        }
        record
    }

    /// Moves on to the next journal, and returns its number.
    pub fn rotate(&mut self) -> io::Result<u64> {
        self.trim_if_torn()?;
        let file = self.create(self.generation + 1)?;
        self.generation += 1;
        (self.file, self.end, self.padded) = (Some(file), 0, 0);
        Ok(self.generation)
    }

    fn open(&mut self) -> io::Result<Arc<dyn File>> {
        let file = self.file.clone().map_or_else(|| self.create(self.generation), Ok)?;
        Ok(self.file.insert(file).clone())
    }

    /// Opens a journal, and durably creates it if it is missing.
    fn create(&self, generation: u64) -> io::Result<Arc<dyn File>> {
        let file = self.disk.files.open_or_create(&file_name(generation))?;
        self.disk.files.sync().map(|()| file)
    }

    fn trim_if_torn(&mut self) -> io::Result<()> {
        if self.torn { self.trim() } else { Ok(()) }
    }

    fn trim(&mut self) -> io::Result<()> {
        self.padded = self.end;
        if let Some(file) = &self.file {
            file.truncate(self.end)?;
            file.sync()?;
        }
        self.torn = false;
        Ok(())
    }
}
