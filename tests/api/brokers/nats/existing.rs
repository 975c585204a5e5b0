//! Streams and consumers that others made.

use serde_json::{Value, json};
use triggerd::{
    error::Reason,
    message::{Destination, random_token},
    provider::{Backlog, Settlement},
};

use super::rig::*;

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_stream_of_any_retention_holds_several_queues_and_stays_as_it_is() {
    let rig = Rig::with(|settings| settings.create = false).await;
    for retention in ["limits", "interest", "workqueue"] {
        let base = random_token();
        let name =
            rig.stream(json!({"subjects": [format!("{base}.>")], "retention": retention})).await;
        let config =
            async || rig.api(&format!("STREAM.INFO.{name}"), Value::Null).await["config"].take();
        let before = config().await;
        let [one, other] = ["one", "other"].map(|end| backlog(&format!("{base}.{end}"), None));
        for (number, to) in [&one, &other, &one].into_iter().enumerate() {
            rig.send(to, [number]).await;
        }
        let depth = async || rig.provider.depth(&one.destination).await.unwrap().unwrap().messages;
        assert_eq!(depth().await, 2, "{retention}");
        let taker = rig.subscribe(&one).await;
        let taken = take(&taker, 2).await;
        assert_eq!(numbers(&taken), [0, 2]);
        settle(&taker, &taken[..1], Settlement::Acknowledge).await;
        assert_eq!(depth().await, 1, "{retention}");
        assert_eq!(rig.provider.browse(&one, "", PLENTY).await.unwrap().messages.len(), 1);
        assert_eq!(available(&rig.subscribe(&other).await).await, [1]);
        assert_eq!(config().await, before);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn topics_in_one_stream_keep_their_durable_subscriptions_apart() {
    let (rig, base) = (Rig::new().await, random_token());
    rig.stream(json!({"subjects": [format!("{base}.*")]})).await;
    let [one, other] =
        ["a", "b"].map(|end| backlog(&format!("topic://{base}.{end}"), Some("x.y:z")));
    rig.send(&one, [0]).await;
    let takers = [rig.subscribe(&one).await, rig.subscribe(&other).await];
    rig.send(&one, [1]).await;
    rig.send(&other, [2]).await;
    assert_eq!([available(&takers[0]).await, available(&takers[1]).await], [[1], [2]]);
    let depth = rig.provider.depth(&one.destination).await.unwrap().unwrap();
    assert_eq!(depth.durable, [("x.y:z".to_owned(), 1)]);
    assert_eq!(rig.provider.browse(&one, "", PLENTY).await.unwrap().messages.len(), 1);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_native_consumer_is_shared_within_its_limits() {
    let rig = Rig::new().await;
    for (retention, scheme, durable) in
        [("workqueue", "queue", None), ("limits", "topic", Some("own"))]
    {
        let name = rig.stream(json!({"retention": retention})).await;
        let limits = json!({"ack_policy": "explicit", "max_ack_pending": 5, "max_batch": 2, "max_bytes": 50});
        rig.consumer(&name, "own", limits).await;
        let shared = backlog(&format!("{scheme}://{name}"), durable);
        rig.send(&shared, 0..8).await;
        let taker = rig.subscribe(&shared).await;
        let taken = take(&taker, 5).await;
        assert_eq!(available(&taker).await, [0; 0]);
        let acknowledge = settle(&taker, &taken, Settlement::Acknowledge);
        assert_eq!(numbers(&tokio::join!(take(&taker, 3), acknowledge).0), [5, 6, 7]);
        assert_eq!(rig.api(&format!("CONSUMER.NAMES.{name}"), Value::Null).await["total"], 1);
    }
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn what_would_lose_messages_is_refused_with_the_reason() {
    let rig = Rig::new().await;
    let refused = async |backlog: Backlog, reason: &str| {
        let refusal = rig.refusal(&backlog).await;
        assert_eq!(refusal.reason(), Reason::Unsupported);
        assert!(refusal.to_string().contains(reason), "{refusal}");
    };
    for (config, reason) in [
        (json!({"ack_policy": "explicit", "max_deliver": 5}), "max_deliver"),
        (json!({"ack_policy": "explicit", "headers_only": true}), "headers_only"),
        (json!({"ack_policy": "explicit", "deliver_subject": "pushed"}), "pull"),
        (json!({"ack_policy": "all"}), "ack_policy"),
    ] {
        let name = rig.stream(json!({})).await;
        rig.consumer(&name, "own", config).await;
        refused(backlog(&format!("topic://{name}"), Some("own")), reason).await;
    }
    let base = random_token();
    let name =
        rig.stream(json!({"subjects": [format!("{base}.*")], "retention": "workqueue"})).await;
    rig.consumer(&name, "wide", json!({"ack_policy": "explicit"})).await;
    refused(backlog(&format!("{base}.a"), None), "along with others").await;
    refused(backlog(&format!("topic://{base}.a"), None), "is a work queue").await;
    let name = rig.stream(json!({"subject_transform": {"src": ">", "dest": "moved.>"}})).await;
    refused(backlog(&name, None), "subject_transform").await;
    let silent = backlog(&rig.stream(json!({"no_ack": true})).await, None);
    let refusal = rig.try_send(&silent, vec![message(0)]).await.unwrap_err();
    assert!(refusal.to_string().contains("no_ack"), "{refusal}");
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_full_stream_refuses_each_message_that_it_does_not_store() {
    let rig = Rig::new().await;
    let queue = backlog(&rig.stream(json!({"max_msgs": 2, "discard": "new"})).await, None);
    let refusal = rig.try_send(&queue, (0..3).map(message).collect()).await.unwrap_err();
    assert_eq!(refusal.items(), [Ok(()), Ok(()), Err(Reason::TooMany)]);
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn with_creation_off_a_missing_stream_is_an_error() {
    let rig = Rig::with(|settings| settings.create = false).await;
    for missing in [queue(), backlog(&format!("topic://{}", random_token()), None)] {
        let refusal = rig.try_send(&missing, vec![message(0)]).await.unwrap_err();
        assert_eq!([refusal.reason(), rig.refusal(&missing).await.reason()], [Reason::NotFound; 2]);
        assert!(rig.jetstream.stream_by_subject(missing.destination.name()).await.is_err());
    }
    rig.send(&Backlog { destination: Destination::reply(), ..queue() }, [0]).await;
}
