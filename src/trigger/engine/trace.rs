//! What telemetry learns of an invocation.

use super::{Engine, dispatch::Run};
use crate::{
    proto::{InvocationKind, OutcomeKind},
    telemetry::Processing,
    trigger::service::{Answer, Call},
};

impl Engine {
    pub(super) fn begin_trace(&self, call: &mut Call) -> Option<Box<Processing>> {
        let trace = Processing::begin(&self.plan.connection, &mut call.invocation);
        call.weight += call.invocation.traceparent.len() + call.invocation.tracestate.len();
        trace
    }

    /// Times the run and ends its span. The outcome's messages continue its trace.
    pub(super) fn end_trace(&self, run: &mut Run, answer: &mut Answer) {
        if run.kind == InvocationKind::Handle && !matches!(answer, Answer::Unsent) {
            self.latency.record(self.now - run.started);
        }
        let Some(mut trace) = run.trace.take() else { return };
        let failure = match answer {
            Answer::Unsent => "UNSENT",
            Answer::Unknown(_) => "UNKNOWN_RESULT",
            Answer::Outcome(outcome) => {
                trace.continue_in(&mut outcome.sends);
                let singles = outcome.messages.iter().map(|single| single.kind());
                match singles.fold(outcome.kind(), Ord::max) {
                    OutcomeKind::Success => return,
                    OutcomeKind::TransientError => "TRANSIENT_ERROR",
                    _ => "FATAL_ERROR",
                }
            }
        };
        trace.fail(&self.plan.name, failure);
    }
}
