//! Each real broker through triggerd, against the same client library used directly.

use std::mem;

use anyhow::{Result, ensure};

use super::Row;
use crate::{
    Options,
    measure::Sample,
    peers::{Broker, Kind, Queue},
    report::{Check, Figures, Target::AtLeast},
    server::{
        Server,
        queue::{Headers, Load, QUEUE},
    },
};

pub const ROW: Row = Row {
    number: 3,
    title: "Through each broker",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

/// With as many messages as take two cores a few seconds.
const BROKERS: [(Kind, u64); 5] = [
    (Kind::Artemis, 200_000),
    (Kind::Rabbitmq, 100_000),
    (Kind::Nats, 200_000),
    (Kind::Kafka, 700_000),
    (Kind::Redis, 300_000),
];
/// After one, Artemis's JIT compiler still takes a third of the CPU.
const JVM_WARM_UPS: usize = 2;
const WORKS: [&str; 2] = ["send", "receive"];

#[derive(Clone, Copy)]
enum Side {
    Triggerd,
    Native,
}

impl Side {
    fn name(self) -> &'static str {
        match self {
            Self::Triggerd => "triggerd",
            Self::Native => "native",
        }
    }

    fn figure(self, kind: Kind, work: &str) -> String {
        format!("{kind} {work}, {}", self.name())
    }

    /// Measures filling a new queue, and then draining it.
    async fn run(
        self,
        options: &Options,
        broker: &Broker,
        purpose: &str,
        count: u64,
    ) -> Result<(Sample, Sample)> {
        let name = format!("{QUEUE}-{}-{purpose}", self.name());
        match self {
            Self::Triggerd => through_triggerd(options, broker, &name, count).await,
            Self::Native => {
                let queue = Queue { name, window: options.window, with_ids: true };
                broker.measure_native(queue, count).await
            }
        }
    }
}

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let mut sides = [Side::Triggerd, Side::Native];
    // The second finds a shared server warmer, so they take turns.
    if figures.repeat.is_multiple_of(2) {
        sides.reverse();
    }
    // One side's failure should not hide the other figures.
    let mut failures = Vec::new();
    for (kind, messages) in BROKERS {
        let count = options.scaled(messages);
        // A JVM takes too long to start and warm up for each side to have its own.
        let (sharing, warm_ups) = if kind.runs_on_jvm() { (2, JVM_WARM_UPS) } else { (1, 0) };
        for sides in sides.chunks(sharing) {
            let Some(broker) = Broker::start(kind, options, figures).await? else { continue };
            let mut fail = |side: Side, error| {
                failures.push(format!("{kind}, {}: {error:#}", side.name()));
            };
            let mut ready = sides.to_vec();
            for round in 0..warm_ups {
                for side in mem::take(&mut ready) {
                    match side.run(options, &broker, &format!("warm{round}"), count).await {
                        Ok(_) => ready.push(side),
                        Err(error) => fail(side, error),
                    }
                }
            }
            for side in ready {
                match side.run(options, &broker, "timed", count).await {
                    Ok((sent, received)) => {
                        for (work, sample) in WORKS.into_iter().zip([sent, received]) {
                            figures.record(&side.figure(kind, work), sample);
                        }
                    }
                    Err(error) => fail(side, error),
                }
            }
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

pub async fn through_triggerd(
    options: &Options,
    broker: &Broker,
    queue: &str,
    count: u64,
) -> Result<(Sample, Sample)> {
    let server = Server::connected(options, &broker.url).await?;
    let load = |ids| Load { queues: vec![queue.into()], ..Load::new(ids, Headers::Id) };
    // As on the native side, the first message is not timed. It creates the queue.
    server.publish(&load(0..1)).await?;
    let sent = server.measure_publish(&load(1..count + 1)).await?;
    let received = server.measure_listen(queue, 0..count + 1).await?;
    server.ensure_drained(queue).await?;
    Ok((sent, received))
}

fn checks() -> Vec<Check> {
    let of_work = |kind, work| {
        let ours = Side::Triggerd.figure(kind, work);
        [
            Check::ratio(&ours, &Side::Native.figure(kind, work), AtLeast(0.8)),
            Check::shown(&ours).on_cpu(),
            Check::limit(&ours, 128.0).on_memory(),
        ]
    };
    BROKERS.iter().flat_map(|&(kind, _)| WORKS.map(|work| of_work(kind, work))).flatten().collect()
}
