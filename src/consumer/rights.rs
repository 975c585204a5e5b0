//! Who may do what with a consumer. Its destination decides, and an unnamed one is its maker's.

use super::Consumer;
use crate::{
    access::{Caller, Right, Thing},
    error::{Result, quote},
    message::Destination,
    proto,
};

/// Checks that `caller` may create the consumer.
pub fn check_maker(caller: &Caller, definition: &proto::Consumer) -> Result<()> {
    if !caller.is_limited() {
        return Ok(());
    }
    let proto::Consumer { name, connection, durable_subscription, .. } = definition;
    let destination = Destination::parse_field(&definition.destination)?;
    let thing = Thing::Destination(connection, &destination);
    if !name.is_empty() && caller.may(Right::Admin, thing) {
        return Ok(());
    }
    caller.check(Right::Receive, thing).map_err(|error| error.at("destination"))?;
    let names = [("name", name), ("durable_subscription", durable_subscription)];
    names.into_iter().filter(|(_, name)| !name.is_empty()).try_for_each(|(field, name)| {
        caller.check_name(connection, &destination, name).map_err(|error| error.at(field))
    })
}

impl Consumer {
    /// Makes an unnamed consumer the caller's. Until then it is nobody's.
    pub fn give_to(&self, caller: &Caller) {
        self.owner.get_or_init(|| caller.name().to_owned());
    }

    pub fn is_visible_to(&self, caller: &Caller) -> bool {
        caller.may(Right::Read, self.place())
    }

    /// Checks that `caller` may take its messages, and settle them.
    pub fn check_taker(&self, caller: &Caller) -> Result<()> {
        if !caller.is_limited() {
            return Ok(());
        }
        let (options, destination) = (self.receiver.options(), self.destination());
        let receives = caller.may(Right::Receive, self.place());
        let allowed = if self.named {
            // All who receive from a queue share its messages anyway.
            let name = options.subscription.durable.as_ref().unwrap_or(&self.name);
            let may_share = || caller.check_name(&options.connection.name, destination, name);
            receives && (!destination.is_topic() || may_share().is_ok())
        } else {
            self.owner.get().is_some_and(|owner| owner == caller.name())
                && (receives || destination.is_reply())
        };
        if allowed { Ok(()) } else { Err(caller.lacks(Right::Receive, "this consumer")) }
    }

    /// Checks that `caller` may change or delete it.
    pub fn check_keeper(&self, caller: &Caller) -> Result<()> {
        let is_own = || match self.named {
            true => check_maker(caller, &self.definition()),
            false => self.check_taker(caller),
        };
        if caller.may(Right::Admin, self.place()) || is_own().is_ok() {
            return Ok(());
        }
        Err(caller.lacks(Right::Admin, format_args!("the consumer {}", quote(&self.name))))
    }

    fn place(&self) -> Thing<'_> {
        Thing::Destination(&self.receiver.options().connection.name, self.destination())
    }
}
