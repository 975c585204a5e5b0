//! Running the jobs whose rule names a destination.

use std::{sync::Arc, time::Duration};

use super::{
    Done, Engine,
    courier::{Fate, Report},
    feeds::Tickets,
    job::{Ending, Job, Step},
};
use crate::{
    backoff::Reconnection,
    error::Error,
    trigger::{schedule::Batching, service::Loss, target::Target},
};

/// A target that jobs are waiting for.
#[derive(Default)]
pub struct Outage {
    pacing: Reconnection,
    pub cause: String,
}

impl Engine {
    /// Starts the batches that are ready in a target's line.
    pub(super) fn send_ready(&mut self, line: usize, batching: Batching, target: &Arc<Target>) {
        while self.free() > 0 && self.schedule.lines()[line].batches(batching, self.now) > 0 {
            let mut jobs = self.take_unexpired(line, batching.size);
            let way = target.connection.way_to(&target.destination);
            if jobs.is_empty() {
                self.clerk.handle.wake.notify_one();
                continue;
            }
            // An attempt would copy large bodies in vain, and leave guarded jobs in doubt.
            if let Err(cause) = way.provider.health() {
                let delay = self.note_outage(target, &cause);
                jobs.into_iter().for_each(|job| self.again(job, delay));
                self.clerk.handle.wake.notify_one();
                continue;
            }
            // Without a history, the broker's count is the only evidence that a job has run.
            let mut uncounted = Tickets::default();
            for job in &mut jobs {
                let by_count = job.detection().is_some_and(|detection| detection.ttl.is_none());
                if by_count && !std::mem::replace(&mut job.counted, true) {
                    uncounted.add(&job.feed, job.ticket);
                }
            }
            let counts = uncounted.drain(|receiver, tickets| receiver.count_delivery(tickets));
            self.starting += 1;
            self.running_jobs += jobs.len();
            let target = target.clone();
            self.hand_off(|clerk| async move {
                let report = clerk.deliver(&target, &jobs, counts).await;
                Done::Delivered(target, jobs, report)
            });
        }
    }

    pub(super) fn handle_delivered(&mut self, to: &Target, jobs: Vec<Box<Job>>, report: Report) {
        self.starting -= 1;
        self.running_jobs -= jobs.len();
        let mut delay = Duration::ZERO;
        match &report.outage {
            Some(cause) => delay = self.note_outage(to, cause),
            None if self.outages.remove(&to.label).is_some() => self.announce_outages(),
            None => {}
        }
        for (mut job, fate) in jobs.into_iter().zip(report.fates) {
            match fate {
                Fate::Confirmed => {
                    job.attempts += 1;
                    job.step = Step::End(Ending::Succeeded);
                    self.moving.push_back(job);
                }
                Fate::Refused(cause) => {
                    job.attempts += 1;
                    self.counters.fatal_errors += 1;
                    self.last_error = Some(cause.error.clone());
                    self.fail(job, cause);
                }
                Fate::Unknown if job.detection().is_some() => {
                    job.attempts += 1;
                    let error = format!("the send to {} was never confirmed", to.label);
                    self.unknown(job, &Loss { error, crashed: false });
                }
                Fate::Unknown | Fate::Unsent => {
                    self.clerk.unstart(&job);
                    self.again(job, delay);
                }
                // Its receiver removes it when it comes again.
                Fate::Aborted => {
                    self.clerk.unstart(&job);
                    self.give_back(job);
                }
            }
        }
    }

    /// Shows why a target cannot take messages, and returns the pause before the next attempt.
    fn note_outage(&mut self, target: &Target, cause: &Error) -> Duration {
        let outage = self.outages.entry(target.label.clone()).or_default();
        let (delay, is_news) = outage.pacing.handle_failure(cause, Duration::ZERO);
        if is_news {
            tracing::warn!(trigger = %self.plan.name, to = %target.label, %cause, "cannot send; retrying");
        }
        outage.cause = format!("cannot send to {}: {cause}", target.label);
        self.last_error = Some(outage.cause.clone());
        self.announce_outages();
        delay
    }

    /// For when no job waits for them any more.
    pub(super) fn forget_outages(&mut self) {
        if !self.outages.is_empty() {
            self.outages.clear();
            self.announce_outages();
        }
    }

    fn announce_outages(&self) {
        let handle = &self.clerk.handle;
        handle.view.lock().outage = self.outages.values().next().map(|one| one.cause.clone());
        handle.services.changes.send_replace(());
    }
}
