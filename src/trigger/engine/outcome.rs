//! What a service's answer means for its jobs.

use std::{sync::Arc, time::Duration};

use super::{
    Done, Engine,
    dispatch::Run,
    feeds::Feed,
    job::{Ending, Job, Step},
};
use crate::{
    error::{Error, Result},
    message::dead_letter::Cause,
    proto::{DeadLetterReason, InvocationKind, Outcome, OutcomeKind, Outgoing, Resolution},
    trigger::service::{Answer, Loss},
};

/// The least pause before a resolver that failed is asked again.
const RESOLVER_RETRY: Duration = Duration::from_millis(250);

impl Engine {
    pub(super) fn handle_answer(&mut self, mut run: Run, answer: Answer) {
        let mut answer = run.vet(answer);
        self.end_trace(&mut run, &mut answer);
        self.running_jobs -= run.jobs.len();
        match (run.kind, answer) {
            (InvocationKind::Monitor, answer) => self.handle_monitor(answer),
            (InvocationKind::Resolve, answer) => {
                run.jobs.into_iter().for_each(|job| self.handle_resolution(job, &answer));
            }
            (_, Answer::Outcome(outcome)) => self.handle_outcome(run.jobs, outcome),
            (_, Answer::Unknown(loss)) => {
                run.jobs.into_iter().for_each(|job| self.unknown(job, &loss))
            }
            (_, Answer::Unsent) => {
                self.counters.invocations -= 1;
                for mut job in run.jobs {
                    job.attempts -= 1;
                    self.clerk.unstart(&job);
                    self.again(job, Duration::ZERO);
                }
            }
        }
    }

    fn handle_outcome(&mut self, jobs: Vec<Box<Job>>, mut outcome: Outcome) {
        let whole = (outcome.kind(), outcome.error.as_str());
        if outcome.messages.is_empty() && outcome.sends.is_empty() {
            return jobs.into_iter().for_each(|job| self.judge(job, whole.0, whole.1));
        }
        let mut results = vec![whole; jobs.len()];
        for single in &outcome.messages {
            let result = (single.kind(), single.error.as_str());
            match jobs[0].parts().nth(1) {
                // A join succeeds or fails as one, so its worst result counts.
                Some(_) => results[0] = results[0].max(result),
                None => results[single.index as usize] = result,
            }
        }
        let sends = match whole.0 {
            OutcomeKind::Success => address_replies(std::mem::take(&mut outcome.sends), &jobs),
            _ => Ok(Vec::new()),
        };
        let (feed, mut succeeded) = (jobs[0].feed.clone(), Vec::new());
        for (job, (kind, error)) in jobs.into_iter().zip(results) {
            match &sends {
                Ok(sends) if kind == OutcomeKind::Success && !sends.is_empty() => {
                    succeeded.push(job)
                }
                Err(refusal) if kind == OutcomeKind::Success => self.refuse(job, refusal),
                _ => self.judge(job, kind, error),
            }
        }
        let rolled_back = succeeded.is_empty() && feed.connection().transacted;
        if let Some(sends) = sends.ok().filter(|sends| !sends.is_empty() && !rolled_back) {
            self.send_for(feed, succeeded, sends);
        }
    }

    fn send_for(&mut self, feed: Arc<Feed>, mut jobs: Vec<Box<Job>>, sends: Vec<Outgoing>) {
        self.hand_off(|clerk| async move {
            let sent = clerk.send(&feed, jobs.first_mut(), sends).await;
            Done::Sent(jobs, sent)
        });
    }

    pub(super) fn handle_sent(&mut self, jobs: Vec<Box<Job>>, sent: Result<()>) {
        if let (Err(refusal), true) = (&sent, jobs.is_empty()) {
            self.last_error = Some(format!("an outcome cannot be sent: {refusal}"));
        }
        for job in jobs {
            match &sent {
                Ok(()) if matches!(job.step, Step::End(_)) => self.again(job, Duration::ZERO),
                Ok(()) => self.judge(job, OutcomeKind::Success, ""),
                // The transaction failed, so the message is the broker's again.
                Err(error) if job.ticket.is_none() && job.feed.connection().transacted => {
                    self.last_error = Some(format!("its transaction did not commit: {error}"));
                    self.give_back(job);
                }
                Err(refusal) => self.refuse(job, refusal),
            }
        }
    }

    fn refuse(&mut self, job: Box<Job>, refusal: &Error) {
        self.judge(job, OutcomeKind::FatalError, &format!("its outcome cannot be sent: {refusal}"));
    }

    fn judge(&mut self, mut job: Box<Job>, kind: OutcomeKind, error: &str) {
        if kind == OutcomeKind::Success {
            job.step = Step::End(Ending::Succeeded);
            return self.moving.push_back(job);
        }
        let error = if error.is_empty() { "the service reported an error" } else { error };
        self.last_error = Some(error.to_owned());
        if kind == OutcomeKind::TransientError {
            self.counters.transient_errors += 1;
            self.transient(job, error);
        } else {
            self.counters.fatal_errors += 1;
            self.fail(job, Cause::new(DeadLetterReason::FatalError, error));
        }
    }

    fn transient(&mut self, mut job: Box<Job>, error: &str) {
        let (retry, limit) = (self.plan.retry, self.plan.tuning.max_deliveries);
        let transacted = job.feed.connection().transacted;
        self.clerk.unstart(&job);
        if transacted && !job.redeliver(limit) {
            let cause = Cause::new(DeadLetterReason::DeliveryLimit, error);
            return self.fail(job, cause);
        }
        if job.retries < retry.max_retries || (transacted && !retry.suspends) {
            job.retries += 1;
            let delay = retry.delay(job.retries - 1, rand::random());
            self.again(job, delay);
        } else if retry.suspends {
            job.retries = 0;
            self.halt(format!("suspended to retry later: {error}"), true);
            self.again(job, Duration::ZERO);
        } else {
            self.fail(job, Cause::new(DeadLetterReason::RetriesExhausted, error));
        }
    }

    pub(super) fn fail(&mut self, mut job: Box<Job>, cause: Cause) {
        if self.plan.suspend_on_error {
            self.halt(format!("suspended after an error: {}", cause.error), false);
        }
        job.step = Step::End(Ending::Dead(cause));
        self.moving.push_back(job);
    }

    pub(super) fn unknown(&mut self, mut job: Box<Job>, loss: &Loss) {
        self.counters.unknown_results += 1;
        self.last_error = Some(loss.error.clone());
        job.crashes += u32::from(loss.crashed);
        let limit = self.plan.tuning.max_deliveries;
        if !job.redeliver(limit) {
            let error =
                format!("{}; the last time, {}", Cause::delivery_limit(limit).error, loss.error);
            job.step = Step::End(Ending::Dead(Cause::new(DeadLetterReason::DeliveryLimit, &error)));
        } else if job.detection().is_some() {
            job.step = job.doubt(&loss.error);
        }
        let delay = match job.step {
            Step::Run => self.plan.retry.delay(0, rand::random()),
            _ => Duration::ZERO,
        };
        self.again(job, delay);
    }

    fn handle_resolution(&mut self, mut job: Box<Job>, answer: &Answer) {
        let Some(guard) = &mut job.guard else { return self.again(job, Duration::ZERO) };
        let in_doubt =
            |error: &str| Step::End(Ending::Dead(Cause::new(DeadLetterReason::InDoubt, error)));
        let (failure, lasting) = match answer {
            Answer::Unsent => return self.again(job, Duration::ZERO),
            Answer::Outcome(outcome) if outcome.kind() == OutcomeKind::Success => {
                guard.resolver_calls = 0;
                job.step = match outcome.resolution() {
                    Resolution::New => guard.if_new.clone(),
                    Resolution::Duplicate => Step::End(Ending::Resolved),
                    _ => in_doubt("the resolver cannot tell whether it has been processed"),
                };
                if outcome.resolution() == Resolution::Duplicate && !outcome.sends.is_empty() {
                    return self.send_for_duplicate(job, outcome.sends.clone());
                }
                return self.again(job, Duration::ZERO);
            }
            Answer::Outcome(outcome) => (&outcome.error, outcome.kind() == OutcomeKind::FatalError),
            Answer::Unknown(loss) => (&loss.error, false),
        };
        let error = format!("the resolver failed: {failure}");
        guard.resolver_calls += 1;
        let mut delay =
            self.plan.retry.delay(guard.resolver_calls - 1, rand::random()).max(RESOLVER_RETRY);
        if lasting || guard.resolver_calls >= self.plan.tuning.max_deliveries {
            (job.step, delay) = (in_doubt(&error), Duration::ZERO);
        }
        self.last_error = Some(error);
        self.again(job, delay);
    }

    /// The run that took effect may have been cut off before its outcome's sends were made.
    fn send_for_duplicate(&mut self, job: Box<Job>, sends: Vec<Outgoing>) {
        match address_replies(sends, std::slice::from_ref(&job)) {
            Ok(sends) => self.send_for(job.feed.clone(), vec![job], sends),
            Err(refusal) => self.refuse(job, &refusal),
        }
    }

    /// Sends a job on to its step after `delay`, keeping its place in its lane.
    pub(super) fn again(&mut self, mut job: Box<Job>, delay: Duration) {
        job.not_before = (!delay.is_zero()).then(|| self.now + delay);
        self.schedule.withdraw(job.seat);
        self.moving.push_back(job);
    }
}

/// Gives each reply the destination and correlation id of the message that it answers.
fn address_replies(mut sends: Vec<Outgoing>, jobs: &[Box<Job>]) -> Result<Vec<Outgoing>> {
    let asked: Vec<_> = jobs.iter().flat_map(|job| job.parts()).map(|part| &part.message).collect();
    for (index, send) in sends.iter_mut().enumerate().filter(|(_, s)| s.destination.is_empty()) {
        let request = asked.get(send.reply_index as usize).filter(|m| !m.reply_to.is_empty());
        let request = request.ok_or_else(|| {
            let message = "the delivery at reply_index has no reply_to; name a destination";
            Error::invalid("destination", message).at(format!("sends[{index}]"))
        })?;
        send.destination.clone_from(&request.reply_to);
        if let Some(reply) = send.message.as_mut().filter(|reply| reply.correlation_id.is_empty()) {
            let given = Some(&request.correlation_id).filter(|id| !id.is_empty());
            reply.correlation_id.clone_from(given.unwrap_or(&request.id));
        }
    }
    Ok(sends)
}
