//! Artemis selects as our own selectors do.

use serde_json::Value as Json;
use triggerd::{
    error::Reason,
    message::{Message, Value, time},
    proto::DeliveryMode,
    provider::{SubscriptionSpec, selects},
};

use super::rig::*;
use crate::harness::with_text;

const SELECTORS: [&str; 22] = [
    "JMSMessageID = 'a''1'",
    "'ID:b' <> JMSMessageID",
    "JMSMessageID IN ('c', 'ID:b', 'none')",
    "JMSMessageID LIKE 'a%' OR JMSMessageID LIKE '%b'",
    "JMSCorrelationID = 'order 7'",
    "JMSCorrelationID IS NULL",
    "JMSType = 'created'",
    "JMSType NOT LIKE 'cr!_%' ESCAPE '!'",
    "JMSPriority = 4",
    "JMSPriority BETWEEN 5 AND 9",
    "JMSTimestamp > 1700000000000",
    "JMSDeliveryMode = 'PERSISTENT'",
    "JMSDeliveryMode IN ('NON_PERSISTENT', 'DURABLE')",
    "JMSDeliveryMode LIKE 'NON%'",
    "JMSXGroupID = 'g'",
    "NOT n = 1",
    "1 <> n",
    "n = absent OR NOT (n = absent) OR JMSPriority = 0",
    "-n * 0x10 < -1.7E1",
    "größe = 'groß' OR xpath = 1",
    "binary IS NOT NULL",
    "triggerd_reason = 'EXPIRED'",
];

fn samples() -> Vec<Message> {
    let mut first = Message {
        correlation_id: "order 7".into(),
        r#type: "created".into(),
        priority: Some(7),
        send_time: Some(time::timestamp(1_700_000_000_001)),
        ..with_text(named("a'1"), "größe", "groß")
    };
    first.set_property("n", Value::ByteValue(1));
    let mut second = Message { r#type: "cr_x".into(), group_id: "g".into(), ..named("ID:b") };
    second.set_delivery_mode(DeliveryMode::NonPersistent);
    second.set_property("n", Value::LongValue(2));
    second.set_property("binary", Value::BytesValue(vec![1].into()));
    let third =
        Message { priority: Some(0), ..with_text(named("c"), "triggerd_reason", "EXPIRED") };
    vec![first, second, third]
}

/// Artemis has one way for a consumer's selector and another for a subscription's.
#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn headers_and_properties_select_alike_on_queues_topics_and_subscriptions() {
    let (rig, samples) = (Rig::artemis().await, samples());
    for selector in SELECTORS {
        for from in [queue(), topic(), durable(&topic(), "d")] {
            let from = selecting(&from, selector);
            let expected = ids(samples.iter().filter(|m| selects(from.selector.as_ref(), m)));
            assert!((1..samples.len()).contains(&expected.len()), "{selector} tells nothing apart");
            let subscription = rig.subscribe(&from).await;
            rig.send(&from, samples.clone()).await;
            let mut fetched = Vec::new();
            while let more = subscription.fetch(PLENTY).await.unwrap()
                && !more.is_empty()
            {
                fetched.extend(more);
            }
            assert_eq!(ids(fetched.iter().map(|received| &received.message)), expected, "{from:?}");
        }
    }
    for selector in ["JMSMessageID = JMSCorrelationID", "mode = 'PERSISTENT'"] {
        let refusal = rig.provider.subscribe(&selecting(&queue(), selector)).await.err().unwrap();
        assert_eq!((refusal.reason(), refusal.field()), (Reason::Unsupported, Some("selector")));
    }
}

fn message_of(number: usize, case: &Json) -> Message {
    let headers = &case["headers"];
    let text = |name: &str| headers[name].as_str().unwrap_or_default().to_owned();
    let mut message = Message {
        id: text("JMSMessageID"),
        correlation_id: text("JMSCorrelationID"),
        r#type: text("JMSType"),
        priority: headers["JMSPriority"].as_u64().map(|priority| priority as u32),
        send_time: headers["JMSTimestamp"].as_i64().map(time::timestamp),
        ..Message::default()
    };
    if text("JMSDeliveryMode") == "NON_PERSISTENT" {
        message.set_delivery_mode(DeliveryMode::NonPersistent);
    }
    message.set_property("case_number", Value::LongValue(number as i64));
    for (name, typed) in case["properties"].as_object().unwrap() {
        let (kind, value) = typed.as_object().unwrap().iter().next().unwrap();
        let value = match kind.as_str() {
            "string" => Value::StringValue(value.as_str().unwrap().to_owned()),
            "bool" => Value::BoolValue(value.as_bool().unwrap()),
            "int" => Value::IntValue(value.as_i64().unwrap() as i32),
            "long" => Value::LongValue(value.as_i64().unwrap()),
            _ => Value::DoubleValue(value.as_f64().unwrap()),
        };
        message.set_property(name, value);
    }
    message
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn the_generated_cases_select_alike() {
    let (rig, queue) = (Rig::artemis().await, queue());
    let lines = include_str!("../../../data/selectors/cases.jsonl").lines();
    let cases = lines.map(|line| serde_json::from_str::<Json>(line).unwrap());
    // To Artemis, this name is always the group.
    let comparable = |case: &Json| case["properties"]["JMSXGroupID"].is_null();
    let cases: Vec<_> =
        cases.filter(|case| case["expect"] != "invalid" && comparable(case)).collect();
    let mut wrong = Vec::new();
    // Many cases to a selector, since each attachment takes a few round trips.
    for batch in cases.chunks(25) {
        let mut terms = Vec::new();
        for (number, case) in batch.iter().enumerate() {
            let selector =
                Some(case["selector"].as_str().unwrap().trim()).filter(|s| !s.is_empty());
            terms.push(format!("case_number = {number} AND ({})", selector.unwrap_or("TRUE")));
        }
        rig.send(&queue, batch.iter().enumerate().map(|(n, case)| message_of(n, case))).await;
        let picky: SubscriptionSpec = selecting(&queue, &terms.join(" OR "));
        let found = rig.drain(&picky).await;
        for (number, case) in batch.iter().enumerate() {
            if found.contains(&message_of(number, case)) != (case["expect"] == "match") {
                wrong.push(case.to_string());
            }
        }
        rig.provider.purge(&queue).await.unwrap();
    }
    assert!(wrong.is_empty(), "{} of {}:\n{}", wrong.len(), cases.len(), wrong.join("\n"));
}
