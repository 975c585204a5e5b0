//! Carrying a trace through an invocation.

use opentelemetry::trace::SpanKind;

use super::{
    TraceContext,
    span::{Kin, Operation, Span},
};
use crate::{
    connection::Connection,
    proto::{Invocation, InvocationKind, Outgoing},
};

/// An invocation that belongs to a trace.
pub struct Processing {
    span: Option<Span>,
    context: TraceContext,
}

impl Processing {
    /// Gives the invocation the context of its span, or without one that of its messages.
    pub fn begin(connection: &Connection, invocation: &mut Invocation) -> Option<Box<Self>> {
        let deliveries = &invocation.deliveries;
        let first = &deliveries.first()?.destination;
        let messages = || deliveries.iter().filter_map(|delivery| delivery.message.as_ref());
        let kin = Kin::of(messages());
        let mut span = Span::start(SpanKind::Consumer, kin);
        let context = match &mut span {
            None => kin.lead?.owned(),
            Some(span) => {
                let resolves = invocation.kind() == InvocationKind::Resolve;
                let from_one = deliveries.iter().all(|delivery| delivery.destination == *first);
                let operation = Operation {
                    name: if resolves { "resolve" } else { "process" },
                    kind: "process",
                    system: connection.provider.name(),
                    connection: &connection.name,
                    destination: if from_one { first } else { "" },
                };
                span.describe(operation, messages());
                span.set("messaging.consumer.group.name", invocation.trigger.clone());
                span.set("triggerd.service", invocation.service.clone());
                span.set("triggerd.attempt", i64::from(invocation.attempt));
                span.context(kin)
            }
        };
        invocation.traceparent.clone_from(&context.parent);
        invocation.tracestate.clone_from(&context.state);
        Some(Box::new(Self { span, context }))
    }

    /// Continues the trace in those of the outcome's messages that are in none.
    pub fn continue_in(&self, sends: &mut [Outgoing]) {
        let messages = sends.iter_mut().filter_map(|send| send.message.as_mut());
        messages.for_each(|message| self.context.borrowed().lend_to(message));
    }

    pub fn fail(&mut self, trigger: &str, kind: &'static str) {
        let trace_id = self.context.borrowed().trace_id();
        tracing::debug!(trigger, kind, trace_id, "an invocation did not succeed");
        self.span.iter_mut().for_each(|span| span.fail(kind.to_owned()));
    }
}
