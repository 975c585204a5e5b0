//! Replicas that share a broker and PostgreSQL. Where the broker does not matter, it is Redis.

mod declared;
mod definitions;
mod failover;
mod keys;
mod orders;
mod outage;

use std::time::Duration;

use futures_util::future::{join_all, select_all};
use tokio::time::timeout;
use triggerd::proto::*;
use url::Url;

use super::{broker::Broker, relay::Relay};
use crate::{
    harness::*,
    trigger_rig::{NAME, Rig, SERVICE},
};

/// Short, so that tests can see it pass.
const LEASE: Duration = Duration::from_secs(4);

/// An empty broker, and an empty schema.
struct Site {
    schema: String,
    database: Broker,
    broker: Broker,
    broker_lease: Duration,
}

impl Site {
    async fn on(broker: &'static str) -> Self {
        let broker = Broker::take_empty(broker).await;
        let schema = format!("s{}", rand::random::<u64>());
        Self { schema, database: Broker::take("postgres").await, broker, broker_lease: LEASE }
    }

    async fn new() -> Self {
        Self::on("redis").await
    }

    fn url(&self) -> Url {
        self.database.env("URL").parse().unwrap()
    }

    fn state(&self, url: &Url, lease: Duration) -> String {
        format!("state: {{url: '{url}', schema: {}, lease: {lease:?}}}", self.schema)
    }

    /// The connection `own` leads to the embedded broker.
    fn connections(&self) -> String {
        let default =
            format!("{{url: '{}', lease: {:?}}}", self.broker.env("URL"), self.broker_lease);
        format!("connections: {{default: {default}, own: {{url: embedded}}}}")
    }

    async fn replica_with(&self, url: &Url, lease: Duration) -> Rig {
        Rig(Server::with_config(&format!("{}\n{}", self.state(url, lease), self.connections()))
            .await)
    }

    async fn replicas<const COUNT: usize>(&self) -> [Rig; COUNT] {
        let url = self.url();
        let all = join_all((0..COUNT).map(|_| self.replica_with(&url, LEASE))).await;
        join_all(all.iter().map(|replica| replica.await_state())).await;
        all.try_into().ok().unwrap()
    }

    /// A replica that is cut off from PostgreSQL when the relay is dropped.
    async fn relayed_replica(&self) -> (Rig, Relay) {
        let (relay, url) = self.database.relay(self.url()).await;
        let replica = self.replica_with(&url, LEASE).await;
        replica.await_state().await;
        (replica, relay)
    }

    async fn mend(&self, port: u16) -> Relay {
        Relay::start(port, self.url().port().unwrap()).await
    }
}

impl Rig {
    /// Waits until it has read the shared definitions.
    async fn await_state(&self) {
        eventually(async || {
            (self.find("none").await.err()?.code() == tonic::Code::NotFound).then_some(())
        })
        .await;
    }

    async fn find(&self, name: &str) -> Result<Trigger, tonic::Status> {
        Ok(self.triggers().get_trigger(GetTriggerRequest { name: name.into() }).await?.into_inner())
    }

    async fn await_cause(&self, part: &str) -> TriggerStatus {
        let status = async || self.find(NAME).await.ok()?.status;
        eventually(async || status().await.filter(|status| status.cause.contains(part))).await
    }

    async fn await_running(&self) {
        let runs = |status: &TriggerStatus| {
            status.cause.is_empty() && status.receivers.iter().all(|receiver| receiver.connected)
        };
        eventually(async || self.find(NAME).await.ok()?.status.filter(runs)).await;
    }

    /// Steers a source's messages to or from this replica.
    async fn set_source(&self, queue: &str, state: ReceiverState) {
        let name = format!("triggers/{NAME}/{queue}");
        let request = SetReceiverStateRequest { name, state: state.into() };
        let mut receivers = receiver_service_client::ReceiverServiceClient::new(self.channel());
        receivers.set_receiver_state(request).await.unwrap();
    }
}

/// A worker on each, once the trigger runs on all.
async fn serve_all(replicas: &[Rig]) -> Vec<Worker> {
    let workers = join_all(replicas.iter().map(|replica| replica.worker(&[SERVICE], 0))).await;
    join_all(replicas.iter().map(|replica| replica.await_running())).await;
    workers
}

/// The next invocation of any worker, and which has it. Cancel-safe.
async fn next_of_any(workers: &mut [Worker]) -> (usize, Invocation) {
    let (invocation, index, _) = select_all(workers.iter_mut().map(|w| Box::pin(w.next()))).await;
    (index, invocation)
}

/// Answers `count` invocations with success, and checks that no more come.
async fn succeed_exactly(workers: &mut [Worker], count: usize) -> Vec<Invocation> {
    let mut all = Vec::new();
    while all.len() < count {
        let (index, invocation) = next_of_any(workers).await;
        workers[index].answer(&invocation, OutcomeKind::Success);
        all.push(invocation);
    }
    let extra = timeout(Duration::from_millis(500), next_of_any(workers)).await;
    assert!(extra.is_err(), "one too many: {extra:?}");
    all
}

fn keyed(key: impl ToString) -> Message {
    with_text(message(key.to_string()), "activation", key)
}

fn copy_of(id: impl ToString) -> Message {
    with_text(message(id.to_string()), "uuid", id)
}

fn joined(kind: JoinType, timeout: u64) -> Trigger {
    let join = Join { r#type: kind.into(), timeout: millis(timeout), ..Default::default() };
    Trigger { join: Some(join), max_concurrency: 16, ..trigger(NAME, &["left", "right"], SERVICE) }
}
