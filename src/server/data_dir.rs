//! The data directory, which one server has at a time.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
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
            Ok(()) => {
                // A Kubernetes volume with fsGroup is root's, and each mount opens all that is in
                // it to the group. There it is the directories inside that keep others out.
                let inside = fs::read_dir(&path).map_err(failed)?.flatten();
                let ours = inside.filter(|entry| is_ours(&entry.file_name().to_string_lossy()));
                for own in ours.map(|entry| entry.path()).chain([path.clone()]) {
                    make_private(&own).map_err(failed)?;
                }
                Ok(Self { path, _lock: lock })
            }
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

fn is_ours(name: &str) -> bool {
    ["broker", "bodies", "state"].contains(&name) || name.starts_with("source-")
}

/// Shuts others out of a directory, if it is this user's and not one for all such as /tmp.
fn make_private(path: &Path) -> io::Result<()> {
    const OTHERS: u32 = 0o077;
    const STICKY: u32 = 0o1000;
    let Ok(found) = fs::metadata(path) else { return Ok(()) };
    let own = found.uid() == rustix::process::geteuid().as_raw() && found.mode() & STICKY == 0;
    if own && found.mode() & OTHERS != 0 {
        fs::set_permissions(path, Permissions::from_mode(found.mode() & !OTHERS))?;
    }
    Ok(())
}
