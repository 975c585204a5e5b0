//! Reading a queue or a durable subscription, as one consumer of a group.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::TryFutureExt;
use redis::{Cmd, cmd};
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

    /// Adds to `taken` in one round trip, and tells whether the group has no more.
    async fn take_some(&mut self, count: usize, taken: &mut Vec<Entry>) -> Result<bool> {
        let sweep = (self.sweep_at <= Instant::now()).then_some(self.sweep_from);
        let lease = self.shared.lease_millis();
        let mut calls =
            pipeline([self.call("claim").arg(count.min(BATCH)).arg(lease).arg(sweep).take()]);
        // There is seldom anything to claim, so new entries are asked for at the same time.
        let eager = !self.behind && sweep.is_none();
        if eager {
            let mut new = cmd("XREADGROUP");
            new.arg("GROUP").arg(&self.group).arg(&self.consumer).arg("COUNT").arg(count);
            calls.add_command(new.arg("STREAMS").arg(&self.stream.key).arg(">").take());
        }
        let mut answers = self.shared.reading.run(calls).await?.into_iter();
        let (ids, deliveries, behind, swept_to, delivered, woken): Claim =
            read(answers.next().unwrap_or_default())?;
        let new = entry::unpack(&self.stream, answers.next().unwrap_or_default())?;
        self.delivered = new.last().map_or(delivered, |entry| entry.id);
        (self.behind, self.woken, self.sweep_from) = (behind, woken, swept_to);
        if sweep.is_some() && swept_to == Id::default() {
            self.sweep_at = Instant::now() + self.shared.period();
        }
        let claimed: Vec<_> = ids.into_iter().zip(deliveries).collect();
        taken.extend(entry::read_again(&self.shared.reading, &self.stream, &claimed).await?);
        if !behind {
            taken.extend(new);
            return Ok(eager);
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
        while taken.len() < count && !self.take_some(count - taken.len(), &mut taken).await? {}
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
