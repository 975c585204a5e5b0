//! A subscription whose calls are carried out, in order, by a [pump](super::pump).

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::sync::{SetOnce, mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::answered;
use crate::{
    error::{Confirmation, Error, Result},
    message::{Destination, Message},
    provider::{Credit, Received, Settlement, Subscription, Tag, no_transactions},
};

pub(super) type Answer<T = ()> = oneshot::Sender<Result<T>>;

pub(super) enum Command {
    KeepOrder,
    Wait(usize, Answer),
    Fetch(Credit, Answer<Vec<Received>>),
    Settle(Vec<Tag>, Settlement, Answer),
    Commit(Vec<Tag>, Vec<(Destination, Message)>, Answer),
    Extend(Vec<Tag>, Answer),
    Close,
}

pub(super) struct Handle {
    commands: mpsc::UnboundedSender<Command>,
    cause: Arc<SetOnce<Error>>,
    detached: CancellationToken,
    transactions: bool,
}

/// The pump's side of a [`Handle`]. Dropping it says that the broker has its messages back.
pub(super) struct Desk {
    pub commands: mpsc::UnboundedReceiver<Command>,
    /// Why the subscription ended: the answer to every call that got none.
    pub cause: Arc<SetOnce<Error>>,
    _detached: DropGuard,
}

impl Handle {
    pub fn new(transactions: bool) -> (Self, Desk) {
        let (commands, queued) = mpsc::unbounded_channel();
        let (cause, detached) = (Arc::new(SetOnce::new()), CancellationToken::new());
        let desk = Desk {
            commands: queued,
            cause: cause.clone(),
            _detached: detached.clone().drop_guard(),
        };
        (Self { commands, cause, detached, transactions }, desk)
    }

    fn ask<T, F>(&self, command: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        F: FnOnce(Answer<T>) -> Command,
    {
        let (answer, answered) = oneshot::channel();
        let _ = self.commands.send(command(answer));
        let (cause, detached) = (self.cause.clone(), self.detached.clone());
        async move {
            match answered.await {
                Ok(answer) => answer,
                Err(_) => {
                    let cause = detached.run_until_cancelled(cause.wait()).await.or(cause.get());
                    Err(cause.cloned().unwrap_or_else(Error::shutting_down))
                }
            }
        }
    }
}

#[async_trait]
impl Subscription for Handle {
    fn keep_order(&self) {
        let _ = self.commands.send(Command::KeepOrder);
    }

    async fn wait(&self, count: usize) -> Result<()> {
        self.ask(|answer| Command::Wait(count, answer)).await
    }

    async fn fetch(&self, credit: Credit) -> Result<Vec<Received>> {
        self.ask(|answer| Command::Fetch(credit, answer)).await
    }

    fn settle(&self, tags: Vec<Tag>, settlement: Settlement) -> Confirmation {
        self.ask(move |answer| Command::Settle(tags, settlement, answer)).boxed()
    }

    fn commit(&self, tags: Vec<Tag>, sends: Vec<(Destination, Message)>) -> Confirmation {
        if !self.transactions {
            return answered(Err(no_transactions()));
        }
        self.ask(move |answer| Command::Commit(tags, sends, answer)).boxed()
    }

    async fn extend(&self, tags: Vec<Tag>) -> Result<()> {
        self.ask(|answer| Command::Extend(tags, answer)).await
    }

    async fn close(&self) {
        let _ = self.commands.send(Command::Close);
        self.detached.cancelled().await;
    }
}
