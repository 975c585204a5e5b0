//! What is stored of a trigger, and the changes of its state. No I/O.

use crate::{
    error::{Reason, Result},
    proto::{self, TriggerState},
};

#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    #[prost(message, required, tag = "1")]
    pub trigger: proto::Trigger,
    #[prost(bool, tag = "2")]
    pub disabled: bool,
    /// Suspended by an operator, which only an operator undoes.
    #[prost(bool, tag = "3")]
    pub suspended: bool,
    #[prost(bool, tag = "4")]
    pub until_restart: bool,
    /// Suspended by an error. Nothing new runs, not even what has been fetched.
    #[prost(message, optional, tag = "5")]
    pub halt: Option<Halt>,
    /// Dead letters have been replayed, so the replay queue is one of its sources.
    #[prost(bool, tag = "6")]
    pub replays: bool,
    /// Joins that were opened under other settings may remain.
    #[prost(bool, tag = "7")]
    pub stale_joins: bool,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Halt {
    #[prost(string, tag = "1")]
    pub cause: String,
    /// The error was transient, so time alone may end it.
    #[prost(bool, tag = "2")]
    pub transient: bool,
}

/// What an operator can do to a trigger's state.
#[derive(Clone, Copy, Debug)]
pub enum Order {
    Enable,
    Disable,
    Suspend { until_restart: bool },
    Resume,
}

impl Record {
    pub fn state(&self) -> TriggerState {
        if self.disabled {
            TriggerState::Disabled
        } else if self.suspended || self.halt.is_some() {
            TriggerState::Suspended
        } else {
            TriggerState::Enabled
        }
    }

    /// Why it is not enabled.
    pub fn cause(&self) -> Option<String> {
        let by_operator = match (self.disabled, self.suspended, self.until_restart) {
            (true, ..) => Some("disabled by an operator"),
            (_, true, true) => Some("suspended by an operator until the next restart"),
            (_, true, false) => Some("suspended by an operator"),
            _ => None,
        };
        by_operator.map(String::from).or_else(|| Some(self.halt.as_ref()?.cause.clone()))
    }

    pub fn obey(&mut self, order: Order) -> Result<()> {
        if self.disabled && matches!(order, Order::Suspend { .. } | Order::Resume) {
            return Err(Reason::WrongState.because("the trigger is disabled; enable it first"));
        }
        if let Order::Suspend { until_restart } = order {
            (self.suspended, self.until_restart) = (true, until_restart);
        } else {
            self.disabled = matches!(order, Order::Disable);
            (self.suspended, self.until_restart, self.halt) = (false, false, None);
        }
        Ok(())
    }

    /// Adds to a newly stored record what a replica's engine has changed since `base`, to get `own`.
    /// Where both changed the halt, the stored one stays unless it is the milder.
    pub fn merge(mut self, base: &Self, own: &Self) -> Self {
        let is_milder = |stored: &Halt| stored.transient && own.halt.iter().any(|h| !h.transient);
        let yields = self.halt == base.halt || self.halt.as_ref().is_some_and(is_milder);
        if own.halt != base.halt && yields && !self.disabled {
            self.halt.clone_from(&own.halt);
        }
        if self.trigger.etag == own.trigger.etag {
            self.stale_joins &= own.stale_joins;
        }
        self
    }

    pub fn handle_restart(&mut self) {
        self.suspended &= !std::mem::take(&mut self.until_restart);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(orders: &[Order]) -> Record {
        let mut record = Record::default();
        orders.iter().for_each(|&order| record.obey(order).unwrap());
        record
    }

    #[test]
    fn only_enable_ends_being_disabled() {
        let mut record = after(&[Order::Suspend { until_restart: false }, Order::Disable]);
        assert_eq!(record.obey(Order::Resume).unwrap_err().reason(), Reason::WrongState);
        assert_eq!(record.state(), TriggerState::Disabled);
        record.obey(Order::Enable).unwrap();
        assert_eq!(record.state(), TriggerState::Enabled);
    }

    #[test]
    fn a_halt_that_is_not_stored_yet_survives_other_changes_but_disabling() {
        let halted = |transient| Record {
            halt: Some(Halt { cause: String::new(), transient }),
            ..Record::default()
        };
        let (base, fatal, transient) = (Record::default(), halted(false), halted(true));
        let suspended = after(&[Order::Suspend { until_restart: false }]).merge(&base, &fatal);
        assert!(suspended.suspended && suspended.halt == fatal.halt);
        assert_eq!(after(&[Order::Disable]).merge(&base, &fatal).halt, None);
        assert_eq!(transient.clone().merge(&base, &fatal), fatal);
        assert_eq!(fatal.clone().merge(&base, &transient), fatal);
        assert_eq!(base.clone().merge(&fatal, &fatal), base);
    }

    #[test]
    fn a_suspension_outlasts_a_restart_unless_told_otherwise() {
        for (until_restart, state) in
            [(false, TriggerState::Suspended), (true, TriggerState::Enabled)]
        {
            let mut record = after(&[Order::Suspend { until_restart }]);
            record.handle_restart();
            assert_eq!(record.state(), state);
        }
    }
}
