//! Checks of the settings that consumers and triggers share.

use super::prefetch::Prefetch;
use crate::{
    connection::Connection,
    error::{Error, Reason, Result},
    message::{Destination, check_subscription_name},
    proto::{self, AckMode},
    provider::{self, SubscriptionSpec},
    selector::Selector,
};

const DEFAULT_MAX_DELIVERIES: u32 = 100;

/// A receiver's settings that change live.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub(super) prefetch: Prefetch,
    pub max_deliveries: u32,
}

impl Tuning {
    pub fn new(prefetch: Option<proto::Prefetch>, max_deliveries: u32) -> Result<Self> {
        let limit = Some(max_deliveries).filter(|&limit| limit > 0);
        let max_deliveries = limit.unwrap_or(DEFAULT_MAX_DELIVERIES);
        Ok(Self { prefetch: Prefetch::new(prefetch)?, max_deliveries })
    }
}

/// Never unspecified.
pub fn ack_mode(value: i32) -> Result<AckMode> {
    match AckMode::try_from(value) {
        Ok(AckMode::Unspecified) => Ok(AckMode::Client),
        Ok(mode) => Ok(mode),
        Err(_) => Err(Error::invalid("ack_mode", "give client, auto or dups_ok")),
    }
}

/// Checks a request's `destination`, `selector` and `durable_subscription` fields.
pub fn subscription_spec(
    connection: &Connection,
    destination: &str,
    selector: &str,
    durable: &str,
) -> Result<SubscriptionSpec> {
    if connection.provider.capabilities().send_only {
        return Err(provider::only_sends());
    }
    let destination = Destination::parse_field(destination)?;
    connection.provider.check_destination(&destination).map_err(|error| error.at("destination"))?;
    let selector = Selector::parse(selector).map_err(|error| error.at("selector"))?;
    if selector.is_some()
        && !destination.is_topic()
        && !connection.provider.capabilities().selectors
    {
        let message = format!(
            "{} cannot select on a queue, and skipping messages here would keep them from other \
             consumers; use a topic or a queue for each kind",
            connection.provider.name()
        );
        return Err(Reason::Unsupported.because(message).at("selector"));
    }
    let durable = Some(durable.to_owned()).filter(|name| !name.is_empty());
    if let Some(name) = &durable {
        if !destination.is_topic() {
            let message = "a queue keeps its messages anyway; leave this empty or use topic://";
            return Err(Error::invalid("durable_subscription", message));
        }
        check_subscription_name(name).map_err(|error| error.at("durable_subscription"))?;
    }
    Ok(SubscriptionSpec { destination, durable, selector })
}
