//! Redis Streams, on Redis 7 or later and on Valkey. `docs/redis.md` describes the mapping.

mod connection;
mod entry;
mod group;
mod inspect;
mod naming;
mod plain;
mod reader;
mod script;
mod sender;
mod session;

use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use self::{
    connection::Dialer,
    naming::Naming,
    session::{Farewells, RedisSession},
};
use crate::{
    error::{Error, Result},
    message::Message,
    provider::{
        Capabilities, Provider,
        remote::{Broker, Remote, Session, Settings},
    },
};

/// The default of `proto-max-bulk-len`, which limits each field and not their framing.
const USUAL_LIMIT: usize = 512 << 20;
/// What the protocol adds to a field's name and value.
const FIELD_FRAMING: usize = 16;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// The consumer group that reads queues.
    group: String,
}

impl Default for Options {
    fn default() -> Self {
        Self { group: "triggerd".to_owned() }
    }
}

struct Redis {
    settings: Arc<Settings>,
    database: u32,
    group: String,
    naming: Naming,
    farewells: Farewells,
}

pub fn open(settings: Settings) -> Result<Arc<dyn Provider>> {
    let Options { group } = settings.options()?;
    if group.is_empty() || group.starts_with("triggerd/") {
        return Err(Error::invalid("url", "give group a name that does not start with triggerd/"));
    }
    let database = match settings.path().as_str() {
        "" => 0,
        path => path.parse().map_err(|_| {
            Error::invalid("url", "the path is a database's number, as in redis://host/0")
        })?,
    };
    let naming = Naming::new(settings.owner.as_deref());
    let (settings, farewells) = (Arc::new(settings), Farewells::default());
    Ok(Remote::start(Redis { settings, database, group, naming, farewells }))
}

#[async_trait]
impl Broker for Redis {
    fn name(&self) -> &'static str {
        "redis"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_message_bytes: max_message_bytes(&self.settings),
            lease: Some(self.settings.lease),
            limbo: Some(self.settings.lease),
            namespaces: false,
            ..Capabilities::PLAIN
        }
    }

    fn header_bytes(&self, message: &Message) -> usize {
        entry::FIELDS.size(message, FIELD_FRAMING)
    }

    fn peeks(&self) -> bool {
        true
    }

    fn counts_returns(&self) -> bool {
        false
    }

    async fn connect(&self) -> Result<Arc<dyn Session>> {
        let (settings, closed) = (self.settings.clone(), CancellationToken::new());
        let dialer = Dialer { settings, database: self.database, closed };
        let (group, naming) = (self.group.clone(), self.naming.clone());
        Ok(Arc::new(RedisSession::open(dialer, group, naming, self.farewells.clone()).await?))
    }
}

fn max_message_bytes(settings: &Settings) -> usize {
    settings.max_message_bytes.unwrap_or(USUAL_LIMIT)
}
