use std::{sync::Arc, time::Duration};

use crate::{
    connection::{Connection, Connections},
    error::{Error, Result},
    message::{check_name, time},
    proto::{self, AckMode},
    provider::SubscriptionSpec,
    receiver::{DEFAULT_LEASE, Tuning, ack_mode, subscription_spec},
};

/// A consumer's definition, checked.
pub struct Spec {
    pub connection: Arc<Connection>,
    pub subscription: SubscriptionSpec,
    pub ack_mode: AckMode,
    pub tuning: Tuning,
    pub lease: Duration,
}

impl Spec {
    pub fn new(definition: &proto::Consumer, connections: &Connections) -> Result<Self> {
        let proto::Consumer { destination, selector, durable_subscription, .. } = definition;
        if !definition.package.is_empty() {
            check_name(&definition.package).map_err(|error| error.at("package"))?;
        }
        let connection = connections.get(&definition.connection)?.clone();
        Ok(Self {
            subscription: subscription_spec(
                &connection,
                destination,
                selector,
                durable_subscription,
            )?,
            ack_mode: ack_mode(definition.ack_mode)?,
            tuning: Tuning::new(definition.prefetch, definition.max_deliveries)?,
            lease: time::duration("lease", definition.lease)?.unwrap_or(DEFAULT_LEASE),
            connection,
        })
    }

    /// Refuses an update that would make this another consumer.
    pub fn check_same_source(&self, updated: &Self) -> Result<()> {
        let (old, new) = (&self.subscription, &updated.subscription);
        let fields = [
            ("connection", self.connection.name == updated.connection.name),
            ("destination", old.destination == new.destination),
            ("selector", old.selector == new.selector),
            ("durable_subscription", old.durable == new.durable),
            ("ack_mode", self.ack_mode == updated.ack_mode),
        ];
        match fields.into_iter().find(|(_, same)| !same) {
            Some((field, _)) => {
                Err(Error::invalid(field, "this cannot change; create another consumer"))
            }
            None => Ok(()),
        }
    }
}
