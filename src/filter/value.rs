//! Values, and the budget that pays for working on them.

use std::{borrow::Cow, cmp::Ordering, sync::Arc};

use chrono::{DateTime, FixedOffset, TimeDelta};

use super::json::{Container, Json};
use crate::message::{Message, Scalar};

pub const MAX_STEPS: usize = 4_000_000;
/// So an evaluation allocates at most 16 MB.
const ALLOCATED_BYTES_A_STEP: usize = 4;
const SCANNED_BYTES_A_STEP: usize = 16;

/// Why an expression has no value, from the mildest to the gravest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stop<'a> {
    /// An absent field, unlike types or impossible arithmetic.
    Undefined,
    Unreadable(&'a str),
    Exhausted,
}

pub type Outcome<'a, T = Value<'a>> = Result<T, Stop<'a>>;

#[derive(Default)]
pub struct Budget {
    spent: usize,
}

impl Budget {
    pub fn spend(&mut self, steps: usize) -> Outcome<'static, ()> {
        self.spent += steps;
        if self.spent > MAX_STEPS { Err(Stop::Exhausted) } else { Ok(()) }
    }

    pub fn scan(&mut self, bytes: usize) -> Outcome<'static, ()> {
        self.spend(1 + bytes / SCANNED_BYTES_A_STEP)
    }

    pub fn allocate(&mut self, bytes: usize) -> Outcome<'static, ()> {
        self.spend(1 + bytes / ALLOCATED_BYTES_A_STEP)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Null,
    Bool,
    Int,
    Uint,
    Double,
    String,
    Bytes,
    Timestamp,
    Duration,
    List,
    Map,
    /// The type of a type.
    Kind,
}

impl Type {
    /// By its name in CEL.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "null_type" => Self::Null,
            "bool" => Self::Bool,
            "int" => Self::Int,
            "uint" => Self::Uint,
            "double" => Self::Double,
            "string" => Self::String,
            "bytes" => Self::Bytes,
            "list" => Self::List,
            "map" => Self::Map,
            _ => return None,
        })
    }

    /// Whether values of the two types can be told equal or unequal.
    pub fn is_like(self, other: Self) -> bool {
        let is_number = |kind| matches!(kind, Self::Int | Self::Uint | Self::Double);
        self == other || [self, other].contains(&Self::Null) || is_number(self) && is_number(other)
    }
}

#[derive(Clone, Debug)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Uint(u64),
    Double(f64),
    String(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    Timestamp(DateTime<FixedOffset>),
    Duration(TimeDelta),
    Type(Type),
    List(Arc<Vec<Value<'a>>>),
    Map(Arc<Vec<[Value<'a>; 2]>>),
    Array(&'a Json, Container),
    Object(&'a Json, Container),
    Properties(&'a Message),
}

impl<'a> From<&'a str> for Value<'a> {
    fn from(text: &'a str) -> Self {
        Self::String(text.into())
    }
}

impl<'a> From<Scalar<'a>> for Value<'a> {
    fn from(property: Scalar<'a>) -> Self {
        match property {
            Scalar::Text(text) => text.into(),
            Scalar::Bool(truth) => Self::Bool(truth),
            Scalar::Int(n) | Scalar::Byte(n) | Scalar::Short(n) => Self::Int(n.into()),
            Scalar::Long(n) => Self::Int(n),
            Scalar::Double(n) => Self::Double(n),
            // By way of its digits, so that a float of 0.1 equals the literal 0.1.
            Scalar::Float(n) => Self::Double(n.to_string().parse().unwrap_or(f64::NAN)),
            Scalar::Bytes(bytes) => Self::Bytes(Cow::Borrowed(bytes)),
        }
    }
}

impl<'a> Value<'a> {
    pub fn kind(&self) -> Type {
        match self {
            Self::Null => Type::Null,
            Self::Bool(_) => Type::Bool,
            Self::Int(_) => Type::Int,
            Self::Uint(_) => Type::Uint,
            Self::Double(_) => Type::Double,
            Self::String(_) => Type::String,
            Self::Bytes(_) => Type::Bytes,
            Self::Timestamp(_) => Type::Timestamp,
            Self::Duration(_) => Type::Duration,
            Self::Type(_) => Type::Kind,
            Self::List(_) | Self::Array(..) => Type::List,
            Self::Map(_) | Self::Object(..) | Self::Properties(_) => Type::Map,
        }
    }

    /// A copy that shares this one's text.
    pub fn borrowed(&self) -> Value<'_> {
        match self {
            Self::String(text) => Value::String(Cow::Borrowed(text)),
            Self::Bytes(bytes) => Value::Bytes(Cow::Borrowed(bytes)),
            other => other.clone(),
        }
    }

    /// A copy, paid for.
    pub fn copy(&self, budget: &mut Budget) -> Outcome<'a> {
        if matches!(self, Self::String(Cow::Owned(_)) | Self::Bytes(Cow::Owned(_))) {
            budget.allocate(self.byte_length())?;
        }
        Ok(self.clone())
    }

    /// Zero for all but strings and bytes.
    pub fn byte_length(&self) -> usize {
        match self {
            Self::String(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            _ => 0,
        }
    }

    pub fn text(&self) -> Outcome<'a, &str> {
        if let Self::String(text) = self { Ok(text) } else { Err(Stop::Undefined) }
    }

    pub fn integer(&self) -> Option<i128> {
        match *self {
            Self::Int(n) => Some(n.into()),
            Self::Uint(n) => Some(n.into()),
            _ => None,
        }
    }

    pub fn double(&self) -> Option<f64> {
        if let Self::Double(n) = self { Some(*n) } else { self.integer().map(|n| n as f64) }
    }

    pub fn size(&self) -> Outcome<'a, usize> {
        Ok(match self {
            Self::String(text) => text.chars().count(),
            Self::Bytes(bytes) => bytes.len(),
            Self::List(items) => items.len(),
            Self::Map(entries) => entries.len(),
            Self::Array(_, container) | Self::Object(_, container) => container.size(),
            Self::Properties(message) => message.properties.len(),
            _ => return Err(Stop::Undefined),
        })
    }

    /// A list's items, or a map's keys.
    pub fn items(&self) -> Outcome<'a, Box<dyn Iterator<Item = Value<'a>> + '_>> {
        Ok(match self {
            Self::List(items) => Box::new(items.iter().cloned()),
            Self::Map(entries) => Box::new(entries.iter().map(|[key, _]| key.clone())),
            Self::Array(json, array) => Box::new(json.children(*array)),
            Self::Object(json, object) => Box::new(json.children(*object).step_by(2)),
            Self::Properties(message) => Box::new(message.properties.names().map(Self::from)),
            _ => return Err(Stop::Undefined),
        })
    }

    /// The item at an index, or the value of a key.
    pub fn get(&self, key: &Self, budget: &mut Budget) -> Outcome<'a, Option<Self>> {
        let index = || {
            let whole = key.double().filter(|index| *index >= 0.0 && index.fract() == 0.0);
            whole.map(|index| index as usize).ok_or(Stop::Undefined)
        };
        match self {
            Self::List(items) => items.get(index()?).map(|item| item.copy(budget)).transpose(),
            Self::Array(json, array) => {
                budget.spend(index()?.min(array.size()))?;
                Ok(json.children(*array).nth(index()?))
            }
            Self::Map(entries) => {
                for [candidate, value] in entries.iter() {
                    if candidate.equals(key, budget)? {
                        return value.copy(budget).map(Some);
                    }
                }
                Ok(None)
            }
            Self::Object(json, object) => {
                budget.scan(object.size().saturating_mul(4 + key.byte_length() / 8))?;
                Ok(json.field(*object, key.text()?))
            }
            Self::Properties(message) => {
                let found = message.property(key.text()?);
                // Each reading checks that a text is UTF-8.
                if let Some(Scalar::Text(text)) = found {
                    budget.scan(text.len())?;
                }
                Ok(found.map(Self::from))
            }
            _ => Err(Stop::Undefined),
        }
    }

    /// Absent for a NaN.
    pub fn compare(&self, other: &Self) -> Outcome<'a, Option<Ordering>> {
        Ok(Some(match (self, other) {
            (Self::Bool(a), Self::Bool(b)) => a.cmp(b),
            (Self::String(a), Self::String(b)) => a.cmp(b),
            (Self::Bytes(a), Self::Bytes(b)) => a.cmp(b),
            (Self::Timestamp(a), Self::Timestamp(b)) => a.cmp(b),
            (Self::Duration(a), Self::Duration(b)) => a.cmp(b),
            _ => match self.integer().zip(other.integer()) {
                Some((a, b)) => a.cmp(&b),
                None => {
                    let (a, b) = self.double().zip(other.double()).ok_or(Stop::Undefined)?;
                    return Ok(a.partial_cmp(&b));
                }
            },
        }))
    }

    /// Values of unlike types are unequal.
    pub fn equals(&self, other: &Self, budget: &mut Budget) -> Outcome<'a, bool> {
        budget.scan(self.byte_length().min(other.byte_length()))?;
        match (self.kind(), other.kind()) {
            (Type::List, Type::List) | (Type::Map, Type::Map) => self.has_same_items(other, budget),
            _ => Ok(match (self, other) {
                (Self::Null, Self::Null) => true,
                (Self::Type(a), Self::Type(b)) => a == b,
                _ => self.compare(other) == Ok(Some(Ordering::Equal)),
            }),
        }
    }

    fn has_same_items(&self, other: &Self, budget: &mut Budget) -> Outcome<'a, bool> {
        if self.size() != other.size() {
            return Ok(false);
        }
        for (mine, theirs) in self.items()?.zip(other.items()?) {
            budget.scan(mine.byte_length() + theirs.byte_length())?;
            let pair = match self.kind() {
                Type::Map => self.get(&mine, budget)?.zip(other.get(&mine, budget)?),
                _ => Some((mine, theirs)),
            };
            match pair {
                Some((mine, theirs)) if mine.equals(&theirs, budget)? => {}
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}
