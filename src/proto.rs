//! The types generated from `proto/triggerd/v1`.
//!
//! They serve as the domain types too, so that a message is never converted between the socket
//! and the log.

#![allow(clippy::large_enum_variant)]

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, MessageDescriptor};

tonic::include_proto!("triggerd.v1");

/// The encoded `FileDescriptorSet` of the API, with its comments.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// A message type of the API, such as `Trigger`, for work on it by field name.
pub fn descriptor(name: &str) -> Option<MessageDescriptor> {
    static POOL: LazyLock<Option<DescriptorPool>> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).ok());
    POOL.as_ref()?.get_message_by_name(&format!("triggerd.v1.{name}"))
}
