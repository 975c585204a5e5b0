//! Sockets to brokers, plain or with TLS.

use std::{
    fmt::{Debug, Display},
    sync::Arc,
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, rustls::pki_types::ServerName};

use super::unavailable;
use crate::error::Result;
pub use crate::tls::TlsFiles;

pub trait Socket: AsyncRead + AsyncWrite + Debug + Send + Sync + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Debug + Send + Sync + Unpin + 'static> Socket for T {}

pub(super) async fn dial(host: &str, port: u16, tls: Option<&TlsFiles>) -> Result<Box<dyn Socket>> {
    let failed = |cause: &dyn Display| unavailable(format_args!("connect to {host}:{port}"), cause);
    let socket = TcpStream::connect((host, port)).await.map_err(|cause| failed(&cause))?;
    socket.set_nodelay(true).map_err(|cause| failed(&cause))?;
    let Some(files) = tls else { return Ok(Box::new(socket)) };
    let name = ServerName::try_from(host.to_owned()).map_err(|cause| failed(&cause))?;
    let connector = TlsConnector::from(Arc::new(files.client_config()?));
    Ok(Box::new(connector.connect(name, socket).await.map_err(|cause| failed(&cause))?))
}
