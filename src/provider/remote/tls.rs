//! Sockets to brokers, plain or with TLS.

use std::{
    fmt::{Debug, Display},
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::aws_lc_rs::default_provider,
        pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    },
};

use super::unavailable;
use crate::error::{Error, Result};

pub trait Socket: AsyncRead + AsyncWrite + Debug + Send + Sync + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Debug + Send + Sync + Unpin + 'static> Socket for T {}

/// PEM files. They are read at each connect, so a renewed certificate needs no restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TlsFiles {
    /// The authorities to trust; the system's if absent.
    pub ca: Option<PathBuf>,
    /// The client's certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl TlsFiles {
    pub fn client_config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca {
            Some(path) => certificates("tls.ca_file", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(|cause| unavailable("set up TLS", cause))?
            .with_root_certificates(roots);
        let Some((chain, path)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let chain = certificates("tls.cert_file", chain)?;
        let key = PrivateKeyDer::from_pem_file(path).map_err(unusable("tls.key_file", path))?;
        builder.with_client_auth_cert(chain, key).map_err(unusable("tls.key_file", path))
    }
}

fn certificates(field: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(unusable(field, path))?;
    if all.is_empty() {
        return Err(unusable(field, path)("it has no PEM certificate"));
    }
    Ok(all)
}

fn unusable<E: Display>(field: &str, path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::invalid(field, format!("cannot use {}: {cause}", path.display()))
}

pub(super) async fn dial(host: &str, port: u16, tls: Option<&TlsFiles>) -> Result<Box<dyn Socket>> {
    let failed = |cause: &dyn Display| unavailable(format_args!("connect to {host}:{port}"), cause);
    let socket = TcpStream::connect((host, port)).await.map_err(|cause| failed(&cause))?;
    socket.set_nodelay(true).map_err(|cause| failed(&cause))?;
    let Some(files) = tls else { return Ok(Box::new(socket)) };
    let name = ServerName::try_from(host.to_owned()).map_err(|cause| failed(&cause))?;
    let connector = TlsConnector::from(Arc::new(files.client_config()?));
    Ok(Box::new(connector.connect(name, socket).await.map_err(|cause| failed(&cause))?))
}
