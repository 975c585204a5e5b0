//! The task that keeps a receiver subscribed and its window filled.

use std::{convert::Infallible, mem, sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use super::{
    Held, dead_letters,
    shared::{Shared, State},
    window::Fetch,
};
use crate::{
    backoff,
    error::{Error, Reason, Result},
    message::{Manifest, dead_letter::Cause, time},
    provider::{Settlement, Subscription, selects},
};

const LAZY_ACKNOWLEDGEMENT: Duration = Duration::from_millis(50);
/// Nobody announces that the budget has room again.
const BUDGET_RETRY: Duration = Duration::from_millis(50);

pub(super) async fn run(shared: Arc<Shared>, replaced: Vec<Arc<Shared>>) {
    tokio::select! {
        () = keep_subscribed(&shared) => {}
        _ = follow(&shared, replaced) => {}
    }
    lose(&shared, Error::shutting_down());
    shared.registry.remove(&shared);
}

/// Lets it fetch once nothing that it fetches can overtake what the replaced receivers give back.
async fn follow(shared: &Shared, replaced: Vec<Arc<Shared>>) -> Infallible {
    let detached = |state: &mut State| state.is_detached().then_some(());
    for old in replaced {
        tokio::select! {
            () = old.wait_for(detached), if !shared.options.serial => {}
            () = old.stopped.cancelled() => {}
            () = old.emptied.cancelled(), if !shared.options.serial => {}
        }
    }
    if mem::take(&mut shared.state.lock().following) {
        shared.restrain(|_| ());
    }
    std::future::pending().await
}

async fn keep_subscribed(shared: &Shared) {
    let (connection, spec) = (&shared.options.connection, &shared.options.subscription);
    let mut pacing = backoff::Reconnection::default();
    while !shared.stop.is_cancelled() {
        if is_called_off(&mut shared.state.lock()).is_some() {
            pacing = backoff::Reconnection::default();
            stay_away(shared).await;
            continue;
        }
        let Some(attempt) = unless_called_off(shared, connection.subscribe(spec)).await else {
            continue;
        };
        let since = Instant::now();
        let ended = match attempt {
            Ok(subscription) => serve(shared, subscription).await,
            Err(cause) => Err(cause),
        };
        match ended {
            Ok(()) => stay_away(shared).await,
            Err(cause) if cause.reason() == Reason::Finished => {
                shared.restrain(|restraints| restraints.finished = Some(cause.to_string()));
                stay_away(shared).await;
            }
            Err(cause) => {
                let (delay, news) = pacing.handle_failure(&cause, since.elapsed());
                if news && !shared.stop.is_cancelled() {
                    tracing::warn!(destination = %spec.destination, %cause, "not subscribed; retrying");
                }
                lose(shared, cause);
                unless_called_off(shared, sleep(delay)).await;
            }
        }
    }
}

fn is_called_off(state: &mut State) -> Option<()> {
    state.restraints.disconnect().then_some(())
}

async fn unless_called_off<T>(shared: &Shared, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        () = shared.stop.cancelled() => None,
        () = shared.wait_for(is_called_off) => None,
        done = work => Some(done),
    }
}

/// Stays disconnected for as long as it should.
async fn stay_away(shared: &Shared) {
    shared.change(|state| {
        let message = "the receiver is disabled or stopped; set it running";
        state.handle_loss(Reason::Paused.because(message));
        // It may have been set running again while it closed.
        state.link.take_if(|_| !state.restraints.disconnect());
    });
    shared.announce();
    let recalled = shared.wait_for(|state| state.link.is_none().then_some(()));
    shared.stop.run_until_cancelled(recalled).await;
}

fn lose(shared: &Shared, cause: Error) {
    shared.change(|state| state.handle_loss(cause));
    shared.announce();
}

/// Runs one subscription until it fails, or the receiver is to disconnect.
async fn serve(shared: &Shared, subscription: Arc<dyn Subscription>) -> Result<()> {
    if shared.options.serial || shared.state.lock().share.serial {
        subscription.keep_order();
    }
    shared.change(|state| state.link = Some(Ok(subscription.clone())));
    shared.announce();
    let mut session = Session {
        shared,
        subscription: &*subscription,
        drained: false,
        acknowledge_at: None,
        bury_at: Instant::now(),
        burials: Default::default(),
    };
    let ended = tokio::select! {
        ended = session.pump() => ended,
        ended = renew_leases(shared, &*subscription) => ended,
    };
    acknowledge_lazy(shared);
    shared.change(|state| state.give_back());
    // Closing can take seconds without the broker, and no taker must go on meanwhile.
    if let Err(cause) = &ended
        && cause.reason().is_transient()
        && !shared.stop.is_cancelled()
    {
        shared.state.lock().closing = true;
        lose(shared, cause.clone());
    }
    subscription.close().await;
    shared.state.lock().closing = false;
    ended
}

async fn renew_leases(shared: &Shared, subscription: &dyn Subscription) -> Result<()> {
    let Some(lease) = shared.capabilities.lease else {
        return std::future::pending().await;
    };
    loop {
        sleep(lease / 3).await;
        let tags: Vec<_> = shared.state.lock().tracked.iter().map(|(tag, _)| tag).collect();
        if !tags.is_empty() {
            subscription.extend(tags).await?;
        }
    }
}

fn acknowledge_lazy(shared: &Shared) {
    let tickets = mem::take(&mut shared.state.lock().lazy);
    if !tickets.is_empty() {
        drop(shared.settle_plainly(&tickets, Settlement::Acknowledge));
    }
}

struct Session<'a> {
    shared: &'a Shared,
    subscription: &'a dyn Subscription,
    /// The last fetch took all that the broker had.
    drained: bool,
    acknowledge_at: Option<Instant>,
    bury_at: Instant,
    burials: backoff::Reconnection,
}

impl Session<'_> {
    async fn pump(&mut self) -> Result<()> {
        let shared = self.shared;
        while !shared.stop.is_cancelled() {
            self.bury().await;
            let (fetch, next_chore) = self.do_chores(Instant::now());
            if fetch.is_none() && self.wind_down().await? {
                return Ok(());
            }
            match fetch {
                Some(fetch) if fetch.urgent || !self.drained => self.fetch(fetch).await?,
                _ => {
                    // The budget may have run out since a taker began to wait for a fetch.
                    shared.progress.notify_waiters();
                    let credit = fetch.map_or(0, |fetch| fetch.credit.count);
                    tokio::select! {
                        () = shared.driver.notified() => {}
                        () = shared.stop.cancelled() => {}
                        () = backoff::sleep_until_some(next_chore) => {}
                        waited = self.subscription.wait(credit) => {
                            waited?;
                            self.drained = false;
                        }
                    }
                }
            }
        }
        Err(Error::shutting_down())
    }

    /// Hands over to a successor if it is retired, and tells whether it is to disconnect now.
    async fn wind_down(&self) -> Result<bool> {
        let retired = {
            let mut state = self.shared.state.lock();
            if state.is_leaving() {
                state.link = None;
                return Ok(true);
            }
            state.retired
        };
        if retired && !self.shared.emptied.is_cancelled() {
            self.subscription.settle(Vec::new(), Settlement::Return).await?;
            self.shared.emptied.cancel();
        }
        Ok(false)
    }

    /// Does what is due, and returns the next fetch and the time of the next chore.
    fn do_chores(&mut self, now: Instant) -> (Option<Fetch>, Option<Instant>) {
        if self.acknowledge_at.take_if(|due| *due <= now).is_some() {
            acknowledge_lazy(self.shared);
        }
        self.shared.change(|state| {
            if !state.lazy.is_empty() {
                self.acknowledge_at.get_or_insert(now + LAZY_ACKNOWLEDGEMENT);
            }
            let idle_limit = self.shared.options.idle_limit.filter(|_| state.window.waiting() > 0);
            let mut idle_at = idle_limit.map(|limit| state.last_taken + limit);
            if idle_at.take_if(|due| *due <= now).is_some() {
                state.give_back();
            }
            let bury_at = (!state.condemned.is_empty()).then_some(self.bury_at);
            state.driver_plan = state.plan();
            let allowance = state.charge.allowance();
            let retry_at = state.window.is_starved(allowance).then(|| now + BUDGET_RETRY);
            let chores = [self.acknowledge_at, idle_at, bury_at, retry_at];
            (state.window.poll_fetch(allowance), chores.into_iter().flatten().min())
        })
    }

    async fn bury(&mut self) {
        if Instant::now() < self.bury_at {
            return;
        }
        let mut doomed = mem::take(&mut self.shared.state.lock().condemned);
        if let Err(cause) = dead_letters::bury(self.shared, &mut doomed).await {
            let queue = &self.shared.options.dead_letter_queue;
            let (delay, news) = self.burials.handle_failure(&cause, self.bury_at.elapsed());
            if news {
                tracing::warn!(%queue, %cause, "cannot store dead letters; they stay unacknowledged");
            }
            self.bury_at = Instant::now() + delay;
            self.shared.state.lock().condemned.append(&mut doomed);
        }
    }

    async fn fetch(&mut self, fetch: Fetch) -> Result<()> {
        let shared = self.shared;
        let received = self.subscription.fetch(fetch.credit).await?;
        let generation = shared.state.lock().generation;
        let fetched: Vec<_> = received.into_iter().map(|r| Held::new(r, generation)).collect();
        let bytes: usize = fetched.iter().map(|held| held.ticket.weight()).sum();
        let unspent = fetched.len() < fetch.credit.count && bytes < fetch.credit.bytes;
        self.drained = fetched.is_empty();
        let mut fetched = self.track(fetched).await;
        shared.change(|state| {
            state.counters.fetches += u64::from(!self.drained);
            let (now, limit) = (time::now_millis(), state.max_deliveries);
            let unfit = |held: &mut Held| held.has_expired(now) || held.delivery_count > limit;
            for held in fetched.extract_if(.., unfit) {
                let cause = match held.has_expired(now) {
                    true => Cause::expired(),
                    false => Cause::delivery_limit(limit),
                };
                state.condemn(held, cause);
            }
            if state.window.waiting() == 0 {
                state.last_taken = Instant::now();
            }
            // A short answer is proof enough, unless none of it can be delivered or a selector
            // thinned it out.
            let whole = shared.options.subscription.selector.is_none();
            let drained = self.drained || (unspent && whole && !fetched.is_empty());
            let unwanted = state.window.handle_fetch(fetch, fetched, drained);
            state.settle_unseen(unwanted, Settlement::Return);
            if state.window.waiting() > 0 {
                shared.options.taker.notify_one();
            }
        });
        shared.progress.notify_waiters();
        // A broker that always has more must not keep this thread from the takers.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    /// Notes leases and stored bodies, and acknowledges what is not for the taker at all: what a
    /// local selector refuses, live uploads that were aborted, and files that have changed.
    async fn track(&self, mut fetched: Vec<Held>) -> Vec<Held> {
        let (options, capabilities) = (&self.shared.options, self.shared.capabilities);
        let selector = options.subscription.selector.as_ref().filter(|_| !capabilities.selectors);
        let (mut tracked, mut void) = (Vec::new(), Vec::new());
        for Held { ticket, message, .. } in &fetched {
            let stored = options.connection.bodies.as_ref().zip(Manifest::of(message));
            let aborted = match &stored {
                Some((bodies, manifest)) => bodies.is_aborted(manifest).await,
                None => false,
            };
            if aborted || !selects(selector, message) {
                void.push(ticket.tag);
            } else if stored.is_some() || capabilities.lease.is_some() {
                tracked.push((ticket.tag, stored.map(|(bodies, manifest)| bodies.hold(&manifest))));
            }
        }
        let mut next_void = void.iter().peekable();
        fetched.retain(|held| next_void.next_if_eq(&&held.ticket.tag).is_none());
        let mut state = self.shared.state.lock();
        tracked.into_iter().for_each(|(tag, hold)| state.tracked.insert(tag, hold));
        state.settle_unseen(void, Settlement::Acknowledge);
        fetched
    }
}
