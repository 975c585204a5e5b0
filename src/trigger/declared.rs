//! What the configuration file needs of triggers.

use prost::Message as _;

use super::{Triggers, plan::Plan, record::Record, service::Services, sharing, stamped};
use crate::{
    context::Context,
    definition::{self, check_etag},
    error::Result,
    proto::Trigger,
    provider::SubscriptionSpec,
    state::Kind,
};

/// Checks all of a trigger that does not depend on what is stored.
pub fn check(trigger: &Trigger, context: &Context, services: &Services) -> Result<()> {
    let plan = Plan::new(trigger, &context.connections)?;
    if context.shared_for(&plan.connection).is_none() {
        plan.check_rivals()?;
    }
    plan.check_access(services)
}

pub fn subscriptions(trigger: &Trigger, context: &Context) -> Result<Vec<SubscriptionSpec>> {
    let plan = Plan::new(trigger, &context.connections)?;
    Ok(plan.sources.iter().map(|source| source.subscription.clone()).collect())
}

/// Replaces each stored, declared trigger that no longer fits the configuration with what that
/// declares now, if anything. Its state and its backlog stay.
pub async fn replace_unfit(
    context: &Context,
    services: &Services,
    declared: impl Fn(&str) -> Option<Trigger>,
) -> Result<()> {
    for record in definition::load::<Record>(&*context.state, Kind::Trigger).await? {
        let old = &record.trigger;
        if !old.declared_in.is_empty() && check(old, context, services).is_err() {
            let value = declared(&old.name).map(|new| replaced(&record, new).encode_to_vec());
            definition::store(&*context.state, Kind::Trigger, &old.name, value).await?;
        }
    }
    Ok(())
}

fn replaced(record: &Record, new: Trigger) -> Record {
    Record { trigger: stamped(new), stale_joins: true, ..record.clone() }
}

impl Triggers {
    /// Whether it exists, and replicas do not share it.
    pub fn is_own(&self, name: &str) -> bool {
        self.handle(name).is_ok_and(|handle| handle.shared.is_none())
    }

    /// Whether it is a shared one that this replica cannot run.
    pub fn is_unfit(&self, name: &str) -> bool {
        let directory = self.directory.read();
        directory.unfit.contains_key(name) && !directory.by_name.contains_key(name)
    }

    /// Like [`replace_unfit`], for a shared trigger that still has the etag of `new`.
    pub async fn replace_unfit_shared(&self, new: Trigger, validate_only: bool) -> Result<()> {
        let _changing = self.changing.lock().await;
        let plan = self.plan(&new)?;
        self.context.check_shareable(&plan.connection, false)?;
        self.check_selectors(&plan)?;
        let Some(store) = self.context.shared.as_ref().filter(|_| !validate_only) else {
            return Ok(());
        };
        sharing::declare_early(&plan).await;
        let replace = |record: Option<Record>| {
            let record = record.ok_or_else(|| definition::unknown("trigger", &new.name))?;
            check_etag(&new.etag, &record.trigger.etag)?;
            Ok(Some(replaced(&record, new.clone())))
        };
        definition::amend(&**store, Kind::Trigger, &new.name, replace).await
    }
}
