//! The metrics of the process and its disks.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use rustix::process::{Resource, getrlimit};

use crate::{
    error::{Error, Result},
    forward::Agents,
    message::time,
    telemetry::sheet::Sheet,
};

/// The unit of the times in `/proc/self/stat`.
const TICKS_A_SECOND: f64 = 100.0;
/// A directory with more files than this is not added up.
const MAX_FILES: usize = 20_000;

pub static STARTED_MILLIS: LazyLock<i64> = LazyLock::new(time::now_millis);

pub async fn survey(data_dir: PathBuf, agents: Arc<Agents>) -> Result<Sheet> {
    let reading = tokio::task::spawn_blocking(move || {
        let mut sheet = Sheet::default();
        report_process(&mut sheet);
        report_disk(&mut sheet, "data", &data_dir);
        for agent in agents.iter() {
            if let Some(dir) = agent.directory().filter(|dir| !dir.starts_with(&data_dir)) {
                report_disk(&mut sheet, &format!("paging/{}", agent.name), dir);
            }
        }
        sheet
    });
    reading.await.map_err(|_| Error::shutting_down())
}

fn report_disk(sheet: &mut Sheet, label: &str, dir: &Path) {
    let labels = [("directory", label)];
    if let Ok(disk) = rustix::fs::statvfs(dir) {
        let bytes = |blocks: u64| blocks as f64 * disk.f_frsize as f64;
        let help = "The size of a directory's file system.";
        sheet.gauge("triggerd_disk_size_bytes", help, &labels, bytes(disk.f_blocks));
        let help = "What the server can still write there.";
        sheet.gauge("triggerd_disk_available_bytes", help, &labels, bytes(disk.f_bavail));
    }
    if let Some(used) = space_below(dir, &mut { MAX_FILES }) {
        sheet.gauge("triggerd_disk_used_bytes", "What the directory takes.", &labels, used as f64);
    }
}

/// Files come and go meanwhile, so one that cannot be read counts for nothing.
fn space_below(dir: &Path, files_left: &mut usize) -> Option<u64> {
    let mut bytes = 0;
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        *files_left = files_left.checked_sub(1)?;
        bytes += match entry.metadata() {
            Ok(found) if found.is_dir() => space_below(&entry.path(), files_left)?,
            found => found.map_or(0, |found| found.blocks() * 512),
        };
    }
    Some(bytes)
}

/// What needs `/proc` is left out on a system without it.
fn report_process(sheet: &mut Sheet) {
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    sheet.gauge("triggerd_build_info", "1, with the server's version.", &version, 1.0);
    if let Some(seconds) = cpu_seconds() {
        sheet.counter("process_cpu_seconds", "User and system time.", &[], seconds);
    }
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = |name: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(name))?;
        line.split_whitespace().next()?.parse::<f64>().ok()
    };
    let files = fs::read_dir("/proc/self/fd").ok().map(|files| files.count() as f64);
    let most_files = getrlimit(Resource::Nofile).current.map(|most| most as f64);
    for (name, help, value) in [
        ("process_start_time_seconds", "Since 1970.", Some(*STARTED_MILLIS as f64 / 1e3)),
        (
            "process_resident_memory_bytes",
            "Resident memory.",
            field("VmRSS:").map(|kib| kib * 1024.),
        ),
        ("process_threads", "Threads.", field("Threads:")),
        ("process_open_fds", "Open file descriptors.", files),
        ("process_max_fds", "The limit on file descriptors.", most_files),
    ] {
        value.into_iter().for_each(|value| sheet.gauge(name, help, &[], value));
    }
}

fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    times.map(|ticks| Some(ticks.parse::<f64>().ok()? / TICKS_A_SECOND)).sum()
}
