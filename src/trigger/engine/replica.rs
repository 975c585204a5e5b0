//! Which replicas run a shared trigger.
//!
//! A serial trigger runs where its claim is held. The holder starts work only while its lease runs,
//! and lets go only after the broker has its messages back.

use std::{mem, sync::Arc, time::Duration};

use futures_util::future::join_all;
use prost::Message as _;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{Done, Engine, Feed, claims::term_of, job::Job};
use crate::{
    state::{Claim, Key, Kind, NO_TERM, Revision, Shared, Standing, Term},
    trigger::{plan::Plan, record::Record, service::Services},
};

/// How long a broker gets to take back its messages before the next owner begins.
const DISCONNECT_GRACE: Duration = Duration::from_secs(5);
/// A broker is a little late in finding that its lease has run out.
const BROKER_SLACK: Duration = Duration::from_secs(1);
const STORE_RETRY: Duration = Duration::from_secs(1);

pub struct Replica {
    store: Arc<dyn Shared>,
    pub standing: watch::Receiver<Standing>,
    /// The standing or the record has changed since the last round.
    heard: bool,
    /// The term that the engine has caught up with.
    term: Term,
    /// Another replica has workers that this one lacks.
    outbid: bool,
    may_ask: bool,
    tenure: Tenure,
    /// Why it takes no messages.
    pub standby: Option<&'static str>,
    /// Until then, jobs wait for keys that other replicas have.
    pub contended_until: Option<Instant>,
    /// The record as it is stored, which lacks the engine's own latest changes.
    stored: Record,
    revision: Revision,
    storing: bool,
}

enum Tenure {
    Vacant,
    /// An errand is getting or giving up the claim.
    Changing {
        leaving: bool,
    },
    Held {
        claim: Claim,
        from: Instant,
    },
    /// Its jobs are finishing.
    Leaving(Claim, Vec<Arc<Feed>>),
}

impl Replica {
    pub fn new(store: Arc<dyn Shared>, stored: Record, revision: Revision) -> Self {
        Self {
            standing: store.standing(),
            store,
            heard: true,
            term: NO_TERM,
            outbid: false,
            may_ask: false,
            tenure: Tenure::Vacant,
            standby: None,
            contended_until: None,
            stored,
            revision,
            storing: false,
        }
    }

    /// Waits for the standing to change, or for ever without a replica. Cancel-safe.
    pub async fn news(replica: &mut Option<Box<Self>>) {
        if let Some(replica) = replica
            && replica.standing.changed().await.is_ok()
        {
            replica.heard = true;
            return;
        }
        std::future::pending().await
    }

    /// Takes a newly stored record, and returns it with the changes that only `own` has.
    pub fn handle_stored(&mut self, stored: Record, revision: Revision, own: &Record) -> Record {
        let merged = stored.clone().merge(&self.stored, own);
        (self.stored, self.revision, self.storing, self.heard) = (stored, revision, false, true);
        merged
    }

    fn why_standby(&self, plan: &Plan, has_lease: bool, now: Instant) -> Option<&'static str> {
        // What comes to such a subscription while it is closed is gone.
        let is_fleeting = || {
            let mut specs = plan.sources.iter().map(|source| &source.subscription);
            specs.any(|spec| spec.destination.is_topic() && spec.durable.is_none())
        };
        Some(match self.tenure {
            _ if self.outbid => "another replica has its workers",
            Tenure::Leaving(..) | Tenure::Changing { leaving: true } => "it is being handed over",
            _ if !plan.is_serial() => return None,
            Tenure::Held { from, .. } if now < from => {
                "the broker has yet to give back what a dead replica held"
            }
            Tenure::Held { .. } if has_lease || is_fleeting() => return None,
            _ if !has_lease => "this replica has no lease",
            _ => "another replica runs it",
        })
    }
}

/// A serial trigger goes where most of its services are, a concurrent one wherever any is.
fn is_outbid(plan: &Plan, services: &Services, standing: &Standing) -> bool {
    let own = plan.services().filter(|service| services.is_served(service)).count();
    let fit = standing.peers.iter().filter(|peer| !peer.unfit.contains(&*plan.name));
    let mut bids =
        fit.map(|peer| plan.services().filter(|&s| peer.services.contains(&**s)).count());
    (own == 0 || plan.is_serial()) && bids.any(|bid| bid > own)
}

impl Engine {
    /// Whether work may begin at this very moment, as far as other replicas are concerned.
    pub(super) fn may_start(&self) -> bool {
        let Some(replica) = &self.replica else { return true };
        let standing = replica.standing.borrow();
        let needs_lease = self.plan.is_serial() || self.plan.keeps_state();
        replica.standby.is_none()
            && (!needs_lease || (standing.term == replica.term && standing.has_lease()))
    }

    /// The same for jobs whose start has been recorded.
    pub(super) fn may_launch(&self, batches: &[Vec<Box<Job>>]) -> bool {
        let Some(replica) = &self.replica else { return true };
        self.may_start()
            && term_of(batches.iter().flatten()).is_none_or(|term| term == replica.term)
    }

    pub(super) fn standby(&self) -> Option<&'static str> {
        self.replica.as_ref()?.standby
    }

    /// Follows the other replicas, and returns when time alone changes this one's part.
    pub(super) fn tend_replica(&mut self) -> Option<Instant> {
        let mut replica = self.replica.take()?;
        let (term, lease_end) = {
            let standing = replica.standing.borrow();
            if mem::take(&mut replica.heard) {
                replica.outbid = is_outbid(&self.plan, &self.clerk.handle.services, &standing);
                replica.may_ask = true;
            }
            (standing.term, standing.lease_end.filter(|_| standing.has_lease()))
        };
        let new_term = mem::replace(&mut replica.term, term) != term;
        self.tend_tenure(&mut replica, lease_end.is_some());
        self.tend_record(&mut replica);
        let standby = replica.why_standby(&self.plan, lease_end.is_some(), self.now);
        let changed = mem::replace(&mut replica.standby, standby) != standby;
        let due = match replica.tenure {
            Tenure::Held { from, .. } if from > self.now => Some(from),
            Tenure::Held { .. } => lease_end,
            Tenure::Leaving(..) if self.held == 0 => Some(self.now),
            _ => None,
        };
        self.replica = Some(replica);
        if changed || new_term {
            self.connect();
            self.clerk.handle.wake.notify_one();
        }
        due
    }

    fn tend_tenure(&mut self, replica: &mut Replica, has_lease: bool) {
        let wanted = !self.draining && !self.record.disabled && !replica.outbid;
        replica.tenure = match mem::replace(&mut replica.tenure, Tenure::Vacant) {
            Tenure::Vacant if wanted && self.plan.is_serial() && has_lease && replica.may_ask => {
                replica.may_ask = false;
                let store = replica.store.clone();
                self.hand_off(|clerk| async move {
                    let claiming = store.claim(&clerk.name, vec![vec![Key::Trigger]]);
                    Done::Elected(clerk.while_leased(claiming).await.and_then(|mut all| all.pop()?))
                });
                Tenure::Changing { leaving: false }
            }
            Tenure::Held { .. } if !self.plan.is_serial() => Tenure::Vacant,
            Tenure::Held { claim, .. } if !wanted || claim.term != replica.term => {
                Tenure::Leaving(claim, self.clerk.handle.view.lock().feeds.clone())
            }
            Tenure::Leaving(claim, feeds) if self.held == 0 => {
                self.hand_off(|_| async move {
                    let disconnected =
                        join_all(feeds.iter().map(|feed| feed.receiver.settled_down()));
                    let _ = timeout(DISCONNECT_GRACE, disconnected).await;
                    drop(claim);
                    Done::Elected(None)
                });
                Tenure::Changing { leaving: true }
            }
            unchanged => unchanged,
        };
    }

    pub(super) fn handle_election(&mut self, claim: Option<Claim>) {
        let Some(replica) = &mut self.replica else { return };
        replica.may_ask |= matches!(replica.tenure, Tenure::Changing { leaving: true });
        // Until the broker gives back what a dead owner held, later messages would overtake it.
        let limbo = self.plan.connection.provider.capabilities().limbo;
        let returned = replica.standing.borrow().last_death.zip(limbo);
        let from = returned.map_or(self.now, |(death, limbo)| death + limbo + BROKER_SLACK);
        replica.tenure = claim.map_or(Tenure::Vacant, |claim| Tenure::Held { claim, from });
    }

    /// Stores the engine's own changes. Whether or not another's come first, a new record follows.
    fn tend_record(&mut self, replica: &mut Replica) {
        let (own, stored) = (&self.record, &replica.stored);
        let is_stored = own.halt == stored.halt && own.stale_joins == stored.stale_joins;
        if is_stored || replica.storing || self.deleted {
            return;
        }
        replica.storing = true;
        let (store, revision, value) =
            (replica.store.clone(), replica.revision, own.encode_to_vec());
        self.hand_off(|clerk| async move {
            let failed =
                store.swap(Kind::Trigger, &clerk.name, revision, Some(value)).await.is_err();
            if failed {
                sleep(STORE_RETRY).await;
            }
            Done::Stored { failed }
        });
    }

    pub(super) fn handle_storing(&mut self, failed: bool) {
        if let Some(replica) = self.replica.as_mut().filter(|_| failed && !self.draining) {
            replica.storing = false;
        }
    }
}
