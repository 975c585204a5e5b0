//! Taking the windows of one Forward call: the next is prepared while the disk has the one before.

use std::{pin::Pin, sync::Arc};

use futures_util::{
    FutureExt, Stream, StreamExt,
    stream::{FuturesOrdered, Peekable},
};
use tokio::sync::{mpsc, oneshot};

use super::{inbox::Inbox, marks::Ledger, route::Route};
use crate::{
    budget::Admission,
    error::{Confirmation, Error, Result},
    message::{MAX_BATCH, Message},
    proto::{Parcel, forward_request::Frame},
    scheduling::make_way,
};

/// One each to be decoded, encoded and written, and one that waits for the disk.
const MAX_UNANSWERED: usize = 4;

pub struct Windows {
    inbox: Arc<Inbox>,
    offers: mpsc::UnboundedSender<Offer>,
    answers: FuturesOrdered<oneshot::Receiver<Result<()>>>,
}

struct Offer {
    parcels: Vec<Parcel>,
    admission: Admission,
    answer: oneshot::Sender<Result<()>>,
}

impl Windows {
    pub fn new(inbox: &Arc<Inbox>) -> Self {
        let (offers, offered) = mpsc::unbounded_channel();
        inbox.tasks.spawn(take_all(inbox.clone(), offered));
        Self { inbox: inbox.clone(), offers, answers: FuturesOrdered::new() }
    }

    /// Starts on windows until one has its answer. `None` if all have theirs, and something else
    /// comes next. After a failure no more are taken.
    pub async fn next_answer<S: Stream<Item = Result<Frame>> + Unpin>(
        &mut self,
        frames: &mut Peekable<S>,
    ) -> Option<Result<()>> {
        let is_window = |frame: &Result<Frame>| match frame {
            Ok(Frame::Window(window)) => (1..=MAX_BATCH).contains(&window.parcels.len()),
            _ => false,
        };
        let answer = loop {
            let has_room = self.answers.len() < MAX_UNANSWERED;
            let window = Pin::new(&mut *frames).next_if(is_window);
            tokio::select! {
                biased;
                Some(answer) = self.answers.next() => break answer,
                frame = window, if has_room => match frame {
                    Some(Ok(Frame::Window(window))) => self.offer(window.parcels).await,
                    _ => break self.answers.next().await?,
                },
            }
        };
        Some(answer.unwrap_or_else(|_| Err(Error::shutting_down())))
    }

    async fn offer(&mut self, parcels: Vec<Parcel>) {
        let weight = parcels.iter().flat_map(|parcel| &parcel.message).map(Message::weight).sum();
        // Before the ledger, for which an upload waits with an admission of its own, and before
        // the next frame takes this one's place in the intake.
        let admission = self.inbox.agent.site.budget.admit(weight).await;
        let (answer, answered) = oneshot::channel();
        drop(self.offers.send(Offer { parcels, admission, answer }));
        self.answers.push_back(answered);
        make_way().await;
    }
}

/// Keeps the ledger while any write is under way, even if the call has ended, since the next call
/// must find the marks as the broker has them.
async fn take_all(inbox: Arc<Inbox>, mut offers: mpsc::UnboundedReceiver<Offer>) {
    while let Some(first) = offers.recv().await {
        let mut ledger = inbox.ledger.lock().await;
        let (mut next, mut writing, mut failed) = (Some(first), FuturesOrdered::new(), false);
        loop {
            if let Some(Offer { parcels, admission, answer }) = next.take() {
                let started = start(&inbox, &mut ledger, parcels).await;
                failed |= started.is_err();
                writing.push_back(async { (async { started?.await }.await, admission, answer) });
            }
            tokio::select! {
                biased;
                written = writing.next() => {
                    let Some((result, _, answer)) = written else { break };
                    failed |= result.is_err();
                    drop(answer.send(result));
                }
                Some(offer) = offers.recv(), if !failed => next = Some(offer),
            }
        }
        if failed {
            return ledger.forget();
        }
    }
}

async fn start(
    inbox: &Arc<Inbox>,
    ledger: &mut Ledger,
    mut parcels: Vec<Parcel>,
) -> Result<Confirmation> {
    inbox.check_running()?;
    let (mut marks, offered) = (ledger.marks().await?, parcels.len());
    parcels.retain(|parcel| marks.advance(parcel));
    let (mut route, fresh) = (inbox.route(inbox.connection.clone()), parcels.len());
    let mut writing = None;
    if fresh > 0 && inbox.is_atomic() {
        let (destinations, staged) = route.stage(parcels).await?;
        let sends = destinations.into_iter().zip(staged.messages).collect();
        writing = Some((ledger.start_commit(marks, sends).await?, staged.holds));
    } else if fresh > 0 {
        route.start(parcels).await?.await?;
        ledger.commit(marks, Vec::new()).await?;
    }
    let inbox = inbox.clone();
    let confirming = async move {
        if let Some((confirmation, _holds)) = writing {
            confirmation.await?;
        }
        inbox.count(fresh, offered - fresh);
        Ok(())
    };
    Ok(confirming.boxed())
}
