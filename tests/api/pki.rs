//! Certificates for the tests.

// Which helpers are used depends on the features.
#![allow(dead_code)]

use std::{fs, path::Path};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SanType};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

/// The `tls` section that goes with [`Authority::equip`].
pub const MUTUAL_TLS: &str =
    "tls: {cert_file: server.pem, key_file: server.key, client_ca_file: ca.pem}";

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn generate() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("ca{}", rand::random::<u64>()));
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// Each of `others` is a URI, an IP address or a DNS name.
    pub fn issue(&self, common_name: &str, others: &[&str]) -> Pair {
        let (uris, hosts): (Vec<_>, Vec<_>) =
            others.iter().map(|name| name.to_string()).partition(|name| name.contains("://"));
        let mut params = CertificateParams::new(hosts).unwrap();
        let uris = uris.into_iter().map(|uri| SanType::URI(uri.try_into().unwrap()));
        params.subject_alt_names.extend(uris);
        params.distinguished_name.push(DnType::CommonName, common_name);
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.0).unwrap().pem();
        Pair { certificate, key: key.serialize_pem() }
    }

    /// For a server at `address`, and at `localhost`.
    pub fn issue_for(&self, address: &str) -> Pair {
        self.issue("server", &[address.rsplit_once(':').unwrap().0, "localhost"])
    }

    /// Writes `ca.pem`, and the pairs `server` for `address` and `client` with that common name.
    pub fn equip(&self, dir: &Path, address: &str) {
        fs::write(dir.join("ca.pem"), self.pem()).unwrap();
        self.issue_for(address).write(dir, "server");
        self.issue("client", &[]).write(dir, "client");
    }
}

impl Pair {
    /// As `NAME.pem` and `NAME.key`.
    pub fn write(&self, dir: &Path, name: &str) {
        fs::write(dir.join(format!("{name}.pem")), &self.certificate).unwrap();
        fs::write(dir.join(format!("{name}.key")), &self.key).unwrap();
    }

    pub fn read(dir: &Path, name: &str) -> Self {
        let read = |kind| fs::read_to_string(dir.join(format!("{name}.{kind}"))).unwrap();
        Self { certificate: read("pem"), key: read("key") }
    }
}

/// A stock client that trusts `ca` and shows `identity`.
pub fn tls_channel(address: &str, ca: &str, identity: Option<&Pair>) -> Channel {
    let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca));
    if let Some(pair) = identity {
        tls = tls.identity(Identity::from_pem(&pair.certificate, &pair.key));
    }
    let endpoint = Channel::from_shared(format!("https://{address}")).unwrap();
    endpoint.tls_config(tls).unwrap().connect_lazy()
}
