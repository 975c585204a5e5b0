//! Whether a connection's broker can take a message as it is.

use prost_types::Timestamp;

use crate::{
    connection::Connection,
    error::{Error, Reason, Result, quote},
    message::{self, DEFAULT_PRIORITY, MAX_INLINE_BODY, MAX_SENT_BODY, Message, RESERVED_BYTES},
    provider::{Capabilities, MAX_EXPANSION},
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

    /// Whether the body must go to the store; an error if there is none.
    pub fn needs_store(&self, message: &Message, weight: usize) -> Result<bool> {
        let body = message.body.len();
        if body + (weight - body) * MAX_EXPANSION <= self.room().min(self.max_body) {
            return Ok(false);
        }
        let limit = self.inline_limit(message)?;
        match body > limit {
            true if self.connection.bodies.is_none() => {
                Err(too_large(self.connection, limit).at("body"))
            }
            oversized => Ok(oversized),
        }
    }

    fn room(&self) -> usize {
        self.capabilities.max_message_bytes.saturating_sub(RESERVED_BYTES)
    }
}

/// Refuses a message with a body of this size if the connection has no way to carry it.
pub fn check_size(connection: &Connection, message: &Message, body: u64) -> Result<()> {
    let fit = Fit::of(connection);
    let most =
        body.saturating_add(((message.weight() - message.body.len()) * MAX_EXPANSION) as u64);
    if connection.bodies.is_some() || most <= fit.room().min(fit.max_body) as u64 {
        return Ok(());
    }
    let limit = fit.inline_limit(message)?;
    if body > limit as u64 { Err(too_large(connection, limit).at("body")) } else { Ok(()) }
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
