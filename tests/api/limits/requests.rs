//! Requests that are huge, crowded or unfinished.

use futures_util::stream::FuturesUnordered;
use prost::Message as _;
use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};
use triggerd::proto::{producer_service_client::ProducerServiceClient, *};

use super::*;

const SEND: &str = "ProducerService/Send";

async fn refusal_of(server: &Server, method: &str, bytes: Bytes) -> Status {
    let response = match raw_call(server.channel(), method, bytes, true).await {
        Ok(response) => http_body_util::BodyExt::collect(response.into_body()).await.unwrap(),
        Err(status) => return status,
    };
    Status::from_header_map(response.trailers().unwrap()).unwrap()
}

#[tokio::test]
async fn millions_of_empty_items_are_refused_before_they_are_decoded() {
    let server = Server::capped().await;
    let items = |tag: u8, count: usize| [tag << 3 | 2, 0].repeat(count);
    let within = |tag: u8, content: Vec<u8>| {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(tag.into(), &content, &mut bytes);
        bytes
    };
    for (method, request) in [
        (SEND, items(3, 8 << 20)),
        ("ProducerService/Publish", items(3, 65_537)),
        ("ForwardService/Forward", within(2, items(1, 8 << 20))),
        ("TriggerService/CreateTrigger", within(1, items(3, 2_000_000))),
        ("ConsumerService/Acknowledge", items(1, 524_289)),
    ] {
        let status = refusal_of(&server, method, framed(&request)).await;
        assert!(status.message().contains("over 65536 items"), "{method}: {status:?}");
    }
    let most = refusal_of(&server, "ConsumerService/Acknowledge", framed(&items(1, 524_288))).await;
    assert!(most.message().contains("at most 100000"), "{most:?}");
    server.assert_serving().await;
    server.assert_peak("empty items", 128);
}

#[tokio::test]
async fn a_request_is_refused_by_its_announced_length_or_its_broken_framing() {
    let server = Server::capped().await;
    for (method, limit) in [(SEND, 17 * MIB), ("ConsumerService/Acknowledge", 4 * MIB)] {
        // An unknown field fills it.
        let mut request = Vec::new();
        prost::encoding::bytes::encode(15, &vec![0; limit - 5], &mut request);
        assert_eq!(request.len(), limit);
        let taken = refusal_of(&server, method, framed(&request)).await;
        assert!(!taken.message().contains("request"), "{taken:?}");
        let announced = framed(&vec![0; limit + 1]).slice(..5);
        let refused = raw_call(server.channel(), method, announced, false).await;
        assert_refused(refused, Code::InvalidArgument, "LIMIT_EXCEEDED", "");
    }
    for (bytes, fault) in [(&[1, 0, 0, 0, 0][..], "compressed"), (&[0, 0, 0, 0, 9, 1], "cut short")]
    {
        let status = refusal_of(&server, SEND, bytes.to_vec().into()).await;
        assert!(status.message().contains(fault), "{status:?}");
    }
    server.assert_serving().await;
}

#[tokio::test]
async fn a_health_check_may_take_64_kib() {
    let server = Server::capped().await;
    for (size, code) in [(65_536, Code::NotFound), (65_537, Code::InvalidArgument)] {
        let request = HealthCheckRequest { service: "x".repeat(size - 4) };
        assert_eq!(request.encoded_len(), size);
        let status = HealthClient::new(server.channel()).check(request).await.unwrap_err();
        assert_eq!(status.code(), code, "{status:?}");
    }
}

#[tokio::test]
async fn huge_metadata_is_refused_and_other_clients_go_on() {
    let server = Server::capped().await;
    let send = async |size: usize| {
        let messages = vec![message("")];
        let mut request = tonic::Request::new(SendRequest {
            destination: "q".into(),
            messages,
            ..<_>::default()
        });
        request.metadata_mut().insert("padding", "x".repeat(size).parse().unwrap());
        ProducerServiceClient::new(server.new_channel()).send(request).await
    };
    send(15 << 10).await.unwrap();
    let refused = send(17 << 10).await.unwrap_err();
    assert!(format!("{refused:?}").contains("431"), "{refused:?}");
    send(8 * MIB).await.unwrap_err();
    assert_eq!(server.depth("q").await, 1);
    server.assert_serving().await;
    server.assert_peak("metadata", 64);
}

#[tokio::test]
async fn unfinished_requests_of_every_kind_share_a_limit_and_small_ones_pass() {
    for (method, mib, fitting) in
        [(SEND, 8, 8), ("ProducerService/SendStream", 8, 16), ("ConsumerService/Release", 4, 16)]
    {
        let server = Server::capped().await;
        let unfinished = framed(&noise(mib * MIB)).slice(..mib * MIB);
        let (mut calls, mut refused) = (FuturesUnordered::new(), 0);
        // They come a few at a time, since what waits in each connection's window is not counted.
        while refused < 40 {
            while calls.len() < fitting + 4 {
                calls.push(raw_call(server.new_channel(), method, unfinished.clone(), false));
            }
            let ended = tokio::time::timeout(PATIENCE, calls.next()).await.unwrap().unwrap();
            assert_refused(ended, Code::ResourceExhausted, "TOO_MANY", "");
            refused += 1;
        }
        server.assert_serving().await;
        server.assert_peak(method, 320);
    }
}

#[tokio::test]
async fn an_idle_call_keeps_nothing_of_its_large_request() {
    let server = Server::capped().await;
    let messages = vec![carrying(&noise(3 * MIB)); 2];
    let request = PublishRequest { destination: "topic://t".into(), messages, ..<_>::default() };
    let (request, mut idle) = (framed(&request.encode_to_vec()), Vec::new());
    for _ in 0..100 {
        let call = raw_call(server.channel(), "ProducerService/Publish", request.clone(), false);
        let mut responses = call.await.unwrap().into_body();
        let confirmed = http_body_util::BodyExt::frame(&mut responses).await.unwrap().unwrap();
        assert!(confirmed.is_data());
        idle.push(responses);
    }
    server.assert_peak("100 idle publishers", 128);
}
