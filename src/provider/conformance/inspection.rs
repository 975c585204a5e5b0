//! Depths, listing, browsing and purging.

use super::{PLENTY, Rig, durable, message, number, queue, selecting, soon, topic};
use crate::provider::{Backlog, Credit};

/// Every message of a backlog, read in pages of three.
async fn browse(rig: &Rig, backlog: &Backlog) -> Vec<usize> {
    let (mut seen, mut token) = (Vec::new(), Some(String::new()));
    soon(async {
        while let Some(from) = &token {
            let credit = Credit { count: 3, ..PLENTY };
            let page = rig.provider.browse(backlog, from, credit).await.expect("browse");
            assert!(page.messages.len() <= credit.count);
            seen.extend(page.messages.iter().map(|browsed| number(&browsed.message)));
            token = page.next;
        }
    })
    .await;
    seen
}

pub async fn depth_counts_unacknowledged_messages(rig: &mut Rig) {
    assert_eq!(rig.provider.depth(&queue().destination).await.expect("depth"), None);
    let queue = rig.queue_of(5).await;
    rig.expect_depth(&queue, 5).await;
    let taker = rig.subscribe(&queue).await;
    taker.acknowledge(&taker.expect(0..3).await[..2]).await;
    rig.expect_depth(&queue, 3).await;
}

pub async fn a_topics_depth_is_that_of_its_durable_subscriptions(rig: &mut Rig) {
    let topic = topic();
    let _plain = rig.subscribe(&topic).await;
    for (number, name) in ["a", "b"].into_iter().enumerate() {
        rig.subscribe(&durable(&topic, name)).await.0.close().await;
        rig.send(&topic, [message(number)]).await;
    }
    for (name, expected) in [("a", Some(2)), ("b", Some(1)), ("unknown", None)] {
        let backlog = durable(&topic, name);
        soon(async {
            while rig.provider.backlog_depth(&backlog).await.expect("depth") != expected {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        })
        .await;
    }
    if !rig.can().listing {
        return;
    }
    rig.expect_depth(&topic, 3).await;
    let depth = rig.provider.depth(&topic.destination).await.expect("depth").expect("a topic");
    assert_eq!(depth.durable, [("a".to_owned(), 2), ("b".to_owned(), 1)]);
}

pub async fn destinations_are_listed_in_order_and_in_pages(rig: &mut Rig) {
    if !rig.can().listing {
        let refusal = soon(rig.provider.destinations("", 2)).await.expect_err("a listing");
        return assert_eq!(refusal.reason(), crate::error::Reason::Unsupported);
    }
    let made = [rig.queue_of(1).await, rig.queue_of(1).await, rig.queue_of(1).await];
    let topic = durable(&topic(), "listed");
    rig.subscribe(&topic).await.0.close().await;
    let mut listed = Vec::new();
    loop {
        let after = listed.last().map_or("", crate::message::Destination::as_str);
        let page = soon(rig.provider.destinations(after, 2)).await.expect("destinations");
        assert!(page.len() <= 2);
        if page.is_empty() {
            break;
        }
        listed.extend(page.into_iter().map(|depth| depth.destination));
        assert!(listed.is_sorted_by(|a, b| a < b), "{listed:?}");
    }
    assert!(made.iter().chain([&topic]).all(|made| listed.contains(&made.destination)));
}

pub async fn browsing_shows_every_message_and_takes_none(rig: &mut Rig) {
    assert_eq!(browse(rig, &queue()).await, [0; 0]);
    let queue = rig.queue_of(10).await;
    assert_eq!(browse(rig, &queue).await, Vec::from_iter(0..10));
    if rig.can().selectors {
        assert_eq!(browse(rig, &selecting(&queue, "n > 4")).await, Vec::from_iter(5..10));
    }
    let taker = rig.subscribe(&queue).await;
    taker.acknowledge(&taker.expect(0..10).await[..4]).await;
    taker.0.close().await;
    assert_eq!(browse(rig, &queue).await, Vec::from_iter(4..10));
}

pub async fn purging_removes_for_good_what_nobody_holds(rig: &mut Rig) {
    assert_eq!(soon(rig.provider.purge(&queue())).await.expect("purge"), 0);
    let queue = rig.queue_of(1).await;
    let taker = rig.subscribe(&queue).await;
    taker.expect([0]).await;
    rig.send(&queue, (1..5).map(message)).await;
    assert_eq!(soon(rig.provider.purge(&queue)).await.expect("purge"), 4);
    taker.0.close().await;
    rig.restart().await;
    rig.expect_left(&queue, [0]).await;
}

pub async fn purging_with_a_selector_spares_the_rest(rig: &mut Rig) {
    if !rig.can().selectors {
        return;
    }
    let queue = rig.queue_of(5).await;
    let middle = selecting(&queue, "n BETWEEN 1 AND 3");
    assert_eq!(soon(rig.provider.purge(&middle)).await.expect("purge"), 3);
    rig.expect_left(&queue, [0, 4]).await;
}

pub async fn purging_a_durable_subscription_spares_the_others(rig: &mut Rig) {
    let topic = topic();
    let (purged, spared) = (durable(&topic, "purged"), durable(&topic, "spared"));
    rig.subscribe(&purged).await.0.close().await;
    rig.subscribe(&spared).await.0.close().await;
    rig.send(&topic, (0..2).map(message)).await;
    assert_eq!(soon(rig.provider.purge(&purged)).await.expect("purge"), 2);
    assert_eq!(browse(rig, &purged).await, [0; 0]);
    assert_eq!(browse(rig, &spared).await, [0, 1]);
}
