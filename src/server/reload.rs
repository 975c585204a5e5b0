//! Following the configuration file: its users, triggers and consumers change while the server runs.
//!
//! A file is first *accepted*, if nothing is wrong with it as such. Its users then apply at once.
//! Its definitions may have to wait, for a backlog or for other replicas, and are tried again until
//! they are in force.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::{mpsc, oneshot, watch},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    config::Config,
    declared::Declared,
    outline::Outline,
    reading::{self, Reading},
};
use crate::{
    access::Users,
    api::{Api, Configuration},
    error::{Error, Reason, Result},
    proto::ConfigurationStatus,
};

const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// After this the server takes calls although it is not ready, so that it can tell why.
const START_PATIENCE: Duration = Duration::from_secs(10);

pub struct Reloader {
    path: Option<PathBuf>,
    /// What was last read, whatever became of it.
    last: Reading,
    /// The text of the last file that was accepted.
    accepted: Vec<u8>,
    started_with: Outline,
    /// Those of the last file that was accepted.
    declared: Declared,
    /// Why the last file was not accepted.
    refusal: Option<String>,
    /// Why the definitions are not in force.
    obstacle: Option<String>,
    status: watch::Sender<ConfigurationStatus>,
    requests: mpsc::Receiver<oneshot::Sender<Result<ConfigurationStatus>>>,
    hangups: Signal,
}

impl Reloader {
    /// Reads the file for the start. From now on SIGHUP does not end the process.
    pub fn open(path: Option<&Path>) -> Result<(Self, Config, Configuration)> {
        let hangups = signal(SignalKind::hangup())
            .map_err(|cause| Error::io(Reason::Internal, "catch SIGHUP", &cause))?;
        let last = path.map(Reading::of).transpose()?.unwrap_or_default();
        let text = last.text.clone();
        let config = path.map(|path| Config::parse(path, &text)).transpose()?.unwrap_or_default();
        let (status, shown) = watch::channel(ConfigurationStatus {
            file: path.map(|path| path.display().to_string()).unwrap_or_default(),
            read_time: path.map(|_| SystemTime::now().into()),
            ..Default::default()
        });
        let (reloads, requests) = mpsc::channel(1);
        let reloader = Self {
            // A pipe cannot be read twice.
            path: path.filter(|path| path.is_file()).map(Path::to_owned),
            started_with: Outline::of(&text)?.unwrap_or_default(),
            last,
            accepted: text,
            declared: Declared::of(&config),
            refusal: None,
            obstacle: None,
            status,
            requests,
            hangups,
        };
        Ok((reloader, config, Configuration { status: shown, reloads }))
    }

    /// Puts the definitions in force, and then follows the file until the server drains. The
    /// token is cancelled once each definition has been made or has to wait.
    pub async fn start(
        self,
        api: &Api,
        users: Arc<Users>,
        draining: CancellationToken,
    ) -> CancellationToken {
        self.declared.subscribe_ahead(api).await;
        let (changed, changes) = watch::channel(Ok(self.last.clone()));
        if let Some(path) = self.path.clone() {
            let watching = reading::follow(path, self.last.text.clone(), changed);
            api.context.tasks.spawn(draining.clone().run_until_cancelled_owned(watching));
        }
        let ready = CancellationToken::new();
        api.context.tasks.spawn(self.run(api.clone(), users, changes, ready.clone(), draining));
        let _ = timeout(START_PATIENCE, ready.cancelled()).await;
        ready
    }

    async fn run(
        mut self,
        api: Api,
        users: Arc<Users>,
        mut changes: watch::Receiver<Result<Reading>>,
        ready: CancellationToken,
        draining: CancellationToken,
    ) {
        self.converge(&api).await;
        ready.cancel();
        loop {
            tokio::select! {
                biased;
                () = draining.cancelled() => return,
                Some(reply) = self.requests.recv() => {
                    let _ = reply.send(self.read_now(&api, &users, &mut changes).await);
                }
                Some(()) = self.hangups.recv() => {
                    if let Err(cause) = self.read_now(&api, &users, &mut changes).await {
                        tracing::warn!(%cause, "ignoring SIGHUP");
                    }
                }
                Ok(()) = changes.changed() => {
                    let rested = changes.borrow_and_update().clone();
                    let is_known = rested.as_ref().is_ok_and(|new| new.text == self.last.text);
                    if self.refusal.is_some() || !is_known {
                        let whole = rested.and_then(|new| self.check_whole(new));
                        self.reload(whole, &api, &users).await;
                    }
                }
                () = sleep(RETRY_PAUSE) => {
                    let awaits = !self.status.borrow().awaiting_replicas.is_empty();
                    if awaits || self.obstacle.is_some() || self.declared.is_outdated(&api.context) {
                        self.converge(&api).await;
                    }
                }
            }
        }
    }

    /// Whoever asks for a reload vouches that the file is whole.
    async fn read_now(
        &mut self,
        api: &Api,
        users: &Users,
        changes: &mut watch::Receiver<Result<Reading>>,
    ) -> Result<ConfigurationStatus> {
        let absent = || Reason::WrongState.because("the server has no configuration file to read");
        changes.mark_unchanged();
        let reading = Reading::of(self.path.as_deref().ok_or_else(absent)?);
        Ok(self.reload(reading, api, users).await)
    }

    /// Refuses what a writer that has stalled or failed may have left.
    fn check_whole(&self, new: Reading) -> Result<Reading> {
        if new.inode != self.last.inode || !new.looks_cut(&self.accepted) {
            return Ok(new);
        }
        Err(Reason::InvalidArgument.because(
            "the file was written in place and looks cut short; finish it, or if it is whole, run \
             `triggerd config reload`",
        ))
    }

    async fn reload(
        &mut self,
        reading: Result<Reading>,
        api: &Api,
        users: &Users,
    ) -> ConfigurationStatus {
        self.status.send_modify(|status| status.read_time = Some(SystemTime::now().into()));
        self.refusal = self.accept(reading, api, users).err().map(|cause| cause.to_string());
        if let Some(cause) = self.refusal.clone() {
            tracing::error!(cause, "cannot reload the configuration; keeping the old");
            self.status.send_modify(|status| status.error = cause);
        } else {
            self.obstacle = None;
            self.converge(api).await;
            if self.obstacle.is_none() {
                tracing::info!("reloaded the configuration");
            }
        }
        let status = self.status.borrow().clone();
        if !status.needs_restart.is_empty() {
            let settings = status.needs_restart.join(", ");
            tracing::warn!(settings, "these changes to the configuration take a restart");
        }
        status
    }

    /// A failure changes nothing.
    fn accept(&mut self, reading: Result<Reading>, api: &Api, users: &Users) -> Result<()> {
        self.last = reading?;
        let (path, text) = (self.path.clone().unwrap_or_default(), &self.last.text);
        let config = Config::parse(&path, text)?;
        let needs_restart = self.started_with.differences(&Outline::of_filled(&path, text)?);
        self.status.send_modify(|status| status.needs_restart = needs_restart);
        let declared = Declared::of(&config);
        declared.check_follows(&self.declared)?;
        declared.check(&api.context, api.triggers.services())?;
        users.replace(config.users()?)?;
        (self.declared, self.accepted) = (declared, text.clone());
        Ok(())
    }

    async fn converge(&mut self, api: &Api) {
        let (awaiting, obstacle) = match self.declared.put_in_force(api).await {
            Ok(awaiting) => (awaiting, None),
            Err(cause) => (Vec::new(), Some(cause.to_string())),
        };
        match (&self.obstacle, &obstacle) {
            (None, Some(cause)) => {
                tracing::error!(cause, "cannot apply the declared triggers and consumers yet");
            }
            (Some(_), None) => tracing::info!("applied the declared triggers and consumers"),
            _ => {}
        }
        self.obstacle = obstacle;
        let error = self.refusal.clone().or(self.obstacle.clone());
        self.status.send_modify(|status| {
            let read = |time: Option<prost_types::Timestamp>| time.map(|t| (t.seconds, t.nanos));
            let is_new = read(status.apply_time) < read(status.read_time);
            if error.is_none() && awaiting.is_empty() && is_new {
                status.apply_time = Some(SystemTime::now().into());
            }
            (status.error, status.awaiting_replicas) = (error.unwrap_or_default(), awaiting);
        });
    }
}
