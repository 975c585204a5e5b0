//! The Kafka provider against a real broker.

mod connecting;
mod groups;
mod native;
mod records;
mod topics;

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use triggerd::{
    message::{Destination, Message, random_token},
    provider::{
        Backlog, Credit, Provider, Received, Settlement, Subscription, kafka::open,
        remote::Settings,
    },
};

use self::native::Native;
use super::broker::Broker;

const PATIENCE: Duration = Duration::from_secs(60);
const PLENTY: Credit = Credit { count: 1000, bytes: 16 << 20 };

mod conformance {
    use super::{super::broker::Relayed, open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("kafka", "URL", open).await
    );
}

/// A provider and a native client on one broker, with a queue that does not exist yet.
struct Rig {
    provider: Arc<dyn Provider>,
    native: Native,
    name: String,
    queue: Backlog,
    broker: Broker,
}

impl Rig {
    async fn new() -> Self {
        Self::with(|_| {}).await
    }

    async fn with(change: impl FnOnce(&mut Settings)) -> Self {
        let (broker, name) = (Broker::take("kafka").await, format!("test-{}", random_token()));
        let mut settings = broker.settings("URL");
        let native = Native::new(&settings);
        change(&mut settings);
        let queue = backlog(Destination::queue(&name));
        Self { provider: open(settings).unwrap(), native, name, queue, broker }
    }

    /// As another process would have it.
    fn rival(&self) -> Arc<dyn Provider> {
        open(self.broker.settings("URL")).unwrap()
    }

    fn group(&self) -> String {
        format!("triggerd.{}", self.name)
    }

    async fn send(&self, messages: impl IntoIterator<Item = Message>) {
        let messages = messages.into_iter().collect();
        self.provider.send(&self.queue.destination, messages).await.unwrap();
    }

    async fn subscribe(&self) -> Arc<dyn Subscription> {
        self.provider.subscribe(&self.queue).await.unwrap()
    }

    async fn depth(&self) -> u64 {
        self.provider.depth(&self.queue.destination).await.unwrap().unwrap().messages
    }
}

fn backlog(destination: Destination) -> Backlog {
    Backlog { destination, durable: None, selector: None }
}

fn message(body: impl ToString) -> Message {
    Message { id: random_token(), body: body.to_string().into(), ..Message::default() }
}

fn bodies(taken: &[Received]) -> Vec<String> {
    taken.iter().map(|each| String::from_utf8_lossy(&each.message.body).into()).collect()
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    timeout(PATIENCE, work).await.expect("it took too long")
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    soon(async {
        while !condition().await {
            sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

async fn take(from: &Arc<dyn Subscription>, count: usize) -> Vec<Received> {
    let mut taken = Vec::new();
    while let count @ 1.. = count - taken.len() {
        soon(from.wait(count)).await.unwrap();
        taken.extend(from.fetch(Credit { count, ..PLENTY }).await.unwrap());
    }
    taken
}

async fn settle<'a>(
    at: &Arc<dyn Subscription>,
    taken: impl IntoIterator<Item = &'a Received>,
    settlement: Settlement,
) {
    at.settle(taken.into_iter().map(|each| each.tag).collect(), settlement).await.unwrap();
}
