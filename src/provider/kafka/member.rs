//! One consumer of a topic, shared by this process's subscriptions to the same group.
//!
//! Its [poller](super::poller) fills the books and its [committer](super::group) saves them, each
//! on a thread of its own. Subscriptions only take and settle, under a short lock.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    cluster::Cluster,
    ledger::{Ledger, Seat},
    poller,
    settled::Settled,
    topics::Partition,
};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    provider::{
        Credit, Received, Settlement, Tag,
        remote::{answered, unconfirmed},
    },
};

/// The copies of held messages. One without a copy is fetched again if it is given back.
const KEPT_BYTES: usize = 8 << 20;
/// How long a member waits for the subscriptions that a rebalance has ended. Were it to leave and
/// join again, it would end the other members' in turn.
const LINGER: Duration = Duration::from_secs(10);
const OFFSET_BITS: u32 = 48;

pub struct Member {
    pub cluster: Arc<Cluster>,
    pub topic: String,
    /// `None` for a plain subscription, which assigns itself and commits nothing.
    pub group: Option<String>,
    pub books: Mutex<Books>,
    /// Wakes subscriptions.
    pub changed: Notify,
    pub wake_poller: Condvar,
    pub wake_committer: Condvar,
    /// It has left its group and closed its connections.
    pub gone: CancellationToken,
}

#[derive(Default)]
pub struct Books {
    pub partitions: BTreeMap<Partition, Share>,
    /// Each with the reason why it was ended, if it was.
    seats: FxHashMap<Seat, Option<Error>>,
    last_seat: Seat,
    /// The partition that was last taken from.
    turn: Partition,
    /// Those who wait for the next commit.
    pub waiters: Vec<oneshot::Sender<Result<()>>>,
    /// What is sent from now on will reach it.
    pub started: bool,
    /// A subscription has asked for messages. Until then it keeps out of the group.
    pub wanted: bool,
    /// It knows which partitions are its own, if any.
    pub assigned: bool,
    linger_until: Option<Instant>,
    pub end: Option<Error>,
}

/// A partition that the member owns.
pub struct Share {
    pub ledger: Ledger,
    /// Where it ended before the member began to read it.
    pub first_end: i64,
    /// Where it was last known to end.
    pub end: i64,
    pub paused: bool,
    /// A fetch has looked at it.
    pub seen: bool,
}

impl Share {
    pub fn new(settled: Settled, end: i64) -> Self {
        Self { ledger: Ledger::new(settled), first_end: end, end, paused: false, seen: false }
    }
}

impl Member {
    /// With `from_end`, what the topic's `partitions` hold now is not for a group that is new.
    pub fn start(
        cluster: &Arc<Cluster>,
        topic: &str,
        group: Option<String>,
        partitions: Vec<Partition>,
        from_end: bool,
    ) -> Result<(Arc<Self>, Seat)> {
        let member = Arc::new(Self {
            cluster: cluster.clone(),
            topic: topic.to_owned(),
            group,
            books: Mutex::default(),
            changed: Notify::new(),
            wake_poller: Condvar::new(),
            wake_committer: Condvar::new(),
            gone: CancellationToken::new(),
        });
        let (seat, own) = (member.attach()?, member.clone());
        cluster.spawn(move || poller::run(&own, &partitions, from_end))?;
        Ok((member, seat))
    }

    pub fn attach(&self) -> Result<Seat> {
        self.cluster.check()?;
        let mut books = self.books.lock();
        books.check()?;
        books.last_seat += 1;
        let seat = books.last_seat;
        books.seats.insert(seat, None);
        Ok(seat)
    }

    /// Releases what the seat holds, and tells whether the member has ended.
    pub fn detach(&self, seat: Seat) -> bool {
        let mut books = self.books.lock();
        if books.seats.remove(&seat).is_some() {
            for Share { ledger, .. } in books.partitions.values_mut() {
                let held: Vec<_> = ledger.holders().collect();
                held.iter().for_each(|&(at, _)| ledger.settle(seat, at, Settlement::Release));
            }
            self.announce();
        }
        self.end_if_idle(&mut books);
        books.end.is_some()
    }

    pub fn end_if_idle(&self, books: &mut Books) {
        // One that left in the middle of joining would hold up the group until its session ran out.
        let joining = books.wanted && !books.assigned;
        let lingering = books.linger_until.is_some_and(|until| Instant::now() < until);
        if books.seats.is_empty() && !joining && !lingering {
            self.end_with(books, Reason::BrokerUnavailable.because("the subscription is closed"));
        }
    }

    pub fn end(&self, cause: Error) {
        self.end_with(&mut self.books.lock(), cause);
    }

    fn end_with(&self, books: &mut Books, cause: Error) {
        let cause = books.end.get_or_insert(cause);
        books.waiters.drain(..).for_each(|waiter| drop(waiter.send(Err(unconfirmed(&*cause)))));
        books.partitions.clear();
        self.wake_committer.notify_all();
        self.announce();
    }

    /// Tells the subscriptions and the poller that the books have changed.
    pub fn announce(&self) {
        self.changed.notify_waiters();
        self.wake_poller.notify_one();
    }

    /// Waits until `look` finds something, or the seat has ended. Cancel-safe.
    pub async fn until<T>(
        &self,
        seat: Seat,
        mut look: impl FnMut(&mut Books) -> Option<T>,
    ) -> Result<T> {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&mut *self.open(seat)?) {
                return Ok(found);
            }
            changed.await;
        }
    }

    fn open(&self, seat: Seat) -> Result<MutexGuard<'_, Books>> {
        let books = self.books.lock();
        books.check_seat(seat)?;
        Ok(books)
    }

    /// Moves ready messages to `taken`, and takes them off `credit`.
    pub fn take(
        &self,
        books: &mut Books,
        seat: Seat,
        credit: &mut Credit,
        taken: &mut Vec<Received>,
    ) {
        let kept: usize = books.partitions.values().map(|share| share.ledger.kept_bytes()).sum();
        let mut room = KEPT_BYTES.saturating_sub(kept);
        let (after, all) = (books.turn + 1, &books.partitions);
        let turns: Vec<_> = all.range(after..).chain(all.range(..after)).map(|(p, _)| *p).collect();
        for partition in turns {
            let Some(Share { ledger, .. }) = books.partitions.get_mut(&partition) else { continue };
            while credit.count > 0
                && credit.bytes > 0
                && let Some(next) = ledger.take(seat, room)
            {
                room = room.saturating_sub(next.weight);
                credit.count -= 1;
                credit.bytes = credit.bytes.saturating_sub(next.weight);
                books.turn = partition;
                // Nobody knows what the group's other members, or earlier ones, have delivered.
                let unknown = next.releases == 0 && self.group.is_some();
                taken.push(Received {
                    tag: (partition as Tag) << OFFSET_BITS | next.offset as Tag,
                    message: next.message,
                    delivery_count: if unknown { 0 } else { next.releases.saturating_add(1) },
                });
            }
        }
        books.wanted = true;
        self.wake_poller.notify_one();
    }

    pub fn settle(&self, seat: Seat, tags: &[Tag], how: Settlement) -> Result<Confirmation> {
        let mut books = self.books.lock();
        for tag in tags {
            if let Some(share) = books.partitions.get_mut(&((tag >> OFFSET_BITS) as Partition)) {
                share.ledger.settle(seat, (tag & ((1 << OFFSET_BITS) - 1)) as i64, how);
            }
        }
        books.check_seat(seat)?;
        if how != Settlement::Acknowledge {
            self.announce();
        } else if self.group.is_some() {
            let (waiter, committed) = oneshot::channel();
            books.waiters.push(waiter);
            self.wake_committer.notify_one();
            return Ok(Box::pin(async { committed.await.map_err(unconfirmed)? }));
        }
        Ok(answered(Ok(())))
    }
}

impl Books {
    pub fn check(&self) -> Result<()> {
        self.end.clone().map_or(Ok(()), Err)
    }

    fn check_seat(&self, seat: Seat) -> Result<()> {
        self.check()?;
        self.seats.get(&seat).cloned().flatten().map_or(Ok(()), Err)
    }

    pub fn ready_bytes(&self) -> usize {
        self.partitions.values().map(|share| share.ledger.ready_bytes()).sum()
    }

    /// Whether it has read all that its partitions are known to hold.
    pub fn has_caught_up(&self) -> bool {
        self.assigned && self.partitions.values().all(|share| share.ledger.cursor() >= share.end)
    }

    /// Keeps the member in its group for a while, even with no subscription.
    pub fn linger(&mut self) {
        self.linger_until = Some(Instant::now() + LINGER);
    }

    /// Forgets a partition, and ends the subscriptions that hold its messages.
    pub fn revoke(&mut self, partition: Partition) {
        let Some(share) = self.partitions.remove(&partition) else { return };
        let moved = || {
            let message = format!("the group has taken back partition {partition}");
            Reason::BrokerUnavailable.because(message)
        };
        for (_, seat) in share.ledger.holders() {
            self.seats.entry(seat).and_modify(|end| _ = end.get_or_insert_with(moved));
        }
    }
}
