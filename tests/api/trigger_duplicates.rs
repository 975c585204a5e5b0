//! Duplicate detection, by history, delivery count and resolver.

use triggerd::proto::{OutcomeKind::*, *};

use crate::{
    harness::*,
    trigger_rig::{Rig, concurrent, detection, fail, plain, retries, text, work},
};

const HOUR: u64 = 3_600_000;
const RESOLVER: &str = "resolver";

fn detecting(history_millis: u64, resolver: &str) -> Trigger {
    Trigger { duplicate_detection: detection(history_millis, resolver), ..plain() }
}

fn copy(uuid: &str, body: &str) -> Message {
    with_text(message(body), "uuid", uuid)
}

async fn resolve(worker: &mut Worker, resolution: Resolution) -> Invocation {
    let asked = worker.next().await;
    assert_eq!((asked.kind(), &*asked.service), (InvocationKind::Resolve, RESOLVER));
    worker.report(Outcome { resolution: resolution.into(), ..outcome(&asked, Success) });
    asked
}

#[tokio::test]
async fn with_history_no_entry_is_new_and_a_completed_one_is_a_duplicate() {
    for trigger in [detecting(0, ""), detecting(HOUR, RESOLVER)] {
        let (mut rig, mut worker) = Rig::served(trigger).await;
        let with_id = |body| Message { id: "id".into(), ..message(body) };
        rig.send("in", [copy("u", "a"), copy("u", "copy"), with_id("b"), with_id("copy")]).await;
        assert_eq!(work(&mut worker, 2).await, ["a", "b"]);
        rig.counted(|counters| counters.duplicates == 2).await;
        rig.crash().await;
        rig.send("in", [copy("u", "copy"), copy("v", "c")]).await;
        let mut worker = rig.attach().await;
        assert_eq!(work(&mut worker, 1).await, ["c"]);
        rig.await_depth("in", 0).await;
        rig.dead_letters(0).await;
    }
}

#[tokio::test]
async fn started_only_is_a_dead_letter_without_a_resolver() {
    let (mut rig, mut worker) = Rig::served(detecting(0, "")).await;
    rig.feed(["server dies", "worker dies", "fine"]).await;
    worker.next().await;
    rig.crash().await;
    assert_eq!(text(&rig.attach().await.next().await), "worker dies");
    let letters = rig.dead_letters(2).await;
    assert!(letters.iter().all(|letter| letter.reason() == DeadLetterReason::InDoubt));
    let mut worker = rig.attach().await;
    assert_eq!(work(&mut worker, 1).await, ["fine"]);
    assert_eq!(rig.replay(DeadLetterReason::InDoubt).await, 2);
    assert_eq!(work(&mut worker, 2).await, ["server dies", "worker dies"]);
}

#[tokio::test]
async fn the_resolver_decides_on_started_only_and_without_history_on_the_redelivered() {
    for history in [HOUR, 0] {
        let trigger = Trigger { max_concurrency: 4, ..detecting(history, RESOLVER) };
        let (mut rig, mut worker) = Rig::served(trigger).await;
        rig.feed(0..4).await;
        for _ in 0..4 {
            assert_eq!(worker.next().await.kind(), InvocationKind::Handle);
        }
        rig.crash().await;
        let mut resolver = rig.worker(&[RESOLVER], 0).await;
        let new = resolve(&mut resolver, Resolution::New).await;
        for answer in [Resolution::Duplicate, Resolution::InDoubt, Resolution::Unspecified] {
            resolve(&mut resolver, answer).await;
        }
        let mut worker = rig.attach().await;
        assert_eq!(worker.succeed().await.idempotency_key, new.idempotency_key);
        let letters = rig.dead_letters(2).await;
        assert!(letters.iter().all(|letter| letter.reason() == DeadLetterReason::InDoubt));
        assert_eq!(rig.counted(|counters| counters.duplicates > 0).await.duplicates, 1);
    }
}

#[tokio::test]
async fn without_history_a_first_delivery_is_new_even_if_it_is_a_copy() {
    let mut rig = Rig::new(detecting(0, RESOLVER)).await;
    rig.send("in", [copy("u", "a"), copy("u", "b")]).await;
    rig.until(|status| status.pending == 1).await;
    rig.crash().await;
    assert_eq!(work(&mut rig.attach().await, 2).await, ["a", "b"]);
}

#[tokio::test]
async fn a_resolver_is_asked_again_after_a_transient_error_but_not_a_fatal_one() {
    let trigger = Trigger { handler_timeout: millis(200), ..detecting(HOUR, RESOLVER) };
    let (rig, _silent) = Rig::served(trigger).await;
    rig.feed(["m"]).await;
    rig.counted(|counters| counters.unknown_results == 1).await;
    rig.replace(detecting(HOUR, RESOLVER), false).await.unwrap();
    let mut worker = rig.worker(&[RESOLVER], 0).await;
    for (attempt, kind) in [(1, TransientError), (2, FatalError)] {
        let asked = fail(&mut worker, kind, "no ledger").await;
        assert_eq!((asked.kind(), asked.attempt), (InvocationKind::Resolve, attempt));
    }
    assert!(rig.dead_letter(DeadLetterReason::InDoubt).await.error.contains("no ledger"));
}

#[tokio::test]
async fn a_failed_attempt_is_retried_and_only_completed_work_is_suppressed() {
    let (mut rig, mut worker) =
        Rig::served(Trigger { retry: retries(1, HOUR), ..detecting(0, "") }).await;
    rig.send("in", [copy("u", "first")]).await;
    fail(&mut worker, TransientError, "").await;
    rig.counted(|counters| counters.transient_errors == 1).await;
    rig.terminate().await;
    rig.boot().await;
    rig.replace(Trigger { retry: retries(1, 0), ..detecting(0, "") }, false).await.unwrap();
    let mut worker = rig.attach().await;
    for _ in 0..2 {
        assert_eq!(text(&fail(&mut worker, TransientError, "").await), "first");
    }
    rig.dead_letter(DeadLetterReason::RetriesExhausted).await;
    rig.send("in", [copy("u", "second"), copy("u", "third"), copy("v", "other")]).await;
    assert_eq!(work(&mut worker, 2).await, ["second", "other"]);
}

#[tokio::test]
async fn a_copy_waits_for_the_first_and_runs_only_if_that_had_no_effect() {
    let trigger = Trigger { duplicate_detection: detection(0, ""), ..concurrent(8) };
    let (rig, mut worker) = Rig::served(trigger).await;
    rig.send("in", ["a", "b", "c"].map(|body| copy("u", body))).await;
    let first = worker.next().await;
    worker.assert_idle().await;
    worker.answer(&first, TransientError);
    assert_eq!(work(&mut worker, 1).await, ["b"]);
    assert_eq!(rig.counted(|counters| counters.duplicates == 1).await.invocations, 2);
}

#[tokio::test]
async fn a_copy_is_new_again_once_the_history_has_expired() {
    let (rig, mut worker) = Rig::served(detecting(100, "")).await;
    rig.send("in", [copy("u", "first")]).await;
    worker.succeed().await;
    rig.await_depth("in", 0).await;
    worker.assert_idle().await;
    rig.send("in", [copy("u", "late")]).await;
    assert_eq!(work(&mut worker, 1).await, ["late"]);
}

#[tokio::test]
async fn non_persistent_messages_are_not_checked() {
    let (rig, mut worker) = Rig::served(detecting(0, "")).await;
    let delivery_mode = DeliveryMode::NonPersistent.into();
    rig.send("in", ["a", "b"].map(|body| Message { delivery_mode, ..copy("u", body) })).await;
    worker.next().await;
    drop(worker);
    assert_eq!(work(&mut rig.attach().await, 2).await, ["a", "b"]);
}

#[tokio::test]
async fn the_history_outlasts_its_trigger_unless_discarded() {
    let (rig, mut worker) = Rig::served(detecting(0, "")).await;
    rig.send("in", [copy("u", "first")]).await;
    worker.succeed().await;
    for (discard, expected) in [(false, "marker"), (true, "copy")] {
        rig.await_depth("in", 0).await;
        rig.delete(discard).await;
        rig.create_trigger(detecting(0, "")).await.unwrap();
        rig.send("in", [copy("u", "copy"), message("marker")]).await;
        assert_eq!(work(&mut worker, 1).await, [expected]);
    }
}

#[tokio::test]
async fn a_resolver_that_answers_duplicate_makes_the_sends_that_the_run_could_not() {
    let (rig, mut worker) = Rig::served(detecting(HOUR, RESOLVER)).await;
    rig.feed(["order"]).await;
    worker.next().await;
    worker.cancel();
    let mut resolver = rig.worker(&[RESOLVER], 0).await;
    let asked = resolver.next().await;
    let receipt = Outgoing {
        destination: "out".into(),
        message: Some(message("receipt")),
        ..Default::default()
    };
    let resolution = Resolution::Duplicate.into();
    resolver.report(Outcome { resolution, sends: vec![receipt], ..outcome(&asked, Success) });
    rig.await_depth("in", 0).await;
    assert_eq!(bodies(&rig.browse("out").await), ["receipt"]);
    assert_eq!(rig.counted(|counters| counters.duplicates == 1).await.succeeded, 0);
}
