use prost_types::Timestamp;

use super::{
    Destination, MAX_HEADER_BYTES, MAX_SENT_BODY, Message, RESERVED_PREFIX, Scalar, new_message_id,
    time::SECONDS,
};
use crate::{
    error::{Error, Reason, Result, quote},
    proto::{BodyKind, DeliveryMode},
};

const MAX_PROPERTIES: usize = 256;
const MAX_PRIORITY: u32 = 9;

/// Checks a client's message, then gives it an id and a send time if it has none.
pub fn prepare(message: &mut Message, now: Timestamp) -> Result<()> {
    check_sizes(message)?;
    check_headers(message)?;
    for (name, value) in message.properties.as_given() {
        check_property(name, value)
            .map_err(|fault| Error::invalid(&format!("properties[{}]", quote(name)), fault))?;
    }
    if message.id.is_empty() {
        message.id = new_message_id();
    }
    message.send_time.get_or_insert(now);
    Ok(())
}

fn check_sizes(message: &Message) -> Result<()> {
    let exceeded = |field: &str, text: String| Err(Reason::LimitExceeded.because(text).at(field));
    let (body, properties) = (message.body.len(), message.properties.len());
    if body > MAX_SENT_BODY {
        let text = format!("{body} bytes is over the limit of {MAX_SENT_BODY}; use SendStream");
        return exceeded("body", text);
    }
    if properties > MAX_PROPERTIES {
        let text = format!("there are {properties}; give at most {MAX_PROPERTIES}");
        return exceeded("properties", text);
    }
    let headers = message.header_bytes();
    if headers > MAX_HEADER_BYTES {
        let text = format!(
            "headers and properties take {headers} bytes, over the limit of {MAX_HEADER_BYTES}; \
             move data to the body"
        );
        return exceeded("properties", text);
    }
    Ok(())
}

fn check_headers(message: &Message) -> Result<()> {
    if message.priority.is_some_and(|priority| priority > MAX_PRIORITY) {
        return Err(Error::invalid("priority", "give a priority from 0 to 9"));
    }
    if DeliveryMode::try_from(message.delivery_mode).is_err() {
        return Err(Error::invalid("delivery_mode", "give a known delivery mode"));
    }
    if BodyKind::try_from(message.body_kind).is_err() {
        return Err(Error::invalid("body_kind", "give a known kind of body"));
    }
    if !message.reply_to.is_empty() {
        let parsed = message.reply_to.parse::<Destination>();
        parsed.map_err(|error| error.at("reply_to"))?;
    }
    let valid =
        |t: Timestamp| SECONDS.contains(&t.seconds) && (0..1_000_000_000).contains(&t.nanos);
    for (field, time) in [
        ("send_time", message.send_time),
        ("expire_time", message.expire_time),
        ("delivery_time", message.delivery_time),
    ] {
        if !time.is_none_or(valid) {
            return Err(Error::invalid(field, "give a time in the years 1 to 9999"));
        }
    }
    Ok(())
}

fn check_property(name: &str, value: Option<Scalar>) -> Result<(), &'static str> {
    match value {
        _ if name.is_empty() => Err("give the property a name"),
        _ if name.starts_with(RESERVED_PREFIX) => {
            Err("names that start with triggerd_ are the server's; remove or rename it")
        }
        None => Err("give the property a value of one kind"),
        Some(Scalar::Byte(n)) if i8::try_from(n).is_err() => {
            Err("a byte is -128 to 127; use a wider kind")
        }
        Some(Scalar::Short(n)) if i16::try_from(n).is_err() => {
            Err("a short is -32768 to 32767; use a wider kind")
        }
        Some(_) => Ok(()),
    }
}
