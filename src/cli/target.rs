//! The flags that say which server to call, and as whom.

use std::{ffi::OsString, path::PathBuf, str::FromStr};

use clap::{
    Arg, ArgAction, Args as _, Command,
    builder::{FalseyValueParser, UnknownArgumentValueParser},
};

use super::failure::{Context, Result};
use crate::{
    access::TokenSource,
    error::Error,
    tls::TlsFiles,
    transport::{Address, DEFAULT_ADDRESS, Target},
};

const SERVER: &str = "TRIGGERD_SERVER";
const CA_FILE: &str = "TRIGGERD_CA_FILE";
const CERT_FILE: &str = "TRIGGERD_CERT_FILE";
const KEY_FILE: &str = "TRIGGERD_KEY_FILE";
const TOKEN_FILE: &str = "TRIGGERD_TOKEN_FILE";
/// It has no flag, since other users of the machine can see a command's arguments.
const TOKEN: &str = "TRIGGERD_TOKEN";

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Server to call")]
pub struct TargetArgs {
    /// host:port, https://host:port or unix:PATH
    #[arg(long, global = true, env = SERVER, default_value = DEFAULT_ADDRESS)]
    #[arg(value_name = "ADDRESS")]
    server: Server,
    /// Use TLS, and trust these authorities instead of the system's
    #[arg(long, global = true, env = CA_FILE, value_name = "PEM")]
    ca_file: Option<PathBuf>,
    /// Use TLS, and show this client certificate
    #[arg(long, global = true, env = CERT_FILE, value_name = "PEM")]
    cert_file: Option<PathBuf>,
    /// The client certificate's key
    #[arg(long, global = true, env = KEY_FILE, value_name = "PEM")]
    key_file: Option<PathBuf>,
    /// A file with the bearer token; without one, TRIGGERD_TOKEN may hold the token itself
    #[arg(long, global = true, env = TOKEN_FILE, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Send the token to another machine even without TLS
    #[arg(long, global = true, env = "TRIGGERD_ALLOW_CLEAR_TOKEN")]
    #[arg(value_parser = FalseyValueParser::new())]
    allow_clear_token: bool,
}

#[derive(Clone)]
struct Server {
    address: Address,
    secure: bool,
}

impl TargetArgs {
    pub fn target(self) -> Result<Target> {
        if self.cert_file.is_some() != self.key_file.is_some() {
            return Err("give both --cert-file and --key-file, or neither".into());
        }
        let files = TlsFiles { ca: self.ca_file, identity: self.cert_file.zip(self.key_file) };
        let secure = self.server.secure || files != TlsFiles::default();
        let given = std::env::var(TOKEN).ok().filter(|token| !token.is_empty());
        let token = match (self.token_file, given) {
            (Some(path), _) => Some(TokenSource::File(path)),
            (None, Some(token)) => {
                Some(TokenSource::Given(token.parse().context(format_args!("use {TOKEN}"))?))
            }
            (None, None) => None,
        };
        Target::new(self.server.address, secure.then_some(files), token, self.allow_clear_token)
            .map_err(|error| error.to_string().into())
    }
}

/// Hides and refuses these flags in a command that calls no server, which would inherit them.
pub fn refused() -> Vec<Arg> {
    let refusal = UnknownArgumentValueParser::suggest("it is for the commands that call a server");
    let refuse = |flag: &Arg| {
        let hidden = flag.clone().global(false).hide(true).env(None).default_value(None);
        hidden
            .action(ArgAction::Set)
            .num_args(0..=1)
            .default_missing_value("")
            .value_parser(refusal.clone())
    };
    TargetArgs::augment_args(Command::new("")).get_arguments().map(refuse).collect()
}

/// What makes a child's commands call the same server as the same user.
pub fn variables(target: &Target) -> Vec<(&'static str, OsString)> {
    let scheme = if target.tls().is_some() { "https://" } else { "" };
    let TlsFiles { ca, identity } = target.tls().cloned().unwrap_or_default();
    let (chain, key) = identity.unzip();
    let token = match target.token() {
        Some(TokenSource::File(path)) => Some(path.clone()),
        _ => None,
    };
    let files = [(CA_FILE, ca), (CERT_FILE, chain), (KEY_FILE, key), (TOKEN_FILE, token)];
    let absolute = |(name, path): (_, Option<PathBuf>)| {
        Some((name, std::path::absolute(path?).ok()?.into_os_string()))
    };
    let server = (SERVER, format!("{scheme}{}", target.address).into());
    files.into_iter().filter_map(absolute).chain([server]).collect()
}

impl FromStr for Server {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let secure = text.strip_prefix("https://").map(|rest| rest.trim_end_matches('/'));
        Ok(Self { address: secure.unwrap_or(text).parse()?, secure: secure.is_some() })
    }
}
