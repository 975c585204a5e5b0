//! Destinations as the broker's addresses.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::Dialect;
use crate::{
    error::{Reason, Result},
    message::Destination,
    provider::remote::names,
};

/// Starts the name of a reply topic that stands for a temporary queue or topic of the broker's.
const TEMPORARY_PREFIX: &str = "triggerd.reply.at.";
const RABBITMQ_QUEUES: &str = "/queues/";
const RESERVED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const MAX_NAME_BYTES: usize = 512;

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub text: String,
    pub kind: Kind,
}

/// Numbered as in JMS's annotations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Queue = 0,
    Topic = 1,
    Temporary = 2,
}

impl Dialect {
    /// `None` for a reply topic that names no address.
    pub fn address_of(self, destination: &Destination) -> Result<Option<Address>> {
        let name = destination.name();
        let (name, kind) = match name.strip_prefix(TEMPORARY_PREFIX) {
            Some(temporary) if destination.is_reply() => (temporary, Kind::Temporary),
            _ if destination.is_reply() => return Ok(None),
            _ if destination.is_topic() => (name, Kind::Topic),
            _ => (name, Kind::Queue),
        };
        let text = match (self, kind) {
            (Self::Jms, _) => plain_name(name),
            (Self::Rabbitmq, Kind::Topic) => {
                let message = "RabbitMQ has no topics over AMQP 1.0; use a rabbitmq:// connection";
                return Err(Reason::Unsupported.because(message).at("destination"));
            }
            (Self::Rabbitmq, _) => {
                format!("{RABBITMQ_QUEUES}{}", utf8_percent_encode(name, RESERVED_IN_PATH))
            }
        };
        Ok(Some(Address { text, kind }))
    }

    /// What to write in `reply_to` for an address with this JMS annotation.
    pub fn destination_of(self, address: &str, kind: Option<i64>) -> String {
        let name = match address.strip_prefix(RABBITMQ_QUEUES) {
            Some(encoded) if self == Self::Rabbitmq => {
                percent_decode_str(encoded).decode_utf8_lossy()
            }
            _ => address.into(),
        };
        match kind {
            Some(1) => Destination::topic(&name).to_string(),
            Some(2 | 3) => Destination::topic(&format!("{TEMPORARY_PREFIX}{name}")).to_string(),
            _ => name.into_owned(),
        }
    }
}

/// `name`, or a stand-in if Artemis would read more into it: a wildcard, options after `?`, a queue
/// after `::`, or one of its own addresses.
pub fn plain_name(name: &str) -> String {
    let splits = name.contains("::") || name.starts_with(':') || name.ends_with(':');
    let own = name.starts_with("activemq.") || name.starts_with('$');
    names::fit(name, MAX_NAME_BYTES, |c| match c {
        '#' | '*' | '?' => false,
        ':' => !splits,
        '.' | '$' => !own,
        _ => true,
    })
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.kind == Kind::Topic { "topic" } else { "queue" };
        write!(f, "{kind} {}", crate::error::quote(&self.text))
    }
}
