//! A provider that only sends, so that the one send path can lead into an agent.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    connection::Connection,
    error::{Confirmation, Result},
    message::{Destination, Message},
    provider::{
        Backlog, Capabilities, Credit, Depth, Page, Provider, Subscription, SubscriptionSpec,
        only_sends,
    },
};

type Sink = Box<dyn Fn(&Destination, Vec<Message>) -> Confirmation + Send + Sync>;

pub struct SendOnly {
    /// Decides what a message may be.
    like: Arc<dyn Provider>,
    pub capabilities: Capabilities,
    pub health: Box<dyn Fn() -> Result<()> + Send + Sync>,
    sink: Sink,
}

impl SendOnly {
    pub fn new(
        like: Arc<dyn Provider>,
        sink: impl Fn(&Destination, Vec<Message>) -> Confirmation + Send + Sync + 'static,
    ) -> Self {
        let capabilities =
            Capabilities { send_only: true, transactions: false, ..like.capabilities() };
        Self { like, capabilities, health: Box::new(|| Ok(())), sink: Box::new(sink) }
    }
}

/// `connection` with its checks and its body store, but with `sink` in place of its broker.
pub fn divert(
    connection: &Connection,
    sink: impl Fn(&Destination, Vec<Message>) -> Confirmation + Send + Sync + 'static,
) -> Arc<Connection> {
    let provider = Arc::new(SendOnly::new(connection.provider.clone(), sink));
    Arc::new(Connection { provider, ..connection.clone() })
}

#[async_trait]
impl Provider for SendOnly {
    fn name(&self) -> &'static str {
        "triggerd"
    }

    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn header_bytes(&self, message: &Message) -> usize {
        self.like.header_bytes(message)
    }

    fn health(&self) -> Result<()> {
        (self.health)()
    }

    fn send(&self, destination: &Destination, messages: Vec<Message>) -> Confirmation {
        (self.sink)(destination, messages)
    }

    async fn subscribe(&self, _: &SubscriptionSpec) -> Result<Arc<dyn Subscription>> {
        Err(only_sends())
    }

    async fn unsubscribe(&self, _: &Destination, _: &str) -> Result<()> {
        Err(only_sends())
    }

    async fn destinations(&self, _: &str, _: usize) -> Result<Vec<Depth>> {
        Err(only_sends())
    }

    async fn depth(&self, _: &Destination) -> Result<Option<Depth>> {
        Err(only_sends())
    }

    async fn browse(&self, _: &Backlog, _: &str, _: Credit) -> Result<Page> {
        Err(only_sends())
    }

    async fn close(&self) {}
}
