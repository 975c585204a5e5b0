//! Native programs on the other end, and what they have declared.

use lapin::{
    BasicProperties, ExchangeKind,
    message::Delivery,
    options::{BasicGetOptions, QueueDeclareOptions},
    types::{AMQPValue, DecimalValue, FieldTable},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use triggerd::{
    error::Reason,
    message::{Destination, Message, Value, dead_letter::Cause, random_token, time},
    proto::DeliveryMode,
    provider::{Backlog, Settlement},
};

use super::{Rig, backlog, durable, message, name, queue, soon, table, text};

async fn publish(channel: &lapin::Channel, [exchange, key]: [&str; 2], with: BasicProperties) {
    let sent = channel.basic_publish(exchange.into(), key.into(), Default::default(), b"hi", with);
    assert!(sent.await.unwrap().await.unwrap().is_ack());
}

async fn get(rig: &Rig, queue: &str) -> Delivery {
    let got = rig.native.basic_get(queue.into(), BasicGetOptions { no_ack: true }).await;
    got.unwrap().expect("a message").delivery
}

/// Takes a message, and checks that it arrives unchanged as a dead letter.
async fn take_and_bury(rig: &Rig, from: &Backlog) -> Message {
    let taken = rig.subscribe(from).await.take(1).await.remove(0).message;
    let (mut letter, dead) = (taken.clone(), queue());
    Cause::expired().stamp(&mut letter, None, 7);
    rig.provider.send(&dead.destination, vec![letter.clone()]).await.unwrap();
    assert_eq!(rig.subscribe(&dead).await.take(1).await[0].message, letter);
    taken
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_native_consumer_sees_an_ordinary_message() {
    let (rig, queue) = (Rig::new().await, queue());
    let mut sent = Message {
        correlation_id: "ü".into(),
        r#type: "created".into(),
        reply_to: "queue://answers".into(),
        content_type: "text/plain".into(),
        send_time: Some(time::timestamp(7_500)),
        expire_time: Some(time::timestamp(8_000)),
        ..message(1)
    };
    sent.set_property("grüße", Value::StringValue(String::new()));
    sent.set_property("short", Value::ShortValue(-3));
    sent.set_property("binary", Value::BytesValue(vec![0, 255].into()));
    sent.set_property("amqp_content_encoding", Value::StringValue("gzip".into()));
    rig.provider.send(&queue.destination, vec![sent]).await.unwrap();
    let got = get(&rig, queue.destination.name()).await;
    let sequence = got.properties.headers().as_ref().unwrap().inner()["triggerd-sequence"].clone();
    let expected = BasicProperties::default()
        .with_message_id("1".into())
        .with_correlation_id("ü".into())
        .with_type("created".into())
        .with_reply_to("answers".into())
        .with_content_type("text/plain".into())
        .with_content_encoding("gzip".into())
        .with_delivery_mode(2)
        .with_timestamp(7)
        .with_headers(table(&[
            ("grüße", text("")),
            ("short", AMQPValue::ShortInt(-3)),
            ("binary", AMQPValue::ByteArray(vec![0, 255].into())),
            ("triggerd-sequence", sequence),
            ("triggerd-send-time", AMQPValue::LongLongInt(7_500)),
            ("triggerd-expire-time", AMQPValue::LongLongInt(8_000)),
            ("triggerd-reply-to", text("queue://answers")),
        ]));
    assert_eq!((&got.properties, &got.data[..]), (&expected, &b"body"[..]));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn an_odd_native_message_is_delivered_and_can_be_a_dead_letter() {
    let rig = Rig::new().await;
    let queue = rig.declare(&[]).await;
    let headers = table(&[
        ("unsigned", AMQPValue::LongUInt(u32::MAX)),
        ("latin", AMQPValue::LongString(vec![0xfc].into())),
        ("nested", AMQPValue::FieldTable(table(&[("a", AMQPValue::Void)]))),
        ("price", AMQPValue::DecimalValue(DecimalValue { scale: 1, value: 25 })),
        ("CC", AMQPValue::FieldArray(vec![text("nowhere")].into())),
        ("x-delivery-count", AMQPValue::LongInt(500)),
        ("triggerd-send-time", text("noon")),
    ]);
    let odd = BasicProperties::default().with_priority(200).with_timestamp(u64::MAX / 2000);
    let odd = odd.with_user_id("triggerd".into()).with_headers(headers);
    publish(&rig.native, ["", queue.destination.name()], odd).await;

    let mut expected = Message { priority: Some(9), body: "hi".into(), ..Message::default() };
    expected.set_delivery_mode(DeliveryMode::NonPersistent);
    expected.set_property("unsigned", Value::LongValue(u32::MAX.into()));
    expected.set_property("latin", Value::BytesValue(vec![0xfc].into()));
    for (name, text) in [
        ("nested", r#"{"a":null}"#),
        ("price", "2.5"),
        ("CC", r#"["nowhere"]"#),
        ("triggerd-send-time", "noon"),
        ("amqp_user_id", "triggerd"),
    ] {
        expected.set_property(name, Value::StringValue(text.into()));
    }
    assert_eq!(take_and_bury(&rig, &queue).await, expected);
}

/// The native client writes only UTF-8, so a relay turns each `~~` that it sends into other bytes.
#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_binary_correlation_id_does_not_end_the_connection() {
    let rig = Rig::new().await;
    let queue = rig.declare(&[]).await;
    let mut url: url::Url = format!("{}/%2f", rig.broker.env("AMQP_URL")).parse().unwrap();
    let server = TcpStream::connect(("127.0.0.1", url.port().unwrap())).await.unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await.unwrap().0.into_split();
        let (mut from_server, mut to_server) = server.into_split();
        tokio::spawn(async move { tokio::io::copy(&mut from_server, &mut to_client).await });
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = from_client.read(&mut buffer).await {
            if let Some(at) = buffer[..count].windows(2).position(|pair| pair == b"~~") {
                buffer[at..at + 2].copy_from_slice(&[0xff, 0]);
            }
            to_server.write_all(&buffer[..count]).await.unwrap();
        }
    });
    let connection = lapin::Connection::connect(url.as_str(), Default::default()).await.unwrap();
    let channel = connection.create_channel().await.unwrap();
    channel.confirm_select(Default::default()).await.unwrap();
    let binary = BasicProperties::default().with_correlation_id("a~~".into());
    publish(&channel, ["", queue.destination.name()], binary).await;
    assert_eq!(take_and_bury(&rig, &queue).await.correlation_id, "a%FF%00");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_does_not_fit_is_refused_by_name_and_nothing_is_sent() {
    let (rig, queue) = (Rig::new().await, queue());
    let with = |name: &str, value| {
        let mut message = message(1);
        message.set_property(name, value);
        message
    };
    let long = "x".repeat(256);
    for (field, unfit) in [
        ("correlation_id", Message { correlation_id: long.clone(), ..message(1) }),
        ("properties[", with(&long, Value::BoolValue(true))),
        ("properties", with("large", Value::StringValue(long.repeat(600)))),
        ("body", Message { body: vec![0; (16 << 20) + 1].into(), ..message(1) }),
    ] {
        let refusal = rig.provider.send(&queue.destination, vec![message(0), unfit]).await;
        let refusal = refusal.unwrap_err();
        assert_eq!(refusal.reason(), Reason::LimitExceeded);
        assert!(refusal.field().unwrap().starts_with(field), "{refusal}");
    }
    for value in [Value::DoubleValue(f64::INFINITY), Value::FloatValue(f32::NAN)] {
        let refusal = rig.provider.send(&queue.destination, vec![with("n", value)]).await;
        assert_eq!(refusal.unwrap_err().field(), Some(r#"properties["n"]"#));
    }
    let taker = rig.subscribe(&queue).await;
    taker.expect_nothing().await;
    let fitting =
        Message { correlation_id: long[1..].into(), ..with(&long[1..], Value::BoolValue(true)) };
    rig.provider.send(&queue.destination, vec![fitting.clone()]).await.unwrap();
    assert_eq!(taker.take(1).await[0].message, fitting);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_body_over_the_brokers_own_limit_is_refused_for_good() {
    let rig = Rig::with(|settings| settings.max_message_bytes = Some(32 << 20)).await;
    let (queue, large) = (queue(), Message { body: vec![0; 17 << 20].into(), ..message(0) });
    let refusal = rig.provider.send(&queue.destination, vec![large]).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::LimitExceeded, "{refusal}");
    rig.send(&queue, 0..1).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn requests_and_replies_cross_to_and_from_native_programs() {
    let rig = Rig::with(|settings| settings.create = false).await;
    let (requests, inbox) = (rig.declare(&[]).await, backlog(Destination::reply()));
    let taker = rig.subscribe(&inbox).await;
    let request = Message { reply_to: inbox.destination.to_string(), ..message(0) };
    rig.provider.send(&requests.destination, vec![request]).await.unwrap();
    let address = get(&rig, requests.destination.name()).await.properties.reply_to().clone();
    publish(&rig.native, ["", address.unwrap().as_str()], Default::default()).await;
    assert_eq!(taker.take(1).await[0].message.body, "hi");
    taker.0.close().await;
    assert_eq!(
        rig.provider.depth(&Destination::queue(inbox.destination.name())).await.unwrap(),
        None
    );

    let exclusive = QueueDeclareOptions::exclusive();
    let own = rig.native.queue_declare("".into(), exclusive, Default::default()).await.unwrap();
    let request = BasicProperties::default().with_reply_to(own.name().clone());
    publish(&rig.native, ["", requests.destination.name()], request).await;
    let asked = rig.subscribe(&requests).await.take(1).await;
    rig.send(&backlog(asked[0].message.reply_to.parse().unwrap()), 0..1).await;
    assert_eq!(get(&rig, own.name().as_str()).await.data, b"body");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn existing_exchanges_of_each_type_serve_as_topics() {
    let rig = Rig::with(|settings| settings.create = false).await;
    for (kind, key) in [
        (ExchangeKind::Topic, "any.key"),
        (ExchangeKind::Headers, "any"),
        (ExchangeKind::Direct, ""),
    ] {
        let topic = durable();
        let (options, arguments) = Default::default();
        rig.native.exchange_declare(name(&topic), kind, options, arguments).await.unwrap();
        let taker = rig.subscribe(&topic).await;
        rig.send(&topic, 0..1).await;
        let native = BasicProperties::default().with_message_id("1".into());
        publish(&rig.native, [topic.destination.name(), key], native).await;
        taker.expect(0..2).await;
        taker.expect_nothing().await;
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn existing_queues_keep_their_settings() {
    let rig = Rig::new().await;
    let short = [("x-max-length", AMQPValue::LongInt(2)), ("x-overflow", text("reject-publish"))];
    let queue = rig.declare(&short).await;
    let refusal = rig.try_send(&queue, 0..3).await.unwrap_err();
    assert_eq!(refusal.items(), [Ok(()), Ok(()), Err(Reason::OutcomeUnknown)]);
    let taker = rig.subscribe(&queue).await;
    taker.settle(&taker.expect(0..1).await, Settlement::Release).await;
    assert_eq!(taker.expect(0..2).await[0].delivery_count, 0);

    let single = [("x-queue-type", text("quorum")), ("x-single-active-consumer", true.into())];
    let queue = rig.declare(&single).await;
    rig.send(&queue, 0..50).await;
    rig.subscribe(&queue).await.expect(0..50).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn queues_that_would_lose_messages_are_not_consumed() {
    let rig = Rig::new().await;
    let mut queues = vec![rig.declare(&[("x-queue-type", text("stream"))]).await];
    for durable in [true, false] {
        let options = QueueDeclareOptions { durable, auto_delete: true, ..Default::default() };
        let queue = queue();
        rig.native.queue_declare(name(&queue), options, FieldTable::default()).await.unwrap();
        queues.push(queue);
    }
    for queue in queues {
        rig.send(&queue, 0..1).await;
        let refusal = soon(rig.provider.subscribe(&queue)).await.err().unwrap();
        assert_eq!(refusal.reason(), Reason::Unsupported, "{refusal}");
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn the_direct_reply_address_fails_no_send() {
    let (rig, queue, address) = (Rig::new().await, queue(), "amq.rabbitmq.reply-to");
    let request = Message { reply_to: address.into(), ..message(0) };
    soon(rig.provider.send(&queue.destination, vec![request, message(1)])).await.unwrap();
    assert_eq!(rig.subscribe(&queue).await.expect(0..2).await[0].message.reply_to, address);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn names_are_only_data() {
    let (rig, start) = (Rig::new().await, random_token());
    let long = "世".repeat(74);
    let names = [".a", ".#", ".*", ":ü/x", &long, &format!("x{long}"), &long.repeat(2)];
    let queues = names.map(|name| backlog(Destination::queue(&format!("{start}{name}"))));
    let topics = queues.clone().map(|queue| Backlog {
        destination: Destination::topic(queue.destination.name()),
        ..durable()
    });
    // The longest of each sort that a native program can have declared.
    let durable_queue = QueueDeclareOptions::durable();
    for rest in ["世".repeat(16), "x".repeat(223)] {
        let queue = backlog(Destination::queue(&format!("{start}{rest}")));
        let arguments = table(&[("x-queue-type", text("quorum"))]);
        rig.native.queue_declare(name(&queue), durable_queue, arguments).await.unwrap();
        publish(&rig.native, ["", queue.destination.name()], Default::default()).await;
        rig.subscribe(&queue).await.take(1).await;
    }
    let mut takers = Vec::new();
    for to in queues.iter().chain(&topics) {
        takers.push((to, rig.subscribe(to).await));
    }
    for (number, (to, _)) in takers.iter().enumerate() {
        rig.send(to, number..number + 1).await;
    }
    for (number, (_, taker)) in takers.iter().enumerate() {
        taker.expect(number..number + 1).await;
        taker.expect_nothing().await;
    }
}
