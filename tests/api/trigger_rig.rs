//! A server with one trigger, and the calls that the trigger tests share.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use bytes::Bytes;
use prost_types::FieldMask;
use tonic::Status;
use triggerd::proto::*;

use crate::harness::*;

pub const NAME: &str = "shop:orders";
pub const SERVICE: &str = "billing";
const TRANSACTED: &str = "tx: {url: 'embedded://', transaction: local}";

pub struct Rig(pub Server);

/// A serial trigger from the queue `in` to [`SERVICE`].
pub fn plain() -> Trigger {
    trigger(NAME, &["in"], SERVICE)
}

pub fn concurrent(max_concurrency: u32) -> Trigger {
    Trigger { max_concurrency, ..plain() }
}

pub fn retries(max_retries: u32, delay: u64) -> Option<Retry> {
    Some(Retry { max_retries, delay: millis(delay), ..Default::default() })
}

/// With a `history_millis` of 0 and a resolver, there is no history.
pub fn detection(history_millis: u64, resolver: &str) -> Option<DuplicateDetection> {
    let (history_ttl, resolver_service) = (millis(history_millis), resolver.into());
    Some(DuplicateDetection { enabled: true, history_ttl, resolver_service })
}

pub fn source(destination: &str, selector: &str) -> Source {
    Source { destination: destination.into(), selector: selector.into(), ..Default::default() }
}

pub fn rule(service: &str, filter: &str) -> RoutingRule {
    RoutingRule { service: service.into(), filter: filter.into(), ..Default::default() }
}

/// A rule that sends every message to a destination.
pub fn send_to(connection: &str, destination: &str) -> RoutingRule {
    let (connection, destination) = (connection.into(), destination.into());
    RoutingRule { connection, destination, ..Default::default() }
}

pub fn mask(paths: &[&str]) -> Option<FieldMask> {
    Some(FieldMask { paths: paths.iter().map(|path| path.to_string()).collect() })
}

/// An invocation's bodies, joined by commas.
pub fn text(invocation: &Invocation) -> String {
    bodies(&invocation.deliveries).join(",")
}

/// Runs the next `count` invocations with success, and returns their texts.
pub async fn work(worker: &mut Worker, count: usize) -> Vec<String> {
    let mut texts = Vec::new();
    for _ in 0..count {
        texts.push(text(&worker.succeed().await));
    }
    texts
}

/// Whether one of the next `count` invocations has this text. It takes its time, so that the
/// answer does not depend on how soon the server fetches.
pub async fn comes_within(worker: &mut Worker, count: usize, wanted: &str) -> bool {
    for _ in 0..count {
        if text(&worker.succeed().await) == wanted {
            return true;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    false
}

/// Answers the next invocation with an error.
pub async fn fail(worker: &mut Worker, kind: OutcomeKind, error: &str) -> Invocation {
    let invocation = worker.next().await;
    worker.report(Outcome { error: error.into(), ..outcome(&invocation, kind) });
    invocation
}

/// Bytes in which a shift or a swap of chunks shows.
pub fn pattern(size: usize) -> Bytes {
    let period: Vec<u8> = (0..251).collect();
    Bytes::from(period.repeat(size / 251 + 1)).slice(..size)
}

impl Rig {
    pub async fn empty() -> Self {
        Self(Server::with_connections(TRANSACTED).await)
    }

    pub async fn new(trigger: Trigger) -> Self {
        let rig = Self::empty().await;
        rig.create_trigger(trigger).await.unwrap();
        rig
    }

    /// With a worker for [`SERVICE`].
    pub async fn served(trigger: Trigger) -> (Self, Worker) {
        let rig = Self::new(trigger).await;
        let worker = rig.attach().await;
        (rig, worker)
    }

    pub async fn attach(&self) -> Worker {
        self.worker(&[SERVICE], 0).await
    }

    /// Sends a message for each body to the queue `in`.
    pub async fn feed(&self, bodies: impl IntoIterator<Item = impl ToString>) {
        self.send("in", bodies.into_iter().map(message)).await;
    }

    pub async fn status(&self) -> TriggerStatus {
        self.trigger_status(NAME).await
    }

    pub async fn until(&self, holds: impl Fn(&TriggerStatus) -> bool) -> TriggerStatus {
        eventually(async || Some(self.status().await).filter(&holds)).await
    }

    pub async fn counted(&self, holds: impl Fn(&TriggerCounters) -> bool) -> TriggerCounters {
        self.until(|status| holds(&status.counters.unwrap())).await.counters.unwrap()
    }

    pub async fn enable(&self) {
        self.triggers().enable_trigger(EnableTriggerRequest { name: NAME.into() }).await.unwrap();
    }

    pub async fn disable(&self) {
        self.triggers().disable_trigger(DisableTriggerRequest { name: NAME.into() }).await.unwrap();
    }

    pub async fn suspend(&self) {
        let request = SuspendTriggerRequest { name: NAME.into(), until_restart: false };
        self.triggers().suspend_trigger(request).await.unwrap();
    }

    pub async fn resume(&self) {
        self.triggers().resume_trigger(ResumeTriggerRequest { name: NAME.into() }).await.unwrap();
    }

    /// Replaces the whole definition.
    pub async fn replace(&self, trigger: Trigger, force: bool) -> Result<Trigger, Status> {
        let (trigger, update_mask) = (Some(trigger), mask(&["*"]));
        let request = UpdateTriggerRequest { trigger, update_mask, force, validate_only: false };
        Ok(self.triggers().update_trigger(request).await?.into_inner())
    }

    pub async fn delete(&self, discard_backlog: bool) {
        let request =
            DeleteTriggerRequest { name: NAME.into(), discard_backlog, ..Default::default() };
        self.triggers().delete_trigger(request).await.unwrap();
    }

    /// Waits until there are exactly `count` dead letters.
    pub async fn dead_letters(&self, count: usize) -> Vec<DeadLetter> {
        let request = ListDeadLettersRequest { trigger: NAME.into(), ..Default::default() };
        eventually(async || {
            let page = self.triggers().list_dead_letters(request.clone()).await.unwrap();
            Some(page.into_inner().dead_letters).filter(|letters| letters.len() == count)
        })
        .await
    }

    /// Waits for the only dead letter, and checks its reason.
    pub async fn dead_letter(&self, reason: DeadLetterReason) -> DeadLetter {
        let letter = self.dead_letters(1).await.remove(0);
        assert_eq!(letter.reason(), reason, "{letter:?}");
        letter
    }

    pub async fn replay(&self, reason: DeadLetterReason) -> u64 {
        let (trigger, reason) = (NAME.into(), reason.into());
        let request = ReplayDeadLettersRequest { trigger, reason, ..Default::default() };
        self.triggers().replay_dead_letters(request).await.unwrap().into_inner().replayed
    }

    /// Waits until there are exactly `count` open joins.
    pub async fn open_joins(&self, count: usize) -> Vec<OpenJoin> {
        let request = ListOpenJoinsRequest { trigger: NAME.into(), ..Default::default() };
        eventually(async || {
            let page = self.triggers().list_open_joins(request.clone()).await.unwrap();
            Some(page.into_inner().joins).filter(|joins| joins.len() == count)
        })
        .await
    }

    /// Sends a message with a body of any size.
    pub async fn send_large(&self, destination: &str, headers: Message, body: Bytes) {
        use send_stream_request::{Finish, Frame, Open};
        let open =
            Open { destination: destination.into(), message: Some(headers), ..Default::default() };
        let chunk = |data| Frame::Chunk(Chunk { offset: None, data: body.slice_ref(data) });
        let mut frames = vec![Frame::Open(open)];
        frames.extend(body.chunks(1 << 20).map(chunk));
        frames.push(Frame::Finish(Finish::default()));
        let requests = frames.into_iter().map(|frame| SendStreamRequest { frame: Some(frame) });
        self.producer().send_stream(tokio_stream::iter(requests)).await.unwrap();
    }

    /// Reads a delivery's body as a stream.
    pub async fn read(&self, delivery: &Delivery) -> Result<Vec<u8>, Status> {
        let source = Some(receive_stream_request::Source::AckId(delivery.ack_id.clone()));
        let request = ReceiveStreamRequest { source, ..Default::default() };
        let mut frames = self.consumers().receive_stream(request).await?.into_inner();
        let mut body = Vec::new();
        while let Some(response) = frames.message().await? {
            if let Some(receive_stream_response::Frame::Chunk(chunk)) = response.frame {
                body.extend_from_slice(&chunk.data);
            }
        }
        Ok(body)
    }

    /// What waits in a queue.
    pub async fn browse(&self, queue: &str) -> Vec<Delivery> {
        let request = BrowseDestinationRequest { destination: queue.into(), ..Default::default() };
        self.destinations().browse_destination(request).await.unwrap().into_inner().messages
    }
}

impl Deref for Rig {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.0
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Server {
        &mut self.0
    }
}
