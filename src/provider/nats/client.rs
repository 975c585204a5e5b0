//! Connections to a NATS server.

use std::{num::NonZeroU8, path::PathBuf, time::Duration};

use async_nats::{Client, ConnectOptions};
use serde::Deserialize;
use url::Position;

use crate::{
    error::{Error, Result},
    provider::remote::{Credentials, Settings, unavailable},
};

/// The library gives a connection up at the third ping without an answer.
const PING_INTERVAL: Duration = Duration::from_secs(5);
const CONNECT_LIMIT: Duration = Duration::from_secs(20);

/// The URL's query.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    /// A `.creds` file, with a user's JWT and seed.
    creds: Option<PathBuf>,
    /// How many servers of a cluster keep a stream that we create.
    pub replicas: Option<NonZeroU8>,
}

/// Refuses a URL with options that do not exist.
pub fn check(settings: &Settings) -> Result<()> {
    settings.options::<Query>().map(drop)
}

/// Makes one attempt. Once connected, the client reconnects by itself.
pub async fn connect(settings: &Settings) -> Result<Client> {
    connect_with(options(settings)?, settings).await
}

/// Like [`connect`], with changed [`options`].
pub async fn connect_with(options: ConnectOptions, settings: &Settings) -> Result<Client> {
    let server = &settings.url[Position::BeforeHost..Position::AfterPort];
    let connected = options.connect(format!("{}://{server}", settings.url.scheme())).await;
    connected.map_err(|cause| unavailable(format_args!("connect to {server}"), cause))
}

/// TLS and credentials, read from their files now. A user or a password alone is a token.
pub fn options(settings: &Settings) -> Result<ConnectOptions> {
    let mut options = ConnectOptions::new()
        .name("triggerd")
        .ping_interval(PING_INTERVAL)
        .connection_timeout(CONNECT_LIMIT);
    if settings.url.scheme() == "tls" {
        options = options.require_tls(true).tls_client_config(settings.tls.client_config()?);
    }
    if let Some(path) = settings.options::<Query>()?.creds {
        let read = std::fs::read_to_string(&path).and_then(|text| options.credentials(&text));
        options = read.map_err(|cause| {
            Error::invalid("url", format!("cannot use {}: {cause}", path.display()))
        })?;
    }
    Ok(match settings.credentials() {
        None => options,
        Some(Credentials { username, password }) if username.is_empty() => options.token(password),
        Some(Credentials { username, password }) if password.is_empty() => options.token(username),
        Some(Credentials { username, password }) => options.user_and_password(username, password),
    })
}
