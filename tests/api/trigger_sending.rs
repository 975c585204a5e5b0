//! Routing rules that send to a destination.

use std::{process::Command, time::SystemTime};

use tonic::Code;
use triggerd::{message::Value, proto::*};

use crate::{harness::*, trigger_rig::*};

const CONNECTIONS: &str = "connections:
  twin: {url: 'embedded://'}
  tx: {url: 'embedded://', transaction: local}
  clock: {url: 'heartbeat://', heartbeat: {interval: 10ms}}
  default: {url: 'embedded://'}
  stored: {url: 'embedded://', forward: {}}
  picky: {url: 'embedded://', forward: {maximum_message_size: 1000}}";

fn bridge(connection: &str) -> Trigger {
    Trigger { rules: vec![send_to(connection, "out")], ..plain() }
}

async fn rig() -> Rig {
    Rig(Server::with_config(CONNECTIONS).await)
}

async fn pause_incoming(rig: &Rig, paused: bool) {
    let (name, activity) = ("stored".to_owned(), AgentActivity::Incoming.into());
    match paused {
        true => rig.agents().pause_agent(PauseAgentRequest { name, activity }).await.unwrap(),
        false => rig.agents().resume_agent(ResumeAgentRequest { name, activity }).await.unwrap(),
    };
}

/// Takes all that `out` holds, once that is `count` messages.
async fn arrived(rig: &Rig, count: usize) -> Vec<Delivery> {
    rig.await_depth("out", count as u64).await;
    rig.create_consumer(consumer("reader", "out")).await.unwrap();
    let mut all = Vec::new();
    while all.len() < count {
        all.extend(rig.receive("reader", 10_000).await);
    }
    all
}

fn numbers(deliveries: &[Delivery]) -> Vec<usize> {
    deliveries.iter().map(|delivery| body(delivery).parse().unwrap()).collect()
}

#[tokio::test]
async fn a_message_arrives_as_it_was_sent() {
    let rig = rig().await;
    let mut sent = Message {
        id: "m1".into(),
        correlation_id: "c".into(),
        r#type: "order".into(),
        reply_to: "answers".into(),
        priority: Some(7),
        group_id: "g".into(),
        content_type: "x/y".into(),
        send_time: Some(SystemTime::UNIX_EPOCH.into()),
        body: vec![0, 0xff, b'\r'].into(),
        ..Default::default()
    };
    sent.set_property("n", Value::ShortValue(-3));
    rig.create_trigger(bridge("stored")).await.unwrap();
    rig.send("in", [sent.clone()]).await;
    assert_eq!(arrived(&rig, 1).await[0].message, Some(sent));
    rig.await_depth("in", 0).await;
}

#[tokio::test]
async fn reply_to_goes_to_another_broker_only_if_the_rule_keeps_it() {
    let far = Rig(Server::with_config("").await);
    let config = format!("connections: {{far: {{url: 'triggerd://{}'}}}}", far.address);
    let near = Rig(Server::with_config(&config).await);
    let (filter, clearing) = ("text == '1'".into(), send_to("far", "out"));
    let rules = vec![RoutingRule { filter, keep_reply_to: true, ..clearing.clone() }, clearing];
    near.create_trigger(Trigger { rules, ..plain() }).await.unwrap();
    near.send("in", (0..3).map(|n| Message { reply_to: "answers".into(), ..message(n) })).await;
    let messages = arrived(&far, 3).await.into_iter().flat_map(|delivery| delivery.message);
    assert_eq!(Vec::from_iter(messages.map(|message| message.reply_to)), ["", "answers", ""]);
}

#[tokio::test]
async fn a_serial_trigger_keeps_order_across_batches_and_a_service() {
    let rig = rig().await;
    let rules = vec![rule(SERVICE, "text == '1500'"), send_to("", "out")];
    rig.feed(0..3000).await;
    rig.create_trigger(Trigger { rules, ..plain() }).await.unwrap();
    let mut worker = rig.attach().await;
    let invocation = worker.next().await;
    assert_eq!((text(&invocation), rig.depth("out").await), ("1500".into(), 1500));
    worker.answer(&invocation, OutcomeKind::Success);
    assert!(numbers(&arrived(&rig, 2999).await).into_iter().eq((0..3000).filter(|&n| n != 1500)));
}

#[tokio::test]
async fn a_target_that_is_away_costs_nothing_in_any_mode_and_shows_why() {
    let mut rig = rig().await;
    pause_incoming(&rig, true).await;
    let trigger = Trigger { max_deliveries: 1, ack_mode: AckMode::Auto.into(), ..bridge("stored") };
    rig.create_trigger(trigger).await.unwrap();
    rig.feed(0..50).await;
    let waits = |status: &TriggerStatus| status.cause.starts_with("cannot send to out on stored");
    for _ in 0..2 {
        rig.until(waits).await;
        rig.disable().await;
        rig.until(|status| status.pending == 0).await;
        rig.enable().await;
        rig.until(waits).await;
        rig.crash().await;
    }
    assert_eq!(rig.depth("in").await, 50);
    pause_incoming(&rig, false).await;
    assert!(numbers(&arrived(&rig, 50).await).into_iter().eq(0..50));
    rig.until(|status| status.cause.is_empty()).await;
}

#[tokio::test]
async fn only_the_refused_messages_of_a_batch_become_dead_letters() {
    let rig = rig().await;
    let width = |n: usize| if n % 40 == 7 { 2000 } else { 1 };
    rig.feed((0..100).map(|n| format!("{n:00$}", width(n)))).await;
    rig.create_trigger(bridge("picky")).await.unwrap();
    assert!(numbers(&arrived(&rig, 97).await).into_iter().eq((0..100).filter(|&n| width(n) == 1)));
    let letters = rig.dead_letters(3).await;
    assert!(letters.iter().all(|letter| letter.reason() == DeadLetterReason::Refused));

    rig.replace(bridge("stored"), false).await.unwrap();
    assert_eq!(rig.replay(DeadLetterReason::Refused).await, 3);
    rig.await_depth("out", 100).await;
}

#[tokio::test]
async fn a_dead_letter_is_sent_on_without_the_servers_properties() {
    let rig = rig().await;
    let rules = vec![rule(SERVICE, "false")];
    rig.create_trigger(Trigger { rules, dead_letter_unmatched: true, ..plain() }).await.unwrap();
    let mover = trigger("mover", &[&format!("dead.trigger.{NAME}")], "");
    rig.create_trigger(Trigger { rules: vec![send_to("", "out")], ..mover }).await.unwrap();
    rig.send("in", [with_text(message(1), "own", "kept")]).await;
    let moved = arrived(&rig, 1).await.remove(0).message.unwrap();
    assert_eq!(moved.properties.names().collect::<Vec<_>>(), ["own"]);
}

#[tokio::test]
async fn large_bodies_cross_to_another_store_in_their_turn() {
    let rig = rig().await;
    let large = [pattern(5 << 20), pattern(20 << 20)];
    for (index, body) in large.iter().enumerate() {
        rig.feed([index]).await;
        rig.send_large("in", with_text(message(""), "name", index), body.clone()).await;
    }
    rig.feed([2]).await;
    rig.create_trigger(bridge("stored")).await.unwrap();
    let all = arrived(&rig, 5).await;
    assert_eq!(bodies(&all), ["0", "", "1", "", "2"]);
    assert_eq!(all[3].message.as_ref().unwrap().text_property("name"), Some("1"));
    assert!(rig.read(&all[1]).await.unwrap() == large[0]);
    assert!(rig.read(&all[3]).await.unwrap() == large[1]);
}

#[tokio::test]
async fn a_large_copy_waits_for_its_target_and_arrives_once() {
    let rig = rig().await;
    pause_incoming(&rig, true).await;
    rig.create_trigger(bridge("stored")).await.unwrap();
    rig.send_large("in", message(""), pattern(17 << 20)).await;
    rig.until(|status| status.cause.contains("paused")).await;
    pause_incoming(&rig, false).await;
    rig.await_depth("in", 0).await;
    assert!(rig.read(&arrived(&rig, 1).await[0]).await.unwrap() == pattern(17 << 20));
}

#[tokio::test]
async fn duplicate_detection_and_an_xor_join_apply_before_the_send() {
    let rig = rig().await;
    let trigger = Trigger {
        sources: vec![source("in", ""), source("other", "")],
        join: Some(Join { r#type: JoinType::Xor.into(), ..Default::default() }),
        duplicate_detection: detection(60_000, ""),
        ..bridge("")
    };
    let part =
        |id, key| Message { id: format!("{id}"), ..with_text(message(id), "activation", key) };
    rig.send("in", [part(1, "a"), part(1, "b"), part(2, "a"), part(3, "c")]).await;
    rig.create_trigger(trigger).await.unwrap();
    rig.counted(|c| (c.succeeded, c.duplicates, c.join_dropped) == (2, 1, 1)).await;
    assert_eq!(numbers(&arrived(&rig, 2).await), [1, 3]);
}

#[tokio::test]
async fn rules_that_cannot_work_are_refused_with_the_reason() {
    let rig = rig().await;
    let with = |rule| Trigger { rules: vec![rule], ..plain() };
    let and = Trigger {
        sources: vec![source("in", ""), source("other", "")],
        join: Some(Join { r#type: JoinType::And.into(), ..Default::default() }),
        ..bridge("")
    };
    for (trigger, field, words) in [
        (with(send_to("", "queue://in")), "destination", "for ever"),
        (with(send_to("twin", "in")), "destination", "for ever"),
        (with(send_to("stored", "in")), "destination", "for ever"),
        (with(send_to("", &format!("replay.trigger.{NAME}"))), "destination", "own"),
        (with(send_to("", "a b")), "destination", "space"),
        (with(send_to("twin", "")), "service", "or a destination"),
        (with(RoutingRule { service: "s".into(), ..send_to("", "out") }), "destination", "both"),
        (with(RoutingRule { service: "s".into(), ..send_to("twin", "") }), "connection", "only"),
        (Trigger { connection: "tx".into(), ..bridge("") }, "destination", "transaction"),
        (and, "destination", "AND join"),
    ] {
        let refused = rig.create_trigger(trigger).await;
        assert!(refused.as_ref().unwrap_err().message().contains(words), "{refused:?}");
        let (code, _, at) = refusal(refused);
        assert!(
            code == Code::InvalidArgument && at.ends_with(&format!("rules[0].{field}")),
            "{at}"
        );
    }
    assert_eq!(refusal(rig.create_trigger(bridge("nowhere")).await).0, Code::NotFound);
    assert_eq!(refusal(rig.create_trigger(bridge("clock")).await).0, Code::FailedPrecondition);
    rig.create_trigger(with(send_to("", "topic://in"))).await.unwrap();
}

#[tokio::test]
async fn a_trigger_on_a_source_sends_to_the_default_connection() {
    let rig = rig().await;
    rig.create_trigger(Trigger { connection: "clock".into(), ..bridge("") }).await.unwrap();
    eventually(async || (rig.depth("out").await > 1).then_some(())).await;
}

#[tokio::test]
async fn flags_give_rules_with_destinations() {
    let rig = rig().await;
    let mut command = Command::new(BINARY);
    command.args(["trigger", "create", NAME, "--server", &rig.address, "--source", "in"]);
    command.args([
        "--rule",
        "queue://ones=text == '1'",
        "--to",
        "out",
        "--to-connection",
        "stored",
    ]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    rig.feed([1, 2]).await;
    assert_eq!(numbers(&arrived(&rig, 1).await), [2]);
    rig.await_depth("ones", 1).await;
}
