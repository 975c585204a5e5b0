//! A directory that this server has to itself, and the taking away of its acknowledged files.
//!
//! No call can check a file and remove it in one step. So a file is first renamed into a private
//! subdirectory, where no writer can replace it, and checked there. One that fails the check goes
//! back. So does one that a crash left there, unless it is on the list of those that were leaving:
//! the renaming has given it a new id, so nobody could tell that it came twice.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::FileExt,
    },
    path::Path,
    sync::Arc,
};

use parking_lot::{Mutex, MutexGuard};
use rustix::{
    fs::{self, AtFlags, FlockOperation, Mode, OFlags, RenameFlags},
    io::Errno,
};

use crate::{
    disk::read_up_to,
    error::{Reason, Result},
    message::random_token,
    provider::source::files::{Dir, Stamp, failure},
};

const PRIVATE: &str = ".triggerd";
/// No message has a name that starts with a dot.
const PROBE: &str = ".triggerd-probe";
const LEAVING: &str = ".leaving";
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
    /// The versions that were last acknowledged. Older ones may follow, and do no harm.
    leaving: Mutex<File>,
    /// The server's user, if the sticky bit lets it remove only its own files.
    only_of: Option<u32>,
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
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let leaving = fs::openat(&private.fd, LEAVING, flags, Mode::from_raw_mode(0o666));
        let leaving = leaving.map_err(|cause| failure("write in", &private.path, &cause.into()))?;
        let only_of = sole_owner(&dir).map_err(|cause| failure("open", path, &cause))?;
        let leaving = Mutex::new(leaving.into());
        let folder = Self { dir, private, done, leaving, only_of, claimed: Mutex::default() };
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
        let moved = move_file(&self.dir, PROBE.as_ref(), to).inspect_err(|_| {
            let _ = fs::unlinkat(&self.dir.fd, PROBE, AtFlags::empty());
        });
        Ok(fs::unlinkat(&to.fd, moved?, AtFlags::empty())?)
    }

    fn recover(&self) -> io::Result<()> {
        let list = self.leaving.lock();
        let listed = read_up_to(&list, 0, Stamp::of(&*list)?.size)?;
        for name in self.private.names()?.into_iter().filter(|name| name != LEAVING) {
            let found = self.private.stamp(&name)?.map(version);
            self.move_on(&name, found.is_some_and(|found| listed.as_chunks().0.contains(&found)))?;
        }
        Ok(())
    }

    /// Refuses a file that would be delivered for ever, since it could not be taken away.
    pub fn check_removable(&self, name: &OsStr) -> io::Result<()> {
        let Some(user) = self.only_of else { return Ok(()) };
        match fs::statat(&self.dir.fd, name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) if stat.st_uid != user => Err(Errno::PERM.into()),
            _ => Ok(()),
        }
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

    /// Lists the files that are about to leave. No other list replaces it while the guard lives.
    pub fn begin_disposal(&self, delivered: impl Iterator<Item = Stamp>) -> MutexGuard<'_, File> {
        let list = self.leaving.lock();
        // A full disk must not keep files from leaving. Without the list they only come again.
        let _ = list.write_all_at(&delivered.flat_map(version).collect::<Vec<_>>(), 0);
        list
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
        self.move_on(&aside, self.private.stamp(&aside)?.map(version) == Some(version(delivered)))
    }

    /// Takes a file out of the private directory, and tells whether it is gone or has gone back.
    fn move_on(&self, aside: &OsStr, is_acknowledged: bool) -> io::Result<bool> {
        let gone = match &self.done {
            _ if !is_acknowledged => Ok(false),
            Some(done) => move_file(&self.private, aside, done).map(|_| true),
            None => fs::unlinkat(&self.private.fd, aside, AtFlags::empty())
                .map(|()| true)
                .map_err(io::Error::from),
        };
        if !matches!(gone, Ok(true)) {
            move_file(&self.private, aside, &self.dir)?;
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

/// What a renaming leaves of a stamp.
fn version(stamp: Stamp) -> [u8; 32] {
    let mut bytes = [0; 32];
    bytes[..16].copy_from_slice(&stamp.modified.to_le_bytes());
    bytes[16..24].copy_from_slice(&stamp.inode.to_le_bytes());
    bytes[24..].copy_from_slice(&stamp.size.to_le_bytes());
    bytes
}

fn sole_owner(dir: &Dir) -> io::Result<Option<u32>> {
    let (stat, user) = (fs::fstat(&dir.fd)?, rustix::process::geteuid());
    let is_sticky = Mode::from_raw_mode(stat.st_mode).contains(Mode::SVTX);
    Ok(Some(user.as_raw()).filter(|&id| is_sticky && !user.is_root() && id != stat.st_uid))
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
