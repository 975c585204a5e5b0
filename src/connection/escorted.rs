//! A shared broker whose messages keep their stored bodies.
//!
//! Each copy of a manifest gets a reference in the store before it is sent, and loses it after its
//! acknowledgement is confirmed. Any doubt leaves the reference. Other messages pass straight
//! through, unless they must wait their turn behind such a copy.

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{
    Connection,
    escort::{Escort, Held},
    turns::Turns,
};
use crate::{
    error::{Confirmation, Result},
    message::{Destination, Manifest, Message},
    provider::{
        Backlog, Capabilities, Credit, Depth, Page, Provider, Received, Settlement, Subscription,
        SubscriptionSpec, Tag, sift,
    },
};

struct Escorted {
    escort: Arc<Escort>,
    turns: Arc<Turns<Destination>>,
}

impl Connection {
    /// Has the messages of a shared broker keep their bodies, and let them go.
    pub fn escorted(self) -> Self {
        let escort = Arc::new(Escort {
            connection: self.name.clone(),
            broker: self.provider,
            bodies: self.bodies.clone(),
            retention: self.body_retention,
            tasks: Default::default(),
            stop: Default::default(),
        });
        Self { provider: Arc::new(Escorted { escort, turns: Turns::new() }), ..self }
    }
}

// A method left to its default would hide the broker's own.
#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Provider for Escorted {
    fn name(&self) -> &'static str {
        self.escort.broker.name()
    }

    fn capabilities(&self) -> Capabilities {
        self.escort.broker.capabilities()
    }

    fn header_bytes(&self, message: &Message) -> usize {
        self.escort.broker.header_bytes(message)
    }

    fn health(&self) -> Result<()> {
        self.escort.broker.health()
    }

    fn check_destination(&self, destination: &Destination) -> Result<()> {
        self.escort.broker.check_destination(destination)
    }

    fn send(&self, to: &Destination, mut messages: Vec<Message>) -> Confirmation {
        if self.turns.is_free(to) && !messages.iter().any(|one| self.escort.concerns(one)) {
            return self.escort.broker.send(to, messages);
        }
        let (escort, turn, to) = (self.escort.clone(), self.turns.take(to), to.clone());
        self.escort.detach(async move {
            let sends = messages.iter_mut().map(|message| (&to, message)).collect();
            let prepared = escort.prepare(sends).await;
            turn.wait().await;
            let copies = prepared?;
            let confirmation = escort.broker.send(&to, messages);
            drop(turn);
            let answer = confirmation.await;
            escort.release_refused(copies, &answer);
            answer
        })
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Subscription>> {
        Ok(Arc::new(Attachment {
            inner: self.escort.broker.subscribe(spec).await?,
            escort: self.escort.clone(),
            source: spec.destination.clone(),
            held: Mutex::default(),
            turns: Turns::new(),
        }))
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        self.escort.broker.unsubscribe(topic, durable).await
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        self.escort.broker.destinations(after, limit).await
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        self.escort.broker.depth(destination).await
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        self.escort.broker.browse(backlog, token, credit).await
    }

    async fn oldest(&self, backlog: &Backlog) -> Result<Option<i64>> {
        self.escort.broker.oldest(backlog).await
    }

    async fn backlog_depth(&self, backlog: &Backlog) -> Result<Option<u64>> {
        self.escort.broker.backlog_depth(backlog).await
    }

    /// Through a subscription only where that releases what it removes. On a topic it would give a
    /// durable subscription the purge's selector.
    async fn purge(&self, backlog: &Backlog) -> Result<u64> {
        let broker = &self.escort.broker;
        if !self.escort.follows_copies_in(&backlog.destination) {
            return broker.purge(backlog).await;
        }
        let taken = sift::take_all(self, backlog, |_| async { Ok(()) }).await?;
        // A subscription does not get the messages that are delayed.
        let delayed = if broker.capabilities().delays { broker.purge(backlog).await? } else { 0 };
        Ok(taken + delayed)
    }

    async fn check_reach(&self, backlog: &Backlog) -> Result<()> {
        self.escort.broker.check_reach(backlog).await
    }

    async fn holds_body(&self, body: &str) -> Result<Option<bool>> {
        self.escort.broker.holds_body(body).await
    }

    async fn close(&self) {
        self.escort.close().await;
    }
}

struct Attachment {
    inner: Arc<dyn Subscription>,
    escort: Arc<Escort>,
    source: Destination,
    held: Mutex<HashMap<Tag, Held>>,
    turns: Arc<Turns<()>>,
}

impl Attachment {
    fn take_held(&self, tags: &[Tag]) -> Vec<Held> {
        let mut held = self.held.lock();
        if held.is_empty() {
            return Vec::new();
        }
        tags.iter().filter_map(|tag| held.remove(tag)).collect()
    }

    fn release_after(&self, acknowledgement: Confirmation, held: Vec<Held>) -> Confirmation {
        if held.is_empty() {
            return acknowledgement;
        }
        let (escort, queue) = (self.escort.clone(), self.source.clone());
        self.escort.detach(async move {
            acknowledgement.await?;
            escort.release_consumed(queue, held);
            Ok(())
        })
    }
}

#[deny(clippy::missing_trait_methods)]
#[async_trait]
impl Subscription for Attachment {
    fn keep_order(&self) {
        self.inner.keep_order();
    }

    async fn wait(&self, count: usize) -> Result<()> {
        self.inner.wait(count).await
    }

    async fn fetch(&self, credit: Credit) -> Result<Vec<Received>> {
        self.turns.passed(&()).await;
        let fetched = self.inner.fetch(credit).await?;
        if !self.escort.follows_copies_in(&self.source) {
            return Ok(fetched);
        }
        for Received { tag, message, .. } in &fetched {
            if let Some(copy) = Manifest::of(message).filter(|copy| !copy.reference.is_empty()) {
                let restoring = self.escort.restore(copy.clone());
                self.held.lock().insert(*tag, (copy, restoring));
            }
        }
        Ok(fetched)
    }

    fn count_delivery(&self, tags: Vec<Tag>) -> Confirmation {
        self.inner.count_delivery(tags)
    }

    fn settle(&self, tags: Vec<Tag>, settlement: Settlement) -> Confirmation {
        let held = self.take_held(&tags);
        let confirmation = if self.turns.is_free(&()) {
            self.inner.settle(tags, settlement)
        } else {
            let (inner, turn) = (self.inner.clone(), self.turns.take(&()));
            self.escort.detach(async move {
                turn.wait().await;
                let confirmation = inner.settle(tags, settlement);
                drop(turn);
                confirmation.await
            })
        };
        match settlement {
            Settlement::Acknowledge => self.release_after(confirmation, held),
            Settlement::Release | Settlement::Return => confirmation,
        }
    }

    /// The sends of a commit that fails keep their references, since it may have taken effect.
    fn commit(&self, tags: Vec<Tag>, mut sends: Vec<(Destination, Message)>) -> Confirmation {
        let held = self.take_held(&tags);
        if self.turns.is_free(&()) && !sends.iter().any(|(_, one)| self.escort.concerns(one)) {
            return self.release_after(self.inner.commit(tags, sends), held);
        }
        let (inner, escort, turn) = (self.inner.clone(), self.escort.clone(), self.turns.take(&()));
        let confirmation = self.escort.detach(async move {
            let all = sends.iter_mut().map(|(to, message)| (&*to, message)).collect();
            let prepared = escort.prepare(all).await;
            turn.wait().await;
            if let Err(error) = prepared {
                // As any failed call does, which gives the messages back.
                inner.close().await;
                return Err(error);
            }
            let confirmation = inner.commit(tags, sends);
            drop(turn);
            confirmation.await
        });
        self.release_after(confirmation, held)
    }

    async fn extend(&self, tags: Vec<Tag>) -> Result<()> {
        self.inner.extend(tags).await
    }

    async fn reread(&self, tags: Vec<Tag>) -> Result<Vec<Message>> {
        self.inner.reread(tags).await
    }

    async fn close(&self) {
        self.turns.passed(&()).await;
        self.inner.close().await;
    }
}
