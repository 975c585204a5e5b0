//! One worker's invocations, from its slots to their answers.

use std::{collections::VecDeque, ops::Deref, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Answer, Loss, Mailbox, News, Services};
use crate::{
    access::Caller,
    error::{Error, Result, quote},
    numbered::Numbered,
    proto::{Invocation, Outcome, OutcomeKind, Resolution},
};

pub struct Worker {
    pub(super) id: u64,
    /// Whose rights its outcomes have.
    pub caller: Caller,
    services: Arc<Services>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// In order of number.
    outbox: VecDeque<(u64, Call)>,
    pending: Numbered<Pending>,
    next: u64,
    /// It takes no more invocations.
    leaving: bool,
}

struct Pending {
    mailbox: Mailbox,
    run: u64,
    deliveries: usize,
}

/// An invocation on its way to a worker.
pub struct Call {
    /// The trigger's number for it.
    pub run: u64,
    pub weight: usize,
    pub invocation: Invocation,
}

/// Room for invocations on one worker. What is not used goes back on drop.
pub struct Slots {
    pub(super) worker: Arc<Worker>,
    pub(super) count: usize,
}

/// A worker's membership. On drop, what it has not answered becomes unknown.
pub struct Attachment(pub(super) Arc<Worker>);

impl Slots {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    /// Sends at most [`Self::count`] calls, and returns the first one's number with the worker.
    pub fn fill(mut self, mailbox: &Mailbox, calls: Vec<Call>) -> u64 {
        let mut state = self.worker.state.lock();
        let first = state.next;
        state.next += calls.len() as u64;
        if state.leaving {
            let unsent = calls.iter().map(|call| (call.run, Answer::Unsent));
            let _ = mailbox.send(News::Answers(unsent.collect()));
            return first;
        }
        self.count -= calls.len();
        for (number, mut call) in (first..).zip(calls) {
            call.invocation.id = itoa::Buffer::new().format(number).to_owned();
            let deliveries = call.invocation.deliveries.len();
            state
                .pending
                .insert(number, Pending { mailbox: mailbox.clone(), run: call.run, deliveries });
            state.outbox.push_back((number, call));
        }
        self.worker.changed.notify_one();
        first
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.worker.free(self.count);
    }
}

impl Worker {
    pub(super) fn new(id: u64, caller: Caller, services: &Arc<Services>) -> Self {
        Self {
            id,
            caller,
            services: services.clone(),
            state: Mutex::default(),
            changed: Notify::new(),
        }
    }

    /// Waits for invocations, and takes those that fit `bytes`, at least one. `None` once the
    /// worker is leaving and has answered everything. Cancel-safe.
    pub async fn next(&self, bytes: usize) -> Option<Vec<Invocation>> {
        loop {
            {
                let mut state = self.state.lock();
                let mut weight = 0;
                let fits = |(_, call): &&(u64, Call)| {
                    weight += call.weight;
                    weight <= bytes || weight == call.weight
                };
                let count = state.outbox.iter().take_while(fits).count();
                if count > 0 {
                    return Some(
                        state.outbox.drain(..count).map(|(_, call)| call.invocation).collect(),
                    );
                }
                if state.leaving && state.pending.is_empty() {
                    return None;
                }
            }
            self.changed.notified().await;
        }
    }

    /// Passes outcomes to their triggers. The valid ones count even if one is refused.
    pub fn report(&self, outcomes: Vec<Outcome>) -> Result<()> {
        let mut refusal = Ok(());
        let mut state = self.state.lock();
        let mut answers = Vec::with_capacity(outcomes.len());
        for (index, mut outcome) in outcomes.into_iter().enumerate() {
            let accepted = state.accept(&outcome);
            // Freeing it costs least on the thread that decoded it.
            outcome.invocation_id = String::new();
            match accepted {
                Ok(pending) => answers.extend(pending.map(|p| (p, Answer::Outcome(outcome)))),
                Err(error) => refusal = refusal.and(Err(error.at(format!("outcomes[{index}]")))),
            }
        }
        if state.leaving {
            self.changed.notify_one();
        }
        drop(state);
        self.answer(answers);
        refusal
    }

    /// Whether a trigger is still waiting for this invocation's outcome.
    pub fn is_pending(&self, invocation_id: &str) -> bool {
        invocation_id.parse().is_ok_and(|number| self.state.lock().pending.get(number).is_some())
    }

    /// Ends one invocation without an outcome.
    pub fn give_up(&self, invocation_id: &str, answer: Answer) {
        let pending = invocation_id.parse().ok().and_then(|n| self.state.lock().pending.remove(n));
        self.answer(pending.map(|pending| (pending, answer)).into_iter().collect());
        self.changed.notify_one();
    }

    /// Frees the slot of an invocation that timed out, and tells whether it had been sent.
    pub fn abandon(&self, number: u64) -> bool {
        let mut state = self.state.lock();
        let unsent = state.outbox.binary_search_by_key(&number, |&(number, _)| number);
        let was_sent = unsent.ok().and_then(|index| state.outbox.remove(index)).is_none();
        let pending = state.pending.remove(number);
        drop(state);
        self.free(pending.iter().count());
        self.changed.notify_one();
        was_sent
    }

    /// Takes no more invocations, and gives back those that it has not been sent.
    pub fn leave(&self) {
        let mut state = self.state.lock();
        state.leaving = true;
        let outbox = std::mem::take(&mut state.outbox);
        let unsent = outbox.iter().filter_map(|&(number, _)| state.pending.remove(number));
        let unsent = unsent.map(|pending| (pending, Answer::Unsent)).collect();
        drop(state);
        self.services.change(|pool| pool.detach(self.id));
        self.services.changes.send_replace(());
        self.answer(unsent);
        self.changed.notify_one();
    }

    /// The worker is gone, so the result of what it was running is unknown.
    fn lose(&self) {
        self.leave();
        let loss = Loss { error: "its worker went away before it answered".into(), crashed: true };
        let lost = self.state.lock().pending.remove_if(|_| true);
        self.answer(lost.into_iter().map(|(_, p)| (p, Answer::Unknown(loss.clone()))).collect());
        self.changed.notify_one();
    }

    fn answer(&self, answers: Vec<(Pending, Answer)>) {
        self.free(answers.len());
        let mut answers = answers.into_iter();
        while let Some((Pending { mailbox, run, .. }, answer)) = answers.next() {
            let mut together = vec![(run, answer)];
            let alike =
                answers.as_slice().iter().take_while(|(p, _)| Arc::ptr_eq(&p.mailbox, &mailbox));
            let count = alike.count();
            together.extend(answers.by_ref().take(count).map(|(next, answer)| (next.run, answer)));
            let _ = mailbox.send(News::Answers(together));
        }
    }

    fn free(&self, count: usize) {
        if count > 0 {
            self.services.change(|pool| pool.free(self.id, count));
        }
    }
}

impl State {
    /// The invocation that an outcome answers; `None` if that has ended already.
    fn accept(&mut self, outcome: &Outcome) -> Result<Option<Pending>> {
        let sent = self.outbox.front().map_or(self.next, |&(number, _)| number);
        let number = outcome.invocation_id.parse().ok().filter(|&number| number < sent);
        let number: u64 = number.ok_or_else(|| {
            let id = quote(&outcome.invocation_id);
            Error::invalid("invocation_id", format!("no invocation {id} was sent on this call"))
        })?;
        let Some(pending) = self.pending.get(number) else { return Ok(None) };
        check_outcome(outcome, pending.deliveries)?;
        Ok(self.pending.remove(number))
    }
}

fn check_outcome(outcome: &Outcome, deliveries: usize) -> Result<()> {
    let check_kind = |kind: i32| match OutcomeKind::try_from(kind) {
        Ok(OutcomeKind::Unspecified) | Err(_) => {
            Err(Error::invalid("kind", "give success, a transient error or a fatal error"))
        }
        Ok(_) => Ok(()),
    };
    check_kind(outcome.kind)?;
    if Resolution::try_from(outcome.resolution).is_err() {
        return Err(Error::invalid("resolution", "give new, duplicate or in doubt"));
    }
    for (position, single) in outcome.messages.iter().enumerate() {
        let checked = match (single.index as usize) < deliveries {
            true => check_kind(single.kind),
            false => {
                Err(Error::invalid("index", format!("the invocation has {deliveries} deliveries")))
            }
        };
        checked.map_err(|error| error.at(format!("messages[{position}]")))?;
    }
    Ok(())
}

impl Deref for Attachment {
    type Target = Arc<Worker>;

    fn deref(&self) -> &Arc<Worker> {
        &self.0
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.0.lose();
    }
}
