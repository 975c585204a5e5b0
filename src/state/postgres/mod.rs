//! State in PostgreSQL, which replicas share.
//!
//! One [writer](writer) folds a replica's commits and claims into transactions. Each lasts two
//! round trips, and none is open while a service runs. A [heartbeat](heartbeat) keeps the lease.
//!
//! # Invariants
//!
//! - A term lasts as long as its row in `replicas`. Removing that row waits for the term's
//!   transaction, refuses its later ones, and frees its claims.
//! - A transaction carries a sequence number, and is repeated until its result is known. So it is
//!   applied once, and never after a later one.
//! - A claim is released in the same transaction as its holder's last commit, or in a later one.
//! - Revisions of definitions become visible in order, so a replica misses none by reading on from
//!   the last that it has.
//!
//! # Format
//!
//! `v1.sql` has the tables, and `schema_version` the number of [migrations](schema) applied. A newer
//! version is refused and left as it is.

mod group;
mod heartbeat;
mod peers;
mod reads;
mod revisions;
mod schema;
mod sharing;
mod sql;
#[cfg(test)]
mod tests;
mod writer;

use std::{fmt::Display, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, oneshot, watch},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_postgres::Row;

use self::{
    heartbeat::Heartbeat,
    revisions::Known,
    sql::{Step, pipeline},
    writer::{Commit, Request, Writer},
};
use super::{Change, NO_TERM, Offer, Revision, Standing, Term};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    message::time,
    postgres::{Database, Query, SCHEMES},
    provider::remote::Settings,
};

const CONNECTIONS: usize = 5;
/// A plan is kept for as long as its connection, and one made for an empty table would scan it.
const OPTIONS: &str = r"-c enable_seqscan=off -c jit=off -c synchronous_commit=on -c default_transaction_isolation=read\ committed";
const MAX_SCHEMA_BYTES: usize = 63;
/// How long the start waits to hear from PostgreSQL.
const FIRST_ATTEMPT: Duration = Duration::from_secs(5);
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const SWEEP_HISTORY: &str = "
    DELETE FROM history WHERE id = ANY(ARRAY(
        SELECT id FROM history WHERE expires <= $1 LIMIT 5000 FOR UPDATE SKIP LOCKED
    )) RETURNING 1";
/// The latest stay, since a change that is under way may depend on finding them.
const SWEEP_REMOVED: &str = "
    DELETE FROM definitions WHERE revision = ANY(ARRAY(
        SELECT revision FROM definitions
        WHERE value IS NULL AND revision < (SELECT min(followed) - 1000 FROM replicas)
        LIMIT 5000 FOR UPDATE SKIP LOCKED
    )) RETURNING 1";

/// One replica's way to the state.
pub struct Postgres {
    inner: Arc<Inner>,
    known: Mutex<Known>,
    tasks: Mutex<Option<JoinSet<()>>>,
}

struct Inner {
    database: Database,
    /// Also the channel of its notifications.
    schema: String,
    writer: mpsc::UnboundedSender<Request>,
    standing: watch::Sender<Standing>,
    offer: Mutex<Offer>,
    beat_soon: Notify,
    /// The newest revision heard of, and the newest that this replica has applied.
    latest: watch::Sender<Option<Revision>>,
    followed: watch::Sender<Option<Revision>>,
}

impl Postgres {
    /// Checks what [`Self::open`] is given, and connects nowhere.
    pub fn check(settings: &Settings, schema: &str) -> Result<()> {
        Self::pool(settings, schema, 1).map(drop)
    }

    fn pool(settings: &Settings, schema: &str, size: usize) -> Result<Database> {
        if !SCHEMES.contains(&settings.url.scheme()) {
            return Err(Error::invalid("url", "give a URL that begins with postgres://"));
        }
        let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        if !(1..=MAX_SCHEMA_BYTES).contains(&schema.len()) || !schema.bytes().all(is_plain) {
            let message = format!("give 1 to {MAX_SCHEMA_BYTES} of a-z, 0-9 and _");
            return Err(Error::invalid("schema", message));
        }
        let Query { sslmode } = settings.options()?;
        let options = format!("{OPTIONS} -c search_path=\"{schema}\"");
        Database::with_options(settings, sslmode, size, Reason::StoreUnavailable, &options)
    }

    /// Succeeds while PostgreSQL is away, and keeps trying. The lease is that of `settings`.
    pub async fn open(settings: &Settings, schema: &str) -> Result<Self> {
        let pool = |size| Self::pool(settings, schema, size);
        let (writer, requests) = mpsc::unbounded_channel();
        let inner = Arc::new(Inner {
            database: pool(CONNECTIONS)?,
            schema: schema.to_owned(),
            writer,
            standing: Default::default(),
            offer: Mutex::default(),
            beat_soon: Notify::new(),
            latest: Default::default(),
            followed: Default::default(),
        });
        let heartbeat = Heartbeat::new(inner.clone(), pool(1)?, settings.lease);
        let mut tasks = JoinSet::new();
        tasks.spawn(async { match heartbeat.run().await {} });
        tasks.spawn(Writer::new(inner.clone()).run(requests));
        tasks.spawn(inner.clone().keep_sweeping());
        let mut standing = inner.standing.subscribe();
        let tried = standing.wait_for(|now| now.term != NO_TERM || now.trouble.is_some());
        let _ = timeout(FIRST_ATTEMPT, tried).await;
        let trouble = standing.borrow().trouble.clone();
        match trouble {
            Some(cause) if !cause.reason().is_transient() => Err(cause),
            _ => Ok(Self { inner, known: Mutex::default(), tasks: Mutex::new(Some(tasks)) }),
        }
    }

    fn submit(&self, term: Option<Term>, changes: Vec<Change>) -> Confirmation {
        let (answer, confirmation) = oneshot::channel();
        // A stopped writer drops the request, which answers it.
        let _ = self.inner.writer.send(Request::Commit(Commit { term, changes, answer }));
        Box::pin(async { confirmation.await.unwrap_or_else(|_| Err(Error::shutting_down())) })
    }
}

impl Inner {
    async fn query(&self, action: &str, step: Step<'_>) -> Result<Vec<Row>> {
        let querying = |session| async move { pipeline(&session, &[step]).await };
        Ok(self.database.run(action, querying).await?.pop().unwrap_or_default())
    }

    /// Repeats a statement until it returns no row.
    async fn exhaust(&self, action: &str, step: Step<'_>) -> Result<()> {
        while !self.query(action, step.clone()).await?.is_empty() {}
        Ok(())
    }

    /// Waits until this replica has a term, and the store answers.
    async fn await_term(&self) -> Term {
        let mut standing = self.standing.subscribe();
        let ready = standing.wait_for(|now| now.term != NO_TERM && now.trouble.is_none()).await;
        ready.map_or(NO_TERM, |now| now.term)
    }

    /// Notes that the others have removed `term`.
    fn end_term(&self, term: Term) {
        self.standing.send_if_modified(|standing| {
            let is_news = standing.term == term;
            if is_news {
                tracing::warn!("the other replicas gave this one up for dead; joining them again");
                (standing.term, standing.lease_end) = (NO_TERM, None);
            }
            is_news
        });
        self.beat_soon.notify_one();
    }

    fn note_revision(&self, revision: Revision) {
        self.latest.send_if_modified(|latest| {
            let is_news = *latest < Some(revision);
            *latest = Some(revision).max(*latest);
            is_news
        });
    }

    async fn keep_sweeping(self: Arc<Self>) {
        loop {
            sleep(SWEEP_INTERVAL).await;
            self.await_term().await;
            // Reads pass over what has expired, so a failure can wait for the next round.
            let _ = self.sweep(time::now_millis()).await;
        }
    }

    /// Removes the history that has expired by `now`, and the rows of removed definitions.
    async fn sweep(&self, now: i64) -> Result<()> {
        self.exhaust("sweep the history", (SWEEP_HISTORY, vec![&now])).await?;
        self.exhaust("sweep the definitions", (SWEEP_REMOVED, vec![])).await
    }
}

fn damaged(cause: impl Display) -> Error {
    Reason::Internal.because(format!("the state in PostgreSQL is damaged: {cause}"))
}
