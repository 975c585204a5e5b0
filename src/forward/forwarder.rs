//! The task that moves an agent's log to the far side.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream::FuturesOrdered};
use tokio::{sync::watch, task::JoinHandle, time::Instant};
use tokio_util::sync::CancellationToken;

use super::{
    Agent, disposal,
    parcel::{Parcel, Receipt},
    peer::ToPeer,
    route::{Route, ToBroker},
    settings::Settings,
    spool::{self, Far, Spool},
};
use crate::{
    backoff::sleep_until_some,
    budget::Charge,
    error::{Error, Reason, Result},
    message::{MAX_BATCH, dead_letter::Cause, time},
    producer::body_frames,
    proto::{
        AgentActivity, AgentStatus, DeadLetterReason, FailurePolicy, Guarantee,
        forward_request::Hello,
    },
    provider::{Credit, Settlement, Subscription},
    telemetry::Watch,
};

const WINDOW_BYTES: usize = 1 << 20;
/// What an agent may hold whatever is left of the budget, so that no client can stop it.
const GUARANTEED_BYTES: usize = 64 << 10;
/// With this many under way, messages gather into larger windows instead.
const MAX_WINDOWS: usize = 16;
/// How long the windows under way get when the agent stops or pauses.
const LANDING_LIMIT: Duration = Duration::from_secs(1);

pub async fn run(agent: &Arc<Agent>, spool: &Spool, stop: &CancellationToken) {
    let mut changes = agent.changes.subscribe();
    let mut pace = Pace { retries: 0, window_limit: MAX_BATCH, reported: String::new() };
    // Quotas and thresholds apply during a pause too. The first attempt reports a failure.
    stop.run_until_cancelled(agent.count(spool)).await;
    loop {
        let resumed = changes.wait_for(|_| !agent.pauses(AgentActivity::Forwarding));
        let Some(Ok(requests)) = stop.run_until_cancelled(resumed).await.map(|r| r.map(|r| *r))
        else {
            return;
        };
        let Err(cause) = attempt(agent, spool, &mut pace, stop).await else { continue };
        if pace.reported != cause.to_string() {
            pace.reported = cause.to_string();
            tracing::warn!(agent = agent.name, %cause, "cannot forward; retrying");
        }
        stop.run_until_cancelled(await_retry(agent, &cause, pace.retries, requests)).await;
        agent.desk.lock().status.next_retry_time = None;
        pace.retries = pace.retries.saturating_add(1);
    }
}

/// Waits out the delay in force, unless a retry was asked for since there were `requests`.
async fn await_retry(agent: &Agent, cause: &Error, retries: u32, requests: u64) {
    let (mut changes, failed, failed_millis) =
        (agent.changes.subscribe(), Instant::now(), time::now_millis());
    while *changes.borrow_and_update() == requests && !agent.pauses(AgentActivity::Forwarding) {
        let delay = agent.settings().retry_delay(retries);
        agent.note_failure(cause, Some(time::timestamp(failed_millis + delay.as_millis() as i64)));
        if tokio::time::timeout_at(failed + delay, changes.changed()).await.is_err() {
            return;
        }
    }
}

/// What one attempt passes to the next.
struct Pace {
    /// The failures since something was last forwarded.
    retries: u32,
    /// Halves with each refusal until the message at fault is alone, and doubles with each success.
    window_limit: usize,
    reported: String,
}

/// Forwards from the oldest message on. `Ok` asks for another attempt at once.
async fn attempt(
    agent: &Arc<Agent>,
    spool: &Spool,
    pace: &mut Pace,
    stop: &CancellationToken,
) -> Result<()> {
    let mut changes = agent.changes.subscribe();
    let halted = async {
        let paused = changes.wait_for(|_| agent.pauses(AgentActivity::Forwarding));
        stop.run_until_cancelled(paused).await;
    };
    let mut attempt = Attempt {
        agent,
        spool,
        pace,
        log: spool.outgoing.log.subscribe(&spool::backlog()).await?,
        route: None,
        gathered: VecDeque::new(),
        gathered_bytes: 0,
        windows: FuturesOrdered::new(),
        flying_bytes: 0,
        charge: agent.site.budget.charge(),
        disposing: None,
        revisit_at: None,
    };
    let (ended, limit) = tokio::select! {
        biased;
        () = halted => (Ok(()), Some(Instant::now() + LANDING_LIMIT)),
        ended = attempt.forward(agent.changes.subscribe()) => (ended, None),
    };
    // What the far side confirms meanwhile need not be sent again.
    let landing = async {
        while attempt.windows.next().await.is_some() {}
        if let Some(task) = attempt.disposing.take() {
            let _ = task.await;
        }
    };
    tokio::select! {
        () = landing => {}
        () = sleep_until_some(limit) => {}
        () = stop.cancelled(), if limit.is_none() => {}
    }
    attempt.log.close().await;
    ended
}

struct Attempt<'a> {
    agent: &'a Arc<Agent>,
    spool: &'a Spool,
    pace: &'a mut Pace,
    log: Arc<dyn Subscription>,
    route: Option<Box<dyn Route>>,
    gathered: VecDeque<Parcel>,
    gathered_bytes: usize,
    windows: FuturesOrdered<JoinHandle<Landing>>,
    flying_bytes: usize,
    /// For what is gathered and what is under way.
    charge: Charge,
    /// A task, since a pause must not come between the error queue, the log and the books.
    disposing: Option<JoinHandle<Result<bool>>>,
    /// When to try again the messages that could not be redirected, and are held meanwhile.
    revisit_at: Option<Instant>,
}

/// How a window ended.
struct Landing {
    count: usize,
    bytes: usize,
    result: Result<()>,
    /// The parcel of a window that had only one.
    lone: Option<Parcel>,
}

/// Whether the attempt goes on.
type Going = Result<bool>;

impl Attempt<'_> {
    async fn forward(&mut self, mut changes: watch::Receiver<u64>) -> Result<()> {
        self.agent.count(self.spool).await?;
        loop {
            self.charge.set(self.gathered_bytes + self.flying_bytes);
            let settings = self.agent.settings();
            let credit = self.credit(&settings);
            if let Some(credit) = credit {
                let parcels = self.log.fetch(credit).await?.into_iter().map(Parcel::new);
                self.gathered
                    .extend(parcels.inspect(|parcel| self.gathered_bytes += parcel.weight));
                self.charge.set(self.gathered_bytes + self.flying_bytes);
            }
            let (free, wait) = (self.may_launch(), self.wait_for_window(&settings));
            let going = if let Some(Some(landing)) = self.windows.next().now_or_never() {
                self.handle_landing(landing.map_err(|_| Error::shutting_down())?).await?
            } else if free && wait.is_some_and(|wait| wait.is_zero()) {
                self.launch(&settings).await?
            } else {
                let due = wait.filter(|_| free).map(|wait| Instant::now() + wait);
                let hungry = self.credit(&settings).is_some();
                tokio::select! {
                    Some(landing) = self.windows.next() => {
                        self.handle_landing(landing.map_err(|_| Error::shutting_down())?).await?
                    }
                    waited = self.log.wait(usize::from(hungry)) => waited.map(|()| true)?,
                    () = sleep_until_some(due) => true,
                    () = sleep_until_some(self.revisit_at) => false,
                    _ = changes.changed() => true,
                }
            };
            if !going {
                return Ok(());
            }
        }
    }

    /// What to fetch, if the next window, the buffer and the budget have room.
    fn credit(&self, settings: &Settings) -> Option<Credit> {
        let window = WINDOW_BYTES.min(settings.buffer_bytes / 2).max(1);
        let fits = self.windows.is_empty() || self.flying_bytes + window <= settings.buffer_bytes;
        let count = self.pace.window_limit.saturating_sub(self.gathered.len());
        let guaranteed = GUARANTEED_BYTES.saturating_sub(self.gathered_bytes + self.flying_bytes);
        let spare = self.charge.allowance().max(guaranteed);
        let bytes = window.saturating_sub(self.gathered_bytes).min(spare);
        (fits && count > 0 && bytes > 0).then_some(Credit { count, bytes })
    }

    fn may_launch(&self) -> bool {
        // Behind a window that may be refused, a broker would take the next out of order.
        let alone = self.pace.window_limit < MAX_BATCH
            || self.gathered.front().is_some_and(Parcel::is_large);
        self.windows.len() < if alone { 1 } else { MAX_WINDOWS }
    }

    /// How much longer the gathered messages wait for company, if there are any.
    fn wait_for_window(&self, settings: &Settings) -> Option<Duration> {
        let first = self.gathered.front()?;
        let full = self.gathered.len() >= settings.window_size || self.credit(settings).is_none();
        let waited = Duration::from_millis(time::now_millis().abs_diff(first.label.stored_millis));
        Some(if full { Duration::ZERO } else { settings.window_interval.saturating_sub(waited) })
    }

    /// Deals with the first gathered messages that go the same way.
    async fn launch(&mut self, settings: &Settings) -> Going {
        let (now, expires) = (time::now_millis(), settings.expiry_policy != FailurePolicy::Forward);
        // One that was condemned as expired stays so, whatever the policy has become.
        let way = |p: &Parcel| {
            ((expires || p.condemned) && p.has_expired(now), p.condemned, p.is_large())
        };
        let first @ (expired, condemned, large) = way(&self.gathered[0]);
        let alike = self.gathered.iter().take_while(|parcel| way(parcel) == first).count();
        let mut parcels: Vec<_> = self.gathered.drain(..if large { 1 } else { alike }).collect();
        let bytes = parcels.iter().map(|parcel| parcel.weight).sum();
        self.gathered_bytes -= bytes;
        if expired || condemned {
            let cause = match expired {
                true => Cause::new(DeadLetterReason::Expired, "it expired before it was forwarded"),
                false => Cause::new(DeadLetterReason::Refused, "the far side refused it earlier"),
            };
            return self.dispose(parcels, cause).await.map(|()| true);
        }
        let receipts: Vec<_> = parcels.iter().map(Parcel::receipt).collect();
        let (count, lone) =
            (parcels.len(), parcels.first().filter(|_| parcels.len() == 1).cloned());
        let system = match &self.spool.outgoing.far {
            Far::Broker(connection) => connection.provider.name(),
            Far::Peer { .. } => "triggerd",
        };
        let addressed = parcels.iter().map(|parcel| (&*parcel.label.destination, &parcel.message));
        let watch = Watch::forward(&self.agent.name, system, addressed);
        let started = match parcels.pop_if(|_| large) {
            Some(parcel) => self.send_large(parcel).await.map(|()| async { Ok(()) }.boxed()),
            None => {
                let parcels = parcels.into_iter().map(Parcel::into_proto).collect();
                self.route().await?.start(parcels).await
            }
        };
        let confirmation = match started {
            Ok(confirmation) => confirmation,
            Err(cause) => {
                watch.end(Some(&cause));
                // Nothing may follow it, but the windows before it come first.
                while let Some(Ok(landing)) = self.windows.next().await {
                    if !self.handle_landing(landing).await? {
                        return Ok(false);
                    }
                }
                return self
                    .handle_landing(Landing { count, bytes: 0, result: Err(cause), lone })
                    .await;
            }
        };
        let (agent, log) = (self.agent.clone(), self.log.clone());
        self.flying_bytes += bytes;
        self.windows.push_back(tokio::spawn(async move {
            let result = watch.over(confirmation).await;
            let confirmed = match &result {
                Ok(()) => receipts,
                Err(cause) => {
                    let results = receipts.into_iter().zip(cause.items());
                    results.filter_map(|(receipt, item)| item.ok().map(|()| receipt)).collect()
                }
            };
            let removed = remove(&agent, &*log, confirmed, |status| &mut status.forwarded).await;
            Landing { count, bytes, result: result.and(removed), lone }
        }));
        Ok(true)
    }

    async fn send_large(&mut self, parcel: Parcel) -> Result<()> {
        let (bodies, budget) = (self.spool.outgoing.bodies.clone(), self.agent.site.budget.clone());
        let (stored, parcel) = (parcel.message.clone(), parcel.into_proto());
        let route = self.route().await?;
        let Some(offset) = route.begin_large(&parcel).await? else { return Ok(()) };
        // Only a body that is lost here is the message's fault. One lost there is sent again.
        let frames = body_frames(Some(bodies), budget, stored, offset).map_err(|cause| match cause
            .reason()
        {
            Reason::BodyLost => Reason::InvalidArgument.because(cause.to_string()),
            _ => cause,
        });
        route.finish_large(parcel, frames.boxed()).await
    }

    async fn route(&mut self) -> Result<&mut Box<dyn Route>> {
        // With windows under way, a new route could carry later messages past theirs.
        let idle = self.windows.is_empty();
        let route = match self.route.take().filter(|route| !(idle && route.is_spent())) {
            Some(route) => route,
            None => open_route(self.agent, &self.spool.outgoing.far).await?,
        };
        Ok(self.route.insert(route))
    }

    async fn handle_landing(&mut self, Landing { count, bytes, result, lone }: Landing) -> Going {
        self.flying_bytes -= bytes;
        match (result, lone) {
            (Ok(()), _) => {
                self.pace.window_limit = MAX_BATCH.min(self.pace.window_limit * 2);
                self.pace.retries = 0;
                self.pace.reported.clear();
                return Ok(true);
            }
            (Err(cause), _) if !cause.reason().is_refusal() => {
                self.agent.note_failure(&cause, None);
                return Err(cause);
            }
            (Err(cause), Some(parcel)) => {
                self.agent.note_failure(&cause, None);
                let cause = Cause::new(DeadLetterReason::Refused, &cause.to_string());
                self.dispose(vec![parcel], cause).await?;
            }
            (Err(_), None) => self.pace.window_limit = count / 2,
        }
        Ok(false)
    }

    async fn dispose(&mut self, parcels: Vec<Parcel>, cause: Cause) -> Result<()> {
        let task = tokio::spawn(condemn(self.agent.clone(), self.log.clone(), parcels, cause));
        let gone = self.disposing.insert(task).await;
        self.disposing = None;
        if !gone.map_err(|_| Error::shutting_down())?? {
            let delay = self.agent.settings().retry_delay(0);
            self.revisit_at.get_or_insert(Instant::now() + delay);
        }
        Ok(())
    }
}

/// Applies the policy to the parcels, and tells whether they have left the log.
async fn condemn(
    agent: Arc<Agent>,
    log: Arc<dyn Subscription>,
    parcels: Vec<Parcel>,
    cause: Cause,
) -> Result<bool> {
    let spool = agent.spool.get().ok_or_else(Error::shutting_down)?;
    let receipts: Vec<_> = parcels.iter().map(Parcel::receipt).collect();
    // This is what condemns them, and it works on a full disk.
    log.count_delivery(receipts.iter().map(|receipt| receipt.tag).collect()).await?;
    if let Err(failure) = disposal::dispose(&agent, spool, parcels, &cause).await {
        agent.note_failure(&failure, None);
        return Ok(false);
    }
    let counter: Counter = match cause.reason {
        DeadLetterReason::Expired => |status| &mut status.expired,
        _ => |status| &mut status.refused,
    };
    remove(&agent, &*log, receipts, counter).await.map(|()| true)
}

type Counter = fn(&mut AgentStatus) -> &mut u64;

/// Takes messages out of the log and the books.
async fn remove(
    agent: &Agent,
    log: &dyn Subscription,
    receipts: Vec<Receipt>,
    counter: Counter,
) -> Result<()> {
    log.settle(receipts.iter().map(|receipt| receipt.tag).collect(), Settlement::Acknowledge)
        .await?;
    agent.with_books(|desk| {
        *counter(&mut desk.status) += receipts.len() as u64;
        receipts.into_iter().for_each(|receipt| desk.books.handle_gone(receipt));
    });
    Ok(())
}

async fn open_route(agent: &Agent, far: &Far) -> Result<Box<dyn Route>> {
    let sender = agent.desk.lock().record.sender.clone();
    match far {
        Far::Broker(connection) => Ok(Box::new(ToBroker {
            site: agent.site.clone(),
            connection: connection.clone(),
            sender,
        })),
        Far::Peer { target, connection } => {
            let hello = Hello { sender, connection: connection.clone() };
            let (peer, exact) = ToPeer::open(target, hello).await?;
            let guarantee = if exact { Guarantee::ExactlyOnce } else { Guarantee::AtLeastOnce };
            agent.desk.lock().status.set_guarantee(guarantee);
            Ok(Box::new(peer))
        }
    }
}
