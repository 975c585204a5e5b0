use std::{fmt, str::FromStr};

use super::{Pattern, pattern::is_servers_queue};
use crate::{
    connection::{DEFAULT_CONNECTION, or_default},
    error::quote,
    message::Destination,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Right {
    /// See definitions, states and counts, but no message.
    Read,
    Send,
    /// See and take messages.
    Receive,
    /// Change definitions and states, and purge. It includes `Read`.
    Admin,
}

/// What a right is over. An empty connection is the default one.
#[derive(Clone, Copy)]
pub enum Thing<'a> {
    /// All there is.
    Server,
    /// A connection as a whole, with its agent.
    Connection(&'a str),
    /// Something on a connection, whatever it is.
    PartOf(&'a str),
    Destination(&'a str, &'a Destination),
    Trigger(&'a str),
    Service(&'a str),
}

/// Rights over what its limits name, or over everything if it has none.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    pub rights: Vec<Right>,
    /// The default connection if only `destinations` is given.
    pub connections: Option<Vec<Pattern>>,
    /// The whole connection, but for the server's own queues, if only `connections` is given.
    pub destinations: Option<Vec<Pattern>>,
    pub triggers: Option<Vec<Pattern>>,
    pub services: Option<Vec<Pattern>>,
    /// The consumers and durable subscriptions there that count as the user's own.
    pub names: Vec<Pattern>,
}

impl Grant {
    pub(super) fn gives(&self, right: Right) -> bool {
        self.rights.iter().any(|&own| own == right || (own, right) == (Right::Admin, Right::Read))
    }

    pub(super) fn covers(&self, thing: Thing) -> bool {
        let limits = [&self.connections, &self.destinations, &self.triggers, &self.services];
        if limits.iter().all(|limit| limit.is_none()) {
            return true;
        }
        match thing {
            Thing::Server => false,
            Thing::Connection(name) => self.destinations.is_none() && self.is_on(name),
            Thing::PartOf(name) => self.is_on(name),
            Thing::Destination(connection, destination) => {
                let matches = |pattern: &Pattern| pattern.matches_destination(destination);
                self.is_on(connection)
                    && match &self.destinations {
                        Some(all) => all.iter().any(matches),
                        None => !is_servers_queue(destination),
                    }
            }
            Thing::Trigger(name) => lists(&self.triggers, name),
            Thing::Service(name) => lists(&self.services, name),
        }
    }

    fn is_on(&self, connection: &str) -> bool {
        match self.connections {
            Some(_) => lists(&self.connections, or_default(connection)),
            None => self.destinations.is_some() && or_default(connection) == DEFAULT_CONNECTION,
        }
    }
}

fn lists(patterns: &Option<Vec<Pattern>>, name: &str) -> bool {
    patterns.iter().flatten().any(|pattern| pattern.matches(name))
}

impl FromStr for Right {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = [Self::Read, Self::Send, Self::Receive, Self::Admin];
        let found = all.into_iter().find(|right| right.to_string().eq_ignore_ascii_case(text));
        found.ok_or("give a right of read, send, receive or admin")
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Thing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |connection| quote(or_default(connection));
        match *self {
            Self::Server => f.write_str("the whole server"),
            Self::Connection(name) => write!(f, "the whole connection {}", named(name)),
            Self::PartOf(name) => write!(f, "anything of the connection {}", named(name)),
            Self::Destination(connection, destination) => {
                write!(f, "{destination} of the connection {}", named(connection))
            }
            Self::Trigger(name) => write!(f, "the trigger {}", quote(name)),
            Self::Service(name) => write!(f, "the service {}", quote(name)),
        }
    }
}
