//! A channel's consumer on one queue.
//!
//! A consumer's window slides and cannot be changed, but a new consumer starts with an empty one,
//! and the old one's messages stay held. So there is one consumer while settlements keep making
//! room, and another whenever the window is full and more is wanted.

use std::{mem, time::Duration};

use futures_util::{FutureExt, StreamExt, TryFutureExt};
use lapin::{
    Channel, Consumer,
    message::Delivery,
    options::{BasicAckOptions, BasicNackOptions},
    types::ShortString,
};
use tokio::time::{sleep, timeout};

use super::{
    books::Frame,
    started,
    topology::{self, shown},
    wire::{close_channel, failure},
};
use crate::{
    error::{Confirmation, Error, Result},
    provider::remote::unavailable,
};

/// How long a delivery from a backlog is awaited before the broker is asked again.
const FIRST_PAUSE: Duration = Duration::from_millis(4);
/// Ready messages that do not come after this many doubling pauses are not for this consumer, as
/// when another is the single active one.
const MAX_PAUSES: u32 = 9;
/// Once 32 of a channel's commands await a quorum queue, the broker holds further ones back. They
/// then lose their order, and are forgotten if the channel closes.
const SAFE_COMMANDS: usize = 24;
/// The broker requeues what was on its way to an ended consumer, and holds back those past the 32nd
/// in the same way. A window this small cannot run past the first ones before the rest are in place.
const CAREFUL_WINDOW: usize = 16;
const LANDING_PAUSE: Duration = Duration::from_millis(10);
const LANDING_PAUSES: u32 = 50;

pub struct Tap {
    pub channel: Channel,
    pub queue: ShortString,
    consumer: Option<Consumer>,
    /// Numbers the consumers.
    generation: u64,
    window: u16,
    /// The present consumer's unsettled messages.
    unsettled: usize,
    has_been_full: bool,
    /// The queue had ready messages when it was last asked.
    backlogged: bool,
    /// Settlements sent since the queue last answered a command.
    commands: usize,
    /// The most that can have been on its way to the last consumer when it ended.
    stranded: usize,
}

/// Why [`Tap::pour`] ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Enough,
    Full,
    Empty,
}

impl Tap {
    pub fn new(channel: Channel, queue: ShortString) -> Self {
        Self {
            channel,
            queue,
            consumer: None,
            generation: 0,
            window: 0,
            unsettled: 0,
            has_been_full: false,
            backlogged: false,
            commands: 0,
            stranded: 0,
        }
    }

    pub fn has_been_full(&self) -> bool {
        self.has_been_full
    }

    pub fn is_open(&self) -> bool {
        self.consumer.is_some()
    }

    pub fn has_room(&self) -> bool {
        self.is_open() && self.unsettled < self.window()
    }

    /// 0 without a consumer.
    pub fn window(&self) -> usize {
        if self.is_open() { self.window.into() } else { 0 }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// The largest window of the next consumer in which no message can overtake another.
    pub fn safe_window(&self) -> usize {
        if self.stranded > CAREFUL_WINDOW { CAREFUL_WINDOW } else { usize::MAX }
    }

    /// Starts a consumer, where there is none.
    pub async fn open(&mut self, window: usize) -> Result<()> {
        if mem::take(&mut self.stranded) > 0 {
            // The queue's answer follows its deliveries, so the channel has then seen them all.
            self.status().await?;
        }
        self.window = window.clamp(1, u16::MAX.into()) as u16;
        (self.generation, self.unsettled, self.has_been_full) = (self.generation + 1, 0, false);
        let name = format!("triggerd-{:016x}", self.generation).into();
        let (options, arguments) = Default::default();
        let sized = self.round_trip();
        let consumer = self.channel.basic_consume(self.queue.clone(), name, options, arguments);
        self.consumer = Some(consumer.await.map_err(|cause| self.failure(cause))?);
        sized.await
    }

    /// Cancel-safe. Without a consumer it never returns.
    pub async fn next(&mut self) -> Result<Delivery> {
        let Some(consumer) = &mut self.consumer else { return std::future::pending().await };
        match consumer.next().await {
            Some(delivery) => {
                self.unsettled += 1;
                self.has_been_full |= !self.has_room();
                delivery.map_err(|cause| self.failure(cause))
            }
            None => Err(unavailable(self.action(), "it was deleted, or the channel was closed")),
        }
    }

    /// Passes what the broker has now to `take`, which says whether it wants more.
    pub async fn pour(&mut self, mut take: impl FnMut(Delivery) -> bool) -> Result<Stop> {
        let (mut emptied, mut pauses) = (false, 0);
        while self.has_room() {
            let mut delivery = self.next().now_or_never();
            if delivery.is_none() && self.backlogged {
                delivery = timeout(FIRST_PAUSE * (1 << pauses), self.next()).await.ok();
            }
            if let Some(delivery) = delivery {
                pauses = 0;
                if !take(delivery?) {
                    return Ok(Stop::Enough);
                }
            } else if emptied || pauses == MAX_PAUSES {
                return Ok(Stop::Empty);
            } else {
                let status = self.status().await?;
                // A quorum queue that is slow to answer shows no messages, and no consumers either.
                let answered = status.consumer_count() > 0;
                pauses += u32::from(answered);
                emptied = answered && status.message_count() == 0;
                self.backlogged = !emptied;
                if emptied {
                    // Deliveries can wait behind the first answer, but not behind a second.
                    self.round_trip().await?;
                }
            }
        }
        Ok(Stop::Full)
    }

    /// Ends the consumer, after passing on what it was sent. The broker takes back what it had not
    /// yet written to the socket, and counts a delivery; so this says whether there can be any.
    pub async fn shut(&mut self, mut take: impl FnMut(Delivery)) -> Result<bool> {
        let all = |delivery| {
            take(delivery);
            true
        };
        let stop = self.pour(all).await?;
        let Some(mut consumer) = self.consumer.take() else { return Ok(false) };
        let cancelled = self.channel.basic_cancel(consumer.tag(), Default::default()).await;
        cancelled.map_err(|cause| self.failure(cause))?;
        while let Some(delivery) = consumer.next().await {
            self.unsettled += 1;
            take(delivery.map_err(|cause| self.failure(cause))?);
        }
        self.commands = 0;
        self.stranded = usize::from(self.window).saturating_sub(self.unsettled);
        Ok(stop != Stop::Full)
    }

    /// `freed` of the messages are the present consumer's.
    pub fn acknowledge(&mut self, frames: &[Frame], freed: usize) -> Confirmation {
        self.unsettled -= freed;
        self.commands += frames.len();
        for &Frame { tag, multiple } in frames {
            // It has no answer, and a failure shows in the round trip.
            self.channel.basic_ack(tag, BasicAckOptions { multiple }).now_or_never();
        }
        self.round_trip()
    }

    /// Gives back `count` messages of one consumer, which has ended. A later consumer finds them.
    pub async fn requeue(&mut self, frames: &[Frame], count: usize) -> Result<()> {
        self.commands += frames.len();
        let crowded = self.commands > SAFE_COMMANDS;
        let before = if crowded { self.status().await?.message_count() } else { 0 };
        for &Frame { tag, multiple } in frames {
            let options = BasicNackOptions { multiple, requeue: true };
            self.channel.basic_nack(tag, options).now_or_never();
        }
        if crowded {
            // Another consumer may take them first, so the wait has an end.
            for _ in 0..LANDING_PAUSES {
                if self.status().await?.message_count() as usize >= before as usize + count {
                    break;
                }
                sleep(LANDING_PAUSE).await;
            }
            self.commands = 0;
        }
        Ok(())
    }

    /// Ends once the broker has read all that was sent before the call.
    pub fn round_trip(&self) -> Confirmation {
        let (channel, window) = (self.channel.clone(), self.window);
        let asked = started(async move { channel.basic_qos(window, Default::default()).await });
        asked.map_err(failure(self.action())).boxed()
    }

    pub async fn status(&self) -> Result<lapin::Queue> {
        topology::status(&self.channel, &self.queue).await.map_err(|cause| self.failure(cause))
    }

    pub async fn close(&self) {
        if self.commands > SAFE_COMMANDS && self.channel.status().connected() {
            sleep(LANDING_PAUSE * 10).await;
        }
        close_channel(&self.channel).await;
    }

    fn failure(&self, cause: lapin::Error) -> Error {
        failure(self.action())(cause)
    }

    fn action(&self) -> String {
        shown("consume from the queue", &self.queue)
    }
}
