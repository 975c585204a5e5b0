//! The types generated from `proto/triggerd/v1`.
//!
//! They serve as the domain types too, so that a message is never converted between the socket
//! and the log.

#![allow(clippy::large_enum_variant)]

tonic::include_proto!("triggerd.v1");

/// The encoded `FileDescriptorSet` of the API, with its comments.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
