//! Two agents on faulty disks, joined by a real Forward call, compared with a model: each
//! confirmed message arrives once, whole and in order.

mod node;

use std::{collections::BTreeSet, time::Duration};

use rand::RngExt;

use self::node::{Node, Wire};
use crate::{
    disk::{
        schedule::{self, Flip, MISMATCH, Schedule},
        sim::SimDisk,
    },
    error::{Reason, Result},
    message::{Destination, Message, dead_letter},
};

const SENDER: usize = 0;
const RECEIVER: usize = 1;

fn queue() -> Destination {
    Destination::queue("q")
}

fn message(number: u32) -> Message {
    let id = format!("<{number}>");
    Message { body: id.repeat(1 + number as usize % 40).into(), id, ..Message::default() }
}

fn number(message: &Message) -> u32 {
    message.id.trim_matches(['<', '>']).parse().expect(MISMATCH)
}

struct Run {
    schedule: Schedule,
    wire: Wire,
    disks: [SimDisk; 2],
    sent: u32,
    confirmed: BTreeSet<u32>,
    refused: BTreeSet<u32>,
    arrived: Vec<u32>,
}

impl Run {
    async fn start(&mut self, side: usize) -> Node {
        let target = (side == SENDER).then(|| self.wire.target());
        let open = async |disk: &SimDisk| Node::open(disk, target.clone()).await;
        let node = self.schedule.start(&mut self.disks[side], 30, open).await;
        match side {
            SENDER => node.forward(),
            _ => self.wire.lead_to(&node),
        }
        node
    }

    /// Sends a batch, or one message whose body is in the store.
    async fn send(&mut self, sender: &Node) -> Result<()> {
        let (first, large) = (self.sent, self.schedule.rng.random_bool(0.2));
        self.sent += if large { 1 } else { self.schedule.rng.random_range(1..5) };
        let result = sender.send((first..self.sent).map(message).collect(), large).await;
        match &result {
            Ok(()) => self.confirmed.extend(first..self.sent),
            Err(error) if error.reason() == Reason::OutcomeUnknown => {}
            Err(_) => self.refused.extend(first..self.sent),
        }
        result
    }

    async fn work(&mut self, sender: &Node) {
        for _ in 0..self.schedule.rng.random_range(1..7) {
            if let Err(error) = self.send(sender).await
                && !self.schedule.survives(&self.disks[SENDER], &error)
            {
                return;
            }
        }
        let is_struck = |disk: &SimDisk| disk.is_broken() || disk.machine().was_full;
        let waits = self.schedule.rng.random_bool(0.7);
        while waits && !self.disks.iter().any(is_struck) && sender.has_backlog().await {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }

    /// Consumes what the receiver has, which needs a sound disk.
    async fn collect(&mut self, receiver: &Node) {
        for found in receiver.consume(queue()).await {
            let number = number(&found);
            assert!(found.body == message(number).body, "{MISMATCH}: {number} has changed");
            assert!(!self.refused.contains(&number), "{MISMATCH}: {number} was refused");
            let last = self.arrived.last();
            assert!(last < Some(&number), "{MISMATCH}: {number} came after {last:?}");
            self.arrived.push(number);
        }
    }

    /// Damages what waits at a sender that has crashed while its far side was away.
    async fn damage(&mut self, sender: Node, receiver: &Node) -> (Node, Flip) {
        self.wire.cut();
        self.send(&sender).await.unwrap();
        self.send(&sender).await.unwrap();
        self.schedule.crash(&mut self.disks[SENDER]);
        drop(sender);
        let is_spool = |path: &str| path.starts_with("log/") || path.starts_with("store/bodies/");
        let flip = self.schedule.flip(&self.disks[SENDER], is_spool);
        let sender = Node::open(&self.disks[SENDER], Some(self.wire.target())).await.unwrap();
        self.wire.lead_to(receiver);
        sender.forward();
        (sender, flip)
    }
}

async fn follow(mut schedule: Schedule, skipping: usize) {
    let disks = [schedule.disk(512), schedule.disk(64)];
    disks[1 - skipping].machine().skips_sync = None;
    let (confirmed, refused, arrived) = Default::default();
    let mut run = Run { schedule, wire: Wire::new(), disks, sent: 0, confirmed, refused, arrived };
    let mut nodes = [run.start(SENDER).await, run.start(RECEIVER).await];
    for _ in 0..3 {
        let victims: &[usize] =
            [&[SENDER][..], &[RECEIVER], &[SENDER, RECEIVER]][run.schedule.rng.random_range(0..3)];
        victims.iter().for_each(|&side| run.schedule.arm(&run.disks[side], 40));
        run.work(&nodes[SENDER]).await;
        for &side in victims {
            let was_full = run.disks[side].machine().was_full;
            run.disks[side].calm();
            if was_full && !run.disks[side].is_broken() {
                run.schedule.tally.add("full disks relieved", 1);
                continue;
            }
            run.schedule.crash(&mut run.disks[side]);
            nodes[side].stop.cancel();
            nodes[side] = run.start(side).await;
        }
        if run.schedule.rng.random() {
            run.collect(&nodes[RECEIVER]).await;
        }
    }
    let ([mut sender, receiver], mut flip) = (nodes, None);
    if run.schedule.rng.random_bool(0.3) {
        let damaged = run.damage(sender, &receiver).await;
        (sender, flip) = (damaged.0, Some(damaged.1));
    }
    while sender.has_backlog().await {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    run.schedule.stop(&mut run.disks[RECEIVER], true);
    drop(receiver);
    let receiver = run.start(RECEIVER).await;
    run.collect(&receiver).await;

    let mut missing = run.confirmed.clone();
    missing.retain(|number| !run.arrived.contains(number));
    run.schedule.tally.add("messages that arrived", run.arrived.len());
    run.schedule.tally.add("repeats that were dropped", run.wire.duplicates());
    let Some(flip) = flip else {
        return assert!(missing.is_empty(), "{MISMATCH}: {missing:?} never arrived");
    };
    for letter in sender.consume(dead_letter::queue_of_agent(node::NAME)).await {
        missing.remove(&number(&letter));
        run.schedule.tally.add("flips that made a dead letter", 1);
    }
    if !missing.is_empty() {
        flip.check_set_aside(&run.disks[SENDER], missing);
        run.schedule.tally.add("flips that were set aside", 1);
    }
}

#[test]
fn survives_crash_schedules() {
    schedule::run("the forwarder", async |schedule| follow(schedule, SENDER).await);
}

#[test]
fn the_model_notices_a_skipped_sync_on_either_side() {
    for side in [SENDER, RECEIVER] {
        let following = async |schedule| follow(schedule, side).await;
        schedule::check_notices_skipped_syncs(|path| path.ends_with(".log"), following);
    }
}
