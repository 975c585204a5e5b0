//! Apache Kafka, through librdkafka.
//!
//! Kafka keeps one offset for each partition and group, and nothing for each message. So a
//! [member](member) of the group keeps the books: what is held, given back and acknowledged.

mod cluster;
mod config;
mod group;
mod inspect;
mod ledger;
mod member;
mod poller;
mod reader;
mod record;
mod replies;
mod sender;
mod session;
mod settled;
mod topics;

use std::sync::Arc;

use async_trait::async_trait;

use self::{
    config::Config,
    session::{KafkaSession, Members},
};
use crate::{
    error::Result,
    message::Message,
    provider::{
        Capabilities, Provider,
        remote::{Broker, Remote, Session, Settings},
    },
};

/// What a record and its batch take besides headers and body, and a reply's key.
const FRAMING: usize = 512;

pub fn open(settings: Settings) -> Result<Arc<dyn Provider>> {
    Ok(Remote::start(Kafka { config: Arc::new(Config::new(&settings)?), members: Arc::default() }))
}

struct Kafka {
    config: Arc<Config>,
    members: Arc<Members>,
}

#[async_trait]
impl Broker for Kafka {
    fn name(&self) -> &'static str {
        "kafka"
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities {
            max_message_bytes: self.config.max_batch_bytes.saturating_sub(FRAMING),
            namespaces: false,
            ..Capabilities::PLAIN
        }
    }

    fn header_bytes(&self, message: &Message) -> usize {
        record::header_bytes(message)
    }

    fn counts_returns(&self) -> bool {
        false
    }

    async fn connect(&self) -> Result<Arc<dyn Session>> {
        Ok(Arc::new(KafkaSession::connect(self.config.clone(), self.members.clone()).await?))
    }
}
