//! NATS JetStream.
//!
//! A destination is a subject in a stream, and a subscription is a pull consumer on that subject.

mod api;
pub mod client;
mod codec;
mod consumer;
mod holdings;
mod inspect;
mod line;
mod pull;
mod reader;
mod recovery;
mod replies;
mod sender;
mod session;
mod stream;
mod subject;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;

use self::{recovery::Suspects, session::Connection, stream::Defaults, wire::Wire};
use crate::{
    error::Result,
    message::Message,
    provider::{
        Capabilities, Provider,
        remote::{Broker, Remote, Session, Settings, unavailable},
    },
};

/// The server's default `max_payload`.
const USUAL_MESSAGE_BYTES: usize = 1 << 20;

struct Nats {
    settings: Settings,
    defaults: Defaults,
    suspects: Arc<Suspects>,
}

pub fn open(settings: Settings) -> Result<Arc<dyn Provider>> {
    let replicas = settings.options::<client::Query>()?.replicas.map_or(1, u8::from);
    let defaults = Defaults { create: settings.create, lease: settings.lease, replicas };
    Ok(Remote::start(Nats { settings, defaults, suspects: Arc::default() }))
}

#[async_trait]
impl Broker for Nats {
    fn name(&self) -> &'static str {
        "nats"
    }

    /// It names no lease, since a reader renews what it holds at its own consumer's pace.
    fn capabilities(&self) -> Capabilities {
        let max_message_bytes = self.settings.max_message_bytes.unwrap_or(USUAL_MESSAGE_BYTES);
        Capabilities {
            max_message_bytes,
            limbo: Some(self.settings.lease),
            namespaces: false,
            deduplicates: true,
            ..Capabilities::PLAIN
        }
    }

    fn header_bytes(&self, message: &Message) -> usize {
        codec::header_bytes(message)
    }

    fn peeks(&self) -> bool {
        true
    }

    fn counts_returns(&self) -> bool {
        true
    }

    async fn connect(&self) -> Result<Arc<dyn Session>> {
        let wire = Wire::open(&self.settings).await?;
        if !wire.client.is_server_compatible(2, 10, 0) {
            return Err(unavailable("use the server", "it is older than NATS 2.10"));
        }
        api::round_trip(&wire).await?;
        Ok(Arc::new(Connection::new(wire, self.defaults, self.suspects.clone())))
    }
}
