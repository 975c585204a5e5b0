//! Deliveries as CloudEvents 1.0.

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value as Json, json};

use crate::{
    message::{Message, Scalar},
    proto::{Delivery, Invocation, InvocationKind},
    telemetry::TraceContext,
};

/// What the HTTP binding escapes in a header, besides everything beyond ASCII.
const IN_HEADER: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'%');
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-').remove(b':');

/// An event's attributes, without its content type and data.
pub struct Attributes(Vec<(&'static str, String)>);

impl Attributes {
    /// For one of the invocation's deliveries, or for a monitor's poll, which has none.
    pub fn new(invocation: &Invocation, delivery: Option<&Delivery>, polled_id: &str) -> Self {
        let blank = Message::default();
        let message = delivery.and_then(|delivery| delivery.message.as_ref()).unwrap_or(&blank);
        let or =
            |text: &str, otherwise: &str| if text.is_empty() { otherwise } else { text }.to_owned();
        let (kind, default_type) = match invocation.kind() {
            InvocationKind::Resolve => ("resolve", "triggerd.message"),
            InvocationKind::Monitor => ("monitor", "triggerd.monitor"),
            _ => ("handle", "triggerd.message"),
        };
        let time =
            |time: Option<prost_types::Timestamp>| time.map(|t| t.to_string()).unwrap_or_default();
        let all = [
            ("specversion", "1.0".to_owned()),
            ("id", or(&message.id, polled_id)),
            ("source", format!("/triggerd/{}", utf8_percent_encode(&invocation.trigger, IN_PATH))),
            ("type", or(&message.r#type, default_type)),
            ("subject", delivery.map(|d| d.destination.clone()).unwrap_or_default()),
            ("time", time(message.send_time)),
            ("expirytime", time(message.expire_time)),
            ("correlationid", message.correlation_id.clone()),
            ("replyto", message.reply_to.clone()),
            ("partitionkey", message.group_id.clone()),
            ("priority", message.priority.map(|p| p.to_string()).unwrap_or_default()),
            ("properties", properties(message)),
            ("deliverycount", delivery.map(|d| d.delivery_count.to_string()).unwrap_or_default()),
            ("ackid", delivery.map(|d| d.ack_id.clone()).unwrap_or_default()),
            ("service", invocation.service.clone()),
            ("invocationkind", kind.to_owned()),
            ("attempt", invocation.attempt.to_string()),
            ("idempotencykey", invocation.idempotency_key.clone()),
            ("executeuser", invocation.execute_user.clone()),
        ];
        let trace = TraceContext::of(message).into_iter().flat_map(TraceContext::fields);
        let trace = trace.map(|(name, value)| (name, value.to_owned()));
        Self(all.into_iter().chain(trace).filter(|(_, value)| !value.is_empty()).collect())
    }

    /// Binary mode's headers.
    pub fn headers(&self) -> impl Iterator<Item = (String, String)> {
        let header = |(name, value): &(&str, String)| {
            (format!("ce-{name}"), utf8_percent_encode(value, IN_HEADER).to_string())
        };
        self.0.iter().map(header)
    }

    /// The event in the JSON format, up to where its data's Base64 begins.
    pub fn json_head(&self, content_type: &str) -> String {
        let content_type = (!content_type.is_empty()).then_some(("datacontenttype", content_type));
        let attributes =
            self.0.iter().map(|(name, value)| (*name, value.as_str())).chain(content_type);
        let members: String =
            attributes.map(|(name, value)| format!("\"{name}\":{},", json!(value))).collect();
        format!("{{{members}\"data_base64\":\"")
    }
}

/// One JSON object, since an attribute's name cannot hold most property names.
fn properties(message: &Message) -> String {
    let typed = message.properties.iter().map(|(name, value)| {
        let value = match value {
            Scalar::Text(text) => json!(text),
            Scalar::Bool(truth) => json!(truth),
            Scalar::Byte(n) | Scalar::Short(n) | Scalar::Int(n) => json!(n),
            Scalar::Long(n) => json!(n),
            Scalar::Float(n) => json!(n),
            Scalar::Double(n) => json!(n),
            Scalar::Bytes(bytes) => json!(BASE64_STANDARD.encode(bytes)),
        };
        (name.to_owned(), value)
    });
    let object: Map<_, _> = typed.collect();
    if object.is_empty() { String::new() } else { Json::Object(object).to_string() }
}
