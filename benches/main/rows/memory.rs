//! The server's peak resident memory.

use std::time::Duration;

use anyhow::Result;

use super::Row;
use crate::{
    Options,
    body::Body,
    measure::{Sample, peak_mib},
    report::{Check, Figures},
    server::{
        Server,
        queue::{Headers, Load, QUEUE},
    },
};

pub const ROW: Row = Row {
    number: 9,
    title: "Server memory",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const IDLE: &str = "Idle";
const UPLOAD: &str = "Streaming 10 GiB up";
const DOWNLOAD: &str = "Streaming 10 GiB down";
const FILL: &str = "Filling a queue with 5 million messages";
const DRAIN: &str = "Draining them";
const TRIGGERS: &str = "1,000 triggers delivering 200 messages each";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let server = Server::start(options).await?;
    tokio::time::sleep(Duration::from_secs(2)).await;
    figures.record(IDLE, Sample::of(peak_mib(&server.process)?, "MiB"));
    let body = Body::new(options.scaled(10 * 1024));
    figures.record(UPLOAD, server.measure_upload(&body).await?.memory());
    figures.record(DOWNLOAD, server.take_upload(&body, 1).await?.memory());
    drop(server);

    let server = Server::start(options).await?;
    let load = Load::new(0..options.scaled(5_000_000), Headers::None);
    figures.record(FILL, server.measure_publish(&load).await?.memory());
    figures.record(DRAIN, server.measure_listen(QUEUE, load.ids).await?.memory());
    drop(server);

    let (server, triggers) = (Server::start(options).await?, options.scaled(1000));
    figures.record(TRIGGERS, server.measure_triggers(triggers, 0..triggers * 200).await?.memory());
    Ok(())
}

fn checks() -> Vec<Check> {
    [
        (IDLE, 20.0),
        (UPLOAD, 64.0),
        (DOWNLOAD, 64.0),
        (FILL, 128.0),
        (DRAIN, 128.0),
        (TRIGGERS, 128.0),
    ]
    .map(|(figure, most)| Check::limit(figure, most))
    .into()
}
