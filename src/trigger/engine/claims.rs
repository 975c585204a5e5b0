//! Taking turns on history and join keys with other replicas.
//!
//! A job claims its keys before it reads what is stored of them, and keeps them until it is done.
//! A replica's own jobs wait only for earlier ones, but two replicas can have copies in opposite
//! orders. So while a job has to wait for a claim, none is kept by a job that waits in its lane.

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep_until};

use super::{
    Engine,
    clerk::Clerk,
    job::{Ending, Job, Step},
};
use crate::{
    backoff,
    proto::DeadLetterReason,
    state::{Key, NO_TERM, Shared, Term},
    trigger::plan::Plan,
};

const FIRST_RETRY: Duration = Duration::from_millis(4);
const LAST_RETRY: Duration = Duration::from_millis(250);
/// After this many refusals, a job may be waiting for one that waits for it.
const PATIENT_REFUSALS: u32 = 4;
const CONTENTION_LASTS: Duration = Duration::from_secs(1);
pub const LANE_CHECK: Duration = Duration::from_millis(10);

/// The term in which all of these jobs have their claims, if any has one.
pub fn term_of<'a>(jobs: impl IntoIterator<Item = &'a Box<Job>>) -> Option<Term> {
    let terms = jobs.into_iter().filter_map(|job| job.term());
    terms.reduce(|one, other| if one == other { one } else { NO_TERM })
}

impl Clerk {
    /// Does `work`, unless the trigger is shared and this replica's lease is or runs out.
    pub async fn while_leased<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let Some(store) = &self.handle.shared else { return Some(work.await) };
        let standing = store.standing();
        let lapse = async {
            loop {
                let end = standing.borrow().lease_end.filter(|end| *end > Instant::now());
                sleep_until(end?).await;
            }
        };
        tokio::select! {
            biased;
            None::<Infallible> = lapse => None,
            done = work => Some(done),
        }
    }

    /// Admits the jobs that get their keys. The others are to try again soon.
    pub async fn claim_and_admit(&self, store: &dyn Shared, plan: &Plan, jobs: &mut Vec<Box<Job>>) {
        let mut refused = Vec::new();
        let admitting = async {
            let claims = store.claim(&self.name, jobs.iter().map(|job| job.keys()).collect()).await;
            for (guard, claim) in jobs.iter_mut().flat_map(|job| &mut job.guard).zip(claims) {
                guard.claim = claim;
            }
            refused.extend(jobs.extract_if(.., |job| job.term().is_none()));
            self.admit(plan, jobs).await;
        };
        if self.while_leased(admitting).await.is_none() {
            refused.append(jobs);
        }
        for guard in jobs.iter_mut().flat_map(|job| &mut job.guard) {
            guard.refusals = 0;
            guard.claim.take_if(|_| guard.put_off);
        }
        for job in &mut refused {
            job.forget_admission();
            let Some(guard) = &mut job.guard else { continue };
            let delay = backoff::grown(FIRST_RETRY, 2.0, guard.refusals, LAST_RETRY);
            job.not_before = Some(Instant::now() + delay.mul_f64(rand::random_range(0.5..1.0)));
            guard.refusals = guard.refusals.saturating_add(1);
        }
        jobs.append(&mut refused);
    }

    /// Ends those of these joins that are over, and that no other replica is working on.
    pub async fn sweep_joins(&self, plan: &Plan, mut keys: Vec<String>) {
        let mut claims = Vec::new();
        if let Some(store) = self.handle.shared.as_ref().filter(|_| !keys.is_empty()) {
            let sets = keys.iter().map(|key| vec![Key::Join(key.clone())]).collect();
            let answers = store.claim(&self.name, sets).await;
            let won = keys.into_iter().zip(answers).filter_map(|(key, claim)| Some((key, claim?)));
            (keys, claims) = won.unzip();
        }
        self.live_joins(plan, keys, claims.first().map(|claim| claim.term)).await;
    }

    /// The store in which jobs of `plan` claim their keys.
    pub fn arbiter(&self, plan: &Plan) -> Option<&Arc<dyn Shared>> {
        self.handle.shared.as_ref().filter(|_| plan.keeps_state())
    }
}

impl Job {
    /// The term of its claim, if it has one.
    pub fn term(&self) -> Option<Term> {
        Some(self.guard.as_ref()?.claim.as_ref()?.term)
    }

    fn keys(&self) -> Vec<Key> {
        let Some(guard) = &self.guard else { return Vec::new() };
        let history = guard.history_key.iter().cloned().map(Key::History);
        history.chain(guard.join_key.clone().map(Key::Join)).collect()
    }

    fn forget_admission(&mut self) {
        self.step = Step::Admit;
        if let Some(guard) = &mut self.guard {
            (guard.claim, guard.join, guard.if_new) = (None, None, Step::Run);
            (guard.parts, guard.holds) = Default::default();
        }
    }
}

impl Engine {
    /// Whether the job's claim is void, or could be part of a deadlock.
    pub(super) fn must_give_up_claim(&self, job: &Job) -> bool {
        let Some((replica, term)) = self.replica.as_ref().zip(job.term()) else { return false };
        let is_void = term != replica.standing.borrow().term;
        let waits = job.step == Step::Run && job.attempts == 0 && self.must_wait_for_lane(job);
        job.ticket.is_some() && (is_void || waits)
    }

    pub(super) fn must_wait_for_lane(&self, job: &Job) -> bool {
        let contended_until = self.replica.as_ref().and_then(|replica| replica.contended_until);
        contended_until > Some(self.now) && !self.schedule.leads_its_lane(job.seat)
    }

    /// Drops a job's claim, and with it all that was read under it.
    pub(super) fn readmit(&mut self, mut job: Box<Job>) {
        if let Some(guard) = &mut job.guard {
            guard.succeeded |= job.step == Step::End(Ending::Succeeded);
            let stored: usize = guard.parts.iter().map(|part| part.message.weight()).sum();
            job.weight -= stored;
            job.unticketed_bytes -= stored;
            self.unticketed_bytes -= stored;
        }
        job.forget_admission();
        self.again(job, Duration::ZERO);
    }

    /// Takes in what the claims of newly admitted jobs mean, and tells whether contention begins.
    pub(super) fn note_claims(&mut self, jobs: &mut [Box<Job>]) -> bool {
        let Some(replica) = &mut self.replica else { return false };
        let mut contended = false;
        for job in jobs {
            let Some(guard) = &job.guard else { continue };
            contended |= guard.refusals >= PATIENT_REFUSALS;
            let is_open = match &job.step {
                Step::End(Ending::Dead(cause)) => cause.reason == DeadLetterReason::InDoubt,
                step => matches!(step, Step::Run | Step::Resolve),
            };
            if guard.succeeded && is_open {
                job.step = Step::End(Ending::Succeeded);
            }
        }
        contended && replica.contended_until.replace(self.now + CONTENTION_LASTS) <= Some(self.now)
    }

    /// The endings of these jobs could not be recorded, since the term of a claim is over.
    pub(super) fn handle_fenced(&mut self, jobs: Vec<Box<Job>>) {
        for job in jobs {
            match job.term().is_some() && job.ticket.is_some() {
                true => self.readmit(job),
                false => self.complete(job),
            }
        }
    }
}
