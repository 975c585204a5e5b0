//! Messages as NATS carries them.

use std::{borrow::Cow, collections::BTreeMap};

use async_nats::HeaderMap;
use bytes::Bytes;

use super::subject;
use crate::{
    error::{Reason, Result},
    message::{DUPLICATE_ID, Destination, Message, time},
    provider::remote::text::Alphabet,
};

const VERSION: &str = "NATS/1.0";
const BLOCK_FRAMING: usize = VERSION.len() + "\r\n\r\n".len();
const LINE_FRAMING: usize = ": \r\n".len();
/// The server acts on headers that start with this.
const CONTROL: &str = "Nats-";
const NATIVE_ID: &str = "Nats-Msg-Id";
const REPLY_TO: &str = "reply-to";
/// Between the values of a header that a message has more than once, as in HTTP.
const SEPARATOR: &[u8] = b", ";
/// What a stream stores at most.
const MAX_HEADER_BYTES: usize = u16::MAX as usize;

const ALPHABET: Alphabet = Alphabet {
    takes_name: |name| {
        let control = name.get(..CONTROL.len()).is_some_and(|s| s.eq_ignore_ascii_case(CONTROL));
        is_name(name) && !control
    },
    takes_value: |value| value.trim().len() == value.len() && !value.contains(['\r', '\n']),
};

/// Where and when a stream stored a message.
pub struct Position<'a> {
    pub stream: &'a str,
    pub sequence: u64,
    pub millis: i64,
}

pub fn header_bytes(message: &Message) -> usize {
    BLOCK_FRAMING + ALPHABET.size(message, LINE_FRAMING)
}

/// Headers and payloads, or a refusal of them all. A message's id is not its `Nats-Msg-Id`: ids
/// may repeat, and the server would confirm the second message and drop it.
pub fn encode(messages: Vec<Message>, max_payload: usize) -> Result<Vec<(HeaderMap, Bytes)>> {
    let encode = |message: Message| {
        let (mut headers, mut size) = (HeaderMap::new(), BLOCK_FRAMING);
        ALPHABET.encode(&message, |name, value| {
            let value =
                if name == REPLY_TO { native_address(&message, value) } else { value.into() };
            let name = if name == DUPLICATE_ID { NATIVE_ID } else { name };
            size += name.len() + value.len() + LINE_FRAMING;
            headers.insert(name, &*value);
        });
        let total = size + message.body.len();
        if size > MAX_HEADER_BYTES {
            let text = format!("they take {size} bytes on NATS, over its {MAX_HEADER_BYTES}");
            Err(Reason::LimitExceeded.because(text).at("properties"))
        } else if total > max_payload {
            Err(Reason::LimitExceeded.because(format!(
                "a message of {total} bytes is over the server's max_payload; set \
                 max_message_size on the connection to {max_payload}"
            )))
        } else {
            Ok((headers, message.body))
        }
    };
    messages.into_iter().map(encode).collect()
}

/// A reply topic is shown as its subject, so that a native responder can publish to it.
fn native_address<'a>(message: &Message, header: &'a str) -> Cow<'a, str> {
    match message.reply_to.parse::<Destination>() {
        Ok(topic) if subject::is_passing(&topic) => subject::of(&topic).into(),
        _ => header.into(),
    }
}

pub fn decode(headers: Option<&HeaderMap>, body: Bytes, at: Option<Position>) -> Message {
    let headers = headers.into_iter().flat_map(HeaderMap::iter).map(|(name, values)| {
        let value = match values.as_slice() {
            [only] => Cow::Borrowed(only.as_str().as_bytes()),
            all => Vec::from_iter(all.iter().map(|v| v.as_str().as_bytes())).join(SEPARATOR).into(),
        };
        (AsRef::<str>::as_ref(name), value)
    });
    let headers = Vec::from_iter(headers);
    complete(ALPHABET.decode(headers.iter().map(|(name, value)| (*name, &**value)), body), at)
}

/// Reads a header block as a stream stored it, whatever its bytes.
pub fn decode_raw(block: &[u8], body: Bytes, at: Position) -> Message {
    let mut headers = BTreeMap::<_, Vec<u8>>::new();
    let mut lines = block.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).peekable();
    lines.next_if(|first| first.starts_with(VERSION.as_bytes()));
    for line in lines.filter(|line| !line.is_empty()) {
        let mut parts = line.splitn(2, |&byte| byte == b':').map(<[u8]>::trim_ascii);
        let name = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let value = parts.next().unwrap_or_default();
        let append = |all: &mut Vec<u8>| all.extend([SEPARATOR, value].concat());
        headers.entry(name).and_modify(append).or_insert_with(|| value.to_vec());
    }
    let headers = headers.iter().map(|(name, value)| (&**name, value.as_slice()));
    complete(ALPHABET.decode(headers, body), Some(at))
}

/// Whether the library is sure to parse a header block. On one that it cannot, it disconnects.
pub fn is_readable(block: &[u8]) -> bool {
    let Ok(mut lines) = str::from_utf8(block).map(str::lines) else { return false };
    let is_header = |line: &str| line.split_once(':').is_some_and(|(name, _)| is_name(name));
    lines.next().is_none_or(|first| first == VERSION)
        && lines.all(|line| line.is_empty() || is_header(line))
}

fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic() && byte != b':')
}

/// Fills in what a native program leaves out.
fn complete(mut message: Message, at: Option<Position>) -> Message {
    if !message.reply_to.is_empty()
        && let Some(topic) = subject::destination(&message.reply_to, true)
        && subject::is_passing(&topic)
    {
        message.reply_to = topic.to_string();
    }
    if message.id.is_empty() {
        message.id = message.text_property(NATIVE_ID).unwrap_or_default().to_owned();
        let Some(Position { stream, sequence, millis }) = at else { return message };
        if message.id.is_empty() {
            // With the time, since a stream that is created again counts from 1.
            message.id = format!("{stream}-{sequence}-{millis}");
        }
        message.send_time.get_or_insert(time::timestamp(millis));
    }
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_may_be_named_like_the_first_line() {
        let at = Position { stream: "s", sequence: 1, millis: 1 };
        let message = decode_raw(b"NATS/1.0\r\nNATS/1.0-x: kept\r\n", Bytes::new(), at);
        assert_eq!(message.text_property("NATS/1.0-x"), Some("kept"));
    }

    /// Kafka and Redis share all of this but the alphabet.
    #[test]
    fn fuzz_text_headers() {
        let read = |block: &[u8]| {
            decode_raw(block, Bytes::new(), Position { stream: "s", sequence: 1, millis: 1 })
        };
        crate::fuzzing::run("headers", 3000, 1 << 20, |bytes| {
            let foreign = read(bytes);
            crate::fuzzing::assert_times_are_valid(&foreign);
            let mut block = format!("{VERSION}\r\n");
            ALPHABET.encode(&foreign, |name, value| block += &format!("{name}: {value}\r\n"));
            assert!(is_readable(block.as_bytes()));
            assert_eq!(block.len() + 2, header_bytes(&foreign));
            assert_eq!(format!("{:?}", read(block.as_bytes())), format!("{foreign:?}"));
            is_readable(bytes)
        });
    }
}
