//! One subscription, kept alive for its taker: its states, resubscribing, prefetch, the broker's
//! lease and dead letters.
//!
//! A taker registers its [`Demand`], is woken through its `Notify`, calls [`Receiver::take`], and
//! settles each [`Ticket`] exactly once. When the receiver is dropped, whatever is unsettled goes
//! back to the broker.

mod ack_id;
mod dead_letters;
mod driver;
mod leases;
mod prefetch;
mod registry;
mod restraint;
mod shared;
mod spec;
mod status;
pub mod stream;
mod window;

use std::{sync::Arc, time::Duration};

use tokio::{sync::Notify, time::Instant};

use self::shared::Shared;
pub use self::{
    ack_id::{AckId, Lender, stale},
    dead_letters::Doomed,
    leases::{DEFAULT_LEASE, Leases},
    registry::Receivers,
    restraint::{Level, Restraint},
    spec::{Tuning, ack_mode, subscription_spec},
    window::{Ask, Held, Ticket},
};
use crate::{
    connection::Connection,
    context::Context,
    error::{Confirmation, Reason, Result},
    message::{
        Destination, Message,
        dead_letter::{Cause, Origin},
        time,
    },
    proto::{AckMode, ReceiverStatus},
    provider::{Settlement, SubscriptionSpec},
};

const FIRST_ATTEMPT: Duration = Duration::from_secs(3);

pub struct Options {
    /// Its link's, such as `triggers/orders`, and for one of several a slash and more.
    pub name: String,
    /// Its link is stored, so the state that an operator sets is stored too.
    pub lasting: bool,
    /// It fetches nothing until the receivers that it replaces have closed. Otherwise it waits only
    /// for what they had prefetched to be back with the broker.
    pub serial: bool,
    pub connection: Arc<Connection>,
    pub subscription: SubscriptionSpec,
    pub dead_letter_queue: Destination,
    /// What its dead letters say of their origin; `None` if the messages say so already.
    pub origin: Option<Origin>,
    /// Prefetched messages go back after this long without a taker.
    pub idle_limit: Option<Duration>,
    /// Notified once when there may be messages to take, or the subscription is lost or back.
    pub taker: Arc<Notify>,
}

impl Options {
    fn link(&self) -> &str {
        self.name.match_indices('/').nth(1).map_or(&self.name, |(end, _)| &self.name[..end])
    }
}

/// A receiver's place in its link, as the taker tells it.
#[derive(Clone, Copy, Default)]
pub struct Share {
    pub capacity: usize,
    pub partition: usize,
    pub ack_mode: AckMode,
    /// Unlike [`Options::serial`], it follows updates.
    pub serial: bool,
}

/// What a taker must follow of its receiver.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Standing {
    /// Rises each time the subscription ends, which voids all earlier tickets.
    pub generation: u32,
    pub connected: bool,
    pub level: Option<Level>,
}

pub struct Receiver(Arc<Shared>);

/// Keeps the receiver fetching while a taker waits.
pub struct Demand {
    shared: Arc<Shared>,
    count: usize,
}

/// Why [`Receiver::fill`] returned.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filled {
    /// There are messages, and there may be more.
    Enough,
    /// All that the broker had when the call began has been fetched.
    Drained,
}

impl Receiver {
    pub fn start(
        context: &Context,
        options: Options,
        tuning: Tuning,
        restraint: Option<Restraint>,
    ) -> Self {
        let shared = Arc::new(Shared::new(context, options, tuning));
        shared.restrain(|restraints| restraints.taker = restraint);
        let replaced = context.receivers.add(&shared);
        context.tasks.spawn(driver::run(shared.clone(), replaced));
        Self(shared)
    }

    pub fn options(&self) -> &Options {
        &self.0.options
    }

    /// Waits for the first attempt to subscribe, and tells how it stands. Cancel-safe.
    pub async fn attached(&self) -> Result<()> {
        self.0.wait_for(|state| state.link.as_ref().map(|link| link.clone().map(drop))).await
    }

    /// Gives a broker that answers the time to subscribe, so that what is sent to a topic from now
    /// on is received. One that is away shows in the status.
    pub async fn await_first_attempt(&self) {
        let _ = tokio::time::timeout(FIRST_ATTEMPT, self.attached()).await;
    }

    /// Waits until it has tried to connect, or has disconnected if it should. Cancel-safe.
    pub async fn settled_down(&self) {
        self.0.settled_down().await;
    }

    pub fn tune(&self, tuning: Tuning) {
        self.0.change(|state| {
            state.window.prefetch = tuning.prefetch;
            state.max_deliveries = tuning.max_deliveries;
        });
    }

    pub fn set_share(&self, share: Share) {
        self.0.state.lock().share = share;
    }

    /// Says how many messages the taker asks for at once, which an unset prefetch count follows.
    pub fn set_appetite(&self, count: usize) {
        self.0.state.lock().window.appetite = count;
    }

    pub fn demand(&self, count: usize) -> Demand {
        let mut demand = Demand { shared: self.0.clone(), count: 0 };
        demand.set(count);
        demand
    }

    /// Waits until `count` messages are here, or all that the broker has now, or all that may be
    /// in memory. The caller must have that much [`Demand`]. Cancel-safe.
    pub async fn fill(&self, count: usize) -> Result<Filled> {
        let mut probe = None;
        self.0
            .wait_for(|state| {
                match state.link.as_ref()? {
                    Err(_) if state.restraints.finished.is_some() => {
                        return Some(Ok(Filled::Drained));
                    }
                    Err(cause) => return Some(Err(cause.clone())),
                    Ok(_) if state.window.is_paused() => return Some(Ok(Filled::Drained)),
                    Ok(_) => {}
                }
                let window = &mut state.window;
                let full = window.room(state.charge.allowance()) == 0;
                if window.is_reordering() {
                    None
                } else if window.waiting() >= count || (full && window.waiting() > 0) {
                    Some(Ok(Filled::Enough))
                } else if full {
                    let message = "unsettled deliveries fill this consumer's share of the memory \
                               budget; acknowledge or release some";
                    Some(Err(Reason::TooMany.because(message)))
                } else {
                    let probe = *probe.get_or_insert_with(|| {
                        self.0.driver.notify_one();
                        window.probe()
                    });
                    window.is_drained_since(probe).then_some(Ok(Filled::Drained))
                }
            })
            .await
    }

    /// Takes waiting messages, and tells whether more are left.
    pub fn take(&self, ask: Ask) -> (Vec<Held>, bool) {
        self.0.change(|state| {
            let mut expired = Vec::new();
            let taken = state.window.take(ask, time::now_millis(), &mut expired);
            for held in expired {
                state.condemn(held, Cause::expired());
            }
            state.last_taken = Instant::now();
            state.counters.delivered += taken.len() as u64;
            (taken, state.window.waiting() > 0 && !state.window.is_reordering())
        })
    }

    /// Puts a taken message first in line again, unless it is past the delivery limit.
    pub fn requeue(&self, held: Held) {
        self.0.change(|state| {
            if held.ticket.generation != state.generation {
                return;
            }
            if held.delivery_count > state.max_deliveries {
                state.window.handle_settled(held.ticket);
                state.condemn(held, Cause::delivery_limit(state.max_deliveries));
            } else {
                state.window.requeue(held);
            }
        });
    }

    /// Holds it back for the taker's own reasons, or with `None` lets it run as far as an operator
    /// allows.
    pub fn restrain(&self, restraint: Option<Restraint>) {
        self.0.restrain(|restraints| restraints.taker = restraint);
    }

    /// Disables it for good. A new receiver of its link and destination waits for it.
    pub fn retire(&self) {
        self.0.registry.retire(&self.0);
        self.restrain(Some(Restraint::new(Level::Disabled, "it is closing")));
        self.0.change(|state| state.retired = true);
    }

    /// Forgets the state that an operator set, so that no later receiver of its name has it.
    pub fn forget_order(&self) {
        self.0.registry.forget(&self.0.options.name);
    }

    /// Returns the prefetched messages to the broker.
    pub fn give_back(&self) {
        self.0.change(|state| state.give_back());
    }

    pub fn standing(&self) -> Standing {
        let state = self.0.state.lock();
        let connected = matches!(state.link, Some(Ok(_)));
        Standing { generation: state.generation, connected, level: state.restraints.level() }
    }

    /// Records that the messages are reaching a client or service.
    pub fn count_delivery(&self, tickets: &[Ticket]) -> Confirmation {
        match self.0.state.lock().subscription_of(tickets) {
            Ok((subscription, tags)) => subscription.count_delivery(tags),
            Err(error) => Box::pin(async { Err(error) }),
        }
    }

    /// Confirms once these settlements, and all earlier ones, are durable.
    pub fn settle(&self, tickets: &[Ticket], settlement: Settlement) -> Confirmation {
        self.0.settle_plainly(tickets, settlement)
    }

    /// Acknowledges and sends in one transaction.
    pub fn commit(&self, tickets: &[Ticket], sends: Vec<(Destination, Message)>) -> Confirmation {
        self.0.settle(tickets, Settlement::Acknowledge, |subscription, tags| {
            subscription.commit(tags, sends)
        })
    }

    /// Acknowledges soon, together with others.
    pub fn acknowledge_lazily(&self, tickets: &[Ticket]) {
        self.0.change(|state| state.lazy.extend(tickets));
    }

    /// Moves messages to the dead-letter queue. Those that cannot be sent there are released.
    pub fn dead_letter(&self, mut doomed: Vec<Doomed>) -> Confirmation {
        let shared = self.0.clone();
        self.0.detach(async move {
            let result = dead_letters::bury(&shared, &mut doomed).await;
            if !doomed.is_empty() {
                let tickets: Vec<_> = doomed.iter().map(|letter| letter.ticket).collect();
                drop(shared.settle_plainly(&tickets, Settlement::Release));
            }
            result
        })
    }

    /// Reads again a message that was taken without keeping it. Cancel-safe.
    pub async fn reread(&self, ticket: Ticket) -> Result<Message> {
        self.0.reread(&[ticket]).await?.pop().ok_or_else(stale)
    }

    pub fn status(&self) -> ReceiverStatus {
        self.0.status()
    }

    /// Ends the subscription, and returns once the broker has its unsettled messages back.
    pub async fn close(&self) {
        self.0.stop.cancel();
        self.closed().await;
    }

    /// Waits until the receiver has closed. Cancel-safe.
    pub async fn closed(&self) {
        self.0.stopped.cancelled().await;
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.0.stop.cancel();
    }
}

impl Demand {
    pub fn set(&mut self, count: usize) {
        if count != self.count {
            self.shared.change(|state| {
                state.window.demand = state.window.demand + count - self.count;
            });
            self.count = count;
        }
    }
}

impl Drop for Demand {
    fn drop(&mut self) {
        self.set(0);
    }
}
