//! A trigger with a worker against `Listen`, with the same window of messages in flight.

use anyhow::{Context, Result};
use triggerd::proto::Trigger;

use super::{
    Row,
    broker::{self, LISTEN, MESSAGES},
};
use crate::{
    Options,
    messages::BATCH,
    report::{
        Check, Figures,
        Target::{self, AtLeast},
    },
    server::{
        Server,
        queue::{Headers, QUEUE},
        trigger::{JOIN_KEY, UUID, and_join, concurrent, filtered, with_history},
    },
};

pub const ROW: Row = Row {
    number: 2,
    title: "Triggers",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

struct Case {
    name: &'static str,
    /// From the window.
    trigger: fn(u32) -> Trigger,
    headers: Headers,
    /// For each source.
    messages: u64,
    target: Target,
}

const PLAIN: Case = Case {
    name: "Concurrent",
    trigger: |window| concurrent(QUEUE, window),
    headers: Headers::None,
    messages: MESSAGES,
    target: AtLeast(0.7),
};

const CASES: [Case; 8] = [
    PLAIN,
    Case {
        name: "Property filter",
        trigger: |window| filtered(window, r#"properties.region == "eu""#),
        headers: Headers::Region("eu"),
        target: AtLeast(0.5),
        ..PLAIN
    },
    Case {
        name: "JSON body filter",
        trigger: |window| filtered(window, r#"body.region == "eu" && body.total > 100"#),
        headers: Headers::Json,
        target: AtLeast(0.5),
        ..PLAIN
    },
    Case { name: "History, assigned ids", trigger: with_history, target: AtLeast(0.25), ..PLAIN },
    Case {
        name: "History, random uuids",
        trigger: with_history,
        headers: UUID,
        target: AtLeast(0.25),
        ..PLAIN
    },
    Case {
        name: "AND join, counting both parts",
        trigger: and_join,
        headers: JOIN_KEY,
        messages: MESSAGES / 2,
        target: AtLeast(0.25),
    },
    Case {
        name: "Serial",
        trigger: |_| concurrent(QUEUE, 1),
        messages: MESSAGES / 25,
        target: Target::None,
        ..PLAIN
    },
    Case {
        name: "Batches of 100",
        trigger: |window| {
            let batch_size = BATCH as u32;
            Trigger { batch_size, ..concurrent(QUEUE, window / batch_size) }
        },
        target: Target::None,
        ..PLAIN
    },
];

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    figures.record(LISTEN, broker::embedded(options, BATCH).await?.1);
    for case in CASES {
        let (server, trigger) = (Server::start(options).await?, (case.trigger)(options.window));
        server.create_trigger(&trigger, true).await?;
        let ids = 0..options.scaled(case.messages);
        let sample = server.measure_trigger(&trigger, ids, case.headers).await;
        figures.record(case.name, sample.context(case.name)?);
    }
    Ok(())
}

fn checks() -> Vec<Check> {
    CASES.map(|case| Check::ratio(case.name, LISTEN, case.target)).into()
}
