//! The database's file, as redb sees it.
//!
//! redb verifies its pages only when it is opened. Later it would serve a damaged one, or copy it
//! under a good checksum. So each page's checksum is noted when it is first read or is written, and
//! compared at every other read. That takes 1 MiB of memory for each GiB of the file.

use std::{fmt, io, num::NonZeroU32, sync::Arc};

use parking_lot::Mutex;
use redb::{BackendError, StorageBackend};

use crate::disk::File;

const PAGE: usize = 4096;

/// By page. They outlast a reopening.
pub type Checksums = Arc<Mutex<Vec<Option<NonZeroU32>>>>;

pub struct Backend {
    pub file: Arc<dyn File>,
    pub checksums: Checksums,
}

impl Backend {
    /// All but the header, which has checksums of its own, is read and written in whole pages.
    fn note(&self, bytes: &[u8], offset: u64, is_written: bool) -> io::Result<()> {
        if offset == 0 {
            return Ok(());
        }
        for (page, bytes) in (offset as usize / PAGE..).zip(bytes.as_chunks::<PAGE>().0) {
            let sum = NonZeroU32::new(crc_fast::crc32_iscsi(bytes)).unwrap_or(NonZeroU32::MAX);
            let mut checksums = self.checksums.lock();
            if checksums.len() <= page {
                checksums.resize(page + 1, None);
            }
            if is_written {
                checksums[page] = Some(sum);
            } else if *checksums[page].get_or_insert(sum) != sum {
                let fault = format!("page {page} is damaged; restore the directory from a backup");
                return Err(io::Error::new(io::ErrorKind::InvalidData, fault));
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Backend")
    }
}

impl StorageBackend for Backend {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.size()?)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.file.read_exact(out, offset)?;
        Ok(self.note(out, offset, false)?)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.checksums.lock().truncate(length as usize / PAGE);
        Ok(self.file.truncate(length)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.file.sync()?)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        self.note(bytes, offset, true)?;
        Ok(self.file.write(&[bytes], offset)?)
    }
}
