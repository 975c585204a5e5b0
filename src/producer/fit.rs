//! Whether a connection's broker can take a message as it is.

use prost_types::Timestamp;

use crate::{
    connection::Connection,
    error::{Error, Reason, Result, quote},
    message::{
        self, DEFAULT_PRIORITY, Destination, MAX_INLINE_BODY, MAX_SENT_BODY, Message,
        RESERVED_BYTES,
    },
    provider::{Capabilities, MAX_EXPANSION},
    telemetry::TraceContext,
};

/// The most that a body's tag and length add to an encoded message.
const BODY_FRAMING: usize = 5;

pub(super) struct Fit<'a> {
    connection: &'a Connection,
    capabilities: Capabilities,
    max_body: usize,
}

impl<'a> Fit<'a> {
    pub fn of(connection: &'a Connection) -> Self {
        let capabilities = connection.provider.capabilities();
        // Without native clients, a body that is read as a stream gains nothing by being inline.
        let max_body = if capabilities.shared { MAX_SENT_BODY } else { MAX_INLINE_BODY };
        Self { connection, capabilities, max_body }
    }

    /// [`message::prepare`], and then refuses the headers that the broker cannot honour.
    pub fn prepare(&self, message: &mut Message, now: Timestamp) -> Result<()> {
        message::prepare(message, now)?;
        let (field, ability) = if message.delivery_time.is_some() && !self.capabilities.delays {
            ("delivery_time", "delay messages")
        } else if message.priority.is_some_and(|priority| priority != DEFAULT_PRIORITY)
            && !self.capabilities.priorities
        {
            ("priority", "deliver by priority")
        } else {
            return Ok(());
        };
        let name = quote(&self.connection.name);
        let text = format!("the broker of the connection {name} cannot {ability}; leave it unset");
        Err(Reason::Unsupported.because(text).at(field))
    }

    /// The largest body that travels in this message.
    pub fn inline_limit(&self, message: &Message) -> Result<usize> {
        let headers = self.connection.provider.header_bytes(message);
        let framing = if message.body.is_empty() { BODY_FRAMING } else { 0 };
        let room = self.room().checked_sub(headers + framing).ok_or_else(|| {
            let text = format!(
                "headers and properties take {headers} bytes, and the broker has room for {}; \
                 move data to the body",
                self.room()
            );
            Reason::LimitExceeded.because(text).at("properties")
        })?;
        Ok(room.min(self.max_body))
    }

    /// Whether a body of this size must go to the store; an error if it cannot. `headers` is the
    /// message's weight without its body.
    pub fn needs_store(
        &self,
        to: &Destination,
        message: &Message,
        body: u64,
        headers: usize,
    ) -> Result<bool> {
        let most = body.saturating_add((headers * MAX_EXPANSION) as u64);
        if most <= self.room().min(self.max_body) as u64 {
            return Ok(false);
        }
        let limit = self.inline_limit(message)?;
        let storable = match &self.connection.bodies {
            _ if body <= limit as u64 => return Ok(false),
            Some(_) => self.connection.check_retention(to),
            None => Err(too_large(self.connection, limit)),
        };
        storable.map(|()| true).map_err(|error| error.at("body"))
    }

    fn room(&self) -> usize {
        self.capabilities.max_message_bytes.saturating_sub(RESERVED_BYTES)
    }
}

/// Refuses a message with a body of this size if the connection has no way to carry it.
pub fn check_size(
    connection: &Connection,
    to: &Destination,
    message: &Message,
    body: u64,
) -> Result<()> {
    let check = |message: &Message| {
        let headers = message.weight() - message.body.len();
        Fit::of(connection).needs_store(to, message, body, headers).map(drop)
    };
    check(message).or_else(|refusal| {
        // It will go without its trace context, if that is what it takes.
        let mut bare = message.clone();
        TraceContext::take(&mut bare).map_or(Err(refusal), |_| check(&bare))
    })
}

pub(super) fn too_large(connection: &Connection, limit: usize) -> Error {
    needs_store(connection, &format!("a body over {limit} bytes"))
}

/// The refusal of something that takes a store, on a connection without one.
pub(super) fn needs_store(connection: &Connection, what: &str) -> Error {
    let name = quote(&connection.name);
    Reason::Unsupported.because(format!(
        "{what} needs a body store; set body_store on the connection {name} in the configuration"
    ))
}
