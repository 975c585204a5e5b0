//! A trigger's receivers, and taking messages from them.

use std::sync::Arc;

use super::{Engine, job::Job};
use crate::{
    connection::Connection,
    message::dead_letter::{self, Origin},
    provider::SubscriptionSpec,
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
        Inlet { feed: Arc::new(Feed { receiver, origin }), demand, generation: 0, connected: false }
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
        let inlet = self.inlets.iter().find(|inlet| Arc::ptr_eq(&inlet.feed, &job.feed));
        match job.ticket {
            Some(ticket) => inlet.is_some_and(|inlet| ticket.generation() >= inlet.generation),
            None => !self.inlets.is_empty(),
        }
    }

    /// Takes what there is room for, a fair share from each source, and tells whether it took any.
    pub(super) fn take_in(&mut self) -> bool {
        let capacity = self.concurrency() * self.plan.batch_size;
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
            if !taken.is_empty() {
                next_first = index + 1;
            }
            for held in taken {
                self.next_job += 1;
                self.arrive(Job::new(self.next_job, held, &feed, &self.plan));
            }
        }
        self.first_inlet = next_first;
        self.inlets.iter_mut().for_each(|inlet| inlet.demand.set(room));
        self.held > before
    }

    fn room(&mut self, capacity: usize) -> usize {
        self.in_serial_order &= self.held > 0;
        let unbudgeted = self.unticketed_bytes > 0 && self.charge.allowance() == 0;
        if self.record.halt.is_some() || self.in_serial_order || unbudgeted {
            return 0;
        }
        if self.plan.is_serial() {
            return capacity.saturating_sub(self.held);
        }
        // Jobs that wait for a service with no worker leave the room to those that have one.
        let others_served = self.plan.services().any(|service| !self.unserved.contains(service));
        let lines = self.schedule.lines().iter();
        let served =
            lines.filter(|line| !(others_served && self.unserved.contains(&line.route.service)));
        let busy =
            self.admitting + self.running_jobs + served.map(|line| line.ready()).sum::<usize>();
        capacity.saturating_sub(busy).min((capacity + MAX_WAITING).saturating_sub(self.held))
    }
}
