//! One very large message through each broker, between real servers.

// Which helpers are used depends on the features.
#![allow(dead_code)]

use bytes::Bytes;
use tonic::Code;
use triggerd::{
    body::{Extent, objects::Objects},
    message::random_token,
    proto::{ReceiveStreamRequest, send_stream_request::Open},
};

use super::broker::Broker;
use crate::{clients::*, harness::*};

/// `TRIGGERD_TEST_BODY_MIB` can lower it, down to 32.
const BODY_MIB: usize = 1024;
/// Lines up with no block.
const PERIOD: usize = 1_000_003;

macro_rules! with_s3 {
    ($($feature:literal $name:ident)*) => {$(
        #[cfg(all(feature = $feature, feature = "s3"))]
        #[tokio::test]
        #[ignore = "needs scripts/broker"]
        async fn $name() {
            // The store first, so that no test waits for it while it has a broker.
            let s3 = Broker::take("s3").await;
            let (store, yaml) = super::bodies_stores::s3(&s3);
            let mut broker = Broker::take(stringify!($name)).await;
            a_huge_message_resumes_after_a_broker_restart(&mut broker, &yaml, &*store).await;
        }
    )*};
}

with_s3!("amqp" artemis "kafka" kafka "rabbitmq" rabbitmq "redis" redis);

#[cfg(feature = "nats")]
#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn nats() {
    let mut broker = Broker::take("nats").await;
    let store = super::bodies_stores::jetstream(&broker, "triggerd-bodies");
    a_huge_message_resumes_after_a_broker_restart(&mut broker, "replicas: 1", &*store).await;
}

/// A server whose default connection leads to `broker`, with more `settings`.
pub async fn server(broker: &Broker, store: &str, settings: &str) -> Server {
    let url = broker.env("URL");
    Server::with_config(&format!(
        "single_replica: true\nconnections:\n  default: \
         {{url: '{url}', lease: 10s, body_store: {{grace: 1s, {store}}}, {settings}}}"
    ))
    .await
}

async fn a_huge_message_resumes_after_a_broker_restart(
    broker: &mut Broker,
    store_yaml: &str,
    store: &dyn Objects,
) {
    let wanted = std::env::var("TRIGGERD_TEST_BODY_MIB").map(|mib| mib.parse().unwrap());
    let size = wanted.unwrap_or(BODY_MIB).clamp(32, BODY_MIB) * MIB;
    let content = Bytes::from(noise(PERIOD).repeat(3));
    let part = |offset: usize, length: usize| content.slice(offset % PERIOD..).split_to(length);
    let (queue, start) =
        (format!("huge-{}", random_token()), async || server(broker, store_yaml, "").await);
    let (sender, takers) = (start().await, [start().await, start().await]);
    for taker in &takers {
        taker.create_consumer(consumer("c", &queue)).await.unwrap();
    }

    let upload = Upload::open(&sender, Open { destination: queue.clone(), ..open(&queue) }).await;
    let mut whole = Extent::default();
    for offset in (0..size).step_by(PERIOD - 7) {
        let data = part(offset, (size - offset).min(PERIOD - 7));
        upload.write(whole.size, &data).await;
        whole = whole.followed_by(&data);
    }
    upload.finish(Some(whole.crc32c)).await.unwrap();
    assert!(store.list("parts").await.unwrap().len() >= size / MIB);

    let read_on = async |download: &mut Download| {
        let offset = download.offset as usize;
        let Some(data) = download.chunk().await? else { return Ok(false) };
        assert!(data == part(offset, data.len()), "the bytes at {offset} differ");
        Ok::<_, tonic::Status>(true)
    };
    let read_all = async |download: &mut Download| loop {
        match read_on(download).await {
            Ok(true) => {}
            Ok(false) => break true,
            Err(cause) if matches!(cause.code(), Code::Unavailable | Code::Aborted) => break false,
            Err(cause) => panic!("{cause:?}"),
        }
    };
    let (first, mut broken) = compete(&takers, next_of("c")).await;
    while broken.offset < size as u64 / 4 {
        assert!(read_on(&mut broken).await.unwrap());
    }
    assert_nothing_for(&takers[1 - first]).await;
    broker.restart().await;
    assert!(!read_all(&mut broken).await, "the download outlasted its subscription");

    // Kafka's group may form more than once, while the members from before the restart leave it.
    let mut attempts = 0..if broker.env("URL").starts_with("kafka") { 3 } else { 1 };
    loop {
        assert!(attempts.next().is_some(), "the download keeps breaking");
        let (taker, mut resumed) = compete(&takers, broken.resumed(next_of("c"))).await;
        assert_eq!(resumed.start.offset, broken.offset);
        if read_all(&mut resumed).await {
            let end = resumed.end.unwrap();
            assert_eq!(Extent { size: end.size, crc32c: end.crc32c }, whole);
            if let Ok(dead_lettered) = takers[taker].close_stream(&resumed.start, false).await {
                assert!(!dead_lettered);
                break;
            }
        }
        broken = resumed;
    }

    await_nothing_stored(store).await;
    // A server that leaves gives back whatever the broker still counts as its own.
    for mut taker in takers {
        assert_nothing_for(&taker).await;
        taker.terminate().await;
    }
    sender.create_consumer(consumer("c", &queue)).await.unwrap();
    assert_nothing_for(&sender).await;
}

/// The server that gets the message, and its download.
async fn compete(servers: &[Server; 2], request: ReceiveStreamRequest) -> (usize, Download) {
    let (request, mut turn) = (ReceiveStreamRequest { timeout: millis(500), ..request }, 0);
    eventually(async || {
        turn = 1 - turn;
        ask(&servers[turn], &request).await?.map(|download| (turn, download))
    })
    .await
}

async fn assert_nothing_for(server: &Server) {
    server.await_status("c", |status| status.connected).await;
    let request = ReceiveStreamRequest { timeout: millis(1000), ..next_of("c") };
    assert!(eventually(async || ask(server, &request).await).await.is_none());
}

/// The server's answer, unless it cannot reach the broker now.
async fn ask(server: &Server, request: &ReceiveStreamRequest) -> Option<Option<Download>> {
    match Download::try_open(server.channel(), request.clone()).await {
        Err(cause) if cause.code() == Code::Unavailable => None,
        opened => Some(opened.unwrap()),
    }
}

pub async fn await_nothing_stored(store: &dyn Objects) {
    for folder in ["parts", "bodies", "references"] {
        eventually(async || {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            store.list(folder).await.unwrap().is_empty().then_some(())
        })
        .await;
    }
}
