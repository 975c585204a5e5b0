//! What metrics and traces cost.

use std::{convert::Infallible, time::Duration};

use anyhow::{Result, ensure};
use axum::{Router, body::Bytes, extract::DefaultBodyLimit, routing::post};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Row, broker::MESSAGES};
use crate::{
    Options,
    measure::Sample,
    messages::BATCH,
    report::{Check, Figures, Target},
    server::{
        Server,
        queue::{Headers, Load, QUEUE},
        trigger::concurrent,
    },
};

pub const ROW: Row = Row {
    number: 14,
    title: "Telemetry",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

/// Far more often than Prometheus would.
const SCRAPE_INTERVAL: Duration = Duration::from_secs(1);
const WORK: [&str; 4] = ["Publish, 100 a request", "Listen", "Publish, 1 a request", "Trigger"];

struct Case {
    name: &'static str,
    metrics: bool,
    /// The share of traces that are sampled, if they are exported.
    sampled: Option<&'static str>,
    target: Target,
}

const OFF: Case = Case { name: "all off", metrics: false, sampled: None, target: Target::None };
const CASES: [Case; 4] = [
    OFF,
    Case { name: "metrics scraped", metrics: true, target: Target::AtLeast(0.95), ..OFF },
    Case { name: "1% traced", sampled: Some("0.01"), ..OFF },
    Case { name: "all traced", sampled: Some("1"), ..OFF },
];

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let collector = format!("http://{}", listener.local_addr()?);
    let discard = Router::new().route("/v1/traces", post(async |_: Bytes| ()));
    let serving = axum::serve(listener, discard.layer(DefaultBodyLimit::disable()));
    let _collecting = AbortOnDropHandle::new(tokio::spawn(serving.into_future()));
    for case in CASES {
        let mut variables = vec![
            ("TRIGGERD_HTTP_LISTEN", "127.0.0.1:0"),
            ("TRIGGERD_METRICS", if case.metrics { "true" } else { "false" }),
        ];
        variables.extend(case.sampled.into_iter().flat_map(|share| {
            [
                ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector),
                ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"),
                ("OTEL_TRACES_SAMPLER_ARG", share),
            ]
        }));
        let mut server = Server::with_variables(options, &variables).await?;
        let http = server.process.logged(r"serving HTTP address=(\S+)").await?;
        ensure!(server.process.log().contains("exporting traces") == case.sampled.is_some());
        let samples = tokio::select! {
            samples = work(options, &server) => samples?,
            Err(failure) = keep_scraping(&http), if case.metrics => return Err(failure),
        };
        for (work, sample) in WORK.into_iter().zip(samples) {
            figures.record(&format!("{work}; {}", case.name), sample);
        }
    }
    Ok(())
}

async fn work(options: &Options, server: &Server) -> Result<[Sample; WORK.len()]> {
    let ids = 0..options.scaled(MESSAGES);
    let load = |batch| Load { batch, ..Load::new(ids.clone(), Headers::None) };
    let batched = server.measure_publish(&load(BATCH)).await?;
    let listened = server.measure_listen(QUEUE, ids.clone()).await?;
    let single = server.measure_publish(&load(1)).await?;
    server.measure_listen(QUEUE, ids.clone()).await?;
    let trigger = concurrent(QUEUE, options.window);
    server.create_trigger(&trigger, true).await?;
    Ok([batched, listened, single, server.measure_trigger(&trigger, ids, Headers::None).await?])
}

async fn keep_scraping(address: &str) -> Result<Infallible> {
    loop {
        let (mut socket, mut response) = (TcpStream::connect(address).await?, String::new());
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
        socket.read_to_string(&mut response).await?;
        ensure!(response.contains("triggerd_connection_up"), "a scrape failed: {response}");
        tokio::time::sleep(SCRAPE_INTERVAL).await;
    }
}

fn checks() -> Vec<Check> {
    let against_off = |case: Case| {
        let figure = |work, name| format!("{work}; {name}");
        WORK.map(|work| {
            Check::ratio(&figure(work, case.name), &figure(work, OFF.name), case.target)
        })
    };
    CASES.into_iter().skip(1).flat_map(against_off).collect()
}
