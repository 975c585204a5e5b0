//! The embedded broker stands in for a shared one.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use tempfile::TempDir;

use super::*;
use crate::{
    body::{DEFAULT_GRACE, Sharing, objects::Memory},
    budget::Budget,
    message::time,
    provider::{Received, Settlement, embedded::Embedded},
    selector::Selector,
};

const ALL: Credit = Credit { count: 100, bytes: 1 << 30 };

struct Rig {
    store: Arc<Memory>,
    connection: Connection,
    broker: Arc<dyn Provider>,
    _dir: TempDir,
}

impl Rig {
    fn new(body_retention: Option<Duration>) -> Self {
        let (dir, store) = (TempDir::new().unwrap(), Memory::new());
        let broker: Arc<dyn Provider> = Arc::new(Embedded::open(dir.path()).unwrap());
        let sharing = Sharing { server: "only".into(), grace: DEFAULT_GRACE };
        let bodies = Some(Bodies::shared(store.clone(), sharing, Vec::new(), Budget::default()));
        let plain = Connection { bodies, body_retention, ..Connection::new("c", broker.clone()) };
        Self { store, connection: plain.escorted(), broker, _dir: dir }
    }

    async fn stored(&self, id: &str) -> Message {
        let (mut message, bodies) = (plain(id), self.connection.bodies.as_ref().unwrap());
        bodies.put("body".into()).await.unwrap().0.attach(&mut message);
        message
    }

    async fn send(&self, to: &str, message: &Message) -> Result<()> {
        self.connection.provider.send(&to.parse().unwrap(), vec![message.clone()]).await
    }

    async fn take(&self, from: &str) -> (Arc<dyn Subscription>, Vec<Received>) {
        let subscription = self.connection.subscribe(&backlog(from)).await.unwrap();
        let received = subscription.fetch(ALL).await.unwrap();
        (subscription, received)
    }

    fn copies(&self) -> usize {
        self.store.names("references/").iter().filter(|name| name.contains("/copy-")).count()
    }

    async fn await_copies(&self, count: usize) {
        let polling = async {
            while self.copies() != count {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), polling).await.expect("that many copies");
    }

    /// How many copies have a reference, once the work in the background is done.
    async fn close(&self) -> usize {
        self.connection.provider.close().await;
        self.copies()
    }
}

fn plain(id: &str) -> Message {
    Message { id: id.into(), ..Message::default() }
}

fn backlog(destination: &str) -> Backlog {
    Backlog { destination: destination.parse().unwrap(), durable: None, selector: None }
}

#[tokio::test]
async fn each_copy_has_a_reference_until_it_is_acknowledged_or_purged() {
    let rig = Rig::new(None);
    let message = rig.stored("m").await;
    for _ in 0..3 {
        rig.send("q", &message).await.unwrap();
    }
    let (subscription, received) = rig.take("q").await;
    rig.send("dead", &received[0].message).await.unwrap();
    assert_eq!(rig.copies(), 4);
    let settlements = [Settlement::Release, Settlement::Return, Settlement::Acknowledge];
    for (one, settlement) in received.iter().zip(settlements) {
        subscription.settle(vec![one.tag], settlement).await.unwrap();
    }
    rig.await_copies(3).await;
    assert_eq!(rig.connection.purge(&backlog("q")).await.unwrap(), 2);
    rig.await_copies(1).await;

    let (subscription, received) = rig.take("dead").await;
    subscription.close().await;
    subscription.settle(vec![received[0].tag], Settlement::Acknowledge).await.unwrap_err();
    assert_eq!(rig.close().await, 1);
}

#[tokio::test]
async fn a_purge_leaves_a_durable_subscription_its_selector() {
    let rig = Rig::new(None);
    let durable = Backlog { durable: Some("kept".into()), ..backlog("topic://t") };
    rig.connection.subscribe(&durable).await.unwrap().close().await;
    rig.send("topic://t", &plain("unwanted")).await.unwrap();
    let selector = Selector::parse("JMSMessageID = 'unwanted'").unwrap();
    assert_eq!(rig.connection.purge(&Backlog { selector, ..durable.clone() }).await.unwrap(), 1);
    rig.send("topic://t", &plain("later")).await.unwrap();
    assert_eq!(rig.broker.backlog_depth(&durable).await.unwrap(), Some(1));
}

#[tokio::test]
async fn a_purge_removes_delayed_messages() {
    let rig = Rig::new(None);
    let delivery_time = Some(time::timestamp(time::now_millis() + 3_600_000));
    rig.send("q", &Message { delivery_time, ..plain("delayed") }).await.unwrap();
    rig.send("q", &plain("ready")).await.unwrap();
    assert_eq!(rig.connection.purge(&backlog("q")).await.unwrap(), 2);
}

#[tokio::test]
async fn a_copy_that_is_delivered_again_gets_its_reference_back() {
    let rig = Rig::new(None);
    rig.send("q", &rig.stored("m").await).await.unwrap();
    rig.store.objects.lock().retain(|name, _| !name.contains("/copy-"));
    rig.take("q").await;
    rig.await_copies(1).await;
}

#[tokio::test]
async fn a_slow_store_keeps_the_order_and_holds_up_no_other_destination() {
    let rig = Rig::new(None);
    let messages = [plain("0"), rig.stored("1").await, plain("2"), rig.stored("3").await];
    rig.store.paused.send_replace(true);
    let queue = Destination::queue("q");
    let sends = messages.map(|message| rig.connection.provider.send(&queue, vec![message]));
    rig.send("other", &plain("x")).await.unwrap();
    assert_eq!(rig.broker.depth(&queue).await.unwrap().unwrap().messages, 1);
    rig.store.paused.send_replace(false);
    futures_util::future::try_join_all(sends).await.unwrap();
    let ids: Vec<_> = rig.take("q").await.1.into_iter().map(|one| one.message.id).collect();
    assert_eq!(ids, ["0", "1", "2", "3"]);
}

#[tokio::test]
async fn ordinary_messages_never_reach_the_store() {
    let rig = Rig::new(None);
    rig.send("q", &plain("m")).await.unwrap();
    let (subscription, received) = rig.take("q").await;
    subscription.settle(vec![received[0].tag], Settlement::Acknowledge).await.unwrap();
    rig.close().await;
    assert_eq!(rig.store.calls.load(SeqCst), 0);
}

#[tokio::test]
async fn nothing_is_sent_without_a_reference_and_a_refused_send_leaves_none() {
    let rig = Rig::new(None);
    let message = rig.stored("m").await;
    *rig.store.calls_left.lock() = Some(0);
    assert_eq!(rig.send("q", &message).await.unwrap_err().reason(), Reason::StoreUnavailable);
    assert!(rig.take("q").await.1.is_empty());
    *rig.store.calls_left.lock() = None;
    rig.broker.close().await;
    assert_eq!(rig.send("q", &message).await.unwrap_err().reason(), Reason::ShuttingDown);
    rig.await_copies(0).await;
}

#[tokio::test]
async fn a_transaction_gives_its_sends_references_and_ends_those_that_it_acknowledges() {
    let rig = Rig::new(None);
    rig.send("q", &rig.stored("in").await).await.unwrap();
    let sends = vec![(Destination::queue("out"), rig.stored("out").await); 2];
    let (subscription, received) = rig.take("q").await;
    *rig.store.calls_left.lock() = Some(0);
    subscription.commit(vec![received[0].tag], sends.clone()).await.unwrap_err();
    *rig.store.calls_left.lock() = None;

    let (subscription, received) = rig.take("q").await;
    let committed = subscription.commit(vec![received[0].tag], sends);
    subscription.close().await;
    committed.await.unwrap();
    rig.await_copies(2).await;
    assert_eq!(rig.take("out").await.1.len(), 2);
}

#[tokio::test]
async fn a_topic_needs_a_retention_and_its_copies_are_not_counted() {
    let rig = Rig::new(None);
    let refusal = rig.send("topic://t", &rig.stored("m").await).await.unwrap_err();
    assert!(refusal.to_string().contains("body_retention"));

    let rig = Rig::new(Some(Duration::from_secs(60)));
    rig.send("topic://t", &rig.stored("m").await).await.unwrap();
    assert!(rig.store.names("references/").concat().contains("/until-"));
    assert_eq!(rig.copies(), 0);
}

#[tokio::test]
async fn a_copy_made_without_the_bodys_store_does_not_share_a_reference() {
    let (rig, stranger) = (Rig::new(None), Rig::new(None));
    rig.send("q", &rig.stored("m").await).await.unwrap();
    let original = rig.take("q").await.1.remove(0).message;
    stranger.send("dead", &original).await.unwrap();
    let copy = Manifest::of(&stranger.take("dead").await.1[0].message).unwrap();
    assert_eq!(copy, Manifest { reference: String::new(), ..Manifest::of(&original).unwrap() });
    assert_eq!(stranger.copies(), 0);
}
