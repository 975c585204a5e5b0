//! Exchanging messages with native programs.

use async_nats::HeaderMap;
use futures_util::StreamExt;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use triggerd::{
    error::Reason,
    message::{Destination, Message, Value, random_token},
    provider::{Backlog, Credit, Settlement},
};

use super::rig::*;

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_native_client_sees_plain_headers_and_none_that_controls_the_server() {
    let (rig, queue) = (Rig::new().await, queue());
    let mut sent = Message { content_type: "text/plain".into(), ..message(7) };
    sent.set_property("city", Value::StringValue("Zürich".into()));
    sent.set_property("count", Value::IntValue(3));
    for control in ["Nats-Msg-Id", "Nats-Expected-Stream", "nats-rollup"] {
        sent.set_property(control, Value::StringValue("all".into()));
    }
    rig.try_send(&queue, vec![sent.clone(), sent.clone()]).await.unwrap();

    let stream = rig.jetstream.get_stream(rig.stream_of(&queue).await).await.unwrap();
    let seen = stream.get_raw_message(1).await.unwrap();
    let headers = ["message-id", "content-type", "city", "count"];
    let headers = headers.map(|name| seen.headers.get(name).unwrap().as_str());
    assert_eq!(headers, [&sent.id, "text/plain", "Zürich", "3"]);
    assert_eq!(seen.payload, "7");
    assert!(
        seen.headers.iter().all(|(name, _)| !name.to_string().to_lowercase().starts_with("nats-"))
    );
    for taken in take(&rig.subscribe(&queue).await, 2).await {
        assert_eq!(taken.message, sent);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn native_messages_have_stable_ids_and_can_be_sent_again() {
    let (rig, queue, dead) = (Rig::new().await, queue(), queue());
    let (taker, subject) = (rig.subscribe(&queue).await, queue.destination.to_string());
    let mut headers = HeaderMap::new();
    for (name, value) in [("Nats-Msg-Id", "own"), ("via", "a"), ("via", "b"), ("empty", "")] {
        headers.append(name, value);
    }
    let publish = rig.jetstream.publish_with_headers(subject.clone(), headers, "0".into());
    publish.await.unwrap().await.unwrap();
    rig.jetstream.publish(subject, "1".into()).await.unwrap().await.unwrap();

    let browsed = rig.provider.browse(&queue, "", PLENTY).await.unwrap().messages;
    let messages = Vec::from_iter(browsed.into_iter().map(|one| one.message));
    assert_eq!(messages[0].id, "own");
    assert_eq!(
        ["via", "empty"].map(|name| messages[0].text_property(name)),
        [Some("a, b"), Some("")]
    );
    assert!(!messages[1].id.is_empty() && messages[1].send_time.is_some());
    rig.try_send(&dead, messages.clone()).await.unwrap();
    for from in [&taker, &taker, &rig.subscribe(&dead).await] {
        let taken = take(from, 2).await;
        assert!(taken.iter().map(|one| &one.message).eq(&messages), "{taken:?}");
        settle(from, &taken, Settlement::Release).await;
    }
}

/// Publishes with a header that the Rust client cannot write, and other clients can.
async fn publish_with_raw_header(rig: &Rig, to: &Backlog, header: &[u8], body: &str) {
    let url = rig.broker.settings("URL").url;
    let login =
        json!({"user": url.username(), "pass": url.password(), "headers": true, "verbose": false});
    let block = [b"NATS/1.0\r\n", header, b"\r\n\r\n"].concat();
    let (subject, size) = (&to.destination, block.len());
    let start = format!("CONNECT {login}\r\nHPUB {subject} {size} {}\r\n", size + body.len());
    let mut socket = TcpStream::connect(("127.0.0.1", url.port().unwrap())).await.unwrap();
    let all = [start.as_bytes(), &block, body.as_bytes(), b"\r\nPING\r\n"].concat();
    socket.write_all(&all).await.unwrap();
    let mut lines = BufReader::new(socket).lines();
    while lines.next_line().await.unwrap().unwrap() != "PONG" {}
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn headers_that_the_library_cannot_parse_wedge_nothing() {
    let (rig, queue, dead) = (Rig::new().await, queue(), queue());
    rig.send(&queue, [0]).await;
    publish_with_raw_header(&rig, &queue, b"city: Z\xfcrich", "1").await;
    publish_with_raw_header(&rig, &queue, "größe: 5".as_bytes(), "2").await;
    rig.send(&queue, [3]).await;
    soon(async {
        while rig
            .provider
            .depth(&queue.destination)
            .await
            .ok()
            .flatten()
            .is_none_or(|d| d.messages > 0)
        {
            let taker = rig.subscribe(&queue).await;
            while let Ok([one]) = taker.fetch(Credit { count: 1, ..PLENTY }).await.as_deref()
                && rig.try_send(&dead, vec![one.message.clone()]).await.is_ok()
                && taker.settle(vec![one.tag], Settlement::Acknowledge).await.is_ok()
            {}
            taker.close().await;
        }
    })
    .await;
    let taken = rig.subscribe(&dead).await.fetch(PLENTY).await.unwrap();
    assert_eq!(numbers(&taken), [0, 1, 2, 3]);
    let latin = Value::BytesValue(b"Z\xfcrich".to_vec().into());
    assert_eq!(taken[1].message.property("city").map(Value::from), Some(latin));
    assert_eq!(taken[2].message.text_property("größe"), Some("5"));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn replies_go_to_and_from_plain_subjects() {
    let (rig, requests) = (Rig::new().await, queue());
    let reply = Backlog { destination: Destination::reply(), ..queue() };
    let waiting = rig.subscribe(&reply).await;
    let request = Message { reply_to: reply.destination.to_string(), ..message(0) };
    rig.try_send(&requests, vec![request.clone()]).await.unwrap();
    let stream = rig.jetstream.get_stream(rig.stream_of(&requests).await).await.unwrap();
    let address =
        stream.get_raw_message(1).await.unwrap().headers.get("reply-to").unwrap().to_string();
    rig.native.publish(address, "1".into()).await.unwrap();
    assert_eq!(numbers(&take(&waiting, 1).await), [1]);
    assert!(rig.jetstream.stream_by_subject(reply.destination.name()).await.is_err());

    let (inbox, mut headers) = (rig.native.new_inbox(), HeaderMap::new());
    let mut answers = rig.native.subscribe(inbox.clone()).await.unwrap();
    headers.insert("reply-to", inbox);
    let publish =
        rig.jetstream.publish_with_headers(requests.destination.to_string(), headers, "2".into());
    publish.await.unwrap().await.unwrap();
    let taken = take(&rig.subscribe(&requests).await, 2).await;
    assert_eq!(taken[0].message, request);
    rig.send(&backlog(&taken[1].message.reply_to, None), [3]).await;
    assert_eq!(soon(answers.next()).await.unwrap().payload, "3");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_plain_subscribers_answer_is_no_confirmation() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, [0]).await;
    let mut seen = rig.native.subscribe(queue.destination.to_string()).await.unwrap();
    rig.jetstream.delete_stream(rig.stream_of(&queue).await).await.unwrap();
    let sent = rig.provider.send(&queue.destination, vec![message(1)]);
    rig.native.publish(soon(seen.next()).await.unwrap().reply.unwrap(), "{}".into()).await.unwrap();
    // After these round trips the answer has reached the provider.
    rig.api("INFO", json!(null)).await;
    rig.provider.depth(&queue.destination).await.unwrap();
    rig.relay.cut().await;
    assert_eq!(soon(sent).await.unwrap_err().reason(), Reason::OutcomeUnknown);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn odd_names_reach_only_their_own_destination() {
    let (rig, base) = (Rig::new().await, random_token());
    let ends = ["a", "*", ">", "%2A", "", ".a", "a:b", "a_b", "größe", &"x".repeat(160)];
    let mut names = ends.map(|end| format!("{base}.{end}")).to_vec();
    names.extend([format!("$JS.{base}"), format!("_INBOX.{base}")]);
    for (number, name) in names.iter().enumerate() {
        rig.send(&backlog(name, None), [number]).await;
    }
    let listed = rig.provider.destinations("", 10_000).await.unwrap();
    for (number, name) in names.iter().enumerate() {
        assert_eq!(available(&rig.subscribe(&backlog(name, None)).await).await, [number], "{name}");
        assert!(listed.iter().any(|one| one.destination.as_str() == name && one.messages == 1));
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn headers_count_towards_the_size_limit_and_nothing_of_a_refused_send_leaves() {
    let (rig, queue) = (Rig::new().await, queue());
    let mut large = message(1);
    large.body = vec![0; (1 << 20) - rig.provider.header_bytes(&large) + 1].into();
    let mut wordy = message(2);
    wordy.set_property("binary", Value::BytesValue(vec![0; 60 << 10].into()));
    for (unfit, named) in [(large, "max_payload"), (wordy, "properties")] {
        let refusal = rig.try_send(&queue, vec![message(0), unfit]).await.unwrap_err();
        assert_eq!(refusal.reason(), Reason::LimitExceeded);
        assert!(refusal.to_string().contains(named), "{refusal}");
    }
    assert_eq!(available(&rig.subscribe(&queue).await).await, [0; 0]);
}
