//! Headers and typed properties for brokers whose headers are only text.
//!
//! A property is a header of the same name with its value as text, so that a native program reads
//! it as it would any other. The header `triggerd-types` lists, as `name=kind&…`, those that are
//! not plain strings. Binary values are in Base64. A name or string that the broker would not carry
//! is percent-encoded, and listed too. A header that does not parse stays a string property.

use std::{borrow::Cow, fmt::Write, str::FromStr};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use percent_encoding::{
    NON_ALPHANUMERIC, percent_decode_str, percent_encode_byte, utf8_percent_encode,
};
use prost_types::Timestamp;

use crate::message::{Message, Properties, Scalar, Value, time};

const OWN_PREFIX: &str = "triggerd-";
const TYPES: &str = "triggerd-types";
/// Lists the fields that are percent-encoded.
const ESCAPED: &str = "triggerd-escaped";
const PRIORITY: &str = "triggerd-priority";
const DELIVERY_MODE: &str = "triggerd-delivery-mode";
const BODY_KIND: &str = "triggerd-body-kind";
const TEXTS: [&str; 6] =
    ["message-id", "correlation-id", "reply-to", "content-type", "triggerd-type", "triggerd-group"];
const TIMES: [&str; 3] = ["triggerd-send-time", "triggerd-expire-time", "triggerd-delivery-time"];

/// What one broker's headers can hold. Letters, digits and `%` must pass both tests.
pub struct Alphabet {
    /// Whether a property may have this name as it is. Refuse the broker's own names.
    pub takes_name: fn(&str) -> bool,
    /// Whether this value arrives unchanged.
    pub takes_value: fn(&str) -> bool,
}

impl Alphabet {
    /// Calls `put` with the name and value of each header.
    pub fn encode(&self, m: &Message, mut put: impl FnMut(&str, &str)) {
        let (mut escaped, mut types, mut number) = (Vec::new(), String::new(), itoa::Buffer::new());
        let texts =
            [&m.id, &m.correlation_id, &m.reply_to, &m.content_type, &m.r#type, &m.group_id];
        for (name, text) in TEXTS.into_iter().zip(texts).filter(|(_, text)| !text.is_empty()) {
            if (self.takes_value)(text) {
                put(name, text);
            } else {
                put(name, &escape(text));
                escaped.push(name);
            }
        }
        for (name, time) in TIMES.into_iter().zip([m.send_time, m.expire_time, m.delivery_time]) {
            time.inspect(|time| put(name, number.format(time::millis(time))));
        }
        m.priority.inspect(|&priority| put(PRIORITY, number.format(priority)));
        for (name, value) in [(DELIVERY_MODE, m.delivery_mode), (BODY_KIND, m.body_kind)] {
            if value != 0 {
                put(name, number.format(value));
            }
        }
        for (name, value) in m.properties.iter() {
            let ((kind, text), header) = (self.show(value), self.header_of(name));
            put(&header, &text);
            if kind != "string" || header != name {
                let separator = if types.is_empty() { "" } else { "&" };
                let _ = write!(types, "{separator}{}={kind}", escape(name));
            }
        }
        for (name, list) in [(TYPES, types), (ESCAPED, escaped.join(","))] {
            if !list.is_empty() {
                put(name, &list);
            }
        }
    }

    /// The bytes that the headers take, with `framing` more for each.
    pub fn size(&self, message: &Message, framing: usize) -> usize {
        let mut size = 0;
        self.encode(message, |name, value| size += name.len() + value.len() + framing);
        size
    }

    /// Reads any message's headers. A value that is not UTF-8 becomes a binary property, and of
    /// several with one name the last counts.
    pub fn decode<'a>(
        &self,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
        body: Bytes,
    ) -> Message {
        let mut message = Message { body, ..Message::default() };
        let (mut types, mut escaped) = ("", "");
        for (name, value) in headers {
            match (name, str::from_utf8(value)) {
                (TYPES, Ok(list)) => types = list,
                (ESCAPED, Ok(list)) => escaped = list,
                (_, Ok(text)) if set_field(&mut message, name, text).is_some() => {}
                (_, Ok(text)) => message.set_property(name, Value::StringValue(text.to_owned())),
                (_, Err(_)) => message.set_property(name, Value::BytesValue(value.to_vec().into())),
            }
        }
        for name in escaped.split(',') {
            if let Some(text) = text_field(&mut message, name) {
                *text = unescape(text).into_owned();
            }
        }
        self.restore_types(&mut message.properties, types);
        message
    }

    fn restore_types(&self, properties: &mut Properties, types: &str) {
        // Put back only at the end, since one's name may be another's header.
        let mut restored = Vec::new();
        for (name, kind) in types.split('&').filter_map(|entry| entry.split_once('=')) {
            let name = unescape(name);
            if let Some(value) = properties.take(&self.header_of(&name)) {
                let typed =
                    if let Value::StringValue(text) = &value { parse(kind, text) } else { None };
                restored.push((name, typed.unwrap_or(value)));
            }
        }
        restored.into_iter().for_each(|(name, value)| properties.set(&name, value));
    }

    fn header_of<'a>(&self, name: &'a str) -> Cow<'a, str> {
        let taken = name.starts_with(OWN_PREFIX) || TEXTS.iter().any(|own| is_named(name, own));
        if (self.takes_name)(name) && !taken && !name.contains('%') {
            return name.into();
        }
        // Only a foreign message has such a property, and no other name's header is a lone `%`.
        if name.is_empty() {
            return "%".into();
        }
        // The first character too, so that the header is neither ours nor the broker's.
        let (first, rest) = name.split_at(name.ceil_char_boundary(1));
        let first: String = first.bytes().map(percent_encode_byte).collect();
        (first + &escape(rest)).into()
    }

    fn show<'a>(&self, value: Scalar<'a>) -> (&'static str, Cow<'a, str>) {
        let shown = |value: &dyn ToString| Cow::Owned(value.to_string());
        match value {
            Scalar::Text(text) if (self.takes_value)(text) => ("string", text.into()),
            Scalar::Text(text) => ("escaped", escape(text)),
            Scalar::Bytes(bytes) => ("bytes", STANDARD.encode(bytes).into()),
            Scalar::Bool(value) => ("bool", shown(&value)),
            Scalar::Byte(value) => ("byte", shown(&value)),
            Scalar::Short(value) => ("short", shown(&value)),
            Scalar::Int(value) => ("int", shown(&value)),
            Scalar::Long(value) => ("long", shown(&value)),
            Scalar::Float(value) => ("float", format!("{value:?}").into()),
            Scalar::Double(value) => ("double", format!("{value:?}").into()),
        }
    }
}

fn parse(kind: &str, text: &str) -> Option<Value> {
    Some(match kind {
        "escaped" => Value::StringValue(unescape(text).into_owned()),
        "bytes" => Value::BytesValue(STANDARD.decode(text).ok()?.into()),
        "bool" => Value::BoolValue(read(text)?),
        "byte" => Value::ByteValue(read::<i8>(text)?.into()),
        "short" => Value::ShortValue(read::<i16>(text)?.into()),
        "int" => Value::IntValue(read(text)?),
        "long" => Value::LongValue(read(text)?),
        "float" => Value::FloatValue(read(text)?),
        "double" => Value::DoubleValue(read(text)?),
        _ => return None,
    })
}

/// `None` if the header is not a field's, or its value does not suit the field.
fn set_field(message: &mut Message, name: &str, text: &str) -> Option<()> {
    if let Some(field) = text_field(message, name) {
        text.clone_into(field);
    } else if let Some(field) = time_field(message, name) {
        *field = Some(time::checked_timestamp(read(text)?)?);
    } else {
        match name {
            PRIORITY => message.priority = Some(read(text).filter(|&priority| priority <= 9)?),
            DELIVERY_MODE => message.delivery_mode = read(text)?,
            BODY_KIND => message.body_kind = read(text)?,
            _ => return None,
        }
    }
    Some(())
}

fn text_field<'a>(message: &'a mut Message, name: &str) -> Option<&'a mut String> {
    let Message { id, correlation_id, reply_to, content_type, r#type, group_id, .. } = message;
    let index = TEXTS.iter().position(|own| is_named(name, own))?;
    [id, correlation_id, reply_to, content_type, r#type, group_id].into_iter().nth(index)
}

fn time_field<'a>(message: &'a mut Message, name: &str) -> Option<&'a mut Option<Timestamp>> {
    let Message { send_time, expire_time, delivery_time, .. } = message;
    let index = TIMES.iter().position(|own| name == *own)?;
    [send_time, expire_time, delivery_time].into_iter().nth(index)
}

/// Native programs write `Content-Type` as often as `content-type`.
fn is_named(name: &str, own: &str) -> bool {
    name.eq_ignore_ascii_case(own)
}

fn read<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn escape(text: &str) -> Cow<'_, str> {
    const UNSAFE: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
    utf8_percent_encode(text, UNSAFE).into()
}

fn unescape(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STRICT: Alphabet = Alphabet {
        takes_name: |name| {
            !name.is_empty()
                && name.bytes().all(|b| b.is_ascii_graphic())
                && !name.starts_with("Own-")
        },
        takes_value: |value| value.trim() == value && !value.contains(['\r', '\n']),
    };

    fn decoded(headers: &[(String, String)]) -> Message {
        STRICT.decode(headers.iter().map(|(n, v)| (n.as_str(), v.as_bytes())), Bytes::new())
    }

    fn value() -> impl Strategy<Value = Value> {
        prop_oneof![
            "[ \r\n%aü]{0,4}".prop_map(Value::StringValue),
            any::<Vec<u8>>().prop_map(|bytes| Value::BytesValue(bytes.into())),
            any::<i64>().prop_map(Value::LongValue),
            any::<f32>().prop_map(Value::FloatValue),
            any::<f64>().prop_map(Value::DoubleValue),
        ]
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]
        #[test]
        fn any_names_and_values_come_back(
            id in "[ \n%aü]{0,4}",
            properties in prop::collection::vec(
                ("[ %&=61aü]{0,4}|Own-a|Content-Type|triggerd-types|%61", value()),
                0..8,
            ),
        ) {
            let mut message = Message { id, ..Message::default() };
            for (name, value) in properties {
                message.set_property(&name, value);
            }
            let mut headers = Vec::new();
            STRICT.encode(&message, |name, value| headers.push((name.to_owned(), value.to_owned())));
            for (name, value) in &headers {
                prop_assert!((STRICT.takes_name)(name) && (STRICT.takes_value)(value));
            }
            prop_assert_eq!(decoded(&headers), message);
        }
    }

    #[test]
    fn a_time_that_no_timestamp_holds_stays_text() {
        let message = decoded(&[(TIMES[0].into(), i64::MAX.to_string())]);
        assert!(message.send_time.is_none() && message.text_property(TIMES[0]).is_some());
    }

    #[test]
    fn a_native_header_that_does_not_parse_stays_text() {
        let headers = [("Content-Type", "a/b"), (PRIORITY, "high"), ("n", "x"), (TYPES, "n=int")];
        let message = decoded(&headers.map(|(name, value)| (name.into(), value.into())));
        assert_eq!(message.content_type, "a/b");
        assert_eq!(message.text_property(PRIORITY), Some("high"));
        assert_eq!(message.text_property("n"), Some("x"));
    }
}
