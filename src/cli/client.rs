//! The connection to the server, and how long to keep trying when it breaks.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::time::{Instant, sleep};
use tonic::{Response, Status, Streaming};

use super::{
    failure::{Context, Failure, Result, cut_short},
    terminal::note,
};
pub use crate::declaration::duration;
use crate::{
    proto::{
        agent_service_client::AgentServiceClient, consumer_service_client::ConsumerServiceClient,
        destination_service_client::DestinationServiceClient,
        producer_service_client::ProducerServiceClient,
        receiver_service_client::ReceiverServiceClient, server_service_client::ServerServiceClient,
        trigger_service_client::TriggerServiceClient, worker_service_client::WorkerServiceClient,
    },
    transport::{Address, Link, Target},
};

pub const PAGE_SIZE: u32 = 1000;

const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(1))
    .with_jitter()
    .without_max_times();

/// Reconnects by itself on the call after a break.
#[derive(Clone)]
pub struct Client {
    pub target: Target,
    link: Link,
}

impl Client {
    /// Fails at once if nothing listens there.
    pub async fn connect(target: &Target) -> Result<Self> {
        let link = target.connect().await.map_err(|cause| {
            let advice = match target.tls() {
                Some(_) => "check --server and --ca-file",
                None => "start it with `triggerd serve`, or give --server",
            };
            let address = &target.address;
            Failure::Unreachable(format!("cannot reach the server at {address}: {cause}; {advice}"))
        })?;
        Ok(Self { target: target.clone(), link })
    }

    /// Connects on the first call.
    pub fn lazy(target: &Target) -> Result<Self> {
        Ok(Self { target: target.clone(), link: target.connect_lazy().context("use the address")? })
    }

    pub fn producer(&self) -> ProducerServiceClient<Link> {
        ProducerServiceClient::new(self.link.clone())
    }

    pub fn consumers(&self) -> ConsumerServiceClient<Link> {
        ConsumerServiceClient::new(self.link.clone())
    }

    pub fn triggers(&self) -> TriggerServiceClient<Link> {
        TriggerServiceClient::new(self.link.clone())
    }

    pub fn agents(&self) -> AgentServiceClient<Link> {
        AgentServiceClient::new(self.link.clone())
    }

    pub fn receivers(&self) -> ReceiverServiceClient<Link> {
        ReceiverServiceClient::new(self.link.clone())
    }

    pub fn destinations(&self) -> DestinationServiceClient<Link> {
        DestinationServiceClient::new(self.link.clone())
    }

    pub fn server(&self) -> ServerServiceClient<Link> {
        ServerServiceClient::new(self.link.clone())
    }

    pub fn worker(&self) -> WorkerServiceClient<Link> {
        WorkerServiceClient::new(self.link.clone())
    }

    /// Shows each response of a watch, and opens it again whenever it breaks.
    pub async fn follow<T>(
        &self,
        mut open: impl AsyncFnMut() -> Result<Response<Streaming<T>>, Status>,
        show: impl Fn(T) -> Result<()>,
    ) -> Result<()> {
        let mut retry = self.retry(Retry::FOR_EVER);
        loop {
            let call = async {
                let mut changes = open().await?.into_inner();
                retry.progressed();
                while let Some(change) = changes.message().await? {
                    show(change)?;
                }
                Ok::<_, Failure>(())
            };
            let failure = call.await.err().unwrap_or_else(cut_short);
            retry.after(failure).await?;
        }
    }

    /// Retries for up to `limit` without progress.
    pub fn retry(&self, limit: Duration) -> Retry {
        Retry { address: self.target.address.clone(), limit, outage: None }
    }
}

pub async fn all_pages<T>(
    mut fetch: impl AsyncFnMut(String) -> Result<(Vec<T>, String)>,
) -> Result<Vec<T>> {
    let (mut items, mut token) = fetch(String::new()).await?;
    while !token.is_empty() {
        let (more, next) = fetch(token).await?;
        items.extend(more);
        token = next;
    }
    Ok(items)
}

#[derive(clap::Args, Clone, Copy)]
pub struct RetryArgs {
    /// How long to keep retrying a broken transfer that makes no progress; 0 never retries
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = duration)]
    pub retry_for: Duration,
}

/// The one retry policy of the commands.
pub struct Retry {
    address: Address,
    limit: Duration,
    outage: Option<(Instant, ExponentialBackoff)>,
}

impl Retry {
    pub const FOR_EVER: Duration = Duration::MAX;

    /// Ends the outage: the next failure gets the whole limit again.
    pub fn progressed(&mut self) {
        self.outage = None;
    }

    /// Sleeps until the next try, or returns `failure` if trying again cannot help. Cancel-safe.
    pub async fn after(&mut self, failure: Failure) -> Result<()> {
        if failure.is_transient() { self.pause(failure).await } else { Err(failure) }
    }

    /// Sleeps until the next try, whatever the failure, unless the time is up. Cancel-safe.
    pub async fn pause(&mut self, failure: Failure) -> Result<()> {
        let (address, limit) = (&self.address, humantime::format_duration(self.limit));
        let first = self.outage.is_none();
        let (since, delays) = self.outage.get_or_insert_with(|| (Instant::now(), BACKOFF.build()));
        let left = self.limit.saturating_sub(since.elapsed());
        if left.is_zero() {
            let sentence = format!("{address}: {failure}; gave up after retrying for {limit}");
            return Err(failure.reworded(sentence));
        }
        if first && self.limit == Self::FOR_EVER {
            note(format_args!("{address}: {failure}; retrying"));
        } else if first {
            note(format_args!("{address}: {failure}; retrying for up to {limit}"));
        }
        sleep(delays.next().unwrap_or(left).min(left)).await;
        Ok(())
    }
}
