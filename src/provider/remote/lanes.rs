//! Sends in call order: one task for each destination in use, so that none holds up another.

use std::{
    collections::HashMap,
    iter,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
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
/// No further call joins a send whose bodies have this many bytes, or that has this many messages.
const JOINED_BYTES: usize = 768 << 10;
const JOINED_MESSAGES: usize = 1000;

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
    /// See [`Sender::most_under_way`].
    turns: Option<Arc<Semaphore>>,
}

/// Calls that go in one send, each with its number of messages.
#[derive(Default)]
struct Callers(Vec<(usize, oneshot::Sender<Result<()>>)>);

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
                Ok(Some(job)) => self.start(&to, &mut outlet, job, &mut jobs).await,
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

    async fn start(
        &self,
        to: &Destination,
        slot: &mut Option<Outlet>,
        job: Job,
        waiting: &mut mpsc::UnboundedReceiver<Job>,
    ) {
        let deadline = job.deadline;
        // The sends under way end before the deadline, and may leave the outlet unfit.
        let mut turn = None;
        if let Some(turns) = slot.as_ref().and_then(|outlet| outlet.turns.clone()) {
            turn = turns.acquire_owned().await.ok();
        }
        let outlet = match timeout_at(deadline, self.outlet(to, slot)).await {
            Ok(Ok(outlet)) if Instant::now() < deadline => outlet,
            Ok(Err(cause)) => return drop(job.answer.send(Err(cause))),
            _ => return drop(job.answer.send(Err(silent()))),
        };
        let more = iter::from_fn(|| turn.as_ref().and_then(|_| waiting.try_recv().ok()));
        let (messages, callers) = outlet.join(iter::once(job).chain(more));
        if callers.0.is_empty() {
            return;
        }
        let (live, failed) = (outlet.live.clone(), outlet.failed.clone());
        let started = written(&live, deadline, outlet.sender.start(messages)).await;
        failed.fetch_or(started.is_err(), Ordering::Relaxed);
        outlet.confirming.spawn(async move {
            let result = async { written(&live, deadline, started?).await }.await;
            failed.fetch_or(result.is_err(), Ordering::Relaxed);
            callers.tell(result);
            drop(turn);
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
            None => {
                let sender = live.call(live.session.sender(to)).await?;
                let turns = sender.most_under_way().map(|most| Arc::new(Semaphore::new(most)));
                let (failed, confirming) = Default::default();
                Outlet { sender, live, failed, confirming, turns }
            }
        };
        Ok(slot.insert(outlet))
    }
}

impl Callers {
    fn tell(self, result: Result<()>) {
        if result.is_ok() || self.0.len() == 1 {
            return self.0.into_iter().for_each(|(_, answer)| drop(answer.send(result.clone())));
        }
        let mut items =
            Error::each(result, self.0.iter().map(|(count, _)| count).sum()).into_iter();
        for (count, answer) in self.0 {
            let _ = answer.send(Error::batch(items.by_ref().take(count).collect()));
        }
    }
}

impl Outlet {
    /// Takes as many calls as go in one send, and answers those that the sender refuses.
    fn join(&self, jobs: impl Iterator<Item = Job>) -> (Vec<Message>, Callers) {
        let (mut joined, mut callers, mut bytes) = (Vec::new(), Callers::default(), 0);
        for Job { messages, answer, .. } in jobs {
            if let Err(refusal) = self.sender.check(&messages) {
                let _ = answer.send(Err(refusal));
                continue;
            }
            bytes += messages.iter().map(|message| message.body.len()).sum::<usize>();
            callers.0.push((messages.len(), answer));
            match joined.is_empty() {
                true => joined = messages,
                false => joined.extend(messages),
            }
            if bytes >= JOINED_BYTES || joined.len() >= JOINED_MESSAGES {
                break;
            }
        }
        (joined, callers)
    }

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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Reason;

    #[test]
    fn each_joined_call_gets_the_results_of_its_own_messages() {
        let (answers, told): (Vec<_>, Vec<_>) = (0..3).map(|_| oneshot::channel()).unzip();
        let mut results = vec![Ok(()); 5];
        results[3] = Err(Reason::LimitExceeded.because("too large"));
        Callers([2, 2, 1].into_iter().zip(answers).collect()).tell(Error::batch(results));
        let failed = |(mut told, count): (oneshot::Receiver<_>, _)| {
            Vec::from_iter(Error::each(told.try_recv().unwrap(), count).iter().map(Result::is_err))
        };
        let failed: Vec<_> = told.into_iter().zip([2, 2, 1]).map(failed).collect();
        assert_eq!(failed, [vec![false, false], vec![false, true], vec![false]]);
    }
}
