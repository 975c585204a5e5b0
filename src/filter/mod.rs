//! Routing filters in CEL: pure logic.
//!
//! The `cel` crate parses, expands macros and supplies the conversions and the time and string
//! functions. Its tree is then checked and lowered to one that reads a message in place, holds its
//! regular expressions compiled, and pays for all work and memory from one budget.

mod compile;
mod eval;
mod json;
mod library;
mod node;
mod operators;
mod subject;
#[cfg(test)]
mod tests;
mod value;

use self::{
    eval::Evaluation,
    node::Node,
    value::{MAX_STEPS, Stop},
};
pub use self::{json::Fields, subject::Subject};
use crate::{error::Result, panics::contain};

#[derive(Debug)]
pub struct Filter {
    root: Node,
    fields: Fields,
    /// What its regular expressions take at most.
    pub pattern_bytes: usize,
}

impl Filter {
    /// Blank text gives no filter.
    pub fn compile(text: &str) -> Result<Option<Self>> {
        if text.trim().is_empty() {
            return Ok(None);
        }
        compile::compile(text).map(Some)
    }

    /// What any of the filters reads of a JSON body.
    pub fn fields_of<'a>(filters: impl IntoIterator<Item = &'a Self>) -> Fields {
        let mut all = Vec::new();
        for filter in filters {
            let Fields::Only(names) = &filter.fields else { return Fields::All };
            all.extend(names.iter().cloned());
        }
        Fields::Only(all.into_iter().collect())
    }

    /// Whether the message matches, or why that cannot be told. The subject must have been given
    /// [this filter's fields](Self::fields_of).
    pub fn holds(&self, subject: &Subject) -> Result<bool, String> {
        let truth = contain(|| Evaluation::new(subject).truth(&self.root));
        match truth.ok_or("evaluating the filter failed")? {
            Ok(holds) => Ok(holds),
            Err(Stop::Undefined) => Ok(false),
            Err(Stop::Unreadable(why)) => Err(why.to_owned()),
            Err(Stop::Exhausted) => Err(format!(
                "the filter takes more than {MAX_STEPS} steps on this message; simplify it, or \
                 route on a property"
            )),
        }
    }
}
