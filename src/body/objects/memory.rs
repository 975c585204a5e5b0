//! Objects in memory, which tests can watch and disturb.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Object, Objects, Version, unavailable, within};
use crate::{body::BLOCK_BYTES, error::Result};

#[derive(Default)]
pub struct Memory {
    pub objects: Mutex<BTreeMap<String, (Bytes, Version)>>,
    /// After this many more calls, all fail.
    pub calls_left: Mutex<Option<usize>>,
    /// While it is set, calls wait.
    pub paused: watch::Sender<bool>,
    /// Each conditional write is made twice, as when its first answer is lost.
    pub repeats: AtomicBool,
    /// The next listing of one body's references finds none.
    pub misses_references: AtomicBool,
    pub calls: AtomicUsize,
}

impl Memory {
    pub fn new() -> Arc<Self> {
        Arc::default()
    }

    pub fn names(&self, start: &str) -> Vec<String> {
        self.objects.lock().keys().filter(|name| name.starts_with(start)).cloned().collect()
    }

    /// Whether any body's record or bytes are here.
    pub fn has_bodies(&self) -> bool {
        !self.names("bodies/").is_empty() || !self.names("parts/").is_empty()
    }

    async fn call(&self) -> Result<()> {
        tokio::task::yield_now().await;
        self.paused.subscribe().wait_for(|paused| !paused).await.unwrap();
        self.calls.fetch_add(1, SeqCst);
        match &mut *self.calls_left.lock() {
            Some(0) => return Err(unavailable("reach", "it is down")),
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }
}

#[async_trait]
impl Objects for Memory {
    fn part_bytes(&self) -> u64 {
        2 * BLOCK_BYTES
    }

    async fn put(&self, name: &str, data: Bytes) -> Result<()> {
        self.call().await?;
        self.objects.lock().insert(name.to_owned(), (data, rand::random::<u64>().to_string()));
        Ok(())
    }

    async fn replace(
        &self,
        name: &str,
        data: Bytes,
        expected: Option<&str>,
    ) -> Result<Option<Version>> {
        self.call().await?;
        let (mut objects, version) = (self.objects.lock(), rand::random::<u64>().to_string());
        if objects.get(name).map(|(_, version)| version.as_str()) != expected {
            return Ok(None);
        }
        objects.insert(name.to_owned(), (data, version.clone()));
        Ok((!self.repeats.load(SeqCst)).then_some(version))
    }

    async fn get(&self, name: &str) -> Result<Option<Object>> {
        self.call().await?;
        Ok(self.objects.lock().get(name).cloned().map(|(data, version)| Object { data, version }))
    }

    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        Ok(self.get(name).await?.map(|object| within(&object.data, range)).unwrap_or_default())
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.call().await?;
        if folder.starts_with("references/") && self.misses_references.swap(false, SeqCst) {
            return Ok(Vec::new());
        }
        let names = self.names(&format!("{folder}/"));
        Ok(names.iter().map(|name| name[folder.len() + 1..].to_owned()).collect())
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.call().await?;
        self.objects.lock().remove(name);
        Ok(())
    }

    async fn clear(&self, folder: &str) -> Result<()> {
        self.call().await?;
        self.objects.lock().retain(|name, _| !name.starts_with(&format!("{folder}/")));
        Ok(())
    }
}
