//! Tests of the real binary, through its API and its commands.

mod cli;
mod cli_resume;
mod cli_trigger;
mod cli_work;
mod harness;
mod trigger_delivery;
