//! The way into a sending agent's log.

use std::{path::Path, sync::Arc, time::Duration};

use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::{
    Agent,
    agent::{Desk, paused},
    books::Books,
    forwarder,
    parcel::{self, Label, Receipt, outbox},
    send_only::SendOnly,
};
use crate::{
    body::Bodies,
    connection::Connection,
    error::{Confirmation, Error, Reason, Result},
    message::{Destination, Message, dead_letter, time},
    producer,
    proto::{
        AgentActivity, AgentStatus, Guarantee,
        send_stream_request::{Frame, Open},
    },
    provider::{Backlog, Credit, Provider},
    transport::Target,
};

/// Where an agent forwards to.
pub enum Far {
    Broker(Arc<Connection>),
    /// A connection of another triggerd.
    Peer {
        target: Target,
        connection: String,
    },
}

/// What an agent needs in order to send.
pub struct Outgoing {
    pub far: Far,
    /// An embedded broker and a body store of the agent's own.
    pub log: Arc<dyn Provider>,
    pub bodies: Arc<Bodies>,
    /// Where both are, for the status.
    pub directory: String,
}

pub(super) struct Spool {
    pub outgoing: Outgoing,
    epoch: u64,
    /// Set once the books have the messages of earlier epochs.
    counted: OnceCell<()>,
}

/// The messages in an agent's log.
pub async fn backlog_of(log: &dyn Provider) -> Result<u64> {
    Ok(log.depth(&outbox()).await?.map_or(0, |depth| depth.messages))
}

pub(super) fn backlog() -> Backlog {
    Backlog { destination: outbox(), durable: None, selector: None }
}

impl Agent {
    /// Makes the connection's sends go through this agent.
    pub async fn attach(self: &Arc<Self>, outgoing: Outgoing, to: &mut Connection) -> Result<()> {
        let spool = self.spool.get_or_init(|| Spool {
            outgoing,
            epoch: rand::random(),
            counted: OnceCell::new(),
        });
        let Outgoing { far, log, bodies, .. } = &spool.outgoing;
        let entrance = || {
            let agent = self.clone();
            SendOnly::new(log.clone(), move |to, messages| agent.accept(to, messages))
        };
        let (mut front, mut guarantee) = (entrance(), Guarantee::Unspecified);
        match far {
            Far::Broker(broker) => {
                let can = broker.provider.capabilities();
                front.capabilities.priorities = can.priorities;
                front.capabilities.delays = can.delays;
                guarantee =
                    if can.deduplicates { Guarantee::Deduplicated } else { Guarantee::AtLeastOnce };
            }
            Far::Peer { .. } => {
                let (agent, mut shown) = (self.clone(), entrance());
                shown.health = Box::new(move || agent.health());
                to.provider = Arc::new(shown);
            }
        }
        let outbox = Connection::new(&self.name, Arc::new(front));
        to.outbox = Some(Arc::new(Connection { bodies: Some(bodies.clone()), ..outbox }));
        {
            let status = &mut self.desk.lock().status;
            status.sending = true;
            status.set_guarantee(guarantee);
            status.error_queue = dead_letter::queue_of_agent(&self.name).to_string();
            status.error_connection.clone_from(&self.site.local.name);
        }
        // Counting reads the whole backlog, which only a quota is worth waiting for.
        let settings = self.settings();
        if settings.bytes.maximum.or(settings.messages.maximum).is_some() {
            self.count(spool).await?;
        }
        Ok(())
    }

    /// Where its backlog is kept, if it sends.
    pub fn directory(&self) -> Option<&Path> {
        self.spool.get().map(|spool| Path::new(&spool.outgoing.directory))
    }

    /// Forwards until `stop`, if this agent sends.
    pub async fn run(self: Arc<Self>, stop: CancellationToken) {
        if let Some(spool) = self.spool.get() {
            forwarder::run(&self, spool, &stop).await;
        }
    }

    /// Refuses an upload as soon as it is known not to fit, rather than at its end.
    pub fn guard_upload<S: Stream<Item = Result<Frame>> + Unpin>(
        self: &Arc<Self>,
        open: &Open,
        frames: S,
    ) -> Result<impl Stream<Item = Result<Frame>> + Unpin + use<S>> {
        let sends = self.spool.get().is_some();
        if sends && open.live {
            let message = "a forwarded message leaves only when it is whole; turn this off";
            return Err(Reason::Unsupported.because(message).at("open.live"));
        }
        let headers = open.message.clone().filter(|_| sends).unwrap_or_default();
        let to = Destination::parse_field(&open.destination).map_err(|error| error.at("open"))?;
        let (agent, mut end) = (self.clone(), 0);
        let check = move |body: u64| {
            let Some(spool) = agent.spool.get() else { return Ok(()) };
            spool.check_fit(&to, &headers, body)?;
            agent.check(&agent.desk.lock(), &[parcel::size(&headers).saturating_add(body)])
        };
        check(0)?;
        Ok(frames.map(move |frame| {
            if let Ok(Frame::Chunk(chunk)) = &frame {
                end = chunk.offset.unwrap_or(end).saturating_add(chunk.data.len() as u64);
                check(end)?;
            }
            frame
        }))
    }

    fn check(&self, desk: &Desk, sizes: &[u64]) -> Result<()> {
        if desk.record.pauses(AgentActivity::Incoming) {
            return Err(paused(&self.name, "incoming"));
        }
        desk.books.check(&desk.settings, sizes)
    }

    fn accept(self: &Arc<Self>, to: &Destination, messages: Vec<Message>) -> Confirmation {
        let (agent, stored) = (self.clone(), self.store(to, messages));
        // A task, since the books must learn of a failure whether or not the caller waits.
        let task = tokio::spawn(async move {
            let (confirmation, sizes, quota_generation) = stored?;
            confirmation.await.inspect_err(|_| {
                let receipts = sizes.iter().map(|&size| Receipt { tag: 0, size, quota_generation });
                agent.with_books(|desk| receipts.for_each(|gone| desk.books.handle_gone(gone)));
            })
        });
        task.map(|result| result.unwrap_or_else(|_| Err(Error::shutting_down()))).boxed()
    }

    fn store(
        &self,
        to: &Destination,
        mut messages: Vec<Message>,
    ) -> Result<(Confirmation, Vec<u64>, u64)> {
        let spool = self.spool.get().ok_or_else(Error::shutting_down)?;
        messages.iter().try_for_each(|m| spool.check_fit(to, m, parcel::body_size(m)))?;
        let sizes: Vec<_> = messages.iter().map(parcel::size).collect();
        self.with_books(|desk| {
            self.check(desk, &sizes)?;
            let (now, quota_generation) = (time::now_millis(), desk.books.generation());
            let mut label = Label {
                destination: to.to_string(),
                epoch: spool.epoch,
                stored_millis: now,
                deadline_millis: desk.settings.time_to_live.map(|ttl| now + ttl.as_millis() as i64),
                quota_generation,
                ..Label::default()
            };
            for (message, &size) in messages.iter_mut().zip(&sizes) {
                desk.sequence += 1;
                label.sequence = desk.sequence;
                label.attach(message);
                desk.books.handle_stored(Receipt { tag: 0, size, quota_generation });
            }
            // Under the lock, so that the log's order is that of the sequences.
            Ok((spool.outgoing.log.send(&outbox(), messages), sizes, quota_generation))
        })
    }

    /// Enters what earlier starts left into the books, once.
    pub(super) async fn count(&self, spool: &Spool) -> Result<()> {
        let counting = async || {
            let (mut found, mut next) = (Books::default(), Some(String::new()));
            found.begin_generation(self.desk.lock().books.generation());
            while let Some(token) = next.take() {
                let credit = Credit { count: 10_000, bytes: 2 << 20 };
                let page = spool.outgoing.log.browse(&backlog(), &token, credit).await?;
                next = page.next;
                for mut shown in page.messages {
                    let Label { epoch, quota_generation, .. } = Label::detach(&mut shown.message);
                    if epoch == spool.epoch {
                        next = None;
                        break;
                    }
                    let size = parcel::size(&shown.message);
                    found.handle_stored(Receipt { tag: 0, size, quota_generation });
                }
            }
            self.with_books(|desk| desk.books.absorb(&found));
            Ok(())
        };
        spool.counted.get_or_try_init(counting).await.copied()
    }

    fn health(&self) -> Result<()> {
        let status = &self.desk.lock().status;
        match status.next_retry_time {
            Some(_) => Err(Reason::BrokerUnavailable.because(&status.last_error)),
            None => Ok(()),
        }
    }
}

impl Spool {
    /// What the far broker could never take is refused while its sender still listens.
    fn check_fit(&self, to: &Destination, message: &Message, body: u64) -> Result<()> {
        match &self.outgoing.far {
            Far::Broker(broker) => producer::check_size(broker, to, message, body),
            Far::Peer { .. } => Ok(()),
        }
    }

    pub async fn describe(&self, status: &mut AgentStatus) -> Result<()> {
        let log = &*self.outgoing.log;
        status.paging_directory.clone_from(&self.outgoing.directory);
        status.depth = backlog_of(log).await?;
        let oldest = log.browse(&backlog(), "", Credit::ONE).await?.messages.pop();
        status.oldest_age = oldest.and_then(|mut oldest| {
            let age = time::now_millis() - Label::detach(&mut oldest.message).stored_millis;
            Duration::from_millis(age.max(0) as u64).try_into().ok()
        });
        Ok(())
    }
}
