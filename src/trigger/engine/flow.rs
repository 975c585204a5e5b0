//! Moving jobs from step to step.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    Done, Engine,
    claims::LANE_CHECK,
    job::{Ending, Job, Step},
};
use crate::{
    message::dead_letter::Cause,
    proto::{AckMode, DeadLetterReason, InvocationKind},
    provider::Settlement,
    trigger::{schedule::Seat, service::Route},
};

/// After this many workers have died running it, a message runs alone, so that the one that kills
/// them does not use up its neighbours' deliveries.
const SUSPECT_CRASHES: u32 = 2;
/// How often a join that waits for memory looks at the budget.
const MEMORY_CHECK: Duration = Duration::from_millis(50);

impl Engine {
    pub(super) fn arrive(&mut self, job: Box<Job>) {
        self.held += 1;
        job.feed.jobs.fetch_add(1, Relaxed);
        self.counters.received += 1;
        self.schedule.join(job.seat);
        job.turn_keys().for_each(|key| self.turns.join(key, job.seat.number));
        self.moving.push_back(job);
    }

    /// Places every waiting job afresh, after a change of plan, state or subscription.
    pub(super) fn review_jobs(&mut self) {
        self.moving = self.withdraw_all().into();
        self.place_all();
    }

    fn withdraw_all(&mut self) -> Vec<Box<Job>> {
        let mut jobs = self.schedule.withdraw_all();
        jobs.extend(self.blocked.drain().map(|(_, job)| job));
        jobs.extend(self.moving.drain(..));
        jobs.sort_unstable_by_key(|job| job.seat.number);
        jobs
    }

    /// Sends each moving job where its step says, and tells the brokers what has been settled.
    pub(super) fn place_all(&mut self) {
        let (mut admitting, mut finishing, mut burying) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(mut job) = self.moving.pop_front() {
            if !matches!(job.step, Step::End(_)) && !self.still_feeds(&job) {
                if job.ticket.is_some() {
                    self.give_back(job);
                    continue;
                }
                let error = "the trigger stopped before this acknowledged message was processed";
                job.step = Step::End(Ending::Dead(Cause::new(DeadLetterReason::InDoubt, error)));
                job.not_before = None;
            }
            match &job.step {
                _ if self.must_give_up_claim(&job) => self.readmit(job),
                _ if job.not_before.is_some_and(|due| due > self.now) => {
                    self.schedule.delay(job.seat, job.not_before.unwrap_or(self.now), job);
                }
                Step::Admit if self.must_wait_for_lane(&job) => {
                    self.schedule.delay(job.seat, self.now + LANE_CHECK, job);
                }
                Step::Admit if self.must_wait_for_memory(&job) => {
                    self.schedule.delay(job.seat, self.now + MEMORY_CHECK, job);
                }
                Step::Admit
                    if job.turn_keys().all(|key| self.turns.is_first(key, job.seat.number)) =>
                {
                    admitting.push(job);
                }
                Step::Admit => drop(self.blocked.insert(job.seat.number, job)),
                Step::Resolve => self.offer_to_resolver(job),
                Step::Run => self.route(job),
                Step::End(Ending::Dead(_)) => burying.push(job),
                Step::End(Ending::Duplicate) => self.complete(job),
                Step::End(_) if job.guard.is_some() => finishing.push(job),
                Step::End(_) => self.complete(job),
            }
        }
        self.admit(admitting);
        // Apart, so that a dead-letter queue that is away holds up nothing else.
        for jobs in [finishing, burying].into_iter().filter(|jobs| !jobs.is_empty()) {
            self.hand_off(|clerk| async move {
                if clerk.finish(&jobs).await { Done::Finished(jobs) } else { Done::Fenced(jobs) }
            });
        }
        let lazily = self.plan.ack_mode == AckMode::DupsOk;
        self.acknowledging.drain(|receiver, tickets| match lazily {
            true => receiver.acknowledge_lazily(tickets),
            false => drop(receiver.settle(tickets, Settlement::Acknowledge)),
        });
        self.releasing
            .drain(|receiver, tickets| drop(receiver.settle(tickets, Settlement::Release)));
        self.returning
            .drain(|receiver, tickets| drop(receiver.settle(tickets, Settlement::Return)));
    }

    /// Whether the stored parts of the job's join must stay on disk for now. If nothing else can
    /// run, the memory may be held by jobs that wait for this one.
    fn must_wait_for_memory(&mut self, job: &Job) -> bool {
        job.guard.as_ref().is_some_and(|guard| guard.put_off)
            && self.is_over_budget()
            && (self.admitting + self.running_jobs > 0
                || self.schedule.lines().iter().any(|line| line.ready() > 0)
                || !self.schedule.leads_its_lane(job.seat))
    }

    fn admit(&mut self, mut jobs: Vec<Box<Job>>) {
        let plan_of = |job: &Job| job.guard.as_ref().map(|guard| guard.plan.clone());
        while let Some(plan) = jobs.first().and_then(|job| plan_of(job)) {
            let alike = |job: &mut Box<Job>| {
                job.guard.as_ref().is_some_and(|g| Arc::ptr_eq(&g.plan, &plan))
            };
            let mut batch: Vec<_> = jobs.extract_if(.., alike).collect();
            self.admitting += batch.len();
            self.hand_off(|clerk| async move {
                match clerk.arbiter(&plan) {
                    Some(store) => {
                        Box::pin(clerk.claim_and_admit(&**store, &plan, &mut batch)).await
                    }
                    None => clerk.admit(&plan, &mut batch).await,
                }
                Done::Admitted(batch)
            });
        }
    }

    pub(super) fn handle_admitted(&mut self, mut jobs: Vec<Box<Job>>) {
        self.admitting -= jobs.len();
        let contended = self.note_claims(&mut jobs);
        for mut job in jobs {
            let stored = job.guard.iter().flat_map(|guard| &guard.parts);
            let stored: usize = stored.map(|part| part.message.weight()).sum();
            job.weight += stored;
            self.unticketed_bytes += stored;
            job.unticketed_bytes += stored;
            self.moving.push_back(job);
        }
        if contended {
            self.review_jobs();
        }
    }

    fn offer_to_resolver(&mut self, mut job: Box<Job>) {
        let Some(service) = job.detection().and_then(|detection| detection.resolver.clone()) else {
            job.step = job.doubt("there is no resolver");
            return self.moving.push_front(job);
        };
        let route = Route { service, kind: InvocationKind::Resolve, alone: false };
        // Asking changes nothing, so it need not wait for the job's turn in its lane.
        let seat = Seat { lane: None, ..job.seat };
        self.schedule.offer(seat, route, job.weight, self.now, job);
    }

    fn route(&mut self, mut job: Box<Job>) {
        let dead = |reason, error: &str| Ending::Dead(Cause::new(reason, error));
        let ending = match self.plan.route(job.subjects()) {
            Ok(Some(service)) => {
                let alone = job.crashes >= SUSPECT_CRASHES;
                let route = Route { service: service.clone(), kind: InvocationKind::Handle, alone };
                return self.schedule.offer(job.seat, route, job.weight, self.now, job);
            }
            Ok(None) => {
                self.counters.unmatched += 1;
                match self.plan.dead_letter_unmatched {
                    true => dead(DeadLetterReason::Unmatched, "it matched no routing rule"),
                    false => Ending::Unmatched,
                }
            }
            Err(error) => {
                self.last_error = Some(error.clone());
                dead(DeadLetterReason::FilterError, &error)
            }
        };
        job.step = Step::End(ending);
        self.moving.push_front(job);
    }

    /// Acknowledges a job whose ending is durable.
    pub(super) fn complete(&mut self, job: Box<Job>) {
        let counters = &mut self.counters;
        match &job.step {
            Step::End(Ending::Succeeded) => counters.succeeded += 1,
            Step::End(Ending::Duplicate | Ending::Resolved) => counters.duplicates += 1,
            Step::End(Ending::Excluded) => counters.join_dropped += 1,
            Step::End(Ending::Stored) => counters.join_stored += 1,
            Step::End(Ending::Dead(_)) => counters.dead_lettered += job.parts().count() as u64,
            _ => {}
        }
        self.acknowledging.add(&job.feed, job.ticket);
        self.depart(job);
    }

    pub(super) fn give_back(&mut self, job: Box<Job>) {
        let tickets = if job.attempts > 0 { &mut self.releasing } else { &mut self.returning };
        tickets.add(&job.feed, job.ticket);
        self.depart(job);
    }

    fn depart(&mut self, job: Box<Job>) {
        self.held -= 1;
        job.feed.jobs.fetch_sub(1, Relaxed);
        self.unticketed_bytes -= job.unticketed_bytes;
        self.schedule.leave(job.seat);
        job.turn_keys().for_each(|key| self.leave_turn(key, job.seat.number));
    }

    pub(super) fn leave_turn(&mut self, key: u64, number: u64) {
        let next = self.turns.leave(key, number);
        self.moving.extend(next.and_then(|next| self.blocked.remove(&next)));
    }

    /// Gives back every message that has not reached a service yet, if that keeps their order.
    pub(super) fn shed(&mut self) {
        self.give_back_prefetched();
        if self.runs.is_empty() && self.errands.is_empty() {
            for job in self.withdraw_all() {
                // With no ticket it has been acknowledged, and exists only here.
                match (job.attempts, job.ticket) {
                    (0, Some(_)) => self.give_back(job),
                    _ => self.moving.push_back(job),
                }
            }
            self.place_all();
        }
    }
}
