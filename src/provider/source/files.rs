//! The regular files of one directory, reached through its descriptor so that no link is followed.
//!
//! Everything here blocks.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, Stat},
    io::Errno,
};

use crate::{
    error::{Error, Reason},
    message::time,
};

const READ: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC);
const NANOS_IN_A_MILLI: i128 = 1_000_000;

pub struct Dir {
    pub fd: OwnedFd,
    pub path: PathBuf,
}

/// One version of one file. Times are in nanoseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp {
    /// First, so that the oldest sorts first.
    pub modified: i128,
    /// No program can set this one back. Renaming moves it too.
    pub changed: i128,
    pub inode: u64,
    pub size: u64,
}

impl Stamp {
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        Ok(Self::from(&fs::fstat(file)?))
    }

    pub fn modified_millis(&self) -> i64 {
        (self.modified / NANOS_IN_A_MILLI) as i64
    }

    pub fn is_unchanged_for(&self, length: Duration) -> bool {
        let age = i128::from(time::now_millis()) - self.changed / NANOS_IN_A_MILLI;
        length.is_zero() || age >= length.as_millis() as i128
    }
}

impl From<&Stat> for Stamp {
    fn from(stat: &Stat) -> Self {
        let nanos = |seconds: i128, nanos: i128| seconds * 1000 * NANOS_IN_A_MILLI + nanos;
        Self {
            modified: nanos(stat.st_mtime.into(), stat.st_mtime_nsec.into()),
            changed: nanos(stat.st_ctime.into(), stat.st_ctime_nsec.into()),
            inode: stat.st_ino,
            size: stat.st_size as u64,
        }
    }
}

impl Dir {
    /// The path is the configuration's, so it may lead through links.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { fd: fs::open(path, READ | OFlags::DIRECTORY, Mode::empty())?, path: path.into() })
    }

    /// Creates it if it is missing.
    pub fn open_child(&self, name: &Path) -> io::Result<Self> {
        match fs::mkdirat(&self.fd, name, Mode::from_raw_mode(0o777)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(cause) => return Err(cause.into()),
        }
        let flags = READ | OFlags::DIRECTORY | OFlags::NOFOLLOW;
        let fd = fs::openat(&self.fd, name, flags, Mode::empty())?;
        fs::fsync(fs::openat(&fd, "..", READ, Mode::empty())?)?;
        Ok(Self { fd, path: self.path.join(name) })
    }

    /// Shows `visit` each regular file whose name is `wanted`, and counts all names.
    pub fn list(
        &self,
        wanted: impl Fn(&OsStr) -> bool,
        mut visit: impl FnMut(&OsStr, Stamp),
    ) -> io::Result<u32> {
        let mut count = 0;
        for entry in fs::Dir::read_from(&self.fd)? {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            count += 1;
            if wanted(name)
                && let Some(stamp) = self.stamp(name)?
            {
                visit(name, stamp);
            }
        }
        Ok(count)
    }

    /// Every name, whatever it stands for.
    pub fn names(&self) -> io::Result<Vec<OsString>> {
        let name = |entry: fs::DirEntry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned();
        let names = fs::Dir::read_from(&self.fd)?.map(|entry| Ok(name(entry?)));
        names.filter(|name| !matches!(name, Ok(name) if name == "." || name == "..")).collect()
    }

    /// `None` unless it is a regular file.
    pub fn stamp(&self, name: &OsStr) -> io::Result<Option<Stamp>> {
        match fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            stat => Ok(regular(&stat?)),
        }
    }

    /// `None` unless the name still stands for the regular file with this inode.
    pub fn open_file(&self, name: &OsStr, inode: u64) -> io::Result<Option<(File, Stamp)>> {
        // Opening a pipe that has taken the file's place must not wait for its writer.
        let flags = READ | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = match fs::openat(&self.fd, name, flags, Mode::empty()) {
            Err(Errno::NOENT | Errno::LOOP | Errno::NXIO) => return Ok(None),
            opened => File::from(opened?),
        };
        let stamp = regular(&fs::fstat(&file)?).filter(|stamp| stamp.inode == inode);
        Ok(stamp.map(|stamp| (file, stamp)))
    }
}

fn regular(stat: &Stat) -> Option<Stamp> {
    (FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile).then(|| stat.into())
}

pub fn failure(action: &str, path: &Path, cause: &io::Error) -> Error {
    Error::io(Reason::BrokerUnavailable, format!("{action} {path:?}"), cause)
}
