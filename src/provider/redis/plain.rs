//! Reading a topic without a group, which would outlive a crash. The books are kept here.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::Cmd;

use super::{
    connection::Connection,
    entry::{self, Entry, Id},
    reader::Cursor,
    script::Stream,
};
use crate::{
    error::{Confirmation, Result},
    provider::{Settlement, remote::answered},
};

pub struct Follower {
    connection: Connection,
    stream: Stream,
    /// The name of its bookmark. A reply's stream is not trimmed, and needs none.
    bookmark: Option<String>,
    /// The last entry that was read.
    position: Id,
    /// Each unacknowledged entry's deliveries so far.
    unsettled: BTreeMap<Id, u32>,
    given_back: BTreeSet<Id>,
    /// The oldest entry that it needs.
    oldest: Arc<Mutex<Id>>,
}

impl Follower {
    pub async fn start(
        connection: Connection,
        stream: Stream,
        bookmark: Option<String>,
    ) -> Result<Self> {
        let operation = if bookmark.is_some() { "follow" } else { "open_reply" };
        let position: Id = connection.ask(stream.call(operation).arg(&bookmark).take()).await?;
        let oldest = Arc::new(Mutex::new(position.successor()));
        let (unsettled, given_back) = Default::default();
        Ok(Self { connection, stream, bookmark, position, unsettled, given_back, oldest })
    }
}

#[async_trait]
impl Cursor for Follower {
    async fn take(&mut self, count: usize) -> Result<Vec<Entry>> {
        let mut taken = Vec::new();
        while taken.len() < count && !self.given_back.is_empty() {
            let again: Vec<_> = std::iter::from_fn(|| self.given_back.pop_first())
                .take(count - taken.len())
                .map(|id| (id, self.unsettled.remove(&id).unwrap_or(0) + 1))
                .collect();
            taken.extend(entry::read_again(&self.connection, &self.stream, &again).await?);
        }
        if let wanted @ 1.. = count - taken.len() {
            let new = entry::read_after(&self.connection, &self.stream, self.position, wanted);
            let new = new.await?;
            self.position = new.last().map_or(self.position, |entry| entry.id);
            taken.extend(new);
        }
        self.unsettled.extend(taken.iter().map(|entry| (entry.id, entry.deliveries)));
        Ok(taken)
    }

    fn news(&self) -> Vec<(&str, Id)> {
        // Blocking for a second reply would keep the connection from the next request.
        let has_reply = self.bookmark.is_none() && self.position != Id::default();
        if has_reply { Vec::new() } else { vec![(&self.stream.key, self.position)] }
    }

    fn settle(&mut self, ids: Vec<Id>, settlement: Settlement) -> Confirmation {
        for id in ids {
            if settlement == Settlement::Acknowledge {
                self.unsettled.remove(&id);
            } else if let Some(deliveries) = self.unsettled.get_mut(&id) {
                *deliveries -= u32::from(settlement == Settlement::Return);
                self.given_back.insert(id);
            }
        }
        let oldest = self.unsettled.keys().next().copied();
        *self.oldest.lock() = oldest.unwrap_or(self.position.successor());
        answered(Ok(()))
    }

    fn tending(&self) -> Box<dyn Fn() -> Cmd + Send> {
        let (stream, oldest) = (self.stream.clone(), self.oldest.clone());
        match self.bookmark.clone() {
            Some(name) => {
                Box::new(move || stream.call("tend_bookmark").arg(&name).arg(*oldest.lock()).take())
            }
            None => Box::new(move || stream.call("tend_reply")),
        }
    }

    fn farewell(&self) -> Cmd {
        match &self.bookmark {
            Some(name) => self.stream.call("remove_bookmark").arg(name).take(),
            None => self.stream.call("close_reply"),
        }
    }
}
