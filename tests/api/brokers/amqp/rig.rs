//! A provider and a native client on one broker.

use std::sync::Arc;

use fe2o3_amqp::{
    Connection, Receiver, Sender, Session,
    connection::ConnectionHandle,
    link::delivery::Sendable,
    session::SessionHandle,
    types::{
        messaging::{
            ApplicationProperties, Body, Message as NativeMessage, Properties, SerializableBody,
            Source, Target,
        },
        primitives::{SimpleValue, Value as NativeValue},
    },
};
use serde_json::{Value as Json, json};
use tokio::time::timeout;
use triggerd::{
    error::Result,
    message::{Destination, Message, random_token},
    provider::{
        Credit, Provider, Received, Settlement, Subscription, SubscriptionSpec, remote::Settings,
    },
    selector::Selector,
};

use super::{super::broker::Broker, open};
use crate::harness::PATIENCE;

pub const PLENTY: Credit = Credit { count: 2000, bytes: 16 << 20 };

pub struct Rig {
    pub provider: Arc<dyn Provider>,
    pub native: Native,
    pub broker: Broker,
}

pub struct Native {
    pub session: SessionHandle<()>,
    _connection: ConnectionHandle<()>,
}

impl Rig {
    pub async fn artemis() -> Self {
        Self::with(|_| {}).await
    }

    pub async fn with(change: impl FnOnce(&mut Settings)) -> Self {
        let broker = Broker::take("artemis").await;
        let mut settings = broker.settings("URL");
        change(&mut settings);
        let native = Native::connect(broker.env("URL")).await;
        Self { provider: open(settings).unwrap(), native, broker }
    }

    pub async fn send(&self, to: &SubscriptionSpec, messages: impl IntoIterator<Item = Message>) {
        self.try_send(to, messages).await.unwrap();
    }

    pub async fn try_send(
        &self,
        to: &SubscriptionSpec,
        messages: impl IntoIterator<Item = Message>,
    ) -> Result<()> {
        self.provider.send(&to.destination, messages.into_iter().collect()).await
    }

    pub async fn subscribe(&self, spec: &SubscriptionSpec) -> Arc<dyn Subscription> {
        self.provider.subscribe(spec).await.unwrap()
    }

    /// Acknowledges and returns what is there now.
    pub async fn drain(&self, spec: &SubscriptionSpec) -> Vec<Message> {
        let (subscription, mut all) = (self.subscribe(spec).await, Vec::new());
        while let fetched = subscription.fetch(PLENTY).await.unwrap()
            && !fetched.is_empty()
        {
            settle(&*subscription, &fetched, Settlement::Acknowledge).await;
            all.extend(fetched.into_iter().map(|received| received.message));
        }
        subscription.close().await;
        all
    }
}

impl Native {
    pub async fn connect(url: &str) -> Self {
        let mut connection = Connection::open(random_token(), url).await.unwrap();
        Self { session: Session::begin(&mut connection).await.unwrap(), _connection: connection }
    }

    pub async fn send<T: SerializableBody>(&mut self, queue: &str, message: NativeMessage<T>) {
        let target = Target::builder().address(queue).capabilities(vec!["queue".into()]).build();
        let link = Sender::builder().name(random_token()).target(target);
        let mut sender = link.attach(&mut self.session).await.unwrap();
        let outcome = sender.send(Sendable::builder().message(message).build()).await.unwrap();
        assert!(outcome.is_accepted(), "{outcome:?}");
        sender.close().await.unwrap();
    }

    pub async fn receive(&mut self, queue: &str) -> NativeMessage<Body<NativeValue>> {
        next(Receiver::attach(&mut self.session, random_token(), queue).await.unwrap()).await
    }

    /// Runs an operation of Artemis's management.
    pub async fn manage(&mut self, operation: &str, arguments: Json) -> Json {
        let source = Source::builder().dynamic(true).build();
        let link = Receiver::builder().name(random_token()).source(source);
        let answers = link.attach(&mut self.session).await.unwrap();
        let reply_to = answers.source().clone().unwrap().address.unwrap();
        let orders = ApplicationProperties::builder()
            .insert("_AMQ_ResourceName", "broker")
            .insert("_AMQ_OperationName", operation);
        let request = NativeMessage::builder()
            .properties(Properties::builder().reply_to(reply_to).build())
            .application_properties(orders.build());
        self.send("activemq.management", request.value(arguments.to_string()).build()).await;
        let answer = next(answers).await;
        let succeeded = answer.application_properties.unwrap().0;
        let text = match answer.body.try_into_value() {
            Ok(NativeValue::String(text)) => text,
            _ => "[null]".into(),
        };
        assert_eq!(
            succeeded.get("_AMQ_OperationSucceeded"),
            Some(&SimpleValue::Bool(true)),
            "{text}"
        );
        serde_json::from_str::<Json>(&text).unwrap()[0].take()
    }

    pub async fn create_queue(&mut self, mut configuration: Json) {
        configuration["auto-create-address"] = true.into();
        self.manage("createQueue", json!([configuration.to_string()])).await;
    }

    pub async fn configure(&mut self, address: &SubscriptionSpec, settings: Json) {
        self.manage("addAddressSettings", json!([name(address), settings.to_string()])).await;
    }

    pub async fn has_address(&mut self, name: &str) -> bool {
        let all = self.manage("getAddressNames", json!([])).await;
        all.as_array().unwrap().contains(&name.into())
    }
}

async fn next(mut receiver: Receiver) -> NativeMessage<Body<NativeValue>> {
    let delivery = timeout(PATIENCE, receiver.recv()).await.unwrap().unwrap();
    receiver.accept(&delivery).await.unwrap();
    receiver.close().await.unwrap();
    delivery.into_message()
}

pub fn spec(destination: Destination) -> SubscriptionSpec {
    SubscriptionSpec { destination, durable: None, selector: None }
}

pub fn queue() -> SubscriptionSpec {
    spec(Destination::queue(&random_token()))
}

pub fn topic() -> SubscriptionSpec {
    spec(Destination::topic(&random_token()))
}

pub fn durable(topic: &SubscriptionSpec, name: &str) -> SubscriptionSpec {
    SubscriptionSpec { durable: Some(name.into()), ..topic.clone() }
}

pub fn selecting(from: &SubscriptionSpec, selector: &str) -> SubscriptionSpec {
    SubscriptionSpec { selector: Selector::parse(selector).unwrap(), ..from.clone() }
}

pub fn name(spec: &SubscriptionSpec) -> &str {
    spec.destination.name()
}

/// A message with `text` as its id and body.
pub fn named(text: impl ToString) -> Message {
    Message { id: text.to_string(), body: text.to_string().into(), ..Message::default() }
}

pub fn ids<'a>(messages: impl IntoIterator<Item = &'a Message>) -> Vec<&'a str> {
    messages.into_iter().map(|message| &*message.id).collect()
}

/// Waits for exactly `count` messages.
pub async fn take(from: &dyn Subscription, count: usize) -> Vec<Received> {
    let mut taken = Vec::new();
    while let count @ 1.. = count - taken.len() {
        timeout(PATIENCE, from.wait(count)).await.unwrap().unwrap();
        taken.extend(from.fetch(Credit { count, ..PLENTY }).await.unwrap());
    }
    taken
}

pub async fn settle(from: &dyn Subscription, taken: &[Received], how: Settlement) {
    from.settle(taken.iter().map(|received| received.tag).collect(), how).await.unwrap();
}
