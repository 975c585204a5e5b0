//! Large bodies: stored as checksummed blocks, while a small [`Manifest`] travels in their place.
//!
//! Invariants:
//! - A body's record never claims a byte that is not durable, and nobody is shown more than the
//!   record claims. What lies beyond it is cut off when the upload resumes.
//! - A body is deleted only when it has no [`BodyHold`], no unfinished upload and no
//!   [`BodyHolder`] that needs it.
//! - An upload's record is changed only under that upload's claim, and says that a send may have
//!   happened before the send starts.

mod claims;
mod collector;
mod directory;
mod extent;
mod holds;
mod reader;
mod record;
mod session;
mod store;
#[cfg(test)]
mod tests;
mod upload;
mod writer;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    claims::Claims,
    holds::Holds,
    record::{BodyRecord, Progress, Stage},
};
pub use self::{
    directory::Directory,
    extent::{BLOCK_BYTES, Extent},
    holds::BodyHold,
    reader::{BodyReader, Piece, ReadOptions, read, token},
    session::unfinished,
    store::{Appender, BodyStore, Key, Shelf, Span},
    upload::{Outlet, Upload, UploadName, UploadSpec},
};
use crate::{
    budget::Budget,
    error::{Error, Reason, Result},
    message::{Manifest, time},
};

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
    holders: Vec<Arc<dyn BodyHolder>>,
    budget: Budget,
    holds: Arc<Holds>,
    claims: Arc<Claims>,
    sessions: TaskTracker,
    stopping: CancellationToken,
    start_millis: i64,
}

impl Bodies {
    pub fn new(
        store: Arc<dyn BodyStore>,
        holders: Vec<Arc<dyn BodyHolder>>,
        budget: Budget,
    ) -> Arc<Self> {
        Arc::new(Self {
            store,
            holders,
            budget,
            holds: Arc::default(),
            claims: Arc::default(),
            sessions: TaskTracker::new(),
            stopping: CancellationToken::new(),
            start_millis: time::now_millis(),
        })
    }

    /// Keeps the body of a message that came from a holder. Dropping its last hold has the body
    /// deleted soon, unless a holder needs it. Another store's manifest holds nothing.
    pub fn hold(self: &Arc<Self>, manifest: &Manifest) -> BodyHold {
        BodyHold(self.key_of(manifest).ok().map(|body| self.holds.pin_delivered(body)))
    }

    /// Whether this is the body of a live upload that was abandoned or failed its checksum.
    pub async fn is_aborted(&self, manifest: &Manifest) -> bool {
        let (None, Ok(body)) = (manifest.size, self.key_of(manifest)) else {
            return false;
        };
        let progress = self.progress(&self.holds.pin(body)).await;
        progress.is_ok_and(|progress| progress.stage == Stage::Aborted)
    }

    /// Stores a whole body durably. If this is cancelled, what it wrote is collected.
    pub async fn put(&self, data: Bytes) -> Result<(Manifest, BodyHold)> {
        let pin = self.holds.pin(Key::random());
        let appender = self.store.append(pin.body, 0).await?;
        let mut extent = Extent::default();
        writer::write(&*appender, &mut extent, vec![data]).await?;
        appender.sync().await?;
        self.commit(&pin, None, Progress { extent, stage: Stage::Complete }).await?;
        Ok((self.manifest(pin.body, Some(extent.size)), BodyHold(Some(pin))))
    }

    fn manifest(&self, body: Key, size: Option<u64>) -> Manifest {
        let store = self.store.identity().to_owned();
        Manifest { version: Manifest::VERSION, store, body: body.to_string(), size }
    }

    fn key_of(&self, manifest: &Manifest) -> Result<Key> {
        let fault = match Key::parse(&manifest.body) {
            _ if manifest.version != Manifest::VERSION => {
                "has a manifest of an unknown version; read it with the triggerd that sent it"
            }
            _ if manifest.store != self.store.identity() => {
                "is in another store; set the connection's body_store to the sender's"
            }
            None => "has a malformed id in its manifest; read it with the triggerd that sent it",
            Some(body) => return Ok(body),
        };
        Err(Reason::StoreUnavailable.because(format!("the message's body {fault}")))
    }

    /// Records progress whose bytes are durable, and then shows it to readers.
    async fn commit(
        &self,
        pin: &holds::Pin,
        upload: Option<Key>,
        progress: Progress,
    ) -> Result<()> {
        self.save(pin.body, &BodyRecord::new(progress, upload, time::now_millis())).await?;
        pin.show(progress);
        Ok(())
    }

    /// How far a body has come. The store is asked only if nobody here knows.
    async fn progress(&self, pin: &holds::Pin) -> Result<Progress> {
        if let Some(progress) = pin.progress() {
            return Ok(progress);
        }
        let record: BodyRecord = self.load(pin.body).await?.ok_or_else(|| lost("is missing"))?;
        let mut progress = record.progress();
        if progress.stage == Stage::Growing && self.upload_of(pin.body, &record).await?.is_none() {
            // Its writer is gone, and nobody can resume it.
            progress.stage = Stage::Aborted;
        }
        Ok(pin.show_unless_known(progress))
    }
}

fn lost(fault: &str) -> Error {
    Reason::BodyLost.because(format!("the body {fault} in its store; send it again"))
}
