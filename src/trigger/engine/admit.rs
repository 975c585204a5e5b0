//! Deciding, from the history and the joins, what a new job needs.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use super::{
    claims::term_of,
    clerk::Clerk,
    job::{Ending, Job, Step},
};
use crate::{
    message::{dead_letter::Cause, time},
    proto::DeadLetterReason,
    state::{Change, Mark, OpenJoin, Term},
    trigger::{
        history::Verdict,
        join::{self, Arrival, MAX_KEY_BYTES},
        plan::Plan,
    },
};

/// How much of joins' stored parts is read at once.
const PARTS_BYTES: u64 = 4 << 20;

impl Clerk {
    /// Sets each job's next step, or puts it off. The jobs have guards of `plan`, and their keys to
    /// themselves.
    pub async fn admit(&self, plan: &Plan, jobs: &mut [Box<Job>]) {
        let (state, now) = (&self.handle.state, time::now_millis());
        let guards = || jobs.iter().filter_map(|job| job.guard.as_deref());
        let history_keys: Vec<_> = guards().filter_map(|guard| guard.history_key.clone()).collect();
        let join_keys: Vec<_> = guards().filter_map(|guard| guard.join_key.clone()).collect();
        let mut marks = match history_keys.is_empty() {
            true => Vec::new(),
            false => self.insist(|| state.marks(&self.name, history_keys.clone(), now)).await,
        }
        .into_iter();
        let mut joins = self.live_joins(plan, join_keys, term_of(&*jobs)).await.into_iter();

        let mut verdicts = Vec::with_capacity(jobs.len());
        let (mut wanting_parts, mut keys, mut read) = (Vec::new(), Vec::new(), 0);
        for (index, job) in jobs.iter_mut().enumerate() {
            let Some(guard) = &job.guard else { continue };
            let mark: Option<Mark> = guard.history_key.as_ref().and_then(|_| marks.next()?);
            let open = guard.join_key.as_ref().and_then(|_| joins.next()?);
            let detection = job.detection();
            let verdict =
                detection.map_or(Verdict::New, |d| d.verdict(mark, job.part.delivery_count));
            verdicts.push(verdict);
            let stored = open.as_ref().map_or(0, |open| open.weight);
            let wants_parts = verdict != Verdict::Duplicate && meet_join(job, open, now);
            let Some(guard) = &mut job.guard else { continue };
            guard.put_off = wants_parts && read > PARTS_BYTES;
            if guard.put_off {
                guard.join = None;
            } else if wants_parts {
                read += stored;
                wanting_parts.push(index);
                keys.extend(guard.join_key.clone());
            }
        }
        for (index, (parts, holds)) in
            wanting_parts.into_iter().zip(self.parts(&plan.connection, keys).await)
        {
            let job = &mut *jobs[index];
            let Some(guard) = &mut job.guard else { continue };
            if guard.if_new == Step::Run {
                let mut parts = parts;
                parts.sort_by_key(|part| guard.rank(part));
                (guard.parts, guard.holds) = (parts, holds);
            } else if parts
                .iter()
                .any(|p| p.origin == job.part.origin && p.message == job.part.message)
            {
                // It was stored, and came again because its acknowledgement was lost.
                verdicts[index] = Verdict::Duplicate;
            }
        }
        for (job, verdict) in jobs.iter_mut().zip(verdicts) {
            job.step = match (verdict, &job.guard) {
                (_, Some(guard)) if guard.put_off => Step::Admit,
                (Verdict::New, Some(guard)) => guard.if_new.clone(),
                (Verdict::InDoubt, _) => job.doubt("an earlier delivery may have been processed"),
                _ => Step::End(Ending::Duplicate),
            };
        }
    }

    /// The open join of each key. One that is over is closed first, and its parts become dead
    /// letters. The caller has the keys to itself.
    pub async fn live_joins(
        &self,
        plan: &Plan,
        keys: Vec<String>,
        term: Option<Term>,
    ) -> Vec<Option<OpenJoin>> {
        if keys.is_empty() {
            return Vec::new();
        }
        let mut joins = self.insist(|| self.handle.state.joins(&self.name, keys.clone())).await;
        let now = time::now_millis();
        let (mut over, mut weight) = (Vec::new(), 0);
        for (key, open) in keys.into_iter().zip(&mut joins) {
            let Some(ended) = open.take_if(|open| join::is_over(open, plan.join.as_ref(), now))
            else {
                continue;
            };
            over.push(key);
            weight += ended.weight;
            if weight > PARTS_BYTES {
                self.expire(plan, std::mem::take(&mut over), term).await;
                weight = 0;
            }
        }
        self.expire(plan, over, term).await;
        joins
    }

    async fn expire(&self, plan: &Plan, keys: Vec<String>, term: Option<Term>) {
        let joins = self.parts(&plan.connection, keys.clone()).await;
        let cause =
            Cause::new(DeadLetterReason::JoinExpired, "its join ended before all parts came");
        let letters: Vec<_> =
            joins.iter().flat_map(|(parts, _)| parts).map(|p| p.dead_letter(&cause)).collect();
        let count = letters.len() as u64;
        self.send_dead_letters(&plan.connection, letters).await;
        let close = |key| Change::CloseJoin { trigger: self.name.clone(), key };
        self.commit(keys.into_iter().map(close).collect(), term).await;
        if count > 0 {
            self.handle.view.lock().other_dead_letters += count;
        }
    }
}

/// Notes what the job does to its join if it is new, and tells whether the stored parts matter.
fn meet_join(job: &mut Job, open: Option<OpenJoin>, now: i64) -> bool {
    let Some(guard) = job.guard.as_mut().filter(|guard| guard.joins) else { return false };
    let plan = Arc::clone(&guard.plan);
    let Some(setting) = &plan.join else { return false };
    let dead = |reason, error: String| Step::End(Ending::Dead(Cause::new(reason, &error)));
    if guard.join_key.is_none() {
        let error =
            format!("it has no join key: {} must hold 1 to {MAX_KEY_BYTES} bytes", setting.key);
        guard.if_new = dead(DeadLetterReason::JoinKeyMissing, error);
        return false;
    }
    let mut open = open.unwrap_or_else(|| setting.open(now));
    let source = &job.part.origin.source;
    let contender = (!setting.needs_all).then(|| job.part.contender());
    let arrival = setting.arrival(&open, source, contender.as_deref().unwrap_or_default());
    job.feed.is_ahead.store(arrival == Arrival::Early, Relaxed);
    guard.if_new = match arrival {
        Arrival::Runs => Step::Run,
        Arrival::Early => Step::End(Ending::Stored),
        Arrival::Excluded => Step::End(Ending::Excluded),
        Arrival::Surplus => {
            let error = format!("its join needs no more from {}", job.part.origin.destination);
            dead(DeadLetterReason::JoinSurplus, error)
        }
    };
    if matches!(arrival, Arrival::Runs | Arrival::Early) {
        if !open.sources.contains(source) {
            open.sources.push(source.clone());
        }
        open.winner = contender;
        open.weight += if setting.needs_all { job.weight as u64 } else { 0 };
        guard.join = Some(open);
    }
    setting.needs_all && matches!(arrival, Arrival::Runs | Arrival::Surplus)
}

impl Job {
    /// The step for a job that may have been processed.
    pub fn doubt(&self, why: &str) -> Step {
        match self.detection().and_then(|detection| detection.resolver.as_ref()) {
            Some(_) => Step::Resolve,
            None => Step::End(Ending::Dead(Cause::new(DeadLetterReason::InDoubt, why))),
        }
    }
}
