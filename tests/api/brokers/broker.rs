//! A real server, run by `scripts/broker`, that the tests take turns with.

// Which helpers are used depends on the features.
#![allow(dead_code)]

use std::{
    collections::{BTreeMap, HashMap},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use tokio::sync::{Mutex, OwnedMutexGuard};
use triggerd::{
    error::Result,
    provider::{Provider, conformance::Harness, remote::Settings},
};
use url::Url;

use super::relay::Relay;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/broker");
/// Short, so that tests can see it pass.
pub const LEASE: Duration = Duration::from_secs(2);

static HOMES: parking_lot::Mutex<BTreeMap<&str, Arc<Mutex<Home>>>> =
    parking_lot::Mutex::new(BTreeMap::new());

/// One server's directory, for as long as the test program runs.
struct Home {
    name: &'static str,
    dir: PathBuf,
    /// Stops the server when its input closes, which happens however the program ends.
    _undertaker: Child,
}

/// The sole use of a running server. Earlier tests' destinations may be in it.
pub struct Broker {
    home: OwnedMutexGuard<Home>,
    env: HashMap<String, String>,
}

impl Home {
    fn new(name: &'static str) -> Self {
        let dir = tempfile::tempdir().unwrap().keep();
        let mut command = Command::new("sh");
        command.args(["-c", r#"trap '' INT; read -r _; "$0" kill "$1"; rm -rf "$1""#, SCRIPT]);
        command.arg(&dir).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { name, dir, _undertaker: command.spawn().unwrap() }
    }
}

impl Broker {
    pub async fn take(name: &'static str) -> Self {
        let mut broker = Self::lock(name).await;
        broker.start().await;
        broker
    }

    /// With nothing in it.
    pub async fn take_empty(name: &'static str) -> Self {
        let mut broker = Self::lock(name).await;
        broker.kill().await;
        std::fs::remove_dir_all(&broker.home.dir).unwrap();
        broker.start().await;
        broker
    }

    async fn lock(name: &'static str) -> Self {
        let new = || Arc::new(Mutex::new(Home::new(name)));
        let home = HOMES.lock().entry(name).or_insert_with(new).clone();
        Self { home: home.lock_owned().await, env: HashMap::new() }
    }

    /// Does nothing to a server that runs.
    pub async fn start(&mut self) {
        let env = self.script(&["start", self.home.name], &[]).await;
        let pairs = env.lines().filter_map(|line| line.split_once('='));
        self.env = pairs.map(|(key, value)| (key.into(), value.into())).collect();
    }

    pub async fn stop(&self) {
        self.script(&["stop"], &[]).await;
    }

    /// `kill -9`.
    pub async fn kill(&self) {
        self.script(&["kill"], &[]).await;
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    /// Runs the server's own admin tool.
    pub async fn ctl(&self, arguments: &[&str]) -> String {
        self.script(&["ctl"], arguments).await
    }

    /// One of the values that the script printed, such as `URL`.
    pub fn env(&self, key: &str) -> &str {
        &self.env[key]
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.home.dir.join(name)
    }

    /// The settings for the URL that `key` names.
    pub fn settings(&self, key: &str) -> Settings {
        Settings { lease: LEASE, ..Settings::new(self.env(key).parse().unwrap()) }
    }

    /// A connection to it, as the configuration file has it.
    pub fn connection(&self) -> String {
        format!("{{url: '{}', lease: {LEASE:?}}}", self.env("URL"))
    }

    /// A relay to the server at `url`, and the URL that leads through it. A server that tells its
    /// clients where to connect has a listener that names the relay.
    pub async fn relay(&self, mut url: Url) -> (Relay, Url) {
        let port = |key: &str| self.env.get(key).map(|port| port.parse().unwrap());
        let target = port("RELAYED_PORT").or(url.port()).unwrap();
        let relay = Relay::start(port("RELAY_PORT").unwrap_or(0), target).await;
        url.set_port(Some(relay.port)).unwrap();
        (relay, url)
    }

    async fn script(&self, before: &[&str], after: &[&str]) -> String {
        let mut command = tokio::process::Command::new(SCRIPT);
        let output = command.args(before).arg(&self.home.dir).args(after).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

type Open = fn(Settings) -> Result<Arc<dyn Provider>>;

/// Runs the conformance checks through a relay.
pub struct Relayed {
    relay: Relay,
    settings: Settings,
    open: Open,
    broker: Broker,
}

impl Relayed {
    /// `key` names the URL.
    pub async fn new(name: &'static str, key: &str, open: Open) -> Self {
        let broker = Broker::take(name).await;
        let mut settings = broker.settings(key);
        let relay;
        (relay, settings.url) = broker.relay(settings.url).await;
        Self { relay, settings, open, broker }
    }
}

#[async_trait]
impl Harness for Relayed {
    async fn open(&mut self) -> Arc<dyn Provider> {
        (self.open)(self.settings.clone()).unwrap()
    }

    async fn restart(&mut self) {
        self.broker.restart().await;
    }

    async fn cut(&mut self) {
        self.relay.cut().await;
    }
}
