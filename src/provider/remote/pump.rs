//! The task that owns a [`Reader`].

use std::{convert::Infallible, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesOrdered};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    Reader, answered,
    link::Live,
    stock::Stock,
    subscription::{Answer, Command, Desk},
    unconfirmed,
};
use crate::{
    backoff::sleep_until_some,
    error::{Confirmation, Error, Reason, Result},
    provider::{Credit, Received, Settlement, Tag},
};

/// A busy taker pauses for a moment whenever its window is full. Only after this long is the broker
/// told, and given back what nobody fetched.
const REST_AFTER: Duration = Duration::from_millis(250);
const CLOSE_LIMIT: Duration = Duration::from_secs(5);

pub(super) struct Pump {
    live: Arc<Live>,
    reader: Box<dyn Reader>,
    stock: Stock,
    desk: Desk,
    /// A command that was taken from the desk and is next.
    peeked: Option<Command>,
    /// The caller of `wait`, and how many messages it asked for.
    waiter: Option<(usize, Answer)>,
    /// The count that the broker was granted since the last fetch.
    granted: usize,
    /// The broker has said that there may be something to fetch.
    hinted: bool,
    /// The broker may still be sending.
    awake: bool,
    rest_at: Option<Instant>,
    confirming: FuturesOrdered<BoxFuture<'static, (Result<()>, Vec<Answer>)>>,
}

impl Pump {
    pub fn new(live: Arc<Live>, reader: Box<dyn Reader>, stock: Stock, desk: Desk) -> Self {
        Self {
            live,
            reader,
            stock,
            desk,
            peeked: None,
            waiter: None,
            granted: 0,
            hinted: false,
            awake: false,
            rest_at: None,
            confirming: FuturesOrdered::new(),
        }
    }

    pub async fn run(mut self, stop: CancellationToken) {
        let Err(cause) = self.serve(&stop).await;
        self.desk.commands.close();
        self.stock.forget_unseen();
        let unknown = Err(unconfirmed(&cause));
        let _ = self.desk.cause.set(cause);
        self.waiter = None;
        while self.next_ready().is_some() {}
        while let Some((result, answers)) = self.confirming.next().await {
            tell(answers, result.or_else(|_| unknown.clone()));
        }
        let _ = timeout(CLOSE_LIMIT, self.reader.close()).await;
    }

    /// Carries out commands, and tells why it stopped.
    async fn serve(&mut self, stop: &CancellationToken) -> Result<Infallible> {
        let live = self.live.clone();
        let (mut lost, mut stopped) = (Box::pin(live.lost()), Box::pin(stop.cancelled()));
        loop {
            self.serve_waiter().await?;
            let command = tokio::select! {
                biased;
                cause = &mut lost => return Err(cause),
                Some((result, answers)) = self.confirming.next() => {
                    tell(answers, result.clone());
                    result?;
                    continue;
                }
                command = next(&mut self.peeked, &mut self.desk) => command,
                () = &mut stopped => Command::Close,
                arrived = self.reader.arrivals() => {
                    let arrived = arrived?;
                    self.hinted |= arrived.is_empty();
                    self.stock.handle_arrivals(arrived);
                    continue;
                }
                () = sleep_until_some(self.rest_at) => {
                    self.rest().await?;
                    continue;
                }
            };
            self.perform(command).await?;
        }
    }

    async fn perform(&mut self, command: Command) -> Result<()> {
        match command {
            Command::KeepOrder => self.reader.keep_order(),
            Command::Wait(count, answer) => {
                if count > 0 {
                    self.rest_at = None;
                } else if self.granted > 0 {
                    // It has stopped waiting, and must leave new messages to its competitors.
                    self.rest().await?;
                } else if self.awake {
                    self.rest_at.get_or_insert_with(|| Instant::now() + REST_AFTER);
                }
                self.waiter = Some((count, answer));
            }
            Command::Fetch(credit, answer) => {
                let fetched = self.fetch(credit).await?;
                if let Err(Ok(unwanted)) = answer.send(Ok(fetched)) {
                    let tags = unwanted.iter().map(|received| received.tag).collect();
                    self.settle(tags, Settlement::Return, Vec::new()).await?;
                }
            }
            Command::Settle(mut tags, settlement, answer) => {
                let mut answers = vec![answer];
                while let Some(next) = self.next_ready() {
                    match next {
                        Command::Settle(more, same, answer) if same == settlement => {
                            tags.extend(more);
                            answers.push(answer);
                        }
                        other => {
                            self.peeked = Some(other);
                            break;
                        }
                    }
                }
                self.settle(tags, settlement, answers).await?;
            }
            Command::Commit(tags, sends, answer) => {
                let count = tags.len();
                let tags = self.stock.handle_settled(tags, Settlement::Acknowledge);
                if tags.len() < count {
                    let message = "a message of the transaction is no longer held";
                    return Err(Reason::StaleAckId.because(message));
                }
                match self.live.call(self.reader.commit(tags, sends)).await {
                    Ok(confirmation) => self.confirm(confirmation, vec![answer]),
                    Err(cause) if cause.reason().is_transient() => return Err(unconfirmed(cause)),
                    Err(refusal) => return Err(refusal),
                }
            }
            Command::Extend(tags, answer) => {
                let tags = self.stock.leased(&tags);
                if !tags.is_empty() {
                    self.live.call(self.reader.extend(tags)).await?;
                }
                let _ = answer.send(Ok(()));
            }
            Command::Close => return Err(self.finish().await.err().unwrap_or_else(closed)),
        }
        Ok(())
    }

    fn next_ready(&mut self) -> Option<Command> {
        self.peeked.take().or_else(|| self.desk.commands.try_recv().ok())
    }

    /// Answers the caller of `wait`, or has the broker send for it.
    async fn serve_waiter(&mut self) -> Result<()> {
        let Some((count @ 1.., _)) = self.waiter else { return Ok(()) };
        if self.hinted || self.stock.has_arrivals() {
            tell(self.waiter.take().map(|(_, answer)| answer), Ok(()));
        } else if count != self.granted {
            (self.granted, self.awake) = (count, true);
            self.live.call(self.reader.grant(self.stock.grant(count))).await?;
        }
        Ok(())
    }

    async fn fetch(&mut self, credit: Credit) -> Result<Vec<Received>> {
        (self.waiter, self.granted, self.hinted, self.awake) = (None, 0, false, true);
        self.rest_at = Some(Instant::now() + REST_AFTER);
        // What has arrived goes out at once, since its taker has been waiting.
        let mut more = !self.stock.has_arrivals();
        while more && let Some(round) = self.stock.next_round(credit) {
            let fetched = self.live.call(self.reader.fetch(round)).await?;
            let count = fetched.len();
            more = self.stock.handle_arrivals(fetched) >= round.bytes || count >= round.count;
        }
        Ok(self.stock.take(credit))
    }

    async fn settle(&mut self, tags: Vec<Tag>, how: Settlement, to: Vec<Answer>) -> Result<()> {
        // Nothing newer may be delivered ahead of what is given back.
        let mut unseen = Vec::new();
        if how != Settlement::Acknowledge {
            unseen = self.stop_arrivals().await?;
        }
        if unseen.is_empty() {
            return self.tell_broker(tags, how, to).await;
        }
        self.tell_broker(tags, how, Vec::new()).await?;
        self.tell_broker(unseen, Settlement::Return, to).await
    }

    async fn rest(&mut self) -> Result<()> {
        let unseen = self.stop_arrivals().await?;
        self.tell_broker(unseen, Settlement::Return, Vec::new()).await
    }

    /// Takes the credit back, and returns the tags of what arrived and was never fetched.
    async fn stop_arrivals(&mut self) -> Result<Vec<Tag>> {
        if self.awake {
            let late = self.live.call(self.reader.rest()).await?;
            self.stock.handle_arrivals(late);
        }
        (self.granted, self.awake, self.rest_at) = (0, false, None);
        Ok(self.stock.take_unseen())
    }

    async fn tell_broker(
        &mut self,
        tags: Vec<Tag>,
        how: Settlement,
        to: Vec<Answer>,
    ) -> Result<()> {
        let tags = self.stock.handle_settled(tags, how);
        if !tags.is_empty() {
            let confirmation = self.live.call(self.reader.settle(tags, how)).await?;
            self.confirm(confirmation, to);
        } else if !to.is_empty() {
            self.confirm(answered(Ok(())), to);
        }
        Ok(())
    }

    fn confirm(&mut self, confirmation: Confirmation, answers: Vec<Answer>) {
        let live = self.live.clone();
        // A task of its own, so that it moves on while the reader is busy.
        let task = tokio::spawn(async move { live.call(confirmation).await });
        self.confirming.push_back(Box::pin(task.map(|result| {
            let result = result.unwrap_or_else(|_| Err(Error::shutting_down()));
            let doubt = |cause: Error| match cause.reason() {
                Reason::BrokerUnavailable => unconfirmed(cause),
                _ => cause,
            };
            (result.map_err(doubt), answers)
        })));
    }

    /// Gives everything back, and waits until the broker has it.
    async fn finish(&mut self) -> Result<()> {
        self.settle(self.stock.handed_out(), Settlement::Release, Vec::new()).await?;
        self.rest().await?;
        while let Some((result, answers)) = self.confirming.next().await {
            tell(answers, result.clone());
            result?;
        }
        Ok(())
    }
}

/// Cancel-safe. A handle that was dropped has closed.
async fn next(peeked: &mut Option<Command>, desk: &mut Desk) -> Command {
    match peeked.take() {
        Some(command) => command,
        None => desk.commands.recv().await.unwrap_or(Command::Close),
    }
}

fn tell(answers: impl IntoIterator<Item = Answer>, result: Result<()>) {
    answers.into_iter().for_each(|answer| drop(answer.send(result.clone())));
}

fn closed() -> Error {
    Reason::BrokerUnavailable.because("the subscription is closed")
}
