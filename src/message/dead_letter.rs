//! What a dead letter gains and loses, and the queues that take it.

use super::{Destination, Message, Value, time};
use crate::{
    error::clip,
    proto::{DeadLetter, DeadLetterReason},
};

pub const REASON: &str = "triggerd_reason";
pub const ERROR: &str = "triggerd_error";
pub const ORIGIN: &str = "triggerd_origin";
pub const TIME: &str = "triggerd_dead_time";
/// Which of a trigger's sources it came from, since two can share a destination.
pub const SOURCE: &str = "triggerd_source";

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

    /// Turns `message` into a dead letter.
    pub fn stamp(&self, message: &mut Message, origin: &Destination, now_millis: i64) {
        let text = |text: &str| Value::StringValue(text.to_owned());
        message.expire_time = None;
        message.set_property(REASON, text(reason_name(self.reason)));
        message.set_property(ERROR, text(&self.error));
        message.set_property(ORIGIN, text(origin.as_str()));
        message.set_property(TIME, Value::LongValue(now_millis));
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
            Some(&Value::LongValue(millis)) => Some(time::timestamp(millis)),
            _ => None,
        },
        ..Default::default()
    };
    for name in [REASON, ERROR, ORIGIN, TIME, SOURCE] {
        message.properties.remove(name);
    }
    letter
}

pub fn queue_of_trigger(name: &str) -> Destination {
    Destination::queue(&format!("dead.trigger.{name}"))
}

pub fn queue_of_consumer(name: &str) -> Destination {
    Destination::queue(&format!("dead.consumer.{name}"))
}

/// Takes the dead letters of unnamed consumers.
pub fn queue_of_destination(destination: &Destination) -> Destination {
    let kind = if destination.is_topic() { "topic" } else { "queue" };
    Destination::queue(&format!("dead.{kind}.{}", destination.name()))
}
