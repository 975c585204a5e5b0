//! One connection, as the common layer uses it.

use std::sync::Arc;

use async_trait::async_trait;

use super::{browse, management::optional, peer::Peer, reader::Taker, sender::Giver};
use crate::{
    error::{Error, Result},
    message::Destination,
    provider::{
        Backlog, Credit, Depth, Page, SubscriptionSpec,
        remote::{Reader, Sender, Session},
    },
};

pub struct Connected(pub Arc<Peer>);

#[async_trait]
impl Session for Connected {
    async fn lost(&self) -> Error {
        self.0.connection.lost().await
    }

    async fn sender(&self, destination: &Destination) -> Result<Box<dyn Sender>> {
        Ok(Box::new(Giver::open(self.0.clone(), destination).await?))
    }

    async fn reader(&self, spec: &SubscriptionSpec) -> Result<Box<dyn Reader>> {
        Ok(Box::new(Taker::open(self.0.clone(), spec).await?))
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        let Some(topic) = self.0.address_of(topic)? else { return Ok(()) };
        self.0.artemis.unsubscribe(&topic, durable).await
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        let all = self.0.artemis.depths(None).await?.into_iter();
        Ok(all.filter(|depth| depth.destination.as_str() > after).take(limit).collect())
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        let Some(address) = self.0.address_of(destination)? else { return Ok(None) };
        let mut both = self.0.artemis.depths(Some(&address.text)).await?.into_iter();
        let found = both.find(|depth| depth.destination.kind() == destination.kind());
        Ok(found.map(|depth| Depth { destination: destination.clone(), ..depth }))
    }

    async fn backlog_depth(&self, backlog: &Backlog) -> Result<Option<u64>> {
        match (&backlog.durable, self.0.address_of(&backlog.destination)?) {
            (Some(durable), Some(topic)) => self.0.artemis.backlog_depth(&topic, durable).await,
            _ => Ok(self.depth(&backlog.destination).await?.map(|depth| depth.messages)),
        }
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        browse::page(&self.0, backlog, token, credit).await
    }

    /// A reader would put the purge's selector on a durable subscription.
    async fn purge(&self, backlog: &Backlog) -> Result<Option<u64>> {
        let Peer { artemis, .. } = &*self.0;
        let Some(address) = self.0.address_of(&backlog.destination)? else { return Ok(Some(0)) };
        let filter = self.0.filter(backlog)?.unwrap_or_default();
        match optional(artemis.queue(&address, backlog.durable.as_deref()).await)? {
            Some(Some(queue)) => artemis.purge(&queue, &filter).await.map(Some),
            Some(None) => Ok(Some(0)),
            None => Ok(None),
        }
    }

    async fn close(&self) {
        self.0.connection.close().await;
    }
}
