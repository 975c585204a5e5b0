//! The books of one subscription: what has arrived, what is held, and how much to ask for. No I/O.

use std::{collections::VecDeque, hash::BuildHasher, mem, sync::Arc};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    message::time,
    numbered::Numbered,
    provider::{Credit, Received, Settlement, SubscriptionSpec, Tag},
};

/// What may arrive before anybody has said how many bytes there is room for.
const GRANT_BYTES: usize = 2 << 20;
/// How much faster than it was last seen to carry a subscription may be asked to go.
const GROWTH: usize = 4;
const REFUNDS_KEPT: usize = 50_000;

pub(super) struct Stock {
    arrived: VecDeque<Received>,
    arrived_bytes: usize,
    /// Everything unsettled, also what has only arrived.
    held: Numbered<Mark>,
    /// Tags are our own, since a reader's change with each delivery and so say nothing of order.
    last_tag: Tag,
    /// The tags of released messages by identity, which they get back when they come again.
    released: FxHashMap<u64, Tag>,
    /// The weight of the heavy ones among recent messages.
    heavy: usize,
    /// Starts low, since credit is in messages and their weight is unknown.
    most_at_once: usize,
    backlog: u64,
    refunds: Option<Arc<Refunds>>,
}

/// Tells a message from others when it comes again, with how often it was returned unseen.
#[derive(Clone, Copy)]
struct Mark {
    reader_tag: Tag,
    identity: u64,
    returns: u32,
}

/// The latest messages that this process returned unseen, to a broker that counts that.
#[derive(Default)]
pub struct Refunds(Mutex<[FxHashMap<u64, u32>; 2]>);

impl Stock {
    pub fn new(spec: &SubscriptionSpec, refunds: Option<Arc<Refunds>>) -> Self {
        Self {
            arrived: VecDeque::new(),
            arrived_bytes: 0,
            held: Numbered::default(),
            last_tag: 0,
            released: FxHashMap::default(),
            heavy: 0,
            most_at_once: 1,
            backlog: FxBuildHasher.hash_one((&spec.destination, &spec.durable)),
            refunds,
        }
    }

    pub fn has_arrivals(&self) -> bool {
        !self.arrived.is_empty()
    }

    /// The reader's tags for those of `tags` that are held, and for what nobody has fetched.
    pub fn leased(&self, tags: &[Tag]) -> Vec<Tag> {
        let unseen = self.arrived.iter().map(|received| &received.tag);
        tags.iter().chain(unseen).filter_map(|tag| Some(self.held.get(*tag)?.reader_tag)).collect()
    }

    /// The credit for a taker that waits for `count` messages.
    pub fn grant(&self, count: usize) -> Credit {
        self.paced(Credit { count, bytes: GRANT_BYTES })
    }

    /// What to ask the broker for next, unless the arrivals fill `credit`.
    pub fn next_round(&self, credit: Credit) -> Option<Credit> {
        let count = credit.count.saturating_sub(self.arrived.len());
        let bytes = credit.bytes.max(1).saturating_sub(self.arrived_bytes);
        (count > 0 && bytes > 0).then(|| self.paced(Credit { count, bytes }))
    }

    fn paced(&self, Credit { count, bytes }: Credit) -> Credit {
        let fitting = bytes.div_ceil(self.heavy.max(1));
        Credit { count: count.min(fitting).min(self.most_at_once), bytes }
    }

    /// Returns their weight.
    pub fn handle_arrivals(&mut self, mut arrivals: Vec<Received>) -> usize {
        let (mut bytes, mut heaviest) = (0, 0);
        for received in &mut arrivals {
            let weight = received.message.weight();
            (bytes, heaviest) = (bytes + weight, heaviest.max(weight));
            let mark = self.mark(received);
            if received.delivery_count > 1 {
                received.delivery_count =
                    received.delivery_count.saturating_sub(mark.returns).max(1);
            }
            self.last_tag += 1;
            received.tag = self.released.remove(&mark.identity).unwrap_or(self.last_tag);
            self.held.insert(received.tag, mark);
        }
        if !arrivals.is_empty() {
            self.heavy = heaviest.max(self.heavy / 2);
            self.most_at_once = self.most_at_once.max(arrivals.len() * GROWTH);
        }
        self.arrived_bytes += bytes;
        match self.arrived.is_empty() {
            true => self.arrived = arrivals.into(),
            false => self.arrived.extend(arrivals),
        }
        bytes
    }

    fn mark(&self, Received { tag, message, delivery_count }: &Received) -> Mark {
        let sent = message.send_time.as_ref().map(time::millis);
        let identity = FxBuildHasher.hash_one((self.backlog, &message.id, sent));
        let refunds = self.refunds.as_ref().filter(|_| *delivery_count > 1);
        Mark { reader_tag: *tag, identity, returns: refunds.map_or(0, |all| all.take(identity)) }
    }

    pub fn take(&mut self, credit: Credit) -> Vec<Received> {
        let (mut count, mut bytes) = (0, 0);
        for received in self.arrived.iter().take(credit.count) {
            (count, bytes) = (count + 1, bytes + received.message.weight());
            if bytes >= credit.bytes {
                break;
            }
        }
        self.arrived_bytes -= bytes;
        match count == self.arrived.len() {
            true => mem::take(&mut self.arrived).into(),
            false => self.arrived.drain(..count).collect(),
        }
    }

    /// Drops the arrivals that nobody fetched, and returns their tags.
    pub fn take_unseen(&mut self) -> Vec<Tag> {
        self.arrived_bytes = 0;
        self.arrived.drain(..).map(|received| received.tag).collect()
    }

    /// As [`take_unseen`](Self::take_unseen), where the broker takes them back by itself.
    pub fn forget_unseen(&mut self) {
        let unseen = self.take_unseen();
        self.handle_settled(unseen, Settlement::Return);
    }

    /// The unsettled messages that were fetched, in order.
    pub fn handed_out(&self) -> Vec<Tag> {
        let mut held = self.held.clone();
        for received in &self.arrived {
            held.remove(received.tag);
        }
        held.remove_if(|_| true).into_iter().map(|(tag, _)| tag).collect()
    }

    /// Takes messages off the books, and returns the reader's tags for those that were on them.
    pub fn handle_settled(&mut self, mut tags: Vec<Tag>, settlement: Settlement) -> Vec<Tag> {
        // Others may take what is released, so some never come again.
        if self.released.len() > REFUNDS_KEPT {
            self.released.clear();
        }
        tags.retain_mut(|tag| {
            let Some(Mark { reader_tag, identity, returns }) = self.held.remove(*tag) else {
                return false;
            };
            if settlement == Settlement::Release {
                self.released.insert(identity, *tag);
            }
            *tag = reader_tag;
            let returns = returns + u32::from(settlement == Settlement::Return);
            if let Some(refunds) = &self.refunds
                && settlement != Settlement::Acknowledge
                && returns > 0
            {
                refunds.put(identity, returns);
            }
            true
        });
        tags
    }
}

impl Refunds {
    pub fn put(&self, identity: u64, returns: u32) {
        let [newer, older] = &mut *self.0.lock();
        if newer.len() >= REFUNDS_KEPT {
            *older = mem::take(newer);
        }
        newer.insert(identity, returns);
    }

    pub fn take(&self, identity: u64) -> u32 {
        self.0.lock().iter_mut().find_map(|kept| kept.remove(&identity)).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{Destination, Message};

    const PLENTY: Credit = Credit { count: 1000, bytes: 4 << 20 };

    fn stock() -> Stock {
        let destination = Destination::queue("orders");
        let spec = SubscriptionSpec { destination, durable: None, selector: None };
        Stock::new(&spec, Some(Arc::default()))
    }

    fn received(tag: Tag, delivery_count: u32, size: usize) -> Received {
        let message =
            Message { id: "one".into(), body: vec![0; size].into(), ..Message::default() };
        Received { tag, message, delivery_count }
    }

    #[test]
    fn a_return_costs_no_delivery_and_a_release_does_but_keeps_the_tag() {
        let mut stock = stock();
        let rounds =
            [Settlement::Return, Settlement::Release, Settlement::Return, Settlement::Return];
        let mut counts = Vec::new();
        for (tag, settlement) in (1..).zip(rounds) {
            stock.handle_arrivals(vec![received(tag, tag as u32, 0)]);
            let taken = stock.take(PLENTY).remove(0);
            counts.push((taken.tag, taken.delivery_count));
            assert_eq!(stock.handle_settled(vec![taken.tag; 2], settlement), [tag]);
        }
        assert_eq!(counts, [(1, 1), (2, 1), (2, 2), (4, 2)]);
    }

    #[test]
    fn credit_starts_low_and_follows_the_weight_of_messages() {
        let (mut light, mut heavy) = (stock(), stock());
        assert_eq!(light.next_round(PLENTY).unwrap().count, 1);
        light.handle_arrivals((0..100).map(|tag| received(tag, 1, 10)).collect());
        assert_eq!(light.next_round(PLENTY).unwrap().count, 400);
        heavy.handle_arrivals(vec![received(0, 1, 1 << 20)]);
        assert_eq!(heavy.next_round(PLENTY).unwrap().count, 3);
        heavy.handle_arrivals(vec![received(1, 1, 3 << 20)]);
        assert_eq!(heavy.next_round(PLENTY), None);
    }
}
