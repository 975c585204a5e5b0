//! Sources, selectors, rules and filters.

use std::time::{Duration, SystemTime};

use triggerd::proto::*;

use crate::{
    harness::*,
    trigger_rig::{
        Rig, SERVICE, comes_within, concurrent, detection, pattern, plain, rule, source, text, work,
    },
};

fn coloured(colour: &str) -> Message {
    with_text(message(colour), "colour", colour)
}

#[tokio::test]
async fn each_source_gives_what_its_selector_picks() {
    let sources = vec![
        source("in", "colour = 'red'"),
        source("topic://news", "colour = 'green'"),
        source("topic://news", "colour = 'blue'"),
    ];
    let (rig, mut worker) = Rig::served(Trigger { sources, ..plain() }).await;
    for destination in ["in", "topic://news"] {
        rig.send(destination, ["red", "green", "blue"].map(coloured)).await;
    }
    let mut seen = Vec::new();
    for _ in 0..3 {
        let invocation = worker.succeed().await;
        seen.push(format!("{} {}", invocation.deliveries[0].destination, text(&invocation)));
    }
    seen.sort();
    assert_eq!(seen, ["in red", "topic://news blue", "topic://news green"]);
    rig.await_depth("topic://news", 0).await;
    assert_eq!(bodies(&rig.browse("in").await), ["green", "blue"]);
}

#[tokio::test]
async fn a_full_source_does_not_starve_another() {
    for max_concurrency in [1, 4] {
        let sources = vec![source("in", ""), source("rare", "")];
        let prefetch = Some(Prefetch { count: Some(1000), ..Default::default() });
        let rig = Rig::new(Trigger { sources, prefetch, ..concurrent(max_concurrency) }).await;
        let mut worker = rig.worker(&[SERVICE], 1).await;
        rig.feed(0..1000).await;
        work(&mut worker, 10).await;
        rig.send("rare", [message("rare")]).await;
        assert!(comes_within(&mut worker, 100, "rare").await);
    }
}

#[tokio::test]
async fn only_a_durable_topic_keeps_messages_while_the_trigger_is_disabled() {
    let fleeting = Source { non_durable: true, ..source("topic://fleeting", "") };
    let sources = vec![source("topic://durable", ""), fleeting];
    let (rig, mut worker) = Rig::served(Trigger { sources, ..plain() }).await;
    rig.disable().await;
    rig.send("topic://fleeting", [message("missed")]).await;
    rig.send("topic://durable", [message("kept")]).await;
    rig.enable().await;
    assert_eq!(work(&mut worker, 1).await, ["kept"]);
    rig.suspend().await;
    rig.send("topic://fleeting", [message("still connected")]).await;
    rig.resume().await;
    assert_eq!(work(&mut worker, 1).await, ["still connected"]);
}

#[tokio::test]
async fn the_first_rule_that_holds_wins_and_the_unmatched_are_counted() {
    let rules = vec![
        rule("urgent", "priority > 7 || properties.colour == 'red'"),
        rule("large", "body.total > 100"),
        rule("small", "body.total > 0"),
    ];
    let rig = Rig::new(Trigger { rules, ..plain() }).await;
    let mut worker = rig.worker(&["urgent", "large", "small"], 0).await;
    let total = |n: i32| message(format!(r#"{{"total": {n}}}"#));
    let red = with_text(total(500), "colour", "red");
    rig.send("in", [total(500), total(0), red, message("{}"), total(5)]).await;
    for service in ["large", "urgent", "small"] {
        assert_eq!(worker.succeed().await.service, service);
    }
    let counters = rig.counted(|counters| counters.succeeded == 3).await;
    assert_eq!((counters.received, counters.unmatched, counters.dead_lettered), (5, 2, 0));
    rig.await_depth("in", 0).await;
}

#[tokio::test]
async fn unreadable_bodies_and_on_request_the_unmatched_are_dead_letters() {
    let rules = vec![rule(SERVICE, "body.total > 0")];
    let (rig, mut worker) =
        Rig::served(Trigger { rules, dead_letter_unmatched: true, ..plain() }).await;
    rig.feed(["{}", "not json"]).await;
    rig.send_large("in", Message::default(), pattern(20 << 20)).await;
    rig.feed([r#"{"total": 1}"#]).await;
    assert_eq!(work(&mut worker, 1).await, [r#"{"total": 1}"#]);
    let reasons: Vec<_> = rig.dead_letters(3).await.iter().map(DeadLetter::reason).collect();
    use DeadLetterReason::*;
    assert_eq!(reasons, [Unmatched, FilterError, FilterError]);
    assert!(rig.status().await.last_error.contains("rules[0]"));
}

#[tokio::test]
async fn a_service_with_no_worker_does_not_hold_up_the_others() {
    let rules = vec![rule("absent", "properties.colour == 'red'"), rule(SERVICE, "")];
    let (rig, mut worker) = Rig::served(Trigger { rules, ..concurrent(2) }).await;
    rig.send("in", ["red", "red", "red", "blue"].map(coloured)).await;
    assert_eq!(work(&mut worker, 1).await, ["blue"]);
    assert_eq!(work(&mut rig.worker(&["absent"], 0).await, 3).await, ["red"; 3]);
}

#[tokio::test]
async fn a_message_that_expires_while_it_waits_for_a_worker_is_a_dead_letter() {
    let rig = Rig::new(Trigger { duplicate_detection: detection(0, ""), ..plain() }).await;
    let expiry = SystemTime::now() + Duration::from_millis(700);
    let copy = |body| with_text(message(body), "uuid", "one");
    rig.send("in", [Message { expire_time: Some(expiry.into()), ..copy("stale") }]).await;
    eventually(async || (SystemTime::now() > expiry).then_some(())).await;
    rig.send("in", [copy("sent again")]).await;
    let mut worker = rig.attach().await;
    assert_eq!(work(&mut worker, 1).await, ["sent again"]);
    assert_eq!(rig.dead_letter(DeadLetterReason::Expired).await.message.unwrap().expire_time, None);
}
