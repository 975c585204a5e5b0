//! A body store in a local directory.
//!
//! | Path | Holds |
//! |---|---|
//! | `identity` | `triggerd-bodies`, the format version and the store's identity |
//! | `bodies/KEY.data` | the bytes as they were sent |
//! | `bodies/KEY.sums` | a little-endian CRC32C for each whole block |
//! | `bodies/KEY.record`, `uploads/KEY.record` | a record, replaced by renaming `KEY.new` |
//!
//! A body's files share a directory with its record, so syncing the record's name syncs theirs.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File, OpenOptions, TryLockError},
    io::{self, ErrorKind, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use rustix::buffer::spare_capacity;

use super::{Appender, BLOCK_BYTES, BodyStore, Key, Shelf, Span, incomplete};
use crate::error::{Error, Reason, Result};

const IDENTITY: &str = "identity";
const FORMAT: &str = "triggerd-bodies 1 ";
const DATA: &str = "data";
const SUMS: &str = "sums";
const RECORD: &str = "record";
const NEW: &str = "new";
const CHECKSUM_BYTES: u64 = 4;

#[derive(Clone)]
pub struct Directory(Arc<Root>);

struct Root {
    path: PathBuf,
    identity: String,
    /// A second server would sweep away the bodies of the first.
    _lock: File,
}

impl Directory {
    /// Opens and locks the store at `path`, creating it if need be. It blocks.
    pub fn open(path: &Path) -> Result<Self> {
        let root = Root::open(path).map_err(|cause| {
            let action = format!("open the body store {}", path.display());
            Error::io(Reason::StoreUnavailable, action, &cause)
        })?;
        Ok(Self(Arc::new(root)))
    }

    /// Random, and the same for as long as the directory lasts.
    pub fn id(&self) -> &str {
        &self.0.identity
    }

    async fn run<T: Send + 'static>(
        &self,
        action: &'static str,
        work: impl FnOnce(&Root) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let root = self.0.clone();
        off_runtime(action, move || work(&root)).await
    }
}

impl Root {
    fn open(path: &Path) -> io::Result<Self> {
        let create = |path: &Path| DirBuilder::new().recursive(true).mode(0o700).create(path);
        create(path)?;
        let path = path.canonicalize()?;
        let lock = File::open(&path)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                io::Error::other("it is in use; give each server a directory of its own")
            }
            TryLockError::Error(cause) => cause,
        })?;
        let mut root = Self { path, identity: String::new(), _lock: lock };
        root.identity = root.read_or_make_identity()?;
        create(&root.shelf(Shelf::Bodies))?;
        create(&root.shelf(Shelf::Uploads))?;
        root.path.ancestors().take(2).try_for_each(sync_directory)?;
        Ok(root)
    }

    fn read_or_make_identity(&self) -> io::Result<String> {
        let file = self.path.join(IDENTITY);
        if !file.try_exists()? {
            if self.shelf(Shelf::Bodies).try_exists()? {
                let fault = "it has bodies but no identity file; restore that file";
                return Err(io::Error::other(fault));
            }
            replace(&file, format!("{FORMAT}{}\n", Key::random()).as_bytes())?;
        }
        let text = fs::read_to_string(file)?;
        let identity = text.trim_end().strip_prefix(FORMAT).and_then(Key::parse);
        identity.map(|key| key.to_string()).ok_or_else(|| {
            io::Error::other("its format is unknown; use the version of triggerd that wrote it")
        })
    }

    fn shelf(&self, shelf: Shelf) -> PathBuf {
        self.path.join(shelf.name())
    }

    fn file(&self, shelf: Shelf, key: Key, extension: &str) -> PathBuf {
        self.shelf(shelf).join(format!("{key}.{extension}"))
    }

    /// `None` for a file that is missing or too short, unless the store itself has gone, as when
    /// its volume is not mounted.
    fn present<T>(&self, result: io::Result<T>) -> io::Result<Option<T>> {
        match result {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
            {
                fs::metadata(self.path.join(IDENTITY)).map(|_| None)
            }
            other => other.map(Some),
        }
    }

    fn open_at(&self, body: Key, extension: &str, size: u64) -> io::Result<File> {
        let path = self.file(Shelf::Bodies, body, extension);
        let file = private().append(true).create(size == 0).open(path)?;
        let length = file.metadata()?.len();
        if length < size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if length > size {
            file.set_len(size)?;
        }
        Ok(file)
    }

    fn append(&self, body: Key, size: u64) -> io::Result<Files> {
        let data = self.open_at(body, DATA, size)?;
        let sums = self.open_at(body, SUMS, size / BLOCK_BYTES * CHECKSUM_BYTES)?;
        Ok(Files { data: Arc::new(data), sums: Arc::new(sums) })
    }

    /// Opens the files each time, so that a stalled reader holds no descriptor.
    fn read(&self, body: Key, range: Range<u64>) -> io::Result<Span> {
        let file = File::open(self.file(Shelf::Bodies, body, DATA))?;
        let length = (range.end - range.start) as usize;
        let mut data = Vec::with_capacity(length);
        while data.len() < length {
            let offset = range.start + data.len() as u64;
            if rustix::io::pread(&file, spare_capacity(&mut data), offset)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        data.truncate(length);
        let mut checksum = None;
        if range.end > 0 && range.end.is_multiple_of(BLOCK_BYTES) {
            let mut bytes = [0; CHECKSUM_BYTES as usize];
            let offset = (range.end / BLOCK_BYTES - 1) * CHECKSUM_BYTES;
            File::open(self.file(Shelf::Bodies, body, SUMS))?.read_exact_at(&mut bytes, offset)?;
            checksum = Some(u32::from_le_bytes(bytes));
        }
        Ok(Span { data: data.into(), checksum })
    }

    fn remove(&self, shelf: Shelf, key: Key) -> io::Result<()> {
        for extension in [RECORD, NEW, DATA, SUMS] {
            self.present(fs::remove_file(self.file(shelf, key, extension)))?;
        }
        match shelf {
            Shelf::Bodies => Ok(()),
            Shelf::Uploads => sync_directory(&self.shelf(shelf)),
        }
    }

    fn list(&self, shelf: Shelf) -> io::Result<Vec<Key>> {
        let mut keys = BTreeSet::new();
        for entry in fs::read_dir(self.shelf(shelf))? {
            let path = entry?.path();
            keys.extend(path.file_stem().and_then(|stem| Key::parse(stem.to_str()?)));
        }
        Ok(keys.into_iter().collect())
    }
}

#[async_trait]
impl BodyStore for Directory {
    async fn identity(&self) -> Result<String> {
        Ok(self.id().to_owned())
    }

    fn view(&self) -> Arc<dyn BodyStore> {
        Arc::new(self.clone())
    }

    async fn append(&self, body: Key, size: u64) -> Result<Box<dyn Appender>> {
        let files = self.run("open a body", move |root| root.present(root.append(body, size)));
        Ok(Box::new(files.await?.ok_or_else(incomplete)?))
    }

    async fn read(&self, body: Key, range: Range<u64>) -> Result<Span> {
        let span = self.run("read a body", move |root| root.present(root.read(body, range)));
        span.await?.ok_or_else(incomplete)
    }

    async fn put_record(&self, shelf: Shelf, key: Key, record: Bytes) -> Result<()> {
        let work = move |root: &Root| replace(&root.file(shelf, key, RECORD), &record);
        self.run("write a record", work).await
    }

    async fn get_record(&self, shelf: Shelf, key: Key) -> Result<Option<Bytes>> {
        let work = move |root: &Root| root.present(fs::read(root.file(shelf, key, RECORD)));
        Ok(self.run("read a record", work).await?.map(Bytes::from))
    }

    async fn remove(&self, shelf: Shelf, key: Key) -> Result<()> {
        self.run("remove a file", move |root| root.remove(shelf, key)).await
    }

    async fn list(&self, shelf: Shelf) -> Result<Vec<Key>> {
        self.run("list the files", move |root| root.list(shelf)).await
    }
}

/// They stay open between writes, so that a sync learns of every failed write-back.
struct Files {
    data: Arc<File>,
    sums: Arc<File>,
}

#[async_trait]
impl Appender for Files {
    async fn write(&self, data: Vec<Bytes>, checksums: Vec<u32>) -> Result<()> {
        let (mut file, mut sums) = (self.data.clone(), self.sums.clone());
        let checksums: Vec<u8> = checksums.into_iter().flat_map(u32::to_le_bytes).collect();
        off_runtime("write a body", move || {
            data.into_iter().try_for_each(|part| file.write_all(&part))?;
            sums.write_all(&checksums)
        })
        .await
    }

    async fn sync(&self, _size: u64) -> Result<()> {
        let files = [self.data.clone(), self.sums.clone()];
        off_runtime("sync a body", move || files.iter().try_for_each(|file| file.sync_data())).await
    }
}

async fn off_runtime<T: Send + 'static>(
    action: &'static str,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T> {
    let result = tokio::task::spawn_blocking(work).await.map_err(|_| Error::shutting_down())?;
    result.map_err(|cause| {
        Error::io(Reason::StoreUnavailable, format_args!("{action} in the body store"), &cause)
    })
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).mode(0o600);
    options
}

fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let draft = path.with_extension(NEW);
    let mut file = private().create(true).truncate(true).open(&draft)?;
    file.write_all(content)?;
    file.sync_data()?;
    fs::rename(draft, path)?;
    path.parent().map_or(Ok(()), sync_directory)
}

fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
