//! A message as filters see it.

use std::sync::{Arc, OnceLock};

use chrono::DateTime;
use prost_types::Timestamp;

use super::{
    json::{Fields, Json},
    node::BodyUse,
    value::{Outcome, Stop, Type, Value},
};
use crate::{
    message::{DEFAULT_PRIORITY, Destination, Message},
    proto::DeliveryMode,
};

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub name: &'static str,
    pub kind: Type,
    read: for<'a> fn(&'a Message, &'a Destination) -> Option<Value<'a>>,
}

const HEADERS: [Header; 12] = [
    Header::new("id", Type::String, |message, _| text(&message.id)),
    Header::new("correlation_id", Type::String, |message, _| text(&message.correlation_id)),
    Header::new("type", Type::String, |message, _| text(&message.r#type)),
    Header::new("reply_to", Type::String, |message, _| text(&message.reply_to)),
    Header::new("group_id", Type::String, |message, _| text(&message.group_id)),
    Header::new("content_type", Type::String, |message, _| text(&message.content_type)),
    Header::new("destination", Type::String, |_, destination| text(destination.as_str())),
    Header::new("send_time", Type::Timestamp, |message, _| time(message.send_time?)),
    Header::new("expire_time", Type::Timestamp, |message, _| time(message.expire_time?)),
    Header::new("delivery_time", Type::Timestamp, |message, _| time(message.delivery_time?)),
    Header::new("priority", Type::Int, |message, _| {
        Some(Value::Int(message.priority.unwrap_or(DEFAULT_PRIORITY).into()))
    }),
    Header::new("persistent", Type::Bool, |message, _| {
        Some(Value::Bool(message.delivery_mode() != DeliveryMode::NonPersistent))
    }),
];

fn text(text: &str) -> Option<Value<'_>> {
    Some(text.into())
}

fn time<'a>(time: Timestamp) -> Option<Value<'a>> {
    let time = DateTime::from_timestamp(time.seconds, time.nanos.try_into().ok()?)?;
    Some(Value::Timestamp(time.fixed_offset()))
}

impl Header {
    const fn new(
        name: &'static str,
        kind: Type,
        read: for<'a> fn(&'a Message, &'a Destination) -> Option<Value<'a>>,
    ) -> Self {
        Self { name, kind, read }
    }

    pub fn named(name: &str) -> Option<Self> {
        HEADERS.into_iter().find(|header| header.name == name)
    }

    pub fn names() -> String {
        HEADERS.map(|header| header.name).join(", ")
    }
}

/// One message, for any number of filters. Its body is decoded and parsed at most once, when the
/// first of them needs it.
pub struct Subject<'a> {
    pub(super) message: &'a Message,
    destination: &'a Destination,
    fields: &'a Fields,
    text: OnceLock<Result<&'a str, &'static str>>,
    json: OnceLock<Result<Json, String>>,
}

impl<'a> Subject<'a> {
    pub fn new(message: &'a Message, destination: &'a Destination, fields: &'a Fields) -> Self {
        Self { message, destination, fields, text: OnceLock::new(), json: OnceLock::new() }
    }

    pub(super) fn header(&self, header: &Header) -> Option<Value<'a>> {
        (header.read)(self.message, self.destination)
    }

    /// A map of the headers that are set.
    pub(super) fn headers(&self) -> Value<'a> {
        let entries = HEADERS.iter().filter_map(|header| {
            let value = self.header(header).filter(|value| value.text() != Ok(""))?;
            Some([header.name.into(), value])
        });
        Value::Map(Arc::new(entries.collect()))
    }

    pub(super) fn text(&self) -> Outcome<'a, &'a str> {
        let text = self.text.get_or_init(|| {
            if self.message.needs_stream() {
                return Err("the body is too large for a filter to read; route it on a property");
            }
            let text = str::from_utf8(&self.message.body)
                .map_err(|_| "the filter reads the body, which is not UTF-8 text")?;
            Ok(text.strip_prefix('\u{feff}').unwrap_or(text))
        });
        text.map_err(Stop::Unreadable)
    }

    pub(super) fn body(&self, usage: BodyUse) -> Outcome<'_> {
        let text = self.text()?;
        let is_json = match self.message.content_type.as_str() {
            "" => usage == BodyUse::Structure,
            declared => names_json(declared),
        };
        if !is_json {
            return Ok(text.into());
        }
        let json = self.json.get_or_init(|| {
            Json::parse(text, self.fields)
                .map_err(|cause| format!("the filter cannot read the body as JSON: {cause}"))
        });
        let root = json.as_ref().map_err(|why| Stop::Unreadable(why))?.root();
        // A string function could never match any other JSON value, so it gets the text.
        Ok(if usage == BodyUse::Text && root.kind() != Type::String { text.into() } else { root })
    }
}

/// Such as `application/json; charset=utf-8` or `application/cloudevents+json`.
fn names_json(content_type: &str) -> bool {
    let essence = content_type.split(';').next().unwrap_or_default().trim();
    essence.rsplit(['/', '+']).next().is_some_and(|suffix| suffix.eq_ignore_ascii_case("json"))
}
