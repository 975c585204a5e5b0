use std::{process::Stdio, sync::Arc, time::Duration};

use async_nats::{
    Client,
    jetstream::{self, Context},
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};
pub use triggerd::provider::nats::{client, open};
use triggerd::{
    backoff,
    error::{Error, Result},
    message::{Destination, Message, random_token},
    provider::{Backlog, Credit, Provider, Received, Settlement, Subscription, remote::Settings},
};

use super::super::{broker::Broker, relay::Relay};

pub const PLENTY: Credit = Credit { count: 1000, bytes: 16 << 20 };
/// Too long for a test to pass by waiting for it.
pub const LONG_LEASE: Duration = Duration::from_secs(600);

/// A provider behind a relay, and a native client beside it.
pub struct Rig {
    pub provider: Arc<dyn Provider>,
    pub native: Client,
    pub jetstream: Context,
    pub relay: Relay,
    pub broker: Broker,
}

impl Rig {
    pub async fn new() -> Self {
        Self::with(|settings| settings.lease = LONG_LEASE).await
    }

    pub async fn with(change: impl FnOnce(&mut Settings)) -> Self {
        let broker = Broker::take("nats").await;
        let mut settings = broker.settings("URL");
        let native = client::connect(&settings).await.unwrap();
        let relay;
        (relay, settings.url) = broker.relay(settings.url).await;
        change(&mut settings);
        let jetstream = jetstream::new(native.clone());
        Self { provider: open(settings).unwrap(), native, jetstream, relay, broker }
    }

    /// Stands for another process, and does not go through the relay.
    pub fn rival(&self) -> Arc<dyn Provider> {
        open(self.broker.settings("URL")).unwrap()
    }

    pub async fn api(&self, path: &str, request: Value) -> Value {
        let request = if request.is_null() { String::new() } else { request.to_string() };
        let answer = self.native.request(format!("$JS.API.{path}"), request.into()).await.unwrap();
        let answer: Value = serde_json::from_slice(&answer.payload).unwrap();
        assert!(answer["error"].is_null(), "{answer}");
        answer
    }

    /// Creates a stream, and returns its name. Unless `config` says otherwise, that is also its
    /// one subject.
    pub async fn stream(&self, mut config: Value) -> String {
        let name = random_token();
        config["name"] = json!(name);
        self.api(&format!("STREAM.CREATE.{name}"), config).await;
        name
    }

    pub async fn consumer(&self, stream: &str, name: &str, mut config: Value) {
        config["durable_name"] = json!(name);
        let request = json!({"stream_name": stream, "config": config});
        self.api(&format!("CONSUMER.CREATE.{stream}.{name}"), request).await;
    }

    pub async fn stream_of(&self, backlog: &Backlog) -> String {
        self.jetstream.stream_by_subject(backlog.destination.name()).await.unwrap()
    }

    pub async fn try_send(&self, to: &Backlog, messages: Vec<Message>) -> Result<()> {
        soon(self.provider.send(&to.destination, messages)).await
    }

    pub async fn send(&self, to: &Backlog, numbers: impl IntoIterator<Item = usize>) {
        self.try_send(to, numbers.into_iter().map(message).collect()).await.unwrap();
    }

    /// Waits for the connection if it has to.
    pub async fn subscribe(&self, to: &Backlog) -> Arc<dyn Subscription> {
        soon(backoff::persist(|| self.provider.subscribe(to), |_| {})).await.unwrap()
    }

    pub async fn refusal(&self, to: &Backlog) -> Error {
        soon(self.provider.subscribe(to)).await.err().expect("a refusal")
    }
}

/// Another server like the broker's, with these lines of configuration, and its address.
pub async fn server_with(broker: &Broker, lines: &str) -> (Child, String) {
    let dir = tempfile::tempdir_in(broker.file("")).unwrap().keep();
    let config = format!("listen: \"127.0.0.1:-1\"\njetstream {{ store_dir: {dir:?} }}\n{lines}");
    std::fs::write(dir.join("conf"), config).unwrap();
    let mut command = Command::new(format!("/proc/{}/exe", broker.env("PID")));
    command.arg("--config").arg(dir.join("conf")).current_dir(broker.file(""));
    let mut server = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines();
    loop {
        let line = soon(log.next_line()).await.unwrap().expect("the server ended");
        if let Some((_, address)) = line.split_once("client connections on ") {
            tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
            return (server, address.to_owned());
        }
    }
}

pub fn backlog(destination: &str, durable: Option<&str>) -> Backlog {
    let destination: Destination = destination.parse().unwrap();
    Backlog { destination, durable: durable.map(Into::into), selector: None }
}

pub fn queue() -> Backlog {
    backlog(&random_token(), None)
}

pub fn message(number: usize) -> Message {
    Message { id: random_token(), body: number.to_string().into(), ..Message::default() }
}

pub fn numbers(taken: &[Received]) -> Vec<usize> {
    taken.iter().map(|one| str::from_utf8(&one.message.body).unwrap().parse().unwrap()).collect()
}

pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it took too long")
}

pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    })
    .await;
}

pub async fn take(from: &Arc<dyn Subscription>, count: usize) -> Vec<Received> {
    let mut taken = Vec::new();
    while let wanted @ 1.. = count - taken.len() {
        soon(from.wait(wanted)).await.unwrap();
        taken.extend(from.fetch(Credit { count: wanted, ..PLENTY }).await.unwrap());
    }
    taken
}

/// The numbers of the messages that are there now.
pub async fn available(from: &Arc<dyn Subscription>) -> Vec<usize> {
    numbers(&from.fetch(PLENTY).await.unwrap())
}

pub async fn settle(on: &Arc<dyn Subscription>, taken: &[Received], how: Settlement) {
    on.settle(taken.iter().map(|one| one.tag).collect(), how).await.unwrap();
}
