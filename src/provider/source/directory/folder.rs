//! A directory that this server has to itself, and the taking away of its acknowledged files.
//!
//! No call can check a file and remove it in one step. So a file is first renamed into a private
//! subdirectory, where no writer can replace it, and checked there. One that fails the check, or
//! that a crash left there, goes back.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::{
    fs::{self, AtFlags, FlockOperation, Mode, OFlags, RenameFlags},
    io::Errno,
};

use crate::{
    error::{Reason, Result},
    message::random_token,
    provider::source::files::{Dir, Stamp, failure},
};

const PRIVATE: &str = ".triggerd";
/// No message has a name that starts with a dot.
const PROBE: &str = ".triggerd-probe";
/// With a token between them, they stay within the 255 bytes of a name.
const MAX_STEM_BYTES: usize = 200;
const MAX_EXTENSION_BYTES: usize = 40;

/// Its methods block.
pub struct Folder {
    pub dir: Dir,
    /// Its descriptor has the lock that keeps other servers out.
    private: Dir,
    /// Without one, files are deleted.
    done: Option<Dir>,
    /// The files that are messages now, under whichever pattern.
    claimed: Mutex<HashSet<OsString>>,
}

/// Keeps a file from becoming a second message.
pub struct Claim {
    folder: Arc<Folder>,
    pub name: OsString,
}

impl Folder {
    pub fn open(path: &Path, move_to: Option<&Path>) -> Result<Self> {
        let dir = Dir::open(path).map_err(|cause| failure("open", path, &cause))?;
        let child = |name: &Path| {
            dir.open_child(name).map_err(|cause| failure("open", &path.join(name), &cause))
        };
        let private = child(PRIVATE.as_ref())?;
        match fs::flock(&private.fd, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => {
                let message = format!("another server or connection is taking files from {path:?}");
                return Err(Reason::BrokerUnavailable.because(message));
            }
            locked => locked.map_err(|cause| failure("lock", path, &cause.into()))?,
        }
        let done = move_to.map(child).transpose()?;
        let folder = Self { dir, private, done, claimed: Mutex::default() };
        folder.probe().map_err(|cause| failure("move files out of", path, &cause))?;
        folder.recover().map_err(|cause| failure("restore files to", path, &cause))?;
        Ok(folder)
    }

    /// Finds out now, and not after a file has been processed, whether files can be moved.
    fn probe(&self) -> io::Result<()> {
        let to = self.done.as_ref().unwrap_or(&self.private);
        if identity(to)? == identity(&self.dir)? {
            return Err(io::Error::other("move_to is that same directory"));
        }
        let flags = OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        fs::openat(&self.dir.fd, PROBE, flags, Mode::RUSR)?;
        let moved = move_file(&self.dir, PROBE.as_ref(), to);
        Ok(fs::unlinkat(&to.fd, moved?, AtFlags::empty())?)
    }

    fn recover(&self) -> io::Result<()> {
        for name in self.private.names()? {
            move_file(&self.private, &name, &self.dir)?;
        }
        Ok(())
    }

    /// Whether the paths still lead to the directories that are open.
    pub fn is_current(&self) -> bool {
        let is_current = |dir: &Dir| {
            let now = Dir::open(&dir.path).and_then(|now| identity(&now));
            now.is_ok_and(|now| identity(dir).is_ok_and(|then| then == now))
        };
        [&self.dir, &self.private].into_iter().chain(&self.done).all(is_current)
    }

    pub fn is_claimed(&self, name: &OsStr) -> bool {
        self.claimed.lock().contains(name)
    }

    pub fn claim(self: &Arc<Self>, name: OsString) -> Option<Claim> {
        let is_new = self.claimed.lock().insert(name.clone());
        is_new.then(|| Claim { folder: self.clone(), name })
    }

    /// Moves or deletes a claimed file, unless it is no longer the version that was delivered.
    /// Tells whether it did.
    pub fn dispose(&self, name: &OsStr, delivered: Stamp) -> io::Result<bool> {
        if self.dir.stamp(name)? != Some(delivered) {
            return Ok(false);
        }
        let aside = match move_file(&self.dir, name, &self.private) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && self.is_current() => {
                return Ok(false);
            }
            moved => moved?,
        };
        let found = self.private.stamp(&aside)?;
        let is_same =
            found.is_some_and(|found| Stamp { changed: delivered.changed, ..found } == delivered);
        let gone = match &self.done {
            _ if !is_same => Ok(false),
            Some(done) => move_file(&self.private, &aside, done).map(|_| true),
            None => fs::unlinkat(&self.private.fd, &aside, AtFlags::empty())
                .map(|()| true)
                .map_err(io::Error::from),
        };
        if !matches!(gone, Ok(true)) {
            move_file(&self.private, &aside, &self.dir)?;
        }
        gone
    }

    /// Makes the disposals durable.
    pub fn sync(&self) -> io::Result<()> {
        let mut all = self.done.iter().chain([&self.private, &self.dir]);
        Ok(all.try_for_each(|dir| fs::fsync(&dir.fd))?)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.folder.claimed.lock().remove(&self.name);
    }
}

fn identity(dir: &Dir) -> io::Result<impl Eq + use<>> {
    let stat = fs::fstat(&dir.fd)?;
    Ok((stat.st_dev, stat.st_ino))
}

/// Never replaces a file. Returns the name that it has there.
fn move_file(from: &Dir, name: &OsStr, to: &Dir) -> io::Result<OsString> {
    let mut new = name.to_owned();
    loop {
        match fs::renameat_with(&from.fd, name, &to.fd, &new, RenameFlags::NOREPLACE) {
            Err(Errno::EXIST) => new = variant(name),
            moved => return Ok(moved.map(|()| new)?),
        }
    }
}

/// Such as `report.3f9a01c2.csv`, which the pattern `*.csv` still takes.
fn variant(name: &OsStr) -> OsString {
    let name = name.as_bytes();
    let dot = name.iter().rposition(|&byte| byte == b'.');
    let dot = dot.filter(|&dot| dot > 0 && name.len() - dot <= MAX_EXTENSION_BYTES);
    let (stem, extension) = name.split_at(dot.unwrap_or(name.len()));
    let stem = &stem[..stem.len().min(MAX_STEM_BYTES)];
    OsString::from_vec([stem, b".", &random_token().as_bytes()[..8], extension].concat())
}
