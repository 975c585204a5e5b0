//! Losing a broker that is on a network.

use std::{collections::BTreeSet, time::Duration};

use super::{PLENTY, Rig, Taker, message, numbers, queue, soon, tags};
use crate::{
    backoff,
    error::Reason,
    provider::{Backlog, Settlement},
};

pub async fn a_cut_connection_ends_subscriptions_and_loses_nothing(rig: &mut Rig) {
    if !rig.can().shared {
        return;
    }
    let queue = rig.queue_of(4).await;
    let taker = rig.subscribe(&queue).await;
    let taken = taker.expect(0..3).await;
    taker.acknowledge([&taken[1]]).await;
    rig.harness.cut().await;
    assert!(soon(taker.0.wait(0)).await.is_err());
    let heir = resubscribe(rig, &queue).await;
    let again = heir.take(3).await;
    assert_eq!(BTreeSet::from_iter(numbers(&again)), [0, 2, 3].into());
    assert!(soon(taker.0.settle(tags(&again), Settlement::Acknowledge)).await.is_err());
    heir.0.close().await;
    rig.expect_left(&queue, [0, 2, 3]).await;
}

pub async fn sends_across_cuts_are_confirmed_only_if_stored(rig: &mut Rig) {
    if !rig.can().shared {
        return;
    }
    let queue = rig.queue_of(1).await;
    let (mut confirmed, mut refused) = (BTreeSet::from([0]), BTreeSet::new());
    for round in 0..3 {
        let first = 1 + 1000 * round;
        let send = |n| (n, rig.provider.send(&queue.destination, vec![message(n)]));
        let mut sends: Vec<_> = (first..first + 200).map(send).collect();
        tokio::time::sleep(Duration::from_millis(5 * round as u64)).await;
        rig.harness.cut().await;
        sends.extend((first + 200..first + 400).map(send));
        for (number, sent) in sends {
            match soon(sent).await.map_err(|error| error.reason()) {
                Ok(()) => drop(confirmed.insert(number)),
                Err(Reason::OutcomeUnknown) => {}
                Err(Reason::BrokerUnavailable) => drop(refused.insert(number)),
                Err(other) => panic!("a cut was reported as {other:?}"),
            }
        }
        send_when_back(rig, &queue, first + 999).await;
        confirmed.insert(first + 999);
    }
    let (taker, mut stored) = (resubscribe(rig, &queue).await, BTreeSet::new());
    while let fetched = soon(taker.0.fetch(PLENTY)).await.expect("fetch")
        && !fetched.is_empty()
    {
        stored.extend(numbers(&fetched));
        taker.acknowledge(&fetched).await;
    }
    assert!(confirmed.is_subset(&stored), "lost: {:?}", &confirmed - &stored);
    assert!(refused.is_disjoint(&stored), "refused but stored: {:?}", &refused & &stored);
}

pub async fn the_provider_outlives_a_restart_of_its_broker(rig: &mut Rig) {
    if !rig.can().shared {
        return;
    }
    let queue = queue();
    let taker = rig.subscribe(&queue).await;
    rig.send(&queue, [message(0)]).await;
    rig.harness.restart().await;
    assert!(soon(taker.0.wait(0)).await.is_err());
    send_when_back(rig, &queue, 1).await;
    rig.provider.health().expect("health");
    let taken = resubscribe(rig, &queue).await.take(2).await;
    assert_eq!(BTreeSet::from_iter(numbers(&taken)), [0, 1].into());
}

async fn resubscribe(rig: &mut Rig, to: &Backlog) -> Taker {
    let provider = &rig.provider;
    Taker(soon(backoff::persist(|| provider.subscribe(to), |_| {})).await.expect("subscribe"))
}

async fn send_when_back(rig: &mut Rig, to: &Backlog, number: usize) {
    let provider = &rig.provider;
    let send = || provider.send(&to.destination, vec![message(number)]);
    soon(backoff::persist(send, |_| {})).await.expect("send");
}
