//! Changes as the journal holds them: a tag and then fields. Numbers are little-endian, and a
//! field of variable size follows its length as a varint.

use std::sync::Arc;

use bytes::{Buf, BufMut};

use super::{
    disk::{Stored, damaged},
    runs::{Digest, Secret, Stamp},
};
use crate::{
    message::Manifest,
    state::{Change, Kind},
};

const DEFINE: u8 = 1;
const UNDEFINE: u8 = 2;
const TRIGGER: u8 = 3;
const MARK: u8 = 4;
const JOIN: u8 = 5;
const PART: u8 = 6;
const CLOSE_JOIN: u8 = 7;
const FORGET: u8 = 8;

pub enum Operation<'a> {
    Define {
        kind: u8,
        name: &'a str,
        value: Option<&'a [u8]>,
    },
    /// Names the trigger of the edits that follow.
    Trigger(&'a str),
    Edit(Edit<'a>),
}

pub enum Edit<'a> {
    Mark(Digest, Stamp),
    Join {
        key: &'a str,
        expires: Option<i64>,
        join: &'a [u8],
    },
    /// `body` is the id in the part's manifest, or empty.
    Part {
        key: &'a str,
        source: &'a str,
        body: &'a str,
        part: &'a [u8],
    },
    CloseJoin {
        key: &'a str,
    },
    Forget,
}

/// A kind's number on disk.
pub fn kind_code(kind: Kind) -> u8 {
    match kind {
        Kind::Consumer => 1,
        Kind::Trigger => 2,
        Kind::Setting => 3,
    }
}

fn likely_size(change: &Change) -> usize {
    match change {
        Change::Join { key, part, .. } => {
            128 + 2 * key.len() + part.as_ref().map_or(0, prost::Message::encoded_len)
        }
        Change::CloseJoin { key, .. } => 4 + key.len(),
        _ => 32,
    }
}

pub fn encode(changes: &[Change], secret: Secret) -> Vec<u8> {
    let size = 64 + changes.iter().map(likely_size).sum::<usize>();
    let mut out = Encoder { bytes: Vec::with_capacity(size), trigger: None };
    for change in changes {
        match change {
            Change::Define { kind, name, value } => {
                out.bytes
                    .extend([if value.is_some() { DEFINE } else { UNDEFINE }, kind_code(*kind)]);
                out.field(name);
                value.iter().for_each(|value| out.field(value));
            }
            Change::Mark { trigger, key, mark, expires } => {
                out.edit(trigger, MARK);
                let Digest(high, low) = secret.digest(key.as_bytes());
                for number in [high, low, Stamp::new(*mark, *expires).0] {
                    out.bytes.put_u64_le(number);
                }
            }
            Change::Join { trigger, key, join, part } => {
                out.edit(trigger, JOIN);
                out.field(key);
                out.bytes.push(join.expires.is_some().into());
                out.bytes.put_i64_le(join.expires.unwrap_or(0));
                out.message(join);
                if let Some(part) = part {
                    out.edit(trigger, PART);
                    out.field(key);
                    out.field(&part.source);
                    out.field(Manifest::of(&part.message).unwrap_or_default().body);
                    out.message(&**part);
                }
            }
            Change::CloseJoin { trigger, key } => {
                out.edit(trigger, CLOSE_JOIN);
                out.field(key);
            }
            Change::Forget { trigger } => out.edit(trigger, FORGET),
        }
    }
    out.bytes
}

struct Encoder<'a> {
    bytes: Vec<u8>,
    trigger: Option<&'a Arc<str>>,
}

impl<'a> Encoder<'a> {
    fn edit(&mut self, trigger: &'a Arc<str>, tag: u8) {
        if self.trigger.replace(trigger) != Some(trigger) {
            self.bytes.push(TRIGGER);
            self.field(&**trigger);
        }
        self.bytes.push(tag);
    }

    fn field(&mut self, field: impl AsRef<[u8]>) {
        // Neither this nor `message` can fail, since a vector grows.
        let _ = prost::encode_length_delimiter(field.as_ref().len(), &mut self.bytes);
        self.bytes.extend_from_slice(field.as_ref());
    }

    fn message(&mut self, message: &impl prost::Message) {
        let _ = message.encode_length_delimited(&mut self.bytes);
    }
}

pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    pub fn next(&mut self) -> Stored<Option<Operation<'a>>> {
        let Ok(tag) = self.0.try_get_u8() else { return Ok(None) };
        let operation = self.operation(tag);
        operation.map(Some).ok_or_else(|| damaged("the journal holds an unknown operation"))
    }

    fn operation(&mut self, tag: u8) -> Option<Operation<'a>> {
        Some(match tag {
            DEFINE | UNDEFINE => Operation::Define {
                kind: self.0.try_get_u8().ok()?,
                name: self.text()?,
                value: if tag == DEFINE { Some(self.field()?) } else { None },
            },
            TRIGGER => Operation::Trigger(self.text()?),
            _ => Operation::Edit(self.edit(tag)?),
        })
    }

    fn edit(&mut self, tag: u8) -> Option<Edit<'a>> {
        Some(match tag {
            MARK => Edit::Mark(Digest(self.number()?, self.number()?), Stamp(self.number()?)),
            JOIN => Edit::Join {
                key: self.text()?,
                expires: (self.0.try_get_u8().ok()? != 0).then_some(self.number()? as i64),
                join: self.field()?,
            },
            PART => Edit::Part {
                key: self.text()?,
                source: self.text()?,
                body: self.text()?,
                part: self.field()?,
            },
            CLOSE_JOIN => Edit::CloseJoin { key: self.text()? },
            FORGET => Edit::Forget,
            _ => return None,
        })
    }

    fn number(&mut self) -> Option<u64> {
        self.0.try_get_u64_le().ok()
    }

    fn field(&mut self) -> Option<&'a [u8]> {
        let length = prost::decode_length_delimiter(&mut self.0).ok()?;
        self.0.split_off(..length)
    }

    fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.field()?).ok()
    }
}

#[cfg(test)]
mod tests {
    use crate::state::local::layer::Layer;

    /// What a record could hold if its checksum were right.
    #[test]
    fn fuzz_journal_operations() {
        crate::fuzzing::run("operations", 5000, 2 << 20, |bytes| {
            let valid = Layer::new(1).apply(bytes, |_, _| true).is_ok();
            // Commits are joined into one record, so none may depend on where it ends.
            assert!(!valid || Layer::new(1).apply(&bytes.repeat(2), |_, _| true).is_ok());
            valid
        });
    }
}
