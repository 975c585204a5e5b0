//! Where a routing rule sends its messages, if it names no service.

use std::sync::Arc;

use super::{dead_letters::replay_queue, plan::Plan};
use crate::{
    connection::{Connection, Connections},
    error::{Error, Result},
    message::{Destination, dead_letter::queue_of_trigger},
    proto::RoutingRule,
};

const NEEDS_DESTINATION: &str = "this is only for a rule with a destination; clear it";

pub struct Target {
    /// Stands in the schedule for a service's name, which can have no space.
    pub label: Arc<str>,
    pub connection: Arc<Connection>,
    pub destination: Destination,
    keep_reply_to: bool,
}

impl Target {
    /// `None` for a rule that runs a service. `own` is the trigger's connection.
    pub fn of(
        rule: &RoutingRule,
        own: &Arc<Connection>,
        connections: &Connections,
    ) -> Result<Option<Self>> {
        let (field, fault) = match (&*rule.service, &*rule.destination, &*rule.connection) {
            ("", "", _) => ("service", "give a service to run, or a destination to send to"),
            (_, "", "") if rule.keep_reply_to => ("keep_reply_to", NEEDS_DESTINATION),
            (_, "", "") => return Ok(None),
            (_, "", _) => ("connection", NEEDS_DESTINATION),
            ("", destination, name) => {
                let connection = match name {
                    "" if own.check_takes_sends().is_ok() => own.clone(),
                    name => connections.get(name)?.clone(),
                };
                connection.check_takes_sends()?;
                let destination = Destination::parse_field(destination)?;
                let keep_reply_to = rule.keep_reply_to;
                let manner = if keep_reply_to { " with reply_to" } else { "" };
                let label = format!("{destination} on {}{manner}", connection.name).into();
                return Ok(Some(Self { label, connection, destination, keep_reply_to }));
            }
            _ => ("destination", "give a service or a destination, not both"),
        };
        Err(Error::invalid(field, fault))
    }

    /// Refuses what cannot work in this trigger.
    pub fn check(&self, plan: &Plan) -> Result<()> {
        let is = |destination: &Destination| self.is(&plan.connection, destination);
        let fault = if plan.sources.iter().any(|source| is(&source.subscription.destination)) {
            "this is a source of the trigger, so each message would go round for ever; name another"
        } else if is(&queue_of_trigger(&plan.name)) || is(&replay_queue(&plan.name)) {
            "this queue is the trigger's own; name another"
        } else if plan.join.as_ref().is_some_and(|join| join.needs_all) {
            "an AND join's parts are not one message; name a service that combines them"
        } else if plan.connection.transacted {
            "a rule's send is no part of a transaction; put the trigger on a connection without one"
        } else {
            return Ok(());
        };
        Err(Error::invalid("destination", fault))
    }

    /// On another broker a `reply_to` names a place where its sender does not listen, and may have
    /// no right to send. A source has no destinations of its own for it to name.
    pub fn passes_reply_to(&self, from: &Connection) -> bool {
        self.keep_reply_to
            || self.is_on_broker_of(from)
            || from.provider.capabilities().receive_only
    }

    fn is_on_broker_of(&self, other: &Connection) -> bool {
        self.connection.broker == other.broker && !self.connection.provider.capabilities().send_only
    }

    fn is(&self, connection: &Connection, destination: &Destination) -> bool {
        let can = self.connection.provider.capabilities();
        self.is_on_broker_of(connection)
            && self.destination.name() == destination.name()
            && (self.destination.kind() == destination.kind() || !can.namespaces)
    }
}
