//! Enabled, suspended and disabled triggers, through restarts and under load.

use tonic::{Code, Streaming};
use triggerd::proto::{OutcomeKind::*, TriggerState::*, *};

use crate::{
    harness::*,
    receivers::RECEIVER,
    trigger_rig::{NAME, Rig, SERVICE, concurrent, fail, plain, retries, text, work},
};

#[tokio::test]
async fn each_state_outlasts_a_restart() {
    let mut rig = Rig::new(plain()).await;
    rig.suspend().await;
    rig.feed(["m"]).await;
    rig.crash().await;
    let status = rig.status().await;
    assert_eq!((status.state(), &*status.cause), (Suspended, "suspended by an operator"));
    assert!(status.receivers[0].connected);
    rig.attach().await.assert_idle().await;

    rig.disable().await;
    rig.crash().await;
    let status = rig.status().await;
    assert_eq!((status.state(), status.receivers[0].connected), (Disabled, false));
    let resumed = rig.triggers().resume_trigger(ResumeTriggerRequest { name: NAME.into() }).await;
    assert_eq!(refusal(resumed).0, Code::FailedPrecondition);
    let suspend = SuspendTriggerRequest { name: NAME.into(), until_restart: false };
    assert_eq!(refusal(rig.triggers().suspend_trigger(suspend).await).0, Code::FailedPrecondition);

    rig.enable().await;
    rig.crash().await;
    assert_eq!(rig.status().await.state(), Enabled);
    assert_eq!(rig.attach().await.succeed().await.deliveries[0].delivery_count, 1);
}

#[tokio::test]
async fn a_suspension_until_restart_ends_with_it_and_enable_ends_any() {
    let mut rig = Rig::new(plain()).await;
    let request = SuspendTriggerRequest { name: NAME.into(), until_restart: true };
    rig.triggers().suspend_trigger(request).await.unwrap();
    assert_eq!(rig.status().await.state(), Suspended);
    rig.crash().await;
    assert_eq!(rig.status().await.state(), Enabled);
    rig.suspend().await;
    rig.enable().await;
    assert_eq!(rig.status().await.state(), Enabled);
}

#[tokio::test]
async fn a_suspended_trigger_finishes_what_it_has_and_fetches_no_more() {
    let (rig, mut worker) = Rig::served(plain()).await;
    rig.feed(0..3).await;
    let running = worker.next().await;
    rig.suspend().await;
    rig.feed(["later"]).await;
    worker.answer(&running, Success);
    assert_eq!(work(&mut worker, 2).await, ["1", "2"]);
    worker.assert_idle().await;
    rig.resume().await;
    assert_eq!(work(&mut worker, 1).await, ["later"]);
}

#[tokio::test]
async fn a_disabled_trigger_finishes_what_runs_and_gives_back_the_rest() {
    let (rig, mut worker) = Rig::served(plain()).await;
    rig.feed(0..3).await;
    let running = worker.next().await;
    rig.disable().await;
    rig.create_consumer(consumer("other", "in")).await.unwrap();
    let rest = rig.receive("other", 9).await;
    assert_eq!((bodies(&rest), rest[0].delivery_count), (vec!["1", "2"], first_count()));
    worker.answer(&running, Success);
    rig.await_depth("in", 2).await;
}

#[tokio::test]
async fn a_group_keeps_its_order_when_its_trigger_is_disabled_and_enabled_in_mid_call() {
    let (rig, mut worker) = Rig::served(Trigger { retry: retries(1, 0), ..concurrent(4) }).await;
    rig.send("in", (0..3).map(|n| Message { group_id: "g".into(), ..message(n) })).await;
    let running = worker.next().await;
    rig.disable().await;
    rig.enable().await;
    rig.until(|status| status.pending == 2).await;
    worker.answer(&running, TransientError);
    assert_eq!(work(&mut worker, 3).await, ["0", "1", "2"]);
    rig.await_depth("in", 0).await;
}

#[tokio::test]
async fn a_group_keeps_its_order_when_its_trigger_becomes_serial() {
    let patient = |trigger| Trigger { retry: retries(1, 500), ..trigger };
    let (rig, mut worker) = Rig::served(patient(concurrent(4))).await;
    let grouped = |n| [Message { group_id: "g".into(), ..message(n) }];
    rig.send("in", grouped(0)).await;
    let running = worker.next().await;
    rig.replace(patient(Trigger { batch_size: 5, ..plain() }), false).await.unwrap();
    rig.send("in", grouped(1)).await;
    worker.answer(&running, TransientError);
    assert_eq!(work(&mut worker, 2).await, ["0", "1"]);
}

#[tokio::test]
async fn sigterm_lets_the_running_handler_finish_and_send_and_costs_the_rest_nothing() {
    let prefetch = Some(Prefetch { count: Some(101), ..Default::default() });
    let (mut rig, mut worker) = Rig::served(Trigger { prefetch, ..plain() }).await;
    rig.feed(0..101).await;
    let running = worker.next().await;
    rig.until(|status| status.receivers[0].waiting == 100).await;
    rig.sigterm();
    rig.until(|status| status.receivers.is_empty()).await;
    rig.send("out", [message("by call")]).await;
    let message = Some(message("by outcome"));
    let sends = vec![Outgoing { destination: "out".into(), message, ..Default::default() }];
    worker.report(Outcome { sends, ..outcome(&running, Success) });
    assert!(rig.exited().await.success());

    rig.boot().await;
    assert_eq!(bodies(&rig.browse("out").await), ["by call", "by outcome"]);
    let mut worker = rig.attach().await;
    for number in 1..101 {
        let next = worker.succeed().await;
        let tries = (next.attempt, next.deliveries[0].delivery_count);
        assert_eq!((text(&next), tries), (number.to_string(), (1, 1)));
    }
    rig.await_depth("in", 0).await;
    rig.dead_letters(0).await;
}

#[tokio::test]
async fn serial_order_holds_through_updates_suspensions_and_restarts_under_load() {
    const COUNT: u32 = 600;
    let version = |n: u32| Trigger {
        retry: retries(9, 0),
        prefetch: Some(Prefetch { count: Some(1 + n % 50), ..Default::default() }),
        ..trigger(NAME, &["in", &format!("spare{n}")], SERVICE)
    };
    let (mut rig, mut worker) = Rig::served(version(0)).await;
    rig.feed(0..COUNT).await;
    for number in 0..COUNT {
        if number % 7 == 0 {
            assert_eq!(text(&fail(&mut worker, TransientError, "").await), number.to_string());
        }
        let mut running = worker.next().await;
        match number % 200 {
            20 | 70 => drop(rig.replace(version(number), false).await.unwrap()),
            40 => {
                rig.suspend().await;
                rig.resume().await;
            }
            100 => {
                rig.disable().await;
                rig.enable().await;
            }
            120 => {
                rig.set_receiver(RECEIVER, ReceiverState::Standby).await.unwrap();
                rig.set_receiver(RECEIVER, ReceiverState::Running).await.unwrap();
            }
            180 => {
                rig.delete(false).await;
                rig.create_trigger(version(number)).await.unwrap();
            }
            150 => {
                rig.suspend().await;
                rig.await_depth("in", (COUNT - number).into()).await;
                // A confirmed send follows the acknowledgements to the disk.
                rig.send("barrier", [message("")]).await;
                rig.crash().await;
                // A busy RabbitMQ can take longer to notice the crash than the server to start.
                rig.await_depth("in", (COUNT - number).into()).await;
                rig.resume().await;
                worker = rig.attach().await;
                running = worker.next().await;
            }
            _ => {}
        }
        assert_eq!(text(&running), number.to_string());
        worker.answer(&running, Success);
    }
    rig.await_depth("in", 0).await;
    rig.dead_letters(0).await;
}

/// Reads changes of [`NAME`] until one fits.
async fn watch_for(
    changes: &mut Streaming<WatchTriggersResponse>,
    fits: impl Fn(bool, &Trigger, &TriggerStatus) -> bool,
) {
    loop {
        let change = tokio::time::timeout(PATIENCE, changes.message()).await;
        let change = change.unwrap().unwrap().unwrap();
        let trigger = change.trigger.unwrap();
        assert_eq!(trigger.name, NAME);
        if fits(change.deleted, &trigger, &trigger.status.clone().unwrap_or_default()) {
            return;
        }
    }
}

#[tokio::test]
async fn a_watcher_hears_of_definition_state_cause_error_and_deletion() {
    let packaged = |trigger| Trigger { package: "shop".into(), ..trigger };
    let rig = Rig::new(packaged(plain())).await;
    rig.create_trigger(trigger("unwatched", &["elsewhere"], SERVICE)).await.unwrap();
    let watch = async |name: &str, package: &str| {
        let request = WatchTriggersRequest { name: name.into(), package: package.into() };
        rig.triggers().watch_triggers(request).await.unwrap().into_inner()
    };
    let (mut by_name, mut by_package) = (watch(NAME, "").await, watch("", "shop").await);
    watch_for(&mut by_name, |_, _, status| status.cause.contains("nobody serves")).await;
    let mut worker = rig.attach().await;
    watch_for(&mut by_name, |_, _, status| status.cause.is_empty()).await;
    rig.feed(["m"]).await;
    fail(&mut worker, FatalError, "no such customer").await;
    watch_for(&mut by_name, |_, _, status| status.last_error == "no such customer").await;
    rig.suspend().await;
    watch_for(&mut by_package, |_, _, status| status.state() == Suspended).await;
    rig.replace(concurrent(3), false).await.unwrap();
    watch_for(&mut by_name, |_, trigger, _| trigger.max_concurrency == 3).await;
    watch_for(&mut by_package, |deleted, _, _| deleted).await;
    rig.delete(false).await;
    watch_for(&mut by_name, |deleted, _, _| deleted).await;
}

#[tokio::test]
async fn an_invocation_can_make_a_request_while_the_server_drains() {
    let (mut rig, mut worker) = Rig::served(plain()).await;
    rig.feed(["order"]).await;
    let running = worker.next().await;
    rig.sigterm();
    rig.await_log("draining").await;
    let message = Some(message("price?"));
    let request = RequestRequest { destination: "quotes".into(), message, ..Default::default() };
    let mut producer = rig.producer();
    let respond = async {
        let asked = eventually(async || rig.browse("quotes").await.pop()).await;
        rig.send(&asked.message.unwrap().reply_to, [crate::harness::message("7")]).await;
    };
    let (answer, ()) = tokio::join!(producer.request(request), respond);
    assert_eq!(body(&answer.unwrap().into_inner().reply.unwrap()), "7");
    worker.answer(&running, OutcomeKind::Success);
    assert!(rig.exited().await.success());
}
