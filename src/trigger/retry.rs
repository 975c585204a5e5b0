//! What follows a transient error, and when.

use std::time::Duration;

use crate::{
    backoff,
    error::{Error, Result},
    message::time,
    proto::{self, RetryFailureAction},
};

const DEFAULT_MAX_DELAY: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug)]
pub struct Retry {
    pub max_retries: u32,
    /// Suspend the trigger and keep the message, instead of failing or rolling back alone.
    pub suspends: bool,
    delay: Duration,
    multiplier: f64,
    max_delay: Duration,
    jitter: f64,
}

impl Retry {
    pub fn new(setting: proto::Retry, transacted: bool) -> Result<Self> {
        let delay = time::duration("delay", setting.delay)?.unwrap_or_default();
        let max_delay = time::duration("max_delay", setting.max_delay)?;
        let max_delay = max_delay.unwrap_or(delay.max(DEFAULT_MAX_DELAY));
        let multiplier = if setting.multiplier == 0.0 { 1.0 } else { setting.multiplier };
        let proto::Retry { max_retries, jitter, .. } = setting;
        if max_delay < delay {
            return Err(Error::invalid("max_delay", "this is below the delay; raise it"));
        }
        if !(1.0..f64::INFINITY).contains(&multiplier) {
            return Err(Error::invalid("multiplier", "give a number of at least 1"));
        }
        if !(0.0..=1.0).contains(&jitter) {
            return Err(Error::invalid("jitter", "give a share from 0 to 1"));
        }
        if transacted && max_retries > 0 {
            let message = "on a transacted connection a transient error rolls back instead; \
                           leave this unset and use max_deliveries";
            return Err(Error::invalid("max_retries", message));
        }
        let suspends = suspends(setting.failure_action, transacted)?;
        Ok(Self { max_retries, suspends, delay, multiplier, max_delay, jitter })
    }

    /// The pause after `earlier` retries. `random` is from 0 to 1.
    pub fn delay(&self, earlier: u32, random: f64) -> Duration {
        let full = backoff::grown(self.delay, self.multiplier, earlier, self.max_delay);
        full.mul_f64(1.0 - self.jitter * random)
    }
}

fn suspends(action: i32, transacted: bool) -> Result<bool> {
    use RetryFailureAction::*;
    match (RetryFailureAction::try_from(action), transacted) {
        (Ok(Unspecified), _) | (Ok(Fail), false) | (Ok(RecoverOnly), true) => Ok(false),
        (Ok(SuspendAndRetryLater), false) | (Ok(SuspendAndRecover), true) => Ok(true),
        (_, false) => Err(Error::invalid(
            "failure_action",
            "the connection is not transacted; give FAIL or SUSPEND_AND_RETRY_LATER",
        )),
        (_, true) => Err(Error::invalid(
            "failure_action",
            "the connection is transacted; give RECOVER_ONLY or SUSPEND_AND_RECOVER",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(seconds: i64) -> Option<prost_types::Duration> {
        Some(prost_types::Duration { seconds, nanos: 0 })
    }

    #[test]
    fn delays_grow_to_their_cap_and_jitter_only_cuts() {
        let setting = proto::Retry {
            delay: seconds(2),
            multiplier: 3.0,
            max_delay: seconds(20),
            jitter: 0.5,
            ..Default::default()
        };
        let retry = Retry::new(setting, false).unwrap();
        let delays = [0, 1, 2, 3, u32::MAX].map(|earlier| retry.delay(earlier, 0.0).as_secs());
        assert_eq!(delays, [2, 6, 18, 20, 20]);
        assert_eq!(retry.delay(1, 1.0).as_secs(), 3);
    }

    #[test]
    fn no_delay_stays_none_under_any_multiplier() {
        let retry = Retry::new(proto::Retry { multiplier: 9.0, ..Default::default() }, false);
        assert_eq!(retry.unwrap().delay(u32::MAX, 0.0), Duration::ZERO);
    }
}
