//! Who holds each message that has been read from an origin and not yet acknowledged.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::Item;
use crate::provider::{Credit, Received, Tag};

/// Names a subscription.
pub type Holder = u64;

pub struct Books<R> {
    entries: FxHashMap<Tag, Entry<R>>,
    /// Given back, and so older than the fresh ones.
    returned: BTreeSet<Tag>,
    /// Never lent.
    fresh: std::ops::Range<Tag>,
}

struct Entry<R> {
    item: Item<R>,
    weight: usize,
    holder: Option<Holder>,
}

impl<R> Default for Books<R> {
    fn default() -> Self {
        Self { entries: FxHashMap::default(), returned: BTreeSet::new(), fresh: 0..0 }
    }
}

impl<R> Books<R> {
    pub fn unsettled(&self) -> usize {
        self.entries.len()
    }

    pub fn has_waiting(&self) -> bool {
        self.waiting().next().is_some()
    }

    fn waiting(&self) -> impl Iterator<Item = Tag> {
        self.returned.iter().copied().chain(self.fresh.clone())
    }

    pub fn add(&mut self, items: Vec<Item<R>>) {
        for item in items {
            let weight = item.message.weight();
            self.entries.insert(self.fresh.end, Entry { item, weight, holder: None });
            self.fresh.end += 1;
        }
    }

    /// What the waiting messages leave of `credit`, if anything.
    pub fn shortfall(&self, credit: Credit) -> Option<Credit> {
        let mut weights = self.waiting().filter_map(|tag| Some(self.entries.get(&tag)?.weight));
        weights.try_fold(credit, Credit::after)
    }

    /// The oldest waiting messages.
    pub fn lend(&mut self, holder: Holder, credit: Credit) -> Vec<Received> {
        let mut lent = Vec::with_capacity(credit.count.min(self.entries.len()));
        let mut left = Some(credit);
        while let Some(credit) = left
            && let Some(tag) = self.returned.pop_first().or_else(|| self.fresh.next())
            && let Some(entry) = self.entries.get_mut(&tag)
        {
            entry.holder = Some(holder);
            left = credit.after(entry.weight);
            let Item { message, delivery_count, .. } = &entry.item;
            lent.push(Received { tag, message: message.clone(), delivery_count: *delivery_count });
        }
        lent
    }

    fn held(&mut self, holder: Holder, tag: Tag) -> Option<&mut Entry<R>> {
        self.entries.get_mut(&tag).filter(|entry| entry.holder == Some(holder))
    }

    pub fn count_delivery(&mut self, holder: Holder, tags: &[Tag]) {
        for &tag in tags {
            if let Some(Entry { item, .. }) = self.held(holder, tag) {
                item.delivery_count = item.delivery_count.max(1).saturating_add(1);
            }
        }
    }

    pub fn give_back(&mut self, holder: Holder, tags: &[Tag]) {
        for &tag in tags {
            if let Some(entry) = self.held(holder, tag) {
                entry.holder = None;
                self.returned.insert(tag);
            }
        }
    }

    pub fn give_back_all(&mut self, holder: Holder) {
        let tags: Vec<_> = self.entries.keys().copied().collect();
        self.give_back(holder, &tags);
    }

    /// The receipts of those that `holder` has.
    pub fn acknowledge(&mut self, holder: Holder, tags: &[Tag]) -> Vec<R> {
        let mut receipts = Vec::with_capacity(tags.len());
        for &tag in tags {
            if self.held(holder, tag).is_some() {
                receipts.extend(self.entries.remove(&tag).map(|entry| entry.item.receipt));
            }
        }
        receipts
    }

    /// Removes those that nobody holds.
    pub fn take_waiting(&mut self) -> Vec<Item<R>> {
        let waiting = std::mem::take(&mut self.returned).into_iter().chain(&mut self.fresh);
        waiting.filter_map(|tag| Some(self.entries.remove(&tag)?.item)).collect()
    }

    /// All that is unsettled, in order.
    pub fn into_items(self) -> Vec<Item<R>> {
        let mut entries: Vec<_> = self.entries.into_iter().collect();
        entries.sort_unstable_by_key(|(tag, _)| *tag);
        entries.into_iter().map(|(_, entry)| entry.item).collect()
    }
}
