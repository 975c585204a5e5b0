//! Store-and-forward: sends that are confirmed from a local log and passed on in order, and the
//! receiving of what other servers pass on.
//!
//! Invariants:
//! - A message leaves the log only once the far side has confirmed it, the error queue has it, or
//!   a policy says to drop it.
//! - A message's position, an epoch and a sequence, is stored with it and follows the log's order.
//! - The far side keeps only the highest position of each epoch. So a message is passed over only
//!   after the log has durably condemned it, and a condemned one is never offered again.

mod agent;
mod books;
mod disposal;
mod forwarder;
mod inbox;
mod marks;
mod parcel;
mod peer;
mod route;
mod send_only;
mod settings;
mod spool;
#[cfg(test)]
mod tests;
mod windows;

use std::{collections::BTreeMap, sync::Arc};

pub use self::{
    agent::{Agent, Record, Site},
    spool::{Far, Outgoing, backlog_of},
};
use crate::connection::Connection;

/// The agent of each connection.
pub struct Agents(BTreeMap<String, Arc<Agent>>);

impl Agents {
    pub fn new(agents: impl IntoIterator<Item = Arc<Agent>>) -> Self {
        Self(agents.into_iter().map(|agent| (agent.name.clone(), agent)).collect())
    }

    pub fn of(&self, connection: &Connection) -> &Arc<Agent> {
        &self.0[&connection.name]
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Agent>> {
        self.0.values()
    }
}
