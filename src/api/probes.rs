//! The HTTP probes and `/metrics`.
//!
//! Neither probe asks a broker or a database. An unready sidecar takes its pod out of service, and
//! one broker's outage would do that to all pods at once.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::get,
};
use tokio_util::sync::CancellationToken;

use super::{Api, metrics::Metrics};
use crate::telemetry::{meters, sheet};

const STARTING: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "starting\n");

/// They answer from before the stores are opened, which may take long. Cheap to clone.
#[derive(Clone)]
pub struct Probes {
    started: Arc<OnceLock<Started>>,
    draining: CancellationToken,
}

struct Started {
    metrics: Metrics,
    ready: CancellationToken,
}

impl Probes {
    pub fn new(draining: CancellationToken) -> Self {
        super::metrics::note_start();
        Self { started: Arc::default(), draining }
    }

    /// The server is ready once `ready` is cancelled.
    pub fn set_started(&self, api: &Api, data_dir: &Path, ready: CancellationToken) {
        let metrics = Metrics::new(api.clone(), data_dir.to_owned());
        self.started.get_or_init(|| Started { metrics, ready });
    }

    pub fn router(&self) -> Router {
        Router::new()
            .route("/healthz", get(async || "ok\n"))
            .route("/readyz", get(readiness))
            .route("/metrics", get(metrics))
            .with_state(self.clone())
    }
}

async fn readiness(State(probes): State<Probes>) -> (StatusCode, &'static str) {
    match probes.started.get() {
        _ if probes.draining.is_cancelled() => (StatusCode::SERVICE_UNAVAILABLE, "draining\n"),
        Some(started) if started.ready.is_cancelled() => (StatusCode::OK, "ready\n"),
        _ => STARTING,
    }
}

async fn metrics(State(probes): State<Probes>) -> Response {
    if !meters::are_enabled() {
        return (StatusCode::NOT_FOUND, "metrics are turned off\n").into_response();
    }
    let Some(started) = probes.started.get() else { return STARTING.into_response() };
    match started.metrics.scrape().await {
        Ok(text) => ([(CONTENT_TYPE, sheet::CONTENT_TYPE)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
