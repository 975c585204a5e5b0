//! W3C trace context, as it travels in a message's properties and a call's headers.

use std::ops::Range;

use http::{HeaderMap, HeaderValue};
use opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId};

use crate::{
    message::{Message, Scalar, Value},
    proto::Invocation,
};

pub const TRACEPARENT: &str = "traceparent";
pub const TRACESTATE: &str = "tracestate";

const TRACE_ID: Range<usize> = 3..35;
const SPAN_ID: Range<usize> = 36..52;
const PARENT_BYTES: usize = 55;
/// What the standard asks everybody to pass on.
const MAX_STATE_BYTES: usize = 512;

/// A valid `traceparent` with its `tracestate`, which may be empty. Both are safe in a header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TraceContext<S = String> {
    pub(super) parent: S,
    pub(super) state: S,
}

impl<'a> TraceContext<&'a str> {
    /// `None` if `parent` is malformed. A `state` that cannot be passed on is left out.
    pub fn new(parent: &'a str, state: &'a str) -> Option<Self> {
        // Later versions may add fields.
        let (parent, rest) = parent.split_at_checked(PARENT_BYTES)?;
        let in_place = |(index, byte): (usize, u8)| match index {
            2 | 35 | 52 => byte == b'-',
            _ => matches!(byte, b'0'..=b'9' | b'a'..=b'f'),
        };
        let is_set = |id: Range<usize>| parent[id].bytes().any(|digit| digit != b'0');
        let valid = parent.bytes().enumerate().all(in_place)
            && !parent.starts_with("ff")
            && (rest.is_empty() || (rest.starts_with('-') && !parent.starts_with("00")))
            && is_set(TRACE_ID)
            && is_set(SPAN_ID);
        let fits =
            state.len() <= MAX_STATE_BYTES && state.bytes().all(|b| matches!(b, b' '..=b'~'));
        valid.then_some(Self { parent, state: if fits { state } else { "" } })
    }

    pub fn of(message: &'a Message) -> Option<Self> {
        // A native program's header may arrive without a type.
        let text = |name| match message.property(name)? {
            Scalar::Text(text) => Some(text),
            Scalar::Bytes(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        };
        Self::new(text(TRACEPARENT)?, text(TRACESTATE).unwrap_or_default())
    }

    pub fn of_invocation(invocation: &'a Invocation) -> Option<Self> {
        Self::new(&invocation.traceparent, &invocation.tracestate)
    }

    /// The names and values to pass on.
    pub fn fields(self) -> impl Iterator<Item = (&'static str, &'a str)> {
        let fields = [(TRACEPARENT, self.parent), (TRACESTATE, self.state)];
        fields.into_iter().filter(|(_, value)| !value.is_empty())
    }

    pub fn put_in_headers(self, headers: &mut HeaderMap) {
        for (name, value) in self.fields() {
            headers.extend(
                HeaderValue::from_str(value).map(|v| (http::HeaderName::from_static(name), v)),
            );
        }
    }

    /// Gives it to a message that has none.
    pub fn lend_to(self, message: &mut Message) {
        if TraceContext::of(message).is_none() {
            message.properties.remove(TRACESTATE);
            self.put_in(message);
        }
    }

    pub fn put_in(self, message: &mut Message) {
        for (name, value) in self.fields() {
            message.set_property(name, Value::StringValue(value.to_owned()));
        }
    }

    pub fn owned(self) -> TraceContext {
        TraceContext { parent: self.parent.to_owned(), state: self.state.to_owned() }
    }

    pub(super) fn is_sampled(self) -> bool {
        self.parent.ends_with(['1', '3', '5', '7', '9', 'b', 'd', 'f'])
    }

    pub(super) fn trace_id(self) -> &'a str {
        &self.parent[TRACE_ID]
    }

    pub(super) fn span_context(self) -> SpanContext {
        SpanContext::new(
            TraceId::from_hex(self.trace_id()).unwrap_or(TraceId::INVALID),
            SpanId::from_hex(&self.parent[SPAN_ID]).unwrap_or(SpanId::INVALID),
            TraceFlags::default().with_sampled(self.is_sampled()),
            true,
            self.state.parse().unwrap_or_default(),
        )
    }
}

impl TraceContext {
    pub fn of_call(metadata: &tonic::metadata::MetadataMap) -> Option<Self> {
        let text = |name| metadata.get(name)?.to_str().ok();
        let found = TraceContext::new(text(TRACEPARENT)?, text(TRACESTATE).unwrap_or_default());
        found.map(TraceContext::owned)
    }

    /// That of the program that started this one.
    pub fn of_environment() -> Option<Self> {
        let text = |name| std::env::var(name).unwrap_or_default();
        TraceContext::new(&text("TRACEPARENT"), &text("TRACESTATE")).map(TraceContext::owned)
    }

    /// Takes it out of a message.
    pub fn take(message: &mut Message) -> Option<Self> {
        let context = TraceContext::of(message)?.owned();
        for (name, _) in context.borrowed().fields() {
            message.properties.remove(name);
        }
        Some(context)
    }

    pub fn borrowed(&self) -> TraceContext<&str> {
        TraceContext { parent: &self.parent, state: &self.state }
    }

    /// With the `state` of the context that the span continues, which is passed on unread.
    pub(super) fn of_span(span: &SpanContext, state: &str) -> Self {
        let parent =
            format!("00-{}-{}-{:02x}", span.trace_id(), span.span_id(), span.trace_flags());
        Self { parent, state: state.to_owned() }
    }
}

/// For a line in the log.
pub fn trace_id(message: &Message) -> Option<&str> {
    TraceContext::of(message).map(TraceContext::trace_id)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const PARENT: &str = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";

    #[test]
    fn only_a_well_formed_traceparent_counts() {
        let later = format!("01{}-more", &PARENT[2..]);
        assert!(TraceContext::new(PARENT, "").is_some_and(TraceContext::is_sampled));
        assert!(TraceContext::new(&later, "").is_some());
        for bad in [
            PARENT.to_uppercase(),
            format!("{PARENT}-more"),
            format!("ff{}", &PARENT[2..]),
            format!("00-{}{}", "0".repeat(32), &PARENT[35..]),
            format!("{}-{}-01", &PARENT[..35], "0".repeat(16)),
            PARENT[1..].to_owned(),
        ] {
            assert_eq!(TraceContext::new(&bad, ""), None, "{bad}");
        }
    }

    #[test]
    fn a_tracestate_that_no_header_could_hold_is_left_out() {
        for (state, kept) in [("a=1, b=2", 2), ("a=1\r\nb: 2", 1), (&"a".repeat(513), 1)] {
            assert_eq!(TraceContext::new(PARENT, state).unwrap().fields().count(), kept);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_is_accepted_survives_becoming_a_span_context(
            parent in "00-[0-9a-f]{31}[0-9a-gé]-[0-9a-f]{15}[0-9a-gé]-0[01]",
            state in "\\PC{0,20}",
        ) {
            if let Some(context) = TraceContext::new(&parent, &state) {
                let again = TraceContext::of_span(&context.span_context(), context.state);
                prop_assert_eq!(again.borrowed(), context);
            }
        }
    }
}
