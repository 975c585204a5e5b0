//! The one path by which clients' messages reach a broker.

mod copy;
mod fit;
mod frames;
mod outlet;
mod sending;
#[cfg(test)]
mod tests;
mod upload;

use self::fit::Fit;
pub use self::{
    copy::{BodyFrames, body_frames},
    fit::check_size,
    sending::{Pipeline, Sending},
};
use crate::{
    body::BodyHold,
    budget::Budget,
    connection::Connection,
    error::{Error, Reason, Result},
    message::{Destination, MAX_BATCH, Message, time},
    telemetry::{TraceContext, Watch},
};

/// Cheap to clone.
#[derive(Clone)]
pub struct Producer {
    budget: Budget,
    /// Whose upload ids these are; empty for the server's own.
    user: String,
}

/// Messages that are ready for a provider. Keep the holds until it has confirmed them.
#[derive(Default)]
pub struct Staged {
    pub messages: Vec<Message>,
    pub holds: Vec<BodyHold>,
}

/// What checking a batch found.
struct Checked {
    weight: usize,
    /// The positions of the messages whose bodies must go to the store.
    oversized: Vec<usize>,
}

impl Producer {
    pub fn new(budget: Budget) -> Self {
        Self { budget, user: String::new() }
    }

    /// A producer whose upload ids are that user's alone.
    pub fn of_user(&self, user: &str) -> Self {
        Self { budget: self.budget.clone(), user: user.to_owned() }
    }

    /// Checks a batch, waits for room in the budget, and hands the batch to the provider.
    /// Cancel-safe: nothing is sent unless this returns.
    pub async fn send(
        &self,
        connection: &Connection,
        destination: &Destination,
        messages: Vec<Message>,
    ) -> Result<Sending> {
        self.submit(connection, destination, messages, &mut Watch::default()).await
    }

    /// [`send`](Self::send) for a client, which is traced and counted.
    pub async fn send_for(
        &self,
        caller: Option<&TraceContext>,
        connection: &Connection,
        destination: &Destination,
        mut messages: Vec<Message>,
    ) -> Result<Sending> {
        let mut watch = Watch::send(caller, connection, destination, &mut messages);
        let sending = self.submit(connection, destination, messages, &mut watch).await;
        watch.end(sending.as_ref().err());
        sending
    }

    /// Takes over `watch` if the provider gets the batch.
    async fn submit(
        &self,
        connection: &Connection,
        destination: &Destination,
        mut messages: Vec<Message>,
        watch: &mut Watch,
    ) -> Result<Sending> {
        let count = messages.len();
        let checked = check(connection, destination, &mut messages)?;
        let admission = self.budget.admit(checked.weight).await;
        let holds = offload(connection, &mut messages, &checked.oversized).await?;
        let ids: Vec<_> = messages.iter().map(|message| message.id.clone()).collect();
        let mut watch = std::mem::take(watch);
        watch.identify(&ids[0]);
        let confirmation = connection.provider.send(destination, messages);
        let confirmed = async move {
            let result = confirmation.await;
            drop((admission, holds));
            watch.end(result.as_ref().err());
            result.map_err(|error| error.for_all(count))
        };
        Ok(Sending::new(ids, Box::pin(confirmed)))
    }

    /// Checks a batch and stores its large bodies, for a transaction to send. Cancel-safe.
    pub async fn stage(
        &self,
        connection: &Connection,
        destination: &Destination,
        mut messages: Vec<Message>,
    ) -> Result<Staged> {
        let checked = check(connection, destination, &mut messages)?;
        let holds = offload(connection, &mut messages, &checked.oversized).await?;
        Ok(Staged { messages, holds })
    }
}

fn check(connection: &Connection, to: &Destination, messages: &mut [Message]) -> Result<Checked> {
    let count = messages.len();
    if count == 0 {
        return Err(Error::invalid("messages", "give at least one message"));
    }
    if count > MAX_BATCH {
        let text = format!("there are {count}; give at most {MAX_BATCH} in one batch");
        return Err(Reason::LimitExceeded.because(text).at("messages").for_all(count));
    }
    connection.check_takes_sends().map_err(|error| error.for_all(count))?;
    let (fit, now) = (Fit::of(connection), time::timestamp(time::now_millis()));
    let mut checked = Checked { weight: 0, oversized: Vec::new() };
    for (index, message) in messages.iter_mut().enumerate() {
        let place = |error: Error| error.at(format_args!("messages[{index}]")).for_all(count);
        let measure = |message: &mut Message| {
            fit.prepare(message, now)?;
            let (weight, body) = (message.weight(), message.body.len());
            Ok((weight, fit.needs_store(to, message, body as u64, weight - body)?))
        };
        // Tracing must not be why a message is refused.
        let measured = measure(message).or_else(|refusal| match TraceContext::take(message) {
            Some(_) => measure(message),
            None => Err(refusal),
        });
        let (weight, oversized) = measured.map_err(place)?;
        checked.weight += weight;
        if oversized {
            checked.oversized.push(index);
        }
    }
    Ok(checked)
}

async fn offload(
    connection: &Connection,
    messages: &mut [Message],
    oversized: &[usize],
) -> Result<Vec<BodyHold>> {
    let (count, mut holds) = (messages.len(), Vec::new());
    let Some(bodies) = &connection.bodies else {
        return Ok(holds);
    };
    for &index in oversized {
        let message = &mut messages[index];
        let stored = bodies.put(std::mem::take(&mut message.body)).await;
        let (manifest, hold) = stored.map_err(|error| error.for_all(count))?;
        manifest.attach(message);
        holds.push(hold);
    }
    Ok(holds)
}
