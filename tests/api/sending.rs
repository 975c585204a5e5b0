//! Send, Publish and Request.

use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Code;
use triggerd::{message::Value, proto::*};

use crate::{clients::*, harness::*};

fn batch(messages: impl IntoIterator<Item = Message>) -> PublishRequest {
    let messages = messages.into_iter().collect();
    PublishRequest { destination: "q".into(), messages, ..Default::default() }
}

fn asking(message: Message, timeout: u64) -> RequestRequest {
    let (message, timeout) = (Some(message), millis(timeout));
    RequestRequest { destination: "q".into(), message, timeout, ..Default::default() }
}

#[tokio::test]
async fn headers_and_typed_properties_survive_a_crash_and_a_dead_letter() {
    let mut server = Server::with_consumer(|_| ()).await;
    let mut sent = Message {
        id: "mine".into(),
        correlation_id: "c-1".into(),
        r#type: "order".into(),
        reply_to: "topic://answers".into(),
        priority: Some(0),
        delivery_mode: DeliveryMode::NonPersistent.into(),
        send_time: in_millis(0),
        expire_time: in_millis(3_600_000),
        group_id: "g".into(),
        content_type: "text/plain".into(),
        body_kind: BodyKind::Text.into(),
        ..message("naïve")
    };
    for (name, value) in [
        ("empty", Value::StringValue(String::new())),
        ("größe", Value::StringValue("日本\0".into())),
        ("bool", Value::BoolValue(false)),
        ("byte", Value::ByteValue(-128)),
        ("short", Value::ShortValue(32767)),
        ("int", Value::IntValue(0)),
        ("long", Value::LongValue(i64::MIN)),
        ("float", Value::FloatValue(0.1)),
        ("double", Value::DoubleValue(f64::INFINITY)),
        ("bytes", Value::BytesValue(vec![0, 255].into())),
    ] {
        sent.set_property(name, value);
    }
    assert_eq!(server.send("queue://q", [sent.clone()]).await, ["mine"]);
    server.crash().await;
    let taken = server.receive("c", 1).await;
    assert_eq!(taken[0].message.as_ref(), Some(&sent));
    assert_eq!((&*taken[0].destination, taken[0].body_size), ("q", 6));

    let rejection = RejectRequest { ack_ids: ack_ids(&taken), error: "no stock".into() };
    server.consumers().reject(rejection).await.unwrap();
    let letter = server.browse("dead.consumer.c").await.remove(0);
    let stamps = ["reason", "error", "origin"].map(|key| text(&letter, &format!("triggerd_{key}")));
    assert_eq!(stamps, ["REJECTED", "no stock", "q"]);
    let mut kept = letter.message.unwrap();
    kept.properties.remove_starting_with("triggerd_");
    assert_eq!(kept, Message { expire_time: None, ..sent });
    assert_eq!(server.depth("q").await, 0);
}

#[tokio::test]
async fn a_bad_message_is_named_and_none_of_its_batch_is_sent() {
    let server = Server::start().await;
    let send = async |connection: &str, destination: &str, messages| {
        let (connection, destination) = (connection.into(), destination.into());
        server.producer().send(SendRequest { connection, destination, messages }).await
    };
    let (invalid, limit) = ("INVALID_ARGUMENT", "LIMIT_EXCEEDED");
    let crowded = (0..257).fold(message(""), |all, n| with_text(all, &format!("p{n}"), ""));
    for (bad, reason, field) in [
        (Message { priority: Some(10), ..message("") }, invalid, "priority"),
        (Message { reply_to: "a b".into(), ..message("") }, invalid, "reply_to"),
        (with_text(message(""), "triggerd_body", ""), invalid, "properties[\"triggerd_body\"]"),
        (with_text(message(""), "p", "x".repeat(65 << 10)), limit, "properties"),
        (crowded, limit, "properties"),
        (carrying(&noise(16 * MIB + 1)), limit, "body"),
    ] {
        let result = send("", "q", vec![message("good"), bad]).await;
        assert_eq!(runs(result.as_ref().unwrap_err()), [(2, ItemResult::Refused)]);
        assert_refused(result, Code::InvalidArgument, reason, &format!("messages[1].{field}"));
    }
    let one = || vec![message("")];
    assert_refused(send("", "q", vec![]).await, Code::InvalidArgument, invalid, "messages");
    let many = vec![message(""); 10_001];
    assert_refused(send("", "q", many).await, Code::InvalidArgument, limit, "messages");
    let huge = vec![carrying(&noise(20 * MIB))];
    assert_refused(send("", "q", huge).await, Code::InvalidArgument, limit, "");
    assert_refused(send("", "a b", one()).await, Code::InvalidArgument, invalid, "destination");
    assert_refused(send("other", "q", one()).await, Code::NotFound, "NOT_FOUND", "connection");
    assert_eq!(server.depth("q").await, 0);
}

#[tokio::test]
async fn publish_confirms_pipelined_batches_in_order_after_a_half_close() {
    let mut server = Server::with_consumer(|_| ()).await;
    let numbered = |n: u32| Message { id: n.to_string(), ..message(n) };
    let requests = (0..500).map(move |n| batch([numbered(2 * n), numbered(2 * n + 1)]));
    let call = server.producer().publish(tokio_stream::iter(requests)).await;
    let (mut responses, mut confirmed) = (call.unwrap().into_inner(), Vec::new());
    while let Some(response) = responses.message().await.unwrap() {
        assert_eq!(response.message_ids.len(), 2);
        confirmed.extend(response.message_ids);
    }
    assert!(confirmed.iter().cloned().eq((0..1000).map(|n| n.to_string())));
    server.crash().await;
    assert_eq!(bodies(&server.receive("c", 2000).await), confirmed);
}

#[tokio::test]
async fn publish_confirms_while_open_and_ends_at_a_bad_batch() {
    let server = Server::start().await;
    let (requests, queued) = mpsc::unbounded_channel();
    let call = server.producer().publish(UnboundedReceiverStream::new(queued)).await;
    let mut responses = call.unwrap().into_inner();
    requests.send(batch([message(1)])).unwrap();
    assert!(responses.message().await.unwrap().is_some());
    requests.send(batch([message(2)])).unwrap();
    requests.send(batch([message(3), Message { priority: Some(10), ..message(4) }])).unwrap();
    assert!(responses.message().await.unwrap().is_some());
    let field = "messages[1].priority";
    assert_refused(responses.message().await, Code::InvalidArgument, "INVALID_ARGUMENT", field);
    assert_eq!(bodies(&server.browse("q").await), ["1", "2"]);
}

#[tokio::test]
async fn a_request_gets_its_reply_of_any_size_and_leaves_nothing() {
    let server = Server::with_consumer(|_| ()).await;
    let exchange = async |answer| {
        let respond = async {
            let asked = server.next_delivery("c").await.message.unwrap();
            server.send(&asked.reply_to, [answer]).await;
            asked.id
        };
        let mut producer = server.producer();
        let (response, id) = tokio::join!(producer.request(asking(message("?"), 0)), respond);
        let response = response.unwrap().into_inner();
        assert_eq!(response.message_id, id);
        response.reply.unwrap()
    };
    assert_eq!(body(&exchange(message("!")).await), "!");
    eventually(async || {
        let listed = server.consumers().list_consumers(ListConsumersRequest::default()).await;
        let request = ListDestinationsRequest::default();
        let known = server.destinations().list_destinations(request).await.unwrap().into_inner();
        (listed.unwrap().into_inner().consumers.len() == 1 && known.destinations.len() == 1)
            .then_some(())
    })
    .await;

    let data = noise(5 * MIB);
    let reply = exchange(carrying(&data)).await;
    assert!(reply.body_omitted);
    let mut download = Download::open(&server, held(&reply)).await;
    download.expect(&data).await;
    server.close_stream(&download.start, false).await.unwrap();
    server.await_no_bodies().await;
}

#[tokio::test]
async fn an_unanswered_request_times_out_and_stays_sent() {
    let server = Server::start().await;
    let ask = async |message| server.producer().request(asking(message, 50)).await;
    assert_refused(ask(message("?")).await, Code::DeadlineExceeded, "REPLY_TIMEOUT", "");
    for (bad, field) in [
        (Message { reply_to: "mine".into(), ..message("") }, "message.reply_to"),
        (Message { priority: Some(10), ..message("") }, "message.priority"),
    ] {
        assert_refused(ask(bad).await, Code::InvalidArgument, "INVALID_ARGUMENT", field);
    }
    assert_eq!(bodies(&server.browse("q").await), ["?"]);
}
