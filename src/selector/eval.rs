//! Evaluation in SQL's three-valued logic, with `None` for unknown.

use std::cmp::Ordering;

use super::parser::Expr;
use crate::{
    message::{DEFAULT_PRIORITY, Message, Scalar, time},
    proto::DeliveryMode,
};

#[derive(Clone, Copy)]
enum Operand<'a> {
    Null,
    Truth(bool),
    Text(&'a str),
    Exact(i64),
    Approximate(f64),
    /// Present, but like nothing else.
    Binary,
}

impl Operand<'_> {
    fn as_double(self) -> Option<f64> {
        match self {
            Self::Exact(n) => Some(n as f64),
            Self::Approximate(n) => Some(n),
            _ => None,
        }
    }
}

pub fn truth(expr: &Expr, message: &Message) -> Option<bool> {
    match value(expr, message) {
        Operand::Truth(truth) => Some(truth),
        _ => None,
    }
}

fn value<'a>(expr: &'a Expr, message: &'a Message) -> Operand<'a> {
    let of = |operand: &'a Expr| value(operand, message);
    let test_text = |name: &str, test: &dyn Fn(&str) -> bool| match look_up(name, message) {
        Operand::Null => None,
        Operand::Text(text) => Some(test(text)),
        _ => Some(false),
    };
    let answer = match expr {
        Expr::Text(text) => return Operand::Text(text),
        Expr::Exact(n) => return Operand::Exact(*n),
        Expr::Approximate(n) => return Operand::Approximate(*n),
        Expr::Identifier(name) => return look_up(name, message),
        Expr::Arithmetic(first, rest) => {
            return rest.iter().fold(of(first), |left, (operator, right)| {
                calculate(operator, left, of(right)).unwrap_or(Operand::Null)
            });
        }
        Expr::Truth(truth) => Some(*truth),
        Expr::Compare(operator, sides) => compare(operator, of(&sides[0]), of(&sides[1])),
        Expr::Between { negated, operands } => {
            let [value, low, high] = operands.each_ref().map(of);
            let (below, above) = if *negated { ("<", ">") } else { (">=", "<=") };
            combine(*negated, [compare(below, value, low), compare(above, value, high)])
        }
        Expr::In(name, members) => test_text(name, &|text| members.contains(text)),
        Expr::Like(name, pattern) => test_text(name, &|text| pattern.matches(text)),
        Expr::IsNull(name) => Some(matches!(look_up(name, message), Operand::Null)),
        Expr::Not(operand) => truth(operand, message).map(|truth| !truth),
        Expr::And(operands) => combine(false, operands.iter().map(|e| truth(e, message))),
        Expr::Or(operands) => combine(true, operands.iter().map(|e| truth(e, message))),
    };
    answer.map_or(Operand::Null, Operand::Truth)
}

/// OR if the `deciding` value is true, AND if it is false.
fn combine(deciding: bool, operands: impl IntoIterator<Item = Option<bool>>) -> Option<bool> {
    let mut answer = Some(!deciding);
    for operand in operands {
        match operand {
            Some(truth) if truth == deciding => return operand,
            Some(_) => {}
            None => answer = None,
        }
    }
    answer
}

fn compare(operator: &str, left: Operand, right: Operand) -> Option<bool> {
    let equality = |equal: bool| operator == if equal { "=" } else { "<>" };
    let order = match (left, right) {
        (Operand::Null, _) | (_, Operand::Null) => return None,
        (Operand::Text(a), Operand::Text(b)) => return Some(equality(a == b)),
        (Operand::Truth(a), Operand::Truth(b)) => return Some(equality(a == b)),
        (Operand::Exact(a), Operand::Exact(b)) => Some(a.cmp(&b)),
        _ => match (left.as_double(), right.as_double()) {
            (Some(a), Some(b)) => a.partial_cmp(&b),
            _ => return Some(false),
        },
    };
    Some(match order {
        Some(Ordering::Less) => matches!(operator, "<" | "<=" | "<>"),
        Some(Ordering::Equal) => matches!(operator, "=" | "<=" | ">="),
        Some(Ordering::Greater) => matches!(operator, ">" | ">=" | "<>"),
        None => operator == "<>",
    })
}

fn calculate(operator: &str, left: Operand, right: Operand) -> Option<Operand<'static>> {
    if let (Operand::Exact(a), Operand::Exact(b)) = (left, right) {
        return Some(Operand::Exact(match operator {
            "+" => a.checked_add(b)?,
            "-" => a.checked_sub(b)?,
            "*" => a.checked_mul(b)?,
            _ => a.checked_div(b)?,
        }));
    }
    let (a, b) = (left.as_double()?, right.as_double()?);
    Some(Operand::Approximate(match operator {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        _ => (b != 0.0).then(|| a / b)?,
    }))
}

fn look_up<'a>(name: &str, message: &'a Message) -> Operand<'a> {
    let header = |text: &'a str| match text {
        "" => Operand::Null,
        _ => Operand::Text(text),
    };
    match name {
        "JMSMessageID" => header(&message.id),
        "JMSCorrelationID" => header(&message.correlation_id),
        "JMSType" => header(&message.r#type),
        "JMSXGroupID" if !message.group_id.is_empty() => header(&message.group_id),
        "JMSPriority" => Operand::Exact(message.priority.unwrap_or(DEFAULT_PRIORITY).into()),
        "JMSTimestamp" => Operand::Exact(message.send_time.as_ref().map_or(0, time::millis)),
        "JMSDeliveryMode" => Operand::Text(match message.delivery_mode() {
            DeliveryMode::NonPersistent => "NON_PERSISTENT",
            _ => "PERSISTENT",
        }),
        _ => match message.property(name) {
            None => Operand::Null,
            Some(Scalar::Text(text)) => Operand::Text(text),
            Some(Scalar::Bool(truth)) => Operand::Truth(truth),
            Some(Scalar::Byte(n) | Scalar::Short(n) | Scalar::Int(n)) => Operand::Exact(n.into()),
            Some(Scalar::Long(n)) => Operand::Exact(n),
            Some(Scalar::Float(n)) => Operand::Approximate(n.into()),
            Some(Scalar::Double(n)) => Operand::Approximate(n),
            Some(Scalar::Bytes(_)) => Operand::Binary,
        },
    }
}
