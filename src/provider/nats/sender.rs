//! Sending to a stream, which answers each message.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use async_nats::{HeaderMap, StatusCode, Subject, Subscriber};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::StreamExt;
use serde::{Deserialize, de::IgnoredAny};
use tokio::sync::{mpsc, oneshot};

use super::{
    api::Refusal,
    codec,
    wire::{Task, Wire, gone},
};
use crate::{
    error::{Confirmation, Error, Result, quote},
    message::Message,
    provider::remote::{Sender, answered, unavailable, unconfirmed},
};

type Job = (Vec<(HeaderMap, Bytes)>, oneshot::Sender<Result<()>>);

pub struct StreamSender {
    wire: Arc<Wire>,
    jobs: mpsc::UnboundedSender<Job>,
    _publisher: Task<()>,
}

struct Publisher {
    wire: Arc<Wire>,
    subject: Subject,
    /// With a message's number, the subject of its answer.
    prefix: String,
    sent: u64,
    /// By the number of their first message.
    open: BTreeMap<u64, Batch>,
}

struct Batch {
    results: Vec<Option<Result<()>>>,
    unanswered: usize,
    answer: oneshot::Sender<Result<()>>,
}

#[derive(Deserialize)]
struct Receipt {
    #[serde(rename = "stream")]
    _stream: IgnoredAny,
    #[serde(rename = "seq")]
    _sequence: u64,
    error: Option<Refusal>,
}

impl StreamSender {
    pub async fn new(wire: Arc<Wire>, subject: Subject) -> Result<Self> {
        let prefix = format!("{}.", wire.client.new_inbox());
        let answers = wire.client.subscribe(format!("{prefix}*")).await.map_err(gone)?;
        let (jobs, queued) = mpsc::unbounded_channel();
        let publisher =
            Publisher { wire: wire.clone(), subject, prefix, sent: 0, open: BTreeMap::new() };
        Ok(Self { _publisher: wire.spawn(publisher.run(queued, answers)), wire, jobs })
    }
}

#[async_trait]
impl Sender for StreamSender {
    async fn start(&mut self, messages: Vec<Message>) -> Result<Confirmation> {
        if messages.is_empty() {
            return Ok(answered(Ok(())));
        }
        let (answer, answered) = oneshot::channel();
        let encoded = codec::encode(messages, self.wire.client.max_payload())?;
        self.jobs.send((encoded, answer)).map_err(gone)?;
        Ok(Box::pin(async { answered.await.map_err(|cause| unconfirmed(gone(cause)))? }))
    }
}

impl Publisher {
    async fn run(
        mut self,
        mut jobs: mpsc::UnboundedReceiver<Job>,
        mut answers: Subscriber,
    ) -> Result<()> {
        let mut denial = pin!(self.wire.denial(&self.subject));
        loop {
            tokio::select! {
                biased;
                Some(answer) = answers.next() => {
                    self.handle_answer(&answer);
                }
                Some(job) = jobs.recv() => self.publish(job).await?,
                cause = &mut denial => {
                    self.handle_denial(&cause);
                    denial.set(self.wire.denial(&self.subject));
                }
            }
        }
    }

    async fn publish(&mut self, (messages, answer): Job) -> Result<()> {
        let (results, unanswered) = (vec![None; messages.len()], messages.len());
        self.open.insert(self.sent, Batch { results, unanswered, answer });
        let (client, mut number) = (&self.wire.client, itoa::Buffer::new());
        for (headers, body) in messages {
            let reply = [self.prefix.as_str(), number.format(self.sent)].concat();
            self.sent += 1;
            let subject = self.subject.clone();
            client
                .publish_with_reply_and_headers(subject, reply, headers, body)
                .await
                .map_err(gone)?;
        }
        Ok(())
    }

    /// `None` for what is no receipt: a plain subscriber to the subject can answer too.
    fn handle_answer(&mut self, answer: &async_nats::Message) -> Option<()> {
        let number: u64 = answer.subject.strip_prefix(&self.prefix)?.parse().ok()?;
        let result = if answer.status == Some(StatusCode::NO_RESPONDERS) {
            let action = format!("send to {}", quote(&self.subject));
            Err(unavailable(action, "its stream is deleted or has no leader"))
        } else {
            let receipt: Receipt = serde_json::from_slice(&answer.payload).ok()?;
            receipt.error.map_or(Ok(()), |refusal| Err(refusal.into()))
        };
        let (&first, batch) = self.open.range_mut(..=number).next_back()?;
        let slot =
            batch.results.get_mut((number - first) as usize).filter(|slot| slot.is_none())?;
        *slot = Some(result);
        batch.unanswered -= 1;
        if batch.unanswered == 0 {
            let Batch { results, answer, .. } = self.open.remove(&first)?;
            let _ = answer.send(Error::batch(results.into_iter().flatten().collect()));
        }
        Some(())
    }

    fn handle_denial(&mut self, cause: &Error) {
        while let Some((_, Batch { results, answer, .. })) = self.open.pop_first() {
            let results =
                results.into_iter().map(|known| known.unwrap_or_else(|| Err(cause.clone())));
            let _ = answer.send(Error::batch(results.collect()));
        }
    }
}
