//! RabbitMQ, over AMQP 0-9-1.
//!
//! The protocol lacks three things that a provider needs, and most of this folder makes them up:
//! credit and an answer to "is there more?" (`tap`), giving a message back to its place and at no
//! cost (`books`, `intake`), and a look at a queue that takes nothing (`inspect`).

mod books;
mod codec;
mod inspect;
mod intake;
mod mend;
mod reader;
mod sender;
mod session;
mod socket;
mod tap;
#[cfg(test)]
mod tests;
mod topology;
mod wire;

use std::{pin::Pin, sync::Arc};

use async_trait::async_trait;
use futures_util::{
    FutureExt,
    future::{Either, Ready, ready},
};
use lapin::types::MAX_SHORT_STRING_LENGTH;
use serde::Deserialize;

use self::{session::Client, wire::Wire};
use crate::{
    error::{Error, Result},
    provider::{
        Capabilities, Provider,
        remote::{Broker, Refunds, Remote, Session, Settings},
    },
};

/// The broker's `max_message_size`, which counts the body alone.
const USUAL_MAX_MESSAGE_BYTES: usize = 16 << 20;

/// The URL's query.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    /// The lowest limit that a policy or a declaration puts on any quorum queue in use.
    delivery_limit: Option<u32>,
}

struct Config {
    settings: Settings,
    options: Options,
    refunds: Refunds,
}

struct RabbitMq(Arc<Config>);

/// Checks the settings and begins to connect.
pub fn open(settings: Settings) -> Result<Arc<dyn Provider>> {
    let options = settings.options()?;
    if settings.path().len() > MAX_SHORT_STRING_LENGTH {
        return Err(Error::invalid("url", "a virtual host's name has at most 255 bytes"));
    }
    Ok(Remote::start(RabbitMq(Arc::new(Config { settings, options, refunds: Refunds::default() }))))
}

impl Config {
    fn max_message_bytes(&self) -> usize {
        self.settings.max_message_bytes.unwrap_or(USUAL_MAX_MESSAGE_BYTES)
    }
}

#[async_trait]
impl Broker for RabbitMq {
    fn name(&self) -> &'static str {
        "rabbitmq"
    }

    fn capabilities(&self) -> Capabilities {
        let max_message_bytes = self.0.max_message_bytes();
        Capabilities { max_message_bytes, listing: false, ..Capabilities::PLAIN }
    }

    /// The broker does, but `books` refunds them, along with those that only it knows of.
    fn counts_returns(&self) -> bool {
        false
    }

    async fn connect(&self) -> Result<Arc<dyn Session>> {
        let consuming = Wire::connect(&self.0.settings, "triggerd consuming").await?;
        let publishing = Wire::connect(&self.0.settings, "triggerd publishing").await?;
        Ok(Arc::new(Client::new(self.0.clone(), publishing, consuming)))
    }
}

/// Starts a call now. The library queues a call's frames when it is first polled, so calls that are
/// started in order reach the broker in order.
fn started<F: Future>(call: F) -> Either<Ready<F::Output>, Pin<Box<F>>> {
    let mut call = Box::pin(call);
    match call.as_mut().now_or_never() {
        Some(output) => Either::Left(ready(output)),
        None => Either::Right(call),
    }
}
