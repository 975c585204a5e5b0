use std::time::Duration;

use crate::{
    message::{Destination, Message},
    selector::Selector,
};

/// What a broker can do. A setting that needs more is refused when it is made.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// The largest message that it carries, with its headers. A larger body goes to the body store.
    pub max_message_bytes: usize,
    /// It applies selectors, and leaves a queue's other messages for other subscriptions.
    pub selectors: bool,
    /// It delivers higher priorities first.
    pub priorities: bool,
    /// It holds a message back until its delivery time.
    pub delays: bool,
    /// It acknowledges and sends in one transaction.
    pub transactions: bool,
    /// It can read a held message again, so that the message need not stay in memory.
    pub rereads: bool,
    /// How long it lets a subscription hold a message without an extension, if not for ever.
    pub lease: Option<Duration>,
    /// How long it keeps back what a dead server held, while it delivers later messages.
    pub limbo: Option<Duration>,
    /// Other servers and native programs can use it too.
    pub shared: bool,
    /// A queue and a topic of one name are two destinations.
    pub namespaces: bool,
    /// It can list its destinations, and a topic's durable subscriptions.
    pub listing: bool,
    /// It drops a message whose [duplicate id](crate::message::DUPLICATE_ID) it has lately seen.
    pub deduplicates: bool,
    /// Nothing can be received from it.
    pub send_only: bool,
    /// It is a [source](super::source), and takes only its own dead letters and replays.
    pub receive_only: bool,
}

impl Capabilities {
    /// A broker on a network that can do nothing special.
    pub const PLAIN: Self = Self {
        max_message_bytes: 1 << 20,
        selectors: false,
        priorities: false,
        delays: false,
        transactions: false,
        rereads: false,
        lease: None,
        limbo: None,
        shared: true,
        namespaces: true,
        listing: true,
        deduplicates: false,
        send_only: false,
        receive_only: false,
    };
}

/// What to subscribe to.
#[derive(Clone, Debug, PartialEq)]
pub struct SubscriptionSpec {
    pub destination: Destination,
    /// On a topic: the name under which the broker keeps messages between attachments.
    pub durable: Option<String>,
    /// Given only to a provider with [`Capabilities::selectors`].
    pub selector: Option<Selector>,
}

/// The messages of a queue, or of a topic's durable subscription, that pass a selector.
pub type Backlog = SubscriptionSpec;

/// The most to return at once. The first message is returned whatever it weighs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Credit {
    pub count: usize,
    /// Stop once the messages' [weight](Message::weight) reaches this.
    pub bytes: usize,
}

impl Credit {
    /// What is left after a message of this weight, if anything.
    pub fn after(self, weight: usize) -> Option<Self> {
        let (count, bytes) = (self.count.saturating_sub(1), self.bytes.saturating_sub(weight));
        (count > 0 && bytes > 0).then_some(Self { count, bytes })
    }

    pub const ONE: Self = Self { count: 1, bytes: 1 };
}

/// Names a message within the subscription that fetched it. Released messages are delivered again
/// in the order of their tags.
pub type Tag = u64;

#[derive(Debug)]
pub struct Received {
    pub tag: Tag,
    pub message: Message,
    /// 1 if it has never been delivered; 0 if the broker cannot tell.
    pub delivery_count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Settlement {
    /// Remove the message for good.
    Acknowledge,
    /// Give back a message that was delivered. It keeps its place in the order.
    Release,
    /// Give back a message that was only prefetched. It keeps its place, and its delivery count
    /// where the broker allows.
    Return,
}

/// A destination's unacknowledged messages.
#[derive(Clone, Debug, PartialEq)]
pub struct Depth {
    pub destination: Destination,
    /// For a topic, the sum over its durable subscriptions.
    pub messages: u64,
    /// A topic's durable subscriptions by name, each with its own count.
    pub durable: Vec<(String, u64)>,
}

impl Depth {
    /// The messages of one of the destination's backlogs; `None` if it has no such subscription.
    pub fn of(&self, backlog: &Backlog) -> Option<u64> {
        match &backlog.durable {
            Some(name) if !self.durable.is_empty() => {
                self.durable.iter().find(|(other, _)| other == name).map(|(_, count)| *count)
            }
            _ => Some(self.messages),
        }
    }
}

/// A page of a backlog.
#[derive(Debug, Default)]
pub struct Page {
    pub messages: Vec<Browsed>,
    /// Where the next page starts; `None` on the last.
    pub next: Option<String>,
}

#[derive(Debug)]
pub struct Browsed {
    pub message: Message,
    /// What its next delivery would carry.
    pub delivery_count: u32,
}
