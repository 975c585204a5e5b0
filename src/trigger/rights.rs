//! A trigger gives its author nothing that they lack themselves.

use super::{Triggers, handle::Command};
use crate::{
    access::{Caller, Right, Thing},
    connection::Connections,
    error::{Error, Result},
    message::Destination,
    proto::Trigger,
    receiver::AckId,
};

/// Checks that `caller` could do by hand all that the trigger does.
pub fn check_author(caller: &Caller, trigger: &Trigger, connections: &Connections) -> Result<()> {
    if !caller.is_limited() {
        return Ok(());
    }
    caller.check(Right::Admin, Thing::Trigger(&trigger.name)).map_err(|error| error.at("name"))?;
    check_sources(caller, trigger)?;
    let call = |field: &str, service: &str| match service {
        "" => Ok(()),
        _ => caller.check(Right::Send, Thing::Service(service)).map_err(|error| error.at(field)),
    };
    let own =
        connections.get(&trigger.connection).ok().filter(|own| own.check_takes_sends().is_ok());
    for (index, rule) in trigger.rules.iter().enumerate() {
        let place = |error: Error| error.at(format!("rules[{index}]"));
        call("service", &rule.service).map_err(place)?;
        if !rule.destination.is_empty() {
            let implied = own.filter(|_| rule.connection.is_empty());
            let connection = implied.map_or(&rule.connection, |own| &own.name);
            caller.check_field(Right::Send, connection, &rule.destination).map_err(place)?;
        }
        if rule.keep_reply_to {
            // Its senders can then have a responder on that broker send anywhere.
            let allowed = caller.check(Right::Send, Thing::Server);
            allowed.map_err(|error| place(error.at("keep_reply_to")))?;
        }
    }
    if let Some(detection) = &trigger.duplicate_detection {
        call("duplicate_detection.resolver_service", &detection.resolver_service)?;
    }
    call("resource_monitor_service", &trigger.resource_monitor_service)?;
    caller.check_run_as(&trigger.execute_user).map_err(|error| error.at("execute_user"))
}

/// Checks that `caller` may take what the trigger takes. Whoever changes or deletes a trigger
/// decides what becomes of the messages that it has taken already.
pub fn check_sources(caller: &Caller, trigger: &Trigger) -> Result<()> {
    for (index, source) in trigger.sources.iter().enumerate() {
        let check = || {
            caller.check_field(Right::Receive, &trigger.connection, &source.destination)?;
            // The default name is made of the trigger's own.
            if source.durable_subscription.is_empty() {
                return Ok(());
            }
            let topic = Destination::parse_field(&source.destination)?;
            caller
                .check_name(&trigger.connection, &topic, &source.durable_subscription)
                .map_err(|error| error.at("durable_subscription"))
        };
        check().map_err(|error| error.at(format!("sources[{index}]")))?;
    }
    Ok(())
}

impl Triggers {
    /// Checks that `caller` may serve the invocation that has this delivery.
    pub async fn check_holder(&self, caller: &Caller, id: AckId) -> Result<()> {
        if !caller.is_limited() {
            return Ok(());
        }
        let handle = self.lender_of(id)?;
        let service = handle.command(|reply| Command::Service(id.number, reply)).await?;
        match caller.may(Right::Receive, Thing::Service(&service)) {
            true => Ok(()),
            false => Err(caller.lacks(Right::Receive, "the service that has this delivery")),
        }
    }
}
