//! JMS 1.1 message selectors.
//!
//! Where the specification is silent: exact arithmetic is done in 64 bits, and overflow or
//! division by zero gives NULL.

mod eval;
mod lexer;
mod like;
mod parser;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

pub use self::parser::Expr;
use crate::{
    error::{Reason, Result},
    message::Message,
};

const MAX_BYTES: usize = 64 << 10;

/// A compiled selector. Cheap to clone.
#[derive(Clone)]
pub struct Selector(Arc<(String, Expr)>);

/// A fault at a byte offset of the selector.
struct Fault(usize, String);

impl Selector {
    /// Compiles `text`. A blank one gives `None`, which selects everything.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        if text.len() > MAX_BYTES {
            let message = format!("the selector is longer than {MAX_BYTES} bytes; shorten it");
            return Err(Reason::LimitExceeded.because(message));
        }
        match lexer::tokenize(text).and_then(parser::parse) {
            Ok(root) => Ok(root.map(|root| Self(Arc::new((text.to_owned(), root))))),
            Err(Fault(offset, fault)) => {
                let position = text[..offset].chars().count() + 1;
                let message = format!("{fault} at position {position} of the selector");
                Err(Reason::InvalidSelector.because(message).with("position", position))
            }
        }
    }

    /// Whether the selector is true, rather than false or unknown, for `message`.
    pub fn matches(&self, message: &Message) -> bool {
        eval::truth(&self.0.1, message) == Some(true)
    }

    /// The selector as it was written.
    pub fn text(&self) -> &str {
        &self.0.0
    }

    /// For a provider whose broker speaks another dialect.
    pub fn expression(&self) -> &Expr {
        &self.0.1
    }

    /// `text` as a string literal of the selector language.
    pub fn literal(text: &str) -> String {
        format!("'{}'", text.replace('\'', "''"))
    }
}

impl PartialEq for Selector {
    fn eq(&self, other: &Self) -> bool {
        self.text() == other.text()
    }
}

impl fmt::Debug for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text().fmt(f)
    }
}
