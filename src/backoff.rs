//! Waiting for a broker or store that is away.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use tokio::time::Instant;

use crate::error::{Error, Result};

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

/// Repeats `attempt` until it succeeds or fails for good, and reports each transient failure.
pub async fn persist<T, F>(attempt: impl FnMut() -> F, report: impl Fn(&Error)) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let retry = attempt.retry(policy()).when(|error| error.reason().is_transient());
    retry.notify(|error, _| report(error)).await
}

/// Sleeps until `deadline`, or for ever without one.
pub async fn sleep_until_some(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
