//! Sending, through the session's one idempotent producer.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::{
    error::{KafkaError, RDKafkaErrorCode as Code},
    message::Message as _,
    producer::{BaseRecord, DeliveryResult, ProducerContext},
};
use tokio::sync::oneshot;

use super::{
    cluster::{Cluster, Watch, failure, refusal},
    record,
};
use crate::{
    error::{Confirmation, Error, Reason, Result, quote},
    message::{Destination, Message},
    provider::remote::{Sender, missing, unconfirmed},
};

/// How long to wait for room in librdkafka's buffer.
const FULL_PAUSE: Duration = Duration::from_millis(2);

pub struct KafkaSender {
    pub cluster: Arc<Cluster>,
    pub topic: String,
    /// A reply's address, which is its key, and whether the topic of replies is known to exist.
    pub reply: Option<(Destination, Arc<AtomicBool>)>,
}

/// The messages of one call. It answers when the last of them lets go of it.
pub struct Batch {
    failures: Mutex<Vec<(usize, Error)>>,
    answer: Option<oneshot::Sender<Vec<(usize, Error)>>>,
    /// A topic that is missing will be created by the next sender.
    create: bool,
}

#[async_trait]
impl Sender for KafkaSender {
    async fn start(&mut self, messages: Vec<Message>) -> Result<Confirmation> {
        let (clients, count) = (self.cluster.clients()?, messages.len());
        let (answer, answered) = oneshot::channel();
        let create = self.cluster.config.create || self.reply.is_some();
        let batch = Arc::new(Batch { failures: Mutex::default(), answer: Some(answer), create });
        for (index, mut message) in messages.into_iter().enumerate() {
            let key = match &self.reply {
                Some((address, _)) => address.to_string(),
                None => mem::take(&mut message.group_id),
            };
            let ticket = Box::new((batch.clone(), index));
            let mut record = BaseRecord::with_opaque_to(&self.topic, ticket);
            record.key = Some(key.as_str()).filter(|key| !key.is_empty());
            record.payload = Some(&message.body[..]);
            record.headers = record::headers(&message);
            while let Err((cause, unsent)) = clients.producer.send(record) {
                if cause.rdkafka_error_code() != Some(Code::QueueFull) {
                    batch.fail(index, &self.topic, cause, false);
                    break;
                }
                record = unsent;
                tokio::time::sleep(FULL_PAUSE).await;
            }
        }
        let exists = self.reply.as_ref().map(|(_, exists)| exists.clone());
        Ok(Box::pin(async move {
            let failures = answered.await.map_err(unconfirmed)?;
            if failures.is_empty() {
                return Ok(());
            }
            exists.inspect(|exists| exists.store(false, Ordering::Relaxed));
            let mut results = vec![Ok(()); count];
            for (index, failure) in failures {
                results[index] = Err(failure);
            }
            Error::batch(results)
        }))
    }
}

impl Batch {
    fn fail(&self, index: usize, topic: &str, cause: KafkaError, may_have_left: bool) {
        let error = match cause.rdkafka_error_code().and_then(refusal) {
            Some(Reason::NotFound) if self.create => Reason::BrokerUnavailable
                .because(format!("the topic {} was deleted; try again", quote(topic))),
            Some(Reason::NotFound) => missing(format_args!("topic {}", quote(topic))),
            None if may_have_left => unconfirmed(cause),
            _ => failure(format_args!("send to the topic {}", quote(topic)), cause),
        };
        self.failures.lock().push((index, error));
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        if let Some(answer) = self.answer.take() {
            let _ = answer.send(mem::take(self.failures.get_mut()));
        }
    }
}

impl ProducerContext for Watch {
    type DeliveryOpaque = Box<(Arc<Batch>, usize)>;

    fn delivery(&self, result: &DeliveryResult<'_>, ticket: Self::DeliveryOpaque) {
        if let Err((cause, record)) = result {
            ticket.0.fail(ticket.1, record.topic(), cause.clone(), true);
        }
    }
}
