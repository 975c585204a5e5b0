//! The settings of a TCP or UDP source.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use bytesize::ByteSize;
use serde::Deserialize;
use url::Url;

use super::{config::Text, connection_config::ConnectionConfig};
use crate::{
    error::{Error, Result},
    message::MAX_INLINE_BODY,
    provider::{
        Provider,
        source::{
            self, Site,
            listener::{Framing, Listener, Settings},
        },
    },
};

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListenerConfig {
    /// `line`; `length`, for 4 bytes, big-endian, before each frame; or, on UDP, `datagram`.
    /// Default: `line` on TCP, `datagram` on UDP.
    framing: Option<Framing>,
    /// Up to `3MiB`. Default: `64KiB`.
    max_frame_size: Option<Text<ByteSize>>,
    /// TCP only; 1 to 100,000. Further connections wait to be accepted. Default: `256`.
    max_connections: Option<usize>,
    /// What may wait to be fetched, counting about 650 bytes more for each message; `64KiB` to
    /// `1GiB`. Default: `4MiB`.
    buffer_size: Option<Text<ByteSize>>,
    /// TCP only; up to a day. How long a frame that has begun may take; then its connection is
    /// closed. Default: `30s`.
    frame_timeout: Option<Text<humantime::Duration>>,
    /// Allow an address beyond loopback. There is no TLS and no authentication. Default: `false`.
    allow_remote: Option<bool>,
}

pub fn open(url: &Url, wanted: &ConnectionConfig, site: Site) -> Result<Arc<dyn Provider>> {
    let address = address(url).ok_or_else(|| {
        Error::invalid("url", "give an IP address and a port, as in tcp://127.0.0.1:5140")
    })?;
    let config = wanted.listener.clone().unwrap_or_default();
    let settings = config.settings(address, url.scheme() == "udp");
    let settings = settings.map_err(|error| error.at("listener"))?;
    Ok(source::provider(Listener::new(settings, site.clone()), site))
}

fn address(url: &Url) -> Option<SocketAddr> {
    let bare = url.username().is_empty()
        && url.password().or(url.query()).or(url.fragment()).is_none()
        && matches!(url.path(), "" | "/");
    let ip: IpAddr = match url.host_str().filter(|_| bare)? {
        "localhost" => Ipv4Addr::LOCALHOST.into(),
        host => host.trim_matches(['[', ']']).parse().ok()?,
    };
    Some(SocketAddr::new(ip, url.port().filter(|&port| port > 0)?))
}

impl ListenerConfig {
    fn settings(self, address: SocketAddr, udp: bool) -> Result<Settings> {
        let framing = self.framing.unwrap_or(if udp { Framing::Datagram } else { Framing::Line });
        let max_connections = self.max_connections.unwrap_or(256);
        let frame_timeout = self.frame_timeout.as_ref().map_or(Duration::from_secs(30), |t| *t.0);
        let (field, fault) = if !address.ip().is_loopback() && self.allow_remote != Some(true) {
            let fault = "a listener has no TLS and no authentication, so whoever reaches this \
                         address could send; use 127.0.0.1, or set this to true";
            ("allow_remote", fault)
        } else if !udp && framing == Framing::Datagram {
            ("framing", "TCP has no datagrams; give line or length")
        } else if udp && self.max_connections.is_some() {
            ("max_connections", "this is only for TCP; remove it")
        } else if udp && self.frame_timeout.is_some() {
            ("frame_timeout", "this is only for TCP; remove it")
        } else if !(1..=100_000).contains(&max_connections) {
            ("max_connections", "give 1 to 100000")
        } else if frame_timeout.is_zero() || frame_timeout > Duration::from_secs(24 * 3600) {
            ("frame_timeout", "give a time above zero, of up to a day")
        } else {
            let frames = 1..=MAX_INLINE_BODY as u64;
            return Ok(Settings {
                address,
                udp,
                framing,
                max_frame_bytes: size("max_frame_size", self.max_frame_size, 64 << 10, frames)?,
                max_connections,
                buffer_bytes: size("buffer_size", self.buffer_size, 4 << 20, 64 << 10..=1 << 30)?,
                frame_timeout,
            });
        };
        Err(Error::invalid(field, fault))
    }
}

fn size(
    field: &str,
    given: Option<Text<ByteSize>>,
    usual: u64,
    allowed: RangeInclusive<u64>,
) -> Result<usize> {
    let bytes = given.map_or(usual, |size| size.0.as_u64());
    allowed.contains(&bytes).then_some(bytes as usize).ok_or_else(|| {
        let (least, most) = (ByteSize(*allowed.start()), ByteSize(*allowed.end()));
        Error::invalid(field, format!("give {least} to {most}"))
    })
}
