use proptest::prelude::*;
use serde_json::Value as Json;

use super::Selector;
use crate::{
    message::{Message, Value, time},
    proto::DeliveryMode,
    testing::seeded,
};

fn message_of(case: &Json) -> Message {
    let headers = &case["headers"];
    let text = |name: &str| headers[name].as_str().unwrap_or_default().to_owned();
    let mut message = Message {
        id: text("JMSMessageID"),
        correlation_id: text("JMSCorrelationID"),
        r#type: text("JMSType"),
        priority: headers["JMSPriority"].as_u64().map(|p| p as u32),
        send_time: headers["JMSTimestamp"].as_i64().map(time::timestamp),
        ..Default::default()
    };
    if text("JMSDeliveryMode") == "NON_PERSISTENT" {
        message.set_delivery_mode(DeliveryMode::NonPersistent);
    }
    for (name, typed) in case["properties"].as_object().unwrap() {
        let (kind, value) = typed.as_object().unwrap().iter().next().unwrap();
        let value = match kind.as_str() {
            "string" => Value::StringValue(value.as_str().unwrap().to_owned()),
            "bool" => Value::BoolValue(value.as_bool().unwrap()),
            "int" => Value::IntValue(value.as_i64().unwrap() as i32),
            "long" => Value::LongValue(value.as_i64().unwrap()),
            "double" => Value::DoubleValue(value.as_f64().unwrap()),
            other => panic!("unknown kind {other}"),
        };
        message.set_property(name, value);
    }
    message
}

fn answer(selector: &str, message: &Message) -> &'static str {
    match Selector::parse(selector) {
        Err(_) => "invalid",
        Ok(Some(selector)) if !selector.matches(message) => "no_match",
        Ok(_) => "match",
    }
}

fn check_cases(lines: &str, column: &str, count: usize) {
    let wrong: Vec<_> = lines
        .lines()
        .filter(|line| {
            let case: Json = serde_json::from_str(line).unwrap();
            answer(case["selector"].as_str().unwrap(), &message_of(&case)) != case[column]
        })
        .collect();
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    assert_eq!(lines.lines().count(), count);
}

#[test]
fn agrees_with_the_reference_cases() {
    let cases = include_str!("../../tests/data/selectors/cases.jsonl");
    check_cases(cases, "expect", 1500);
}

#[test]
fn follows_the_specification_where_activemq_does_not() {
    let cases = include_str!("../../tests/data/selectors/disagreements.jsonl");
    check_cases(cases, "spec", 22);
}

#[test]
fn a_fault_is_placed_in_characters() {
    let error = Selector::parse("größe = 1 AND AND").unwrap_err();
    assert_eq!(error.to_string(), "expected a value at position 15 of the selector");
}

#[test]
fn overflow_and_division_by_zero_are_unknown() {
    for value in ["9223372036854775807 + 1", "1 / 0", "1.0 / 0", "-9223372036854775808 / -1"] {
        let either = format!("{value} > 0 OR NOT {value} > 0");
        assert_eq!(answer(&either, &Message::default()), "no_match", "{value}");
    }
}

#[test]
fn long_chains_work_and_deep_nesting_is_refused() {
    let message = Message::default();
    assert_eq!(answer(&format!("{}0 = 20000", "1+".repeat(20_000)), &message), "match");
    assert_eq!(answer(&format!("{}TRUE", "a OR ".repeat(10_000)), &message), "match");
    let nest = |depth: usize| format!("{}TRUE{}", "(".repeat(depth), ")".repeat(depth));
    assert_eq!(answer(&nest(64), &message), "match");
    for deep in [nest(65), "NOT ".repeat(10_000) + "a", "-".repeat(10_000) + "1 = 1"] {
        assert_eq!(answer(&deep, &message), "invalid");
    }
}

fn like_by_definition(pattern: &[char], value: &[char]) -> bool {
    match pattern {
        [] => value.is_empty(),
        ['%', rest @ ..] => (0..=value.len()).any(|n| like_by_definition(rest, &value[n..])),
        [wanted, rest @ ..] => {
            value.first().is_some_and(|c| *wanted == '_' || c == wanted)
                && like_by_definition(rest, &value[1..])
        }
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn any_text_is_answered_without_a_panic(
        text in "(a|é|NOT |AND | IN| LIKE|[-+*/()=<>,.' ]|0x|9223372036854775808|1e|7){0,12}",
    ) {
        if let Err(error) = Selector::parse(&text) {
            let position: usize = error.metadata()[0].1.parse().unwrap();
            prop_assert!((1..=text.chars().count() + 1).contains(&position));
        }
        answer(&text, &Message::default());
    }

    #[test]
    fn like_agrees_with_its_definition(pattern in "[aé%_]{0,7}", value in "[aé]{0,8}") {
        let mut message = Message::default();
        message.set_property("v", Value::StringValue(value.clone()));
        let chars = |text: &str| text.chars().collect::<Vec<_>>();
        prop_assert_eq!(
            answer(&format!("v LIKE '{pattern}'"), &message) == "match",
            like_by_definition(&chars(&pattern), &chars(&value))
        );
    }

    #[test]
    fn a_literal_keeps_any_text(text in "[a'%\\\\\n é]{1,8}") {
        let message = Message { id: text.clone(), ..Default::default() };
        let selector = format!("JMSMessageID = {}", Selector::literal(&text));
        prop_assert_eq!(answer(&selector, &message), "match");
    }
}
