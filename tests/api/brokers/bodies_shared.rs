//! Servers that share a broker and a directory of bodies. Redis stands for any broker.

use std::{fs, net::TcpListener, time::Duration};

use bytes::Bytes;
use tempfile::TempDir;
use tonic::{Code, Status};
use triggerd::{
    body::objects::{Files, Objects},
    message::{Destination, random_token},
    proto::{send_stream_request::Open, *},
    provider::registry,
};

use super::{
    bodies::{await_nothing_stored, server},
    broker::Broker,
};
use crate::{clients::*, harness::*};

const BROKER_LIMIT: usize = 256 << 10;

struct Rig {
    one: Server,
    other: Server,
    queue: String,
    store: Files,
    dir: TempDir,
    broker: Broker,
}

impl Rig {
    /// Only `one` has a retention.
    async fn new() -> Self {
        let (broker, dir) = (Broker::take("redis").await, TempDir::new().unwrap());
        let url = format!("url: 'file://{}'", dir.path().display());
        let limit = format!("max_message_size: {BROKER_LIMIT}B");
        let one = server(&broker, &url, &format!("{limit}, body_retention: 1h")).await;
        let other = server(&broker, &url, &limit).await;
        Self { one, other, queue: random_token(), store: Files::new(dir.path()), dir, broker }
    }

    /// Waits until one reference is all that keeps a body, and has the server sweep.
    async fn await_kept_by(&mut self, kind: &str) {
        eventually(async || {
            let mut lasting = self.store.list("references").await.unwrap();
            lasting.retain(|name| !name.contains("/until-"));
            matches!(&lasting[..], [only] if only.contains(kind)).then_some(())
        })
        .await;
        tokio::time::sleep(Duration::from_millis(1500)).await;
        self.one.crash().await;
        self.other.crash().await;
    }
}

async fn stream(server: &Server, open: Open, data: &Bytes) -> Result<SendStreamResponse, Status> {
    let upload = Upload::open(server, open).await;
    upload.write(0, data).await;
    upload.finish(None).await
}

async fn next(server: &Server, consumer: &str) -> Download {
    let timeout = PATIENCE.try_into().ok();
    Download::open(server, ReceiveStreamRequest { timeout, ..next_of(consumer) }).await
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_dead_letter_keeps_its_body_for_another_server() {
    let (mut rig, data) = (Rig::new().await, noise(2 * MIB));
    let name = rig.queue.clone();
    rig.one.send(&rig.queue, [carrying(&data)]).await;
    rig.other.create_trigger(trigger(&name, &[&rig.queue], "s")).await.unwrap();
    let mut worker = rig.other.worker(&["s"], 0).await;
    let invocation = worker.next().await;
    worker.answer(&invocation, OutcomeKind::FatalError);
    rig.one.await_depth(&rig.queue, 0).await;
    rig.await_kept_by("copy").await;

    rig.one.create_consumer(consumer("c", &format!("dead.trigger.{name}"))).await.unwrap();
    let mut download = next(&rig.one, "c").await;
    download.expect(&data).await;
    rig.one.close_stream(&download.start, false).await.unwrap();
    await_nothing_stored(&rig.store).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_join_part_keeps_its_body_from_other_servers() {
    let (mut rig, data) = (Rig::new().await, noise(2 * MIB));
    let [left, right] = ["left", "right"].map(|side| format!("{}.{side}", rig.queue));
    let join = Some(Join { r#type: JoinType::And.into(), ..Default::default() });
    let joined = Trigger { join, ..trigger(&rig.queue, &[&left, &right], "s") };
    let keyed = |message| with_text(message, "activation", "key");
    rig.other.create_trigger(joined).await.unwrap();
    rig.one.send(&left, [keyed(carrying(&data))]).await;
    rig.one.await_depth(&left, 0).await;
    rig.await_kept_by("server").await;

    rig.one.send(&right, [keyed(message("small"))]).await;
    let mut worker = rig.other.worker(&["s"], 0).await;
    let invocation = worker.next().await;
    Download::open(&rig.other, held(&invocation.deliveries[0])).await.expect(&data).await;
    worker.answer(&invocation, OutcomeKind::Success);
    await_nothing_stored(&rig.store).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_foreign_message_that_fills_the_broker_still_becomes_a_dead_letter() {
    let rig = Rig::new().await;
    let native = registry::open(rig.broker.settings("URL")).unwrap();
    let headers = Message { id: "full".into(), expire_time: in_millis(0), ..Default::default() };
    let data = noise(BROKER_LIMIT - native.header_bytes(&headers));
    let full = Message { body: data.clone(), ..headers };
    native.send(&Destination::queue(&rig.queue), vec![full]).await.unwrap();
    rig.one.create_consumer(consumer(&rig.queue, &rig.queue)).await.unwrap();
    assert!(rig.one.receive(&rig.queue, 1).await.is_empty());
    rig.one.await_depth(&rig.queue, 0).await;
    assert_eq!(rig.store.list("bodies").await.unwrap().len(), 1);

    let letters = format!("dead.consumer.{}", rig.queue);
    rig.other.create_consumer(consumer("c", &letters)).await.unwrap();
    next(&rig.other, "c").await.expect(&data).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_topic_takes_a_stored_body_only_with_a_retention() {
    let (rig, data) = (Rig::new().await, noise(MIB));
    let destination = format!("topic://{}", rig.queue);
    let to_topic = |id, live| Open { destination: destination.clone(), live, ..open(id) };
    let messages = vec![carrying(&data)];
    let request = SendRequest { destination: destination.clone(), messages, ..Default::default() };
    let mut refusals = vec![rig.other.producer().send(request).await.unwrap_err()];
    for (id, live) in [("", false), ("id", false), ("", true)] {
        refusals.push(stream(&rig.other, to_topic(id, live), &data).await.unwrap_err());
    }
    for refusal in refusals {
        assert!(refusal.message().contains("set body_retention"), "{refusal:?}");
    }
    stream(&rig.other, to_topic("small", false), &noise(10)).await.unwrap();

    for server in [&rig.one, &rig.other] {
        server.create_consumer(consumer("c", &destination)).await.unwrap();
        server.await_status("c", |status| status.connected).await;
    }
    stream(&rig.one, to_topic("", false), &data).await.unwrap();
    for server in [&rig.one, &rig.other] {
        let mut download = next(server, "c").await;
        download.expect(&data).await;
        server.close_stream(&download.start, false).await.unwrap();
        tokio::time::sleep(Duration::from_millis(1500)).await;
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_queue_leaves_the_body_to_a_subscription_of_the_same_stream() {
    let (rig, data) = (Rig::new().await, noise(MIB));
    let topic = consumer("late", &format!("topic://{}", rig.queue));
    rig.one
        .create_consumer(Consumer { durable_subscription: "late".into(), ..topic })
        .await
        .unwrap();
    rig.one.await_status("late", |status| status.connected).await;
    // With a retention, and without.
    for server in [&rig.one, &rig.other] {
        server.create_consumer(consumer("c", &rig.queue)).await.unwrap();
        server.send(&rig.queue, [carrying(&data)]).await;
        server.close_stream(&next(server, "c").await.start, true).await.unwrap();
        tokio::time::sleep(Duration::from_secs(3)).await;
        let mut download = next(&rig.one, "late").await;
        download.expect(&data).await;
        rig.one.close_stream(&download.start, false).await.unwrap();
        let request = DeleteConsumerRequest { name: "c".into(), ..Default::default() };
        server.consumers().delete_consumer(request).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_queues_backlog_does_not_keep_an_acknowledged_body() {
    let rig = Rig::new().await;
    rig.other.create_consumer(consumer("c", &rig.queue)).await.unwrap();
    rig.one.send(&rig.queue, [carrying(&noise(MIB)), message("waiting")]).await;
    rig.other.close_stream(&next(&rig.other, "c").await.start, true).await.unwrap();
    await_nothing_stored(&rig.store).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_live_upload_moves_to_the_server_that_is_reading_it() {
    let (mut rig, data) = (Rig::new().await, noise(3 * MIB));
    let live = Open { destination: rig.queue.clone(), live: true, ..open("id") };
    rig.other.create_consumer(consumer("c", &rig.queue)).await.unwrap();
    let upload = Upload::open(&rig.one, live.clone()).await;
    upload.write(0, &data.slice(..MIB + 5)).await;
    let mut download = next(&rig.other, "c").await;
    while download.offset < MIB as u64 + 5 {
        download.chunk().await.unwrap();
    }
    rig.one.kill();
    assert_eq!(rig.other.upload_status("id").await.unwrap().committed_size, download.offset);
    let upload = Upload::open(&rig.other, live).await;
    upload.write(download.offset, &data.slice(MIB + 5..)).await;
    upload.finish(Some(crc32c(&data))).await.unwrap();
    download.expect(&data).await;
    rig.other.close_stream(&download.start, false).await.unwrap();
    await_nothing_stored(&rig.store).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_server_starts_without_its_store_and_the_message_waits_for_it() {
    let (mut rig, data) = (Rig::new().await, noise(MIB));
    rig.one.send(&rig.queue, [carrying(&data)]).await;
    rig.one.kill();
    rig.other.kill();
    let elsewhere = rig.other.dir.path().join("unmounted");
    fs::rename(rig.dir.path(), &elsewhere).unwrap();
    rig.other.boot().await;
    rig.other.create_consumer(consumer("c", &rig.queue)).await.unwrap();
    let request = ReceiveStreamRequest { timeout: PATIENCE.try_into().ok(), ..next_of("c") };
    let away = Download::try_open(rig.other.channel(), request).await;
    assert_refused(away, Code::Unavailable, "STORE_UNAVAILABLE", "");
    fs::rename(elsewhere, rig.dir.path()).unwrap();
    next(&rig.other, "c").await.expect(&data).await;
}

#[tokio::test]
async fn a_wrong_store_setting_is_named_and_shows_no_secret() {
    let dir = TempDir::new().unwrap();
    let idle = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = idle.local_addr().unwrap();
    let on_redis = |settings: &str| format!("url: 'redis://{address}', {settings}");
    let store = |settings: &str| on_redis(&format!("body_store: {{{settings}}}"));
    let s3 = |more: &str| store(&format!("url: 's3://b', endpoint: 'http://{address}', {more}"));
    let mut cases = vec![
        ("url: 'embedded://', body_store: {}".to_owned(), "body_store: this kind"),
        (on_redis("body_retention: 1h"), "body_retention"),
        (store(""), "body_store.url"),
        (store(&format!("url: 'ftp://me:hunter2@{address}'")), "no store takes"),
        (store("url: 'file://relative/path'"), "file:///path"),
        (store("url: 'file:///bodies', grace: 0s"), "body_store.grace"),
        (s3("password: hunter2"), "body_store.password"),
    ];
    if cfg!(feature = "s3") {
        cases.extend([
            (s3("secret_access_key: hunter2"), "together"),
            (s3(""), "needs credentials"),
        ]);
    }
    for (connection, expected) in cases {
        let yaml = format!("connections: {{a: {{{connection}}}}}");
        fs::write(dir.path().join("config.yaml"), &yaml).unwrap();
        let mut command = tokio::process::Command::new(BINARY);
        command.args(["serve", "--listen", &free_address(), "--config", "config.yaml"]);
        let output = command.current_dir(dir.path()).env_clear().kill_on_drop(true).output();
        let output = tokio::time::timeout(PATIENCE, output).await.expect("it was accepted");
        let said = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(said.contains(expected) && !said.contains("hunter2"), "{yaml}: {said}");
    }
}
