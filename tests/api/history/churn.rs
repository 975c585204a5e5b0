//! For the soak: clients that come on a new connection, use what the flows do not, and go.

use std::fs;

use tempfile::TempDir;
use triggerd::proto::{send_stream_request::Open, *};

use crate::{clients::*, harness::*, telemetry::scrape::Port};

pub struct Churn {
    http: Port,
    inbox: TempDir,
}

impl Churn {
    pub fn new() -> Self {
        Self { http: Port(free_address()), inbox: TempDir::new().unwrap() }
    }

    /// Continues a file that ends in its connections.
    pub fn more_config(&self) -> String {
        let (inbox, http) = (self.inbox.path().display(), &self.http.0);
        let directory = "{delete: true, quiet_time: 100ms}";
        format!("  inbox: {{url: 'file://{inbox}', directory: {directory}}}\nhttp_listen: {http}\n")
    }

    pub async fn begin(&self, server: &Server) {
        let mut files = Trigger { connection: "inbox".into(), ..trigger("files", &["*"], "") };
        files.rules[0].destination = "topic://unread".into();
        server.create_trigger(files).await.unwrap();
    }

    pub async fn visit(&self, server: &Server, visit: usize) {
        let (client, name) = (server.through(server.new_channel()), format!("visit{visit}"));
        fs::write(self.inbox.path().join(&name), &name).unwrap();
        subscribe(&client, &name).await;
        answer_a_request(&client, &name).await;
        abandon_a_live_upload(&client, &name).await;
        if visit.is_multiple_of(5) {
            self.http.scrape().await;
            // It ends by itself, after five minutes.
            client.create_consumer(consumer("", "idle")).await.unwrap();
        }
    }
}

async fn delete_consumer(client: &Server, name: &str, discard_backlog: bool) {
    let request = DeleteConsumerRequest { name: name.into(), discard_backlog };
    client.consumers().delete_consumer(request).await.unwrap();
}

async fn subscribe(client: &Server, name: &str) {
    let (selector, durable_subscription) = (format!("visit = '{name}'"), name.to_owned());
    let definition = Consumer { selector, durable_subscription, ..consumer(name, "topic://news") };
    client.create_consumer(definition).await.unwrap();
    let delayed = Message { delivery_time: in_millis(10), priority: Some(7), ..message("news") };
    let messages = [delayed, message("more")].map(|news| with_text(news, "visit", name));
    client.send("topic://news", messages).await;
    client.acknowledge(&[client.next_delivery(name).await]).await.unwrap();
    client.next_delivery(name).await;
    delete_consumer(client, name, true).await;
}

async fn answer_a_request(client: &Server, name: &str) {
    let watching = WatchTriggersRequest::default();
    let _watch = client.triggers().watch_triggers(watching).await.unwrap();
    let mut definition = trigger(name, &["questions"], name);
    definition.rules[0].filter = format!("body.visit == '{name}'");
    client.create_trigger(definition).await.unwrap();
    let mut worker = client.worker(&[name], 0).await;
    let request = RequestRequest {
        destination: "questions".into(),
        message: Some(message(format!(r#"{{"visit": "{name}"}}"#))),
        ..Default::default()
    };
    let answering = async {
        let sends = vec![Outgoing { message: Some(message("answer")), ..Default::default() }];
        let invocation = worker.next().await;
        worker.report(Outcome { sends, ..outcome(&invocation, OutcomeKind::Success) });
    };
    let mut producer = client.producer();
    tokio::join!(producer.request(request), answering).0.unwrap();
    client.await_depth("questions", 0).await;
    let request = DeleteTriggerRequest { name: name.into(), ..Default::default() };
    client.triggers().delete_trigger(request).await.unwrap();
}

async fn abandon_a_live_upload(client: &Server, name: &str) {
    client.create_consumer(consumer(name, "q")).await.unwrap();
    let upload = Upload::open(client, Open { live: true, ..open("") }).await;
    upload.write(0, &noise(100_000)).await;
    let next = ReceiveStreamRequest { timeout: PATIENCE.try_into().ok(), ..next_of(name) };
    let mut download = Download::open(client, next).await;
    download.chunk().await.unwrap();
    upload.cancel().await;
    assert_eq!(refusal(download.rest().await).1, "UPLOAD_ABORTED");
    client.await_depth("q", 0).await;
    delete_consumer(client, name, false).await;
}
