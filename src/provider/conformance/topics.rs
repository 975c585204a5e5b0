//! Topics and durable subscriptions.

use super::{Rig, durable, message, queue, selecting, soon, topic};
use crate::{message::Destination, provider::Backlog};

pub async fn each_subscriber_gets_what_is_sent_after_it_attached(rig: &mut Rig) {
    let topic = topic();
    rig.send(&topic, [message(0)]).await;
    let early = rig.subscribe(&topic).await;
    rig.send(&topic, [message(1)]).await;
    let late = rig.subscribe(&durable(&topic, "late")).await;
    rig.send(&topic, [message(2)]).await;
    early.acknowledge(&early.expect([1, 2]).await).await;
    late.expect([2]).await;
    late.expect_nothing().await;
}

pub async fn a_plain_subscription_keeps_nothing_once_closed(rig: &mut Rig) {
    let topic = topic();
    let taker = rig.subscribe(&topic).await;
    rig.send(&topic, [message(0)]).await;
    taker.0.close().await;
    rig.send(&topic, [message(1)]).await;
    rig.expect_left(&topic, []).await;
}

pub async fn a_queue_and_a_topic_may_share_a_name(rig: &mut Rig) {
    if !rig.can().namespaces {
        return;
    }
    let queue = queue();
    let topic = Backlog { destination: Destination::topic(queue.destination.name()), ..topic() };
    let taker = rig.subscribe(&topic).await;
    rig.send(&queue, [message(0)]).await;
    rig.send(&topic, [message(1)]).await;
    taker.expect([1]).await;
    rig.expect_left(&queue, [0]).await;
}

pub async fn a_reply_reaches_only_the_subscription_that_waits_for_it(rig: &mut Rig) {
    let [one, other, late] =
        [(); 3].map(|()| Backlog { destination: Destination::reply(), ..topic() });
    let takers = [rig.subscribe(&one).await, rig.subscribe(&other).await];
    for (number, to) in [&one, &other, &late].into_iter().enumerate() {
        rig.send(to, [message(number)]).await;
    }
    for (number, taker) in takers.iter().enumerate() {
        taker.acknowledge(&taker.expect([number]).await).await;
        taker.expect_nothing().await;
    }
}

pub async fn durable_subscriptions_keep_their_own_backlogs_across_a_restart(rig: &mut Rig) {
    let topic = topic();
    let (one, other) = (durable(&topic, "one"), durable(&topic, "other"));
    rig.subscribe(&other).await.0.close().await;
    let taker = rig.subscribe(&one).await;
    rig.send(&topic, (0..2).map(message)).await;
    taker.acknowledge(&taker.expect([0]).await).await;
    taker.0.close().await;
    rig.restart().await;
    rig.send(&topic, [message(2)]).await;
    rig.expect_left(&one, 1..3).await;
    rig.expect_left(&other, 0..3).await;
}

pub async fn a_durable_name_belongs_to_its_topic(rig: &mut Rig) {
    let (one, other) = (durable(&topic(), "same"), durable(&topic(), "same"));
    let takers = [rig.subscribe(&one).await, rig.subscribe(&other).await];
    rig.send(&one, [message(0)]).await;
    rig.send(&other, [message(1)]).await;
    takers[0].expect([0]).await;
    takers[1].expect([1]).await;
}

pub async fn attachments_to_one_durable_subscription_compete(rig: &mut Rig) {
    let shared = durable(&topic(), "shared");
    let first = rig.subscribe(&shared).await;
    rig.send(&shared, [message(0)]).await;
    first.acknowledge(&first.expect([0]).await).await;
    let second = rig.subscribe(&shared).await;
    second.expect_nothing().await;
    first.0.close().await;
    rig.send(&shared, [message(1)]).await;
    second.acknowledge(&second.expect([1]).await).await;
    second.0.close().await;
    rig.expect_left(&shared, []).await;
}

pub async fn unsubscribing_drops_the_backlog_and_ends_attachments(rig: &mut Rig) {
    let doomed = durable(&topic(), "doomed");
    let taker = rig.subscribe(&doomed).await;
    rig.send(&doomed, [message(0)]).await;
    for _ in 0..2 {
        soon(rig.provider.unsubscribe(&doomed.destination, "doomed")).await.expect("unsubscribe");
    }
    assert!(soon(taker.0.wait(0)).await.is_err());
    rig.send(&doomed, [message(1)]).await;
    rig.expect_left(&doomed, []).await;
}

pub async fn a_durable_subscription_keeps_its_backlog_under_a_new_selector(rig: &mut Rig) {
    if !rig.can().selectors {
        return;
    }
    let plain = durable(&topic(), "picky");
    let (before, after) =
        (selecting(&plain, "n = 1 OR n = 3"), selecting(&plain, "n = 1 OR n = 4"));
    rig.subscribe(&before).await.0.close().await;
    rig.send(&plain, (0..3).map(message)).await;
    rig.subscribe(&after).await.0.close().await;
    rig.restart().await;
    rig.send(&plain, (3..5).map(message)).await;
    rig.expect_left(&after, [1, 4]).await;
}
