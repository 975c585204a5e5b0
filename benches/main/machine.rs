//! The machine: the report's heading about it, its memory and its disk.

use std::{
    fs::{self, File},
    hint::black_box,
    io::Write,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use bytes::Bytes;

use crate::{
    Options,
    measure::{Amount, Latencies, proc_field, proc_mib},
    messages::BODY_BYTES,
};

const LEGEND: &str = "\
Figures are medians, with the range of the repeats. Messages are 1 KiB and persistent. triggerd \
runs with its default settings, and other brokers as `scripts/broker` sets them up. A send's \
latency lasts until its confirmation. A receiver's lasts from a delivery to the one a full window \
later. CPU and peak memory are those of the server that the client talks to: triggerd, or a native \
client's broker. \"Each\" is a message, or a MiB of a stream. Flushes stand in for fsyncs, and \
count everything on the disk.";

pub fn describe(options: &Options) -> Result<String> {
    let cpu = proc_field("/proc/cpuinfo", "model name").unwrap_or("unknown model".into());
    let cores = thread::available_parallelism()?;
    let memory = proc_mib("/proc/meminfo", "MemTotal")? / 1024.0;
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let load = fs::read_to_string("/proc/loadavg")?;
    let df = Command::new("df").arg("--output=fstype").arg(options.private_dir()?.path()).output();
    let df = df.map(|df| String::from_utf8_lossy(&df.stdout).into_owned()).unwrap_or_default();
    let build = if cfg!(debug_assertions) { "debug" } else { "release" };
    Ok(format!(
        "# Benchmark\n\n| Setting | Value |\n|---|---|\n\
         | Hardware | {cores} cores ({cpu}), {memory:.0} GiB |\n\
         | System | Linux {}, {}, load {} at the start |\n\
         | triggerd | {}, {build} build, window of {} messages |\n\
         | Repeats | {} |\n| Scale | {} |\n\n{LEGEND}\n",
        kernel.trim(),
        df.lines().nth(1).unwrap_or("unknown file system"),
        load.split(' ').next().unwrap_or_default(),
        env!("CARGO_PKG_VERSION"),
        options.window,
        options.repeats,
        options.scale,
    ))
}

/// A virtual machine may hand its free memory back to the host, and the page cache then takes
/// several times as long to grow. Memory that was just in use gives each writer the same start.
pub fn warm_memory(amount: Amount) {
    let bytes = match amount {
        Amount::Messages(count) => count as usize * BODY_BYTES,
        Amount::Mib(count) => (count as usize) << 20,
    };
    black_box(vec![1u8; bytes + bytes / 4]);
}

/// Appends each part to a new file and syncs it, and returns the time that each took.
pub fn write_and_sync(options: &Options, parts: impl Iterator<Item = Bytes>) -> Result<Latencies> {
    let dir = options.private_dir()?;
    let mut file = File::create(dir.path().join("data"))?;
    let timed = |part: Bytes| {
        let started = Instant::now();
        file.write_all(&part)?;
        file.sync_data()?;
        Ok(started.elapsed())
    };
    parts.map(timed).collect()
}

/// The most that the disk takes: one thread appends the parts while another keeps syncing.
pub fn write_beside_sync(
    options: &Options,
    mut parts: impl Iterator<Item = Bytes> + Send,
) -> Result<Duration> {
    let dir = options.private_dir()?;
    let (file, started) = (File::create(dir.path().join("data"))?, Instant::now());
    thread::scope(|scope| {
        let writer = scope.spawn(|| parts.try_for_each(|part| (&file).write_all(&part)));
        while !writer.is_finished() {
            file.sync_data()?;
        }
        writer.join().map_err(|_| anyhow!("the writer failed"))??;
        file.sync_data()?;
        Ok(started.elapsed())
    })
}
