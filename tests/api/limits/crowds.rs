//! Thousands of idle connections, calls, consumers and uploads.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use futures_util::TryStreamExt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use triggerd::proto::*;

use super::*;
use crate::pki::Authority;

/// Runs `each` for so many numbers, some at once.
async fn crowd<T>(count: usize, each: impl AsyncFn(usize) -> Result<T, Status>) -> Vec<T> {
    stream::iter(0..count).map(|n| each(n)).buffer_unordered(50).try_collect().await.unwrap()
}

#[track_caller]
fn assert_full<T>(result: Result<T, Status>, cause: &str) {
    let status = result.map(drop).unwrap_err();
    assert!(status.message().contains(cause), "{status:?}");
    assert_eq!(status.code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn a_connection_past_the_limit_is_told_why() {
    let server = Server::capped().await;
    server.assert_serving().await;
    let connect = async || {
        let client = server.through(server.new_channel());
        let listed = client.destinations().list_connections(ListConnectionsRequest {}).await;
        listed.map(|_| client.channel())
    };
    let mut idle = crowd(OPEN_FILES / 4 - 1, async |_| connect().await).await;
    let mut surplus = TcpStream::connect(&server.address).await.unwrap();
    let mut said = Vec::new();
    timeout(PATIENCE, surplus.read_to_end(&mut said)).await.unwrap().unwrap();
    assert!(said.ends_with(b"the server has 2000 connections; close some, and share the rest"));
    // The client drops the reason if it arrives before the call has gone out.
    let told = |refused: Status| format!("{refused:?}").contains("2000 connections");
    eventually(async || told(connect().await.unwrap_err()).then_some(())).await;
    server.assert_serving().await;
    server.assert_peak("2,000 connections", 192);
    idle.pop();
    eventually(async || connect().await.ok()).await;
}

#[tokio::test]
async fn an_http_connection_past_the_limit_gets_503() {
    let http = free_address();
    // Few, so that all are open long before the first is closed as idle.
    let server = Server::limited(CAP_MIB, 200, &format!("http_listen: {http}")).await;
    let probe = async || {
        let mut socket = TcpStream::connect(&http).await.unwrap();
        socket.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n").await.unwrap();
        let mut start = [0; 12];
        timeout(PATIENCE, socket.read_exact(&mut start)).await.unwrap().unwrap();
        if start.ends_with(b"200") { Ok(socket) } else { Err((start, socket)) }
    };
    let mut idle = crowd(50, async |_| Ok(probe().await.unwrap())).await;
    let ((start, mut surplus), mut said) = (probe().await.unwrap_err(), String::new());
    surplus.shutdown().await.unwrap();
    timeout(PATIENCE, surplus.read_to_string(&mut said)).await.unwrap().unwrap();
    assert!(start.ends_with(b"503") && said.contains("has 50 connections"), "{said}");
    server.assert_serving().await;
    idle.pop();
    eventually(async || probe().await.ok()).await;
}

#[tokio::test]
async fn a_connection_that_never_ends_its_greeting_or_handshake_is_closed() {
    let stall = async |server: Server, bytes: &[u8]| {
        let began = Instant::now();
        let mut silent = TcpStream::connect(&server.address).await.unwrap();
        silent.write_all(bytes).await.unwrap();
        server.assert_serving().await;
        timeout(PATIENCE, silent.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
        assert!(began.elapsed() >= Duration::from_secs(10));
        server.assert_serving().await;
    };
    let secure = Server::with_mutual_tls(&Authority::generate(), "").await;
    tokio::join!(stall(Server::capped().await, b"PRI"), stall(secure, &[22, 3, 1]));
}

#[tokio::test]
async fn a_call_past_its_connections_limit_waits_for_a_place() {
    let server = Server::capped().await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    let channel = server.new_channel();
    let call =
        async |_| raw_call(channel.clone(), "ConsumerService/Listen", Bytes::new(), false).await;
    let leaving = Listener::open(channel.clone(), "c", 0).await;
    let _idle = timeout(PATIENCE, crowd(4095, &call)).await.unwrap();
    let mut queued = pin!(call(0));
    assert!(timeout(Duration::from_millis(300), &mut queued).await.is_err());
    server.assert_serving().await;
    drop(leaving);
    timeout(PATIENCE, queued).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_call_past_the_limit_is_refused_and_open_ones_go_on() {
    let server = Server::capped().await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    server.send("q", [message("kept")]).await;
    let mut listener = Listener::open(server.channel(), "c", 0).await;
    let channels: Vec<_> = (0..5).map(|_| server.new_channel()).collect();
    let call = async |n: usize| {
        raw_call(channels[n % 5].clone(), "ConsumerService/Listen", Bytes::new(), false).await
    };
    let mut health = HealthClient::new(server.channel());
    let _takes_no_place = health.watch(HealthCheckRequest::default()).await.unwrap();
    let leaving = crowd(20, async |_| Ok(Listener::open(server.channel(), "c", 0).await)).await;
    let _idle = crowd(16_384 - 21, &call).await;
    assert_full(call(0).await, "16384 open calls");
    health.check(HealthCheckRequest::default()).await.unwrap();
    listener.send(ListenRequest { credit: 1, ..Default::default() });
    assert_eq!(bodies(&listener.take(1).await), ["kept"]);
    server.assert_peak("16,384 calls", 256);
    drop(leaving);
    for _ in 0..10 {
        eventually(async || call(0).await.ok()).await;
    }
    server.assert_serving().await;
}

#[tokio::test]
async fn a_consumer_past_the_limit_is_refused() {
    let server = Server::capped().await;
    let create = async |n: usize| server.create_consumer(consumer("", &format!("q{n}"))).await;
    let made = crowd(10_000, &create).await;
    assert_full(create(0).await, "10000 consumers");
    let asking =
        RequestRequest { destination: "q".into(), message: Some(message("?")), ..<_>::default() };
    assert_full(server.producer().request(asking).await, "10000 consumers");
    for page_size in [1000, 1001, u32::MAX] {
        let request = ListConsumersRequest { page_size, ..Default::default() };
        let page = server.consumers().list_consumers(request).await.unwrap().into_inner();
        assert_eq!((page.consumers.len(), page.next_page_token.is_empty()), (1000, false));
    }
    server.send(&made[0].destination, [message("m")]).await;
    assert_eq!(bodies(&server.receive(&made[0].name, 1).await), ["m"]);
    server.assert_serving().await;
    server.assert_peak("10,000 consumers", 320);
}

#[tokio::test]
async fn an_upload_past_the_limit_is_refused() {
    let (server, data) = (Server::capped().await, noise(100));
    let begin = async |n: usize| {
        let upload = Upload::open(&server, open(&n.to_string())).await;
        upload.write(0, &data).await;
        server.await_committed(&n.to_string(), data.len()).await;
        Ok(upload)
    };
    let mut idle = crowd(2000, begin).await;
    assert_full(Upload::open(&server, open("more")).await.finish(None).await, "2000 uploads");
    server.assert_serving().await;
    assert_eq!(idle.pop().unwrap().finish(None).await.unwrap().size, 100);
    server.assert_peak("2,000 uploads", 192);
}

#[tokio::test]
#[ignore = "needs a release build"]
async fn full_size_a_trigger_past_the_limit_is_refused() {
    let server = Server::capped_at(2048, "").await;
    server.assert_serving().await;
    let create =
        async |n: usize| server.create_trigger(trigger(&format!("t{n}"), &["q"], "s")).await;
    crowd(19_999, &create).await;
    assert_full(create(20_000).await, "20000 triggers");
    server.send("other", [message("m")]).await;
    server.assert_peak("20,000 triggers", 1024);
}
