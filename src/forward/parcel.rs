//! A message as the log keeps it.

use prost::Message as _;
use prost_types::Timestamp;

use crate::{
    message::{Destination, Manifest, Message, RESERVED_PREFIX, Scalar, Value, time},
    proto,
    provider::{Received, Tag},
    telemetry::TraceContext,
};

const PROPERTY: &str = "triggerd_forward";

/// What the log needs to know of a message, in a reserved property.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Label {
    #[prost(string, tag = "1")]
    pub destination: String,
    #[prost(fixed64, tag = "2")]
    pub epoch: u64,
    #[prost(uint64, tag = "3")]
    pub sequence: u64,
    #[prost(int64, tag = "4")]
    pub stored_millis: i64,
    /// When the agent's time to live ends.
    #[prost(int64, optional, tag = "5")]
    pub deadline_millis: Option<i64>,
    /// Which message quota it counts against.
    #[prost(uint64, tag = "6")]
    pub quota_generation: u64,
    /// These two are the far side's business, and would reorder the log.
    #[prost(uint32, optional, tag = "7")]
    pub priority: Option<u32>,
    #[prost(message, optional, tag = "8")]
    pub delivery_time: Option<Timestamp>,
}

/// A message that was taken from the log.
#[derive(Clone)]
pub struct Parcel {
    pub tag: Tag,
    pub label: Label,
    pub message: Message,
    /// It must not be forwarded any more.
    pub condemned: bool,
    pub weight: usize,
}

/// What the books and the log need once a parcel has gone.
#[derive(Clone, Copy)]
pub struct Receipt {
    pub tag: Tag,
    pub size: u64,
    pub quota_generation: u64,
}

impl Label {
    pub fn attach(&mut self, message: &mut Message) {
        self.priority = message.priority.take();
        self.delivery_time = message.delivery_time.take();
        message.set_property(PROPERTY, Value::BytesValue(self.encode_to_vec().into()));
    }

    /// Without one, the label names no destination, so the far side refuses the message.
    pub fn detach(message: &mut Message) -> Self {
        let label = match message.properties.get(PROPERTY) {
            Some(Scalar::Bytes(bytes)) => Self::decode(bytes).unwrap_or_default(),
            _ => Self::default(),
        };
        message.properties.remove(PROPERTY);
        (message.priority, message.delivery_time) = (label.priority, label.delivery_time);
        label
    }
}

impl Parcel {
    pub fn new(Received { tag, mut message, delivery_count }: Received) -> Self {
        let (weight, label) = (message.weight(), Label::detach(&mut message));
        Self { tag, label, message, condemned: delivery_count > 1, weight }
    }

    pub fn receipt(&self) -> Receipt {
        let quota_generation = self.label.quota_generation;
        Receipt { tag: self.tag, size: size(&self.message), quota_generation }
    }

    pub fn has_expired(&self, now_millis: i64) -> bool {
        let own = self.message.expire_time.as_ref().map(time::millis);
        own.into_iter().chain(self.label.deadline_millis).any(|end| end <= now_millis)
    }

    /// Its body is in the body store.
    pub fn is_large(&self) -> bool {
        Manifest::of(&self.message).is_some()
    }

    /// As the far side gets it. A large one has no body.
    pub fn into_proto(mut self) -> proto::Parcel {
        self.message.remove_reserved();
        let Label { epoch, sequence, destination, .. } = self.label;
        proto::Parcel { epoch, sequence, destination, message: Some(self.message) }
    }
}

/// The log's one queue.
pub fn outbox() -> Destination {
    Destination::queue("outbox")
}

pub fn body_size(message: &Message) -> u64 {
    Manifest::of(message).and_then(|manifest| manifest.size).unwrap_or(message.body.len() as u64)
}

/// What the quota and the maximum size count: the body, the user's properties, the correlation id
/// and the type. A trace context is left out, since the server may have added it.
pub fn size(message: &Message) -> u64 {
    let own = message.properties.iter().filter(|(name, _)| !name.starts_with(RESERVED_PREFIX));
    let properties = own.map(|(name, value)| name.len() + width(value));
    let headers = message.correlation_id.len() + message.r#type.len();
    let trace = TraceContext::of(message).into_iter().flat_map(TraceContext::fields);
    let trace: usize = trace.map(|(name, value)| name.len() + value.len()).sum();
    body_size(message) + (headers + properties.sum::<usize>() - trace) as u64
}

fn width(value: Scalar) -> usize {
    match value {
        Scalar::Text(text) => text.len(),
        Scalar::Bytes(bytes) => bytes.len(),
        Scalar::Bool(_) | Scalar::Byte(_) => 1,
        Scalar::Short(_) => 2,
        Scalar::Int(_) | Scalar::Float(_) => 4,
        Scalar::Long(_) | Scalar::Double(_) => 8,
    }
}
