//! Calls to Artemis's management address.

use std::sync::{Arc, OnceLock};

use fe2o3_amqp::types::messaging::{Accepted, DeliveryState};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::{
    Dialect,
    address::{Address, Kind},
    mapping::{decode, encode_order},
    sender::accepted,
    terminus,
    wire::{Channel, Connection, Inbound, Outbound},
};
use crate::{
    error::{Error, Reason, Result, clip},
    message::{Message, Scalar},
    provider::remote::unavailable,
};

const ADDRESS: &str = "activemq.management";
const MAX_ANSWER_BYTES: usize = 16 << 20;
const DESKS_KEPT: usize = 2;

pub struct Management {
    connection: Arc<Connection>,
    idle: Mutex<Vec<Desk>>,
    /// Asking again would only fill the broker's log.
    barred: OnceLock<Error>,
}

/// Carries one call at a time. It is dropped with a call that fails or is cancelled.
struct Desk {
    _channel: Channel,
    requests: Outbound,
    answers: Inbound,
    reply_to: Address,
}

impl Management {
    pub fn new(connection: Arc<Connection>, is_artemis: bool) -> Self {
        let barred = OnceLock::new();
        if !is_artemis {
            let _ = barred.set(lacking("this broker is not Artemis"));
        }
        Self { connection, idle: Mutex::default(), barred }
    }

    /// Fails with [`Reason::Unsupported`] if there is no management for this user.
    pub async fn call<T: DeserializeOwned>(
        &self,
        resource: &str,
        operation: &str,
        arguments: Json,
    ) -> Result<T> {
        if let Some(cause) = self.barred.get() {
            return Err(cause.clone());
        }
        let orders = [("_AMQ_ResourceName", resource), ("_AMQ_OperationName", operation)];
        let failed = |cause: &str| unavailable(format_args!("have Artemis {operation}"), cause);
        let answer = self.exchange(&orders, &arguments.to_string()).await;
        let bar = |cause: &str| self.barred.get_or_init(|| lacking(cause)).clone();
        let answer = answer.map_err(|cause| match cause.reason() {
            Reason::PermissionDenied | Reason::NotFound => bar(&cause.to_string()),
            // Artemis trips over a missing transaction while it refuses the right to manage.
            _ if cause.to_string().contains("markAsRollbackOnly") => bar("this user lacks it"),
            _ => failed(&cause.to_string()),
        })?;
        if answer.property("_AMQ_OperationSucceeded") != Some(Scalar::Bool(true)) {
            return Err(failed(clip(&String::from_utf8_lossy(&answer.body), 400)));
        }
        let results: Vec<Json> = serde_json::from_slice(&answer.body).unwrap_or_default();
        serde_json::from_value(results.into_iter().next().unwrap_or_default())
            .map_err(|cause| failed(&cause.to_string()))
    }

    async fn exchange(&self, orders: &[(&str, &str)], arguments: &str) -> Result<Message> {
        let idle = self.idle.lock().pop().filter(|desk| desk.answers.check().is_ok());
        let desk = match idle {
            Some(desk) => desk,
            None => self.open_desk().await?,
        };
        desk.answers.grant(1, MAX_ANSWER_BYTES)?;
        let payload = encode_order(orders, arguments, &desk.reply_to);
        accepted(desk.requests.send(payload, None).await?.get().await?)?;
        let delivery = desk.answers.arrivals().await?.pop();
        let delivery =
            delivery.ok_or_else(|| unavailable("read the answer", "it found no room"))?;
        desk.answers.settle(&[delivery.id], &DeliveryState::Accepted(Accepted {}))?;
        let mut idle = self.idle.lock();
        if idle.len() < DESKS_KEPT {
            idle.push(desk);
        }
        Ok(decode(&delivery.payload.unwrap_or_default(), Dialect::Jms).message)
    }

    async fn open_desk(&self) -> Result<Desk> {
        let channel = self.connection.begin()?;
        let (requests, (answers, source)) = tokio::try_join!(
            channel.outbound(terminus::target(&address())),
            channel.inbound(terminus::temporary(), MAX_ANSWER_BYTES),
        )?;
        let reply_to = Address { text: source.address.unwrap_or_default(), kind: Kind::Temporary };
        Ok(Desk { _channel: channel, requests, answers, reply_to })
    }
}

fn address() -> Address {
    Address { text: ADDRESS.to_owned(), kind: Kind::Queue }
}

fn lacking(cause: &str) -> Error {
    Reason::Unsupported.because(format!(
        "durable subscriptions, depths, listing and browsing need Artemis and the right to manage \
         {ADDRESS}, but {cause}"
    ))
}

/// `None` if there is no management.
pub fn optional<T>(answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(cause) if cause.reason() == Reason::Unsupported => Ok(None),
        answer => answer.map(Some),
    }
}
