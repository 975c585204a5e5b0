//! Cuts, deletions, leases and backlogs.

use serde_json::{Value, json};
use tokio::time::sleep;
use triggerd::{
    error::Reason,
    message::{Message, random_token},
    provider::{Credit, Settlement},
};

use super::{super::broker::LEASE, rig::*};

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn after_cuts_held_messages_come_first_and_nothing_is_left_open() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..6).await;
    for round in 1..=3 {
        let taker = rig.subscribe(&queue).await;
        let taken = take(&taker, 4).await;
        assert_eq!((numbers(&taken), taken[0].delivery_count), (vec![0, 1, 2, 3], round));
        settle(&taker, &taken[2..3], Settlement::Release).await;
        rig.relay.cut().await;
        assert!(soon(taker.wait(0)).await.is_err());
    }
    assert_eq!(available(&rig.subscribe(&queue).await).await, [0, 1, 2, 3, 4, 5]);
    assert_eq!(rig.relay.open_connections().await, 1);
    rig.provider.close().await;
    until(async || rig.relay.open_connections().await == 0).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_new_subscription_takes_nothing_from_a_live_holder() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..3).await;
    let holder = rig.subscribe(&queue).await;
    take(&holder, 2).await;
    let rival = rig.rival();
    assert_eq!(available(&rival.subscribe(&queue).await.unwrap()).await, [2]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn leases_are_renewed_at_the_consumers_pace_until_their_holder_is_gone() {
    let rig = Rig::new().await;
    let name = rig.stream(json!({"retention": "workqueue"})).await;
    let config = json!({"ack_policy": "explicit", "ack_wait": LEASE.as_nanos() as u64});
    rig.consumer(&name, "own", config).await;
    let (queue, rival) = (backlog(&name, None), rig.rival());
    rig.send(&queue, [0]).await;
    let holder = rig.subscribe(&queue).await;
    take(&holder, 1).await;
    let heir = rival.subscribe(&queue).await.unwrap();
    sleep(2 * LEASE).await;
    assert_eq!(available(&heir).await, [0; 0]);
    rig.relay.cut().await;
    assert_eq!(take(&heir, 1).await[0].delivery_count, 2);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_holder_whose_lease_ran_out_takes_nothing_from_the_new_one() {
    let (rig, queue) = (Rig::with(|_| {}).await, queue());
    rig.send(&queue, [0]).await;
    let stale = rig.subscribe(&queue).await;
    let taken = take(&stale, 1).await;
    let (elsewhere, direct) = (tokio::runtime::Runtime::new().unwrap(), rig.broker.settings("URL"));
    let (answer, answered) = std::sync::mpsc::channel();
    elsewhere.spawn(async move {
        let rival = open(direct).unwrap();
        let heir = rival.subscribe(&queue).await.unwrap();
        take(&heir, 1).await;
        drop(answer.send((rival, heir)));
    });
    // The relay runs on this test's one thread, so it carries no renewal meanwhile.
    let (_rival, heir) = answered.recv().unwrap();
    settle(&stale, &taken, Settlement::Release).await;
    let stolen = available(&stale).await;
    heir.close().await;
    elsewhere.shutdown_background();
    assert_eq!(stolen, [0; 0]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_deleted_stream_is_reported_and_made_again() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, [0]).await;
    let (holding, waiting) = (rig.subscribe(&queue).await, rig.subscribe(&queue).await);
    take(&holding, 1).await;
    let delete = async { rig.jetstream.delete_stream(rig.stream_of(&queue).await).await.unwrap() };
    let (idle, woken, _) =
        soon(async { tokio::join!(holding.wait(0), waiting.wait(1), delete) }).await;
    assert!(idle.is_err() && woken.is_err());
    let refusal = rig.try_send(&queue, vec![message(1)]).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::BrokerUnavailable);
    rig.send(&queue, [2]).await;
    assert_eq!(available(&rig.subscribe(&queue).await).await, [2]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_plain_subscriptions_consumer_lasts_as_long_as_it_does() {
    let rig = Rig::with(|_| {}).await;
    let topic = backlog(&format!("topic://{}", random_token()), None);
    let (closed, resting) = (rig.subscribe(&topic).await, rig.subscribe(&topic).await);
    let path = format!("CONSUMER.NAMES.{}", rig.stream_of(&topic).await);
    closed.close().await;
    assert_eq!(rig.api(&path, Value::Null).await["total"], 1);
    sleep(3 * LEASE).await;
    rig.send(&topic, [0]).await;
    assert_eq!(available(&resting).await, [0]);
    rig.relay.cut().await;
    until(async || rig.api(&path, Value::Null).await["total"] == 0).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn thousands_are_held_and_keep_their_order_however_they_are_given_back() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..3000).await;
    let taker = rig.subscribe(&queue).await;
    for part in take(&taker, 2500).await.chunks(700).rev() {
        settle(&taker, part, Settlement::Release).await;
    }
    let first = take(&taker, 1).await;
    settle(&taker, &first, Settlement::Release).await;
    assert_eq!(numbers(&take(&taker, 3000).await), Vec::from_iter(0..3000));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_pull_stops_at_its_bytes_when_messages_grow() {
    let (rig, queue) = (Rig::new().await, queue());
    rig.send(&queue, 0..100).await;
    let taker = rig.subscribe(&queue).await;
    settle(&taker, &take(&taker, 100).await, Settlement::Acknowledge).await;
    let large = Message { body: vec![0; 500 << 10].into(), ..message(0) };
    rig.try_send(&queue, vec![large; 30]).await.unwrap();
    assert_eq!(taker.fetch(Credit { bytes: 1 << 20, ..PLENTY }).await.unwrap().len(), 3);
    let list =
        rig.api(&format!("CONSUMER.LIST.{}", rig.stream_of(&queue).await), Value::Null).await;
    assert_eq!(list["consumers"][0]["delivered"]["stream_seq"], 104);
}
