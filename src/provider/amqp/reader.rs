//! One receiving link, on a session of its own.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use fe2o3_amqp::types::messaging::{Accepted, DeliveryState, Modified, Released};
use rustc_hash::FxHashMap;
use tokio::time::timeout;

use super::{
    Dialect,
    address::{Address, Kind},
    counts::{self, Unconfirmed},
    mapping::{Decoded, decode},
    peer::{Peer, Route},
    sender::accepted,
    terminus,
    transaction::{Controller, Transaction},
    wire::{Channel, Delivery, Inbound},
};
use crate::{
    error::{Confirmation, Reason, Result},
    message::{Destination, Message},
    provider::{
        Credit, Received, Settlement, SubscriptionSpec, Tag,
        remote::{Reader, answered},
    },
};

const RELEASED: DeliveryState = DeliveryState::Released(Released {});
/// Credit is in messages. If they turn out to weigh this much more than was asked for, the rest
/// goes back.
const SPARE_BYTES: usize = 4 << 20;
/// Long enough for Artemis to finish with a drain whose credit was used.
const LINGER: Duration = Duration::from_millis(3);
const ROUTES_KEPT: usize = 32;

pub struct Taker {
    peer: Arc<Peer>,
    spec: SubscriptionSpec,
    channel: Channel,
    link: Inbound,
    held: FxHashMap<Tag, Held>,
    next_tag: Tag,
    /// The last drain ended because its credit was used, so Artemis may still be about to end it.
    drain_lingers: bool,
    controller: Option<Controller>,
    /// For sends within transactions.
    routes: HashMap<Destination, Route>,
}

struct Held {
    id: u32,
    identity: u64,
    count: u32,
    /// The broker already shows it as redelivered.
    marked: bool,
}

impl Taker {
    pub async fn open(peer: Arc<Peer>, spec: &SubscriptionSpec) -> Result<Self> {
        let from = peer.dialect.address_of(&spec.destination)?;
        let source = match &from {
            Some(from) => peer.source(from, spec).await?,
            None => terminus::temporary(),
        };
        let channel = peer.connection.begin()?;
        let (link, source) = match (terminus::attach(&channel, source, peer.largest).await, &from) {
            (Err(cause), Some(from)) => return Err(peer.explain(cause, from)),
            (attached, _) => attached?,
        };
        if from.is_none() {
            let address =
                Address { text: source.address.unwrap_or_default(), kind: Kind::Temporary };
            peer.replies.lock().insert(spec.destination.clone(), address);
        }
        Ok(Self {
            peer,
            spec: spec.clone(),
            channel,
            link,
            held: FxHashMap::default(),
            next_tag: 0,
            drain_lingers: false,
            controller: None,
            routes: HashMap::new(),
        })
    }

    fn admit(&mut self, deliveries: Vec<Delivery>) -> Result<Vec<Received>> {
        let mut admitted = Vec::with_capacity(deliveries.len());
        for Delivery { id, payload } in deliveries {
            let Some(payload) = payload else {
                self.pass_over(id)?;
                continue;
            };
            let Decoded { message, failures, first_acquirer } = decode(&payload, self.peer.dialect);
            let marked = failures > 0 || self.peer.dialect == Dialect::Rabbitmq && !first_acquirer;
            let identity = counts::identity(&self.spec, &message);
            let count = failures.max(marked.into()).saturating_add(1);
            let count = count.max(self.peer.counts.take(identity));
            self.next_tag += 1;
            self.held.insert(self.next_tag, Held { id, identity, count, marked });
            // Artemis forgets about half of the deliveries that a crash of ours interrupts.
            let delivery_count = if count == 1 && self.peer.is_artemis { 0 } else { count };
            admitted.push(Received { tag: self.next_tag, message, delivery_count });
        }
        Ok(admitted)
    }

    /// Leaves a message that is too large to hold in its queue, for others.
    fn pass_over(&self, id: u32) -> Result<()> {
        let (destination, largest) = (&self.spec.destination, self.peer.largest);
        let message = format!(
            "a message in {destination} is over {largest} bytes; raise max_message_size to take it"
        );
        // RabbitMQ discards what is undeliverable here.
        if self.peer.dialect == Dialect::Rabbitmq {
            return Err(Reason::LimitExceeded.because(message));
        }
        tracing::warn!("{message}");
        self.link.settle(&[id], &modified(false, true))
    }

    /// Uses up the credit, at least `count`, and gives back what found no room, if anything did.
    async fn drain(&mut self, count: usize, bytes: usize) -> Result<bool> {
        if count > 0 || self.link.has_credit()? {
            self.drain_lingers = !self.link.drain(count, bytes.saturating_add(SPARE_BYTES)).await?;
        }
        let spilled = self.link.take_spilled()?;
        self.link.settle(&spilled, &RELEASED).map(|()| !spilled.is_empty())
    }

    async fn clear_spill(&mut self) -> Result<()> {
        if self.link.has_spilled()? { self.drain(0, 0).await.map(drop) } else { Ok(()) }
    }

    fn give_back(&mut self, mut tags: Vec<Tag>, settlement: Settlement) -> Result<()> {
        let released = settlement == Settlement::Release;
        let (mut failed, mut uncounted) = (Vec::new(), Vec::new());
        tags.sort_unstable();
        for held in self.let_go(&tags) {
            if released || held.count > 1 {
                self.peer.counts.put(held.identity, held.count.saturating_add(released.into()));
            }
            if released && !held.marked { failed.push(held.id) } else { uncounted.push(held.id) }
        }
        self.link.settle(&failed, &modified(true, false))?;
        self.link.settle(&uncounted, &RELEASED)
    }

    fn let_go(&mut self, tags: &[Tag]) -> Vec<Held> {
        tags.iter().filter_map(|tag| self.held.remove(tag)).collect()
    }

    /// Returns their delivery ids. They count as delivered unless they are confirmed as gone.
    fn start_removing(&mut self, tags: &[Tag]) -> (Vec<u32>, Unconfirmed) {
        let held = self.let_go(tags);
        let next = held.iter().map(|held| (held.identity, held.count.saturating_add(1))).collect();
        (
            held.iter().map(|held| held.id).collect(),
            Unconfirmed::new(self.peer.counts.clone(), next),
        )
    }

    async fn controller(&mut self) -> Result<Controller> {
        let controller = match self.controller.take() {
            Some(controller) => controller,
            None => Controller::attach(&self.channel).await?,
        };
        Ok(self.controller.insert(controller).clone())
    }

    async fn post(
        &mut self,
        within: &Transaction,
        sends: Vec<(Destination, Message)>,
    ) -> Result<()> {
        let spent = self.routes.len() >= ROUTES_KEPT;
        let stale = |to: &Destination, route: &mut Route| {
            spent || to.is_reply() || !route.link.is_attached()
        };
        self.routes.extract_if(stale).for_each(|(_, route)| route.link.detach());
        let mut outcomes = Vec::with_capacity(sends.len());
        for (to, message) in sends {
            if !self.routes.contains_key(&to) {
                let route = self.peer.route(&self.channel, &to).await?;
                self.routes.extend(route.map(|route| (to.clone(), route)));
            }
            if let Some(Route { link, to }) = self.routes.get(&to) {
                let payload = self.peer.encode(&message, to);
                outcomes.push(link.send(payload, Some(within.state(None))).await?);
            }
        }
        for outcome in outcomes {
            accepted(outcome.get().await?)?;
        }
        Ok(())
    }
}

#[async_trait]
impl Reader for Taker {
    async fn grant(&mut self, credit: Credit) -> Result<()> {
        self.clear_spill().await?;
        self.link.grant(credit.count, credit.bytes.saturating_add(SPARE_BYTES))
    }

    async fn arrivals(&mut self) -> Result<Vec<Received>> {
        let deliveries = self.link.arrivals().await?;
        self.admit(deliveries)
    }

    async fn fetch(&mut self, credit: Credit) -> Result<Vec<Received>> {
        self.clear_spill().await?;
        let (mut fetched, mut left) = (Vec::new(), credit);
        // Artemis also ends a drain when its socket is full, so only an empty one proves anything.
        while left.count > 0 && left.bytes > 0 {
            let mut doubtful = self.drain_lingers;
            doubtful |= self.drain(left.count, left.bytes).await?;
            match self.link.arrived()? {
                none if none.is_empty() && !doubtful => break,
                none if none.is_empty() => {
                    // The end of the earlier drain may have ended this one, whose own end would
                    // then cut the next short. Under plain credit it passes with no effect.
                    self.grant(left).await?;
                    let _ = timeout(LINGER, self.link.arrival()).await;
                }
                deliveries => {
                    let more = self.admit(deliveries)?;
                    let weight = more.iter().map(|received| received.message.weight()).sum();
                    left.count = left.count.saturating_sub(more.len());
                    left.bytes = left.bytes.saturating_sub(weight);
                    fetched.extend(more);
                }
            }
        }
        Ok(fetched)
    }

    async fn rest(&mut self) -> Result<Vec<Received>> {
        self.drain(0, 0).await?;
        let deliveries = self.link.arrived()?;
        self.admit(deliveries)
    }

    async fn settle(&mut self, tags: Vec<Tag>, settlement: Settlement) -> Result<Confirmation> {
        if settlement != Settlement::Acknowledge {
            // A lost connection gives them back as well, so there is nothing to wait for.
            self.give_back(tags, settlement)?;
            return Ok(answered(Ok(())));
        }
        let (ids, unconfirmed) = self.start_removing(&tags);
        let outlasts_link = !self.spec.destination.is_topic() || self.spec.durable.is_some();
        if outlasts_link && self.peer.dialect == Dialect::Jms {
            return Ok(unconfirmed.until(self.controller().await?.acknowledge(&self.link, ids)));
        }
        self.link.settle(&ids, &DeliveryState::Accepted(Accepted {}))?;
        Ok(unconfirmed.until(answered(Ok(()))))
    }

    async fn commit(
        &mut self,
        tags: Vec<Tag>,
        sends: Vec<(Destination, Message)>,
    ) -> Result<Confirmation> {
        let transaction = self.controller().await?.declare().await?;
        if let Err(cause) = self.post(&transaction, sends).await {
            transaction.roll_back().await;
            return Err(cause);
        }
        let (ids, unconfirmed) = self.start_removing(&tags);
        Ok(unconfirmed.until(transaction.commit(&self.link, ids).await?))
    }

    async fn close(mut self: Box<Self>) {
        // Artemis would not count what is left on a link that closes in good order.
        if !self.held.is_empty() && self.drain(0, 0).await.is_ok() {
            let _ = self.give_back(self.held.keys().copied().collect(), Settlement::Release);
        }
        self.channel.end().await;
    }
}

impl Drop for Taker {
    fn drop(&mut self) {
        // Artemis does not always count what a broken connection held.
        drop(self.start_removing(&Vec::from_iter(self.held.keys().copied())));
        self.peer.replies.lock().remove(&self.spec.destination);
    }
}

fn modified(failed: bool, undeliverable_here: bool) -> DeliveryState {
    DeliveryState::Modified(Modified {
        delivery_failed: Some(failed),
        undeliverable_here: Some(undeliverable_here),
        message_annotations: None,
    })
}
