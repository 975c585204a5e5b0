//! The pair of connections to the broker.

use std::{
    ops::Deref,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use async_trait::async_trait;
use lapin::types::ShortString;
use parking_lot::Mutex;

use super::{
    Config, inspect,
    reader::QueueReader,
    sender::{Publisher, Route},
    topology::{self, Kind},
    wire::Wire,
};
use crate::{
    error::{Error, Reason, Result},
    message::Destination,
    provider::{
        Backlog, Credit, Depth, Page, SubscriptionSpec,
        remote::{Reader, Sender, Session},
    },
};

#[derive(Clone)]
pub struct Client(Arc<Shared>);

pub struct Shared {
    pub(super) config: Arc<Config>,
    /// An alarm stops the broker from reading a connection that publishes, so this does no more.
    pub publishing: Wire,
    pub consuming: Wire,
    gauges: Mutex<Vec<(ShortString, Weak<Gauge>)>>,
    /// Two looks at one queue would each miss what the other holds.
    pub inspecting: tokio::sync::Mutex<()>,
}

/// What one channel has of a queue, which the broker's own count leaves out.
#[derive(Default)]
pub struct Gauge {
    pub held: AtomicUsize,
    pub consuming: AtomicBool,
}

impl Client {
    pub(super) fn new(config: Arc<Config>, publishing: Wire, consuming: Wire) -> Self {
        let (gauges, inspecting) = Default::default();
        Self(Arc::new(Shared { config, publishing, consuming, gauges, inspecting }))
    }

    pub fn gauge(&self, queue: &ShortString) -> Arc<Gauge> {
        let (gauge, mut gauges) = (Arc::default(), self.gauges.lock());
        gauges.retain(|(_, gauge)| gauge.strong_count() > 0);
        gauges.push((queue.clone(), Arc::downgrade(&gauge)));
        gauge
    }

    /// The queue's messages that are held here, and its consumers here.
    pub fn share_of(&self, queue: &ShortString) -> (u64, u32) {
        let gauges = self.gauges.lock();
        let own = gauges.iter().filter(|(other, _)| other == queue);
        own.filter_map(|(_, gauge)| gauge.upgrade()).fold((0, 0), |(held, consumers), gauge| {
            let consuming = u32::from(gauge.consuming.load(Ordering::Relaxed));
            (held + gauge.held.load(Ordering::Relaxed) as u64, consumers + consuming)
        })
    }

    /// A policy lowers the limit of triggerd's own queues too, unseen.
    pub async fn kind(&self, queue: &ShortString) -> Result<Kind> {
        Ok(match topology::kind(&self.consuming, queue).await? {
            Kind::Own if self.config.options.delivery_limit.is_some() => Kind::Unknown,
            kind => kind,
        })
    }
}

impl Deref for Client {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

#[async_trait]
impl Session for Client {
    async fn lost(&self) -> Error {
        tokio::select! {
            cause = self.consuming.lost() => cause,
            cause = self.publishing.lost() => cause,
        }
    }

    fn health(&self) -> Result<()> {
        self.publishing.health()
    }

    async fn sender(&self, to: &Destination) -> Result<Box<dyn Sender>> {
        let (name, create) = (topology::native_name(to.name()), self.config.settings.create);
        let route = if to.is_reply() {
            Route::Reply(name)
        } else if to.is_topic() {
            topology::ensure_exchange(&self.consuming, &name, create).await?;
            Route::Exchange(name)
        } else {
            topology::ensure_queue(&self.consuming, &name, create).await?;
            Route::Queue(name)
        };
        Ok(Box::new(Publisher::open(self, route).await?))
    }

    async fn reader(&self, spec: &SubscriptionSpec) -> Result<Box<dyn Reader>> {
        Ok(Box::new(QueueReader::attach(self, spec).await?))
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        let (destination, durable) = (topic.clone(), Some(durable.to_owned()));
        let queue = topology::queue_name(&Backlog { destination, durable, selector: None });
        topology::delete_queue(&self.consuming, &queue).await
    }

    async fn destinations(&self, _after: &str, _limit: usize) -> Result<Vec<Depth>> {
        Err(Reason::Unsupported.because("RabbitMQ lists nothing over AMQP; use rabbitmqctl"))
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        inspect::depth(self, destination).await
    }

    async fn backlog_depth(&self, backlog: &Backlog) -> Result<Option<u64>> {
        inspect::backlog_depth(self, topology::queue_name(backlog)).await
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        inspect::browse(self, backlog, token, credit).await
    }

    async fn close(&self) {
        tokio::join!(self.publishing.close(), self.consuming.close());
    }
}
