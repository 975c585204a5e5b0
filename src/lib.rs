//! A gRPC sidecar for managed messaging: triggers, consumers and resumable streams.
//!
//! The binary is a thin shell over this library. To add a broker, implement
//! [`provider::Provider`].

pub mod body;
pub mod budget;
pub mod cli;
pub mod connection;
pub mod error;
pub mod filter;
pub mod message;
pub mod producer;
pub mod proto;
pub mod provider;
pub mod selector;
pub mod state;
#[cfg(test)]
mod testing;
pub mod transport;
