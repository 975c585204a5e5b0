//! Gives each upload one writer at a time, the newest.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;

use super::Key;

#[derive(Default)]
pub(super) struct Claims(Mutex<HashMap<Key, Slot>>);

#[derive(Default)]
struct Slot {
    claimants: usize,
    turn: Arc<tokio::sync::Mutex<()>>,
    /// Tells the newest claimant to give way.
    fence: CancellationToken,
}

/// The sole right to change an upload, until it is dropped.
pub(super) struct Claim {
    pub key: Key,
    claims: Arc<Claims>,
    turn: Option<OwnedMutexGuard<()>>,
}

impl Claims {
    /// Fences the present claimant and waits until it has let go. `None` if `fence` is cancelled
    /// first, as the next claimant will do. Cancel-safe.
    pub async fn take_over(self: &Arc<Self>, key: Key, fence: &CancellationToken) -> Option<Claim> {
        let turn = {
            let mut slots = self.0.lock();
            let slot = slots.entry(key).or_default();
            slot.claimants += 1;
            std::mem::replace(&mut slot.fence, fence.clone()).cancel();
            slot.turn.clone()
        };
        let mut claim = Claim { key, claims: self.clone(), turn: None };
        claim.turn = Some(fence.run_until_cancelled(turn.lock_owned()).await?);
        Some(claim)
    }

    /// Claims an upload that nobody has or waits for.
    pub fn take_idle(self: &Arc<Self>, key: Key) -> Option<Claim> {
        let mut slots = self.0.lock();
        let slot = slots.entry(key).or_default();
        if slot.claimants > 0 {
            return None;
        }
        let turn = slot.turn.clone().try_lock_owned().ok()?;
        slot.claimants = 1;
        Some(Claim { key, claims: self.clone(), turn: Some(turn) })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut slots = self.claims.0.lock();
        if let Some(slot) = slots.get_mut(&self.key) {
            slot.claimants -= 1;
            if slot.claimants == 0 {
                slots.remove(&self.key);
            }
        }
    }
}
