//! What a dead letter gains and loses, and the queues that take it.

use super::{Destination, Message, Scalar, Value, time};
use crate::{
    error::clip,
    proto::{DeadLetter, DeadLetterReason},
};

pub const REASON: &str = "triggerd_reason";
const ERROR: &str = "triggerd_error";
const ORIGIN: &str = "triggerd_origin";
pub const TIME: &str = "triggerd_dead_time";
const SOURCE: &str = "triggerd_source";

pub const MAX_ERROR_BYTES: usize = 1024;
const REASON_PREFIX: &str = "DEAD_LETTER_REASON_";

/// Why a message cannot be processed.
#[derive(Clone, Debug, PartialEq)]
pub struct Cause {
    pub reason: DeadLetterReason,
    pub error: String,
}

impl Cause {
    pub fn new(reason: DeadLetterReason, error: &str) -> Self {
        let error = clip(error, MAX_ERROR_BYTES).to_owned();
        Self { reason, error }
    }

    pub fn expired() -> Self {
        Self::new(DeadLetterReason::Expired, "it expired before it was delivered")
    }

    pub fn delivery_limit(limit: u32) -> Self {
        let error = format!("it was delivered {limit} times and never settled");
        Self::new(DeadLetterReason::DeliveryLimit, &error)
    }

    /// Turns `message` into a dead letter. With no `origin` it keeps the one that it has.
    pub fn stamp(&self, message: &mut Message, origin: Option<&Origin>, now_millis: i64) {
        let text = |text: &str| Value::StringValue(text.to_owned());
        message.expire_time = None;
        message.set_property(REASON, text(reason_name(self.reason)));
        message.set_property(ERROR, text(&self.error));
        message.set_property(TIME, Value::LongValue(now_millis));
        if let Some(origin) = origin {
            message.set_property(ORIGIN, text(origin.destination.as_str()));
            if origin.source != origin.destination.as_str() {
                message.set_property(SOURCE, text(&origin.source));
            } else {
                message.properties.remove(SOURCE);
            }
        }
    }
}

/// Where a message was taken from.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub destination: Destination,
    /// Tells apart a trigger's sources that share a destination; otherwise the destination.
    pub source: String,
}

impl Origin {
    pub fn new(destination: Destination) -> Self {
        Self { source: destination.to_string(), destination }
    }

    /// What a dead letter says of its origin.
    pub fn of(letter: &Message) -> Option<Self> {
        let mut origin = Self::new(letter.text_property(ORIGIN)?.parse().ok()?);
        if let Some(source) = letter.text_property(SOURCE) {
            source.clone_into(&mut origin.source);
        }
        Some(origin)
    }
}

/// The value of the [`REASON`] property.
pub fn reason_name(reason: DeadLetterReason) -> &'static str {
    reason.as_str_name().trim_start_matches(REASON_PREFIX)
}

/// Takes off what [`Cause::stamp`] added, and returns it without the message.
pub fn unstamp(message: &mut Message) -> DeadLetter {
    let text = |name: &str| message.text_property(name).unwrap_or_default().to_owned();
    let reason = DeadLetterReason::from_str_name(&format!("{REASON_PREFIX}{}", text(REASON)));
    let letter = DeadLetter {
        reason: reason.unwrap_or_default().into(),
        error: text(ERROR),
        origin: text(ORIGIN),
        dead_time: match message.property(TIME) {
            Some(Scalar::Long(millis)) => Some(time::timestamp(millis)),
            _ => None,
        },
        ..Default::default()
    };
    for name in [REASON, ERROR, ORIGIN, TIME, SOURCE] {
        message.properties.remove(name);
    }
    letter
}

/// Whether the server fills this queue with a taker's dead letters or replays.
pub fn is_own_queue(destination: &Destination) -> bool {
    let prefixes = ["dead.trigger.", "dead.consumer.", "dead.queue.", "replay.trigger."];
    prefixes.iter().any(|prefix| destination.as_str().starts_with(prefix))
}

pub fn is_dead_letter_queue(destination: &Destination) -> bool {
    destination.as_str().starts_with("dead.")
}

/// Holds replayed dead letters until their trigger, and no other, takes them.
pub fn replay_queue(trigger: &str) -> Destination {
    Destination::queue(&format!("replay.trigger.{trigger}"))
}

pub fn queue_of_trigger(name: &str) -> Destination {
    Destination::queue(&format!("dead.trigger.{name}"))
}

pub fn queue_of_consumer(name: &str) -> Destination {
    Destination::queue(&format!("dead.consumer.{name}"))
}

/// Takes what a store-and-forward agent redirects.
pub fn queue_of_agent(name: &str) -> Destination {
    Destination::queue(&format!("dead.forward.{name}"))
}

/// The agent whose error queue this is.
pub fn agent_of(queue: &Destination) -> Option<&str> {
    queue.as_str().strip_prefix("dead.forward.")
}

/// Takes the dead letters of unnamed consumers.
pub fn queue_of_destination(destination: &Destination) -> Destination {
    let kind = if destination.is_topic() { "topic" } else { "queue" };
    Destination::queue(&format!("dead.{kind}.{}", destination.name()))
}
