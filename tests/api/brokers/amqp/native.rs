//! What a native AMQP 1.0 client sees and sends.

use fe2o3_amqp::types::{
    messaging::{
        ApplicationProperties, Body, Data, Header, Message as NativeMessage, MessageId, Properties,
    },
    primitives::{Binary, OrderedMap, SimpleValue, Timestamp, Uuid, Value as NativeValue},
};
use triggerd::{
    message::{Destination, Message, Value, dead_letter::Cause, time},
    proto::{BodyKind, DeliveryMode},
};

use super::{open, rig::*};
use crate::harness::{eventually, with_text};

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_native_client_sees_an_ordinary_message() {
    let (mut rig, queue) = (Rig::artemis().await, queue());
    let mut sent = Message {
        correlation_id: "7".into(),
        r#type: "created".into(),
        reply_to: "answers".into(),
        priority: Some(8),
        ..with_text(named("m"), "größe", "")
    };
    sent.set_property("short", Value::ShortValue(-3));
    sent.set_property("binary", Value::BytesValue(vec![0, 255].into()));
    rig.send(&queue, [sent]).await;
    let seen = rig.native.receive(name(&queue)).await;
    let (header, properties) = (seen.header.unwrap(), seen.properties.unwrap());
    assert_eq!((header.durable, header.priority.0), (true, 8));
    assert_eq!(properties.message_id, Some(MessageId::String("m".into())));
    assert_eq!(properties.correlation_id, Some(MessageId::String("7".into())));
    assert_eq!(properties.subject.as_deref(), Some("created"));
    assert_eq!(properties.reply_to.as_deref(), Some("answers"));
    let expected = ApplicationProperties::builder()
        .insert("binary", SimpleValue::Binary(Binary::from([0, 255])))
        .insert("größe", "")
        .insert("short", -3i16);
    assert_eq!(seen.application_properties, Some(expected.build()));
    assert_eq!(seen.body, Body::Data(vec![Data(Binary::from("m"))].into()));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn odd_foreign_messages_arrive_and_survive_as_dead_letters() {
    let (mut rig, queue, dead) = (Rig::artemis().await, queue(), queue());
    let properties = Properties::builder()
        .message_id(Uuid::from([0xab; 16]))
        .correlation_id(7u64)
        .reply_to("not a destination")
        .creation_time(Timestamp::from_milliseconds(5));
    let application = ApplicationProperties::builder()
        .insert("unsigned", 3u32)
        .insert("null", SimpleValue::Null)
        .insert("_AMQ_DUPL_ID", "once");
    let nested = OrderedMap::from_iter([(1, vec![vec![true]])]);
    let odd = NativeMessage::builder()
        .header(Header::builder().priority(200).build())
        .properties(properties.build())
        .application_properties(application.build());
    rig.native.send(name(&queue), odd.value(nested).build()).await;
    let parts = ["ab", "cd"].map(|part| Data(Binary::from(part)));
    rig.native.send(name(&queue), NativeMessage::builder().data_batch(parts).build()).await;
    rig.native.send(name(&queue), NativeMessage::builder().value(NativeValue::Null).build()).await;
    let mut taken = rig.drain(&queue).await;
    taken.sort_by_key(|message| message.body.len());
    let [empty, joined, odd] = &taken[..] else { panic!("{taken:?}") };
    assert_eq!((&*empty.body, &*joined.body), (&b""[..], &b"abcd"[..]));
    assert_eq!((odd.body_kind(), &*odd.body), (BodyKind::Map, &br#"{"1":[[true]]}"#[..]));
    assert_eq!(odd.id, "ID:AMQP_UUID:abababab-abab-abab-abab-abababababab");
    assert_eq!((&*odd.correlation_id, odd.priority), ("ID:AMQP_ULONG:7", Some(9)));
    assert_eq!(
        (odd.delivery_mode(), odd.send_time),
        (DeliveryMode::NonPersistent, Some(time::timestamp(5)))
    );
    assert_eq!(
        (odd.property("unsigned"), odd.properties.len()),
        (Some(triggerd::message::Scalar::Long(3)), 2)
    );
    let by_id = selecting(&dead, &format!("JMSMessageID = '{}'", odd.id));
    for mut letter in taken.clone() {
        Cause::expired().stamp(&mut letter, None, 1);
        rig.send(&dead, [letter.clone(), letter.clone()]).await;
        let from = if letter.id.is_empty() { &dead } else { &by_id };
        assert_eq!(rig.drain(from).await, [letter.clone(), letter]);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_reply_address_serves_native_and_other_responders_and_leaves_nothing() {
    let (mut rig, requests, reply) = (Rig::artemis().await, queue(), spec(Destination::reply()));
    let waiting = rig.subscribe(&reply).await;
    let request = Message { reply_to: reply.destination.to_string(), ..named("request") };
    rig.send(&requests, [request.clone()]).await;
    let address = rig.native.receive(name(&requests)).await.properties.unwrap().reply_to.unwrap();
    rig.native.send(&address, NativeMessage::builder().value("native").build()).await;
    assert_eq!(take(&*waiting, 1).await[0].message.body, "native");

    rig.send(&requests, [request]).await;
    let responder = open(rig.broker.settings("URL")).unwrap();
    let request = take(&*responder.subscribe(&requests).await.unwrap(), 1).await.remove(0);
    let reply_to: Destination = request.message.reply_to.parse().unwrap();
    responder.send(&reply_to, vec![named("ours")]).await.unwrap();
    assert_eq!(take(&*waiting, 1).await[0].message.body, "ours");

    waiting.close().await;
    eventually(async || (!rig.native.has_address(&address).await).then_some(())).await;
    responder.send(&reply_to, vec![named("late")]).await.unwrap();
    assert!(!rig.native.has_address(&address).await);
}
