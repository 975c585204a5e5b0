//! The server's log.

use std::io::{self, IsTerminal};

use serde::Deserialize;
use tracing_subscriber::EnvFilter;

const LEVELS: &str = "warn,triggerd=info";
/// These clients log each expected refusal as an error, and again at each retry.
const SILENCED: &str = "lapin=off,async_nats::connector=off";
/// At the debug level the exporter would show its endpoint and what the collector answers.
const LIMITED: &str = "opentelemetry=warn";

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
    let filter = EnvFilter::new(format!("{SILENCED},{LIMITED},{levels}"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(io::stderr);
    // A program that embeds the server keeps the log that it has set up.
    let _ = match format {
        LogFormat::Text => logs.with_target(false).with_ansi(io::stderr().is_terminal()).try_init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).try_init(),
    };
}
