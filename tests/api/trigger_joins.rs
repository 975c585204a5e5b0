//! AND, XOR and OR joins.

use std::time::Duration;

use tonic::Code;
use triggerd::proto::{DeadLetterReason as Why, JoinType::*, OutcomeKind::*, *};

use crate::{
    harness::*,
    trigger_rig::{NAME, Rig, SERVICE, detection, fail, pattern, retries, rule, text, work},
};

/// With a `timeout` of 0, the default.
fn joined(kind: JoinType, timeout: u64) -> Trigger {
    let join = Join { r#type: kind.into(), timeout: millis(timeout), ..Default::default() };
    Trigger { join: Some(join), ..trigger(NAME, &["left", "right"], SERVICE) }
}

fn keyed(key: impl ToString, body: impl ToString) -> Message {
    with_text(message(body), "activation", key)
}

/// Sends a part whose body is its side and key.
async fn part(rig: &Rig, side: &str, key: &str) {
    rig.send(side, [keyed(key, format!("{side} {key}"))]).await;
}

#[tokio::test]
async fn or_runs_for_every_message() {
    let (rig, mut worker) = Rig::served(joined(Or, 0)).await;
    for side in ["left", "right", "left"] {
        part(&rig, side, "k").await;
        assert_eq!(work(&mut worker, 1).await, [format!("{side} k")]);
    }
    rig.open_joins(0).await;
}

#[tokio::test]
async fn and_keeps_an_early_part_through_a_crash_and_runs_in_the_order_of_the_sources() {
    let mut rig = Rig::new(Trigger { retry: retries(1, 0), ..joined(And, 0) }).await;
    part(&rig, "right", "k").await;
    rig.await_depth("right", 0).await;
    rig.crash().await;
    rig.await_depth("right", 0).await;
    let open = rig.open_joins(1).await.remove(0);
    assert_eq!([open.key, open.present.concat(), open.missing.concat()], ["k", "right", "left"]);
    assert_eq!(open.expire_time.unwrap().seconds - open.open_time.unwrap().seconds, 24 * 3600);

    part(&rig, "left", "k").await;
    let mut worker = rig.attach().await;
    let first = fail(&mut worker, TransientError, "").await;
    worker.next().await;
    rig.crash().await;
    let mut worker = rig.attach().await;
    let last = worker.succeed().await;
    assert_eq!((&*text(&last), last.idempotency_key), ("left k,right k", first.idempotency_key));
    rig.open_joins(0).await;
    rig.dead_letters(0).await;
}

#[tokio::test]
async fn a_thousand_early_parts_do_not_fill_a_small_prefetch() {
    let prefetch = Some(Prefetch { count: Some(10), ..Default::default() });
    let trigger = Trigger { prefetch, max_concurrency: 8, ..joined(And, 0) };
    let (rig, mut worker) = Rig::served(trigger).await;
    rig.send("left", (0..1000).map(|n| keyed(n, n))).await;
    rig.counted(|counters| counters.join_stored == 1000).await;
    let mut request =
        ListOpenJoinsRequest { trigger: NAME.into(), page_size: 600, ..Default::default() };
    for size in [600, 400] {
        let page = rig.triggers().list_open_joins(request.clone()).await.unwrap().into_inner();
        assert_eq!((page.joins.len(), page.next_page_token.is_empty()), (size, size == 400));
        request.page_token = page.next_page_token;
    }
    rig.send("right", (0..1000).rev().map(|n| keyed(n, n))).await;
    let mut texts = work(&mut worker, 1000).await;
    let mut expected: Vec<_> = (0..1000).map(|n| format!("{n},{n}")).collect();
    texts.sort();
    expected.sort();
    assert_eq!(texts, expected);
    assert_eq!(rig.counted(|counters| counters.succeeded == 1000).await.invocations, 1000);
    rig.open_joins(0).await;
}

#[tokio::test]
async fn surplus_and_keyless_parts_are_dead_letters() {
    let (rig, mut worker) = Rig::served(joined(And, 0)).await;
    rig.send("left", [keyed("k", "first"), keyed("k", "surplus"), message("keyless")]).await;
    let reasons: Vec<_> = rig.dead_letters(2).await.iter().map(DeadLetter::reason).collect();
    assert_eq!(reasons, [Why::JoinSurplus, Why::JoinKeyMissing]);
    part(&rig, "right", "k").await;
    assert_eq!(work(&mut worker, 1).await, ["first,right k"]);
}

#[tokio::test]
async fn an_expired_part_is_a_dead_letter_and_joins_again_when_replayed() {
    let detecting = |trigger| Trigger { duplicate_detection: detection(0, ""), ..trigger };
    let (rig, mut worker) = Rig::served(detecting(joined(And, 50))).await;
    part(&rig, "left", "k").await;
    assert_eq!(rig.dead_letter(Why::JoinExpired).await.origin, "left");
    rig.open_joins(0).await;
    rig.counted(|counters| counters.dead_lettered == 1).await;
    rig.replace(detecting(joined(And, 0)), false).await.unwrap();
    part(&rig, "right", "k").await;
    assert_eq!(rig.replay(Why::JoinExpired).await, 1);
    assert_eq!(work(&mut worker, 1).await, ["left k,right k"]);
}

#[tokio::test]
async fn a_failed_join_dies_whole_and_is_replayed_whole() {
    let trigger = Trigger { duplicate_detection: detection(0, ""), ..joined(And, 0) };
    let (rig, mut worker) = Rig::served(trigger).await;
    for side in ["left", "right"] {
        rig.send(side, [with_text(keyed("k", side), "uuid", "shared")]).await;
    }
    fail(&mut worker, FatalError, "").await;
    let origins: Vec<_> = rig.dead_letters(2).await.into_iter().map(|dead| dead.origin).collect();
    assert_eq!(origins, ["left", "right"]);
    rig.open_joins(0).await;
    assert_eq!(rig.replay(Why::Unspecified).await, 2);
    assert_eq!(work(&mut worker, 1).await, ["left,right"]);
}

#[tokio::test]
async fn a_join_can_use_the_correlation_id_never_expire_and_be_routed_by_one_part() {
    let mut trigger = joined(And, 0);
    trigger.rules = vec![rule("large", "body.total > 9"), rule(SERVICE, "")];
    let join = trigger.join.as_mut().unwrap();
    (join.key, join.never_expires) = ("JMSCorrelationID".into(), true);
    let rig = Rig::new(trigger).await;
    let correlated = |body| [Message { correlation_id: "c".into(), ..message(body) }];
    rig.send("left", correlated(r#"{"total": 10}"#)).await;
    assert_eq!(rig.open_joins(1).await[0].expire_time, None);
    rig.send("right", correlated("not json")).await;
    assert_eq!(rig.worker(&["large", SERVICE], 0).await.succeed().await.service, "large");
}

#[tokio::test]
async fn changing_a_join_with_stored_parts_needs_force_and_makes_them_dead_letters() {
    let rig = Rig::new(joined(And, 0)).await;
    part(&rig, "left", "k").await;
    rig.open_joins(1).await;
    let (code, _, field) = refusal(rig.replace(joined(Or, 0), false).await);
    assert_eq!((code, &*field), (Code::FailedPrecondition, "trigger.join"));
    rig.replace(joined(Or, 0), true).await.unwrap();
    rig.dead_letter(Why::JoinExpired).await;
    rig.open_joins(0).await;
}

#[tokio::test]
async fn open_joins_outlast_their_trigger_unless_discarded() {
    let rig = Rig::new(joined(And, 0)).await;
    part(&rig, "left", "k").await;
    rig.await_depth("left", 0).await;
    for (discard, left) in [(false, 1), (true, 0)] {
        rig.delete(discard).await;
        rig.create_trigger(joined(And, 0)).await.unwrap();
        rig.open_joins(left).await;
    }
}

#[tokio::test]
async fn parts_that_are_large_or_overfill_the_frame_are_read_as_streams() {
    let sides = ["stored", "left", "right"];
    let mut rig =
        Rig::new(Trigger { join: joined(And, 0).join, ..trigger(NAME, &sides, SERVICE) }).await;
    let sizes = [20 << 20, 3 << 20, 3 << 20];
    rig.send_large("stored", keyed("k", ""), pattern(sizes[0])).await;
    rig.await_depth("stored", 0).await;
    rig.crash().await;
    rig.await_depth("stored", 0).await;
    for side in ["left", "right"] {
        rig.send_large(side, keyed("k", ""), pattern(sizes[1])).await;
    }
    let mut worker = rig.attach().await;
    let running = worker.next().await;
    let omitted: Vec<_> = running.deliveries.iter().map(|part| part.body_omitted).collect();
    assert_eq!(omitted, [true, false, true]);
    for (delivery, size) in running.deliveries.iter().zip(sizes) {
        assert!(rig.read(delivery).await.unwrap() == pattern(size));
    }
    worker.answer(&running, Success);
    eventually(async || (size_of_files(&rig.data_dir().join("bodies")) < 1 << 20).then_some(()))
        .await;
}

#[tokio::test]
async fn stored_parts_stay_on_disk_until_the_memory_budget_has_room() {
    let rig = Rig(Server::with_config("memory_budget: 8MiB").await);
    rig.create_trigger(Trigger { max_concurrency: 100, ..joined(And, 0) }).await.unwrap();
    for key in 0..40 {
        rig.send("left", [Message { body: pattern(1 << 20), ..keyed(key, "") }]).await;
    }
    rig.await_depth("left", 0).await;
    let mut worker = rig.attach().await;
    rig.send("right", (0..40).map(|key| keyed(key, ""))).await;
    let mut running = vec![worker.next().await];
    while let Ok(more) = tokio::time::timeout(Duration::from_millis(300), worker.next()).await {
        running.push(more);
    }
    assert!(running.len() < 20, "{} joins are in memory", running.len());
    running.iter().for_each(|invocation| worker.answer(invocation, Success));
    for _ in running.len()..40 {
        assert_eq!(worker.succeed().await.deliveries[0].body_size, 1 << 20);
    }
    rig.open_joins(0).await;
}

#[tokio::test]
async fn xor_runs_its_first_message_to_the_end_and_drops_the_others_also_after_a_crash() {
    let (mut rig, mut worker) = Rig::served(Trigger { max_concurrency: 4, ..joined(Xor, 0) }).await;
    part(&rig, "right", "k").await;
    worker.next().await;
    part(&rig, "left", "k").await;
    rig.crash().await;
    let mut worker = rig.attach().await;
    assert_eq!(work(&mut worker, 1).await, ["right k"]);
    part(&rig, "right", "k").await;
    part(&rig, "left", "other").await;
    assert_eq!(work(&mut worker, 1).await, ["left other"]);
    rig.counted(|counters| counters.join_dropped == 2).await;
    let open = rig.open_joins(2).await.remove(0);
    assert_eq!((open.present, open.missing), (vec!["right".into()], vec![]));
}

#[tokio::test]
async fn xor_runs_again_after_its_timeout_and_for_a_replay() {
    let (rig, mut worker) = Rig::served(joined(Xor, 50)).await;
    part(&rig, "left", "k").await;
    worker.succeed().await;
    rig.open_joins(0).await;
    rig.replace(joined(Xor, 0), false).await.unwrap();
    part(&rig, "right", "k").await;
    assert_eq!(text(&fail(&mut worker, FatalError, "").await), "right k");
    rig.dead_letter(Why::FatalError).await;
    rig.replay(Why::FatalError).await;
    assert_eq!(work(&mut worker, 1).await, ["right k"]);
}
