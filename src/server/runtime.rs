//! The threads that the server runs on, and the memory that they keep.
//!
//! The allocator keeps pages for each thread, and one that allocates little never looks through
//! them. Left alone, every thread would come to hold several MiB that nothing uses.

use std::{
    cell::Cell,
    io,
    time::{Duration, Instant},
};

use tokio::runtime::{Builder, Handle, Runtime};

/// Threads for blocking work take turns, so with a long wait even light work keeps all of them.
const SPARE_THREAD_LIFE: Duration = Duration::from_millis(100);
/// How often one of the workers gives memory back.
const COLLECTION_PERIOD: Duration = Duration::from_millis(250);

pub fn runtime() -> io::Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    builder.thread_keep_alive(SPARE_THREAD_LIFE).on_thread_park(collect_if_due).enable_all().build()
}

fn collect_if_due() {
    thread_local!(static DUE: Cell<Instant> = Cell::new(Instant::now()));
    let now = Instant::now();
    if now >= DUE.get() {
        mimalloc::collect(true);
        DUE.set(now + COLLECTION_PERIOD * Handle::current().metrics().num_workers() as u32);
    }
}
