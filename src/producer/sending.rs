//! Batches that a provider has taken and not yet confirmed.
//!
//! Each holds room in the budget until its confirmation is polled, which must not depend on a
//! client. A task for each would cost a small send more than all else.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use futures_util::{FutureExt, StreamExt, stream::FuturesOrdered};
use tokio::{
    runtime::Handle,
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};

use crate::error::{Confirmation, Reason, Result};

type Ids = Vec<String>;

/// Gives the messages' ids once they are confirmed. Await it at once, put it in a [`Pipeline`], or
/// drop it, which leaves the rest to a task.
pub struct Sending {
    ids: Ids,
    confirmation: Option<Confirmation>,
}

/// Sends that are under way side by side, and answered in order.
pub struct Pipeline {
    sends: UnboundedSender<Sending>,
    answers: UnboundedReceiver<Result<Ids>>,
    unanswered: usize,
}

impl Sending {
    pub(super) fn new(ids: Ids, confirmation: Confirmation) -> Self {
        Self { ids, confirmation: Some(confirmation) }
    }
}

impl Future for Sending {
    type Output = Result<Ids>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<Ids>> {
        let Some(confirmation) = &mut self.confirmation else { return Poll::Pending };
        let result = ready!(confirmation.poll_unpin(cx));
        self.confirmation = None;
        Poll::Ready(result.map(|()| std::mem::take(&mut self.ids)))
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        if let Some(rest) = self.confirmation.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(rest);
        }
    }
}

impl Pipeline {
    pub fn start() -> Self {
        let ((sends, mut taken), (answer, answers)) = (unbounded_channel(), unbounded_channel());
        tokio::spawn(async move {
            let mut under_way = FuturesOrdered::<Sending>::new();
            loop {
                tokio::select! {
                    biased;
                    Some(sending) = taken.recv() => under_way.push_back(sending),
                    Some(result) = under_way.next() => drop(answer.send(result)),
                    else => break,
                }
            }
        });
        Self { sends, answers, unanswered: 0 }
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered
    }

    pub fn push(&mut self, sending: Sending) {
        self.unanswered += 1;
        // If the task has gone, the answer says so.
        drop(self.sends.send(sending));
    }

    /// The answer to the oldest send. Cancel-safe.
    pub async fn next_answer(&mut self) -> Result<Ids> {
        let answer = self.answers.recv().await;
        self.unanswered -= 1;
        let stopped = "the server stopped before the broker answered; send again when it is back";
        answer.unwrap_or_else(|| Err(Reason::OutcomeUnknown.because(stopped)))
    }
}
