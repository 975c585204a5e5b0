//! What the clients of a run saw. Messages are numbered from 0 in each flow, and kept as ranges.

use std::ops::Range;

/// Since the run began.
pub type Millis = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillServer,
    /// SIGTERM.
    StopServer,
    PauseServer,
    CutServerPower,
    /// The edge is a second server, which stores and forwards.
    KillEdge,
    CutEdgePower,
    KillClients,
    /// The server dies while its workers have work in hand, and they with it.
    KillServerAndClients,
    PauseClients,
    CutClients,
    KillBroker,
    PauseBroker,
    /// The connections to the broker; with the embedded one, from the edge to the server.
    CutLink,
}

impl Fault {
    /// A pause is shorter than any lease, so it breaks nothing.
    pub fn breaks_calls(self) -> bool {
        !matches!(self, Self::PauseServer | Self::PauseClients | Self::PauseBroker)
    }
}

#[derive(Clone, Debug)]
pub struct Outage {
    pub fault: Fault,
    pub during: Range<Millis>,
}

/// Of several sends of one message, the greatest answer counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    #[default]
    Unsent,
    Refused,
    Unknown,
    Confirmed,
}

#[derive(Clone, Debug)]
pub struct Sent {
    pub numbers: Range<u32>,
    pub answer: Answer,
    pub began: Millis,
}

/// What a client did with a message that it was given, or learnt about one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Act {
    Processed,
    /// A transient error or a release.
    Deferred,
    /// A fatal error or a rejection.
    Rejected,
    /// The client died before it had done anything.
    Dropped,
    /// The server confirmed the acknowledgement or rejection.
    Settled,
    /// It came from the dead-letter queue.
    Buried,
    /// Its bytes are not the ones that were sent.
    Garbled,
    /// Its upload has less than the server had called durable.
    Shrunk,
}

#[derive(Clone, Debug)]
pub struct Seen {
    pub numbers: Range<u32>,
    pub act: Act,
    /// Tells one response or invocation from another.
    pub batch: u32,
    pub at: Millis,
}

#[derive(Clone, Debug, Default)]
pub struct History {
    pub sent: Vec<Sent>,
    /// In the order in which it happened.
    pub seen: Vec<Seen>,
    /// The stored bodies or open joins that remained when the queues were empty.
    pub left_over: usize,
}

impl History {
    pub fn see(&mut self, number: u32, act: Act, batch: u32, at: Millis) {
        match self.seen.last_mut() {
            Some(last) if last.numbers.end == number && last.batch == batch && last.act == act => {
                last.numbers.end += 1;
            }
            _ => self.seen.push(Seen { numbers: number..number + 1, act, batch, at }),
        }
    }
}
