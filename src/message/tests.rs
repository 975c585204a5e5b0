//! The written-out codec against the one that follows `message.proto`.

use std::collections::BTreeMap;

use proptest::{prelude::*, sample::Index};
use prost::{Message as _, encoding};
use prost_reflect::DynamicMessage;

use super::{Message, Properties, Scalar, Value, time};
use crate::{
    proto::{self, PropertyValue},
    testing::seeded,
};

fn value() -> impl Strategy<Value = Value> {
    prop_oneof![
        ".{0,3}|.{200}".prop_map(Value::StringValue),
        any::<Vec<u8>>().prop_map(|bytes| Value::BytesValue(bytes.into())),
        any::<bool>().prop_map(Value::BoolValue),
        any::<i32>().prop_map(Value::ByteValue),
        any::<i32>().prop_map(Value::ShortValue),
        any::<i32>().prop_map(Value::IntValue),
        any::<i64>().prop_map(Value::LongValue),
        any::<f32>().prop_map(Value::FloatValue),
        any::<f64>().prop_map(Value::DoubleValue),
    ]
}

/// Names repeat, and there are sometimes too many for a row.
fn entries() -> impl Strategy<Value = Vec<(String, Option<Value>)>> {
    let entry = || ("[a-k]{0,2}", prop::option::weighted(0.9, value()));
    prop_oneof![prop::collection::vec(entry(), 0..8), prop::collection::vec(entry(), 0..200)]
}

fn encoded(entries: &[(String, Option<Value>)]) -> Vec<u8> {
    let encode = |(name, kind): (String, _)| {
        Reference { properties: [(name, PropertyValue { kind })].into() }.encode_to_vec()
    };
    entries.iter().cloned().flat_map(encode).collect()
}

#[derive(Clone, PartialEq, prost::Message)]
struct Reference {
    #[prost(btree_map = "string, message", tag = "11")]
    properties: BTreeMap<String, PropertyValue>,
}

fn listed(properties: &Properties) -> Vec<(String, Option<Value>)> {
    properties.as_given().map(|(name, value)| (name.into(), value.map(Value::from))).collect()
}

fn dynamic(bytes: &[u8]) -> Option<DynamicMessage> {
    DynamicMessage::decode(proto::descriptor("Message").unwrap(), bytes).ok()
}

#[test]
fn every_field_of_the_proto_has_its_name_and_number() {
    let json = r#"{"id": "a", "correlationId": "b", "type": "c", "replyTo": "d", "priority": 0,
        "deliveryMode": 2, "sendTime": "1970-01-01T00:00:00Z", "expireTime": "1970-01-01T00:00:01Z",
        "groupId": "e", "contentType": "f", "properties": {"g": {"intValue": 0}}, "body": "aA==",
        "bodyKind": 3, "deliveryTime": "1970-01-01T00:00:02Z"}"#;
    let descriptor = proto::descriptor("Message").unwrap();
    let mut parser = serde_json::Deserializer::from_str(json);
    let full = DynamicMessage::deserialize(descriptor.clone(), &mut parser).unwrap();
    assert!(descriptor.fields().all(|field| full.has_field(&field)), "a field is new");
    let message = Message {
        id: "a".into(),
        correlation_id: "b".into(),
        r#type: "c".into(),
        reply_to: "d".into(),
        priority: Some(0),
        delivery_mode: 2,
        send_time: Some(time::timestamp(0)),
        expire_time: Some(time::timestamp(1000)),
        group_id: "e".into(),
        content_type: "f".into(),
        properties: Properties::from_iter([("g", Value::IntValue(0))]),
        body: "h".into(),
        body_kind: 3,
        delivery_time: Some(time::timestamp(2000)),
    };
    assert_eq!(message.encode_to_vec(), full.encode_to_vec());
    assert_eq!(full.transcode_to::<Message>().unwrap(), message);
    assert_eq!(dynamic(&Message::default().encode_to_vec()).unwrap().encoded_len(), 0);
}

#[test]
fn an_entry_may_have_its_fields_in_any_order_and_unknown_ones() {
    let mut entry = Vec::new();
    encoding::message::encode(2, &PropertyValue { kind: Some(Value::IntValue(7)) }, &mut entry);
    encoding::uint32::encode(3, &1, &mut entry);
    encoding::string::encode(1, &"a".to_owned(), &mut entry);
    let mut bytes = Vec::new();
    encoding::bytes::encode(11, &entry, &mut bytes);
    assert_eq!(Message::decode(&bytes[..]).unwrap().property("a"), Some(Scalar::Int(7)));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn properties_in_any_order_have_one_encoding(entries in entries()) {
        let message = Message::decode(&encoded(&entries)[..]).unwrap();
        let sorted = Vec::from_iter(BTreeMap::from_iter(entries));
        prop_assert_eq!(listed(&message.properties), &sorted[..]);
        prop_assert_eq!(message.properties.len(), sorted.len());
        let bytes = message.encode_to_vec();
        prop_assert_eq!(bytes.len(), message.encoded_len());
        prop_assert_eq!(&bytes, &Message::decode(&encoded(&sorted)[..]).unwrap().encode_to_vec());
        prop_assert_eq!(Reference::decode(&bytes[..]), Reference::decode(&encoded(&sorted)[..]));
    }

    #[test]
    fn properties_change_as_a_map_does(steps in entries()) {
        let (mut properties, mut model) = (Properties::default(), BTreeMap::new());
        for (name, value) in steps {
            let before = match value {
                Some(value) => {
                    let before = properties.get(&name).map(Value::from);
                    properties.set(&name, value.clone());
                    (before, model.insert(name, Some(value)))
                }
                None => (properties.take(&name), model.remove(&name)),
            };
            prop_assert_eq!(before.0, before.1.flatten());
        }
        properties.remove_starting_with("b");
        model.retain(|name, _| !name.starts_with('b'));
        prop_assert_eq!(properties.len(), model.len());
        prop_assert_eq!(listed(&properties), Vec::from_iter(model));
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn damaged_properties_are_read_or_refused_as_prost_would(
        entry in ("[a-c]", value().prop_map(Some)),
        damage in prop::collection::vec((any::<Index>(), any::<u8>()), 1..3),
    ) {
        let mut bytes = encoded(&[entry]);
        // Not the first byte, since prost does not check a map's wire type.
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes[1..]) = byte);
        let Ok(ours) = Message::decode(&bytes[..]) else {
            prop_assert!(dynamic(&bytes).is_none());
            return Ok(());
        };
        let properties = Reference::decode(&bytes[..]).unwrap().properties;
        let expected = Vec::from_iter(properties.into_iter().map(|(name, it)| (name, it.kind)));
        // As text, since the damage may have made a NaN.
        prop_assert_eq!(format!("{:?}", listed(&ours.properties)), format!("{expected:?}"));
    }
}
