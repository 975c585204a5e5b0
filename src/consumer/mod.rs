//! Consumers: clients take messages on request and settle them.

pub mod declared;
mod instance;
mod ledger;
mod listen;
mod request;
mod rights;
mod settle;
mod sharing;
mod spec;
mod stream;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::RwLock;
use prost::Message as _;
use rustc_hash::FxHashMap;
use tokio_util::sync::CancellationToken;

pub use self::{instance::Consumer, rights::check_maker, settle::Act};
use self::{instance::MAX_IN_FLIGHT, spec::Spec};
use crate::{
    access::{Caller, Right},
    context::Context,
    definition::{self, Unfit, check_etag, new_etag},
    durables::Taker,
    error::{Error, Reason, Result, quote},
    message::{Destination, check_name, random_token},
    proto,
    receiver::Lender,
    state::Kind,
};

const MAX_CONSUMERS: usize = 10_000;
const SETTLED_POLL: Duration = Duration::from_millis(20);

/// All consumers.
pub struct Consumers {
    context: Context,
    directory: RwLock<Directory>,
    /// Lets one change of the stored consumers run at a time.
    changing: tokio::sync::Mutex<()>,
    stopped: CancellationToken,
}

#[derive(Default)]
struct Directory {
    by_name: BTreeMap<String, Arc<Consumer>>,
    by_lender: FxHashMap<Lender, Arc<Consumer>>,
    /// The names of those that replicas share.
    shared: BTreeSet<String>,
    unfit: BTreeMap<String, Unfit<proto::Consumer>>,
    draining: bool,
    /// The counters of the unnamed consumers that have ended.
    ended: proto::ReceiverStatus,
}

impl Consumers {
    /// Starts the consumers that this server has stored for itself.
    pub async fn load(context: Context) -> Result<Arc<Self>> {
        let stored = definition::load::<proto::Consumer>(&*context.state, Kind::Consumer).await?;
        let consumers = Arc::new(Self {
            context,
            directory: RwLock::default(),
            changing: Default::default(),
            stopped: CancellationToken::new(),
        });
        for definition in stored {
            let spec = Spec::new(&definition, &consumers.context.connections)
                .map_err(|error| definition::unusable("consumer", &definition.name, &error))?;
            consumers.start(definition, spec, None)?;
        }
        join_all(consumers.all().iter().map(|consumer| consumer.receiver.await_first_attempt()))
            .await;
        Ok(consumers)
    }

    /// Not cancel-safe, like the other changes.
    pub async fn create(
        self: &Arc<Self>,
        mut definition: proto::Consumer,
        validate_only: bool,
    ) -> Result<proto::Consumer> {
        let spec = Spec::new(&definition, &self.context.connections)?;
        stamp(&mut definition);
        let stored_or_shared = !definition.name.is_empty() || spec.subscription.durable.is_some();
        let changing = if stored_or_shared { Some(self.changing.lock().await) } else { None };
        let taker = Taker::consumer(&definition.name);
        self.context.durables.check_selector(&taker, &spec.connection, &spec.subscription)?;
        let consumer = if definition.name.is_empty() {
            if validate_only {
                return Ok(definition);
            }
            self.start_unnamed(definition, CancellationToken::new())?
        } else {
            check_name(&definition.name).map_err(|error| error.at("name"))?;
            self.context.catch_up().await;
            if self.get(&definition.name).is_ok()
                || self.directory.read().unfit.contains_key(&definition.name)
            {
                return Err(exists(&definition.name));
            }
            self.directory.read().check_room(&spec)?;
            if validate_only {
                return Ok(definition);
            }
            if let Some(store) = self.context.shared_for(&spec.connection) {
                let create = |old: Option<proto::Consumer>| match old {
                    Some(_) => Err(exists(&definition.name)),
                    None => Ok(Some(definition.clone())),
                };
                definition::amend(&**store, Kind::Consumer, &definition.name, create).await?;
                // Another replica may have deleted it already.
                let Ok(consumer) = self.get(&definition.name) else { return Ok(definition) };
                consumer
            } else {
                self.store(&definition.name, Some(&definition)).await?;
                self.start(definition, spec, None)?
            }
        };
        drop(changing);
        consumer.receiver.await_first_attempt().await;
        Ok(consumer.describe())
    }

    pub fn get(&self, name: &str) -> Result<Arc<Consumer>> {
        let directory = self.directory.read();
        directory.by_name.get(name).cloned().ok_or_else(|| match directory.unfit.get(name) {
            Some(unfit) => unfit.cause.clone(),
            None => self.context.unknown("consumer", name),
        })
    }

    /// The consumer that a request's `consumer` field names, if `caller` may take from it.
    pub fn for_taker(&self, caller: &Caller, name: &str) -> Result<Arc<Consumer>> {
        let found = self.get(name).and_then(|found| found.check_taker(caller).map(|()| found));
        found.map_err(|error| error.at("consumer"))
    }

    /// Up to `limit` consumers that `caller` may see, whose names sort after `after`.
    pub fn list(&self, caller: &Caller, after: &str, limit: usize) -> Vec<proto::Consumer> {
        let directory = self.directory.read();
        let following =
            directory.by_name.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let visible = following.filter(|(_, consumer)| consumer.is_visible_to(caller));
        let running = visible.take(limit).map(|(_, consumer)| consumer.describe()).collect();
        let unfit = directory.unfit.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let unfit = unfit.filter_map(|(_, unfit)| unfit.describe(caller, Right::Read));
        definition::first_of(running, unfit.take(limit).collect(), limit, |consumer| &consumer.name)
    }

    /// Each consumer with its status, and the counters of the unnamed ones that have ended.
    pub fn census(&self) -> (Vec<(Arc<Consumer>, proto::ReceiverStatus)>, proto::ReceiverStatus) {
        let directory = self.directory.read();
        let all = directory.by_name.values().map(|each| (each.clone(), each.receiver.status()));
        (all.collect(), directory.ended.clone())
    }

    /// Replaces a consumer's definition with what `change` makes of it.
    pub async fn update(
        &self,
        name: &str,
        etag: &str,
        change: impl FnOnce(&proto::Consumer) -> Result<proto::Consumer>,
        validate_only: bool,
    ) -> Result<proto::Consumer> {
        let _changing = self.changing.lock().await;
        let consumer = self.get(name)?;
        let old = consumer.definition();
        check_etag(etag, &old.etag)?;
        let mut definition = proto::Consumer { name: old.name.clone(), ..change(&old)? };
        stamp(&mut definition);
        let spec = Spec::new(&definition, &self.context.connections)?;
        Spec::new(&old, &self.context.connections)?.check_same_source(&spec)?;
        if validate_only {
            return Ok(definition);
        }
        if let Some(store) = self.store_of(name) {
            sharing::replace(&**store, name, &old.etag, Some(&definition)).await?;
            return Ok(consumer.describe());
        }
        if consumer.named {
            self.store(name, Some(&definition)).await?;
        }
        consumer.redefine(definition, &spec);
        Ok(consumer.describe())
    }

    pub async fn delete(&self, name: &str, discard_backlog: bool) -> Result<()> {
        let find = || self.get(name).map_err(|error| error.at("name"));
        let exclusive = find()?.named || discard_backlog;
        let _changing = if exclusive { Some(self.changing.lock().await) } else { None };
        let consumer = find()?;
        let options = consumer.receiver.options();
        if discard_backlog {
            let taker = Taker::consumer(name);
            self.context.durables.check_sole(&taker, &options.connection, &options.subscription)?;
        }
        if let Some(store) = self.store_of(name) {
            sharing::replace(&**store, name, &consumer.definition().etag, None).await?;
        } else {
            if consumer.named {
                self.store(name, None).await?;
            }
            self.remove(&consumer).await;
        }
        if discard_backlog {
            options.connection.discard(&options.subscription).await?;
        }
        Ok(())
    }

    /// Returns to the broker what consumers of `destination` have only prefetched.
    pub fn give_back(&self, destination: &Destination) {
        let all = self.all();
        let concerned = all.iter().filter(|consumer| consumer.destination() == destination);
        concerned.for_each(|consumer| consumer.receiver.give_back());
    }

    /// Stops lending, and waits until clients have settled what they hold. Cancel-safe.
    pub async fn drain(&self) {
        self.directory.write().draining = true;
        let mut all = self.all();
        // An invocation that is finishing may still ask and wait for a reply.
        all.retain(|consumer| !consumer.destination().is_reply());
        all.iter().for_each(|consumer| consumer.stop_lending(false));
        while !all.iter().all(|consumer| consumer.is_settled()) {
            tokio::time::sleep(SETTLED_POLL).await;
        }
    }

    /// Gives everything back to the brokers.
    pub async fn close(&self) {
        self.stopped.cancel();
        join_all(self.all().iter().map(|consumer| consumer.close())).await;
    }

    fn all(&self) -> Vec<Arc<Consumer>> {
        self.directory.read().by_name.values().cloned().collect()
    }

    async fn store(&self, name: &str, definition: Option<&proto::Consumer>) -> Result<()> {
        let value = definition.map(|definition| definition.encode_to_vec());
        definition::store(&*self.context.state, Kind::Consumer, name, value).await
    }

    /// Starts a consumer that ends when it is idle, or `done` is cancelled.
    fn start_unnamed(
        self: &Arc<Self>,
        mut definition: proto::Consumer,
        done: CancellationToken,
    ) -> Result<Arc<Consumer>> {
        let spec = Spec::new(&definition, &self.context.connections)?;
        definition.name = format!("unnamed-{}", random_token());
        self.start(definition, spec, Some(done))
    }

    fn start(
        self: &Arc<Self>,
        definition: proto::Consumer,
        spec: Spec,
        done: Option<CancellationToken>,
    ) -> Result<Arc<Consumer>> {
        let mut directory = self.directory.write();
        directory.check_room(&spec)?;
        let taker = Taker::consumer(&definition.name);
        self.context.durables.note(taker, &spec.connection, [&spec.subscription]);
        let consumer = Arc::new(Consumer::start(&self.context, definition, spec, done.is_none()));
        directory.by_name.insert(consumer.name.clone(), consumer.clone());
        directory.by_lender.insert(consumer.lender, consumer.clone());
        let (consumers, kept, done) = (self.clone(), consumer.clone(), done.unwrap_or_default());
        self.context.tasks.spawn(async move {
            tokio::select! {
                () = kept.keep_house() => consumers.remove(&kept).await,
                () = done.cancelled() => consumers.remove(&kept).await,
                () = kept.receiver.closed() => {}
                () = consumers.stopped.cancelled() => {}
            }
        });
        Ok(consumer)
    }

    async fn remove(&self, consumer: &Consumer) {
        {
            let mut directory = self.directory.write();
            if directory.by_name.remove(&consumer.name).is_some() && !consumer.named {
                directory.ended.add_counters(&consumer.receiver.status());
            }
            directory.by_lender.remove(&consumer.lender);
        }
        self.context.durables.forget(&Taker::consumer(&consumer.name));
        consumer.stop_lending(true);
        consumer.close().await;
        consumer.vacancy.notify_waiters();
    }
}

impl Directory {
    fn check_room(&self, spec: &Spec) -> Result<()> {
        if self.draining && !spec.subscription.destination.is_reply() {
            Err(Error::shutting_down())
        } else if self.by_name.len() >= MAX_CONSUMERS {
            Err(Reason::TooMany.because(format!(
                "there are {MAX_CONSUMERS} consumers and open requests; reuse or delete some"
            )))
        } else {
            Ok(())
        }
    }
}

impl proto::ReceiverStatus {
    pub fn add_counters(&mut self, other: &Self) {
        self.delivered += other.delivered;
        self.acknowledged += other.acknowledged;
        self.dead_lettered += other.dead_lettered;
    }
}

fn exists(name: &str) -> Error {
    let message = format!("the consumer {} exists; use or delete it", quote(name));
    Reason::AlreadyExists.because(message).at("name")
}

/// Drops what is output only, and gives the definition a new etag.
fn stamp(definition: &mut proto::Consumer) {
    definition.etag = new_etag();
    definition.status = None;
    definition.dead_letter_queue.clear();
}

/// Checks the size of a batch of ack ids.
pub fn check_batch(ack_ids: &[String]) -> Result<()> {
    if ack_ids.len() > MAX_IN_FLIGHT {
        let message = format!("there are {}; give at most {MAX_IN_FLIGHT} at once", ack_ids.len());
        return Err(Reason::LimitExceeded.because(message).at("ack_ids"));
    }
    Ok(())
}
