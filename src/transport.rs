//! Where a server is, and how a client connects to it.

use std::{fmt, net::IpAddr, path::PathBuf, str::FromStr, time::Duration};

use http::{Uri, uri::Authority};
use serde::{Deserialize, Deserializer, de};
use tonic::{
    Request, Status,
    metadata::MetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

use crate::{
    access::TokenSource,
    error::{Error, Reason, Result, quote},
    tls::{self, Connector, TlsFiles},
};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7420";

/// One chunk of a stream fits in one HTTP/2 frame.
pub const FRAME_BYTES: u32 = 1 << 20;
pub const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// Far above the stream window, so that stalled streams do not hold up their neighbours.
pub const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(20);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);

/// Written as `host:port`, `http://host:port`, `unix:PATH` or `unix://PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// `host:port`.
    Tcp(String),
    Unix(PathBuf),
}

/// A server, and what a client shows it.
#[derive(Clone)]
pub struct Target {
    pub address: Address,
    tls: Option<TlsFiles>,
    token: Option<TokenSource>,
}

/// A channel whose calls carry the target's token.
pub type Link = InterceptedService<Channel, Bearer>;

/// Reads a token file at each call, so that a renewed token needs no restart.
#[derive(Clone)]
pub struct Bearer(Option<TokenSource>);

impl Address {
    /// A client's endpoint without TLS, tuned for streams.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let uri = match self {
            Self::Tcp(authority) => format!("http://{authority}"),
            Self::Unix(path) => format!("unix://{}", path.display()),
        };
        Endpoint::from_shared(uri).map(tuned).map_err(|_| self.unusable())
    }

    /// Whether what is sent there stays on this machine.
    fn is_local(&self) -> bool {
        let Self::Tcp(authority) = self else { return true };
        let host = authority.rsplit_once(':').map_or("", |(host, _)| host.trim_matches(['[', ']']));
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }

    fn unusable(&self) -> Error {
        malformed(&self.to_string(), "is not a host and a port")
    }
}

impl Target {
    /// Refuses a token that would cross a network in clear, unless that is allowed.
    pub fn new(
        address: Address,
        tls: Option<TlsFiles>,
        token: Option<TokenSource>,
        allow_clear_token: bool,
    ) -> Result<Self> {
        // The server has no TLS on a Unix socket.
        let tls = tls.filter(|_| matches!(address, Address::Tcp(_)));
        tls.as_ref().map(TlsFiles::client_config).transpose()?;
        token.as_ref().map(TokenSource::first).transpose()?;
        if token.is_some() && tls.is_none() && !address.is_local() && !allow_clear_token {
            return Err(Reason::InvalidArgument.because(format!(
                "the token would go to {address} in clear; use TLS, or --allow-clear-token \
                 (allow_clear_token in a configuration)"
            )));
        }
        Ok(Self { address, tls, token })
    }

    pub fn tls(&self) -> Option<&TlsFiles> {
        self.tls.as_ref()
    }

    pub fn token(&self) -> Option<&TokenSource> {
        self.token.as_ref()
    }

    /// Fails at once if nothing answers. The link reconnects on the call after a break.
    pub async fn connect(&self) -> Result<Link> {
        let channel = match self.way()? {
            (endpoint, Some(connector)) => endpoint.connect_with_connector(connector).await,
            (endpoint, None) => endpoint.connect().await,
        };
        let channel = channel.map_err(|cause| {
            let causes =
                std::iter::successors(Some(&cause as &dyn std::error::Error), |e| e.source());
            Reason::BrokerUnavailable.because(causes.last().unwrap_or(&cause).to_string())
        })?;
        Ok(Link::new(channel, Bearer(self.token.clone())))
    }

    /// Connects on the first call.
    pub fn connect_lazy(&self) -> Result<Link> {
        let channel = match self.way()? {
            (endpoint, Some(connector)) => endpoint.connect_with_connector_lazy(connector),
            (endpoint, None) => endpoint.connect_lazy(),
        };
        Ok(Link::new(channel, Bearer(self.token.clone())))
    }

    fn way(&self) -> Result<(Endpoint, Option<Connector>)> {
        let address = &self.address;
        if self.tls.is_none() {
            return Ok((address.endpoint()?, None));
        }
        let origin: Uri = format!("https://{address}").parse().map_err(|_| address.unusable())?;
        let authority = origin.authority().cloned().ok_or_else(|| address.unusable())?;
        let connector = tls::connector(authority, self.tls.clone(), tls::HTTP2);
        Ok((tuned(tls::endpoint(origin)), Some(connector)))
    }
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        let Some(source) = &self.0 else { return Ok(request) };
        let token = source.first().map_err(|cause| Status::unavailable(cause.to_string()))?;
        let mut value = MetadataValue::try_from(token.header().as_bytes())
            .map_err(|_| Status::internal("the token does not fit a header"))?;
        value.set_sensitive(true);
        request.metadata_mut().insert("authorization", value);
        Ok(request)
    }
}

fn tuned(endpoint: Endpoint) -> Endpoint {
    endpoint
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
        .keep_alive_timeout(KEEPALIVE_TIMEOUT)
        .tcp_nodelay(true)
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(path) = text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
            return match path {
                "" => Err(malformed(text, "has no path")),
                path => Ok(Self::Unix(path.into())),
            };
        }
        let rest = text.strip_prefix("http://").map_or(text, |rest| rest.trim_end_matches('/'));
        let fault = match rest.parse::<Authority>() {
            _ if rest.contains("://") => "has an unsupported scheme",
            Ok(parts) if parts.host().is_empty() => "has no host",
            Ok(parts) if parts.port_u16().is_none() => "has no port from 0 to 65535",
            Ok(_) if !rest.contains('@') => return Ok(Self::Tcp(rest.to_owned())),
            _ => "is not a host and a port",
        };
        Err(malformed(text, fault))
    }
}

fn malformed(text: &str, fault: &str) -> Error {
    Reason::InvalidArgument.because(format!(
        "the address {} {fault}; write {DEFAULT_ADDRESS}, [::1]:7420 or unix:/path/to/socket",
        quote(text)
    ))
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(authority) => f.write_str(authority),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_has_one_printed_form() {
        for (text, printed) in [
            ("localhost:7420", "localhost:7420"),
            ("http://localhost:7420/", "localhost:7420"),
            ("[::1]:0", "[::1]:0"),
            ("unix:run/a b.sock", "unix:run/a b.sock"),
            ("unix:///run/a.sock", "unix:/run/a.sock"),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!(address.to_string(), printed);
            assert_eq!(printed.parse::<Address>().unwrap(), address);
            assert!(address.endpoint().is_ok(), "{text}");
        }
    }

    #[test]
    fn a_token_leaves_the_machine_in_clear_only_when_that_is_allowed() {
        let accepts = |address: &str, tls, allowed| {
            let token = TokenSource::Given("0123456789abcdef".parse().unwrap());
            Target::new(address.parse().unwrap(), tls, Some(token), allowed).is_ok()
        };
        for local in ["localhost:1", "127.0.0.2:1", "[::1]:1", "unix:a.sock"] {
            assert!(accepts(local, None, false), "{local}");
        }
        for remote in ["localhost.example:1", "192.0.2.1:1", "[2001:db8::1]:1"] {
            assert!(!accepts(remote, None, false), "{remote}");
            assert!(
                accepts(remote, None, true) && accepts(remote, Some(TlsFiles::default()), false)
            );
        }
    }

    #[test]
    fn a_malformed_address_is_refused_with_its_fault() {
        for (text, fault) in [
            ("localhost", "no port"),
            ("localhost:70000", "no port"),
            (":7420", "no host"),
            ("unix:", "no path"),
            ("https://localhost:7420", "scheme"),
            ("localhost:7420/path", "not a host and a port"),
            ("user@localhost:7420", "not a host and a port"),
            ("", "not a host and a port"),
        ] {
            let error = text.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(fault), "{text}: {error}");
        }
    }
}
