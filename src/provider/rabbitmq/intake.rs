//! Taking messages from a queue, and giving them back to their place and at no cost.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use lapin::{Channel, types::ShortString};
use tokio::time::Instant;

use super::{
    books::{Books, Worn},
    codec,
    sender::{Publisher, Route},
    session::{Client, Gauge},
    tap::{Stop, Tap},
    topology::Kind,
};
use crate::{
    error::{Confirmation, Result},
    provider::{Credit, Received, Tag},
};

/// RabbitMQ's own, for a quorum queue that was given none.
const USUAL_DELIVERY_LIMIT: u32 = 20;
/// A window counts messages, so it brings more than this if they suddenly grow.
const INBOX_BYTES: usize = 16 << 20;
/// The most that a sweep takes at once, and so the most that it takes needlessly.
const SWEEP_STEP: usize = 128;
const SWEEP_LIMIT: Duration = Duration::from_secs(10);

pub struct Intake {
    client: Client,
    kind: Kind,
    gauge: Arc<Gauge>,
    pub tap: Tap,
    books: Books,
    pub inbox: Inbox,
}

/// What has arrived and is not yet handed on.
#[derive(Default)]
pub struct Inbox {
    messages: VecDeque<Received>,
    bytes: usize,
    /// What came after it was full. Only the tags are kept, to give the messages back.
    spilled: Vec<Tag>,
    /// The weight of the heavy ones among recent messages.
    pub heavy: usize,
}

impl Intake {
    pub fn new(client: &Client, channel: Channel, queue: ShortString, kind: Kind) -> Self {
        let limit = client.config.options.delivery_limit.unwrap_or(USUAL_DELIVERY_LIMIT);
        // The other half is for lost connections, and for other programs.
        let wear_limit = if kind == Kind::Unknown { limit / 2 } else { u32::MAX };
        Self {
            client: client.clone(),
            kind,
            gauge: client.gauge(&queue),
            books: Books::new(client.config.clone(), queue.as_str(), wear_limit),
            tap: Tap::new(channel, queue),
            inbox: Inbox::default(),
        }
    }

    /// Whether more can arrive in the inbox.
    pub fn is_flowing(&self) -> bool {
        self.tap.has_room() && self.inbox.spilled.is_empty()
    }

    /// Whether the broker may have more that was given back.
    pub fn is_in_line(&self) -> bool {
        self.books.line().is_some()
    }

    /// Replaces the consumer with one that can take up to `window` more messages.
    pub async fn open(&mut self, window: usize) -> Result<()> {
        self.give_back(Vec::new(), false).await?;
        self.tap.open(window.min(self.tap.safe_window())).await?;
        self.show();
        Ok(())
    }

    /// Waits for one more message to reach the inbox. Cancel-safe.
    pub async fn receive(&mut self) -> Result<()> {
        let delivery = self.tap.next().await?;
        self.inbox.push(self.books.handle_delivery(delivery, self.tap.generation()));
        self.show();
        Ok(())
    }

    /// Moves what the broker has now to the inbox, until that holds `credit`.
    pub async fn fill(&mut self, credit: Credit) -> Result<Stop> {
        if self.inbox.covers(credit) {
            return Ok(Stop::Enough);
        }
        let consumer = self.tap.generation();
        let take = |delivery| {
            self.inbox.push(self.books.handle_delivery(delivery, consumer));
            !self.inbox.covers(credit)
        };
        let stop = self.tap.pour(take).await?;
        if stop == Stop::Empty {
            self.books.handle_end_of_line();
        }
        self.show();
        Ok(stop)
    }

    pub async fn shut(&mut self) -> Result<()> {
        let consumer = self.tap.generation();
        let take = |delivery| self.inbox.push(self.books.handle_delivery(delivery, consumer));
        if self.tap.shut(take).await? {
            self.books.handle_strangers();
        }
        self.show();
        Ok(())
    }

    /// Takes up to `count` messages past the inbox, with a consumer that ends again. Returns their
    /// tags, which are fewer only at the end of the queue.
    pub async fn skim(&mut self, count: usize, mut see: impl FnMut(Received)) -> Result<Vec<Tag>> {
        self.tap.open(count).await?;
        self.show();
        let (consumer, mut tags) = (self.tap.generation(), Vec::new());
        let take = |delivery| {
            let received = self.books.handle_delivery(delivery, consumer);
            tags.push(received.tag);
            see(received);
        };
        if self.tap.shut(take).await? {
            self.books.handle_end_of_line();
        }
        self.show();
        Ok(tags)
    }

    pub fn acknowledge(&mut self, tags: Vec<Tag>) -> Confirmation {
        let (frames, freed) = self.books.handle_acknowledged(tags, self.tap.generation());
        self.show();
        self.tap.acknowledge(&frames, freed)
    }

    /// Ends the consumer, and gives back these messages, which somebody has `seen` or not.
    pub async fn give_back(&mut self, mut tags: Vec<Tag>, seen: bool) -> Result<()> {
        self.shut().await?;
        let unseen_from = if seen { tags.len() } else { 0 };
        tags.append(&mut self.inbox.spilled);
        if tags.is_empty() {
            return Ok(());
        }
        if self.kind != Kind::Classic && self.books.would_lose_place(&tags) {
            self.sweep(&mut tags).await?;
        }
        self.books.handle_unseen(&tags[unseen_from..]);
        tags.sort_by_cached_key(|tag| self.books.place(*tag));
        let worn: Vec<_> = tags.extract_if(.., |tag| self.books.worn(*tag).is_some()).collect();
        for (frames, count) in self.books.handle_given_back(&tags) {
            self.tap.requeue(&frames, count).await?;
        }
        self.renew(worn).await?;
        self.show();
        Ok(())
    }

    /// Takes the broker's whole line of given-back messages, so that it can be formed anew in order.
    async fn sweep(&mut self, tags: &mut Vec<Tag>) -> Result<()> {
        let (deadline, before) = (Instant::now() + SWEEP_LIMIT, tags.len());
        while let Some(known) = self.books.line()
            && Instant::now() < deadline
        {
            let step = if known > 0 { known } else { tags.len() - before };
            tags.extend(self.skim(step.clamp(1, SWEEP_STEP), drop).await?);
        }
        Ok(())
    }

    /// Takes the rest of the broker's line into the inbox, and sorts that as it was sent.
    pub async fn restore_order(&mut self) -> Result<()> {
        if self.is_in_line() {
            self.shut().await?;
        }
        let deadline = Instant::now() + SWEEP_LIMIT;
        let mut inbox = mem::take(&mut self.inbox);
        let mut swept = Ok(Vec::new());
        while swept.is_ok() && self.is_in_line() && Instant::now() < deadline {
            let step = inbox.count().clamp(1, SWEEP_STEP).min(self.tap.safe_window());
            swept = self.skim(step, |received| inbox.push(received)).await;
        }
        self.inbox = inbox;
        swept?;
        self.books.restore_order();
        self.inbox.messages.make_contiguous().sort_by_key(|it| self.books.place(it.tag));
        if !self.inbox.spilled.is_empty() {
            let all = self.inbox.take_tags();
            self.give_back(all, false).await?;
        }
        Ok(())
    }

    /// Replaces worn messages with copies at the queue's tail, which the broker counts from zero.
    /// If it takes none now, they stay held and come again from here.
    async fn renew(&mut self, tags: Vec<Tag>) -> Result<()> {
        if tags.is_empty() {
            return Ok(());
        }
        let copy =
            |worn: &Worn| (codec::renewed(&worn.properties, worn.deliveries), worn.body.clone());
        let copies = tags.iter().filter_map(|tag| self.books.worn(*tag)).map(copy).collect();
        let route = Route::Queue(self.tap.queue.clone());
        let sent = async { Publisher::open(&self.client, route).await?.publish(copies).await };
        let Err(cause) = sent.await else { return self.acknowledge(tags).await };
        let was_sent = |index: &usize| cause.items().get(*index).is_some_and(Result::is_ok);
        let (sent, kept): (Vec<_>, Vec<_>) = (0..tags.len()).partition(was_sent);
        for received in kept.into_iter().rev().filter_map(|index| self.books.repeat(tags[index])) {
            self.inbox.bytes += received.message.weight();
            self.inbox.messages.push_front(received);
        }
        self.acknowledge(sent.into_iter().map(|index| tags[index]).collect()).await
    }

    /// Gives back what nobody took. The broker itself takes back the rest.
    pub async fn close(&mut self) {
        if self.shut().await.is_ok() {
            let unseen = self.inbox.take_tags();
            let _ = self.give_back(unseen, false).await;
        }
        self.tap.close().await;
    }

    fn show(&self) {
        self.gauge.held.store(self.books.held(), Ordering::Relaxed);
        self.gauge.consuming.store(self.tap.is_open(), Ordering::Relaxed);
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.books.handle_unseen(&self.inbox.take_tags());
        self.books.handle_unseen(&self.inbox.spilled);
    }
}

impl Inbox {
    pub fn count(&self) -> usize {
        self.messages.len()
    }

    pub fn has_groups(&self) -> bool {
        self.messages.iter().any(|received| !received.message.group_id.is_empty())
    }

    /// Whether there is no use in waiting for more.
    pub fn covers(&self, credit: Credit) -> bool {
        self.count() >= credit.count || self.bytes >= credit.bytes.min(INBOX_BYTES)
    }

    /// Stops at the message that reaches the credit.
    pub fn take(&mut self, credit: Credit) -> Vec<Received> {
        let (mut taken, before) = (Vec::with_capacity(credit.count.min(self.count())), self.bytes);
        while taken.len() < credit.count
            && before - self.bytes < credit.bytes
            && let Some(received) = self.messages.pop_front()
        {
            self.bytes -= received.message.weight();
            taken.push(received);
        }
        taken
    }

    fn take_tags(&mut self) -> Vec<Tag> {
        self.bytes = 0;
        mem::take(&mut self.messages).into_iter().map(|received| received.tag).collect()
    }

    fn push(&mut self, received: Received) {
        let weight = received.message.weight();
        self.heavy = weight.max(self.heavy - self.heavy / 64);
        if self.bytes >= INBOX_BYTES || !self.spilled.is_empty() {
            self.spilled.push(received.tag);
        } else {
            self.bytes += weight;
            self.messages.push_back(received);
        }
    }
}
