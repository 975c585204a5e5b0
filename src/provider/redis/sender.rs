//! Pipelined `XADD`.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::OptionFuture;
use redis::Value;
use tokio::time::Instant;

use super::{
    connection::{Connection, pipeline},
    entry,
    script::Stream,
};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    message::Message,
    provider::remote::{Sender, unconfirmed},
};

/// Senders trim too, since a topic may have no reader, and a queue only native ones.
const TRIM_PERIOD: Duration = Duration::from_secs(1);
/// Redis syncs for each transaction, so a few large ones go faster than many small ones.
const MOST_UNDER_WAY: usize = 4;

pub struct StreamSender {
    connection: Connection,
    stream: Stream,
    max_body: usize,
    /// The result of a send that finds the stream gone.
    if_gone: Result<()>,
    trim_at: Instant,
}

impl StreamSender {
    pub fn new(
        connection: Connection,
        stream: Stream,
        max_body: usize,
        if_gone: Result<()>,
    ) -> Self {
        Self { connection, stream, max_body, if_gone, trim_at: Instant::now() + TRIM_PERIOD }
    }

    fn is_reply(&self) -> bool {
        self.if_gone.is_ok()
    }
}

#[async_trait]
impl Sender for StreamSender {
    fn most_under_way(&self) -> Option<usize> {
        Some(MOST_UNDER_WAY)
    }

    fn check(&self, messages: &[Message]) -> Result<()> {
        // Redis would answer by dropping the connection.
        if messages.iter().any(|message| message.body.len() > self.max_body) {
            let text = format!("Redis takes at most {} bytes in a message", self.max_body);
            return Err(Reason::LimitExceeded.because(text).at("body"));
        }
        Ok(())
    }

    async fn start(&mut self, messages: Vec<Message>) -> Result<Confirmation> {
        let adds = messages.into_iter().map(|message| entry::add(&self.stream, &message));
        let answers = match adds.len() {
            0 | 1 => self.connection.begin(pipeline(adds)),
            _ => self.connection.begin_together(adds),
        };
        let due = !self.is_reply() && self.trim_at <= Instant::now();
        let trimming = due.then(|| {
            self.trim_at = Instant::now() + TRIM_PERIOD;
            self.connection.begin(pipeline([self.stream.call("trim")]))
        });
        let if_gone = self.if_gone.clone();
        Ok(Box::pin(async move {
            let answers = answers.await.map_err(unconfirmed)?.into_iter();
            OptionFuture::from(trimming).await;
            let result = |answer| match answer? {
                Value::Nil => if_gone.clone(),
                _ => Ok(()),
            };
            Error::batch(answers.map(result).collect())
        }))
    }

    async fn close(self: Box<Self>) {
        if !self.is_reply() {
            let _ = self.connection.ask::<()>(self.stream.call("trim")).await;
        }
    }
}
