//! Messages as AMQP 0-9-1 properties and headers.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable, MAX_SHORT_STRING_LENGTH, ShortString},
};
use serde_json::json;

use super::topology::native_name;
use crate::{
    error::{Error, Reason, Result, quote},
    message::{Destination, Message, Scalar, Value, time},
    proto::{BodyKind, DeliveryMode},
    provider::remote::names,
};

const OWN_PREFIX: &str = "triggerd-";
/// Goes before a property's name that the broker or this file would act on.
const ESCAPE: &str = "triggerd-property-";
const SEND_TIME: &str = "triggerd-send-time";
const EXPIRE_TIME: &str = "triggerd-expire-time";
const DELIVERY_TIME: &str = "triggerd-delivery-time";
const GROUP: &str = "triggerd-group";
const BODY_KIND: &str = "triggerd-body-kind";
const DELIVERY_MODE: &str = "triggerd-delivery-mode";
/// The reply address as it was written, where the native one does not show that.
const REPLY_TO: &str = "triggerd-reply-to";
/// The deliveries of a message before it was [renewed].
const EARLIER_DELIVERIES: &str = "triggerd-deliveries";
/// A random number for the sending process, above a count of its messages.
const SEQUENCE: &str = "triggerd-sequence";
pub const COUNT_BITS: u32 = 40;
const DELIVERY_COUNT: &str = "x-delivery-count";
const ROUTING_HEADERS: [&str; 2] = ["CC", "BCC"];
const CONTENT_ENCODING: &str = "amqp_content_encoding";
const APP_ID: &str = "amqp_app_id";
const USER_ID: &str = "amqp_user_id";

/// The broker closes a channel that names this reply address and does not consume it.
const DIRECT_REPLY: &str = "amq.rabbitmq.reply-to";

const TRANSIENT: u8 = 1;
const PERSISTENT: u8 = 2;
const MAX_PRIORITY: u8 = 9;
/// The end of the year 9999.
const MAX_SECONDS: u64 = 253_402_300_799;

pub fn encode(message: &Message, sequence: i64) -> Result<BasicProperties> {
    let mode = message.delivery_mode();
    let native_mode = if mode == DeliveryMode::NonPersistent { TRANSIENT } else { PERSISTENT };
    let mut native = BasicProperties::default().with_delivery_mode(native_mode);
    let mut headers = FieldTable::default();
    let mut put = |name: &str, value| {
        headers.insert(name.into(), value);
    };
    put(SEQUENCE, AMQPValue::LongLongInt(sequence));
    type Setter = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(&str, &str, Setter); 4] = [
        ("id", &message.id, BasicProperties::with_message_id),
        ("correlation_id", &message.correlation_id, BasicProperties::with_correlation_id),
        ("type", &message.r#type, BasicProperties::with_type),
        ("content_type", &message.content_type, BasicProperties::with_content_type),
    ];
    for (field, text, set) in texts.into_iter().filter(|(_, text, _)| !text.is_empty()) {
        native = set(native, short(text).map_err(|error| error.at(field))?);
    }
    if !message.reply_to.is_empty() {
        let address = native_address(&message.reply_to);
        if reply_to(address.as_str()) != message.reply_to {
            put(REPLY_TO, text(&message.reply_to));
        }
        native = native.with_reply_to(address);
    }
    if let Some(priority) = message.priority {
        native = native.with_priority(priority.min(MAX_PRIORITY.into()) as u8);
    }
    if let Some(seconds) = message.send_time.and_then(|time| time.seconds.try_into().ok()) {
        native = native.with_timestamp(seconds);
    }
    for (name, time) in [
        (SEND_TIME, message.send_time),
        (EXPIRE_TIME, message.expire_time),
        (DELIVERY_TIME, message.delivery_time),
    ] {
        time.inspect(|time| put(name, AMQPValue::LongLongInt(time::millis(time))));
    }
    if !message.group_id.is_empty() {
        put(GROUP, text(&message.group_id));
    }
    if message.body_kind != 0 {
        put(BODY_KIND, AMQPValue::LongInt(message.body_kind));
    }
    if mode == DeliveryMode::Persistent {
        put(DELIVERY_MODE, AMQPValue::LongInt(message.delivery_mode));
    }
    for (name, value) in message.properties.iter() {
        match (name, value) {
            (CONTENT_ENCODING, Scalar::Text(text)) if fits(text) => {
                native = native.with_content_encoding(text.into());
            }
            (APP_ID, Scalar::Text(text)) if fits(text) => {
                native = native.with_app_id(text.into());
            }
            _ => {
                let at = |error: Error| error.at(format!("properties[{}]", quote(name)));
                headers.insert(header_name(name).map_err(at)?, header_value(value).map_err(at)?);
            }
        }
    }
    Ok(native.with_headers(headers))
}

/// Reads any message.
pub fn decode(native: &BasicProperties, body: Bytes) -> Message {
    let owned = |text: &Option<ShortString>| text.clone().map(String::from).unwrap_or_default();
    let seconds = native.timestamp().filter(|&seconds| seconds <= MAX_SECONDS);
    let mut message = Message {
        id: owned(native.message_id()),
        correlation_id: owned(native.correlation_id()),
        r#type: owned(native.kind()),
        content_type: owned(native.content_type()),
        reply_to: native.reply_to().as_ref().map(|to| reply_to(to.as_str())).unwrap_or_default(),
        priority: native.priority().map(|priority| priority.min(MAX_PRIORITY).into()),
        send_time: seconds.map(|seconds| time::timestamp(seconds as i64 * 1000)),
        body,
        ..Message::default()
    };
    if *native.delivery_mode() != Some(PERSISTENT) {
        message.set_delivery_mode(DeliveryMode::NonPersistent);
    }
    for (name, value) in native.headers().iter().flatten() {
        if set_field(&mut message, name.as_str(), value).is_none() {
            message.set_property(&property_name(name.as_str()), property_value(value));
        }
    }
    for (name, text) in [
        (CONTENT_ENCODING, native.content_encoding()),
        (APP_ID, native.app_id()),
        (USER_ID, native.user_id()),
    ] {
        if let Some(text) = text {
            message.set_property(name, Value::StringValue(text.to_string()));
        }
    }
    message
}

/// How often a quorum queue has had a redelivered message back.
pub fn times_given_back(native: &BasicProperties) -> Option<u32> {
    count(native, DELIVERY_COUNT)
}

pub fn sequence(native: &BasicProperties) -> Option<i64> {
    number(native, SEQUENCE)
}

pub fn earlier_deliveries(native: &BasicProperties) -> u32 {
    count(native, EARLIER_DELIVERIES).unwrap_or(0)
}

/// The properties for a copy that takes a message's place. It leaves out what would send it
/// elsewhere too, and the user, whom the broker would compare with this connection's.
pub fn renewed(native: &BasicProperties, deliveries: u32) -> BasicProperties {
    let mut headers = native.headers().as_ref().map(|all| all.inner().clone()).unwrap_or_default();
    for name in ROUTING_HEADERS.into_iter().chain([DELIVERY_COUNT]) {
        headers.remove(name);
    }
    headers.insert(EARLIER_DELIVERIES.into(), AMQPValue::LongLongInt(deliveries.into()));
    if let Some(user) = native.user_id() {
        headers.insert(USER_ID.into(), text(user.as_str()));
    }
    let mut copy = BasicProperties::default().with_headers(headers.into());
    macro_rules! keep {
        ($($get:ident $set:ident),*) => {
            $(if let Some(value) = native.$get() {
                copy = copy.$set(value.to_owned());
            })*
        };
    }
    keep!(
        content_type with_content_type, content_encoding with_content_encoding,
        delivery_mode with_delivery_mode, priority with_priority, reply_to with_reply_to,
        correlation_id with_correlation_id, expiration with_expiration, kind with_type,
        message_id with_message_id, timestamp with_timestamp, app_id with_app_id
    );
    copy
}

fn count(native: &BasicProperties, header: &str) -> Option<u32> {
    number(native, header)?.try_into().ok()
}

fn number(native: &BasicProperties, header: &str) -> Option<i64> {
    integer(native.headers().as_ref()?.inner().get(header)?)
}

/// `None` if the header is not one of these, or its value does not suit.
fn set_field(message: &mut Message, name: &str, value: &AMQPValue) -> Option<()> {
    let time = || time::checked_timestamp(integer(value)?);
    let small = || i32::try_from(integer(value)?).ok();
    let text = || String::from_utf8(value.as_long_string()?.as_bytes().to_vec()).ok();
    match name {
        SEND_TIME => message.send_time = Some(time()?),
        EXPIRE_TIME => message.expire_time = Some(time()?),
        DELIVERY_TIME => message.delivery_time = Some(time()?),
        GROUP => message.group_id = text()?,
        REPLY_TO => message.reply_to = text()?,
        BODY_KIND => message.set_body_kind(BodyKind::try_from(small()?).ok()?),
        DELIVERY_MODE => message.set_delivery_mode(DeliveryMode::try_from(small()?).ok()?),
        DELIVERY_COUNT | EARLIER_DELIVERIES | SEQUENCE => {}
        _ => return None,
    }
    Some(())
}

/// A native responder sends to the queue of this name, and a reply topic is such a queue.
fn native_address(reply_to: &str) -> ShortString {
    match reply_to.parse::<Destination>() {
        Ok(to) if !to.is_topic() && to.name() == DIRECT_REPLY => {
            names::fit(DIRECT_REPLY, MAX_SHORT_STRING_LENGTH, |c| c != '.').into()
        }
        Ok(to) if to.is_reply() || !to.is_topic() => native_name(to.name()),
        _ => native_name(reply_to),
    }
}

fn reply_to(address: &str) -> String {
    let topic = Destination::topic(address);
    if topic.is_reply() { topic.to_string() } else { address.to_owned() }
}

fn header_name(property: &str) -> Result<ShortString> {
    let taken = property.starts_with(OWN_PREFIX)
        || ROUTING_HEADERS.contains(&property)
        || [DELIVERY_COUNT, "x-death"].contains(&property);
    if taken { short(&format!("{ESCAPE}{property}")) } else { short(property) }
}

/// Leaves room for the escape, so that the message can be sent again.
fn property_name(header: &str) -> String {
    match header.strip_prefix(ESCAPE) {
        Some(name) => name.to_owned(),
        None if !header.starts_with(OWN_PREFIX) => header.to_owned(),
        None => names::fit(header, MAX_SHORT_STRING_LENGTH - ESCAPE.len(), |_| true),
    }
}

fn header_value(value: Scalar) -> Result<AMQPValue> {
    Ok(match value {
        Scalar::Text(value) => text(value),
        Scalar::Bytes(bytes) => AMQPValue::ByteArray(bytes.to_vec().into()),
        Scalar::Bool(value) => AMQPValue::Boolean(value),
        Scalar::Byte(value) => AMQPValue::ShortShortInt(value as i8),
        Scalar::Short(value) => AMQPValue::ShortInt(value as i16),
        Scalar::Int(value) => AMQPValue::LongInt(value),
        Scalar::Long(value) => AMQPValue::LongLongInt(value),
        Scalar::Float(value) if value.is_finite() => AMQPValue::Float(value),
        Scalar::Double(value) if value.is_finite() => AMQPValue::Double(value),
        // The broker would end the connection.
        Scalar::Float(_) | Scalar::Double(_) => {
            return Err(Reason::Unsupported.because("RabbitMQ carries only finite numbers"));
        }
    })
}

/// An unsigned number takes the next wider type, and what has no counterpart becomes JSON.
fn property_value(value: &AMQPValue) -> Value {
    match *value {
        AMQPValue::LongString(ref text) => match str::from_utf8(text.as_bytes()) {
            Ok(text) => Value::StringValue(text.to_owned()),
            Err(_) => Value::BytesValue(text.as_bytes().to_vec().into()),
        },
        AMQPValue::ByteArray(ref bytes) => Value::BytesValue(bytes.as_slice().to_vec().into()),
        AMQPValue::Boolean(value) => Value::BoolValue(value),
        AMQPValue::ShortShortInt(value) => Value::ByteValue(value.into()),
        AMQPValue::ShortShortUInt(value) => Value::ShortValue(value.into()),
        AMQPValue::ShortInt(value) => Value::ShortValue(value.into()),
        AMQPValue::ShortUInt(value) => Value::IntValue(value.into()),
        AMQPValue::LongInt(value) => Value::IntValue(value),
        AMQPValue::Float(value) => Value::FloatValue(value),
        AMQPValue::Double(value) => Value::DoubleValue(value),
        _ => integer(value)
            .map_or_else(|| Value::StringValue(as_json(value).to_string()), Value::LongValue),
    }
}

/// The library bounds the nesting.
fn as_json(value: &AMQPValue) -> serde_json::Value {
    match value {
        AMQPValue::FieldArray(items) => items.into_iter().map(as_json).collect(),
        AMQPValue::FieldTable(table) => {
            table.into_iter().map(|(name, value)| (name.to_string(), as_json(value))).collect()
        }
        AMQPValue::LongString(text) => json!(text.to_string()),
        AMQPValue::ByteArray(bytes) => json!(STANDARD.encode(bytes.as_slice())),
        AMQPValue::Boolean(value) => json!(value),
        AMQPValue::Float(value) => json!(value),
        AMQPValue::Double(value) => json!(value),
        AMQPValue::DecimalValue(decimal) => {
            json!(f64::from(decimal.value) / 10_f64.powi(decimal.scale.into()))
        }
        other => json!(integer(other)),
    }
}

fn integer(value: &AMQPValue) -> Option<i64> {
    Some(match *value {
        AMQPValue::ShortShortInt(value) => value.into(),
        AMQPValue::ShortShortUInt(value) => value.into(),
        AMQPValue::ShortInt(value) => value.into(),
        AMQPValue::ShortUInt(value) => value.into(),
        AMQPValue::LongInt(value) => value.into(),
        AMQPValue::LongUInt(value) => value.into(),
        AMQPValue::LongLongInt(value) => value,
        AMQPValue::Timestamp(seconds) => seconds as i64,
        _ => return None,
    })
}

fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn fits(text: &str) -> bool {
    text.len() <= MAX_SHORT_STRING_LENGTH && !text.contains('\0')
}

fn short(text: &str) -> Result<ShortString> {
    if text.contains('\0') {
        return Err(Reason::Unsupported.because("RabbitMQ takes no zero byte here; remove it"));
    }
    let long = |_| format!("RabbitMQ has room for 255 bytes here, not {}; shorten it", text.len());
    ShortString::try_new(text).map_err(|cause| Reason::LimitExceeded.because(long(cause)))
}
