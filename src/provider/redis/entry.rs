//! Messages as stream entries, and the commands that read them.

use std::{collections::HashSet, fmt, str::FromStr};

use bytes::Bytes;
use percent_encoding::{CONTROLS, percent_encode};
use redis::{Cmd, FromRedisValue, ParsingError, RedisWrite, ToRedisArgs, Value, cmd};

use super::{
    connection::{Connection, garbled, pipeline, read},
    script::Stream,
};
use crate::{error::Result, message::Message, provider::remote::text::Alphabet};

const BODY: &str = "body";
pub const FIELDS: Alphabet = Alphabet { takes_name: |name| name != BODY, takes_value: |_| true };
/// Room for the arguments and bytes of the usual headers, so that a command is allocated once.
const USUAL_HEADERS: (usize, usize) = (16, 256);

/// An entry's position: a time in milliseconds, and a sequence number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u64, u64);

pub struct Entry {
    pub id: Id,
    pub message: Message,
    /// Counts this delivery too.
    pub deliveries: u32,
}

/// Never makes the stream, since it would not be marked as ours.
pub fn add(stream: &Stream, message: &Message) -> Cmd {
    let bytes = stream.key.len() + message.body.len() + USUAL_HEADERS.1;
    let mut command = Cmd::with_capacity(USUAL_HEADERS.0, bytes);
    command.arg("XADD").arg(&stream.key).arg("NOMKSTREAM").arg("*");
    FIELDS.encode(message, |name, value| {
        command.arg(name).arg(value);
    });
    command.arg(BODY).write_arg(&message.body);
    command
}

/// The entries in the answer to an `XREAD` or `XREADGROUP` of one stream.
pub fn unpack(stream: &Stream, answer: Value) -> Result<Vec<Entry>> {
    let Some(only) = items(answer)?.pop() else { return Ok(Vec::new()) };
    let entries = items(items(only)?.pop().ok_or_else(garbled)?)?;
    entries.into_iter().map(|entry| decode(stream, entry)).collect()
}

pub async fn read_after(
    connection: &Connection,
    stream: &Stream,
    after: Id,
    count: usize,
) -> Result<Vec<Entry>> {
    let read =
        cmd("XREAD").arg("COUNT").arg(count).arg("STREAMS").arg(&stream.key).arg(after).take();
    unpack(stream, connection.ask(read).await?)
}

/// Reads entries by id, gives each its count of deliveries, and leaves out the deleted ones.
pub async fn read_again(
    connection: &Connection,
    stream: &Stream,
    wanted: &[(Id, u32)],
) -> Result<Vec<Entry>> {
    let reads = wanted.iter().map(|(id, _)| cmd("XRANGE").arg(&stream.key).arg(id).arg(id).take());
    let answers = connection.run(pipeline(reads));
    let mut entries = Vec::new();
    for (answer, &(_, deliveries)) in answers.await?.into_iter().zip(wanted) {
        if let Some(entry) = items(answer)?.pop() {
            entries.push(Entry { deliveries, ..decode(stream, entry)? });
        }
    }
    Ok(entries)
}

fn items(list: Value) -> Result<Vec<Value>> {
    match list {
        Value::Array(items) => Ok(items),
        Value::Nil => Ok(Vec::new()),
        _ => Err(garbled()),
    }
}

fn decode(stream: &Stream, entry: Value) -> Result<Entry> {
    let [id, fields] = items(entry)?.try_into().map_err(|_| garbled())?;
    let (id, mut fields): (Id, _) = (read(id)?, items(fields)?.into_iter());
    let (mut body, mut headers) = (None, Vec::with_capacity(fields.len() / 2));
    while let (Some(name), Some(value)) = (fields.next(), fields.next()) {
        let (Value::BulkString(name), Value::BulkString(value)) = (name, value) else {
            return Err(garbled());
        };
        match String::from_utf8(name) {
            Ok(name) if name == BODY && body.is_none() => body = Some(Bytes::from(value)),
            Ok(name) => headers.push((name, value)),
            Err(name) => headers.push((percent_encode(name.as_bytes(), CONTROLS).collect(), value)),
        }
    }
    number_repeats(&mut headers);
    let headers = headers.iter().map(|(name, value)| (name.as_str(), value.as_slice()));
    let mut message = FIELDS.decode(headers, body.unwrap_or_default());
    if message.id.is_empty() {
        message.id = format!("{}/{id}", stream.key);
    }
    Ok(Entry { id, message, deliveries: 1 })
}

/// An entry may have a field twice, and a message may not. The repeat gains its place, as `a.3`.
fn number_repeats(headers: &mut [(String, Vec<u8>)]) {
    let repeats = |place: usize| headers[..place].iter().any(|(name, _)| *name == headers[place].0);
    if headers.len() <= USUAL_HEADERS.0 && !(0..headers.len()).any(repeats) {
        return;
    }
    let mut seen = HashSet::new();
    for (place, (name, _)) in (1..).zip(headers) {
        while !seen.insert(name.clone()) {
            *name = format!("{name}.{place}");
        }
    }
}

impl Id {
    pub fn successor(self) -> Self {
        Self(self.0, self.1.saturating_add(1))
    }
}

impl FromStr for Id {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (time, sequence) = text.split_once('-').ok_or(())?;
        Ok(Self(time.parse().map_err(drop)?, sequence.parse().map_err(drop)?))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.0, self.1)
    }
}

impl ToRedisArgs for Id {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        out.write_arg_fmt(self);
    }
}

impl FromRedisValue for Id {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        String::from_redis_value(value)?.parse().map_err(|()| "not an entry's id".into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::message::Destination;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]
        #[test]
        fn no_field_of_an_entry_is_lost(
            id in any::<(u64, u64)>().prop_map(|(time, sequence)| Id(time, sequence)),
            names in prop::collection::vec(r"body|a?(\.[1-4]){0,2}", 1..24),
        ) {
            let text = |text: &str| Value::BulkString(text.into());
            let fields = names.iter().flat_map(|name| [text(name), text("x")]).collect();
            let entry = Value::Array(vec![text(&id.to_string()), Value::Array(fields)]);
            let entry = decode(&Stream::of(&Destination::queue("jobs")), entry).unwrap();
            prop_assert_eq!(entry.id, id);
            prop_assert_eq!(entry.message.properties.len() + entry.message.body.len(), names.len());
        }
    }
}
