//! Writes each message once and then acknowledges it, through breaks and restarts.
//!
//! A message is *taken*, then *written*, then settled. If its ack id has gone stale by then, it is
//! *owed*: it will come again, and is then settled without being written.

use std::{
    collections::{HashSet, VecDeque},
    mem,
    time::{Duration, Instant},
};

use prost_types::Timestamp;

use super::{
    Args,
    output::Output,
    partial::Earlier,
    taker::{Taken, Taker},
};
use crate::{
    cli::{
        client::{Client, Retry},
        download::{Download, Position, message_id},
        failure::{Failure, Result},
        terminal::{Progress, note},
    },
    error::{Reason, quote},
    proto::{AcknowledgeRequest, CloseStreamRequest, Delivery},
};

const MAX_BATCH: u32 = 4096;
/// The longest wait in one call.
const POLL: Duration = Duration::from_secs(20);
/// How long to wait for a message that we can do without to come again.
const BRIEF_SEARCH: Duration = Duration::from_secs(2);
/// How many other messages to hold while looking for one.
const MAX_PASSED_OVER: usize = 32;

/// Tells an inline message from others, though ids can repeat.
#[derive(PartialEq, Eq, Hash)]
struct Fingerprint(String, Option<Timestamp>, u32);

impl Fingerprint {
    fn of(delivery: &Delivery) -> Self {
        let message = delivery.message.as_ref();
        Self(
            message_id(delivery).to_owned(),
            message.and_then(|message| message.send_time),
            message.map_or(0, |message| crc_fast::crc32_iscsi(&message.body)),
        )
    }
}

/// A streamed body that is partly written.
struct Transfer {
    /// `None` once it is stale.
    ack_id: Option<String>,
    position: Position,
    /// An earlier run wrote its start.
    inherited: bool,
}

pub struct Session<'a> {
    client: &'a Client,
    args: &'a Args,
    taker: Taker<'a>,
    output: Output,
    retry: Retry,
    batch: u32,
    waiting_since: Instant,
    taken: VecDeque<Taken>,
    transfer: Option<Transfer>,
    /// Inline bodies are on their way to the output.
    writing: bool,
    written: u64,
    to_acknowledge: Vec<Delivery>,
    to_close: Option<(String, Position)>,
    owed_inline: HashSet<Fingerprint>,
    owed_streams: Vec<Position>,
}

impl<'a> Session<'a> {
    pub fn new(
        client: &'a Client,
        args: &'a Args,
        mut taker: Taker<'a>,
        output: Output,
        earlier: Option<Earlier>,
    ) -> Self {
        let transfer = earlier.map(|Earlier { consumer, ack_id, position }| {
            taker.adopt(consumer, ack_id.clone());
            Transfer { ack_id: Some(ack_id), position, inherited: true }
        });
        Self {
            client,
            args,
            taker,
            output,
            retry: client.retry(args.retry.retry_for),
            batch: 1,
            waiting_since: Instant::now(),
            taken: VecDeque::new(),
            transfer,
            writing: false,
            written: 0,
            to_acknowledge: Vec::new(),
            to_close: None,
            owed_inline: HashSet::new(),
            owed_streams: Vec::new(),
        }
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn is_between_messages(&self) -> bool {
        self.transfer.is_none() && !self.writing
    }

    /// After a cancel, only `leave` may follow.
    pub async fn run(&mut self) -> Result<()> {
        loop {
            match self.step().await {
                Ok(true) => self.retry.progressed(),
                Ok(false) => return Ok(()),
                Err(failure) => {
                    self.retry.after(failure).await?;
                    // An outage is not time spent waiting for a message.
                    self.waiting_since = Instant::now();
                }
            }
        }
    }

    /// Settles what is safely written, and gives back the rest.
    pub async fn leave(mut self) {
        let settled = self.settle().await;
        if settled.is_err() || self.is_owed_anything() {
            note("not every acknowledgement was confirmed: what was written may come again");
        }
        self.taken.clear();
        self.taker.leave().await;
    }

    /// Returns whether there is more to do.
    async fn step(&mut self) -> Result<bool> {
        self.settle().await?;
        if self.transfer.is_some() {
            self.resume().await?;
        } else if self.written == self.args.wanted() {
            return self.collect_owed().await;
        } else if let Some(next) = self.taken.pop_front() {
            self.accept(next).await?;
            self.waiting_since = Instant::now();
        } else {
            self.take_more().await?;
        }
        Ok(true)
    }

    async fn take_more(&mut self) -> Result<()> {
        let left =
            self.args.timeout.map(|limit| limit.saturating_sub(self.waiting_since.elapsed()));
        let wait = left.unwrap_or(POLL).min(POLL);
        let limit = (self.args.wanted() - self.written).min(self.batch.into()) as u32;
        self.taken = self.taker.take(limit, wait, self.owed_streams.last()).await?.into();
        if self.taken.is_empty() && left == Some(wait) {
            return Err(Failure::NoMessage);
        }
        // Large messages come one at a time, so that other receivers get their share.
        let large = self.taken.iter().any(|taken| taken.delivery.body_omitted);
        self.batch = if large { 1 } else { (self.batch * 8).min(MAX_BATCH) };
        Ok(())
    }

    async fn accept(&mut self, next: Taken) -> Result<()> {
        if next.delivery.body_omitted {
            return self.stream(next.delivery.ack_id, next.download).await;
        }
        let (mut batch, mut next) = (Vec::new(), Some(next));
        self.writing = true;
        while let Some(Taken { delivery, .. }) = next {
            if self.owed_inline.is_empty() || !self.owed_inline.remove(&Fingerprint::of(&delivery))
            {
                self.output.write_whole(&delivery).await?;
                self.written += 1;
            }
            batch.push(delivery);
            let inline = self.taken.front().is_some_and(|taken| !taken.delivery.body_omitted);
            next = (inline && self.written < self.args.wanted())
                .then(|| self.taken.pop_front())
                .flatten();
        }
        self.output.commit().await?;
        self.writing = false;
        self.to_acknowledge = batch;
        Ok(())
    }

    /// Continues the transfer, under its own ack id or else once its message has come again.
    async fn resume(&mut self) -> Result<()> {
        let Some(Transfer { ack_id, position, .. }) = &self.transfer else { return Ok(()) };
        if let Some(ack_id) = ack_id {
            return self.stream(ack_id.clone(), None).await;
        }
        let position = position.clone();
        let patience =
            if self.output.can_restart() { BRIEF_SEARCH } else { self.args.retry.retry_for };
        let is_ours = |_: &Self, delivery: &Delivery| {
            delivery.body_omitted && message_id(delivery) == position.message_id
        };
        match self.search(patience, Some(&position), is_ours).await? {
            Some(found) => self.stream(found.delivery.ack_id, found.download).await,
            None => self.abandon().await,
        }
    }

    /// Gives up the transfer, which is possible only if the output can start again.
    async fn abandon(&mut self) -> Result<()> {
        match self.transfer.take() {
            Some(Transfer { position, .. }) if !self.output.can_restart() => {
                Err(Failure::Local(format!(
                    "message {} did not come again after the break: the output ends with only its \
                     first {} bytes, and it is not acknowledged",
                    quote(&position.message_id),
                    position.read.size()
                )))
            }
            _ => self.output.restart().await,
        }
    }

    /// With all that was asked for written, waits briefly for what is owed.
    async fn collect_owed(&mut self) -> Result<bool> {
        if !self.is_owed_anything() {
            return Ok(false);
        }
        let resume = self.owed_streams.last().cloned();
        let is_owed = |this: &Self, delivery: &Delivery| match delivery.body_omitted {
            true => this.owed_streams.iter().any(|owed| owed.message_id == message_id(delivery)),
            false => this.owed_inline.contains(&Fingerprint::of(delivery)),
        };
        let Some(found) = self.search(BRIEF_SEARCH, resume.as_ref(), is_owed).await? else {
            return Ok(false);
        };
        if found.delivery.body_omitted {
            self.stream(found.delivery.ack_id, found.download).await?;
            return Ok(true);
        }
        for taken in [found].into_iter().chain(mem::take(&mut self.taken)) {
            let inline = !taken.delivery.body_omitted;
            if inline && self.owed_inline.remove(&Fingerprint::of(&taken.delivery)) {
                self.to_acknowledge.push(taken.delivery);
            } else {
                self.taken.push_back(taken);
            }
        }
        Ok(true)
    }

    fn is_owed_anything(&self) -> bool {
        !self.owed_inline.is_empty() || !self.owed_streams.is_empty()
    }

    /// Takes deliveries until one is `wanted`. The others stay in hand.
    async fn search(
        &mut self,
        patience: Duration,
        resume: Option<&Position>,
        wanted: impl Fn(&Self, &Delivery) -> bool,
    ) -> Result<Option<Taken>> {
        let began = Instant::now();
        let mut last_look = false;
        loop {
            if let Some(index) = self.taken.iter().position(|taken| wanted(self, &taken.delivery)) {
                return Ok(self.taken.remove(index));
            }
            if last_look || self.taken.len() >= MAX_PASSED_OVER {
                return Ok(None);
            }
            let left = patience.saturating_sub(began.elapsed());
            let limit = self.owed_inline.len().clamp(1, MAX_BATCH as usize) as u32;
            let more = self.taker.take(limit, left.min(POLL), resume).await?;
            last_look = more.is_empty() && left <= POLL;
            self.taken.extend(more);
        }
    }

    async fn stream(&mut self, ack_id: String, download: Option<Download>) -> Result<()> {
        let Err(failure) = self.try_stream(&ack_id, download).await else { return Ok(()) };
        let inherited = self.transfer.as_ref().is_some_and(|transfer| transfer.inherited);
        let damaged = matches!(failure, Failure::Mismatch(_)) || failure.is(Reason::WrongOffset);
        if failure.is_stale() {
            // The rest came from the same server, and are as stale.
            self.taken.clear();
            self.taker.release_all().await;
            if let Some(transfer) = &mut self.transfer {
                transfer.ack_id = None;
            }
            return Ok(());
        }
        if damaged && self.output.can_restart() {
            self.abandon().await?;
            if inherited {
                note("the partial file is damaged; starting again");
                self.retake(ack_id);
                return Ok(());
            }
        } else if self.transfer.is_none() {
            self.retake(ack_id);
        }
        Err(failure)
    }

    fn retake(&mut self, ack_id: String) {
        let delivery = Delivery { ack_id, body_omitted: true, ..Delivery::default() };
        self.taken.push_front(Taken { delivery, download: None });
    }

    async fn try_stream(&mut self, ack_id: &str, download: Option<Download>) -> Result<()> {
        let transfer = self.transfer.as_ref().map(|transfer| &transfer.position);
        let mut download = match download {
            Some(download) => download,
            None => self.taker.download(ack_id, transfer.or(self.owed_streams.last())).await?,
        };
        if transfer.is_some_and(|position| !download.continues(position)) {
            self.abandon().await?;
        }
        if let Some(index) = self.owed_streams.iter().position(|owed| download.continues(owed)) {
            // Closing before End would leave a dead letter.
            while download.next(&mut self.owed_streams[index]).await?.is_some() {}
            self.to_close = Some((ack_id.to_owned(), self.owed_streams.remove(index)));
            return Ok(());
        }
        if self.written == self.args.wanted() {
            // It only shares its id with a message that is owed.
            return Ok(());
        }

        match &self.transfer {
            Some(Transfer { position, .. }) => {
                note(format_args!("resuming the download at byte {}", position.read.size()));
            }
            None => self.output.begin(&download.delivery)?,
        }
        let beginning = Transfer { ack_id: None, position: download.beginning(), inherited: false };
        let transfer = self.transfer.get_or_insert(beginning);
        transfer.ack_id = Some(ack_id.to_owned());
        let consumer = self.taker.consumer_name();
        self.output.record(consumer, ack_id, &download.delivery, &transfer.position)?;
        let mut progress =
            Progress::new(Some(download.delivery.body_size).filter(|&size| size > 0));
        while let Some(bytes) = download.next(&mut transfer.position).await? {
            self.output.write(&bytes).await?;
            progress.reach(transfer.position.read.size());
            self.retry.progressed();
        }
        self.output.end().await?;
        self.output.commit().await?;
        self.written += 1;
        self.to_close = self.transfer.take().map(|done| (ack_id.to_owned(), done.position));
        Ok(())
    }

    /// Acknowledges what the output has committed. Cancel-safe: repeating it is harmless.
    async fn settle(&mut self) -> Result<()> {
        let mut consumers = self.client.consumers();
        let answer = if let Some((ack_id, _)) = &self.to_close {
            let request = CloseStreamRequest { ack_id: ack_id.clone(), discard: false };
            consumers.close_stream(request).await.map(drop)
        } else if !self.to_acknowledge.is_empty() {
            let ack_ids = self.to_acknowledge.iter().map(|done| done.ack_id.clone()).collect();
            consumers.acknowledge(AcknowledgeRequest { ack_ids }).await.map(drop)
        } else {
            return Ok(());
        };
        match answer.map_err(Failure::from) {
            Ok(()) => {}
            Err(failure) if failure.is_stale() => {
                self.owed_streams.extend(self.to_close.take().map(|(_, position)| position));
                self.owed_inline.extend(self.to_acknowledge.iter().map(Fingerprint::of));
            }
            Err(failure) => return Err(failure),
        }
        self.to_close = None;
        self.to_acknowledge.clear();
        self.taker.hold_only(self.taken.iter().map(|taken| &taken.delivery.ack_id));
        self.output.settled();
        Ok(())
    }
}
