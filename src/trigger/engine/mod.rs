//! The task that runs one trigger.
//!
//! Each message becomes a [`Job`](job::Job) that is admitted (history and joins), routed, run and
//! finished. The engine owns all of that state and never waits while it works on it; I/O goes to
//! the [`Clerk`] in batches and comes back as [`Done`].

// Jobs move between many queues, and are too large to copy each time.
#![allow(clippy::vec_box, clippy::boxed_local)]

mod admit;
mod claims;
mod clerk;
mod courier;
mod dispatch;
mod feeds;
mod finish;
mod flow;
mod job;
mod lend;
mod monitor;
mod outcome;
mod replica;
mod send;
mod sweep;
mod trace;
mod vet;

use std::{collections::VecDeque, mem, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use prost::Message as _;
use rustc_hash::FxHashMap;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

pub use self::feeds::Feed;
use self::{
    clerk::Clerk,
    courier::Report,
    dispatch::Run,
    feeds::{Inlet, Tickets},
    job::Job,
    monitor::Monitor,
    replica::Replica,
    send::Outage,
    sweep::{Findings, Sweep},
};
use super::{
    handle::{Command, Edit, Handle, View},
    plan::Plan,
    record::Record,
    schedule::Schedule,
    service::{Answer, Loss, Mailbox, News, Route, Services, Slots},
    target::Target,
    turns::Turns,
};
use crate::{
    backoff::sleep_until_some,
    budget::Charge,
    context::Context,
    definition,
    error::Result,
    proto::TriggerCounters,
    receiver::{Leases, Lender},
    state::{Claim, Kind, Revision, State},
    telemetry::meters::HandlerMeter,
};

/// What the clerk has done.
enum Done {
    Admitted(Vec<Box<Job>>),
    Started { route: Route, slots: Slots, batches: Vec<Vec<Box<Job>>>, recorded: bool },
    Sent(Vec<Box<Job>>, Result<()>),
    Delivered(Arc<Target>, Vec<Box<Job>>, Report),
    Finished(Vec<Box<Job>>),
    Fenced(Vec<Box<Job>>),
    Found(Findings),
    Swept(Vec<String>),
    Elected(Option<Claim>),
    Stored { failed: bool },
}

struct Engine {
    clerk: Clerk,
    mailbox: Mailbox,
    plan: Arc<Plan>,
    record: Record,
    /// The engine itself has changed the record, and has yet to store and follow it.
    record_changed: bool,
    /// Present if replicas share the trigger.
    replica: Option<Box<Replica>>,
    draining: bool,
    deleted: bool,
    /// The time of the present round.
    now: Instant,

    inlets: Vec<Inlet>,
    /// Those on standby or disabled, whose messages go back to the broker.
    resting: Vec<Inlet>,
    first_inlet: usize,
    /// The trigger has become or stopped being serial, and takes nothing until its jobs are done.
    changing_lanes: bool,

    /// A job is in exactly one of these five.
    moving: VecDeque<Box<Job>>,
    blocked: FxHashMap<u64, Box<Job>>,
    schedule: Schedule<Box<Job>>,
    runs: Leases<Run>,
    errands: FuturesUnordered<BoxFuture<'static, Done>>,

    turns: Turns,
    next_job: u64,
    next_run: u64,
    /// How many jobs there are, how many are being admitted, and how many are starting or running.
    held: usize,
    admitting: usize,
    running_jobs: usize,
    /// Invocations that have their slots and are being recorded, and sends to targets.
    starting: usize,
    unticketed_bytes: usize,
    charge: Charge,

    acknowledging: Tickets,
    releasing: Tickets,
    returning: Tickets,

    unserved: Vec<Arc<str>>,
    unserved_check: Option<Instant>,
    outages: FxHashMap<Arc<str>, Outage>,
    monitor: Monitor,
    sweep: Sweep,
    counters: TriggerCounters,
    latency: HandlerMeter,
    /// The latest error that the view does not show yet.
    last_error: Option<String>,
}

/// Starts a trigger. Cancelling `abort` ends it at once, and its messages go back to the broker.
/// A shared record has a `revision`.
pub fn start(
    context: &Context,
    services: &Arc<Services>,
    record: Record,
    plan: Arc<Plan>,
    revision: Option<Revision>,
    abort: CancellationToken,
) -> Arc<Handle> {
    let (commands, command_inbox) = mpsc::unbounded_channel();
    let (mailbox, news_inbox) = mpsc::unbounded_channel();
    let view = View {
        record: record.clone(),
        plan: plan.clone(),
        feeds: Vec::new(),
        counters: TriggerCounters::default(),
        other_dead_letters: 0,
        running: 0,
        pending: 0,
        outage: None,
        last_error: None,
    };
    let shared = context.shared.clone().filter(|_| revision.is_some());
    let replica = shared.clone().zip(revision);
    let replica = replica.map(|(store, at)| Box::new(Replica::new(store, record.clone(), at)));
    let handle = Arc::new(Handle {
        state: shared.clone().map_or(context.state.clone(), |store| store as Arc<dyn State>),
        shared,
        lender: Lender::trigger(),
        services: services.clone(),
        view: Mutex::new(view),
        commands,
        wake: Arc::default(),
        draining: CancellationToken::new(),
        ended: CancellationToken::new(),
    });
    let clerk = Clerk { context: context.clone(), handle: handle.clone(), name: plan.name.clone() };
    let mut engine = Box::new(Engine::new(clerk, Arc::new(mailbox), record, plan));
    engine.replica = replica;
    engine.tend_replica();
    engine.connect();
    let kept = handle.clone();
    context.tasks.spawn(async move {
        abort.run_until_cancelled(engine.run(command_inbox, news_inbox)).await;
        kept.view.lock().feeds.clear();
        kept.services.forget_ended();
        kept.ended.cancel();
    });
    handle
}

impl Engine {
    fn new(clerk: Clerk, mailbox: Mailbox, record: Record, plan: Arc<Plan>) -> Self {
        Self {
            charge: clerk.context.budget.charge(),
            latency: HandlerMeter::of(&plan.name),
            clerk,
            mailbox,
            plan,
            record,
            record_changed: false,
            replica: None,
            draining: false,
            deleted: false,
            now: Instant::now(),
            inlets: Vec::new(),
            resting: Vec::new(),
            first_inlet: 0,
            changing_lanes: false,
            moving: VecDeque::new(),
            blocked: FxHashMap::default(),
            schedule: Schedule::default(),
            runs: Leases::default(),
            errands: FuturesUnordered::new(),
            turns: Turns::default(),
            next_job: 0,
            next_run: 0,
            held: 0,
            admitting: 0,
            running_jobs: 0,
            starting: 0,
            unticketed_bytes: 0,
            acknowledging: Tickets::default(),
            releasing: Tickets::default(),
            returning: Tickets::default(),
            unserved: Vec::new(),
            unserved_check: None,
            outages: FxHashMap::default(),
            monitor: Monitor::Idle,
            sweep: Sweep::default(),
            counters: TriggerCounters::default(),
            last_error: None,
        }
    }

    async fn run(
        mut self: Box<Self>,
        mut commands: mpsc::UnboundedReceiver<Command>,
        mut news: mpsc::UnboundedReceiver<News>,
    ) {
        let (handle, is_shared) = (self.clerk.handle.clone(), self.replica.is_some());
        loop {
            let wake_at = self.round(&mut news);
            if mem::take(&mut self.record_changed) {
                self.follow_own_change().await;
                continue;
            }
            if self.draining && self.held == 0 && self.errands.is_empty() {
                break;
            }
            tokio::select! {
                Some(item) = news.recv() => self.at_once(|engine| engine.handle_news(item)),
                Some(done) = self.errands.next() => self.at_once(|engine| engine.handle_done(done)),
                Some(command) = commands.recv() => self.obey(command).await,
                () = handle.wake.notified() => {}
                () = Replica::news(&mut self.replica), if is_shared => {}
                () = sleep_until_some(wake_at) => {}
                () = handle.draining.cancelled(), if !self.draining => self.drain(),
            }
            tokio::task::coop::consume_budget().await;
        }
        // Only polls of the monitor can be left, and nothing would time them out any more.
        for (_, run) in self.runs.iter() {
            run.worker.abandon(run.number);
        }
    }

    fn at_once(&mut self, work: impl FnOnce(&mut Self)) {
        self.now = Instant::now();
        work(self);
    }

    /// Does all that can be done without waiting, and returns when time alone brings more.
    fn round(&mut self, news: &mut mpsc::UnboundedReceiver<News>) -> Option<Instant> {
        self.now = Instant::now();
        while let Some(Some(done)) = self.errands.next().now_or_never() {
            self.handle_done(done);
        }
        while let Ok(item) = news.try_recv() {
            self.handle_news(item);
        }
        self.notice_losses();
        self.handle_time();
        self.place_all();
        if self.take_in() {
            self.place_all();
            self.clerk.handle.wake.notify_one();
        }
        let due = [
            self.tend_replica(),
            self.ask_for_slots(),
            self.tend_monitor(),
            self.tend_sweep(),
            self.schedule.next_delay(),
            self.runs.next_check(),
            self.unserved_check,
        ];
        self.show();
        due.into_iter().flatten().min()
    }

    fn handle_time(&mut self) {
        while let Some(job) = self.schedule.poll_delayed(self.now) {
            self.moving.push_back(job);
        }
        for (_, run) in self.runs.poll_expired(self.now) {
            let error = "its service did not answer within the handler timeout".to_owned();
            let answer = match run.worker.abandon(run.number) {
                true => Answer::Unknown(Loss { error, crashed: false }),
                false => Answer::Unsent,
            };
            self.handle_answer(run, answer);
        }
        if self.unserved_check.take_if(|due| *due <= self.now).is_some() {
            self.check_unserved();
        }
    }

    fn handle_news(&mut self, news: News) {
        match news {
            News::Granted(route, slots) => self.handle_grant(route, slots),
            News::Answers(answers) => {
                for (number, answer) in answers {
                    if let Some(run) = self.runs.remove(number) {
                        self.handle_answer(run, answer);
                    }
                }
            }
        }
    }

    fn handle_done(&mut self, done: Done) {
        match done {
            Done::Admitted(jobs) => self.handle_admitted(jobs),
            Done::Started { route, slots, batches, recorded } => {
                self.starting -= batches.len();
                let stopped = self.record.halt.is_some() || self.inlets.is_empty();
                if recorded && !stopped && self.may_launch(&batches) {
                    return self.launch(&route, slots, batches);
                }
                for job in batches.into_iter().flatten() {
                    self.running_jobs -= 1;
                    self.clerk.unstart(&job);
                    self.again(job, Duration::ZERO);
                }
            }
            Done::Sent(jobs, sent) => self.handle_sent(jobs, sent),
            Done::Delivered(target, jobs, report) => self.handle_delivered(&target, jobs, report),
            Done::Finished(jobs) => jobs.into_iter().for_each(|job| self.complete(job)),
            Done::Fenced(jobs) => self.handle_fenced(jobs),
            Done::Elected(claim) => self.handle_election(claim),
            Done::Stored { failed } => self.handle_storing(failed),
            Done::Found(findings) => self.handle_findings(findings),
            Done::Swept(keys) => self.handle_swept(keys),
        }
    }

    fn hand_off<F>(&mut self, errand: impl FnOnce(Clerk) -> F)
    where
        F: Future<Output = Done> + Send + 'static,
    {
        self.errands.push(Box::pin(errand(self.clerk.clone())));
    }

    fn concurrency(&self) -> usize {
        self.clerk.handle.services.throttled(self.plan.concurrency)
    }

    /// Whether the messages that no receiver accounts for have used up the trigger's share.
    fn is_over_budget(&mut self) -> bool {
        self.unticketed_bytes > 0 && {
            self.charge.set(self.unticketed_bytes);
            self.charge.allowance() == 0
        }
    }

    /// Brings the status and the budget up to date.
    fn show(&mut self) {
        if self.held == 0 {
            self.forget_outages();
        }
        self.charge.set(self.unticketed_bytes);
        let handle = &self.clerk.handle;
        if let Some(error) = self.last_error.take() {
            handle.note_error(&error);
        }
        let mut view = handle.view.lock();
        view.counters = self.counters;
        view.running = self.runs.len() + self.starting;
        view.pending = self.held - self.running_jobs;
    }

    async fn obey(&mut self, command: Command) {
        self.now = Instant::now();
        // Nobody may be waiting for the reply, which changes nothing.
        match command {
            Command::Change(edit, plan, reply) => drop(reply.send(self.change(edit, plan).await)),
            Command::Follow(record, revision, plan, reply) => {
                if let Some(replica) = &mut self.replica {
                    self.record = replica.handle_stored(*record, revision, &self.record);
                }
                self.adopt(Some(plan).filter(|plan| !Arc::ptr_eq(plan, &self.plan)));
                drop(reply.send(Ok(())));
            }
            Command::Delete(reply) => {
                let deleted = self.store(None).await;
                if deleted.is_ok() {
                    self.deleted = true;
                    self.drain();
                }
                drop(reply.send(deleted));
            }
            Command::Lend(number, reply) => drop(reply.send(self.lend(number))),
            Command::Extend(number, lease, reply) => drop(reply.send(self.extend(number, lease))),
            Command::Service(number, reply) => drop(reply.send(self.service_of(number))),
            Command::Reading(number) => self.note_reading(number),
        }
    }

    async fn change(&mut self, edit: Edit, plan: Option<Arc<Plan>>) -> Result<()> {
        let mut record = self.record.clone();
        edit(&mut record)?;
        if record != self.record {
            self.store(Some(&record)).await?;
        }
        self.record = record;
        self.adopt(plan);
        Ok(())
    }

    fn adopt(&mut self, plan: Option<Arc<Plan>>) {
        if let Some(plan) = plan {
            self.changing_lanes |= self.plan.is_serial() != plan.is_serial();
            self.plan = plan;
            self.monitor = Monitor::Idle;
            self.restart_sweep();
            self.forget_outages();
        }
        self.follow_record();
    }

    /// A suspension or resumption holds even if it cannot be stored.
    async fn follow_own_change(&mut self) {
        if let Err(cause) = self.store(Some(&self.record.clone())).await {
            tracing::warn!(trigger = %self.plan.name, %cause, "cannot store the trigger's state");
        }
        self.follow_record();
    }

    fn follow_record(&mut self) {
        self.now = Instant::now();
        self.tend_replica();
        self.connect();
        if self.record.suspended {
            self.check_unserved();
        }
        let handle = &self.clerk.handle;
        let mut view = handle.view.lock();
        (view.record, view.plan) = (self.record.clone(), self.plan.clone());
        handle.services.changes.send_replace(());
    }

    async fn store(&mut self, record: Option<&Record>) -> Result<()> {
        // A shared record is stored without holding up the engine.
        if self.deleted || self.replica.is_some() {
            return Ok(());
        }
        let value = record.map(|record| record.encode_to_vec());
        definition::store(&*self.clerk.context.state, Kind::Trigger, &self.plan.name, value).await
    }

    fn drain(&mut self) {
        self.draining = true;
        self.tend_replica();
        self.connect();
    }
}
