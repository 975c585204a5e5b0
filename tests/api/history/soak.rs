//! The checker's workload, light and for long, on servers that are never restarted.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use rand::{SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep};
use triggerd::proto::AckMode;

use super::{
    churn::Churn,
    cluster::{Cluster, EMBEDDED},
    flatness::Quarters,
    flow::Load,
    power::Mains,
    record::Fault,
    setting,
    workload::Workload,
};
use crate::harness::{memory_of, size_of_files};

/// With the rise that each is allowed.
const GAUGES: [(&str, u64); 3] =
    [("memory, KiB", 8 << 10), ("file descriptors", 4), ("disk, KiB", 8 << 10)];

/// Enough bytes that each log and journal fills and is emptied in each quarter of the run.
const LOAD: Load = Load {
    batch: 40,
    body_bytes: 6 << 10,
    rest: Duration::from_millis(200),
    rest_between_streams: Duration::from_secs(2),
    history_ttl: Duration::from_secs(60),
};

fn sample(pid: u32, data_dir: &Path) -> [u64; 3] {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    let memory = memory_of(pid, "RssAnon") + memory_of(pid, "VmSwap");
    [memory as u64 >> 10, descriptors as u64, size_of_files(data_dir) >> 10]
}

/// Four samples a second of the server and the edge.
async fn watch(processes: [(u32, PathBuf); 2], length: Duration) -> Vec<[[u64; 3]; 2]> {
    let (end, mut samples) = (Instant::now() + length, Vec::new());
    while Instant::now() < end {
        samples.push(processes.each_ref().map(|(pid, data_dir)| sample(*pid, data_dir)));
        sleep(Duration::from_millis(250)).await;
    }
    samples
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes 30 minutes"]
async fn full_size_soak_keeps_memory_descriptors_and_disk_flat() {
    let seconds = setting("TRIGGERD_SOAK_SECONDS", 1800);
    let mut cluster = Cluster::start(EMBEDDED, Mains::new(false)).await;
    let churn = Churn::new();
    let config =
        fs::File::options().append(true).open(cluster.server.dir.path().join("config.yaml"));
    config.unwrap().write_all(churn.more_config().as_bytes()).unwrap();
    cluster.boot().await;
    churn.begin(&cluster.server).await;
    let mut work = Workload::start(EMBEDDED, cluster, 1, LOAD, AckMode::Client).await;
    work.take_dead_letters().await;

    let servers = [&work.cluster.server, &work.cluster.edge];
    let processes = servers.map(|server| (server.pid(), server.data_dir()));
    let watching = tokio::spawn(watch(processes, Duration::from_secs(seconds)));
    let (mut dice, mut visits) = (StdRng::seed_from_u64(1), 0);
    while !watching.is_finished() {
        sleep(Duration::from_secs(1)).await;
        visits += 1;
        churn.visit(&work.cluster.server, visits).await;
        let fault = match visits % 12 {
            0 => Fault::KillClients,
            4 => Fault::CutClients,
            8 => Fault::CutLink,
            _ => continue,
        };
        work.cluster.inflict(fault, &work.stage, &mut dice).await;
    }
    work.await_flowing(work.flows.len()).await;
    let (samples, verdicts) = (watching.await.unwrap(), work.finish().await);

    let messages: u64 = verdicts.iter().map(|verdict| verdict.confirmed).sum();
    println!("{messages} messages and {visits} visits in {seconds} s");
    println!("| Lowest and highest | 1st quarter | 2nd | 3rd | 4th |\n|---|---|---|---|---|");
    let mut rising = Vec::new();
    for (process, name) in ["Server", "Edge"].into_iter().enumerate() {
        for (index, (gauge, allowance)) in GAUGES.into_iter().enumerate() {
            let series = Vec::from_iter(samples.iter().map(|sample| sample[process][index]));
            let quarters = Quarters::of(&series);
            let cells = quarters.0.iter().map(|(low, high)| format!(" {low}-{high} |"));
            println!("| {name}'s {gauge} |{}", String::from_iter(cells));
            rising.extend((!quarters.is_flat(allowance)).then_some((name, gauge)));
        }
    }
    assert!(verdicts.iter().all(|verdict| verdict.violations.is_empty()), "{verdicts:?}");
    assert!(rising.is_empty(), "not flat: {rising:?}");
}
