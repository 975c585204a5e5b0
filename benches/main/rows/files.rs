//! A followed log against the embedded broker, and a directory's file against a stored body.

use anyhow::{Result, ensure};

use super::{
    Row,
    broker::{self, LISTEN, MESSAGES},
    download::{BODY_MIB, READS},
};
use crate::{
    Options,
    body::{Body, write_file},
    measure::Sample,
    messages::{self, BATCH},
    report::{Check, Figures, Target::AtLeast},
    server::{Server, queue::QUEUE},
};

pub const ROW: Row = Row {
    number: 12,
    title: "Logs and directories",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const LOG: &str = "Listen to a log";
const STORED: &str = "ReceiveStream, stored body";
const FILE: &str = "ReceiveStream, file in place";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    figures.record(LISTEN, broker::embedded(options, BATCH).await?.1);
    figures.record(LOG, log(options).await?);
    let (body, server) = (Body::new(options.scaled(BODY_MIB)), Server::start(options).await?);
    server.measure_upload(&body).await?;
    figures.record(STORED, server.take_upload(&body, READS).await?);
    drop(server);
    figures.record(FILE, file(options, &body).await?);
    Ok(())
}

async fn log(options: &Options) -> Result<Sample> {
    let (dir, ids) = (options.private_dir()?, 0..options.scaled(MESSAGES));
    let path = dir.path().join("orders.log");
    write_file(&path, ids.clone().flat_map(|id| [messages::body(id), "\n".into()]))?;
    let server =
        Server::configured(options, &format!("{{url: 'log://{}'}}", path.display())).await?;
    let sample = server.measure_listen(QUEUE, ids).await?;
    server.ensure_drained(QUEUE).await?;
    Ok(sample)
}

async fn file(options: &Options, body: &Body) -> Result<Sample> {
    let dir = options.private_dir()?;
    // The consumer's destination is a pattern that this name matches.
    let path = dir.path().join(QUEUE);
    write_file(&path, (0..body.chunks).map(|index| body.chunk(index)))?;
    let settings = "directory: {quiet_time: 0s, delete: true}";
    let connection = format!("{{url: 'file://{}', {settings}}}", dir.path().display());
    let sample = Server::configured(options, &connection).await?.take_upload(body, READS).await?;
    ensure!(!path.exists(), "an acknowledged file stayed");
    Ok(sample)
}

fn checks() -> Vec<Check> {
    vec![
        Check::ratio(LOG, LISTEN, AtLeast(0.5)),
        Check::ratio(FILE, STORED, AtLeast(0.9)),
        Check::limit(LOG, 128.0).on_memory(),
        Check::limit(FILE, 64.0).on_memory(),
    ]
}
