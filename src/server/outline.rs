//! Telling which of the settings that take a restart differ between two configuration files.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde_json::Value;
use serde_saphyr::NonFiniteFloatPolicy;

use super::fault;
use crate::error::{Reason, Result};

const RELOADED: [&str; 3] = ["triggers", "consumers", "users"];

/// The values by key, and within a section by its keys. They may be secrets.
#[derive(Default)]
pub struct Outline(BTreeMap<String, Value>);

impl Outline {
    /// `None` if the text has no settings.
    pub fn of(text: &[u8]) -> Result<Option<Self>> {
        let options = serde_saphyr::options! {
            with_snippet: false,
            non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        };
        let all: Option<BTreeMap<String, Value>> =
            serde_saphyr::from_reader_with_options(text, options)
                .map_err(|cause| Reason::InvalidArgument.because(fault::explain(&cause)))?;
        let Some(all) = all else { return Ok(None) };
        let mut outline = BTreeMap::new();
        for (key, value) in all.into_iter().filter(|(key, _)| !RELOADED.contains(&&**key)) {
            match value {
                Value::Null => {}
                Value::Object(section) => {
                    outline
                        .extend(section.into_iter().map(|(name, v)| (format!("{key}.{name}"), v)));
                }
                value => drop(outline.insert(key, value)),
            }
        }
        Ok(Some(Self(outline)))
    }

    /// Refuses a file with no settings, such as a failed generator leaves.
    pub fn of_filled(path: &Path, text: &[u8]) -> Result<Self> {
        let empty = || Reason::InvalidArgument.because(format!("{} is empty", path.display()));
        Self::of(text)?.ok_or_else(empty)
    }

    pub fn differences(&self, other: &Self) -> Vec<String> {
        let keys: BTreeSet<_> = self.0.keys().chain(other.0.keys()).collect();
        keys.into_iter().filter(|key| self.0.get(*key) != other.0.get(*key)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_value_counts_and_its_layout_does_not() {
        let of = |text: &str| Outline::of(text.as_bytes()).unwrap().unwrap();
        let old = of("listen: a\nconnections: {7: {password: .nan}, b: {url: y}}\nmetrics: true");
        let new = "# new\nconnections:\n  b:\n    url: z\n  7: {password: .nan}\nlisten: 'a'\n\
                   services:\ntriggers: {t: {}}\nmemory_budget: 8MiB";
        assert_eq!(old.differences(&of(new)), ["connections.b", "memory_budget", "metrics"]);
    }
}
