//! The HTTP probes.

use axum::{Router, http::StatusCode, routing::get};
use tokio_util::sync::CancellationToken;

/// `/healthz` answers while the process does; `/readyz` until it starts `draining`.
pub fn router(draining: CancellationToken) -> Router {
    let ready = move || {
        std::future::ready(match draining.is_cancelled() {
            false => (StatusCode::OK, "ready\n"),
            true => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        })
    };
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready))
}
