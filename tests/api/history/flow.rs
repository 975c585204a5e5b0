//! One stream of numbered messages from a producer to a taker, and the history of it.

use std::{
    collections::VecDeque,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::{
    sync::RwLock,
    time::{Instant, sleep},
};
use triggerd::proto::{Delivery, Message};

use super::record::{Act, Answer, Fault, History, Millis, Outage, Sent};
use crate::{clients::MIB, harness::Server};

pub const GROUPS: u32 = 8;
pub const LARGEST_BODY: usize = 5 * MIB;
/// How many confirmed batches a producer may be ahead of its taker.
const LEAD: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Send and Receive.
    Pulled,
    /// Publish and Listen.
    Pushed,
    /// Send to the edge, and Receive from the server.
    Forwarded,
    /// SendStream and ReceiveStream.
    Streamed,
    /// Publish, and a serial trigger.
    Serial,
    /// Send to a topic, and a concurrent trigger.
    Grouped,
    /// Repeated sends, and a trigger with duplicate detection.
    Deduplicated,
    /// The same, with an AND join.
    Joined,
}

#[derive(Clone, Copy)]
pub struct Load {
    /// The mean size of a batch in the cheapest flows.
    pub batch: u32,
    pub body_bytes: usize,
    /// A producer's rest between batches.
    pub rest: Duration,
    pub rest_between_streams: Duration,
    pub history_ttl: Duration,
}

/// What all clients of a run share.
pub struct Stage {
    pub seed: u64,
    pub load: Load,
    pub began: Instant,
    /// Every body is a slice of it.
    pub noise: Bytes,
    pub direct: Server,
    /// The same server, behind a relay.
    pub relayed: Server,
    pub edge: Server,
    pub outages: Mutex<Vec<Outage>>,
    /// When this rises, each client that can die does so with its next batch in hand.
    pub kills: AtomicU32,
    /// Locked for writing while the clients are paused.
    pub awake: RwLock<()>,
    pub ending: AtomicBool,
    pub broken_calls: AtomicU32,
    pub resumed_transfers: AtomicU32,
}

impl Stage {
    pub fn now(&self) -> Millis {
        self.began.elapsed().as_millis() as Millis
    }

    pub fn note_outage(&self, fault: Fault, since: Millis) {
        let mut outages = self.outages.lock();
        outages.push(Outage { fault, during: since..self.now() });
    }

    pub async fn recover(&self) {
        self.broken_calls.fetch_add(1, Relaxed);
        sleep(Duration::from_millis(25)).await;
    }
}

#[derive(Default)]
pub struct Log {
    pub history: History,
    /// The number that the next message gets.
    pub next: u32,
    /// All that has been processed or rejected is below this number.
    pub reached: u32,
    /// Leaves out the flows that send some messages twice.
    pub confirmed: u64,
    /// The ends of the confirmed batches beyond `reached`.
    pub ahead: VecDeque<u32>,
    /// By number. It stands for the application's own records, which a resolver consults.
    pub processed: Vec<bool>,
}

pub struct Flow {
    pub kind: Kind,
    pub name: String,
    pub stage: Arc<Stage>,
    pub log: Mutex<Log>,
}

impl Flow {
    pub fn all(stage: &Arc<Stage>) -> Vec<Arc<Self>> {
        use Kind::*;
        let new = |kind| {
            let name = format!("{kind:?}").to_lowercase();
            Arc::new(Self { kind, name, stage: stage.clone(), log: Mutex::default() })
        };
        [Pulled, Pushed, Forwarded, Streamed, Serial, Grouped, Deduplicated, Joined].map(new).into()
    }

    pub fn has_trigger(&self) -> bool {
        matches!(self.kind, Kind::Serial | Kind::Grouped) || self.detects_duplicates()
    }

    pub fn detects_duplicates(&self) -> bool {
        matches!(self.kind, Kind::Deduplicated | Kind::Joined)
    }

    pub fn destinations(&self) -> Vec<String> {
        match self.kind {
            Kind::Grouped => vec![format!("topic://{}", self.name)],
            Kind::Joined => vec!["left".into(), "right".into()],
            _ => vec![self.name.clone()],
        }
    }

    pub fn dead_letter_queue(&self) -> String {
        format!("dead.{}.{}", if self.has_trigger() { "trigger" } else { "consumer" }, self.name)
    }

    pub fn batch_size(&self) -> u32 {
        let divisor = match self.kind {
            Kind::Pulled | Kind::Pushed | Kind::Serial => 1,
            Kind::Forwarded | Kind::Grouped => 4,
            Kind::Deduplicated => 16,
            Kind::Joined => 64,
            Kind::Streamed => return 1,
        };
        self.stage.load.batch.div_ceil(divisor)
    }

    /// The dice of one of this flow's clients.
    pub fn dice(&self, client: u32) -> StdRng {
        StdRng::seed_from_u64(self.hash(u32::MAX - client))
    }

    fn hash(&self, number: u32) -> u64 {
        let input = self.stage.seed << 36 | (self.kind as u64) << 32 | u64::from(number);
        input.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
    }

    pub fn body(&self, number: u32) -> Bytes {
        let hash = self.hash(number) as usize;
        let size = match self.kind {
            Kind::Streamed => hash % LARGEST_BODY,
            // Early parts are what fills the state's journal.
            Kind::Joined => 8 * self.stage.load.body_bytes,
            _ => self.stage.load.body_bytes,
        };
        self.stage.noise.slice(hash % MIB..hash % MIB + size)
    }

    pub fn message(&self, number: u32) -> Message {
        let mut message = Message { id: number.to_string(), ..Default::default() };
        message.body = self.body(number);
        match self.kind {
            Kind::Grouped => message.group_id = (number % GROUPS).to_string(),
            Kind::Joined => message.correlation_id = message.id.clone(),
            _ => {}
        }
        message
    }

    /// A few messages are always rejected, and a few deliveries are deferred.
    pub fn decide(&self, number: u32, dice: &mut StdRng) -> Act {
        let period = 2 * self.batch_size() + 3;
        // A release lets prefetched messages pass, so the consumers that keep order make none.
        let may_defer = self.has_trigger() || self.kind == Kind::Pushed;
        match number % period {
            1 => Act::Rejected,
            2 if may_defer && dice.random() => Act::Deferred,
            _ => Act::Processed,
        }
    }

    /// The number of a small message, and whether its bytes are right.
    pub fn identify(&self, delivery: &Delivery) -> (u32, bool) {
        let message = delivery.message.as_ref().unwrap();
        let number = message.id.parse().unwrap();
        (number, message.body == self.body(number))
    }

    /// The next numbers to send; `None` once the run is ending. Cancel-safe.
    pub async fn next_batch(&self, dice: &mut StdRng) -> Option<Range<u32>> {
        let (load, streams) = (self.stage.load, self.kind == Kind::Streamed);
        sleep(if streams { load.rest_between_streams } else { load.rest }).await;
        // Not for ever, since the messages ahead may be lost.
        let deadline = Instant::now() + Duration::from_secs(1);
        while self.log.lock().ahead.len() >= LEAD && Instant::now() < deadline {
            sleep(Duration::from_millis(5)).await;
        }
        if self.stage.ending.load(Relaxed) {
            return None;
        }
        let mut log = self.log.lock();
        let first = log.next;
        let end = first + dice.random_range(1..2 * self.batch_size());
        log.next = end;
        log.processed.resize(end as usize, false);
        Some(first..end)
    }

    pub fn note_sent(&self, numbers: Range<u32>, answer: Answer, began: Millis) {
        let mut log = self.log.lock();
        if answer == Answer::Confirmed {
            log.confirmed += if self.detects_duplicates() { 0 } else { numbers.len() as u64 };
            if numbers.end > log.reached {
                log.ahead.push_back(numbers.end);
            }
        }
        log.history.sent.push(Sent { numbers, answer, began });
    }

    /// Records one batch.
    pub fn note_seen(&self, acts: &[(u32, Act)]) {
        let log = &mut *self.log.lock();
        let (batch, now) = (log.history.seen.len() as u32, self.stage.now());
        for &(number, act) in acts {
            log.history.see(number, act, batch, now);
            if let Act::Processed | Act::Rejected = act
                && number < log.next
            {
                log.reached = log.reached.max(number + 1);
                log.processed[number as usize] |= act == Act::Processed;
            }
        }
        log.ahead.retain(|end| *end > log.reached);
    }
}
