//! Artemis's addresses and queues, seen and changed through its management address.

mod durable;

use std::collections::BTreeMap;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value as Json, json};

use super::{
    address::{Address, Kind, plain_name},
    management::Management,
};
use crate::{
    error::{Reason, Result},
    message::Destination,
    provider::{Depth, remote::missing},
};

const ANYCAST: &str = "ANYCAST";
const MULTICAST: &str = "MULTICAST";
const PAGE: usize = 500;

pub struct Artemis(pub Management);

/// Artemis lists every value as text.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Queue {
    pub name: String,
    pub address: String,
    filter: String,
    routing_type: String,
    message_count: String,
    consumer_count: String,
    enabled: String,
    durable: String,
    temporary: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    name: String,
    routing_types: String,
}

#[derive(Deserialize)]
struct Listing<T> {
    data: Vec<T>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AddressSettings {
    max_delivery_attempts: Option<i64>,
    dead_letter_address: Option<String>,
    address_full_message_policy: Option<String>,
}

impl Artemis {
    async fn ask<T: DeserializeOwned>(&self, operation: &str, arguments: Json) -> Result<T> {
        self.0.call("broker", operation, arguments).await
    }

    /// Asks for an answer that is JSON within a string.
    async fn ask_json<T: DeserializeOwned>(&self, operation: &str, arguments: Json) -> Result<T> {
        serde_json::from_str(&self.ask::<String>(operation, arguments).await?).map_err(|cause| {
            let message = format!("cannot read Artemis's answer to {operation}: {cause}");
            Reason::Unsupported.because(message)
        })
    }

    /// All, or those whose `field` has one value.
    async fn list<T: DeserializeOwned>(
        &self,
        operation: &str,
        only: Option<(&str, &str)>,
    ) -> Result<Vec<T>> {
        let (field, value) = only.unwrap_or_default();
        let test = if only.is_some() { "EQUALS" } else { "" };
        let options = json!({"field": field, "operation": test, "value": value}).to_string();
        let mut all = Vec::new();
        for page in 1.. {
            let Listing { data } = self.ask_json(operation, json!([options, page, PAGE])).await?;
            let last = data.len() < PAGE;
            all.extend(data);
            if last {
                break;
            }
        }
        Ok(all)
    }

    async fn queues_of(&self, address: &str) -> Result<Vec<Queue>> {
        self.list("listQueues", Some(("address", address))).await
    }

    async fn routing_types(&self, address: &str) -> Result<Option<String>> {
        let found = self.list::<Listed>("listAddresses", Some(("name", address))).await?;
        Ok(found.into_iter().next().map(|listed| listed.routing_types))
    }

    pub async fn exists(&self, address: &Address) -> Result<bool> {
        Ok(match address.kind {
            Kind::Queue => self.queue(address, None).await?.is_some(),
            Kind::Topic => {
                self.routing_types(&address.text).await?.is_some_and(|all| all.contains(MULTICAST))
            }
            Kind::Temporary => self.routing_types(&address.text).await?.is_some(),
        })
    }

    /// The queue that takes a queue's messages, or those of a topic's durable subscription.
    pub async fn queue(&self, address: &Address, durable: Option<&str>) -> Result<Option<Queue>> {
        Ok(match (address.kind, durable) {
            (Kind::Queue, _) => (self.queues_of(&address.text).await?.into_iter())
                .filter(|queue| queue.routing_type == ANYCAST)
                .min_by_key(|queue| queue.name != address.text),
            (Kind::Topic, Some(durable)) => self.generations(address, durable).await?.pop(),
            _ => None,
        })
    }

    /// Makes sure that a queue or topic is there, and returns its settings.
    pub async fn provide(&self, address: &Address, create: bool) -> Result<AddressSettings> {
        let name = &address.text;
        if !self.exists(address).await? {
            if !create {
                return Err(missing(address));
            }
            let made = match (address.kind, self.routing_types(name).await?) {
                (Kind::Queue, _) => self.create_queue(name, name, ANYCAST, "").await,
                (_, None) => self.ask("createAddress", json!([name, MULTICAST])).await,
                (_, Some(_)) => self.ask("updateAddress", json!([name, "ANYCAST,MULTICAST"])).await,
            };
            // Another server may have been quicker.
            if made.is_err() && !self.exists(address).await? {
                made?;
            }
        }
        self.ask_json("getAddressSettingsAsJSON", json!([name])).await
    }

    async fn create_queue(
        &self,
        name: &str,
        address: &str,
        routing: &str,
        filter: &str,
    ) -> Result<Json> {
        let mut queue = json!({
            "name": name, "address": address, "routing-type": routing, "durable": true,
            "auto-create-address": true, "purge-on-no-consumers": false,
        });
        if !filter.is_empty() {
            queue["filter-string"] = filter.into();
        }
        self.ask("createQueue", json!([queue.to_string(), true])).await
    }

    pub async fn purge(&self, queue: &Queue, filter: &str) -> Result<u64> {
        self.0.call(&format!("queue.{}", queue.name), "removeMessages", json!([filter])).await
    }

    /// The queue and the topic at one address, or at all, in order.
    pub async fn depths(&self, address: Option<&str>) -> Result<Vec<Depth>> {
        let only = |field| address.map(|address| (field, address));
        let addresses = self.list::<Listed>("listAddresses", only("name")).await?;
        let mut queues = self.list::<Queue>("listQueues", only("address")).await?;
        queues.sort_by(|one, other| one.subscription_name().cmp(other.subscription_name()));
        let mut all = BTreeMap::new();
        let empty = |destination: &Destination| Depth {
            destination: destination.clone(),
            messages: 0,
            durable: Vec::new(),
        };
        for topic in addresses.iter().filter(|listed| listed.routing_types.contains(MULTICAST)) {
            all.entry(Destination::topic(&topic.name)).or_insert_with_key(empty);
        }
        for queue in queues.iter().filter(|queue| queue.temporary != "true") {
            let count = queue.count();
            if queue.routing_type == ANYCAST {
                all.entry(Destination::queue(&queue.address)).or_insert_with_key(empty).messages +=
                    count;
            } else if queue.is_subscription() {
                let topic = all.entry(Destination::topic(&queue.address)).or_insert_with_key(empty);
                topic.messages += count;
                match topic.durable.last_mut() {
                    Some((name, sum)) if name == queue.subscription_name() => *sum += count,
                    _ => topic.durable.push((queue.subscription_name().to_owned(), count)),
                }
            }
        }
        // Leaves out Artemis's own addresses, and others that a destination cannot name.
        all.retain(|destination, _| plain_name(destination.name()) == destination.name());
        Ok(all.into_values().collect())
    }
}

impl AddressSettings {
    /// Refuses an address where Artemis confirms a message and drops it.
    pub fn check_sending(&self, to: &Address) -> Result<()> {
        if self.address_full_message_policy.as_deref() != Some("DROP") {
            return Ok(());
        }
        Err(Reason::Unsupported.because(format!(
            "Artemis drops what it confirms for the {to} when that is full; set its \
             address-full-policy to PAGE, BLOCK or FAIL"
        )))
    }

    /// Refuses an address where one release would cost a message its place, or crashes its life.
    pub fn check_reading(&self, from: &Address) -> Result<()> {
        let kept = self.dead_letter_address.as_ref().is_some_and(|address| !address.is_empty());
        let remedy = match self.max_delivery_attempts.unwrap_or(10) {
            ..=0 => return Ok(()),
            1 => "raise its max-delivery-attempts, or set that to -1",
            _ if kept => return Ok(()),
            _ => "give it a dead-letter-address, or set its max-delivery-attempts to -1",
        };
        Err(Reason::Unsupported.because(format!(
            "Artemis would take messages that are given back out of the {from}; {remedy}"
        )))
    }
}
