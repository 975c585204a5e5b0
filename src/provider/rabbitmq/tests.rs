use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lapin::{
    BasicProperties,
    message::Delivery,
    protocol::basic::{gen_properties, parse_properties},
    types::{AMQPValue, FieldTable},
};
use proptest::prelude::*;

use super::{Config, books::Books, codec, mend::Mender};
use crate::{
    message::{Message, Value, time},
    provider::remote::Settings,
};

fn written(properties: &BasicProperties) -> Vec<u8> {
    gen_properties(properties)(Vec::new().into()).unwrap().write
}

fn header_frame(properties: &[u8]) -> Vec<u8> {
    let size = (12 + properties.len() as u32).to_be_bytes();
    [&[2, 0, 1][..], &size, &[0, 60], &[0; 10], properties, &[0xce]].concat()
}

fn mended(bytes: &[u8], step: usize) -> Vec<u8> {
    let (mut mender, mut all, mut buffer) = (Mender::default(), Vec::new(), vec![0; step]);
    for chunk in bytes.chunks(step) {
        mender.handle_bytes(chunk);
        while let count @ 1.. = mender.poll_bytes(&mut buffer) {
            all.extend(&buffer[..count]);
        }
    }
    all
}

/// What the library makes of these properties once they are mended.
fn parsed(properties: &[u8]) -> BasicProperties {
    let frame = mended(&header_frame(properties), 5);
    let properties = &frame[19..frame.len() - 1];
    assert_eq!(frame, header_frame(properties));
    parse_properties(properties).unwrap().1
}

fn value() -> impl Strategy<Value = Value> {
    prop_oneof![
        "[ \r\n%aü]{0,4}".prop_map(Value::StringValue),
        any::<Vec<u8>>().prop_map(|bytes| Value::BytesValue(bytes.into())),
        any::<bool>().prop_map(Value::BoolValue),
        any::<i8>().prop_map(|n| Value::ByteValue(n.into())),
        any::<i16>().prop_map(|n| Value::ShortValue(n.into())),
        any::<i32>().prop_map(Value::IntValue),
        any::<i64>().prop_map(Value::LongValue),
        any::<f32>().prop_map(Value::FloatValue),
        any::<f64>().prop_map(Value::DoubleValue),
    ]
}

fn books() -> Books {
    let settings = Settings::new("rabbitmq://localhost".parse().unwrap());
    let (options, refunds) = Default::default();
    Books::new(Arc::new(Config { settings, options, refunds }), "orders", u32::MAX)
}

fn delivery(tag: u64, id: u64, returns: i64) -> Delivery {
    let mut delivery = Delivery::mock(tag, "".into(), "".into(), returns > 0, Vec::new());
    let mut headers = FieldTable::default();
    headers.insert("x-delivery-count".into(), AMQPValue::LongLongInt(returns));
    let properties = BasicProperties::default().with_message_id(id.to_string().into());
    delivery.properties = properties.with_headers(headers);
    delivery
}

proptest! {
    #![proptest_config(crate::testing::seeded(300))]

    #[test]
    fn a_message_comes_back_from_the_wire_however_that_is_cut(
        id in "[ %aü]{0,4}",
        reply_to in "(queue://|topic://)?(a|triggerd\\.reply\\.a)|",
        (delivery_mode, body_kind) in (0..3, 0..6),
        sent in prop::option::of(-5000..5000_i64),
        properties in prop::collection::vec(
            ("[aü]{1,2}|B?CC|x-delivery-count|amqp_app_id|triggerd-(group|property-a)", value()),
            0..8,
        ),
        step in 1..50_usize,
    ) {
        let send_time = sent.map(time::timestamp);
        let mut message =
            Message { id, reply_to, delivery_mode, body_kind, send_time, ..Message::default() };
        for (name, value) in properties {
            message.set_property(&name, value);
        }
        let properties = written(&codec::encode(&message, 0).unwrap());
        let frames = header_frame(&properties).repeat(3);
        prop_assert_eq!(mended(&frames, step), frames);
        prop_assert_eq!(codec::decode(&parsed(&properties), Default::default()), message);
    }

    #[test]
    fn a_header_without_flags_or_sense_is_passed_on(noise: Vec<u8>, flags in 0..2_u8) {
        // Only the table can be present, and the noise is too short to be one.
        let frame = header_frame(&[&[flags << 5, 0, 0xff][..], &noise].concat());
        prop_assert_eq!(mended(&frame, 7), frame);
    }

    #[test]
    fn frames_settle_exactly_the_messages_named(
        batches in prop::collection::vec((prop::collection::vec(1..20_u64, 0..12), any::<bool>()), 1..6),
    ) {
        let (mut books, mut broker) = (books(), BTreeSet::from_iter(1..20));
        for tag in 1..20 {
            books.handle_delivery(delivery(tag, tag, 0), tag / 7);
        }
        for (mut tags, acknowledge) in batches {
            let mut left = broker.clone();
            tags.retain(|tag| left.remove(tag));
            let frames = if acknowledge {
                tags.sort_unstable();
                books.handle_acknowledged(tags.clone(), 0).0
            } else {
                books.handle_given_back(&tags).into_iter().flat_map(|run| run.0).collect()
            };
            let mut settled = Vec::new();
            for frame in frames {
                let lowest = if frame.multiple { 0 } else { frame.tag };
                settled.extend(broker.extract_if(lowest..=frame.tag, |_| true));
            }
            prop_assert_eq!(settled, tags);
        }
    }
}

#[test]
fn a_run_of_acknowledgements_is_one_frame() {
    let mut books = books();
    for tag in 1..=100 {
        books.handle_delivery(delivery(tag, tag, 0), 1);
    }
    let (frames, freed) = books.handle_acknowledged((1..=90).rev().collect(), 1);
    assert_eq!((frames.len(), freed), (1, 90));
}

#[test]
fn a_message_that_comes_again_keeps_its_place_and_its_count() {
    let mut books = books();
    books.handle_delivery(delivery(1, 1, 0), 1);
    books.handle_delivery(delivery(2, 2, 0), 1);
    books.handle_unseen(&[1]);
    books.handle_given_back(&[1]);
    assert!(!books.would_lose_place(&[2]));
    assert_eq!(books.handle_delivery(delivery(3, 1, 1), 2).delivery_count, 1);
    books.handle_given_back(&[2]);
    assert!(books.would_lose_place(&[3]));
}

#[test]
fn only_the_messages_of_one_sender_change_places() {
    let (mut books, other) = (books(), 1 << codec::COUNT_BITS);
    for (tag, sequence) in (1..).zip([Some(other + 2), Some(9), None, Some(other + 1), Some(8)]) {
        let mut delivery = delivery(tag, tag, 1);
        let mut headers = delivery.properties.headers().clone().unwrap();
        sequence.inspect(|&n| {
            _ = headers.insert("triggerd-sequence".into(), AMQPValue::LongLongInt(n))
        });
        delivery.properties = delivery.properties.with_headers(headers);
        books.handle_delivery(delivery, 1);
    }
    books.restore_order();
    assert_eq!([1, 2, 3, 4, 5].map(|tag| books.place(tag).unwrap()), [4, 5, 3, 1, 2]);
}

#[test]
fn binary_short_strings_are_percent_encoded() {
    // A table with one name, and then a correlation id.
    let properties = parsed(&[0x24, 0, 0, 0, 0, 4, 1, 0xfe, b't', 1, 3, b'a', 0xff, b'%']);
    let message = codec::decode(&properties, Default::default());
    assert_eq!(message.correlation_id, "a%FF%25");
    assert_eq!(message.property("%FE"), Some(crate::message::Scalar::Bool(true)));
}

#[test]
fn headers_may_nest_without_end() {
    let mut table = vec![0; 4];
    for _ in 0..200 {
        table = [&(table.len() as u32 + 3).to_be_bytes()[..], b"\x01aF", &table].concat();
    }
    let message = codec::decode(&parsed(&[&[0x20, 0][..], &table].concat()), Default::default());
    assert!(message.text_property("a").unwrap().starts_with(r#"{"a":{"a":"#));
}

#[test]
fn a_renewed_message_goes_nowhere_else_and_keeps_its_count() {
    let headers = BTreeMap::from([("CC".into(), AMQPValue::Void), ("a".into(), true.into())]);
    let native = BasicProperties::default().with_headers(headers.into()).with_user_id("u".into());
    let copy = codec::renewed(&native.with_app_id("shop".into()), 7);
    assert_eq!((codec::earlier_deliveries(&copy), copy.user_id()), (7, &None));
    let properties = codec::decode(&copy, Default::default()).properties;
    assert_eq!(Vec::from_iter(properties.names()), ["a", "amqp_app_id", "amqp_user_id"]);
}

#[test]
fn a_time_before_the_year_one_stays_a_property() {
    let mut headers = FieldTable::default();
    headers.insert("triggerd-send-time".into(), AMQPValue::LongLongInt(-100_000_000_000_000));
    let message = codec::decode(&BasicProperties::default().with_headers(headers), "".into());
    assert_eq!((message.send_time, message.properties.len()), (None, 1));
}

#[test]
fn a_zero_byte_is_refused_by_name_and_escaped_in_a_foreign_message() {
    let own = Message { correlation_id: "a\0".into(), ..Message::default() };
    assert_eq!(codec::encode(&own, 0).unwrap_err().field(), Some("correlation_id"));
    let foreign = codec::decode(&parsed(b"\x04\x00\x02a\0"), "".into());
    assert_eq!(foreign.correlation_id, "a%00");
    assert!(!written(&codec::encode(&foreign, 0).unwrap()).is_empty());
}

#[test]
fn fuzz_rabbitmq_headers() {
    crate::fuzzing::run("rabbitmq", 3000, 2 << 20, |bytes| {
        // The bytes as frames, and as the properties within one.
        mended(bytes, crate::fuzzing::step(bytes));
        let frame = mended(&header_frame(bytes), crate::fuzzing::step(bytes));
        assert_eq!(frame, mended(&header_frame(bytes), 1 << 16));
        assert_eq!(frame, mended(&frame, 1 << 16));
        let Ok((_, native)) = parse_properties(&frame[19..frame.len() - 1]) else { return false };
        let foreign = codec::decode(&native, "body".into());
        crate::fuzzing::assert_times_are_valid(&foreign);
        let sent = match codec::encode(&foreign, 0) {
            // The broker passes on no such number.
            Err(error) if error.to_string().contains("finite") => return false,
            sent => sent.unwrap(),
        };
        let again = codec::decode(&parsed(&written(&sent)), "".into());
        assert_eq!(again.id, foreign.id);
        assert!(again.properties.names().eq(foreign.properties.names()));
        !foreign.properties.is_empty()
    });
}
