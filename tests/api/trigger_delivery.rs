//! Serial and concurrent delivery to workers.

use std::collections::BTreeSet;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use tonic::{Code, Status};
use triggerd::proto::{
    OutcomeKind::*,
    work_request::{Drain, Frame},
    worker_service_client::WorkerServiceClient,
    *,
};

use crate::{
    harness::*,
    trigger_rig::{
        NAME, Rig, SERVICE, concurrent, fail, mask, pattern, plain, retries, rule, text, work,
    },
};

#[tokio::test]
async fn a_serial_trigger_delivers_in_order_one_at_a_time() {
    let server = Server::start().await;
    server.create_trigger(trigger("shop.orders:new", &["orders"], "billing")).await.unwrap();
    server.send("orders", (0..50).map(message)).await;
    let mut worker = server.worker(&["billing"], 10).await;
    let first = worker.next().await;
    assert_eq!((bodies(&first.deliveries), first.attempt), (vec!["0"], 1));
    worker.assert_idle().await;
    worker.answer(&first, Success);
    for number in 1..50 {
        assert_eq!(body(&worker.succeed().await.deliveries[0]), number.to_string());
    }
    server.await_depth("orders", 0).await;
}

#[tokio::test]
async fn waiting_for_a_worker_uses_no_attempt() {
    let mut rig = Rig::new(Trigger { max_deliveries: 1, ..plain() }).await;
    rig.feed(0..2).await;
    rig.until(|status| status.pending == 1).await;
    rig.suspend().await;
    rig.until(|status| status.pending == 0).await;
    rig.resume().await;
    rig.until(|status| status.pending == 1).await;
    rig.crash().await;
    let first = rig.attach().await.succeed().await;
    assert_eq!((&*text(&first), first.attempt, first.deliveries[0].delivery_count), ("0", 1, 1));
}

#[tokio::test]
async fn an_invocation_names_its_trigger_service_and_key() {
    let (rig, mut worker) = Rig::served(plain()).await;
    let ids = rig.send("in", [message("a"), with_text(message("b"), "uuid", "key")]).await;
    let first = worker.succeed().await;
    assert_eq!((&*first.trigger, &*first.service), (NAME, SERVICE));
    assert_eq!((first.kind(), &first.idempotency_key), (InvocationKind::Handle, &ids[0]));
    let second = worker.next().await;
    assert_eq!(second.idempotency_key, "key");
    let ack_ids = vec![second.deliveries[0].ack_id.clone()];
    assert!(rig.consumers().acknowledge(AcknowledgeRequest { ack_ids }).await.is_err());
    assert_eq!(rig.depth("in").await, 1);
}

/// Takes `count` invocations, and checks that no more come.
async fn exactly(worker: &mut Worker, count: usize) -> Vec<Invocation> {
    let mut running = Vec::new();
    for _ in 0..count {
        running.push(worker.next().await);
    }
    worker.assert_idle().await;
    running
}

#[tokio::test]
async fn workers_share_a_trigger_within_their_own_limits_and_its_concurrency() {
    let rig = Rig::new(concurrent(5)).await;
    rig.feed(0..20).await;
    let mut small = rig.worker(&[SERVICE], 2).await;
    let running = exactly(&mut small, 2).await;
    let mut large = rig.attach().await;
    exactly(&mut large, 3).await;
    assert_eq!(rig.status().await.running, 5);

    small.cancel();
    let mut later = exactly(&mut large, 2).await;
    // Messages that were waiting already may come before the two that were lost.
    while later.iter().filter(|invocation| invocation.attempt == 2).count() < 2 {
        large.answer(later.last().unwrap(), Success);
        later.push(large.next().await);
    }
    let repeated = later.iter().filter(|invocation| invocation.attempt == 2);
    assert!(repeated.map(text).eq(running.iter().map(text)));
}

#[tokio::test]
async fn a_draining_worker_gets_nothing_new_and_ends_after_its_outcomes() {
    let (rig, mut leaving) = Rig::served(concurrent(5)).await;
    rig.feed(["first"]).await;
    let running = leaving.next().await;
    leaving.send(Frame::Drain(Default::default()));
    rig.until(|status| status.cause.contains("nobody serves")).await;
    rig.feed(["second"]).await;
    leaving.assert_idle().await;
    leaving.answer(&running, Success);
    assert_eq!(leaving.try_next().await.unwrap(), None);
    let next = rig.attach().await.succeed().await;
    assert_eq!((&*text(&next), next.attempt), ("second", 1));
}

#[tokio::test]
async fn a_wrong_frame_ends_the_work_call_and_settles_nothing() {
    let rig = Rig::new(plain()).await;
    for (services, expected) in [(&[][..], "attach.services"), (&["a b"], "attach.services[0]")] {
        let (code, _, field) = refusal(rig.worker(services, 0).await.try_next().await);
        assert_eq!((code, &*field), (Code::InvalidArgument, expected));
    }
    let drain_first = tokio_stream::iter([WorkRequest { frame: Some(Frame::Drain(Drain {})) }]);
    let call = WorkerServiceClient::new(rig.channel()).work(drain_first).await;
    assert_eq!(refusal(call.unwrap().into_inner().message().await).2, "attach");
    let mut twice = rig.attach().await;
    twice.send(Frame::Attach(Default::default()));
    assert_eq!(refusal(twice.try_next().await).2, "frame");

    rig.feed(["m"]).await;
    type Case = (&'static str, fn(&mut Outcome));
    let cases: [Case; 4] = [
        ("invocation_id", |o| o.invocation_id = "77".into()),
        ("kind", |o| o.kind = 0),
        ("messages[0].kind", |o| o.messages.push(MessageOutcome::default())),
        ("messages[0].index", |o| o.messages.push(single(1, Success))),
    ];
    for (expected, spoil) in cases {
        let mut worker = rig.attach().await;
        let mut wrong = outcome(&worker.next().await, Success);
        spoil(&mut wrong);
        worker.report(wrong);
        let (code, _, field) = refusal(worker.try_next().await);
        assert_eq!((code, field), (Code::InvalidArgument, format!("outcomes[0].{expected}")));
    }
    assert_eq!(rig.attach().await.succeed().await.attempt, 5);
}

#[tokio::test]
async fn auto_acknowledges_at_the_hand_over_and_the_other_modes_at_the_outcome() {
    for (mode, depth) in [(AckMode::Auto, 1), (AckMode::Client, 2), (AckMode::DupsOk, 2)] {
        let trigger = Trigger { ack_mode: mode.into(), retry: retries(1, 0), ..plain() };
        let (rig, mut worker) = Rig::served(trigger).await;
        rig.feed(["fails", "passes"]).await;
        let running = worker.next().await;
        rig.await_depth("in", depth).await;
        worker.answer(&running, TransientError);
        assert_eq!(text(&fail(&mut worker, FatalError, "").await), "fails");
        assert_eq!(work(&mut worker, 1).await, ["passes"]);
        rig.dead_letter(DeadLetterReason::FatalError).await;
        rig.await_depth("in", 0).await;
    }
}

#[tokio::test]
async fn an_acknowledged_message_that_its_worker_never_got_outlasts_a_suspension() {
    let trigger = Trigger { ack_mode: AckMode::Auto.into(), ..concurrent(20) };
    let (rig, stalled) = Rig::served(trigger).await;
    // More than the connection buffers, so that some are still in the server when it leaves.
    for _ in 0..12 {
        rig.send("in", [Message { body: pattern(1 << 20), ..Default::default() }]).await;
    }
    rig.await_depth("in", 0).await;
    stalled.send(Frame::Drain(Drain {}));
    rig.until(|status| status.pending > 0).await;
    drop(stalled);
    rig.until(|status| status.pending == 12).await;
    rig.suspend().await;
    let mut worker = rig.attach().await;
    for _ in 0..12 {
        worker.succeed().await;
    }
}

#[tokio::test]
async fn order_holds_in_each_group_through_random_errors_while_other_groups_go_on() {
    const GROUPS: usize = 50;
    const EACH: usize = 20;
    let (rig, mut worker) = Rig::served(Trigger { retry: retries(99, 2), ..concurrent(16) }).await;
    let numbered = |n: usize| Message { group_id: (n % GROUPS).to_string(), ..message(n) };
    rig.send("in", (0..GROUPS * EACH).map(numbered)).await;
    let mut random = StdRng::seed_from_u64(11);
    let mut done = [0; GROUPS];
    let mut stuck = Some(worker.next().await);
    assert_eq!(stuck.as_ref().map(text).unwrap(), "0");
    while done != [EACH; GROUPS] {
        if let Some(first) = stuck.take_if(|_| done[1..] == [EACH; GROUPS - 1]) {
            assert_eq!(done[0], 0);
            worker.answer(&first, TransientError);
        }
        let invocation = worker.next().await;
        let number: usize = text(&invocation).parse().unwrap();
        assert_eq!(number / GROUPS, done[number % GROUPS]);
        let fails = random.random_bool(0.25);
        done[number % GROUPS] += usize::from(!fails);
        worker.answer(&invocation, if fails { TransientError } else { Success });
    }
    rig.await_depth("in", 0).await;
}

async fn throttle(rig: &Rig, cap: Option<u32>, percent: Option<u32>) -> Result<(), Status> {
    let throttle = Some(Throttle { max_total_concurrency: cap, concurrency_percent: percent });
    let request = UpdateThrottleRequest { throttle, update_mask: mask(&["*"]) };
    rig.triggers().update_throttle(request).await.map(drop)
}

#[tokio::test]
async fn the_percentage_scales_a_trigger_live_never_below_one_and_is_stored() {
    let mut rig = Rig::new(concurrent(10)).await;
    assert_eq!(refusal(throttle(&rig, None, Some(101)).await).2, "concurrency_percent");
    assert_eq!(refusal(throttle(&rig, Some(0), None).await).2, "max_total_concurrency");
    throttle(&rig, None, Some(1)).await.unwrap();
    rig.crash().await;
    let stored = rig.triggers().get_throttle(GetThrottleRequest {}).await.unwrap().into_inner();
    assert_eq!(stored.concurrency_percent, Some(1));
    rig.feed(0..20).await;
    let mut worker = rig.attach().await;
    exactly(&mut worker, 1).await;
    throttle(&rig, None, Some(50)).await.unwrap();
    exactly(&mut worker, 4).await;
    assert_eq!(rig.status().await.throttled_concurrency, 5);
}

#[tokio::test]
async fn the_cap_holds_over_all_triggers_and_starves_none() {
    let (rig, mut worker) = Rig::served(concurrent(10)).await;
    let second = Trigger { max_concurrency: 10, ..trigger("second", &["more"], SERVICE) };
    rig.create_trigger(second).await.unwrap();
    throttle(&rig, Some(3), None).await.unwrap();
    rig.feed(0..100).await;
    rig.send("more", (0..100).map(message)).await;
    exactly(&mut worker, 3).await.iter().for_each(|running| worker.answer(running, Success));
    let mut callers = BTreeSet::new();
    for _ in 0..20 {
        callers.insert(worker.succeed().await.trigger);
    }
    assert_eq!(callers.len(), 2);
    exactly(&mut worker, 3).await;
    throttle(&rig, None, None).await.unwrap();
    exactly(&mut worker, 17).await;
}

fn single(index: u32, kind: OutcomeKind) -> MessageOutcome {
    MessageOutcome { index, kind: kind.into(), error: String::new() }
}

#[tokio::test]
async fn a_batch_waits_to_fill_and_goes_when_the_wait_is_over() {
    let waiting = |wait| Trigger { batch_size: 3, batch_wait: millis(wait), ..plain() };
    let (rig, mut worker) = Rig::served(waiting(600_000)).await;
    rig.feed(0..2).await;
    worker.assert_idle().await;
    rig.feed(2..4).await;
    assert_eq!(work(&mut worker, 1).await, ["0,1,2"]);
    rig.replace(waiting(50), false).await.unwrap();
    assert_eq!(work(&mut worker, 1).await, ["3"]);
}

#[tokio::test]
async fn each_message_of_a_batch_has_its_own_route_and_outcome() {
    let rules = vec![rule("other", "body == 'x'"), rule(SERVICE, "")];
    let rig = Rig::new(Trigger { rules, batch_size: 9, retry: retries(1, 0), ..plain() }).await;
    rig.feed(["a", "b", "c", "x", "d"]).await;
    rig.until(|status| status.pending == 5).await;
    let mut worker = rig.worker(&[SERVICE, "other"], 0).await;
    let batch = worker.next().await;
    assert_eq!(text(&batch), "a,b,c");
    let messages = vec![single(1, TransientError), single(2, FatalError)];
    worker.report(Outcome { messages, ..outcome(&batch, Success) });
    assert_eq!(work(&mut worker, 3).await, ["b", "x", "d"]);
    let letter = rig.dead_letter(DeadLetterReason::FatalError).await;
    assert_eq!(letter.message.unwrap().id, batch.deliveries[2].message.as_ref().unwrap().id);
}

#[tokio::test]
async fn batches_fit_a_stock_clients_frame() {
    let prefetch = Some(Prefetch { max_bytes: Some(32 << 20), ..Default::default() });
    let rig = Rig::new(Trigger { batch_size: 100, prefetch, ..plain() }).await;
    for _ in 0..9 {
        rig.send("in", [Message { body: pattern(1 << 20), ..Default::default() }]).await;
    }
    rig.until(|status| status.pending == 9).await;
    let mut worker = rig.attach().await;
    for _ in 0..3 {
        let deliveries = worker.succeed().await.deliveries;
        assert_eq!(deliveries.iter().filter(|delivery| !delivery.body_omitted).count(), 3);
    }
}

#[tokio::test]
async fn a_large_body_is_read_by_ack_id_and_not_acknowledged_before_its_outcome() {
    let (rig, mut worker) =
        Rig::served(Trigger { ack_mode: AckMode::Auto.into(), ..plain() }).await;
    for size in [(3 << 20) + 1, 20 << 20] {
        rig.send_large("in", Message::default(), pattern(size)).await;
        let running = worker.next().await;
        let delivery = &running.deliveries[0];
        assert_eq!((delivery.body_omitted, delivery.body_size), (true, size as u64));
        assert!(rig.read(delivery).await.unwrap() == pattern(size));
        let close = CloseStreamRequest { ack_id: delivery.ack_id.clone(), discard: false };
        rig.consumers().close_stream(close).await.unwrap();
        assert_eq!(rig.depth("in").await, 1);
        worker.answer(&running, Success);
        rig.await_depth("in", 0).await;
        assert_eq!(refusal(rig.read(delivery).await).1, "STALE_ACK_ID");
    }
}
