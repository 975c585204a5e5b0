//! What the embedded broker promises beyond the provider contract.

use futures_util::FutureExt;

use super::*;
use crate::{
    error::Reason,
    message::{Manifest, time},
};

#[tokio::test]
async fn a_lone_send_costs_one_sync() {
    let disk = SimDisk::default();
    let broker = open(&disk);
    let before = disk.machine().syncs;
    send(&broker, "q", 0..1).await.unwrap();
    assert_eq!(disk.machine().syncs, before + 1);
}

#[tokio::test]
async fn a_selector_reads_a_backlog_once_and_still_sees_what_falls_due() {
    let disk = SimDisk::default();
    let broker = open(&disk);
    let due = Some(time::timestamp(time::now_millis() + 300));
    let delayed = Message { delivery_time: due, ..message(5000) };
    broker.send(&backlog("q").destination, vec![delayed]).await.unwrap();
    send(&broker, "q", 0..3000).await.unwrap();
    let picky = broker.subscribe(&selecting("q", "n >= 3000")).await.unwrap();
    let mut found = Vec::new();
    while found.is_empty() {
        picky.wait(1).await.unwrap();
        found = picky.fetch(Credit { count: 1, ..ALL }).await.unwrap();
    }
    assert_eq!(numbers(&found), [5000]);
    assert!(picky.fetch(ALL).await.unwrap().is_empty());
    assert!(picky.wait(1).now_or_never().is_none());
    assert!(disk.machine().bytes_read < 3000 * 200);

    send(&broker, "q", 3000..3002).await.unwrap();
    assert_eq!(numbers(&picky.fetch(ALL).await.unwrap()), [3000, 3001]);
    assert!(disk.machine().bytes_read < 3000 * 200);
}

#[tokio::test]
async fn a_selector_sees_a_release_too_large_to_track_one_by_one() {
    let broker = open(&SimDisk::default());
    let plain = |number: u32| Message { id: number.to_string(), ..Message::default() };
    let messages = (0..70_000).map(plain).chain([message(70_000)]);
    broker.send(&backlog("q").destination, messages.collect()).await.unwrap();
    let (holder, _) = hold(&broker, "q").await;
    send(&broker, "q", 70_001..70_002).await.unwrap();
    let picky = broker.subscribe(&selecting("q", "n > 0")).await.unwrap();
    assert_eq!(numbers(&picky.fetch(ALL).await.unwrap()), [70_001]);
    holder.close().await;
    assert_eq!(numbers(&picky.fetch(ALL).await.unwrap()), [70_000]);
}

#[tokio::test]
async fn a_selector_fills_its_credit_from_scattered_matches() {
    let broker = open(&SimDisk::default());
    send(&broker, "q", 0..100).await.unwrap();
    let picky = broker.subscribe(&selecting("q", "n / 10 * 10 = n")).await.unwrap();
    for expected in [[0, 10, 20], [30, 40, 50]] {
        assert_eq!(numbers(&picky.fetch(Credit { count: 3, ..ALL }).await.unwrap()), expected);
    }
}

#[tokio::test]
async fn a_cancelled_fetch_leaves_its_messages() {
    let broker = open(&SimDisk::default());
    send(&broker, "q", 0..1000).await.unwrap();
    // This seals the segment, so that reading it takes another thread.
    send(&broker, "other", 0..1).await.unwrap();
    for spec in [backlog("q"), selecting("q", "n >= 0")] {
        let subscription = broker.subscribe(&spec).await.unwrap();
        let early = subscription.fetch(ALL).now_or_never().map_or(0, |done| done.unwrap().len());
        assert_eq!(early + subscription.fetch(ALL).await.unwrap().len(), 1000);
    }
}

#[tokio::test]
async fn a_tag_that_was_given_back_cannot_settle_the_next_delivery() {
    let broker = open(&SimDisk::default());
    send(&broker, "q", 0..1).await.unwrap();
    let (first, held) = hold(&broker, "q").await;
    drop(first.settle(tags(&held), Settlement::Return));
    let (second, again) = hold(&broker, "q").await;
    assert_eq!(again[0].delivery_count, 1);
    let stale = first.settle(tags(&held), Settlement::Acknowledge).await;
    assert_eq!(stale.unwrap_err().reason(), Reason::StaleAckId);
    drop(second);
    assert_eq!(waiting(&broker, "q").await, [0]);
}

#[tokio::test]
async fn a_topic_without_subscriptions_leaves_nothing_behind() {
    let disk = SimDisk::default();
    let broker = open(&disk);
    let mut carrier = message(0);
    Manifest { body: "large".into(), ..Manifest::default() }.attach(&mut carrier);
    let (subscription, _) = hold(&broker, "topic://reply").await;
    broker.send(&backlog("topic://reply").destination, vec![carrier]).await.unwrap();
    assert_eq!(broker.holds_body("large").await.unwrap(), Some(true));
    let restarted = open(&disk.after_kill());
    drop(subscription);
    for broker in [broker, restarted] {
        send(&broker, "topic://reply", 1..2).await.unwrap();
        assert_eq!(broker.destinations("", 10).await.unwrap(), []);
        assert_eq!(broker.holds_body("large").await.unwrap(), Some(false));
        assert!(broker.shared.with(|state| state.backlogs.is_empty()));
    }
}

#[tokio::test]
async fn a_new_subscription_never_inherits_a_removed_ones_messages() {
    let disk = SimDisk::default();
    let broker = open(&disk);
    hold(&broker, "topic://t x").await;
    send(&broker, "topic://t", 0..1).await.unwrap();
    broker.unsubscribe(&backlog("topic://t").destination, "x").await.unwrap();
    drop(broker);
    for _ in 0..2 {
        assert_eq!(waiting(&open(&disk), "topic://t x").await, [0; 0]);
    }
}

#[tokio::test]
async fn expired_messages_are_handed_out_and_delayed_ones_can_be_purged() {
    let broker = open(&SimDisk::default());
    let expired = Message { expire_time: Some(time::timestamp(1)), ..message(0) };
    let later = Some(time::timestamp(time::now_millis() + 3_600_000));
    let delayed = Message { delivery_time: later, ..message(1) };
    broker.send(&backlog("q").destination, vec![expired, delayed]).await.unwrap();
    let (_subscription, held) = hold(&broker, "q").await;
    assert_eq!(numbers(&held), [0]);
    assert_eq!(broker.purge(&backlog("q")).await.unwrap(), 1);
    assert!(broker.shared.with(|state| state.backlogs.values().all(|q| q.next_due().is_none())));
}

#[tokio::test]
async fn an_oversized_message_refuses_its_whole_batch() {
    let broker = open(&SimDisk::default());
    let body = vec![0; broker.capabilities().max_message_bytes].into();
    let batch = vec![message(0), Message { body, ..message(1) }];
    let refusal = broker.send(&backlog("q").destination, batch).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::LimitExceeded);
    assert_eq!(waiting(&broker, "q").await, [0; 0]);
    let bad_token = broker.browse(&backlog("q"), "nonsense", ALL).await.unwrap_err();
    assert_eq!(bad_token.reason(), Reason::InvalidArgument);
}
