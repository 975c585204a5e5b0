//! Telling from their heartbeats which replicas are dead. No I/O.
//!
//! Only this replica's monotonic clock is used. It sees a beat after its sender began the lease
//! that goes with it, so that lease is over before the silence is as long as a lease.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::state::Term;

#[derive(Clone, Copy)]
pub struct Beat {
    pub term: Term,
    pub count: i64,
    pub lease: Duration,
}

#[derive(Default)]
pub struct Peers {
    /// Each one's last beat, and since when it has been silent.
    known: BTreeMap<Term, (Beat, Instant)>,
    last_look: Option<Instant>,
    pub last_death: Option<Instant>,
}

impl Peers {
    pub fn leases(&self) -> impl Iterator<Item = Duration> {
        self.known.values().map(|(beat, _)| beat.lease)
    }

    /// Takes the others' present beats, and returns those of the dead.
    pub fn handle_look(&mut self, beats: &[Beat], now: Instant) -> Vec<Beat> {
        let gap = self.last_look.replace(now).map_or(Duration::ZERO, |last| now - last);
        let mut before = std::mem::take(&mut self.known);
        for &beat in beats {
            // The store may have been away for all, so each gets a whole lease to come back.
            let silent = |(last, _): &(Beat, _)| last.count == beat.count && gap < beat.lease / 2;
            let since = before.remove(&beat.term).filter(silent).map_or(now, |(_, since)| since);
            self.known.insert(beat.term, (beat, since));
        }
        // One that leaves of its own accord has not been silent for long.
        for (beat, since) in before.into_values() {
            if now - since > beat.lease / 2 && gap < beat.lease / 2 {
                self.last_death = self.last_death.max(Some(since + beat.lease / 4));
            }
        }
        let dead = self.known.values().filter(|(beat, since)| now - *since >= beat.lease);
        dead.map(|(beat, _)| *beat).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a peer with a lease of 10 is found dead, given its beat at each look.
    fn deaths(looks: impl IntoIterator<Item = (u64, i64)>) -> Vec<u64> {
        let (mut peers, start) = (Peers::default(), Instant::now());
        let is_dead = |&(second, count): &(u64, i64)| {
            let beat = Beat { term: 1, count, lease: Duration::from_secs(10) };
            !peers.handle_look(&[beat], start + Duration::from_secs(second)).is_empty()
        };
        looks.into_iter().filter(is_dead).map(|(second, _)| second).collect()
    }

    #[test]
    fn a_peer_is_dead_a_whole_lease_after_its_last_beat_was_seen() {
        assert_eq!(deaths((0..15).map(|second| (second, second.min(3) as i64))), [13, 14]);
    }

    #[test]
    fn silence_while_the_store_was_away_does_not_count() {
        assert_eq!(deaths((0..9).chain(60..71).map(|second| (second, 1))), [70]);
    }
}
