//! Handing jobs to services.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::{
    Done, Engine,
    feeds::Tickets,
    job::{Ending, Job, JobPart, Step},
};
use crate::{
    message::{MAX_FRAME_WEIGHT, dead_letter::Cause},
    proto::{AckMode, Delivery, Invocation, InvocationKind},
    provider::Settlement,
    telemetry::Processing,
    trigger::{
        history::{digest, message_key},
        schedule::Batching,
        service::{Call, Route, Slots, Worker},
    },
};

/// A delivery's number is its run's number times this, plus its position.
pub const DELIVERIES_IN_A_RUN: u64 = 10_000;
/// How soon a trigger that waits for slots checks whether anybody serves them.
const UNSERVED_CHECK: Duration = Duration::from_millis(500);
/// Covers an invocation's own fields.
const INVOCATION_WEIGHT: usize = 1024;

/// An invocation that a worker has.
pub struct Run {
    pub kind: InvocationKind,
    pub service: Arc<str>,
    pub jobs: Vec<Box<Job>>,
    pub worker: Arc<Worker>,
    /// Its number with the worker.
    pub number: u64,
    /// The end of the lease that its service last asked for.
    pub extended_to: Option<Instant>,
    pub started: Instant,
    pub trace: Option<Box<Processing>>,
}

impl Engine {
    fn batching(&self, route: &Route) -> Batching {
        let size = self.plan.target(&route.service).map(|_| self.plan.send_batch);
        match route.kind == InvocationKind::Handle && !route.alone {
            true => {
                Batching { size: size.unwrap_or(self.plan.batch_size), wait: self.plan.batch_wait }
            }
            false => Batching { size: 1, wait: None },
        }
    }

    /// How many more invocations may start.
    pub(super) fn free(&self) -> usize {
        let stopped = self.record.halt.is_some() || self.inlets.is_empty() || !self.may_start();
        if stopped { 0 } else { self.concurrency().saturating_sub(self.runs.len() + self.starting) }
    }

    /// Asks for slots for what is ready, and returns when a waiting batch is next due.
    pub(super) fn ask_for_slots(&mut self) -> Option<Instant> {
        let free = self.free();
        let mut next_due = None;
        for index in 0..self.schedule.lines().len() {
            let route = self.schedule.lines()[index].route.clone();
            let batching = self.batching(&route);
            let target = self.plan.target(&route.service).cloned();
            target.iter().for_each(|target| self.send_ready(index, batching, target));
            let line = &mut self.schedule.lines()[index];
            let due = line.due(batching).filter(|&due| due > self.now);
            next_due = next_due.into_iter().chain(due).min();
            let count = line.batches(batching, self.now).min(free);
            if count > 0 && !line.asked && target.is_none() {
                line.asked = true;
                self.clerk.handle.services.ask(route, count, &self.mailbox);
            }
            if line.asked && line.ready() > 0 {
                self.unserved_check.get_or_insert(self.now + UNSERVED_CHECK);
            }
        }
        next_due
    }

    /// With no worker, prefetched messages are better left to others.
    pub(super) fn check_unserved(&mut self) {
        let services = &self.clerk.handle.services;
        let lines = self.schedule.lines().iter().map(|line| &line.route.service);
        let known = lines.chain(self.plan.services());
        let known = known.filter(|service| self.plan.target(service).is_none());
        self.unserved = known.filter(|service| !services.is_served(service)).cloned().collect();
        if !self.plan.has_targets()
            && self.plan.services().all(|service| self.unserved.contains(service))
        {
            match self.record.suspended {
                true => self.shed(),
                false => self.give_back_prefetched(),
            }
        }
    }

    pub(super) fn handle_grant(&mut self, route: Route, slots: Slots) {
        self.unserved.retain(|service| *service != route.service);
        if route.kind == InvocationKind::Monitor {
            return self.poll_monitor(&route, slots);
        }
        let (batching, most) = (self.batching(&route), self.free().min(slots.count()));
        let Some(index) = self.schedule.lines().iter().position(|line| line.route == route) else {
            return;
        };
        self.schedule.lines()[index].asked = false;
        let mut batches = Vec::with_capacity(most);
        while batches.len() < most && self.schedule.lines()[index].batches(batching, self.now) > 0 {
            let batch = match route.kind {
                InvocationKind::Handle => self.take_unexpired(index, batching.size),
                _ => self.schedule.take_batch(index, batching.size),
            };
            batches.extend(Some(batch).filter(|batch| !batch.is_empty()));
        }
        self.running_jobs += batches.iter().map(Vec::len).sum::<usize>();
        if route.kind != InvocationKind::Handle {
            return self.launch(&route, slots, batches);
        }
        let (mut uncounted, mut guarded) = (Tickets::default(), false);
        for job in batches.iter_mut().flatten() {
            guarded |= job.guard.as_ref().is_some_and(|guard| guard.detects || guard.is_xor());
            if self.acknowledges_first(job) {
                self.acknowledging.add(&job.feed, job.ticket.take());
                self.unticketed_bytes += job.weight - job.unticketed_bytes;
                job.unticketed_bytes = job.weight;
            } else if !std::mem::replace(&mut job.counted, true) {
                uncounted.add(&job.feed, job.ticket);
            }
        }
        self.acknowledging
            .drain(|receiver, tickets| drop(receiver.settle(tickets, Settlement::Acknowledge)));
        let counted = uncounted.drain(|receiver, tickets| receiver.count_delivery(tickets));
        if !guarded {
            return self.launch(&route, slots, batches);
        }
        self.starting += batches.len();
        let by_count =
            self.plan.detection.as_ref().is_some_and(|detection| detection.ttl.is_none());
        self.hand_off(|clerk| async move {
            let started = clerk.start(&batches).await;
            // Without a history, the broker's count is the only evidence that the job has run.
            let recorded = started && (!by_count || try_join_all(counted).await.is_ok());
            Done::Started { route, slots, batches, recorded }
        });
    }

    /// Takes a line's next batch. What has expired of it goes to the dead letters instead.
    pub(super) fn take_unexpired(&mut self, line: usize, size: usize) -> Vec<Box<Job>> {
        let mut batch = self.schedule.take_batch(line, size);
        for mut job in batch.extract_if(.., |job| job.has_expired()) {
            job.step = Step::End(Ending::Dead(Cause::expired()));
            self.moving.push_back(job);
        }
        batch
    }

    /// In AUTO mode, unless the service has yet to read the body, or a join depends on it.
    fn acknowledges_first(&self, job: &Job) -> bool {
        self.plan.ack_mode == AckMode::Auto
            && job.guard.is_none()
            && !job.part.message.needs_stream()
    }

    pub(super) fn launch(&mut self, route: &Route, slots: Slots, mut batches: Vec<Vec<Box<Job>>>) {
        let first_run = self.next_run;
        self.next_run += batches.len() as u64;
        if route.kind == InvocationKind::Handle {
            self.counters.invocations += batches.len() as u64;
            batches.iter_mut().flatten().for_each(|job| job.attempts += 1);
        }
        let calls = (first_run..).zip(&batches).map(|(run, jobs)| self.call(run, route, jobs));
        let mut calls: Vec<_> = calls.collect();
        let traces: Vec<_> = calls.iter_mut().map(|call| self.begin_trace(call)).collect();
        let worker = slots.worker().clone();
        let first_number = slots.fill(&self.mailbox, calls);
        let until = self.now + self.plan.handler_timeout;
        for ((offset, jobs), trace) in (0..).zip(batches).zip(traces) {
            let run = Run {
                kind: route.kind,
                service: route.service.clone(),
                jobs,
                worker: worker.clone(),
                number: first_number + offset,
                extended_to: None,
                started: self.now,
                trace,
            };
            self.runs.insert(first_run + offset, until, run);
        }
    }

    fn call(&self, run: u64, route: &Route, jobs: &[Box<Job>]) -> Call {
        let parts = || jobs.iter().flat_map(|job| job.parts());
        let weight: usize = jobs.iter().map(|job| job.weight).sum();
        // Only a join can overfill a frame. Its bodies go in while they fit beside all the headers.
        let mut room = match weight > MAX_FRAME_WEIGHT {
            true => MAX_FRAME_WEIGHT
                .saturating_sub(weight - parts().map(|p| p.message.body.len()).sum::<usize>()),
            false => usize::MAX,
        };
        let lender = self.clerk.handle.lender;
        let deliver = |(part, number): (&JobPart, u64)| {
            let left = room.checked_sub(part.message.body.len());
            room = left.unwrap_or(room);
            let delivery =
                part.message.clone().into_delivery(&part.origin.destination, left.is_none());
            Delivery {
                ack_id: lender.ack_id(number),
                delivery_count: part.delivery_count,
                ..delivery
            }
        };
        let mut deliveries = Vec::with_capacity(jobs.len());
        deliveries.extend(parts().zip(run * DELIVERIES_IN_A_RUN..).map(deliver));
        let idempotency_key = match (deliveries.len(), jobs.first()) {
            (1, Some(job)) => message_key(&job.part.message).into_owned(),
            _ if parts().any(|part| message_key(&part.message).is_empty()) => String::new(),
            (_, Some(_)) => digest(parts().map(|part| message_key(&part.message))),
            (_, None) => String::new(),
        };
        let attempt = |job: &Job| match (route.kind, &job.guard) {
            (InvocationKind::Resolve, Some(guard)) => guard.resolver_calls + 1,
            _ => job.attempts,
        };
        let invocation = Invocation {
            id: String::new(),
            trigger: self.plan.name.as_ref().to_owned(),
            service: route.service.as_ref().to_owned(),
            deliveries,
            attempt: jobs.iter().map(|job| attempt(job)).max().unwrap_or(1),
            idempotency_key,
            kind: route.kind.into(),
            execute_user: self.plan.execute_user.clone(),
            ..Default::default()
        };
        Call { run, weight: weight.min(MAX_FRAME_WEIGHT) + INVOCATION_WEIGHT, invocation }
    }
}
