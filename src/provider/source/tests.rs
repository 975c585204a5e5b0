//! What the adapter does for every source, shown on a list of numbers.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{Item, Tap, flow::Flow};
use crate::{
    error::{Reason, Result},
    message::Message,
    provider::{Credit, Settlement, Subscription, Tag},
};

#[derive(Default)]
struct Origin {
    unread: BTreeSet<u8>,
    acknowledged: Vec<u8>,
    /// What was unsettled at the close.
    closed: Option<Vec<u8>>,
    broken: bool,
}

struct Numbers(Arc<Mutex<Origin>>);

#[async_trait]
impl Tap for Numbers {
    type Receipt = u8;

    async fn wait(&self) -> Result<()> {
        std::future::pending().await
    }

    async fn read(&self, credit: Credit) -> Result<Vec<Item<u8>>> {
        let mut origin = self.0.lock();
        let item = |receipt| Item { message: Message::default(), delivery_count: 1, receipt };
        Ok(std::iter::from_fn(|| origin.unread.pop_first()).take(credit.count).map(item).collect())
    }

    async fn acknowledge(&self, receipts: Vec<u8>) -> Result<()> {
        let mut origin = self.0.lock();
        if origin.broken {
            return Err(Reason::BrokerUnavailable.because("broken"));
        }
        origin.acknowledged.extend(receipts);
        Ok(())
    }

    fn is_exhausted(&self) -> bool {
        self.0.lock().unread.is_empty()
    }

    async fn close(&self, unsettled: Vec<Item<u8>>) {
        self.0.lock().closed = Some(unsettled.iter().map(|item| item.receipt).collect());
    }
}

/// Two subscriptions to the numbers below `count`.
fn open(count: u8) -> (Arc<Mutex<Origin>>, impl Subscription, impl Subscription) {
    let origin =
        Arc::new(Mutex::new(Origin { unread: (0..count).collect(), ..Default::default() }));
    let (flow, first) = Flow::start(Numbers(origin.clone()));
    (origin, first, flow.attach().unwrap())
}

/// Tags, with their delivery counts.
async fn fetch(from: &impl Subscription, count: usize) -> Vec<(Tag, u32)> {
    let fetched = from.fetch(Credit { count, bytes: usize::MAX }).await.unwrap();
    fetched.iter().map(|received| (received.tag, received.delivery_count)).collect()
}

#[tokio::test]
async fn what_is_given_back_comes_first_and_counts_only_its_deliveries() {
    let (_, one, other) = open(9);
    assert_eq!(fetch(&one, 3).await, [(0, 1), (1, 1), (2, 1)]);
    assert_eq!(fetch(&other, 1).await, [(3, 1)]);
    one.count_delivery(vec![1]).await.unwrap();
    one.settle(vec![2], Settlement::Return).await.unwrap();
    one.settle(vec![1], Settlement::Release).await.unwrap();
    assert_eq!(fetch(&other, 3).await, [(1, 2), (2, 1), (4, 1)]);
    one.close().await;
    assert!(one.settle(vec![0], Settlement::Acknowledge).await.is_err());
    assert_eq!(fetch(&other, 1).await, [(0, 1)]);
}

#[tokio::test]
async fn the_last_subscription_closes_the_tap_after_its_acknowledgements() {
    let (origin, one, other) = open(9);
    fetch(&one, 3).await;
    other.settle(vec![0], Settlement::Acknowledge).await.unwrap();
    other.close().await;
    assert_eq!(origin.lock().closed, None);
    drop(one.settle(vec![1], Settlement::Acknowledge));
    one.close().await;
    let origin = origin.lock();
    assert_eq!((&origin.acknowledged, &origin.closed), (&vec![1], &Some(vec![0, 2])));
}

#[tokio::test]
async fn a_run_finishes_only_when_all_is_acknowledged() {
    let (_, one, other) = open(2);
    fetch(&one, 5).await;
    one.settle(vec![0], Settlement::Acknowledge).await.unwrap();
    assert_eq!(fetch(&other, 5).await, []);
    assert!(other.wait(1).now_or_never().is_none());
    one.settle(vec![1], Settlement::Acknowledge).await.unwrap();
    assert_eq!(other.wait(0).await.unwrap_err().reason(), Reason::Finished);
    let fetched = one.fetch(Credit { count: 1, bytes: 1 }).await;
    assert_eq!(fetched.unwrap_err().reason(), Reason::Finished);
}

#[tokio::test]
async fn a_failed_acknowledgement_ends_every_subscription() {
    let (origin, one, other) = open(1);
    fetch(&one, 1).await;
    origin.lock().broken = true;
    assert!(one.settle(vec![0], Settlement::Acknowledge).await.is_err());
    assert_eq!(other.wait(1).await.unwrap_err().reason(), Reason::BrokerUnavailable);
}
