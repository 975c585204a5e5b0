//! The connections to one Redis, which are lost together.

use std::{collections::HashMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use redis::{Cmd, InfoDict, cmd};
use tokio::time::{sleep, timeout};

use super::{
    connection::{Connection, Dialer, pipeline},
    group::Member,
    inspect,
    naming::Naming,
    plain::Follower,
    reader::StreamReader,
    script::{self, Stream},
    sender::StreamSender,
};
use crate::{
    error::{Error, Result, quote},
    message::Destination,
    provider::{
        Backlog, Credit, Depth, Page, SubscriptionSpec,
        remote::{Reader, Sender, Session, missing, unavailable},
    },
};

const PING_PERIOD: Duration = Duration::from_secs(2);
const PING_LIMIT: Duration = Duration::from_secs(15);
const MAX_SPARES: usize = 64;

/// What readers still have to tell Redis when they end, by their names. It outlives a session.
pub type Farewells = Arc<Mutex<HashMap<String, Cmd>>>;

/// What a session shares with its readers.
pub struct Shared {
    dialer: Dialer,
    /// Carries all but sends and blocking reads.
    pub reading: Connection,
    pub queue_group: String,
    pub farewells: Farewells,
    /// Connections that readers no longer block on, so that a request need not open one.
    spares: Mutex<Vec<Connection>>,
}

pub struct RedisSession {
    shared: Arc<Shared>,
    sending: Connection,
    naming: Naming,
}

impl Shared {
    pub fn lease_millis(&self) -> u64 {
        self.dialer.settings.lease.as_millis() as u64
    }

    /// How often a reader looks for lapsed leases, and checks its own place.
    pub fn period(&self) -> Duration {
        (self.dialer.settings.lease / 4).clamp(Duration::from_millis(10), Duration::from_secs(1))
    }

    /// `None` for a plain subscription.
    pub fn group_of<'a>(&'a self, spec: &'a SubscriptionSpec) -> Option<&'a str> {
        if spec.destination.is_topic() { spec.durable.as_deref() } else { Some(&self.queue_group) }
    }

    pub async fn borrow_connection(&self) -> Result<Connection> {
        let spare = self.spares.lock().pop();
        match spare {
            Some(spare) if !spare.ended.is_cancelled() => Ok(spare),
            _ => self.dialer.dial().await,
        }
    }

    pub fn return_connection(&self, connection: Connection) {
        let mut spares = self.spares.lock();
        if spares.len() < MAX_SPARES {
            spares.push(connection);
        }
    }
}

impl RedisSession {
    pub async fn open(
        dialer: Dialer,
        queue_group: String,
        naming: Naming,
        farewells: Farewells,
    ) -> Result<Self> {
        let (reading, sending) = tokio::try_join!(dialer.dial(), dialer.dial())?;
        // Not every user may ask.
        let info: Option<InfoDict> = reading.ask(cmd("INFO")).await.ok();
        info.iter().try_for_each(check_server)?;
        reading.ask::<()>(script::load()).await?;
        // What the last session's readers held comes first again, and not only after its lease.
        let owed = pipeline(farewells.lock().values().cloned());
        reading.begin(owed).await?;
        farewells.lock().clear();
        // Last, or each failed attempt would repeat it.
        info.iter().for_each(warn_of_losses);
        let shared = Shared { dialer, reading, queue_group, farewells, spares: Mutex::default() };
        Ok(Self { shared: Arc::new(shared), sending, naming })
    }

    fn creates(&self) -> bool {
        self.shared.dialer.settings.create
    }

    async fn prepare(&self, connection: &Connection, stream: &Stream) -> Result<()> {
        let mut call = stream.call("prepare");
        call.arg(stream.kind).arg(&self.shared.queue_group).arg(self.creates());
        if connection.ask(call).await? { Ok(()) } else { Err(missing(stream.title())) }
    }

    async fn ping(&self) -> Result<()> {
        let ping = |connection: &Connection| connection.begin(pipeline([cmd("PING")]));
        let both = async { tokio::try_join!(ping(&self.shared.reading), ping(&self.sending)) };
        let silent = |_| unavailable("reach Redis", format_args!("no answer in {PING_LIMIT:?}"));
        timeout(PING_LIMIT, both).await.map_err(silent)?.map(drop)
    }
}

#[async_trait]
impl Session for RedisSession {
    async fn lost(&self) -> Error {
        let pinging = async {
            loop {
                sleep(PING_PERIOD).await;
                // Nothing checks a spare connection, so none is kept for long.
                self.shared.spares.lock().clear();
                if let Err(cause) = self.ping().await {
                    return cause;
                }
            }
        };
        let closed = || unavailable("reach Redis", "the connection was closed");
        tokio::select! {
            () = self.shared.reading.ended.cancelled() => closed(),
            () = self.sending.ended.cancelled() => closed(),
            cause = pinging => cause,
        }
    }

    async fn sender(&self, destination: &Destination) -> Result<Box<dyn Sender>> {
        let stream = Stream::of(destination);
        let if_gone = if destination.is_reply() {
            Ok(())
        } else {
            self.prepare(&self.sending, &stream).await?;
            Err(match self.creates() {
                true => unavailable("send", format_args!("the {} was deleted", stream.title())),
                false => missing(stream.title()),
            })
        };
        let max_body = super::max_message_bytes(&self.shared.dialer.settings);
        Ok(Box::new(StreamSender::new(self.sending.clone(), stream, max_body, if_gone)))
    }

    async fn reader(&self, spec: &SubscriptionSpec) -> Result<Box<dyn Reader>> {
        let (shared, stream) = (self.shared.clone(), Stream::of(&spec.destination));
        let (connection, name) = (shared.reading.clone(), self.naming.new_reader());
        if spec.destination.is_reply() {
            // No will, so that a reply is still there after a short break.
            let follower = Follower::start(connection, stream, None).await?;
            return Ok(Box::new(StreamReader::new(shared, name, follower)));
        }
        self.prepare(&connection, &stream).await?;
        let Some(group) = self.shared.group_of(spec) else {
            let follower = Follower::start(connection, stream, Some(name.clone())).await?;
            return Ok(Box::new(StreamReader::new(shared, name, follower).with_will()));
        };
        let mut join = stream.call("join");
        join.arg(group).arg(stream.kind).arg(self.creates());
        join.arg(&self.naming.any_start).arg(&self.naming.this_start);
        if !connection.ask::<bool>(join).await? {
            return Err(missing(format_args!("group {} in the {}", quote(group), stream.title())));
        }
        let member = Member::new(shared.clone(), stream, group.to_owned(), name.clone());
        Ok(Box::new(StreamReader::new(shared, name, member).with_will()))
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        self.shared.reading.ask(Stream::of(topic).call("unsubscribe").arg(durable).take()).await
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        inspect::destinations(&self.shared, after, limit).await
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        inspect::depth(&self.shared, destination).await
    }

    /// A subscription that is named like the queue's group is that group.
    async fn backlog_depth(&self, backlog: &Backlog) -> Result<Option<u64>> {
        let destination = match backlog.durable.as_ref() == Some(&self.shared.queue_group) {
            true => Destination::queue(backlog.destination.name()),
            false => backlog.destination.clone(),
        };
        Ok(self.depth(&destination).await?.and_then(|depth| depth.of(backlog)))
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        inspect::browse(&self.shared, backlog, token, credit).await
    }

    async fn close(&self) {
        self.shared.dialer.closed.cancel();
    }
}

/// Refuses a server that cannot work.
fn check_server(info: &InfoDict) -> Result<()> {
    let value = |name| info.get::<String>(name).unwrap_or_default();
    let refused = |cause| Err(unavailable("use this Redis", cause));
    if value("cluster_enabled") == "1" || value("redis_mode") == "sentinel" {
        return refused("Cluster and Sentinel are not supported; give the URL of a single primary");
    }
    if value("role") == "slave" {
        return refused("it is a replica; give the URL of its primary");
    }
    let major = value("redis_version").split('.').next().and_then(|major| major.parse().ok());
    if major.is_some_and(|major: u32| major < 7) {
        return refused("it is older than Redis 7; upgrade it");
    }
    Ok(())
}

fn warn_of_losses(info: &InfoDict) {
    let value = |name| info.get::<String>(name).unwrap_or_default();
    if value("aof_enabled") == "0" {
        tracing::warn!("Redis loses confirmed messages in a crash; set appendonly to yes");
    }
    if value("maxmemory") != "0" && value("maxmemory_policy").starts_with("allkeys") {
        tracing::warn!("Redis evicts streams when it is full; set maxmemory-policy to noeviction");
    }
}
