//! One run: rounds of faults under the workload, and its figures.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tokio::time::sleep;
use triggerd::proto::AckMode;

use super::{
    cluster::{Cluster, EMBEDDED},
    flow::Load,
    judge::{Verdict, Violation},
    power::Mains,
    record::Fault::{self, *},
    setting,
    workload::Workload,
};

const EVERYWHERE: [Fault; 10] = [
    KillServer,
    StopServer,
    PauseServer,
    CutServerPower,
    KillEdge,
    CutEdgePower,
    KillClients,
    PauseClients,
    CutClients,
    CutLink,
];

pub struct Plan {
    pub broker: &'static str,
    /// Each round has these faults, in an order of its own.
    pub round: Vec<Fault>,
    /// The least number, which is made up to whole rounds.
    pub faults: u64,
    /// The least number to confirm.
    pub messages: u64,
    pub batch: u32,
    pub skips_log_syncs: bool,
    pub ack_mode: AckMode,
}

pub struct Report {
    pub broker: &'static str,
    pub faults: BTreeMap<Fault, u64>,
    pub verdicts: Vec<Verdict>,
    seconds: u32,
    cuts_that_took_data: u32,
    broken_calls: u32,
    resumed_transfers: u32,
    kept_bodies: usize,
}

impl Plan {
    /// One round.
    pub fn short(broker: &'static str) -> Self {
        // The embedded broker dies with its server.
        let more = if broker == EMBEDDED { [CutServerPower; 2] } else { [KillBroker, PauseBroker] };
        Self {
            broker,
            round: [&EVERYWHERE[..], &more].concat(),
            faults: 1,
            messages: 2000,
            batch: 40,
            skips_log_syncs: false,
            ack_mode: AckMode::Client,
        }
    }

    /// Fails unless every promise held in a run that put them to the test.
    pub async fn check(self) -> Report {
        let (workload, report) = self.run().await;
        for (flow, verdict) in workload.flows.iter().zip(&report.verdicts) {
            println!("{} {}: {verdict:?}", report.broker, flow.name);
        }
        assert_eq!(report.violations(), BTreeSet::new());
        assert!(report.verdicts.iter().all(|verdict| verdict.confirmed > 0));
        let counts: [fn(&Verdict) -> u64; _] =
            [|v| v.refused, |v| v.unknown, |v| v.deferred, |v| v.buried, |v| v.repeats];
        assert!(counts.into_iter().all(|count| report.total(count) > 0));
        assert!(report.resumed_transfers > 0);
        report
    }

    pub async fn run(mut self) -> (Workload, Report) {
        let seed = setting("TRIGGERD_HISTORY_SEED", 1);
        let load = Load {
            batch: self.batch,
            body_bytes: 24,
            rest: Duration::from_millis(10),
            rest_between_streams: Duration::from_millis(100),
            history_ttl: Duration::from_secs(24 * 3600),
        };
        let mut cluster = Cluster::start(self.broker, Mains::new(self.skips_log_syncs)).await;
        cluster.boot().await;
        let mut work = Workload::start(self.broker, cluster, seed, load, self.ack_mode).await;
        let (mut dice, mut faults) = (StdRng::seed_from_u64(seed), BTreeMap::new());
        let rounds = self.faults.div_ceil(self.round.len() as u64);
        work.await_flowing(work.flows.len()).await;
        for round in 1..=rounds {
            self.round.shuffle(&mut dice);
            let mut times = Vec::new();
            for &fault in &self.round {
                let began = work.stage.now();
                sleep(Duration::from_millis(dice.random_range(0..100))).await;
                work.cluster.inflict(fault, &work.stage, &mut dice).await;
                *faults.entry(fault).or_default() += 1;
                // The next fault finds some flows running, and others still recovering.
                work.await_flowing(3).await;
                times.push((fault, work.stage.now() - began));
            }
            work.await_flowing(work.flows.len()).await;
            let (broker, now, sent) = (self.broker, work.stage.now(), work.confirmed());
            println!("{broker} {round}/{rounds}: {sent} messages in {now} ms; {times:?}");
            while work.confirmed() < self.messages * round / rounds {
                work.await_flowing(3).await;
            }
        }
        work.take_dead_letters().await;
        let report = Report {
            broker: self.broker,
            faults,
            verdicts: work.finish().await,
            seconds: work.stage.now() / 1000,
            cuts_that_took_data: work.cluster.cuts_that_took_data,
            broken_calls: work.stage.broken_calls.load(Relaxed),
            resumed_transfers: work.stage.resumed_transfers.load(Relaxed),
            kept_bodies: work.cluster.kept_bodies(),
        };
        (work, report)
    }
}

impl Report {
    pub fn total(&self, count: impl Fn(&Verdict) -> u64) -> u64 {
        self.verdicts.iter().map(count).sum()
    }

    pub fn violations(&self) -> BTreeSet<Violation> {
        self.verdicts.iter().flat_map(|verdict| verdict.violations.keys().copied()).collect()
    }
}

/// A column for each run, and one for the sum.
pub fn table(reports: &[Report]) -> String {
    let names: String = reports.iter().map(|report| format!(" {} |", report.broker)).collect();
    let mut table = format!("| |{names} all |\n|{}\n", "---|".repeat(reports.len() + 2));
    let mut row = |title: &str, figure: &dyn Fn(&Report) -> u64| {
        let cells: String = reports.iter().map(|report| format!(" {} |", figure(report))).collect();
        table += &format!("| {title} |{cells} {} |\n", reports.iter().map(figure).sum::<u64>());
    };
    row("Seconds", &|report| report.seconds.into());
    row("Confirmed messages", &|report| report.total(|verdict| verdict.confirmed));
    row("Unanswered", &|report| report.total(|verdict| verdict.unknown));
    row("Refused", &|report| report.total(|verdict| verdict.refused));
    row("Dead letters", &|report| report.total(|verdict| verdict.buried));
    row("Repeated deliveries", &|report| report.total(|verdict| verdict.repeats));
    row("Failed calls", &|report| report.broken_calls.into());
    row("Resumed transfers", &|report| report.resumed_transfers.into());
    row("Bodies kept in doubt", &|report| report.kept_bodies as u64);
    row("Faults", &|report| report.faults.values().sum());
    for fault in EVERYWHERE.into_iter().chain([KillBroker, PauseBroker]) {
        row(&format!("{fault:?}"), &|report| report.faults.get(&fault).copied().unwrap_or(0));
    }
    row("Power cuts that took data", &|report| report.cuts_that_took_data.into());
    row("Violations", &|report| report.violations().len() as u64);
    table
}
