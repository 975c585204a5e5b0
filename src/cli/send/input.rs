//! A file or a pipe that can be read again from where the server has it.

use std::{
    collections::VecDeque,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use bytes::{Bytes, BytesMut};
use tokio::{
    fs::File,
    io::{AsyncReadExt, AsyncSeekExt},
};

use crate::cli::{
    download::Prefix,
    failure::{Context, Result},
};

pub const STDIN: &str = "-";
pub const CHUNK_BYTES: usize = 1 << 20;
/// What one read of a pipe gives at most, on Linux by default.
const PIPE_BYTES: usize = 64 << 10;

pub struct Input {
    path: PathBuf,
    file: File,
    /// Known for a regular file, which can be read again and so needs nothing kept.
    size: Option<u64>,
    buffer: BytesMut,
    ended: bool,
    /// What a pipe cannot give again.
    forgotten: Prefix,
    /// A pipe's bytes from `forgotten` to `taken`.
    kept: VecDeque<Bytes>,
    taken: Prefix,
    /// The bytes after `taken` that have been read already.
    ahead: VecDeque<Bytes>,
}

impl Input {
    /// Fails if `path` is plainly not something to send.
    pub fn check(path: &Path) -> Result<()> {
        if path != STDIN && path.metadata().context(reading(path))?.is_dir() {
            return Err(format!("{} is a directory; name the files in it", path.display()).into());
        }
        Ok(())
    }

    pub async fn open(path: &Path) -> Result<Self> {
        let (file, size) = if path == STDIN {
            let stdin = io::stdin().as_fd().try_clone_to_owned().context(reading(path))?;
            (File::from_std(stdin.into()), None)
        } else {
            let file = File::open(path).await.context(reading(path))?;
            let metadata = file.metadata().await.context(reading(path))?;
            (file, metadata.is_file().then_some(metadata.len()))
        };
        Ok(Self {
            path: path.to_owned(),
            file,
            size,
            buffer: BytesMut::new(),
            ended: false,
            forgotten: Prefix::default(),
            kept: VecDeque::new(),
            taken: Prefix::default(),
            ahead: VecDeque::new(),
        })
    }

    /// The full path of a regular file.
    pub fn file_path(&self) -> Option<PathBuf> {
        self.size.and_then(|_| self.path.canonicalize().ok())
    }

    pub fn size(&self) -> Option<u64> {
        self.size
    }

    /// All that `next` has given.
    pub fn taken(&self) -> Prefix {
        self.taken
    }

    /// The bytes of a pipe that are held in case they must be sent again.
    pub fn kept_bytes(&self) -> u64 {
        if self.size.is_some() { 0 } else { self.taken.size() - self.forgotten.size() }
    }

    /// The whole input if it fits one chunk. Takes nothing.
    pub async fn whole_if_small(&mut self) -> Result<Option<Bytes>> {
        let mut length = 0;
        while let Some(bytes) = self.read().await? {
            length += bytes.len();
            self.ahead.push_back(bytes);
            if length > CHUNK_BYTES {
                return Ok(None);
            }
        }
        Ok(Some(self.ahead.make_contiguous().concat().into()))
    }

    /// Takes the next bytes, at most `limit`, as soon as there are any. Cancel-safe.
    pub async fn next(&mut self, limit: usize) -> Result<Option<Bytes>> {
        let next = match self.ahead.pop_front() {
            None => self.read().await?,
            ahead => ahead,
        };
        let Some(mut bytes) = next else { return Ok(None) };
        if bytes.len() > limit {
            self.ahead.push_front(bytes.split_off(limit));
        }
        self.taken.extend(&bytes);
        if self.size.is_none() {
            self.kept.push_back(bytes.clone());
        }
        Ok(Some(bytes))
    }

    /// Lets go of a pipe's bytes before `offset`.
    pub fn forget(&mut self, offset: u64) {
        while self.forgotten.size() < offset
            && let Some(mut bytes) = self.kept.pop_front()
        {
            let wanted = offset - self.forgotten.size();
            if bytes.len() as u64 > wanted {
                self.kept.push_front(bytes.split_off(wanted as usize));
            }
            self.forgotten.extend(&bytes);
        }
    }

    /// Moves to `offset`, or to the end if that comes first, and forgets what is before `durable`.
    pub async fn seek(&mut self, offset: u64, durable: u64) -> Result<()> {
        if offset < self.taken.size() {
            self.rewind().await?;
        }
        let Some(mut left) = offset.checked_sub(self.taken.size()) else {
            return Err("the server has lost the start of the upload, and a pipe cannot be read \
                        twice; run the command again"
                .into());
        };
        while left > 0
            && let Some(bytes) = self.next(left.min(CHUNK_BYTES as u64) as usize).await?
        {
            left -= bytes.len() as u64;
            self.forget(durable);
        }
        self.forget(durable);
        Ok(())
    }

    async fn rewind(&mut self) -> Result<()> {
        if self.size.is_some() {
            self.file.rewind().await.context(reading(&self.path))?;
            self.ahead.clear();
            self.ended = false;
        }
        while let Some(bytes) = self.kept.pop_back() {
            self.ahead.push_front(bytes);
        }
        self.taken = self.forgotten;
        Ok(())
    }

    /// Reads on, keeping nothing: not for use together with `next`. Cancel-safe.
    pub async fn read(&mut self) -> Result<Option<Bytes>> {
        // Short reads share an allocation, so that what is kept costs no more than its length.
        if self.buffer.capacity() < PIPE_BYTES {
            self.buffer = BytesMut::with_capacity(CHUNK_BYTES);
        }
        if !self.ended {
            let read = self.file.read_buf(&mut self.buffer).await;
            self.ended = read.context(reading(&self.path))? == 0;
        }
        Ok((!self.ended).then(|| self.buffer.split().freeze()))
    }
}

fn reading(path: &Path) -> String {
    if path == STDIN { "read standard input".into() } else { format!("read {}", path.display()) }
}
