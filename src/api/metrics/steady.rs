//! Keeping counters from going backwards.
//!
//! A status's counters start again when a trigger or consumer is replaced under its name, and a
//! few are corrected downwards. Prometheus would take the second for a restart, and count it all again.

use rustc_hash::FxHashMap;

use crate::receiver::Lender;

type Key = (&'static str, String);

#[derive(Default)]
pub struct Steady {
    earlier: FxHashMap<Key, Vec<Count>>,
    current: FxHashMap<Key, Vec<Count>>,
}

#[derive(Clone, Copy, Default)]
struct Count {
    owner: Option<Lender>,
    /// What earlier owners reached.
    inherited: u64,
    own: u64,
}

impl Steady {
    /// Forgets what the scrape that has just ended did not show.
    pub fn turn(&mut self) {
        self.earlier = std::mem::take(&mut self.current);
    }

    /// The values to show for what `owner` has counted.
    pub fn of<const N: usize>(
        &mut self,
        (kind, name): (&'static str, &str),
        owner: Option<Lender>,
        counted: [u64; N],
    ) -> [f64; N] {
        let key = (kind, name.to_owned());
        let mut counts = self.earlier.remove(&key).unwrap_or_default();
        counts.resize(N, Count::default());
        let shown = std::array::from_fn(|index| {
            let count = &mut counts[index];
            if count.owner != owner {
                *count = Count { owner, inherited: count.inherited + count.own, own: 0 };
            }
            count.own = count.own.max(counted[index]);
            (count.inherited + count.own) as f64
        });
        self.current.insert(key, counts);
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_correction_holds_a_counter_and_a_new_owner_continues_it() {
        let (mut steady, first, second) = (Steady::default(), Lender::trigger(), Lender::trigger());
        for (owner, counted, shown) in
            [(first, 5, 5.), (first, 4, 5.), (first, 6, 6.), (second, 7, 13.)]
        {
            assert_eq!(steady.of(("trigger", "t"), Some(owner), [counted]), [shown]);
            steady.turn();
        }
        steady.turn();
        assert_eq!(steady.of(("trigger", "t"), Some(second), [7]), [7.]);
    }
}
