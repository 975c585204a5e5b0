//! One connection to a cluster, for as long as any of its brokers can be reached.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use rdkafka::{error::RDKafkaErrorCode as Code, producer::Producer};
use tokio::time::sleep;

use super::{
    cluster::{Cluster, answer_of, failure},
    config::{Config, REPLY_TOPIC, durable_prefix, topic_of},
    inspect,
    ledger::Seat,
    member::Member,
    reader::KafkaReader,
    replies::Replies,
    sender::KafkaSender,
    topics::{self, Partition, Use},
};
use crate::{
    error::{Error, Reason, Result, quote},
    message::Destination,
    provider::{
        Backlog, Credit, Depth, Page, SubscriptionSpec,
        remote::{Reader, Sender, Session},
    },
};

const PROBE_EVERY: Duration = Duration::from_secs(3);
/// The limit of the first probes is short, since one outlasts an attempt that has failed.
const FIRST_PROBE_LIMIT: Duration = Duration::from_secs(1);
const PROBE_LIMIT: Duration = Duration::from_secs(5);
/// A probe goes to any one broker, so one that fails proves little.
const MISSED_PROBES: usize = 3;

/// By topic and group. They outlast a session, since a lost one's members may still be leaving.
pub type Members = Mutex<HashMap<(String, String), Arc<Member>>>;

pub struct KafkaSession {
    cluster: Arc<Cluster>,
    members: Arc<Members>,
    replies: tokio::sync::Mutex<Option<Arc<Replies>>>,
    reply_topic_exists: Arc<AtomicBool>,
}

impl KafkaSession {
    pub async fn connect(config: Arc<Config>, members: Arc<Members>) -> Result<Self> {
        let cluster = tokio::task::spawn_blocking(|| Cluster::new(config)).await;
        let session = Self {
            cluster: Arc::new(cluster.map_err(|_| Error::shutting_down())??),
            members,
            replies: tokio::sync::Mutex::default(),
            reply_topic_exists: Arc::default(),
        };
        let answered = async {
            while session.probe(FIRST_PROBE_LIMIT).await.is_err() {
                sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            biased;
            cause = session.cluster.loss.cause.wait() => return Err(cause.clone()),
            () = answered => {}
        }
        Ok(session)
    }

    /// Asks something small. It also keeps the broker from closing an idle connection.
    async fn probe(&self, limit: Duration) -> Result<()> {
        let probing = self.cluster.run(move |cluster| {
            let clients = cluster.clients()?;
            // Its errors would pile up unread.
            while clients.inspector.poll(Duration::from_millis(1)).is_some() {}
            let answer = clients.producer.client().fetch_metadata(Some(REPLY_TOPIC), limit);
            answer.map(drop).map_err(|cause| failure("reach Kafka", cause))
        });
        probing.await
    }

    /// A seat at this process's member of the group.
    async fn seat(
        &self,
        (topic, group): (String, String),
        partitions: Vec<Partition>,
        from_end: bool,
    ) -> Result<(Arc<Member>, Seat)> {
        let key = (topic.clone(), group.clone());
        loop {
            let member = {
                let mut members = self.members.lock();
                members.retain(|_, member| !member.gone.is_cancelled());
                let Some(member) = members.get(&key) else {
                    let seat =
                        Member::start(&self.cluster, &topic, Some(group), partitions, from_end)?;
                    members.insert(key, seat.0.clone());
                    return Ok(seat);
                };
                member.clone()
            };
            match member.attach() {
                Ok(seat) => return Ok((member, seat)),
                // Until it has left, its successor would get no partition.
                Err(_) => member.gone.cancelled().await,
            }
        }
    }

    async fn plain_reader(&self, topic: &str) -> Result<KafkaReader> {
        let partitions = topics::ensure(&self.cluster, topic, Use::Reading).await?;
        KafkaReader::start(Member::start(&self.cluster, topic, None, partitions, true)?).await
    }

    async fn replies(&self) -> Result<Arc<Replies>> {
        let mut slot = self.replies.lock().await;
        if let Some(replies) = slot.as_ref().filter(|replies| !replies.has_ended()) {
            return Ok(replies.clone());
        }
        Ok(slot.insert(Replies::start(self.plain_reader(REPLY_TOPIC).await?)).clone())
    }

    fn member(&self, topic: &str, group: &str) -> Option<Arc<Member>> {
        self.members.lock().get(&(topic.to_owned(), group.to_owned())).cloned()
    }
}

#[async_trait]
impl Session for KafkaSession {
    async fn lost(&self) -> Error {
        let silence = async {
            let mut missed = 0;
            loop {
                sleep(PROBE_EVERY).await;
                match self.probe(PROBE_LIMIT).await {
                    Ok(()) => missed = 0,
                    Err(cause) if missed + 1 == MISSED_PROBES => return cause,
                    Err(_) => missed += 1,
                }
            }
        };
        tokio::select! {
            cause = self.cluster.loss.cause.wait() => cause.clone(),
            cause = silence => cause,
        }
    }

    async fn sender(&self, destination: &Destination) -> Result<Box<dyn Sender>> {
        let (topic, exists) = (topic_of(destination)?, &self.reply_topic_exists);
        if !destination.is_reply() || !exists.load(Ordering::Relaxed) {
            topics::ensure(&self.cluster, &topic, Use::Sending).await?;
            exists.fetch_or(destination.is_reply(), Ordering::Relaxed);
        }
        let reply = destination.is_reply().then(|| (destination.clone(), exists.clone()));
        Ok(Box::new(KafkaSender { cluster: self.cluster.clone(), topic, reply }))
    }

    async fn reader(&self, spec: &SubscriptionSpec) -> Result<Box<dyn Reader>> {
        let SubscriptionSpec { destination, durable, .. } = spec;
        if destination.is_reply() {
            return Ok(Box::new(self.replies().await?.reader(destination)));
        }
        let topic = topic_of(destination)?;
        let Some(group) = self.cluster.config.group(destination, &topic, durable.as_deref()) else {
            return Ok(Box::new(self.plain_reader(&topic).await?));
        };
        let partitions = topics::ensure(&self.cluster, &topic, Use::Reading).await?;
        let seat = self.seat((topic, group), partitions, destination.is_topic()).await?;
        Ok(Box::new(KafkaReader::start(seat).await?))
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        let topic = topic_of(topic)?;
        let group = durable_prefix(&topic) + durable;
        if let Some(member) = self.member(&topic, &group) {
            member.end(Reason::NotFound.because("the durable subscription was removed"));
            member.gone.cancelled().await;
        }
        let action = format!("remove the durable subscription {}", quote(durable));
        let admin = topics::admin(&self.cluster).await?;
        let deleted = admin.delete_groups(&[&group], &topics::admin_options());
        match deleted.await.map_err(|cause| failure(&action, cause))?.pop() {
            None | Some(Ok(_) | Err((_, Code::GroupIdNotFound))) => Ok(()),
            Some(Err((_, Code::NonEmptyGroup))) => Err(Reason::WrongState
                .because(format!("cannot {action}: another process reads it; stop that first"))),
            Some(Err((_, code))) => Err(answer_of(action, code)),
        }
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        let after = after.to_owned();
        self.cluster.run(move |cluster| inspect::destinations(cluster, &after, limit)).await
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        let destination = destination.clone();
        self.cluster.run(move |cluster| inspect::depth(cluster, &destination)).await
    }

    async fn backlog_depth(&self, backlog: &Backlog) -> Result<Option<u64>> {
        let backlog = backlog.clone();
        self.cluster.run(move |cluster| inspect::backlog_depth(cluster, &backlog)).await
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        let (backlog, token) = (backlog.clone(), token.to_owned());
        self.cluster.run(move |cluster| inspect::browse(cluster, &backlog, &token, credit)).await
    }

    async fn check_reach(&self, backlog: &Backlog) -> Result<()> {
        let Backlog { destination, durable, .. } = backlog;
        let topic = topic_of(destination)?;
        let Some(group) = self.cluster.config.group(destination, &topic, durable.as_deref()) else {
            return Ok(());
        };
        let own: Vec<_> = self.member(&topic, &group).map_or_else(Vec::new, |member| {
            let books = member.books.lock();
            books.partitions.iter().filter(|(_, share)| share.seen).map(|(own, _)| *own).collect()
        });
        self.cluster.run(move |cluster| inspect::check_reach(cluster, &group, &topic, &own)).await
    }

    async fn close(&self) {
        self.cluster.close().await;
    }
}

impl Drop for KafkaSession {
    fn drop(&mut self) {
        self.cluster.end();
    }
}
