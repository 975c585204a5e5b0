//! Unary `Send` and `Receive` under ghz, against a tonic server that only answers.

use std::iter::repeat_n;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;
use triggerd::proto::{
    AckMode, Consumer, GetConsumerRequest, consumer_service_client::ConsumerServiceClient,
};

use super::Row;
use crate::{
    Options,
    body::Body,
    ghz::Calls,
    machine::write_and_sync,
    measure::{Sample, percentile},
    messages,
    peers::bare,
    process::is_installed,
    report::{
        Check, Figures,
        Target::{AtLeast, AtMost},
    },
    server::{Server, queue::QUEUE},
};

pub const ROW: Row = Row {
    number: 7,
    title: "Unary calls under ghz",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const METHODS: [&str; 2] = ["Send", "Receive"];
const CONSUMER: &str = "ghz";
const CONCURRENCY: u64 = 64;
const CALLS: u64 = 100_000;
const CALLS_ALONE: u64 = 3000;

/// Of `Send`, then of `Receive`.
type Samples = [Sample; 2];

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    if !is_installed("ghz") {
        figures.note("ghz: not run (needs `ghz` on the path; see docs/load-testing.md)".into());
        return Ok(());
    }
    let count = options.scaled(CALLS).max(CONCURRENCY);
    let ours = triggerd(options, count, CONCURRENCY).await?;
    let echoed = echo(options, count, CONCURRENCY).await?;
    for ((method, ours), echoed) in METHODS.iter().zip(ours).zip(echoed) {
        figures.record(&format!("{method}, 64 at once"), ours);
        figures.record(&format!("Echo of {method}, 64 at once"), echoed);
    }

    let count = options.scaled(CALLS_ALONE).max(CONCURRENCY);
    let ours = triggerd(options, count, 1).await?;
    let echoed = echo(options, count, 1).await?;
    let sync = append_and_sync(options, count)?;
    figures.record("Append and fdatasync", sync);
    for ((method, ours), echoed) in METHODS.iter().zip(ours).zip(echoed) {
        let p50 = |sample: Sample| sample.p50_ms.context("ghz reported no median");
        let floor = Sample::of(p50(echoed)? + sync.value, "ms");
        figures
            .record(&format!("{method} alone"), Sample { value: p50(ours)?, unit: "ms", ..ours });
        figures.record(&format!("Echo of {method} and one sync"), floor);
    }
    Ok(())
}

/// Checks the server's own counts, since a `Receive` that finds nothing is OK too.
async fn triggerd(options: &Options, count: u64, concurrency: u64) -> Result<Samples> {
    let server = Server::start(options).await?;
    let sent = send(&server, count, concurrency).await?;
    let depth = server.depth().await?;
    ensure!(depth == count, "{count} calls sent {depth} messages");

    let consumer = Consumer {
        name: CONSUMER.into(),
        destination: QUEUE.into(),
        ack_mode: AckMode::Auto.into(),
        ..Default::default()
    };
    server.add_consumer(consumer).await?;
    let mut consumers = ConsumerServiceClient::new(server.channel.clone());
    let received = receive(&server, count, concurrency).await?;
    let consumer = consumers.get_consumer(GetConsumerRequest { name: CONSUMER.into() }).await?;
    let delivered = consumer.into_inner().status.unwrap_or_default().delivered;
    ensure!(delivered == count, "{count} calls received {delivered} messages");
    server.emptied().await?;
    Ok([sent, received])
}

async fn echo(options: &Options, count: u64, concurrency: u64) -> Result<Samples> {
    let server = bare::start(options, &Body::new(1)).await?;
    Ok([send(&server, count, concurrency).await?, receive(&server, count, concurrency).await?])
}

async fn send(server: &Server, count: u64, concurrency: u64) -> Result<Sample> {
    let body = BASE64_STANDARD.encode(messages::body(0));
    let request = &json!({"destination": QUEUE, "messages": [{"body": body}]});
    let method = "triggerd.v1.ProducerService/Send";
    Calls { method, request, count, concurrency }.measure(server).await
}

async fn receive(server: &Server, count: u64, concurrency: u64) -> Result<Sample> {
    let request = &json!({"consumer": CONSUMER});
    let method = "triggerd.v1.ConsumerService/Receive";
    Calls { method, request, count, concurrency }.measure(server).await
}

/// The median time to make one message durable.
fn append_and_sync(options: &Options, count: u64) -> Result<Sample> {
    let mut times = write_and_sync(options, repeat_n(messages::body(0), count as usize))?;
    percentile(&mut times, 50).map(Sample::time).context("nothing was written")
}

fn checks() -> Vec<Check> {
    let busy = METHODS.map(|method| {
        let figure = format!("{method}, 64 at once");
        Check::ratio(&figure, &format!("Echo of {figure}"), AtLeast(0.8))
    });
    let alone = METHODS.map(|method| {
        let floor = format!("Echo of {method} and one sync");
        Check::ratio(&format!("{method} alone"), &floor, AtMost(1.3))
    });
    busy.into_iter().chain(alone).collect()
}
