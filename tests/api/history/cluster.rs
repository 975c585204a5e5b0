//! The processes of a run, and the faults that befall them.
//!
//! Clients reach the server directly or through a relay. The server and the edge reach a real
//! broker through another; with the embedded broker, that one leads from the edge to the server.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use rand::{RngExt, rngs::StdRng};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::time::sleep;

use super::{
    flow::Stage,
    power::{Mains, files_below, forget_unsynced},
    record::Fault,
};
use crate::{
    brokers::{broker::Broker, relay::Relay},
    harness::{BINARY, Server, eventually, message},
};

pub const EMBEDDED: &str = "embedded";
const BINARY_VARIABLE: &str = "TRIGGERD_TEST_BINARY";

pub struct Cluster {
    pub server: Server,
    pub edge: Server,
    pub to_server: Relay,
    link: Relay,
    broker: Option<Broker>,
    shared_store: TempDir,
    mains: Mains,
    /// The logs of the servers' earlier lives.
    pub earlier_logs: String,
    /// How many power cuts found unsynced data to take.
    pub cuts_that_took_data: u32,
}

impl Cluster {
    /// `name` is that of a server of `scripts/broker`, or [`EMBEDDED`].
    pub async fn start(name: &'static str, mains: Mains) -> Self {
        let (server, edge) = (Server::unstarted(""), Server::unstarted(""));
        let relay = || Relay::with_limits(0, server.address.parse().unwrap(), || u64::MAX);
        let (to_server, shared_store) = (relay().await, TempDir::new().unwrap());
        let (broker, link, near, far);
        if name == EMBEDDED {
            (broker, link) = (None, relay().await);
            near = "url: 'embedded://'".to_owned();
            far = format!("url: 'triggerd://127.0.0.1:{}'", link.port);
        } else {
            let (real, url) = (Broker::take_empty(name).await, shared_store.path().display());
            let store = format!("max_message_size: 1MiB, body_store: {{url: 'file://{url}'}}");
            let url;
            (link, url) = real.relay(real.settings("URL").url).await;
            near = format!("url: '{url}', lease: 6s, {store}");
            (broker, far) = (Some(real), near.clone());
        }
        let far = format!("{far}, forward: {{retry_delay_base: 25ms}}");
        for (server, connection) in [(&server, near), (&edge, far)] {
            let yaml = format!("single_replica: true\nconnections:\n  default: {{{connection}}}\n");
            fs::write(server.dir.path().join("config.yaml"), yaml).unwrap();
        }
        let (earlier_logs, cuts_that_took_data) = Default::default();
        Self {
            server,
            edge,
            to_server,
            link,
            broker,
            shared_store,
            mains,
            earlier_logs,
            cuts_that_took_data,
        }
    }

    pub async fn boot(&mut self) {
        boot(&mut self.server, &self.mains).await;
        boot(&mut self.edge, &self.mains).await;
    }

    /// Returns once what was struck runs again.
    pub async fn inflict(&mut self, fault: Fault, stage: &Stage, dice: &mut StdRng) {
        use Fault::*;
        let (since, length) = (stage.now(), Duration::from_millis(dice.random_range(20..200)));
        match fault {
            KillServer | StopServer | CutServerPower | KillEdge | CutEdgePower => {
                self.restart(fault, dice).await;
            }
            PauseServer => pause(self.server.pid(), length).await,
            KillClients => drop(stage.kills.fetch_add(1, Relaxed)),
            KillServerAndClients => {
                let _asleep = stage.awake.write().await;
                sleep(length).await;
                for name in ["serial", "grouped"] {
                    eventually(async || {
                        (self.server.trigger_status(name).await.running > 0).then_some(())
                    })
                    .await;
                }
                // Its confirmation follows the acknowledgements before it to the disk.
                self.server.send("barrier", [message("")]).await;
                stage.kills.fetch_add(1, Relaxed);
                self.restart(fault, dice).await;
            }
            PauseClients => {
                let _asleep = stage.awake.write().await;
                sleep(length).await;
            }
            CutClients => self.to_server.cut().await,
            CutLink => self.link.cut().await,
            KillBroker => {
                let broker = self.broker.as_mut().unwrap();
                broker.kill().await;
                broker.start().await;
            }
            PauseBroker => {
                pause(self.broker.as_ref().unwrap().env("PID").parse().unwrap(), length).await;
            }
        }
        stage.note_outage(fault, since);
    }

    async fn restart(&mut self, fault: Fault, dice: &mut StdRng) {
        let at_edge = matches!(fault, Fault::KillEdge | Fault::CutEdgePower);
        let server = if at_edge { &mut self.edge } else { &mut self.server };
        match fault {
            Fault::StopServer => server.terminate().await,
            _ => server.kill(),
        }
        if let Fault::CutServerPower | Fault::CutEdgePower = fault {
            self.cuts_that_took_data += u32::from(forget_unsynced(&server.data_dir(), dice));
        }
        let log = server.log();
        assert!(!log.contains("panicked"), "{log}");
        self.earlier_logs += &format!("{log}-- {fault:?}\n");
        boot(server, &self.mains).await;
    }

    /// The bodies that the store keeps; of a shared store, those that its grace period will not end.
    pub fn kept_bodies(&self) -> usize {
        let mut bodies: Vec<PathBuf> = match self.broker {
            None => self.server.body_files().iter().map(|file| file.with_extension("")).collect(),
            Some(_) => {
                let mut references = files_below(&self.shared_store.path().join("references"));
                // A draft, which has an extension, refers to nothing.
                references.retain(|file| file.extension().is_none());
                references.retain(|file| !file.to_string_lossy().contains("/until-"));
                references.iter().filter_map(|file| file.parent().map(Path::to_owned)).collect()
            }
        };
        bodies.sort();
        bodies.dedup();
        bodies.len()
    }
}

async fn boot(server: &mut Server, mains: &Mains) {
    let mut command = Command::new(env::var_os(BINARY_VARIABLE).unwrap_or(BINARY.into()));
    command.args(server.serve_command().get_args());
    // Without a line for each dead letter.
    command.env("RUST_LOG", "warn,triggerd=info,triggerd::telemetry::watch=error");
    mains.plug_in(&mut command, &server.data_dir());
    server.boot_with(command).await;
}

async fn pause(pid: u32, length: Duration) {
    let pid = Pid::from_raw(pid as i32).unwrap();
    kill_process(pid, Signal::STOP).unwrap();
    sleep(length).await;
    kill_process(pid, Signal::CONT).unwrap();
}
