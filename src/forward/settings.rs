//! An agent's settings, checked and with their defaults.

use std::time::Duration;

use crate::{
    error::{Error, Reason, Result},
    message::time,
    proto::{AgentSettings, FailurePolicy},
};

const MAX_NOTES_BYTES: usize = 16 << 10;
const LEAST_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Debug)]
pub struct Settings {
    notes: String,
    pub bytes: Quota,
    pub messages: Quota,
    pub maximum_message_size: u64,
    retry_base: Duration,
    retry_multiplier: f64,
    retry_maximum: Duration,
    pub window_size: usize,
    pub window_interval: Duration,
    pub time_to_live: Option<Duration>,
    pub buffer_bytes: usize,
    pub logging: bool,
    pub expiry_policy: FailurePolicy,
    pub refusal_policy: FailurePolicy,
}

#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub maximum: Option<u64>,
    high: Option<u64>,
    low: Option<u64>,
}

impl Settings {
    /// `budget` is the server's, in bytes.
    pub fn new(given: &AgentSettings, budget: usize) -> Result<Self> {
        if given.notes.len() > MAX_NOTES_BYTES {
            let message = format!("give at most {MAX_NOTES_BYTES} bytes");
            return Err(Reason::LimitExceeded.because(message).at("notes"));
        }
        let (bytes_high, bytes_low) = (given.bytes_threshold_high, given.bytes_threshold_low);
        let (high, low) = (given.messages_threshold_high, given.messages_threshold_low);
        let settings = Self {
            notes: given.notes.clone(),
            bytes: Quota::new("bytes", given.bytes_maximum, bytes_high, bytes_low)?,
            messages: Quota::new("messages", given.messages_maximum, high, low)?,
            maximum_message_size: given.maximum_message_size.unwrap_or(i32::MAX as u64),
            retry_base: delay("retry_delay_base", given.retry_delay_base, 20)?,
            retry_multiplier: given.retry_delay_multiplier.unwrap_or(1.0),
            retry_maximum: delay("retry_delay_maximum", given.retry_delay_maximum, 180)?,
            window_size: given.window_size.unwrap_or(10) as usize,
            window_interval: time::duration("window_interval", given.window_interval)?
                .unwrap_or_default(),
            time_to_live: time::duration("time_to_live", given.time_to_live)?,
            buffer_bytes: given.message_buffer_size.map_or(budget / 8, |bytes| bytes as usize),
            logging: given.logging_enabled.unwrap_or(true),
            expiry_policy: policy("expiry_policy", given.expiry_policy)?,
            refusal_policy: policy("refusal_policy", given.refusal_policy)?,
        };
        let (field, advice) = if !(1.0..f64::INFINITY).contains(&settings.retry_multiplier) {
            ("retry_delay_multiplier", "give a number of at least 1")
        } else if settings.retry_multiplier != 1.0 && settings.retry_maximum < settings.retry_base {
            ("retry_delay_maximum", "this is below retry_delay_base; raise it")
        } else if settings.window_size == 0 {
            ("window_size", "give at least 1")
        } else if settings.buffer_bytes > budget / 4 {
            ("message_buffer_size", "this is over a quarter of memory_budget; raise that first")
        } else if settings.refusal_policy == FailurePolicy::Forward {
            (
                "refusal_policy",
                "a refused message cannot be forwarded; give redirect, log or discard",
            )
        } else {
            return Ok(settings);
        };
        Err(Error::invalid(field, advice))
    }

    /// The pause after `earlier` retries in a row.
    pub fn retry_delay(&self, earlier: u32) -> Duration {
        if self.retry_multiplier == 1.0 {
            return self.retry_base;
        }
        crate::backoff::grown(self.retry_base, self.retry_multiplier, earlier, self.retry_maximum)
    }

    pub fn describe(&self) -> AgentSettings {
        AgentSettings {
            notes: self.notes.clone(),
            bytes_maximum: self.bytes.maximum,
            bytes_threshold_high: self.bytes.high,
            bytes_threshold_low: self.bytes.low,
            messages_maximum: self.messages.maximum,
            messages_threshold_high: self.messages.high,
            messages_threshold_low: self.messages.low,
            maximum_message_size: Some(self.maximum_message_size),
            retry_delay_base: self.retry_base.try_into().ok(),
            retry_delay_multiplier: Some(self.retry_multiplier),
            retry_delay_maximum: self.retry_maximum.try_into().ok(),
            window_size: Some(self.window_size as u32),
            window_interval: self.window_interval.try_into().ok(),
            time_to_live: self.time_to_live.unwrap_or_default().try_into().ok(),
            message_buffer_size: Some(self.buffer_bytes as u64),
            logging_enabled: Some(self.logging),
            expiry_policy: self.expiry_policy.into(),
            refusal_policy: self.refusal_policy.into(),
        }
    }
}

impl Quota {
    fn new(unit: &str, maximum: Option<u64>, high: Option<u64>, low: Option<u64>) -> Result<Self> {
        let (field, advice) = match (maximum, high, low) {
            (Some(maximum), Some(high), _) if maximum < high => {
                ("maximum", "this is below the high threshold; raise it")
            }
            (_, Some(high), Some(low)) if low >= high => {
                ("threshold_low", "give less than the high threshold")
            }
            (_, None, Some(_)) => ("threshold_low", "this needs a high threshold"),
            _ => return Ok(Self { maximum, high, low }),
        };
        Err(Error::invalid(&format!("{unit}_{field}"), advice))
    }

    /// Whether `amount` is over the threshold, given whether the last amount was.
    pub fn is_over(&self, amount: u64, was_over: bool) -> bool {
        let threshold = self.low.filter(|_| was_over).or(self.high);
        threshold.is_some_and(|threshold| amount > threshold)
    }
}

fn delay(
    field: &str,
    given: Option<prost_types::Duration>,
    usual_seconds: u64,
) -> Result<Duration> {
    match time::duration(field, given)? {
        _ if given.is_none() => Ok(Duration::from_secs(usual_seconds)),
        Some(delay) if delay >= LEAST_DELAY => Ok(delay),
        _ => Err(Error::invalid(field, "give at least 1ms")),
    }
}

fn policy(field: &str, value: i32) -> Result<FailurePolicy> {
    match FailurePolicy::try_from(value) {
        Ok(FailurePolicy::Unspecified) => Ok(FailurePolicy::Redirect),
        Ok(policy) => Ok(policy),
        Err(_) => Err(Error::invalid(field, "give a known policy")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn delays(base: u64, multiplier: f64, maximum: u64) -> [u64; 4] {
        let seconds = |seconds| Duration::from_secs(seconds).try_into().ok();
        let given = AgentSettings {
            retry_delay_base: seconds(base),
            retry_delay_multiplier: Some(multiplier),
            retry_delay_maximum: seconds(maximum),
            ..Default::default()
        };
        let settings = Settings::new(&given, 1 << 20).unwrap();
        [0, 1, 2, u32::MAX].map(|earlier| settings.retry_delay(earlier).as_secs())
    }

    #[test]
    fn delays_grow_to_the_maximum_which_a_multiplier_of_one_ignores() {
        assert_eq!(delays(2, 3.0, 10), [2, 6, 10, 10]);
        assert_eq!(delays(20, 1.0, 10), [20; 4]);
    }
}
