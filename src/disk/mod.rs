//! File access for all that must outlast a crash, behind traits so that tests can put a faulty
//! disk in its place.
//!
//! What a start reads is not always durable. After a kill it may be in the page cache only, and
//! after a failed sync no later sync writes it. So a start syncs the directories that it reads, and
//! writes the last change again before it builds on it.

#[cfg(test)]
mod pages;
mod real;
#[cfg(test)]
pub mod schedule;
#[cfg(test)]
pub mod sim;

use std::{io, ops::Range, sync::Arc};

pub use self::real::{Directory, read_up_to};

/// The folder for copies of bytes that were durable and are no longer intact.
pub const DAMAGED: &str = "damaged";
/// The folder for copies of last writes that were cut off. A crash leaves those, but so can damage.
pub const TRIMMED: &str = "trimmed";

/// One directory. A change to its names is durable only after [`sync`](Self::sync).
pub trait Disk: Send + Sync {
    fn list(&self) -> io::Result<Vec<String>>;
    /// Opens a file for reading.
    fn view(&self, name: &str) -> io::Result<Arc<dyn File>>;
    /// Opens a file for reading and writing.
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;
    /// Makes a file, or empties the one that has this name.
    fn create(&self, name: &str) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// A directory inside this one, made durably if it is missing.
    fn folder(&self, name: &str) -> io::Result<Arc<dyn Disk>>;
    fn space(&self) -> io::Result<Space>;

    fn open_or_create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        match self.open(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => self.create(name),
            opened => opened,
        }
    }

    /// Durably copies the `bytes` at `offset` of `file` into `folder`, and returns the copy's path.
    fn keep_copy(
        &self,
        folder: &str,
        file: &str,
        offset: usize,
        bytes: &[u8],
    ) -> io::Result<String> {
        // Other bytes can come to lie at the same offset, and must not replace these.
        let name = format!("{file}.{offset}.{:08x}", crc_fast::crc32_iscsi(bytes));
        let copies = self.folder(folder)?;
        let copy = copies.open_or_create(&name)?;
        copy.write(&[bytes], 0)?;
        copy.sync()?;
        copies.sync()?;
        Ok(format!("{folder}/{name}"))
    }
}

pub struct Space {
    pub total: u64,
    pub free: u64,
}

pub trait File: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Fills `buffer`. If the file ends first, it fills the start and fails with `UnexpectedEof`.
    fn read_exact(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Fills `buffer` if that needs no wait for the disk.
    fn read_cached(&self, buffer: &mut [u8], offset: u64) -> bool;
    /// After an error, any prefix may have been written.
    fn write(&self, parts: &[&[u8]], offset: u64) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    /// Grows the file to `size` with blocks of its own.
    fn allocate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;

    /// Frees the blocks of a removed file that nobody reads, a few at a time. Closing it would free
    /// them at once, which can hold up every sync on the disk for half a second a GiB.
    fn wear_away(&self) {}

    /// Fills `buffer`, or its start if the file ends first.
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self.read_exact(buffer, offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            result => result,
        }
    }

    /// Exactly `range`, or `UnexpectedEof`.
    fn read_range(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_exact(&mut bytes, range.start).map(|()| bytes)
    }

    fn read_all(&self) -> io::Result<Vec<u8>> {
        self.read_range(0..self.size()?)
    }
}

pub fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// What a log line says of the result of [`Disk::keep_copy`].
pub fn whereabouts(kept: io::Result<String>) -> String {
    match kept {
        Ok(path) => format!("a copy is in {path}"),
        Err(error) => format!("no copy could be kept: {error}"),
    }
}
