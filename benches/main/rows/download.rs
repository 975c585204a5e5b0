//! `ReceiveStream` against bare tonic and the NATS object store, and what resuming costs.

use anyhow::Result;

use super::Row;
use crate::{
    Options,
    body::Body,
    measure::{Sample, percentile},
    peers::{
        Broker, Kind, bare,
        nats::{CHUNKS_KIB, object},
    },
    report::{
        Check, Figures,
        Target::{self, AtLeast, AtMost},
    },
    server::{Server, queue::QUEUE},
};

pub const ROW: Row = Row {
    number: 5,
    title: "Receiving a large body",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

pub const BODY_MIB: u64 = 4096;
/// The last is timed. The first may find that the system has dropped the body from its cache.
pub const READS: usize = 2;
const RESUME_PERCENTS: [u64; 4] = [0, 25, 50, 90];
/// All of them together stay below a consumer's limit of 100 deliveries.
const RESUMES: usize = 15;

const TUNED: &str = "ReceiveStream";
const STOCK: &str = "ReceiveStream, stock client";
const BARE_TUNED: &str = "Bare tonic";
const BARE_STOCK: &str = "Bare tonic, stock client";
const NATS: &str = "NATS object get";

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    let body = Body::new(options.scaled(BODY_MIB));
    triggerd(options, &body, figures).await?;
    let bare = bare::start(options, &body).await?;
    figures.record(BARE_TUNED, bare.measure_download(&body, bare.channel.clone()).await?.0);
    figures.record(BARE_STOCK, bare.measure_download(&body, bare.stock_channel().await?).await?.0);
    drop(bare);
    for kib in CHUNKS_KIB {
        if let Some(nats) = Broker::start(Kind::Nats, options, figures).await? {
            let (_, got) = object(&nats, &body, kib, READS).await?;
            figures.record(&format!("{NATS} ({kib} KiB chunks)"), got);
        }
    }
    Ok(())
}

async fn triggerd(options: &Options, body: &Body, figures: &mut Figures) -> Result<()> {
    let server = Server::start(options).await?;
    server.measure_upload(body).await?;
    server.create_consumer(QUEUE, "").await?;
    let (tuned, stock) = (server.channel.clone(), server.stock_channel().await?);
    for (name, channel, reads) in [(TUNED, tuned, READS), (STOCK, stock, 1)] {
        let (sample, ack_id) = server.measure_last_download(body, channel, reads).await?;
        figures.record(name, sample);
        server.release(ack_id).await?;
    }
    let mut waits = RESUME_PERCENTS.map(|percent| (percent, Vec::new()));
    for _ in 0..RESUMES {
        for (percent, waits) in &mut waits {
            waits.push(server.time_resume(body, body.chunks * *percent / 100).await?);
        }
    }
    for (percent, mut waits) in waits {
        figures.record(
            &resuming(percent),
            Sample::time(percentile(&mut waits, 50).unwrap_or_default()),
        );
    }
    Ok(())
}

fn resuming(percent: u64) -> String {
    format!("First chunk, resuming at {percent}%")
}

fn checks() -> Vec<Check> {
    let rates = [
        Check::ratio(TUNED, BARE_TUNED, AtLeast(0.7)),
        Check::ratio(TUNED, NATS, AtLeast(4.0)),
        Check::ratio(STOCK, BARE_STOCK, Target::None),
    ];
    let resume = |&percent| Check::ratio(&resuming(percent), &resuming(0), AtMost(1.3));
    rates.into_iter().chain(RESUME_PERCENTS[1..].iter().map(resume)).collect()
}
