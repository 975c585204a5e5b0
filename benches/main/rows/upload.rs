//! `SendStream` against the NATS object store and the disk itself.

use anyhow::Result;
use bytes::Bytes;

use super::{Row, download::BODY_MIB};
use crate::{
    Options,
    body::Body,
    machine::{warm_memory, write_and_sync},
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

const SYNCED_MIB: usize = 8;
const SEND: &str = "SendStream";
const NATS: &str = "NATS object put";
const DISK: &str = "Write and fdatasync";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let body = Body::new(options.scaled(BODY_MIB));
    let server = Server::start(options).await?;
    warm_memory(body.amount());
    let sent = server.measure_upload(&body).await?;
    server.take_upload(&body).await?;
    figures.record(SEND, sent);
    drop(server);
    let part = Bytes::from(vec![1; SYNCED_MIB << 20]);
    let parts = (0..body.chunks).step_by(SYNCED_MIB).map(|_| part.clone());
    figures.record(DISK, write_and_sync(options, body.amount(), parts)?);
    for kib in CHUNKS_KIB {
        if let Some(nats) = Broker::start(Kind::Nats, options, figures).await? {
            warm_memory(body.amount());
            let (put, _) = object(&nats, &body, kib).await?;
            figures.record(&format!("{NATS} ({kib} KiB chunks)"), put);
        }
    }
    Ok(())
}

fn checks() -> Vec<Check> {
    vec![Check::ratio(SEND, NATS, AtLeast(3.0)), Check::ratio(SEND, DISK, Target::None)]
}
