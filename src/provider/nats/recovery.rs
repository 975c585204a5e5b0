//! What a new reader does about messages that earlier ones left unsettled.

use std::{collections::HashSet, convert::Infallible, ops::RangeInclusive, time::Duration};

use async_nats::{Subject, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    consumer::Consumer,
    holdings::{GIVE_BACK, Holdings},
    stream::Stream,
    wire::gone,
};
use crate::{
    error::Result,
    provider::{Received, Tag},
};

/// How far behind the latest delivery unsettled messages are looked for.
const SPAN: u64 = 1 << 16;
const ROLL_CALL_LIMIT: Duration = Duration::from_secs(1);
const SEARCH_LIMIT: Duration = Duration::from_secs(5);
const RESCUED_BYTES: usize = 8 << 20;

/// The consumers, by path, that may have a message on which the library disconnects.
pub type Suspects = Mutex<HashSet<String>>;

/// Tells other readers of a consumer, in any process, that this one is there.
pub struct Presence(Subscriber);

impl Presence {
    async fn announce(holdings: &Holdings) -> Result<Self> {
        let subscribed = holdings.wire.client.subscribe(roll_call(&holdings.consumer)).await;
        subscribed.map(Self).map_err(gone)
    }

    pub async fn answer(mut self, holdings: &Holdings) -> Result<Infallible> {
        while let Some(call) = self.0.next().await {
            if let Some(caller) = call.reply {
                holdings.wire.client.publish(caller, Bytes::new()).await.map_err(gone)?;
            }
        }
        Err(gone(()))
    }
}

/// Announces a new reader. If it is the only one, nobody can settle what is unsettled, so it has
/// that delivered at once and in order, instead of a lease later and behind newer messages. `turn`
/// keeps two readers that attach together from both finding themselves alone.
pub async fn join(holdings: &Holdings, turn: &tokio::sync::Mutex<()>) -> Result<Presence> {
    let Holdings { consumer, .. } = holdings;
    // Native programs do not answer the roll call.
    let only_ours = consumer.is_ours() && consumer.num_waiting == 0;
    if consumer.num_ack_pending == 0 || !only_ours || !is_alone(holdings).await {
        return Presence::announce(holdings).await;
    }
    let turn = turn.lock().await;
    let (alone, presence) = (is_alone(holdings).await, Presence::announce(holdings).await?);
    drop(turn);
    if alone {
        reclaim(holdings).await?;
    }
    Ok(presence)
}

/// Only the server's own word that nobody listens counts. Silence does not.
async fn is_alone(Holdings { wire, consumer, .. }: &Holdings) -> bool {
    let answer = timeout(ROLL_CALL_LIMIT, wire.request(roll_call(consumer), Bytes::new())).await;
    matches!(answer, Ok(Ok(None)))
}

async fn reclaim(holdings: &Holdings) -> Result<()> {
    let consumer = &holdings.consumer;
    // Setting each aside first sorts the line. The server ignores sequences that are settled.
    let (rescued, set_aside): (HashSet<Tag>, _) =
        (holdings.tags().into_iter().collect(), set_aside(consumer));
    let mut words = Vec::new();
    for sequence in unsettled(consumer).filter(|sequence| !rescued.contains(sequence)) {
        let subject = consumer.ack_subject(sequence);
        words.extend([(subject.clone(), set_aside.clone()), (subject, GIVE_BACK)]);
    }
    holdings.tell(words).await
}

/// Takes hold of the unsettled messages whose headers the library cannot parse, by reading them
/// from the stream. Each delivery of one would end the connection again.
pub async fn rescue(holdings: &Holdings, stream: &Stream, subject: &str) -> Result<Vec<Received>> {
    let Holdings { wire, consumer, .. } = holdings;
    let (mut from, last) = unsettled(consumer).into_inner();
    let (mut rescued, mut bytes, began) = (Vec::new(), 0, Instant::now());
    while began.elapsed() < SEARCH_LIMIT
        && bytes < RESCUED_BYTES
        && let Some(stored) = stream.read(wire, subject, from).await?
        && stored.sequence <= last
    {
        from = stored.sequence + 1;
        if !stored.readable {
            bytes += stored.message.weight();
            rescued.push(Received {
                tag: stored.sequence,
                message: stored.message,
                delivery_count: 0,
            });
        }
    }
    let mut words = Vec::new();
    for Received { tag, .. } in &rescued {
        holdings.hold(*tag, consumer.ack_subject(*tag), Instant::now());
        words.push((consumer.ack_subject(*tag), set_aside(consumer)));
    }
    holdings.tell(words).await?;
    Ok(rescued)
}

fn unsettled(consumer: &Consumer) -> RangeInclusive<u64> {
    let last = consumer.delivered.stream_seq;
    consumer.first_open().max(last.saturating_sub(SPAN))..=last
}

/// Takes a message out of the line of redeliveries, for one lease.
fn set_aside(consumer: &Consumer) -> Bytes {
    format!(r#"-NAK {{"delay":{}}}"#, consumer.lease().as_nanos()).into()
}

/// Under the prefix to which every client may subscribe.
fn roll_call(consumer: &Consumer) -> Subject {
    format!("_INBOX.triggerd.{}", consumer.path()).into()
}
