//! Destinations that exist, are missing, go away or have odd names.

use serde_json::json;
use triggerd::{
    error::Reason,
    message::{Destination, Message, random_token, time},
};

use super::rig::*;
use crate::harness::{eventually, with_text};

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn existing_queues_and_subscriptions_are_used_as_they_are() {
    let mut rig = Rig::with(|settings| settings.create = false).await;
    let (queue, topic, shared) = (queue(), topic(), random_token());
    let filter = "colour = 'red'";
    for (name, of, routing) in
        [(&random_token(), &queue, "ANYCAST"), (&shared, &topic, "MULTICAST")]
    {
        let address = of.destination.name();
        let made = json!({"name": name, "address": address, "routing-type": routing, "filter-string": filter});
        rig.native.create_queue(made).await;
    }
    let shared = durable(&topic, &shared);
    let refusal = rig.provider.subscribe(&selecting(&shared, "size > 1")).await.err().unwrap();
    assert_eq!((refusal.reason(), refusal.field()), (Reason::Unsupported, Some("selector")));
    for existing in [&queue, &shared] {
        for _ in 0..2 {
            rig.send(existing, [named("plain"), with_text(named("red"), "colour", "red")]).await;
            assert_eq!(ids(&rig.drain(existing).await), ["red"]);
        }
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn with_creation_off_a_missing_destination_is_an_error_and_stays_missing() {
    let mut rig = Rig::with(|settings| settings.create = false).await;
    for missing in [queue(), topic(), durable(&topic(), "d")] {
        let refusal = rig.try_send(&missing, [named("m")]).await.unwrap_err();
        assert_eq!(refusal.reason(), Reason::NotFound);
        assert_eq!(
            rig.provider.subscribe(&missing).await.err().unwrap().reason(),
            Reason::NotFound
        );
        assert!(!rig.native.has_address(name(&missing)).await);
    }
    let reply = spec(Destination::reply());
    let waiting = rig.subscribe(&reply).await;
    rig.send(&reply, [named("answer")]).await;
    assert_eq!(take(&*waiting, 1).await[0].message.id, "answer");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_queue_deleted_under_live_links_is_reported_and_made_again() {
    let (mut rig, queue) = (Rig::artemis().await, queue());
    rig.native
        .configure(&queue, json!({"autoCreateQueues": false, "autoCreateAddresses": false}))
        .await;
    let subscription = rig.subscribe(&queue).await;
    rig.send(&queue, [named("first")]).await;
    rig.native.manage("destroyQueue", json!([name(&queue), true, false])).await;
    assert!(subscription.wait(0).await.unwrap_err().reason().is_transient());
    // Whether or not it is made again in time, the sender must not confirm into the void.
    if let Err(refusal) = rig.try_send(&queue, [named("second")]).await {
        assert!(refusal.reason().is_transient(), "{refusal}");
        rig.send(&queue, [named("second")]).await;
    }
    assert_eq!(ids(&rig.drain(&queue).await), ["second"]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn names_reach_no_other_destination() {
    let (rig, base) = (Rig::artemis().await, random_token());
    let endings = ["a", "*", "#", "a::b", "a?x=1", "a:", "shop:orders", "größe"];
    let mut names = endings.map(|ending| format!("{base}.{ending}")).to_vec();
    names.push("activemq.management".into());
    let queues = names.iter().map(|name| spec(Destination::queue(name)));
    let topics = names.iter().map(|name| durable(&spec(Destination::topic(name)), ":a::b"));
    let all: Vec<_> = queues.chain(topics).collect();
    for one in &all {
        rig.subscribe(one).await.close().await;
    }
    for one in &all {
        rig.send(one, [named(&one.destination)]).await;
    }
    for one in &all {
        assert_eq!(ids(&rig.drain(one).await), [one.destination.as_str()]);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn an_address_that_would_lose_messages_is_refused() {
    let mut rig = Rig::artemis().await;
    for settings in [json!({"maxDeliveryAttempts": 1}), json!({"deadLetterAddress": ""})] {
        let strict = queue();
        rig.native.configure(&strict, settings).await;
        let refusal = rig.provider.subscribe(&strict).await.err().unwrap();
        assert!(refusal.to_string().contains("max-delivery-attempts"), "{refusal}");
    }
    let leaky = queue();
    rig.native.configure(&leaky, json!({"addressFullMessagePolicy": "DROP"})).await;
    let refusal = rig.try_send(&leaky, [named("m")]).await.unwrap_err();
    assert!(refusal.to_string().contains("address-full-policy"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_full_address_refuses_each_message_that_it_does_not_keep() {
    let (mut rig, queue) = (Rig::artemis().await, queue());
    rig.native
        .configure(&queue, json!({"addressFullMessagePolicy": "FAIL", "maxSizeMessages": 5}))
        .await;
    let refusal = rig.try_send(&queue, (0..20).map(named)).await.unwrap_err();
    assert!(refusal.reason().is_transient(), "{refusal}");
    let confirmed = refusal.items().iter().enumerate().filter(|(_, result)| result.is_ok());
    let confirmed: Vec<_> = confirmed.map(|(number, _)| number.to_string()).collect();
    assert!(!confirmed.is_empty());
    assert_eq!(ids(&rig.drain(&queue).await), confirmed);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_purge_leaves_a_subscriptions_selector_alone_and_a_subscriber_can_remove_it() {
    let (rig, all) = (Rig::artemis().await, durable(&topic(), "picky"));
    let picky = selecting(&all, "JMSMessageID <> 'x'");
    rig.subscribe(&picky).await.close().await;
    rig.send(&all, ["a", "b"].map(named)).await;
    assert_eq!(rig.provider.purge(&selecting(&all, "JMSMessageID = 'a'")).await.unwrap(), 1);
    rig.send(&all, ["c", "x"].map(named)).await;
    assert_eq!(ids(&rig.drain(&all).await), ["b", "c"]);
    rig.send(&all, [named("x")]).await;
    assert_eq!(ids(&rig.drain(&all).await), ["x"]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn the_broker_moves_an_expired_message_to_its_expiry_address() {
    let (rig, queue) = (Rig::artemis().await, queue());
    let mut stale = named(random_token());
    stale.expire_time = Some(time::timestamp(1000));
    rig.send(&queue, [stale.clone(), named("fresh")]).await;
    assert_eq!(ids(&rig.drain(&queue).await), ["fresh"]);
    let expired = spec(Destination::queue("ExpiryQueue"));
    let expired = selecting(&expired, &format!("JMSMessageID = '{}'", stale.id));
    assert_eq!(eventually(async || rig.drain(&expired).await.pop()).await.body, stale.body);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_new_selector_waits_for_the_old_ones_readers_and_keeps_what_only_that_selected() {
    let (mut rig, all) = (Rig::artemis().await, durable(&topic(), "picky"));
    let [old, new] =
        ["old", "new"].map(|id| selecting(&all, &format!("JMSMessageID LIKE '{id}%'")));
    let reader = rig.subscribe(&old).await;
    let due = Some(time::timestamp(time::now_millis() + 3_600_000));
    let later = Message { delivery_time: due, ..named("old later") };
    rig.send(&all, [named("old 1"), named("new 1"), named("old 2"), later]).await;
    take(&*reader, 1).await;
    assert!(rig.provider.subscribe(&new).await.err().unwrap().reason().is_transient());
    rig.send(&all, ["old 3", "new 2"].map(named)).await;
    reader.close().await;
    let depth = rig.provider.depth(&all.destination).await.unwrap().unwrap();
    assert_eq!(depth.durable, [("picky".to_owned(), 4)]);
    assert_eq!(rig.drain(&new).await, ["old 2", "new 2", "old 1"].map(named));
    rig.subscribe(&old).await.close().await;
    rig.provider.unsubscribe(&all.destination, "picky").await.unwrap();
    let left = rig.native.manage("getQueueNames", json!([])).await;
    assert!(!left.to_string().contains(name(&all)));
}
