//! History and joins across replicas.

use std::collections::BTreeSet;

use tempfile::TempDir;
use triggerd::{
    body::objects::{Files, Objects},
    proto::ReceiverState::{Disabled, Running},
};

use super::*;
use crate::{
    brokers::bodies::await_nothing_stored,
    clients::{Download, MIB, carrying, held, noise},
    trigger_rig::{concurrent, detection, text},
};

fn distinct(invocations: &[Invocation]) -> usize {
    invocations.iter().map(text).collect::<BTreeSet<_>>().len()
}

/// The first replica takes only from `left`, and the second only from `right`.
async fn split(site: &Site, trigger: Trigger) -> ([Rig; 2], Vec<Worker>) {
    let replicas @ [_, _] = site.replicas().await;
    replicas[0].create_trigger(trigger).await.unwrap();
    let workers = serve_all(&replicas).await;
    replicas[0].set_source("right", Disabled).await;
    replicas[1].set_source("left", Disabled).await;
    (replicas, workers)
}

/// Has both replicas begin on their messages at the same moment.
async fn release_together([a, b]: &[Rig; 2], left: Vec<Message>, right: Vec<Message>) {
    tokio::join!(a.set_source("left", Disabled), b.set_source("right", Disabled));
    tokio::join!(a.send("left", left), b.send("right", right));
    tokio::join!(a.set_source("left", Running), b.set_source("right", Running));
}

fn detecting() -> Trigger {
    let sources = joined(JoinType::Or, 0).sources;
    Trigger { duplicate_detection: detection(600_000, ""), sources, ..concurrent(16) }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_copy_waits_for_a_live_replica_and_is_in_doubt_after_a_dead_one() {
    let site = Site::new().await;
    let ([mut a, b], mut workers) = split(&site, detecting()).await;
    a.send("left", [copy_of(1)]).await;
    let first = workers[0].next().await;
    b.send("right", [copy_of(1)]).await;
    b.until(|status| status.pending == 1).await;
    tokio::time::sleep(LEASE * 5 / 4).await;
    workers[1].assert_idle().await;
    assert_eq!(b.status().await.pending, 1);
    workers[0].answer(&first, OutcomeKind::Success);
    b.counted(|counters| counters.duplicates == 1).await;

    a.send("left", [copy_of(2)]).await;
    workers[0].next().await;
    a.kill();
    b.send("right", [copy_of(2)]).await;
    b.dead_letter(DeadLetterReason::InDoubt).await;
    workers[1].assert_idle().await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn copies_that_come_at_once_run_once_also_in_opposite_orders_within_groups() {
    let site = Site::new().await;
    let (replicas, mut workers) = split(&site, detecting()).await;
    let copies: Vec<_> = (0..300).map(copy_of).collect();
    release_together(&replicas, copies.clone(), copies).await;
    assert_eq!(distinct(&succeed_exactly(&mut workers, 300).await), 300);

    // Each replica comes to hold one key, in a group that waits for a copy of the other's key.
    let grouped = |id: &str| Message { group_id: "g".into(), ..copy_of(id) };
    let [a, b] = &replicas;
    a.send("left", [copy_of("x")]).await;
    let blocker = workers[0].next().await;
    b.send("right", [grouped("gate"), grouped("x")]).await;
    let gate = workers[1].next().await;
    b.send("right", [grouped("y")]).await;
    b.until(|status| status.pending == 2).await;
    a.send("left", [grouped("y"), grouped("x")]).await;
    a.until(|status| status.pending + status.running == 3).await;
    workers[0].answer(&blocker, OutcomeKind::FatalError);
    workers[1].answer(&gate, OutcomeKind::Success);
    assert_eq!(text(&succeed_exactly(&mut workers, 1).await[0]), "y");
    tokio::join!(replicas[0].await_depth("left", 0), replicas[0].await_depth("right", 0));
    replicas[0].dead_letters(1).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_thousand_early_parts_do_not_fill_a_small_prefetch() {
    let site = Site::new().await;
    let all @ [a, b] = &site.replicas().await;
    let prefetch = Some(Prefetch { count: Some(10), ..Default::default() });
    a.create_trigger(Trigger { prefetch, ..joined(JoinType::And, 0) }).await.unwrap();
    let mut workers = serve_all(all).await;
    a.send("left", (0..1000).map(keyed)).await;
    a.await_depth("left", 0).await;
    b.send("right", (0..1000).rev().map(keyed)).await;
    let invocations = succeed_exactly(&mut workers, 1000).await;
    assert_eq!(distinct(&invocations), 1000);
    assert!(invocations.iter().all(|one| body(&one.deliveries[0]) == body(&one.deliveries[1])));
    for replica in all {
        replica.counted(|counters| counters.join_stored > 0 && counters.succeeded > 0).await;
    }
    a.open_joins(0).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn parts_that_come_at_once_complete_one_and_join_and_win_one_xor_join() {
    for (kind, parts) in [(JoinType::And, 2), (JoinType::Xor, 1)] {
        let site = Site::new().await;
        let (replicas, mut workers) = split(&site, joined(kind, 0)).await;
        let keys: Vec<_> = (0..300).map(keyed).collect();
        release_together(&replicas, keys.clone(), keys).await;
        let invocations = succeed_exactly(&mut workers, 300).await;
        assert_eq!(distinct(&invocations), 300);
        assert!(invocations.iter().all(|invocation| invocation.deliveries.len() == parts));
        tokio::join!(replicas[0].await_depth("left", 0), replicas[0].await_depth("right", 0));
        replicas[0].dead_letters(0).await;
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn an_expired_part_becomes_one_dead_letter() {
    let site = Site::new().await;
    let all @ [a, _, _] = &site.replicas().await;
    a.create_trigger(joined(JoinType::And, 500)).await.unwrap();
    let _workers = serve_all(all).await;
    a.send("left", (0..90).map(keyed)).await;
    a.await_depth("left", 0).await;
    a.open_joins(0).await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    assert_eq!(a.depth(&a.status().await.dead_letter_queue).await, 90);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_part_keeps_its_body_until_another_replica_has_run_its_join() {
    let (site, dir, data) = (Site::new().await, TempDir::new().unwrap(), noise(MIB));
    let (store, files) = (dir.path().display(), Files::new(dir.path()));
    let config = format!(
        "{}\nconnections: {{default: {{url: '{}', max_message_size: 256KiB, \
         body_store: {{url: 'file://{store}', grace: 1s}}}}}}",
        site.state(&site.url(), LEASE),
        site.broker.env("URL"),
    );
    let mut a = Rig(Server::with_config(&config).await);
    a.await_state().await;
    a.create_trigger(joined(JoinType::And, 0)).await.unwrap();
    a.send("left", [with_text(carrying(&data), "activation", "k")]).await;
    a.await_depth("left", 0).await;
    // A start sweeps the store, and so does the end of the grace.
    for _ in 0..2 {
        a.terminate().await;
        a.boot().await;
        tokio::time::sleep(Duration::from_millis(1500)).await;
    }
    a.terminate().await;
    assert!(files.list("references").await.unwrap().iter().any(|name| name.contains("server")));

    let b = Rig(Server::with_config(&config).await);
    let mut worker = b.attach().await;
    b.send("right", [keyed("k")]).await;
    let invocation = worker.next().await;
    Download::open(&b, held(&invocation.deliveries[0])).await.expect(&data).await;
    worker.answer(&invocation, OutcomeKind::Success);
    b.open_joins(0).await;
    a.boot().await;
    await_nothing_stored(&files).await;
}
