//! Messages, destinations and names: pure types and logic.

pub mod dead_letter;
mod destination;
mod id;
mod manifest;
mod name;
mod prepare;
mod properties;
mod scalar;
#[cfg(test)]
mod tests;
pub mod time;
mod wire;

use prost::Message as _;

pub use self::{
    destination::{Destination, DestinationKind},
    id::{new_message_id, random_token},
    manifest::Manifest,
    name::{check_name, check_subscription_name},
    prepare::prepare,
    properties::Properties,
    scalar::Scalar,
    wire::Message,
};
use crate::proto::Delivery;
pub use crate::proto::property_value::Kind as Value;

/// Properties whose names start with this are the server's own.
pub const RESERVED_PREFIX: &str = "triggerd_";
/// A provider that [deduplicates](crate::provider::Capabilities::deduplicates) gives this
/// property's text to the broker as the message's duplicate id.
pub const DUPLICATE_ID: &str = "triggerd_duplicate_id";
/// A larger body is read as a stream.
pub const MAX_INLINE_BODY: usize = 3 << 20;
/// A larger body is sent as a stream.
pub const MAX_SENT_BODY: usize = 16 << 20;
/// For requests and outcomes that carry messages. Others keep gRPC's usual 4 MiB.
pub const MAX_REQUEST_BYTES: usize = MAX_SENT_BODY + (1 << 20);
/// A client's headers and properties together.
pub const MAX_HEADER_BYTES: usize = 64 << 10;
/// What a send leaves free for reserved properties, so that its dead letter fits the broker too.
pub const RESERVED_BYTES: usize = 4 << 10;
/// The messages in one send or receive.
pub const MAX_BATCH: usize = 10_000;
/// The [weight](Message::weight) that fills a response, a little under stock clients' 4 MiB.
pub const MAX_FRAME_WEIGHT: usize = (4 << 20) - (64 << 10);
pub const DEFAULT_PRIORITY: u32 = 4;

/// Covers both a message's fixed size in memory and a delivery's own fields on the wire.
const WEIGHT_OVERHEAD: usize = 512;
const PROPERTY_OVERHEAD: usize = 64;

impl Message {
    /// What the message costs in memory, and at most in a response.
    pub fn weight(&self) -> usize {
        self.encoded_len() + WEIGHT_OVERHEAD + self.properties.len() * PROPERTY_OVERHEAD
    }

    /// The encoded size of all but the body's own bytes.
    pub fn header_bytes(&self) -> usize {
        self.encoded_len() - self.body.len()
    }

    pub fn property(&self, name: &str) -> Option<Scalar<'_>> {
        self.properties.get(name)
    }

    pub fn text_property(&self, name: &str) -> Option<&str> {
        match self.property(name)? {
            Scalar::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn set_property(&mut self, name: &str, value: Value) {
        self.properties.set(name, value);
    }

    /// Takes off the server's own properties, which mean nothing where the message goes next.
    pub fn remove_reserved(&mut self) {
        self.properties.remove_starting_with(RESERVED_PREFIX);
    }

    /// When it was sent or, if that is later, became due; in milliseconds since 1970.
    pub fn waiting_since(&self) -> Option<i64> {
        self.send_time.iter().chain(&self.delivery_time).map(time::millis).max()
    }

    /// Whether the body is too large to go into a response.
    pub fn needs_stream(&self) -> bool {
        self.body.len() > MAX_INLINE_BODY || self.property(manifest::PROPERTY).is_some()
    }

    /// What a client sees of this message: no manifest, and no body if it needs a stream or
    /// `omit_body` is set.
    pub fn into_delivery(mut self, destination: &Destination, omit_body: bool) -> Delivery {
        let body_omitted = omit_body || self.needs_stream();
        let mut body_size = self.body.len() as u64;
        if body_omitted {
            if let Some(manifest) = Manifest::of(&self) {
                body_size = manifest.size.unwrap_or(0);
            }
            self.properties.remove(manifest::PROPERTY);
            self.body = Default::default();
        }
        Delivery {
            ack_id: String::new(),
            message: Some(self),
            destination: destination.as_str().to_owned(),
            delivery_count: 0,
            body_size,
            body_omitted,
        }
    }
}
