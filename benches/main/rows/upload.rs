//! `SendStream` against the NATS object store and the disk itself.

use std::{fs::File, io::Write, time::Instant};

use anyhow::Result;

use super::{Row, download::BODY_MIB};
use crate::{
    Options,
    body::Body,
    measure::Sample,
    peers::{
        Broker, Kind,
        nats::{CHUNKS_KIB, object},
    },
    report::{
        Check, Figures,
        Target::{self, AtLeast},
    },
    server::Server,
};

pub const ROW: Row = Row {
    number: 6,
    title: "Sending a large body",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

const SEND: &str = "SendStream";
const NATS: &str = "NATS object put";
const DISK: &str = "Write and fdatasync";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let body = Body::new(options.scaled(BODY_MIB));
    let server = Server::start(options).await?;
    let sent = server.measure_upload(&body).await?;
    server.take_upload(&body).await?;
    figures.record(SEND, sent);
    drop(server);
    figures.record(DISK, write_and_sync(options, &body)?);
    for kib in CHUNKS_KIB {
        if let Some(nats) = Broker::start(Kind::Nats, options, figures).await? {
            let (put, _) = object(&nats, &body, kib).await?;
            figures.record(&format!("{NATS} ({kib} KiB chunks)"), put);
        }
    }
    Ok(())
}

fn write_and_sync(options: &Options, body: &Body) -> Result<Sample> {
    let dir = options.private_dir()?;
    let mut file = File::create(dir.path().join("body"))?;
    let started = Instant::now();
    (0..body.chunks).try_for_each(|index| file.write_all(&body.chunk(index)))?;
    file.sync_data()?;
    Ok(Sample::of(body.chunks as f64 / started.elapsed().as_secs_f64(), "MiB/s"))
}

fn checks() -> Vec<Check> {
    vec![Check::ratio(SEND, NATS, AtLeast(3.0)), Check::ratio(SEND, DISK, Target::None)]
}
