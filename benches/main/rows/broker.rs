//! The embedded broker against NATS JetStream and a RabbitMQ quorum queue.

use anyhow::Result;

use super::Row;
use crate::{
    Options,
    measure::Sample,
    messages::BATCH,
    peers::{Broker, Kind, Queue},
    report::{Check, Figures, Target::AtLeast},
    server::{
        Server,
        queue::{Headers, Load, QUEUE},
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
pub const LISTEN: &str = "Listen";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let (published, listened) = embedded(options, BATCH).await?;
    figures.record(BATCHED, published);
    figures.record(LISTEN, listened);
    figures.record(SINGLE, embedded(options, 1).await?.0);
    for Peer { kind, messages, windows, .. } in PEERS {
        for &window in windows {
            let Some(broker) = Broker::start(kind, options, figures).await? else { break };
            // Ids would slow NATS down, since it looks for duplicates among them.
            let queue = Queue { name: QUEUE.into(), window, with_ids: false };
            let (sent, received) = broker.measure_native(queue, options.scaled(messages)).await?;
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
    PEERS.into_iter().flat_map(against).collect()
}
