//! What a message costs when the server holds ten times as much, and recovery from a crash.

use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::Row;
use crate::{
    Options,
    machine::warm_memory,
    measure::{Sample, measure},
    messages::BATCH,
    report::{
        Check, Figures,
        Target::{self, AtMost},
    },
    server::{
        Server,
        queue::{Headers, Load, QUEUE, amount},
        trigger::{JOIN_KEY, UUID, and_join, with_history},
    },
};

pub const ROW: Row = Row {
    number: 10,
    title: "Growth",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

/// How many messages are timed, at either size.
const TIMED: u64 = 300_000;
// The sizes at 1x.
const BACKLOG: u64 = 500_000;
const TRIGGER_COUNT: u64 = 100;
const HISTORY_ENTRIES: u64 = 300_000;
const OPEN_JOINS: u64 = 100_000;

const PUBLISH: &str = "Publish onto a backlog";
const LISTEN: &str = "Listen from a backlog";
const FIRST_SCAN: &str = "Selective consumer's first scan";
const SELECTIVE: &str = "Selective consumer behind a backlog";
const TRIGGERS: &str = "Publish and handle across triggers";
const HISTORY: &str = "Trigger with a history";
const JOINS: &str = "AND join beside open joins";
const READY: &str = "Ready after a crash";
const FIRST_DELIVERY: &str = "First delivery after a crash";

fn at(name: &str, factor: u64) -> String {
    format!("{name}, {factor}x")
}

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let sizes = |at_1x| [1, 10].map(|factor| (factor, options.scaled(at_1x) * factor));
    for (factor, depth) in sizes(BACKLOG) {
        let mut record = |name: &str, sample| figures.record(&at(name, factor), sample);
        backlog(options, depth, &mut record).await.context("backlog")?;
    }
    let mut record = |name, factor, sample: Result<Sample>| {
        figures.record(&at(name, factor), sample.context(name)?.cost());
        anyhow::Ok(())
    };
    for (factor, count) in sizes(TRIGGER_COUNT) {
        record(TRIGGERS, factor, triggers(options, count).await)?;
    }
    for (factor, entries) in sizes(HISTORY_ENTRIES) {
        record(HISTORY, factor, history(options, entries).await)?;
    }
    for (factor, open) in sizes(OPEN_JOINS) {
        record(JOINS, factor, joins(options, open).await)?;
    }
    Ok(())
}

/// Every step leaves `depth` messages waiting, until the last drains them.
async fn backlog(
    options: &Options,
    depth: u64,
    record: &mut impl FnMut(&str, Sample),
) -> Result<()> {
    let (server, timed) = (Server::start(options).await?, options.scaled(TIMED));
    let (common, rare, end) = (Headers::Region("eu"), Headers::Region("uk"), depth + timed);
    server.publish(&Load::new(0..depth, common)).await?;
    warm_memory(amount(&(depth..end)));
    record(PUBLISH, server.measure_publish(&Load::new(depth..end, common)).await?.cost());
    record(LISTEN, server.measure_listen(QUEUE, 0..timed).await?.cost());

    let first = Load::new(end..end + 1, rare);
    server.publish(&first).await?;
    let started = Instant::now();
    server.create_consumer(QUEUE, "region = 'uk'").await?;
    server.listen(first.ids).await?;
    record(FIRST_SCAN, Sample::time(started.elapsed()));
    let rest = Load::new(end + 1..end + 1 + timed, rare);
    server.publish(&rest).await?;
    let sample = measure(&server.process, amount(&rest.ids), server.listen(rest.ids)).await?;
    record(SELECTIVE, sample.cost());
    server.delete_consumer().await?;

    let restart = server.crash();
    let started = Instant::now();
    let server = restart.await?;
    let found = server.depth().await?;
    record(READY, Sample::time(started.elapsed()));
    ensure!(found == depth, "{depth} messages waited before the crash, and {found} after it");
    server.create_consumer(QUEUE, "").await?;
    server.listen(timed..timed + 1).await?;
    record(FIRST_DELIVERY, Sample::time(started.elapsed()));
    server.listen(timed + 1..end).await?;
    server.emptied().await
}

async fn triggers(options: &Options, count: u64) -> Result<Sample> {
    // However small the scale, every trigger gets a batch.
    let timed = options.scaled(TIMED).max(options.scaled(TRIGGER_COUNT) * 10 * BATCH);
    Server::start(options).await?.measure_triggers(count, 0..timed).await
}

async fn history(options: &Options, entries: u64) -> Result<Sample> {
    let (server, trigger) = (Server::start(options).await?, with_history(options.window));
    server.create_trigger(&trigger, true).await?;
    server.measure_trigger(&trigger, 0..entries, UUID).await?;
    server.measure_trigger(&trigger, entries..entries + options.scaled(TIMED), UUID).await
}

async fn joins(options: &Options, open: u64) -> Result<Sample> {
    let (server, trigger) = (Server::start(options).await?, and_join(options.window));
    server.create_trigger(&trigger, true).await?;
    let first_parts = async {
        server.publish(&Load::new(0..open, JOIN_KEY)).await?;
        server.emptied().await
    };
    server.enabled(&trigger, first_parts).await?;
    let timed = open..open + options.scaled(TIMED / 2);
    let sample = server.measure_trigger(&trigger, timed, JOIN_KEY).await?;
    server.complete_joins(&trigger, 0..open).await?;
    Ok(sample)
}

fn checks() -> Vec<Check> {
    let growth = |name, target| Check::ratio(&at(name, 10), &at(name, 1), target);
    let costs = [PUBLISH, LISTEN, SELECTIVE, TRIGGERS, HISTORY, JOINS]
        .into_iter()
        .flat_map(|name| [growth(name, AtMost(1.3)), growth(name, AtMost(1.3)).on_cpu()]);
    let times = [
        growth(FIRST_SCAN, Target::None),
        Check::limit(&at(READY, 10), 2000.0),
        growth(FIRST_DELIVERY, Target::None),
    ];
    costs.chain(times).collect()
}
