//! What a trigger leaves with brokers and the state store, and what a change would do to it.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Triggers, dead_letters::replay_queue, handle::Handle, plan::Plan};
use crate::{
    durables::Taker,
    error::{Reason, Result},
    message::time,
    proto::OpenJoin,
    provider::{Backlog, SubscriptionSpec},
    state::{Change, State},
};

/// A shared store that is away would never answer.
const FORGETTING: Duration = Duration::from_secs(60);

impl Triggers {
    /// Up to `limit` open joins whose keys sort after `after`.
    pub async fn open_joins(
        &self,
        trigger: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<OpenJoin>> {
        let handle = self.handle(trigger).map_err(|error| error.at("trigger"))?;
        let (plan, joins) = (handle.plan(), handle.state.list_joins(trigger, after, limit).await?);
        let describe = |(key, join): (String, crate::state::OpenJoin)| {
            let destinations = |present: bool| {
                let origins = plan.sources.iter().map(|source| &source.origin);
                let chosen =
                    origins.filter(|origin| join.sources.contains(&origin.source) == present);
                chosen.map(|origin| origin.destination.to_string()).collect()
            };
            OpenJoin {
                key,
                open_time: Some(time::timestamp(join.opened)),
                expire_time: join.expires.map(time::timestamp),
                present: destinations(true),
                missing: if join.winner.is_some() { Vec::new() } else { destinations(false) },
            }
        };
        Ok(joins.into_iter().map(describe).collect())
    }

    pub(super) fn check_selectors(&self, plan: &Plan) -> Result<()> {
        let taker = Taker::trigger(&plan.name);
        plan.sources.iter().enumerate().try_for_each(|(index, source)| {
            let checked = self.context.durables.check_selector(
                &taker,
                &plan.connection,
                &source.subscription,
            );
            checked.map_err(|error| error.at(format!("sources[{index}]")))
        })
    }

    pub(super) fn note_subscriptions(&self, plan: &Plan) {
        let specs = plan.sources.iter().map(|source| &source.subscription);
        self.context.durables.note(Taker::trigger(&plan.name), &plan.connection, specs);
    }

    /// The topic subscriptions of `old` whose messages neither `new` nor anyone else would get.
    pub(super) fn abandoned<'a>(&self, old: &'a Plan, new: &Plan) -> Vec<&'a SubscriptionSpec> {
        let continued = |spec: &SubscriptionSpec| {
            let mut kept = new.sources.iter().map(|source| &source.subscription);
            old.connection.broker == new.connection.broker
                && kept.any(|kept| match spec.durable {
                    Some(_) => kept.destination == spec.destination && kept.durable == spec.durable,
                    None => kept == spec && Arc::ptr_eq(&old.connection, &new.connection),
                })
        };
        let taker = Taker::trigger(&old.name);
        let sole = |spec| self.context.durables.check_sole(&taker, &old.connection, spec).is_ok();
        let specs = old.sources.iter().map(|source| &source.subscription);
        specs.filter(|spec| spec.destination.is_topic() && !continued(spec) && sole(spec)).collect()
    }

    /// Refuses an update to `new` that would discard messages.
    pub(super) async fn check_nothing_is_lost(&self, handle: &Handle, new: &Plan) -> Result<()> {
        let old = handle.plan();
        let refuse = |field: &str, loss: String| {
            let message = format!("{loss}; let the trigger finish them, or set force");
            Err(Reason::BacklogWouldBeLost.because(message).at(field))
        };
        for spec in self.abandoned(&old, new) {
            let topic = &spec.destination;
            let waiting = match &spec.durable {
                Some(_) => old.connection.provider.backlog_depth(spec).await?.unwrap_or(0),
                None => {
                    let feeds = handle.view.lock().feeds.clone();
                    let own =
                        feeds.iter().filter(|feed| feed.receiver.options().subscription == *spec);
                    let statuses = own.map(|feed| feed.receiver.status());
                    statuses.map(|status| u64::from(status.waiting + status.in_flight)).sum()
                }
            };
            if waiting > 0 {
                return refuse(
                    "sources",
                    format!("this would discard {waiting} messages from {topic}"),
                );
            }
        }
        let holds_parts = old.join.as_ref().is_some_and(|join| join.needs_all);
        if holds_parts && reshapes(&old, new) && has_open_joins(&*handle.state, &old.name).await? {
            return refuse(
                "join",
                "this would turn the parts of open joins into dead letters".into(),
            );
        }
        Ok(())
    }

    /// Removes the subscriptions, replays, joins and history of a trigger that has ended.
    pub(super) async fn discard_backlog(&self, plan: &Plan, state: &dyn State) -> Result<()> {
        for source in &plan.sources {
            plan.connection.discard(&source.subscription).await?;
        }
        let forgetting = state.commit(&[Change::Forget { trigger: plan.name.clone() }]);
        let late = "the trigger is deleted, but its history and joins are not yet removed";
        timeout(FORGETTING, forgetting)
            .await
            .map_err(|_| Reason::OutcomeUnknown.because(late))??;
        plan.connection.purge(&replay_backlog(&plan.name)).await.map(drop)
    }
}

pub async fn has_open_joins(state: &dyn State, trigger: &str) -> Result<bool> {
    Ok(!state.list_joins(trigger, "", 1).await?.is_empty())
}

/// Whether dead letters wait for a trigger of this name, as far as its broker tells now.
pub async fn has_replays(plan: &Plan) -> bool {
    let depth = plan.connection.provider.depth(&replay_queue(&plan.name)).await;
    depth.is_ok_and(|depth| depth.is_some_and(|depth| depth.messages > 0))
}

pub fn replay_backlog(trigger: &str) -> Backlog {
    Backlog { destination: replay_queue(trigger), durable: None, selector: None }
}

/// Whether joins opened under `old` cannot complete under `new`.
pub fn reshapes(old: &Plan, new: &Plan) -> bool {
    old.join.as_ref().is_some_and(|old| new.join.as_ref().is_none_or(|new| new.shape != old.shape))
}

/// Creates a disabled trigger's durable subscriptions, so that they keep messages for it.
pub async fn declare_subscriptions(plan: &Plan) -> Result<()> {
    for source in plan.sources.iter().filter(|source| source.subscription.durable.is_some()) {
        plan.connection.subscribe(&source.subscription).await?.close().await;
    }
    Ok(())
}
