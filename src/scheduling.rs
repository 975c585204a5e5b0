//! Letting the stages of a pipeline run side by side.

use std::{future::poll_fn, mem, task::Poll};

/// Lets the task that this one last woke or spawned begin now.
///
/// Tokio keeps that task for this thread, where no other can take it, until this one waits. After
/// `yield_now` the two would still take turns; this offers the caller to an idle thread.
pub async fn make_way() {
    let mut yielded = false;
    let step = poll_fn(|cx| {
        if mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    });
    step.await;
}
