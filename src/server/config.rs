//! The configuration file.

use std::{
    collections::{BTreeMap, HashMap},
    fmt::{self, Display},
    marker::PhantomData,
    num::NonZeroU32,
    path::{Path, PathBuf},
    str::FromStr,
    sync::LazyLock,
    time::Duration,
};

use bytesize::ByteSize;
use http::{HeaderMap, HeaderName, HeaderValue};
use regex::{Captures, Regex};
use serde::{Deserialize, Deserializer, de};

use super::{
    connection_config::{ConnectionConfig, TlsConfig},
    declared::{self, Section},
    fault,
    replicas::StateConfig,
    security_config::{ServerTlsConfig, SocketAccess, UserConfig},
};
use crate::{
    access::{User, UserName},
    console::HostName,
    declaration::check_negations,
    error::{Error, Reason, Result},
    message::check_name,
    telemetry::LogFormat,
    transport::Address,
    trigger::service::{DEFAULT_IN_FLIGHT, Endpoint, EndpointUrl},
};

const LEAST_BUDGET: ByteSize = ByteSize::mib(8);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Where messages and definitions are kept, relative to this file. Default: `triggerd-data` in
    /// the working directory.
    pub data_dir: Option<Text<PathBuf>>,
    /// Where to serve gRPC: `host:port` or `unix:PATH`, or several with commas between. Default:
    /// `127.0.0.1:7420`.
    pub listen: Option<Text<Addresses>>,
    /// Where to serve HTTP, with the TLS and users of gRPC. Default: `127.0.0.1:7421`; nowhere if
    /// `listen` is set.
    pub http_listen: Option<Text<Address>>,
    /// The names, beside IP addresses and `localhost`, under which the console is served.
    /// Default: none.
    #[serde(deserialize_with = "or_empty")]
    pub console_hosts: Vec<Text<HostName>>,
    /// Where to serve only the probes and metrics, to anybody and without TLS. Default: nowhere.
    pub probes_listen: Option<Text<Address>>,
    /// Serve beyond loopback even without TLS or authentication. Default: `false`.
    pub allow_remote: bool,
    /// Who may connect to a Unix socket: `owner`, `group` or `all`. Default: `owner`.
    pub socket_access: Option<Text<SocketAccess>>,
    /// TLS for gRPC and the HTTP port. Default: off.
    pub tls: Option<ServerTlsConfig>,
    /// Who may call. An empty section lets nobody in. Default: anybody may do anything.
    #[serde(deserialize_with = "present")]
    pub users: Option<BTreeMap<Text<UserName>, UserConfig>>,
    /// No other server runs this one's triggers, so its own joins and history are enough. On a
    /// shared broker they need this or `state`. Default: `false`.
    pub single_replica: bool,
    /// The PostgreSQL database that replicas share. Default: none.
    pub state: Option<StateConfig>,
    /// For messages on their way in and out; at least `8MiB`. Default: `64MiB`.
    pub memory_budget: Option<Text<MemoryBudget>>,
    /// How long running invocations get to finish at a stop. Default: `25s`.
    pub drain_timeout: Option<Text<humantime::Duration>>,
    /// `text` or `json`. Default: `text`.
    pub log_format: LogFormat,
    /// Whether to keep and serve metrics. Default: `true`.
    pub metrics: Option<bool>,
    /// Brokers, sources and other servers. Default: `default` is the embedded broker.
    #[serde(deserialize_with = "or_empty")]
    pub connections: BTreeMap<Text<Name>, ConnectionConfig>,
    /// Endpoints, and who may call a service. Default: workers serve every service.
    #[serde(deserialize_with = "or_empty")]
    pub services: BTreeMap<Text<Name>, ServiceConfig>,
    /// The triggers that this file declares. Default: none.
    #[serde(deserialize_with = "declared::triggers")]
    pub triggers: Section,
    /// The consumers that this file declares. Default: none.
    #[serde(deserialize_with = "declared::consumers")]
    pub consumers: Section,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServiceConfig {
    /// Its endpoint: `http://`, `https://`, `grpc://` or `grpcs://`. Default: workers serve it.
    pub url: Option<Text<EndpointUrl>>,
    /// How many calls the endpoint gets at once. Default: `100`.
    pub max_in_flight: Option<NonZeroU32>,
    /// Added to each call of the endpoint. Default: none.
    #[serde(default, deserialize_with = "or_empty")]
    pub headers: HashMap<Text<HeaderName>, Text<HeaderValue>>,
    /// For an `https://` or `grpcs://` endpoint. Default: the system's authorities.
    tls: Option<TlsConfig>,
    /// The execute users that may call it. Default: anyone.
    #[serde(default, deserialize_with = "present")]
    pub allow: Option<Vec<String>>,
}

/// A value that is written as text, in which `${NAME}` stands for an environment variable.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Text<T>(pub T);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name(pub String);

/// One or more, separated by commas.
pub struct Addresses(pub Vec<Address>);

pub struct MemoryBudget(pub usize);

impl Config {
    pub fn text(path: &Path) -> Result<Vec<u8>> {
        let action = format!("read {}", path.display());
        std::fs::read(path).map_err(|cause| Error::io(Reason::InvalidArgument, action, &cause))
    }

    /// `text` is that of the file at `path`.
    pub fn parse(path: &Path, text: &[u8]) -> Result<Self> {
        let name = path.display().to_string();
        let invalid =
            |cause: &dyn Display| Reason::InvalidArgument.because(format!("{name}: {cause}"));
        check_negations(text).map_err(|cause| invalid(&cause))?;
        // A snippet could show a secret on a neighbouring line.
        let options = serde_saphyr::options! { with_snippet: false, reject_unsupported_tags: true };
        let config: Option<Self> = serde_saphyr::from_reader_with_options(text, options)
            .map_err(|cause| invalid(&fault::explain(&cause)))?;
        let mut config = config.unwrap_or_default();
        let declared = config.triggers.iter_mut().chain(&mut config.consumers).flatten();
        declared.for_each(|definition| definition.declare_in(&name));
        let files = config.connections.values_mut().flat_map(ConnectionConfig::paths);
        let of_services = config.services.values_mut().flat_map(|service| &mut service.tls);
        let of_users = config.users.iter_mut().flatten().flat_map(|(_, user)| &mut user.token_file);
        let files = files
            .chain(of_services.flat_map(TlsConfig::paths).flatten())
            .chain(of_users)
            .chain(config.state.iter_mut().flat_map(StateConfig::paths))
            .chain(config.tls.iter_mut().flat_map(ServerTlsConfig::paths));
        for Text(file) in files.chain(&mut config.data_dir) {
            *file = path.with_file_name(&file);
        }
        for (Text(Name(service)), settings) in &config.services {
            if settings.url.is_none()
                && (settings.max_in_flight.is_some() || !settings.headers.is_empty())
            {
                let message =
                    format!("{name}: services.{service} has settings for an endpoint but no url");
                return Err(Reason::InvalidArgument.because(message));
            }
            if settings.tls.is_some() && !settings.url.as_ref().is_some_and(|url| url.0.secure) {
                let message =
                    format!("{name}: services.{service} has tls but no https:// or grpcs:// url");
                return Err(Reason::InvalidArgument.because(message));
            }
        }
        Ok(config)
    }

    pub fn endpoints(&self) -> Result<Vec<Endpoint>> {
        let mut endpoints = Vec::new();
        for (Text(Name(service)), settings) in &self.services {
            let Some(Text(url)) = settings.url.clone() else { continue };
            let headers =
                settings.headers.iter().map(|(name, value)| (name.0.clone(), value.0.clone()));
            let mut headers: HeaderMap = headers.collect();
            headers.values_mut().for_each(|value| value.set_sensitive(true));
            let tls = settings.tls.as_ref().map(TlsConfig::files).transpose();
            endpoints.push(Endpoint {
                service: service.as_str().into(),
                url,
                max_in_flight: settings.max_in_flight.map_or(DEFAULT_IN_FLIGHT, NonZeroU32::get)
                    as usize,
                headers,
                tls: tls.map_err(|e| e.at(format!("services.{service}")))?.unwrap_or_default(),
            });
        }
        Ok(endpoints)
    }

    /// `None` if anybody may do anything.
    pub fn users(&self) -> Result<Option<Vec<User>>> {
        let checks_certificates =
            self.tls.as_ref().is_some_and(|tls| tls.files().client_ca.is_some());
        let all = |users: &BTreeMap<Text<UserName>, UserConfig>| {
            users.iter().map(|(name, user)| user.user(&name.0, checks_certificates)).collect()
        };
        self.users.as_ref().map(all).transpose()
    }

    pub fn drain_timeout(&self) -> Duration {
        // Kubernetes allows 30 s by default.
        self.drain_timeout.as_ref().map_or(Duration::from_secs(25), |timeout| *timeout.0)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);
        impl<T: FromStr<Err: Display>> de::Visitor<'_> for Visitor<T> {
            type Value = Text<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("text")
            }

            // Failing in here is what gives the error this value's line.
            fn visit_str<E: de::Error>(self, text: &str) -> Result<Text<T>, E> {
                expand(text).map_err(E::custom)?.parse().map(Text).map_err(E::custom)
            }
        }
        deserializer.deserialize_string(Visitor(PhantomData))
    }
}

/// A section whose entries are all commented out is null to YAML.
pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    section: D,
) -> Result<T, D::Error> {
    Option::deserialize(section).map(Option::unwrap_or_default)
}

/// Tells such a section from one that is left out.
pub fn present<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    section: D,
) -> Result<Option<T>, D::Error> {
    or_empty(section).map(Some)
}

/// Fills in environment variables after parsing, so that no value can change the file's structure.
pub fn expand(text: &str) -> Result<String, String> {
    static VARIABLE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$(\$?)\{([A-Za-z0-9_]+)\}").expect("a valid pattern"));
    let mut missing = None;
    let expanded = VARIABLE.replace_all(text, |found: &Captures| match &found[1] {
        "$" => found[0][1..].to_owned(),
        _ => std::env::var(&found[2]).unwrap_or_else(|cause| {
            missing = Some(format!("cannot use ${{{}}}: {cause}", &found[2]));
            String::new()
        }),
    });
    missing.map_or_else(|| Ok(expanded.into_owned()), Err)
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        check_name(text).map(|()| Self(text.to_owned()))
    }
}

impl FromStr for Addresses {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.split(',').map(|address| address.trim().parse()).collect::<Result<_>>().map(Self)
    }
}

impl FromStr for MemoryBudget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<ByteSize>() {
            Ok(size) if size >= LEAST_BUDGET => Ok(Self(size.as_u64() as usize)),
            _ => Err(format!("give a memory budget of at least {LEAST_BUDGET}, such as 64MiB")),
        }
    }
}
