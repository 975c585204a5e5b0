//! The bytes of requests that have come and are not yet in the byte budget.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::error::{Reason, Result};

/// Smaller requests are never refused, so large ones cannot crowd them out.
pub const SMALL_REQUEST: usize = 64 << 10;

pub struct Pool {
    limit: usize,
    used: AtomicUsize,
}

/// What one call has in a pool.
pub struct Share {
    pool: Arc<Pool>,
    bytes: AtomicUsize,
}

impl Pool {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0) })
    }
}

impl Share {
    pub fn of(pool: &Arc<Pool>) -> Arc<Self> {
        Arc::new(Self { pool: pool.clone(), bytes: AtomicUsize::new(0) })
    }

    /// Only bytes that have come count, so a client that stalls holds no more than it sent.
    pub fn add(&self, bytes: usize) -> Result<()> {
        let own = self.bytes.fetch_add(bytes, Relaxed) + bytes;
        let used = self.pool.used.fetch_add(bytes, Relaxed) + bytes;
        if own <= SMALL_REQUEST || used <= self.pool.limit {
            return Ok(());
        }
        // At once, or the requests beside it would be refused for bytes that are gone.
        self.clear();
        Err(Reason::TooMany.because(
            "large requests fill the memory budget and nothing of this one was done; try again, \
             send fewer at once, or raise memory_budget",
        ))
    }

    pub fn clear(&self) {
        self.pool.used.fetch_sub(self.bytes.swap(0, Relaxed), Relaxed);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.clear();
    }
}
