//! What docs/backup.md says of copies and restores.

use std::collections::BTreeSet;

use super::*;
use crate::{clients::*, forward_rig::Edge};

impl Server {
    /// All files as of one instant, as a volume's snapshot has them.
    async fn snapshot(&self, to: &Path) {
        self.freeze().await;
        copy(&self.data_dir(), to);
        self.thaw();
    }

    async fn restore(&mut self, backup: &Path) {
        self.kill();
        fs::remove_dir_all(self.data_dir()).unwrap();
        copy(backup, &self.data_dir());
        self.boot().await;
    }
}

#[tokio::test]
async fn a_stopped_copy_brings_back_messages_bodies_and_history_as_they_were() {
    let (mut rig, mut worker) = Rig::served(detecting()).await;
    rig.send("in", [named("before")]).await;
    worker.succeed().await;
    rig.await_depth("in", 0).await;
    rig.suspend().await;
    rig.send("in", [named("waiting")]).await;
    let (data, backup) = (noise(4 * MIB), rig.dir.path().join("backup"));
    rig.upload(&data).await;
    rig.terminate().await;
    copy(&rig.data_dir(), &backup);

    rig.boot().await;
    rig.resume().await;
    let mut worker = rig.attach().await;
    assert_eq!(work(&mut worker, 1).await, ["waiting"]);
    rig.await_depth("in", 0).await;
    let later = rig.send("later", [message("lost")]).await;

    rig.restore(&backup).await;
    assert_eq!(rig.status().await.state(), TriggerState::Suspended);
    assert_eq!(rig.depth("later").await, 0);
    assert_ne!(rig.send("later", [message("new")]).await, later);
    rig.send("in", ["before", "after"].map(named)).await;
    rig.resume().await;
    assert_eq!(work(&mut rig.attach().await, 2).await, ["waiting", "after"]);
    rig.create_consumer(consumer("c", "q")).await.unwrap();
    Download::open(&rig, next_of("c")).await.expect(&data).await;
}

#[tokio::test]
async fn a_snapshot_under_load_has_all_that_was_confirmed_before_it() {
    const BATCH: usize = 100;
    let (rig, data) = (Rig::new(joining(NAME)).await, noise(4 * MIB));
    let mut backups = Vec::new();
    for round in 0..4 {
        let keys = |batch: usize| batch * BATCH..(batch + 1) * BATCH;
        let parts = |batch| keys(batch).map(|key| part(&key.to_string(), &key.to_string()));
        rig.upload(&data).await;
        // The trigger is moving these from the log to the state, and more are on their way.
        rig.send("left", parts(round)).await;
        let backup = rig.dir.path().join(round.to_string());
        tokio::join!(rig.send("other", parts(round)), rig.snapshot(&backup));
        backups.push(backup);
    }
    for (rounds, backup) in (1..).zip(backups) {
        let mut restored = Server::start().await;
        restored.restore(&backup).await;
        assert!(!restored.log().contains("ERROR"), "{}", restored.log());
        assert_eq!(restored.depth("other").await as usize % BATCH, 0);
        restored.send("right", (0..rounds * BATCH).map(|key| part(&key.to_string(), ""))).await;
        let joined = work(&mut restored.worker(&["joined"], 0).await, rounds * BATCH).await;
        let expected = (0..rounds * BATCH).map(|key| format!("{key},"));
        assert_eq!(BTreeSet::from_iter(joined), expected.collect());
        restored.create_consumer(consumer("c", "q")).await.unwrap();
        for _ in 0..rounds {
            Download::open(&restored, next_of("c")).await.expect(&data).await;
        }
    }
}

/// This is why the manual forbids it.
#[tokio::test]
async fn a_live_copy_of_one_store_after_another_can_miss_a_confirmed_message() {
    let mut rig = Rig::new(joining(NAME)).await;
    rig.set_receiver("triggers/shop:orders/left", ReceiverState::Disabled).await.unwrap();
    rig.send("left", [part("k", "confirmed before the copy")]).await;
    let backup = rig.dir.path().join("backup");
    fs::create_dir(&backup).unwrap();
    copy(&rig.data_dir().join("state"), &backup);
    rig.set_receiver("triggers/shop:orders/left", ReceiverState::Running).await.unwrap();
    rig.await_depth("left", 0).await;
    rig.open_joins(1).await;
    rig.send("barrier", [message("")]).await;
    copy(&rig.data_dir().join("broker"), &backup);

    rig.restore(&backup).await;
    assert_eq!(rig.depth("left").await, 0);
    rig.open_joins(0).await;
}

#[tokio::test]
async fn two_restores_of_one_sender_never_pass_for_each_other() {
    let (mut edge, central) = Edge::paused("").await;
    edge.send("q", [message("old")]).await;
    let backup = edge.dir.path().join("backup");
    edge.snapshot(&backup).await;
    for body in ["first life", "second life", "third life"] {
        edge.send("q", [message(body)]).await;
        edge.flush().await;
        edge.restore(&backup).await;
    }
    let all = ["old", "first life", "second life", "third life"];
    assert_eq!(bodies(&central.browse("q").await), all);
}

#[tokio::test]
async fn a_restored_receiver_gets_its_messages_back_only_if_the_sender_is_restored_first() {
    let (mut edge, mut central) = Edge::paused("").await;
    let backups = [&edge.0, &central].map(|server| server.dir.path().join("backup"));
    edge.send("q", [message("kept")]).await;
    central.snapshot(&backups[1]).await;
    edge.snapshot(&backups[0]).await;
    edge.flush().await;

    central.restore(&backups[1]).await;
    edge.send("q", [message("new")]).await;
    edge.flush().await;
    assert_eq!(bodies(&central.browse("q").await), ["new"]);

    edge.restore(&backups[0]).await;
    edge.flush().await;
    assert_eq!(bodies(&central.browse("q").await), ["new"]);
    edge.restore(&backups[0]).await;
    central.restore(&backups[1]).await;
    edge.flush().await;
    assert_eq!(bodies(&central.browse("q").await), ["kept"]);
}
