//! Where a server is, and how a client connects to it.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use http::uri::Authority;
use serde::{Deserialize, Deserializer, de};
use tonic::transport::Endpoint;

use crate::error::{Error, Reason, Result, quote};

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

impl Address {
    /// A client's endpoint, tuned for streams.
    pub fn endpoint(&self) -> Result<Endpoint> {
        let uri = match self {
            Self::Tcp(authority) => format!("http://{authority}"),
            Self::Unix(path) => format!("unix://{}", path.display()),
        };
        let endpoint = Endpoint::from_shared(uri)
            .map_err(|_| malformed(&self.to_string(), "is not a host and a port"))?;
        Ok(endpoint
            .max_frame_size(FRAME_BYTES)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_TIMEOUT)
            .tcp_nodelay(true))
    }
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
