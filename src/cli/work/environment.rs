//! An invocation as environment variables.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use prost_types::Timestamp;

use crate::{
    error::clip,
    message::{DEFAULT_PRIORITY, Message, Scalar},
    proto::{Delivery, Invocation, InvocationKind},
};

pub const PROPERTY_PREFIX: &str = "TRIGGERD_PROPERTY_";
/// Linux refuses to start a program with a variable of 128 KiB.
const MAX_VARIABLE_BYTES: usize = 100 << 10;

/// Describes the invocation and its first message. `TRIGGERD_OMITTED` names the variables that
/// are empty because an environment cannot hold their values, or that two properties share.
pub fn variables(invocation: &Invocation) -> BTreeMap<String, String> {
    let (no_delivery, no_message) = (Delivery::default(), Message::default());
    let delivery = invocation.deliveries.first().unwrap_or(&no_delivery);
    let message = delivery.message.as_ref().unwrap_or(&no_message);
    let kind = match invocation.kind() {
        InvocationKind::Resolve => "resolve",
        InvocationKind::Monitor => "monitor",
        InvocationKind::Handle | InvocationKind::Unspecified => "handle",
    };
    let sizes: Vec<_> = invocation.deliveries.iter().map(|d| d.body_size.to_string()).collect();
    let time = |time: Option<Timestamp>| time.map(|time| time.to_string()).unwrap_or_default();
    let headers = [
        ("KIND", kind.to_owned()),
        ("TRIGGER", invocation.trigger.clone()),
        ("SERVICE", invocation.service.clone()),
        ("ATTEMPT", invocation.attempt.to_string()),
        ("IDEMPOTENCY_KEY", invocation.idempotency_key.clone()),
        ("EXECUTE_USER", invocation.execute_user.clone()),
        ("COUNT", sizes.len().to_string()),
        ("BODY_SIZES", sizes.join(" ")),
        ("DESTINATION", delivery.destination.clone()),
        ("DELIVERY_COUNT", delivery.delivery_count.to_string()),
        ("MESSAGE_ID", message.id.clone()),
        ("CORRELATION_ID", message.correlation_id.clone()),
        ("TYPE", message.r#type.clone()),
        ("REPLY_TO", message.reply_to.clone()),
        ("PRIORITY", message.priority.unwrap_or(DEFAULT_PRIORITY).to_string()),
        ("GROUP_ID", message.group_id.clone()),
        ("CONTENT_TYPE", message.content_type.clone()),
        ("SEND_TIME", time(message.send_time)),
        ("EXPIRE_TIME", time(message.expire_time)),
    ];
    let headers = headers.map(|(name, value)| (format!("TRIGGERD_{name}"), value));
    // Also when empty, or the command would take the worker's own for its message's.
    let trace = [("TRACEPARENT", &invocation.traceparent), ("TRACESTATE", &invocation.tracestate)];
    let trace = trace.map(|(name, value)| (name.to_owned(), value.clone()));
    let properties = message.properties.iter().map(|(name, value)| {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        (format!("{PROPERTY_PREFIX}{name}"), text(value))
    });

    let (mut variables, mut omitted) = (BTreeMap::new(), Vec::new());
    for (name, value) in headers.into_iter().chain(trace).chain(properties) {
        let fits = !value.contains('\0') && name.len() + value.len() <= MAX_VARIABLE_BYTES;
        if fits && !variables.contains_key(&name) {
            variables.insert(name, value);
        } else {
            omitted.push(name.clone());
            variables.insert(name, String::new());
        }
    }
    let omitted = clip(&omitted.join(" "), MAX_VARIABLE_BYTES).to_owned();
    variables.insert("TRIGGERD_OMITTED".to_owned(), omitted);
    variables
}

fn text(value: Scalar) -> String {
    match value {
        Scalar::Text(text) => text.to_owned(),
        Scalar::Bool(truth) => truth.to_string(),
        Scalar::Byte(n) | Scalar::Short(n) | Scalar::Int(n) => n.to_string(),
        Scalar::Long(n) => n.to_string(),
        Scalar::Float(n) => n.to_string(),
        Scalar::Double(n) => n.to_string(),
        Scalar::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Value;

    #[test]
    fn what_an_environment_cannot_hold_is_empty_and_listed() {
        let mut message = Message { r#type: "a\0b".into(), ..Message::default() };
        message.set_property("a=b\0", Value::BytesValue(vec![0].into()));
        message.set_property("x.y", Value::IntValue(1));
        message.set_property("x-y", Value::IntValue(2));
        let deliveries = vec![Delivery { message: Some(message), ..Delivery::default() }];
        let variables = variables(&Invocation { deliveries, ..Invocation::default() });
        assert_eq!(variables["TRIGGERD_PROPERTY_a_b_"], "AA==");
        assert_eq!(variables["TRIGGERD_PROPERTY_x_y"], "");
        assert_eq!(variables["TRIGGERD_TYPE"], "");
        assert_eq!(variables["TRIGGERD_OMITTED"], "TRIGGERD_TYPE TRIGGERD_PROPERTY_x_y");
    }
}
