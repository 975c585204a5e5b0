//! A body store in a local directory.
//!
//! | Path | Holds |
//! |---|---|
//! | `identity` | `triggerd-bodies`, the format version and the store's identity |
//! | `bodies/KEY.data` | the bytes as they were sent |
//! | `bodies/KEY.sums` | a little-endian CRC32C for each whole block |
//! | `bodies/KEY.record`, `uploads/KEY.record` | a record, replaced by renaming `KEY.new` |
//!
//! A body's files are durable, with their names, before a record claims a byte of them.

use std::{
    collections::BTreeSet,
    fs::{self, TryLockError},
    io::{self, ErrorKind},
    ops::Range,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::{Appender, BLOCK_BYTES, BodyStore, Key, Shelf, Span, incomplete};
use crate::{
    disk::{self, Disk, File},
    error::{Error, Reason, Result},
};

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
    disk: Arc<dyn Disk>,
    bodies: Arc<dyn Disk>,
    uploads: Arc<dyn Disk>,
    identity: String,
    /// A record may be visible that is not durable.
    in_doubt: Mutex<bool>,
    /// A second server would sweep away the bodies of the first.
    _lock: Option<fs::File>,
}

impl Directory {
    /// Opens and locks the store at `path`, creating it if need be. It blocks.
    pub fn open(path: &Path) -> Result<Self> {
        let root = disk::Directory::create(path)
            .and_then(|disk| Root::open(Arc::new(disk), Some(lock(path)?)));
        Self::opened(root, path)
    }

    #[cfg(test)]
    pub fn simulated(disk: &dyn Disk) -> Result<Self> {
        Self::opened(disk.folder("store").and_then(|disk| Root::open(disk, None)), "store".as_ref())
    }

    fn opened(root: io::Result<Root>, path: &Path) -> Result<Self> {
        Ok(Self(Arc::new(root.map_err(|cause| cannot_open(path, &cause))?)))
    }

    /// Refuses a store that this program cannot read, and changes nothing in it.
    pub fn check_format(path: &Path) -> Result<()> {
        match fs::read(path.join(IDENTITY)).and_then(|bytes| parse_identity(&bytes)) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => Err(cannot_open(path, &cause)),
            _ => Ok(()),
        }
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

fn cannot_open(path: &Path, cause: &io::Error) -> Error {
    Error::io(Reason::StoreUnavailable, format!("open the body store {}", path.display()), cause)
}

fn lock(path: &Path) -> io::Result<fs::File> {
    let lock = fs::File::open(path)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            Err(io::Error::other("it is in use; give each server a directory of its own"))
        }
        Err(TryLockError::Error(cause)) => Err(cause),
    }
}

fn read_or_make_identity(disk: &dyn Disk) -> io::Result<String> {
    let names = disk.list()?;
    if !names.iter().any(|name| name == IDENTITY) {
        if names.iter().any(|name| name == Shelf::Bodies.name()) {
            return Err(io::Error::other("it has bodies but no identity file; restore that file"));
        }
        let content = format!("{FORMAT}{}\n", Key::random());
        replace(disk, &format!("{IDENTITY}.{NEW}"), IDENTITY, content.as_bytes())?;
    }
    // Also one that a killed process made: the shelves must not outlast it.
    disk.sync()?;
    parse_identity(&disk.view(IDENTITY)?.read_all()?)
}

fn parse_identity(bytes: &[u8]) -> io::Result<String> {
    let text = String::from_utf8_lossy(bytes);
    let identity = text.trim_end().strip_prefix(FORMAT).and_then(Key::parse);
    identity.map(|key| key.to_string()).ok_or_else(|| {
        io::Error::other("its format is unknown; use the version of triggerd that wrote it")
    })
}

fn name(key: Key, extension: &str) -> String {
    format!("{key}.{extension}")
}

impl Root {
    fn open(disk: Arc<dyn Disk>, _lock: Option<fs::File>) -> io::Result<Self> {
        let identity = read_or_make_identity(&*disk)?;
        let bodies = disk.folder(Shelf::Bodies.name())?;
        let uploads = disk.folder(Shelf::Uploads.name())?;
        // A killed process may have renamed a record and not synced that.
        Ok(Self { disk, bodies, uploads, identity, in_doubt: Mutex::new(true), _lock })
    }

    fn shelf(&self, shelf: Shelf) -> &dyn Disk {
        match shelf {
            Shelf::Bodies => &*self.bodies,
            Shelf::Uploads => &*self.uploads,
        }
    }

    fn sync(&self, shelf: Shelf) -> io::Result<()> {
        self.shelf(shelf).sync().inspect_err(|_| *self.in_doubt.lock() = true)
    }

    /// `None` for a file that is missing or too short, unless the store itself has gone, as when
    /// its volume is not mounted.
    fn present<T>(&self, result: io::Result<T>) -> io::Result<Option<T>> {
        match result {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) =>
            {
                self.disk.view(IDENTITY).map(|_| None)
            }
            other => other.map(Some),
        }
    }

    fn open_at(&self, body: Key, extension: &str, size: u64) -> io::Result<Growing> {
        let name = name(body, extension);
        let file = if size == 0 { self.bodies.create(&name) } else { self.bodies.open(&name) }?;
        let length = file.size()?;
        if length < size {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        if length > size {
            file.truncate(size)?;
        }
        Ok(Growing { file, end: size.into() })
    }

    fn append(&self, body: Key, size: u64) -> io::Result<Arc<Files>> {
        let data = self.open_at(body, DATA, size)?;
        let sums = self.open_at(body, SUMS, size / BLOCK_BYTES * CHECKSUM_BYTES)?;
        let (shelf, is_new) = (self.bodies.clone(), AtomicBool::new(size == 0));
        Ok(Arc::new(Files { data, sums, shelf, is_new }))
    }

    /// Opens the files each time, so that a stalled reader holds no descriptor.
    fn read(&self, body: Key, range: Range<u64>) -> io::Result<Span> {
        let data = self.bodies.view(&name(body, DATA))?.read_range(range.clone())?;
        let mut checksum = None;
        if range.end > 0 && range.end.is_multiple_of(BLOCK_BYTES) {
            let mut bytes = [0; CHECKSUM_BYTES as usize];
            let offset = (range.end / BLOCK_BYTES - 1) * CHECKSUM_BYTES;
            self.bodies.view(&name(body, SUMS))?.read_exact(&mut bytes, offset)?;
            checksum = Some(u32::from_le_bytes(bytes));
        }
        Ok(Span { data: data.into(), checksum })
    }

    fn put_record(&self, shelf: Shelf, key: Key, record: &[u8]) -> io::Result<()> {
        replace(self.shelf(shelf), &name(key, NEW), &name(key, RECORD), record)?;
        self.sync(shelf)
    }

    /// What it returns is durable, since a resumed upload sends its message on that word.
    fn get_record(&self, shelf: Shelf, key: Key) -> io::Result<Option<Vec<u8>>> {
        let mut in_doubt = self.in_doubt.lock();
        if *in_doubt {
            self.bodies.sync()?;
            self.uploads.sync()?;
            *in_doubt = false;
        }
        drop(in_doubt);
        self.present(self.shelf(shelf).view(&name(key, RECORD)).and_then(|file| file.read_all()))
    }

    fn remove(&self, shelf: Shelf, key: Key) -> io::Result<()> {
        let data = matches!(shelf, Shelf::Bodies).then(|| self.bodies.open(&name(key, DATA)));
        for extension in [RECORD, NEW, DATA, SUMS] {
            self.present(self.shelf(shelf).remove(&name(key, extension)))?;
        }
        data.iter().flatten().for_each(|data| data.wear_away());
        match shelf {
            Shelf::Bodies => Ok(()),
            Shelf::Uploads => self.sync(shelf),
        }
    }

    fn list(&self, shelf: Shelf) -> io::Result<Vec<Key>> {
        let names = self.shelf(shelf).list()?;
        let keys = names.iter().filter_map(|name| Key::parse(name.split('.').next()?));
        Ok(keys.collect::<BTreeSet<_>>().into_iter().collect())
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
        self.run("write a record", move |root| root.put_record(shelf, key, &record)).await
    }

    async fn get_record(&self, shelf: Shelf, key: Key) -> Result<Option<Bytes>> {
        let work = move |root: &Root| root.get_record(shelf, key);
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
    data: Growing,
    sums: Growing,
    shelf: Arc<dyn Disk>,
    /// Their names have not been synced.
    is_new: AtomicBool,
}

struct Growing {
    file: Arc<dyn File>,
    end: AtomicU64,
}

impl Growing {
    fn append(&self, parts: &[&[u8]]) -> io::Result<()> {
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        self.file.write(parts, self.end.fetch_add(bytes as u64, SeqCst))
    }
}

#[async_trait]
impl Appender for Arc<Files> {
    async fn write(&self, data: Vec<Bytes>, checksums: Vec<u32>) -> Result<()> {
        let files = self.clone();
        let checksums: Vec<u8> = checksums.into_iter().flat_map(u32::to_le_bytes).collect();
        off_runtime("write a body", move || {
            files.data.append(&Vec::from_iter(data.iter().map(|part| &part[..])))?;
            files.sums.append(&[&checksums])
        })
        .await
    }

    async fn sync(&self, _size: u64) -> Result<()> {
        let files = self.clone();
        off_runtime("sync a body", move || {
            files.data.file.sync()?;
            files.sums.file.sync()?;
            if files.is_new.swap(false, SeqCst) { files.shelf.sync() } else { Ok(()) }
        })
        .await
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

/// The caller syncs the directory.
fn replace(disk: &dyn Disk, draft: &str, name: &str, content: &[u8]) -> io::Result<()> {
    let file = disk.create(draft)?;
    file.write(&[content], 0)?;
    file.sync()?;
    disk.rename(draft, name)
}
