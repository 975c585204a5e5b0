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
    /// Relative to the file.
    pub data_dir: Option<Text<PathBuf>>,
    pub listen: Option<Text<Addresses>>,
    pub http_listen: Option<Text<Address>>,
    pub probes_listen: Option<Text<Address>>,
    pub allow_remote: bool,
    pub socket_access: Option<Text<SocketAccess>>,
    pub tls: Option<ServerTlsConfig>,
    /// An empty section lets nobody in.
    #[serde(deserialize_with = "present")]
    pub users: Option<BTreeMap<Text<UserName>, UserConfig>>,
    /// No other server runs this one's triggers, so its own joins and history are enough.
    pub single_replica: bool,
    pub state: Option<StateConfig>,
    pub memory_budget: Option<Text<MemoryBudget>>,
    pub drain_timeout: Option<Text<humantime::Duration>>,
    pub log_format: LogFormat,
    pub metrics: Option<bool>,
    #[serde(deserialize_with = "or_empty")]
    pub connections: BTreeMap<Text<Name>, ConnectionConfig>,
    #[serde(deserialize_with = "or_empty")]
    pub services: BTreeMap<Text<Name>, ServiceConfig>,
    #[serde(deserialize_with = "declared::triggers")]
    pub triggers: Section,
    #[serde(deserialize_with = "declared::consumers")]
    pub consumers: Section,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServiceConfig {
    /// Workers serve it if absent.
    pub url: Option<Text<EndpointUrl>>,
    pub max_in_flight: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "or_empty")]
    pub headers: HashMap<Text<HeaderName>, Text<HeaderValue>>,
    tls: Option<TlsConfig>,
    /// The execute users that may call it; anyone if absent.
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
