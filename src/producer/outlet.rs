//! The broker as an upload sees it.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    body::Outlet,
    error::Result,
    message::{Destination, Manifest, Message, time},
    provider::{Backlog, Credit, Provider},
};

const PAGE: Credit = Credit { count: 1000, bytes: 1 << 20 };

pub(super) struct BrokerOutlet {
    pub provider: Arc<dyn Provider>,
    pub destination: Destination,
}

#[async_trait]
impl Outlet for BrokerOutlet {
    async fn send(&self, message: Message) -> Result<()> {
        self.provider.send(&self.destination, vec![message]).await
    }

    /// Reads the whole backlog at worst, but only after a send that failed or was cut short.
    async fn has(&self, message: &Message) -> Result<bool> {
        self.provider.health()?;
        match self.search(message).await {
            Err(error) if !error.reason().is_transient() => Ok(false),
            found => found,
        }
    }
}

impl BrokerOutlet {
    async fn search(&self, message: &Message) -> Result<bool> {
        // A topic's subscriptions get a message together, so any one of them is proof.
        let mut durables = vec![None];
        if self.destination.is_topic() {
            let depth = self.provider.depth(&self.destination).await?;
            durables = depth.into_iter().flat_map(|d| d.durable).map(|d| Some(d.0)).collect();
        }
        for durable in durables {
            let backlog =
                Backlog { destination: self.destination.clone(), durable, selector: None };
            let mut next = Some(String::new());
            while let Some(token) = next {
                let page = self.provider.browse(&backlog, &token, PAGE).await?;
                if page.messages.iter().any(|shown| is_same(&shown.message, message)) {
                    return Ok(true);
                }
                next = page.next;
            }
        }
        Ok(false)
    }
}

/// Ids can repeat, and some brokers keep times in milliseconds.
fn is_same(one: &Message, other: &Message) -> bool {
    let sent = |message: &Message| message.send_time.as_ref().map(time::millis);
    let stored = |message: &Message| Manifest::of(message).map(|manifest| manifest.body);
    one.id == other.id
        && sent(one) == sent(other)
        && one.body == other.body
        && stored(one) == stored(other)
}
