//! One attachment to a backlog.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use async_trait::async_trait;

use super::{
    entries::Located,
    queue::{Link, Queue, not_held},
    reader::{Allowance, Found, Plan, SEARCH_STEP, discard},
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

/// Messages that a fetch is reading. Those left in it when it is dropped can be fetched again.
struct Picked<'a> {
    by: &'a Attached,
    wanted: Vec<Located>,
}

impl Drop for Picked<'_> {
    fn drop(&mut self) {
        if self.wanted.is_empty() {
            return;
        }
        let tags = self.wanted.iter().map(|found| found.tag);
        // An error means that the subscription has ended, which gave everything back.
        let _ = match self.by.selector {
            None => self.by.give_back(tags.collect()),
            Some(_) => self.by.with(|queue| {
                queue.cursors.entry(self.by.link.id).and_modify(|cursor| cursor.revisit(tags));
                Ok(())
            }),
        };
    }
}

impl Attached {
    /// Runs `change` on the backlog. A failure ends the subscription.
    fn with<T>(&self, change: impl FnOnce(&mut Queue) -> Result<T>) -> Result<T> {
        self.or_end(self.shared.with(|state| change(state.attached(&self.link)?)))
    }

    fn or_end<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|cause| self.end(cause))
    }

    fn end(&self, cause: &Error) {
        self.shared.with(|state| state.end(&self.link, cause));
        self.shared.request_cleaning();
    }

    fn give_back(&self, mut tags: Vec<Tag>) -> Result<()> {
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

    /// Chooses the next messages to read; `None` if more fall due first. Without a selector they
    /// are held at once. With one they stay ready for others until they are known to match.
    fn pick(&self, credit: Credit) -> Result<Option<(Picked<'_>, Plan)>> {
        let now = time::now_millis();
        self.shared.with(|state| {
            let queue = state.attached(&self.link)?;
            if !queue.promote(now) {
                return Ok(None);
            }
            let (mut allowance, mut wanted) = (Allowance::new(credit), Vec::new());
            if let Some(cursor) = queue.cursors.get_mut(&self.link.id) {
                cursor.advance(&queue.entries, |found| {
                    allowance.take_unread(&found).then(|| wanted.push(found)).is_some()
                });
            } else {
                let ready = queue.entries.ready(0..=Tag::MAX);
                wanted.extend(ready.take_while(|found| allowance.take_unread(found)));
                queue.hold(&self.link, wanted.iter().map(|found| found.tag));
            }
            let plan = Plan::of(&state.segments, &wanted);
            Ok(Some((Picked { by: self, wanted }, plan)))
        })
    }

    /// Reads what was picked, and keeps as much of it as matches and fits the credit.
    async fn read(
        &self,
        mut picked: Picked<'_>,
        plan: Plan,
        credit: Credit,
    ) -> Result<Vec<Received>> {
        let found = plan.messages(&self.shared, self.selector.as_ref()).await?;
        discard(&self.shared, self.link.backlog, &picked.wanted, &found);
        let mut allowance = Allowance::new(credit);
        let mut received = Vec::with_capacity(found.len().min(credit.count));
        for (wanted, found) in std::mem::take(&mut picked.wanted).into_iter().zip(found) {
            let Found::Message(message) = found else { continue };
            if allowance.take(message.weight()) {
                let delivery_count = u32::from(wanted.entry.deliveries) + 1;
                received.push(Received { tag: wanted.tag, message, delivery_count });
            } else {
                picked.wanted.push(wanted);
            }
        }
        if self.selector.is_some() && !received.is_empty() {
            let tags = received.iter().map(|received| received.tag);
            let held = self.with(|queue| Ok(queue.hold(&self.link, tags)))?;
            let mut held = held.into_iter().peekable();
            received.retain_mut(|received| {
                let ours = held.next_if(|&(tag, _)| tag == received.tag);
                ours.inspect(|&(_, count)| received.delivery_count = u32::from(count) + 1).is_some()
            });
        }
        self.link.ended.get().map_or(Ok(received), |cause| Err(cause.clone()))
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
        let mut step = credit;
        loop {
            if let Some((picked, plan)) = self.pick(step)? {
                if picked.wanted.is_empty() {
                    return Ok(Vec::new());
                }
                let received = self.or_end(self.read(picked, plan, credit).await)?;
                if !received.is_empty() {
                    return Ok(received);
                }
                if self.selector.is_some() {
                    let count = step.count.saturating_mul(4).min(SEARCH_STEP.count);
                    step = Credit { count, ..SEARCH_STEP };
                }
            }
            tokio::task::yield_now().await;
        }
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
            for (destination, message) in sends {
                write.send(&self.shared, &destination, &[message])?;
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
