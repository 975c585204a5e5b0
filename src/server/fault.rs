//! Saying what is wrong with the configuration file. Whoever may read the status sees it, so it
//! repeats nothing that may be a secret, or part of one that a slip has put in the wrong place.

use serde_saphyr::Error::{self, *};

use crate::error::quote;

/// Parts of the keys whose values may be secret.
const SECRETIVE: [&str; 5] = ["password", "token", "secret", "url", "headers"];

pub fn explain(error: &Error) -> String {
    let fault = match error.original_error() {
        SerdeUnknownField { field, expected, .. } => {
            let is_shown = is_safe_to_show(field, expected);
            let key = if is_shown { format!(" {}", quote(field)) } else { String::new() };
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

/// Beside a secret, a missing space or a comma without quotes turns some of it into a key.
fn is_safe_to_show(key: &str, known: &[&str]) -> bool {
    let has_secrets = known.iter().any(|name| SECRETIVE.iter().any(|part| name.contains(part)));
    let is_word = key.bytes().all(|byte| byte.is_ascii_alphabetic() || b"_-".contains(&byte));
    let is_misspelt = !similar::get_close_matches(&*key.to_lowercase(), known, 1, 0.6).is_empty();
    !has_secrets || is_word && is_misspelt
}
