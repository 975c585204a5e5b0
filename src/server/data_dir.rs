//! The data directory, which one server has at a time.

use std::{
    fs::{DirBuilder, File, TryLockError},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use crate::error::{Error, Reason, Result};

pub struct DataDir {
    path: PathBuf,
    /// The system lets go of the lock when the process ends, however it ends.
    _lock: File,
}

impl DataDir {
    pub fn lock(path: &Path) -> Result<Self> {
        let shown = path.display();
        let failed = |cause| {
            Error::io(Reason::StoreUnavailable, format!("use the data directory {shown}"), &cause)
        };
        let path = std::path::absolute(path).map_err(failed)?;
        let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
        DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(failed)?;
        // A directory that a power cut can take with it makes nothing in it durable.
        for parent in path.ancestors().skip(1).take(missing) {
            File::open(parent).and_then(|parent| parent.sync_all()).map_err(failed)?;
        }
        let mut options = File::options();
        let lock = options
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path.join("lock"))
            .map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(Reason::WrongState.because(format!(
                "the data directory {shown} is locked: another triggerd is using it; stop that \
                 one, or give another --data-dir"
            ))),
            Err(TryLockError::Error(cause)) => Err(failed(cause)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn broker(&self) -> PathBuf {
        self.path.join("broker")
    }

    pub fn bodies(&self) -> PathBuf {
        self.path.join("bodies")
    }

    pub fn source(&self, connection: &str) -> PathBuf {
        self.path.join(format!("source-{connection}"))
    }

    pub fn state(&self) -> PathBuf {
        self.path.join("state")
    }
}
