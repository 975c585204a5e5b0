//! Things lent for a time: a consumer's deliveries and a trigger's invocations. No I/O.

use std::time::Duration;

use tokio::time::Instant;

use crate::numbered::Numbered;

pub const DEFAULT_LEASE: Duration = Duration::from_secs(300);
/// Finding what has expired looks at every lease, so it is not done more often than this.
const SCAN_INTERVAL: Duration = Duration::from_millis(20);

pub struct Leases<T> {
    entries: Numbered<(Instant, T)>,
    /// Nothing expires before this.
    earliest: Option<Instant>,
}

impl<T> Default for Leases<T> {
    fn default() -> Self {
        Self { entries: Numbered::default(), earliest: None }
    }
}

impl<T> Leases<T> {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn insert(&mut self, number: u64, until: Instant, value: T) {
        self.note(until);
        self.entries.insert(number, (until, value));
    }

    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        self.entries.get_mut(number).map(|(_, value)| value)
    }

    /// Moves a lease's end, either way.
    pub fn renew(&mut self, number: u64, until: Instant) -> Option<&mut T> {
        self.note(until);
        let (end, value) = self.entries.get_mut(number)?;
        *end = until;
        Some(value)
    }

    pub fn remove(&mut self, number: u64) -> Option<T> {
        self.entries.remove(number).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries.iter().map(|(number, (_, value))| (number, value))
    }

    /// Removes the leases that `test` picks, in order of number.
    pub fn remove_if(&mut self, test: impl Fn(Instant, &T) -> bool) -> Vec<(u64, T)> {
        let picked = self.entries.remove_if(|(until, value)| test(*until, value));
        picked.into_iter().map(|(number, (_, value))| (number, value)).collect()
    }

    /// When to call [`Self::poll_expired`] next.
    pub fn next_check(&self) -> Option<Instant> {
        self.earliest
    }

    pub fn poll_expired(&mut self, now: Instant) -> Vec<(u64, T)> {
        if self.earliest.is_none_or(|earliest| now < earliest) {
            return Vec::new();
        }
        let expired = self.remove_if(|until, _| until <= now);
        let next = self.entries.iter().map(|(_, &(until, _))| until).min();
        self.earliest = next.map(|next| next.max(now + SCAN_INTERVAL));
        expired
    }

    fn note(&mut self, until: Instant) {
        self.earliest = Some(self.earliest.map_or(until, |earliest| earliest.min(until)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unrenewed_leases_expire() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut leases = Leases::default();
        for number in 1..=3 {
            leases.insert(number, at(10), ());
        }
        leases.renew(2, at(20));
        leases.renew(3, at(5));
        assert_eq!(leases.poll_expired(at(4)), []);
        assert_eq!(leases.poll_expired(at(10)), [(1, ()), (3, ())]);
        assert_eq!(leases.next_check(), Some(at(20)));
        assert_eq!(leases.poll_expired(at(20)), [(2, ())]);
        assert_eq!(leases.next_check(), None);
    }
}
