//! The types generated from `proto/triggerd/v1`.
//!
//! They serve as the domain types too, so that a message is never converted between the socket
//! and the log.

#![allow(clippy::large_enum_variant)]

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, MessageDescriptor};

pub use crate::message::Message;

tonic::include_proto!("triggerd.v1");

/// The encoded `FileDescriptorSet` of the API, with its comments.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The API's services and types, for work on them by name.
pub fn pool() -> Option<&'static DescriptorPool> {
    static POOL: LazyLock<Option<DescriptorPool>> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).ok());
    POOL.as_ref()
}

/// A message type of the API, such as `Trigger`.
pub fn descriptor(name: &str) -> Option<MessageDescriptor> {
    pool()?.get_message_by_name(&format!("triggerd.v1.{name}"))
}
