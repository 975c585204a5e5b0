//! A message as AMQP sections.

use std::borrow::Cow;

use bytes::Bytes;
use prost_types::Timestamp;

use super::{value::Item, *};
use crate::{
    message::{DUPLICATE_ID, Message, RESERVED_PREFIX, Scalar, time},
    proto::DeliveryMode,
    provider::amqp::address::Address,
};

pub fn encode(message: &Message, to: &Address, reply_to: Option<&Address>) -> Bytes {
    let kind = message.body_kind();
    let structured = matches!(kind, BodyKind::Map | BodyKind::Stream);
    let parsed = structured.then(|| serde_json::from_slice(&message.body).ok()).flatten();
    let text = (kind == BodyKind::Text).then(|| str::from_utf8(&message.body).ok()).flatten();
    let (sent_kind, section, body) = match (kind, text, parsed.as_ref().and_then(json::flat)) {
        (_, Some(text), _) => (kind, VALUE, Item::Text(text)),
        (BodyKind::Map, _, Some(map @ Item::Map(_))) => (kind, VALUE, map),
        (BodyKind::Stream, _, Some(list @ Item::List(_))) => (kind, SEQUENCE, list),
        (BodyKind::Object, ..) => (kind, DATA, Item::Binary(&message.body)),
        _ => (BodyKind::Bytes, DATA, Item::Binary(&message.body)),
    };
    let mut out = Vec::with_capacity(message.body.len() + 256 + 48 * message.properties.len());
    let durable = Item::Bool(message.delivery_mode() != DeliveryMode::NonPersistent);
    let priority = message.priority.map_or(Item::Null, |priority| Item::Ubyte(priority as u8));
    Item::List(vec![durable, priority]).write_as(HEADER, &mut out);
    annotations(message, sent_kind, to, reply_to).write_as(ANNOTATIONS, &mut out);
    write_properties(message, to, reply_to, &mut out);
    write_application_properties(message, &mut out);
    body.write_as(section, &mut out);
    out.into()
}

/// A text message whose properties are meant for the broker.
pub fn encode_order(orders: &[(&str, &str)], text: &str, reply_to: &Address) -> Bytes {
    let mut out = Vec::new();
    let mut fields = vec![Item::Null; 4];
    fields.push(Item::Text(&reply_to.text));
    Item::List(fields).write_as(PROPERTIES, &mut out);
    let pairs = orders.iter().map(|(name, value)| (Item::Text(name), Item::Text(value)));
    Item::Map(pairs.collect()).write_as(APPLICATION_PROPERTIES, &mut out);
    Item::Text(text).write_as(VALUE, &mut out);
    out.into()
}

fn implies_content_type(message: &Message) -> bool {
    message.body_kind() == BodyKind::Object && message.content_type.is_empty()
}

fn annotations(
    message: &Message,
    sent_kind: BodyKind,
    to: &Address,
    reply_to: Option<&Address>,
) -> Item<'static> {
    let kind = message.body_kind();
    let code = |kind| MESSAGE_TYPES.iter().find(|(known, _)| *known == kind).map(|(_, code)| *code);
    let unset = [
        (NO_PRIORITY, message.priority.is_none()),
        (NO_DELIVERY_MODE, message.delivery_mode() == DeliveryMode::Unspecified),
        (NO_BODY_KIND, kind == BodyKind::Unspecified),
        (NO_CONTENT_TYPE, implies_content_type(message)),
    ];
    let unset = unset.iter().filter(|(_, unset)| *unset).map(|(bit, _)| bit).sum();
    let all = [
        (MESSAGE_TYPE, code(sent_kind).map(Item::Byte)),
        (DESTINATION_TYPE, Some(Item::Byte(to.kind as i8))),
        (REPLY_TYPE, reply_to.map(|address| Item::Byte(address.kind as i8))),
        (DELIVERY_TIME, message.delivery_time.map(|due| Item::Long(time::millis(&due)))),
        (UNSET, (unset != 0).then_some(Item::Byte(unset))),
        (OWN_KIND, code(kind).filter(|_| kind != sent_kind).map(Item::Byte)),
    ];
    Item::Map(
        all.into_iter().filter_map(|(key, value)| Some((Item::Symbol(key), value?))).collect(),
    )
}

fn write_properties(m: &Message, to: &Address, reply_to: Option<&Address>, out: &mut Vec<u8>) {
    fn text(text: &str) -> Item<'_> {
        if text.is_empty() { Item::Null } else { Item::Text(text) }
    }
    let instant = |at: Option<Timestamp>| at.map_or(Item::Null, |at| Item::Time(time::millis(&at)));
    let (mut id, mut correlation_id) = (Vec::new(), Vec::new());
    let content_type = if implies_content_type(m) { JAVA_OBJECT } else { &m.content_type };
    let fields = vec![
        id::parse(&m.id, &mut id),
        Item::Null,
        text(&to.text),
        text(&m.r#type),
        reply_to.map_or(Item::Null, |address| text(&address.text)),
        id::parse(&m.correlation_id, &mut correlation_id),
        text(content_type).text().map_or(Item::Null, Item::Symbol),
        Item::Null,
        instant(m.expire_time),
        instant(m.send_time),
        text(&m.group_id),
    ];
    Item::List(fields).write_as(PROPERTIES, out);
}

fn write_application_properties(message: &Message, out: &mut Vec<u8>) {
    if message.properties.is_empty() {
        return;
    }
    let native_name = |name| match name {
        DUPLICATE_ID => BROKER_DUPLICATE_ID.into(),
        _ if name.starts_with(ORDER_PREFIX) => format!("{RESERVED_PREFIX}{name}").into(),
        _ => Cow::from(name),
    };
    let named: Vec<_> =
        message.properties.iter().map(|(name, value)| (native_name(name), value)).collect();
    let pairs = named.iter().map(|(name, value)| {
        let value = match *value {
            Scalar::Text(text) => Item::Text(text),
            Scalar::Bytes(bytes) => Item::Binary(bytes),
            Scalar::Bool(truth) => Item::Bool(truth),
            Scalar::Byte(n) => Item::Byte(n as i8),
            Scalar::Short(n) => Item::Short(n as i16),
            Scalar::Int(n) => Item::Int(n),
            Scalar::Long(n) => Item::Long(n),
            Scalar::Float(n) => Item::Float(n),
            Scalar::Double(n) => Item::Double(n),
        };
        (Item::Text(name), value)
    });
    Item::Map(pairs.collect()).write_as(APPLICATION_PROPERTIES, out);
}
