//! Triggers and consumers as text: reading it, writing it, and making a server match it.
//!
//! `triggerd apply` and the configuration file share all of this.

mod draft;
mod plan;
mod read;
mod write;

use std::fmt;

pub use self::{
    draft::{Draft, check_negations, choice, descriptor, duration, pair},
    plan::{Action, Owner, Registry, Step, check_together, plan},
    read::{Kind, read_documents, read_section},
    write::Listing,
};
use crate::{
    error::{Error, Reason, Result, quote},
    message::dead_letter::queue_of_consumer,
    proto::{Consumer, Trigger},
};

/// Fields that the server fills in. They are ignored in a file, since `get` prints them.
const OUTPUT_ONLY: [&str; 3] = ["status", "dead_letter_queue", "declared_in"];

/// A trigger or a named consumer. The `declared_in` of a wanted one is the file that it came from.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant)]
pub enum Definition {
    Trigger(Trigger),
    Consumer(Consumer),
}

/// Reaches a field that both kinds have.
macro_rules! common {
    ($definition:expr, $field:ident) => {
        match $definition {
            Definition::Trigger(Trigger { $field, .. })
            | Definition::Consumer(Consumer { $field, .. }) => $field,
        }
    };
}

impl Definition {
    /// What a server lists, less the unnamed consumers, which come and go by themselves.
    pub fn of_listed(triggers: Vec<Trigger>, consumers: Vec<Consumer>) -> Vec<Self> {
        let is_named = |Consumer { name, dead_letter_queue, .. }: &Consumer| {
            dead_letter_queue.is_empty() || dead_letter_queue == queue_of_consumer(name).as_str()
        };
        let consumers = consumers.into_iter().filter(is_named).map(Self::Consumer);
        triggers.into_iter().map(Self::Trigger).chain(consumers).collect()
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Trigger(_) => Kind::Trigger,
            Self::Consumer(_) => Kind::Consumer,
        }
    }

    pub fn name(&self) -> &str {
        common!(self, name)
    }

    pub fn connection(&self) -> &str {
        common!(self, connection)
    }

    pub fn package(&self) -> &str {
        common!(self, package)
    }

    pub fn package_mut(&mut self) -> &mut String {
        common!(self, package)
    }

    pub fn declared_in(&self) -> &str {
        common!(self, declared_in)
    }

    pub fn declare_in(&mut self, file: &str) {
        file.clone_into(common!(self, declared_in));
    }

    fn name_mut(&mut self) -> &mut String {
        common!(self, name)
    }

    fn etag(&self) -> &str {
        common!(self, etag)
    }

    fn etag_mut(&mut self) -> &mut String {
        common!(self, etag)
    }

    /// `error`, as a fault of this definition.
    pub fn blame(&self, error: &Error) -> Error {
        error.reason().because(format!("{self}: {error}"))
    }
}

impl fmt::Display for Definition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind().noun(), quote(self.name()))
    }
}

/// Refuses a change through the API to what a configuration file declares.
pub fn check_undeclared(declared_in: &str) -> Result<()> {
    if declared_in.is_empty() {
        return Ok(());
    }
    let message = format!("it is declared in {declared_in} on the server; change it there");
    Err(Reason::Declared.because(message).with("file", declared_in))
}
