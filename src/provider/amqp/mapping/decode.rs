//! Any AMQP message as one of ours.

use bytes::Bytes;

use super::{
    value::{Item, Parser},
    *,
};
use crate::{
    message::{DEFAULT_PRIORITY, Message, RESERVED_PREFIX, Value, time},
    proto::DeliveryMode,
    provider::amqp::Dialect,
};

/// In the order of their codes, from [`HEADER`].
const SECTION_NAMES: [&str; 9] = [
    "amqp:header:list",
    "amqp:delivery-annotations:map",
    "amqp:message-annotations:map",
    "amqp:properties:list",
    "amqp:application-properties:map",
    "amqp:data:binary",
    "amqp:amqp-sequence:list",
    "amqp:amqp-value:*",
    "amqp:footer:map",
];
/// The years 1 to 9999, which is what a protobuf timestamp may hold.
const MILLIS: (i64, i64) = (-62_135_596_800_000, 253_402_300_799_999);

pub struct Decoded {
    pub message: Message,
    /// How many failed deliveries the broker has counted.
    pub failures: u32,
    /// Only RabbitMQ keeps this up to date.
    pub first_acquirer: bool,
}

#[derive(Default)]
struct Sections<'a> {
    header: Vec<Item<'a>>,
    annotations: Vec<(Item<'a>, Item<'a>)>,
    properties: Vec<Item<'a>>,
    application: Vec<(Item<'a>, Item<'a>)>,
    data: Vec<&'a [u8]>,
    value: Option<Item<'a>>,
}

/// Never fails: from a section that cannot be read on, the encoded bytes are the body.
pub fn decode(payload: &Bytes, dialect: Dialect) -> Decoded {
    let mut sections = Sections::default();
    let mut parser = Parser::new(payload);
    let mut body_start = None;
    while let unread @ [_, ..] = parser.rest {
        let code = parser.section().and_then(|(descriptor, item)| sections.add(&descriptor, item));
        if code.is_none_or(|code| code >= DATA) {
            body_start.get_or_insert(unread);
        }
        if code.is_none() {
            (sections.data, sections.value) = (Vec::from_iter(body_start), None);
            break;
        }
    }
    let failures = field(&sections.header, 4).integer().unwrap_or(0);
    Decoded {
        failures: failures.try_into().unwrap_or(u32::MAX),
        first_acquirer: *field(&sections.header, 3) == Item::Bool(true),
        message: sections.into_message(payload, dialect),
    }
}

fn field<'s, 'a>(list: &'s [Item<'a>], position: usize) -> &'s Item<'a> {
    list.get(position).unwrap_or(&Item::Null)
}

impl<'a> Sections<'a> {
    /// Returns the section's code.
    fn add(&mut self, descriptor: &Item, item: Item<'a>) -> Option<u8> {
        let code = match descriptor.text() {
            Some(name) => HEADER + SECTION_NAMES.iter().position(|known| *known == name)? as u8,
            None => descriptor.integer()?.try_into().ok()?,
        };
        match (code, item) {
            (HEADER, Item::List(fields)) => self.header = fields,
            (ANNOTATIONS, Item::Map(pairs)) => self.annotations = pairs,
            (PROPERTIES, Item::List(fields)) => self.properties = fields,
            (APPLICATION_PROPERTIES, Item::Map(pairs)) => self.application = pairs,
            (DATA | VALUE, Item::Binary(bytes)) if self.value.is_none() => self.data.push(bytes),
            (SEQUENCE, Item::List(items)) if self.data.is_empty() => {
                let Item::List(all) = self.value.get_or_insert(Item::List(Vec::new())) else {
                    return None;
                };
                all.extend(items);
            }
            (VALUE, item) if self.data.is_empty() && self.value.is_none() => {
                self.value = Some(item)
            }
            (HEADER..=FOOTER, Item::Null) | (DELIVERY_ANNOTATIONS | FOOTER, _) => {}
            _ => return None,
        }
        Some(code)
    }

    fn annotation(&self, name: &str) -> Option<i64> {
        self.annotations.iter().find(|(key, _)| key.text() == Some(name))?.1.integer()
    }

    fn into_message(self, payload: &Bytes, dialect: Dialect) -> Message {
        let property = |position| field(&self.properties, position);
        let text = |position| property(position).text().unwrap_or_default().to_owned();
        let instant = |millis: i64| time::timestamp(millis.clamp(MILLIS.0, MILLIS.1));
        let unset = |bit: i8| self.annotation(UNSET).unwrap_or(0) & i64::from(bit) != 0;
        let priority = field(&self.header, 1).integer().map(|priority| priority.clamp(0, 9) as u32);
        let lifetime = field(&self.header, 2).integer().filter(|&millis| millis > 0);
        let lasts_until = lifetime.map(|millis| time::now_millis().saturating_add(millis));
        let reply_to = property(4).text();
        let mut message = Message {
            id: id::show(property(0)),
            r#type: text(3),
            reply_to: reply_to.map_or_else(String::new, |address| {
                dialect.destination_of(address, self.annotation(REPLY_TYPE))
            }),
            correlation_id: id::show(property(5)),
            content_type: if unset(NO_CONTENT_TYPE) { String::new() } else { text(6) },
            // JMS writes "never" as 0.
            expire_time: property(8).integer().filter(|&at| at != 0).or(lasts_until).map(instant),
            send_time: property(9).integer().map(instant),
            delivery_time: self.annotation(DELIVERY_TIME).map(instant),
            group_id: text(10),
            priority: (!unset(NO_PRIORITY)).then_some(priority.unwrap_or(DEFAULT_PRIORITY)),
            ..Message::default()
        };
        message.set_delivery_mode(match field(&self.header, 0) {
            _ if unset(NO_DELIVERY_MODE) => DeliveryMode::Unspecified,
            Item::Bool(true) => DeliveryMode::Persistent,
            _ => DeliveryMode::NonPersistent,
        });
        let kind;
        (kind, message.body) = self.body(payload, &message.content_type);
        message.set_body_kind(if unset(NO_BODY_KIND) { BodyKind::Unspecified } else { kind });
        for (name, value) in &self.application {
            let mut name = name.text().map_or_else(|| json::name(name), str::to_owned);
            if name.strip_prefix(RESERVED_PREFIX).is_some_and(|own| own.starts_with(ORDER_PREFIX)) {
                name.drain(..RESERVED_PREFIX.len());
            }
            if let Some(value) = property_value(value) {
                message.set_property(&name, value);
            }
        }
        message
    }

    fn body(&self, payload: &Bytes, content_type: &str) -> (BodyKind, Bytes) {
        let kind_in = |annotation| {
            let code = self.annotation(annotation)?;
            MESSAGE_TYPES.iter().find(|(_, known)| i64::from(*known) == code).map(|(kind, _)| *kind)
        };
        let stated = kind_in(MESSAGE_TYPE);
        let (found, bytes) = match (&self.value, &self.data[..]) {
            (Some(Item::Text(text)), _) => (BodyKind::Text, payload.slice_ref(text.as_bytes())),
            (Some(map @ Item::Map(_)), _) => (BodyKind::Map, json::text(map).into()),
            (Some(list @ Item::List(_)), _) => (BodyKind::Stream, json::text(list).into()),
            (Some(Item::Null) | None, []) => match stated {
                Some(BodyKind::Map) => (BodyKind::Map, "{}".into()),
                Some(BodyKind::Stream) => (BodyKind::Stream, "[]".into()),
                _ => (stated.unwrap_or(BodyKind::Bytes), Bytes::new()),
            },
            (Some(other), _) => (BodyKind::Text, json::text(other).into()),
            (None, parts) => {
                let bytes = match parts {
                    [only] => payload.slice_ref(only),
                    _ => parts.concat().into(),
                };
                let kind = match stated {
                    Some(BodyKind::Object) => BodyKind::Object,
                    Some(BodyKind::Text) if str::from_utf8(&bytes).is_ok() => BodyKind::Text,
                    None if content_type == JAVA_OBJECT => BodyKind::Object,
                    _ => BodyKind::Bytes,
                };
                (kind, bytes)
            }
        };
        (kind_in(OWN_KIND).unwrap_or(found), bytes)
    }
}

/// To JMS, a null property is an absent one.
fn property_value(item: &Item) -> Option<Value> {
    Some(match *item {
        Item::Null => return None,
        Item::Text(text) => Value::StringValue(text.to_owned()),
        Item::Bool(truth) => Value::BoolValue(truth),
        Item::Byte(n) => Value::ByteValue(n.into()),
        Item::Ubyte(n) => Value::ShortValue(n.into()),
        Item::Short(n) => Value::ShortValue(n.into()),
        Item::Int(n) => Value::IntValue(n),
        Item::Float(n) => Value::FloatValue(n),
        Item::Double(n) => Value::DoubleValue(n),
        Item::Binary(bytes) => Value::BytesValue(Bytes::copy_from_slice(bytes)),
        _ => item.integer().map_or_else(|| Value::StringValue(json::text(item)), Value::LongValue),
    })
}
