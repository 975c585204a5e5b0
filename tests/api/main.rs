//! Tests of the real binary, through its API and its commands.

mod cli;
mod cli_resume;
mod cli_trigger;
mod cli_work;
mod configuration;
mod harness;
mod trigger_delivery;
mod trigger_endpoints;
