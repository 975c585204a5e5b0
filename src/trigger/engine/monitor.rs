//! Suspending a trigger after an error, and resuming it when its resources are back.

use tokio::time::Instant;

use super::Engine;
use crate::{
    error::{clip, headline},
    message::dead_letter::MAX_ERROR_BYTES,
    proto::{InvocationKind, OutcomeKind},
    trigger::{
        record::Halt,
        service::{Answer, Route, Slots},
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum Monitor {
    Idle,
    Due(Instant),
    /// Waiting for a slot, or for the service's answer.
    Polling,
}

impl Engine {
    pub(super) fn halt(&mut self, cause: String, transient: bool) {
        // A fatal error outranks a transient one, since time alone must not end it.
        if !self.record.disabled
            && self.record.halt.as_ref().is_none_or(|h| h.transient && !transient)
        {
            let cause = clip(headline(&cause), MAX_ERROR_BYTES).to_owned();
            tracing::warn!(trigger = %self.plan.name, ?cause, "suspended");
            self.record.halt = Some(Halt { cause, transient });
            self.record_changed = true;
        }
    }

    /// Whether anything but an operator may end the suspension.
    fn may_resume(&self) -> bool {
        let halt = self.record.halt.as_ref().filter(|_| !self.record.suspended && !self.draining);
        self.standby().is_none()
            && halt.is_some_and(|halt| halt.transient || self.plan.monitor.is_some())
    }

    /// Polls or resumes if that is due, and returns when it is due next.
    pub(super) fn tend_monitor(&mut self) -> Option<Instant> {
        self.monitor = match (self.monitor, self.plan.monitor.clone()) {
            _ if !self.may_resume() => Monitor::Idle,
            (Monitor::Idle, _) => Monitor::Due(self.now + self.plan.monitor_interval),
            (Monitor::Due(due), Some(service)) if due <= self.now => {
                let route = Route { service, kind: InvocationKind::Monitor, alone: false };
                self.clerk.handle.services.ask(route, 1, &self.mailbox);
                Monitor::Polling
            }
            (Monitor::Due(due), None) if due <= self.now => {
                self.resume();
                Monitor::Idle
            }
            (unchanged, _) => unchanged,
        };
        match self.monitor {
            Monitor::Due(due) => Some(due),
            _ => None,
        }
    }

    pub(super) fn poll_monitor(&mut self, route: &Route, slots: Slots) {
        if self.monitor == Monitor::Polling && self.plan.monitor.as_ref() == Some(&route.service) {
            self.launch(route, slots, vec![Vec::new()]);
        }
    }

    pub(super) fn handle_monitor(&mut self, answer: Answer) {
        let available = matches!(answer, Answer::Outcome(o) if o.kind() == OutcomeKind::Success);
        if self.monitor == Monitor::Polling {
            self.monitor = Monitor::Idle;
            if available && self.may_resume() {
                self.resume();
            }
        }
    }

    fn resume(&mut self) {
        tracing::info!(trigger = %self.plan.name, "resumed");
        self.record.halt = None;
        self.record_changed = true;
    }
}
