//! Serving HTTP/1. `axum::serve` cannot limit how long a connection stays idle.

use std::{pin::pin, time::Duration};

use axum::{Extension, Router, extract::ConnectInfo, serve::Listener as _};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tower::Layer;

use super::{seats::Seats, socket::Socket};

/// For a request's headers, from the end of the response before it.
const IDLE_LIMIT: Duration = Duration::from_secs(10);

/// Returns after `stop`, once the responses under way have ended.
pub async fn serve(mut seats: Seats, router: Router, stop: CancellationToken) {
    let connections = TaskTracker::new();
    while let Some((socket, ())) = stop.run_until_cancelled(seats.accept()).await {
        connections.spawn(converse(socket, router.clone(), stop.clone()));
    }
    drop(seats);
    connections.close();
    connections.wait().await;
}

async fn converse(socket: Socket, router: Router, stop: CancellationToken) {
    let service = Extension(ConnectInfo(socket.peer.clone())).layer(router);
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_LIMIT)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(service));
    let mut connection = pin!(connection);
    if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        // A connection's failure concerns only its client.
        let _ = connection.await;
    }
}
