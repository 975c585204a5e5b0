//! A message's properties, kept as they are on the wire.
//!
//! Most pass through unread, and a map would cost allocations for each at every step. Entries are
//! in order of name and no name repeats, so the order that they came in leaves no trace.

use std::{collections::BTreeMap, fmt, iter, mem, ops::Range};

use bytes::{Buf, BufMut};
use prost::{
    DecodeError, Message as _,
    encoding::{self, DecodeContext, WireType, encode_varint, encoded_len_varint},
};

use super::{
    Value,
    scalar::{Scalar, split_delimited},
};
use crate::proto::PropertyValue;

/// The keys of an entry in a message, and of its two fields.
const ENTRY: u8 = 11 << 3 | 2;
const NAME: u8 = 1 << 3 | 2;
const VALUE: u8 = 2 << 3 | 2;
/// Inserting into a row takes time in step with both of these.
const ROW_ENTRIES: usize = 64;
const ROW_BYTES: usize = 4 << 10;
const FIRST_CAPACITY: usize = 128;
/// The server looks in every message for a manifest and a trace context, and seldom finds them.
const OWN_START: &[u8] = b"tr";

#[derive(Clone, Default)]
pub struct Properties(Form);

#[derive(Clone)]
enum Form {
    /// `last` is the offset of the entry that was put last. The next one mostly follows it.
    Row {
        entries: Vec<u8>,
        count: u16,
        last: u16,
        /// Whether any name has started with [`OWN_START`].
        may_have_own: bool,
    },
    Tree(BTreeMap<Box<[u8]>, Vec<u8>>),
}

/// An entry in any of the ways that protobuf allows.
#[derive(Clone, PartialEq, prost::Message)]
struct Irregular {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, required, tag = "2")]
    value: PropertyValue,
}

struct Entry<'a> {
    name: &'a [u8],
    value: &'a [u8],
    /// With its key and length.
    whole: &'a [u8],
}

impl Default for Form {
    fn default() -> Self {
        Self::Row { entries: Vec::new(), count: 0, last: 0, may_have_own: false }
    }
}

impl Properties {
    pub fn len(&self) -> usize {
        match &self.0 {
            Form::Row { count, .. } => usize::from(*count),
            Form::Tree(entries) => entries.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, name: &str) -> Option<Scalar<'_>> {
        let name = name.as_bytes();
        let entry = match &self.0 {
            Form::Row { may_have_own: false, .. } if name.starts_with(OWN_START) => None,
            Form::Row { entries, .. } => split(entries).find(|entry| entry.name == name),
            Form::Tree(entries) => split(entries.get(name)?).next(),
        };
        Scalar::decode(entry?.value)
    }

    /// In order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Scalar<'_>)> {
        self.as_given().filter_map(|(name, value)| Some((name, value?)))
    }

    /// Also those that were given no value.
    pub(super) fn as_given(&self) -> impl Iterator<Item = (&str, Option<Scalar<'_>>)> {
        let entries = self.pieces().flat_map(split);
        entries.filter_map(|it| Some((str::from_utf8(it.name).ok()?, Scalar::decode(it.value))))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.pieces().flat_map(split).filter_map(|entry| str::from_utf8(entry.name).ok())
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.put_encoded(name, &PropertyValue { kind: Some(value) });
    }

    pub fn remove(&mut self, name: &str) {
        match &mut self.0 {
            Form::Row { entries, count, last, .. } => {
                let place = place_of(entries, 0, name.as_bytes());
                if !place.is_empty() {
                    entries.drain(place);
                    (*count, *last) = (*count - 1, 0);
                }
            }
            Form::Tree(entries) => drop(entries.remove(name.as_bytes())),
        }
    }

    pub fn take(&mut self, name: &str) -> Option<Value> {
        let value = self.get(name)?.into();
        self.remove(name);
        Some(value)
    }

    pub fn remove_starting_with(&mut self, prefix: &str) {
        let picked = self.names().filter(|name| name.starts_with(prefix)).map(str::to_owned);
        picked.collect::<Vec<_>>().iter().for_each(|name| self.remove(name));
    }

    pub(super) fn encoded_len(&self) -> usize {
        match &self.0 {
            Form::Row { entries, .. } => entries.len(),
            Form::Tree(entries) => entries.values().map(Vec::len).sum(),
        }
    }

    pub(super) fn encode(&self, out: &mut impl BufMut) {
        if !self.is_empty() {
            self.pieces().for_each(|piece| out.put_slice(piece));
        }
    }

    /// Reads one entry, whose key has been read.
    pub(super) fn merge(
        &mut self,
        wire_type: WireType,
        input: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        if wire_type == WireType::LengthDelimited
            && let Some((content, rest)) = split_delimited(input.chunk())
            && let Some((name, value)) = fields(content)
            && (name.is_ascii() || str::from_utf8(name).is_ok())
            && Scalar::decode(value).is_some()
        {
            let length = input.chunk().len() - rest.len();
            self.put(name, content.len(), |out| out.extend_from_slice(content));
            input.advance(length);
            return Ok(());
        }
        let mut entry = Irregular::default();
        encoding::message::merge(wire_type, &mut entry, input, context)?;
        self.put_encoded(&entry.name, &entry.value);
        Ok(())
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let (row, tree) = match &self.0 {
            Form::Row { entries, .. } => (Some(entries), None),
            Form::Tree(entries) => (None, Some(entries.values())),
        };
        row.into_iter().chain(tree.into_iter().flatten()).map(Vec::as_slice)
    }

    fn put_encoded(&mut self, name: &str, value: &PropertyValue) {
        let length = field_len(name.len()) + field_len(value.encoded_len());
        self.put(name.as_bytes(), length, |out| {
            begin_field(NAME, name.len(), out);
            out.extend_from_slice(name.as_bytes());
            begin_field(VALUE, value.encoded_len(), out);
            value.encode_raw(out);
        });
    }

    /// Adds or replaces an entry, whose `length` bytes of content `write` appends.
    fn put(&mut self, name: &[u8], length: usize, write: impl FnOnce(&mut Vec<u8>)) {
        let size = field_len(length);
        if let Form::Row { entries, count, .. } = &self.0
            && (usize::from(*count) == ROW_ENTRIES || entries.len() + size > ROW_BYTES)
        {
            let tree = split(entries).map(|entry| (entry.name.into(), entry.whole.to_vec()));
            self.0 = Form::Tree(tree.collect());
        }
        let append = |out: &mut Vec<u8>| {
            begin_field(ENTRY, length, out);
            write(out);
        };
        match &mut self.0 {
            Form::Row { entries, count, last, may_have_own } => {
                *may_have_own |= name.starts_with(OWN_START);
                let mut place = place_of(entries, usize::from(*last), name);
                if place.start <= usize::from(*last) {
                    place = place_of(entries, 0, name);
                }
                *count += u16::from(place.is_empty());
                entries.drain(place.clone());
                entries.reserve(size.max(FIRST_CAPACITY.saturating_sub(entries.len())));
                append(entries);
                entries[place.start..].rotate_right(size);
                *last = place.start as u16;
            }
            Form::Tree(entries) => {
                let mut entry = Vec::with_capacity(size);
                append(&mut entry);
                entries.insert(name.into(), entry);
            }
        }
    }
}

/// Where the entry of this name is or belongs, among those from the offset `from` on.
fn place_of(entries: &[u8], mut from: usize, name: &[u8]) -> Range<usize> {
    for entry in split(&entries[from..]) {
        if entry.name >= name {
            return from..from + if entry.name == name { entry.whole.len() } else { 0 };
        }
        from += entry.whole.len();
    }
    from..from
}

fn split(mut entries: &[u8]) -> impl Iterator<Item = Entry<'_>> {
    iter::from_fn(move || {
        let (content, rest) = split_delimited(entries.get(1..)?)?;
        let (name, value) = fields(content)?;
        let all = mem::replace(&mut entries, rest);
        Some(Entry { name, value, whole: &all[..all.len() - rest.len()] })
    })
}

/// The name and the encoded value of an entry that has just these, in this order.
fn fields(content: &[u8]) -> Option<(&[u8], &[u8])> {
    let (name, rest) = split_delimited(content.strip_prefix(&[NAME])?)?;
    let (value, rest) = split_delimited(rest.strip_prefix(&[VALUE])?)?;
    rest.is_empty().then_some((name, value))
}

fn field_len(length: usize) -> usize {
    1 + encoded_len_varint(length as u64) + length
}

fn begin_field(key: u8, length: usize, out: &mut Vec<u8>) {
    out.push(key);
    encode_varint(length as u64, out);
}

impl PartialEq for Properties {
    fn eq(&self, other: &Self) -> bool {
        self.as_given().eq(other.as_given())
    }
}

impl fmt::Debug for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.as_given()).finish()
    }
}

impl<N: AsRef<str>> FromIterator<(N, Value)> for Properties {
    fn from_iter<I: IntoIterator<Item = (N, Value)>>(all: I) -> Self {
        let mut properties = Self::default();
        all.into_iter().for_each(|(name, value)| properties.set(name.as_ref(), value));
        properties
    }
}
