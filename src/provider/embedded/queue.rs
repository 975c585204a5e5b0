//! The messages of one queue or topic subscription, and who holds them. No I/O.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock, atomic::AtomicBool},
};

use rustc_hash::{FxHashMap, FxHashSet};
use tokio::sync::Notify;

use super::{
    cursor::Cursor,
    entries::{DELAYED, Entries, GONE, TAKEN},
    record::{self, Address, Note, Slot},
};
use crate::{
    error::{Error, Reason, Result},
    provider::Tag,
};

/// Bounds one hold of the lock when many messages fall due together.
const MAX_PROMOTIONS: usize = 4096;

/// What a subscription shares with the broker.
pub struct Link {
    pub id: u64,
    pub backlog: u64,
    pub address: Address,
    /// Why it ended, once it has.
    pub ended: OnceLock<Error>,
    /// Whether one of its writes failed.
    pub lost_write: AtomicBool,
    pub wake: Notify,
}

struct Attachment {
    link: Arc<Link>,
    held: FxHashSet<Tag>,
    waiting: bool,
}

pub struct Queue {
    pub address: Address,
    pub entries: Entries,
    /// The body that each message with a manifest names.
    pub bodies: FxHashMap<Tag, String>,
    /// By link, for the subscriptions that have a selector.
    pub cursors: FxHashMap<u64, Cursor>,
    delayed: BTreeSet<(i64, Tag)>,
    /// How many of `delayed` were removed before they fell due.
    cancelled: usize,
    attached: FxHashMap<u64, Attachment>,
    /// In order of arrival, so that competing subscriptions take turns.
    waiters: Vec<u64>,
}

impl Queue {
    pub fn new(address: Address) -> Self {
        Self {
            address,
            entries: Entries::default(),
            bodies: FxHashMap::default(),
            cursors: FxHashMap::default(),
            delayed: BTreeSet::new(),
            cancelled: 0,
            attached: FxHashMap::default(),
            waiters: Vec::new(),
        }
    }

    pub fn is_unused(&self) -> bool {
        self.entries.len() == 0 && self.attached.is_empty()
    }

    pub fn push(&mut self, note: &Note, segment: u64, slots: &[Slot], now: i64) {
        let tags = slots.iter().map(|slot| record::tag(note.lane, slot.sequence));
        let delayed = note.due > now;
        if delayed {
            self.delayed.extend(tags.clone().map(|tag| (note.due, tag)));
        }
        if !note.body.is_empty() {
            self.bodies.extend(tags.map(|tag| (tag, note.body.clone())));
        }
        self.entries.push(note.lane, segment, slots, if delayed { DELAYED } else { 0 });
    }

    /// Removes messages, and tells `removed` each one's segment, length and body.
    pub fn remove(
        &mut self,
        tags: impl IntoIterator<Item = Tag>,
        mut removed: impl FnMut(u64, u32, Option<String>),
    ) {
        self.entries.update(tags, |tag, segment, entry| {
            entry.set(GONE);
            self.cancelled += usize::from(entry.is(DELAYED));
            removed(segment, entry.len(), self.bodies.remove(&tag));
        });
        if self.cancelled * 2 > self.delayed.len() {
            self.cancelled = 0;
            if self.entries.len() == 0 {
                self.delayed.clear();
            }
            self.delayed.retain(|&(_, tag)| self.entries.get(tag).is_some());
        }
    }

    /// When the next delayed message falls due.
    pub fn next_due(&self) -> Option<i64> {
        self.delayed.first().map(|&(due, _)| due)
    }

    /// Readies messages that have fallen due, and says whether that was all of them.
    pub fn promote(&mut self, now: i64) -> bool {
        let mut tags = Vec::new();
        while tags.len() < MAX_PROMOTIONS && self.next_due().is_some_and(|due| due <= now) {
            tags.extend(self.delayed.pop_first().map(|(_, tag)| tag));
        }
        self.clear(&tags, DELAYED);
        tags.len() < MAX_PROMOTIONS
    }

    /// Puts taken messages back in their places.
    pub fn restore(&mut self, tags: &[Tag]) {
        self.clear(tags, TAKEN);
    }

    fn clear(&mut self, tags: &[Tag], flag: u32) {
        if !tags.is_empty() {
            self.entries.update(tags.iter().copied(), |_, _, entry| entry.clear(flag));
            self.cursors.values_mut().for_each(|cursor| cursor.revisit(tags.iter().copied()));
        }
    }

    /// Takes those of `tags` that are not taken yet. Returns each with its number of deliveries.
    pub fn take(&mut self, tags: impl IntoIterator<Item = Tag>) -> Vec<(Tag, u16)> {
        let tags = tags.into_iter();
        let mut taken = Vec::with_capacity(tags.size_hint().0);
        self.entries.update(tags, |tag, _, entry| {
            if !entry.is(TAKEN) {
                entry.set(TAKEN);
                taken.push((tag, entry.deliveries));
            }
        });
        taken
    }

    /// As [`take`](Self::take), for a subscription.
    pub fn hold(&mut self, link: &Link, tags: impl IntoIterator<Item = Tag>) -> Vec<(Tag, u16)> {
        let taken = self.take(tags);
        if let Some(attachment) = self.attached.get_mut(&link.id) {
            attachment.held.extend(taken.iter().map(|&(tag, _)| tag));
        }
        taken
    }

    pub fn holds(&self, link: &Link, tag: Tag) -> bool {
        self.attached.get(&link.id).is_some_and(|attachment| attachment.held.contains(&tag))
    }

    /// Leaves in `tags` those that the subscription held. They stay taken.
    pub fn let_go(&mut self, link: &Link, tags: &mut Vec<Tag>) {
        const KEPT_CAPACITY: usize = 4096;
        let Some(Attachment { held, .. }) = self.attached.get_mut(&link.id) else {
            return tags.clear();
        };
        tags.retain(|tag| held.remove(tag));
        if held.capacity() > 8 * held.len().max(KEPT_CAPACITY) {
            held.shrink_to(2 * held.len());
        }
    }

    /// As [`let_go`](Self::let_go), but all or nothing.
    pub fn let_go_all(&mut self, link: &Link, tags: &mut Vec<Tag>) -> Result<()> {
        tags.sort_unstable();
        tags.dedup();
        let wanted = tags.len();
        self.let_go(link, tags);
        if tags.len() < wanted {
            self.restore(tags);
            return Err(not_held());
        }
        Ok(())
    }

    /// Counts a delivery of each held message, and returns the new counts.
    pub fn count_delivery(&mut self, link: &Link, mut tags: Vec<Tag>) -> Vec<(u16, Tag)> {
        tags.retain(|&tag| self.holds(link, tag));
        let mut counts = Vec::with_capacity(tags.len());
        self.entries.update(tags, |tag, _, entry| {
            entry.deliveries = entry.deliveries.saturating_add(1);
            counts.push((entry.deliveries, tag));
        });
        counts
    }

    pub fn attach(&mut self, link: Arc<Link>, selective: bool) {
        if selective {
            self.cursors.insert(link.id, Cursor::new());
        }
        let attachment = Attachment { link, held: FxHashSet::default(), waiting: false };
        self.attached.insert(attachment.link.id, attachment);
    }

    pub fn detach(&mut self, link: &Link) {
        self.cursors.remove(&link.id);
        self.waiters.retain(|&id| id != link.id);
        if let Some(attachment) = self.attached.remove(&link.id) {
            let mut held = Vec::from_iter(attachment.held);
            held.sort_unstable();
            self.restore(&held);
        }
    }

    pub fn links(&self) -> impl Iterator<Item = Arc<Link>> {
        self.attached.values().map(|attachment| attachment.link.clone())
    }

    /// Whether a fetch may find a message. If not, the link is woken when that may have changed.
    pub fn poll_ready(&mut self, link: &Link, now: i64) -> bool {
        let ready = self.next_due().is_some_and(|due| due <= now)
            || self.entries.has_ready()
                && self.cursors.get(&link.id).is_none_or(|cursor| cursor.has_more(&self.entries));
        if let Some(attachment) = self.attached.get_mut(&link.id).filter(|a| !ready && !a.waiting) {
            attachment.waiting = true;
            self.waiters.push(link.id);
        }
        ready
    }

    pub fn wake(&mut self, woken: &mut Vec<Arc<Link>>) {
        for id in self.waiters.drain(..) {
            if let Some(attachment) = self.attached.get_mut(&id) {
                attachment.waiting = false;
                woken.push(attachment.link.clone());
            }
        }
    }
}

pub fn not_held() -> Error {
    Reason::StaleAckId.because("the subscription no longer holds this message; receive it again")
}
