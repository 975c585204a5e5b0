//! The server's log.

use std::io::{self, IsTerminal};

use serde::Deserialize;
use tracing::{Level, Metadata};
use tracing_subscriber::{EnvFilter, filter::filter_fn, prelude::*};

const LEVELS: &str = "warn,triggerd=info";
/// These clients log each expected refusal as an error, and again at each retry.
const SILENCED: &str = "lapin=off,async_nats::connector=off";
/// A quieter log still has the administrative changes.
const AUDIT: &str = "triggerd::audit=info";

#[derive(Clone, Copy, Default, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

pub fn start(format: LogFormat) {
    let levels = std::env::var(EnvFilter::DEFAULT_ENV).ok().filter(|levels| !levels.is_empty());
    let levels = levels.as_deref().unwrap_or(LEVELS);
    let filter = EnvFilter::new(format!("{SILENCED},{AUDIT},{levels}"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // A program that embeds the server keeps the log that it has set up.
    let _ = match format {
        LogFormat::Text => {
            let logs = logs.with_target(false).with_ansi(io::stderr().is_terminal());
            logs.finish().with(filter_fn(is_discreet)).try_init()
        }
        LogFormat::Json => {
            let logs = logs.json().flatten_event(true).with_span_list(false);
            logs.finish().with(filter_fn(is_discreet)).try_init()
        }
    };
}

/// Below warnings, libraries log frames, headers and queries, with their passwords and bodies.
fn is_discreet(line: &Metadata) -> bool {
    line.target().starts_with("triggerd") || *line.level() <= Level::WARN
}
