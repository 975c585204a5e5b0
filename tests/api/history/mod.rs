//! A history checker: clients record what they see while the real binary, its broker and they
//! themselves are killed, paused and cut off, and the record is judged afterwards.
//!
//! The seed fixes the faults and the clients' choices, but not the timing.

mod churn;
mod cluster;
mod flatness;
mod flow;
mod judge;
mod judge_tests;
mod power;
mod producers;
mod promises;
mod record;
mod run;
mod soak;
mod takers;
mod transfers;
mod workload;

use triggerd::proto::AckMode;

use self::{
    cluster::EMBEDDED,
    judge::Violation,
    record::Fault,
    run::{Plan, table},
};

/// Each broker, whether it is built, and its weights in a full run's faults and messages.
const SHARES: [(&str, bool, u64, u64); 6] = [
    (EMBEDDED, true, 880, 960),
    ("redis", cfg!(feature = "redis"), 48, 20),
    ("nats", cfg!(feature = "nats"), 36, 14),
    ("artemis", cfg!(feature = "amqp"), 12, 2),
    ("kafka", cfg!(feature = "kafka"), 12, 2),
    ("rabbitmq", cfg!(feature = "rabbitmq"), 12, 2),
];

fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().expect(variable))
}

async fn check_one_round(broker: &'static str) {
    println!("{}", table(&[Plan::short(broker).check().await]));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_promise_holds_through_faults_on_the_embedded_broker() {
    check_one_round(EMBEDDED).await;
}

macro_rules! on_each_broker {
    ($($feature:literal: $server:ident),*) => {$(
        #[cfg(feature = $feature)]
        mod $server {
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs scripts/broker"]
            async fn every_promise_holds_through_faults() {
                super::check_one_round(stringify!($server)).await;
            }
        }
    )*};
}

on_each_broker!("amqp": artemis, "kafka": kafka, "nats": nats, "rabbitmq": rabbitmq, "redis": redis);

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_finds_the_loss_when_the_log_is_not_synced() {
    let round = vec![Fault::CutServerPower; 4];
    let (_, report) = Plan { round, skips_log_syncs: true, ..Plan::short(EMBEDDED) }.run().await;
    assert!(report.violations().contains(&Violation::Lost), "{:?}", report.verdicts);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_checker_finds_the_loss_when_a_trigger_acknowledges_before_its_outcome() {
    // The judge is not told of the mode, so to it this is a server that breaks its promise.
    let round = vec![Fault::KillServerAndClients; 3];
    let (work, report) =
        Plan { round, ack_mode: AckMode::Auto, ..Plan::short(EMBEDDED) }.run().await;
    for (flow, verdict) in work.flows.iter().zip(&report.verdicts) {
        let is_early = flow.has_trigger() && !flow.detects_duplicates();
        let lost = verdict.violations.contains_key(&Violation::Lost);
        assert_eq!(lost, is_early, "{}: {verdict:?}", flow.name);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs scripts/broker and a release build"]
async fn full_size_history_on_every_broker() {
    let faults = setting("TRIGGERD_HISTORY_FAULTS", 1000);
    let messages = setting("TRIGGERD_HISTORY_MESSAGES", 10_000_000);
    let share = |name: &str| SHARES.into_iter().find(|share| share.0 == name).expect(name);
    let shares: Vec<_> = match std::env::var("TRIGGERD_HISTORY_BROKERS") {
        Ok(names) => names.split(',').map(share).collect(),
        Err(_) => SHARES.into_iter().filter(|(_, built, ..)| *built).collect(),
    };
    let whole = shares.iter().fold((0, 0), |sum, share| (sum.0 + share.2, sum.1 + share.3));
    let mut reports = Vec::new();
    for (broker, _, of_faults, of_messages) in shares {
        let faults = (faults * of_faults).div_ceil(whole.0);
        let messages = (messages * of_messages).div_ceil(whole.1);
        let batch = if broker == EMBEDDED { 500 } else { 100 };
        reports.push(Plan { faults, messages, batch, ..Plan::short(broker) }.check().await);
        // Each time, so that a failure leaves the figures before it.
        println!("{}", table(&reports));
    }
}
