//! Offsets, rebalances and redelivery.

use triggerd::error::Reason;

use super::*;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn no_commit_passes_a_failing_message_and_its_old_owner_stops_retrying() {
    let rig = Rig::new().await;
    rig.native.create(&rig.name, 2, &[]).await;
    rig.native.fill(&rig.name, 2, 10).await;
    let committed = || [0, 1].map(|p| rig.native.committed(&rig.group(), &rig.name, p));
    let old = rig.subscribe().await;
    let (mut failing, done): (Vec<_>, Vec<_>) =
        take(&old, 20).await.into_iter().partition(|each| each.message.body.ends_with(b"/5"));
    settle(&old, &done, Settlement::Acknowledge).await;
    for count in 2..5 {
        settle(&old, &failing, Settlement::Release).await;
        failing = take(&old, 2).await;
        assert!(failing.iter().all(|each| each.delivery_count == count));
    }
    assert_eq!(committed(), [5, 5]);

    let rival = rig.rival();
    let joiner = rival.subscribe(&rig.queue).await.unwrap();
    let moved = take(&joiner, 1).await;
    assert!(soon(old.wait(0)).await.is_err());
    let stale = old.settle(failing.iter().map(|each| each.tag).collect(), Settlement::Acknowledge);
    assert!(stale.await.is_err());
    let heir = rig.subscribe().await;
    let kept = heir.fetch(PLENTY).await.unwrap();
    let mut both = [bodies(&moved), bodies(&kept)].concat();
    both.sort();
    assert_eq!(both, ["0/5", "1/5"]);
    assert!(joiner.fetch(PLENTY).await.unwrap().is_empty());
    assert_eq!((committed(), moved[0].delivery_count), ([5, 5], 0));

    settle(&joiner, &moved, Settlement::Acknowledge).await;
    settle(&heir, &kept, Settlement::Acknowledge).await;
    assert_eq!(committed(), [10, 10]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_standby_disturbs_nobody_claims_no_purge_and_takes_over() {
    let rig = Rig::new().await;
    rig.send((0..3).map(message)).await;
    let owner = rig.subscribe().await;
    let held = take(&owner, 1).await;

    let rival = rig.rival();
    let standby = rival.subscribe(&rig.queue).await.unwrap();
    assert!(standby.fetch(PLENTY).await.unwrap().is_empty());
    let refusal = rival.purge(&rig.queue).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::WrongState, "{refusal}");
    assert_eq!(rival.browse(&rig.queue, "", PLENTY).await.unwrap().messages.len(), 3);

    settle(&owner, &held, Settlement::Acknowledge).await;
    owner.close().await;
    assert_eq!(bodies(&take(&standby, 2).await), ["1", "2"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_durable_subscription_that_another_process_reads_is_not_removed() {
    let rig = Rig::new().await;
    let topic = Destination::topic(&rig.name);
    let durable = Backlog { durable: Some("shöp:1".into()), ..backlog(topic.clone()) };
    rig.send([message("before")]).await;
    let subscription = rig.provider.subscribe(&durable).await.unwrap();
    assert_eq!(rig.native.committed(&format!("triggerd:{}:shöp:1", rig.name), &rig.name, 0), 1);
    assert!(subscription.fetch(PLENTY).await.unwrap().is_empty());
    let rival = rig.rival();
    assert_eq!(rival.unsubscribe(&topic, "shöp:1").await.unwrap_err().reason(), Reason::WrongState);
    subscription.close().await;
    rival.unsubscribe(&topic, "shöp:1").await.unwrap();
    assert_eq!(rival.backlog_depth(&durable).await.unwrap(), None);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_backlog_larger_than_any_buffer_is_paused_held_and_given_back_in_order() {
    const COUNT: usize = 300;
    let rig = Rig::new().await;
    let large = |n: usize| Message { id: n.to_string(), ..message("x".repeat(100_000)) };
    rig.send((0..COUNT).map(large)).await;
    let numbers = |taken: &[Received]| -> Vec<usize> {
        taken.iter().map(|each| each.message.id.parse().unwrap()).collect()
    };
    let subscription = rig.subscribe().await;
    let mut taken = take(&subscription, 1).await;
    // Long enough for the partition to be paused.
    sleep(Duration::from_secs(2)).await;
    taken.extend(take(&subscription, COUNT - 1).await);
    assert_eq!(numbers(&taken), Vec::from_iter(0..COUNT));

    settle(&subscription, taken.iter().step_by(2), Settlement::Acknowledge).await;
    settle(&subscription, taken[1..COUNT - 1].iter().step_by(2), Settlement::Return).await;
    let again = take(&subscription, COUNT / 2 - 1).await;
    assert_eq!(numbers(&again), Vec::from_iter((1..COUNT - 1).step_by(2)));
    assert!(subscription.fetch(PLENTY).await.unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn acknowledgements_that_overflow_a_commit_are_repeated_and_nothing_is_lost() {
    let rig = Rig::new().await;
    rig.send((0..4000).map(message)).await;
    let subscription = rig.subscribe().await;
    let taken = take(&subscription, 4000).await;
    settle(&subscription, taken[1..].iter().step_by(2), Settlement::Acknowledge).await;
    subscription.close().await;
    let left = rig.depth().await as usize;
    assert!((2001..3100).contains(&left), "{left}");
    let again = bodies(&take(&rig.subscribe().await, left).await);
    assert!((0..4000).step_by(2).all(|n| again.contains(&n.to_string())));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_durable_subscription_without_offsets_says_that_it_skips_messages() {
    use crate::harness::{Server, trigger};

    let rig = Rig::new().await;
    rig.send([message("skipped")]).await;
    let config = format!("connections: {{default: {}}}", rig.broker.connection());
    let (server, topic) = (Server::with_config(&config).await, format!("topic://{}", rig.name));
    server.create_trigger(trigger("t", &[&topic], "s")).await.unwrap();
    let _worker = server.worker(&["s"], 0).await;
    let warns = |line: &str| line.contains("offsets.retention") && line.contains(&rig.name);
    until(async || server.log().lines().any(warns)).await;
}
