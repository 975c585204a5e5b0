//! One connection in the configuration file.

use std::{path::PathBuf, str::FromStr, time::Duration};

use bytesize::ByteSize;
use serde::Deserialize;
use url::Url;

use super::{
    config::{Text, present},
    connection_store::StoreConfig,
    file_config::{DirectoryConfig, LogConfig},
    forward_config::ForwardConfig,
    source_config::{HeartbeatConfig, SOURCES, SourceKind},
};
use crate::{
    access::{Token, TokenSource},
    error::{Error, Result},
    provider::{
        registry,
        remote::{Settings, TlsFiles},
    },
    transport::{Address, Target},
};

const DEFAULT_PORT: u16 = 7420;
const BROKER_KEYS: &[&str] = &[
    "forward",
    "username",
    "password",
    "tls",
    "create",
    "lease",
    "max_message_size",
    "body_store",
    "body_retention",
];
const LEAST_LEASE: Duration = Duration::from_secs(1);
const LONGEST_LEASE: Duration = Duration::from_secs(3600);
const LEAST_MESSAGE_SIZE: ByteSize = ByteSize::kib(16);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConnectionConfig {
    /// Its scheme chooses the broker, source or other server, and whether TLS is used. All
    /// connections with `embedded://` share the one embedded broker.
    pub url: Text<BrokerUrl>,
    /// `none`, or `local` for transacted triggers. Default: `none`.
    pub transaction: Option<Text<Transaction>>,
    /// Stores sends and forwards them. An empty section turns it on too. Default: on only for
    /// another triggerd.
    #[serde(default, deserialize_with = "present")]
    forward: Option<ForwardConfig>,
    /// For a broker or an outbox. It needs no percent-encoding. Default: the URL's.
    username: Option<Text<String>>,
    /// Likewise. Default: the URL's.
    password: Option<Text<String>>,
    /// The bearer token for another triggerd. Default: none.
    token: Option<Text<Token>>,
    /// A file with that token, relative to this one. Default: none.
    token_file: Option<Text<PathBuf>>,
    /// Send the token over `triggerd://` beyond loopback, without TLS. Default: `false`.
    #[serde(default)]
    allow_clear_token: bool,
    /// For a broker, an outbox or `triggerds://`. Default: the system's authorities.
    tls: Option<TlsConfig>,
    /// With `false`, a destination that the broker lacks is NOT_FOUND; make the dead-letter queues
    /// yourself too. Default: `true`.
    create: Option<bool>,
    /// How soon NATS, Kafka, Redis and an outbox give others what a dead server held; `1s` to `1h`.
    /// Default: `30s`.
    lease: Option<Text<humantime::Duration>>,
    /// The broker's limit, if you have changed it; at least `16KiB`. Default: that broker's usual
    /// one.
    max_message_size: Option<Text<ByteSize>>,
    /// Where bodies go that do not fit the broker. Default: none; on NATS, its own server.
    pub body_store: Option<StoreConfig>,
    /// How long the stored body of a message to a topic is kept. Default: a topic refuses such a
    /// body.
    pub body_retention: Option<Text<humantime::Duration>>,
    /// The settings of a `file://` source.
    pub directory: Option<DirectoryConfig>,
    /// The settings of a `log://` source.
    pub log: Option<LogConfig>,
    /// The settings of a `heartbeat://` source.
    pub heartbeat: Option<HeartbeatConfig>,
    /// The settings of a `tcp://` or `udp://` source.
    pub listener: Option<super::listener_config::ListenerConfig>,
    /// The settings of a `postgres://` source.
    #[cfg(feature = "postgres")]
    pub outbox: Option<super::outbox_config::OutboxConfig>,
}

/// The files are PEM, and their paths are relative to the configuration.
#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    /// The authorities to trust. Default: the system's.
    ca_file: Option<Text<PathBuf>>,
    /// The client certificate; give it together with `key_file`. Default: none.
    cert_file: Option<Text<PathBuf>>,
    /// That certificate's key. Default: none.
    key_file: Option<Text<PathBuf>>,
}

pub enum BrokerUrl {
    Embedded,
    Remote(Url),
    Source(&'static SourceKind, Url),
    /// A connection of another server.
    Triggerd {
        address: Address,
        secure: bool,
        connection: String,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transaction {
    None,
    Local,
}

impl ConnectionConfig {
    pub fn paths(&mut self) -> impl Iterator<Item = &mut Text<PathBuf>> {
        let tls =
            self.tls.iter_mut().chain(self.body_store.iter_mut().flat_map(|store| &mut store.tls));
        tls.flat_map(TlsConfig::paths)
            .chain([&mut self.token_file])
            .chain(self.forward.iter_mut().map(|forward| &mut forward.paging_directory))
            .flatten()
    }

    /// Keeps its agent away from the real backlog.
    pub fn page_in_data_dir(&mut self) {
        self.forward.iter_mut().for_each(|forward| forward.paging_directory = None);
    }

    /// Another triggerd is reached only through an agent.
    pub fn forward(&self) -> Option<ForwardConfig> {
        let needed = matches!(self.url.0, BrokerUrl::Triggerd { .. });
        self.forward.clone().or_else(|| needed.then(ForwardConfig::default))
    }

    /// The way to another triggerd.
    pub fn target(&self, address: &Address, secure: bool) -> Result<Target> {
        if self.token.is_some() && self.token_file.is_some() {
            return Err(Error::invalid("token", "give a token or a token_file, not both"));
        }
        let files = self.tls.as_ref().map(TlsConfig::files).transpose()?;
        let given = self.token.clone().map(|token| TokenSource::Given(token.0));
        let token = given.or(self.token_file.clone().map(|path| TokenSource::File(path.0)));
        let tls = secure.then(|| files.unwrap_or_default());
        Target::new(address.clone(), tls, token, self.allow_clear_token)
    }

    /// `None` for all but a broker on a network.
    pub fn settings(&self) -> Result<Option<Settings>> {
        match &self.url.0 {
            BrokerUrl::Remote(url) => self.check_only(BROKER_KEYS).and(self.to(url).map(Some)),
            BrokerUrl::Source(kind, _) => self.check_only(kind.keys).map(|()| None),
            BrokerUrl::Triggerd { secure, .. } => {
                let varying = if *secure { "tls" } else { "allow_clear_token" };
                self.check_only(&["forward", "token", "token_file", varying]).map(|()| None)
            }
            _ => self.check_only(&["forward"]).map(|()| None),
        }
    }

    /// How to reach the server at `url`.
    pub fn to(&self, url: &Url) -> Result<Settings> {
        let usual = Settings::new(url.clone());
        let lease = lease(&self.lease, usual.lease)?;
        let max_size = self.max_message_size.as_ref().map(|size| size.0);
        if max_size.is_some_and(|size| size < LEAST_MESSAGE_SIZE) {
            let message = format!("give at least {LEAST_MESSAGE_SIZE}");
            return Err(Error::invalid("max_message_size", message));
        }
        Ok(Settings {
            username: self.username.clone().map(|text| text.0),
            password: self.password.clone().map(|text| text.0),
            tls: self.tls.as_ref().map(TlsConfig::files).transpose()?.unwrap_or_default(),
            create: self.create.unwrap_or(usual.create),
            lease,
            max_message_bytes: max_size.map(|size| size.as_u64() as usize),
            ..usual
        })
    }

    fn check_only(&self, allowed: &[&str]) -> Result<()> {
        let given = [
            ("forward", self.forward.is_some()),
            ("username", self.username.is_some()),
            ("password", self.password.is_some()),
            ("token", self.token.is_some()),
            ("token_file", self.token_file.is_some()),
            ("allow_clear_token", self.allow_clear_token),
            ("tls", self.tls.is_some()),
            ("create", self.create == Some(false)),
            ("lease", self.lease.is_some()),
            ("max_message_size", self.max_message_size.is_some()),
            ("body_store", self.body_store.is_some()),
            ("body_retention", self.body_retention.is_some()),
            ("directory", self.directory.is_some()),
            ("log", self.log.is_some()),
            ("heartbeat", self.heartbeat.is_some()),
            ("listener", self.listener.is_some()),
            #[cfg(feature = "postgres")]
            ("outbox", self.outbox.is_some()),
        ];
        let stray = given.into_iter().find(|(key, given)| *given && !allowed.contains(key));
        stray.map_or(Ok(()), |(field, _)| {
            Err(Error::invalid(field, "this kind of connection has no such setting; remove it"))
        })
    }
}

pub fn lease(given: &Option<Text<humantime::Duration>>, default: Duration) -> Result<Duration> {
    let lease = given.as_ref().map_or(default, |lease| *lease.0);
    match (LEAST_LEASE..=LONGEST_LEASE).contains(&lease) {
        true => Ok(lease),
        false => Err(Error::invalid("lease", "give a lease from 1s to 1h")),
    }
}

impl TlsConfig {
    pub fn paths(&mut self) -> [&mut Option<Text<PathBuf>>; 3] {
        [&mut self.ca_file, &mut self.cert_file, &mut self.key_file]
    }

    pub fn files(&self) -> Result<TlsFiles> {
        let [ca, chain, key] = [&self.ca_file, &self.cert_file, &self.key_file]
            .map(|path| path.clone().map(|path| path.0));
        if chain.is_some() != key.is_some() {
            return Err(Error::invalid("tls", "give both cert_file and key_file, or neither"));
        }
        let files = TlsFiles { ca, identity: chain.zip(key) };
        files.client_config()?;
        Ok(files)
    }
}

impl BrokerUrl {
    fn triggerd(url: &Url) -> Result<Self, String> {
        let settings = Settings::new(url.clone());
        let plain = settings.credentials().is_none() && url.query().or(url.fragment()).is_none();
        let host = url.host().filter(|_| plain);
        let host =
            host.ok_or("write the URL as triggerd://host:port or triggerd://host:port/connection")?;
        let address = format!("{host}:{}", url.port().unwrap_or(DEFAULT_PORT));
        let address =
            address.parse().map_err(|_| "its host is no name in ASCII, nor an IP address")?;
        Ok(Self::Triggerd {
            address,
            secure: url.scheme() == "triggerds",
            connection: settings.path(),
        })
    }
}

impl FromStr for BrokerUrl {
    type Err = String;

    /// The error leaves the URL out, since it may hold a password.
    fn from_str(text: &str) -> Result<Self, String> {
        if matches!(&*text.trim().to_ascii_lowercase(), "embedded" | "embedded:" | "embedded://") {
            return Ok(Self::Embedded);
        }
        let url = Url::parse(text).map_err(|cause| format!("this is not a URL: {cause}"))?;
        if matches!(url.scheme(), "triggerd" | "triggerds") {
            return Self::triggerd(&url);
        }
        if let Some(kind) = SOURCES.iter().find(|kind| kind.schemes.contains(&url.scheme())) {
            return Ok(Self::Source(kind, url));
        }
        registry::check(&url).map_err(|error| error.to_string())?;
        Ok(Self::Remote(url))
    }
}

impl FromStr for Transaction {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "none" => Ok(Self::None),
            "local" => Ok(Self::Local),
            "xa" => Err("XA transactions are not supported; use local, or duplicate detection"),
            _ => Err("give a transaction of none or local"),
        }
    }
}
