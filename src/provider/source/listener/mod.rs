//! A TCP or UDP socket whose frames are messages.
//!
//! Frames wait in memory, so a full [`Inbox`] holds the peers back. A peer cannot send a frame
//! again, so when the tap closes, all that is unacknowledged goes to a spool in the embedded
//! broker, which the next tap empties first.

mod cutter;
mod inbox;
mod incidents;
mod tcp;
mod udp;

use std::{
    mem,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

pub use self::cutter::Framing;
use self::{inbox::Inbox, incidents::Incidents};
use super::{Item, Site, Source, Tap};
use crate::{
    error::{Error, Reason, Result},
    message::{Destination, Message},
    provider::{Backlog, Credit, Received, Settlement, Subscription, Tag},
};

/// A listener's one destination.
const QUEUE: &str = "messages";
const SPOOL_BATCH: usize = 5000;
const EVERYTHING: Credit = Credit { count: usize::MAX, bytes: usize::MAX };

#[derive(Clone, Copy)]
pub struct Settings {
    pub address: SocketAddr,
    pub udp: bool,
    pub framing: Framing,
    pub max_frame_bytes: usize,
    pub max_connections: usize,
    pub buffer_bytes: usize,
    /// How long a frame that has begun may take.
    pub frame_timeout: Duration,
}

pub struct Listener {
    settings: Settings,
    site: Site,
    incidents: Arc<Incidents>,
    /// What the spool could not take.
    stranded: Arc<Mutex<Vec<Message>>>,
}

/// What the tasks that read a socket share.
struct Intake {
    settings: Settings,
    inbox: Inbox,
    incidents: Arc<Incidents>,
    closing: CancellationToken,
}

pub struct Port {
    site: Site,
    intake: Arc<Intake>,
    reading: AbortOnDropHandle<()>,
    /// Nothing more will enter the inbox.
    silent: CancellationToken,
    spool: Arc<dyn Subscription>,
    spool_is_read: AtomicBool,
    stranded: Arc<Mutex<Vec<Message>>>,
}

impl Listener {
    pub fn new(settings: Settings, site: Site) -> Self {
        let incidents = Arc::new(Incidents::new(&site.name));
        Self { settings, site, incidents, stranded: Arc::default() }
    }
}

fn spool_of(site: &Site) -> Destination {
    Destination::queue(&format!("triggerd.listener.{}", site.name))
}

#[async_trait]
impl Source for Listener {
    type Tap = Port;
    const NAME: &'static str = "listener";

    fn check(&self, destination: &Destination) -> Result<()> {
        if destination.as_str() == QUEUE {
            return Ok(());
        }
        Err(Reason::InvalidArgument.because(format!("a listener has one queue; write {QUEUE}")))
    }

    async fn open(&self, _: &Destination) -> Result<Port> {
        let backlog = Backlog { destination: spool_of(&self.site), durable: None, selector: None };
        let spool = self.site.local.subscribe(&backlog).await?;
        let (settings, silent) = (self.settings, CancellationToken::new());
        let intake = Arc::new(Intake {
            settings,
            inbox: Inbox::new(settings.buffer_bytes),
            incidents: self.incidents.clone(),
            closing: CancellationToken::new(),
        });
        let serving = match settings.udp {
            true => udp::bind(intake.clone()).await.map(FutureExt::boxed),
            false => tcp::bind(intake.clone()).await.map(FutureExt::boxed),
        };
        let serving = serving.map_err(|cause| {
            Error::io(Reason::BrokerUnavailable, format!("listen on {}", settings.address), &cause)
        })?;
        let (incidents, falls_silent) = (self.incidents.clone(), silent.clone().drop_guard());
        let reading = tokio::spawn(async move {
            incidents.report_during(serving).await;
            drop(falls_silent);
        });
        Ok(Port {
            site: self.site.clone(),
            intake,
            reading: AbortOnDropHandle::new(reading),
            silent,
            spool,
            spool_is_read: AtomicBool::new(false),
            stranded: self.stranded.clone(),
        })
    }
}

#[async_trait]
impl Tap for Port {
    /// Its tag, if it came from the spool.
    type Receipt = Option<Tag>;

    async fn wait(&self) -> Result<()> {
        self.intake.inbox.filled().await;
        Ok(())
    }

    async fn read(&self, credit: Credit) -> Result<Vec<Item<Option<Tag>>>> {
        let (mut items, mut left) = (Vec::new(), Some(credit));
        while let Some(credit) = left
            && !self.spool_is_read.load(Ordering::Relaxed)
        {
            let spooled = self.spool.fetch(credit).await?;
            if spooled.is_empty() {
                self.spool_is_read.store(true, Ordering::Relaxed);
                self.intake.inbox.put_first(mem::take(&mut self.stranded.lock()));
            }
            for Received { tag, message, .. } in spooled {
                left = left.and_then(|credit| credit.after(message.weight()));
                items.push(Item { message, delivery_count: 0, receipt: Some(tag) });
            }
        }
        let fresh = left.into_iter().flat_map(|credit| self.intake.inbox.take(credit));
        items.extend(fresh.map(|message| Item { message, delivery_count: 1, receipt: None }));
        Ok(items)
    }

    async fn acknowledge(&self, receipts: Vec<Option<Tag>>) -> Result<()> {
        let tags: Vec<_> = receipts.into_iter().flatten().collect();
        match tags.is_empty() {
            true => Ok(()),
            false => self.spool.settle(tags, Settlement::Acknowledge).await,
        }
    }

    async fn close(&self, unsettled: Vec<Item<Option<Tag>>>) {
        self.intake.closing.cancel();
        let mut rest = mem::take(&mut *self.stranded.lock());
        rest.extend(unsettled.into_iter().filter(|i| i.receipt.is_none()).map(|i| i.message));
        if let Err(cause) = self.spool_all(&mut rest).await {
            self.reading.abort();
            self.silent.cancelled().await;
            rest.extend(self.intake.inbox.take(EVERYTHING));
            let (connection, count) = (&self.site.name, rest.len());
            tracing::error!(connection, count, %cause, "cannot spool messages; a stop will lose them");
            *self.stranded.lock() = rest;
        }
        self.spool.close().await;
    }
}

impl Port {
    /// Spools `rest`, and what still comes. After a failure `rest` has what was not stored.
    async fn spool_all(&self, rest: &mut Vec<Message>) -> Result<()> {
        let (inbox, spool) = (&self.intake.inbox, spool_of(&self.site));
        loop {
            let is_last = self.silent.is_cancelled();
            rest.extend(inbox.take(EVERYTHING));
            while !rest.is_empty() {
                let count = rest.len().min(SPOOL_BATCH);
                self.site.local.send(&spool, rest[..count].to_vec()).await?;
                rest.drain(..count);
            }
            if is_last {
                return Ok(());
            }
            self.silent.run_until_cancelled(inbox.filled()).await;
        }
    }
}
