//! Connections to PostgreSQL, on which no call waits for ever.

use std::{
    error::Error as _, fmt::Display, future::poll_fn, net::IpAddr, sync::Arc, time::Duration,
};

use deadpool_postgres::{Client, Manager, Pool, PoolError};
use futures_util::{Stream, StreamExt};
use serde::Deserialize;
use tokio::{
    sync::{Mutex, OwnedMutexGuard},
    time::timeout,
};
use tokio_postgres::{
    AsyncMessage, Config, Socket,
    config::{self, TargetSessionAttrs},
    tls::MakeTlsConnect,
};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs::default_provider};

use crate::{
    error::{Error, Reason, Result},
    provider::remote::{Settings, TlsFiles},
};

pub const SCHEMES: [&str; 2] = ["postgres", "postgresql"];
const DEFAULT_PORT: u16 = 5432;
/// How long a call gets to find a connection, and then to do its work.
const PATIENCE: Duration = Duration::from_secs(10);
/// The server gives up too, so that a client that is gone or frozen keeps no lock.
const SERVER_LIMITS: &str = "-c statement_timeout=8s -c idle_in_transaction_session_timeout=5s";
const KEEPALIVE: Duration = Duration::from_secs(3);

/// A pool of connections. Cheap to clone.
#[derive(Clone)]
pub struct Database {
    pool: Pool,
    config: Arc<Config>,
    tls: Tls,
    away: Reason,
}

/// The sole use of one connection.
pub type Session = OwnedMutexGuard<Client>;

/// The URL's `sslmode`. There is no TLS without verification.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum SslMode {
    Disable,
    #[serde(alias = "require")]
    VerifyFull,
}

/// The options of a URL.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Query {
    pub sslmode: Option<SslMode>,
}

impl Database {
    /// Connects only when used. The URL's query is the caller's to read. Without `sslmode`, TLS is
    /// used unless the host is this one and no TLS file is given. Every failure has the reason `away`.
    pub fn new(
        settings: &Settings,
        sslmode: Option<SslMode>,
        connections: usize,
        away: Reason,
    ) -> Result<Self> {
        Self::with_options(settings, sslmode, connections, away, "")
    }

    /// With `options` for each connection, as in `-c jit=off`.
    pub fn with_options(
        settings: &Settings,
        sslmode: Option<SslMode>,
        connections: usize,
        away: Reason,
        options: &str,
    ) -> Result<Self> {
        let host = settings.host();
        let credentials = settings.credentials().filter(|given| !given.username.is_empty());
        let Some(credentials) = credentials.filter(|_| !host.is_empty()) else {
            let message = "give a host and a user, as in postgres://user@host:5432/database";
            return Err(Error::invalid("url", message));
        };
        let has_files = settings.tls != TlsFiles::default();
        if has_files && sslmode == Some(SslMode::Disable) {
            return Err(Error::invalid("tls", "the URL has sslmode=disable; remove one of them"));
        }
        let is_near = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let secure = sslmode.map_or(has_files || !is_near, |mode| mode == SslMode::VerifyFull);
        let mut config = Config::new();
        config
            .host(host)
            .port(settings.url.port().unwrap_or(DEFAULT_PORT))
            .user(credentials.username)
            .password(credentials.password)
            .ssl_mode(if secure { config::SslMode::Require } else { config::SslMode::Disable })
            .application_name("triggerd")
            .options(format!("{SERVER_LIMITS} {options}"))
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            .connect_timeout(PATIENCE / 2)
            .tcp_user_timeout(PATIENCE)
            .keepalives_idle(KEEPALIVE)
            .keepalives_interval(KEEPALIVE);
        if !settings.path().is_empty() {
            config.dbname(settings.path());
        }
        let tls = Tls(secure.then(|| settings.tls.clone()));
        let pool = Pool::builder(Manager::new(config.clone(), tls.clone())).max_size(connections);
        let pool = pool.build().map_err(|cause| Reason::Internal.because(cause.to_string()))?;
        Ok(Self { pool, config: Arc::new(config), tls, away })
    }

    /// Does `work` on one connection, within a time limit. The error says "cannot `action`"; a
    /// write that fails may still have taken effect. Cancel-safe.
    pub async fn run<T, F>(&self, action: &str, work: impl FnOnce(Session) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, tokio_postgres::Error>>,
    {
        let client = match timeout(PATIENCE, self.pool.get()).await {
            Ok(Ok(client)) => Arc::new(Mutex::new(client)),
            Ok(Err(PoolError::Backend(cause))) => return Err(self.failed(action, explain(&cause))),
            Ok(Err(cause)) => return Err(self.failed(action, cause)),
            Err(_) => return Err(self.silent(action)),
        };
        let mut suspect = Suspect(Some(client.clone()));
        let session = client.lock_owned().await;
        let done = self.within(action, work(session)).await?;
        suspect.0 = None;
        Ok(done)
    }

    /// Yields once it listens on `channel`, and then for each notification. It ends with an error
    /// when its connection, which is its own, does. What is sent meanwhile is missed.
    pub fn listen(&self, channel: &str) -> impl Stream<Item = Result<()>> + Send + Unpin + use<> {
        const ACTION: &str = "listen for changes";
        let (this, statement) = (self.clone(), format!("LISTEN {}", identifier(channel)));
        let notifications = async_stream::try_stream! {
            let connecting = this.config.connect(this.tls.clone());
            let (client, mut connection) = this.within(ACTION, connecting).await?;
            let listening = async {
                tokio::select! {
                    biased;
                    done = client.batch_execute(&statement) => done,
                    ended = &mut connection => ended,
                }
            };
            this.within(ACTION, listening).await?;
            yield ();
            while let Some(message) = poll_fn(|cx| connection.poll_message(cx)).await {
                let message = message.map_err(|cause| this.failed(ACTION, explain(&cause)))?;
                if matches!(message, AsyncMessage::Notification(_)) {
                    yield ();
                }
            }
            Err(this.failed(ACTION, "the connection closed"))?;
        };
        notifications.boxed()
    }

    pub fn close_idle(&self) {
        self.pool.retain(|_, _| false);
    }

    pub fn close(&self) {
        self.pool.close();
    }

    async fn within<T>(
        &self,
        action: &str,
        work: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        let done = timeout(PATIENCE, work).await.map_err(|_| self.silent(action))?;
        done.map_err(|cause| self.failed(action, explain(&cause)))
    }

    fn silent(&self, action: &str) -> Error {
        // The idle connections went the same way, and each would take as long to show it.
        self.close_idle();
        self.failed(action, format_args!("no answer within {PATIENCE:?}"))
    }

    fn failed(&self, action: &str, cause: impl Display) -> Error {
        self.away.because(format!("cannot {action} in PostgreSQL: {cause}"))
    }
}

/// A name, quoted to stand in a statement.
pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Leaves out the server's details, and its text on bad data, since both quote values.
fn explain(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => match refusal.code().code() {
            code if code.starts_with("22") => format!("a value is unfit (SQLSTATE {code})"),
            code => format!("{} (SQLSTATE {code})", refusal.message()),
        },
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

/// Closes a connection whose work did not succeed, since it may be stuck or in a transaction.
struct Suspect(Option<Arc<Mutex<Client>>>);

impl Drop for Suspect {
    fn drop(&mut self) {
        if let Some(client) = self.0.take().and_then(Arc::into_inner) {
            drop(Client::take(client.into_inner()));
        }
    }
}

/// Reads the files at each connect. The client asks for a connector even where it uses none.
#[derive(Clone)]
struct Tls(Option<TlsFiles>);

impl MakeTlsConnect<Socket> for Tls {
    type Stream = <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream;
    type TlsConnect = <MakeRustlsConnect as MakeTlsConnect<Socket>>::TlsConnect;
    type Error = Box<dyn std::error::Error + Send + Sync>;

    fn make_tls_connect(&mut self, host: &str) -> Result<Self::TlsConnect, Self::Error> {
        let config = match &self.0 {
            Some(files) => files.client_config()?,
            None => ClientConfig::builder_with_provider(Arc::new(default_provider()))
                .with_safe_default_protocol_versions()?
                .with_root_certificates(RootCertStore::empty())
                .with_no_client_auth(),
        };
        Ok(MakeTlsConnect::<Socket>::make_tls_connect(&mut MakeRustlsConnect::new(config), host)?)
    }
}
