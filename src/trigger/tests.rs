//! Triggers on a broker with the faults and limits that the embedded one lacks.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Triggers,
    service::{Attachment, Services},
};
use crate::{
    access::Caller,
    budget::{Budget, DEFAULT_BUDGET},
    connection::{Connection, Connections, DEFAULT_CONNECTION},
    context::Context,
    error::{Confirmation, Reason, Result},
    message::{Destination, Message},
    producer::Producer,
    proto::{
        DuplicateDetection, Invocation, InvocationKind, Outcome, OutcomeKind, ReceiverState,
        Resolution, Retry, RoutingRule, SetReceiverStateRequest, Source, Trigger, TriggerStatus,
    },
    provider::{embedded::Embedded, *},
    receiver::Receivers,
    state::Local,
};

const PATIENCE: Duration = Duration::from_secs(60);
const DEAD: &str = "dead.trigger.t";

/// The embedded broker, made to lease its messages and unable to count deliveries.
struct Frail {
    inner: Embedded,
    refuses_dead_letters: AtomicBool,
    refuses_subscriptions: AtomicBool,
    latest: Mutex<Option<Arc<FrailSubscription>>>,
}

struct FrailSubscription {
    inner: Arc<dyn Subscription>,
    lost: CancellationToken,
    /// Closing waits while a test holds it.
    closing: tokio::sync::Mutex<()>,
    /// How many messages the last extension named.
    extended: Mutex<usize>,
}

fn away<T>() -> Result<T> {
    Err(Reason::BrokerUnavailable.because("the broker is away"))
}

#[async_trait]
impl Provider for Frail {
    fn name(&self) -> &'static str {
        "frail"
    }

    fn capabilities(&self) -> Capabilities {
        let lease = Some(Duration::from_millis(30));
        Capabilities { lease, rereads: false, transactions: false, ..self.inner.capabilities() }
    }

    fn health(&self) -> Result<()> {
        self.inner.health()
    }

    fn send(&self, destination: &Destination, messages: Vec<Message>) -> Confirmation {
        if destination.name() == DEAD && self.refuses_dead_letters.load(SeqCst) {
            return Box::pin(async { away() });
        }
        if destination.name() == DEAD && messages.iter().any(|message| message.id == "unfit") {
            return Box::pin(async { Err(Reason::LimitExceeded.because("it is too large")) });
        }
        self.inner.send(destination, messages)
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Subscription>> {
        if self.refuses_subscriptions.load(SeqCst) {
            return away();
        }
        let inner = self.inner.subscribe(spec).await?;
        let (lost, closing, extended) = Default::default();
        let subscription = Arc::new(FrailSubscription { inner, lost, closing, extended });
        Ok(self.latest.lock().insert(subscription).clone())
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        self.inner.unsubscribe(topic, durable).await
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        self.inner.destinations(after, limit).await
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        self.inner.depth(destination).await
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        self.inner.browse(backlog, token, credit).await
    }

    async fn purge(&self, backlog: &Backlog) -> Result<u64> {
        self.inner.purge(backlog).await
    }

    async fn close(&self) {
        self.inner.close().await;
    }
}

#[async_trait]
impl Subscription for FrailSubscription {
    async fn wait(&self, count: usize) -> Result<()> {
        self.lost.run_until_cancelled(self.inner.wait(count)).await.unwrap_or_else(away)
    }

    async fn fetch(&self, credit: Credit) -> Result<Vec<Received>> {
        let counted = self.inner.fetch(credit).await?;
        Ok(counted.into_iter().map(|one| Received { delivery_count: 0, ..one }).collect())
    }

    fn settle(&self, tags: Vec<Tag>, settlement: Settlement) -> Confirmation {
        self.inner.settle(tags, settlement)
    }

    async fn extend(&self, tags: Vec<Tag>) -> Result<()> {
        *self.extended.lock() = tags.len();
        Ok(())
    }

    async fn close(&self) {
        drop(self.closing.lock().await);
        self.inner.close().await;
    }
}

struct Rig {
    broker: Arc<Frail>,
    triggers: Arc<Triggers>,
    receivers: Receivers,
    worker: Attachment,
    _dir: TempDir,
}

impl Rig {
    /// Runs a trigger with these settings on a queue that has a message for each of `ids`.
    async fn new(settings: Trigger, ids: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let inner = Embedded::open(&dir.path().join("broker")).unwrap();
        let (refuses_dead_letters, refuses_subscriptions, latest) = Default::default();
        let broker = Arc::new(Frail { inner, refuses_dead_letters, refuses_subscriptions, latest });
        let messages = ids.iter().map(|id| Message { id: id.to_string(), ..Default::default() });
        broker.send(&Destination::queue("in"), messages.collect()).await.unwrap();
        let connection = Connection::new(DEFAULT_CONNECTION, broker.clone());
        let budget = Budget::new(DEFAULT_BUDGET);
        let state = Arc::new(Local::open(&dir.path().join("state")).unwrap());
        let receivers = Receivers::load(state.clone()).await.unwrap();
        let context = Context {
            connections: Connections::new([connection]),
            receivers: receivers.clone(),
            state,
            shared: None,
            producer: Producer::new(budget.clone()),
            budget,
            durables: Default::default(),
            tasks: TaskTracker::new(),
        };
        let triggers = Triggers::load(context, Services::new(Default::default())).await.unwrap();
        let trigger = Trigger {
            name: "t".into(),
            sources: vec![Source { destination: "in".into(), ..Default::default() }],
            rules: vec![RoutingRule { service: "s".into(), ..Default::default() }],
            ..settings
        };
        triggers.create(&Caller::unlimited(), trigger, false, false).await.unwrap();
        let worker = triggers.services().attach(vec!["s".into(), "resolver".into()], 9);
        Self { broker, triggers, receivers, worker, _dir: dir }
    }

    /// The next invocation, which must be for the message `id`.
    async fn next(&self, id: &str) -> Invocation {
        let invocation = timeout(PATIENCE, self.worker.next(0)).await.unwrap().unwrap().remove(0);
        assert_eq!(invocation.idempotency_key, id);
        invocation
    }

    fn answer(&self, invocation: Invocation, kind: OutcomeKind) {
        let (invocation_id, kind, resolution) =
            (invocation.id, kind.into(), Resolution::New.into());
        let outcome = Outcome { invocation_id, kind, resolution, ..Default::default() };
        self.worker.report(vec![outcome]).unwrap();
    }

    async fn run(&self, id: &str, kind: OutcomeKind) -> InvocationKind {
        let invocation = self.next(id).await;
        let asked = invocation.kind();
        self.answer(invocation, kind);
        asked
    }

    async fn depth(&self, queue: &str) -> u64 {
        let depth = self.broker.depth(&Destination::queue(queue)).await.unwrap();
        depth.map_or(0, |depth| depth.messages)
    }

    fn status(&self) -> TriggerStatus {
        self.triggers.get("t").unwrap().status.unwrap()
    }

    fn subscription(&self) -> Arc<FrailSubscription> {
        self.broker.latest.lock().clone().unwrap()
    }
}

async fn until(holds: impl AsyncFn() -> bool) {
    let poll = async {
        while !holds().await {
            sleep(Duration::from_millis(5)).await;
        }
    };
    timeout(PATIENCE, poll).await.expect("it never happened");
}

fn detecting(resolver: &str) -> Trigger {
    let resolver_service = resolver.into();
    let detection = DuplicateDetection { enabled: true, resolver_service, history_ttl: None };
    Trigger { duplicate_detection: Some(detection), ..Default::default() }
}

#[tokio::test]
async fn an_unknown_count_goes_to_the_resolver_if_there_is_one_and_is_new_otherwise() {
    use InvocationKind::*;
    for (resolver, kinds) in [("resolver", &[Resolve, Handle][..]), ("", &[Handle])] {
        let rig = Rig::new(detecting(resolver), &["a"]).await;
        for &kind in kinds {
            assert_eq!(rig.run("a", OutcomeKind::Success).await, kind);
        }
        until(async || rig.depth("in").await == 0).await;
    }
}

#[tokio::test]
async fn messages_without_an_id_are_not_duplicates_of_each_other() {
    let rig = Rig::new(detecting(""), &["", ""]).await;
    for _ in 0..2 {
        rig.run("", OutcomeKind::Success).await;
    }
    until(async || rig.depth("in").await == 0).await;
}

#[tokio::test]
async fn the_delivery_limit_holds_where_the_broker_cannot_count() {
    let handler_timeout = Duration::from_millis(100).try_into().ok();
    let settings = Trigger { max_deliveries: 2, handler_timeout, ..Default::default() };
    let rig = Rig::new(settings, &["a"]).await;
    for attempt in 1..=2 {
        assert_eq!(rig.next("a").await.attempt, attempt);
    }
    until(async || rig.depth(DEAD).await == 1).await;
}

#[tokio::test]
async fn a_message_stays_unacknowledged_while_the_dead_letter_queue_is_away() {
    let rig = Rig::new(Trigger { max_concurrency: 2, ..Default::default() }, &["a", "b"]).await;
    rig.broker.refuses_dead_letters.store(true, SeqCst);
    rig.run("a", OutcomeKind::FatalError).await;
    until(async || rig.status().last_error.contains("away")).await;
    rig.run("b", OutcomeKind::Success).await;
    until(async || rig.status().counters.unwrap().succeeded == 1).await;
    until(async || rig.depth("in").await < 2).await;
    assert_eq!((rig.depth("in").await, rig.depth(DEAD).await), (1, 0));

    rig.broker.refuses_dead_letters.store(false, SeqCst);
    until(async || rig.depth("in").await == 0).await;
    assert_eq!(rig.depth(DEAD).await, 1);
}

#[tokio::test]
async fn a_lost_subscription_shows_its_cause_and_comes_back_in_order() {
    // With a history, the message that was running is not run again.
    for (settings, rest) in [(Trigger::default(), &["a", "b"][..]), (detecting(""), &["b"])] {
        let rig = Rig::new(settings, &["a", "b"]).await;
        let running = rig.next("a").await;
        rig.broker.refuses_subscriptions.store(true, SeqCst);
        rig.subscription().lost.cancel();
        until(async || rig.status().cause.contains("the broker is away")).await;
        rig.broker.refuses_subscriptions.store(false, SeqCst);
        until(async || rig.status().cause.is_empty()).await;
        rig.answer(running, OutcomeKind::Success);
        for id in rest {
            rig.run(id, OutcomeKind::Success).await;
        }
        until(async || rig.depth("in").await == 0).await;
    }
}

#[tokio::test]
async fn a_loss_shows_while_its_subscription_is_still_closing() {
    let rig = Rig::new(Trigger::default(), &["a"]).await;
    let running = rig.next("a").await;
    let subscription = rig.subscription();
    let closing = subscription.closing.lock().await;
    subscription.lost.cancel();
    until(async || rig.status().cause.contains("the broker is away")).await;
    drop(closing);
    rig.answer(running, OutcomeKind::Success);
    rig.run("a", OutcomeKind::Success).await;
    until(async || rig.depth("in").await == 0).await;
}

#[tokio::test]
async fn a_receiver_is_not_disabled_before_its_lost_subscription_has_closed() {
    let rig = Rig::new(Trigger::default(), &["a"]).await;
    rig.next("a").await;
    let subscription = rig.subscription();
    let closing = subscription.closing.lock().await;
    subscription.lost.cancel();
    until(async || rig.status().cause.contains("the broker is away")).await;
    let name = rig.receivers.list("", "").next().unwrap().name;
    let state = ReceiverState::Disabled.into();
    let mut disabling = pin!(rig.receivers.set(SetReceiverStateRequest { name, state }));
    assert!(timeout(Duration::from_millis(200), &mut disabling).await.is_err());
    drop(closing);
    assert_eq!(disabling.await.unwrap().status.unwrap().state, state);
}

#[tokio::test]
async fn a_message_that_awaits_a_retry_is_let_go_with_its_subscription() {
    let delay = Duration::from_secs(3600).try_into().ok();
    let retry = Some(Retry { max_retries: 1, delay, ..Default::default() });
    let rig = Rig::new(Trigger { retry, ..Default::default() }, &["a"]).await;
    rig.run("a", OutcomeKind::TransientError).await;
    until(async || rig.status().counters.unwrap().transient_errors == 1).await;
    assert_eq!(rig.status().pending, 1);
    rig.broker.refuses_subscriptions.store(true, SeqCst);
    rig.subscription().lost.cancel();
    until(async || rig.status().pending == 0).await;
    assert_eq!((rig.depth("in").await, rig.depth(DEAD).await), (1, 0));
}

#[tokio::test]
async fn the_brokers_lease_is_renewed_for_what_runs_backs_off_and_is_prefetched() {
    let delay = Duration::from_secs(3600).try_into().ok();
    let retry = Some(Retry { max_retries: 1, delay, ..Default::default() });
    let settings = Trigger { retry, max_concurrency: 2, ..Default::default() };
    let rig = Rig::new(settings, &["a", "b", "c", "d", "e", "f"]).await;
    rig.run("a", OutcomeKind::TransientError).await;
    rig.run("b", OutcomeKind::Success).await;
    rig.next("c").await;
    rig.next("d").await;
    until(async || *rig.subscription().extended.lock() == 5).await;
}

#[tokio::test]
async fn a_dead_letter_that_does_not_fit_stays_unacknowledged_and_holds_up_no_other() {
    let rig = Rig::new(Trigger::default(), &[]).await;
    let expire_time = Some(crate::message::time::timestamp(1));
    let expired = |id: &str| Message { id: id.into(), expire_time, ..Default::default() };
    let messages = ["a", "unfit", "b"].map(expired).to_vec();
    rig.broker.send(&Destination::queue("in"), messages).await.unwrap();
    until(async || (rig.depth(DEAD).await, rig.depth("in").await) == (2, 1)).await;
}
