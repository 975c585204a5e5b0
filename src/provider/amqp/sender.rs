//! Pipelined, confirmed sends to one destination.

use std::sync::Arc;

use async_trait::async_trait;
use fe2o3_amqp::types::messaging::{DeliveryState, Outcome};

use super::{
    peer::{Peer, Route},
    wire::{Channel, fault},
};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    message::{Destination, Message},
    provider::remote::{Sender, answered, unavailable, unconfirmed},
};

pub struct Giver {
    peer: Arc<Peer>,
    /// `None` for a reply that comes too late.
    route: Option<Route>,
    is_reply: bool,
    _channel: Channel,
}

impl Giver {
    pub async fn open(peer: Arc<Peer>, to: &Destination) -> Result<Self> {
        let channel = peer.connection.begin()?;
        let route = peer.route(&channel, to).await?;
        Ok(Self { peer, route, is_reply: to.is_reply(), _channel: channel })
    }
}

#[async_trait]
impl Sender for Giver {
    async fn start(&mut self, messages: Vec<Message>) -> Result<Confirmation> {
        let Some(Route { link, to }) = &self.route else { return Ok(answered(Ok(()))) };
        let mut outcomes = Vec::with_capacity(messages.len());
        for message in messages {
            outcomes.push(link.send(self.peer.encode(&message, to), None).await);
        }
        let (is_reply, creates) = (self.is_reply, self.peer.create && self.peer.is_artemis);
        Ok(Box::pin(async move {
            let mut results = Vec::with_capacity(outcomes.len());
            for outcome in outcomes {
                results.push(match async { accepted(outcome?.get().await?) }.await {
                    Err(cause) if is_reply && cause.reason() == Reason::NotFound => Ok(()),
                    // It was deleted, and the next sender makes it again.
                    Err(cause) if creates && cause.reason() == Reason::NotFound => {
                        Err(unavailable("send", cause))
                    }
                    result => result,
                });
            }
            Error::batch(results)
        }))
    }

    fn is_spent(&self) -> bool {
        self.route.as_ref().is_none_or(|route| !route.link.is_attached())
    }
}

/// Whether the broker has taken a message, in a transaction or not.
pub fn accepted(state: DeliveryState) -> Result<()> {
    let state = match state {
        DeliveryState::TransactionalState(inner) => match inner.outcome {
            Some(Outcome::Accepted(_)) => return Ok(()),
            Some(Outcome::Rejected(rejected)) => DeliveryState::Rejected(rejected),
            _ => return Err(unconfirmed("it gave no outcome")),
        },
        other => other,
    };
    match state {
        DeliveryState::Accepted(_) => Ok(()),
        DeliveryState::Rejected(rejected) => Err(fault("a rejection", rejected.error)),
        DeliveryState::Released(_) | DeliveryState::Modified(_) => {
            let message = "the broker found no queue for the message; create it there";
            Err(Reason::NotFound.because(message).at("destination"))
        }
        _ => Err(unconfirmed("it gave no outcome")),
    }
}
