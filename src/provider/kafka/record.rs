//! Messages as Kafka records.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use rdkafka::message::{BorrowedMessage, Header, Headers, Message as _, OwnedHeaders};

use super::config::REPLY_TOPIC;
use crate::{
    message::{Message, Value, time},
    panics,
    provider::remote::text::Alphabet,
};

/// Holds a reply's address between the reader of the shared topic and the reply's inbox.
pub const ADDRESS: &str = "triggerd_reply_address";

/// librdkafka reads a header's name up to its first zero.
const ALPHABET: Alphabet =
    Alphabet { takes_name: |name| !name.contains('\0'), takes_value: |_| true };
/// The lengths of a header's name and value.
const HEADER_FRAMING: usize = 6;

pub fn header_bytes(message: &Message) -> usize {
    ALPHABET.size(message, HEADER_FRAMING)
}

pub fn headers(message: &Message) -> Option<OwnedHeaders> {
    let mut headers = Some(OwnedHeaders::new());
    ALPHABET.encode(message, |key, value| {
        headers = headers.take().map(|all| all.insert(Header { key, value: Some(value) }));
    });
    headers
}

pub fn decode(record: &BorrowedMessage<'_>, topic: &str) -> Message {
    let headers = record.headers().into_iter().flat_map(|all| {
        // rdkafka panics on a name that is not UTF-8.
        (0..all.count()).filter_map(|index| panics::contain(|| all.try_get(index)).flatten())
    });
    let headers = headers.map(|header| (header.key, header.value.unwrap_or_default()));
    let body = Bytes::copy_from_slice(record.payload().unwrap_or_default());
    let mut message = ALPHABET.decode(headers, body);
    if let Some(key) = record.key() {
        let key = str::from_utf8(key).map_or_else(|_| STANDARD.encode(key), str::to_owned);
        match topic {
            REPLY_TOPIC => message.set_property(ADDRESS, Value::StringValue(key)),
            _ => message.group_id = key,
        }
    }
    if message.id.is_empty() {
        let millis = record.timestamp().to_millis();
        // The time tells it from a record of an earlier topic of this name.
        let (partition, offset) = (record.partition(), record.offset());
        message.id = format!("{topic}:{partition}:{offset}:{}", millis.unwrap_or(0));
        message.send_time = message.send_time.or(millis.map(time::timestamp));
    }
    message
}
