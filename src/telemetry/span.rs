//! Spans, under OpenTelemetry's conventions for messaging.
//!
//! A span is described only once it is known to be sampled. It holds names, ids and counts, and
//! never a body, a property or an error's text, which may quote one.

use std::sync::OnceLock;

use opentelemetry::{
    Context, KeyValue, Value,
    trace::{
        Link, Span as _, SpanBuilder, SpanContext, SpanKind, Status, TraceContextExt, TraceId,
        Tracer,
    },
};
use opentelemetry_sdk::trace::{SamplingResult, SdkTracer, ShouldSample};

use super::TraceContext;
use crate::{
    error::clip,
    message::{Destination, Message},
};

const MAX_LINKS: usize = 128;
const MAX_ID_BYTES: usize = 256;

static TRACER: OnceLock<Installed> = OnceLock::new();

struct Installed {
    tracer: SdkTracer,
    /// The sampler may sample what a sender did not.
    overrules: bool,
}

pub fn install(tracer: SdkTracer, overrules: bool) {
    TRACER.get_or_init(|| Installed { tracer, overrules });
}

pub fn is_exporting() -> bool {
    TRACER.get().is_some()
}

/// The traces that some messages belong to.
#[derive(Clone, Copy, Default)]
pub struct Kin<'a> {
    /// The first sampled context, or else the first.
    pub lead: Option<TraceContext<&'a str>>,
    /// They do not all have the same.
    pub mixed: bool,
}

impl<'a> Kin<'a> {
    pub fn of(messages: impl IntoIterator<Item = &'a Message>) -> Self {
        let mut contexts = messages.into_iter().map(TraceContext::of);
        let mut kin = Self { lead: contexts.next().flatten(), mixed: false };
        for context in contexts {
            kin.mixed |= context != kin.lead;
            if kin.lead.is_none() || context.is_some_and(TraceContext::is_sampled) {
                kin.lead = kin.lead.filter(|lead| lead.is_sampled()).or(context);
            }
            if kin.mixed && kin.lead.is_some_and(TraceContext::is_sampled) {
                break;
            }
        }
        kin
    }

    pub fn only(context: TraceContext<&'a str>) -> Self {
        Self { lead: Some(context), mixed: false }
    }
}

/// It ends when it is dropped.
pub struct Span(Box<opentelemetry_sdk::trace::Span>);

/// What was done, and where.
#[derive(Clone, Copy)]
pub struct Operation<'a> {
    pub name: &'static str,
    /// One of the conventions' types.
    pub kind: &'static str,
    pub system: &'static str,
    pub connection: &'a str,
    pub destination: &'a str,
}

impl Span {
    /// A child of the messages' one context; with several or none, the start of a new trace.
    /// `None` if it is not sampled.
    pub fn start(kind: SpanKind, kin: Kin) -> Option<Self> {
        let Installed { tracer, overrules } = TRACER.get()?;
        let context = match kin.lead {
            None => Context::new(),
            Some(lead) if !lead.is_sampled() && !overrules => return None,
            Some(lead) if kin.mixed => Context::new().with_value(Lead(lead.span_context())),
            Some(parent) => Context::new().with_remote_span_context(parent.span_context()),
        };
        let span = tracer.build_with_context(SpanBuilder::from_name("").with_kind(kind), &context);
        span.is_recording().then(|| Self(Box::new(span)))
    }

    /// Names the span, and links it to each message's trace.
    pub fn describe<'a>(
        &mut self,
        operation: Operation,
        messages: impl IntoIterator<Item = &'a Message>,
    ) {
        let Operation { name, kind, system, connection, destination } = operation;
        self.set("messaging.system", system);
        self.set("messaging.operation.name", name);
        self.set("messaging.operation.type", kind);
        self.set("triggerd.connection", connection.to_owned());
        if destination.parse::<Destination>().is_ok_and(|parsed| !parsed.is_reply()) {
            self.0.update_name(format!("{name} {destination}"));
            self.set("messaging.destination.name", destination.to_owned());
        } else {
            self.0.update_name(name);
            if !destination.is_empty() {
                self.set("messaging.destination.temporary", true);
            }
        }
        let (mut count, mut last, mut linked) = (0, None, Vec::new());
        for message in messages {
            (count, last) = (count + 1, Some(message));
            if linked.len() < MAX_LINKS
                && let Some(context) = TraceContext::of(message).filter(|c| !linked.contains(c))
            {
                self.link(context);
                linked.push(context);
            }
        }
        match last.filter(|_| count == 1) {
            None => self.set("messaging.batch.message_count", count),
            Some(message) => {
                self.set_id("messaging.message.id", &message.id);
                self.set_id("messaging.message.conversation_id", &message.correlation_id);
            }
        }
    }

    pub fn link(&mut self, context: TraceContext<&str>) {
        self.0.add_link(context.span_context(), Vec::new());
    }

    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.0.set_attribute(KeyValue::new(key, value));
    }

    pub fn set_id(&mut self, key: &'static str, id: &str) {
        if !id.is_empty() {
            self.set(key, clip(id, MAX_ID_BYTES).to_owned());
        }
    }

    pub fn fail(&mut self, kind: String) {
        self.set("error.type", kind);
        self.0.set_status(Status::error(""));
    }

    /// What makes others its children. `kin` is what it was started with.
    pub fn context(&self, kin: Kin) -> TraceContext {
        let state = kin.lead.filter(|_| !kin.mixed).map_or("", |parent| parent.state);
        TraceContext::of_span(self.0.span_context(), state)
    }
}

/// The context that decides whether a span over several traces is sampled.
struct Lead(SpanContext);

/// Samples a batch as it would its lead, so that a sampled trace never lacks the batch that it
/// ended in.
#[derive(Clone, Debug)]
pub struct FollowLead(pub Box<dyn ShouldSample>);

impl ShouldSample for FollowLead {
    fn should_sample(
        &self,
        parent: Option<&Context>,
        trace: TraceId,
        name: &str,
        kind: &SpanKind,
        attributes: &[KeyValue],
        links: &[Link],
    ) -> SamplingResult {
        let Some(Lead(lead)) = parent.and_then(Context::get) else {
            return self.0.should_sample(parent, trace, name, kind, attributes, links);
        };
        let parent = Context::new().with_remote_span_context(lead.clone());
        let result =
            self.0.should_sample(Some(&parent), lead.trace_id(), name, kind, attributes, links);
        SamplingResult { trace_state: Default::default(), ..result }
    }
}
