//! The store as a [`Shared`].

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tokio_postgres::Row;

use super::{
    Postgres,
    reads::column,
    revisions::value,
    sql::{self, DEFINE, Step},
    writer::{Keys, Request},
};
use crate::{
    error::{Confirmation, Reason, Result},
    state::{Change, Claim, Key, Kind, Offer, Revised, Revision, Shared, Standing, Term},
};

/// How long a change waits for a replica that may be dead, and for this one.
const PEERS_PATIENCE: Duration = Duration::from_secs(2);
const OWN_PATIENCE: Duration = Duration::from_secs(10);
const PEERS_POLL: Duration = Duration::from_millis(10);

const DEFINITION: &str =
    "SELECT value, revision FROM definitions WHERE kind = $1 AND name = $2 AND value IS NOT NULL";
const LATEST: &str = "SELECT revision FROM definitions ORDER BY revision DESC LIMIT 1";
const DECLARE: &str = "UPDATE replicas SET declared = $2 WHERE term = $1 RETURNING 1";
const DECLARED: &str = "SELECT declared FROM replicas WHERE term <> $1";
const LAGGARDS: &str = "SELECT 1 FROM replicas WHERE followed < $1 AND term <> $2 LIMIT 1";

impl Postgres {
    async fn follow_to(&self, revision: Revision) {
        self.inner.note_revision(revision);
        let mut followed = self.inner.followed.subscribe();
        let _ = timeout(OWN_PATIENCE, followed.wait_for(|done| *done >= Some(revision))).await;
    }

    /// Fails at once while the store is known to be away.
    async fn ask(&self, action: &str, step: Step<'_>) -> Result<Vec<Row>> {
        let trouble = self.inner.standing.borrow().trouble.clone();
        match trouble {
            Some(cause) => Err(cause),
            None => self.inner.query(action, step).await,
        }
    }
}

#[async_trait]
impl Shared for Postgres {
    fn standing(&self) -> watch::Receiver<Standing> {
        self.inner.standing.subscribe()
    }

    fn offer(&self, offer: Offer) {
        if std::mem::replace(&mut *self.inner.offer.lock(), offer.clone()) != offer {
            self.inner.beat_soon.notify_one();
            self.inner.standing.send_modify(|_| {});
        }
    }

    async fn declare(&self, digest: &str) -> Result<Vec<Option<String>>> {
        let term = self.inner.standing.borrow().term;
        if self.ask("tell the replicas", (DECLARE, vec![&term, &digest])).await?.is_empty() {
            let message = "this replica is joining the others in PostgreSQL";
            return Err(Reason::StoreUnavailable.because(message));
        }
        let others = self.ask("ask the replicas", (DECLARED, vec![&term])).await?;
        others.iter().map(|row| column(row, 0)).collect()
    }

    async fn claim(&self, trigger: &str, sets: Vec<Vec<Key>>) -> Vec<Option<Claim>> {
        let keys = |set: &Vec<Key>| Keys {
            keys: set.iter().map(|key| sql::claim_key(trigger, key)).collect(),
            awaited: set.iter().any(|key| matches!(key, Key::Trigger)),
        };
        let (answer, claims) = oneshot::channel();
        // A stopped writer drops the request, which answers it.
        let _ = self.inner.writer.send(Request::Claim(sets.iter().map(keys).collect(), answer));
        claims.await.unwrap_or_else(|_| sets.iter().map(|_| None).collect())
    }

    fn commit_in(&self, term: Term, changes: Vec<Change>) -> Confirmation {
        self.submit(Some(term), changes)
    }

    async fn definition(&self, kind: Kind, name: &str) -> Result<(Option<Bytes>, Revision)> {
        let kind = sql::code(kind);
        let rows = self.ask("read a definition", (DEFINITION, vec![&kind, &name])).await?;
        rows.first().map_or(Ok((None, 0)), |row| Ok((value(row, 0)?, column(row, 1)?)))
    }

    async fn swap(
        &self,
        kind: Kind,
        name: &str,
        expected: Revision,
        value: Option<Vec<u8>>,
    ) -> Result<Option<Revision>> {
        let kind = sql::code(kind);
        let step: Step = (DEFINE, vec![&kind, &name, &value, &expected]);
        let rows = self.ask("store a definition", step).await.map_err(|cause| {
            Reason::OutcomeUnknown.because(format!("{cause}; see whether the change was made"))
        })?;
        rows.first().map(|row| column(row, 0)).transpose()
    }

    async fn revisions(&self, followed: Revision) -> Vec<Revised> {
        self.next_revisions(followed).await
    }

    fn followed(&self) -> Option<Revision> {
        *self.inner.followed.borrow()
    }

    fn check_loaded(&self) -> Result<()> {
        if self.inner.followed.borrow().is_some() {
            return Ok(());
        }
        let loading = "the shared definitions are being read; try again";
        let trouble = self.inner.standing.borrow().trouble.clone();
        Err(trouble.unwrap_or_else(|| Reason::StoreUnavailable.because(loading)))
    }

    async fn catch_up(&self) {
        let asking = timeout(PEERS_PATIENCE, self.ask("read definitions", (LATEST, vec![])));
        if let Ok(Ok(rows)) = asking.await {
            self.follow_to(rows.first().and_then(|row| column(row, 0).ok()).unwrap_or(0)).await;
        }
    }

    async fn spread(&self, revision: Revision) {
        self.follow_to(revision).await;
        let term = self.inner.standing.borrow().term;
        let step: Step = (LAGGARDS, vec![&revision, &term]);
        let waiting = async {
            while self.ask("ask the replicas", step.clone()).await.is_ok_and(|r| !r.is_empty()) {
                sleep(PEERS_POLL).await;
            }
        };
        let _ = timeout(PEERS_PATIENCE, waiting).await;
    }
}
