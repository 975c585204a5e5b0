//! Which facts are worth telling, and in what words. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    access::Thing,
    connection::{Connection, DEFAULT_CONNECTION},
    error::{Error, clip, headline, quote},
    message::{Destination, dead_letter},
    proto::{
        Agent, ConfigurationStatus, Finding,
        FindingKind::{self, *},
        OpenJoin, ReceiverState, ReceiverStatus, Severity, TriggerState, TriggerStatus,
    },
    provider::Backlog,
};

/// Keeps a full list of findings within one frame.
const MAX_TEXT_BYTES: usize = 1000;

/// A queue, or a topic with one of its durable subscriptions.
pub type Place = (Destination, Option<String>);
pub type Depths = BTreeMap<Place, u64>;

/// A trigger or a consumer.
pub struct Taker {
    pub name: String,
    pub named: bool,
    pub connection: Arc<Connection>,
    pub sources: Vec<Backlog>,
    pub dead_letters: Destination,
    pub receivers: Vec<ReceiverStatus>,
    pub trigger: Option<TriggerStatus>,
    pub joins: bool,
    pub drops_unmatched: bool,
}

impl Taker {
    pub fn concerns(&self, only: Option<&Destination>) -> bool {
        only.is_none_or(|only| self.sources.iter().any(|source| source.destination == *only))
    }

    /// What a caller must be allowed to read to hear of it.
    pub fn thing(&self) -> Thing<'_> {
        match (&self.trigger, self.sources.first()) {
            (None, Some(source)) => Thing::Destination(&self.connection.name, &source.destination),
            _ => Thing::Trigger(&self.name),
        }
    }

    fn noun(&self) -> &'static str {
        if self.trigger.is_some() { "trigger" } else { "consumer" }
    }

    fn about(&self, count: Option<u64>) -> About<'_> {
        let subject = format!("{}s/{}", self.noun(), self.name);
        About { subject, connection: &self.connection.name, count }
    }
}

struct About<'a> {
    subject: String,
    connection: &'a str,
    count: Option<u64>,
}

impl About<'_> {
    fn say(&self, grave: bool, kind: FindingKind, problem: &str, advice: &str) -> Finding {
        Finding {
            severity: if grave { Severity::Problem } else { Severity::Notice }.into(),
            kind: kind.into(),
            subject: self.subject.clone(),
            connection: self.connection.to_owned(),
            count: self.count,
            problem: clip(problem, MAX_TEXT_BYTES).to_owned(),
            advice: clip(advice, MAX_TEXT_BYTES).to_owned(),
        }
    }

    fn holds_up_messages(&self) -> bool {
        self.count != Some(0)
    }
}

/// `None` where the broker keeps nothing.
pub fn place_of(source: &Backlog) -> Option<Place> {
    let is_kept = !source.destination.is_topic() || source.durable.is_some();
    is_kept.then(|| (source.destination.clone(), source.durable.clone()))
}

/// A name as one word of a command that somebody may paste into a shell.
fn word(text: &str) -> String {
    match text.chars().all(|c| c.is_ascii_alphanumeric() || "._:/-".contains(c)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

pub fn of_connection(name: &str, cause: &Error) -> Finding {
    let about = About { subject: format!("connections/{name}"), connection: name, count: None };
    about.say(true, ConnectionUnhealthy, &cause.to_string(), "check its broker and its settings")
}

pub fn of_taker(taker: &Taker, depths: &Depths) -> Vec<Finding> {
    let kept = taker.sources.iter().filter_map(|source| depths.get(&place_of(source)?).copied());
    let held = taker.receivers.iter().map(|r| u64::from(r.waiting + r.in_flight)).sum::<u64>();
    let is_known =
        held > 0 || !depths.is_empty() || !taker.connection.provider.capabilities().shared;
    let about = taker.about(is_known.then(|| kept.sum::<u64>().max(held)));
    let mut found = Vec::from_iter(match &taker.trigger {
        Some(status) => of_trigger(taker, status, &about),
        None => of_consumer(taker, &about),
    });
    let (noun, name) = (taker.noun(), &taker.name);
    let letters = depths.get(&(taker.dead_letters.clone(), None)).copied();
    if taker.named && letters > Some(0) {
        let advice = format!("triggerd {noun} dead-letters list {name}");
        found.push(taker.about(letters).say(true, DeadLetters, "it has dead letters", &advice));
    }
    let unmatched = taker.trigger.as_ref().and_then(|status| Some(status.counters?.unmatched));
    if taker.drops_unmatched && unmatched > Some(0) {
        let problem = "it has dropped messages that matched no rule";
        let advice = format!("triggerd test trigger {name}, or set dead_letter_unmatched");
        found.push(taker.about(unmatched).say(false, Unmatched, problem, &advice));
    }
    found
}

fn of_trigger(taker: &Taker, status: &TriggerStatus, about: &About) -> Option<Finding> {
    let (name, cause, grave) = (&taker.name, &status.cause, about.holds_up_messages());
    let verb = match status.state() {
        TriggerState::Disabled => Some("enable"),
        TriggerState::Suspended => Some("resume"),
        _ => None,
    };
    if let Some(verb) = verb {
        let advice = format!("triggerd trigger {verb} {name}");
        return Some(about.say(grave, TriggerStopped, cause, &advice));
    }
    if let Some(finding) = of_receivers(taker, about) {
        return Some(finding);
    }
    let advice = format!("triggerd trigger get {name}");
    let problem = match (status.pending, status.running) {
        _ if !cause.is_empty() => {
            let work = |service| format!("start a worker: triggerd work {service} -- COMMAND");
            let advice = cause.strip_prefix("nobody serves the service ").map_or(advice, work);
            return Some(about.say(grave, TriggerWaiting, cause, &advice));
        }
        (_, running @ 1..) if running >= status.throttled_concurrency && grave => {
            format!("it is running all that it may at once, which is {running}")
        }
        (1.., _) if !status.last_error.is_empty() => {
            format!("messages wait for their turn or a retry; last error: {}", status.last_error)
        }
        _ => return None,
    };
    Some(about.say(false, TriggerBusy, &problem, &advice))
}

fn of_consumer(taker: &Taker, about: &About) -> Option<Finding> {
    let status = taker.receivers.first()?;
    let advice = format!("triggerd consumer get {}", taker.name);
    of_receivers(taker, about).or_else(|| match (status.in_flight, status.state()) {
        (0, ReceiverState::Ready) if about.count > Some(0) => {
            let problem = format!("no client is asking for messages from {}", status.destination);
            Some(about.say(true, ConsumerIdle, &problem, "start its client"))
        }
        (0, _) => None,
        (held, _) => {
            let problem = format!("its clients hold {held} that they have not settled");
            Some(about.say(false, ConsumerIdle, &problem, &advice))
        }
    })
}

fn of_receivers(taker: &Taker, about: &About) -> Option<Finding> {
    let fetching = [ReceiverState::Ready, ReceiverState::Running];
    let status = taker.receivers.iter().find(|status| !fetching.contains(&status.state()))?;
    let grave = match status.state() {
        ReceiverState::Retrying => true,
        // Another replica is meant to have the messages.
        ReceiverState::Standby if taker.connection.provider.capabilities().shared => false,
        _ => about.holds_up_messages(),
    };
    let state = format!("{:?}", status.state()).to_lowercase();
    let problem = format!("its receiver of {} is {state}: {}", status.destination, status.cause);
    let advice = format!("triggerd receiver list --link {}", about.subject);
    Some(about.say(grave, ReceiverNotRunning, problem.trim_end_matches([':', ' ']), &advice))
}

/// `joins` are the trigger's first; with `more`, it may have others.
pub fn of_joins(trigger: &Taker, joins: &[OpenJoin], more: bool) -> Option<Finding> {
    let waiting: Vec<_> = joins.iter().filter(|join| !join.missing.is_empty()).collect();
    let oldest = waiting.iter().min_by_key(|join| join.open_time.map(|time| time.seconds))?;
    let problem = format!(
        "{}joins wait for parts; {} lacks {}",
        if more { "at least this many " } else { "" },
        quote(&oldest.key),
        oldest.missing.join(", ")
    );
    let advice = format!("triggerd trigger joins {}", trigger.name);
    Some(trigger.about(Some(waiting.len() as u64)).say(false, OpenJoins, &problem, &advice))
}

/// The backlogs that none of a broker's `takers` answers for.
pub fn of_broker(
    connection: &Connection,
    depths: &Depths,
    takers: &[&Taker],
    is_shown: impl Fn(&Destination) -> bool,
) -> Vec<Finding> {
    // For each place that is used, whether all of its messages are wanted.
    let mut used = BTreeMap::<Place, bool>::new();
    for taker in takers {
        for (source, place) in taker.sources.iter().filter_map(|s| Some((s, place_of(s)?))) {
            *used.entry(place).or_default() |=
                source.selector.is_none() || source.durable.is_some();
        }
        used.extend(taker.named.then(|| ((taker.dead_letters.clone(), None), true)));
        used.extend(
            taker.trigger.as_ref().map(|_| ((dead_letter::replay_queue(&taker.name), None), true)),
        );
    }
    let on = match &*connection.name {
        DEFAULT_CONNECTION => String::new(),
        name => format!(" --connection {name}"),
    };
    let judge = |(place, &depth): (&Place, &u64)| {
        let (destination, durable) = place;
        if depth == 0 || used.get(place) == Some(&true) || !is_shown(destination) {
            return None;
        }
        let subject = format!("destinations/{destination}");
        let about = About { subject, connection: &connection.name, count: Some(depth) };
        let name = word(destination.as_str());
        if dead_letter::is_dead_letter_queue(destination) {
            let advice = format!("triggerd destination dead-letters list {name}{on}");
            return Some(about.say(true, DeadLetters, "it holds dead letters", &advice));
        }
        let flag = durable.as_ref().map(|name| format!(" --durable {}", word(name)));
        let advice = format!("triggerd destination browse {name}{}{on}", flag.unwrap_or_default());
        // Others may well receive from a shared broker.
        let alone = !connection.provider.capabilities().shared;
        let (grave, problem) = match durable {
            _ if used.contains_key(place) => {
                (false, "its receivers all have selectors, which its messages may not match".into())
            }
            Some(name) => {
                (alone, format!("nothing here takes from its subscription {}", quote(name)))
            }
            None => (alone, "no trigger or consumer here takes from it".to_owned()),
        };
        Some(about.say(grave, NoReceiver, &problem, &advice))
    };
    depths.iter().filter_map(judge).collect()
}

pub fn of_agent(Agent { name, status, .. }: &Agent) -> Option<Finding> {
    let status = status.as_ref()?;
    let about =
        About { subject: format!("agents/{name}"), connection: name, count: Some(status.depth) };
    if let Some(activity) = status.paused().next() {
        let activity = format!("{activity:?}").to_lowercase();
        let advice = format!("triggerd agent resume {name} {activity}");
        return Some(about.say(true, Forwarding, &format!("{activity} is paused"), &advice));
    }
    let (grave, problem) = match status.next_retry_time {
        _ if status.depth == 0 => return None,
        Some(_) => (true, format!("it cannot forward: {}", headline(&status.last_error))),
        None if status.over_threshold => (true, "its backlog is over the threshold".to_owned()),
        None => (false, "messages wait to be forwarded".to_owned()),
    };
    Some(about.say(grave, Forwarding, &problem, &format!("triggerd agent get {name}")))
}

pub fn of_configuration(status: &ConfigurationStatus) -> Vec<Finding> {
    let about = About { subject: "configuration".into(), connection: "", count: None };
    let (restart, replicas) =
        (status.needs_restart.join(", "), status.awaiting_replicas.join(", "));
    let faults = [
        (true, "the file is not in force", &status.error, "triggerd config status"),
        (false, "changed, and not in force", &restart, "restart the server"),
        (false, "other replicas declare otherwise", &replicas, "give all replicas the same file"),
    ];
    let present = faults.into_iter().filter(|(_, _, detail, _)| !detail.is_empty());
    present
        .map(|(grave, fault, detail, advice)| {
            about.say(grave, Configuration, &format!("{fault}: {detail}"), advice)
        })
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_in_advice_stays_one_word_of_a_shell() {
        assert_eq!(super::word("topic://a.b"), "topic://a.b");
        assert_eq!(super::word("a;$(b)'"), r"'a;$(b)'\'''");
    }
}
