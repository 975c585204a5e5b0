use std::{fmt, str::FromStr, sync::Arc};

use crate::error::{Error, Reason, Result, quote};

const QUEUE_SCHEME: &str = "queue://";
const TOPIC_SCHEME: &str = "topic://";
const REPLY_PREFIX: &str = "triggerd.reply.";
const MAX_NAME_BYTES: usize = 200;
/// Dead-letter queues carry another name inside theirs, and users must be able to name them.
const MAX_DEAD_NAME_BYTES: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DestinationKind {
    Queue,
    Topic,
}

/// A queue or a topic. Cheap to clone; ordered and shown as `orders` or `topic://prices`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Destination(Arc<str>);

impl Destination {
    /// A queue whose name the server made.
    pub fn queue(name: &str) -> Self {
        Self(name.into())
    }

    /// A topic whose name the server made.
    pub fn topic(name: &str) -> Self {
        Self(format!("{TOPIC_SCHEME}{name}").into())
    }

    /// A new topic for the reply to one request.
    pub fn reply() -> Self {
        Self::topic(&format!("{REPLY_PREFIX}{}", super::random_token()))
    }

    /// Whether this is a topic that lives for one request, so that a broker should keep nothing
    /// for it once its one subscription has ended.
    pub fn is_reply(&self) -> bool {
        self.is_topic() && self.name().starts_with(REPLY_PREFIX)
    }

    /// Whether [`Self::reply`] could have made this. Other reply topics stand for brokers' addresses.
    pub fn is_random_reply(&self) -> bool {
        let random = |rest: &str| rest.len() == 32 && rest.bytes().all(|b| b.is_ascii_hexdigit());
        self.is_topic() && self.name().strip_prefix(REPLY_PREFIX).is_some_and(random)
    }

    /// Reads a request's `destination` field.
    pub fn parse_field(text: &str) -> Result<Self> {
        text.parse().map_err(|error: Error| error.at("destination"))
    }

    pub fn kind(&self) -> DestinationKind {
        if self.is_topic() { DestinationKind::Topic } else { DestinationKind::Queue }
    }

    pub fn is_topic(&self) -> bool {
        self.0.starts_with(TOPIC_SCHEME)
    }

    /// The name without a scheme.
    pub fn name(&self) -> &str {
        self.0.strip_prefix(TOPIC_SCHEME).unwrap_or(&self.0)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Destination {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let topic = text.strip_prefix(TOPIC_SCHEME);
        let name = topic.or(text.strip_prefix(QUEUE_SCHEME)).unwrap_or(text);
        let limit = if name.starts_with("dead.") { MAX_DEAD_NAME_BYTES } else { MAX_NAME_BYTES };
        let fault = if name.is_empty() {
            "has no name".to_owned()
        } else if name.contains("://") {
            "has an unknown scheme".to_owned()
        } else if name.len() > limit {
            format!("is longer than {limit} bytes")
        } else if name.contains(|c: char| c.is_whitespace() || c.is_control()) {
            "contains a space or a control character".to_owned()
        } else {
            return Ok(Self(if topic.is_some() { text } else { name }.into()));
        };
        Err(Reason::InvalidArgument.because(format!(
            "the destination {} {fault}; write orders, queue://orders or topic://prices",
            quote(text)
        )))
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_name_is_a_queue() {
        let queue: Destination = "queue://orders".parse().unwrap();
        assert_eq!(queue, "orders".parse().unwrap());
        let topic: Destination = "topic://orders".parse().unwrap();
        assert_ne!(queue, topic);
        assert_eq!((topic.name(), topic.is_topic()), ("orders", true));
    }

    #[test]
    fn malformed_names_are_refused() {
        let long = "x".repeat(201);
        for text in ["", "topic://", "a b", "a\n", "jms://a", "queue://topic://a", &long] {
            assert!(text.parse::<Destination>().is_err(), "{text:?}");
        }
    }
}
