//! The broker's memory. Recovery and the writer change it by the same [`State::apply`]. No I/O.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
};

use prost::Message as _;
use rustc_hash::FxHashMap;

use super::{
    queue::{Link, Queue},
    record::{Address, LANES, Note, REMOVED, Slot},
    segments::Segments,
};
use crate::{
    error::{Error, Reason, Result},
    message::Destination,
    provider::{Backlog, Depth, Tag},
    selector::Selector,
};

/// Empty queues stay listed until there are this many, so that one-off reply queues cannot pile up.
const QUEUES_BEFORE_SWEEP: usize = 10_000;

#[derive(Clone)]
pub struct Subscriber {
    pub backlog: u64,
    pub durable: Option<String>,
    pub selector: Option<Selector>,
}

/// How many stored messages name each body.
#[derive(Default)]
pub struct Bodies(HashMap<String, usize>);

impl Bodies {
    pub fn pin(&mut self, body: &str, count: usize) {
        if count > 0 {
            *self.0.entry(body.to_owned()).or_default() += count;
        }
    }

    pub fn unpin(&mut self, body: &str) {
        match self.0.get_mut(body) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.0.remove(body)),
        }
    }

    pub fn contains(&self, body: &str) -> bool {
        self.0.contains_key(body)
    }
}

#[derive(Default)]
pub struct State {
    /// Every backlog. A topic subscription's id is also its name in the log.
    pub backlogs: FxHashMap<u64, Queue>,
    pub segments: Segments,
    pub bodies: Bodies,
    /// To be notified once the lock is released.
    pub woken: Vec<Arc<Link>>,
    /// Why the broker no longer works, once it does not.
    pub stopped: Option<Error>,
    queues: BTreeMap<String, u64>,
    topics: BTreeMap<Destination, Arc<Vec<Subscriber>>>,
    /// The topics of the subscriptions that are not durable.
    transient: FxHashMap<u64, Destination>,
    last_id: u64,
    queues_after_sweep: usize,
}

impl State {
    pub fn check_running(&self) -> Result<()> {
        self.stopped.clone().map_or(Ok(()), Err)
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Makes durable records of `segment` take effect.
    pub fn apply<'a>(
        &mut self,
        segment: u64,
        records: impl Iterator<Item = (Slot, &'a [u8])>,
        now: i64,
    ) {
        const MAX_RUN: usize = 4096;
        let (mut records, mut note, mut run) = (records.peekable(), Note::default(), Vec::new());
        while let Some((slot, encoded)) = records.next() {
            run.clear();
            run.push(slot);
            while run.len() < MAX_RUN
                && let Some((slot, _)) = records.next_if(|&(_, next)| next == encoded)
            {
                run.push(slot);
            }
            note.clear();
            if note.merge(encoded).is_err() || note.lane >= LANES {
                tracing::error!(segment, slot.offset, "the log has a record of an unknown kind");
            } else if note.is_mark() {
                self.apply_mark(segment, &note);
            } else {
                self.apply_messages(segment, &note, &run, now);
            }
        }
    }

    fn apply_messages(&mut self, segment: u64, note: &Note, slots: &[Slot], now: i64) {
        let queue = (!note.queue.is_empty()).then(|| self.queue(&note.queue));
        let mut copies = 0;
        for &id in queue.iter().chain(&note.subscriptions) {
            // An id that the log mentions is never given to another subscription.
            self.last_id = self.last_id.max(id);
            let addressed = |backlog: &&mut Queue| {
                queue.is_some() || backlog.address == Address::Subscription(id)
            };
            if let Some(backlog) = self.backlogs.get_mut(&id).filter(addressed) {
                backlog.push(note, segment, slots, now);
                backlog.wake(&mut self.woken);
                copies += 1;
            }
        }
        if !note.body.is_empty() {
            self.bodies.pin(&note.body, copies * slots.len());
        }
        if let Some(segment) = self.segments.by_id.get_mut(&segment) {
            segment.add(slots, copies as u64);
        }
    }

    fn apply_mark(&mut self, segment: u64, note: &Note) {
        let address = note.address();
        let id = match &address {
            Address::Queue(name) => self.queues.get(name).copied(),
            Address::Subscription(id) => Some(*id),
        };
        let backlog = id.and_then(|id| self.backlogs.get_mut(&id));
        let (Some(id), Some(backlog)) = (id, backlog.filter(|b| b.address == address)) else {
            return;
        };
        let mut marked = Vec::new();
        match note.deliveries as u16 {
            REMOVED => marked = self.remove(id, note.marked()),
            deliveries => backlog.entries.update(note.marked(), |_, home, entry| {
                entry.deliveries = entry.deliveries.max(deliveries);
                marked.extend(Some(home).filter(|home| marked.last() != Some(home)));
            }),
        }
        if let Some(marking) = self.segments.by_id.get_mut(&segment) {
            marking.marks_on.extend(marked.into_iter().filter(|&home| home != segment));
        }
    }

    /// Removes messages from a backlog, and returns the segments that they were in.
    pub fn remove(&mut self, backlog: u64, tags: impl IntoIterator<Item = Tag>) -> Vec<u64> {
        let Some(backlog) = self.backlogs.get_mut(&backlog) else { return Vec::new() };
        let mut freed: Vec<(u64, u64)> = Vec::new();
        backlog.remove(tags, |segment, len, body| {
            match freed.last_mut() {
                Some((last, bytes)) if *last == segment => *bytes += u64::from(len),
                _ => freed.push((segment, len.into())),
            }
            body.inspect(|body| self.bodies.unpin(body));
        });
        freed.iter().for_each(|&(segment, bytes)| self.segments.release(segment, bytes));
        freed.into_iter().map(|(segment, _)| segment).collect()
    }

    /// Puts taken messages back.
    pub fn restore(&mut self, backlog: u64, tags: &[Tag]) {
        if let Some(backlog) = self.backlogs.get_mut(&backlog).filter(|_| !tags.is_empty()) {
            backlog.restore(tags);
            backlog.wake(&mut self.woken);
        }
    }

    /// The backlog of a queue, made if it is missing.
    pub fn queue(&mut self, name: &str) -> u64 {
        if let Some(&id) = self.queues.get(name) {
            return id;
        }
        if self.queues.len() >= QUEUES_BEFORE_SWEEP.max(2 * self.queues_after_sweep) {
            self.sweep_queues();
        }
        let id = self.new_id();
        self.queues.insert(name.to_owned(), id);
        self.backlogs.insert(id, Queue::new(Address::Queue(name.to_owned())));
        id
    }

    /// Forgets the queues that have neither messages nor subscriptions.
    pub fn sweep_queues(&mut self) {
        self.queues.retain(|_, id| {
            !(self.backlogs.get(id).is_some_and(Queue::is_unused)
                && self.backlogs.remove(id).is_some())
        });
        self.queues_after_sweep = self.queues.len();
    }

    pub fn subscribers(&self, topic: &Destination) -> Option<Arc<Vec<Subscriber>>> {
        self.topics.get(topic).cloned()
    }

    pub fn durable(&self, topic: &Destination, name: &str) -> Option<&Subscriber> {
        self.topics.get(topic)?.iter().find(|known| known.durable.as_deref() == Some(name))
    }

    pub fn find(&self, backlog: &Backlog) -> Option<u64> {
        if backlog.destination.is_topic() {
            Some(self.durable(&backlog.destination, backlog.durable.as_ref()?)?.backlog)
        } else {
            self.queues.get(backlog.destination.name()).copied()
        }
    }

    /// Adds a subscriber to a topic, or gives one its new selector.
    pub fn subscribe(&mut self, topic: &Destination, subscriber: Subscriber) {
        let id = subscriber.backlog;
        self.last_id = self.last_id.max(id);
        self.backlogs.entry(id).or_insert_with(|| Queue::new(Address::Subscription(id)));
        if subscriber.durable.is_none() {
            self.transient.insert(id, topic.clone());
        }
        let subscribers = Arc::make_mut(self.topics.entry(topic.clone()).or_default());
        subscribers.retain(|known| known.backlog != id);
        subscribers.push(subscriber);
    }

    /// Removes a subscriber with its backlog, and ends what is attached to it.
    pub fn unsubscribe(&mut self, topic: &Destination, id: u64) {
        if let Some(subscribers) = self.topics.get_mut(topic) {
            Arc::make_mut(subscribers).retain(|known| known.backlog != id);
            if subscribers.is_empty() {
                self.topics.remove(topic);
            }
        }
        let Some(backlog) = self.backlogs.remove(&id) else { return };
        backlog.entries.usage().for_each(|(segment, bytes)| self.segments.release(segment, bytes));
        backlog.bodies.values().for_each(|body| self.bodies.unpin(body));
        for link in backlog.links() {
            self.end(&link, &Reason::NotFound.because("the durable subscription was removed"));
        }
    }

    pub fn attach(&mut self, backlog: u64, selective: bool) -> Result<Arc<Link>> {
        self.check_running()?;
        let id = self.new_id();
        let missing = || Reason::NotFound.because("the subscription was removed");
        let queue = self.backlogs.get_mut(&backlog).ok_or_else(missing)?;
        let link = Arc::new(Link {
            id,
            backlog,
            address: queue.address.clone(),
            ended: Default::default(),
            lost_write: Default::default(),
            wake: Default::default(),
        });
        queue.attach(link.clone(), selective);
        Ok(link)
    }

    /// The backlog of a subscription that has not ended.
    pub fn attached(&mut self, link: &Link) -> Result<&mut Queue> {
        match link.ended.get() {
            Some(cause) => Err(cause.clone()),
            None => self.backlogs.get_mut(&link.backlog).ok_or_else(Error::shutting_down),
        }
    }

    /// Ends a subscription and gives back what it holds.
    pub fn end(&mut self, link: &Arc<Link>, cause: &Error) {
        if link.ended.set(cause.clone()).is_err() {
            return;
        }
        self.woken.push(link.clone());
        if let Some(backlog) = self.backlogs.get_mut(&link.backlog) {
            backlog.detach(link);
            backlog.wake(&mut self.woken);
        }
        if let Some(topic) = self.transient.remove(&link.backlog) {
            self.unsubscribe(&topic, link.backlog);
        }
    }

    /// Ends every subscription and refuses new ones.
    pub fn stop(&mut self, cause: &Error) {
        self.stopped.get_or_insert_with(|| cause.clone());
        let links: Vec<_> = self.backlogs.values().flat_map(Queue::links).collect();
        links.iter().for_each(|link| self.end(link, cause));
    }

    pub fn depth(&self, destination: &Destination) -> Option<Depth> {
        let len = |id: &u64| self.backlogs.get(id).map_or(0, |backlog| backlog.entries.len());
        let mut durable = Vec::new();
        let messages = if destination.is_topic() {
            let subscribers = self.topics.get(destination)?.iter();
            durable.extend(subscribers.filter_map(|s| Some((s.durable.clone()?, len(&s.backlog)))));
            durable.sort_unstable();
            durable.iter().map(|(_, count)| count).sum()
        } else {
            len(self.queues.get(destination.name())?)
        };
        Some(Depth { destination: destination.clone(), messages, durable })
    }

    pub fn destinations(&self, after: &str, limit: usize) -> Vec<Depth> {
        let queues = self.queues.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let topics = self.topics.keys().filter(|topic| topic.as_str() > after).take(limit);
        let mut names: Vec<_> =
            queues.take(limit).map(|(name, _)| Destination::queue(name)).collect();
        names.extend(topics.cloned());
        names.sort_unstable();
        names.iter().take(limit).filter_map(|name| self.depth(name)).collect()
    }
}
