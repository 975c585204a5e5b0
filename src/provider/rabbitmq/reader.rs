//! A subscription: its queue, and a window that follows its credit.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::FutureExt;
use lapin::types::ShortString;
use tokio::time::{Instant, sleep_until};

use super::{
    intake::Intake,
    session::Client,
    tap::Stop,
    topology::{self, Kind},
};
use crate::{
    error::{Confirmation, Result},
    message::random_token,
    provider::{Credit, Received, Settlement, SubscriptionSpec, Tag, remote::Reader},
};

/// A busy taker holds about three times its credit: what waits, what it works on, and what is on
/// its way. A window of more than that need not be replaced.
const MAX_WINDOW_IN_CREDITS: usize = 4;
const MAX_WINDOW_BYTES: usize = 8 << 20;
/// The broker tells only a consumer that its queue is gone, and nobody that a binding is.
const CHECK_EVERY: Duration = Duration::from_secs(3);
const EVERYTHING: Credit = Credit { count: usize::MAX, bytes: usize::MAX };

pub struct QueueReader {
    client: Client,
    intake: Intake,
    /// The exchange that feeds the queue.
    source: Option<ShortString>,
    /// The queue ends with this reader.
    private: bool,
    granted: Option<Credit>,
    /// Messages were acknowledged since the consumer began.
    busy: bool,
    check_at: Instant,
    keeps_order: bool,
    /// It is not past the given-back messages that it found, which a lost channel may have reordered.
    fresh: bool,
}

impl QueueReader {
    pub async fn attach(client: &Client, spec: &SubscriptionSpec) -> Result<Self> {
        let (wire, create) = (&client.consuming, client.config.settings.create);
        let from = &spec.destination;
        let source =
            (from.is_topic() && !from.is_reply()).then(|| topology::native_name(from.name()));
        if let Some(exchange) = &source {
            topology::ensure_exchange(wire, exchange, create).await?;
        }
        let private = from.is_topic() && spec.durable.is_none();
        let queue = match private && source.is_some() {
            true => format!("triggerd.subscriber.{}", random_token()).into(),
            false => topology::queue_name(spec),
        };
        let channel = wire.channel().await?;
        let kind = if private {
            topology::declare_private(&channel, &queue).await?;
            Kind::Classic
        } else {
            topology::ensure_queue(wire, &queue, create || from.is_topic()).await?;
            client.kind(&queue).await?
        };
        let reader = Self {
            client: client.clone(),
            intake: Intake::new(client, channel, queue, kind),
            source,
            private,
            granted: None,
            busy: false,
            check_at: Instant::now() + CHECK_EVERY,
            keeps_order: false,
            fresh: true,
        };
        if let Err(cause) = reader.bind().await {
            Box::new(reader).close().await;
            return Err(cause);
        }
        Ok(reader)
    }

    async fn bind(&self) -> Result<()> {
        let Some(exchange) = &self.source else { return Ok(()) };
        topology::bind(&self.intake.tap.channel, &self.intake.tap.queue, exchange).await
    }

    async fn gather(&mut self, credit: Credit) -> Result<()> {
        while !self.intake.inbox.covers(credit) {
            self.make_room(credit).await?;
            if self.intake.fill(credit).await? == Stop::Empty {
                break;
            }
        }
        Ok(())
    }

    /// Looks over the arrivals while it is fresh, and tells whether it may have given some back.
    async fn look_over(&mut self) -> Result<bool> {
        let inbox = &self.intake.inbox;
        if !self.fresh || inbox.count() == 0 {
            return Ok(false);
        }
        let wants_order = self.keeps_order || inbox.has_groups();
        self.fresh = !wants_order && self.intake.is_in_line();
        if wants_order {
            self.intake.restore_order().await?;
        }
        Ok(wants_order)
    }

    /// Sees to it that more can arrive. A new window is just what the credit lacks, so that a slow
    /// taker gets nothing that it must give back; it grows while a quick one keeps filling it.
    async fn make_room(&mut self, credit: Credit) -> Result<()> {
        let Intake { tap, inbox, .. } = &self.intake;
        let spare = match self.busy && credit.count > 1 {
            true => (2 * tap.window()).min(MAX_WINDOW_IN_CREDITS * credit.count),
            false => 0,
        };
        let lacking = credit.count.saturating_sub(inbox.count());
        let window = lacking.max(spare).min(MAX_WINDOW_BYTES / inbox.heavy.max(1));
        let outgrown = tap.has_been_full() && 2 * window >= 3 * tap.window();
        if outgrown || !self.intake.is_flowing() {
            self.busy = false;
            self.intake.open(window).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Reader for QueueReader {
    fn keep_order(&mut self) {
        self.keeps_order = true;
    }

    async fn grant(&mut self, credit: Credit) -> Result<()> {
        self.granted = Some(credit);
        match self.intake.inbox.count() {
            0 => self.make_room(credit).await,
            _ => Ok(()),
        }
    }

    async fn arrivals(&mut self) -> Result<Vec<Received>> {
        loop {
            if let Some(credit) = self.granted.take_if(|_| self.intake.inbox.count() > 0) {
                if self.fresh {
                    // Looking over them is not cancel-safe, and is left to a fetch.
                    return Ok(Vec::new());
                }
                while !self.intake.inbox.covers(credit)
                    && let Some(received) = self.intake.receive().now_or_never()
                {
                    received?;
                }
                return Ok(self.intake.inbox.take(credit));
            }
            tokio::select! {
                biased;
                received = self.intake.receive() => received?,
                () = sleep_until(self.check_at) => {
                    self.check_at = Instant::now() + CHECK_EVERY;
                    self.intake.tap.status().await?;
                    self.bind().await?;
                }
            }
        }
    }

    async fn fetch(&mut self, credit: Credit) -> Result<Vec<Received>> {
        self.granted = None;
        self.gather(credit).await?;
        if self.look_over().await? {
            self.gather(credit).await?;
        }
        Ok(self.intake.inbox.take(credit))
    }

    async fn rest(&mut self) -> Result<Vec<Received>> {
        self.granted = None;
        self.intake.shut().await?;
        self.look_over().await?;
        let arrived = self.intake.inbox.take(EVERYTHING);
        if arrived.is_empty() {
            self.intake.give_back(Vec::new(), false).await?;
        }
        Ok(arrived)
    }

    async fn settle(&mut self, tags: Vec<Tag>, settlement: Settlement) -> Result<Confirmation> {
        if settlement == Settlement::Acknowledge {
            self.busy = true;
            return Ok(self.intake.acknowledge(tags));
        }
        self.intake.give_back(tags, settlement == Settlement::Release).await?;
        Ok(self.intake.tap.round_trip())
    }

    async fn close(mut self: Box<Self>) {
        if self.private {
            let _ = topology::delete_queue(&self.client.consuming, &self.intake.tap.queue).await;
        } else {
            self.intake.close().await;
        }
    }
}
