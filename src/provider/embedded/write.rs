//! One atomic change to the log, encoded by its caller so that the writer has little to do.

use std::sync::{Arc, atomic::Ordering};

use prost::Message as _;

use super::{
    MAX_MESSAGE_BYTES,
    queue::Link,
    record::{Address, Batch, HEADER, LANES, Note, REMOVED},
    shared::Shared,
    state::State,
};
use crate::{
    error::{Reason, Result},
    message::{DEFAULT_PRIORITY, Destination, Manifest, Message, time},
    provider::{Tag, selects},
};

/// Keeps a segment's offsets within 32 bits.
const MAX_BATCH_BYTES: usize = 1 << 30;

#[derive(Default)]
pub struct Write {
    pub batch: Batch,
    /// It adds messages, so it may not use the reserve.
    pub sends: bool,
    /// The active segment is to be sealed first.
    pub seals: bool,
    /// The bodies that its messages name, pinned while it is under way.
    pub bodies: Vec<String>,
    /// The subscription that ends if it fails.
    pub link: Option<Arc<Link>>,
    /// A backlog, and the messages that go back to it if it fails.
    removes: Option<(u64, Vec<Tag>)>,
}

impl Write {
    pub fn is_barrier(&self) -> bool {
        self.batch.bytes().is_empty() && !self.seals
    }

    /// Whether it must not wait for company, even if nobody waits for it.
    pub fn is_urgent(&self) -> bool {
        self.sends || self.seals
    }

    /// Whether it is a transaction that would take effect although an earlier one has not.
    pub fn follows_failure(&self) -> bool {
        self.sends && self.link.as_ref().is_some_and(|link| link.lost_write.load(Ordering::Acquire))
    }

    /// Adds the removal of messages that the caller has taken.
    pub fn remove(&mut self, backlog: u64, address: &Address, tags: Vec<Tag>) {
        self.batch.push_marks(address, &tags, REMOVED);
        self.removes = Some((backlog, tags));
    }

    /// Adds messages. A topic's go to the subscribers that select them now.
    pub fn send(&mut self, shared: &Shared, to: &Destination, messages: &[Message]) -> Result<()> {
        let room = self.room_for(to, messages)?;
        let mut note = Note::default();
        let subscribers = if to.is_topic() {
            let Some(subscribers) = shared.with(|state| state.subscribers(to)) else {
                return Ok(());
            };
            Some(subscribers)
        } else {
            note.queue = to.name().to_owned();
            None
        };
        self.batch.reserve(room);
        let mut encoded = Vec::new();
        for message in messages {
            let lane = LANES - 1 - message.priority.unwrap_or(DEFAULT_PRIORITY).min(LANES - 1);
            // Rounded up, so that a message is never early.
            let due = message.delivery_time.as_ref().map_or(0, |at| {
                time::millis(at).saturating_add(i64::from(at.nanos % 1_000_000 > 0))
            });
            let body = Manifest::of(message).map(|manifest| manifest.body).unwrap_or_default();
            if let Some(subscribers) = &subscribers {
                let selecting =
                    subscribers.iter().filter(|s| selects(s.selector.as_ref(), message));
                note.subscriptions.clear();
                note.subscriptions.extend(selecting.map(|subscriber| subscriber.backlog));
                if note.subscriptions.is_empty() {
                    continue;
                }
                encoded.clear();
            }
            if !body.is_empty() {
                self.bodies.push(body.clone());
            }
            if encoded.is_empty() || (lane, due, &body) != (note.lane, note.due, &note.body) {
                (note.lane, note.due, note.body) = (lane, due, body);
                encoded.clear();
                note.encode_raw(&mut encoded);
            }
            self.batch.push(&encoded, |payload| message.encode_raw(payload));
            self.sends = true;
            check_batch_size(self.batch.bytes().len())?;
        }
        Ok(())
    }

    /// Checks the messages' sizes, and estimates what their records take.
    fn room_for(&self, to: &Destination, messages: &[Message]) -> Result<usize> {
        const USUAL_NOTE: usize = 16;
        let mut room = 0;
        for len in messages.iter().map(Message::encoded_len) {
            if len > MAX_MESSAGE_BYTES {
                return Err(Reason::LimitExceeded.because(format!(
                    "a message of {len} bytes is over the embedded broker's limit of \
                     {MAX_MESSAGE_BYTES}; send it as a stream"
                )));
            }
            room += HEADER + USUAL_NOTE + to.as_str().len() + len;
        }
        check_batch_size(self.batch.bytes().len() + room).map(|()| room)
    }

    /// Undoes in memory what was done ahead of the write, now that its result is known.
    pub fn conclude(&self, state: &mut State, result: &Result<()>) {
        self.bodies.iter().for_each(|body| state.bodies.unpin(body));
        let Err(cause) = result else { return };
        if let Some((backlog, tags)) = &self.removes {
            state.restore(*backlog, tags);
        }
        if let Some(link) = &self.link {
            link.lost_write.store(true, Ordering::Release);
            state.end(link, cause);
        }
    }
}

fn check_batch_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BATCH_BYTES {
        let text = format!("the batch is over the limit of {MAX_BATCH_BYTES} bytes; split it");
        return Err(Reason::LimitExceeded.because(text));
    }
    Ok(())
}
