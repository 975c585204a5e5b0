//! Sends in call order: one task for each destination in use, so that none holds up another.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout, timeout_at},
};
use tokio_util::task::TaskTracker;

use super::{
    ANSWER_LIMIT, Sender, answered,
    link::{Link, Live},
    silent, unconfirmed,
};
use crate::{
    error::{Confirmation, Error, Result},
    message::{Destination, Message},
};

const IDLE_LIMIT: Duration = Duration::from_secs(30);

struct Job {
    messages: Vec<Message>,
    /// Counted from the call, so that a stalled broker gives the memory budget back.
    deadline: Instant,
    answer: oneshot::Sender<Result<()>>,
}

pub(super) struct Lanes {
    link: Link,
    /// `None` once closed.
    open: Mutex<Option<HashMap<Destination, mpsc::UnboundedSender<Job>>>>,
    tasks: TaskTracker,
}

/// A sender, with the confirmations that it still owes.
struct Outlet {
    live: Arc<Live>,
    sender: Box<dyn Sender>,
    failed: Arc<AtomicBool>,
    confirming: TaskTracker,
}

impl Lanes {
    pub fn new(link: Link) -> Arc<Self> {
        Arc::new(Self { link, open: Mutex::new(Some(HashMap::new())), tasks: TaskTracker::new() })
    }

    pub fn send(self: &Arc<Self>, to: &Destination, messages: Vec<Message>) -> Confirmation {
        let mut open = self.open.lock();
        let Some(open) = open.as_mut() else {
            return answered(Err(Error::shutting_down()));
        };
        let lane = open.entry(to.clone()).or_insert_with(|| {
            let (lane, jobs) = mpsc::unbounded_channel();
            self.tasks.spawn(self.clone().run(to.clone(), jobs));
            lane
        });
        let (answer, answered) = oneshot::channel();
        let _ = lane.send(Job { messages, deadline: Instant::now() + ANSWER_LIMIT, answer });
        answered.map(|answer| answer.unwrap_or_else(|_| Err(unconfirmed("it was stopped")))).boxed()
    }

    /// Takes no more sends, and waits for those under way.
    pub async fn close(&self) {
        self.open.lock().take();
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn run(self: Arc<Self>, to: Destination, mut jobs: mpsc::UnboundedReceiver<Job>) {
        let idle_limit = if to.is_reply() { Duration::ZERO } else { IDLE_LIMIT };
        let mut outlet = None;
        loop {
            match timeout(idle_limit, jobs.recv()).await {
                Ok(Some(job)) => self.start(&to, &mut outlet, job).await,
                Ok(None) => break,
                Err(_) => {
                    let mut open = self.open.lock();
                    if jobs.is_empty() {
                        open.as_mut().map(|open| open.remove(&to));
                        break;
                    }
                }
            }
        }
        if let Some(outlet) = outlet {
            outlet.close().await;
        }
    }

    async fn start(&self, to: &Destination, slot: &mut Option<Outlet>, job: Job) {
        let Job { messages, deadline, answer } = job;
        let outlet = match timeout_at(deadline, self.outlet(to, slot)).await {
            Ok(Ok(outlet)) if Instant::now() < deadline => outlet,
            Ok(Err(cause)) => return drop(answer.send(Err(cause))),
            _ => return drop(answer.send(Err(silent()))),
        };
        let (live, failed) = (outlet.live.clone(), outlet.failed.clone());
        let started = written(&live, deadline, outlet.sender.start(messages)).await;
        failed.fetch_or(started.is_err(), Ordering::Relaxed);
        outlet.confirming.spawn(async move {
            let result = async { written(&live, deadline, started?).await }.await;
            failed.fetch_or(result.is_err(), Ordering::Relaxed);
            let _ = answer.send(result);
        });
    }

    /// An outlet that is fit to send.
    async fn outlet<'a>(
        &self,
        to: &Destination,
        slot: &'a mut Option<Outlet>,
    ) -> Result<&'a mut Outlet> {
        let live = self.link.live().await?;
        live.session.health()?;
        let spent = |outlet: &mut Outlet| {
            !Arc::ptr_eq(&outlet.live, &live)
                || outlet.failed.load(Ordering::Relaxed)
                || outlet.sender.is_spent()
        };
        // Waiting for its last sends keeps the new sender's from overtaking them.
        if let Some(spent) = slot.take_if(spent) {
            let _ = self.tasks.spawn(spent.close()).await;
        }
        let outlet = match slot.take() {
            Some(outlet) => outlet,
            None => Outlet {
                sender: live.call(live.session.sender(to)).await?,
                live,
                failed: Arc::default(),
                confirming: TaskTracker::new(),
            },
        };
        Ok(slot.insert(outlet))
    }
}

impl Outlet {
    async fn close(self) {
        self.confirming.close();
        self.confirming.wait().await;
        let _ = self.live.call(self.sender.close().map(Ok)).await;
    }
}

/// Awaits a step of a write whose outcome is unknown if the step is cut short.
async fn written<T>(
    live: &Live,
    deadline: Instant,
    step: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::select! {
        biased;
        done = timeout_at(deadline, step) => done.unwrap_or_else(|_| Err(unconfirmed(silent()))),
        cause = live.lost() => Err(unconfirmed(cause)),
    }
}
