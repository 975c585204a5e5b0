//! Reading a queue or a durable subscription, as one consumer of a group.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use redis::{Cmd, Value, cmd};
use tokio::time::Instant;

use super::{
    connection::{pipeline, read},
    entry::{self, Entry, Id},
    reader::Cursor,
    script::{BATCH, Stream},
    session::Shared,
};
use crate::{
    error::{Confirmation, Result},
    provider::Settlement,
};

/// A taker of this many at once gets its next ones read ahead while there is a backlog, or Redis
/// and this process would take turns. A slower one gets nothing that it has not asked for.
const AHEAD_FROM: usize = 256;

/// The answer of the script's `claim`.
type Claim = (Vec<Id>, Vec<u32>, bool, Id, Id, Id);

pub struct Member {
    shared: Arc<Shared>,
    stream: Stream,
    group: String,
    consumer: String,
    /// More has been given back than was claimed.
    behind: bool,
    sweep_at: Instant,
    /// Where the search for lapsed leases goes on.
    sweep_from: Id,
    /// The last entry that the group is known to have had.
    delivered: Id,
    /// The last known entry of [`Stream::returns`].
    woken: Id,
    /// The last read found as many new entries as it asked for.
    backlogged: bool,
    ahead: Option<Read>,
}

/// A round trip that is under way.
struct Read {
    answers: BoxFuture<'static, Result<Vec<Value>>>,
    /// How many new entries it asks for, besides what there is to claim.
    new: usize,
    sweeps: bool,
}

impl Member {
    pub fn new(shared: Arc<Shared>, stream: Stream, group: String, consumer: String) -> Self {
        Self {
            shared,
            stream,
            group,
            consumer,
            behind: false,
            sweep_at: Instant::now(),
            sweep_from: Id::default(),
            delivered: Id::default(),
            woken: Id::default(),
            backlogged: false,
            ahead: None,
        }
    }

    fn call(&self, operation: &str) -> Cmd {
        self.stream.call(operation).arg(&self.group).arg(&self.consumer).take()
    }

    /// Starts `call` for each batch of the ids.
    fn call_with(&self, call: &Cmd, ids: &[Id]) -> Confirmation {
        let calls = ids.chunks(BATCH).map(|batch| call.clone().arg(batch).take());
        Box::pin(self.shared.reading.run(pipeline(calls)).map_ok(drop))
    }

    fn start_read(&self, count: usize) -> Read {
        let sweep = (self.sweep_at <= Instant::now()).then_some(self.sweep_from);
        let lease = self.shared.lease_millis();
        let mut calls =
            pipeline([self.call("claim").arg(count.min(BATCH)).arg(lease).arg(sweep).take()]);
        // There is seldom anything to claim, so new entries are asked for at the same time.
        let new = if self.behind || sweep.is_some() { 0 } else { count };
        if new > 0 {
            let mut read = cmd("XREADGROUP");
            read.arg("GROUP").arg(&self.group).arg(&self.consumer).arg("COUNT").arg(new);
            calls.add_command(read.arg("STREAMS").arg(&self.stream.key).arg(">").take());
        }
        Read { answers: self.shared.reading.run(calls).boxed(), new, sweeps: sweep.is_some() }
    }

    /// Adds to `taken`, and tells whether the group had no more.
    async fn finish_read(&mut self, started: Read, taken: &mut Vec<Entry>) -> Result<bool> {
        let mut answers = started.answers.await?.into_iter();
        let (ids, deliveries, behind, swept_to, delivered, woken): Claim =
            read(answers.next().unwrap_or_default())?;
        let new = entry::unpack(&self.stream, answers.next().unwrap_or_default())?;
        self.delivered = new.last().map_or(delivered, |entry| entry.id);
        // It may have been under way while the one before it gave entries back.
        self.behind = behind || (self.behind && started.new > 0);
        (self.woken, self.sweep_from) = (woken, swept_to);
        if started.sweeps && swept_to == Id::default() {
            self.sweep_at = Instant::now() + self.shared.period();
        }
        let claimed: Vec<_> = ids.into_iter().zip(deliveries).collect();
        taken.extend(entry::read_again(&self.shared.reading, &self.stream, &claimed).await?);
        self.backlogged = !self.behind && started.new > 0 && new.len() == started.new;
        if !self.behind {
            let drained = new.len() < started.new;
            taken.extend(new);
            return Ok(drained);
        }
        // They must not overtake what is still to be claimed.
        self.settle(new.into_iter().map(|entry| entry.id).collect(), Settlement::Return).await?;
        Ok(false)
    }
}

#[async_trait]
impl Cursor for Member {
    async fn take(&mut self, count: usize) -> Result<Vec<Entry>> {
        let mut taken = Vec::new();
        while taken.len() < count {
            // What was read ahead says nothing of what there is now.
            let is_fresh = self.ahead.is_none();
            let read = self.ahead.take().unwrap_or_else(|| self.start_read(count - taken.len()));
            let reads_ahead = self.backlogged && count >= AHEAD_FROM && !self.behind;
            self.ahead = reads_ahead.then(|| self.start_read(count));
            if self.finish_read(read, &mut taken).await? && is_fresh && !reads_ahead {
                break;
            }
        }
        Ok(taken)
    }

    async fn rest(&mut self) -> Result<Vec<Entry>> {
        let mut taken = Vec::new();
        if let Some(read) = self.ahead.take() {
            self.finish_read(read, &mut taken).await?;
        }
        self.backlogged = false;
        Ok(taken)
    }

    fn news(&self) -> Vec<(&str, Id)> {
        vec![(&self.stream.key, self.delivered), (&self.stream.returns, self.woken)]
    }

    fn settle(&mut self, ids: Vec<Id>, settlement: Settlement) -> Confirmation {
        let call = if settlement == Settlement::Acknowledge {
            self.stream.call("acknowledge").arg(&self.group).take()
        } else {
            self.behind = true;
            self.call("give_back").arg(settlement == Settlement::Return).take()
        };
        self.call_with(&call, &ids)
    }

    async fn extend(&mut self, ids: Vec<Id>) -> Result<()> {
        self.call_with(&self.call("extend"), &ids).await
    }

    fn tending(&self) -> Box<dyn Fn() -> Cmd + Send> {
        let mut call = self.stream.call("tend_group");
        call.arg(&self.group).arg(self.shared.lease_millis());
        Box::new(move || call.clone())
    }

    fn farewell(&self) -> Cmd {
        self.call("leave_group")
    }
}
