//! Saying what is wrong with the configuration file. Whoever may read the status sees it, so it
//! repeats nothing that may be a secret, or part of one that a slip has put in the wrong place.

use serde_saphyr::Error::{self, *};

use crate::error::quote;

pub fn explain(error: &Error) -> String {
    let fault = match error.original_error() {
        SerdeUnknownField { field, expected, .. } => {
            let is_word =
                field.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_-".contains(&byte));
            let is_misspelt = is_word
                && !similar::get_close_matches(&*field.to_lowercase(), expected, 1, 0.6).is_empty();
            let key = if is_misspelt { format!(" {}", quote(field)) } else { String::new() };
            format!("unknown key{key} (the keys here are {})", expected.join(", "))
        }
        SerdeInvalidType { expected, .. } | SerdeInvalidValue { expected, .. } => {
            format!("expected {expected}")
        }
        SerdeUnknownVariant { expected, .. } => format!("give one of {}", expected.join(", ")),
        UnsupportedTag { .. } | TagNotAllowed { .. } | TaggedStructFieldName { .. } => {
            "put a value that starts with ! in single quotes".to_owned()
        }
        QuotingRequired { .. } | NonFiniteFloat { .. } | FloatUnderflow { .. } => {
            "put the value in single quotes".to_owned()
        }
        _ => return error.to_string(),
    };
    match error.location() {
        Some(place) => format!("{fault} at line {}, column {}", place.line(), place.column()),
        None => fault,
    }
}
