//! AMQP 1.0: Apache Artemis and other JMS brokers, and RabbitMQ's existing queues.

mod address;
mod artemis;
mod browse;
mod counts;
mod filter;
mod management;
mod mapping;
mod peer;
mod reader;
mod sender;
mod session;
mod terminus;
mod transaction;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;

use self::{counts::Counts, peer::Peer, session::Connected, wire::Connection};
use crate::{
    error::{Error, Result},
    provider::{
        Capabilities, Provider,
        remote::{Broker, Remote, Session, Settings, unavailable},
    },
};

/// RabbitMQ's limit. Artemis has none, but we hold a message whole.
const USUAL_LIMIT: usize = 16 << 20;
/// Covers what AMQP's encoding of the headers takes beyond ours.
const SLACK: usize = 4 << 10;

/// The form of a broker's addresses, and with it what the broker can do.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Dialect {
    #[default]
    Jms,
    Rabbitmq,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    dialect: Dialect,
}

struct Amqp {
    settings: Settings,
    dialect: Dialect,
    counts: Arc<Counts>,
}

pub fn open(settings: Settings) -> Result<Arc<dyn Provider>> {
    let Options { dialect } = settings.options()?;
    if dialect == Dialect::Jms && !settings.path().is_empty() {
        let message = "only RabbitMQ takes a path, its virtual host; add ?dialect=rabbitmq";
        return Err(Error::invalid("url", message));
    }
    Ok(Remote::start(Amqp { settings, dialect, counts: Arc::default() }))
}

#[async_trait]
impl Broker for Amqp {
    fn name(&self) -> &'static str {
        "amqp"
    }

    fn capabilities(&self) -> Capabilities {
        let limit = self.settings.max_message_bytes.unwrap_or(USUAL_LIMIT);
        let jms = self.dialect == Dialect::Jms;
        Capabilities {
            max_message_bytes: limit.saturating_sub(SLACK),
            selectors: jms,
            priorities: jms,
            delays: jms,
            transactions: jms,
            listing: jms,
            deduplicates: jms,
            ..Capabilities::PLAIN
        }
    }

    fn counts_returns(&self) -> bool {
        false
    }

    async fn connect(&self) -> Result<Arc<dyn Session>> {
        let hostname = match self.settings.path() {
            path if path.is_empty() => self.settings.host(),
            path => format!("vhost:{path}"),
        };
        let connection = Connection::open(&self.settings, hostname).await?;
        let mistake = match (connection.product.contains("rabbitmq"), self.dialect) {
            (true, Dialect::Jms) => Some("it is RabbitMQ; add ?dialect=rabbitmq to the URL"),
            (false, Dialect::Rabbitmq) => Some("it is not RabbitMQ; take dialect out of the URL"),
            _ => None,
        };
        if let Some(mistake) = mistake {
            connection.close().await;
            return Err(unavailable("use the broker", mistake));
        }
        let peer = Peer::new(connection, self.dialect, &self.settings, self.counts.clone());
        Ok(Arc::new(Connected(Arc::new(peer))))
    }
}
