//! A connected broker: what its senders and readers share, and how they attach.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use fe2o3_amqp::types::messaging::Source;
use parking_lot::Mutex;

use super::{
    Dialect,
    address::{Address, Kind},
    artemis::Artemis,
    counts::Counts,
    filter,
    management::{Management, optional},
    mapping::encode,
    terminus,
    wire::{Channel, Connection, Outbound},
};
use crate::{
    error::{Error, Reason, Result},
    message::{Destination, Message},
    provider::{
        SubscriptionSpec,
        remote::{Settings, missing},
    },
};

/// We hold a foreign message up to this size, whatever the limit on our own.
const LARGEST_HELD: usize = 64 << 20;

pub struct Peer {
    pub connection: Arc<Connection>,
    pub dialect: Dialect,
    pub artemis: Artemis,
    pub counts: Arc<Counts>,
    pub largest: usize,
    /// The temporary queue of each reply topic that has a reader.
    pub replies: Mutex<HashMap<Destination, Address>>,
    pub is_artemis: bool,
    pub create: bool,
}

/// A link to a destination.
pub struct Route {
    pub link: Outbound,
    pub to: Address,
}

impl Peer {
    pub fn new(
        connection: Connection,
        dialect: Dialect,
        settings: &Settings,
        counts: Arc<Counts>,
    ) -> Self {
        let (is_artemis, connection) =
            (connection.product.contains("artemis"), Arc::new(connection));
        Self {
            artemis: Artemis(Management::new(connection.clone(), is_artemis)),
            connection,
            dialect,
            counts,
            largest: settings.max_message_bytes.unwrap_or(0).max(LARGEST_HELD),
            replies: Mutex::default(),
            is_artemis,
            create: settings.create,
        }
    }

    /// `None` for a reply topic that nobody here reads.
    pub fn address_of(&self, destination: &Destination) -> Result<Option<Address>> {
        let named = self.dialect.address_of(destination)?;
        Ok(named.or_else(|| self.replies.lock().get(destination).cloned()))
    }

    pub fn encode(&self, message: &Message, to: &Address) -> Bytes {
        if message.reply_to.is_empty() {
            return encode(message, to, None);
        }
        // A foreign one may be no destination of ours, and must still get into a dead letter.
        let reply_to = match message.reply_to.parse() {
            Ok(reply_to) => self.address_of(&reply_to).ok().flatten(),
            Err(_) => None,
        };
        let as_it_is = || Address { text: message.reply_to.clone(), kind: Kind::Queue };
        encode(message, to, Some(&reply_to.unwrap_or_else(as_it_is)))
    }

    /// `None` for a reply that nobody waits for any more.
    pub async fn route(&self, channel: &Channel, to: &Destination) -> Result<Option<Route>> {
        let Some(to) = self.address_of(to)? else { return Ok(None) };
        if to.kind == Kind::Temporary {
            // Attaching would make Artemis create it again, for good.
            if optional(self.artemis.exists(&to).await)? == Some(false) {
                return Ok(None);
            }
        } else if let Some(settings) = optional(self.artemis.provide(&to, self.create).await)? {
            settings.check_sending(&to)?;
        }
        match channel.outbound(terminus::target(&to)).await {
            Ok(link) => Ok(Some(Route { link, to })),
            Err(cause) if cause.reason() == Reason::NotFound && to.kind == Kind::Temporary => {
                Ok(None)
            }
            Err(cause) => Err(self.explain(cause, &to)),
        }
    }

    /// Prepares the broker for a subscription that is not to a new reply topic.
    pub async fn source(&self, from: &Address, spec: &SubscriptionSpec) -> Result<Source> {
        let filter = self.filter(spec)?;
        if from.kind != Kind::Temporary
            && let Some(settings) = optional(self.artemis.provide(from, self.create).await)?
        {
            settings.check_reading(from)?;
        }
        let Some(durable) = &spec.durable else {
            return Ok(terminus::source(from.clone(), filter));
        };
        let queue = self.artemis.subscribe(from, durable, &filter.unwrap_or_default()).await?;
        Ok(terminus::source(qualified(&from.text, &queue), None))
    }

    pub fn filter(&self, spec: &SubscriptionSpec) -> Result<Option<String>> {
        match self.is_artemis {
            true => filter::translate(spec.selector.as_ref()),
            false => Ok(spec.selector.as_ref().map(|selector| selector.text().to_owned())),
        }
    }

    /// Says what to do about a refused link.
    pub fn explain(&self, cause: Error, address: &Address) -> Error {
        match cause.reason() {
            Reason::NotFound if self.create => {
                let message = format!(
                    "the broker has no {address}, and this connection cannot create one; create \
                     it there"
                );
                Reason::NotFound.because(message).at("destination")
            }
            Reason::NotFound => missing(address),
            _ => cause,
        }
    }
}

/// One queue of an Artemis address.
pub fn qualified(address: &str, queue: &str) -> Address {
    Address { text: format!("{address}::{queue}"), kind: Kind::Queue }
}
