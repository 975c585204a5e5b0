//! What a receiver's taker and its driver both touch.

use std::{pin::pin, sync::Arc};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Doomed, Held, Level, Options, Receivers, Share, Ticket, Tuning, restraint::Restraints, stale,
    window::Window,
};
use crate::{
    body::BodyHold,
    budget::Charge,
    context::Context,
    error::{Confirmation, Error, Result},
    message::{Message, dead_letter::Cause},
    numbered::Numbered,
    proto::ReceiverStatus,
    provider::{Capabilities, Settlement, Subscription, Tag},
};

pub(super) struct Shared {
    pub options: Options,
    pub capabilities: Capabilities,
    pub state: Mutex<State>,
    pub driver: Notify,
    /// Wakes everybody in [`Shared::wait_for`].
    pub progress: Notify,
    pub stop: CancellationToken,
    pub stopped: CancellationToken,
    /// It is retired, and the broker has back all that was prefetched.
    pub emptied: CancellationToken,
    pub registry: Receivers,
    tasks: TaskTracker,
}

pub(super) struct State {
    pub window: Window,
    pub charge: Charge,
    /// `None` during a first attempt to subscribe, and while it disconnects on purpose.
    pub link: Option<Result<Arc<dyn Subscription>>>,
    /// Its subscription has failed, and may still be giving messages back.
    pub closing: bool,
    pub generation: u32,
    pub restraints: Restraints,
    /// It waits for the receivers that it replaces.
    pub following: bool,
    pub retired: bool,
    pub share: Share,
    pub max_deliveries: u32,
    /// The unsettled messages that have a broker's lease to renew, or a stored body to keep.
    pub tracked: Numbered<Option<BodyHold>>,
    /// Waiting to become dead letters.
    pub condemned: Vec<Doomed>,
    /// Waiting to be acknowledged.
    pub lazy: Vec<Ticket>,
    pub last_taken: Instant,
    /// What the driver went to sleep on.
    pub driver_plan: Plan,
    pub counters: ReceiverStatus,
    rereads: bool,
}

/// The facts that decide what the driver does next. It is woken only when they change.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Plan {
    /// The fetch that is due: whether it is awaited, and whether it is urgent.
    fetch: Option<(bool, bool)>,
    starved: bool,
    burying: bool,
    acknowledging: bool,
    leaving: bool,
    retired: bool,
}

impl Shared {
    pub fn new(context: &Context, options: Options, tuning: Tuning) -> Self {
        let capabilities = options.connection.provider.capabilities();
        let state = State {
            window: Window::new(tuning.prefetch),
            charge: context.budget.charge(),
            link: None,
            closing: false,
            generation: 0,
            restraints: Restraints::default(),
            following: false,
            retired: false,
            share: Share::default(),
            max_deliveries: tuning.max_deliveries,
            tracked: Numbered::default(),
            condemned: Vec::new(),
            lazy: Vec::new(),
            last_taken: Instant::now(),
            driver_plan: Plan::default(),
            counters: ReceiverStatus::default(),
            rereads: capabilities.rereads,
        };
        Self {
            options,
            capabilities,
            state: Mutex::new(state),
            driver: Notify::new(),
            progress: Notify::new(),
            stop: CancellationToken::new(),
            stopped: CancellationToken::new(),
            emptied: CancellationToken::new(),
            registry: context.receivers.clone(),
            tasks: context.tasks.clone(),
        }
    }

    /// Changes the state, then brings the budget and the driver up to date.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let bytes = state.window.bytes();
        state.charge.set(bytes);
        state.window.frugal = state.charge.is_crowded();
        if state.plan() != state.driver_plan {
            self.driver.notify_one();
        }
        result
    }

    /// Changes what holds the receiver back, and acts on it.
    pub fn restrain(&self, change: impl FnOnce(&mut Restraints)) {
        self.change(|state| {
            let was_disconnected = state.restraints.disconnect();
            change(&mut state.restraints);
            let level = state.restraints.level();
            state.window.set_paused(level.is_some() || state.following);
            if level.is_some_and(Level::gives_back) {
                state.give_back();
            }
            if was_disconnected && !state.restraints.disconnect() {
                state.link.take_if(|link| link.is_err());
            }
        });
        self.driver.notify_one();
        self.announce();
    }

    /// Tells takers and watchers that the state has changed.
    pub fn announce(&self) {
        self.progress.notify_waiters();
        self.options.taker.notify_one();
        self.registry.announce();
    }

    /// Waits until it has tried to connect, or has disconnected if it should. Cancel-safe.
    pub async fn settled_down(&self) {
        let reached = |state: &mut State| match state.restraints.disconnect() {
            true => state.is_detached().then_some(()),
            false => state.link.is_some().then_some(()),
        };
        self.wait_for(reached).await;
    }

    /// Waits until `check` has an answer. Cancel-safe.
    pub async fn wait_for<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let progress = pin!(self.progress.notified());
            if let Some(answer) = check(&mut self.state.lock()) {
                return answer;
            }
            progress.await;
        }
    }

    pub fn settle_plainly(&self, tickets: &[Ticket], settlement: Settlement) -> Confirmation {
        self.settle(tickets, settlement, |subscription, tags| subscription.settle(tags, settlement))
    }

    /// Takes the tickets off the books, and has `tell` pass their tags to the broker.
    pub fn settle(
        &self,
        tickets: &[Ticket],
        settlement: Settlement,
        tell: impl FnOnce(&dyn Subscription, Vec<Tag>) -> Confirmation,
    ) -> Confirmation {
        let told = self.change(|state| {
            let (subscription, tags) = state.subscription_of(tickets)?;
            let holds = state.untrack(&tags);
            let count = tags.len();
            let generation = state.generation;
            for &ticket in tickets.iter().filter(|ticket| ticket.generation == generation) {
                state.window.handle_settled(ticket);
            }
            match settlement {
                Settlement::Acknowledge => state.counters.acknowledged += count as u64,
                Settlement::Release => state.window.handle_released(count),
                Settlement::Return => {}
            }
            // Under the lock, so that the next fetch finds what was released.
            Ok((tell(&*subscription, tags), holds, count < tickets.len()))
        });
        match told {
            Ok((confirmation, holds, false)) if holds.is_empty() => confirmation,
            // Letting go of a body is what gets it deleted, so that must follow the confirmation.
            Ok((confirmation, holds, some_stale)) => self.detach(async move {
                confirmation.await?;
                drop(holds);
                if some_stale { Err(stale()) } else { Ok(()) }
            }),
            Err(error) => Box::pin(async { Err(error) }),
        }
    }

    pub async fn reread(&self, tickets: &[Ticket]) -> Result<Vec<Message>> {
        let (subscription, tags) = self.state.lock().subscription_of(tickets)?;
        if tags.len() < tickets.len() {
            return Err(stale());
        }
        subscription.reread(tags).await
    }

    /// Runs `work` to its end, whether or not anybody waits for it.
    pub fn detach(&self, work: impl Future<Output = Result<()>> + Send + 'static) -> Confirmation {
        let task = self.tasks.spawn(work);
        Box::pin(async { task.await.unwrap_or_else(|_| Err(Error::shutting_down())) })
    }
}

impl State {
    pub fn plan(&self) -> Plan {
        let allowance = self.charge.allowance();
        let fetch = self.window.poll_fetch(allowance);
        Plan {
            fetch: fetch.map(|fetch| (fetch.awaited, fetch.urgent)),
            starved: self.window.is_starved(allowance),
            burying: !self.condemned.is_empty(),
            acknowledging: !self.lazy.is_empty(),
            leaving: self.is_leaving(),
            retired: self.retired,
        }
    }

    /// Whether it is to disconnect now. Messages that found no dead-letter queue do not keep it.
    pub fn is_leaving(&self) -> bool {
        self.window.is_paused()
            && self.restraints.disconnect()
            && self.window.waiting() + self.window.in_flight() == self.condemned.len()
    }

    /// The subscription, with the tags of those tickets that are its own. Stale if none is.
    pub fn subscription_of(&self, tickets: &[Ticket]) -> Result<(Arc<dyn Subscription>, Vec<Tag>)> {
        let mut tags = Vec::with_capacity(tickets.len());
        tags.extend(tickets.iter().filter(|t| t.generation == self.generation).map(|t| t.tag));
        match &self.link {
            Some(Ok(subscription)) if tickets.is_empty() || !tags.is_empty() => {
                Ok((subscription.clone(), tags))
            }
            _ => Err(stale()),
        }
    }

    /// Marks a message that is not in the window for the dead-letter queue.
    pub fn condemn(&mut self, mut held: Held, cause: Cause) {
        // If the queue cannot take it now, it should not use up the room for good messages.
        held.ticket.kept = !self.rereads;
        self.window.hand_out(held.ticket);
        let message = held.ticket.kept.then_some(held.message);
        self.condemned.push(Doomed { ticket: held.ticket, message, cause });
    }

    pub fn give_back(&mut self) {
        let tags = self.window.give_back();
        self.settle_unseen(tags, Settlement::Return);
    }

    /// Settles messages that no taker has seen. If that fails, the driver notices the loss.
    pub fn settle_unseen(&mut self, tags: Vec<Tag>, settlement: Settlement) {
        self.untrack(&tags);
        if let (Some(Ok(subscription)), false) = (&self.link, tags.is_empty()) {
            drop(subscription.settle(tags, settlement));
        }
    }

    /// Whether the broker has all its messages back, as far as it can be told.
    pub fn is_detached(&self) -> bool {
        matches!(self.link, Some(Err(_))) && !self.closing
    }

    pub fn handle_loss(&mut self, cause: Error) {
        self.link = Some(Err(cause));
        self.generation += 1;
        self.window.handle_loss();
        self.tracked = Numbered::default();
        self.condemned.clear();
        self.lazy.clear();
    }

    fn untrack(&mut self, tags: &[Tag]) -> Vec<BodyHold> {
        if self.tracked.is_empty() {
            return Vec::new();
        }
        tags.iter().filter_map(|tag| self.tracked.remove(*tag)?).collect()
    }
}
