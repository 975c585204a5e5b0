//! What a panic does to the server.

use std::{
    cell::Cell,
    panic::{self, AssertUnwindSafe},
};

thread_local! {
    static CONTAINED: Cell<bool> = const { Cell::new(false) };
}

/// Makes a panic end the process. A task that died alone would hold its messages for ever, while
/// a restart loses nothing.
pub fn make_fatal() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |details| {
        report(details);
        if !CONTAINED.get() {
            std::process::abort();
        }
    }));
}

/// Runs pure `work` on users' input, so that one input cannot stop the server. `None` if it panics.
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outer = CONTAINED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CONTAINED.set(outer);
    result.ok()
}
