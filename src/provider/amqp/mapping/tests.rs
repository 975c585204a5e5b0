use bytes::Bytes;
use proptest::prelude::*;

use super::{decode, encode};
use crate::{
    message::{Message, Value, time},
    proto::BodyKind,
    provider::amqp::{
        Dialect,
        address::{Address, Kind},
    },
    testing::seeded,
};

fn encoded(message: &Message) -> Bytes {
    encode(message, &Address { text: "orders".into(), kind: Kind::Queue }, None)
}

fn decoded(payload: impl Into<Bytes>) -> Message {
    decode(&payload.into(), Dialect::Jms).message
}

fn messages() -> impl Strategy<Value = Message> {
    let id =
        "(ID:AMQP_(ULONG|BINARY):[0-9A]{0,4}|ID:AMQP_UUID:a{8}-b{4}-c{4}-d{4}-[eE]{12}|.{0,5})";
    let value = prop_oneof![
        ".{0,300}".prop_map(Value::StringValue),
        any::<i8>().prop_map(|n| Value::ByteValue(n.into())),
        any::<i64>().prop_map(Value::LongValue),
        any::<Vec<u8>>().prop_map(|bytes| Value::BytesValue(bytes.into())),
    ];
    let properties = prop::collection::btree_map("(_AMQ)?.{1,5}", value, 0..4);
    let instant = prop::option::of((1..1i64 << 44).prop_map(time::timestamp));
    let body = prop_oneof![
        prop::collection::vec(any::<u8>(), 20..300),
        r#"|\[1,"a",null,0\.5\]|\{"a":true\}|\{"a": \{\}\}|\{"":1\}|[a-z]{1,9}"#
            .prop_map(Vec::from),
    ];
    let headers = ([id, id, ".{0,3}"], prop::option::of(0..10u32), 0..3, 0..6, instant);
    (headers, properties, body).prop_map(|(headers, properties, body)| {
        let ([id, correlation_id, text], priority, delivery_mode, body_kind, instant) = headers;
        Message {
            id,
            correlation_id,
            r#type: text.clone(),
            group_id: text.clone(),
            content_type: text,
            reply_to: String::new(),
            priority,
            delivery_mode,
            body_kind,
            send_time: instant,
            expire_time: instant,
            delivery_time: instant,
            properties: properties.into_iter().collect(),
            body: body.into(),
        }
    })
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn every_field_round_trips(message in messages()) {
        prop_assert_eq!(decoded(encoded(&message)), message);
    }

    #[test]
    fn whatever_damage_decodes_to_can_be_sent_again(
        message in messages(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut payload = encoded(&message).to_vec();
        for (at, byte) in damage {
            *at.get_mut(&mut payload) = byte;
        }
        let foreign = decoded(payload);
        let again = decoded(encoded(&foreign));
        prop_assert_eq!((again.id, again.properties.len()), (foreign.id, foreign.properties.len()));
    }
}

#[test]
fn a_body_too_deep_or_too_wide_to_read_arrives_encoded_with_its_headers() {
    let deep = [&[0x00, 0x53, 0x77][..], &[0xc0, 0xff, 0x01].repeat(100_000), &[0x40]].concat();
    let wide = vec![0x00, 0x53, 0x77, 0xf0, 0, 0, 0, 5, 0xff, 0xff, 0xff, 0xff, 0x40];
    let headers = [0x00, 0x53, 0x73, 0xc0, 0x04, 0x01, 0xa1, 0x01, b'm'];
    for body in [deep, wide] {
        let message = decoded([&headers[..], &body].concat());
        assert_eq!((&*message.id, message.body_kind()), ("m", BodyKind::Bytes));
        assert!(message.body == body);
    }
}

#[test]
fn a_stream_too_long_to_read_as_values_still_round_trips() {
    let mut message = Message::default();
    message.set_body_kind(BodyKind::Stream);
    message.body = format!("[{}1]", "1,".repeat(super::value::MAX_VALUES)).into();
    assert!(decoded(encoded(&message)) == message);
}

#[test]
fn fuzz_amqp_messages() {
    // An array's elements may take no bytes, so only the limit on values bounds the memory.
    crate::fuzzing::run("amqp", 2000, 128 << 20, |bytes| {
        let foreign = decoded(bytes.to_vec());
        crate::fuzzing::assert_times_are_valid(&foreign);
        let again = decoded(encoded(&foreign));
        assert_eq!((&again.id, again.body_kind), (&foreign.id, foreign.body_kind));
        assert!(again.body == foreign.body, "the body changed");
        assert_eq!(format!("{:?}", again.properties), format!("{:?}", foreign.properties));
        !foreign.id.is_empty() && !foreign.properties.is_empty()
    });
}
