//! Tells a level that stays from one that creeps up.
//!
//! Logs and journals fill and are emptied, so their peaks say little. A leak raises the floor.

/// The lowest and highest sample of each quarter of a run.
#[derive(Debug)]
pub struct Quarters(pub Vec<(u64, u64)>);

impl Quarters {
    pub fn of(samples: &[u64]) -> Self {
        let quarter = |n: usize| &samples[samples.len() * n / 4..samples.len() * (n + 1) / 4];
        let range = |part: &[u64]| (*part.iter().min().unwrap(), *part.iter().max().unwrap());
        Self((0..4).map(quarter).map(range).collect())
    }

    /// The first quarter is for warming up.
    pub fn is_flat(&self, allowance: u64) -> bool {
        self.0[3].0 <= self.0[1].0 + allowance
    }
}

fn flat(level: impl Fn(u64) -> u64) -> bool {
    Quarters::of(&Vec::from_iter((0..1800).map(level))).is_flat(100)
}

#[test]
fn warming_up_spikes_and_a_sawtooth_are_flat() {
    assert!(flat(|second| second.min(400) * 50));
    assert!(flat(|second| if second % 700 == 0 { 9000 } else { 1000 }));
    assert!(flat(|second| second % 170 * 60));
}

#[test]
fn a_slow_leak_is_not_flat_even_under_a_sawtooth() {
    assert!(!flat(|second| 1000 + second / 8));
    assert!(!flat(|second| second % 170 * 60 + second / 6));
}

#[test]
fn a_level_that_rises_in_steps_is_not_flat() {
    assert!(!flat(|second| (second + 1).next_power_of_two()));
}
