//! One connection's agent: what an operator has set, and what it shows.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use prost::Message as _;
use prost_types::Timestamp;
use tokio::sync::watch;

use super::{books::Books, marks::Senders, settings::Settings, spool::Spool};
use crate::{
    budget::Budget,
    connection::Connection,
    definition::{self, check_etag, new_etag},
    error::{Error, Reason, Result, quote},
    message::random_token,
    producer::Producer,
    proto::{self, AgentActivity, AgentSettings, AgentStatus},
    state::{Kind, State},
};

const KEY_PREFIX: &str = "agent/";

/// What all agents of a server share.
pub struct Site {
    pub state: Arc<dyn State>,
    pub budget: Budget,
    pub producer: Producer,
    /// To the embedded broker, which has the error queues and the senders' positions.
    pub local: Arc<Connection>,
    pub(super) senders: Senders,
}

/// What is stored of an agent.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Record {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    settings: Option<AgentSettings>,
    /// What the configuration file said last; absent if the agent did not send.
    #[prost(message, optional, tag = "3")]
    pub configured: Option<AgentSettings>,
    /// Empty for the data directory.
    #[prost(string, tag = "4")]
    pub paging_directory: String,
    #[prost(string, tag = "5")]
    etag: String,
    #[prost(enumeration = "AgentActivity", repeated, tag = "6")]
    paused: Vec<i32>,
    #[prost(uint64, tag = "7")]
    quota_generation: u64,
    /// Tells this agent from others at the far side.
    #[prost(string, tag = "8")]
    pub(super) sender: String,
}

pub struct Agent {
    pub name: String,
    pub(super) site: Arc<Site>,
    pub(super) desk: Mutex<Desk>,
    /// Tells the forwarder of new settings and pauses. The value counts the requests to retry.
    pub(super) changes: watch::Sender<u64>,
    pub(super) spool: OnceLock<Spool>,
    changing: tokio::sync::Mutex<()>,
}

pub(super) struct Desk {
    pub record: Record,
    pub settings: Arc<Settings>,
    pub books: Books,
    /// The last one given to a message.
    pub sequence: u64,
    /// The counters, the last error and the like.
    pub status: AgentStatus,
}

impl Site {
    pub fn new(state: Arc<dyn State>, budget: Budget, local: Arc<Connection>) -> Arc<Self> {
        let (producer, senders) = (Producer::new(budget.clone()), Senders::default());
        Arc::new(Self { state, budget, producer, local, senders })
    }

    /// The stored agents, also those whose connections are gone.
    pub async fn records(&self) -> Result<Vec<Record>> {
        definition::load_prefixed(&*self.state, Kind::Setting, KEY_PREFIX).await
    }

    async fn store(&self, record: &Record) -> Result<()> {
        let key = format!("{KEY_PREFIX}{}", record.name);
        definition::store(&*self.state, Kind::Setting, &key, Some(record.encode_to_vec())).await
    }
}

impl Record {
    fn set_settings(&mut self, settings: Option<AgentSettings>) {
        let quota = |settings: &Option<AgentSettings>| settings.as_ref()?.messages_maximum;
        self.quota_generation += u64::from(quota(&self.settings) != quota(&settings));
        (self.settings, self.etag) = (settings, new_etag());
    }

    pub(super) fn pauses(&self, activity: AgentActivity) -> bool {
        self.paused.contains(&activity.into())
    }
}

impl Agent {
    /// Settings that were changed live hold until the file's own change.
    pub async fn load(
        site: Arc<Site>,
        name: &str,
        stored: Option<Record>,
        configured: Option<AgentSettings>,
        paging_directory: String,
    ) -> Result<Arc<Self>> {
        let new = || Record { name: name.into(), etag: new_etag(), ..Record::default() };
        let mut record = stored.clone().unwrap_or_else(new);
        if record.configured != configured {
            record.set_settings(configured.clone());
            record.configured = configured;
        }
        if record.configured.is_none() {
            record.paused.retain(|&activity| activity == i32::from(AgentActivity::Receiving));
        }
        record.paging_directory = paging_directory;
        if record.configured.is_some() && record.sender.is_empty() {
            record.sender = random_token();
        }
        let settings =
            Settings::new(&record.settings.clone().unwrap_or_default(), site.budget.bytes())?;
        if stored.map_or(record.configured.is_some(), |stored| stored != record) {
            site.store(&record).await?;
        }
        let mut books = Books::default();
        books.begin_generation(record.quota_generation);
        let (settings, status) = (Arc::new(settings), AgentStatus::default());
        Ok(Arc::new(Self {
            name: name.into(),
            site,
            desk: Mutex::new(Desk { record, settings, books, sequence: 0, status }),
            changes: watch::Sender::new(0),
            spool: OnceLock::new(),
            changing: Default::default(),
        }))
    }

    pub async fn describe(&self) -> Result<proto::Agent> {
        let mut agent = {
            let Desk { record, settings, books, status, .. } = &*self.desk.lock();
            let status = AgentStatus {
                paused: record.paused.clone(),
                bytes: books.bytes,
                over_threshold: books.is_over_threshold(),
                ..status.clone()
            };
            let settings = self.applicable(settings.describe());
            let (name, etag) = (self.name.clone(), record.etag.clone());
            proto::Agent { name, settings: Some(settings), etag, status: Some(status) }
        };
        if let Some((spool, status)) = self.spool.get().zip(agent.status.as_mut()) {
            spool.describe(status).await?;
        }
        Ok(agent)
    }

    /// Replaces the settings with what `change` makes of them. Not cancel-safe.
    pub async fn update(
        &self,
        etag: &str,
        change: impl FnOnce(AgentSettings) -> Result<AgentSettings>,
        validate_only: bool,
    ) -> Result<proto::Agent> {
        let _changing = self.changing.lock().await;
        let mut record = self.desk.lock().record.clone();
        check_etag(etag, &record.etag)?;
        let given = change(record.settings.clone().unwrap_or_default())?;
        if self.spool.get().is_none() && given != self.applicable(given.clone()) {
            return Err(self.does_not_send().at("settings"));
        }
        let settings = Settings::new(&given, self.site.budget.bytes());
        let settings = settings.map_err(|error| error.at("settings"))?;
        if validate_only {
            let settings = Some(self.applicable(settings.describe()));
            return Ok(proto::Agent { settings, ..self.describe().await? });
        }
        record.set_settings(Some(given));
        self.adopt(record, Arc::new(settings)).await
    }

    /// Not cancel-safe.
    pub async fn set_paused(&self, activity: i32, paused: bool) -> Result<proto::Agent> {
        match AgentActivity::try_from(activity).unwrap_or_default() {
            AgentActivity::Unspecified => {
                return Err(Error::invalid("activity", "give incoming, forwarding or receiving"));
            }
            AgentActivity::Receiving => {}
            _ if self.spool.get().is_some() => {}
            _ => return Err(self.does_not_send().at("activity")),
        }
        let _changing = self.changing.lock().await;
        let mut record = self.desk.lock().record.clone();
        record.paused.retain(|&other| other != activity);
        record.paused.extend(paused.then_some(activity));
        record.paused.sort_unstable();
        self.adopt(record, self.settings()).await
    }

    pub async fn retry_now(&self) -> Result<proto::Agent> {
        if self.spool.get().is_none() {
            return Err(self.does_not_send());
        }
        if self.pauses(AgentActivity::Forwarding) {
            return Err(Reason::WrongState.because("forwarding is paused; resume it instead"));
        }
        self.changes.send_modify(|requests| *requests += 1);
        self.describe().await
    }

    async fn adopt(&self, record: Record, settings: Arc<Settings>) -> Result<proto::Agent> {
        self.site.store(&record).await?;
        self.with_books(|desk| {
            desk.books.begin_generation(record.quota_generation);
            (desk.record, desk.settings) = (record, settings);
        });
        self.changes.send_modify(|_| {});
        self.describe().await
    }

    fn applicable(&self, settings: AgentSettings) -> AgentSettings {
        if self.spool.get().is_some() {
            return settings;
        }
        let AgentSettings { notes, logging_enabled, .. } = settings;
        AgentSettings { notes, logging_enabled, ..Default::default() }
    }

    fn does_not_send(&self) -> Error {
        Reason::Unsupported.because(format!(
            "the agent {} only receives; give its connection forward in the configuration",
            quote(&self.name)
        ))
    }

    pub(super) fn settings(&self) -> Arc<Settings> {
        self.desk.lock().settings.clone()
    }

    pub(super) fn pauses(&self, activity: AgentActivity) -> bool {
        self.desk.lock().record.pauses(activity)
    }

    pub(super) fn note_failure(&self, cause: &Error, next_retry: Option<Timestamp>) {
        let status = &mut self.desk.lock().status;
        (status.last_error, status.next_retry_time) = (cause.to_string(), next_retry);
    }

    /// Changes the books or their limits, and logs the crossing of a threshold.
    pub(super) fn with_books<T>(&self, change: impl FnOnce(&mut Desk) -> T) -> T {
        let desk = &mut *self.desk.lock();
        let result = change(desk);
        let (agent, messages, bytes) = (&self.name, desk.books.messages, desk.books.bytes);
        match desk.books.poll_threshold(&desk.settings) {
            Some(true) => {
                tracing::warn!(agent, messages, bytes, "the backlog is over its threshold")
            }
            Some(false) => tracing::info!(agent, messages, bytes, "the backlog is low again"),
            None => {}
        }
        result
    }
}

/// The refusal of an activity that an operator has paused.
pub(super) fn paused(agent: &str, activity: &str) -> Error {
    let agent = quote(agent);
    Reason::Paused.because(format!("{activity} is paused on the agent {agent}; resume it"))
}
