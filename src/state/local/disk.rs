//! The store's directory. Every write goes through here, so that tests can make it fail.

use std::{
    fmt,
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use redb::{BackendError, StorageBackend};

use crate::error::{Error, Reason, Result, quote};

const FORMAT: u32 = 1;
const FORMAT_FILE: &str = "format";

pub type Stored<T> = Result<T, redb::Error>;

pub fn damaged(what: impl fmt::Display) -> redb::Error {
    redb::Error::Corrupted(what.to_string())
}

pub fn decode<T: prost::Message + Default>(bytes: &[u8]) -> Stored<T> {
    T::decode(bytes).map_err(damaged)
}

pub fn failure(action: impl fmt::Display, cause: redb::Error) -> Error {
    match cause {
        redb::Error::Io(cause) => Error::io(Reason::StoreUnavailable, action, &cause),
        redb::Error::Corrupted(what) => Reason::StoreUnavailable.because(format!(
            "cannot {action}: it is damaged ({what}); restore the directory from a backup"
        )),
        cause => Reason::StoreUnavailable.because(format!("cannot {action}: {cause}")),
    }
}

#[derive(Clone, Debug)]
pub struct Disk {
    dir: PathBuf,
    #[cfg(test)]
    pub faults: std::sync::Arc<super::tests::Faults>,
}

impl Disk {
    pub fn new(dir: &Path) -> Self {
        Self {
            dir: dir.to_owned(),
            #[cfg(test)]
            faults: Default::default(),
        }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Creates the directory if it is new, and refuses a format that this program cannot read.
    pub fn check_format(&self) -> Result<()> {
        let dir = self.dir.display();
        let found = match fs::read_to_string(self.dir.join(FORMAT_FILE)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => self.create(),
            found => found,
        };
        let found = found.map_err(|cause| failure(format_args!("open {dir}"), cause.into()))?;
        if found.trim().parse() == Ok(FORMAT) {
            return Ok(());
        }
        Err(Reason::Unsupported.because(format!(
            "the state in {dir} has format {} and this version reads format {FORMAT}; run the \
             newer triggerd that wrote it",
            quote(found.trim())
        )))
    }

    fn create(&self) -> io::Result<String> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        File::open(self.dir.join(".."))?.sync_all()?;
        let format = format!("{FORMAT}\n");
        self.publish(FORMAT_FILE, |file| file.write_at(format.as_bytes(), 0).and(file.sync()))?;
        Ok(format)
    }

    /// Creates a file that appears whole or not at all. `fill` writes and syncs it.
    pub fn publish<E: From<io::Error>>(
        &self,
        name: &str,
        fill: impl FnOnce(DiskFile) -> Result<(), E>,
    ) -> Result<(), E> {
        let draft = format!("{name}.new");
        let file = self.open(&draft)?;
        file.resize(0)?;
        fill(file)?;
        fs::rename(self.dir.join(draft), self.dir.join(name))?;
        Ok(self.sync()?)
    }

    /// Opens a file, or creates it.
    pub fn open(&self, name: &str) -> io::Result<DiskFile> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        Ok(DiskFile {
            file: options.open(self.dir.join(name))?,
            #[cfg(test)]
            faults: self.faults.clone(),
        })
    }

    /// Makes the names of new files durable.
    pub fn sync(&self) -> io::Result<()> {
        File::open(&self.dir)?.sync_all()
    }
}

#[derive(Debug)]
pub struct DiskFile {
    file: File,
    #[cfg(test)]
    faults: std::sync::Arc<super::tests::Faults>,
}

impl DiskFile {
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        #[cfg(test)]
        self.faults.before_write(&self.file, bytes, offset)?;
        self.file.write_all_at(bytes, offset)
    }

    pub fn resize(&self, length: u64) -> io::Result<()> {
        self.file.set_len(length)
    }

    pub fn sync(&self) -> io::Result<()> {
        #[cfg(test)]
        self.faults.before_sync()?;
        self.file.sync_data()
    }
}

impl StorageBackend for DiskFile {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.file.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.file.read_exact_at(out, offset)?)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        Ok(self.resize(length)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(self.sync()?)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        Ok(self.write_at(bytes, offset)?)
    }
}
