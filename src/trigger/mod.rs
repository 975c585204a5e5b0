//! Triggers: stored rules that run a service for each message of their sources.

mod backlog;
mod census;
mod dead_letters;
pub mod declared;
mod engine;
mod handle;
mod history;
mod join;
mod plan;
mod record;
mod retry;
mod rights;
mod schedule;
pub mod service;
mod sharing;
mod target;
#[cfg(test)]
mod tests;
mod turns;
mod watch;

use std::{collections::BTreeMap, ops::Bound, sync::Arc, time::Duration};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use prost::Message as _;
use rustc_hash::FxHashMap;
use tokio_util::sync::CancellationToken;

use self::{
    handle::{Command, Handle},
    plan::Plan,
    record::Record,
    service::Services,
};
pub use self::{
    record::Order,
    rights::{check_author, check_sources},
};
use crate::{
    access::{Caller, Right, Thing},
    context::Context,
    definition::{self, Unfit, check_etag, new_etag},
    durables::Taker,
    error::{Error, Reason, Result, quote},
    proto::{self, Throttle},
    receiver::{AckId, Lender, stale, stream::Loan},
    state::{Kind, Revision, State},
};

const MAX_TRIGGERS: usize = 20_000;
const THROTTLE_SETTING: &str = "throttle";

/// All triggers. The methods that change them are not cancel-safe.
pub struct Triggers {
    context: Context,
    services: Arc<Services>,
    directory: RwLock<Directory>,
    throttle: Mutex<Throttle>,
    /// Lets one change of the definitions run at a time.
    changing: tokio::sync::Mutex<()>,
    abort: CancellationToken,
}

#[derive(Default)]
struct Directory {
    by_name: BTreeMap<String, Arc<Handle>>,
    /// Also has deleted triggers whose invocations are still running.
    by_lender: FxHashMap<Lender, Arc<Handle>>,
    unfit: BTreeMap<String, Unfit<Record>>,
    draining: bool,
}

/// How a change is made.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    pub validate_only: bool,
    /// Go ahead although messages are discarded.
    pub force: bool,
}

impl Triggers {
    /// Starts the triggers that this server has stored for itself.
    pub async fn load(context: Context, services: Arc<Services>) -> Result<Arc<Self>> {
        let state = &*context.state;
        let records = definition::load::<Record>(state, Kind::Trigger).await?;
        let throttle =
            definition::get(state, Kind::Setting, THROTTLE_SETTING).await?.unwrap_or_default();
        services.throttle(throttle);
        let triggers = Arc::new(Self {
            context,
            services,
            directory: RwLock::default(),
            throttle: Mutex::new(throttle),
            changing: Default::default(),
            abort: CancellationToken::new(),
        });
        let plan = |record: &Record| {
            let unusable = |error| definition::unusable("trigger", &record.trigger.name, &error);
            let plan = triggers.plan(&record.trigger).map_err(unusable)?;
            if triggers.context.shared_for(&plan.connection).is_some() {
                tracing::warn!(trigger = %plan.name, "it is this server's own; create it anew to share it");
            }
            plan.check_rivals().map_err(unusable).map(|()| plan)
        };
        let plans = records.iter().map(plan).collect::<Result<Vec<_>>>()?;
        for (mut record, plan) in records.into_iter().zip(plans) {
            record.handle_restart();
            triggers.start(record, plan, None);
        }
        join_all(triggers.all().iter().map(|handle| handle.await_receivers())).await;
        Ok(triggers)
    }

    pub fn services(&self) -> &Arc<Services> {
        &self.services
    }

    /// A trigger's settings, as the start of another's.
    pub fn template(&self, name: &str) -> Result<proto::Trigger> {
        let mut trigger = self.handle(name)?.definition();
        // Two triggers on one subscription would share its messages.
        trigger.sources.iter_mut().for_each(|source| source.durable_subscription.clear());
        Ok(proto::Trigger { name: String::new(), ..trigger })
    }

    pub async fn create(
        &self,
        caller: &Caller,
        trigger: proto::Trigger,
        disabled: bool,
        validate_only: bool,
    ) -> Result<proto::Trigger> {
        let trigger = stamped(trigger);
        let plan = self.plan(&trigger)?;
        let shared = self.context.shared_for(&plan.connection);
        if shared.is_none() {
            plan.check_rivals()?;
        }
        self.context.catch_up().await;
        let changing = self.changing.lock().await;
        self.check_selectors(&plan)?;
        self.directory.read().check_room(&trigger.name)?;
        // What was replayed for an earlier trigger of this name goes to a service of the caller's.
        let may_take = caller.check(Right::Receive, Thing::Trigger(&trigger.name));
        let replays = (!validate_only || may_take.is_err()) && backlog::has_replays(&plan).await;
        if replays {
            may_take.map_err(|error| error.at("name"))?;
        }
        if validate_only {
            return Ok(trigger);
        }
        let state: &dyn State = shared.map_or(&*self.context.state, |store| &**store);
        // A deleted trigger of this name may have left these.
        let stale_joins = backlog::has_open_joins(state, &trigger.name).await?;
        if disabled {
            backlog::declare_subscriptions(&plan).await?;
        }
        let record = Record { trigger, disabled, stale_joins, replays, ..Default::default() };
        let handle = if let Some(store) = shared {
            sharing::declare_early(&plan).await;
            let create = |old: Option<Record>| match old {
                Some(_) => Err(exists(&plan.name)),
                None => Ok(Some(record.clone())),
            };
            definition::amend(&**store, Kind::Trigger, &plan.name, create).await?;
            // Another replica may have deleted it already.
            let Ok(handle) = self.handle(&plan.name) else { return Ok(record.trigger) };
            handle
        } else {
            definition::store(state, Kind::Trigger, &plan.name, Some(record.encode_to_vec()))
                .await?;
            self.start(record, plan, None)
        };
        drop(changing);
        handle.await_receivers().await;
        Ok(handle.describe())
    }

    pub fn get(&self, name: &str) -> Result<proto::Trigger> {
        let unfit =
            |error| self.directory.read().unfit.get(name).map(|u| u.describe()).ok_or(error);
        self.handle(name).map(|handle| handle.describe()).or_else(unfit)
    }

    /// Up to `limit` triggers that `caller` may see, whose names sort after `after`; of `package`,
    /// unless it is empty.
    pub fn list(
        &self,
        caller: &Caller,
        package: &str,
        after: &str,
        limit: usize,
    ) -> Vec<proto::Trigger> {
        let directory = self.directory.read();
        let following =
            directory.by_name.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let listed = |handle: &&Arc<Handle>| {
            package.is_empty() || handle.view.lock().record.trigger.package == package
        };
        let is_visible = |name: &str| caller.may(Right::Read, Thing::Trigger(name));
        let following = following.filter(|(name, _)| is_visible(name));
        let running = following.map(|(_, handle)| handle).filter(listed).take(limit);
        let unfit = directory.unfit.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let unfit = unfit.filter(|(name, _)| is_visible(name)).map(|(_, unfit)| unfit.describe());
        let unfit = unfit.filter(|trigger| package.is_empty() || trigger.package == package);
        let running = running.map(|handle| handle.describe()).collect();
        definition::first_of(running, unfit.take(limit).collect(), limit, |trigger| &trigger.name)
    }

    /// Replaces a trigger's definition with what `change` makes of it.
    pub async fn update(
        &self,
        name: &str,
        etag: &str,
        change: impl FnOnce(&proto::Trigger) -> Result<proto::Trigger>,
        manner: Manner,
    ) -> Result<proto::Trigger> {
        let _changing = self.changing.lock().await;
        self.context.catch_up().await;
        let handle = self.handle(name).map_err(|error| error.at("name"))?;
        let (old, old_plan) = (handle.definition(), handle.plan());
        check_etag(etag, &old.etag)?;
        let trigger = stamped(proto::Trigger { name: old.name.clone(), ..change(&old)? });
        let plan = self.plan(&trigger)?;
        self.check_same_home(&old_plan, &plan)?;
        if handle.shared.is_none() {
            plan.check_rivals()?;
        }
        self.check_selectors(&plan)?;
        if !manner.force {
            self.check_nothing_is_lost(&handle, &plan).await?;
        }
        if manner.validate_only {
            return Ok(trigger);
        }
        if handle.view.lock().record.disabled {
            backlog::declare_subscriptions(&plan).await?;
        } else if handle.shared.is_some() && old.sources != trigger.sources {
            sharing::declare_early(&plan).await;
        }
        let reshaped = backlog::reshapes(&old_plan, &plan);
        let edit = move |record: &mut Record| {
            check_etag(&old.etag, &record.trigger.etag)?;
            record.trigger = trigger.clone();
            record.stale_joins |= reshaped;
            Ok(())
        };
        handle.change(Some(plan.clone()), edit).await?;
        self.note_subscriptions(&plan);
        for spec in self.abandoned(&old_plan, &plan) {
            old_plan.connection.discard(spec).await?;
        }
        Ok(handle.describe())
    }

    pub async fn order(&self, name: &str, order: Order) -> Result<proto::Trigger> {
        self.context.catch_up().await;
        let handle = self.handle(name)?;
        handle.change(None, move |record| record.obey(order)).await?;
        Ok(handle.describe())
    }

    pub async fn delete(&self, name: &str, etag: &str, discard_backlog: bool) -> Result<()> {
        let _changing = self.changing.lock().await;
        self.context.catch_up().await;
        let is_unfit = !discard_backlog && self.directory.read().unfit.contains_key(name);
        let handle = match (self.handle(name), &self.context.shared) {
            (Err(_), Some(store)) if is_unfit => {
                return Self::delete_shared(&**store, name, etag).await;
            }
            (found, _) => found.map_err(|error| error.at("name"))?,
        };
        check_etag(etag, &handle.definition().etag)?;
        let (taker, plan) = (Taker::trigger(name), handle.plan());
        for source in plan.sources.iter().filter(|_| discard_backlog) {
            self.context.durables.check_sole(&taker, &plan.connection, &source.subscription)?;
        }
        match &handle.shared {
            Some(store) => Self::delete_shared(&**store, name, etag).await?,
            None => self.remove(&handle).await?,
        }
        if discard_backlog {
            self.discard_backlog(&plan, &*handle.state).await?;
        }
        Ok(())
    }

    async fn remove(&self, handle: &Handle) -> Result<()> {
        let name = handle.plan().name.clone();
        handle.command(Command::Delete).await?;
        self.context.durables.forget(&Taker::trigger(&name));
        self.directory.write().by_name.remove(&*name);
        self.services.changes.send_replace(());
        // What is running may take long, but the rest ends at once.
        let _ = tokio::time::timeout(Duration::from_millis(100), handle.ended.cancelled()).await;
        Ok(())
    }

    pub fn throttle(&self) -> Throttle {
        *self.throttle.lock()
    }

    pub async fn update_throttle(
        &self,
        change: impl FnOnce(&Throttle) -> Result<Throttle>,
    ) -> Result<Throttle> {
        let _changing = self.changing.lock().await;
        self.context.catch_up().await;
        let old = self.throttle();
        let throttle = change(&old)?;
        if throttle.max_total_concurrency == Some(0) {
            let message = "give at least 1, or leave it unset for no cap";
            return Err(Error::invalid("max_total_concurrency", message));
        }
        if throttle.concurrency_percent.is_some_and(|percent| !(1..=100).contains(&percent)) {
            return Err(Error::invalid("concurrency_percent", "give 1 to 100"));
        }
        if let Some(store) = &self.context.shared {
            let raced = "another replica has just changed the throttle; repeat the change";
            let replace = |stored: Option<Throttle>| match stored.unwrap_or(old) == old {
                true => Ok(Some(throttle)),
                false => Err(Reason::EtagMismatch.because(raced)),
            };
            definition::amend(&**store, Kind::Setting, THROTTLE_SETTING, replace).await?;
            return Ok(throttle);
        }
        let value = Some(throttle.encode_to_vec());
        definition::store(&*self.context.state, Kind::Setting, THROTTLE_SETTING, value).await?;
        self.apply_throttle(throttle);
        Ok(throttle)
    }

    fn apply_throttle(&self, throttle: Throttle) {
        *self.throttle.lock() = throttle;
        self.services.throttle(throttle);
        self.all().iter().for_each(|handle| handle.wake.notify_one());
    }

    /// Lends a running invocation's delivery for reading.
    pub async fn lend(&self, id: AckId) -> Result<Loan> {
        self.lender_of(id)?.command(|reply| Command::Lend(id.number, reply)).await
    }

    /// Restarts the handler timeout of a delivery's invocation.
    pub async fn extend(&self, id: AckId, lease: Option<Duration>) -> Result<()> {
        self.lender_of(id)?.command(|reply| Command::Extend(id.number, lease, reply)).await
    }

    /// Starts nothing new, and waits until what is running has finished. Cancel-safe.
    pub async fn drain(&self) {
        let handles: Vec<_> = {
            let mut directory = self.directory.write();
            directory.draining = true;
            directory.by_lender.values().cloned().collect()
        };
        self.services.changes.send_replace(());
        handles.iter().for_each(|handle| handle.draining.cancel());
        join_all(handles.iter().map(|handle| handle.ended.cancelled())).await;
    }

    /// Ends all triggers at once. Unfinished messages go back to their brokers.
    pub fn close(&self) {
        self.abort.cancel();
    }

    fn plan(&self, trigger: &proto::Trigger) -> Result<Arc<Plan>> {
        let plan = Plan::new(trigger, &self.context.connections)?;
        plan.check_access(&self.services)?;
        Ok(Arc::new(plan))
    }

    fn start(&self, record: Record, plan: Arc<Plan>, revision: Option<Revision>) -> Arc<Handle> {
        let name = plan.name.to_string();
        self.note_subscriptions(&plan);
        let handle = engine::start(
            &self.context,
            &self.services,
            record,
            plan,
            revision,
            self.abort.clone(),
        );
        let mut directory = self.directory.write();
        if directory.by_lender.len() > 2 * directory.by_name.len() {
            directory.by_lender.retain(|_, handle| !handle.ended.is_cancelled());
        }
        // Two of one name, a shared one and this server's own, can be created at the same moment.
        if let Some(displaced) = directory.by_name.insert(name, handle.clone()) {
            displaced.draining.cancel();
        }
        directory.by_lender.insert(handle.lender, handle.clone());
        self.services.changes.send_replace(());
        handle
    }

    fn handle(&self, name: &str) -> Result<Arc<Handle>> {
        let directory = self.directory.read();
        directory.by_name.get(name).cloned().ok_or_else(|| match directory.unfit.get(name) {
            Some(unfit) => unfit.cause.clone(),
            None => self.context.unknown("trigger", name),
        })
    }

    fn lender_of(&self, id: AckId) -> Result<Arc<Handle>> {
        let found = self.directory.read().by_lender.get(&id.lender).cloned();
        found.filter(|handle| !handle.ended.is_cancelled()).ok_or_else(stale)
    }

    fn all(&self) -> Vec<Arc<Handle>> {
        self.directory.read().by_name.values().cloned().collect()
    }
}

impl Directory {
    fn check_room(&self, name: &str) -> Result<()> {
        if self.draining {
            Err(Error::shutting_down())
        } else if self.by_name.contains_key(name) || self.unfit.contains_key(name) {
            Err(exists(name))
        } else if self.by_name.len() >= MAX_TRIGGERS {
            Err(Reason::TooMany.because(format!("there are {MAX_TRIGGERS} triggers; delete some")))
        } else {
            Ok(())
        }
    }
}

fn exists(name: &str) -> Error {
    let message = format!("the trigger {} exists; update or delete it", quote(name));
    Reason::AlreadyExists.because(message).at("name")
}

/// Drops what is output only, and gives the definition a new etag.
fn stamped(trigger: proto::Trigger) -> proto::Trigger {
    proto::Trigger { etag: new_etag(), status: None, ..trigger }
}
