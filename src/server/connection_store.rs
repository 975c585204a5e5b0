//! A connection's `body_store` in the configuration file.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use url::Url;

use super::{config::Text, connection_config::TlsConfig};
use crate::{
    body::{
        DEFAULT_GRACE,
        objects::{self, Objects, Patient},
    },
    error::{Error, Result},
    provider::remote::Settings,
};

const NATS_SCHEMES: [&str; 2] = ["nats", "tls"];
const LEAST_GRACE: Duration = Duration::from_secs(1);

// Not `Debug`, since it holds secrets.
#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct StoreConfig {
    /// `s3://bucket/prefix`, `nats://host:port`, `tls://host:port` or `file:///path`. Default: the
    /// connection's own server, if that is NATS.
    url: Option<Text<Url>>,
    /// How long a body outlasts its last use; at least `1s`. Default: `15m`.
    grace: Option<Text<humantime::Duration>>,
    /// S3: the service's URL. Default: as the `AWS_` variables say.
    endpoint: Option<Text<Url>>,
    /// S3: the bucket's region. Default: as the `AWS_` variables say.
    region: Option<Text<String>>,
    /// S3: give it together with `secret_access_key`. Default: the `AWS_` variables give a key, a
    /// web identity or a container's credentials.
    access_key_id: Option<Text<String>>,
    /// S3: that key's secret; write it as `${NAME}`. Default: none.
    secret_access_key: Option<Text<String>>,
    /// S3: ask the machine's metadata service for credentials. Default: `false`.
    instance_role: bool,
    /// JetStream, with a `url`: as on a connection. Default: the URL's.
    username: Option<Text<String>>,
    /// Likewise. Default: the URL's.
    password: Option<Text<String>>,
    /// JetStream, with a `tls://` URL. Default: the system's authorities.
    pub tls: Option<TlsConfig>,
    /// JetStream: the stream's name. Default: `triggerd-bodies`.
    stream: Option<Text<String>>,
    /// JetStream: 1 to 5, if the stream has to be created. Default: `1`.
    replicas: Option<usize>,
}

/// A checked store. Connections whose stores are equal share one.
#[derive(PartialEq)]
pub struct Store {
    /// Its URL, and for NATS all that it takes to connect.
    server: Settings,
    config: StoreConfig,
    pub grace: Duration,
}

impl Store {
    /// The store of the connection to `broker`, if it has one.
    pub fn of(given: Option<&StoreConfig>, broker: &Settings) -> Result<Option<Self>> {
        let config = given.cloned().unwrap_or_default();
        let server = match &config.url {
            Some(Text(url)) => Settings {
                username: text(&config.username),
                password: text(&config.password),
                tls: config.tls.as_ref().map(TlsConfig::files).transpose()?.unwrap_or_default(),
                create: broker.create,
                ..Settings::new(url.clone())
            },
            None if NATS_SCHEMES.contains(&broker.url.scheme()) => {
                let usual = Settings::new(broker.url.clone());
                Settings { lease: usual.lease, max_message_bytes: None, ..broker.clone() }
            }
            None if given.is_none() => return Ok(None),
            None => return Err(Error::invalid("url", "give the store's URL")),
        };
        config.check(server.url.scheme())?;
        let grace = config.grace.as_ref().map_or(DEFAULT_GRACE, |grace| *grace.0);
        if grace < LEAST_GRACE {
            return Err(Error::invalid("grace", "give at least 1s"));
        }
        Ok(Some(Self { server, config, grace }))
    }

    /// It does not wait for the store.
    pub fn open(&self) -> Result<Arc<dyn Objects>> {
        let url = &self.server.url;
        Ok(match url.scheme() {
            "file" => {
                let malformed = |()| Error::invalid("url", "write it as file:///path");
                let path = url.to_file_path().map_err(malformed)?;
                Arc::new(Patient::new(objects::Files::new(&path)))
            }
            #[cfg(feature = "s3")]
            "s3" => Arc::new(Patient::new(self.s3()?)),
            #[cfg(feature = "nats")]
            "nats" | "tls" => Arc::new(Patient::new(self.jetstream()?)),
            _ => {
                let message = "no store takes this URL; there are file://, s3:// with the Cargo \
                               feature s3, and nats:// and tls:// with the feature nats";
                return Err(Error::invalid("url", message));
            }
        })
    }

    #[cfg(feature = "s3")]
    fn s3(&self) -> Result<objects::S3> {
        use objects::S3Credentials::{InstanceRole, Key, Variables};

        let config = &self.config;
        let key = (text(&config.access_key_id), text(&config.secret_access_key));
        let credentials = match (key, config.instance_role) {
            ((Some(id), Some(secret)), false) => Key { id, secret },
            ((None, None), false) => Variables,
            ((None, None), true) => InstanceRole,
            _ => {
                let message = "give it together with secret_access_key, and without instance_role";
                return Err(Error::invalid("access_key_id", message));
            }
        };
        objects::S3::new(objects::S3Settings {
            url: self.server.url.clone(),
            endpoint: config.endpoint.clone().map(|endpoint| endpoint.0),
            region: text(&config.region),
            credentials,
        })
    }

    #[cfg(feature = "nats")]
    fn jetstream(&self) -> Result<objects::JetStream> {
        use crate::provider::{nats::client, registry};

        let server = self.server.clone();
        registry::check(&server.url)
            .and(client::check(&server))
            .map_err(|error| if error.field().is_some() { error } else { error.at("url") })?;
        let replicas = self.config.replicas.unwrap_or(1);
        if !(1..=5).contains(&replicas) {
            return Err(Error::invalid("replicas", "give 1 to 5"));
        }
        objects::JetStream::new(objects::JetStreamSettings {
            stream: text(&self.config.stream).unwrap_or_else(|| "triggerd-bodies".to_owned()),
            replicas,
            create: server.create,
            connect: Box::new(move || {
                let server = server.clone();
                Box::pin(async move { client::connect(&server).await })
            }),
        })
    }
}

impl StoreConfig {
    /// Refuses the settings that belong to another kind of store.
    fn check(&self, scheme: &str) -> Result<()> {
        let (s3, nats) = (scheme == "s3", NATS_SCHEMES.contains(&scheme));
        let own_server = nats && self.url.is_some();
        let settings = [
            ("endpoint", self.endpoint.is_some(), s3),
            ("region", self.region.is_some(), s3),
            ("access_key_id", self.access_key_id.is_some(), s3),
            ("secret_access_key", self.secret_access_key.is_some(), s3),
            ("instance_role", self.instance_role, s3),
            ("username", self.username.is_some(), own_server),
            ("password", self.password.is_some(), own_server),
            ("tls", self.tls.is_some(), own_server && scheme == "tls"),
            ("stream", self.stream.is_some(), nats),
            ("replicas", self.replicas.is_some(), nats),
        ];
        match settings.into_iter().find(|(_, given, known)| *given && !known) {
            Some((field, ..)) => {
                Err(Error::invalid(field, "it does not go with this url; remove it"))
            }
            None => Ok(()),
        }
    }
}

fn text(value: &Option<Text<String>>) -> Option<String> {
    value.clone().map(|text| text.0)
}
