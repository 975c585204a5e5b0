//! What a connection offers.

use std::{collections::HashSet, sync::Arc};

use async_trait::async_trait;
use tokio::sync::Mutex;

use super::{
    consumer::Consumer,
    holdings::Holdings,
    inspect,
    reader::ConsumerReader,
    recovery::{self, Suspects},
    replies::{ReplyReader, ReplySender},
    sender::StreamSender,
    stream::{Defaults, Retention, Stream},
    subject,
    wire::Wire,
};
use crate::{
    error::{Error, Reason, Result, quote},
    message::Destination,
    provider::{
        Backlog, Credit, Depth, Page, SubscriptionSpec,
        remote::{Reader, Sender, Session},
    },
};

pub struct Connection {
    wire: Arc<Wire>,
    defaults: Defaults,
    suspects: Arc<Suspects>,
    recovering: Mutex<()>,
    /// The streams and consumers whose limits have been logged.
    warned: parking_lot::Mutex<HashSet<String>>,
}

impl Connection {
    pub fn new(wire: Arc<Wire>, defaults: Defaults, suspects: Arc<Suspects>) -> Self {
        Self { wire, defaults, suspects, recovering: Mutex::default(), warned: Default::default() }
    }

    async fn stream(&self, of: &Destination) -> Result<Stream> {
        let stream = Stream::ensure(&self.wire, of, self.defaults).await?;
        if stream.discards() && self.warned.lock().insert(stream.name.clone()) {
            let stream = &stream.name;
            tracing::warn!(stream, "the stream's limits can remove unacknowledged messages");
        }
        Ok(stream)
    }
}

#[async_trait]
impl Session for Connection {
    async fn lost(&self) -> Error {
        self.wire.lost().await
    }

    async fn sender(&self, destination: &Destination) -> Result<Box<dyn Sender>> {
        let (wire, subject) = (self.wire.clone(), subject::of(destination).into());
        if subject::is_passing(destination) {
            return Ok(Box::new(ReplySender { wire, subject }));
        }
        let stream = self.stream(destination).await?;
        if stream.no_ack {
            let name = quote(&stream.name);
            let message = format!("the stream {name} confirms nothing; unset its no_ack");
            return Err(Reason::Unsupported.because(message).at("destination"));
        }
        if stream.retention == Retention::Interest && !destination.is_topic() {
            // Such a stream drops what no consumer waits for.
            let queue = Backlog { destination: destination.clone(), durable: None, selector: None };
            Consumer::ensure(&wire, &stream, &queue, self.defaults.lease).await?;
        }
        Ok(Box::new(StreamSender::new(wire, subject).await?))
    }

    async fn reader(&self, spec: &SubscriptionSpec) -> Result<Box<dyn Reader>> {
        let (wire, subject) = (&self.wire, subject::of(&spec.destination));
        if subject::is_passing(&spec.destination) {
            if spec.durable.is_some() {
                let message = "NATS keeps nothing on a reply topic; subscribe without a name";
                return Err(Reason::Unsupported.because(message).at("destination"));
            }
            return Ok(Box::new(ReplyReader::new(wire, subject.into()).await?));
        }
        let stream = self.stream(&spec.destination).await?;
        let consumer = Consumer::ensure(wire, &stream, spec, self.defaults.lease).await?;
        consumer.check()?;
        let limit = consumer.config.max_ack_pending;
        if limit > 0 && self.warned.lock().insert(consumer.path()) {
            let consumer = consumer.path();
            tracing::warn!(consumer, limit, "max_ack_pending limits how many messages can be held");
        }
        let suspect = self.suspects.lock().remove(&consumer.path());
        let holdings = Holdings::new(wire.clone(), consumer);
        let rescued = match suspect {
            true => recovery::rescue(&holdings, &stream, &subject).await?,
            false => Vec::new(),
        };
        let presence = recovery::join(&holdings, &self.recovering).await?;
        let reader =
            ConsumerReader::start(holdings, presence, rescued, self.suspects.clone()).await?;
        Ok(Box::new(reader))
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        let (destination, durable) = (topic.clone(), Some(durable.to_owned()));
        let backlog = Backlog { destination, durable, selector: None };
        if topic.is_topic()
            && let Some(stream) = Stream::find(&self.wire, &subject::of(topic)).await?
            && stream.retention != Retention::WorkQueue
            && let Some(consumer) = Consumer::find(&self.wire, &stream, &backlog).await?
        {
            consumer.delete(&self.wire).await?;
        }
        Ok(())
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        inspect::destinations(&self.wire, after, limit).await
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        inspect::depth(&self.wire, destination).await
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        inspect::browse(&self.wire, backlog, token, credit).await
    }

    async fn close(&self) {
        self.wire.close().await;
    }
}
