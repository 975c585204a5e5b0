//! The sockets that the server listens on.

use std::{
    fs, io,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    time::Duration,
};

use axum::serve::ListenerExt;
use futures_util::{Stream, stream};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio_util::sync::CancellationToken;
use tonic::{service::Routes, transport::Server};
use tower::util::{MapRequestLayer, MapResponseLayer};

use crate::{
    api,
    budget::Budget,
    error::{Error, Reason, Result},
    transport::{Address, FRAME_BYTES},
};

/// What one call, and one connection, may send ahead of what the server has read. The second is
/// far larger, so that a call that has to wait does not hold up the acknowledgements beside it.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;
const MAX_CALLS_A_CONNECTION: u32 = 4096;
/// Finds dead clients, which would otherwise keep their deliveries.
const KEEPALIVE: Duration = Duration::from_secs(20);

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

/// Removed on drop.
pub struct SocketFile(PathBuf);

impl Listener {
    pub async fn bind(address: &Address, allow_remote: bool) -> Result<Self> {
        let failed =
            |cause| Error::io(Reason::InvalidArgument, format!("listen on {address}"), &cause);
        match address {
            Address::Tcp(authority) => {
                let resolved: Vec<_> =
                    tokio::net::lookup_host(authority).await.map_err(failed)?.collect();
                if !allow_remote && resolved.iter().any(|address| !address.ip().is_loopback()) {
                    return Err(Reason::PermissionDenied.because(format!(
                        "{address} can be reached from other machines, and the server has no TLS \
                         or authentication; listen on loopback, or pass --allow-remote"
                    )));
                }
                Ok(Self::Tcp(TcpListener::bind(&resolved[..]).await.map_err(failed)?))
            }
            Address::Unix(path) => {
                remove_if_stale(path).await.map_err(failed)?;
                Ok(Self::Unix(UnixListener::bind(path).map_err(failed)?, SocketFile(path.clone())))
            }
        }
    }

    /// With the port that the system chose, if 0 was asked for.
    pub fn address(&self) -> String {
        match self {
            Self::Tcp(listener) => listener.local_addr().map(|a| a.to_string()).unwrap_or_default(),
            Self::Unix(_, file) => Address::Unix(file.0.clone()).to_string(),
        }
    }

    pub async fn serve_grpc(
        self,
        routes: Routes,
        budget: Budget,
        intake: api::Intake,
        stop: CancellationToken,
    ) {
        let meter = move |response| api::meter(api::explain_oversize(response), budget.clone());
        let router = Server::builder()
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_concurrent_streams(MAX_CALLS_A_CONNECTION)
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(KEEPALIVE))
            .layer(tower::layer::layer_fn(api::CountCalls))
            .layer(MapRequestLayer::new(move |request| intake.count(request)))
            .layer(MapResponseLayer::new(meter))
            .add_routes(routes);
        let served = match self {
            Self::Tcp(listener) => {
                // Without this, small responses wait for the client's acknowledgement.
                let prompt = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
                router.serve_with_incoming_shutdown(incoming(prompt), stop.cancelled()).await
            }
            Self::Unix(listener, _file) => {
                router.serve_with_incoming_shutdown(incoming(listener), stop.cancelled()).await
            }
        };
        if let Err(cause) = served {
            tracing::error!(%cause, "the gRPC listener failed");
        }
    }

    pub async fn serve_http(self, router: axum::Router, stop: CancellationToken) {
        let stop = stop.cancelled_owned();
        let served = match self {
            Self::Tcp(listener) => axum::serve(listener, router).with_graceful_shutdown(stop).await,
            Self::Unix(listener, _file) => {
                axum::serve(listener, router).with_graceful_shutdown(stop).await
            }
        };
        if let Err(cause) = served {
            tracing::error!(%cause, "the HTTP listener failed");
        }
    }
}

/// Accepts through axum, which pauses instead of spinning when file descriptors run out.
fn incoming<L: axum::serve::Listener>(listener: L) -> impl Stream<Item = io::Result<L::Io>> {
    stream::unfold(listener, async |mut listener| Some((Ok(listener.accept().await.0), listener)))
}

/// A killed server leaves its socket file behind.
async fn remove_if_stale(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
    let refused = |cause: io::Error| cause.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).await.is_err_and(refused) {
        fs::remove_file(path)?;
    }
    Ok(())
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // One that stays is removed at the next start.
        let _ = fs::remove_file(&self.0);
    }
}
