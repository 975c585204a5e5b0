//! The embedded broker: queues and topics on one segmented, append-only log.
//!
//! The log holds messages, and marks that remove them or count their deliveries. Memory holds only
//! where each unacknowledged message is. `docs/storage.md` describes the files.
//!
//! # Invariants
//!
//! - A record takes effect in memory once it is durable, by the code that also replays it. So a
//!   message can be fetched only when it is durable, and is kept until its removal is.
//! - A batch is written whole to one segment. Recovery drops one whose end is missing.
//! - Sequence numbers rise along the log, and a message keeps its own for life.
//! - A mark is kept for as long as a segment holds the message that it applies to.
//! - After a failed sync nothing more is written or confirmed.
//! - Every record is checked when it is read. A damaged one is reported and set aside.

mod catalog;
mod cleaner;
mod cursor;
mod entries;
mod fetch;
mod files;
mod inspect;
mod queue;
mod reader;
mod record;
mod recovery;
mod rewrite;
mod scan;
mod segments;
mod shared;
mod state;
mod subscription;
mod summary;
#[cfg(test)]
mod tests;
mod write;
mod writer;

use std::{
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
};

use async_trait::async_trait;
use parking_lot::Mutex;

use self::{
    cleaner::Cleaner,
    shared::{Limits, Shared},
    state::Subscriber,
    subscription::Attached,
    write::Write,
    writer::Writer,
};
use super::{Backlog, Capabilities, Credit, Depth, Page, Provider, Subscription, SubscriptionSpec};
use crate::{
    disk::{Directory, Disk},
    error::{Confirmation, Error, Reason, Result},
    message::{Destination, MAX_HEADER_BYTES, MAX_INLINE_BODY, Message, RESERVED_BYTES},
    selector::Selector,
};

const MAX_MESSAGE_BYTES: usize = MAX_INLINE_BODY + MAX_HEADER_BYTES + RESERVED_BYTES;

/// A broker inside this process. Dropping it finishes the writes under way, as closing it does.
pub struct Embedded {
    shared: Arc<Shared>,
    threads: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

impl Embedded {
    /// Opens or creates the log in `dir`, which nothing else may be using. It blocks.
    pub fn open(dir: &Path) -> Result<Self> {
        let opened = Directory::create(dir).and_then(|disk| Ok((disk.space()?.total, disk)));
        let (total, disk) = opened.map_err(|cause| recovery::failure(&cause).at(dir.display()))?;
        Self::on(Arc::new(disk), Limits::for_disk(total)).map_err(|error| error.at(dir.display()))
    }

    /// Refuses a log that this program cannot read, and changes nothing in it.
    pub fn check_format(dir: &Path) -> Result<()> {
        let disk = Directory::create(dir).map_err(|cause| recovery::failure(&cause));
        disk.and_then(|disk| recovery::check_format(&disk)).map_err(|error| error.at(dir.display()))
    }

    fn on(disk: Arc<dyn Disk>, limits: Limits) -> Result<Self> {
        let (files, state, tail) = recovery::recover(disk, &limits)?;
        let shared = Shared::new(files, limits, state);
        let (writer, cleaner) = (Writer::new(shared.clone(), tail), Cleaner::new(shared.clone()));
        let broker = Self { shared, threads: Arc::default() };
        broker.spawn("log-writer", || writer.run())?;
        broker.spawn("log-cleaner", || cleaner.run())?;
        Ok(broker)
    }

    fn spawn(&self, name: &str, run: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name(name.to_owned()).spawn(run);
        self.threads.lock().push(thread.map_err(|cause| recovery::failure(&cause))?);
        Ok(())
    }
}

/// Waits until nothing touches the directory any more.
fn join(shared: &Shared, threads: &Mutex<Vec<JoinHandle<()>>>) {
    let _catalog = shared.catalog.lock();
    for thread in threads.lock().drain(..) {
        if thread.join().is_err() {
            tracing::error!("a thread of the embedded broker panicked");
        }
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.shared.stop(&Error::shutting_down());
        join(&self.shared, &self.threads);
    }
}

/// Creates a durable subscription or gives it a new selector, and attaches to it. It blocks.
fn subscribe_durably(
    shared: &Arc<Shared>,
    topic: &Destination,
    name: String,
    selector: Option<Selector>,
) -> Result<Attached> {
    let _catalog = shared.catalog.lock();
    let (backlog, unchanged) = shared.with(|state| {
        state.check_running()?;
        let known = state.durable(topic, &name).map(|s| (s.backlog, s.selector == selector));
        Ok::<_, Error>(known.unwrap_or_else(|| (state.new_id(), false)))
    })?;
    if !unchanged {
        let subscriber = Subscriber { backlog, durable: Some(name), selector };
        catalog::save(&shared.files, topic, &subscriber)
            .map_err(|cause| Error::io(Reason::BrokerUnavailable, "save a subscription", &cause))?;
        shared.sync_directory()?;
        shared.with(|state| state.subscribe(topic, subscriber));
    }
    let link = shared.with(|state| state.attach(backlog, false))?;
    Ok(Attached { shared: shared.clone(), link, selector: None })
}

/// It blocks.
fn unsubscribe(shared: &Shared, topic: &Destination, name: &str) -> Result<()> {
    let _catalog = shared.catalog.lock();
    let known = shared
        .with(|state| state.check_running().map(|()| Some(state.durable(topic, name)?.backlog)));
    let Some(backlog) = known? else { return Ok(()) };
    let removed = shared.files.remove_if_present(&catalog::file_name(backlog));
    removed.map_err(|e| Error::io(Reason::BrokerUnavailable, "remove a subscription", &e))?;
    shared.sync_directory()?;
    shared.with(|state| state.unsubscribe(topic, backlog));
    shared.request_cleaning();
    Ok(())
}

#[async_trait]
impl Provider for Embedded {
    fn name(&self) -> &'static str {
        "embedded"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_message_bytes: MAX_MESSAGE_BYTES,
            selectors: true,
            priorities: true,
            delays: true,
            transactions: true,
            rereads: true,
            shared: false,
            ..Capabilities::PLAIN
        }
    }

    fn health(&self) -> Result<()> {
        let inbox = self.shared.inbox.lock();
        inbox.closed.as_ref().or(inbox.refusal.as_ref()).map_or(Ok(()), |cause| Err(cause.clone()))
    }

    fn send(&self, destination: &Destination, messages: Vec<Message>) -> Confirmation {
        let mut write = Write::default();
        match write.send(&self.shared, destination, &messages) {
            Ok(()) => self.shared.submit(write),
            Err(error) => Box::pin(async { Err(error) }),
        }
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Subscription>> {
        let SubscriptionSpec { destination, durable, mut selector } = spec.clone();
        if let Some(name) = durable.filter(|_| destination.is_topic()) {
            let work = move |shared: &_| subscribe_durably(shared, &destination, name, selector);
            return Ok(Arc::new(self.shared.blocking(work).await?));
        }
        let link = self.shared.with(|state| {
            state.check_running()?;
            let backlog = if destination.is_topic() {
                let (backlog, selector) = (state.new_id(), selector.take());
                state.subscribe(&destination, Subscriber { backlog, durable: None, selector });
                backlog
            } else {
                state.queue(destination.name())
            };
            state.attach(backlog, selector.is_some())
        })?;
        Ok(Arc::new(Attached { shared: self.shared.clone(), link, selector }))
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        let (topic, name) = (topic.clone(), durable.to_owned());
        self.shared.blocking(move |shared| unsubscribe(shared, &topic, &name)).await
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        self.shared.with(|state| state.check_running().map(|()| state.destinations(after, limit)))
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        self.shared.with(|state| state.check_running().map(|()| state.depth(destination)))
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        inspect::browse(&self.shared, backlog, token, credit).await
    }

    async fn oldest(&self, backlog: &Backlog) -> Result<Option<i64>> {
        inspect::oldest(&self.shared, backlog).await
    }

    async fn purge(&self, backlog: &Backlog) -> Result<u64> {
        inspect::purge(&self.shared, backlog).await
    }

    async fn holds_body(&self, body: &str) -> Result<Option<bool>> {
        self.shared.with(|state| state.check_running().map(|()| Some(state.bodies.contains(body))))
    }

    async fn close(&self) {
        self.shared.stop(&Error::shutting_down());
        let threads = self.threads.clone();
        let joined = self.shared.blocking(move |shared| {
            join(shared, &threads);
            Ok(())
        });
        // If the runtime is going down, dropping the broker waits instead.
        let _ = joined.await;
    }
}
