//! A serial trigger on one replica at a time.

use tokio::time::Instant;

use super::*;
use crate::trigger_rig::{plain, text, work};

/// Longer than any test waits, so that no handover can be put down to it.
const ENDLESS: Duration = Duration::from_secs(3600);

fn numbers(range: std::ops::Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

/// Makes `owner` run the trigger, by giving it a worker first. Returns both workers.
async fn begin(owner: &Rig, other: &Rig) -> (Worker, Worker) {
    let first = owner.attach().await;
    owner.create_trigger(plain()).await.unwrap();
    owner.await_running().await;
    let second = other.attach().await;
    let status = other.await_cause("another replica runs it").await;
    assert_eq!(
        (status.receivers[0].state(), status.receivers[0].connected),
        (ReceiverState::Standby, false)
    );
    (first, second)
}

async fn order_holds_over_a_stop_and_a_kill(broker: &'static str) {
    // The broker is the later to give up on a dead replica, as it is by default.
    let site = Site { broker_lease: LEASE * 3 / 2, ..Site::on(broker).await };
    let mut a = site.replica_with(&site.url(), ENDLESS).await;
    a.await_state().await;
    let [mut b] = site.replicas().await;
    let (mut first, mut second) = begin(&a, &b).await;
    a.feed(0..30).await;
    assert_eq!(work(&mut first, 5).await, numbers(0..5));

    let running = first.next().await;
    a.sigterm();
    second.assert_idle().await;
    first.answer(&running, OutcomeKind::Success);
    assert_eq!(work(&mut second, 10).await, numbers(6..16));
    a.exited().await;

    let [c] = site.replicas().await;
    let mut third = c.attach().await;
    assert_eq!(text(&second.next().await), "16");
    c.await_cause("another replica runs it").await;
    // Some brokers hear of acknowledgements only now and then.
    b.await_depth("in", 14).await;
    b.kill();
    assert_eq!(work(&mut third, 14).await, numbers(16..30));
    third.assert_idle().await;
}

macro_rules! on_each_broker {
    ($($feature:literal: $broker:ident),*) => {$(
        #[cfg(feature = $feature)]
        #[tokio::test]
        #[ignore = "needs scripts/broker"]
        async fn $broker() {
            super::order_holds_over_a_stop_and_a_kill(stringify!($broker)).await;
        }
    )*};
}

mod order_holds_over_a_stop_and_a_kill {
    on_each_broker!("amqp": artemis, "kafka": kafka, "nats": nats, "rabbitmq": rabbitmq, "redis": redis);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn the_trigger_follows_its_workers() {
    let site = Site::new().await;
    let [a, b] = site.replicas().await;
    let (mut first, mut second) = begin(&a, &b).await;
    a.feed(0..10).await;
    assert_eq!(work(&mut first, 3).await, numbers(0..3));
    first.next().await;
    drop(first);
    assert_eq!(work(&mut second, 7).await, numbers(3..10));
    a.await_cause("another replica has its workers").await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn an_owner_that_is_cut_off_stops_before_another_begins() {
    let site = Site::new().await;
    let ((a, relay), [b]) = (site.relayed_replica().await, site.replicas().await);
    let mut workers: [Worker; 2] = begin(&a, &b).await.into();
    a.feed(0..300).await;
    let (port, mut relay, mut runs) = (relay.port, Some(relay), Vec::new());
    let mut cut = Instant::now();
    while runs.len() < 300 {
        let (index, invocation) = next_of_any(&mut workers).await;
        runs.push((index, text(&invocation)));
        if runs.len() == 5 {
            (relay, cut) = (None, Instant::now());
        } else if index == 1 && relay.is_none() {
            assert!(cut.elapsed() > LEASE / 2);
            relay = Some(site.mend(port).await);
        } else if index == 0 {
            // The messages must outlast the lease.
            tokio::time::sleep(LEASE / 50).await;
        }
        workers[index].answer(&invocation, OutcomeKind::Success);
    }
    let (owners, texts): (Vec<_>, Vec<_>) = runs.into_iter().unzip();
    assert_eq!(texts, numbers(0..300));
    assert!(owners.is_sorted() && owners.contains(&1), "{owners:?}");
    a.await_cause("another replica runs it").await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn an_owner_that_was_frozen_starts_nothing_when_it_wakes() {
    let site = Site::new().await;
    let [a, b] = site.replicas().await;
    let (mut first, mut second) = begin(&a, &b).await;
    a.feed(0..10).await;
    let running = first.next().await;
    a.until(|status| status.receivers[0].waiting > 0).await;
    a.freeze().await;
    // It wakes to find this answer, with the next messages at hand.
    first.answer(&running, OutcomeKind::Success);
    assert_eq!(work(&mut second, 3).await, numbers(0..3));
    a.thaw();
    a.await_cause("another replica runs it").await;
    first.assert_idle().await;
    assert_eq!(work(&mut second, 7).await, numbers(3..10));
}
