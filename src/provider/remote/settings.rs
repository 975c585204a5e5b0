//! What the configuration says of one broker.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use url::{Host, Url};

use super::{Socket, TlsFiles, tls};
use crate::error::{Error, Result};

/// Not `Debug`, since it holds secrets.
#[derive(Clone, PartialEq)]
pub struct Settings {
    pub url: Url,
    /// Each takes the place of the URL's.
    pub username: Option<String>,
    pub password: Option<String>,
    pub tls: TlsFiles,
    /// Whether missing queues and topics are created.
    pub create: bool,
    /// How soon the broker gives others what a silent server held, where it can be told.
    pub lease: Duration,
    /// The broker's limit, if it is not the usual one.
    pub max_message_bytes: Option<usize>,
    /// The same after a restart, and never that of another running connection. So what an earlier
    /// start left under it at the broker belongs to nobody.
    pub owner: Option<String>,
}

/// A part that is not given is empty.
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl Settings {
    pub fn new(url: Url) -> Self {
        Self {
            url,
            username: None,
            password: None,
            tls: TlsFiles::default(),
            create: true,
            lease: Duration::from_secs(30),
            max_message_bytes: None,
            owner: None,
        }
    }

    pub fn credentials(&self) -> Option<Credentials> {
        let part = |given: &Option<String>, in_url| given.clone().unwrap_or_else(|| decode(in_url));
        let username = part(&self.username, self.url.username());
        let password = part(&self.password, self.url.password().unwrap_or_default());
        (!username.is_empty() || !password.is_empty()).then_some(Credentials { username, password })
    }

    /// The URL's host, an IPv6 address without its brackets.
    pub fn host(&self) -> String {
        match self.url.host() {
            Some(Host::Ipv6(address)) => address.to_string(),
            host => host.map(|host| host.to_string()).unwrap_or_default(),
        }
    }

    /// The URL's path, decoded and without its first slash.
    pub fn path(&self) -> String {
        decode(self.url.path().strip_prefix('/').unwrap_or_default())
    }

    /// Reads the URL's query. Give `T` `#[serde(default, deny_unknown_fields)]`.
    pub fn options<T: DeserializeOwned>(&self) -> Result<T> {
        serde_urlencoded::from_str(self.url.query().unwrap_or_default())
            .map_err(|cause| Error::invalid("url", format!("the query is wrong: {cause}")))
    }

    /// Opens a socket to the URL's host, with no delay on small writes.
    pub async fn dial(&self, usual_port: u16, secure: bool) -> Result<Box<dyn Socket>> {
        let port = self.url.port().unwrap_or(usual_port);
        tls::dial(&self.host(), port, secure.then_some(&self.tls)).await
    }
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}
