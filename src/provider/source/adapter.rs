//! A source as a provider. The queues of its dead letters and replays are the embedded broker's.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Site, Source, Tap, flow::Flow};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    message::{Destination, Manifest, Message, dead_letter},
    provider::{
        Backlog, Capabilities, Credit, Depth, Page, Provider, Subscription, SubscriptionSpec,
        only_receives,
    },
};

/// A receiver tries again sooner than this, so an older failure is of one that has gone.
const FAILURE_LASTS: Duration = Duration::from_secs(8);

type FlowOf<S> = Arc<Flow<<<S as Source>::Tap as Tap>::Receipt>>;

struct Adapter<S: Source> {
    source: S,
    site: Site,
    flows: Mutex<BTreeMap<Destination, FlowOf<S>>>,
    /// Held while a tap opens, so that no destination gets two.
    opening: tokio::sync::Mutex<()>,
    /// Why and when the last tap did not open.
    refusal: Mutex<Option<(Error, Instant)>>,
    closing: CancellationToken,
}

pub fn provider(source: impl Source, site: Site) -> Arc<dyn Provider> {
    Arc::new(Adapter {
        source,
        site,
        flows: Mutex::default(),
        opening: Default::default(),
        refusal: Mutex::default(),
        closing: CancellationToken::new(),
    })
}

fn is_recent((_, time): &(Error, Instant)) -> bool {
    time.elapsed() < FAILURE_LASTS
}

impl<S: Source> Adapter<S> {
    async fn attach(&self, destination: &Destination) -> Result<Arc<dyn Subscription>> {
        let _opening = self.opening.lock().await;
        self.refusal.lock().take_if(|refusal| !is_recent(refusal));
        let known = self.flows.lock().get(destination).cloned();
        if let Some(flow) = known {
            match flow.attach() {
                Some(attachment) => return Ok(Arc::new(attachment)),
                None => flow.closed.cancelled().await,
            }
        }
        let opened = self.source.open(destination).await;
        *self.refusal.lock() = opened.as_ref().err().map(|cause| (cause.clone(), Instant::now()));
        let (flow, attachment) = Flow::start(opened?);
        let mut flows = self.flows.lock();
        flows.retain(|_, flow| !flow.closed.is_cancelled());
        flows.insert(destination.clone(), flow);
        Ok(Arc::new(attachment))
    }
}

#[async_trait]
impl<S: Source> Provider for Adapter<S> {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_message_bytes: self.site.local.capabilities().max_message_bytes,
            shared: S::SHARED,
            receive_only: true,
            ..Capabilities::PLAIN
        }
    }

    fn health(&self) -> Result<()> {
        let is_trying = self.opening.try_lock().is_err();
        let holds = |failure: &(Error, Instant)| is_trying || is_recent(failure);
        let failure = || self.flows.lock().values().filter_map(|flow| flow.failure()).find(holds);
        let refusal = self.refusal.lock().clone().filter(holds);
        refusal.or_else(failure).map_or(Ok(()), |(cause, _)| Err(cause))
    }

    fn check_destination(&self, destination: &Destination) -> Result<()> {
        if destination.is_topic() {
            let message = format!("a {} source has no topics; leave out topic://", S::NAME);
            return Err(Reason::Unsupported.because(message));
        }
        if dead_letter::is_own_queue(destination) { Ok(()) } else { self.source.check(destination) }
    }

    fn send(&self, destination: &Destination, mut messages: Vec<Message>) -> Confirmation {
        if !dead_letter::is_own_queue(destination) {
            let refusal = only_receives(&self.site.name);
            return Box::pin(async { Err(refusal) });
        }
        if !messages.iter().filter_map(Manifest::of).any(|body| body.is_in_place()) {
            return self.site.local.send(destination, messages);
        }
        // These may be overtaken, which does a dead letter no harm.
        let (Site { local, bodies, .. }, to) = (self.site.clone(), destination.clone());
        let sending = tokio::spawn(async move {
            let mut holds = Vec::new();
            for message in &mut messages {
                holds.push(bodies.adopt(message).await?);
            }
            local.send(&to, messages).await
        });
        Box::pin(async { sending.await.unwrap_or_else(|_| Err(Error::shutting_down())) })
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Subscription>> {
        if dead_letter::is_own_queue(&spec.destination) {
            return self.site.local.subscribe(spec).await;
        }
        self.check_destination(&spec.destination)?;
        let attached = self.closing.run_until_cancelled(self.attach(&spec.destination)).await;
        attached.unwrap_or_else(|| Err(Error::shutting_down()))
    }

    async fn unsubscribe(&self, _topic: &Destination, _durable: &str) -> Result<()> {
        Ok(())
    }

    /// Those that have a subscription.
    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        let mut open = self.flows.lock().clone();
        open.retain(|name, flow| name.as_str() > after && !flow.closed.is_cancelled());
        let mut depths = Vec::new();
        for destination in open.into_keys().take(limit) {
            depths.extend(self.depth(&destination).await?);
        }
        Ok(depths)
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        if dead_letter::is_own_queue(destination) {
            return self.site.local.depth(destination).await;
        }
        self.check_destination(destination)?;
        let read = || self.flows.lock().get(destination).map_or(0, |flow| flow.unsettled());
        let messages = self.source.depth(destination).await?.unwrap_or_else(read);
        Ok(Some(Depth { destination: destination.clone(), messages, durable: Vec::new() }))
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        match dead_letter::is_own_queue(&backlog.destination) {
            true => self.site.local.browse(backlog, token, credit).await,
            false => self.source.browse(&backlog.destination, token, credit).await,
        }
    }

    async fn purge(&self, backlog: &Backlog) -> Result<u64> {
        if dead_letter::is_own_queue(&backlog.destination) {
            return self.site.local.purge(backlog).await;
        }
        let message = "a source cannot be purged; receive and acknowledge its messages instead";
        Err(Reason::Unsupported.because(message).at("connection"))
    }

    async fn holds_body(&self, body: &str) -> Result<Option<bool>> {
        self.site.local.holds_body(body).await
    }

    async fn close(&self) {
        self.closing.cancel();
        let _opening = self.opening.lock().await;
        let flows = std::mem::take(&mut *self.flows.lock());
        for flow in flows.into_values() {
            flow.end(Error::shutting_down());
            flow.closed.cancelled().await;
        }
    }
}
