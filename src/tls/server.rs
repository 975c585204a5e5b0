//! The server's certificate, and the authorities of its clients.

use std::{path::PathBuf, sync::Arc};

use parking_lot::RwLock;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        self, ServerConfig, crypto::aws_lc_rs::default_provider, server::WebPkiClientVerifier,
    },
};

use super::{certificates, key, roots, unsupported, unusable};
use crate::error::Result;

#[derive(Clone)]
pub struct ServerFiles {
    pub chain: PathBuf,
    pub key: PathBuf,
    /// Without it, no client is asked for a certificate.
    pub client_ca: Option<PathBuf>,
    /// A client may also come without one.
    pub client_certificate_optional: bool,
}

/// Cheap to clone.
#[derive(Clone)]
pub struct ServerTls(Arc<(ServerFiles, RwLock<ServerConfig>)>);

impl ServerFiles {
    pub fn paths(&self) -> Vec<PathBuf> {
        [&self.chain, &self.key].into_iter().chain(&self.client_ca).cloned().collect()
    }

    pub fn requires_certificate(&self) -> bool {
        self.client_ca.is_some() && !self.client_certificate_optional
    }

    fn read(&self) -> Result<ServerConfig> {
        const CLIENT_CA: &str = "tls.client_ca_file";
        let provider = Arc::new(default_provider());
        let verifier = match &self.client_ca {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(path) => {
                let trusted = roots(certificates(CLIENT_CA, path)?);
                let strict = WebPkiClientVerifier::builder_with_provider(trusted, provider.clone());
                let optional = self.client_certificate_optional;
                let builder = if optional { strict.allow_unauthenticated() } else { strict };
                builder.build().map_err(unusable(CLIENT_CA, path))?
            }
        };
        ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unsupported)?
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates("tls.cert_file", &self.chain)?, key(&self.key)?)
            .map_err(|cause| match cause {
                rustls::Error::InconsistentKeys(_) => "it is not the certificate's key".into(),
                cause => cause.to_string(),
            })
            .map_err(unusable("tls.key_file", &self.key))
    }
}

impl ServerTls {
    pub fn open(files: ServerFiles) -> Result<Self> {
        let config = RwLock::new(files.read()?);
        Ok(Self(Arc::new((files, config))))
    }

    /// Reads the files again, for new connections. A failure changes nothing.
    pub fn reload(&self) -> Result<()> {
        let (files, config) = &*self.0;
        *config.write() = files.read()?;
        Ok(())
    }

    /// For one connection that speaks `protocol`.
    pub fn acceptor(&self, protocol: &[u8]) -> TlsAcceptor {
        let mut config = self.0.1.read().clone();
        config.alpn_protocols = vec![protocol.to_vec()];
        Arc::new(config).into()
    }
}
