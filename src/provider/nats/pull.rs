//! Asking a consumer for messages.
//!
//! A pull cannot be taken back, and a message that meets an abandoned one is stuck for a whole
//! lease. So a pull never waits for messages, and an idle reader waits for a [`hint`] instead.

use std::{sync::Arc, time::Duration};

use async_nats::{Request, RequestErrorKind, StatusCode, Subject, Subscriber};
use futures_util::StreamExt;
use serde_json::json;
use tokio::time::{Instant, timeout};

use super::{
    codec::{self, Position},
    consumer::Consumer,
    holdings::Holdings,
    line::Line,
    wire::gone,
};
use crate::{
    error::Result,
    provider::{
        Credit, Received,
        remote::{ANSWER_LIMIT, unavailable},
    },
};

/// How much is taken beyond the credit to put redeliveries in order.
const SORTED_BYTES: usize = 8 << 20;
/// The server counts a message's subjects as well as its payload.
const SUBJECT_BYTES: usize = 4 << 10;
/// At `max_ack_pending` a pull would wait for ever.
const CAPPED_WAIT: Duration = Duration::from_millis(100);
const HINT_WAIT: Duration = Duration::from_secs(15);
/// How often a pull is repeated when others' pulls have a claim on what there is.
const CONTESTS: usize = 3;

pub struct Puller {
    holdings: Arc<Holdings>,
    subject: Subject,
    inbox: String,
    answers: Subscriber,
    pulls: u64,
    pub line: Line,
}

#[derive(Default)]
pub struct Haul {
    pub received: Vec<Received>,
    bytes: usize,
    /// The consumer had no more.
    pub dry: bool,
}

enum End {
    Filled,
    Dry,
    Contested,
    TooLarge,
}

impl Puller {
    pub async fn new(holdings: Arc<Holdings>) -> Result<Self> {
        let (client, subject) = (&holdings.wire.client, pull_subject(&holdings.consumer));
        let inbox = client.new_inbox();
        let answers = client.subscribe(format!("{inbox}.*")).await.map_err(gone)?;
        Ok(Self { holdings, subject, inbox, answers, pulls: 0, line: Line::default() })
    }

    /// Takes what the consumer has now, oldest first. Not cancel-safe.
    pub async fn take(&mut self, credit: Credit) -> Result<Haul> {
        let (mut haul, denial) = (Haul::default(), self.holdings.wire.denial(&self.subject));
        tokio::select! {
            done = timeout(ANSWER_LIMIT, self.take_into(&mut haul, credit)) => {
                done.map_err(|_| self.holdings.consumer.not_there())??;
            }
            denial = denial => return Err(denial),
        }
        haul.received.sort_by_key(|received| received.tag);
        Ok(haul)
    }

    async fn take_into(&mut self, haul: &mut Haul, credit: Credit) -> Result<()> {
        self.fill(haul, credit).await?;
        let (bytes, mut guess) = (credit.bytes.max(SORTED_BYTES), 1);
        while !haul.dry
            && haul.bytes < bytes
            && let Some(known) = self.line.unsorted()
        {
            let count = haul.received.len() + known.max(guess);
            self.fill(haul, Credit { count, bytes }).await?;
            guess *= if known == 0 { 2 } else { 1 };
        }
        self.line.accept_order();
        Ok(())
    }

    async fn fill(&mut self, haul: &mut Haul, credit: Credit) -> Result<()> {
        let (mut contests, mut most) = (0, usize::MAX);
        while !haul.dry && haul.received.len() < credit.count && haul.bytes < credit.bytes {
            let count = most.min(credit.count - haul.received.len());
            let bytes = credit.bytes - haul.bytes;
            match self.pull(haul, Credit { count, bytes }).await? {
                End::Filled => {}
                End::Dry => {
                    haul.dry = true;
                    self.line.handle_empty();
                }
                End::Contested => {
                    contests += 1;
                    haul.dry = contests > CONTESTS;
                }
                End::TooLarge => {
                    most = 1;
                    self.line.handle_misfit();
                }
            }
        }
        Ok(())
    }

    async fn pull(&mut self, haul: &mut Haul, credit: Credit) -> Result<End> {
        let holdings = self.holdings.clone();
        let (client, consumer) = (&holdings.wire.client, &holdings.consumer);
        let mut left = capped(credit.count, consumer.config.max_batch);
        let mut request = json!({"batch": left, "no_wait": true});
        // With room for one more, so that the credit is used up before a message does not fit.
        let bytes = credit.bytes.min(i32::MAX as usize) + client.max_payload() + SUBJECT_BYTES;
        let mut room = usize::MAX;
        if left > 1 {
            room = capped(bytes, consumer.config.max_bytes);
            request["max_bytes"] = json!(room);
        }
        if consumer.config.max_ack_pending > 0 {
            request["expires"] = json!(expiry(consumer, CAPPED_WAIT));
        }
        self.pulls += 1;
        let (reply, since) =
            (Subject::from(format!("{}.{}", self.inbox, self.pulls)), Instant::now());
        let request = request.to_string().into();
        client
            .publish_with_reply(self.subject.clone(), reply.clone(), request)
            .await
            .map_err(gone)?;
        let mut ending = End::Filled;
        // The server says nothing when the bytes are used up exactly.
        while left > 0 && room > 0 {
            let answer = self.answers.next().await.ok_or_else(|| gone(()))?;
            if answer.reply.is_some() {
                (left, room) = (left - 1, room.saturating_sub(answer.length));
                self.handle_delivery(answer, since, haul)?;
            } else if answer.subject == reply {
                // In a cluster this can overtake deliveries, which wait for their replicas.
                ending = end(consumer, &answer)?;
                left = unfilled(&answer).map_or(0, |unfilled| left.saturating_sub(unfilled));
            }
        }
        Ok(ending)
    }

    fn handle_delivery(
        &mut self,
        delivery: async_nats::Message,
        since: Instant,
        haul: &mut Haul,
    ) -> Result<()> {
        let async_nats::Message { reply, headers, payload, .. } = delivery;
        let known = reply.and_then(|reply| Some((read_ack_subject(&reply)?, reply)));
        let ([count, tag, _, nanos], ack_subject) =
            known.ok_or_else(|| unavailable("read a delivery", "its reply subject is unknown"))?;
        let delivery_count = count.try_into().unwrap_or(u32::MAX);
        self.line.handle_delivery(delivery_count);
        if self.holdings.hold(tag, ack_subject, since) {
            let stream = &self.holdings.consumer.stream_name;
            let at = Position { stream, sequence: tag, millis: (nanos / 1_000_000) as i64 };
            let message = codec::decode(headers.as_ref(), payload, Some(at));
            haul.bytes += message.weight();
            haul.received.push(Received { tag, message, delivery_count });
        }
        Ok(())
    }
}

/// Waits until the consumer may have a message, and takes none: it pulls with room for one byte,
/// and the server answers when it has a message that does not fit.
pub async fn hint(holdings: Arc<Holdings>) -> Result<()> {
    let (client, consumer) = (&holdings.wire.client, &holdings.consumer);
    let pull = json!({"batch": 1, "max_bytes": 1, "expires": expiry(consumer, HINT_WAIT)});
    // An inbox of its own, so that the server forgets the pull once this is dropped.
    let request = Request::new().payload(pull.to_string().into()).inbox(client.new_inbox());
    match client.send_request(pull_subject(consumer), request.timeout(Some(2 * HINT_WAIT))).await {
        Ok(answer) => end(consumer, &answer).map(drop),
        Err(cause) if cause.kind() == RequestErrorKind::TimedOut => Ok(()),
        Err(cause) if cause.kind() == RequestErrorKind::NoResponders => Err(consumer.not_there()),
        Err(cause) => Err(gone(cause)),
    }
}

fn end(consumer: &Consumer, status: &async_nats::Message) -> Result<End> {
    let said = status.description.as_deref().unwrap_or_default();
    match status.status {
        Some(StatusCode::TIMEOUT) if said == "Requests Pending" => Ok(End::Contested),
        Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT) => Ok(End::Dry),
        Some(StatusCode::NO_RESPONDERS) => Err(consumer.not_there()),
        _ if said == "Message Size Exceeds MaxBytes" => Ok(End::TooLarge),
        _ if said == "Batch Completed" => Ok(End::Filled),
        _ => Err(unavailable(format_args!("pull from the consumer {}", consumer.name), said)),
    }
}

/// How many of its messages an ended pull will never get, if the server tells.
fn unfilled(status: &async_nats::Message) -> Option<usize> {
    status.headers.as_ref()?.get("Nats-Pending-Messages")?.as_str().parse().ok()
}

fn pull_subject(consumer: &Consumer) -> Subject {
    format!("$JS.API.CONSUMER.MSG.NEXT.{}", consumer.path()).into()
}

fn expiry(consumer: &Consumer, wanted: Duration) -> usize {
    capped(wanted.as_nanos() as usize, consumer.config.max_expires)
}

fn capped(wanted: usize, limit: i64) -> usize {
    if limit > 0 { wanted.min(limit as usize) } else { wanted }
}

/// The delivery count, the stream's and the consumer's sequence, and the time of storing.
fn read_ack_subject(subject: &str) -> Option<[u64; 4]> {
    // The longer form has a domain and an account before the stream and the consumer.
    let names = if subject.bytes().filter(|&byte| byte == b'.').count() > 8 { 6 } else { 4 };
    let mut numbers = subject.split('.').skip(names).map(|token| token.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??, numbers.next()??])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_of_an_ack_subject_are_read() {
        assert_eq!(read_ack_subject("$JS.ACK.7.8.1.2.3.4.5"), Some([1, 2, 3, 4]));
        assert_eq!(read_ack_subject("$JS.ACK._.A.7.8.1.2.3.4.5"), Some([1, 2, 3, 4]));
        assert_eq!(read_ack_subject("_INBOX.x"), None);
    }
}
