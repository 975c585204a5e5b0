//! Depths, listing and browsing. They read a group's offsets without joining it, and block.

use std::{
    collections::BTreeSet,
    panic::resume_unwind,
    thread,
    time::{Duration, Instant},
};

use rdkafka::{
    Message as _, Offset,
    consumer::{BaseConsumer, Consumer},
    error::KafkaError,
};

use super::{
    cluster::{CALL_LIMIT, Cluster, Owned, Quiet, create, failure},
    config::{REPLY_TOPIC, durable_prefix, topic_of},
    ledger::WORTH_A_SEEK,
    record,
    topics::{self, Partition, Progress, Use},
};
use crate::{
    error::{Error, Reason, Result, quote},
    message::Destination,
    provider::{Backlog, Browsed, Credit, Depth, Page, remote::unavailable},
};

const TICK: Duration = Duration::from_millis(100);
/// Each visit mostly waits for its connections.
const VISITS_AT_ONCE: usize = 8;

type Visitor = Owned<BaseConsumer<Quiet>>;

/// librdkafka reads a group's offsets only through a client of that group.
fn visit(cluster: &Cluster, group: &str) -> Result<Visitor> {
    let mut config = cluster.config.consumer(group);
    config.set("fetch.wait.max.ms", "10");
    Ok(cluster.own(create(&config, Quiet)?))
}

/// How many offsets of these partitions the group has not settled.
fn lag(cluster: &Cluster, group: &str, topic: &str, of: &[Partition]) -> Result<u64> {
    Ok(open(&topics::progress(cluster, &*visit(cluster, group)?, topic, of)?))
}

fn open(progress: &[Progress]) -> u64 {
    progress.iter().map(|Progress { settled, end, .. }| settled.open_below(*end)).sum()
}

/// A visitor of the backlog's group, its topic and its progress; `None` if there is no such backlog.
fn survey(cluster: &Cluster, of: &Backlog) -> Result<Option<(Visitor, String, Vec<Progress>)>> {
    let topic = topic_of(&of.destination)?;
    let group = cluster.config.group(&of.destination, &topic, of.durable.as_deref());
    let partitions = topics::partitions(cluster, &topic, Use::Reading)?;
    let Some((group, partitions)) = group.zip(partitions) else { return Ok(None) };
    let visitor = visit(cluster, &group)?;
    let progress = topics::progress(cluster, &*visitor, &topic, &partitions)?;
    let exists = !of.destination.is_topic() || progress.iter().any(|partition| partition.known);
    Ok(exists.then_some((visitor, topic, progress)))
}

pub fn backlog_depth(cluster: &Cluster, backlog: &Backlog) -> Result<Option<u64>> {
    Ok(survey(cluster, backlog)?.map(|(_, _, progress)| open(&progress)))
}

/// Fails if messages wait in partitions other than this process's `own`.
pub fn check_reach(cluster: &Cluster, group: &str, topic: &str, own: &[Partition]) -> Result<()> {
    let mut others = topics::partitions(cluster, topic, Use::Reading)?.unwrap_or_default();
    others.retain(|partition| !own.contains(partition));
    let unseen = if others.is_empty() { 0 } else { lag(cluster, group, topic, &others)? };
    if unseen == 0 {
        return Ok(());
    }
    Err(Reason::WrongState.because(format!(
        "{unseen} messages of the topic {} were left, since another process reads their \
         partitions; repeat this there, or stop that process's consumers first",
        quote(topic)
    )))
}

fn groups(cluster: &Cluster) -> Result<BTreeSet<String>> {
    topics::persist(cluster, || {
        let all = cluster.clients()?.inspector.fetch_group_list(None, CALL_LIMIT);
        let all = all.map_err(|cause| failure("list the groups", cause))?;
        Ok(all.groups().iter().map(|group| group.name().to_owned()).collect())
    })
}

/// A topic's durable subscriptions, each with its group.
fn durables<'a>(groups: &'a BTreeSet<String>, topic: &str) -> Vec<(&'a str, &'a str)> {
    let prefix = durable_prefix(topic);
    let own = groups.range(prefix.clone()..);
    own.map_while(|group| Some((group.strip_prefix(&prefix)?, group.as_str()))).collect()
}

pub fn depth(cluster: &Cluster, destination: &Destination) -> Result<Option<Depth>> {
    let groups = if destination.is_topic() { groups(cluster)? } else { BTreeSet::new() };
    measure(cluster, destination, &groups)
}

fn measure(
    cluster: &Cluster,
    of: &Destination,
    groups: &BTreeSet<String>,
) -> Result<Option<Depth>> {
    let topic = topic_of(of)?;
    let Some(partitions) = topics::partitions(cluster, &topic, Use::Reading)? else {
        return Ok(None);
    };
    let mut depth = Depth { destination: of.clone(), messages: 0, durable: Vec::new() };
    if of.is_topic() {
        for (name, group) in durables(groups, &topic) {
            depth.durable.push((name.to_owned(), lag(cluster, group, &topic, &partitions)?));
        }
        depth.messages = depth.durable.iter().map(|(_, count)| count).sum();
    } else {
        depth.messages = lag(cluster, &cluster.config.queue_group(&topic), &topic, &partitions)?;
    }
    Ok(Some(depth))
}

/// A Kafka topic shows as a topic if it has durable subscriptions, and as a queue if it has none or
/// is read as one too.
pub fn destinations(cluster: &Cluster, after: &str, limit: usize) -> Result<Vec<Depth>> {
    let metadata = cluster.clients()?.inspector.fetch_metadata(None, CALL_LIMIT);
    let metadata = metadata.map_err(|cause| failure("list the topics", cause))?;
    let (groups, mut all) = (groups(cluster)?, BTreeSet::new());
    let names = metadata.topics().iter().map(|topic| topic.name());
    for topic in names.filter(|&name| !name.starts_with("__") && name != REPLY_TOPIC) {
        let subscribed = !durables(&groups, topic).is_empty();
        if subscribed {
            all.insert(Destination::topic(topic));
        }
        if !subscribed || groups.contains(&cluster.config.queue_group(topic)) {
            all.insert(Destination::queue(topic));
        }
    }
    let later = all.iter().filter(|destination| destination.as_str() > after);
    let (page, mut depths): (Vec<_>, _) = (later.take(limit).collect(), Vec::new());
    for some in page.chunks(VISITS_AT_ONCE) {
        let measured: Result<Vec<_>> = thread::scope(|scope| {
            let visits = some.iter().map(|each| scope.spawn(|| measure(cluster, each, &groups)));
            let visits = Vec::from_iter(visits).into_iter();
            visits.map(|visit| visit.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
        });
        // One that was deleted meanwhile keeps its place, or a short page would end the list.
        let gone = |each: &Destination| Depth {
            destination: each.clone(),
            messages: 0,
            durable: Vec::new(),
        };
        depths.extend(
            measured?
                .into_iter()
                .zip(some)
                .map(|(depth, each)| depth.unwrap_or_else(|| gone(each))),
        );
    }
    Ok(depths)
}

/// Goes through one partition after another. A token is `partition:offset`.
pub fn browse(cluster: &Cluster, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
    let from = match token {
        "" => (0, 0),
        _ => {
            parse(token).ok_or_else(|| Error::invalid("page_token", "it is not from this list"))?
        }
    };
    let Some((visitor, topic, progress)) = survey(cluster, backlog)? else {
        return Ok(Page::default());
    };
    topics::introduce(&*visitor, &topic)?;
    let mut browser = Browser { cluster, visitor, topic, credit, page: Page::default() };
    for partition in progress.iter().filter(|each| each.partition >= from.0) {
        browser.read(partition, if partition.partition == from.0 { from.1 } else { 0 })?;
        if browser.page.next.is_some() {
            break;
        }
    }
    Ok(browser.page)
}

fn parse(token: &str) -> Option<(Partition, i64)> {
    let (partition, offset) = token.split_once(':')?;
    Some((partition.parse().ok()?, offset.parse().ok()?))
}

struct Browser<'a> {
    cluster: &'a Cluster,
    visitor: Visitor,
    topic: String,
    credit: Credit,
    page: Page,
}

impl Browser<'_> {
    /// Adds a partition's open messages to the page, until that is full.
    fn read(&mut self, of: &Progress, from: i64) -> Result<()> {
        let action = format!("browse the topic {}", quote(&self.topic));
        let (mut next, mut deadline) = (of.settled.next_open(from), None);
        while next < of.end {
            if !self.page.messages.is_empty() && (self.credit.count == 0 || self.credit.bytes == 0)
            {
                self.page.next = Some(format!("{}:{next}", of.partition));
                break;
            }
            self.cluster.check()?;
            if deadline.is_none() {
                let start = topics::list(&self.topic, [(of.partition, Offset::Offset(next))]);
                self.visitor.assign(&start).map_err(|cause| failure(&action, cause))?;
            }
            if Instant::now() > *deadline.get_or_insert_with(|| Instant::now() + CALL_LIMIT) {
                return Err(unavailable(action, "its messages do not arrive"));
            }
            match self.visitor.poll(TICK) {
                Some(Ok(record)) if record.partition() == of.partition => {
                    let offset = record.offset();
                    if of.settled.next_open(offset) == offset {
                        let message = record::decode(&record, &self.topic);
                        self.credit.count = self.credit.count.saturating_sub(1);
                        self.credit.bytes = self.credit.bytes.saturating_sub(message.weight());
                        self.page.messages.push(Browsed { message, delivery_count: 0 });
                    }
                    next = of.settled.next_open(offset + 1);
                    let far = next - offset >= WORTH_A_SEEK;
                    deadline = (!far).then(|| Instant::now() + CALL_LIMIT);
                }
                Some(Err(KafkaError::PartitionEOF(partition))) if partition == of.partition => {
                    break;
                }
                Some(Ok(_) | Err(KafkaError::PartitionEOF(_))) | None => {}
                Some(Err(cause)) => return Err(failure(action, cause)),
            }
        }
        Ok(())
    }
}
