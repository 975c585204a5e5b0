//! A directory store that can fill up, fail and lose power.

use std::{collections::HashMap, fs::File, ops::Range, os::unix::fs::FileExt, path::Path};

use super::*;

#[derive(Clone)]
pub struct Disk {
    path: PathBuf,
    directory: Directory,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// After this many more changes, all fail.
    changes_left: Option<usize>,
    bodies: HashMap<Key, Sizes>,
}

#[derive(Clone, Copy)]
struct Sizes {
    written: u64,
    synced: u64,
}

impl State {
    fn change(&mut self) -> Result<()> {
        match &mut self.changes_left {
            Some(0) => return Err(Reason::DiskFull.because("the disk is full")),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }
}

impl Disk {
    pub fn open(path: &Path) -> Arc<Self> {
        let directory = Directory::open(path).unwrap();
        Arc::new(Self { path: path.to_owned(), directory, state: Arc::default() })
    }

    pub fn fail_after(&self, changes: Option<usize>) {
        self.state.lock().changes_left = changes;
    }

    /// Replaces what was not synced with a torn tail, and works again.
    pub fn lose_power(&self) {
        let state = std::mem::take(&mut *self.state.lock());
        for (body, Sizes { synced, .. }) in state.bodies {
            for (extension, size) in [("data", synced), ("sums", synced / BLOCK_BYTES * 4)] {
                let path = self.path.join(format!("bodies/{body}.{extension}"));
                if let Ok(file) = File::options().write(true).open(path) {
                    file.set_len(size).unwrap();
                    file.write_all_at(b"torn tail", size).unwrap();
                }
            }
        }
    }
}

#[async_trait]
impl BodyStore for Disk {
    async fn identity(&self) -> Result<String> {
        self.directory.identity().await
    }

    fn view(&self) -> Arc<dyn BodyStore> {
        Arc::new(self.clone())
    }

    async fn append(&self, body: Key, size: u64) -> Result<Box<dyn Appender>> {
        self.state.lock().change()?;
        let files = self.directory.append(body, size).await?;
        self.state.lock().bodies.insert(body, Sizes { written: size, synced: size });
        Ok(Box::new(Watched { files, body, state: self.state.clone() }))
    }

    async fn read(&self, body: Key, range: Range<u64>) -> Result<Span> {
        self.directory.read(body, range).await
    }

    async fn put_record(&self, shelf: Shelf, key: Key, record: Bytes) -> Result<()> {
        self.state.lock().change()?;
        self.directory.put_record(shelf, key, record).await
    }

    async fn get_record(&self, shelf: Shelf, key: Key) -> Result<Option<Bytes>> {
        self.directory.get_record(shelf, key).await
    }

    async fn remove(&self, shelf: Shelf, key: Key) -> Result<()> {
        self.state.lock().change()?;
        self.directory.remove(shelf, key).await
    }

    async fn list(&self, shelf: Shelf) -> Result<Vec<Key>> {
        self.directory.list(shelf).await
    }
}

struct Watched {
    files: Box<dyn Appender>,
    body: Key,
    state: Arc<Mutex<State>>,
}

#[async_trait]
impl Appender for Watched {
    async fn write(&self, data: Vec<Bytes>, checksums: Vec<u32>) -> Result<()> {
        self.state.lock().change()?;
        let size: usize = data.iter().map(Bytes::len).sum();
        self.files.write(data, checksums).await?;
        self.state.lock().bodies.get_mut(&self.body).unwrap().written += size as u64;
        Ok(())
    }

    async fn sync(&self, size: u64) -> Result<()> {
        self.state.lock().change()?;
        self.files.sync(size).await?;
        let mut state = self.state.lock();
        let sizes = state.bodies.get_mut(&self.body).unwrap();
        assert!(size <= sizes.written);
        sizes.synced = size;
        Ok(())
    }
}
