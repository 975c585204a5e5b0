//! triggerd against Dapr's sidecar, on the same broker and the same kind of queue.

use anyhow::{Context, Result};

use super::{Row, providers::through_triggerd};
use crate::{
    Options,
    peers::{
        Broker, Kind, Queue,
        dapr::{
            self,
            Receiver::{Batches, Streams},
            Settings,
        },
    },
    report::{
        Check, Figures,
        Target::{self, AtLeast, AtMost},
    },
    server::queue::QUEUE,
};

pub const ROW: Row = Row {
    number: 4,
    title: "Against Dapr",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

/// With as many messages as take two cores a few seconds.
const BROKERS: [Contest; 2] = [
    Contest {
        kind: Kind::Rabbitmq,
        messages: 100_000,
        dapr_messages: 20_000,
        settings: &[
            Settings { senders: 200, receiver: Batches, gogc: 400 },
            Settings { senders: 20, receiver: Batches, gogc: 100 },
        ],
    },
    Contest {
        kind: Kind::Nats,
        messages: 150_000,
        dapr_messages: 30_000,
        settings: &[
            Settings { senders: 1, receiver: Streams(64), gogc: 400 },
            Settings { senders: 1, receiver: Streams(64), gogc: 100 },
            Settings { senders: 1, receiver: Batches, gogc: 1000 },
        ],
    },
];
const SEND: &str = "send";
const RECEIVE: &str = "receive";
/// A crash loses what it has not yet delivered, so no target applies.
const EARLY: &str = "NATS receive, Dapr acknowledging before delivery";

struct Contest {
    kind: Kind,
    messages: u64,
    dapr_messages: u64,
    /// Dapr's fastest, and its leanest.
    settings: &'static [Settings],
}

#[derive(Clone, Copy)]
enum Side {
    Triggerd,
    Native,
    Dapr(Settings),
}

impl Side {
    fn figure(self, kind: Kind, work: &str) -> String {
        let Settings { senders, receiver, gogc } = match self {
            Self::Triggerd => return format!("{kind} {work}, triggerd"),
            Self::Native => return format!("{kind} {work}, native"),
            Self::Dapr(settings) => settings,
        };
        let name = dapr_figure(kind, work);
        match (work, kind, receiver) {
            (SEND, ..) if senders == 1 => format!("{name} (GOGC={gogc})"),
            (SEND, ..) => format!("{name} ({senders} components, GOGC={gogc})"),
            (_, Kind::Nats, Batches) => format!("{EARLY} ({receiver}, GOGC={gogc})"),
            _ => format!("{name} ({receiver}, GOGC={gogc})"),
        }
    }
}

fn dapr_figure(kind: Kind, work: &str) -> String {
    format!("{kind} {work}, Dapr")
}

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    figures.note(match &options.daprd {
        Some(program) => format!("Dapr: {}", dapr::version(program)?),
        None => "Dapr: not run (needs `--daprd PATH`)".into(),
    });
    for Contest { kind, messages, dapr_messages, settings } in BROKERS {
        let Some(broker) = Broker::start(kind, options, figures).await? else { continue };
        let count = options.scaled(messages);
        let mut sides = vec![Side::Triggerd, Side::Native];
        sides.extend(settings.iter().copied().map(Side::Dapr));
        // A later one finds the broker warmer, so they take turns.
        if figures.repeat.is_multiple_of(2) {
            sides.reverse();
        }
        for (index, side) in sides.into_iter().enumerate() {
            let name = format!("{QUEUE}-{index}");
            let queue = Queue { name, window: options.window, with_ids: true };
            let samples = match (side, &options.daprd) {
                (Side::Triggerd, _) => through_triggerd(options, &broker, &queue.name, count).await,
                (Side::Native, _) => broker.measure_native(queue, count).await,
                (Side::Dapr(settings), Some(program)) => {
                    let count = options.scaled(dapr_messages);
                    broker.measure_dapr(options, program, settings, queue, count).await
                }
                (Side::Dapr(_), None) => continue,
            };
            let (sent, received) =
                samples.with_context(|| side.figure(kind, "send and receive"))?;
            figures.record(&side.figure(kind, SEND), sent);
            figures.record(&side.figure(kind, RECEIVE), received);
        }
    }
    Ok(())
}

fn checks() -> Vec<Check> {
    let of_work = |kind, work| {
        let (ours, dapr) = (Side::Triggerd.figure(kind, work), dapr_figure(kind, work));
        [
            Check::ratio(&ours, &dapr, AtLeast(3.0)).or_near(&Side::Native.figure(kind, work), 0.9),
            Check::ratio(&ours, &dapr, AtMost(0.2)).on_cpu(),
            Check::ratio(&ours, &dapr, AtMost(0.333)).on_memory(),
        ]
    };
    let judged =
        BROKERS.iter().flat_map(|contest| [SEND, RECEIVE].map(|work| of_work(contest.kind, work)));
    let early = || Check::ratio(&Side::Triggerd.figure(Kind::Nats, RECEIVE), EARLY, Target::None);
    judged.flatten().chain([early(), early().on_cpu()]).collect()
}
