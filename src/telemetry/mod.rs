//! Traces, logs, and the metrics that must be counted as things happen.
//!
//! All three belong to the process and are off until [`Telemetry::start`]. The metrics that can be
//! read from a status are not here: the API reads them when it is scraped.

mod context;
mod export;
mod logs;
pub mod meters;
mod processing;
pub mod sheet;
mod span;
mod watch;

use std::time::Duration;

use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::task::spawn_blocking;

pub use self::{
    context::{TRACEPARENT, TRACESTATE, TraceContext, trace_id},
    logs::LogFormat,
    processing::Processing,
    watch::{Watch, dead_letters, note_received},
};

/// How long the last spans get, in case the collector is away.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Traces follow the `OTEL_*` variables. A fault in those is logged and stops no message.
    pub async fn start(log_format: LogFormat, metrics: bool) -> Self {
        logs::start(log_format);
        meters::set_enabled(metrics);
        // The HTTP exporter's client blocks.
        let started = spawn_blocking(export::start).await.unwrap_or(Ok(None));
        Self(started.unwrap_or_else(|cause| {
            tracing::error!(%cause, "cannot export traces");
            None
        }))
    }

    /// Exports the spans that wait.
    pub async fn stop(self) {
        let Some(provider) = self.0 else { return };
        let flushed = spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_LIMIT)).await;
        if !matches!(flushed, Ok(Ok(()))) {
            tracing::warn!("the last spans did not reach the collector");
        }
    }
}
