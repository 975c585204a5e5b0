//! The sockets that the server listens on.

use std::{
    fs::{self, Permissions},
    io,
    net::SocketAddr,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use axum::serve;
use futures_util::stream;
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixSocket, UnixStream};
use tokio_util::sync::CancellationToken;
use tonic::{service::Routes, transport::Server};

use super::{
    gather::Gathering,
    handshakes::Handshakes,
    seats::{self, Seats},
    security_config::SocketAccess,
    socket::Socket,
};
use crate::{
    access::Peer,
    api,
    error::{Error, Reason, Result},
    tls::{self, ServerTls},
    transport::{Address, FRAME_BYTES},
};

/// What one call, and one connection, may send ahead of what the server has read. The second is
/// far larger, so that a call that has to wait does not hold up the acknowledgements beside it.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;
const MAX_CALLS_A_CONNECTION: u32 = 4096;
const MAX_METADATA_BYTES: u32 = 16 << 10;
/// Finds dead clients, which would otherwise keep their deliveries.
const KEEPALIVE: Duration = Duration::from_secs(20);
const UNIX_BACKLOG: u32 = 1024;

/// How a listener is protected.
pub struct Door {
    /// For TCP only.
    pub tls: Option<ServerTls>,
    /// What it has that confines it to loopback, such as "no TLS".
    pub lacks: Option<&'static str>,
    pub sockets: SocketAccess,
}

pub enum Listener {
    Tcp(TcpListener),
    Tls(TcpListener, Handshakes),
    Unix(UnixListener, SocketFile),
}

/// Removed on drop.
pub struct SocketFile(PathBuf);

impl Door {
    /// Refuses an address that it does not protect well enough, and resolves any other.
    pub async fn check(&self, address: &Address) -> Result<Vec<std::net::SocketAddr>> {
        let Address::Tcp(authority) = address else { return Ok(Vec::new()) };
        let failed = |cause| cannot_listen(address, &cause);
        let resolved: Vec<_> = tokio::net::lookup_host(authority).await.map_err(failed)?.collect();
        let remote = resolved.iter().any(|address| !address.ip().is_loopback());
        if let Some(lacks) = self.lacks.filter(|_| remote) {
            return Err(Reason::PermissionDenied.because(format!(
                "{address} can be reached from other machines, and the server has \
                         {lacks}; configure tls and users, listen on loopback (--probes-listen \
                         exposes the probes alone), or pass --allow-remote"
            )));
        }
        Ok(resolved)
    }
}

fn cannot_listen(address: &Address, cause: &io::Error) -> Error {
    Error::io(Reason::InvalidArgument, format!("listen on {address}"), cause)
}

impl Listener {
    pub async fn bind(address: &Address, door: &Door, protocol: &'static [u8]) -> Result<Self> {
        let failed = |cause| cannot_listen(address, &cause);
        match address {
            Address::Tcp(_) => {
                let resolved = door.check(address).await?;
                let listener = TcpListener::bind(&resolved[..]).await.map_err(failed)?;
                Ok(match door.tls.clone() {
                    Some(tls) => Self::Tls(listener, Handshakes::new(tls, protocol)),
                    None => Self::Tcp(listener),
                })
            }
            Address::Unix(path) => Self::bind_unix(path, door.sockets).await.map_err(failed),
        }
    }

    pub async fn for_http(address: Option<Address>, door: &Door) -> Result<Option<Self>> {
        let Some(address) = address else { return Ok(None) };
        Self::bind(&address, door, tls::HTTP1).await.map(Some)
    }

    async fn bind_unix(path: &Path, SocketAccess(mode): SocketAccess) -> io::Result<Self> {
        remove_if_stale(path).await?;
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        let file = SocketFile(path.to_owned());
        // Before it listens, so that nobody gets in under the default mode.
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        Ok(Self::Unix(socket.listen(UNIX_BACKLOG)?, file))
    }

    /// With the port that the system chose, if 0 was asked for.
    pub fn address(&self) -> String {
        match self {
            Self::Tcp(listener) | Self::Tls(listener, _) => {
                listener.local_addr().map(|a| a.to_string()).unwrap_or_default()
            }
            Self::Unix(_, file) => Address::Unix(file.0.clone()).to_string(),
        }
    }

    pub async fn serve_grpc(
        self,
        routes: Routes,
        guard: api::Guard,
        intake: api::Intake,
        stop: CancellationToken,
    ) {
        let router = Server::builder()
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_concurrent_streams(MAX_CALLS_A_CONNECTION)
            .http2_max_header_list_size(MAX_METADATA_BYTES)
            .http2_keepalive_interval(Some(KEEPALIVE))
            .http2_keepalive_timeout(Some(KEEPALIVE))
            .layer(tower::layer::layer_fn(api::CountCalls))
            .layer(guard)
            .layer(intake)
            .add_routes(routes);
        let incoming = stream::unfold(Seats::new(self, seats::in_http2), async |mut listener| {
            let (socket, _) = serve::Listener::accept(&mut listener).await;
            let socket = Socket { io: Box::new(Gathering::new(socket.io)), ..socket };
            Some((io::Result::Ok(socket), listener))
        });
        if let Err(cause) = router.serve_with_incoming_shutdown(incoming, stop.cancelled()).await {
            tracing::error!(%cause, "the gRPC listener failed");
        }
    }

    pub async fn serve_http(self, router: axum::Router, stop: CancellationToken) {
        super::http::serve(Seats::new(self, seats::in_http1), router, stop).await;
    }

    /// Accepts through axum, which pauses instead of spinning when file descriptors run out.
    pub async fn accept(&mut self) -> Socket {
        match self {
            Self::Tcp(listener) => {
                let (io, from) = accept_tcp(listener).await;
                Socket { io: Box::new(io), peer: Peer::new(Some(from), None), seat: None }
            }
            Self::Tls(listener, handshakes) => loop {
                tokio::select! {
                    Some(socket) = handshakes.next() => break socket,
                    (io, from) = accept_tcp(listener) => handshakes.begin(io, from),
                }
            },
            Self::Unix(listener, _) => {
                let (io, _) = serve::Listener::accept(listener).await;
                Socket { io: Box::new(io), peer: Peer::default(), seat: None }
            }
        }
    }
}

async fn accept_tcp(listener: &mut TcpListener) -> (TcpStream, SocketAddr) {
    let (socket, from) = serve::Listener::accept(listener).await;
    // Without this, small responses wait for the client's acknowledgement.
    let _ = socket.set_nodelay(true);
    (socket, from)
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
