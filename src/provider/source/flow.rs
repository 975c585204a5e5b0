//! One open destination: the task that owns its tap, and the subscriptions that compete for it.

use std::{collections::HashSet, mem, pin::pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{
    Tap,
    books::{Books, Holder},
};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    provider::{Credit, Received, Settlement, Subscription, Tag},
};

/// How long messages wait for a fetch before a tap that can takes them back.
const UNWANTED: Duration = Duration::from_secs(1);

pub struct Flow<R> {
    state: Mutex<State<R>>,
    fetches: mpsc::UnboundedSender<Fetch>,
    /// Wakes the subscriptions that wait.
    changed: Notify,
    /// Has the reading side see whether the job is done.
    acknowledged: Notify,
    ending: CancellationToken,
    /// The tap is closed.
    pub closed: CancellationToken,
}

struct State<R> {
    books: Books<R>,
    /// The way to the acknowledging side, or why the flow has ended.
    settlements: Result<mpsc::UnboundedSender<Settling<R>>>,
    ended: Option<Instant>,
    /// Acknowledgements that are not yet durable.
    settling: usize,
    holders: HashSet<Holder>,
    next_holder: Holder,
    /// The tap may have more.
    readable: bool,
}

struct Fetch {
    holder: Holder,
    credit: Credit,
    answer: oneshot::Sender<Vec<Received>>,
}

type Settling<R> = (Vec<R>, oneshot::Sender<Result<()>>);

impl<R: Send + 'static> Flow<R> {
    /// It runs until it fails or its last subscription ends.
    pub fn start(tap: impl Tap<Receipt = R>) -> (Arc<Self>, Attachment<R>) {
        let (fetches, asked) = mpsc::unbounded_channel();
        let (settlements, settled) = mpsc::unbounded_channel();
        let flow = Arc::new(Self {
            state: Mutex::new(State {
                books: Books::default(),
                settlements: Ok(settlements),
                ended: None,
                settling: 0,
                holders: HashSet::from([0]),
                next_holder: 1,
                readable: true,
            }),
            fetches,
            changed: Notify::new(),
            acknowledged: Notify::new(),
            ending: CancellationToken::new(),
            closed: CancellationToken::new(),
        });
        let running = flow.clone();
        tokio::spawn(async move {
            let flow = running;
            let _closed = flow.closed.clone().drop_guard();
            let reading = async {
                if let Err(cause) = flow.read(&tap, asked).await {
                    flow.end(cause);
                }
            };
            tokio::join!(reading, flow.acknowledge(&tap, settled));
            let unsettled = mem::take(&mut flow.state.lock().books).into_items();
            tap.close(unsettled).await;
            drop(tap);
        });
        (flow.clone(), Attachment { flow, holder: 0 })
    }

    /// `None` once it has ended.
    pub fn attach(self: &Arc<Self>) -> Option<Attachment<R>> {
        let mut state = self.state.lock();
        state.settlements.as_ref().ok()?;
        let holder = state.next_holder;
        state.next_holder += 1;
        state.holders.insert(holder);
        Some(Attachment { flow: self.clone(), holder })
    }

    pub fn unsettled(&self) -> u64 {
        let state = self.state.lock();
        (state.books.unsettled() + state.settling) as u64
    }

    async fn read<T: Tap<Receipt = R>>(
        &self,
        tap: &T,
        mut asked: mpsc::UnboundedReceiver<Fetch>,
    ) -> Result<()> {
        loop {
            self.check_unfinished(tap)?;
            let readable = self.state.lock().readable;
            tokio::select! {
                biased;
                () = self.ending.cancelled() => return Ok(()),
                Some(fetch) = asked.recv() => self.fetch(tap, fetch).await?,
                () = self.acknowledged.notified() => {}
                () = tokio::time::sleep(UNWANTED), if T::TAKES_BACK && readable => {
                    let unwanted = self.state.lock().books.take_waiting();
                    tap.take_back(unwanted).await?;
                }
                waited = tap.wait(), if !readable => {
                    waited?;
                    self.state.lock().readable = true;
                    self.changed.notify_waiters();
                }
            }
        }
    }

    fn check_unfinished(&self, tap: &impl Tap<Receipt = R>) -> Result<()> {
        // In this order, since an acknowledgement can give the tap more to read.
        if self.unsettled() == 0 && tap.is_exhausted() {
            let finished = Reason::Finished.because("the source has delivered all that it had");
            self.end(finished.clone());
            return Err(finished);
        }
        Ok(())
    }

    async fn fetch(&self, tap: &impl Tap<Receipt = R>, fetch: Fetch) -> Result<()> {
        let shortfall = self.state.lock().books.shortfall(fetch.credit);
        if let Some(credit) = shortfall {
            // The failure is known before the fetch is dropped, so that its caller learns why.
            let items = tap.read(credit).await.inspect_err(|cause| self.end(cause.clone()))?;
            let mut state = self.state.lock();
            state.readable = !items.is_empty();
            state.books.add(items);
        }
        self.check_unfinished(tap)?;
        let mut state = self.state.lock();
        if state.check(fetch.holder).is_ok()
            && let Err(unheard) = fetch.answer.send(state.books.lend(fetch.holder, fetch.credit))
        {
            let tags: Vec<_> = unheard.iter().map(|received| received.tag).collect();
            state.books.give_back(fetch.holder, &tags);
        }
        if state.is_ready() {
            self.changed.notify_waiters();
        }
        Ok(())
    }

    /// Returns when the flow has ended and all that was settled before is answered.
    async fn acknowledge(
        &self,
        tap: &impl Tap<Receipt = R>,
        mut settled: mpsc::UnboundedReceiver<Settling<R>>,
    ) {
        let (mut gathered, mut result) = (Vec::new(), Ok(()));
        while settled.recv_many(&mut gathered, usize::MAX).await > 0 {
            let mut receipts = Vec::new();
            gathered.iter_mut().for_each(|(some, _)| receipts.append(some));
            let count = receipts.len();
            if count > 0 {
                // After a failure, none can say that all earlier ones are durable.
                result = result.and(tap.acknowledge(receipts).await);
            }
            if let Err(cause) = &result {
                self.end(cause.clone());
            }
            self.state.lock().settling -= count;
            gathered.drain(..).for_each(|(_, answer)| drop(answer.send(result.clone())));
            if tap.is_exhausted() {
                self.acknowledged.notify_one();
            }
        }
    }
}

impl<R> Flow<R> {
    pub fn end(&self, cause: Error) {
        self.end_with(&mut self.state.lock(), cause);
    }

    fn end_with(&self, state: &mut State<R>, cause: Error) {
        if state.settlements.is_ok() {
            (state.settlements, state.ended) = (Err(cause), Some(Instant::now()));
        }
        self.ending.cancel();
        self.changed.notify_waiters();
    }

    /// Why and when it has ended, if that was a fault.
    pub fn failure(&self) -> Option<(Error, Instant)> {
        let state = self.state.lock();
        let cause = state.settlements.as_ref().err().cloned();
        let is_fault =
            |cause: &Error| !matches!(cause.reason(), Reason::Finished | Reason::WrongState);
        cause.filter(is_fault).zip(state.ended)
    }
}

impl<R> State<R> {
    fn check(&self, holder: Holder) -> Result<&mpsc::UnboundedSender<Settling<R>>> {
        let settlements = self.settlements.as_ref().map_err(Error::clone)?;
        self.holders.contains(&holder).then_some(settlements).ok_or_else(closed)
    }

    fn is_ready(&self) -> bool {
        self.readable || self.books.has_waiting()
    }
}

pub struct Attachment<R> {
    flow: Arc<Flow<R>>,
    holder: Holder,
}

impl<R> Attachment<R> {
    fn detach(&self) {
        let mut state = self.flow.state.lock();
        if state.holders.remove(&self.holder) {
            state.books.give_back_all(self.holder);
            self.flow.changed.notify_waiters();
        }
        if state.holders.is_empty() {
            self.flow.end_with(&mut state, closed());
        }
    }
}

#[async_trait]
impl<R: Send + 'static> Subscription for Attachment<R> {
    async fn wait(&self, count: usize) -> Result<()> {
        loop {
            let changed = pin!(self.flow.changed.notified());
            {
                let state = self.flow.state.lock();
                state.check(self.holder)?;
                if count > 0 && state.is_ready() {
                    return Ok(());
                }
            }
            changed.await;
        }
    }

    async fn fetch(&self, credit: Credit) -> Result<Vec<Received>> {
        let (answer, answered) = oneshot::channel();
        drop(self.flow.fetches.send(Fetch { holder: self.holder, credit, answer }));
        let why = |_| self.flow.state.lock().check(self.holder).err().unwrap_or_else(closed);
        answered.await.map_err(why)
    }

    fn count_delivery(&self, tags: Vec<Tag>) -> Confirmation {
        let mut state = self.flow.state.lock();
        let result = state.check(self.holder).map(drop);
        state.books.count_delivery(self.holder, &tags);
        Box::pin(async { result })
    }

    fn settle(&self, tags: Vec<Tag>, settlement: Settlement) -> Confirmation {
        let mut state = self.flow.state.lock();
        let settlements = match state.check(self.holder) {
            Ok(settlements) => settlements.clone(),
            Err(cause) => return Box::pin(async { Err(cause) }),
        };
        let receipts = if settlement == Settlement::Acknowledge {
            state.books.acknowledge(self.holder, &tags)
        } else {
            state.books.give_back(self.holder, &tags);
            self.flow.changed.notify_waiters();
            Vec::new()
        };
        state.settling += receipts.len();
        let (answer, answered) = oneshot::channel();
        drop(settlements.send((receipts, answer)));
        Box::pin(async { answered.await.unwrap_or_else(|_| Err(Error::shutting_down())) })
    }

    async fn close(&self) {
        self.detach();
        if self.flow.ending.is_cancelled() {
            self.flow.closed.cancelled().await;
        }
    }
}

impl<R> Drop for Attachment<R> {
    fn drop(&mut self) {
        self.detach();
    }
}

fn closed() -> Error {
    Reason::WrongState.because("the subscription is closed; subscribe again")
}
