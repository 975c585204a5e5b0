//! The heartbeat, and through it what all sources share.

use std::time::Duration;

use tonic::Code;
use triggerd::{
    message::{Scalar, time},
    proto::*,
};

use crate::{configuration::complaint, harness::*, trigger_rig::*};

const CLOCK: &str = "clock: {url: 'heartbeat://', heartbeat: {interval: 50ms, body: tick}}";

async fn ticking() -> (Rig, Worker) {
    let rig = Rig(Server::with_connections(CLOCK).await);
    rig.create_trigger(Trigger { connection: "clock".into(), ..plain() }).await.unwrap();
    let worker = rig.attach().await;
    (rig, worker)
}

/// Its number, and how many were missed before it.
fn tick(invocation: &Invocation) -> (i64, i64) {
    let message = invocation.deliveries[0].message.as_ref().unwrap();
    let Some(Scalar::Long(missed)) = message.property("missed") else { panic!("{message:?}") };
    (time::millis(&message.send_time.unwrap()) / 50, missed)
}

#[tokio::test]
async fn ticks_that_fall_due_behind_a_held_one_become_one() {
    let (_rig, mut worker) = ticking().await;
    let first = worker.next().await;
    assert_eq!(text(&first), "tick");
    tokio::time::sleep(Duration::from_millis(300)).await;
    worker.answer(&first, OutcomeKind::Success);
    let (number, missed) = tick(&worker.next().await);
    assert!(missed >= 4);
    assert_eq!(number, tick(&first).0 + missed + 1);
}

#[tokio::test]
async fn a_tick_that_a_crash_cut_short_is_made_up_for() {
    let (mut rig, mut worker) = ticking().await;
    let (done, _) = tick(&worker.succeed().await);
    worker.next().await;
    rig.crash().await;
    let (number, missed) = tick(&rig.attach().await.next().await);
    assert_eq!(number - missed, done + 1);
}

#[tokio::test]
async fn a_source_s_dead_letters_are_listed_replayed_and_purged() {
    let (rig, mut worker) = ticking().await;
    let failed = fail(&mut worker, OutcomeKind::FatalError, "no").await;
    assert_eq!(rig.dead_letter(DeadLetterReason::FatalError).await.origin, "in");
    assert_eq!(rig.replay(DeadLetterReason::Unspecified).await, 1);
    while tick(&worker.succeed().await) != tick(&failed) {}
    fail(&mut worker, OutcomeKind::FatalError, "no").await;
    rig.dead_letters(1).await;
    let request = PurgeDeadLettersRequest { trigger: NAME.into(), ..Default::default() };
    assert_eq!(rig.triggers().purge_dead_letters(request).await.unwrap().into_inner().purged, 1);
}

#[tokio::test]
async fn an_outcome_that_names_no_connection_sends_on_the_default() {
    let (rig, mut worker) = ticking().await;
    let invocation = worker.next().await;
    let send =
        Outgoing { destination: "out".into(), message: Some(message("x")), ..Default::default() };
    worker.report(Outcome { sends: vec![send], ..outcome(&invocation, OutcomeKind::Success) });
    rig.await_depth("out", 1).await;
}

#[tokio::test]
async fn sends_topics_and_selectors_are_refused() {
    let server = Server::with_connections(CLOCK).await;
    let unsupported = |field: &str| (Code::FailedPrecondition, "UNSUPPORTED".into(), field.into());
    for destination in ["in", "dead.trigger.t"] {
        let (connection, destination) = ("clock".into(), destination.into());
        let request = SendRequest { connection, destination, messages: vec![message("x")] };
        assert_eq!(refusal(server.producer().send(request).await), unsupported("connection"));
    }
    for (source, field) in
        [(source("topic://a", ""), "destination"), (source("a", "b"), "selector")]
    {
        let trigger = Trigger { connection: "clock".into(), sources: vec![source], ..plain() };
        let field = format!("trigger.sources[0].{field}");
        assert_eq!(refusal(server.create_trigger(trigger).await), unsupported(&field));
    }
}

#[tokio::test]
async fn a_setting_that_a_source_cannot_honour_stops_the_server() {
    let mut server = Server::start().await;
    server.terminate().await;
    for (settings, expected) in [
        ("heartbeat: {}", "either interval or cron"),
        ("heartbeat: {every: 1s}", "unknown key"),
        ("heartbeat: {cron: '0 0 30 2 *'}", "connections.c.heartbeat.cron"),
        ("heartbeat: {cron: '* * * * *', time_zone: Mars/Olympus}", "line 1"),
        ("heartbeat: {interval: 1s}, forward: {}", "connections.c.forward"),
        ("heartbeat: {interval: 1s}, transaction: local", "no transactions"),
    ] {
        let yaml = format!("connections: {{c: {{url: 'heartbeat://', {settings}}}}}");
        let said = complaint(&server, &yaml);
        assert!(said.contains(expected), "{settings}: {said}");
    }
}
