//! What the body layer relies on, checked on each real store.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use triggerd::{
    body::{
        self, Bodies, DEFAULT_GRACE, Piece, ReadOptions, Sharing,
        objects::{self, Objects, Patient},
    },
    budget::Budget,
    message::{Message, random_token},
};

#[cfg(any(feature = "nats", feature = "s3"))]
use super::broker::Broker;
use crate::{clients::*, harness::*};

/// A way into the bucket under a new prefix, and the `body_store` that leads there.
#[cfg(feature = "s3")]
pub fn s3(server: &Broker) -> (Arc<dyn Objects>, String) {
    let url = format!("{}/tests/{}", server.env("URL"), random_token());
    let [endpoint, id, secret] =
        ["ENDPOINT", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"].map(|key| server.env(key).to_owned());
    let yaml = format!(
        "url: '{url}', endpoint: '{endpoint}', access_key_id: '{id}', secret_access_key: '{secret}'"
    );
    let store = objects::S3::new(objects::S3Settings {
        url: url.parse().unwrap(),
        endpoint: Some(endpoint.parse().unwrap()),
        region: None,
        credentials: objects::S3Credentials::Key { id, secret },
    });
    (Arc::new(Patient::new(store.unwrap())), yaml)
}

#[cfg(feature = "nats")]
pub fn jetstream(server: &Broker, stream: &str) -> Arc<dyn Objects> {
    let settings = server.settings("URL");
    let store = objects::JetStream::new(objects::JetStreamSettings {
        stream: stream.into(),
        replicas: 1,
        create: true,
        connect: Box::new(move || {
            let settings = settings.clone();
            Box::pin(async move { triggerd::provider::nats::client::connect(&settings).await })
        }),
    });
    Arc::new(Patient::new(store.unwrap()))
}

#[tokio::test]
async fn a_directory_keeps_objects_and_bodies() {
    let dir = tempfile::tempdir().unwrap();
    check(Arc::new(Patient::new(objects::Files::new(dir.path())))).await;
    let unmounted = objects::Files::new(&dir.path().join("absent"));
    assert!(unmounted.get("identity").await.is_err());
    assert!(unmounted.put("identity", Bytes::new()).await.is_err());
}

#[cfg(feature = "s3")]
#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn s3_keeps_objects_and_bodies() {
    let server = Broker::take("s3").await;
    check(s3(&server).0).await;
}

#[cfg(feature = "nats")]
#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn jetstream_keeps_objects_and_bodies() {
    let server = Broker::take("nats").await;
    let store = jetstream(&server, &random_token());
    assert!(!store.reach(false).await.unwrap());
    assert!(store.get("identity").await.is_err(), "a missing stream is not an empty one");
    check(store).await;
}

#[cfg(feature = "nats")]
#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_stream_that_a_restart_would_empty_is_refused() {
    use async_nats::jetstream::stream::{Config, StorageType};

    let (server, name) = (Broker::take("nats").await, random_token());
    let store = jetstream(&server, &name);
    assert!(store.reach(true).await.unwrap());
    let client = triggerd::provider::nats::client::connect(&server.settings("URL")).await;
    let native = async_nats::jetstream::new(client.unwrap());
    let usual = native.get_stream(&name).await.unwrap().cached_info().config.clone();
    native.delete_stream(&name).await.unwrap();
    native.create_stream(Config { storage: StorageType::Memory, ..usual }).await.unwrap();
    assert!(store.reach(true).await.unwrap_err().to_string().contains("file storage"));
}

#[cfg(feature = "nats")]
#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_reader_goes_on_after_jetstream_is_killed() {
    let mut server = Broker::take("nats").await;
    let (store, data) = (jetstream(&server, &random_token()), noise(12 * MIB));
    let mut reader = store_and_open(store, &data, 0).await;
    assert!(matches!(reader.next().await.unwrap(), Piece::Chunk { offset: 0, .. }));
    server.kill().await;
    server.start().await;
    let mut received = data[..MIB].to_vec();
    loop {
        let next = eventually(async || match reader.next().await {
            Err(error) if error.reason() == triggerd::error::Reason::StoreUnavailable => None,
            next => Some(next.unwrap()),
        });
        let Piece::Chunk { data, .. } = next.await else { break };
        received.extend_from_slice(&data);
    }
    assert!(received == data);
}

async fn check(store: Arc<dyn Objects>) {
    assert!(store.reach(true).await.unwrap());
    for name in ["a/b/1", "a/b/2", "a/bc/3"] {
        store.put(name, "0123456789".into()).await.unwrap();
    }
    store.put("a/empty", Bytes::new()).await.unwrap();
    assert_eq!(store.get("a/empty").await.unwrap().unwrap().data, "");
    for (name, range, expected) in
        [("a/b/1", 2..5, "234"), ("a/b/1", 8..20, "89"), ("a/b/1", 10..20, ""), ("a/b/9", 0..1, "")]
    {
        assert_eq!(store.get_range(name, range).await.unwrap(), expected);
    }
    let list = async |folder| {
        let mut names = store.list(folder).await.unwrap();
        names.sort();
        names
    };
    assert_eq!(list("a/b").await, ["1", "2"]);
    for _ in 0..2 {
        store.clear("a/b").await.unwrap();
        store.delete("a/empty").await.unwrap();
    }
    assert_eq!(list("a").await, ["bc/3"]);
    assert!(list("a/b").await.is_empty() && store.get("a/b/1").await.unwrap().is_none());

    let mut version = None;
    for round in 0..5 {
        let rivals = (0..8).map(|rival| {
            store.replace("a/head", format!("{round} {rival}").into(), version.as_deref())
        });
        let winners: Vec<_> = try_join_all(rivals).await.unwrap().into_iter().flatten().collect();
        let stored = store.get("a/head").await.unwrap().unwrap().version;
        assert_eq!(winners, std::slice::from_ref(&stored));
        version = Some(stored);
    }
    store.delete("a/head").await.unwrap();
    assert_eq!(store.replace("a/head", "late".into(), version.as_deref()).await.unwrap(), None);
    assert!(store.replace("a/head", "new".into(), None).await.unwrap().is_some());

    let (data, start) = (noise(3 * MIB + 12_345), MIB + 70_000);
    let (mut reader, mut received) = (store_and_open(store, &data, start).await, Vec::new());
    while let Piece::Chunk { data, .. } = reader.next().await.unwrap() {
        received.extend_from_slice(&data);
    }
    assert!(received == data[start..]);
}

/// Writes as one server, and reads as another.
async fn store_and_open(store: Arc<dyn Objects>, data: &Bytes, start: usize) -> body::BodyReader {
    let budget = Budget::default();
    let [writer, reader] = ["writer", "reader"].map(|server| {
        let sharing = Sharing { server: server.into(), grace: DEFAULT_GRACE };
        Bodies::shared(store.clone(), sharing, Vec::new(), budget.clone())
    });
    let mut message = Message::default();
    writer.put(data.clone()).await.unwrap().0.attach(&mut message);
    let options = ReadOptions { offset: start as u64, chunk_size: 0, read_timeout: PATIENCE };
    body::read(Some(&reader), &budget, &message, options).await.unwrap()
}
