//! Servers as child processes, and waiting for them.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures_util::{Stream, StreamExt};
use regex::Regex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::time::{sleep, timeout};

/// How long any one step may take before the run counts as stuck.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A server to measure.
pub struct Process {
    /// Leads a process group of its own, which is killed on drop.
    child: Option<Child>,
    log: PathBuf,
    pub pid: u32,
}

/// Runs `program` so that it ends with this thread, even if the benchmark is killed.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program);
    command
}

pub fn is_installed(program: &str) -> bool {
    Command::new(program).arg("--version").output().is_ok()
}

impl Process {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Result<Self> {
        let output = File::create(&log)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
        let child = command.spawn().with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self { pid: child.id(), child: Some(child), log })
    }

    /// A process that something else started and will end.
    pub fn watch(pid: u32, log: PathBuf) -> Self {
        Self { child: None, log, pid }
    }

    /// Waits until the log matches `pattern`, and returns its first group.
    pub async fn logged(&mut self, pattern: &str) -> Result<String> {
        let pattern = Regex::new(pattern)?;
        let found = until(async || {
            if let Some(child) = &mut self.child
                && let Some(status) = child.try_wait()?
            {
                bail!("the server ended with {status}");
            }
            Ok(pattern.captures(&self.log()).map(|groups| groups[1].to_owned()))
        });
        let found = found.await;
        found.with_context(|| format!("no `{pattern}` in the log:\n{}", self.log_tail()))
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(10)..].join("\n") + "\n"
    }

    pub fn dir(&self) -> &Path {
        self.log.parent().unwrap_or(&self.log)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let Some(child) = &mut self.child else { return };
        // Both fail only if it has ended already.
        let _ = kill_process_group(Pid::from_child(child), Signal::KILL);
        let _ = child.wait();
    }
}

/// Polls `probe` until it has a value.
pub async fn until<T>(mut probe: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    patiently(async {
        loop {
            if let Some(value) = probe().await? {
                return anyhow::Ok(value);
            }
            sleep(Duration::from_millis(2)).await;
        }
    })
    .await
}

/// The next item of a stream that must have one.
pub async fn next<T, E: Into<anyhow::Error>>(
    stream: &mut (impl Stream<Item = Result<T, E>> + Unpin),
) -> Result<T> {
    patiently(async { stream.next().await.context("the stream ended early")?.map_err(Into::into) })
        .await
}

pub async fn patiently<T, E: Into<anyhow::Error>>(
    step: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let result = timeout(PATIENCE, step).await;
    result.with_context(|| format!("stuck for {PATIENCE:?}"))?.map_err(Into::into)
}
