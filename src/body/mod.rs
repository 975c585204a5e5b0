//! Large bodies: stored as checksummed blocks, while a small [`Manifest`] travels in their place.
//!
//! Invariants:
//! - A body's record never claims a byte that is not durable, and nobody is shown more than the
//!   record claims. What lies beyond it is cut off when the upload resumes.
//! - A body is deleted only when it has no [`BodyHold`], no unfinished upload and no
//!   [`BodyHolder`] that needs it. In a shared store, it must have no reference either.
//! - An upload's record is changed only under that upload's claim, and says that a send may have
//!   happened before the send starts.

mod claims;
mod collector;
mod directory;
mod extent;
mod holds;
mod in_place;
mod layout;
pub mod objects;
mod pace;
mod reader;
mod record;
mod references;
mod session;
mod sharing;
mod store;
#[cfg(test)]
mod tests;
mod upload;
mod writer;

use std::{pin::pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    claims::Claims,
    holds::Holds,
    pace::Pace,
    record::{BodyRecord, Progress, Stage},
    references::References,
};
pub use self::{
    directory::Directory,
    extent::{BLOCK_BYTES, Extent},
    holds::BodyHold,
    in_place::{Lent, Original},
    reader::{BodyReader, Piece, ReadOptions, read, token},
    session::unfinished,
    sharing::{DEFAULT_GRACE, Sharing},
    store::{Appender, BodyStore, Key, Shelf, Span},
    upload::{Outlet, Upload, UploadName, UploadSpec},
};
use crate::{
    budget::Budget,
    error::{Error, Reason, Result},
    message::{Manifest, time},
};

/// How long a receiver waits to learn whether a live upload was aborted. Its reader finds out too.
const ABORT_CHECK_LIMIT: Duration = Duration::from_secs(2);

/// A place where manifests are kept. A body is deleted once no holder needs it.
#[async_trait]
pub trait BodyHolder: Send + Sync + 'static {
    /// Whether a manifest of this body is kept here, or may be.
    async fn needs_body(&self, body: &str) -> Result<bool>;

    /// Whether a manifest of this body is kept here for certain. An upload whose send was cut
    /// short is not sent again if so, which is why any doubt must answer `false`.
    async fn proves_body(&self, _body: &str) -> Result<bool> {
        Ok(false)
    }
}

/// The bodies and uploads of one store.
pub struct Bodies {
    store: Arc<dyn BodyStore>,
    /// What the store last said it was.
    identity: Mutex<Option<String>>,
    /// Present if other servers use the store too.
    references: Option<References>,
    pace: Pace,
    holders: Vec<Arc<dyn BodyHolder>>,
    budget: Budget,
    holds: Arc<Holds>,
    originals: in_place::Originals,
    claims: Arc<Claims>,
    sessions: TaskTracker,
    stopping: CancellationToken,
    start_millis: i64,
}

impl Bodies {
    /// For a store that only this server uses.
    pub fn new(
        store: Arc<dyn BodyStore>,
        holders: Vec<Arc<dyn BodyHolder>>,
        budget: Budget,
    ) -> Arc<Self> {
        Arc::new(Self::unshared(store, holders, budget))
    }

    fn unshared(
        store: Arc<dyn BodyStore>,
        holders: Vec<Arc<dyn BodyHolder>>,
        budget: Budget,
    ) -> Self {
        Self {
            store,
            identity: Mutex::default(),
            references: None,
            pace: Pace::LOCAL,
            holders,
            budget,
            holds: Arc::default(),
            originals: Arc::default(),
            claims: Arc::default(),
            sessions: TaskTracker::new(),
            stopping: CancellationToken::new(),
            start_millis: time::now_millis(),
        }
    }

    /// Keeps the body of a message that came from a holder. Dropping its last hold has the body
    /// deleted soon, unless a holder needs it.
    pub fn hold(self: &Arc<Self>, manifest: &Manifest) -> BodyHold {
        BodyHold(key_in(manifest).ok().map(|body| self.holds.pin_delivered(body)))
    }

    /// Whether this is the body of a live upload that was abandoned or failed its checksum, or a
    /// lent one that a reader has found changed.
    pub async fn is_aborted(&self, manifest: &Manifest) -> bool {
        if manifest.size.is_some() {
            return manifest.is_in_place() && self.has_changed(manifest);
        }
        let asking = async { self.progress(&self.holds.pin(self.key_of(manifest).await?)).await };
        let progress = tokio::time::timeout(ABORT_CHECK_LIMIT, asking).await;
        matches!(progress, Ok(Ok(Progress { stage: Stage::Aborted, .. })))
    }

    /// Stores a whole body durably. If this is cancelled, what it wrote is collected.
    pub async fn put(&self, data: Bytes) -> Result<(Manifest, BodyHold)> {
        self.put_parts(stream::iter([Ok(data)])).await
    }

    async fn put_parts(
        &self,
        parts: impl Stream<Item = Result<Bytes>>,
    ) -> Result<(Manifest, BodyHold)> {
        let mut parts = pin!(parts);
        let identity = self.ask_identity().await?;
        let (pin, store) = (self.holds.pin(Key::random()), self.store.view());
        self.keep_pinned(pin.body).await?;
        let appender = store.append(pin.body, 0).await?;
        let mut extent = Extent::default();
        while let Some(data) = parts.try_next().await? {
            writer::write(&*appender, &mut extent, vec![data]).await?;
        }
        appender.sync(extent.size).await?;
        self.commit(&*store, &pin, None, Progress { extent, stage: Stage::Complete }).await?;
        Ok((manifest(identity, pin.body, Some(extent.size)), BodyHold(Some(pin))))
    }

    /// A store can be emptied or replaced while the server runs, so this is asked before each body
    /// is written, and before one is called lost.
    async fn ask_identity(&self) -> Result<String> {
        let identity = self.store.identity().await?;
        *self.identity.lock() = Some(identity.clone());
        Ok(identity)
    }

    async fn is_named_by(&self, manifest: &Manifest) -> Result<bool> {
        let known = self.identity.lock().as_ref() == Some(&manifest.store);
        Ok(known || self.ask_identity().await? == manifest.store)
    }

    async fn key_of(&self, manifest: &Manifest) -> Result<Key> {
        let body = key_in(manifest)?;
        if self.is_named_by(manifest).await? { Ok(body) } else { Err(foreign()) }
    }

    /// Records progress whose bytes are durable, and then shows it to readers.
    async fn commit(
        &self,
        view: &dyn BodyStore,
        pin: &holds::Pin,
        upload: Option<Key>,
        progress: Progress,
    ) -> Result<()> {
        view.save(pin.body, &BodyRecord::new(progress, upload, time::now_millis())).await?;
        pin.show(progress);
        Ok(())
    }

    /// How far a body has come. The store is asked only if nobody here can know.
    async fn progress(&self, pin: &holds::Pin) -> Result<Progress> {
        let is_current = |known: &Progress| known.stage != Stage::Growing || !self.is_shared();
        if let Some(progress) = pin.progress().filter(is_current) {
            return Ok(progress);
        }
        let missing = || lost("is missing");
        if self.is_shared() {
            let record = self.settled_record(pin.body, time::now_millis()).await?;
            return Ok(pin.show_if_further(record.ok_or_else(missing)?.progress()));
        }
        let record: BodyRecord = self.store.load(pin.body).await?.ok_or_else(missing)?;
        let mut progress = record.progress();
        if progress.stage == Stage::Growing && self.upload_of(pin.body, &record).await?.is_none() {
            // Its writer is gone, and nobody can resume it.
            progress.stage = Stage::Aborted;
        }
        Ok(pin.show_unless_known(progress))
    }
}

fn manifest(store: String, body: Key, size: Option<u64>) -> Manifest {
    let (version, body) = (Manifest::VERSION, body.to_string());
    Manifest { version, store, body, size, reference: String::new() }
}

/// The body that a manifest names, in whichever store.
fn key_in(manifest: &Manifest) -> Result<Key> {
    let fault = match Key::parse(&manifest.body) {
        _ if manifest.version != Manifest::VERSION => "a manifest of an unknown version",
        None => "a malformed id in its manifest",
        Some(body) => return Ok(body),
    };
    let message = format!("the message's body has {fault}; read it with the triggerd that sent it");
    Err(Reason::StoreUnavailable.because(message))
}

fn foreign() -> Error {
    Reason::StoreUnavailable.because(
        "the message's body is in another store; set the connection's body_store to the sender's",
    )
}

fn lost(fault: &str) -> Error {
    Reason::BodyLost.because(format!("the body {fault} in its store; send it again"))
}

fn incomplete() -> Error {
    lost("is missing or cut short")
}
