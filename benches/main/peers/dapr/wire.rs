//! The fields that the benchmark uses of Dapr's gRPC messages.

use std::collections::HashMap;

use bytes::Bytes;
use prost::Message;

pub type Metadata = HashMap<String, String>;

#[derive(Clone, Message)]
pub struct Publish {
    #[prost(string, tag = "1")]
    pub component: String,
    #[prost(string, tag = "2")]
    pub topic: String,
    #[prost(message, repeated, tag = "3")]
    pub entries: Vec<Entry>,
    #[prost(map = "string, string", tag = "4")]
    pub metadata: Metadata,
}

#[derive(Clone, Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub body: Bytes,
}

#[derive(Clone, Message)]
pub struct Published {
    #[prost(message, repeated, tag = "1")]
    pub failures: Vec<Failure>,
}

#[derive(Clone, Message)]
pub struct Failure {
    #[prost(string, tag = "2")]
    pub error: String,
}

#[derive(Clone, Message)]
pub struct Subscriptions {
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Subscription>,
}

#[derive(Clone, Message)]
pub struct Subscription {
    #[prost(string, tag = "1")]
    pub component: String,
    #[prost(string, tag = "2")]
    pub topic: String,
    #[prost(map = "string, string", tag = "3")]
    pub metadata: Metadata,
    #[prost(message, optional, tag = "7")]
    pub bulk: Option<Bulk>,
}

#[derive(Clone, Message)]
pub struct Bulk {
    #[prost(bool, tag = "1")]
    pub enabled: bool,
    #[prost(uint32, tag = "2")]
    pub most_messages: u32,
    #[prost(uint32, tag = "3")]
    pub most_wait_ms: u32,
}

#[derive(Clone, Message)]
pub struct Deliveries {
    #[prost(message, repeated, tag = "2")]
    pub all: Vec<Delivery>,
}

#[derive(Clone, Message)]
pub struct Delivery {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bytes = "bytes", tag = "2")]
    pub body: Bytes,
}

#[derive(Clone, Message)]
pub struct Outcomes {
    #[prost(message, repeated, tag = "1")]
    pub all: Vec<Outcome>,
}

/// Without a status, it is a success.
#[derive(Clone, Message)]
pub struct Outcome {
    #[prost(string, tag = "1")]
    pub id: String,
}

/// The first has a subscription, and each later one an answer.
#[derive(Clone, Message)]
pub struct StreamRequest {
    #[prost(message, optional, tag = "1")]
    pub subscription: Option<Subscription>,
    #[prost(message, optional, tag = "2")]
    pub processed: Option<Processed>,
}

#[derive(Clone, Message)]
pub struct Processed {
    #[prost(string, tag = "1")]
    pub id: String,
    /// A status with no fields.
    #[prost(message, optional, tag = "2")]
    pub success: Option<()>,
}

#[derive(Clone, Message)]
pub struct StreamResponse {
    #[prost(message, optional, tag = "2")]
    pub event: Option<Event>,
}

#[derive(Clone, Message)]
pub struct Event {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(bytes = "bytes", tag = "7")]
    pub body: Bytes,
}
