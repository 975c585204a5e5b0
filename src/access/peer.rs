use std::{fmt, net::SocketAddr, str::FromStr, sync::Arc};

use x509_parser::{extensions::GeneralName, parse_x509_certificate};

/// The other end of a socket. Cheap to clone.
#[derive(Clone, Default)]
pub struct Peer(Arc<(Option<SocketAddr>, Vec<CertificateName>)>);

/// A name in a client certificate, written `cn:NAME`, `dns:NAME` or `uri:NAME`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CertificateName(String);

impl Peer {
    /// `certificate` is one that the handshake has verified, in DER.
    pub fn new(address: Option<SocketAddr>, certificate: Option<&[u8]>) -> Self {
        Self(Arc::new((address, certificate.and_then(names).unwrap_or_default())))
    }

    pub(super) fn names(&self) -> &[CertificateName] {
        &self.0.1
    }
}

fn names(der: &[u8]) -> Option<Vec<CertificateName>> {
    let (_, certificate) = parse_x509_certificate(der).ok()?;
    let alternatives = certificate.subject_alternative_name().ok()?;
    let alternatives = alternatives.iter().flat_map(|found| &found.value.general_names);
    let alternatives = alternatives.filter_map(|name| match name {
        GeneralName::DNSName(name) => Some(format!("dns:{name}")),
        GeneralName::URI(name) => Some(format!("uri:{name}")),
        _ => None,
    });
    let common = certificate.subject().iter_common_name();
    let common = common.filter_map(|name| Some(format!("cn:{}", name.as_str().ok()?)));
    Some(alternatives.chain(common).filter_map(|name| name.parse().ok()).collect())
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.0 {
            Some(address) => write!(f, "{address}")?,
            None => f.write_str("unix")?,
        }
        self.names().first().map_or(Ok(()), |name| write!(f, " {name}"))
    }
}

impl FromStr for CertificateName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once(':').filter(|(_, name)| !name.is_empty()) {
            Some(("dns", _)) => Ok(Self(text.to_ascii_lowercase())),
            Some(("cn" | "uri", _)) => Ok(Self(text.to_owned())),
            _ => Err("write a certificate's name as cn:NAME, dns:NAME or uri:NAME"),
        }
    }
}

impl fmt::Display for CertificateName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_debug().fmt(f)
    }
}
