//! Times work, and reads what it cost the server from `/proc` and `/sys`.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::fs::{major, minor};

use crate::process::Process;

/// The unit of the times in `/proc/PID/stat`.
const TICK_MICROS: f64 = 10_000.0;

pub type Latencies = Vec<Duration>;

/// How much work was done.
#[derive(Clone, Copy)]
pub enum Amount {
    Messages(u64),
    Mib(u64),
}

impl Amount {
    fn units(self) -> f64 {
        let (Self::Messages(count) | Self::Mib(count)) = self;
        count as f64
    }

    pub fn rate(self, time: Duration) -> Sample {
        let unit = if matches!(self, Self::Mib(_)) { "MiB/s" } else { "messages/s" };
        Sample::of(self.units() / time.as_secs_f64(), unit)
    }
}

/// One measurement. Costs are for one message or MiB.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub value: f64,
    pub unit: &'static str,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
    pub cpu_micros: Option<f64>,
    pub peak_mib: Option<f64>,
    pub flushes: Option<f64>,
}

impl Sample {
    pub fn of(value: f64, unit: &'static str) -> Self {
        Self { value, unit, ..Self::default() }
    }

    pub fn time(time: Duration) -> Self {
        Self::of(millis(time), "ms")
    }

    /// The same work, with the server's peak memory as the figure.
    pub fn memory(self) -> Self {
        Self { value: self.peak_mib.unwrap_or(f64::NAN), unit: "MiB", ..self }
    }

    /// The same work, with the time for one message as the figure.
    pub fn cost(self) -> Self {
        Self { value: 1e6 / self.value, unit: "µs", ..self }
    }
}

/// Runs `work` against `server`. The figure is its rate.
pub async fn measure(
    server: &Process,
    amount: Amount,
    work: impl Future<Output = Result<Latencies>>,
) -> Result<Sample> {
    // Resets the peak to the present size.
    fs::write(format!("/proc/{}/clear_refs", server.pid), "5").context("cannot reset the peak")?;
    let (ticks, flushes) = (cpu_ticks(server.pid)?, disk_flushes(server.dir()));
    let started = Instant::now();
    let done = work.await;
    let (rate, units) = (amount.rate(started.elapsed()), amount.units());
    let mut latencies =
        done.with_context(|| format!("the server's log ends:\n{}", server.log_tail()))?;
    let ticks = cpu_ticks(server.pid)? - ticks;
    let flushes = disk_flushes(server.dir()).zip(flushes).map(|(after, before)| after - before);
    Ok(Sample {
        p50_ms: percentile(&mut latencies, 50).map(millis),
        p99_ms: percentile(&mut latencies, 99).map(millis),
        // Work that took less than a tick has no measurable cost.
        cpu_micros: (ticks > 0).then(|| ticks as f64 * TICK_MICROS / units),
        peak_mib: Some(peak_mib(server)?),
        flushes: flushes.map(|flushes| flushes as f64 / units),
        ..rate
    })
}

pub fn percentile(latencies: &mut [Duration], percent: usize) -> Option<Duration> {
    latencies.sort_unstable();
    latencies.get(latencies.len() * percent / 100).copied()
}

pub fn peak_mib(server: &Process) -> Result<f64> {
    proc_mib(&format!("/proc/{}/status", server.pid), "VmHWM")
}

pub fn proc_mib(path: &str, name: &str) -> Result<f64> {
    Ok(proc_field(path, name)?.trim_end_matches(" kB").parse::<f64>()? / 1024.0)
}

pub fn proc_field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path)?;
    let found = text.lines().filter_map(|line| line.split_once(':')).find(|f| f.0.trim() == name);
    Ok(found.with_context(|| format!("{path} has no {name}"))?.1.trim().to_owned())
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// User and system time, of ended threads too.
fn cpu_ticks(pid: u32) -> Result<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, after_name) = stat.rsplit_once(')').context("the process's stat has no name")?;
    after_name.split_whitespace().skip(11).take(2).map(|ticks| Ok(ticks.parse::<u64>()?)).sum()
}

/// Flush requests to the disk under `dir`; `None` where the kernel counts none for it.
fn disk_flushes(dir: &Path) -> Option<u64> {
    let device = fs::metadata(dir).ok()?.dev();
    let device = format!("/sys/dev/block/{}:{}", major(device), minor(device));
    let is_partition = Path::new(&device).join("partition").exists();
    let stat = fs::read_to_string(device + if is_partition { "/../stat" } else { "/stat" }).ok()?;
    stat.split_whitespace().nth(15)?.parse().ok().filter(|&flushes| flushes > 0)
}
