//! What reading with a group and without one have in common.
//!
//! Entries are taken only by a fetch, or just ahead of the next. To wait, a reader blocks in an `XREAD` on a connection of its
//! own, which takes nothing: so there is never credit to call back, nothing is delivered to a
//! reader that has died, and a new entry cannot overtake one that was given back.

use std::{convert::Infallible, sync::Arc};

use async_trait::async_trait;
use futures_util::future::{BoxFuture, OptionFuture};
use redis::{Cmd, Value, cmd};
use rustc_hash::FxHashSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    connection::{Connection, pipeline},
    entry::{Entry, Id},
    session::Shared,
};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    numbered::Numbered,
    provider::{
        Credit, Received, Settlement, Tag,
        remote::{ANSWER_LIMIT, Reader, unavailable},
    },
};

/// A blocking read ends this often, to show that its connection lives.
const BLOCK_MILLIS: u64 = 10_000;

/// A reader's place in a stream.
#[async_trait]
pub trait Cursor: Send + 'static {
    /// Takes what was given back, and then new entries. Fewer than `count` means all.
    async fn take(&mut self, count: usize) -> Result<Vec<Entry>>;

    /// Takes what was read ahead.
    async fn rest(&mut self) -> Result<Vec<Entry>> {
        Ok(Vec::new())
    }

    /// The streams in which an entry after the given id is a reason to take again.
    fn news(&self) -> Vec<(&str, Id)>;

    /// The ids are in order.
    fn settle(&mut self, ids: Vec<Id>, settlement: Settlement) -> Confirmation;

    async fn extend(&mut self, _ids: Vec<Id>) -> Result<()> {
        Ok(())
    }

    /// Makes the call that keeps the place, and whose answer says whether it is still there.
    fn tending(&self) -> Box<dyn Fn() -> Cmd + Send>;

    /// The call that gives back what is held, and leaves nothing of the reader in Redis.
    fn farewell(&self) -> Cmd;
}

pub struct StreamReader<C> {
    shared: Arc<Shared>,
    cursor: C,
    held: Numbered<Id>,
    next_tag: Tag,
    granted: bool,
    /// When to have a fetch look again without news, for entries whose lease has run out.
    look_at: Instant,
    /// The reader's own connection is in one of these two, once it has had to wait.
    idle: Option<Connection>,
    blocked: Option<BoxFuture<'static, Result<Connection>>>,
    tending: AbortOnDropHandle<Result<Infallible>>,
    /// Its key in [`Shared::farewells`].
    name: String,
}

impl<C: Cursor> StreamReader<C> {
    pub fn new(shared: Arc<Shared>, name: String, cursor: C) -> Self {
        let tending = tokio::spawn(tend(shared.clone(), cursor.tending()));
        Self {
            shared,
            cursor,
            held: Numbered::default(),
            next_tag: 0,
            granted: false,
            look_at: Instant::now(),
            idle: None,
            blocked: None,
            tending: AbortOnDropHandle::new(tending),
            name,
        }
    }

    /// Has the next session say this reader's farewell, if the connection is lost first.
    pub fn with_will(self) -> Self {
        self.shared.farewells.lock().insert(self.name.clone(), self.cursor.farewell());
        self
    }

    fn block(&mut self) {
        let (keys, ids): (Vec<_>, Vec<_>) = self.cursor.news().into_iter().unzip();
        if keys.is_empty() {
            return;
        }
        let mut read = cmd("XREAD");
        read.arg("COUNT").arg(1).arg("BLOCK").arg(BLOCK_MILLIS).arg("STREAMS").arg(keys).arg(ids);
        let (idle, shared) = (self.idle.take(), self.shared.clone());
        let blocked = async move {
            let connection = match idle.filter(|idle| !idle.ended.is_cancelled()) {
                Some(idle) => idle,
                None => shared.borrow_connection().await?,
            };
            connection.ask::<Value>(read).await?;
            Ok(connection)
        };
        self.blocked = Some(Box::pin(async move {
            let silent = |_| Err(unavailable("wait for entries", "Redis does not answer"));
            timeout(ANSWER_LIMIT, blocked).await.unwrap_or_else(silent)
        }));
    }

    /// A reader whose lease ran out can claim what it still holds. Once is enough.
    fn hold(&mut self, mut entries: Vec<Entry>) -> impl Iterator<Item = Received> {
        if entries.iter().any(|entry| entry.deliveries > 1) {
            let mut new: FxHashSet<_> = entries.iter().map(|entry| entry.id).collect();
            for (_, id) in self.held.iter() {
                new.remove(id);
            }
            entries.retain(|entry| new.remove(&entry.id));
        }
        entries.into_iter().map(|Entry { id, message, deliveries }| {
            self.next_tag += 1;
            self.held.insert(self.next_tag, id);
            Received { tag: self.next_tag, message, delivery_count: deliveries }
        })
    }
}

#[async_trait]
impl<C: Cursor> Reader for StreamReader<C> {
    async fn grant(&mut self, _credit: Credit) -> Result<()> {
        self.granted = true;
        Ok(())
    }

    async fn arrivals(&mut self) -> Result<Vec<Received>> {
        loop {
            if self.granted && self.look_at <= Instant::now() {
                break;
            }
            // One that is left from an earlier wait serves as well, since it watches for no less.
            if self.granted && self.blocked.is_none() {
                self.block();
            }
            tokio::select! {
                ended = &mut self.tending => {
                    let Err(cause) = ended.unwrap_or_else(|_| Err(Error::shutting_down()));
                    return Err(cause);
                }
                Some(woken) = OptionFuture::from(self.blocked.as_mut()) => {
                    self.blocked = None;
                    self.idle = Some(woken?);
                    if self.granted {
                        break;
                    }
                }
                () = sleep_until(self.look_at), if self.granted => break,
            }
        }
        self.granted = false;
        Ok(Vec::new())
    }

    async fn fetch(&mut self, credit: Credit) -> Result<Vec<Received>> {
        (self.granted, self.look_at) = (false, Instant::now());
        let mut received = Vec::new();
        while let wanted @ 1.. = credit.count.saturating_sub(received.len()) {
            let entries = self.cursor.take(wanted).await?;
            let drained = entries.len() < wanted;
            received.extend(self.hold(entries));
            if drained {
                self.look_at = Instant::now() + self.shared.period();
                break;
            }
        }
        Ok(received)
    }

    async fn rest(&mut self) -> Result<Vec<Received>> {
        self.granted = false;
        let entries = self.cursor.rest().await?;
        Ok(self.hold(entries).collect())
    }

    async fn settle(&mut self, tags: Vec<Tag>, settlement: Settlement) -> Result<Confirmation> {
        let mut ids: Vec<_> = tags.iter().filter_map(|tag| self.held.remove(*tag)).collect();
        ids.sort_unstable();
        if settlement != Settlement::Acknowledge {
            self.look_at = Instant::now();
        }
        Ok(self.cursor.settle(ids, settlement))
    }

    async fn extend(&mut self, tags: Vec<Tag>) -> Result<()> {
        // A taker that has slowed down might not get to these within their lease.
        let ahead: Vec<_> = self.cursor.rest().await?.into_iter().map(|entry| entry.id).collect();
        if !ahead.is_empty() {
            self.cursor.settle(ahead, Settlement::Return).await?;
        }
        let ids = tags.iter().filter_map(|tag| self.held.get(*tag).copied()).collect();
        self.cursor.extend(ids).await
    }

    async fn close(self: Box<Self>) {
        let Self { shared, cursor, idle, blocked, tending, name, .. } = *self;
        drop((blocked, tending));
        idle.into_iter().for_each(|idle| shared.return_connection(idle));
        let farewell = shared.reading.begin(pipeline([cursor.farewell()]));
        if farewell.await.is_ok() && !shared.reading.ended.is_cancelled() {
            shared.farewells.lock().remove(&name);
        }
    }
}

/// A task of its own, since a busy reader is not asked for arrivals.
async fn tend(shared: Arc<Shared>, call: Box<dyn Fn() -> Cmd + Send>) -> Result<Infallible> {
    loop {
        sleep(shared.period()).await;
        let call = call();
        if !shared.reading.ask::<bool>(call).await? {
            let text = "the stream, or the subscription's place in it, is gone from Redis";
            return Err(Reason::BrokerUnavailable.because(text));
        }
    }
}
