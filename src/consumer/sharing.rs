//! Following the definitions that replicas share.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{Consumers, spec::Spec};
use crate::{
    access::{Caller, Right, Thing},
    definition::{self, Unfit},
    error::Result,
    message::Destination,
    proto::{self, ReceiverStatus},
    state::{Kind, Revised, Shared},
};

/// A broker that is away must not hold up later changes.
const CLOSING: Duration = Duration::from_secs(1);

impl Consumers {
    /// Starts, changes or ends a consumer as its stored definition says.
    pub async fn follow(self: &Arc<Self>, Revised { name, value, .. }: Revised) {
        let current = self.directory.read().by_name.get(&name).cloned();
        let is_taken = current.is_some() && self.store_of(&name).is_none();
        let current = current.filter(|_| !is_taken);
        let wanted = value.map(|value| {
            let decoded = definition::decode::<proto::Consumer>((name.clone(), value));
            let definition =
                proto::Consumer { name: name.clone(), ..decoded.clone().unwrap_or_default() };
            let spec = decoded.and_then(|_| {
                let spec = Spec::new(&definition, &self.context.connections)?;
                self.context.check_shareable(&spec.connection, is_taken).map(|()| spec)
            });
            (definition, spec)
        });
        if let Some(consumer) = current {
            if let Some((definition, Ok(spec))) = &wanted
                && Spec::new(&consumer.definition(), &self.context.connections)
                    .is_ok_and(|old| old.check_same_source(spec).is_ok())
            {
                return consumer.redefine(definition.clone(), spec);
            }
            let _ = timeout(CLOSING, self.remove(&consumer)).await;
        }
        self.directory.write().shared.insert(name.clone());
        let started = wanted.map(|(definition, spec)| {
            let started = spec.and_then(|spec| self.start(definition.clone(), spec, None));
            started.map_err(|cause| Box::new(Unfit::new("consumer", &name, definition, &cause)))
        });
        let mut directory = self.directory.write();
        directory.unfit.remove(&name);
        if !matches!(started, Some(Ok(_))) {
            directory.shared.remove(&name);
        }
        if let Some(Err(unfit)) = started {
            directory.unfit.insert(name, *unfit);
        }
    }

    /// The shared consumer that this replica cannot run, if `caller` has `right` to it.
    pub fn unfit(&self, caller: &Caller, right: Right, name: &str) -> Option<proto::Consumer> {
        let directory = self.directory.read();
        let unfit = directory.unfit.get(name).filter(|_| !directory.by_name.contains_key(name));
        unfit?.describe(caller, right)
    }

    pub async fn delete_unfit(&self, unfit: &proto::Consumer) -> Result<()> {
        let Some(store) = &self.context.shared else { return Ok(()) };
        replace(&**store, &unfit.name, &unfit.etag, None).await
    }

    /// Whether it exists, and replicas do not share it.
    pub fn is_own(&self, name: &str) -> bool {
        self.get(name).is_ok() && self.store_of(name).is_none()
    }

    /// Where a running consumer is defined, if replicas share it.
    pub(super) fn store_of(&self, name: &str) -> Option<&Arc<dyn Shared>> {
        self.context.shared.as_ref().filter(|_| self.directory.read().shared.contains(name))
    }
}

/// Replaces or removes a shared consumer that still has `etag`, unless that is empty.
pub async fn replace(
    store: &dyn Shared,
    name: &str,
    etag: &str,
    new: Option<&proto::Consumer>,
) -> Result<()> {
    let replace = |old: Option<proto::Consumer>| {
        let old = old.ok_or_else(|| definition::unknown("consumer", name).at("name"))?;
        definition::check_etag(etag, &old.etag).map(|()| new.cloned())
    };
    definition::amend(store, Kind::Consumer, name, replace).await
}

impl Unfit<proto::Consumer> {
    pub fn describe(&self, caller: &Caller, right: Right) -> Option<proto::Consumer> {
        let proto::Consumer { connection, destination, .. } = &self.definition;
        let allowed = Destination::parse_field(destination).map_or(!caller.is_limited(), |to| {
            caller.may(right, Thing::Destination(connection, &to))
        });
        let status = ReceiverStatus { cause: self.cause.to_string(), ..Default::default() };
        allowed.then(|| proto::Consumer { status: Some(status), ..self.definition.clone() })
    }
}
