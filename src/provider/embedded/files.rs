//! The log's directory: its names, its reserve of space and its folder for damage.

use std::{fmt, io, sync::Arc};

use parking_lot::Mutex;

use super::{
    record::{self, HEADER, PREAMBLE, Stamper},
    scan::{Scan, scan},
    summary::Summary,
};
use crate::disk::{DAMAGED, Disk, File, TRIMMED, is_full, whereabouts};

pub const RESERVE: &str = "reserve";
pub const TEMPORARY: &str = ".tmp";
pub const INDEX: &str = ".index";
const LOG: &str = ".log";
/// The reserve is given up a slice at a time, lest another writer to the disk take it all.
const RESERVE_SLICES: u64 = 64;

/// A segment stands in the log's order for those numbered `first` to `last`. One that the writer
/// began has all three numbers alike; one that replaces others has a later `id` than they have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    pub first: u64,
    pub last: u64,
    pub id: u64,
}

impl SegmentName {
    pub fn original(id: u64) -> Self {
        Self { first: id, last: id, id }
    }

    pub fn parse(file: &str) -> Option<Self> {
        let mut numbers = file.strip_suffix(LOG)?.split('-').map(|number| number.parse().ok());
        let name = Self { first: numbers.next()??, last: numbers.next()??, id: numbers.next()?? };
        (name.log() == file).then_some(name)
    }

    pub fn replaces(&self, other: &Self) -> bool {
        self.id > other.id && self.first <= other.first && other.last <= self.last
    }

    pub fn log(&self) -> String {
        format!("{self}{LOG}")
    }

    pub fn index(&self) -> String {
        format!("{self}{INDEX}")
    }
}

impl fmt::Display for SegmentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:010}-{:010}-{:010}", self.first, self.last, self.id)
    }
}

/// An open segment. It stays readable after it is deleted.
pub struct SegmentFile {
    pub name: SegmentName,
    pub file: Arc<dyn File>,
    pub stamper: Stamper,
}

pub struct Files {
    pub disk: Arc<dyn Disk>,
    salt: u64,
    reserve_bytes: u64,
    reserve: Mutex<Arc<dyn File>>,
}

impl Files {
    pub fn open(disk: Arc<dyn Disk>, salt: u64, reserve_bytes: u64) -> io::Result<Self> {
        let reserve = disk.open_or_create(RESERVE)?;
        // Its preamble is the spare copy of the salt, for when the only segment's is damaged.
        let mut start = [0; PREAMBLE];
        reserve.read(&mut start, 0)?;
        let written = reserve.write(&[&record::preamble(salt)], 0);
        if start[..] != record::preamble(salt) {
            written?;
        }
        reserve.sync()?;
        disk.sync()?;
        Ok(Self { disk, salt, reserve_bytes, reserve: Mutex::new(reserve) })
    }

    pub fn preamble(&self) -> Vec<u8> {
        record::preamble(self.salt)
    }

    pub fn segment(&self, name: SegmentName, file: Arc<dyn File>) -> Arc<SegmentFile> {
        Arc::new(SegmentFile { name, file, stamper: Stamper::new(self.salt, name.id) })
    }

    /// Opens a segment, and mends its preamble if that is damaged.
    pub fn open_segment(&self, name: SegmentName) -> io::Result<Arc<SegmentFile>> {
        let (file, mut start) = (self.disk.open(&name.log())?, [0; PREAMBLE]);
        file.read(&mut start, 0)?;
        if start[..] != self.preamble() {
            self.set_aside(&name.log(), 0, &start);
            file.write(&[&self.preamble()], 0)?;
        }
        Ok(self.segment(name, file))
    }

    /// Makes a file that appears whole or not at all. The caller syncs the directory.
    pub fn publish(
        &self,
        name: &str,
        fill: impl FnOnce(&Arc<dyn File>) -> io::Result<()>,
    ) -> io::Result<Arc<dyn File>> {
        let temporary = format!("{name}{TEMPORARY}");
        let file = self.disk.create(&temporary)?;
        let written = file.write(&[&self.preamble()], 0).and_then(|()| fill(&file));
        let published =
            written.and_then(|()| file.sync()).and_then(|()| self.disk.rename(&temporary, name));
        if published.is_err() {
            // Recovery removes it if this cannot.
            let _ = self.disk.remove(&temporary);
        }
        published.map(|()| file)
    }

    pub fn remove_if_present(&self, name: &str) -> io::Result<()> {
        match self.disk.remove(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// An index only saves time, so it is not synced and a failure is no error.
    pub fn write_index(&self, name: SegmentName, summary: &Summary) {
        let id = name.id.to_le_bytes();
        let bytes = record::with_checksum([&self.preamble(), &id[..], summary.bytes()].concat());
        let written = self.disk.create(&name.index()).and_then(|file| file.write(&[&bytes], 0));
        if let Err(error) = written {
            tracing::warn!(segment = %name, %error, "cannot write an index; a restart rebuilds it");
            let _ = self.disk.remove(&name.index());
        }
    }

    /// The summary of a sealed segment, from its index if that is intact.
    pub fn summary(&self, segment: &SegmentFile) -> io::Result<Summary> {
        let name = segment.name;
        let index = self.disk.open(&name.index()).and_then(|file| file.read_all());
        let start = [&self.preamble(), &name.id.to_le_bytes()[..]].concat();
        let content = index.as_deref().ok().and_then(record::checked);
        if let Some(bytes) = content.and_then(|content| content.strip_prefix(&start[..])) {
            return Ok(Summary::from_bytes(bytes.to_vec()));
        }
        tracing::warn!(segment = %name, "rebuilding a missing or damaged index from the log");
        let summary = self.scan(segment, true)?.summary;
        self.write_index(name, &summary);
        Ok(summary)
    }

    /// Reads a whole segment and sets its damage aside. The caller syncs one that is not sealed.
    pub fn scan(&self, segment: &SegmentFile, sealed: bool) -> io::Result<Scan> {
        let bytes = segment.file.read_all()?;
        let found = scan(&bytes, segment.stamper, sealed);
        let name = segment.name.log();
        for stretch in &found.damage {
            self.set_aside(&name, stretch.start, &bytes[stretch.clone()]);
        }
        if found.doubtful_tail {
            self.set_aside(&name, found.end, &bytes[found.end..]);
        } else if bytes.iter().skip(found.end + HEADER).any(|&byte| byte != 0) {
            // More than a full stop follows the last record.
            let (offset, kept) =
                (found.end, self.keep(TRIMMED, &name, found.end, &bytes[found.end..]));
            tracing::warn!(file = name, offset, "trimming an incomplete last write; {kept}");
        }
        if found.durable < found.end {
            // If its sync failed, the page cache alone has it, and no later sync would write it.
            let last_write = &bytes[found.durable..found.end];
            self.with_reserve(|| segment.file.write(&[last_write], found.durable as u64))?;
        }
        Ok(found)
    }

    /// Reports damaged bytes and keeps a copy of them.
    pub fn set_aside(&self, file: &str, offset: usize, bytes: &[u8]) {
        let (kept, bytes) = (self.keep(DAMAGED, file, offset, bytes), bytes.len());
        tracing::error!(file, offset, bytes, "the message log is damaged here; {kept}");
    }

    fn keep(&self, folder: &str, file: &str, offset: usize, bytes: &[u8]) -> String {
        whereabouts(self.with_reserve(|| self.disk.keep_copy(folder, file, offset, bytes)))
    }

    /// Repeats `write`, which must be safe to repeat, with more of the reserve until it fits.
    pub fn with_reserve<T>(&self, mut write: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match write() {
                Err(error) if is_full(&error) && self.spend_reserve(0, 0)? => {}
                result => return result,
            }
        }
    }

    /// Whether `bytes` more fit on the disk, if need be in up to half of the reserve.
    pub fn make_room(&self, bytes: u64) -> io::Result<bool> {
        let lacking = bytes.saturating_sub(self.disk.space()?.free);
        Ok(lacking == 0 || self.spend_reserve(lacking, self.reserve_bytes / 2)?)
    }

    fn spend_reserve(&self, bytes: u64, keep: u64) -> io::Result<bool> {
        let reserve = self.reserve.lock();
        let spare = reserve.size()?.saturating_sub(PREAMBLE as u64);
        if spare <= keep || spare - keep < bytes {
            return Ok(false);
        }
        let left = spare.saturating_sub(bytes.max(self.reserve_bytes / RESERVE_SLICES));
        reserve.truncate(PREAMBLE as u64 + left)?;
        // Some file systems hand the blocks out again only once this is durable.
        reserve.sync()?;
        Ok(true)
    }

    /// Whether the disk could hold the whole reserve and a little more.
    pub fn has_room_for_sends(&self) -> io::Result<bool> {
        let room = self.disk.space()?.free.saturating_add(self.reserve.lock().size()?);
        Ok(room > self.reserve_bytes + self.reserve_bytes / 8)
    }

    /// Brings the reserve back to its full size, if the disk has room.
    pub fn refill_reserve(&self) -> io::Result<()> {
        let reserve = self.reserve.lock();
        let (size, wanted) = (reserve.size()?, PREAMBLE as u64 + self.reserve_bytes);
        if size >= wanted {
            return Ok(());
        }
        reserve.allocate(wanted)
    }
}
