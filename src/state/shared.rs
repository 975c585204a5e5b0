//! State that replicas share.
//!
//! A replica takes part in terms. Its term ends when the others give it up for dead, which they do
//! no sooner than its lease has run out on its own clock. Its claims end with the term, and what
//! it commits in that term is refused from then on.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::{sync::watch, time::Instant};

use super::{Change, Kind, State};
use crate::error::{Confirmation, Error, Result};

/// Identifies a term. Nothing can be committed in [`NO_TERM`].
pub type Term = i64;
pub const NO_TERM: Term = 0;
/// Rises with each change of a definition. One that does not exist has 0.
pub type Revision = i64;

/// Its [`State::commit`] waits for as long as the store is away. All async functions are
/// cancel-safe, though a change may still take effect.
#[async_trait]
pub trait Shared: State {
    /// Marked when anything in it changes but the end of a lease that goes on, and when a replica
    /// may have let go of [`Key::Trigger`].
    fn standing(&self) -> watch::Receiver<Standing>;

    /// Tells the other replicas what this one can do.
    fn offer(&self, offer: Offer);

    /// Tells the others what this replica's configuration declares, and then reads what each of
    /// them has told in its present term, if anything.
    async fn declare(&self, digest: &str) -> Result<Vec<Option<String>>>;

    /// Claims each set of a trigger's keys, whole or not at all. A read that follows sees all that
    /// earlier holders committed.
    async fn claim(&self, trigger: &str, sets: Vec<Vec<Key>>) -> Vec<Option<Claim>>;

    /// Like [`State::commit`], but fails if `term` is over. It may then have been applied or not.
    fn commit_in(&self, term: Term, changes: Vec<Change>) -> Confirmation;

    async fn definition(&self, kind: Kind, name: &str) -> Result<(Option<Bytes>, Revision)>;

    /// Stores or removes a definition that is still at `expected`, and returns its new revision.
    async fn swap(
        &self,
        kind: Kind,
        name: &str,
        expected: Revision,
        value: Option<Vec<u8>>,
    ) -> Result<Option<Revision>>;

    /// For the one task that follows definitions: says that it has applied all up to `followed`,
    /// and waits for some later ones.
    async fn revisions(&self, followed: Revision) -> Vec<Revised>;

    /// The newest revision that this replica has applied.
    fn followed(&self) -> Option<Revision>;

    /// Fails until this replica has followed the definitions once.
    fn check_loaded(&self) -> Result<()>;

    /// Waits a little for this replica to follow every change so far.
    async fn catch_up(&self);

    /// Waits a little for all replicas to follow `revision`.
    async fn spread(&self, revision: Revision);
}

/// What one replica at a time may work on.
#[derive(Clone, Debug)]
pub enum Key {
    /// The whole trigger.
    Trigger,
    History(String),
    Join(String),
}

/// The sole use of some keys, until it is dropped or its term ends. Commits that were begun before
/// the drop are applied first.
pub struct Claim {
    pub term: Term,
    _release: Box<dyn Send + Sync>,
}

/// How a replica stands with the store and the others.
#[derive(Clone, Default)]
pub struct Standing {
    pub term: Term,
    /// No other replica takes over before this.
    pub lease_end: Option<Instant>,
    /// Why the store cannot be used.
    pub trouble: Option<Error>,
    pub peers: Vec<Arc<Offer>>,
    /// When the last replica that was given up for dead may still have been alive.
    pub last_death: Option<Instant>,
}

/// What a replica can do.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offer {
    /// The services that have a worker or an endpoint there.
    pub services: BTreeSet<String>,
    /// The triggers that it cannot run.
    pub unfit: BTreeSet<String>,
}

/// A definition as it now is; with no value, removed.
pub struct Revised {
    pub kind: Kind,
    pub name: String,
    pub value: Option<Bytes>,
    pub revision: Revision,
}

impl Claim {
    /// Dropping `release` lets go of the keys.
    pub fn new(term: Term, release: impl Send + Sync + 'static) -> Self {
        Self { term, _release: Box::new(release) }
    }
}

impl Standing {
    /// Whether the lease runs at this very moment.
    pub fn has_lease(&self) -> bool {
        self.lease_end.is_some_and(|end| Instant::now() < end)
    }
}
