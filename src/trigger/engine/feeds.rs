//! A trigger's receivers, and taking messages from them.

use std::sync::Arc;

use super::{Engine, job::Job};
use crate::{
    connection::Connection,
    message::dead_letter::{self, Origin},
    provider::{SubscriptionSpec, selects},
    receiver::{Ask, Demand, Options, Receiver, Ticket},
    trigger::backlog::replay_backlog,
};

/// How many jobs a concurrent trigger holds beyond its capacity, waiting for their group, a retry
/// or a service, so that the others can go on.
const MAX_WAITING: usize = 1024;

/// One receiver. It lives on while a job from it is unsettled.
pub struct Feed {
    pub receiver: Receiver,
    /// `None` for the replay queue, whose messages say where they came from.
    pub origin: Option<Arc<Origin>>,
}

/// A feed that the trigger takes from.
pub struct Inlet {
    pub feed: Arc<Feed>,
    demand: Demand,
    /// It had nothing at its last turn. It keeps fetching even if the other sources take all the
    /// room, or they would starve it.
    missed_turn: bool,
    generation: u32,
    connected: bool,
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
        if !self.record.disabled && !self.draining {
            wanted.extend(
                plan.sources.iter().map(|s| (s.subscription.clone(), Some(s.origin.clone()))),
            );
            if self.record.replays {
                wanted.push((replay_backlog(&plan.name), None));
            }
        }
        let mut old = std::mem::take(&mut self.inlets);
        for (subscription, origin) in wanted {
            let same = old.iter().position(|Inlet { feed, .. }| {
                Arc::ptr_eq(feed.connection(), &plan.connection)
                    && feed.receiver.options().subscription == subscription
            });
            let inlet =
                same.map_or_else(|| self.open(subscription, origin), |index| old.remove(index));
            inlet.feed.receiver.tune(plan.tuning);
            inlet.feed.receiver.set_paused(self.record.suspended || self.record.halt.is_some());
            if self.record.halt.is_some() {
                inlet.feed.receiver.give_back();
            }
            self.inlets.push(inlet);
        }
        // The jobs go back first, since they are older than what was prefetched.
        self.review_jobs();
        let mut view = self.clerk.handle.view.lock();
        for Inlet { feed, .. } in old {
            feed.receiver.set_paused(true);
            feed.receiver.give_back();
            view.other_dead_letters += feed.receiver.status().dead_lettered;
        }
        view.feeds = self.inlets.iter().map(|inlet| inlet.feed.clone()).collect();
    }

    fn open(&self, subscription: SubscriptionSpec, origin: Option<Arc<Origin>>) -> Inlet {
        let options = Options {
            connection: self.plan.connection.clone(),
            subscription,
            dead_letter_queue: dead_letter::queue_of_trigger(&self.plan.name),
            origin: origin.as_deref().cloned(),
            idle_limit: None,
            taker: self.clerk.handle.wake.clone(),
        };
        let receiver = Receiver::start(&self.clerk.context, options, self.plan.tuning);
        let demand = receiver.demand(0);
        let feed = Arc::new(Feed { receiver, origin });
        Inlet { feed, demand, missed_turn: false, generation: 0, connected: false }
    }

    /// Leaves what has been prefetched to others, and fetches no more until there is room.
    pub(super) fn give_back_prefetched(&mut self) {
        for inlet in &mut self.inlets {
            if std::mem::take(&mut inlet.missed_turn) {
                inlet.demand.set(0);
            }
            inlet.feed.receiver.give_back();
        }
    }

    /// Drops the waiting jobs of a subscription that was lost, since they will come again.
    pub(super) fn notice_losses(&mut self) {
        let (mut lost, mut changed) = (false, false);
        for inlet in &mut self.inlets {
            let (generation, connected) = inlet.feed.receiver.link();
            lost |= std::mem::replace(&mut inlet.generation, generation) != generation;
            changed |= std::mem::replace(&mut inlet.connected, connected) != connected;
        }
        if lost {
            self.review_jobs();
        }
        if lost || changed {
            self.clerk.handle.services.changes.send_replace(());
        }
    }

    /// Whether a job's message is still this trigger's to process.
    pub(super) fn still_feeds(&self, job: &Job) -> bool {
        let Some(ticket) = job.ticket else { return !self.inlets.is_empty() };
        if let Some(inlet) = self.inlets.iter().find(|inlet| Arc::ptr_eq(&inlet.feed, &job.feed)) {
            return ticket.generation() >= inlet.generation;
        }
        // The feed's successor may have fetched later messages, which would overtake this one if
        // it went back.
        job.attempts > 0
            && job.feed.receiver.link().0 == ticket.generation()
            && self.inlets.iter().any(|inlet| inlet.feed.would_bring(job))
    }

    /// Takes what there is room for, a fair share from each source, and tells whether it took any.
    pub(super) fn take_in(&mut self) -> bool {
        let capacity = (self.concurrency() * self.plan.batch_size).max(self.plan.send_batch);
        let mut room = self.room(capacity);
        let (count, before) = (self.inlets.len(), self.held);
        let mut next_first = self.first_inlet;
        for turn in 0..count {
            let index = (self.first_inlet + turn) % count;
            let feed = self.inlets[index].feed.clone();
            feed.receiver.set_appetite(capacity);
            if room == 0 {
                continue;
            }
            let ask = Ask { count: room.div_ceil(count - turn), bytes: usize::MAX, keep: true };
            let (taken, _) = feed.receiver.take(ask);
            room -= taken.len();
            self.inlets[index].missed_turn = taken.is_empty();
            if !taken.is_empty() {
                next_first = index + 1;
            }
            for held in taken {
                self.next_job += 1;
                self.arrive(Job::new(self.next_job, held, &feed, &self.plan));
            }
        }
        self.first_inlet = next_first;
        for inlet in &mut self.inlets {
            inlet.demand.set(room.max(inlet.missed_turn.into()));
        }
        self.held > before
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
        capacity.saturating_sub(busy).min((capacity + MAX_WAITING).saturating_sub(self.held))
    }
}
