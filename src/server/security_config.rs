//! The `tls` and `users` sections of the configuration file.

use std::{path::PathBuf, str::FromStr};

use serde::Deserialize;

use super::config::{Text, or_empty, present};
use crate::{
    access::{CertificateName, Grant, Pattern, Right, Token, TokenSource, User, UserName},
    error::{Error, Result},
    tls::ServerFiles,
};

/// The files are PEM, and their paths are relative to the configuration.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTlsConfig {
    /// The server's certificate chain.
    cert_file: Text<PathBuf>,
    /// That certificate's key.
    key_file: Text<PathBuf>,
    /// Clients must show a certificate of these authorities. Default: none is asked for.
    client_ca_file: Option<Text<PathBuf>>,
    /// Let in clients that show none, too. Default: `false`.
    #[serde(default)]
    client_certificate_optional: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UserConfig {
    /// A bearer token of 16 characters or more. Default: none.
    token: Option<Text<Token>>,
    /// Tokens, one a line, in a file relative to this one. It is read again when it changes.
    /// Default: none.
    pub token_file: Option<Text<PathBuf>>,
    /// Names in a client certificate: `cn:NAME`, `dns:NAME` or `uri:NAME`. One match is enough.
    /// Default: none.
    #[serde(default, deserialize_with = "or_empty")]
    certificates: Vec<Text<CertificateName>>,
    /// What the user may do. Default: nothing.
    #[serde(default, deserialize_with = "or_empty")]
    rights: Vec<GrantConfig>,
    /// Patterns of the execute users that its triggers may have. Default: only its own name.
    #[serde(default, deserialize_with = "or_empty")]
    run_as: Vec<Text<Pattern>>,
}

/// A limit whose entries are all commented out names nothing, and is still a limit.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GrantConfig {
    /// Any of `read`, `send`, `receive` and `admin`.
    allow: Vec<Text<Right>>,
    /// Limits the entry to these patterns of connections.
    #[serde(default, deserialize_with = "present")]
    connections: Option<Vec<Text<Pattern>>>,
    /// Limits it to these patterns of destinations, on `connections` or else on `default`.
    #[serde(default, deserialize_with = "present")]
    destinations: Option<Vec<Text<Pattern>>>,
    /// Limits it to these patterns of triggers.
    #[serde(default, deserialize_with = "present")]
    triggers: Option<Vec<Text<Pattern>>>,
    /// Limits it to these patterns of services.
    #[serde(default, deserialize_with = "present")]
    services: Option<Vec<Text<Pattern>>>,
    /// Patterns of the names that `receive` lets the user give its consumers and durable
    /// subscriptions. Default: only `USER` and `USER.*`.
    #[serde(default, deserialize_with = "or_empty")]
    names: Vec<Text<Pattern>>,
}

/// Who may connect to a Unix socket, as the bits of its mode.
#[derive(Clone, Copy)]
pub struct SocketAccess(pub u32);

impl ServerTlsConfig {
    pub fn paths(&mut self) -> impl Iterator<Item = &mut Text<PathBuf>> {
        [&mut self.cert_file, &mut self.key_file].into_iter().chain(&mut self.client_ca_file)
    }

    pub fn files(&self) -> ServerFiles {
        ServerFiles {
            chain: self.cert_file.0.clone(),
            key: self.key_file.0.clone(),
            client_ca: self.client_ca_file.clone().map(|path| path.0),
            client_certificate_optional: self.client_certificate_optional,
        }
    }
}

impl UserConfig {
    pub fn user(&self, name: &UserName, checks_certificates: bool) -> Result<User> {
        let given = self.token.iter().map(|token| TokenSource::Given(token.0.clone()));
        let file = self.token_file.iter().map(|path| TokenSource::File(path.0.clone()));
        let user = User {
            name: name.clone(),
            tokens: given.chain(file).collect(),
            certificates: values(&self.certificates),
            grants: self.rights.iter().map(GrantConfig::grant).collect(),
            run_as: values(&self.run_as),
        };
        let fault = match user.certificates.is_empty() {
            true if user.tokens.is_empty() => "give a token, a token_file or certificates",
            false if !checks_certificates => "certificates need tls.client_ca_file; set it",
            _ => return Ok(user),
        };
        Err(Error::invalid(&format!("users.{}", name.as_str()), fault))
    }
}

impl GrantConfig {
    fn grant(&self) -> Grant {
        Grant {
            rights: values(&self.allow),
            connections: self.connections.as_deref().map(values),
            destinations: self.destinations.as_deref().map(values),
            triggers: self.triggers.as_deref().map(values),
            services: self.services.as_deref().map(values),
            names: values(&self.names),
        }
    }
}

fn values<T: Clone>(texts: &[Text<T>]) -> Vec<T> {
    texts.iter().map(|text| text.0.clone()).collect()
}

impl SocketAccess {
    pub const OWNER: Self = Self(0o600);
}

impl FromStr for SocketAccess {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "owner" => Ok(Self::OWNER),
            "group" => Ok(Self(0o660)),
            "all" => Ok(Self(0o666)),
            _ => Err("give a socket_access of owner, group or all"),
        }
    }
}
