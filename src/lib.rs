//! A gRPC sidecar for managed messaging: triggers, consumers and resumable streams.
//!
//! The binary is a thin shell over this library. To add a broker, implement
//! [`provider::Provider`].

pub mod access;
pub mod api;
pub mod backoff;
pub mod body;
pub mod budget;
mod changes;
pub mod cli;
pub mod connection;
pub mod console;
pub mod consumer;
pub mod context;
pub mod dead_letters;
pub mod declaration;
mod definition;
mod disk;
pub mod durables;
pub mod error;
pub mod file_watch;
pub mod filter;
pub mod forward;
#[cfg(test)]
mod fuzzing;
pub mod message;
mod panics;
#[cfg(feature = "postgres")]
pub mod postgres;
pub mod producer;
pub mod proto;
pub mod provider;
pub mod receiver;
pub mod selector;
pub mod server;
pub mod state;
pub mod telemetry;
#[cfg(test)]
mod testing;
pub mod tls;
pub mod transport;
pub mod trigger;
