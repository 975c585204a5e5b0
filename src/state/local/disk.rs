//! The store's directory and its errors.

use std::{
    fmt, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::backend::Checksums;
use crate::{
    disk::{self, Directory, File},
    error::{Error, Reason, Result, quote},
};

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

#[derive(Clone)]
pub struct Disk {
    pub files: Arc<dyn disk::Disk>,
    /// For errors.
    pub dir: PathBuf,
    pub checksums: Checksums,
}

impl Disk {
    /// Creates the directory if it is new.
    pub fn new(dir: &Path) -> Result<Self> {
        let files = Directory::create(dir).map_err(|cause| cannot_open(dir, cause))?;
        Ok(Self { files: Arc::new(files), dir: dir.to_owned(), checksums: Checksums::default() })
    }

    /// Refuses a format that this program cannot read.
    pub fn check_format(&self) -> Result<()> {
        let found = match self.files.view(FORMAT_FILE).and_then(|file| file.read_all()) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => self.write_format(),
            found => found,
        };
        let found = found.map_err(|cause| cannot_open(&self.dir, cause))?;
        let found = String::from_utf8_lossy(&found);
        if found.trim().parse() == Ok(FORMAT) {
            return Ok(());
        }
        Err(Reason::Unsupported.because(format!(
            "the state in {} has format {} and this version reads format {FORMAT}; run the newer \
             triggerd that wrote it",
            self.dir.display(),
            quote(found.trim())
        )))
    }

    fn write_format(&self) -> io::Result<Vec<u8>> {
        let format = format!("{FORMAT}\n").into_bytes();
        self.publish(FORMAT_FILE, |file| file.write(&[&format], 0).and(file.sync()))?;
        Ok(format)
    }

    /// Creates a file that appears whole or not at all. `fill` writes and syncs it.
    pub fn publish<E: From<io::Error>>(
        &self,
        name: &str,
        fill: impl FnOnce(Arc<dyn File>) -> Result<(), E>,
    ) -> Result<(), E> {
        let draft = format!("{name}.new");
        fill(self.files.create(&draft)?)?;
        self.files.rename(&draft, name)?;
        Ok(self.files.sync()?)
    }
}

fn cannot_open(dir: &Path, cause: io::Error) -> Error {
    failure(format_args!("open {}", dir.display()), cause.into())
}
