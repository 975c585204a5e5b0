//! Waiting for a broker or store that is away.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder, Retryable};
use tokio::time::Instant;

use crate::error::{Error, Result};

const STABLE: Duration = Duration::from_secs(10);
/// How many causes of one outage are news.
const CAUSES_REPORTED: usize = 8;

fn policy() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(3))
        .with_jitter()
        .without_max_times()
}

/// The pauses between attempts. They never run out.
pub fn delays() -> impl Iterator<Item = Duration> + Send {
    policy().build()
}

/// Paces the attempts to keep a connection or subscription, and keeps their log short.
pub struct Reconnection {
    delays: ExponentialBackoff,
    /// All of them, since causes can take turns.
    reported: Vec<String>,
}

impl Default for Reconnection {
    fn default() -> Self {
        Self { delays: policy().build(), reported: Vec::new() }
    }
}

impl Reconnection {
    /// The pause before the next attempt, and whether `cause` is news. An attempt that `lasted`
    /// starts the back-off afresh.
    pub fn handle_failure(&mut self, cause: &Error, lasted: Duration) -> (Duration, bool) {
        if lasted > STABLE {
            *self = Self::default();
        }
        let cause = cause.to_string();
        let news = self.reported.len() < CAUSES_REPORTED && !self.reported.contains(&cause);
        self.reported.extend(news.then_some(cause));
        (self.delays.next().unwrap_or(STABLE), news)
    }
}

/// Repeats `attempt` until it succeeds or fails for good, and reports each transient failure.
pub async fn persist<T, F>(attempt: impl FnMut() -> F, report: impl Fn(&Error)) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let retry = attempt.retry(policy()).when(|error| error.reason().is_transient());
    retry.notify(|error, _| report(error)).await
}

/// `first` after growing `times` times, up to `most`.
pub fn grown(first: Duration, multiplier: f64, times: u32, most: Duration) -> Duration {
    let growth = multiplier.powf(times.into()).min(f64::MAX);
    Duration::from_secs_f64((first.as_secs_f64() * growth).min(most.as_secs_f64()))
}

/// Sleeps until `deadline`, or for ever without one.
pub async fn sleep_until_some(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Reason;

    #[test]
    fn an_outage_reports_each_cause_once_and_only_a_few() {
        let mut pacing = Reconnection::default();
        let mut is_news = |cause: usize, lasted| {
            pacing.handle_failure(&Reason::BrokerUnavailable.because(cause.to_string()), lasted).1
        };
        assert_eq!((0..100).filter(|n| is_news(n % 2, Duration::ZERO)).count(), 2);
        assert_eq!((0..100).filter(|&n| is_news(n, Duration::ZERO)).count(), CAUSES_REPORTED - 2);
        assert!(is_news(0, 2 * STABLE));
    }
}
