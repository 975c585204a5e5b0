//! The report's heading: hardware, versions and what the columns mean.

use std::{fs, process::Command, thread};

use anyhow::Result;

use crate::{
    Options,
    measure::{proc_field, proc_mib},
    peers::{nats::Nats, rabbitmq::RabbitMq},
};

const LEGEND: &str = "\
Figures are medians, with the range of the repeats. Messages are 1 KiB and persistent, and servers \
run with their default settings. A send's latency lasts until its confirmation. A receiver's lasts \
from a delivery to the one a full window later. CPU and peak memory are the server's. \
\"Each\" is a message, or a MiB of a stream. Flushes \
stand in for fsyncs, and count everything on the disk.";

pub async fn describe(options: &Options) -> Result<String> {
    let cpu = proc_field("/proc/cpuinfo", "model name").unwrap_or("unknown model".into());
    let cores = thread::available_parallelism()?;
    let memory = proc_mib("/proc/meminfo", "MemTotal")? / 1024.0;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let load = fs::read_to_string("/proc/loadavg")?;
    let df = Command::new("df").arg("--output=fstype").arg(options.private_dir()?.path()).output();
    let df = df.map(|df| String::from_utf8_lossy(&df.stdout).into_owned()).unwrap_or_default();
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    let absent = if options.no_peers { "not run: --no-peers" } else { "not run: not on PATH" };
    let nats = Nats::start(options).await?.map(|nats| nats.version());
    let rabbitmq = RabbitMq::start(options).await?.map(|rabbitmq| rabbitmq.version());
    let rabbitmq = rabbitmq.transpose()?;
    Ok(format!(
        "# Benchmark\n\n| Setting | Value |\n|---|---|\n\
         | Hardware | {cores} cores ({cpu}), {memory:.0} GiB |\n\
         | System | Linux {}, {}, load {} at the start |\n\
         | triggerd | {}, {build} build, window of {} messages |\n\
         | NATS | {} |\n| RabbitMQ | {} |\n| Repeats | {} |\n| Scale | {} |\n\n{LEGEND}\n",
        kernel.trim(),
        df.lines().nth(1).unwrap_or("unknown file system"),
        load.split(' ').next().unwrap_or_default(),
        env!("CARGO_PKG_VERSION"),
        options.window,
        nats.as_deref().unwrap_or(absent),
        rabbitmq.as_deref().unwrap_or(absent),
        options.repeats,
        options.scale,
    ))
}
