//! One consumer: lending messages to clients and taking them back.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    ledger::{Ledger, Lent},
    spec::Spec,
};
use crate::{
    backoff::sleep_until_some,
    budget::Budget,
    context::Context,
    error::{Error, Reason, Result},
    message::{
        Destination, MAX_BATCH, MAX_FRAME_WEIGHT,
        dead_letter::{self, Origin},
    },
    proto::{self, AckMode, Delivery},
    provider::Settlement,
    receiver::{Ask, Filled, Held, Lender, Options, Receiver, Share},
    telemetry,
};

/// Prefetched messages go back to the broker after this long without a call.
const PREFETCH_IDLE_LIMIT: Duration = Duration::from_secs(2);
/// An unnamed consumer ends after this long with no call and no delivery held.
const UNNAMED_IDLE_LIMIT: Duration = Duration::from_secs(300);
/// The most deliveries that a consumer's clients hold at once.
pub const MAX_IN_FLIGHT: usize = 100_000;

pub struct Consumer {
    pub name: String,
    /// It is stored, and never ends by itself.
    pub named: bool,
    pub lender: Lender,
    /// The user who made an unnamed one.
    pub(super) owner: OnceLock<String>,
    pub(super) ack_mode: AckMode,
    pub(super) receiver: Receiver,
    pub(super) budget: Budget,
    /// Cancelled when the consumer is deleted or the server drains.
    pub(super) closing: CancellationToken,
    rereads: bool,
    books: Mutex<Books>,
    /// Wakes [`Consumer::keep_house`].
    chores: Notify,
    /// Wakes calls that wait for deliveries to be settled.
    pub(super) vacancy: Notify,
}

pub(super) struct Books {
    pub ledger: Ledger,
    pub lease: Duration,
    definition: proto::Consumer,
    /// The receiver's generation that the ledger's tickets belong to.
    generation: u32,
    /// When the housekeeper will next look at the leases.
    next_check: Option<Instant>,
    pub last_used: Instant,
    calls: usize,
    deleted: bool,
}

/// Counts a call as under way, which keeps an unnamed consumer alive.
pub(super) struct Call(Arc<Consumer>);

impl Consumer {
    pub(super) fn start(
        context: &Context,
        definition: proto::Consumer,
        spec: Spec,
        named: bool,
    ) -> Self {
        let destination = spec.subscription.destination.clone();
        let dead_letter_queue = match named {
            true => dead_letter::queue_of_consumer(&definition.name),
            false => dead_letter::queue_of_destination(&destination),
        };
        let rereads = spec.connection.provider.capabilities().rereads;
        let options = Options {
            name: format!("consumers/{}", definition.name),
            lasting: named,
            serial: false,
            connection: spec.connection,
            subscription: spec.subscription,
            dead_letter_queue,
            origin: Some(Origin::new(destination)),
            idle_limit: Some(PREFETCH_IDLE_LIMIT),
            taker: Arc::default(),
        };
        let receiver = Receiver::start(context, options, spec.tuning, None);
        let (capacity, ack_mode) = (MAX_IN_FLIGHT, spec.ack_mode);
        receiver.set_share(Share { capacity, partition: capacity, ack_mode, serial: false });
        Self {
            name: definition.name.clone(),
            named,
            lender: Lender::consumer(),
            owner: OnceLock::new(),
            ack_mode,
            receiver,
            budget: context.budget.clone(),
            closing: CancellationToken::new(),
            rereads,
            books: Mutex::new(Books {
                ledger: Ledger::default(),
                lease: spec.lease,
                definition,
                generation: 0,
                next_check: None,
                last_used: Instant::now(),
                calls: 0,
                deleted: false,
            }),
            chores: Notify::new(),
            vacancy: Notify::new(),
        }
    }

    pub fn definition(&self) -> proto::Consumer {
        self.books.lock().definition.clone()
    }

    /// Its definition with its status.
    pub fn describe(&self) -> proto::Consumer {
        proto::Consumer {
            status: Some(self.receiver.status()),
            dead_letter_queue: self.receiver.options().dead_letter_queue.to_string(),
            ..self.definition()
        }
    }

    pub(super) fn redefine(&self, definition: proto::Consumer, spec: &Spec) {
        let mut books = self.books.lock();
        (books.definition, books.lease) = (definition, spec.lease);
        self.receiver.tune(spec.tuning);
    }

    pub fn options(&self) -> &Options {
        self.receiver.options()
    }

    pub(super) fn destination(&self) -> &Destination {
        &self.receiver.options().subscription.destination
    }

    /// Works on the ledger, without the deliveries that a lost subscription has voided.
    pub(super) fn with_books<T>(&self, work: impl FnOnce(&mut Books) -> T) -> T {
        let mut books = self.books.lock();
        self.drop_void(&mut books);
        let was_full = books.ledger.lent.len() >= MAX_IN_FLIGHT;
        let result = work(&mut books);
        if books.ledger.lent.next_check() != books.next_check {
            self.chores.notify_one();
        }
        if was_full {
            self.vacancy.notify_waiters();
        }
        result
    }

    fn drop_void(&self, books: &mut MutexGuard<Books>) {
        let generation = self.receiver.standing().generation;
        if books.generation != generation {
            books.generation = generation;
            books.ledger.handle_loss();
            self.vacancy.notify_waiters();
        }
    }

    pub(super) fn begin_call(self: &Arc<Self>) -> Call {
        self.books.lock().calls += 1;
        Call(self.clone())
    }

    /// Waits up to `timeout` for a first message, and takes what is there. Cancel-safe.
    pub async fn receive(
        self: &Arc<Self>,
        count: usize,
        timeout: Option<Duration>,
    ) -> Result<Vec<Delivery>> {
        let count = count.clamp(1, MAX_BATCH);
        let lend = || {
            let bytes = self.budget.charge().allowance().min(MAX_FRAME_WEIGHT);
            Ok(Some(self.lend(count, bytes, None)?).filter(|lent| !lent.is_empty()))
        };
        Ok(self.wait_to_lend(count, timeout, lend).await?.unwrap_or_default())
    }

    /// Calls `lend` whenever there may be messages, until it lends some or the time is up.
    /// Nothing is awaited after it has, so a cancelled call takes nothing.
    pub(super) async fn wait_to_lend<T>(
        self: &Arc<Self>,
        count: usize,
        timeout: Option<Duration>,
        mut lend: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let deadline = Instant::now() + timeout.unwrap_or_default();
        let _call = self.begin_call();
        self.receiver.set_appetite(count);
        let mut demand = self.receiver.demand(count);
        loop {
            self.requeue_broken();
            let filled = self.fill(count).await;
            self.check_open()?;
            // Or the receiver could fetch again for a demand that this very call has just met.
            demand.set(0);
            if let Some(lent) = lend()? {
                return Ok(Some(lent));
            }
            demand.set(count);
            if matches!(filled, Ok(Filled::Enough)) {
                continue;
            }
            if Instant::now() >= deadline {
                return filled.map(|_| None);
            }
            tokio::select! {
                () = self.receiver.options().taker.notified() => {}
                () = tokio::time::sleep_until(deadline) => {}
                () = self.closing.cancelled() => {}
            }
        }
    }

    /// [`Receiver::fill`], cut short when the consumer stops lending.
    pub(super) async fn fill(&self, count: usize) -> Result<Filled> {
        let filled = self.closing.run_until_cancelled(self.receiver.fill(count)).await;
        filled.unwrap_or(Ok(Filled::Drained))
    }

    pub(super) fn check_open(&self) -> Result<()> {
        match self.closing.is_cancelled() {
            false => Ok(()),
            true if self.books.lock().deleted => {
                Err(Reason::NotFound.because("the consumer was deleted; create it again"))
            }
            true => Err(Error::shutting_down()),
        }
    }

    /// Puts a message whose stream broke first in line.
    pub(super) fn requeue_broken(&self) {
        let Some(lent) = self.with_books(|books| books.ledger.poll_broken()) else { return };
        let delivery_count = lent.delivery_count + u32::from(lent.delivery_count > 0);
        match lent.message {
            Some(message) => {
                self.receiver.requeue(Held {
                    ticket: lent.ticket,
                    message: *message,
                    delivery_count,
                });
            }
            None => drop(self.receiver.settle(&[lent.ticket], Settlement::Release)),
        }
    }

    /// Takes waiting messages, within the limit on deliveries held.
    pub(super) fn take(&self, books: &Books, mut ask: Ask) -> Result<Vec<Held>> {
        ask.count = ask.count.min(MAX_IN_FLIGHT.saturating_sub(books.ledger.lent.len()));
        if ask.count == 0 {
            return Err(Reason::TooMany.because(format!(
                "this consumer's clients hold {MAX_IN_FLIGHT} deliveries; settle some first"
            )));
        }
        let (taken, more) = self.receiver.take(ask);
        if more {
            self.receiver.options().taker.notify_one();
        }
        let (name, messages) =
            (self.named.then_some(&*self.name), taken.iter().map(|h| &h.message));
        telemetry::note_received(name, &self.options().connection, self.destination(), messages);
        Ok(taken)
    }

    /// Hands waiting messages to a client.
    pub(super) fn lend(
        &self,
        count: usize,
        bytes: usize,
        listener: Option<u64>,
    ) -> Result<Vec<Delivery>> {
        self.with_books(|books| {
            let keep = !self.rereads;
            let taken = self.take(books, Ask { count, bytes, keep })?;
            let until = Instant::now() + books.lease;
            let (mut held, mut automatic) = (Vec::with_capacity(taken.len()), Vec::new());
            let deliveries = taken.into_iter().map(|Held { ticket, message, delivery_count }| {
                let (number, unread) = (books.ledger.number(), message.needs_stream());
                if self.ack_mode == AckMode::Client || unread {
                    let message = keep.then(|| Box::new(message.clone()));
                    let lent =
                        Lent { ticket, delivery_count, message, listener, unread, stream: None };
                    books.ledger.lent.insert(number, until, lent);
                    held.push(ticket);
                } else {
                    automatic.push(ticket);
                }
                let delivery = message.into_delivery(self.destination(), false);
                Delivery { ack_id: self.lender.ack_id(number), delivery_count, ..delivery }
            });
            let deliveries = deliveries.collect();
            if !held.is_empty() {
                drop(self.receiver.count_delivery(&held));
            }
            match self.ack_mode {
                _ if automatic.is_empty() => {}
                AckMode::DupsOk => {
                    drop(self.receiver.count_delivery(&automatic));
                    self.receiver.acknowledge_lazily(&automatic);
                }
                _ => drop(self.receiver.settle(&automatic, Settlement::Acknowledge)),
            }
            Ok(deliveries)
        })
    }

    pub(super) fn release(&self, ended: Vec<Lent>) {
        let tickets: Vec<_> = ended.iter().map(|lent| lent.ticket).collect();
        if !tickets.is_empty() {
            drop(self.receiver.settle(&tickets, Settlement::Release));
        }
    }

    /// Releases deliveries as their leases end. Returns when an unnamed consumer has been idle
    /// too long. Cancel-safe.
    pub(super) async fn keep_house(&self) {
        loop {
            let now = Instant::now();
            let (next_check, idle_since) = self.with_books(|books| {
                self.release(books.ledger.poll_expired(now));
                books.next_check = books.ledger.lent.next_check();
                if books.calls > 0 || !books.ledger.lent.is_empty() {
                    books.last_used = now;
                }
                (books.next_check, books.last_used)
            });
            let idle_end = (!self.named).then_some(idle_since + UNNAMED_IDLE_LIMIT);
            if idle_end.is_some_and(|end| end <= now) {
                return;
            }
            tokio::select! {
                () = self.chores.notified() => {}
                () = sleep_until_some(next_check.into_iter().chain(idle_end).min()) => {}
            }
        }
    }

    /// Whether no client holds a delivery.
    pub(super) fn is_settled(&self) -> bool {
        self.with_books(|books| books.ledger.lent.is_empty())
    }

    /// Stops lending. What clients hold can still be settled.
    pub(super) fn stop_lending(&self, deleted: bool) {
        self.books.lock().deleted = deleted;
        self.closing.cancel();
        self.receiver.retire();
        if deleted {
            self.receiver.forget_order();
        }
    }

    /// Releases what clients hold, and disconnects.
    pub(super) async fn close(&self) {
        self.with_books(|books| self.release(books.ledger.end_if(|_| true)));
        self.receiver.close().await;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut books = self.0.books.lock();
        books.calls -= 1;
        books.last_used = Instant::now();
    }
}
