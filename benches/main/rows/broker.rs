//! The embedded broker against NATS JetStream and a RabbitMQ quorum queue.

use anyhow::Result;
use bytes::Bytes;

use super::Row;
use crate::{
    Options,
    machine::{warm_memory, write_and_sync},
    measure::{Amount, Sample},
    messages::{BATCH, BODY_BYTES},
    peers::{Broker, Kind, Queue},
    report::{
        Check, Figures,
        Target::{self, AtLeast},
    },
    server::{
        Server,
        queue::{Headers, Load, QUEUE, amount},
    },
};

pub const ROW: Row = Row {
    number: 1,
    title: "Embedded broker",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

pub const MESSAGES: u64 = 1_000_000;

struct Peer {
    kind: Kind,
    /// Fewer, so that every contestant runs for some seconds.
    messages: u64,
    /// Each is measured, and the fastest is the baseline.
    windows: &'static [u32],
    least_ratio: f64,
}

const PEERS: [Peer; 2] = [
    Peer { kind: Kind::Nats, messages: 500_000, windows: &[500, 2000, 10_000], least_ratio: 3.0 },
    Peer { kind: Kind::Rabbitmq, messages: 200_000, windows: &[500, 2000], least_ratio: 8.0 },
];

const BATCHED: &str = "Publish, 100 a request";
const SINGLE: &str = "Publish, 1 a request";
const DISK: &str = "Write and fdatasync";
pub const LISTEN: &str = "Listen";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let (published, listened) = embedded(options, BATCH).await?;
    figures.record(BATCHED, published);
    figures.record(LISTEN, listened);
    figures.record(SINGLE, embedded(options, 1).await?.0);
    // Half of the window is on its way while the other half is written.
    let (group, count) = (options.window as usize / 2, options.scaled(MESSAGES));
    let bytes = Bytes::from(vec![1; group * BODY_BYTES]);
    let groups = (0..count).step_by(group).map(|_| bytes.clone());
    let amount = Amount::Messages(count);
    warm_memory(amount);
    figures.record(DISK, amount.rate(write_and_sync(options, groups)?.iter().sum()));
    for Peer { kind, messages, windows, .. } in PEERS {
        for &window in windows {
            let Some(broker) = Broker::start(kind, options, figures).await? else { break };
            // Ids would slow NATS down, since it looks for duplicates among them.
            let queue = Queue { name: QUEUE.into(), window, with_ids: false };
            let count = options.scaled(messages);
            warm_memory(Amount::Messages(count));
            let (sent, received) = broker.measure_native(queue, count).await?;
            figures.record(&format!("{kind} publish (window {window})"), sent);
            figures.record(&format!("{kind} consume (window {window})"), received);
        }
    }
    Ok(())
}

/// Measures filling a queue, and then draining it.
pub async fn embedded(options: &Options, batch: u64) -> Result<(Sample, Sample)> {
    let server = Server::start(options).await?;
    let load = Load { batch, ..Load::new(0..options.scaled(MESSAGES), Headers::None) };
    warm_memory(amount(&load.ids));
    let samples =
        (server.measure_publish(&load).await?, server.measure_listen(QUEUE, load.ids).await?);
    server.emptied().await?;
    Ok(samples)
}

fn checks() -> Vec<Check> {
    let against = |Peer { kind, least_ratio: least, .. }| {
        [(BATCHED, "publish"), (SINGLE, "publish"), (LISTEN, "consume")]
            .map(|(ours, theirs)| Check::ratio(ours, &format!("{kind} {theirs}"), AtLeast(least)))
    };
    PEERS.into_iter().flat_map(against).chain([Check::ratio(BATCHED, DISK, Target::None)]).collect()
}
