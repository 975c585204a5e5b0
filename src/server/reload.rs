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

use super::{config::Config, declared::Declared, outline::Outline};
use crate::{
    access::Users,
    api::{Api, Configuration},
    error::{Error, Reason, Result},
    file_watch::FileWatch,
    proto::ConfigurationStatus,
};

/// A changed file is read once it has stayed the same for this long, and one that is only the
/// start of what it was for longer, since it may be half written.
const STILLNESS: Duration = Duration::from_secs(1);
const STILLNESS_IF_CUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How long the start waits for the definitions, in case a broker or store is away.
const START_PATIENCE: Duration = Duration::from_secs(10);

pub struct Reloader {
    path: Option<PathBuf>,
    /// What was last read, whatever became of it.
    text: Vec<u8>,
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
        let text = path.map(Config::text).transpose()?.unwrap_or_default();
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
            text,
            declared: Declared::of(&config),
            refusal: None,
            obstacle: None,
            status,
            requests,
            hangups,
        };
        Ok((reloader, config, Configuration { status: shown, reloads }))
    }

    /// Puts the definitions in force, and then follows the file until the server drains.
    pub async fn start(self, api: &Api, users: Arc<Users>, draining: CancellationToken) {
        let (changed, changes) = watch::channel(());
        if let Some(path) = self.path.clone() {
            let watching = watch_file(path, self.text.clone(), changed);
            api.context.tasks.spawn(draining.clone().run_until_cancelled_owned(watching));
        }
        let mut status = self.status.subscribe();
        api.context.tasks.spawn(self.run(api.clone(), users, changes, draining));
        let _ = timeout(START_PATIENCE, status.changed()).await;
    }

    async fn run(
        mut self,
        api: Api,
        users: Arc<Users>,
        mut changes: watch::Receiver<()>,
        draining: CancellationToken,
    ) {
        self.converge(&api).await;
        loop {
            tokio::select! {
                biased;
                () = draining.cancelled() => return,
                Some(reply) = self.requests.recv() => {
                    let _ = reply.send(self.reload(&api, &users).await);
                }
                Some(()) = self.hangups.recv() => {
                    if let Err(cause) = self.reload(&api, &users).await {
                        tracing::warn!(%cause, "ignoring SIGHUP");
                    }
                }
                Ok(()) = changes.changed() => {
                    let text = self.path.as_deref().map(Config::text).and_then(Result::ok);
                    if self.refusal.is_some() || text.as_ref() != Some(&self.text) {
                        let _ = self.reload(&api, &users).await;
                    }
                }
                () = sleep(RETRY_PAUSE), if self.obstacle.is_some() => self.converge(&api).await,
            }
        }
    }

    async fn reload(&mut self, api: &Api, users: &Users) -> Result<ConfigurationStatus> {
        let absent = || Reason::WrongState.because("the server has no configuration file to read");
        let path = self.path.clone().ok_or_else(absent)?;
        self.status.send_modify(|status| status.read_time = Some(SystemTime::now().into()));
        self.refusal = self.accept(&path, api, users).err().map(|cause| cause.to_string());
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
        Ok(status)
    }

    /// A failure changes nothing.
    fn accept(&mut self, path: &Path, api: &Api, users: &Users) -> Result<()> {
        self.text = Config::text(path)?;
        let config = Config::parse(path, &self.text)?;
        let empty = || Reason::InvalidArgument.because(format!("{} is empty", path.display()));
        let needs_restart =
            self.started_with.differences(&Outline::of(&self.text)?.ok_or_else(empty)?);
        self.status.send_modify(|status| status.needs_restart = needs_restart);
        let declared = Declared::of(&config);
        declared.check_follows(&self.declared)?;
        declared.check(&api.context, api.triggers.services())?;
        users.replace(config.users()?)?;
        self.declared = declared;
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

/// Marks `changed` whenever the file has changed and come to rest.
async fn watch_file(path: PathBuf, started_with: Vec<u8>, changed: watch::Sender<()>) {
    let watched = path.clone();
    let mut watch = FileWatch::new(move || vec![watched.clone()]).await;
    let mut known = Some(started_with);
    loop {
        let mut found = tokio::fs::read(&path).await.ok();
        while found != known {
            sleep(stillness(known.as_deref(), found.as_deref())).await;
            let again = tokio::fs::read(&path).await.ok();
            if std::mem::replace(&mut found, again) == found {
                known.clone_from(&found);
                changed.send_replace(());
            }
        }
        watch.changed().await;
    }
}

fn stillness(known: Option<&[u8]>, found: Option<&[u8]>) -> Duration {
    match known.zip(found) {
        Some((known, found)) if known.starts_with(found) => STILLNESS_IF_CUT,
        _ => STILLNESS,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_may_be_half_written_must_rest_longer() {
        let known = Some(&b"triggers:\n  a: {}\n  b: {}\n"[..]);
        assert_eq!(stillness(known, Some(b"triggers:\n  a: {}\n")), STILLNESS_IF_CUT);
        assert_eq!(stillness(known, Some(b"triggers:\n  b: {}\n")), STILLNESS);
    }
}
