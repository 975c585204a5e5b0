//! Tracing and counting messages on their way to a broker, or from one to a consumer.

use std::time::Instant;

use opentelemetry::trace::SpanKind;

use super::{
    TraceContext,
    meters::{self, SendMeter},
    span::{Kin, Operation, Span, is_exporting},
    trace_id,
};
use crate::{
    connection::Connection,
    error::{Error, Result, quote},
    message::{Destination, Message, dead_letter},
};

/// A send that is under way.
#[derive(Default)]
pub struct Watch {
    spans: Vec<Span>,
    tally: Option<Tally>,
    /// Its one message has yet to get an id.
    lacks_id: bool,
}

struct Tally {
    meter: &'static SendMeter,
    messages: u64,
    started: Option<Instant>,
}

impl Watch {
    /// A client's send. The messages that have no trace context get that of the send's span, or
    /// else the caller's.
    pub fn send(
        caller: Option<&TraceContext>,
        connection: &Connection,
        to: &Destination,
        messages: &mut [Message],
    ) -> Self {
        let mut watch = Self::default().counted(connection, to, messages.len());
        let caller = caller.map(TraceContext::borrowed);
        let mut own = None;
        if is_exporting() {
            let kin = Kin::of(&*messages);
            let all_have_one = kin.lead.is_some() && !kin.mixed;
            let kin = caller.filter(|_| !all_have_one).map_or(kin, Kin::only);
            let kind = if all_have_one { SpanKind::Client } else { SpanKind::Producer };
            if let Some(mut span) = Span::start(kind, kin) {
                span.describe(operation("send", connection, to), &*messages);
                caller.filter(|_| kin.lead != caller).into_iter().for_each(|c| span.link(c));
                own = Some(span.context(kin));
                watch.spans.push(span);
                watch.lacks_id = matches!(&*messages, [only] if only.id.is_empty());
            }
        }
        if let Some(context) = own.as_ref().map(TraceContext::borrowed).or(caller) {
            messages.iter_mut().for_each(|message| context.lend_to(message));
        }
        watch
    }

    /// A trigger's send of messages that are in their traces already.
    pub fn own<'a>(
        connection: &Connection,
        to: &Destination,
        messages: impl ExactSizeIterator<Item = &'a Message>,
    ) -> Self {
        let count = messages.len();
        Self::pass(connection, to, messages).counted(connection, to, count)
    }

    fn pass<'a>(
        connection: &Connection,
        to: &Destination,
        messages: impl IntoIterator<Item = &'a Message>,
    ) -> Self {
        let messages = messages.into_iter().map(|message| (to.as_str(), message));
        Self::each(operation("send", connection, to), messages)
    }

    /// An agent's attempt to pass messages, each with its destination, to a kind of broker.
    pub fn forward<'a>(
        agent: &str,
        system: &'static str,
        messages: impl Iterator<Item = (&'a str, &'a Message)>,
    ) -> Self {
        let (name, kind) = ("forward", "send");
        Self::each(Operation { name, kind, system, connection: agent, destination: "" }, messages)
    }

    /// These travel together by chance, so each trace gets a span of its own.
    fn each<'a>(
        operation: Operation,
        messages: impl Iterator<Item = (&'a str, &'a Message)>,
    ) -> Self {
        if !is_exporting() {
            return Self::default();
        }
        let traced =
            messages.filter_map(|(to, message)| Some((TraceContext::of(message)?, to, message)));
        let traced: Vec<_> = traced.collect();
        let spans = traced.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).filter_map(|run| {
            let (context, destination, _) = run[0];
            let mut span = Span::start(SpanKind::Client, Kin::only(context))?;
            span.describe(Operation { destination, ..operation }, run.iter().map(|each| each.2));
            Some(span)
        });
        Self { spans: spans.collect(), ..Self::default() }
    }

    /// Adds the send to the metrics when it ends.
    fn counted(mut self, connection: &Connection, to: &Destination, messages: usize) -> Self {
        self.tally = meters::of_sends(&connection.name, to).map(|meter| Tally {
            meter,
            messages: messages as u64,
            started: Some(Instant::now()),
        });
        self
    }

    /// For an upload, which takes as long as its client does.
    pub fn untimed(mut self) -> Self {
        self.tally.iter_mut().for_each(|tally| tally.started = None);
        self
    }

    /// Gives a single message's span the id that the server has assigned.
    pub fn identify(&mut self, id: &str) {
        if self.lacks_id {
            self.spans.iter_mut().for_each(|span| span.set_id("messaging.message.id", id));
        }
    }

    pub fn end(mut self, failure: Option<&Error>) {
        if let Some(error) = failure {
            self.spans.iter_mut().for_each(|span| span.fail(error.reason().name()));
        }
        if let Some(Tally { meter, messages, started }) = self.tally {
            meter.record(messages, started.map(|started| started.elapsed()), failure);
        }
    }

    /// Ends with `send`.
    pub async fn over<T>(self, send: impl Future<Output = Result<T>>) -> Result<T> {
        let result = send.await;
        self.end(result.as_ref().err());
        result
    }
}

/// Logs a batch of dead letters by its first, and traces their send.
pub fn dead_letters(connection: &Connection, queue: &Destination, letters: &[Message]) -> Watch {
    if let Some(first) = letters.first() {
        let (count, id, trace_id) = (letters.len(), quote(&first.id), trace_id(first));
        let reason = first.text_property(dead_letter::REASON);
        tracing::warn!(%queue, count, reason, %id, trace_id, "moving to the dead-letter queue");
    }
    Watch::pass(connection, queue, letters)
}

/// Records that messages are being handed to a consumer's client. Untraced ones start no trace.
pub fn note_received<'a>(
    consumer: Option<&str>,
    connection: &Connection,
    from: &Destination,
    messages: impl Iterator<Item = &'a Message> + Clone,
) {
    if !is_exporting() {
        return;
    }
    let kin = Kin::of(messages.clone());
    if let Some(mut span) = kin.lead.and_then(|_| Span::start(SpanKind::Client, kin)) {
        span.describe(operation("receive", connection, from), messages);
        span.set_id("messaging.consumer.group.name", consumer.unwrap_or_default());
    }
}

fn operation<'a>(name: &'static str, on: &'a Connection, at: &'a Destination) -> Operation<'a> {
    let (system, destination) = (on.provider.name(), at.as_str());
    Operation { name, kind: name, system, connection: &on.name, destination }
}
