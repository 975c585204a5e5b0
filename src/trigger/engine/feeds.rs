//! A trigger's receivers, and taking messages from them.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use super::{Engine, job::Job};
use crate::{
    connection::Connection,
    message::dead_letter::{self, Origin},
    provider::{SubscriptionSpec, selects},
    receiver::{Ask, Demand, Level, Options, Receiver, Restraint, Share, Standing, Ticket},
    trigger::backlog::replay_backlog,
};

/// How many jobs a concurrent trigger holds beyond its capacity, waiting for their group, a retry
/// or a service, so that the others can go on. Its sources share them equally.
const MAX_WAITING: usize = 1024;

/// One receiver. It lives on while a job from it is unsettled.
pub struct Feed {
    pub receiver: Receiver,
    /// `None` for the replay queue, whose messages say where they came from.
    pub origin: Option<Arc<Origin>>,
    /// How many of the trigger's jobs came from it.
    pub(super) jobs: AtomicUsize,
    /// Its latest part of an AND join had to wait for others.
    pub(super) is_ahead: AtomicBool,
}

/// A feed that the trigger takes from.
pub struct Inlet {
    pub feed: Arc<Feed>,
    demand: Demand,
    /// It had nothing at its last turn. It keeps fetching even if the other sources take all the
    /// room, or they would starve it.
    missed_turn: bool,
    standing: Standing,
}

/// Tickets gathered by feed, so that each broker hears of them at once.
#[derive(Default)]
pub struct Tickets(Vec<(Arc<Feed>, Vec<Ticket>)>);

impl Feed {
    pub fn connection(&self) -> &Arc<Connection> {
        &self.receiver.options().connection
    }

    /// Whether a job of another feed would come through this one if it went back to its broker.
    fn would_bring(&self, job: &Job) -> bool {
        let (own, other) =
            (&self.receiver.options().subscription, &job.feed.receiver.options().subscription);
        Arc::ptr_eq(self.connection(), job.feed.connection())
            && (&own.destination, &own.durable) == (&other.destination, &other.durable)
            && selects(own.selector.as_ref(), &job.part.message)
    }
}

impl Tickets {
    pub fn add(&mut self, feed: &Arc<Feed>, ticket: Option<Ticket>) {
        let Some(ticket) = ticket else { return };
        match self.0.iter_mut().find(|(known, _)| Arc::ptr_eq(known, feed)) {
            Some((_, tickets)) => tickets.push(ticket),
            None => self.0.push((feed.clone(), vec![ticket])),
        }
    }

    pub fn drain<T>(&mut self, mut tell: impl FnMut(&Receiver, &[Ticket]) -> T) -> Vec<T> {
        self.0.drain(..).map(|(feed, tickets)| tell(&feed.receiver, &tickets)).collect()
    }
}

impl Engine {
    /// Brings the receivers in line with the plan and the state, keeping those that stay the same.
    pub(super) fn connect(&mut self) {
        let plan = self.plan.clone();
        let mut wanted = Vec::new();
        if !self.draining {
            wanted.extend(
                plan.sources.iter().map(|s| (s.subscription.clone(), Some(s.origin.clone()))),
            );
            if self.record.replays {
                wanted.push((replay_backlog(&plan.name), None));
            }
        }
        let mut old = mem::take(&mut self.inlets);
        old.append(&mut self.resting);
        let mut keep = |subscription: &SubscriptionSpec| {
            let same = old.iter().position(|Inlet { feed, .. }| {
                Arc::ptr_eq(feed.connection(), &plan.connection)
                    && feed.receiver.options().subscription == *subscription
            });
            same.map(|index| old.remove(index))
        };
        let kept: Vec<_> = wanted.iter().map(|(subscription, _)| keep(subscription)).collect();
        old.iter().for_each(|inlet| inlet.feed.receiver.retire());
        let (mut feeds, count) = (Vec::new(), wanted.len());
        for (kept, (subscription, origin)) in kept.into_iter().zip(wanted) {
            let inlet = kept.unwrap_or_else(|| self.open(subscription, origin));
            let receiver = &inlet.feed.receiver;
            receiver.tune(plan.tuning);
            receiver.set_share(self.share(self.capacity(plan.concurrency), count));
            receiver.restrain(self.restraint());
            if self.record.halt.is_some() {
                receiver.give_back();
            }
            feeds.push(inlet.feed.clone());
            self.inlets.push(inlet);
        }
        self.sort_inlets();
        let mut view = self.clerk.handle.view.lock();
        for Inlet { feed: gone, .. } in old {
            let name = &gone.receiver.options().name;
            let replaced = feeds.iter().any(|feed| feed.receiver.options().name == *name);
            if !replaced && (self.deleted || !self.draining) {
                gone.receiver.forget_order();
            }
            view.other_dead_letters += gone.receiver.status().dead_lettered;
        }
        view.feeds = feeds;
    }

    /// What the trigger's own state asks of its receivers.
    fn restraint(&self) -> Option<Restraint> {
        if let Some(cause) = self.standby().filter(|_| !self.record.disabled) {
            return Some(Restraint::new(Level::Aside, format!("on standby, since {cause}")));
        }
        let level = if self.record.disabled { Level::Disabled } else { Level::Paused };
        self.record.cause().map(|cause| Restraint::new(level, format!("its trigger: {cause}")))
    }

    /// How many jobs run at once, in invocations or in one send.
    fn capacity(&self, concurrency: usize) -> usize {
        (concurrency * self.plan.batch_size).max(self.plan.send_batch)
    }

    /// How many jobs the trigger holds at most, and how many of them one of its `sources` may give.
    fn share(&self, capacity: usize, sources: usize) -> Share {
        let ack_mode = self.plan.ack_mode;
        if self.plan.is_serial() {
            return Share { capacity, partition: capacity, ack_mode, serial: true };
        }
        let partition = capacity + MAX_WAITING / sources.max(1);
        Share { capacity: partition * sources, partition, ack_mode, serial: false }
    }

    fn open(&self, subscription: SubscriptionSpec, origin: Option<Arc<Origin>>) -> Inlet {
        let source = origin.as_ref().map_or(subscription.destination.as_str(), |o| &o.source);
        let options = Options {
            name: format!("triggers/{}/{}", self.plan.name, source.replace(' ', "#")),
            lasting: true,
            serial: self.plan.is_serial(),
            connection: self.plan.connection.clone(),
            subscription,
            dead_letter_queue: dead_letter::queue_of_trigger(&self.plan.name),
            origin: origin.as_deref().cloned(),
            idle_limit: None,
            taker: self.clerk.handle.wake.clone(),
        };
        let context = &self.clerk.context;
        let receiver = Receiver::start(context, options, self.plan.tuning, self.restraint());
        let demand = receiver.demand(0);
        let (jobs, is_ahead) = Default::default();
        let feed = Arc::new(Feed { receiver, origin, jobs, is_ahead });
        Inlet { feed, demand, missed_turn: false, standing: Standing::default() }
    }

    /// Sets aside the inlets that are to hold nothing, and lets go of the jobs that no longer have one.
    fn sort_inlets(&mut self) {
        self.inlets.append(&mut self.resting);
        let rests = |inlet: &mut Inlet| {
            inlet.standing = inlet.feed.receiver.standing();
            inlet.standing.level.is_some_and(Level::gives_back)
        };
        self.resting.extend(self.inlets.extract_if(.., rests));
        for inlet in &mut self.resting {
            inlet.missed_turn = false;
            inlet.demand.set(0);
        }
        self.review_jobs();
    }

    /// Leaves what has been prefetched to others, and fetches no more until there is room.
    pub(super) fn give_back_prefetched(&mut self) {
        for inlet in &mut self.inlets {
            if mem::take(&mut inlet.missed_turn) {
                inlet.demand.set(0);
            }
            inlet.feed.receiver.give_back();
        }
    }

    /// Follows the receivers. The waiting jobs of a subscription that was lost will come again.
    pub(super) fn notice_losses(&mut self) {
        let changed = |inlet: &Inlet| inlet.standing != inlet.feed.receiver.standing();
        if self.inlets.iter().chain(&self.resting).any(changed) {
            self.sort_inlets();
            self.clerk.handle.services.changes.send_replace(());
        }
    }

    /// Whether a job's message is still this trigger's to process.
    pub(super) fn still_feeds(&self, job: &Job) -> bool {
        let Some(ticket) = job.ticket else { return !self.inlets.is_empty() };
        if let Some(inlet) = self.inlets.iter().find(|inlet| Arc::ptr_eq(&inlet.feed, &job.feed)) {
            return ticket.generation() >= inlet.standing.generation;
        }
        // The feed's successor may have fetched later messages, which would overtake this one if
        // it went back.
        job.attempts > 0
            && job.feed.receiver.standing().generation == ticket.generation()
            && self.inlets.iter().any(|inlet| inlet.feed.would_bring(job))
    }

    /// Takes what there is room for, a fair share from each source, and tells whether it took any.
    pub(super) fn take_in(&mut self) -> bool {
        let capacity = self.capacity(self.concurrency());
        let mut room = self.room(capacity);
        let (count, before) = (self.inlets.len(), self.held);
        let partition = self.share(capacity, count + self.resting.len()).partition;
        let left = |feed: &Feed| partition.saturating_sub(feed.jobs.load(Relaxed));
        if self.plan.join.as_ref().is_some_and(|join| join.needs_all) {
            room -= self.catch_up(room / 2, left);
        }
        let mut next_first = self.first_inlet;
        for turn in 0..count {
            let index = (self.first_inlet + turn) % count;
            let feed = &self.inlets[index].feed;
            feed.receiver.set_appetite(capacity);
            let count = room.div_ceil(count - turn).min(left(feed));
            if count == 0 {
                continue;
            }
            let taken = self.take_from(index, count);
            room -= taken;
            self.inlets[index].missed_turn = taken == 0;
            if taken > 0 {
                next_first = index + 1;
            }
        }
        self.first_inlet = next_first;
        for inlet in &mut self.inlets {
            inlet.demand.set(room.min(left(&inlet.feed)).max(inlet.missed_turn.into()));
        }
        self.held > before
    }

    /// Takes up to `room` messages from the sources that are behind, and counts them. A part that
    /// comes soon after its partner finds that in memory, and not in the database.
    fn catch_up(&mut self, room: usize, left: impl Fn(&Feed) -> usize) -> usize {
        if !self.inlets.iter().any(|inlet| inlet.feed.is_ahead.load(Relaxed)) {
            return 0;
        }
        let mut taken = 0;
        for index in 0..self.inlets.len() {
            let feed = &self.inlets[index].feed;
            let count = (room - taken).min(left(feed));
            if count > 0 && !feed.is_ahead.load(Relaxed) {
                taken += self.take_from(index, count);
            }
        }
        taken
    }

    /// Makes jobs of up to `count` of an inlet's messages, and counts them.
    fn take_from(&mut self, index: usize, count: usize) -> usize {
        let feed = self.inlets[index].feed.clone();
        let (taken, _) = feed.receiver.take(Ask { count, bytes: usize::MAX, keep: true });
        let count = taken.len();
        for held in taken {
            self.next_job += 1;
            self.arrive(Job::new(self.next_job, held, &feed, &self.plan));
        }
        count
    }

    fn room(&mut self, capacity: usize) -> usize {
        self.changing_lanes &= self.held > 0;
        if self.record.halt.is_some() || self.changing_lanes || self.is_over_budget() {
            return 0;
        }
        if self.plan.is_serial() {
            return capacity.saturating_sub(self.held);
        }
        // Jobs that wait for a service with no worker leave the room to those that have one.
        let others_served = self.plan.has_targets()
            || self.plan.services().any(|service| !self.unserved.contains(service));
        let lines = self.schedule.lines().iter();
        let served =
            lines.filter(|line| !(others_served && self.unserved.contains(&line.route.service)));
        let busy =
            self.admitting + self.running_jobs + served.map(|line| line.ready()).sum::<usize>();
        capacity.saturating_sub(busy)
    }
}
