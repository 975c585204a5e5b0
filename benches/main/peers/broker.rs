//! Real brokers, run by `scripts/broker`.

use std::{
    fmt,
    fs::{self, File},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use regex::Regex;
use tempfile::TempDir;
use url::Url;

use crate::{
    Options,
    process::{Process, until},
    report::Figures,
};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker");
/// Keeps a server until its input closes, which it does even if the benchmark is killed.
const KEEP: &str = r#""$0" start "$1" "$2" && read -r _; "$0" kill "$2""#;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    Artemis,
    Kafka,
    Nats,
    Postgres,
    Rabbitmq,
    Redis,
}

impl Kind {
    pub fn runs_on_jvm(self) -> bool {
        matches!(self, Self::Artemis | Self::Kafka)
    }

    /// Finds the version in the server's log.
    fn version_pattern(self) -> &'static str {
        match self {
            Self::Artemis => r"Message Broker version (\S+)",
            Self::Kafka => r"Kafka version: (\S+)",
            Self::Nats => r"Version: +(\S+)",
            Self::Postgres => r"starting PostgreSQL (\S+)",
            Self::Rabbitmq => r"Starting RabbitMQ (\S+ on Erlang \S+)",
            Self::Redis => r"Redis version=([^,]+)",
        }
    }

    fn why_left_out(self, options: &Options) -> Option<&'static str> {
        if options.no_peers {
            Some("--no-peers")
        } else if !options.brokers.is_empty() && !options.brokers.contains(&self) {
            Some("not among --brokers")
        } else if self == Self::Kafka && !cfg!(feature = "kafka") {
            Some("needs `--features kafka`")
        } else {
            None
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Artemis => "Artemis",
            Self::Kafka => "Kafka",
            Self::Nats => "NATS",
            Self::Postgres => "Postgres",
            Self::Rabbitmq => "RabbitMQ",
            Self::Redis => "Redis",
        })
    }
}

/// A fresh server, which is killed on drop.
pub struct Broker {
    pub kind: Kind,
    /// As triggerd takes it, with a user and a password.
    pub url: Url,
    pub process: Process,
    _keeper: Keeper,
    /// Last, so that it outlives the server.
    _dir: TempDir,
}

impl Broker {
    /// Notes the server's version in `figures`, or why there is none.
    pub async fn start(
        kind: Kind,
        options: &Options,
        figures: &mut Figures,
    ) -> Result<Option<Self>> {
        if let Some(reason) = kind.why_left_out(options) {
            figures.note(format!("{kind}: not run ({reason})"));
            return Ok(None);
        }
        let (name, dir) = (kind.to_string().to_lowercase(), options.private_dir()?);
        let (home, output) = (dir.path().join(&name), dir.path().join("output"));
        let file = File::create(&output)?;
        let mut command = Command::new("sh");
        command.args(["-c", KEEP, SCRIPT, &name]).arg(&home).env("TRIGGERD_BROKERS_FAST", "1");
        // A group of its own keeps Ctrl-C from it.
        command.stdin(Stdio::piped()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let mut keeper = Keeper(command.spawn().context("cannot run sh")?);
        let started = until(async || {
            let has_ended = keeper.0.try_wait()?.is_some();
            let said = fs::read_to_string(&output)?;
            Ok((has_ended || said.contains("\nPID=")).then_some((has_ended, said)))
        });
        let (has_ended, said) = started.await.with_context(|| format!("starting {kind}"))?;
        if has_ended && said.contains(&format!("{name} is not installed")) {
            figures.note(format!("{kind}: not run (needs `scripts/broker install {name}`)"));
            return Ok(None);
        }
        ensure!(!has_ended, "{kind} did not start:\n{said}");

        let values = fs::read_to_string(home.join("env"))?;
        let value = |key| {
            let found = values.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
            found.with_context(|| format!("scripts/broker gave no {key}"))
        };
        let process = Process::watch(value("PID")?.parse()?, home.join("log"));
        let log = process.log();
        let version = Regex::new(kind.version_pattern())?.captures(&log);
        figures.note(format!("{kind}: {}", version.as_ref().map_or("unknown version", |v| &v[1])));
        Ok(Some(Self { kind, url: value("URL")?.parse()?, process, _keeper: keeper, _dir: dir }))
    }
}

/// The shell that runs [`KEEP`].
struct Keeper(Child);

impl Drop for Keeper {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.0.wait();
    }
}
