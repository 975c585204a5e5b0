//! The configured ways to brokers.

mod escort;
mod escorted;
#[cfg(test)]
mod tests;
mod turns;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;

use crate::{
    body::{Bodies, BodyHold, BodyHolder},
    error::{Error, Reason, Result, quote},
    message::{Destination, Manifest, Message},
    provider::{
        Backlog, Credit, Page, Provider, Subscription, SubscriptionSpec, only_receives, sift,
    },
};

pub const DEFAULT_CONNECTION: &str = "default";

/// The name that a `connection` field stands for.
pub fn or_default(connection: &str) -> &str {
    if connection.is_empty() { DEFAULT_CONNECTION } else { connection }
}

#[derive(Clone)]
pub struct Connection {
    pub name: String,
    pub provider: Arc<dyn Provider>,
    /// Without a store, a message that does not fit the broker is refused.
    pub bodies: Option<Arc<Bodies>>,
    /// How long a shared store keeps the body of a topic's message.
    pub body_retention: Option<Duration>,
    /// Triggers on it acknowledge and send in one local transaction.
    pub transacted: bool,
    /// The same for connections that lead to the same messages.
    pub broker: String,
    /// Other replicas may take its messages, and cannot see this server's joins and history.
    pub has_rivals: bool,
    /// Takes clients' sends in its place, if it stores and forwards.
    pub outbox: Option<Arc<Connection>>,
}

impl Connection {
    /// A connection with no body store, to a broker that only this server uses.
    pub fn new(name: &str, provider: Arc<dyn Provider>) -> Self {
        let (name, broker) = (name.to_owned(), provider.name().to_owned());
        Self {
            name,
            provider,
            bodies: None,
            body_retention: None,
            transacted: false,
            broker,
            has_rivals: false,
            outbox: None,
        }
    }

    /// Refuses a source.
    pub fn check_takes_sends(&self) -> Result<()> {
        match self.provider.capabilities().receive_only {
            true => Err(only_receives(&self.name)),
            false => Ok(()),
        }
    }

    /// What takes a client's sends.
    pub fn for_sending(self: &Arc<Self>) -> &Arc<Self> {
        self.outbox.as_ref().unwrap_or(self)
    }

    /// What takes a client's sends to `destination`. A reply is of no use later, so it is never
    /// stored for a broker.
    pub fn way_to(self: &Arc<Self>, destination: &Destination) -> &Arc<Self> {
        let direct = destination.is_reply() && !self.provider.capabilities().send_only;
        if direct { self } else { self.for_sending() }
    }

    /// Subscribes. Where the broker cannot select, the caller applies the selector.
    pub async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Subscription>> {
        self.provider.subscribe(&sift::split(&*self.provider, spec).0).await
    }

    /// A page of a backlog. Its selector applies whether or not the broker can select.
    pub async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        sift::browse(&*self.provider, backlog, token, credit).await
    }

    /// Removes the messages that nobody holds, and then their bodies.
    pub async fn purge(&self, backlog: &Backlog) -> Result<u64> {
        let purged = self.provider.purge(backlog).await?;
        self.bodies.iter().for_each(|bodies| bodies.sweep_soon());
        Ok(purged)
    }

    /// Removes a subscription, if it is durable, with its messages and then their bodies.
    pub async fn discard(&self, spec: &SubscriptionSpec) -> Result<()> {
        if let Some(durable) = &spec.durable {
            self.provider.unsubscribe(&spec.destination, durable).await?;
            self.bodies.iter().for_each(|bodies| bodies.sweep_soon());
        }
        Ok(())
    }

    /// Keeps a message's stored body, if it has one, while the message moves.
    pub fn hold_body(&self, message: &Message) -> Option<BodyHold> {
        Some(self.bodies.as_ref()?.hold(&Manifest::of(message)?))
    }

    /// Like [`hold_body`](Self::hold_body), for a message that moves into this server's state,
    /// where other servers cannot see it. Also returns the message to put there, since a body that
    /// a source only lent has been copied.
    pub async fn keep_body(&self, mut message: Message) -> Result<(Message, Option<BodyHold>)> {
        let hold = match self.bodies.as_ref().zip(Manifest::of(&message)) {
            Some((bodies, lent)) if lent.is_in_place() => bodies.adopt(&mut message).await?,
            Some((bodies, manifest)) => Some(bodies.keep(&manifest).await?),
            None => None,
        };
        Ok((message, hold))
    }

    /// Refuses a stored body where nobody could tell when to delete it.
    pub fn check_retention(&self, to: &Destination) -> Result<()> {
        let shared = self.bodies.as_ref().is_some_and(|bodies| bodies.is_shared());
        match shared && to.is_topic() && self.body_retention.is_none() {
            true => Err(needs_retention(&self.name)),
            false => Ok(()),
        }
    }
}

fn needs_retention(connection: &str) -> Error {
    Reason::Unsupported.because(format!(
        "this body goes to the body store, and a topic cannot tell when its last subscriber has \
         read it; set body_retention on the connection {} in the configuration",
        quote(connection)
    ))
}

/// All connections by name. Cheap to clone.
#[derive(Clone)]
pub struct Connections(Arc<BTreeMap<String, Arc<Connection>>>);

impl Connections {
    pub fn new(connections: impl IntoIterator<Item = Connection>) -> Self {
        let named = connections.into_iter().map(|c| (c.name.clone(), Arc::new(c)));
        Self(Arc::new(named.collect()))
    }

    /// The connection that a request's `connection` field names.
    pub fn get(&self, name: &str) -> Result<&Arc<Connection>> {
        let name = or_default(name);
        self.0.get(name).ok_or_else(|| {
            let known: Vec<&str> = self.0.keys().map(String::as_str).collect();
            let message = format!(
                "there is no connection {}; the configuration has: {}",
                quote(name),
                known.join(", ")
            );
            Reason::NotFound.because(message).at("connection")
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Connection>> {
        self.0.values()
    }
}

/// A broker as a keeper of manifests. One that cannot tell which it has keeps every body.
pub fn holder_of(provider: Arc<dyn Provider>) -> Arc<dyn BodyHolder> {
    Arc::new(BrokerHolder(provider))
}

struct BrokerHolder(Arc<dyn Provider>);

#[async_trait]
impl BodyHolder for BrokerHolder {
    async fn needs_body(&self, body: &str) -> Result<bool> {
        Ok(self.0.holds_body(body).await?.unwrap_or(true))
    }

    async fn proves_body(&self, body: &str) -> Result<bool> {
        let held = self.0.holds_body(body).await? == Some(true);
        if held {
            // A failing broker may count a message that it never made durable.
            self.0.health()?;
        }
        Ok(held)
    }
}
