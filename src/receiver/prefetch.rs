//! When to fetch, and how much.

use crate::{
    error::{Error, Result},
    proto,
};

const MIN_AUTOMATIC_COUNT: usize = 10;
const MAX_COUNT: usize = 100_000;
const DEFAULT_MAX_BYTES: usize = 4 << 20;

/// A checked prefetch setting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prefetch {
    count: Option<usize>,
    threshold: Option<usize>,
    pub(super) max_bytes: usize,
}

impl Prefetch {
    pub fn new(setting: Option<proto::Prefetch>) -> Result<Self> {
        let setting = setting.unwrap_or_default();
        let count = setting.count.map(|count| count as usize);
        let threshold = setting.threshold.map(|threshold| threshold as usize);
        let invalid = |field: &str, text: String| Err(Error::invalid(field, text).at("prefetch"));
        match (count, threshold, setting.max_bytes) {
            (Some(count), ..) if !(1..=MAX_COUNT).contains(&count) => {
                invalid("count", format!("give a count from 1 to {MAX_COUNT}"))
            }
            (Some(count), Some(threshold), _) if threshold > count => invalid(
                "threshold",
                format!("{threshold} is above the count of {count}; lower it or raise the count"),
            ),
            (None, Some(_), _) => invalid("threshold", "a threshold needs a count".into()),
            (.., Some(0)) => invalid("max_bytes", "give at least 1, or leave it unset".into()),
            (.., max_bytes) => {
                let max_bytes = max_bytes.map_or(DEFAULT_MAX_BYTES, |bytes| bytes as usize);
                Ok(Self { count, threshold, max_bytes })
            }
        }
    }

    /// The count and threshold for a taker that asks for `appetite` messages at once.
    pub(super) fn in_force(&self, appetite: usize) -> (usize, usize) {
        let automatic = appetite.saturating_mul(2).clamp(MIN_AUTOMATIC_COUNT, MAX_COUNT);
        let count = self.count.unwrap_or(automatic);
        (count, self.threshold.unwrap_or(count / 2))
    }

    /// Whether to fetch although nobody is waiting for more than there is.
    pub(super) fn fetches_ahead(&self, appetite: usize, waiting: usize) -> bool {
        let (count, threshold) = self.in_force(appetite);
        (count, threshold) != (1, 0) && waiting <= threshold
    }
}
