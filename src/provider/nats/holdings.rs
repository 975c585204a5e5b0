//! The messages that a reader holds, and their leases.

use std::{convert::Infallible, sync::Arc, time::Duration};

use async_nats::Subject;
use bytes::Bytes;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::time::{Instant, sleep, timeout};

use super::{
    consumer::Consumer,
    wire::{Wire, gone},
};
use crate::{
    error::Result,
    provider::{Tag, remote::ANSWER_LIMIT},
};

pub const ACKNOWLEDGE: Bytes = Bytes::new();
pub const GIVE_BACK: Bytes = Bytes::from_static(b"-NAK");
const PROGRESS: Bytes = Bytes::from_static(b"+WPI");
/// A sequence that no message has.
const NO_MESSAGE: u64 = i64::MAX as u64;
const SHORTEST_ROUND: Duration = Duration::from_millis(10);
const LONGEST_ROUND: Duration = Duration::from_secs(5);

/// A tag is a stream sequence.
pub struct Holdings {
    pub wire: Arc<Wire>,
    pub consumer: Consumer,
    held: Mutex<FxHashMap<Tag, Lease>>,
}

struct Lease {
    ack_subject: Subject,
    /// No later than the server's own start of it.
    since: Instant,
}

impl Holdings {
    pub fn new(wire: Arc<Wire>, consumer: Consumer) -> Arc<Self> {
        Arc::new(Self { wire, consumer, held: Mutex::default() })
    }

    /// `false` if it is held already: its lease ran out, and it has come back to us.
    pub fn hold(&self, tag: Tag, ack_subject: Subject, since: Instant) -> bool {
        self.held.lock().insert(tag, Lease { ack_subject, since }).is_none()
    }

    pub fn tags(&self) -> Vec<Tag> {
        self.held.lock().keys().copied().collect()
    }

    /// Ends the leases, and returns where to settle the messages.
    pub fn remove(&self, tags: &[Tag]) -> Vec<Subject> {
        let mut held = self.held.lock();
        tags.iter().filter_map(|tag| Some(held.remove(tag)?.ack_subject)).collect()
    }

    /// Gives messages back in the order of their tags, and returns those tags. It leaves out one
    /// whose lease has run out, since the server would take it from its new holder.
    pub async fn give_back(&self, mut tags: Vec<Tag>) -> Result<Vec<Tag>> {
        tags.sort_unstable();
        let (lease, mut subjects) = (self.consumer.lease(), Vec::new());
        tags.retain(|tag| {
            let ours = self.held.lock().remove(tag).filter(|held| held.since.elapsed() < lease);
            ours.map(|held| subjects.push(held.ack_subject)).is_some()
        });
        self.tell(subjects.into_iter().map(|subject| (subject, GIVE_BACK))).await?;
        Ok(tags)
    }

    /// A consumer handles settlements one by one in order, so only the last asks for an answer.
    pub async fn tell(&self, words: impl IntoIterator<Item = (Subject, Bytes)>) -> Result<()> {
        let mut last = None;
        for next in words {
            if let Some((subject, word)) = last.replace(next) {
                self.wire.client.publish(subject, word).await.map_err(gone)?;
            }
        }
        let Some((subject, word)) = last else { return Ok(()) };
        let answer = timeout(ANSWER_LIMIT, self.wire.request(subject, word)).await;
        answer.unwrap_or(Ok(None))?.map(drop).ok_or_else(|| self.consumer.not_there())
    }

    /// Renews each lease before a third of it has passed, until the consumer is gone.
    pub async fn keep(&self) -> Result<Infallible> {
        let lease = self.consumer.lease();
        loop {
            sleep((lease / 6).clamp(SHORTEST_ROUND, LONGEST_ROUND)).await;
            let now = Instant::now();
            let (tags, mut subjects): (Vec<Tag>, Vec<Subject>) = (self.held.lock().iter())
                .filter(|(_, held)| (lease / 6..lease).contains(&(now - held.since)))
                .map(|(tag, held)| (*tag, held.ack_subject.clone()))
                .unzip();
            // Also with nothing to renew, this finds a deleted consumer and keeps a plain one.
            subjects.push(self.consumer.ack_subject(NO_MESSAGE));
            self.tell(subjects.into_iter().map(|subject| (subject, PROGRESS))).await?;
            let mut all = self.held.lock();
            for tag in tags {
                if let Some(held) = all.get_mut(&tag).filter(|held| held.since.elapsed() < lease) {
                    held.since = held.since.max(now);
                }
            }
        }
    }
}
