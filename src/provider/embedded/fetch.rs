//! Takes messages for a subscription: chooses under the lock, and reads outside it.

use super::{
    entries::Located,
    reader::{Allowance, Found, Plan, SEARCH_STEP, discard},
    subscription::Attached,
};
use crate::{
    error::Result,
    message::time,
    provider::{Credit, Received, Tag},
};

/// After this many steps a search returns the matches that it has, rather than look for more.
const MAX_SEARCH_STEPS: u64 = 16;

/// A fetch under way. What is left in it when it is dropped can be fetched again.
pub struct Fetch<'a> {
    by: &'a Attached,
    credit: Credit,
    allowance: Allowance,
    /// Being read. Without a selector they are held already. With one they stay ready for others
    /// until they are known to match.
    picked: Vec<Located>,
    received: Vec<Received>,
}

impl<'a> Fetch<'a> {
    pub fn new(by: &'a Attached, credit: Credit) -> Self {
        let allowance = Allowance::new(credit);
        Self { by, credit, allowance, picked: Vec::new(), received: Vec::new() }
    }

    /// Chooses the next messages to read; `None` if more fall due first.
    fn pick(&mut self, step: Credit) -> Result<Option<Plan>> {
        let (link, now) = (&self.by.link, time::now_millis());
        self.by.shared.with(|state| {
            let queue = state.attached(link)?;
            if !queue.promote(now) {
                return Ok(None);
            }
            let mut step = Allowance::new(step);
            if let Some(cursor) = queue.cursors.get_mut(&link.id) {
                cursor.advance(&queue.entries, |found| {
                    step.take_unread(&found).then(|| self.picked.push(found)).is_some()
                });
            } else {
                let ready = queue.entries.ready(0..=Tag::MAX);
                self.picked.extend(ready.take_while(|found| step.take_unread(found)));
                queue.hold(link, self.picked.iter().map(|found| found.tag));
            }
            Ok(Some(Plan::of(&state.segments, &self.picked)))
        })
    }

    /// Reads what was picked, and keeps as much of it as matches and fits the credit.
    async fn read(&mut self, plan: Plan) -> Result<()> {
        let Attached { shared, link, selector } = self.by;
        let found = plan.messages(shared, selector.as_ref()).await?;
        discard(shared, link.backlog, &self.picked, &found);
        let before = self.received.len();
        self.received.reserve(if selector.is_none() { found.len() } else { 0 });
        for (wanted, found) in std::mem::take(&mut self.picked).into_iter().zip(found) {
            let Found::Message(message) = found else { continue };
            if self.allowance.take(message.weight()) {
                let delivery_count = u32::from(wanted.entry.deliveries) + 1;
                self.received.push(Received { tag: wanted.tag, message, delivery_count });
            } else {
                self.picked.push(wanted);
            }
        }
        if selector.is_some() && self.received.len() > before {
            let mut matches = self.received.split_off(before).into_iter();
            let tags = matches.as_slice().iter().map(|received| received.tag);
            // Another subscription may have taken some of them meanwhile.
            for (tag, deliveries) in self.by.with(|queue| Ok(queue.hold(link, tags)))? {
                let delivery_count = u32::from(deliveries) + 1;
                let ours = matches.find(|received| received.tag == tag);
                self.received.extend(ours.map(|ours| Received { delivery_count, ..ours }));
            }
        }
        Ok(())
    }

    /// Cancel-safe.
    pub async fn run(mut self) -> Result<Vec<Received>> {
        let mut step = self.credit;
        for steps in 1.. {
            if let Some(plan) = self.pick(step)? {
                if self.picked.is_empty() {
                    break;
                }
                self.read(plan).await?;
                let searches_on = self.by.selector.is_some() && steps < MAX_SEARCH_STEPS;
                if !self.received.is_empty() && (self.allowance.is_spent() || !searches_on) {
                    break;
                }
                // Whatever was counted against the credit may have gone to others.
                if self.received.is_empty() {
                    self.allowance = Allowance::new(self.credit);
                }
                self.put_back_picked();
                if self.by.selector.is_some() {
                    let count = step.count.saturating_mul(4).min(SEARCH_STEP.count);
                    step = Credit { count, ..SEARCH_STEP };
                }
            }
            tokio::task::yield_now().await;
        }
        let ended = self.by.link.ended.get().cloned();
        ended.map_or_else(|| Ok(std::mem::take(&mut self.received)), Err)
    }

    /// An error here means that the subscription has ended, which gave everything back.
    fn put_back_picked(&mut self) {
        if self.picked.is_empty() {
            return;
        }
        let (by, tags) = (self.by, self.picked.drain(..).map(|found| found.tag));
        let _ = match by.selector {
            None => by.give_back(tags.collect()),
            Some(_) => by.with(|queue| {
                queue.cursors.entry(by.link.id).and_modify(|cursor| cursor.revisit(tags));
                Ok(())
            }),
        };
        by.link.wake.notify_waiters();
    }
}

impl Drop for Fetch<'_> {
    fn drop(&mut self) {
        self.put_back_picked();
        if !self.received.is_empty() {
            let _ = self.by.give_back(self.received.iter().map(|received| received.tag).collect());
        }
    }
}
