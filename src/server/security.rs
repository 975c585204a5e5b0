//! Putting the configured TLS and users in force, and following their files.

use std::sync::Arc;

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{config::Config, listener::Door, security_config::SocketAccess};
use crate::{access::Users, error::Result, file_watch::FileWatch, tls::ServerTls};

pub struct Security {
    /// Give [`Users::replace`] a new [`Config::users`] to change them.
    pub users: Arc<Users>,
    /// For the listeners that serve the API.
    pub door: Door,
    _watchers: JoinSet<()>,
}

impl Security {
    pub async fn open(
        config: &Config,
        allow_remote: bool,
        stopped: CancellationToken,
    ) -> Result<Self> {
        let mut watchers = JoinSet::new();
        let files = config.tls.as_ref().map(|tls| tls.files());
        let authenticates =
            config.users.is_some() || files.as_ref().is_some_and(|f| f.requires_certificate());
        let lacks = match (files.is_some(), authenticates) {
            (true, true) => None,
            (true, false) => Some("neither users nor required client certificates"),
            (false, true) => Some("no TLS"),
            (false, false) => Some("no TLS or authentication"),
        };
        let mut tls = None;
        if let Some(files) = files {
            let paths = files.paths();
            let watch = FileWatch::new(move || paths.clone()).await;
            let opened = tls.insert(ServerTls::open(files)?).clone();
            watchers.spawn(watch.follow("the TLS files", move || opened.reload()));
        }

        let users = Users::new(config.users()?, stopped)?;
        let (watched, reloaded) = (users.clone(), users.clone());
        let watch = FileWatch::new(move || watched.token_files()).await;
        // The watch has missed what changed since they were read.
        users.reload_tokens()?;
        watchers.spawn(watch.follow("the tokens", move || reloaded.reload_tokens()));

        let sockets = config.socket_access.as_ref().map_or(SocketAccess::OWNER, |given| given.0);
        let door = Door { tls, lacks: lacks.filter(|_| !allow_remote), sockets };
        Ok(Self { users, door, _watchers: watchers })
    }
}
