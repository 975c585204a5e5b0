//! What the callers, the writer and the cleaner share.

use std::{collections::VecDeque, fmt::Display, io, sync::Arc, time::Duration};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::{files::Files, state::State, write::Write};
use crate::error::{Confirmation, Error, Reason, Result};

#[derive(Clone, Copy)]
pub struct Limits {
    /// A segment is sealed once it is this large.
    pub segment_bytes: u64,
    /// Kept free for acknowledgements on a full disk.
    pub reserve_bytes: u64,
    /// The time between the cleaner's passes, while it has work.
    pub cleaning_pause: Duration,
}

impl Limits {
    /// A small disk gets small segments, since space comes back a segment at a time.
    pub fn for_disk(total_bytes: u64) -> Self {
        let share = (total_bytes / 16).max(64 << 10);
        Self {
            segment_bytes: share.min(64 << 20),
            reserve_bytes: share.min(8 << 20),
            cleaning_pause: Duration::from_millis(500),
        }
    }
}

pub type Reply = oneshot::Sender<Result<()>>;

#[derive(Default)]
pub struct Inbox {
    pub writes: VecDeque<(Write, Reply)>,
    /// Somebody waits for one of `writes`, or it is a send.
    pub urgent: bool,
    /// The writer has taken writes that it has not answered.
    pub busy: bool,
    /// Why no more writes are taken, once they are not.
    pub closed: Option<Error>,
    /// Why the last send was refused, until one succeeds or there is space again.
    pub refusal: Option<Error>,
}

#[derive(Default)]
pub struct Chores {
    pub pending: bool,
    pub stopped: bool,
}

pub struct Shared {
    pub files: Files,
    pub limits: Limits,
    pub inbox: Mutex<Inbox>,
    pub inbox_filled: Condvar,
    pub chores: Mutex<Chores>,
    pub chores_changed: Condvar,
    /// Held while a durable subscription changes on disk and in memory.
    pub catalog: Mutex<()>,
    /// Never held during I/O. It may be held while `inbox` is locked, but not the other way round.
    state: Mutex<State>,
}

impl Shared {
    pub fn new(files: Files, limits: Limits, state: State) -> Arc<Self> {
        Arc::new(Self {
            files,
            limits,
            inbox: Mutex::default(),
            inbox_filled: Condvar::new(),
            chores: Mutex::new(Chores { pending: true, stopped: false }),
            chores_changed: Condvar::new(),
            catalog: Mutex::default(),
            state: Mutex::new(state),
        })
    }

    /// Runs `change` under the lock, then wakes the subscriptions that it concerned.
    pub fn with<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let woken = std::mem::take(&mut state.woken);
        drop(state);
        woken.iter().for_each(|link| link.wake.notify_waiters());
        result
    }

    /// Hands a write to the writer. One without records only waits for those before it.
    pub fn submit(self: &Arc<Self>, write: Write) -> Confirmation {
        let shared = (!write.is_urgent()).then(|| Arc::downgrade(self));
        let answer = self.enqueue(write);
        Box::pin(async move {
            if let Some(shared) = shared.and_then(|shared| shared.upgrade()) {
                shared.hurry();
            }
            let vanished = || Reason::OutcomeUnknown.because("the log's writer has stopped");
            answer.await.unwrap_or_else(|_| Err(vanished()))
        })
    }

    pub fn enqueue(&self, write: Write) -> oneshot::Receiver<Result<()>> {
        let (reply, answer) = oneshot::channel();
        if !write.bodies.is_empty() {
            self.with(|state| write.bodies.iter().for_each(|body| state.bodies.pin(body, 1)));
        }
        let mut inbox = self.inbox.lock();
        if let Some(cause) = inbox.closed.clone() {
            drop(inbox);
            let result = Err(cause);
            self.with(|state| write.conclude(state, &result));
            let _ = reply.send(result);
        } else if write.is_barrier() && !inbox.busy && inbox.writes.is_empty() {
            let _ = reply.send(Ok(()));
        } else {
            let is_news = write.is_urgent() || inbox.writes.is_empty();
            inbox.urgent |= write.is_urgent();
            inbox.writes.push_back((write, reply));
            drop(inbox);
            if is_news {
                self.inbox_filled.notify_one();
            }
        }
        answer
    }

    /// Has the writer take what is waiting at once.
    fn hurry(&self) {
        let mut inbox = self.inbox.lock();
        inbox.urgent = !inbox.writes.is_empty();
        if inbox.urgent {
            drop(inbox);
            self.inbox_filled.notify_one();
        }
    }

    /// Tells the cleaner that there may be space to win.
    pub fn request_cleaning(&self) {
        if !std::mem::replace(&mut self.chores.lock().pending, true) {
            self.chores_changed.notify_one();
        }
    }

    /// Refuses new work. The writer still answers what it has been given.
    pub fn stop(&self, cause: &Error) {
        self.inbox.lock().closed.get_or_insert_with(|| cause.clone());
        self.inbox_filled.notify_one();
        self.chores.lock().stopped = true;
        self.chores_changed.notify_one();
        self.with(|state| state.stop(cause));
    }

    /// Stops for good, because what the disk holds is no longer known. A sync that is tried again
    /// can succeed although the data is lost, so only recovery can tell.
    pub fn fail(&self, action: impl Display, cause: &io::Error) -> Error {
        let text = format!(
            "the embedded broker could not {action}: {cause}; check the disk and restart the server"
        );
        tracing::error!("{text}");
        self.stop(&Reason::BrokerUnavailable.because(&text));
        Reason::OutcomeUnknown.because(text)
    }

    pub fn sync_directory(&self) -> Result<()> {
        self.files.disk.sync().map_err(|cause| self.fail("sync its directory", &cause))
    }

    /// Runs disk work away from the async runtime. It finishes even if the future is dropped.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Arc<Self>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.clone();
        let task = tokio::task::spawn_blocking(move || work(&shared));
        task.await.unwrap_or_else(|_| Err(Error::shutting_down()))
    }
}
