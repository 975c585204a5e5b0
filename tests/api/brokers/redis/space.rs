//! What is removed from the streams that triggerd made, and when.

use super::*;

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_queue_frees_what_is_acknowledged_behind_an_old_message() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", 0..2500).await.unwrap();
    let taker = Taker::new(&rig.provider, &spec("jobs")).await;
    let taken = taker.take(2400).await;
    taker.settle(&taken[1..], Settlement::Acknowledge).await;
    assert_eq!((rig.length("jobs").await, depth(&rig.provider, "jobs").await), (101, 101));
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_queue_keeps_what_a_native_group_has_not_acknowledged() {
    let rig = Rig::new().await;
    send(&rig.provider, "jobs", 0..3).await.unwrap();
    rig.run("XGROUP CREATE jobs audit 0").await;
    let taker = Taker::new(&rig.provider, &spec("jobs")).await;
    taker.settle(&taker.take(3).await, Settlement::Acknowledge).await;
    assert_eq!((rig.length("jobs").await, depth(&rig.provider, "jobs").await), (3, 0));
    rig.run("XREADGROUP GROUP audit native COUNT 1 NOACK STREAMS jobs >").await;
    rig.run("XREADGROUP GROUP audit native STREAMS jobs >").await;
    until(async || rig.length("jobs").await == 2).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_topic_keeps_what_its_slowest_durable_subscription_needs() {
    let rig = Rig::new().await;
    let fast = Taker::new(&rig.provider, &durable("topic://news", "fast")).await;
    let slow = Taker::new(&rig.provider, &durable("topic://news", "slow")).await;
    send(&rig.provider, "topic://news", 0..30).await.unwrap();
    fast.settle(&fast.take(30).await, Settlement::Acknowledge).await;
    assert_eq!(rig.length("news").await, 30);
    slow.settle(&slow.take(20).await[..9], Settlement::Acknowledge).await;
    assert_eq!((rig.length("news").await, depth(&rig.provider, "topic://news").await), (21, 21));
    rig.provider.unsubscribe(&Destination::topic("news"), "slow").await.unwrap();
    assert_eq!(rig.length("news").await, 0);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_topic_without_subscriptions_is_emptied_while_sends_go_on() {
    let rig = Rig::new().await;
    until(async || {
        send(&rig.provider, "topic://news", [0]).await.unwrap();
        rig.length("news").await == 0
    })
    .await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_send_to_a_queue_is_kept_in_a_stream_that_began_as_a_topic() {
    let rig = Rig::new().await;
    Taker::new(&rig.provider, &spec("topic://both")).await.0.close().await;
    let sender = rig.open(|_| {});
    send(&sender, "both", [0]).await.unwrap();
    sender.close().await;
    assert_eq!(numbers(&Taker::new(&rig.provider, &spec("both")).await.fetch().await), [0]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_plain_subscription_holds_its_entries_by_a_key_that_expires() {
    let rig = Rig::new().await;
    let taker = Taker::new(&rig.provider, &spec("topic://news")).await;
    let sender = rig.open(|_| {});
    send(&sender, "topic://news", 0..5).await.unwrap();
    sender.close().await;
    assert_eq!(rig.names("GROUPS news").await, ["triggerd/topic"]);
    assert!(rig.ask::<i64>("PTTL triggerd://bookmarks/news").await > 0);
    let taken = taker.fetch().await;
    assert_eq!(numbers(&taken), [0, 1, 2, 3, 4]);

    // A crashed reader's bookmark, whose time has passed.
    let mut lapsed = cmd("HSET");
    lapsed.arg("triggerd://bookmarks/news").arg("triggerd/dead").arg("0-1 1000");
    lapsed.exec_async(&mut rig.native.clone()).await.unwrap();
    taker.settle(&taken[..2], Settlement::Acknowledge).await;
    until(async || rig.length("news").await == 3).await;
    taker.0.close().await;
    assert_eq!(rig.length("news").await, 0);
    assert_eq!(rig.ask::<Vec<String>>("KEYS *").await, ["news"]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_plain_subscription_that_lost_its_bookmark_ends() {
    let rig = Rig::new().await;
    let taker = Taker::new(&rig.provider, &spec("topic://news")).await;
    rig.run("DEL triggerd://bookmarks/news").await;
    assert!(soon(taker.0.wait(0)).await.unwrap_err().to_string().contains("is gone"));
}
