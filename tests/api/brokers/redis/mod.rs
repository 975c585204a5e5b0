//! The Redis Streams provider.

mod faults;
mod flow;
mod interop;
mod leases;
mod space;

use std::{collections::HashMap, sync::Arc, time::Duration};

use redis::{AsyncConnectionConfig, FromRedisValue, Value, aio::MultiplexedConnection, cmd};
use triggerd::{
    error::Result,
    message::{Destination, Message, random_token},
    provider::{
        Credit, Provider, Received, Settlement, Subscription, SubscriptionSpec, redis::open,
        remote::Settings,
    },
};

use super::broker::Broker;

mod conformance {
    use super::{super::broker::Relayed, open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("redis", "URL", open).await
    );
}

const PATIENCE: Duration = Duration::from_secs(60);
const PLENTY: Credit = Credit { count: 5000, bytes: 16 << 20 };
/// No test lasts long enough to see it pass.
const LONG_LEASE: Duration = Duration::from_secs(3600);

/// An empty Redis, with a provider and a native client.
struct Rig {
    provider: Arc<dyn Provider>,
    native: MultiplexedConnection,
    broker: Broker,
}

impl Rig {
    async fn new() -> Self {
        let broker = Broker::take("redis").await;
        let client = redis::Client::open(broker.env("URL")).unwrap();
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let native = client.get_multiplexed_async_connection_with_config(&config).await.unwrap();
        let rig = Self { provider: open(broker.settings("URL")).unwrap(), native, broker };
        rig.run("FLUSHALL").await;
        rig
    }

    /// Another provider, as in another process.
    fn open(&self, change: impl FnOnce(&mut Settings)) -> Arc<dyn Provider> {
        let mut settings = self.broker.settings("URL");
        change(&mut settings);
        open(settings).unwrap()
    }

    /// Runs a native command, whose arguments are separated by spaces.
    async fn ask<T: FromRedisValue>(&self, line: &str) -> T {
        let words: Vec<_> = line.split(' ').collect();
        cmd(words[0]).arg(&words[1..]).query_async(&mut self.native.clone()).await.unwrap()
    }

    async fn run(&self, line: &str) {
        self.ask::<Value>(line).await;
    }

    async fn length(&self, key: &str) -> usize {
        self.ask(&format!("XLEN {key}")).await
    }

    /// The names in the answer to `XINFO GROUPS` or `XINFO CONSUMERS`.
    async fn names(&self, subject: &str) -> Vec<String> {
        let rows: Vec<HashMap<String, Value>> = self.ask(&format!("XINFO {subject}")).await;
        rows.iter().map(|row| String::from_redis_value_ref(&row["name"]).unwrap()).collect()
    }
}

struct Taker(Arc<dyn Subscription>);

impl Taker {
    async fn new(provider: &Arc<dyn Provider>, from: &SubscriptionSpec) -> Self {
        Self(provider.subscribe(from).await.unwrap())
    }

    async fn take(&self, count: usize) -> Vec<Received> {
        let mut taken = Vec::new();
        soon(async {
            while let wanted @ 1.. = count - taken.len() {
                self.0.wait(wanted).await.unwrap();
                taken.extend(self.0.fetch(Credit { count: wanted, ..PLENTY }).await.unwrap());
            }
        })
        .await;
        taken
    }

    async fn fetch(&self) -> Vec<Received> {
        self.0.fetch(PLENTY).await.unwrap()
    }

    async fn settle(&self, taken: &[Received], settlement: Settlement) {
        self.0.settle(tags(taken), settlement).await.unwrap();
    }
}

fn spec(destination: &str) -> SubscriptionSpec {
    SubscriptionSpec { destination: destination.parse().unwrap(), durable: None, selector: None }
}

fn durable(topic: &str, name: &str) -> SubscriptionSpec {
    SubscriptionSpec { durable: Some(name.to_owned()), ..spec(topic) }
}

fn message(number: usize) -> Message {
    Message { id: random_token(), body: number.to_string().into(), ..Message::default() }
}

async fn send(
    provider: &Arc<dyn Provider>,
    to: &str,
    numbers: impl IntoIterator<Item = usize>,
) -> Result<()> {
    let to: Destination = to.parse().unwrap();
    provider.send(&to, numbers.into_iter().map(message).collect()).await
}

fn number(message: &Message) -> usize {
    str::from_utf8(&message.body).unwrap().parse().unwrap()
}

fn numbers(taken: &[Received]) -> Vec<usize> {
    taken.iter().map(|received| number(&received.message)).collect()
}

fn counts(taken: &[Received]) -> Vec<u32> {
    taken.iter().map(|received| received.delivery_count).collect()
}

fn tags(taken: &[Received]) -> Vec<u64> {
    taken.iter().map(|received| received.tag).collect()
}

async fn depth(provider: &Arc<dyn Provider>, destination: &str) -> u64 {
    provider.depth(&destination.parse().unwrap()).await.unwrap().unwrap().messages
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("it took too long")
}

async fn until(condition: impl AsyncFn() -> bool) {
    soon(async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}
