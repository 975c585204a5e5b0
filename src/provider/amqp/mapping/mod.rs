//! Messages in AMQP's format, after the JMS mapping.

mod decode;
mod encode;
pub mod id;
mod json;
#[cfg(test)]
mod tests;
pub mod value;

pub use self::{
    decode::{Decoded, decode},
    encode::{encode, encode_order},
};
use crate::proto::BodyKind;

const HEADER: u8 = 0x70;
const DELIVERY_ANNOTATIONS: u8 = 0x71;
const ANNOTATIONS: u8 = 0x72;
const PROPERTIES: u8 = 0x73;
const APPLICATION_PROPERTIES: u8 = 0x74;
const DATA: u8 = 0x75;
const SEQUENCE: u8 = 0x76;
pub const VALUE: u8 = 0x77;
const FOOTER: u8 = 0x78;

const MESSAGE_TYPE: &str = "x-opt-jms-msg-type";
const DESTINATION_TYPE: &str = "x-opt-jms-dest";
const REPLY_TYPE: &str = "x-opt-jms-reply-to";
const DELIVERY_TIME: &str = "x-opt-delivery-time";
/// Says which of the fields below the sender left unset, since AMQP gives them defaults.
const UNSET: &str = "x-opt-triggerd-unset";
/// The body's kind, where its bytes are not of that kind and so go as plain data.
const OWN_KIND: &str = "x-opt-triggerd-kind";

const NO_PRIORITY: i8 = 1;
const NO_DELIVERY_MODE: i8 = 2;
const NO_BODY_KIND: i8 = 4;
const NO_CONTENT_TYPE: i8 = 8;

const MESSAGE_TYPES: [(BodyKind, i8); 5] = [
    (BodyKind::Object, 1),
    (BodyKind::Map, 2),
    (BodyKind::Bytes, 3),
    (BodyKind::Stream, 4),
    (BodyKind::Text, 5),
];
const JAVA_OBJECT: &str = "application/x-java-serialized-object";

/// Artemis obeys properties with this prefix, and might then drop a message that it confirms: a
/// dead letter that repeats an `_AMQ_DUPL_ID`, say. They travel behind the reserved prefix.
const ORDER_PREFIX: &str = "_AMQ";
const BROKER_DUPLICATE_ID: &str = "_AMQ_DUPL_ID";
