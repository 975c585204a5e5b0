//! A [`Broker`] as a [`Provider`].

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Broker,
    lanes::Lanes,
    link::Link,
    pump::Pump,
    stock::{Refunds, Stock},
    subscription::Handle,
};
use crate::{
    error::{Confirmation, Result},
    message::{Destination, Message},
    provider::{
        Backlog, Capabilities, Credit, Depth, Page, Provider, Subscription, SubscriptionSpec, sift,
    },
};

/// How long the last sends and settlements get.
const CLOSE_LIMIT: Duration = Duration::from_secs(10);

pub struct Remote {
    broker: Arc<dyn Broker>,
    link: Link,
    lanes: Arc<Lanes>,
    refunds: Option<Arc<Refunds>>,
    pumps: Tasks,
    connection: Tasks,
}

/// Tasks that are told to end together, at the latest on drop.
#[derive(Default)]
struct Tasks {
    tracker: TaskTracker,
    stop: CancellationToken,
}

impl Remote {
    /// Begins to connect, and never gives up.
    pub fn start(broker: impl Broker) -> Arc<dyn Provider> {
        let (broker, connection): (Arc<dyn Broker>, _) = (Arc::new(broker), Tasks::default());
        let (link, connecting) = Link::new(broker.clone(), connection.stop.clone());
        connection.tracker.spawn(connecting);
        let refunds = broker.counts_returns().then(Arc::default);
        let lanes = Lanes::new(link.clone());
        Arc::new(Self { broker, link, lanes, refunds, pumps: Tasks::default(), connection })
    }
}

#[async_trait]
impl Provider for Remote {
    fn name(&self) -> &'static str {
        self.broker.name()
    }

    fn capabilities(&self) -> Capabilities {
        self.broker.capabilities()
    }

    fn header_bytes(&self, message: &Message) -> usize {
        self.broker.header_bytes(message)
    }

    fn health(&self) -> Result<()> {
        self.link.health()
    }

    fn send(&self, destination: &Destination, messages: Vec<Message>) -> Confirmation {
        self.lanes.send(destination, messages)
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Subscription>> {
        let (live, spec) = (self.link.live().await?, spec.clone());
        let stock = Stock::new(&spec, self.refunds.clone());
        let (handle, desk) = Handle::new(self.capabilities().transactions);
        let (attached, attachment) = tokio::sync::oneshot::channel();
        let stop = self.pumps.stop.clone();
        // In the task, so that a caller who gives up leaves no half-made attachment behind.
        self.pumps.tracker.spawn(async move {
            match live.call(live.session.reader(&spec)).await {
                Ok(reader) => {
                    let _ = attached.send(Ok(()));
                    Pump::new(live, reader, stock, desk).run(stop).await;
                }
                Err(cause) => drop(attached.send(Err(cause))),
            }
        });
        attachment.await.unwrap_or_else(|_| Err(crate::error::Error::shutting_down()))?;
        Ok(Arc::new(handle))
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        let live = self.link.live().await?;
        live.call(live.session.unsubscribe(topic, durable)).await
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        let live = self.link.live().await?;
        live.call(live.session.destinations(after, limit)).await
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        let live = self.link.live().await?;
        live.call(live.session.depth(destination)).await
    }

    async fn backlog_depth(&self, backlog: &Backlog) -> Result<Option<u64>> {
        let live = self.link.live().await?;
        live.call(live.session.backlog_depth(backlog)).await
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        let live = self.link.live().await?;
        live.call(live.session.browse(backlog, token, credit)).await
    }

    async fn oldest(&self, backlog: &Backlog) -> Result<Option<i64>> {
        if !self.broker.peeks() {
            return Ok(None);
        }
        let page = self.browse(backlog, "", Credit::ONE).await?;
        Ok(page.messages.first().and_then(|first| first.message.waiting_since()))
    }

    async fn check_reach(&self, backlog: &Backlog) -> Result<()> {
        let live = self.link.live().await?;
        live.call(live.session.check_reach(backlog)).await
    }

    async fn purge(&self, backlog: &Backlog) -> Result<u64> {
        let live = self.link.live().await?;
        match live.call(live.session.purge(backlog)).await? {
            Some(count) => Ok(count),
            None => sift::take_all(self, backlog, |_| async { Ok(()) }).await,
        }
    }

    async fn close(&self) {
        let _ = timeout(CLOSE_LIMIT, async { tokio::join!(self.lanes.close(), self.pumps.end()) })
            .await;
        self.connection.end().await;
    }
}

impl Tasks {
    async fn end(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}
