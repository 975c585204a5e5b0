//! Keeping this replica's lease, and learning of the others.

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::StreamExt;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tokio_postgres::Row;

use super::{
    Inner, damaged,
    peers::{Beat, Peers},
    schema,
    sql::{Step, TURN_OVER, pipeline},
};
use crate::{
    backoff,
    error::{Error, Reason, Result},
    postgres::Database,
    state::{NO_TERM, Offer, Term},
};

const BEATS_IN_A_LEASE: u32 = 10;
/// Paces the beats that news brings about.
const LEAST_PAUSE: Duration = Duration::from_millis(10);
const LEAST_PATIENCE: Duration = Duration::from_secs(3);

const ENTER: &str = "
    WITH new AS (INSERT INTO replicas (term, lease_millis) VALUES ($1, $2) RETURNING term)
    INSERT INTO writers (term) SELECT term FROM new";
const BEAT: &str = "
    UPDATE replicas SET beat = beat + 1, followed = $2, services = $3, unfit = $4
    WHERE term = $1 AND (SELECT version FROM schema_version) = $5 RETURNING 1";
const NEWS: &str = "
    SELECT version, turnover, (SELECT coalesce(max(revision), 0) FROM definitions)
    FROM schema_version, counters";
const PEERS: &str =
    "SELECT term, beat, lease_millis, services, unfit FROM replicas WHERE term <> $1 ORDER BY term";
const REMOVE: &str =
    "DELETE FROM replicas WHERE term = $1 AND coalesce(beat = $2, true) RETURNING 1";
const FREE: &str =
    "DELETE FROM claims WHERE term = $1 AND NOT EXISTS (SELECT FROM replicas WHERE term = $1)";

pub struct Heartbeat {
    inner: Arc<Inner>,
    /// Its own, so that no other work holds it up.
    database: Database,
    lease: Duration,
    term: Term,
    turnover: i64,
    peers: Peers,
}

impl Heartbeat {
    pub fn new(inner: Arc<Inner>, database: Database, lease: Duration) -> Self {
        Self { inner, database, lease, term: NO_TERM, turnover: 0, peers: Peers::default() }
    }

    pub async fn run(mut self) -> Infallible {
        let (inner, dead) = (self.inner.clone(), watch::Sender::new(Vec::new()));
        tokio::select! {
            never = self.keep_beating(&dead) => never,
            never = inner.bury(dead.subscribe()) => never,
            never = inner.listen() => never,
        }
    }

    async fn keep_beating(&mut self, dead: &watch::Sender<Vec<Beat>>) -> Infallible {
        loop {
            match self.beat().await {
                Ok(found) if found.is_empty() => {}
                Ok(found) => drop(dead.send_replace(found)),
                Err(cause) => self.note_trouble(cause),
            }
            sleep(LEAST_PAUSE).await;
            // A silence counts only if it is watched closely enough for that replica's lease.
            let lease = self.peers.leases().fold(self.lease, Duration::min);
            let _ = timeout(lease / BEATS_IN_A_LEASE, self.inner.beat_soon.notified()).await;
        }
    }

    fn note_trouble(&self, cause: Error) {
        self.inner.standing.send_if_modified(|standing| {
            let is_news =
                standing.trouble.as_ref().is_none_or(|old| old.reason() != cause.reason());
            if is_news {
                tracing::warn!(%cause, "the shared state is away; work that needs it waits");
            }
            standing.trouble = Some(cause);
            is_news
        });
    }

    async fn enter(&mut self) -> Result<()> {
        schema::migrate(&self.database, &self.inner.schema).await?;
        let (term, lease) = (rand::random_range(1..Term::MAX), self.lease.as_millis() as i64);
        let entering = self.database.run("join the replicas", |session| async move {
            session.execute(ENTER, &[&term, &lease]).await
        });
        entering.await?;
        self.term = term;
        Ok(())
    }

    /// Renews the lease, and returns the beats of the dead.
    async fn beat(&mut self) -> Result<Vec<Beat>> {
        if self.term == NO_TERM {
            self.enter().await?;
        }
        let (term, offer) = (self.term, self.inner.offer.lock().clone());
        let followed = self.inner.followed.borrow().unwrap_or(0);
        let (services, unfit) = (Vec::from_iter(offer.services), Vec::from_iter(offer.unfit));
        let steps: &[Step] = &[
            (BEAT, vec![&term, &followed, &services, &unfit, &schema::VERSION]),
            (NEWS, vec![]),
            (PEERS, vec![&term]),
        ];
        let (sent, patience) = (Instant::now(), LEAST_PATIENCE.max(self.lease / 3));
        let beating = self
            .database
            .run("renew the lease", |session| async move { pipeline(&session, steps).await });
        let answers = timeout(patience, beating).await.map_err(|_| {
            Reason::StoreUnavailable.because(format!("PostgreSQL gave no answer in {patience:?}"))
        })??;
        let news = answers[1].first().ok_or_else(|| damaged("its counters are missing"))?;
        schema::check_version(news.try_get(0).map_err(damaged)?)?;
        if answers[0].is_empty() {
            self.inner.end_term(std::mem::replace(&mut self.term, NO_TERM));
            return Ok(Vec::new());
        }
        self.inner.note_revision(news.try_get(2).map_err(damaged)?);
        let turnover = news.try_get(1).map_err(damaged)?;
        let turned_over = std::mem::replace(&mut self.turnover, turnover) != turnover;
        let peers: Result<(Vec<_>, Vec<_>), _> = answers[2].iter().map(peer).collect();
        let (beats, offers) = peers.map_err(damaged)?;
        let dead = self.peers.handle_look(&beats, Instant::now());
        self.inner.standing.send_if_modified(|standing| {
            let was_troubled = standing.trouble.take().is_some();
            if was_troubled || standing.term != term {
                tracing::info!(others = offers.len(), "sharing state with the other replicas");
            }
            let is_news = was_troubled || !standing.has_lease() || standing.peers != offers;
            // The margin covers clocks that run at different speeds, and work on its way to a service.
            (standing.term, standing.lease_end) = (term, Some(sent + self.lease * 4 / 5));
            (standing.peers, standing.last_death) = (offers, self.peers.last_death);
            is_news || turned_over
        });
        Ok(dead)
    }
}

fn peer(row: &Row) -> Result<(Beat, Arc<Offer>), tokio_postgres::Error> {
    let lease = Duration::from_millis(row.try_get::<_, i64>(2)?.unsigned_abs());
    let names = |column: usize| row.try_get::<_, Vec<String>>(column).map(FromIterator::from_iter);
    let offer = Offer { services: names(3)?, unfit: names(4)? };
    Ok((Beat { term: row.try_get(0)?, count: row.try_get(1)?, lease }, Arc::new(offer)))
}

impl Inner {
    /// Ends a term with its claims, unless it has had a beat since `last_beat`. Tells whether it did.
    pub(super) async fn remove_replica(&self, term: Term, last_beat: Option<i64>) -> Result<bool> {
        let steps: &[Step] = &[
            ("BEGIN", vec![]),
            (REMOVE, vec![&term, &last_beat]),
            (FREE, vec![&term]),
            (TURN_OVER, vec![]),
            ("COMMIT", vec![]),
        ];
        let removing = |session| async move { pipeline(&session, steps).await };
        Ok(!self.database.run("remove a replica", removing).await?[1].is_empty())
    }

    async fn bury(&self, mut dead: watch::Receiver<Vec<Beat>>) -> Infallible {
        loop {
            let _ = dead.changed().await;
            let beats = dead.borrow_and_update().clone();
            for Beat { term, count, lease } in beats {
                // After a failure, the next heartbeat finds it again.
                if self.remove_replica(term, Some(count)).await.unwrap_or(false) {
                    tracing::warn!(
                        ?lease,
                        "a replica was silent for its lease; taking over its work"
                    );
                }
            }
        }
    }

    /// Notifications only bring the next heartbeat forward, so missing one costs a little time.
    async fn listen(&self) -> Infallible {
        let mut delays = backoff::delays();
        loop {
            let mut notifications = self.database.listen(&self.schema);
            while let Some(Ok(())) = notifications.next().await {
                self.beat_soon.notify_one();
            }
            sleep(delays.next().unwrap_or_default()).await;
        }
    }
}
