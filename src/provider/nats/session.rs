//! What a connection offers.

use std::sync::Arc;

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
    /// Two readers that attach together must not both find themselves alone.
    recovering: Mutex<()>,
}

impl Connection {
    pub fn new(wire: Arc<Wire>, defaults: Defaults, suspects: Arc<Suspects>) -> Self {
        Self { wire, defaults, suspects, recovering: Mutex::new(()) }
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
        let stream = Stream::ensure(&wire, destination, self.defaults).await?;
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
        let stream = Stream::ensure(wire, &spec.destination, self.defaults).await?;
        let consumer = Consumer::ensure(wire, &stream, spec, self.defaults.lease).await?;
        consumer.check()?;
        let suspect = self.suspects.lock().remove(&consumer.path());
        let holdings = Holdings::new(wire.clone(), consumer);
        let (mut rescued, mut turn) = (Vec::new(), None);
        if holdings.consumer.num_ack_pending > 0 {
            if suspect {
                rescued = recovery::rescue(&holdings, &stream, &subject).await?;
            }
            turn = Some(self.recovering.lock().await);
            recovery::reclaim(&holdings).await?;
        }
        let reader = ConsumerReader::start(holdings, rescued, self.suspects.clone()).await?;
        drop(turn);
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
