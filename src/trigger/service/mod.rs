//! Services: the names that triggers call, and the workers that serve them.
//!
//! A trigger asks for slots, is sent [`Slots`] when a worker has some, and fills them with
//! invocations. A configured endpoint is a worker that runs inside the server.

mod endpoint;
mod pool;
mod work;
mod worker;

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use self::pool::{Grant, Pool, Want};
pub use self::{
    endpoint::{Endpoint, EndpointUrl},
    worker::{Attachment, Call, Slots, Worker},
};
use crate::{
    access::Caller,
    error::{Reason, Result, quote},
    proto::{InvocationKind, Outcome, Throttle},
};

/// How many invocations a worker or endpoint runs at once, unless it says otherwise.
pub const DEFAULT_IN_FLIGHT: u32 = 100;

/// What a trigger wants of a service.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub service: Arc<str>,
    pub kind: InvocationKind,
    /// The message may be what kills workers, so it shares its worker with no other.
    pub alone: bool,
}

/// What a trigger hears from the services.
pub enum News {
    Granted(Route, Slots),
    /// The results of its runs, by number.
    Answers(Vec<(u64, Answer)>),
}

pub enum Answer {
    Outcome(Outcome),
    /// The service may have done the work.
    Unknown(Loss),
    /// The service never got the invocation.
    Unsent,
}

#[derive(Clone)]
pub struct Loss {
    pub error: String,
    /// The worker went away, perhaps because of this invocation.
    pub crashed: bool,
}

pub type Mailbox = Arc<mpsc::UnboundedSender<News>>;

/// What the configuration says of a service.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// The execute users that may call it; anyone if absent.
    pub allow: Option<Vec<String>>,
    /// An endpoint serves it, so no worker may.
    pub has_endpoint: bool,
}

pub struct Services {
    pool: Mutex<Pool<Arc<Worker>, (Route, Mailbox)>>,
    access: BTreeMap<String, Access>,
    percent: AtomicU32,
    cap: AtomicU32,
    next_worker: AtomicU64,
    /// Marked whenever something that WatchTriggers reports may have changed.
    pub(super) changes: watch::Sender<()>,
}

impl Services {
    pub fn new(access: BTreeMap<String, Access>) -> Arc<Self> {
        Arc::new(Self {
            pool: Mutex::default(),
            access,
            percent: AtomicU32::new(100),
            cap: AtomicU32::new(u32::MAX),
            next_worker: AtomicU64::new(0),
            changes: watch::Sender::new(()),
        })
    }

    pub(super) fn check_user(&self, service: &str, user: &str) -> Result<()> {
        let allowed = self.access.get(service).and_then(|access| access.allow.as_ref());
        if allowed.is_none_or(|users| users.iter().any(|allowed| allowed == user)) {
            return Ok(());
        }
        let message = format!(
            "the service {service} does not allow the user {}; name one from its allow list",
            quote(user)
        );
        Err(Reason::PermissionDenied.because(message).at("execute_user"))
    }

    pub(super) fn is_served(&self, service: &str) -> bool {
        self.pool.lock().is_served(service)
    }

    pub(super) fn served(&self) -> Vec<String> {
        self.pool.lock().served()
    }

    pub(super) fn throttle(self: &Arc<Self>, throttle: Throttle) {
        self.percent.store(throttle.concurrency_percent.unwrap_or(100), Ordering::Relaxed);
        let cap = throttle.max_total_concurrency.unwrap_or(u32::MAX).max(1);
        self.cap.store(cap, Ordering::Relaxed);
        self.change(|pool| pool.set_cap(cap as usize));
    }

    /// A trigger's concurrency under both throttles.
    pub(super) fn throttled(&self, concurrency: usize) -> usize {
        let scaled = concurrency * self.percent.load(Ordering::Relaxed) as usize / 100;
        scaled.clamp(1, self.cap.load(Ordering::Relaxed) as usize)
    }

    /// Asks for up to `count` slots. One [`News::Granted`] answers, when a worker has any.
    pub(super) fn ask(self: &Arc<Self>, route: Route, count: usize, mailbox: &Mailbox) {
        let (service, alone) = (route.service.clone(), route.alone);
        let want = Want { service, count, alone, asker: (route, mailbox.clone()) };
        self.change(|pool| pool.want(want));
    }

    /// Withdraws what the triggers that have ended asked for.
    pub(super) fn forget_ended(&self) {
        self.pool.lock().forget(|(_, mailbox)| mailbox.is_closed());
    }

    /// Adds a worker of the server's own that runs up to `slots` invocations of `services` at once.
    pub fn attach(self: &Arc<Self>, services: Vec<Arc<str>>, slots: usize) -> Attachment {
        self.attach_as(Caller::unlimited(), services, slots)
    }

    fn attach_as(
        self: &Arc<Self>,
        caller: Caller,
        services: Vec<Arc<str>>,
        slots: usize,
    ) -> Attachment {
        let id = self.next_worker.fetch_add(1, Ordering::Relaxed);
        let worker = Arc::new(Worker::new(id, caller, self));
        self.change(|pool| pool.attach(worker.id, worker.clone(), services, slots));
        self.changes.send_replace(());
        Attachment(worker)
    }

    fn change(self: &Arc<Self>, change: impl FnOnce(&mut Pool<Arc<Worker>, (Route, Mailbox)>)) {
        let grants: Vec<_> = {
            let mut pool = self.pool.lock();
            change(&mut pool);
            std::iter::from_fn(|| pool.poll_grant()).collect()
        };
        for Grant { worker, count, asker: (route, mailbox) } in grants {
            // If the trigger has ended, dropping the slots frees them.
            let _ = mailbox.send(News::Granted(route, Slots { worker, count }));
        }
    }
}
