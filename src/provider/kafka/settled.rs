//! The offsets of one partition that need no delivery, and their form in a commit. No I/O.

use std::{collections::BTreeMap, ops::Range};

/// Within the broker's default `offset.metadata.max.bytes`.
pub const MAX_METADATA_BYTES: usize = 4000;
const MARK: &str = "triggerd";

/// Acknowledged offsets, and those that hold no message.
#[derive(Clone, Debug, PartialEq)]
pub struct Settled {
    /// The lowest offset that is not settled: what is committed.
    floor: i64,
    /// From start to end. None touches the floor or another.
    ranges: BTreeMap<i64, i64>,
}

impl Settled {
    pub fn below(floor: i64) -> Self {
        Self { floor, ranges: BTreeMap::new() }
    }

    /// Reads a commit's offset and metadata. What does not suit the `stored` offsets was not meant
    /// for them, and settles nothing.
    pub fn restore(commit: Option<(i64, String)>, stored: Range<i64>) -> Self {
        let mut settled = Self::below(stored.start);
        if let Some((offset, metadata)) = commit.filter(|(offset, _)| *offset <= stored.end) {
            settled.insert(0..offset);
            let ranges = parse(offset, &metadata, stored.end).unwrap_or_default();
            ranges.into_iter().for_each(|range| settled.insert(range));
        }
        settled
    }

    pub fn floor(&self) -> i64 {
        self.floor
    }

    /// Such as `triggerd 5 1+4 2+1`: from offset 5, one is open, four are settled, two are open and
    /// one is settled. The highest ranges are left out if there is no room.
    pub fn metadata(&self) -> String {
        if self.ranges.is_empty() {
            return String::new();
        }
        let (mut text, mut last) = (format!("{MARK} {}", self.floor), self.floor);
        for (start, end) in &self.ranges {
            let entry = format!(" {}+{}", start - last, end - start);
            if text.len() + entry.len() > MAX_METADATA_BYTES {
                break;
            }
            text.push_str(&entry);
            last = *end;
        }
        text
    }

    pub fn insert(&mut self, Range { mut start, mut end }: Range<i64>) {
        if end <= self.floor.max(start) {
            return;
        }
        if let Some((&before, &until)) = self.ranges.range(..start).next_back()
            && until >= start
        {
            start = before;
        }
        while let Some((&touching, &until)) = self.ranges.range(start..=end).next() {
            self.ranges.remove(&touching);
            end = end.max(until);
        }
        if start <= self.floor {
            self.floor = end;
        } else {
            self.ranges.insert(start, end);
        }
    }

    /// The first offset from `offset` on that is not settled.
    pub fn next_open(&self, offset: i64) -> i64 {
        let covering = self.ranges.range(..=offset).next_back();
        covering.map_or(self.floor, |(_, &end)| end).max(offset)
    }

    /// How many offsets below `end` are not settled.
    pub fn open_below(&self, end: i64) -> u64 {
        let settled: i64 = self.ranges.range(..end).map(|(start, to)| end.min(*to) - start).sum();
        u64::try_from(end - self.floor - settled).unwrap_or(0)
    }
}

/// `None` for other programs' metadata, and for ours beside an offset that somebody has moved.
fn parse(offset: i64, metadata: &str, limit: i64) -> Option<Vec<Range<i64>>> {
    let mut words = metadata.split(' ');
    if words.next()? != MARK || words.next()?.parse() != Ok(offset) {
        return None;
    }
    let mut last = offset;
    let ranges = words.map(|word| {
        let (open, settled) = word.split_once('+')?;
        let start = last.checked_add_unsigned(open.parse().ok()?)?;
        last = start.checked_add_unsigned(settled.parse().ok()?)?;
        (last <= limit).then_some(start..last)
    });
    ranges.collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn restored(settled: &Settled, end: i64) -> Settled {
        Settled::restore(Some((settled.floor(), settled.metadata())), 0..end)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]
        #[test]
        fn it_is_a_set_of_offsets_that_survives_a_commit(
            ranges in prop::collection::vec((0..60i64, 0..5i64), 0..30),
        ) {
            let (mut settled, mut open) = (Settled::below(0), BTreeSet::from_iter(0..100));
            for (start, length) in ranges {
                settled.insert(start..start + length);
                open.retain(|offset| !(start..start + length).contains(offset));
                prop_assert_eq!(Some(&settled.floor()), open.first());
            }
            for offset in 0..70 {
                prop_assert_eq!(Some(&settled.next_open(offset)), open.range(offset..).next());
                prop_assert_eq!(settled.open_below(offset), open.range(..offset).count() as u64);
            }
            prop_assert_eq!(restored(&settled, 100), settled);
        }

        #[test]
        fn any_metadata_settles_only_what_is_stored(
            metadata in "triggerd 5( (-?[0-9]{1,2}|[0-9]{18,20})[+ ][0-9]{0,2}){0,4}",
        ) {
            let settled = Settled::restore(Some((5, metadata)), 0..50);
            prop_assert!(settled.floor() >= 5 && settled.next_open(50) == 50);
        }
    }

    #[test]
    fn past_the_bound_the_highest_acknowledgements_are_left_out() {
        let mut settled = Settled::below(0);
        (0..5000).for_each(|n| settled.insert(2 * n + 1..2 * n + 2));
        assert!(settled.metadata().len() <= MAX_METADATA_BYTES);
        let again = restored(&settled, 10_000);
        assert!((0..5000).all(|n| again.next_open(2 * n) == 2 * n));
        assert_eq!((again.next_open(1901), again.next_open(9999)), (1902, 9999));
    }

    #[test]
    fn a_commit_that_does_not_suit_the_partition_hides_no_message() {
        let restore = |offset, text: &str| Settled::restore(Some((offset, text.into())), 3..20);
        assert_eq!(restore(4, "triggerd 5 1+4"), Settled::below(4));
        assert_eq!(restore(5, "triggerd 5 1+40"), Settled::below(5));
        assert_eq!(restore(5, "another program's"), Settled::below(5));
        assert_eq!(restore(21, ""), Settled::below(3));
        assert_eq!(restore(0, "triggerd 0 1+4"), Settled::below(5));
    }
}
