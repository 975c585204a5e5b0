//! State in a local directory: a journal and a few MiB of memory in front of redb.
//!
//! A commit is appended to the journal, synced, applied to the active [layer](layer) and then
//! confirmed. A full layer is frozen, and the [keeper](keeper) moves it into redb in one sorted
//! transaction. Reads ask the active layer, the frozen one and redb, in that order.
//!
//! # Invariants
//!
//! - Journal `n` holds exactly the changes of layer `n`. redb holds every layer up to the one that
//!   its catalog names, and nothing of a later one.
//! - A group of commits is one record, and a record is written only once the one before is synced.
//!   So only the last record of the last journal can be torn, and that one was never confirmed.
//! - A journal is deleted only after its layer is durable in redb. The next one exists by then, so
//!   a database that has fallen back to an older commit shows as a missing journal.
//! - Readers see a frozen layer leave and the snapshot that holds it arrive in one step, in which
//!   its joins also enter the [filter of keys](join_keys).
//!
//! # Format
//!
//! | File | Holds |
//! |---|---|
//! | `format` | the version, in decimal |
//! | `journal-<n>` | [records](journal) of [operations](operation), then zeros |
//! | `state.redb` | the [catalog and definitions](database), [history](runs) and [joins](joins) |
//!
//! # Recovery
//!
//! Opening replays the journals that are newer than the catalog, at most two, and trims a torn
//! tail, of which it keeps a copy. It refuses a newer format, a damaged page in redb, a missing
//! journal and a bad record before a good one, and then leaves the journals as they are. A failed
//! append is cut off again before it is refused. After a failure in redb the keeper reopens it, and
//! tries again each second; meanwhile commits succeed until the active layer is full.

mod backend;
mod database;
mod disk;
mod join_keys;
mod joins;
mod journal;
mod keeper;
mod layer;
mod merge;
mod operation;
mod runs;
#[cfg(test)]
mod tests;
mod view;
mod writer;

use std::{
    path::Path,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::{sync::oneshot, task::spawn_blocking};

use self::{
    database::{Check, Database, Snapshot},
    disk::{Disk, Stored, failure},
    join_keys::KeyFilter,
    journal::Journal,
    keeper::{Keeper, Signal},
    runs::Secret,
    view::{Joins, View},
    writer::{Request, Writer},
};
use super::{Change, Kind, Mark, OpenJoin, Part, State};
use crate::{
    body::BodyHolder,
    error::{Confirmation, Error, Reason, Result},
};

/// The memory at which a layer is frozen.
const LAYER_BYTES: usize = 4 << 20;

/// The state of one server. All its async functions are cancel-safe.
pub struct Local {
    view: Arc<RwLock<View>>,
    secret: Secret,
    writer: mpsc::Sender<Request>,
    keeper: mpsc::Sender<Signal>,
    threads: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

impl Local {
    /// Opens or creates the store. It blocks, and the caller keeps other processes out of `dir`.
    pub fn open(dir: &Path) -> Result<Self> {
        Self::open_on(Disk::new(dir)?, LAYER_BYTES)
    }

    /// Refuses a store that this program cannot read, and changes nothing in it.
    pub fn check_format(dir: &Path) -> Result<()> {
        if dir.join("format").exists() { Disk::new(dir)?.check_format() } else { Ok(()) }
    }

    fn open_on(disk: Disk, layer_bytes: usize) -> Result<Self> {
        disk.check_format()?;
        Self::start(&disk, layer_bytes).map_err(|cause| {
            failure(format_args!("open the state in {}", disk.dir.display()), cause)
        })
    }

    fn start(disk: &Disk, layer_bytes: usize) -> Stored<Self> {
        // A killed process may have left names unsynced, and the journal will rely on them.
        disk.files.sync()?;
        let database = Database::open(disk, Check::EveryPage)?;
        let snapshot = database.snapshot(None)?;
        let secret = snapshot.catalog.secret();
        let (journal, active, frozen) = Journal::recover(disk, secret, snapshot.catalog.flushed)?;
        let view = Arc::new(RwLock::new(View {
            active,
            frozen: frozen.map(Arc::new),
            definitions: snapshot.definitions()?,
            join_keys: KeyFilter::of(&snapshot.transaction)?,
            snapshot: Ok(Arc::new(snapshot)),
            stalled: None,
        }));

        let (writer, requests) = mpsc::channel();
        let (keeper, signals) = mpsc::channel();
        let (progressed, progress) = mpsc::sync_channel(1);
        let local = Self { view, secret, writer, keeper, threads: Arc::default() };
        let keeper = Keeper::new(disk.clone(), database, local.view.clone(), progressed);
        let writer = Writer {
            journal,
            view: local.view.clone(),
            layer_bytes,
            keeper: local.keeper.clone(),
            progress,
        };
        local.spawn("state-writer", move || writer.run(&requests))?;
        local.spawn("state-keeper", move || keeper.run(&signals))?;
        Ok(local)
    }

    fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Stored<()> {
        let thread = thread::Builder::new().name(name.into()).spawn(work)?;
        self.threads.lock().push(thread);
        Ok(())
    }

    /// Asks the threads to finish, and returns a function that blocks until they have.
    fn stop(&self) -> impl FnOnce() + use<> {
        let _ = self.writer.send(Request::Stop);
        let threads = self.threads.clone();
        move || threads.lock().drain(..).for_each(|thread| drop(thread.join()))
    }

    /// Runs `read` where it may wait for the disk.
    async fn read<T: Send + 'static>(
        &self,
        name: &str,
        read: impl FnOnce(&View, &Snapshot, &str) -> Stored<T> + Send + 'static,
    ) -> Result<T> {
        let (view, keeper, name) = (self.view.clone(), self.keeper.clone(), name.to_owned());
        let answer = spawn_blocking(move || {
            let view = view.read();
            let snapshot = view.snapshot.as_ref().map_err(Error::clone)?;
            read(&view, snapshot, &name).map_err(|cause| {
                if matches!(cause, redb::Error::Io(_)) {
                    let _ = keeper.send(Signal::Reopen);
                }
                failure("read the state", cause)
            })
        });
        answer.await.map_err(unanswered)?
    }

    /// Reads at once, if that takes neither the disk nor a wait for the writer.
    async fn read_joins<T: Send + 'static>(
        &self,
        trigger: &str,
        keys: Vec<String>,
        read: fn(&Joins, &str) -> Stored<T>,
    ) -> Result<Vec<T>> {
        if let Some(view) = self.view.try_read().filter(|view| view.snapshot.is_ok()) {
            let joins = view.joins_in_layers(trigger);
            if keys.iter().all(|key| joins.is_in_layers(key)) {
                let all: Stored<_> = keys.iter().map(|key| read(&joins, key)).collect();
                return all.map_err(|cause| failure("read the state", cause));
            }
        }
        self.read(trigger, move |view, snapshot, trigger| {
            let joins = view.joins(snapshot, trigger)?;
            keys.iter().map(|key| read(&joins, key)).collect()
        })
        .await
    }
}

fn unanswered(cause: tokio::task::JoinError) -> Error {
    if cause.is_cancelled() {
        return Error::shutting_down();
    }
    Reason::Internal.because(format!("cannot read the state: {cause}"))
}

impl Drop for Local {
    fn drop(&mut self) {
        self.stop()();
    }
}

#[async_trait]
impl BodyHolder for Local {
    async fn needs_body(&self, body: &str) -> Result<bool> {
        self.read(body, View::needs_body).await
    }
}

#[async_trait]
impl State for Local {
    fn commit(&self, changes: &[Change]) -> Confirmation {
        let (answer, confirmation) = oneshot::channel();
        let operations = operation::encode(changes, self.secret);
        // A stopped writer drops the request, which answers it.
        let _ = self.writer.send(Request::Commit { operations, answer });
        Box::pin(async { confirmation.await.unwrap_or_else(|_| Err(Error::shutting_down())) })
    }

    async fn definitions(&self, kind: Kind) -> Result<Vec<(String, Bytes)>> {
        let view = self.view.clone();
        spawn_blocking(move || view.read().definitions(kind)).await.map_err(unanswered)
    }

    async fn marks(&self, trigger: &str, keys: Vec<String>, now: i64) -> Result<Vec<Option<Mark>>> {
        let digests: Vec<_> = keys.iter().map(|key| self.secret.digest(key.as_bytes())).collect();
        self.read(trigger, move |view, snapshot, trigger| {
            view.marks(snapshot, trigger, &digests, now)
        })
        .await
    }

    async fn joins(&self, trigger: &str, keys: Vec<String>) -> Result<Vec<Option<OpenJoin>>> {
        self.read_joins(trigger, keys, |joins, key| joins.get(key)).await
    }

    async fn parts(&self, trigger: &str, keys: Vec<String>) -> Result<Vec<Vec<Part>>> {
        self.read_joins(trigger, keys, |joins, key| joins.parts(key)).await
    }

    async fn list_joins(
        &self,
        trigger: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, OpenJoin)>> {
        let after = after.to_owned();
        self.read(trigger, move |view, snapshot, trigger| {
            view.joins(snapshot, trigger)?.list(&after, limit)
        })
        .await
    }

    async fn count_joins(&self, trigger: &str) -> Result<u64> {
        self.read(trigger, |view, snapshot, trigger| view.joins(snapshot, trigger)?.count()).await
    }

    async fn expired_joins(&self, trigger: &str, now: i64, limit: usize) -> Result<Vec<String>> {
        self.read(trigger, move |view, snapshot, trigger| {
            view.joins(snapshot, trigger)?.expired(now, limit)
        })
        .await
    }

    async fn close(&self) {
        let _ = spawn_blocking(self.stop()).await;
    }
}
