//! Map and stream bodies as JSON.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value as Json;

use super::{
    id,
    value::{Item, MAX_VALUES},
};

/// A map's member is two values, and the headers take some too.
const MAX_MEMBERS: usize = MAX_VALUES / 4;

pub fn of(item: &Item) -> Json {
    let real = |n: f64| serde_json::Number::from_f64(n).map_or(n.to_string().into(), Json::Number);
    match item {
        Item::Bool(truth) => (*truth).into(),
        Item::Ulong(n) => (*n).into(),
        // By way of its digits, or 0.1 would become 0.10000000149.
        Item::Float(n) => real(n.to_string().parse().unwrap_or(f64::NAN)),
        Item::Double(n) => real(*n),
        Item::Char(c) => c.to_string().into(),
        Item::Uuid(bytes) => id::uuid(bytes).into(),
        Item::Binary(bytes) => STANDARD.encode(bytes).into(),
        Item::Text(text) | Item::Symbol(text) => (*text).into(),
        Item::List(items) => items.iter().map(of).collect(),
        Item::Map(pairs) => pairs.iter().map(|(key, value)| (name(key), of(value))).collect(),
        Item::Described(parts) => of(&parts[1]),
        other => other.integer().into(),
    }
}

/// A value as text.
pub fn text(item: &Item) -> String {
    match of(item) {
        Json::String(text) => text,
        other => other.to_string(),
    }
}

/// A map's key as text. Keys within a key would double their quotes at each level.
pub fn name(key: &Item) -> String {
    match key {
        Item::List(_) | Item::Map(_) | Item::Described(_) => {
            let mut encoded = Vec::new();
            key.write(&mut encoded);
            STANDARD.encode(encoded)
        }
        simple => text(simple),
    }
}

/// `None` unless JMS can hold it and we can read it back: an object or array of bounded length,
/// with nothing nested and no empty name.
pub fn flat(json: &Json) -> Option<Item<'_>> {
    match json {
        Json::Array(items) if items.len() <= MAX_MEMBERS => {
            items.iter().map(scalar).collect::<Option<_>>().map(Item::List)
        }
        Json::Object(members) if members.len() <= MAX_MEMBERS && !members.contains_key("") => {
            let pairs =
                members.iter().map(|(name, value)| Some((Item::Text(name), scalar(value)?)));
            pairs.collect::<Option<_>>().map(Item::Map)
        }
        _ => None,
    }
}

fn scalar(json: &Json) -> Option<Item<'_>> {
    Some(match json {
        Json::Null => Item::Null,
        Json::Bool(truth) => Item::Bool(*truth),
        Json::String(text) => Item::Text(text),
        Json::Number(n) if n.is_f64() => Item::Double(n.as_f64()?),
        // Java reads an int as a long, but not a long as an int.
        Json::Number(n) => n.as_i64().map(|n| n.try_into().map_or(Item::Long(n), Item::Int))?,
        Json::Array(_) | Json::Object(_) => return None,
    })
}
