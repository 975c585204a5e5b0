//! Sending to a queue, fetching and settling.

use std::time::Duration;

use futures_util::future::try_join_all;

use super::{PLENTY, Rig, message, numbers, queue, soon, tags};
use crate::{
    message::{Message, Value, time},
    proto::{BodyKind, DeliveryMode},
    provider::{Credit, Settlement},
};

/// How long a check watches for something that must not happen.
const MOMENT: Duration = Duration::from_millis(100);

pub async fn sends_keep_their_order_within_and_across_calls(rig: &mut Rig) {
    let queue = queue();
    let batch = |first: usize| (first..first + 10).map(message).collect();
    let sends = (0..20).map(|n| rig.provider.send(&queue.destination, batch(10 * n)));
    // Awaited last to first: the order is that of the calls.
    let sends: Vec<_> = sends.collect();
    soon(try_join_all(sends.into_iter().rev())).await.expect("send");
    rig.provider.health().expect("health");
    rig.expect_left(&queue, 0..200).await;
}

pub async fn a_dropped_confirmation_does_not_stop_its_send(rig: &mut Rig) {
    let queue = queue();
    drop(rig.provider.send(&queue.destination, vec![message(0)]));
    rig.send(&queue, [message(1)]).await;
    rig.expect_left(&queue, 0..2).await;
}

pub async fn headers_properties_and_body_arrive_unchanged(rig: &mut Rig) {
    let now = time::now_millis();
    let mut sent = Message {
        correlation_id: "order 7 ü".into(),
        r#type: "created".into(),
        reply_to: "topic://replies".into(),
        priority: Some(7),
        delivery_mode: DeliveryMode::Persistent.into(),
        send_time: Some(time::timestamp(now)),
        expire_time: Some(time::timestamp(now + 3_600_000)),
        group_id: "group".into(),
        content_type: "application/octet-stream".into(),
        body: (0..=255).collect(),
        body_kind: BodyKind::Bytes.into(),
        ..message(0)
    };
    for (name, value) in [
        ("text", Value::StringValue("naïve\r\n 世界".into())),
        ("empty", Value::StringValue(String::new())),
        ("flag", Value::BoolValue(false)),
        ("byte", Value::ByteValue(-128)),
        ("short", Value::ShortValue(-300)),
        ("int", Value::IntValue(i32::MIN)),
        ("long", Value::LongValue(i64::MAX)),
        ("float", Value::FloatValue(0.1)),
        ("double", Value::DoubleValue(-0.1)),
        ("binary", Value::BytesValue(vec![0, 255, 10].into())),
    ] {
        sent.set_property(name, value);
    }
    let queue = queue();
    rig.send(&queue, [sent.clone()]).await;
    assert_eq!(rig.subscribe(&queue).await.take(1).await[0].message, sent);
}

pub async fn empty_and_largest_bodies_arrive(rig: &mut Rig) {
    let mut largest = message(0);
    // The body's length takes a few more bytes to encode.
    let headers = rig.provider.header_bytes(&largest);
    let size = rig.can().max_message_bytes.min(16 << 20) - headers - 5;
    largest.body = vec![0xa5; size].into();
    let queue = queue();
    rig.send(&queue, [Message { body: Default::default(), ..message(0) }, largest.clone()]).await;
    let taken = rig.subscribe(&queue).await.take(2).await;
    assert!(taken[0].message.body.is_empty());
    assert!(taken[1].message.body == largest.body);
}

pub async fn a_first_fetch_finds_a_confirmed_message(rig: &mut Rig) {
    let taker = rig.subscribe(&rig.queue_of(1).await).await;
    let fetched = soon(taker.0.fetch(PLENTY)).await.expect("fetch");
    assert_eq!(numbers(&fetched), [0]);
    assert!(fetched[0].delivery_count <= 1);
    taker.expect_nothing().await;
}

pub async fn a_fetch_keeps_to_its_credit_but_returns_one_message(rig: &mut Rig) {
    let taker = rig.subscribe(&rig.queue_of(10).await).await;
    let fetch = async |credit| numbers(&soon(taker.0.fetch(credit)).await.expect("fetch"));
    assert_eq!(fetch(Credit { count: 1, ..PLENTY }).await, [0]);
    assert_eq!(fetch(Credit { bytes: 1, ..PLENTY }).await, [1]);
    taker.expect(2..10).await;
}

pub async fn a_send_wakes_a_waiting_subscription(rig: &mut Rig) {
    let queue = queue();
    let taker = rig.subscribe(&queue).await;
    let send = async {
        tokio::time::sleep(MOMENT).await;
        rig.send(&queue, [message(0)]).await;
    };
    tokio::join!(taker.expect([0]), send);
}

pub async fn a_cancelled_wait_loses_nothing(rig: &mut Rig) {
    let queue = queue();
    let taker = rig.subscribe(&queue).await;
    for number in 0..5 {
        let _ = tokio::time::timeout(Duration::from_millis(1), taker.0.wait(10)).await;
        rig.send(&queue, [message(number)]).await;
    }
    taker.expect(0..5).await;
}

pub async fn a_wait_without_credit_does_not_return(rig: &mut Rig) {
    let taker = rig.subscribe(&rig.queue_of(1).await).await;
    assert!(tokio::time::timeout(MOMENT, taker.0.wait(0)).await.is_err());
    taker.expect([0]).await;
}

pub async fn acknowledgements_may_come_in_any_order(rig: &mut Rig) {
    let queue = rig.queue_of(6).await;
    let taker = rig.subscribe(&queue).await;
    let taken = taker.expect(0..6).await;
    taker.acknowledge([&taken[4], &taken[1]]).await;
    taker.acknowledge([&taken[3]]).await;
    taker.0.close().await;
    rig.expect_left(&queue, [0, 2, 5]).await;
}

pub async fn released_and_returned_messages_keep_their_place(rig: &mut Rig) {
    let taker = rig.subscribe(&rig.queue_of(5).await).await;
    let taken = taker.expect(0..3).await;
    taker.settle([&taken[2]], Settlement::Return).await;
    taker.settle([&taken[0]], Settlement::Release).await;
    taker.expect([0, 2, 3, 4]).await;
    taker.expect_nothing().await;
}

pub async fn a_released_delivery_counts(rig: &mut Rig) {
    let taker = rig.subscribe(&rig.queue_of(1).await).await;
    for count in 1..=3 {
        let taken = taker.expect([0]).await;
        assert!([0, count].contains(&taken[0].delivery_count), "{taken:?} at delivery {count}");
        soon(taker.0.count_delivery(tags(&taken))).await.expect("count");
        taker.settle(&taken, Settlement::Release).await;
    }
}

pub async fn the_broker_never_drops_a_message_that_is_given_back(rig: &mut Rig) {
    let taker = rig.subscribe(&rig.queue_of(1).await).await;
    for settlement in [Settlement::Release, Settlement::Return].repeat(25) {
        taker.settle(&taker.expect([0]).await, settlement).await;
    }
    taker.expect([0]).await;
}

pub async fn an_empty_settlement_confirms_earlier_ones(rig: &mut Rig) {
    let queue = rig.queue_of(2).await;
    let taker = rig.subscribe(&queue).await;
    drop(taker.0.settle(tags(&taker.expect([0]).await), Settlement::Acknowledge));
    taker.acknowledge([]).await;
    drop(taker);
    rig.restart().await;
    rig.expect_left(&queue, [1]).await;
}

pub async fn a_settlement_made_before_closing_takes_effect(rig: &mut Rig) {
    let queue = rig.queue_of(2).await;
    let taker = rig.subscribe(&queue).await;
    let taken = taker.expect(0..2).await;
    let settled = taker.0.settle(tags(&taken[..1]), Settlement::Acknowledge);
    taker.0.close().await;
    soon(settled).await.expect("settle");
    rig.expect_left(&queue, [1]).await;
}

pub async fn a_dropped_subscription_gives_its_messages_back(rig: &mut Rig) {
    let queue = rig.queue_of(3).await;
    rig.subscribe(&queue).await.expect(0..3).await;
    rig.expect_left(&queue, 0..3).await;
}

pub async fn a_closed_subscription_fails_and_settles_nothing(rig: &mut Rig) {
    let queue = rig.queue_of(1).await;
    let taker = rig.subscribe(&queue).await;
    let taken = taker.expect([0]).await;
    taker.0.close().await;
    assert!(soon(taker.0.settle(tags(&taken), Settlement::Acknowledge)).await.is_err());
    assert!(soon(taker.0.fetch(PLENTY)).await.is_err());
    assert!(soon(taker.0.wait(1)).await.is_err());
    assert!(soon(taker.0.wait(0)).await.is_err());
    rig.expect_left(&queue, [0]).await;
}

pub async fn competing_subscriptions_get_each_message_once(rig: &mut Rig) {
    let queue = queue();
    let takers = [rig.subscribe(&queue).await, rig.subscribe(&queue).await];
    rig.send(&queue, (0..100).map(message)).await;
    let mut seen = Vec::new();
    soon(async {
        for taker in takers.iter().cycle() {
            let fetched = taker.0.fetch(Credit { count: 7, ..PLENTY }).await.expect("fetch");
            seen.extend(numbers(&fetched));
            taker.acknowledge(&fetched).await;
            if seen.len() >= 100 {
                return;
            }
            tokio::task::yield_now().await;
        }
    })
    .await;
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..100));
}

pub async fn a_restart_keeps_exactly_the_unacknowledged_messages(rig: &mut Rig) {
    let queue = rig.queue_of(5).await;
    let taker = rig.subscribe(&queue).await;
    let taken = taker.expect(0..4).await;
    soon(taker.0.count_delivery(tags(&taken))).await.expect("count");
    taker.acknowledge([&taken[0], &taken[2]]).await;
    rig.restart().await;
    assert!(soon(taker.0.fetch(PLENTY)).await.is_err());
    rig.send(&queue, [message(5)]).await;
    let again = rig.subscribe(&queue).await.expect([1, 3, 4, 5]).await;
    assert_ne!(again[0].delivery_count, 1, "a redelivery passed for a first delivery");
}

pub async fn closing_finishes_the_sends_under_way(rig: &mut Rig) {
    let queue = rig.queue_of(1).await;
    let sent = rig.provider.send(&queue.destination, vec![message(1)]);
    rig.provider.close().await;
    soon(sent).await.expect("send");
    assert!(soon(rig.provider.send(&queue.destination, vec![message(2)])).await.is_err());
    rig.provider = rig.harness.open().await;
    rig.expect_left(&queue, 0..2).await;
}
