//! Selectors in Artemis's filter language, which names the headers differently and binds NOT more
//! tightly than JMS does.

use super::mapping::id;
use crate::{
    error::{Error, Reason, Result},
    selector::{Expr, Selector},
};

const MESSAGE_ID: &str = "JMSMessageID";
const DELIVERY_MODE: &str = "JMSDeliveryMode";
/// No message has this property, so the comparison is unknown.
const UNKNOWN: &str = "triggerd_null = 0";

pub fn translate(selector: Option<&Selector>) -> Result<Option<String>> {
    selector.map(|selector| write(selector.expression())).transpose()
}

fn write(expr: &Expr) -> Result<String> {
    let join = |all: &[Expr], word| {
        Ok::<_, Error>(all.iter().map(write).collect::<Result<Vec<_>>>()?.join(word))
    };
    let compound = match expr {
        Expr::Truth(truth) => return Ok(truth.to_string()),
        Expr::Text(text) => return literal("", text),
        Expr::Exact(n) => return Ok(n.to_string()),
        Expr::Approximate(n) => return Ok(format!("{n:E}")),
        Expr::Identifier(name) if name == MESSAGE_ID || name == DELIVERY_MODE => {
            return Err(refusal(format!("compare {name} with anything but a string literal")));
        }
        Expr::Identifier(name) => return Ok(identifier(name)),
        Expr::Arithmetic(first, rest) => {
            let mut sum = write(first)?;
            for (operator, operand) in rest {
                sum += &format!(" {operator} {}", write(operand)?);
            }
            sum
        }
        Expr::Compare(operator, sides) => compare(operator, &sides[0], &sides[1])?,
        Expr::Between { negated, operands } => {
            let not = if *negated { "NOT " } else { "" };
            format!("{} {not}BETWEEN {}", write(&operands[0])?, join(&operands[1..], " AND ")?)
        }
        Expr::In(name, members) => {
            let members = members.iter().map(|member| literal(name, member));
            let mut members = members.collect::<Result<Vec<_>>>()?;
            // The same selector must give the same filter.
            members.sort();
            format!("{} IN ({})", identifier(name), members.join(", "))
        }
        Expr::Like(name, pattern) if name == DELIVERY_MODE => {
            let is = |mode| match pattern.matches(mode) {
                true => Ok(format!("AMQDurable = {}", literal(name, mode)?)),
                false => Ok::<_, Error>("FALSE".to_owned()),
            };
            format!("{} OR {}", is("PERSISTENT")?, is("NON_PERSISTENT")?)
        }
        Expr::Like(name, pattern) => {
            format!("{} LIKE {} ESCAPE '\\'", identifier(name), literal(name, &pattern.text())?)
        }
        Expr::IsNull(name) => format!("{} IS NULL", identifier(name)),
        Expr::Not(operand) => format!("NOT {}", write(operand)?),
        Expr::And(operands) => join(operands, " AND ")?,
        Expr::Or(operands) => join(operands, " OR ")?,
    };
    Ok(format!("({compound})"))
}

/// Artemis finds an equality unknown only if its left side alone is null.
fn compare(operator: &str, left: &Expr, right: &Expr) -> Result<String> {
    let constant = |side| {
        matches!(side, &Expr::Text(_) | Expr::Truth(_) | Expr::Exact(_) | Expr::Approximate(_))
    };
    Ok(match (left, right) {
        _ if !matches!(operator, "=" | "<>") => {
            format!("{} {operator} {}", write(left)?, write(right)?)
        }
        (Expr::Identifier(name), Expr::Text(text)) | (Expr::Text(text), Expr::Identifier(name)) => {
            format!("{} {operator} {}", identifier(name), literal(name, text)?)
        }
        (Expr::Identifier(_), Expr::Identifier(_)) => {
            let (left, right) = (write(left)?, write(right)?);
            let null = format!("({left} IS NULL OR {right} IS NULL)");
            format!("{null} AND {UNKNOWN} OR NOT {null} AND {left} {operator} {right}")
        }
        _ if constant(left) => format!("{} {operator} {}", write(right)?, write(left)?),
        _ => format!("{} {operator} {}", write(left)?, write(right)?),
    })
}

fn identifier(name: &str) -> String {
    match name {
        MESSAGE_ID => "AMQUserID".into(),
        DELIVERY_MODE => "AMQDurable".into(),
        "JMSPriority" => "AMQPriority".into(),
        "JMSTimestamp" => "AMQTimestamp".into(),
        "JMSXGroupID" => "AMQGroupID".into(),
        // Quoted, it may have any letters and be one of Artemis's keywords.
        _ => format!("\"{name}\""),
    }
}

/// `text` as Artemis would see it in the header or property `name`.
fn literal(name: &str, text: &str) -> Result<String> {
    let seen = match (name, text) {
        (DELIVERY_MODE, "PERSISTENT") => "DURABLE".into(),
        (DELIVERY_MODE, "NON_PERSISTENT") => "NON_DURABLE".into(),
        (DELIVERY_MODE, _) => String::new(),
        (MESSAGE_ID, _) => {
            let bare =
                [id::UUID, id::ULONG, "ID:"].iter().find_map(|start| text.strip_prefix(start));
            format!("ID:{}", bare.unwrap_or(text))
        }
        // Artemis rewrites these two wherever they stand.
        (_, "PERSISTENT" | "NON_PERSISTENT") => {
            return Err(refusal(format!("compare '{text}' with anything but {DELIVERY_MODE}")));
        }
        _ => text.into(),
    };
    Ok(Selector::literal(&seen))
}

fn refusal(action: String) -> Error {
    Reason::Unsupported.because(format!("Artemis cannot {action}; use a filter")).at("selector")
}
