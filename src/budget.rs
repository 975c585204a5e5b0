//! The byte budget that bounds the memory held in messages.
//!
//! It has two halves, so that neither direction can starve the other. Incoming bytes wait for
//! room, which always comes, since it depends on a disk or a broker. Outgoing bytes depend on
//! clients, who may stall, so nobody waits for them: a holder asks for its allowance, and with
//! none left goes on one message or small chunk at a time.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub const DEFAULT_BUDGET: usize = 64 << 20;

#[derive(Clone)]
pub struct Budget {
    half: usize,
    incoming: Arc<Semaphore>,
    outgoing: Arc<AtomicUsize>,
}

/// Room for bytes on their way to a broker or store, given back on drop.
pub struct Admission {
    _permit: Option<OwnedSemaphorePermit>,
}

/// The bytes that one holder keeps on their way to a client, given back on drop.
pub struct Charge {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(bytes: usize) -> Self {
        let half = (bytes / 2).min(u32::MAX as usize);
        Self { half, incoming: Arc::new(Semaphore::new(half)), outgoing: Arc::default() }
    }

    pub fn bytes(&self) -> usize {
        2 * self.half
    }

    /// The incoming and the outgoing bytes.
    pub fn used(&self) -> [usize; 2] {
        [self.half - self.incoming.available_permits(), self.outgoing.load(Ordering::Relaxed)]
    }

    /// Whether outgoing bytes fill their half.
    pub fn is_spent(&self) -> bool {
        self.outgoing.load(Ordering::Relaxed) >= self.half
    }

    /// Waits, in turn, for room for incoming bytes. Cancel-safe. Never wait for a client or for a
    /// second admission while holding one.
    pub async fn admit(&self, bytes: usize) -> Admission {
        let permits = bytes.min(self.half) as u32;
        let permit = self.incoming.clone().acquire_many_owned(permits).await;
        Admission { _permit: permit.ok() }
    }

    /// Opens an empty account for outgoing bytes.
    pub fn charge(&self) -> Charge {
        Charge { budget: self.clone(), bytes: 0 }
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(DEFAULT_BUDGET)
    }
}

impl Charge {
    /// How many more bytes this holder should take. It never gets more than half of what the
    /// others leave, so a stalled one cannot use up the budget.
    pub fn allowance(&self) -> usize {
        self.free().saturating_sub(self.bytes) / 2
    }

    /// Whether the other holders have taken more than they leave.
    pub fn is_crowded(&self) -> bool {
        self.free() + self.bytes < self.budget.half / 2
    }

    /// What no holder has taken.
    pub fn free(&self) -> usize {
        self.budget.half.saturating_sub(self.budget.outgoing.load(Ordering::Relaxed))
    }

    pub fn set(&mut self, bytes: usize) {
        let change = bytes.wrapping_sub(self.bytes);
        self.budget.outgoing.fetch_add(change, Ordering::Relaxed);
        self.bytes = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_greedy_holder_leaves_room_for_the_next() {
        let budget = Budget::new(2000);
        let mut greedy = budget.charge();
        greedy.set(greedy.allowance());
        assert_eq!(greedy.allowance(), 0);
        assert_eq!(budget.charge().allowance(), 250);
        drop(greedy);
        assert_eq!(budget.charge().allowance(), 500);
    }

    #[tokio::test]
    async fn an_oversized_admission_runs_alone() {
        let budget = Budget::new(2000);
        let huge = budget.admit(1 << 30).await;
        assert!(budget.admit(1).now_or_never().is_none());
        drop(huge);
        assert!(budget.admit(1).now_or_never().is_some());
    }
}
