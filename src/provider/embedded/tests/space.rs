//! Winning space back, and running out of it.

use std::sync::atomic::Ordering;

use super::*;
use crate::error::Reason;

fn log_bytes(disk: &SimDisk) -> usize {
    disk.files(".log").values().map(Vec::len).sum()
}

fn open_cleaning(disk: &SimDisk) -> Embedded {
    let limits = Limits { cleaning_pause: Duration::from_millis(1), ..SMALL };
    Embedded::on(Arc::new(disk.clone()), limits).unwrap()
}

/// Sends until the disk is full, and returns how many messages were confirmed.
async fn fill_disk(broker: &Embedded) -> u32 {
    let mut sent = 0;
    loop {
        match send(broker, "q", sent..sent + 7).await {
            Ok(()) => sent += 7,
            Err(refusal) if refusal.reason() == Reason::DiskFull => return sent,
            Err(other) => panic!("{other}"),
        }
    }
}

#[tokio::test]
async fn space_comes_back_unaided_when_traffic_stops() {
    let disk = SimDisk::default();
    let broker = open_cleaning(&disk);
    fill(&broker, "q", 0..1000).await;
    let (subscription, held) = hold(&broker, "q").await;
    acknowledge(&subscription, &held).await;
    until(|| log_bytes(&disk) < 1024).await;
    until(|| !broker.shared.chores.lock().pending).await;
}

#[tokio::test]
async fn held_survivors_move_with_their_tags_and_counts() {
    let disk = SimDisk::default();
    let broker = open(&disk);
    fill(&broker, "q", 0..2000).await;
    let (subscription, held) = hold(&broker, "q").await;
    let (kept, done): (Vec<_>, Vec<_>) =
        held.into_iter().partition(|held| number(&held.message).is_multiple_of(400));
    subscription.count_delivery(tags(&kept)).await.unwrap();
    acknowledge(&subscription, &done).await;
    clean(&broker).await.unwrap();
    assert!(log_bytes(&disk) < 2048, "{} bytes", log_bytes(&disk));
    assert!(disk.files(".log").len() <= 4);

    assert_eq!(subscription.reread(tags(&kept[1..2])).await.unwrap(), [message(400)]);
    acknowledge(&subscription, &kept[1..2]).await;
    clean(&broker).await.unwrap();
    let (_, left) = hold(&open(&disk.after_kill()), "q").await;
    assert_eq!(numbers(&left), [0, 800, 1200, 1600]);
    assert!(left.iter().all(|left| left.delivery_count == 2));
}

#[tokio::test]
async fn an_acknowledgement_outlives_the_segment_that_it_was_written_to() {
    let disk = SimDisk::default();
    let broker = open(&disk);
    fill(&broker, "old", 0..100).await;
    let (subscription, held) = hold(&broker, "old").await;
    fill(&broker, "busy", 0..200).await;
    acknowledge(&subscription, &held[..1]).await;
    fill(&broker, "busy", 200..400).await;
    assert_eq!(broker.purge(&backlog("busy")).await.unwrap(), 400);
    clean(&broker).await.unwrap();
    assert!(log_bytes(&disk) < 24 << 10);
    let broker = open(&disk.after_kill());
    assert_eq!(waiting(&broker, "old").await, Vec::from_iter(1..100));
    assert_eq!(waiting(&broker, "busy").await, [0; 0]);
}

#[tokio::test]
async fn a_topic_stores_a_message_once_until_its_last_subscriber_is_gone() {
    let disk = SimDisk::default();
    let broker = open(&disk);
    for name in 0..50 {
        hold(&broker, &format!("topic://t {name}")).await;
    }
    fill(&broker, "topic://t", 0..100).await;
    assert!(log_bytes(&disk) < 100 * 300);
    for name in 0..50 {
        assert_eq!(waiting(&broker, &format!("topic://t {name}")).await.len(), 100);
        broker.unsubscribe(&backlog("topic://t").destination, &name.to_string()).await.unwrap();
        clean(&broker).await.unwrap();
    }
    assert!(log_bytes(&disk) < 1024);
}

#[tokio::test]
async fn a_full_disk_refuses_sends_and_keeps_delivering_across_a_restart() {
    let disk = SimDisk::default();
    disk.machine().capacity = Some(80 << 10);
    let broker = open(&disk);
    let sent = fill_disk(&broker).await;
    assert_eq!(broker.health().unwrap_err().reason(), Reason::DiskFull);

    let disk = disk.after_kill();
    let used = disk.machine().used();
    disk.machine().capacity = Some(used);
    let broker = open_cleaning(&disk);
    assert_eq!(send(&broker, "q", 0..7).await.unwrap_err().reason(), Reason::DiskFull);
    let (subscription, held) = hold(&broker, "q").await;
    assert_eq!(numbers(&held), Vec::from_iter(0..sent));
    // Newest first, and one stays: no segment is freed just by reading on.
    for one in held[1..].rchunks(1) {
        subscription.count_delivery(tags(one)).await.unwrap();
        acknowledge(&subscription, one).await;
    }
    until(|| broker.health().is_ok() && log_bytes(&disk) < 2048).await;
    send(&broker, "q", 1..2).await.unwrap();
    assert_eq!(waiting(&open(&disk.after_kill()), "q").await, [0, 1]);
}

#[tokio::test]
async fn a_commit_refused_for_space_acknowledges_nothing() {
    let disk = SimDisk::default();
    disk.machine().capacity = Some(40 << 10);
    let broker = open(&disk);
    let sent = fill_disk(&broker).await;
    let (subscription, held) = hold(&broker, "q").await;
    let sends = (0..20).map(|number| (backlog("out").destination, message(number))).collect();
    let refusal = subscription.commit(tags(&held), sends).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::DiskFull);
    assert!(subscription.fetch(ALL).await.is_err());
    disk.machine().capacity = None;
    send(&broker, "q", sent..sent + 1).await.unwrap();
    broker.health().unwrap();
    for broker in [&broker, &open(&disk.after_kill())] {
        assert_eq!(waiting(broker, "q").await, Vec::from_iter(0..=sent));
        assert_eq!(waiting(broker, "out").await, [0; 0]);
    }
}

#[tokio::test]
async fn a_transaction_that_waits_behind_a_failed_one_fails_too() {
    let broker = open(&SimDisk::default());
    let subscription = broker.subscribe(&backlog("marks")).await.unwrap();
    // As the writer leaves it when it fails one write and has been given the next.
    broker.shared.with(|state| {
        let mut links = state.backlogs.values().flat_map(|queue| queue.links());
        links.next().unwrap().lost_write.store(true, Ordering::Release);
    });
    let sends = vec![(backlog("q").destination, message(1))];
    assert!(subscription.commit(Vec::new(), sends).await.unwrap_err().reason().is_transient());
    assert_eq!(waiting(&broker, "q").await, [0; 0]);
}
