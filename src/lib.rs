//! A gRPC sidecar for managed messaging: triggers, consumers and resumable streams.
//!
//! The binary is a thin shell over this library. To add a broker, implement the traits of
//! [`provider::remote`].

mod access;
mod api;
pub mod backoff;
pub mod body;
pub mod budget;
mod changes;
pub mod cli;
mod connection;
mod console;
mod consumer;
mod context;
mod dead_letters;
mod declaration;
mod definition;
mod disk;
mod durables;
pub mod error;
mod file_watch;
mod filter;
mod forward;
#[cfg(test)]
mod fuzzing;
pub mod message;
mod numbered;
mod panics;
#[cfg(feature = "postgres")]
pub mod postgres;
mod producer;
pub mod proto;
pub mod provider;
mod receiver;
mod scheduling;
pub mod selector;
pub mod server;
pub mod state;
pub mod telemetry;
#[cfg(test)]
mod testing;
pub mod tls;
pub mod transport;
mod trigger;
