//! The metrics that take a question to a broker, the state or the disk.
//!
//! Each source is asked in a task of its own, which a scrape starts if the last one is old enough.
//! A scrape waits only a moment for it, and shows the latest answer.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    task::JoinHandle,
    time::{Instant, timeout},
};

use super::{
    machine, report_omitted,
    takers::{Interest, Interests},
};
use crate::{
    api::Api,
    connection::Connection,
    error::Result,
    forward::Agents,
    message::time,
    proto::AgentActivity,
    provider::Backlog,
    state::{Shared, State},
    telemetry::{meters::MAX_NAMED, sheet::Sheet},
};

const LOCAL_PAUSE: Duration = Duration::from_secs(1);
const REMOTE_PAUSE: Duration = Duration::from_secs(10);
/// A source is left alone for this many times as long as it took to answer.
const REST: u32 = 10;
const SCRAPE_WAIT: Duration = Duration::from_secs(1);
const ANSWER_LIMIT: Duration = Duration::from_secs(20);
/// Some brokers log each question about a queue that does not exist.
const DOUBT_PAUSE: Duration = Duration::from_secs(600);
const DEAD_PREFIX: &str = "dead.";

/// A destination and a durable subscription.
type Key = (String, Option<String>);
/// When each backlog was found not to exist.
type Absent = Arc<Mutex<BTreeMap<Key, Instant>>>;

#[derive(Default)]
pub struct Surveys {
    sources: BTreeMap<String, Survey>,
    absent: BTreeMap<String, Absent>,
}

#[derive(Default)]
struct Survey {
    task: Option<JoinHandle<()>>,
    latest: Arc<Mutex<Option<Answer>>>,
}

struct Answer {
    /// Absent after a failure, since old numbers would pass for new ones.
    sheet: Option<Sheet>,
    next: Instant,
}

impl Surveys {
    /// Cancel-safe.
    pub async fn report(&mut self, sheet: &mut Sheet, api: &Api, dir: &Path, wanted: Interests) {
        let mut started = Vec::new();
        let mut brokers = BTreeSet::new();
        for connection in api.context.connections.iter() {
            let can = connection.provider.capabilities();
            if can.send_only || !brokers.insert(&connection.broker) {
                continue;
            }
            let own = wanted.backlogs.iter().filter(|i| i.connection.broker == connection.broker);
            let absent = self.absent.entry(connection.name.clone()).or_default().clone();
            let pause = if can.shared || can.receive_only { REMOTE_PAUSE } else { LOCAL_PAUSE };
            let ask = || backlogs(connection.clone(), choose(own, &absent), absent.clone());
            started.extend(self.refresh(format!("connection/{}", connection.name), pause, ask));
        }
        let (state, agents) = (api.context.state.clone(), api.agents.clone());
        started.extend(self.refresh("state".into(), LOCAL_PAUSE, || joins(state, wanted.joins)));
        if let Some(store) = api.context.shared.clone() {
            let ask = || shared_joins(store, wanted.shared_joins);
            started.extend(self.refresh("shared_state".into(), LOCAL_PAUSE, ask));
        }
        started.extend(self.refresh("agents".into(), LOCAL_PAUSE, || forwarding(agents)));
        let ask = || machine::survey(dir.to_owned(), api.agents.clone());
        started.extend(self.refresh("machine".into(), LOCAL_PAUSE, ask));

        let fresh = self.sources.iter_mut().filter(|(source, _)| started.contains(source));
        let answers = fresh.map(async |(_, survey)| {
            if let Some(task) = &mut survey.task {
                let _ = task.await;
                survey.task = None;
            }
        });
        let _ = timeout(SCRAPE_WAIT, join_all(answers.collect::<Vec<_>>())).await;
        for (source, survey) in &self.sources {
            let latest = survey.latest.lock();
            let answer = latest.as_ref().and_then(|answer| answer.sheet.as_ref());
            answer.into_iter().for_each(|answer| sheet.absorb(answer));
            let help = "1 if a source of metrics answered when it was last asked.";
            sheet.gauge(
                "triggerd_metrics_source_up",
                help,
                &[("source", source)],
                answer.is_some().into(),
            );
        }
    }

    /// Returns the source if it is being asked anew.
    fn refresh<F>(
        &mut self,
        source: String,
        pause: Duration,
        ask: impl FnOnce() -> F,
    ) -> Option<String>
    where
        F: Future<Output = Result<Sheet>> + Send + 'static,
    {
        let Survey { task, latest } = self.sources.entry(source.clone()).or_default();
        let began = Instant::now();
        let resting = latest.lock().as_ref().is_some_and(|answer| began < answer.next);
        if resting || task.as_ref().is_some_and(|task| !task.is_finished()) {
            return None;
        }
        let (asking, latest) = (timeout(ANSWER_LIMIT, ask()), latest.clone());
        *task = Some(tokio::spawn(async move {
            let sheet = asking.await.ok().and_then(Result::ok);
            let rest = if sheet.is_some() { began.elapsed() * REST } else { Duration::ZERO };
            *latest.lock() = Some(Answer { sheet, next: began + pause.max(rest) });
        }));
        Some(source)
    }
}

fn choose<'a>(interests: impl Iterator<Item = &'a Interest>, absent: &Absent) -> Vec<Backlog> {
    let mut absent = absent.lock();
    absent.retain(|_, asked| asked.elapsed() < DOUBT_PAUSE);
    let likely =
        |interest: &&Interest| !interest.doubtful || !absent.contains_key(&key(&interest.backlog));
    interests.filter(likely).map(|interest| interest.backlog.clone()).collect()
}

fn key(backlog: &Backlog) -> Key {
    (backlog.destination.to_string(), backlog.durable.clone())
}

/// A shared broker is asked only about what this server takes from, since it may have many servers.
async fn backlogs(
    connection: Arc<Connection>,
    mut wanted: Vec<Backlog>,
    absent: Absent,
) -> Result<Sheet> {
    let (provider, mut sheet) = (&connection.provider, Sheet::default());
    let can = provider.capabilities();
    if can.shared {
        provider.health()?;
    } else if can.listing && !can.receive_only {
        for depth in provider.destinations("", 2 * MAX_NAMED).await? {
            let backlog = |durable| Backlog {
                destination: depth.destination.clone(),
                durable,
                selector: None,
            };
            wanted.extend((!depth.destination.is_topic()).then(|| backlog(None)));
            wanted.extend(depth.durable.iter().map(|(name, _)| backlog(Some(name.clone()))));
        }
    }
    let (mut seen, mut shown, mut omitted) = (BTreeSet::new(), 0, 0);
    for backlog in wanted.iter().filter(|backlog| seen.insert(key(backlog))) {
        if shown == MAX_NAMED {
            omitted += 1;
            continue;
        }
        // One queue that may not be looked at must not hide the others.
        let depth = match provider.backlog_depth(backlog).await {
            Err(error) if error.reason().is_transient() => return Err(error),
            depth => depth.ok().flatten(),
        };
        let Some(depth) = depth else {
            absent.lock().insert(key(backlog), Instant::now());
            continue;
        };
        absent.lock().remove(&key(backlog));
        shown += 1;
        let labels = [
            ("connection", &*connection.name),
            ("destination", backlog.destination.as_str()),
            ("subscription", backlog.durable.as_deref().unwrap_or_default()),
        ];
        if backlog.destination.as_str().starts_with(DEAD_PREFIX) {
            let help = "Messages in a dead-letter queue.";
            sheet.gauge("triggerd_dead_letters", help, &labels[..2], depth as f64);
            continue;
        }
        let help = "Unacknowledged messages in a queue or durable subscription.";
        sheet.gauge("triggerd_backlog_messages", help, &labels, depth as f64);
        let since = if depth > 0 { provider.oldest(backlog).await.ok().flatten() } else { None };
        if let Some(since) = since {
            let age = (time::now_millis() - since).max(0) as f64 / 1e3;
            let help = "How long the oldest of them has waited.";
            sheet.gauge("triggerd_backlog_oldest_age_seconds", help, &labels, age);
        }
    }
    report_omitted(&mut sheet, "backlogs", omitted);
    Ok(sheet)
}

async fn joins(state: Arc<dyn State>, triggers: Vec<String>) -> Result<Sheet> {
    let mut sheet = Sheet::default();
    for trigger in triggers {
        let (help, count) = ("Joins that are open.", state.count_joins(&trigger).await?);
        sheet.gauge("triggerd_open_joins", help, &[("trigger", &trigger)], count as f64);
    }
    Ok(sheet)
}

/// Fails while the store is away, also with no joins to count.
async fn shared_joins(store: Arc<dyn Shared>, triggers: Vec<String>) -> Result<Sheet> {
    store.standing().borrow().trouble.clone().map_or(Ok(()), Err)?;
    joins(store, triggers).await
}

async fn forwarding(agents: Arc<Agents>) -> Result<Sheet> {
    let mut sheet = Sheet::default();
    for agent in agents.iter() {
        let status = agent.describe().await?.status.unwrap_or_default();
        let connection = ("connection", &*agent.name);
        for (outcome, count) in [("accepted", status.received), ("duplicate", status.duplicates)] {
            let (help, labels) =
                ("Messages from other servers.", [connection, ("outcome", outcome)]);
            sheet.counter("triggerd_forward_received_messages", help, &labels, count as f64);
        }
        if !status.sending {
            continue;
        }
        for (outcome, count) in [
            ("forwarded", status.forwarded),
            ("expired", status.expired),
            ("refused", status.refused),
        ] {
            let (help, labels) =
                ("Messages that left an agent.", [connection, ("outcome", outcome)]);
            sheet.counter("triggerd_forward_messages", help, &labels, count as f64);
        }
        let age =
            status.oldest_age.and_then(|age| Duration::try_from(age).ok()).unwrap_or_default();
        let paused = status.paused().any(|activity| activity == AgentActivity::Forwarding);
        for (name, help, value) in [
            (
                "triggerd_forward_backlog_messages",
                "Messages that wait to be forwarded.",
                status.depth as f64,
            ),
            ("triggerd_forward_backlog_bytes", "Their size.", status.bytes as f64),
            (
                "triggerd_forward_oldest_age_seconds",
                "How long the oldest has waited.",
                age.as_secs_f64(),
            ),
            (
                "triggerd_forward_over_threshold",
                "1 while the backlog is over its threshold.",
                status.over_threshold.into(),
            ),
            ("triggerd_forward_paused", "1 while forwarding is paused.", paused.into()),
        ] {
            sheet.gauge(name, help, &[connection], value);
        }
    }
    Ok(sheet)
}
