//! Store-and-forward through outages, crashes and restores.

use std::process::Command;

use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use triggerd::{
    body::Extent,
    proto::{AgentActivity::*, *},
};

use crate::{brokers::relay::Relay, clients::*, forward_rig::*, harness::*};

/// What an edge site sends while its far side is down: small messages with a large one among them.
pub struct Weekend {
    pub count: usize,
    pub large_mib: usize,
}

impl Weekend {
    pub const SHORT: Self = Self { count: 20_000, large_mib: 40 };
    pub const FULL: Self = Self { count: 1_000_000, large_mib: 1024 };

    /// Sends it all, checks the memory that this took, and kills and restarts the server.
    pub async fn pass(&self, edge: &mut Edge) {
        let filler = noise(2048);
        for first in (0..self.count).step_by(1000) {
            if first == self.count / 2 {
                let upload = Upload::open(edge, open("large")).await;
                for mib in 0..self.large_mib {
                    upload.write((mib * MIB) as u64, &block(mib)).await;
                }
                upload.finish(None).await.unwrap();
            }
            let numbered = |n: usize| Message { id: n.to_string(), ..carrying(&filler) };
            edge.send("q", (first..first + 1000).map(numbered)).await;
        }
        self.check_memory(edge);
        edge.crash().await;
        let bytes = (self.count * 2048 + self.large_mib * MIB) as u64;
        let status = edge.until(|status| status.bytes == bytes).await;
        assert_eq!(status.depth, self.count as u64 + 1);
    }

    /// An unoptimised program's code takes much memory, so that is left out.
    fn check_memory(&self, edge: &Edge) {
        if cfg!(target_os = "linux") {
            let peak = edge.memory("VmHWM") - edge.memory("RssFile");
            assert!(peak < 128 * MIB, "{} MiB", peak / MIB);
        }
    }

    /// A link that breaks after a part of the whole, many times and also within the large message.
    async fn link(&self, target: std::net::SocketAddr) -> Relay {
        let (mut random, most) = (StdRng::seed_from_u64(1), (self.large_mib * MIB / 3) as u64);
        Relay::with_limits(0, target, move || random.random_range(100..most)).await
    }

    /// Waits for the backlog to go, then takes all that the far side has and checks the large body.
    /// It returns the numbers in their order, with the large message as `None`.
    pub async fn collect(&self, edge: &Edge, far: &Server) -> Vec<Option<usize>> {
        let mut left = u64::MAX;
        while left > 0 {
            left = edge.until(|status| status.depth < left).await.depth;
        }
        self.check_memory(edge);
        far.create_consumer(consumer("c", "q")).await.unwrap();
        let mut numbers = Vec::new();
        while let taken = far.receive("c", 1000).await
            && !taken.is_empty()
        {
            for delivery in &taken {
                if delivery.body_omitted {
                    self.check_large(Download::open(far, held(delivery)).await).await;
                }
                let id = &delivery.message.as_ref().unwrap().id;
                numbers.push((!delivery.body_omitted).then(|| id.parse().unwrap()));
            }
            far.acknowledge(&taken).await.unwrap();
        }
        numbers
    }

    async fn check_large(&self, mut download: Download) {
        let (mut expected, mut found) = (Extent::default(), Extent::default());
        (0..self.large_mib).for_each(|mib| expected = expected.followed_by(&block(mib)));
        while let Some(chunk) = download.chunk().await.unwrap() {
            found = found.followed_by(&chunk);
        }
        assert_eq!(found, expected);
    }

    pub fn in_order(&self) -> Vec<Option<usize>> {
        let mut all: Vec<_> = (0..self.count).map(Some).collect();
        all.insert(self.count / 2, None);
        all
    }

    async fn to_another_triggerd(&self) {
        let mut central = Server::start().await;
        central.kill();
        let link = self.link(central.address.parse().unwrap()).await;
        let mut edge = Edge::to(&format!("127.0.0.1:{}", link.port), "").await;
        self.pass(&mut edge).await;

        central.boot().await;
        edge.until(|status| status.forwarded > 0).await;
        central.crash().await;
        let before = edge.agent().await.status.unwrap().forwarded;
        edge.until(|status| status.forwarded > before).await;
        edge.crash().await;
        assert!(self.collect(&edge, &central).await == self.in_order());
        assert_eq!(edge.agent().await.status.unwrap().guarantee(), Guarantee::ExactlyOnce);
        eventually(async || (size_of_files(&edge.data_dir()) < 100 * MIB as u64).then_some(()))
            .await;
    }
}

fn block(number: usize) -> Bytes {
    (number as u64).to_le_bytes().repeat(MIB / 8).into()
}

#[tokio::test]
async fn after_an_outage_each_message_arrives_once_and_in_order_over_a_breaking_link() {
    Weekend::SHORT.to_another_triggerd().await;
}

#[tokio::test]
#[ignore = "needs 7 GiB of disk and a release build"]
async fn full_size_weekend_outage() {
    Weekend::FULL.to_another_triggerd().await;
}

#[tokio::test]
async fn a_message_arrives_as_it_was_sent_and_its_priority_does_not_reorder_the_link() {
    let (edge, central) = Edge::paused("").await;
    let sent = Message {
        id: "one".into(),
        priority: Some(1),
        send_time: in_millis(0),
        delivery_time: in_millis(0),
        correlation_id: "c".into(),
        ..with_text(message("low"), "colour", "rød")
    };
    let mut audit = consumer("audit", "topic://news");
    audit.durable_subscription = "audit".into();
    central.create_consumer(audit).await.unwrap();
    edge.send("q", [sent.clone()]).await;
    edge.send("topic://news", [Message { priority: Some(9), ..message("high") }]).await;
    let status = edge.until(|status| status.depth == 2).await;
    assert_eq!(status.bytes, ("low".len() + "c".len() + "colourrød".len() + "high".len()) as u64);
    assert!(status.oldest_age.is_some());

    edge.unpause(Forwarding).await;
    assert_eq!(body(&central.next_delivery("audit").await), "high");
    assert_eq!(central.browse("q").await.remove(0).message.unwrap(), sent);
    assert_eq!(edge.flush().await.forwarded, 2);
}

#[tokio::test]
async fn a_sender_restored_from_a_backup_repeats_nothing_and_loses_nothing_new() {
    let (mut edge, mut central) = Edge::paused("").await;
    edge.send("q", [message("old")]).await;
    let (data, backup) = (edge.data_dir(), edge.dir.path().join("backup"));
    edge.terminate().await;
    assert!(Command::new("cp").arg("-R").args([&data, &backup]).status().unwrap().success());
    edge.boot().await;
    edge.send("q", ["second", "third"].map(message)).await;
    edge.flush().await;

    edge.kill();
    central.crash().await;
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&backup, &data).unwrap();
    edge.boot().await;
    edge.send("q", [message("new")]).await;
    edge.flush().await;
    assert_eq!(bodies(&central.browse("q").await), ["old", "second", "third", "new"]);
    let status = central.agent().await.status.unwrap();
    assert_eq!((status.received, status.duplicates), (1, 1));
}

#[tokio::test]
async fn an_outcomes_sends_are_stored_while_the_far_side_is_away() {
    let mut central = Server::start().await;
    central.kill();
    let hq =
        format!("{{url: 'triggerd://{}', forward: {{retry_delay_base: 20ms}}}}", central.address);
    let edge = Server::with_config(&format!("connections: {{hq: {hq}}}")).await;
    let remote = Trigger { connection: "hq".into(), ..trigger("t", &["in"], "s") };
    assert_eq!(refusal(edge.create_trigger(remote).await).1, "UNSUPPORTED");
    edge.create_trigger(trigger("t", &["in"], "s")).await.unwrap();
    edge.send("in", [message("reading")]).await;
    let mut worker = edge.worker(&["s"], 0).await;
    let (connection, destination) = ("hq".into(), "reports".into());
    let report =
        Outgoing { connection, destination, message: Some(message("report")), reply_index: 0 };
    let invocation = worker.next().await;
    worker.report(Outcome { sends: vec![report], ..outcome(&invocation, OutcomeKind::Success) });
    edge.await_depth("in", 0).await;
    central.boot().await;
    central.await_depth("reports", 1).await;
}
