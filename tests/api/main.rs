//! Tests of the real binary, through its API and its commands.

mod harness;
mod trigger_delivery;
