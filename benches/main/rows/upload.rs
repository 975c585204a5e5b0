//! `SendStream` against the NATS object store and the disk itself.

use anyhow::Result;

use super::{Row, download::BODY_MIB};
use crate::{
    Options,
    body::Body,
    machine::{warm_memory, write_beside_sync},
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
const DISK: &str = "Write beside fdatasync";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let body = Body::new(options.scaled(BODY_MIB));
    let server = Server::start(options).await?;
    warm_memory(body.amount());
    let sent = server.measure_upload(&body).await?;
    server.take_upload(&body, 1).await?;
    figures.record(SEND, sent);
    drop(server);
    warm_memory(body.amount());
    let parts = (0..body.chunks).map(|index| body.chunk(index));
    figures.record(DISK, body.amount().rate(write_beside_sync(options, parts)?));
    for kib in CHUNKS_KIB {
        if let Some(nats) = Broker::start(Kind::Nats, options, figures).await? {
            warm_memory(body.amount());
            let (put, _) = object(&nats, &body, kib, 1).await?;
            figures.record(&format!("{NATS} ({kib} KiB chunks)"), put);
        }
    }
    Ok(())
}

fn checks() -> Vec<Check> {
    vec![Check::ratio(SEND, NATS, AtLeast(3.0)), Check::ratio(SEND, DISK, Target::None)]
}
