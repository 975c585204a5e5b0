//! Starts all flows on a cluster, and at the end drains them and has them judged.

use std::{
    fs,
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tonic::Code;
use triggerd::proto::*;

use super::{
    cluster::{Cluster, EMBEDDED},
    flow::{Flow, GROUPS, Kind, LARGEST_BODY, Load, Stage},
    judge::{Verdict, judge},
    producers::{insist, publish, send},
    promises::promise,
    takers::{listen, receive, work},
    transfers::{download, upload},
};
use crate::{
    clients::{MIB, noise},
    harness::*,
};

pub struct Workload {
    broker: &'static str,
    pub stage: Arc<Stage>,
    pub flows: Vec<Arc<Flow>>,
    producers: JoinSet<()>,
    takers: JoinSet<()>,
    pub cluster: Cluster,
}

impl Workload {
    /// `ack_mode` is for the triggers that have no duplicate detection.
    pub async fn start(
        broker: &'static str,
        cluster: Cluster,
        seed: u64,
        load: Load,
        ack_mode: AckMode,
    ) -> Self {
        let (server, relay) = (&cluster.server, format!("127.0.0.1:{}", cluster.to_server.port));
        let stage = Arc::new(Stage {
            seed,
            load,
            began: Instant::now(),
            noise: noise(LARGEST_BODY + MIB),
            direct: server.through(server.new_channel()),
            relayed: server.through(stock_channel(&relay)),
            edge: cluster.edge.through(cluster.edge.new_channel()),
            outages: Default::default(),
            kills: Default::default(),
            awake: Default::default(),
            ending: Default::default(),
            broken_calls: Default::default(),
            resumed_transfers: Default::default(),
        });
        let (flows, mut producers, mut takers) =
            (Flow::all(&stage), JoinSet::new(), JoinSet::new());
        for flow in flows.iter().cloned() {
            if flow.has_trigger() {
                server.create_trigger(definition(&flow, ack_mode)).await.unwrap();
            } else {
                server.create_consumer(consumer(&flow.name, &flow.name)).await.unwrap();
            }
            match flow.kind {
                Kind::Pulled | Kind::Forwarded => takers.spawn(receive(flow, false)),
                Kind::Pushed => takers.spawn(listen(flow)),
                Kind::Streamed => takers.spawn(download(flow, false)),
                _ => takers.spawn(work(flow)),
            };
        }
        // A topic keeps nothing for a subscription that is still to be made.
        let receivers = async || server.trigger_status("grouped").await.receivers;
        eventually(async || receivers().await.into_iter().find(|source| source.connected)).await;
        for flow in flows.iter().cloned() {
            match flow.kind {
                Kind::Pulled | Kind::Forwarded | Kind::Grouped => producers.spawn(send(flow)),
                Kind::Pushed | Kind::Serial => producers.spawn(publish(flow)),
                Kind::Deduplicated | Kind::Joined => producers.spawn(insist(flow)),
                Kind::Streamed => producers.spawn(upload(flow)),
            };
        }
        Self { broker, stage, flows, producers, takers, cluster }
    }

    pub fn confirmed(&self) -> u64 {
        self.flows.iter().map(|flow| flow.log.lock().confirmed).sum()
    }

    /// Waits until so many flows have carried a message that is sent from now on.
    pub async fn await_flowing(&mut self, count: usize) {
        let marks: Vec<_> = self.flows.iter().map(|flow| flow.log.lock().next).collect();
        let deadline = Instant::now() + PATIENCE;
        loop {
            self.check_clients();
            let flows = self.flows.iter().zip(&marks);
            let still = flows.filter(|(flow, mark)| flow.log.lock().reached <= **mark);
            let still: Vec<_> = still.map(|(flow, _)| &flow.name).collect();
            if self.flows.len() - still.len() >= count {
                return;
            }
            assert!(Instant::now() < deadline, "nothing new comes through {still:?}");
            sleep(Duration::from_millis(10)).await;
        }
    }

    fn check_clients(&mut self) {
        if let Some(ended) = self.takers.try_join_next().or(self.producers.try_join_next()) {
            ended.unwrap();
        }
    }

    pub async fn take_dead_letters(&mut self) {
        for flow in self.flows.iter().cloned() {
            let queue = flow.dead_letter_queue();
            self.cluster.server.create_consumer(consumer(&queue, &queue)).await.unwrap();
            match flow.kind {
                Kind::Streamed => self.takers.spawn(download(flow, true)),
                _ => self.takers.spawn(receive(flow, true)),
            };
        }
    }

    /// Needs the dead letters to be taken. The verdicts are in the order of the flows.
    pub async fn finish(&mut self) -> Vec<Verdict> {
        self.stage.ending.store(true, Relaxed);
        let producers = std::mem::take(&mut self.producers).join_all();
        tokio::time::timeout(PATIENCE, producers).await.expect("a producer is stuck");
        self.drain().await;
        let deadline = Instant::now() + Duration::from_secs(5);
        while self.cluster.kept_bodies() > 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(50)).await;
        }
        let request = ListOpenJoinsRequest { trigger: "joined".into(), ..Default::default() };
        let open = self.cluster.server.triggers().list_open_joins(request).await.unwrap();
        for flow in &self.flows {
            flow.log.lock().history.left_over = match flow.kind {
                Kind::Streamed => self.cluster.kept_bodies(),
                Kind::Joined => open.get_ref().joins.len(),
                _ => 0,
            };
        }
        let outages = self.stage.outages.lock();
        let verdict = |flow: &Arc<Flow>| {
            judge(&flow.log.lock().history, &outages, promise(flow, self.broker))
        };
        self.flows.iter().map(verdict).collect()
    }

    /// Waits until nothing is queued and the takers have been idle for a moment.
    async fn drain(&mut self) {
        // A real broker's depth can miss what is on its way.
        let idle = Duration::from_millis(if self.broker == EMBEDDED { 200 } else { 2000 });
        let (mut events, mut last_event) = (0, Instant::now());
        loop {
            self.check_clients();
            let waiting = self.backlog().await;
            let seen = self.flows.iter().map(|flow| flow.log.lock().history.seen.len()).sum();
            if events != seen {
                (events, last_event) = (seen, Instant::now());
            } else if waiting.is_none() && last_event.elapsed() > idle {
                return;
            }
            assert!(last_event.elapsed() < PATIENCE, "messages are stuck in {waiting:?}");
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// The first place, in the order of travel, that still has messages.
    async fn backlog(&self) -> Option<String> {
        if self.cluster.edge.agent().await.status.unwrap().depth > 0 {
            return Some("the edge".into());
        }
        let sources = self.flows.iter().flat_map(|flow| flow.destinations());
        for name in sources.chain(self.flows.iter().map(|flow| flow.dead_letter_queue())) {
            let request = GetDestinationRequest { destination: name.clone(), ..Default::default() };
            match self.cluster.server.destinations().get_destination(request).await {
                Ok(found) if found.get_ref().depth == 0 => {}
                Err(status) if status.code() == Code::NotFound => {}
                // RabbitMQ has no depth for a topic.
                Err(status) if status.code() == Code::FailedPrecondition => {}
                found => return Some(format!("{name}: {found:?}")),
            }
        }
        None
    }
}

/// Keeps the evidence of a run that fails.
impl Drop for Workload {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let mut text = format!("seed {}\n{}", self.stage.seed, self.cluster.earlier_logs);
        text.extend(self.stage.outages.lock().iter().map(|outage| format!("{outage:?}\n")));
        for flow in &self.flows {
            let history = &flow.log.lock().history;
            text.extend(history.sent.iter().map(|sent| format!("{} {sent:?}\n", flow.name)));
            text.extend(history.seen.iter().map(|seen| format!("{} {seen:?}\n", flow.name)));
        }
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}.history", self.broker));
        eprintln!("the history is in {}: {:?}", path.display(), fs::write(&path, text));
    }
}

fn definition(flow: &Flow, ack_mode: AckMode) -> Trigger {
    let destinations = flow.destinations();
    let sources: Vec<_> = destinations.iter().map(String::as_str).collect();
    let mut trigger = Trigger {
        max_concurrency: if flow.kind == Kind::Serial { 1 } else { GROUPS },
        batch_size: flow.batch_size(),
        retry: Some(Retry { max_retries: 100, delay: millis(2), ..Default::default() }),
        ..trigger(&flow.name, &sources, &flow.name)
    };
    if flow.detects_duplicates() {
        trigger.duplicate_detection = Some(DuplicateDetection {
            enabled: true,
            history_ttl: flow.stage.load.history_ttl.try_into().ok(),
            resolver_service: flow.name.clone(),
        });
    } else {
        trigger.set_ack_mode(ack_mode);
    }
    if flow.kind == Kind::Joined {
        let (r#type, key) = (JoinType::And.into(), "JMSCorrelationID".into());
        trigger.join = Some(Join { r#type, key, ..Default::default() });
        trigger.batch_size = 1;
    }
    trigger
}
