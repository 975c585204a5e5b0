//! Wall-clock time as milliseconds since 1970, and its protobuf forms.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prost_types::Timestamp;

use crate::error::{Error, Result};

/// Keeps every deadline within what `Instant` can hold.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The years 1 to 9999, which is what a protobuf timestamp may hold.
pub const SECONDS: std::ops::RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;

pub fn now_millis() -> i64 {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
    since_epoch.unwrap_or_default().as_millis() as i64
}

pub fn millis(time: &Timestamp) -> i64 {
    let whole = time.seconds.saturating_mul(1000);
    whole.saturating_add(i64::from(time.nanos) / 1_000_000)
}

pub fn timestamp(millis: i64) -> Timestamp {
    Timestamp {
        seconds: millis.div_euclid(1000),
        nanos: millis.rem_euclid(1000) as i32 * 1_000_000,
    }
}

/// For a time from a foreign header. Clients fail on a timestamp outside [`SECONDS`].
pub fn checked_timestamp(millis: i64) -> Option<Timestamp> {
    Some(timestamp(millis)).filter(|time| SECONDS.contains(&time.seconds))
}

/// Reads a request's duration. Zero counts as unset.
pub fn duration(field: &str, value: Option<prost_types::Duration>) -> Result<Option<Duration>> {
    match value.map(Duration::try_from) {
        None => Ok(None),
        Some(Ok(length)) if length <= MAX_DURATION => Ok(Some(length).filter(|d| !d.is_zero())),
        Some(_) => Err(Error::invalid(field, "give a duration from 0 to 100 years")),
    }
}
