//! One attachment to a backlog.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use async_trait::async_trait;

use super::{
    fetch::Fetch,
    queue::{Link, Queue, not_held},
    reader::{Found, Plan, discard},
    shared::Shared,
    write::Write,
};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    message::{Destination, Message, time},
    provider::{Credit, Received, Settlement, Subscription, Tag},
    selector::Selector,
};

/// Delivery times are on the wall clock, which can jump while a timer runs.
const MAX_SLEEP_MILLIS: i64 = 10_000;

pub struct Attached {
    pub shared: Arc<Shared>,
    pub link: Arc<Link>,
    /// A queue's selector. A topic's has been applied when the message was sent.
    pub selector: Option<Selector>,
}

impl Attached {
    /// Runs `change` on the backlog. A failure ends the subscription.
    pub fn with<T>(&self, change: impl FnOnce(&mut Queue) -> Result<T>) -> Result<T> {
        self.or_end(self.shared.with(|state| change(state.attached(&self.link)?)))
    }

    fn or_end<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|cause| self.end(cause))
    }

    fn end(&self, cause: &Error) {
        self.shared.with(|state| state.end(&self.link, cause));
        self.shared.request_cleaning();
    }

    pub fn give_back(&self, mut tags: Vec<Tag>) -> Result<()> {
        self.shared.with(|state| {
            state.attached(&self.link)?.let_go(&self.link, &mut tags);
            state.restore(self.link.backlog, &tags);
            Ok(())
        })
    }

    fn acknowledge(&self, write: &mut Write, mut tags: Vec<Tag>) -> Result<()> {
        self.with(|queue| queue.let_go_all(&self.link, &mut tags))?;
        write.remove(self.link.backlog, &self.link.address, tags);
        Ok(())
    }

    fn submit(&self, build: impl FnOnce(&mut Write) -> Result<()>) -> Confirmation {
        let mut write = Write::default();
        write.link = Some(self.link.clone());
        match self.or_end(build(&mut write)) {
            Ok(()) => self.shared.submit(write),
            Err(error) => Box::pin(async { Err(error) }),
        }
    }
}

#[async_trait]
impl Subscription for Attached {
    async fn wait(&self, count: usize) -> Result<()> {
        loop {
            let woken = self.link.wake.notified();
            let now = time::now_millis();
            let (ready, due) = self.with(|queue| match count {
                0 => Ok((false, None)),
                _ => Ok((queue.poll_ready(&self.link, now), queue.next_due())),
            })?;
            match due {
                _ if ready => return Ok(()),
                None => woken.await,
                Some(due) => {
                    let pause = Duration::from_millis((due - now).min(MAX_SLEEP_MILLIS) as u64);
                    let _ = tokio::time::timeout(pause, woken).await;
                }
            }
        }
    }

    /// Cancel-safe.
    async fn fetch(&self, credit: Credit) -> Result<Vec<Received>> {
        self.or_end(Fetch::new(self, credit).run().await)
    }

    fn count_delivery(&self, tags: Vec<Tag>) -> Confirmation {
        self.submit(|write| {
            let counts = self.with(|queue| Ok(queue.count_delivery(&self.link, tags)))?;
            write.batch.push_counts(&self.link.address, counts);
            Ok(())
        })
    }

    fn settle(&self, tags: Vec<Tag>, settlement: Settlement) -> Confirmation {
        let written = self.submit(|write| match settlement {
            Settlement::Acknowledge => self.acknowledge(write, tags),
            Settlement::Release | Settlement::Return => self.give_back(tags),
        });
        let link = self.link.clone();
        Box::pin(async move {
            written.await?;
            if link.lost_write.load(Ordering::Acquire) {
                let text = "another settlement of this subscription failed; subscribe again";
                return Err(Reason::OutcomeUnknown.because(text));
            }
            Ok(())
        })
    }

    fn commit(&self, tags: Vec<Tag>, sends: Vec<(Destination, Message)>) -> Confirmation {
        self.submit(|write| {
            let (destinations, messages): (Vec<_>, Vec<_>) = sends.into_iter().unzip();
            let mut rest = &messages[..];
            for alike in destinations.chunk_by(Destination::eq) {
                let run;
                (run, rest) = rest.split_at(alike.len());
                write.send(&self.shared, &alike[0], run)?;
            }
            self.acknowledge(write, tags)
        })
    }

    async fn extend(&self, _tags: Vec<Tag>) -> Result<()> {
        self.with(|_| Ok(()))
    }

    async fn reread(&self, tags: Vec<Tag>) -> Result<Vec<Message>> {
        let (wanted, plan) = self.or_end(self.shared.with(|state| {
            let queue = state.attached(&self.link)?;
            let held = |&tag: &Tag| queue.entries.get(tag).filter(|_| queue.holds(&self.link, tag));
            let wanted: Vec<_> =
                tags.iter().map(held).collect::<Option<_>>().ok_or_else(not_held)?;
            let plan = Plan::of(&state.segments, &wanted);
            Ok((wanted, plan))
        }))?;
        let found = self.or_end(plan.messages(&self.shared, None).await)?;
        discard(&self.shared, self.link.backlog, &wanted, &found);
        let messages = found.into_iter().map(|found| match found {
            Found::Message(message) => Ok(message),
            _ => Err(Reason::BodyLost.because("a held message is damaged; see the server's log")),
        });
        self.or_end(messages.collect())
    }

    async fn close(&self) {
        self.end(&closed());
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.end(&closed());
    }
}

fn closed() -> Error {
    Reason::WrongState.because("the subscription is closed; subscribe again")
}
