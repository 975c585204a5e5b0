//! TLS from PEM files, for clients and for the server.

mod connector;
mod server;

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use tokio_rustls::rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs::default_provider,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
};

pub use self::{
    connector::{Connector, connector, endpoint},
    server::{ServerFiles, ServerTls},
};
use crate::error::{Error, Reason, Result};

/// The names of the protocols in a handshake.
pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

/// A client's files. They are read at each connect, so a renewed certificate needs no restart.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TlsFiles {
    /// The authorities to trust; the system's if absent.
    pub ca: Option<PathBuf>,
    /// The client's certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl TlsFiles {
    pub fn client_config(&self) -> Result<ClientConfig> {
        static SYSTEM: LazyLock<Arc<RootCertStore>> =
            LazyLock::new(|| roots(rustls_native_certs::load_native_certs().certs));
        let trusted = match &self.ca {
            Some(path) => roots(certificates("tls.ca_file", path)?),
            None => SYSTEM.clone(),
        };
        let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(unsupported)?
            .with_root_certificates(trusted);
        let Some((chain, path)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        builder
            .with_client_auth_cert(certificates("tls.cert_file", chain)?, key(path)?)
            .map_err(unusable("tls.key_file", path))
    }
}

fn roots(certificates: Vec<CertificateDer>) -> Arc<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    Arc::new(roots)
}

fn certificates(field: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .map_err(|cause| unusable(field, path)(pem_fault(cause)))?;
    if all.is_empty() {
        return Err(unusable(field, path)("it has no PEM certificate"));
    }
    Ok(all)
}

fn key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_file(path)
        .map_err(|cause| unusable("tls.key_file", path)(pem_fault(cause)))
}

/// The library's own words quote the line at fault, which may be the key.
fn pem_fault(cause: pem::Error) -> String {
    match cause {
        pem::Error::Io(cause) => cause.to_string(),
        pem::Error::NoItemsFound => "it has no unencrypted PEM key".into(),
        _ => "its PEM is malformed or cut short".into(),
    }
}

fn unusable<E: Display>(field: &str, path: &Path) -> impl FnOnce(E) -> Error {
    move |cause| Error::invalid(field, format!("cannot use {}: {cause}", path.display()))
}

fn unsupported(cause: impl Display) -> Error {
    Reason::Internal.because(format!("cannot set up TLS: {cause}"))
}
