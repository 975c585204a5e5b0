//! Tests of the real binary, through its API and its commands.

mod big_file;
mod brokers;
mod cli;
mod cli_apply;
mod cli_coverage;
mod cli_inspect;
mod cli_resume;
mod cli_trigger;
mod cli_work;
mod clients;
mod configuration;
mod console;
mod consumers;
mod declared;
mod faults;
mod forward_failures;
mod forward_outages;
mod forward_receiving;
mod forward_rig;
mod forward_settings;
mod full_disk;
mod harness;
#[cfg(target_os = "linux")]
mod history;
mod keeping;
#[cfg(target_os = "linux")]
mod limits;
mod pki;
mod receivers;
mod receiving;
mod security;
mod sending;
mod serving;
mod source_directory;
mod source_heartbeat;
mod source_listener;
mod source_log;
mod source_rig;
#[cfg(target_os = "linux")]
mod stalled_clients;
mod streaming;
mod telemetry;
mod trigger_dead_letters;
mod trigger_definitions;
mod trigger_delivery;
mod trigger_duplicates;
mod trigger_endpoints;
mod trigger_grpcurl;
mod trigger_joins;
mod trigger_orders;
mod trigger_outcomes;
mod trigger_rig;
mod trigger_routing;
mod trigger_sending;
mod trigger_states;
