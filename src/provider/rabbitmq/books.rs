//! What one channel holds, and what it has given back. No I/O.
//!
//! A quorum queue keeps given-back messages in a line of their own, ahead of those that it has
//! never delivered, in the order in which they came back. It counts each as a delivery. What a
//! lost channel held comes back last, so it can stand behind newer messages.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::BuildHasher,
    sync::Arc,
};

use bytes::Bytes;
use lapin::{BasicProperties, message::Delivery};
use rustc_hash::FxBuildHasher;

use super::{Config, codec};
use crate::{
    message::time,
    provider::{Received, Tag},
};

/// Settles `tag`, and with `multiple` all that is held below it too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    pub tag: Tag,
    pub multiple: bool,
}

pub struct Books {
    config: Arc<Config>,
    queue: u64,
    /// How often the broker may have had a message back before it is worn.
    wear_limit: u32,
    held: BTreeMap<Tag, Held>,
    /// The identity and place of what was given back and has not come again, in order.
    line: VecDeque<(u64, Tag)>,
    /// The broker's line may have messages that this one does not show.
    strangers: bool,
}

struct Held {
    /// Tells the message from others when it comes again.
    identity: u64,
    /// The tag of its first delivery on this channel.
    place: Tag,
    /// Its sender's number for it, if it was given back before.
    sequence: Option<i64>,
    consumer: u64,
    /// Its deliveries that nobody saw.
    unseen: u32,
    worn: Option<Box<Worn>>,
}

/// A message that the broker may drop if it is given back much more.
#[derive(Clone)]
pub struct Worn {
    pub properties: BasicProperties,
    pub body: Bytes,
    /// With this one.
    pub deliveries: u32,
}

impl Books {
    pub fn new(config: Arc<Config>, queue: &str, wear_limit: u32) -> Self {
        let (queue, held, line) = (FxBuildHasher.hash_one(queue), BTreeMap::new(), VecDeque::new());
        Self { config, queue, wear_limit, held, line, strangers: false }
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn handle_delivery(&mut self, delivery: Delivery, consumer: u64) -> Received {
        let Delivery { delivery_tag: tag, redelivered, properties, data, .. } = delivery;
        let message = codec::decode(&properties, data.into());
        let nameless = message.id.is_empty().then_some(&message.body);
        let sent = message.send_time.as_ref().map(time::millis);
        let identity = FxBuildHasher.hash_one((self.queue, &message.id, sent, nameless));
        // `None` from a classic queue, which does not count.
        let returns = if redelivered { codec::times_given_back(&properties) } else { Some(0) };
        let (mut place, mut unseen, mut sequence) = (tag, 0, None);
        if returns.is_some_and(|returns| returns > 0) {
            place = self.leave_line(identity).unwrap_or(tag);
            unseen = self.config.refunds.take(identity);
            sequence = codec::sequence(&properties);
        } else {
            self.handle_end_of_line();
        }
        let earlier = codec::earlier_deliveries(&properties);
        let count = |returns: u32| returns.saturating_sub(unseen).saturating_add(earlier);
        let deliveries = returns.map_or(0, |returns| count(returns).saturating_add(1));
        let worn = returns.is_some_and(|returns| returns >= self.wear_limit);
        let worn =
            worn.then(|| Box::new(Worn { properties, body: message.body.clone(), deliveries }));
        self.held.insert(tag, Held { identity, place, sequence, consumer, unseen, worn });
        Received { tag, message, delivery_count: deliveries }
    }

    /// Those that stood before it have gone to other consumers.
    fn leave_line(&mut self, identity: u64) -> Option<Tag> {
        let position = self.line.iter().position(|(other, _)| *other == identity);
        self.strangers |= position.is_none();
        self.line.drain(..=position?).next_back().map(|(_, place)| place)
    }

    pub fn handle_end_of_line(&mut self) {
        self.line.clear();
        self.strangers = false;
    }

    pub fn handle_strangers(&mut self) {
        self.strangers = true;
    }

    /// How many messages are known to stand in the broker's line; `None` if it is empty.
    pub fn line(&self) -> Option<usize> {
        (self.strangers || !self.line.is_empty()).then_some(self.line.len())
    }

    /// Whether these could end up behind newer messages, if they were given back now.
    pub fn would_lose_place(&self, tags: &[Tag]) -> bool {
        let last = self.line.back().map_or(0, |(_, place)| *place);
        self.strangers || tags.iter().any(|tag| self.held.get(tag).is_some_and(|h| h.place < last))
    }

    /// Notes that nobody saw these deliveries.
    pub fn handle_unseen(&mut self, tags: &[Tag]) {
        for tag in tags {
            let Some(held) = self.held.get_mut(tag) else { continue };
            held.unseen += 1;
            if let Some(worn) = &mut held.worn {
                worn.deliveries = worn.deliveries.saturating_sub(1);
            }
        }
    }

    pub fn place(&self, tag: Tag) -> Option<Tag> {
        Some(self.held.get(&tag)?.place)
    }

    /// Has each sender's messages from the line change places, into the order that it sent them in.
    /// Nothing tells the order of two senders, whose clocks may differ.
    pub fn restore_order(&mut self) {
        let mut numbered: Vec<_> =
            self.held.values_mut().filter(|held| held.sequence.is_some()).collect();
        numbered.sort_by_key(|held| held.sequence);
        let sender = |held: &Held| held.sequence.map(|sequence| sequence >> codec::COUNT_BITS);
        for sent in numbered.chunk_by_mut(|one, next| sender(one) == sender(next)) {
            let mut places: Vec<_> = sent.iter().map(|held| held.place).collect();
            places.sort_unstable();
            sent.iter_mut().zip(places).for_each(|(held, place)| held.place = place);
        }
    }

    pub fn worn(&self, tag: Tag) -> Option<&Worn> {
        self.held.get(&tag)?.worn.as_deref()
    }

    /// Delivers a worn message again without the broker.
    pub fn repeat(&mut self, tag: Tag) -> Option<Received> {
        let worn = self.held.get_mut(&tag)?.worn.as_mut()?;
        worn.deliveries = worn.deliveries.saturating_add(1);
        let message = codec::decode(&worn.properties, worn.body.clone());
        Some(Received { tag, message, delivery_count: worn.deliveries })
    }

    /// The frames to send, and how many of the messages are those of `consumer`.
    pub fn handle_acknowledged(
        &mut self,
        mut tags: Vec<Tag>,
        consumer: u64,
    ) -> (Vec<Frame>, usize) {
        tags.sort_unstable();
        let mut freed = 0;
        let frames = self.settle(&tags, |held| freed += usize::from(held.consumer == consumer));
        (frames, freed)
    }

    /// The frames that give these back in this order, in runs of one consumer, each with its length.
    pub fn handle_given_back(&mut self, tags: &[Tag]) -> Vec<(Vec<Frame>, usize)> {
        let consumer = |tag: &Tag| self.held.get(tag).map(|held| held.consumer);
        let runs: Vec<_> = tags.chunk_by(|one, next| consumer(one) == consumer(next)).collect();
        let mut gone = Vec::with_capacity(tags.len());
        let settle = |run: &[Tag]| (self.settle(run, |held| gone.push(held)), run.len());
        let runs = runs.into_iter().map(settle).collect();
        for held in gone {
            self.line.push_back((held.identity, held.place));
            self.refund(&held);
        }
        runs
    }

    fn settle(&mut self, tags: &[Tag], mut gone: impl FnMut(Held)) -> Vec<Frame> {
        let mut frames: Vec<Frame> = Vec::new();
        for &tag in tags {
            let multiple = self.held.first_key_value().is_some_and(|(lowest, _)| *lowest == tag);
            let Some(held) = self.held.remove(&tag) else { continue };
            gone(held);
            match frames.last_mut() {
                Some(last) if multiple && last.multiple => last.tag = tag,
                _ => frames.push(Frame { tag, multiple }),
            }
        }
        frames
    }

    fn refund(&self, held: &Held) {
        if held.unseen > 0 {
            self.config.refunds.put(held.identity, held.unseen);
        }
    }
}

/// The broker takes back what a closed channel held.
impl Drop for Books {
    fn drop(&mut self) {
        self.held.values().for_each(|held| self.refund(held));
    }
}
