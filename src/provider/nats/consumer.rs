//! Finding, creating and checking the consumer behind a subscription.

use std::{collections::HashMap, time::Duration};

use async_nats::Subject;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    api,
    stream::{Retention, Stream},
    subject,
    wire::Wire,
};
use crate::{
    error::{Error, Reason, Result, quote},
    message::random_token,
    provider::SubscriptionSpec,
};

/// In the metadata of the consumers that we create: the durable subscription's name, or one of
/// the roles below, which no subscription can be called.
const ROLE: &str = "triggerd";
const QUEUE: &str = "a queue";
const PLAIN: &str = "a plain subscription";

/// A consumer as it was at one moment.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Consumer {
    pub stream_name: String,
    pub name: String,
    pub config: Config,
    pub delivered: Sequences,
    ack_floor: Sequences,
    num_pending: u64,
    pub num_ack_pending: u64,
    pub num_waiting: u64,
}

/// Durations are in nanoseconds, and a limit that is not positive is none.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    durable_name: Option<String>,
    deliver_subject: Option<String>,
    filter_subject: Option<String>,
    filter_subjects: Vec<String>,
    ack_policy: String,
    ack_wait: u64,
    backoff: Vec<u64>,
    headers_only: bool,
    max_deliver: i64,
    pub max_ack_pending: i64,
    pub max_batch: i64,
    pub max_bytes: i64,
    pub max_expires: i64,
    metadata: HashMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Sequences {
    pub consumer_seq: u64,
    pub stream_seq: u64,
}

impl Consumer {
    pub async fn named(wire: &Wire, stream: &str, name: &str) -> Result<Option<Self>> {
        api::find(wire, &format!("CONSUMER.INFO.{stream}.{name}"), Value::Null).await
    }

    /// The consumers that get this subject and no other.
    pub async fn all(wire: &Wire, stream: &Stream, subject: &str) -> Result<Vec<Self>> {
        let mut all = api::list::<Self>(wire, &format!("CONSUMER.LIST.{}", stream.name)).await?;
        all.retain(|consumer| consumer.gets_only(stream, subject));
        Ok(all)
    }

    /// The consumer of a queue or durable subscription: ours, or else a native program's.
    pub async fn find(wire: &Wire, stream: &Stream, of: &SubscriptionSpec) -> Result<Option<Self>> {
        let (role, subject) = (role(of), subject::of(&of.destination));
        if role == PLAIN {
            return Ok(None);
        }
        if let Some(ours) = Self::named(wire, &stream.name, &name(role, &subject)).await? {
            Ok(Some(ours))
        } else if role == QUEUE && stream.retention == Retention::WorkQueue {
            // A work queue allows one consumer a subject.
            Ok(Self::all(wire, stream, &subject).await?.pop())
        } else if subject::fit(role) == role {
            let native = Self::named(wire, &stream.name, role).await?;
            Ok(native.filter(|native| native.gets_only(stream, &subject)))
        } else {
            Ok(None)
        }
    }

    pub async fn ensure(
        wire: &Wire,
        stream: &Stream,
        of: &SubscriptionSpec,
        lease: Duration,
    ) -> Result<Self> {
        let (role, subject) = (role(of), subject::of(&of.destination));
        let unfit = |why| refusal(format_args!("the stream {}", quote(&stream.name)), why);
        if role != QUEUE && stream.retention == Retention::WorkQueue {
            return Err(unfit("is a work queue; name its subject as a queue, not as a topic"));
        } else if stream.renames(&subject) {
            return Err(unfit("stores this subject under another; remove its subject_transform"));
        } else if let Some(found) = Self::find(wire, stream, of).await? {
            return Ok(found);
        }
        let name = if role == PLAIN { random_token() } else { name(role, &subject) };
        let mut config = json!({
            "name": name,
            "filter_subject": subject,
            "deliver_policy": if role == QUEUE { "all" } else { "new" },
            "ack_policy": "explicit",
            "ack_wait": lease.as_nanos() as u64,
            "max_deliver": -1,
            "max_ack_pending": -1,
            "metadata": {ROLE: role},
        });
        if role == PLAIN {
            config["inactive_threshold"] = json!((2 * lease).as_nanos() as u64);
            config["mem_storage"] = json!(true);
        } else {
            config["durable_name"] = json!(name);
        }
        let request = json!({"stream_name": stream.name, "config": config, "action": "create"});
        match api::call(wire, &format!("CONSUMER.CREATE.{}.{name}", stream.name), request).await {
            Err(cause) if cause.reason() == Reason::AlreadyExists => {
                let taken = "is a work queue whose consumer gets this subject along with others";
                Self::find(wire, stream, of).await?.ok_or_else(|| unfit(taken))
            }
            created => created,
        }
    }

    /// Refuses a consumer through which a message could be lost.
    pub fn check(&self) -> Result<()> {
        let why = match &self.config {
            Config { deliver_subject: Some(_), .. } => "pushes; make it a pull consumer",
            Config { max_deliver: 1.., .. } => "gives messages up; set its max_deliver to -1",
            Config { headers_only: true, .. } => "leaves bodies out; unset its headers_only",
            config if config.ack_policy != "explicit" => "needs the ack_policy explicit",
            _ => return Ok(()),
        };
        Err(refusal(format_args!("the consumer {}", quote(&self.name)), why))
    }

    pub async fn delete(&self, wire: &Wire) -> Result<()> {
        let path = format!("CONSUMER.DELETE.{}", self.path());
        api::find::<IgnoredAny>(wire, &path, Value::Null).await.map(drop)
    }

    /// Names it in a subject.
    pub fn path(&self) -> String {
        format!("{}.{}", self.stream_name, self.name)
    }

    pub fn is_ours(&self) -> bool {
        self.role().is_some()
    }

    pub fn is_plain(&self) -> bool {
        self.role() == Some(PLAIN)
    }

    /// Its name as a topic's durable subscription, if it is one.
    pub fn durable(&self) -> Option<&str> {
        let native = self.config.durable_name.as_deref()?;
        Some(self.role().unwrap_or(native)).filter(|&name| name != QUEUE)
    }

    /// The shortest time after which the server may give a held message to another.
    pub fn lease(&self) -> Duration {
        Duration::from_nanos(
            self.config.backoff.iter().fold(self.config.ack_wait, |a, &b| a.min(b)),
        )
    }

    pub fn unacknowledged(&self) -> u64 {
        self.num_pending + self.num_ack_pending
    }

    /// No earlier message is unacknowledged.
    pub fn first_open(&self) -> u64 {
        1 + if self.num_ack_pending == 0 { &self.delivered } else { &self.ack_floor }.stream_seq
    }

    /// Where to settle a message whose delivery we did not see. The server goes by the sequence.
    pub fn ack_subject(&self, sequence: u64) -> Subject {
        format!("$JS.ACK.{}.1.{sequence}.{}.0.0", self.path(), self.delivered.consumer_seq).into()
    }

    pub fn not_there(&self) -> Error {
        let name = quote(&self.name);
        Reason::BrokerUnavailable
            .because(format!("the consumer {name} is deleted or has no leader"))
    }

    fn role(&self) -> Option<&str> {
        self.config.metadata.get(ROLE).map(String::as_str)
    }

    fn gets_only(&self, stream: &Stream, subject: &str) -> bool {
        let Config { filter_subject, filter_subjects, .. } = &self.config;
        let filters = Vec::from_iter(filter_subject.iter().chain(filter_subjects));
        let gets_all = filters.is_empty() || filters.iter().any(|f| subject::matches(f, subject));
        filters == [subject] || (gets_all && stream.subjects == [subject])
    }
}

fn role(of: &SubscriptionSpec) -> &str {
    if of.destination.is_topic() { of.durable.as_deref().unwrap_or(PLAIN) } else { QUEUE }
}

/// With the subject, since topics can share a stream.
fn name(role: &str, subject: &str) -> String {
    subject::fit(&format!("{role} {subject}"))
}

fn refusal(what: std::fmt::Arguments, why: &str) -> Error {
    Reason::Unsupported.because(format!("{what} {why}")).at("destination")
}
