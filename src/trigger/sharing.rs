//! Following the definitions that replicas share, and telling them what this one can run.

use std::{sync::Arc, time::Duration};

use prost::Message as _;
use tokio::time::{sleep, timeout};

use super::{Triggers, backlog, handle::Command, plan::Plan, record::Record};
use crate::{
    definition::{self, Unfit, check_etag},
    error::{Reason, Result},
    proto::{self, Throttle, TriggerStatus},
    state::{Kind, Offer, Revised, Shared},
};

/// How long a change waits for a broker to create its subscriptions.
const DECLARING: Duration = Duration::from_secs(3);
const OFFER_PAUSE: Duration = Duration::from_millis(50);

impl Triggers {
    /// Starts, changes or ends a trigger as its stored record says.
    pub async fn follow(&self, store: &dyn Shared, revised: Revised) {
        let Revised { name, value, revision, .. } = revised;
        let current = self.directory.read().by_name.get(&name).cloned();
        let is_taken = current.as_ref().is_some_and(|handle| handle.shared.is_none());
        let current = current.filter(|_| !is_taken);
        let mut unfit = None;
        if let Some(value) = value {
            let decoded = definition::decode::<Record>((name.clone(), value));
            let mut record = decoded.clone().unwrap_or_default();
            record.trigger.name.clone_from(&name);
            if record.until_restart && store.check_loaded().is_err() {
                let mut resumed = record.clone();
                resumed.handle_restart();
                let value = Some(resumed.encode_to_vec());
                // It stays suspended if this fails, or if an operator has changed it meanwhile.
                let _ = store.swap(Kind::Trigger, &name, revision, value).await;
            }
            let same = current.as_ref().filter(|handle| handle.definition() == record.trigger);
            let plan = decoded.and_then(|_| match same {
                Some(handle) => Ok(handle.plan()),
                None => {
                    let plan = self.plan(&record.trigger)?;
                    self.context.check_shareable(&plan.connection, is_taken).map(|()| plan)
                }
            });
            match (plan, &current) {
                (Ok(plan), Some(handle)) => {
                    self.note_subscriptions(&plan);
                    let follow = |reply| Command::Follow(Box::new(record), revision, plan, reply);
                    // It has ended if the server is draining.
                    return drop(handle.command(follow).await);
                }
                (Ok(_), None) if self.directory.read().draining => {}
                (Ok(plan), None) => drop(self.start(record, plan, Some(revision))),
                (Err(cause), _) => unfit = Some(Unfit::new("trigger", &name, record, &cause)),
            }
        }
        if let Some(handle) = current {
            let _ = self.remove(&handle).await;
        }
        let mut directory = self.directory.write();
        directory.unfit.remove(&name);
        directory.unfit.extend(unfit.map(|unfit| (name, unfit)));
        self.services.changes.send_replace(());
    }

    pub fn follow_setting(&self, Revised { name, value, .. }: Revised) {
        if name == super::THROTTLE_SETTING {
            match definition::decode::<Throttle>((name, value.unwrap_or_default())) {
                Ok(throttle) => self.apply_throttle(throttle),
                Err(cause) => tracing::error!(%cause, "keeping the throttle as it was"),
            }
        }
    }

    pub async fn keep_offering(&self, store: &dyn Shared) {
        let mut changes = self.services.changes.subscribe();
        loop {
            store.offer(self.offer());
            sleep(OFFER_PAUSE).await;
            let _ = changes.changed().await;
        }
    }

    fn offer(&self) -> Offer {
        let directory = self.directory.read();
        match directory.draining {
            true => Offer::default(),
            false => Offer {
                services: self.services.served().into_iter().collect(),
                unfit: directory.unfit.keys().cloned().collect(),
            },
        }
    }

    /// Removes a shared record, which ends the trigger on every replica.
    pub(super) async fn delete_shared(store: &dyn Shared, name: &str, etag: &str) -> Result<()> {
        let delete = |record: Option<Record>| {
            let record = record.ok_or_else(|| definition::unknown("trigger", name).at("name"))?;
            check_etag(etag, &record.trigger.etag).map(|()| None)
        };
        definition::amend(store, Kind::Trigger, name, delete).await
    }

    /// Refuses to move a trigger between a broker that replicas share and one that they do not.
    pub(super) fn check_same_home(&self, old: &Plan, new: &Plan) -> Result<()> {
        let is_shared = |plan: &Plan| self.context.shared_for(&plan.connection).is_some();
        if is_shared(old) == is_shared(new) {
            return Ok(());
        }
        let message = "replicas share only one of the two connections; create another trigger";
        Err(Reason::Unsupported.because(message).at("connection"))
    }
}

/// Lets a shared trigger's topics keep messages for it from now on, whichever replica is to
/// subscribe. A broker that is away shows in that one's status.
pub async fn declare_early(plan: &Arc<Plan>) {
    let _ = timeout(DECLARING, backlog::declare_subscriptions(plan)).await;
}

impl Unfit<Record> {
    pub fn describe(&self) -> proto::Trigger {
        let (state, cause) = (self.definition.state().into(), self.cause.to_string());
        let status = TriggerStatus { state, cause, ..Default::default() };
        proto::Trigger { status: Some(status), ..self.definition.trigger.clone() }
    }
}
