//! Bodies that a source lends from where they lie, without a copy in the store.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use async_stream::try_stream;
use bytes::Bytes;
use futures_util::Stream;
use parking_lot::Mutex;
use tokio::task::{JoinHandle, spawn_blocking};

use super::{
    BLOCK_BYTES, Bodies, BodyHold, Extent, Key, manifest, pace::Pace, reader::MAX_CHUNK_BYTES,
};
use crate::{
    budget::Charge,
    error::{Error, Reason, Result},
    message::{Manifest, Message},
};

/// Stands where a manifest has its store's identity.
const IN_PLACE: &str = "in place";

/// A body that does not change.
pub trait Original: Send + Sync + 'static {
    /// Exactly `range`, or [`Reason::UploadAborted`] if the body has changed after all. It blocks.
    fn read(&self, range: Range<u64>) -> Result<Bytes>;
}

pub(super) type Originals = Arc<Mutex<HashMap<String, Arc<Entry>>>>;

pub(super) struct Entry {
    original: Box<dyn Original>,
    /// The checksums that readers have passed, a chunk or more apart, so that one can resume there.
    milestones: Mutex<Vec<Extent>>,
    /// A reader has found that the body is no longer what was lent.
    changed: AtomicBool,
}

/// While this exists, its body can be opened.
pub struct Lent {
    originals: Originals,
    name: String,
    entry: Arc<Entry>,
}

impl Manifest {
    /// Of a body that is [lent](Bodies::lend) under this id.
    pub fn in_place(id: &str, size: u64) -> Self {
        // No key looks like this, so the collector takes no interest.
        let (store, body) = (IN_PLACE.to_owned(), format!("lent-{id}"));
        Self { version: Self::VERSION, store, body, size: Some(size), reference: String::new() }
    }

    pub fn is_in_place(&self) -> bool {
        self.store == IN_PLACE
    }
}

impl Bodies {
    /// Takes the place of an earlier loan of the same body.
    pub fn lend(&self, manifest: &Manifest, original: impl Original) -> Lent {
        let (milestones, changed) = Default::default();
        let entry = Arc::new(Entry { original: Box::new(original), milestones, changed });
        self.originals.lock().insert(manifest.body.clone(), entry.clone());
        Lent { originals: self.originals.clone(), name: manifest.body.clone(), entry }
    }

    pub(super) fn has_changed(&self, lent: &Manifest) -> bool {
        self.originals.lock().get(&lent.body).is_some_and(|entry| entry.changed.load(Relaxed))
    }

    /// Copies a lent body into the store, for a message that must outlive the loan. If the body is
    /// no longer there, the message is left with one that reads as lost.
    pub async fn adopt(&self, message: &mut Message) -> Result<Option<BodyHold>> {
        let Some(lent) = Manifest::of(message).filter(Manifest::is_in_place) else {
            return Ok(None);
        };
        let stored = match InPlace::open(self, &lent, 0) {
            Ok(reader) => self.put_parts(reader.parts(self.budget.charge())).await.map(Some),
            Err(_) => Ok(None),
        };
        let (kept, hold) = match stored {
            Ok(Some((kept, hold))) => (kept, Some(hold)),
            Err(cause) if cause.reason() != Reason::UploadAborted => return Err(cause),
            _ => (manifest(self.ask_identity().await?, Key::random(), lent.size), None),
        };
        kept.attach(message);
        Ok(hold)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let mut originals = self.originals.lock();
        if originals.get(&self.name).is_some_and(|entry| Arc::ptr_eq(entry, &self.entry)) {
            originals.remove(&self.name);
        }
    }
}

/// Reads a lent body. It begins where the checksum is known, which after a restart is at 0.
pub(super) struct InPlace {
    entry: Arc<Entry>,
    pub size: u64,
    /// Where the next bytes begin.
    pub done: Extent,
    /// Consecutive, from the end of `done`; each with its own end.
    reads: VecDeque<(u64, JoinHandle<Result<Bytes>>)>,
}

impl InPlace {
    pub fn open(bodies: &Bodies, manifest: &Manifest, offset: u64) -> Result<Self> {
        let entry = bodies.originals.lock().get(&manifest.body).cloned().ok_or_else(|| {
            Reason::StoreUnavailable.because("the source has taken the message back; receive again")
        })?;
        let size = manifest.size.unwrap_or(0);
        let done = entry.milestones.lock().iter().rfind(|known| known.size <= offset).copied();
        Ok(Self { entry, size, done: done.unwrap_or_default(), reads: VecDeque::new() })
    }

    /// The next bytes; `None` at the end. Cancel-safe.
    pub async fn next(&mut self, charge: &mut Charge) -> Result<Option<Bytes>> {
        self.read_ahead(charge);
        let Some((_, read)) = self.reads.front_mut() else { return Ok(None) };
        let read = read.await.unwrap_or_else(|_| Err(Error::shutting_down()));
        let data = read.inspect_err(|cause| {
            self.entry.changed.fetch_or(cause.reason() == Reason::UploadAborted, Relaxed);
            self.reads.clear();
        })?;
        self.reads.pop_front();
        self.done = self.done.followed_by(&data);
        let mut milestones = self.entry.milestones.lock();
        if self.done.size >= milestones.last().map_or(0, |last| last.size) + MAX_CHUNK_BYTES as u64
        {
            milestones.push(self.done);
        }
        Ok(Some(data))
    }

    fn parts(mut self, mut charge: Charge) -> impl Stream<Item = Result<Bytes>> {
        try_stream! {
            while let Some(data) = self.next(&mut charge).await? {
                yield data;
            }
        }
    }

    /// Starts as many reads as the budget allows, and without any allowance one of one block.
    fn read_ahead(&mut self, charge: &mut Charge) {
        let mut start = self.reads.back().map_or(self.done.size, |(end, _)| *end);
        charge.set((start - self.done.size) as usize);
        while start < self.size && self.reads.len() < Pace::LOCAL.read_ahead {
            let allowed = charge.allowance().min(MAX_CHUNK_BYTES) as u64;
            if allowed < BLOCK_BYTES && !self.reads.is_empty() {
                break;
            }
            let (entry, end) =
                (self.entry.clone(), self.size.min(start + allowed.max(BLOCK_BYTES)));
            self.reads.push_back((end, spawn_blocking(move || entry.original.read(start..end))));
            charge.set((end - self.done.size) as usize);
            start = end;
        }
    }
}
