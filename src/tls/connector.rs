//! Sockets for gRPC and HTTP clients, plain or with TLS.

use std::time::Duration;

use http::{Uri, uri::Authority};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use tokio::{net::TcpStream, time::timeout};
use tonic::transport::Endpoint;
use tower::{BoxError, ServiceExt, service_fn, util::BoxCloneSyncService};

use super::TlsFiles;

/// Covers the handshake.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

type Socket = MaybeHttpsStream<TokioIo<TcpStream>>;

/// It ignores the URI that it is given, since it leads to one place.
pub type Connector = BoxCloneSyncService<Uri, Socket, BoxError>;

/// Connects to `authority`, and with `tls` agrees on `protocol` there.
pub fn connector(
    authority: Authority,
    tls: Option<TlsFiles>,
    protocol: &'static [u8],
) -> Connector {
    Connector::new(service_fn(move |_| {
        let connecting = connect(authority.clone(), tls.clone(), protocol);
        async { timeout(CONNECT_TIMEOUT, connecting).await.map_err(|_| "it does not answer")? }
    }))
}

/// The endpoint for a gRPC channel to `origin` that is to go through a [`connector`].
pub fn endpoint(origin: Uri) -> Endpoint {
    // Told of https, tonic would add TLS of its own, which reads no file again.
    Endpoint::from_static("http://unused.invalid").origin(origin)
}

async fn connect(
    authority: Authority,
    tls: Option<TlsFiles>,
    protocol: &'static [u8],
) -> Result<Socket, BoxError> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    let uri = Uri::builder().scheme(scheme).authority(authority).path_and_query("/").build()?;
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    tcp.enforce_http(false);
    let Some(files) = tls else { return Ok(Socket::Http(tcp.oneshot(uri).await?)) };
    let mut config = files.client_config()?;
    config.alpn_protocols = vec![protocol.to_vec()];
    HttpsConnector::from((tcp, config)).oneshot(uri).await
}
