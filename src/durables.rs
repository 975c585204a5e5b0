//! Which consumers and triggers take from which durable subscription.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    connection::Connection,
    error::{Reason, Result, quote},
    provider::SubscriptionSpec,
};

/// A consumer or a trigger.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Taker(String);

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Durables(Arc<Mutex<HashMap<Taker, Uses>>>);

struct Uses {
    broker: String,
    subscriptions: Vec<SubscriptionSpec>,
}

impl Taker {
    pub fn consumer(name: &str) -> Self {
        Self(format!("the consumer {}", quote(name)))
    }

    pub fn trigger(name: &str) -> Self {
        Self(format!("the trigger {}", quote(name)))
    }
}

impl Durables {
    /// Replaces what `taker` is known to take from.
    pub fn note<'a>(
        &self,
        taker: Taker,
        connection: &Connection,
        specs: impl IntoIterator<Item = &'a SubscriptionSpec>,
    ) {
        let subscriptions: Vec<_> =
            specs.into_iter().filter(|spec| spec.durable.is_some()).cloned().collect();
        if subscriptions.is_empty() {
            return self.forget(&taker);
        }
        self.0.lock().insert(taker, Uses { broker: connection.broker.clone(), subscriptions });
    }

    pub fn forget(&self, taker: &Taker) {
        self.0.lock().remove(taker);
    }

    /// A durable subscription has one selector, so a second would change what the others get.
    pub fn check_selector(
        &self,
        taker: &Taker,
        connection: &Connection,
        spec: &SubscriptionSpec,
    ) -> Result<()> {
        let differs = |other: &SubscriptionSpec| other.selector != spec.selector;
        let Some(Taker(other)) = self.sharer(taker, connection, spec, differs) else {
            return Ok(());
        };
        let message = format!(
            "{other} has this durable subscription with another selector; give the same \
             selector, or another subscription name"
        );
        Err(Reason::WrongState.because(message).at("selector"))
    }

    /// Refuses to discard a backlog that another takes from too.
    pub fn check_sole(
        &self,
        taker: &Taker,
        connection: &Connection,
        spec: &SubscriptionSpec,
    ) -> Result<()> {
        let Some(Taker(other)) = self.sharer(taker, connection, spec, |_| true) else {
            return Ok(());
        };
        let message = format!(
            "{other} takes from the same durable subscription; delete it first, or keep the backlog"
        );
        Err(Reason::BacklogWouldBeLost.because(message).at("discard_backlog"))
    }

    fn sharer(
        &self,
        taker: &Taker,
        connection: &Connection,
        spec: &SubscriptionSpec,
        matters: impl Fn(&SubscriptionSpec) -> bool,
    ) -> Option<Taker> {
        spec.durable.as_ref()?;
        let same = |other: &SubscriptionSpec| {
            other.destination == spec.destination && other.durable == spec.durable && matters(other)
        };
        let shares =
            |uses: &Uses| uses.broker == connection.broker && uses.subscriptions.iter().any(same);
        let all = self.0.lock();
        all.iter().find(|(other, uses)| *other != taker && shares(uses)).map(|(t, _)| t.clone())
    }
}
