//! A JSON document as one flat vector, which takes two allocations and 16 bytes a value.

use std::{fmt, iter};

use rustc_hash::FxHashSet;
use serde::de::{
    self, DeserializeSeed, Deserializer as _, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

use super::value::Value;

/// Values and keys together. Only a body with less than three bytes to each can exceed it.
const MAX_TOKENS: usize = 1 << 20;
/// The bytes of the fields that a filter names.
const USUALLY_PICKED: usize = 128;

/// The fields to keep of a document that is an object. Only the syntax of the others is checked.
#[derive(Debug)]
pub enum Fields {
    All,
    Only(FxHashSet<String>),
}

#[derive(Debug)]
pub struct Json {
    /// In document order. An object's keys and values alternate.
    tokens: Vec<Token>,
    /// The strings and keys, unescaped, one after another.
    strings: String,
}

#[derive(Clone, Copy, Debug)]
enum Token {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    String { start: u32, end: u32 },
    Array(Container),
    Object(Container),
}

/// The tokens within an array or an object.
#[derive(Clone, Copy, Debug)]
pub struct Container {
    start: u32,
    end: u32,
    size: u32,
}

impl Container {
    pub fn size(self) -> usize {
        self.size as usize
    }
}

impl Json {
    /// `text` is at most an inline body, so its offsets fit 32 bits. serde_json limits the depth.
    pub fn parse(text: &str, fields: &Fields) -> serde_json::Result<Self> {
        let kept = if matches!(fields, Fields::All) { text.len() } else { USUALLY_PICKED };
        let tokens = Vec::with_capacity((kept / 8).next_power_of_two());
        let mut json = Self { tokens, strings: String::with_capacity(kept) };
        let mut parser = serde_json::Deserializer::from_str(text);
        match fields {
            Fields::Only(names) if text.trim_start().starts_with('{') => {
                parser.deserialize_map(Picking { json: &mut json, names })?;
            }
            _ => (&mut json).deserialize(&mut parser)?,
        }
        parser.end().map(|()| json)
    }

    pub fn root(&self) -> Value<'_> {
        self.value(0)
    }

    pub fn children(&self, container: Container) -> impl Iterator<Item = Value<'_>> {
        let mut next = container.start;
        iter::from_fn(move || {
            let at = Some(next).filter(|&at| at < container.end)?;
            next = self.after(at);
            Some(self.value(at))
        })
    }

    /// Of keys that repeat, the last counts, as in most parsers.
    pub fn field(&self, object: Container, name: &str) -> Option<Value<'_>> {
        let (mut key, mut found) = (object.start, None);
        while key < object.end {
            if let Token::String { start, end } = self.tokens[key as usize]
                && self.strings.as_bytes()[start as usize..end as usize] == *name.as_bytes()
            {
                found = Some(key + 1);
            }
            key = self.after(key + 1);
        }
        found.map(|at| self.value(at))
    }

    fn after(&self, at: u32) -> u32 {
        match self.tokens[at as usize] {
            Token::Array(container) | Token::Object(container) => container.end,
            _ => at + 1,
        }
    }

    fn value(&self, at: u32) -> Value<'_> {
        match self.tokens[at as usize] {
            Token::Null => Value::Null,
            Token::Bool(truth) => Value::Bool(truth),
            Token::Int(n) => Value::Int(n),
            Token::Uint(n) => Value::Uint(n),
            Token::Double(n) => Value::Double(n),
            Token::String { start, end } => self.strings[start as usize..end as usize].into(),
            Token::Array(array) => Value::Array(self, array),
            Token::Object(object) => Value::Object(self, object),
        }
    }

    fn push<E: de::Error>(&mut self, token: Token) -> Result<(), E> {
        if self.tokens.len() == MAX_TOKENS {
            return Err(E::custom(format_args!("more than {MAX_TOKENS} values and keys")));
        }
        self.tokens.push(token);
        Ok(())
    }

    /// Adds a container, whose members `member` adds until it returns false.
    fn nest<E: de::Error>(
        &mut self,
        token: fn(Container) -> Token,
        mut member: impl FnMut(&mut Self) -> Result<bool, E>,
    ) -> Result<(), E> {
        let (at, mut size) = (self.tokens.len(), 0);
        self.push(Token::Null)?;
        while member(self)? {
            size += 1;
        }
        let (start, end) = (at as u32 + 1, self.tokens.len() as u32);
        self.tokens[at] = token(Container { start, end, size });
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Json {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Json {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.push(Token::Null)
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<(), E> {
        self.push(Token::Bool(truth))
    }

    fn visit_i64<E: de::Error>(self, n: i64) -> Result<(), E> {
        self.push(Token::Int(n))
    }

    fn visit_u64<E: de::Error>(self, n: u64) -> Result<(), E> {
        self.push(n.try_into().map_or(Token::Uint(n), Token::Int))
    }

    fn visit_f64<E: de::Error>(self, n: f64) -> Result<(), E> {
        self.push(Token::Double(n))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        let start = self.strings.len() as u32;
        self.strings.push_str(text);
        self.push(Token::String { start, end: self.strings.len() as u32 })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.nest(Token::Array, |json| Ok(items.next_element_seed(json)?.is_some()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.nest(Token::Object, |json| match entries.next_key_seed(&mut *json)? {
            Some(()) => entries.next_value_seed(json).map(|()| true),
            None => Ok(false),
        })
    }
}

/// Reads the outermost object.
struct Picking<'a> {
    json: &'a mut Json,
    names: &'a FxHashSet<String>,
}

impl<'de> Visitor<'de> for Picking<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.json.nest(Token::Object, |json| {
            let before = json.strings.len();
            while entries.next_key_seed(&mut *json)?.is_some() {
                if self.names.contains(&json.strings[before..]) {
                    return entries.next_value_seed(json).map(|()| true);
                }
                json.tokens.pop();
                json.strings.truncate(before);
                entries.next_value::<IgnoredAny>()?;
            }
            Ok(false)
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value as Tree;

    use super::*;

    fn tree(value: Value) -> Tree {
        match value {
            Value::Null => Tree::Null,
            Value::Bool(truth) => truth.into(),
            Value::Int(n) => n.into(),
            Value::Uint(n) => n.into(),
            Value::Double(n) => n.into(),
            Value::Array(json, array) => {
                assert_eq!(json.children(array).count(), array.size());
                json.children(array).map(tree).collect()
            }
            Value::Object(json, object) => {
                let keys = json.children(object).step_by(2).map(tree);
                let keys = keys.map(|key| key.as_str().unwrap().to_owned());
                keys.map(|key| (key.clone(), tree(json.field(object, &key).unwrap()))).collect()
            }
            Value::String(text) => (&*text).into(),
            _ => unreachable!("JSON has no other type"),
        }
    }

    #[test]
    fn fuzz_json() {
        crate::fuzzing::run("json", 5000, 2 << 20, |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let parse = |fields| Json::parse(&text, &fields).ok().map(|json| tree(json.root()));
            let mut expected = serde_json::from_str::<Tree>(&text).ok();
            assert_eq!(parse(Fields::All), expected);
            if let Some(Tree::Object(object)) = &mut expected {
                let names: FxHashSet<_> = object.keys().step_by(2).cloned().collect();
                object.retain(|name, _| names.contains(name));
                assert_eq!(parse(Fields::Only(names)), expected);
            }
            expected.is_some()
        });
    }
}
