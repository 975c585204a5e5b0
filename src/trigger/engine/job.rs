//! One message on its way through a trigger.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::{Arc, LazyLock},
};

use tokio::time::Instant;

use super::Feed;
use crate::{
    body::BodyHold,
    message::{
        Destination, Message,
        dead_letter::{self, Cause, Origin},
        time,
    },
    proto::DeliveryMode,
    receiver::{Held, Ticket},
    state::{Claim, OpenJoin, Part},
    trigger::{
        history::{Detection, message_key},
        plan::Plan,
        schedule::Seat,
    },
};

/// The one lane of a serial trigger.
const SERIAL_LANE: u64 = 0;

pub struct Job {
    pub seat: Seat,
    pub feed: Arc<Feed>,
    /// `None` once it has been acknowledged ahead of its outcome.
    pub ticket: Option<Ticket>,
    pub part: JobPart,
    pub weight: usize,
    /// The share of its weight that no receiver accounts for.
    pub unticketed_bytes: usize,
    pub step: Step,
    pub not_before: Option<Instant>,
    /// Calls to its service so far.
    pub attempts: u32,
    /// Retries used since it came, or since the trigger last suspended for it.
    pub retries: u32,
    /// Deliveries after an unknown result or a rollback.
    pub redeliveries: u32,
    /// Workers that went away while running it.
    pub crashes: u32,
    /// The broker knows of this delivery.
    pub counted: bool,
    /// Present with duplicate detection or a join.
    pub guard: Option<Box<Guard>>,
}

/// A message as a service gets it.
pub struct JobPart {
    pub message: Message,
    pub origin: Arc<Origin>,
    pub delivery_count: u32,
}

/// What a job needs next.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Look at the history and the joins.
    Admit,
    /// Ask the resolver.
    Resolve,
    Run,
    End(Ending),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Succeeded,
    Unmatched,
    /// The history or the join knows of it already.
    Duplicate,
    /// The resolver says that it has been processed.
    Resolved,
    /// Another message won its XOR join.
    Excluded,
    /// It waits in its AND join.
    Stored,
    Dead(Cause),
}

/// What keeps a job from taking effect twice, under the settings that it arrived with.
pub struct Guard {
    pub plan: Arc<Plan>,
    /// Duplicate detection applies to this message.
    pub detects: bool,
    pub history_key: Option<String>,
    /// For a replay, which has a key of its own: the key of the message's copies.
    pub original_key: Option<String>,
    /// The join applies to this message.
    pub joins: bool,
    pub join_key: Option<String>,
    /// The join that it runs or is stored in.
    pub join: Option<OpenJoin>,
    /// The stored parts of the AND join that it completes.
    pub parts: Vec<JobPart>,
    pub holds: Vec<BodyHold>,
    /// Its admission was put off, since too many stored parts were being read at once.
    pub put_off: bool,
    /// What to do if the resolver calls it new.
    pub if_new: Step,
    pub resolver_calls: u32,
    /// Keeps other replicas from its keys.
    pub claim: Option<Claim>,
    /// How often in a row it has not got them.
    pub refusals: u32,
    /// It ran with success, and its claim ended before that was recorded.
    pub succeeded: bool,
}

impl Job {
    pub fn new(number: u64, held: Held, feed: &Arc<Feed>, plan: &Arc<Plan>) -> Box<Self> {
        let Held { ticket, mut message, delivery_count } = held;
        let (origin, replay) = match &feed.origin {
            Some(origin) => (origin.clone(), None),
            None => {
                let queue = &feed.receiver.options().subscription.destination;
                let origin = Origin::of(&message).unwrap_or_else(|| Origin::new(queue.clone()));
                let dead_time = dead_letter::unstamp(&mut message).dead_time;
                (Arc::new(origin), dead_time.as_ref().map(time::millis))
            }
        };
        let lane = match plan.is_serial() {
            true => Some(SERIAL_LANE),
            false => (!message.group_id.is_empty()).then(|| hash(&message.group_id)),
        };
        let guard = Guard::new(plan, &message, &origin, replay);
        Box::new(Self {
            seat: Seat { number, lane },
            feed: feed.clone(),
            ticket: Some(ticket),
            part: JobPart { message, origin, delivery_count },
            weight: ticket.weight(),
            unticketed_bytes: 0,
            step: if guard.is_some() { Step::Admit } else { Step::Run },
            not_before: None,
            attempts: 0,
            retries: 0,
            redeliveries: 0,
            crashes: 0,
            counted: false,
            guard,
        })
    }

    /// Its message, with the rest of its join in the order of the sources.
    pub fn parts(&self) -> impl Iterator<Item = &JobPart> {
        let (stored, own) = match &self.guard {
            Some(guard) => {
                let rank = guard.rank(&self.part);
                (&guard.parts[..], guard.parts.partition_point(|part| guard.rank(part) < rank))
            }
            None => (&[][..], 0),
        };
        stored[..own].iter().chain([&self.part]).chain(&stored[own..])
    }

    pub fn subjects(&self) -> impl Iterator<Item = (&Message, &Destination)> {
        self.parts().map(|part| (&part.message, &part.origin.destination))
    }

    /// The keys that it must have to itself.
    pub fn turn_keys(&self) -> impl Iterator<Item = u64> + use<> {
        let guard = self.guard.as_deref();
        let history =
            guard.and_then(|guard| guard.history_key.as_ref()).map(|key| hash((0u8, key)));
        history.into_iter().chain(guard.and_then(|guard| guard.join_key.as_deref()).map(join_turn))
    }

    pub fn detection(&self) -> Option<&Detection> {
        self.guard.as_ref().filter(|guard| guard.detects)?.plan.detection.as_ref()
    }

    /// Whether it expired while it waited for its first attempt. A complete join does not expire.
    pub fn has_expired(&self) -> bool {
        let expiry = self.part.message.expire_time;
        expiry.is_some_and(|expiry| time::millis(&expiry) <= time::now_millis())
            && self.attempts == 0
            && self.parts().nth(1).is_none()
    }

    /// Counts another delivery, and tells whether it is still within `limit`.
    pub fn redeliver(&mut self, limit: u32) -> bool {
        self.counted = false;
        self.redeliveries += 1;
        // Where the broker gives no count, the limit holds for as long as the job is here.
        self.part.delivery_count += u32::from(self.part.delivery_count > 0);
        self.part.delivery_count.max(self.redeliveries + 1) <= limit
    }
}

impl JobPart {
    /// Tells it from other messages in an XOR join.
    pub fn contender(&self) -> String {
        format!("{}\n{}", self.origin.source, message_key(&self.message))
    }

    pub fn dead_letter(&self, cause: &Cause) -> Message {
        let mut letter = self.message.clone();
        cause.stamp(&mut letter, Some(&self.origin), time::now_millis());
        letter
    }
}

impl From<Part> for JobPart {
    fn from(Part { source, destination, message, delivery_count }: Part) -> Self {
        let destination = destination.parse().unwrap_or_else(|_| Destination::queue(&destination));
        Self { message, origin: Arc::new(Origin { destination, source }), delivery_count }
    }
}

impl From<&JobPart> for Part {
    fn from(part: &JobPart) -> Self {
        Self {
            source: part.origin.source.clone(),
            destination: part.origin.destination.to_string(),
            message: part.message.clone(),
            delivery_count: part.delivery_count,
        }
    }
}

impl Guard {
    fn new(
        plan: &Arc<Plan>,
        message: &Message,
        origin: &Origin,
        replay: Option<i64>,
    ) -> Option<Box<Self>> {
        let persistent = message.delivery_mode() != DeliveryMode::NonPersistent;
        let detection = plan.detection.as_ref().filter(|_| persistent);
        // A replay has won its XOR join before, or never had a key.
        let join = plan.join.as_ref().filter(|join| join.needs_all || replay.is_none());
        if detection.is_none() && join.is_none() {
            return None;
        }
        // Native programs may give no id, and such messages are not copies of each other.
        let ttl = detection.and_then(|detection| detection.ttl);
        let key = ttl.filter(|_| !message_key(message).is_empty()).map(|_| match join {
            // The parts of one join may well share an id.
            Some(join) if join.needs_all => format!("{}\n{}", message_key(message), origin.source),
            _ => message_key(message).into_owned(),
        });
        let (history_key, original_key) = match replay {
            Some(time) => (key.as_ref().map(|key| format!("{key}\n\nreplay {time}")), key),
            None => (key, None),
        };
        Some(Box::new(Self {
            plan: plan.clone(),
            detects: detection.is_some(),
            history_key,
            original_key,
            joins: join.is_some(),
            join_key: join.and_then(|join| join.key_of(message)),
            join: None,
            parts: Vec::new(),
            holds: Vec::new(),
            put_off: false,
            if_new: Step::Run,
            resolver_calls: 0,
            claim: None,
            refusals: 0,
            succeeded: false,
        }))
    }

    /// Whether the job has won an XOR join.
    pub fn is_xor(&self) -> bool {
        self.join.as_ref().is_some_and(|join| join.winner.is_some())
    }

    /// The position of a part's source.
    pub fn rank(&self, part: &JobPart) -> Option<usize> {
        self.plan.join.as_ref()?.sources.iter().position(|source| *source == part.origin.source)
    }
}

pub fn join_turn(key: &str) -> u64 {
    hash((1u8, key))
}

fn hash(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}
