//! Topics that exist, are missing, or change under a live connection.

use triggerd::{backoff, error::Reason};

use super::{
    native::{Record, produce},
    *,
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn an_existing_topic_and_group_are_used_as_they_are() {
    let rig = Rig::with(|settings| {
        settings.create = false;
        settings.url.set_query(Some("group=legacy-{queue}"));
    });
    let rig = rig.await;
    let group = format!("legacy-{}", rig.name);
    rig.native.create(&rig.name, 12, &[]).await;
    rig.native.fill(&rig.name, 12, 3).await;
    rig.native.commit(&group, &rig.name, 4, 2);
    let all = (0..12).flat_map(|p| (0..3).map(move |n| format!("{p}/{n}")));
    let waiting: Vec<_> = all.filter(|body| body != "4/0" && body != "4/1").collect();
    assert_eq!(rig.depth().await, 34);

    let (mut shown, mut token) = (Vec::new(), Some(String::new()));
    while let Some(from) = token {
        let credit = Credit { count: 11, ..PLENTY };
        let page = rig.provider.browse(&rig.queue, &from, credit).await.unwrap();
        shown.extend(page.messages.into_iter().map(|each| each.message.body));
        token = page.next;
    }
    assert_eq!(shown, waiting);

    let subscription = rig.subscribe().await;
    let taken = subscription.fetch(PLENTY).await.unwrap();
    let mut got = bodies(&taken);
    got.sort_by_key(|body| body.split_once('/').unwrap().0.parse::<u8>().unwrap());
    assert_eq!(got, waiting);
    settle(&subscription, &taken, Settlement::Acknowledge).await;
    assert_eq!((rig.native.committed(&group, &rig.name, 11), rig.depth().await), (3, 0));
    assert_eq!(rig.native.partitions(&rig.name), Some(12));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn with_creation_off_a_missing_or_deleted_topic_is_refused() {
    let rig = Rig::with(|settings| settings.create = false).await;
    let send = async |to: &Destination| rig.provider.send(to, vec![message(0)]).await;
    for to in [Destination::queue(&rig.name), Destination::topic(&rig.name)] {
        assert_eq!(send(&to).await.unwrap_err().reason(), Reason::NotFound);
        let refusal = rig.provider.subscribe(&backlog(to)).await.err().unwrap();
        assert_eq!(refusal.reason(), Reason::NotFound);
    }
    assert_eq!(rig.native.partitions(&rig.name), None);

    rig.native.create(&rig.name, 1, &[]).await;
    send(&rig.queue.destination).await.unwrap();
    rig.native.delete(&rig.name).await;
    assert_eq!(send(&rig.queue.destination).await.unwrap_err().reason(), Reason::NotFound);
    assert_eq!(rig.native.partitions(&rig.name), None);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_deleted_topic_ends_its_subscriptions_and_is_created_again() {
    let rig = Rig::new().await;
    let plain = rig.provider.subscribe(&backlog(Destination::topic(&rig.name))).await.unwrap();
    let subscriptions = [rig.subscribe().await, plain];
    rig.send((0..5).map(message)).await;
    for subscription in &subscriptions {
        settle(subscription, &take(subscription, 5).await, Settlement::Acknowledge).await;
    }
    rig.native.delete(&rig.name).await;
    for subscription in &subscriptions {
        assert!(soon(subscription.wait(0)).await.is_err());
    }
    let send = || rig.provider.send(&rig.queue.destination, vec![message("again")]);
    soon(backoff::persist(send, |_| {})).await.unwrap();
    assert_eq!(bodies(&rig.subscribe().await.fetch(PLENTY).await.unwrap()), ["again"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_topic_that_is_replaced_at_once_is_read_from_its_start() {
    let rig = Rig::new().await;
    rig.send((0..2).map(message)).await;
    let old = rig.subscribe().await;
    settle(&old, &take(&old, 2).await, Settlement::Acknowledge).await;
    rig.native.delete(&rig.name).await;
    rig.native.create(&rig.name, 1, &[]).await;
    rig.native.fill(&rig.name, 1, 4).await;
    assert!(soon(old.wait(1)).await.is_err());
    let send = || rig.provider.send(&rig.queue.destination, vec![message("own")]);
    soon(backoff::persist(send, |_| {})).await.unwrap();
    let taken = rig.subscribe().await.fetch(PLENTY).await.unwrap();
    assert_eq!(bodies(&taken), ["0/0", "0/1", "0/2", "0/3", "own"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_queue_goes_on_from_what_retention_has_left() {
    let rig = Rig::new().await;
    rig.send((0..5).map(message)).await;
    rig.native.commit(&rig.group(), &rig.name, 0, 1);
    rig.native.delete_below(&rig.name, 3).await;
    assert_eq!(rig.depth().await, 2);
    assert_eq!(bodies(&rig.subscribe().await.fetch(PLENTY).await.unwrap()), ["3", "4"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_plain_subscription_finds_a_new_partition() {
    let rig = Rig::new().await;
    let plain = rig.provider.subscribe(&backlog(Destination::topic(&rig.name))).await.unwrap();
    rig.native.widen(&rig.name, 2).await;
    produce(&rig.native.producer(&[]), Record::to(&rig.name).partition(1).payload(b"new")).await;
    assert_eq!(bodies(&take(&plain, 1).await), ["new"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker"]
async fn a_name_is_never_a_pattern() {
    let rig = Rig::new().await;
    rig.send([message("private")]).await;
    let pattern = backlog(Destination::queue(&format!("^{}.*", rig.name)));
    let subscription = rig.provider.subscribe(&pattern).await.unwrap();
    rig.provider.send(&pattern.destination, vec![message("own")]).await.unwrap();
    assert_eq!(bodies(&subscription.fetch(PLENTY).await.unwrap()), ["own"]);
}
