//! The RabbitMQ provider, against a real broker and beside its native client.

mod faults;
mod flow;
mod native;

use std::{ops::Range, sync::Arc, time::Duration};

use lapin::{
    Channel, Connection,
    options::QueueDeclareOptions,
    types::{AMQPValue, FieldTable},
};
use triggerd::{
    error::Result,
    message::{Destination, Message, random_token},
    provider::{
        Backlog, Credit, Provider, Received, Settlement, Subscription, rabbitmq::open,
        remote::Settings,
    },
};

use super::broker::Broker;

const PLENTY: Credit = Credit { count: 1000, bytes: 16 << 20 };

mod conformance {
    use super::{super::broker::Relayed, open};

    triggerd::conformance_tests!(
        #[ignore = "needs scripts/broker"]
        Relayed::new("rabbitmq", "URL", open).await
    );
}

struct Rig {
    provider: Arc<dyn Provider>,
    native: Channel,
    connection: Connection,
    broker: Broker,
}

struct Taker(Arc<dyn Subscription>);

impl Rig {
    async fn new() -> Self {
        Self::with(|_| {}).await
    }

    async fn with(change: impl FnOnce(&mut Settings)) -> Self {
        let broker = Broker::take("rabbitmq").await;
        let mut settings = broker.settings("URL");
        change(&mut settings);
        let url = format!("{}/%2f", broker.env("AMQP_URL"));
        let connection = Connection::connect(&url, Default::default()).await.unwrap();
        let native = connection.create_channel().await.unwrap();
        native.confirm_select(Default::default()).await.unwrap();
        Self { provider: open(settings).unwrap(), native, connection, broker }
    }

    /// A durable queue that a native program has declared.
    async fn declare(&self, arguments: &[(&str, AMQPValue)]) -> Backlog {
        let (queue, durable) = (queue(), QueueDeclareOptions::durable());
        self.native.queue_declare(name(&queue), durable, table(arguments)).await.unwrap();
        queue
    }

    async fn try_send(&self, to: &Backlog, numbers: Range<usize>) -> Result<()> {
        soon(self.provider.send(&to.destination, numbers.map(message).collect())).await
    }

    async fn send(&self, to: &Backlog, numbers: Range<usize>) {
        self.try_send(to, numbers).await.unwrap();
    }

    async fn subscribe(&self, to: &Backlog) -> Taker {
        Taker(soon(self.provider.subscribe(to)).await.unwrap())
    }
}

impl Taker {
    async fn take(&self, count: usize) -> Vec<Received> {
        let mut taken = Vec::new();
        while let count @ 1.. = count - taken.len() {
            soon(self.0.wait(count)).await.unwrap();
            taken.extend(soon(self.0.fetch(Credit { count, ..PLENTY })).await.unwrap());
        }
        taken
    }

    async fn expect(&self, expected: Range<usize>) -> Vec<Received> {
        let taken = self.take(expected.len()).await;
        assert_eq!(numbers(&taken), Vec::from_iter(expected));
        taken
    }

    async fn expect_nothing(&self) {
        assert_eq!(numbers(&soon(self.0.fetch(PLENTY)).await.unwrap()), [0; 0]);
    }

    async fn settle(&self, taken: &[Received], settlement: Settlement) {
        let tags = taken.iter().map(|received| received.tag).collect();
        soon(self.0.settle(tags, settlement)).await.unwrap();
    }
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it took too long")
}

async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
}

fn backlog(destination: Destination) -> Backlog {
    Backlog { destination, durable: None, selector: None }
}

fn queue() -> Backlog {
    backlog(Destination::queue(&random_token()))
}

fn durable() -> Backlog {
    Backlog { durable: Some("kept".into()), ..backlog(Destination::topic(&random_token())) }
}

fn name(backlog: &Backlog) -> lapin::types::ShortString {
    backlog.destination.name().into()
}

fn table(entries: &[(&str, AMQPValue)]) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, value) in entries {
        table.insert((*name).into(), value.clone());
    }
    table
}

fn text(text: &str) -> AMQPValue {
    AMQPValue::LongString(text.into())
}

fn message(number: usize) -> Message {
    Message { id: number.to_string(), body: "body".into(), ..Message::default() }
}

fn numbers(taken: &[Received]) -> Vec<usize> {
    taken.iter().map(|received| received.message.id.parse().unwrap()).collect()
}
