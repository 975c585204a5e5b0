//! The task that writes a replica's commits and claims, many to a transaction.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use rustc_hash::FxHashSet;
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

use super::{
    Inner,
    group::{self, Columns, Group},
    sql::{self, Step, TURN_OVER, pipeline},
};
use crate::{
    backoff,
    error::{Reason, Result},
    state::{Change, Claim, NO_TERM, Term},
};

const GROUP_BYTES: usize = 2 << 20;
/// Releases alone wait this long for something to share their transaction with.
const LINGER: Duration = Duration::from_millis(1);
const FORGOTTEN_AT_ONCE: i64 = 5000;

const FENCE: &str = "SELECT sequence FROM writers WHERE term = $1 FOR UPDATE";
const ADVANCE: &str = "UPDATE writers SET sequence = $2 WHERE term = $1";
const CLAIM: &str = "INSERT INTO claims SELECT unnest($2::bigint[]), $1 ON CONFLICT DO NOTHING";
const CLAIMED: &str = "SELECT key FROM claims WHERE key = ANY($2) AND term = $1";
const RELEASE: &str = "DELETE FROM claims WHERE key = ANY($2) AND term = $1";
const FORGET_HISTORY: &str = "
    DELETE FROM history
    WHERE id = ANY(ARRAY(SELECT id FROM history WHERE id BETWEEN $1 AND $2 LIMIT $3)) RETURNING 1";
const FORGET_JOINS: &str = "
    WITH some_joins AS (SELECT ARRAY(SELECT id FROM joins WHERE id BETWEEN $1 AND $2 LIMIT $3) AS ids),
         gone AS (DELETE FROM parts WHERE id = ANY((SELECT ids FROM some_joins)::bytea[]))
    DELETE FROM joins WHERE id = ANY((SELECT ids FROM some_joins)::bytea[]) RETURNING 1";

type Grants = oneshot::Sender<Vec<Option<Claim>>>;

pub enum Request {
    Commit(Commit),
    Claim(Vec<Keys>, Grants),
    Release(Term, Keys),
    /// Ends the writer once the earlier requests are done.
    Stop,
}

pub struct Commit {
    /// Any, if absent.
    pub term: Option<Term>,
    pub changes: Vec<Change>,
    pub answer: oneshot::Sender<Result<()>>,
}

#[derive(Default)]
pub struct Keys {
    pub keys: Vec<i64>,
    /// Other replicas wait to hear of their release.
    pub awaited: bool,
}

struct Release {
    writer: mpsc::UnboundedSender<Request>,
    term: Term,
    keys: Keys,
}

pub struct Writer {
    inner: Arc<Inner>,
    term: Term,
    sequence: i64,
    /// The keys that have a [`Claim`], or are being claimed.
    held: FxHashSet<i64>,
    /// For the next transaction.
    released: FxHashSet<i64>,
    release_awaited: bool,
}

/// One transaction.
struct Work {
    columns: Columns,
    /// In order, so that two replicas cannot wait for each other.
    claiming: Vec<i64>,
    releasing: Vec<i64>,
    turns_over: bool,
}

impl Drop for Release {
    fn drop(&mut self) {
        // A writer that has stopped ends its term, and the claims with it.
        let _ = self.writer.send(Request::Release(self.term, mem::take(&mut self.keys)));
    }
}

impl Writer {
    pub fn new(inner: Arc<Inner>) -> Self {
        let (held, released) = Default::default();
        Self { inner, term: NO_TERM, sequence: 0, held, released, release_awaited: false }
    }

    pub async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>) {
        let mut stopping = false;
        while !stopping {
            let mut first = None;
            if self.released.is_empty() {
                first = requests.recv().await;
            }
            if matches!(first, None | Some(Request::Release(..))) && requests.is_empty() {
                sleep(LINGER).await;
            }
            let (mut commits, mut claims, mut bytes) = (Vec::new(), Vec::new(), 0);
            while bytes < GROUP_BYTES && !stopping {
                let Some(request) = first.take().or_else(|| requests.try_recv().ok()) else {
                    break;
                };
                match request {
                    Request::Commit(commit) => {
                        bytes += commit.changes.iter().map(group::weight).sum::<usize>();
                        commits.push(commit);
                    }
                    Request::Claim(sets, answer) if !answer.is_closed() => {
                        bytes += 256 * sets.len();
                        claims.push((sets, answer));
                    }
                    Request::Release(term, keys) if term == self.term => self.release(keys),
                    Request::Claim(..) | Request::Release(..) => {}
                    Request::Stop => stopping = true,
                }
            }
            self.write(commits, claims).await;
        }
    }

    fn release(&mut self, Keys { keys, awaited }: Keys) {
        self.release_awaited |= awaited;
        for key in keys {
            self.held.remove(&key);
            self.released.insert(key);
        }
    }

    async fn write(&mut self, mut commits: Vec<Commit>, claims: Vec<(Vec<Keys>, Grants)>) {
        while !(commits.is_empty() && claims.is_empty() && self.released.is_empty()) {
            let term = self.inner.await_term().await;
            if mem::replace(&mut self.term, term) != term {
                self.held.clear();
                self.released.clear();
            }
            for late in commits.extract_if(.., |commit| commit.term.is_some_and(|t| t != term)) {
                let message =
                    "the other replicas gave this one up for dead, and took over its work";
                let _ = late.answer.send(Err(Reason::Superseded.because(message)));
            }
            let mut group = Group::default();
            commits.iter().flat_map(|commit| &commit.changes).for_each(|change| group.add(change));
            let sets = claims.iter().flat_map(|(sets, _)| sets);
            let reserved: Vec<bool> = sets.clone().map(|set| self.reserve(&set.keys)).collect();
            let wanted = sets.zip(&reserved).filter(|(_, reserved)| **reserved);
            let claiming: BTreeSet<_> = wanted.flat_map(|(set, _)| set.keys.clone()).collect();
            let work = Work {
                columns: group.into_columns(),
                releasing: self.released.drain().filter(|key| !claiming.contains(key)).collect(),
                claiming: claiming.into_iter().collect(),
                turns_over: mem::take(&mut self.release_awaited),
            };
            let Some(won) = self.insist(&work).await else {
                self.inner.end_term(term);
                continue;
            };
            commits.into_iter().for_each(|commit| drop(commit.answer.send(Ok(()))));
            let mut reserved = reserved.into_iter();
            for (sets, answer) in claims {
                let sets = sets.into_iter().zip(&mut reserved);
                let grant =
                    |(set, reserved): (Keys, bool)| self.grant(reserved.then_some(set)?, &won);
                drop(answer.send(sets.map(grant).collect()));
            }
            return;
        }
    }

    /// Keeps the keys from others in this process, which share its term.
    fn reserve(&mut self, keys: &[i64]) -> bool {
        let free = !keys.iter().any(|key| self.held.contains(key));
        if free {
            self.held.extend(keys);
        }
        free
    }

    fn grant(&mut self, keys: Keys, won: &FxHashSet<i64>) -> Option<Claim> {
        if keys.keys.iter().all(|key| won.contains(key)) {
            let (writer, term) = (self.inner.writer.clone(), self.term);
            return Some(Claim::new(term, Release { writer, term, keys }));
        }
        for key in keys.keys {
            self.held.remove(&key);
            self.released.extend(won.get(&key));
        }
        None
    }

    /// Repeats the work until its result is known. Returns the keys won, or `None` if the term is
    /// over.
    async fn insist(&mut self, work: &Work) -> Option<FxHashSet<i64>> {
        self.sequence += 1;
        let mut pacing = backoff::Reconnection::default();
        let mut forgotten = work.columns.forgotten.as_slice();
        loop {
            let cause = match forgotten {
                [trigger, rest @ ..] => match self.forget(trigger).await {
                    Ok(()) => {
                        forgotten = rest;
                        continue;
                    }
                    Err(cause) => cause,
                },
                [] => match self.transact(work).await {
                    Ok(won) => return won,
                    Err(cause) => cause,
                },
            };
            let (delay, news) = pacing.handle_failure(&cause, Duration::ZERO);
            if news {
                tracing::warn!(%cause, "cannot write the state; retrying");
            }
            sleep(delay).await;
            if self.inner.await_term().await != self.term {
                return None;
            }
        }
    }

    /// The fence waits for an earlier attempt that is still under way, and shows whether it
    /// committed. Applying it again could undo what the next holder of its keys has written.
    async fn transact(&self, work: &Work) -> Result<Option<FxHashSet<i64>>> {
        let (term, sequence) = (&self.term, &self.sequence);
        let transaction = self.inner.database.run("write the state", |session| async move {
            let fenced = pipeline(&session, &[("BEGIN", vec![]), (FENCE, vec![term])]).await?;
            let applied: Option<i64> = fenced[1].first().map(|row| row.try_get(0)).transpose()?;
            let is_new = applied.is_some_and(|applied| applied < *sequence);
            let mut steps: Vec<Step> = Vec::new();
            // Only claims wait for other replicas, so they come before any other lock is taken.
            if is_new && !work.claiming.is_empty() {
                steps.push((CLAIM, vec![term, &work.claiming]));
            }
            let answer = steps.len();
            steps.push((CLAIMED, vec![term, &work.claiming]));
            if is_new {
                steps.push((ADVANCE, vec![term, sequence]));
                steps.extend(
                    (!work.releasing.is_empty())
                        .then(|| -> Step { (RELEASE, vec![term, &work.releasing]) }),
                );
                work.columns.add_steps(&mut steps);
                steps.extend(work.turns_over.then(|| (TURN_OVER, vec![])));
            }
            steps.push(("COMMIT", vec![]));
            let won = pipeline(&session, &steps).await?.swap_remove(answer);
            applied.map(|_| won.iter().map(|row| row.try_get(0)).collect()).transpose()
        });
        transaction.await
    }

    /// A history can be too long for one statement.
    async fn forget(&self, trigger: &str) -> Result<()> {
        let [first, last] = &sql::id_range(trigger);
        for statement in [FORGET_JOINS, FORGET_HISTORY] {
            let step: Step = (statement, vec![first, last, &FORGOTTEN_AT_ONCE]);
            self.inner.exhaust("forget a trigger", step).await?;
        }
        Ok(())
    }
}
