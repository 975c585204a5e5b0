//! A running trigger, as the rest of the server sees it.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{engine::Feed, plan::Plan, record::Record, service::Services};
use crate::{
    definition,
    error::{Error, Result, clip, headline},
    message::{dead_letter, time},
    proto::{self, ReceiverState, TriggerCounters, TriggerStatus},
    receiver::{Lender, stream::Loan},
    state::{Kind, Revision, Shared, State},
};

pub struct Handle {
    pub lender: Lender,
    pub services: Arc<Services>,
    /// Has its record, history and joins.
    pub state: Arc<dyn State>,
    /// The same store, if replicas share the trigger.
    pub shared: Option<Arc<dyn Shared>>,
    pub view: Mutex<View>,
    pub commands: mpsc::UnboundedSender<Command>,
    /// Wakes the engine. Its receivers share it.
    pub wake: Arc<Notify>,
    /// Tells the engine to finish what runs, give back the rest and end.
    pub draining: CancellationToken,
    pub ended: CancellationToken,
}

/// What the engine shows of itself.
pub struct View {
    pub record: Record,
    pub plan: Arc<Plan>,
    pub feeds: Vec<Arc<Feed>>,
    pub counters: TriggerCounters,
    /// Those of expired joins, and of receivers that have ended.
    pub other_dead_letters: u64,
    pub running: usize,
    pub pending: usize,
    /// Why a rule's destination is not taking its messages.
    pub outage: Option<String>,
    pub last_error: Option<(String, i64)>,
}

pub type Edit = Box<dyn FnOnce(&mut Record) -> Result<()> + Send>;

pub enum Command {
    /// Stores what the edit makes of the record, and follows it with the plan, if one is given.
    Change(Edit, Option<Arc<Plan>>, oneshot::Sender<Result<()>>),
    /// Follows a shared record that has been stored.
    Follow(Box<Record>, Revision, Arc<Plan>, oneshot::Sender<Result<()>>),
    /// Removes the record, unless it is shared, and drains.
    Delete(oneshot::Sender<Result<()>>),
    /// Lends the delivery with this number for reading.
    Lend(u64, oneshot::Sender<Result<Loan>>),
    /// Restarts the handler timeout of the delivery with this number.
    Extend(u64, Option<Duration>, oneshot::Sender<Result<()>>),
    /// Asks which service has the delivery with this number.
    Service(u64, oneshot::Sender<Result<Arc<str>>>),
    /// The service has read more of the delivery with this number.
    Reading(u64),
}

impl Handle {
    /// Sends a command and waits for its answer. The command runs even if this is cancelled.
    pub async fn command<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<Result<T>>) -> Command,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.commands.send(command(reply));
        answer.await.unwrap_or_else(|_| Err(Error::shutting_down()))
    }

    /// Stores and applies a change, and gives new receivers the time to subscribe.
    pub async fn change(
        &self,
        plan: Option<Arc<Plan>>,
        edit: impl Fn(&mut Record) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        if let Some(store) = &self.shared {
            let name = self.plan().name.clone();
            let amend = |record: Option<Record>| {
                let mut record = record.ok_or_else(|| definition::unknown("trigger", &name))?;
                edit(&mut record).map(|()| Some(record))
            };
            definition::amend(&**store, Kind::Trigger, &name, amend).await?;
        } else {
            self.command(|reply| Command::Change(Box::new(edit), plan, reply)).await?;
        }
        self.await_receivers().await;
        Ok(())
    }

    pub async fn await_receivers(&self) {
        let feeds = self.view.lock().feeds.clone();
        futures_util::future::join_all(
            feeds.iter().map(|feed| feed.receiver.await_first_attempt()),
        )
        .await;
    }

    pub fn plan(&self) -> Arc<Plan> {
        self.view.lock().plan.clone()
    }

    pub fn definition(&self) -> proto::Trigger {
        self.view.lock().record.trigger.clone()
    }

    pub fn note_error(&self, error: &str) {
        let error = clip(error, dead_letter::MAX_ERROR_BYTES).to_owned();
        self.view.lock().last_error = Some((error, time::now_millis()));
        self.services.changes.send_replace(());
    }

    /// Its definition with its status.
    pub fn describe(&self) -> proto::Trigger {
        let view = self.view.lock();
        let statuses: Vec<_> = view.feeds.iter().map(|feed| feed.receiver.status()).collect();
        let mut counters = view.counters;
        counters.dead_lettered += view.other_dead_letters;
        counters.dead_lettered += statuses.iter().map(|status| status.dead_lettered).sum::<u64>();
        let disconnected = || {
            let status = statuses.iter().find(|status| !status.cause.is_empty())?;
            let (destination, cause) = (&status.destination, &status.cause);
            Some(match status.state() {
                ReceiverState::Retrying => format!("cannot receive from {destination}: {cause}"),
                _ => format!("not receiving from {destination}: {cause}"),
            })
        };
        let unserved = || {
            let resolver = view.plan.detection.iter().flat_map(|detection| &detection.resolver);
            let service =
                view.plan.services().chain(resolver).find(|s| !self.services.is_served(s))?;
            Some(format!("nobody serves the service {service}"))
        };
        let stateless = || {
            let store = self
                .shared
                .as_ref()
                .filter(|_| view.plan.is_serial() || view.plan.keeps_state())?;
            store.standing().borrow().trouble.as_ref().map(ToString::to_string)
        };
        let (last_error, last_error_time) = view.last_error.clone().unzip();
        let status = TriggerStatus {
            state: view.record.state().into(),
            cause: view
                .record
                .cause()
                .or_else(stateless)
                .or_else(disconnected)
                .or_else(|| view.outage.clone())
                .or_else(unserved)
                .unwrap_or_default(),
            running: view.running as u32,
            pending: view.pending as u32,
            throttled_concurrency: self.services.throttled(view.plan.concurrency) as u32,
            counters: Some(counters),
            last_error: headline(&last_error.unwrap_or_default()).to_owned(),
            last_error_time: last_error_time.map(time::timestamp),
            dead_letter_queue: dead_letter::queue_of_trigger(&view.plan.name).to_string(),
            // The replay queue's receiver comes last, and is not one of the sources.
            receivers: statuses.into_iter().take(view.plan.sources.len()).collect(),
        };
        proto::Trigger { status: Some(status), ..view.record.trigger.clone() }
    }
}
