//! Objects as files in a directory that several servers mount.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Object, Objects, Version, unavailable};
use crate::{
    body::Key,
    error::{Error, Reason, Result},
};

const LOCK: &str = "lock";

/// The directory must exist, so that a volume that is not mounted does not pass for a new store.
pub struct Files(Arc<Path>);

impl Files {
    pub fn new(root: &Path) -> Self {
        Self(root.into())
    }

    /// Gives `work` the root and the path of `name`.
    async fn run<T: Send + 'static>(
        &self,
        action: &'static str,
        name: &str,
        work: impl FnOnce(&Path, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (root, path) = (self.0.clone(), self.0.join(name));
        let task = tokio::task::spawn_blocking(move || {
            fs::metadata(&root)?;
            work(&root, &path)
        });
        task.await.map_err(|cause| unavailable(action, cause))?.map_err(|cause| {
            let action = format_args!("{action} the body store {}", self.0.display());
            Error::io(Reason::StoreUnavailable, action, &cause)
        })
    }
}

#[async_trait]
impl Objects for Files {
    async fn put(&self, name: &str, data: Bytes) -> Result<()> {
        let work = move |root: &Path, path: &Path| publish(root, path, &data, |_| Ok(true));
        self.run("write to", name, work).await.map(drop)
    }

    async fn replace(
        &self,
        name: &str,
        data: Bytes,
        expected: Option<&str>,
    ) -> Result<Option<Version>> {
        let expected = expected.map(str::to_owned);
        self.run("write to", name, move |root, path| {
            let written = publish(root, path, &data, |lock| {
                lock.insert(for_writing().open(root.join(LOCK))?).lock()?;
                Ok(present(fs::read(path))?.map(|data| version(&data)) == expected)
            })?;
            Ok(written.then(|| version(&data)))
        })
        .await
    }

    async fn get(&self, name: &str) -> Result<Option<Object>> {
        self.run("read from", name, |_, path| {
            let data = present(fs::read(path))?;
            Ok(data.map(|data| Object { version: version(&data), data: data.into() }))
        })
        .await
    }

    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        self.run("read from", name, move |_, path| {
            let length = range.end - range.start;
            let mut data = Vec::with_capacity(length as usize);
            if let Some(mut file) = present(File::open(path))? {
                file.seek(SeekFrom::Start(range.start))?;
                file.take(length).read_to_end(&mut data)?;
            }
            Ok(data.into())
        })
        .await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.run("list", folder, |_, folder| {
            let (mut names, mut folders) = (Vec::new(), vec![PathBuf::new()]);
            while let Some(inner) = folders.pop() {
                for entry in present(fs::read_dir(folder.join(&inner)))?.into_iter().flatten() {
                    let entry = entry?;
                    let name = inner.join(entry.file_name());
                    if entry.file_type()?.is_dir() {
                        folders.push(name);
                    } else if name.extension().is_none() {
                        names.push(name.to_string_lossy().into_owned());
                    }
                }
            }
            Ok(names)
        })
        .await
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.run("delete from", name, |root, path| {
            present(fs::remove_file(path))?;
            let Some(folder) = path.parent() else { return Ok(()) };
            present(sync_directory(folder))?;
            // A body's own folder goes with its last file, and refuses to go before.
            if folder.parent().is_some_and(|shelf| shelf != root && shelf.starts_with(root)) {
                let _ = fs::remove_dir(folder);
            }
            Ok(())
        })
        .await
    }

    async fn clear(&self, folder: &str) -> Result<()> {
        let work = |_: &Path, folder: &Path| present(fs::remove_dir_all(folder)).map(drop);
        self.run("delete from", folder, work).await
    }
}

/// Writes a draft, and renames it if `allowed`, which may take a lock that lasts until then.
fn publish(
    root: &Path,
    path: &Path,
    data: &[u8],
    allowed: impl FnOnce(&mut Option<File>) -> io::Result<bool>,
) -> io::Result<bool> {
    let folders = || path.ancestors().skip(1).take_while(|folder| folder.starts_with(root));
    if let Some(folder) = path.parent() {
        DirBuilder::new().recursive(true).mode(0o770).create(folder)?;
    }
    let draft = path.with_extension(Key::random().to_string());
    let attempt = || {
        let mut file = for_writing().open(&draft)?;
        file.write_all(data)?;
        file.sync_data()?;
        let mut lock = None;
        let allowed = allowed(&mut lock)?;
        if allowed {
            fs::rename(&draft, path)?;
        }
        io::Result::Ok(allowed)
    };
    match attempt() {
        Ok(true) => folders().try_for_each(sync_directory).map(|()| true),
        refused => {
            let _ = fs::remove_file(&draft);
            refused
        }
    }
}

/// Servers that run as different users can share a group.
fn for_writing() -> fs::OpenOptions {
    let mut options = File::options();
    options.write(true).create(true).truncate(false).mode(0o660);
    options
}

fn version(data: &[u8]) -> Version {
    format!("{:x}-{:x}", data.len(), crc_fast::crc64_nvme(data))
}

fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
