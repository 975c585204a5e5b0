//! The deliveries that a consumer's clients hold. No I/O.

use std::collections::BTreeSet;

use tokio::time::Instant;

use crate::{
    message::Message,
    receiver::{Leases, Ticket},
};

/// How many deliveries that ended unacknowledged are told apart from acknowledged ones.
const REMEMBERED: usize = 1 << 16;

/// A delivery that a client holds.
pub struct Lent<T = Ticket> {
    pub ticket: T,
    pub delivery_count: u32,
    /// Kept unless the broker can read it again.
    pub message: Option<Box<Message>>,
    /// The Listen call whose end releases it.
    pub listener: Option<u64>,
    /// The client has not been sent the whole body.
    pub unread: bool,
    pub stream: Option<Box<Streaming>>,
}

/// What a delivery gains when it is read as a stream.
pub struct Streaming {
    /// The latest call. An earlier one must stop.
    pub call: u64,
    pub message_id: String,
    pub token: String,
}

/// What has become of a delivery.
pub enum Fate<T> {
    Held(Lent<T>),
    Acknowledged,
    Stale,
}

pub struct Ledger<T = Ticket> {
    pub lent: Leases<Lent<T>>,
    next: u64,
    /// Deliveries that ended without an acknowledgement.
    lost: BTreeSet<u64>,
    /// How earlier deliveries ended is not known, so they count as stale.
    known_from: u64,
    /// Deliveries whose stream broke. They are first in line.
    broken: BTreeSet<u64>,
}

impl<T> Default for Ledger<T> {
    fn default() -> Self {
        let (lost, broken) = Default::default();
        Self { lent: Leases::default(), next: 1, lost, known_from: 1, broken }
    }
}

impl<T> Ledger<T> {
    /// Numbers a delivery. Unless it is then lent, it counts as acknowledged.
    pub fn number(&mut self) -> u64 {
        self.next += 1;
        self.next - 1
    }

    /// Ends a delivery, if it is held, as acknowledged or as lost.
    pub fn end(&mut self, number: u64, acknowledged: bool) -> Fate<T> {
        let Some(lent) = self.lent.remove(number) else {
            let known = (self.known_from..self.next).contains(&number);
            let settled = known && !self.lost.contains(&number);
            return if settled { Fate::Acknowledged } else { Fate::Stale };
        };
        self.note_end(number, acknowledged);
        Fate::Held(lent)
    }

    /// A delivery that ended as lost has been acknowledged after all.
    pub fn handle_acknowledged(&mut self, number: u64) {
        self.lost.remove(&number);
    }

    pub fn poll_expired(&mut self, now: Instant) -> Vec<Lent<T>> {
        let expired = self.lent.poll_expired(now);
        self.lose(expired)
    }

    /// Ends the deliveries that `test` picks, as lost.
    pub fn end_if(&mut self, test: impl Fn(&Lent<T>) -> bool) -> Vec<Lent<T>> {
        let picked = self.lent.remove_if(|_, lent| test(lent));
        self.lose(picked)
    }

    /// The subscription was lost, so not even the latest acknowledgements are sure.
    pub fn handle_loss(&mut self) {
        *self = Self { next: self.next, known_from: self.next, ..Self::default() };
    }

    pub fn set_broken(&mut self, number: u64, broken: bool) {
        if broken {
            self.broken.insert(number);
        } else {
            self.broken.remove(&number);
        }
    }

    /// Ends the oldest delivery whose stream broke, so that it can be lent again.
    pub fn poll_broken(&mut self) -> Option<Lent<T>> {
        let number = self.broken.pop_first()?;
        match self.end(number, false) {
            Fate::Held(lent) => Some(lent),
            _ => None,
        }
    }

    fn lose(&mut self, ended: Vec<(u64, Lent<T>)>) -> Vec<Lent<T>> {
        ended.iter().for_each(|&(number, _)| self.note_end(number, false));
        ended.into_iter().map(|(_, lent)| lent).collect()
    }

    fn note_end(&mut self, number: u64, acknowledged: bool) {
        self.broken.remove(&number);
        if !acknowledged && self.lost.insert(number) && self.lost.len() > REMEMBERED {
            let forgotten = self.lost.pop_first().unwrap_or_default();
            self.known_from = self.known_from.max(forgotten + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn lend(ledger: &mut Ledger<()>, until: Instant) -> u64 {
        let number = ledger.number();
        let lent = Lent {
            ticket: (),
            delivery_count: 1,
            message: None,
            listener: None,
            unread: false,
            stream: None,
        };
        ledger.lent.insert(number, until, lent);
        number
    }

    #[test]
    fn a_forgotten_release_never_passes_for_an_acknowledgement() {
        let mut ledger = Ledger::default();
        for _ in 0..REMEMBERED + 10 {
            let number = lend(&mut ledger, Instant::now());
            ledger.end(number, false);
        }
        assert_eq!(ledger.lost.len(), REMEMBERED);
        assert!(matches!(ledger.end(1, true), Fate::Stale));
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn a_delivery_ends_once_and_keeps_its_fate(
            steps in prop::collection::vec((0..5u8, 0..12usize), 0..60),
        ) {
            #[derive(Clone, Copy, Debug, PartialEq)]
            enum Model { Held(Instant), Acknowledged, Stale }
            let mut now = Instant::now();
            let mut ledger = Ledger::default();
            let mut model = vec![Model::Stale];
            for (step, n) in steps {
                if step < 2 {
                    let until = now + Duration::from_secs(n as u64);
                    lend(&mut ledger, until);
                    model.push(Model::Held(until));
                } else if step == 2 {
                    now += Duration::from_secs(1);
                    let due = model.iter_mut().filter(|m| matches!(m, Model::Held(t) if *t <= now));
                    prop_assert_eq!(due.map(|m| *m = Model::Stale).count(), ledger.poll_expired(now).len());
                } else {
                    match (ledger.end(n as u64, step == 3), model.get(n)) {
                        (Fate::Held(_), Some(Model::Held(_))) => {
                            model[n] = if step == 3 { Model::Acknowledged } else { Model::Stale };
                        }
                        (Fate::Acknowledged, Some(Model::Acknowledged))
                        | (Fate::Stale, Some(Model::Stale) | None) => {}
                        (_, expected) => prop_assert!(false, "{n} should be {expected:?}"),
                    }
                }
            }
        }
    }
}
