//! The embedded broker against NATS JetStream and a RabbitMQ quorum queue.

use anyhow::Result;

use super::Row;
use crate::{
    Options,
    measure::Sample,
    peers::{
        nats::{self, Nats},
        rabbitmq::{self, RabbitMq},
    },
    report::{Check, Figures, Target::AtLeast},
    server::{
        Server,
        queue::{BATCH, Headers, Load},
    },
};

pub const ROW: Row = Row {
    number: 1,
    title: "Embedded broker",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

pub const MESSAGES: u64 = 1_000_000;
/// Fewer, so that every contestant runs for some seconds.
const NATS_MESSAGES: u64 = 500_000;
const RABBITMQ_MESSAGES: u64 = 200_000;

const BATCHED: &str = "Publish, 100 a request";
const SINGLE: &str = "Publish, 1 a request";
pub const LISTEN: &str = "Listen";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let (published, listened) = embedded(options, BATCH).await?;
    figures.record(BATCHED, published);
    figures.record(LISTEN, listened);
    figures.record(SINGLE, embedded(options, 1).await?.0);
    let mut record = |peer, window, (published, consumed)| {
        figures.record(&format!("{peer} publish (window {window})"), published);
        figures.record(&format!("{peer} consume (window {window})"), consumed);
    };
    for window in nats::WINDOWS {
        if let Some(nats) = Nats::start(options).await? {
            record("NATS", window, nats.queue(options.scaled(NATS_MESSAGES), window).await?);
        }
    }
    for window in rabbitmq::WINDOWS {
        if let Some(rabbitmq) = RabbitMq::start(options).await? {
            let samples = rabbitmq.queue(options.scaled(RABBITMQ_MESSAGES), window).await?;
            record("RabbitMQ", window, samples);
        }
    }
    Ok(())
}

/// Measures filling a queue, and then draining it.
pub async fn embedded(options: &Options, batch: u64) -> Result<(Sample, Sample)> {
    let server = Server::start(options).await?;
    let load = Load { batch, ..Load::new(0..options.scaled(MESSAGES), Headers::None) };
    let samples = (server.measure_publish(&load).await?, server.measure_listen(load.ids).await?);
    server.emptied().await?;
    Ok(samples)
}

fn checks() -> Vec<Check> {
    let against = |(peer, least)| {
        [(BATCHED, "publish"), (SINGLE, "publish"), (LISTEN, "consume")]
            .map(|(ours, theirs)| Check::ratio(ours, &format!("{peer} {theirs}"), AtLeast(least)))
    };
    [("NATS", 3.0), ("RabbitMQ", 8.0)].into_iter().flat_map(against).collect()
}
