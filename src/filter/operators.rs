//! Operations on two values.

use std::{borrow::Borrow, cmp::Ordering, sync::Arc};

use cel::common::ast::operators as names;

use super::{
    library,
    value::{Budget, Outcome, Stop, Type, Value},
};

/// A pattern that is known only with the message is compiled each time, so it is small and dear.
const COMPUTED_PATTERN_BYTES: usize = 128 << 10;
const COMPUTED_PATTERN_STEPS: usize = 50_000;

#[derive(Clone, Copy, Debug)]
pub enum Operator {
    /// `==` for true, `!=` for false.
    Equals(bool),
    Order(fn(Ordering) -> bool),
    In,
    Index,
    Arithmetic(Arithmetic),
    Search(fn(&str, &str) -> bool),
    Matches,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
}

impl Operator {
    pub fn named(name: &str, is_method: bool) -> Option<Self> {
        Some(match name {
            names::EQUALS => Self::Equals(true),
            names::NOT_EQUALS => Self::Equals(false),
            names::LESS => Self::Order(Ordering::is_lt),
            names::LESS_EQUALS => Self::Order(Ordering::is_le),
            names::GREATER => Self::Order(Ordering::is_gt),
            names::GREATER_EQUALS => Self::Order(Ordering::is_ge),
            names::IN => Self::In,
            names::INDEX => Self::Index,
            names::ADD => Self::Arithmetic(Arithmetic::Add),
            names::SUBSTRACT => Self::Arithmetic(Arithmetic::Subtract),
            names::MULTIPLY => Self::Arithmetic(Arithmetic::Multiply),
            names::DIVIDE => Self::Arithmetic(Arithmetic::Divide),
            names::MODULO => Self::Arithmetic(Arithmetic::Remainder),
            "contains" if is_method => Self::Search(|text, part| text.contains(part)),
            "startsWith" if is_method => Self::Search(|text, part| text.starts_with(part)),
            "endsWith" if is_method => Self::Search(|text, part| text.ends_with(part)),
            "matches" => Self::Matches,
            _ => return None,
        })
    }

    pub fn apply<'a>(
        self,
        left: &Value<'a>,
        right: &Value<'a>,
        budget: &mut Budget,
    ) -> Outcome<'a> {
        Ok(Value::Bool(match self {
            Self::Index => return left.get(right, budget)?.ok_or(Stop::Undefined),
            Self::Arithmetic(arithmetic) => return arithmetic.apply(left, right, budget),
            Self::Equals(_) if !left.kind().is_like(right.kind()) => return Err(Stop::Undefined),
            Self::Equals(wanted) => left.equals(right, budget)? == wanted,
            Self::Order(accepts) => {
                budget.scan(left.byte_length().min(right.byte_length()))?;
                left.compare(right)?.is_some_and(accepts)
            }
            Self::In => contains(right, left, budget)?,
            Self::Search(finds) => {
                budget.scan(left.byte_length() + right.byte_length())?;
                finds(left.text()?, right.text()?)
            }
            Self::Matches => {
                let (text, pattern) = (left.text()?, right.text()?);
                budget.spend(COMPUTED_PATTERN_STEPS + 100 * pattern.len() + 16 * text.len())?;
                let regex = library::regex(pattern, COMPUTED_PATTERN_BYTES);
                regex.map_err(|_| Stop::Undefined)?.is_match(text)
            }
        }))
    }
}

fn contains<'a>(whole: &Value<'a>, part: &Value<'a>, budget: &mut Budget) -> Outcome<'a, bool> {
    if whole.kind() == Type::Map {
        return Ok(whole.get(part, budget)?.is_some());
    }
    if let Value::List(items) = whole {
        // These are compared in place, since a copy of a constant's text would allocate.
        return any_equal(items.iter(), part, budget);
    }
    any_equal(whole.items()?, part, budget)
}

fn any_equal<'a>(
    items: impl Iterator<Item = impl Borrow<Value<'a>>>,
    wanted: &Value<'a>,
    budget: &mut Budget,
) -> Outcome<'a, bool> {
    for item in items {
        if item.borrow().equals(wanted, budget)? {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Arithmetic {
    fn apply<'a>(self, left: &Value<'a>, right: &Value<'a>, budget: &mut Budget) -> Outcome<'a> {
        use Value::{Bytes, Duration, String, Timestamp};
        budget.allocate(left.byte_length() + right.byte_length())?;
        let result = match (self, left, right) {
            (Self::Add, String(a), String(b)) => Some(String([&**a, &**b].concat().into())),
            (Self::Add, Bytes(a), Bytes(b)) => Some(Bytes([&**a, &**b].concat().into())),
            (Self::Add, Duration(a), Duration(b)) => a.checked_add(b).map(Duration),
            (Self::Add, Timestamp(time), Duration(length))
            | (Self::Add, Duration(length), Timestamp(time)) => {
                time.checked_add_signed(*length).map(Timestamp)
            }
            (Self::Subtract, Duration(a), Duration(b)) => a.checked_sub(b).map(Duration),
            (Self::Subtract, Timestamp(a), Duration(b)) => a.checked_sub_signed(*b).map(Timestamp),
            (Self::Subtract, Timestamp(a), Timestamp(b)) => Some(Duration(*a - *b)),
            (Self::Multiply, Value::Int(-1), Duration(length)) => Some(Duration(-*length)),
            (Self::Add, ..) if [left.kind(), right.kind()] == [Type::List; 2] => {
                Some(concatenate(left, right, budget)?)
            }
            _ => self.on_numbers(left, right),
        };
        result.ok_or(Stop::Undefined)
    }

    /// Numbers mix freely, since a JSON field is an int in one message and a double in the next.
    fn on_numbers(self, left: &Value, right: &Value) -> Option<Value<'static>> {
        if let Some((a, b)) = left.integer().zip(right.integer()) {
            let n = match self {
                Self::Add => a.checked_add(b),
                Self::Subtract => a.checked_sub(b),
                Self::Multiply => a.checked_mul(b),
                Self::Divide => a.checked_div(b),
                Self::Remainder => a.checked_rem(b),
            }?;
            let (signed, unsigned) = (n.try_into().map(Value::Int), n.try_into().map(Value::Uint));
            return match (left.kind(), right.kind()) {
                (Type::Int, Type::Int) => signed.ok(),
                (Type::Uint, Type::Uint) => unsigned.ok(),
                _ => signed.or(unsigned).ok(),
            };
        }
        let (a, b) = left.double().zip(right.double())?;
        Some(Value::Double(match self {
            Self::Add => a + b,
            Self::Subtract => a - b,
            Self::Multiply => a * b,
            Self::Divide => a / b,
            Self::Remainder => a % b,
        }))
    }
}

fn concatenate<'a>(left: &Value<'a>, right: &Value<'a>, budget: &mut Budget) -> Outcome<'a> {
    let size = left.size()? + right.size()?;
    budget.allocate(size * size_of::<Value>())?;
    let mut items = Vec::with_capacity(size);
    for item in left.items()?.chain(right.items()?) {
        budget.allocate(item.byte_length())?;
        items.push(item);
    }
    Ok(Value::List(Arc::new(items)))
}
