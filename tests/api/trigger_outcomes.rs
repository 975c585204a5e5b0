//! Sends, errors, retries, suspensions, timeouts and transactions.

use std::time::{Duration, Instant};

use triggerd::proto::{OutcomeKind::*, RetryFailureAction::*, TriggerState::*, *};

use crate::{
    harness::*,
    trigger_rig::{Rig, SERVICE, concurrent, fail, plain, retries, text, work},
};

const NEVER: u64 = 3_600_000;

fn send_to(destination: &str, body: &str) -> Outgoing {
    Outgoing { destination: destination.into(), message: Some(message(body)), ..Default::default() }
}

async fn answer_with(worker: &mut Worker, kind: OutcomeKind, sends: Vec<Outgoing>) -> Invocation {
    let invocation = worker.next().await;
    worker.report(Outcome { sends, ..outcome(&invocation, kind) });
    invocation
}

fn after_failure(action: RetryFailureAction, interval: u64, base: Trigger) -> Trigger {
    let retry = Some(Retry { failure_action: action.into(), ..Default::default() });
    Trigger { retry, resource_monitor_interval: millis(interval), ..base }
}

fn transacted() -> Trigger {
    Trigger { connection: "tx".into(), ..plain() }
}

#[tokio::test]
async fn only_a_successful_outcome_sends() {
    let (rig, mut worker) = Rig::served(Trigger { retry: retries(1, 0), ..plain() }).await;
    rig.feed(["m"]).await;
    answer_with(&mut worker, TransientError, vec![send_to("out", "never")]).await;
    let sends = vec![send_to("out", "1"), send_to("aside", "2"), send_to("out", "3")];
    answer_with(&mut worker, Success, sends).await;
    rig.await_depth("in", 0).await;
    assert_eq!(bodies(&rig.browse("out").await), ["1", "3"]);
    assert_eq!(bodies(&rig.browse("aside").await), ["2"]);
}

#[tokio::test]
async fn a_successful_outcome_sends_although_each_of_its_messages_failed() {
    let (rig, mut worker) = Rig::served(Trigger { batch_size: 5, ..plain() }).await;
    rig.feed(["m"]).await;
    let batch = worker.next().await;
    let messages = vec![MessageOutcome { kind: FatalError.into(), ..Default::default() }];
    let sends = vec![send_to("out", "one was rejected")];
    worker.report(Outcome { messages, sends, ..outcome(&batch, Success) });
    rig.dead_letter(DeadLetterReason::FatalError).await;
    rig.await_depth("out", 1).await;
}

#[tokio::test]
async fn an_outcome_answers_a_request() {
    let (rig, mut worker) = Rig::served(plain()).await;
    let message = Some(message("ping"));
    let request = RequestRequest { destination: "in".into(), message, ..Default::default() };
    let mut producer = rig.producer();
    let (response, _) = tokio::join!(
        producer.request(request),
        answer_with(&mut worker, Success, vec![send_to("", "pong")])
    );
    assert_eq!(body(&response.unwrap().into_inner().reply.unwrap()), "pong");
}

#[tokio::test]
async fn a_reply_goes_to_the_message_that_it_names_in_a_batch() {
    let trigger = Trigger { batch_size: 2, batch_wait: millis(NEVER), ..plain() };
    let (rig, mut worker) = Rig::served(trigger).await;
    let asking = |reply_to: &str, correlation_id: &str| {
        let (reply_to, correlation_id) = (reply_to.into(), correlation_id.into());
        Message { reply_to, correlation_id, ..message("") }
    };
    let ids = rig.send("in", [asking("first", ""), asking("second", "given")]).await;
    let replies = (0..2).map(|reply_index| Outgoing { reply_index, ..send_to("", "") }).collect();
    answer_with(&mut worker, Success, replies).await;
    rig.await_depth("in", 0).await;
    for (queue, expected) in [("first", &*ids[0]), ("second", "given")] {
        assert_eq!(rig.browse(queue).await.remove(0).message.unwrap().correlation_id, expected);
    }
}

#[tokio::test]
async fn an_invalid_send_is_a_fatal_error_and_sends_nothing() {
    let (rig, mut worker) = Rig::served(plain()).await;
    let invalid = [
        send_to("a b", ""),
        send_to("", "nobody asked"),
        Outgoing { message: None, ..send_to("out", "") },
        Outgoing { connection: "absent".into(), ..send_to("out", "") },
    ];
    rig.feed(0..invalid.len()).await;
    for send in invalid {
        answer_with(&mut worker, Success, vec![send_to("out", "valid"), send]).await;
    }
    for letter in rig.dead_letters(4).await {
        assert_eq!(letter.reason(), DeadLetterReason::FatalError);
        assert!(letter.error.contains("sends[1]"), "{letter:?}");
    }
    assert_eq!(rig.depth("out").await, 0);
}

#[tokio::test]
async fn a_message_that_always_fails_gets_one_schedule_and_nothing_overtakes_it() {
    let retry = retries(3, 20).map(|retry| Retry { multiplier: 2.0, ..retry });
    let (rig, mut worker) = Rig::served(Trigger { retry, ..plain() }).await;
    let began = Instant::now();
    let ids = rig.send("in", ["bad", "good"].map(message)).await;
    for attempt in 1..=4 {
        let tried = fail(&mut worker, TransientError, "the ledger is away").await;
        assert_eq!((tried.attempt, &tried.idempotency_key), (attempt, &ids[0]));
    }
    assert!(began.elapsed() >= Duration::from_millis(20 + 40 + 80));
    assert_eq!(work(&mut worker, 1).await, ["good"]);
    let letter = rig.dead_letter(DeadLetterReason::RetriesExhausted).await;
    assert_eq!((&*letter.error, &*letter.origin), ("the ledger is away", "in"));
    let counters = rig.counted(|counters| counters.succeeded == 1).await;
    let expected = TriggerCounters {
        received: 2,
        invocations: 5,
        succeeded: 1,
        transient_errors: 4,
        dead_lettered: 1,
        ..Default::default()
    };
    assert_eq!(counters, expected);
}

#[tokio::test]
async fn a_fatal_error_is_not_retried_and_shows_as_the_last_error() {
    let (rig, mut worker) = Rig::served(Trigger { retry: retries(5, 0), ..plain() }).await;
    rig.feed(["bad", "good"]).await;
    fail(&mut worker, FatalError, &"é".repeat(2000)).await;
    assert_eq!(work(&mut worker, 1).await, ["good"]);
    assert_eq!(rig.dead_letter(DeadLetterReason::FatalError).await.error, "é".repeat(512));
    let status = rig.status().await;
    assert_eq!((status.state(), status.last_error), (Enabled, "é".repeat(512)));
    assert!(status.last_error_time.is_some());
}

#[tokio::test]
async fn suspend_on_error_stops_the_trigger_until_an_operator_resumes_it() {
    let trigger = Trigger { suspend_on_error: true, ..after_failure(Fail, 10, plain()) };
    let (mut rig, mut worker) = Rig::served(trigger).await;
    rig.feed(["bad", "next"]).await;
    fail(&mut worker, FatalError, "broken").await;
    worker.assert_idle().await;
    rig.dead_letter(DeadLetterReason::FatalError).await;
    rig.terminate().await;
    rig.boot().await;
    let status = rig.status().await;
    assert_eq!((status.state(), &*status.cause), (Suspended, "suspended after an error: broken"));
    rig.resume().await;
    assert_eq!(work(&mut rig.attach().await, 1).await, ["next"]);
}

#[tokio::test]
async fn without_a_monitor_a_timer_retries_the_kept_message_first() {
    let (rig, mut worker) = Rig::served(after_failure(SuspendAndRetryLater, 30, plain())).await;
    rig.feed(0..3).await;
    for _ in 0..3 {
        assert_eq!(text(&fail(&mut worker, TransientError, "").await), "0");
    }
    assert_eq!(work(&mut worker, 3).await, ["0", "1", "2"]);
    assert_eq!(rig.status().await.state(), Enabled);
}

#[tokio::test]
async fn the_monitor_is_polled_until_it_succeeds_also_after_a_crash() {
    let monitored = Trigger { resource_monitor_service: "probe".into(), ..plain() };
    let (mut rig, mut worker) =
        Rig::served(after_failure(SuspendAndRetryLater, 10, monitored)).await;
    rig.feed(0..2).await;
    fail(&mut worker, TransientError, "away").await;
    let status = rig.until(|status| status.state() == Suspended).await;
    assert_eq!(status.cause, "suspended to retry later: away");
    rig.crash().await;
    let mut worker = rig.worker(&[SERVICE, "probe"], 0).await;
    for kind in [TransientError, FatalError, Success] {
        let poll = fail(&mut worker, kind, "").await;
        assert_eq!((poll.kind(), poll.deliveries.len()), (InvocationKind::Monitor, 0));
    }
    assert_eq!(work(&mut worker, 2).await, ["0", "1"]);
}

#[tokio::test]
async fn an_unanswered_poll_frees_its_slot_when_its_trigger_is_deleted() {
    let monitored = Trigger { resource_monitor_service: "probe".into(), ..plain() };
    let rig = Rig::new(after_failure(SuspendAndRetryLater, 10, monitored)).await;
    let mut worker = rig.worker(&[SERVICE, "probe"], 1).await;
    rig.feed(["m"]).await;
    fail(&mut worker, TransientError, "").await;
    assert_eq!(worker.next().await.kind(), InvocationKind::Monitor);
    rig.delete(false).await;
    rig.create_trigger(plain()).await.unwrap();
    assert_eq!(work(&mut worker, 1).await, ["m"]);
}

#[tokio::test]
async fn neither_monitor_nor_timer_undoes_an_operators_suspension() {
    for monitor in ["probe", ""] {
        let base = Trigger { resource_monitor_service: monitor.into(), ..plain() };
        let rig = Rig::new(after_failure(SuspendAndRetryLater, 10, base)).await;
        let mut worker = rig.worker(&[SERVICE, "probe"], 0).await;
        rig.feed(["m"]).await;
        if !monitor.is_empty() {
            fail(&mut worker, TransientError, "").await;
        }
        let running = worker.next().await;
        rig.suspend().await;
        worker.answer(&running, if monitor.is_empty() { TransientError } else { Success });
        worker.assert_idle().await;
        assert_eq!(rig.status().await.state(), Suspended);
        rig.resume().await;
        assert_eq!(work(&mut worker, 1).await, ["m"]);
    }
}

#[tokio::test]
async fn a_silent_handler_is_retried_up_to_the_delivery_limit_and_late_outcomes_are_ignored() {
    let trigger = Trigger { handler_timeout: millis(200), max_deliveries: 3, ..plain() };
    let rig = Rig::new(trigger).await;
    let mut worker = rig.worker(&[SERVICE], 1).await;
    rig.feed(["m"]).await;
    let first = worker.next().await;
    assert_eq!(worker.next().await.deliveries[0].delivery_count, 2);
    worker.answer(&first, Success);
    assert_eq!(worker.next().await.deliveries[0].delivery_count, 3);
    let letter = rig.dead_letter(DeadLetterReason::DeliveryLimit).await;
    assert!(letter.error.contains("handler timeout"), "{letter:?}");
    let counters = rig.counted(|counters| counters.dead_lettered == 1).await;
    assert_eq!((counters.unknown_results, counters.succeeded), (3, 0));
}

#[tokio::test]
async fn extending_the_lease_outlasts_the_handler_timeout_and_reading_does_not_shorten_it() {
    let (rig, mut worker) = Rig::served(Trigger { handler_timeout: millis(800), ..plain() }).await;
    rig.feed(["m"]).await;
    let running = worker.next().await;
    let ack_ids = vec![running.deliveries[0].ack_id.clone()];
    let extend = ExtendLeaseRequest { ack_ids, lease: millis(NEVER) };
    rig.consumers().extend_lease(extend.clone()).await.unwrap();
    rig.read(&running.deliveries[0]).await.unwrap();
    for _ in 0..4 {
        worker.assert_idle().await;
    }
    worker.answer(&running, Success);
    rig.await_depth("in", 0).await;
    assert_eq!(refusal(rig.consumers().extend_lease(extend).await).1, "STALE_ACK_ID");
}

#[tokio::test]
async fn a_message_that_kills_its_workers_dies_alone() {
    let rig = Rig::new(Trigger { max_deliveries: 5, ..concurrent(8) }).await;
    rig.feed(["a", "b", "poison", "c", "d"]).await;
    for _ in 0..5 {
        let mut worker = rig.attach().await;
        loop {
            // It takes whatever comes at about the same time, and dies before it answers any.
            let mut running = vec![worker.next().await];
            let pause = Duration::from_millis(50);
            while let Ok(more) = tokio::time::timeout(pause, worker.next()).await {
                running.push(more);
            }
            if running.iter().any(|invocation| text(invocation) == "poison") {
                break;
            }
            running.iter().for_each(|invocation| worker.answer(invocation, Success));
        }
    }
    assert_eq!(rig.dead_letter(DeadLetterReason::DeliveryLimit).await.body_size, 6);
    // A slow broker may not have brought all the others yet.
    let mut last = rig.attach().await;
    tokio::select! {
        _ = rig.counted(|counters| counters.succeeded == 4) => {}
        _ = async { loop { assert_ne!(text(&last.succeed().await), "poison") } } => {}
    }
}

#[tokio::test]
async fn deliveries_count_across_crashes_of_the_server() {
    let mut rig = Rig::new(Trigger { max_deliveries: 2, ..plain() }).await;
    rig.feed(["poison", "next"]).await;
    for count in 1..=2 {
        let mut worker = rig.attach().await;
        assert_eq!(worker.next().await.deliveries[0].delivery_count, count);
        rig.send("barrier", [message("")]).await;
        rig.crash().await;
    }
    assert_eq!(work(&mut rig.attach().await, 1).await, ["next"]);
    rig.dead_letter(DeadLetterReason::DeliveryLimit).await;
    rig.counted(|counters| counters.dead_lettered == 1).await;
}

#[tokio::test]
async fn a_transaction_rolls_back_until_it_commits_or_reaches_the_delivery_limit() {
    let trigger = Trigger { max_deliveries: 3, ..after_failure(RecoverOnly, NEVER, transacted()) };
    let (rig, mut worker) = Rig::served(trigger).await;
    rig.feed(["never", "second time"]).await;
    for (expected, count) in [("never", 1), ("never", 2), ("never", 3), ("second time", 1)] {
        let tried = answer_with(&mut worker, TransientError, vec![send_to("out", "undone")]).await;
        assert_eq!((&*text(&tried), tried.deliveries[0].delivery_count), (expected, count));
    }
    answer_with(&mut worker, Success, vec![send_to("out", "a"), send_to("out", "b")]).await;
    rig.await_depth("in", 0).await;
    assert_eq!(bodies(&rig.browse("out").await), ["a", "b"]);
    rig.dead_letter(DeadLetterReason::DeliveryLimit).await;
}

#[tokio::test]
async fn suspend_and_recover_delivers_again_on_resuming() {
    let (rig, mut worker) =
        Rig::served(after_failure(SuspendAndRecover, NEVER, transacted())).await;
    rig.feed(0..2).await;
    fail(&mut worker, TransientError, "").await;
    worker.assert_idle().await;
    rig.until(|status| status.state() == Suspended).await;
    rig.resume().await;
    let again = worker.succeed().await;
    assert_eq!((&*text(&again), again.deliveries[0].delivery_count), ("0", 2));
    let foreign = Outgoing { connection: "default".into(), ..send_to("out", "") };
    answer_with(&mut worker, Success, vec![foreign]).await;
    assert!(rig.dead_letter(DeadLetterReason::FatalError).await.error.contains("own connection"));
}

#[tokio::test]
async fn a_transacted_trigger_sends_exactly_once_through_crashes() {
    const COUNT: u64 = 600;
    let mut rig = Rig::new(Trigger { max_concurrency: 16, ..transacted() }).await;
    rig.feed(0..COUNT).await;
    for _ in 0..4 {
        let mut worker = rig.attach().await;
        for _ in 0..100 {
            answer_with(&mut worker, Success, vec![send_to("out", "")]).await;
        }
        rig.crash().await;
        assert_eq!(rig.depth("in").await + rig.depth("out").await, COUNT);
    }
    assert!(rig.depth("out").await > 0);
}
