//! Delivery counts, credit and transactions.

use triggerd::{
    error::Reason,
    message::{Destination, Message},
    provider::{Credit, Settlement},
};

use super::{open, rig::*};

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn releases_past_the_brokers_limit_count_and_returns_do_not() {
    let (rig, queue) = (Rig::artemis().await, queue());
    rig.send(&queue, [named("m")]).await;
    let subscription = rig.subscribe(&queue).await;
    for count in [0].into_iter().chain(2..=15) {
        for how in [Settlement::Return, Settlement::Release] {
            let taken = take(&*subscription, 1).await;
            assert_eq!(taken[0].delivery_count, count);
            settle(&*subscription, &taken, how).await;
        }
    }
    subscription.close().await;
    let other = open(rig.broker.settings("URL")).unwrap();
    assert_eq!(take(&*other.subscribe(&queue).await.unwrap(), 1).await[0].delivery_count, 2);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn large_messages_after_thousands_of_held_small_ones_come_in_order_and_uncounted() {
    let (rig, queue) = (Rig::artemis().await, queue());
    rig.send(&queue, (0..3000).map(named)).await;
    let subscription = rig.subscribe(&queue).await;
    let small = take(&*subscription, 3000).await;
    let large = |number| Message { body: vec![7; 1 << 20].into(), ..named(number) };
    rig.send(&queue, (0..16).map(large)).await;
    // Credit for 1000 goes out while messages are still thought to be small.
    subscription.wait(1000).await.unwrap();
    let mut seen = 0;
    while let fetched = subscription.fetch(Credit { bytes: 1 << 20, ..PLENTY }).await.unwrap()
        && let [one] = &fetched[..]
    {
        assert_eq!((&one.message.id, one.delivery_count), (&seen.to_string(), 0));
        settle(&*subscription, &fetched, Settlement::Acknowledge).await;
        seen += 1;
    }
    assert_eq!(seen, 16);
    settle(&*subscription, &small, Settlement::Acknowledge).await;
    assert_eq!(rig.provider.depth(&queue.destination).await.unwrap().unwrap().messages, 0);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_commit_with_a_refused_send_does_nothing() {
    let (rig, input, output) = (Rig::artemis().await, queue(), queue());
    rig.send(&input, [named("in")]).await;
    rig.subscribe(&output).await.close().await;
    let mut settings = rig.broker.settings("URL");
    settings.create = false;
    let strict = open(settings).unwrap();
    let subscription = strict.subscribe(&input).await.unwrap();
    let tag = take(&*subscription, 1).await[0].tag;
    let sends =
        [output.destination.clone(), Destination::queue("nowhere")].map(|to| (to, named("out")));
    let refusal = subscription.commit(vec![tag], sends.into()).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::NotFound);
    subscription.close().await;
    assert_eq!(rig.drain(&output).await, []);
    assert_eq!(take(&*rig.subscribe(&input).await, 1).await[0].delivery_count, 2);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn commits_can_answer_one_request_after_another() {
    let (rig, input) = (Rig::artemis().await, queue());
    rig.send(&input, (0..5).map(named)).await;
    let subscription = rig.subscribe(&input).await;
    for request in take(&*subscription, 5).await {
        let reply = spec(Destination::reply());
        let waiting = rig.subscribe(&reply).await;
        let sends =
            [reply.destination, Destination::reply()].map(|to| (to, request.message.clone()));
        subscription.commit(vec![request.tag], sends.into()).await.unwrap();
        assert_eq!(take(&*waiting, 1).await[0].message, request.message);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn no_fetch_is_empty_while_messages_wait() {
    let (rig, queue) = (Rig::artemis().await, queue());
    rig.send(&queue, (0..1500).map(named)).await;
    let subscription = rig.subscribe(&queue).await;
    for number in 0..1500 {
        let fetched = subscription.fetch(Credit { count: 1, ..PLENTY }).await.unwrap();
        assert_eq!(ids(fetched.iter().map(|received| &received.message)), [number.to_string()]);
    }
}
