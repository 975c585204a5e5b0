//! Finding, creating and reading the stream that captures a subject.

use std::{
    collections::HashMap,
    time::{Duration, UNIX_EPOCH},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    api,
    codec::{self, Position},
    subject,
    wire::Wire,
};
use crate::{
    error::{Reason, Result, quote},
    message::{Destination, Message},
    provider::remote::{missing, unavailable},
};

/// What the connection's settings say of new streams and consumers.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub create: bool,
    pub lease: Duration,
    pub replicas: u8,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Retention {
    Limits,
    Interest,
    WorkQueue,
}

#[derive(Deserialize)]
pub struct Stream {
    pub name: String,
    #[serde(default)]
    pub subjects: Vec<String>,
    pub retention: Retention,
    #[serde(default)]
    pub no_ack: bool,
    subject_transform: Option<Transform>,
    discard: String,
    #[serde(default)]
    discard_new_per_subject: bool,
    max_age: i64,
    max_msgs: i64,
    max_bytes: i64,
    max_msgs_per_subject: i64,
}

#[derive(Deserialize)]
struct Transform {
    #[serde(default)]
    src: String,
}

#[derive(Deserialize)]
pub struct Info {
    pub config: Stream,
    state: State,
}

#[derive(Deserialize)]
struct State {
    #[serde(default)]
    subjects: HashMap<String, u64>,
}

/// A message that was read without a consumer.
pub struct Stored {
    pub sequence: u64,
    pub message: Message,
    /// See [`codec::is_readable`].
    pub readable: bool,
}

impl Stream {
    pub async fn find(wire: &Wire, subject: &str) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Names {
            streams: Option<Vec<String>>,
        }
        let names: Names = api::call(wire, "STREAM.NAMES", json!({"subject": subject})).await?;
        let Some(name) = names.streams.into_iter().flatten().next() else { return Ok(None) };
        let info = api::find::<Info>(wire, &format!("STREAM.INFO.{name}"), Value::Null).await?;
        Ok(info.map(|info| info.config))
    }

    pub async fn ensure(wire: &Wire, of: &Destination, defaults: Defaults) -> Result<Self> {
        let subject = subject::of(of);
        if let Some(stream) = Self::find(wire, &subject).await? {
            return Ok(stream);
        }
        if !defaults.create {
            return Err(missing(format_args!("stream for the subject {}", quote(&subject))));
        }
        let name = subject::fit(&format!("triggerd_{subject}"));
        let config = json!({
            "name": name,
            "subjects": [subject],
            "retention": if of.is_topic() { "interest" } else { "workqueue" },
            "storage": "file",
            "discard": "new",
            "num_replicas": defaults.replicas,
        });
        match api::call::<Info>(wire, &format!("STREAM.CREATE.{name}"), config).await {
            Err(race) if race.reason() == Reason::AlreadyExists => {
                Self::find(wire, &subject).await?.ok_or(race)
            }
            created => Ok(created?.config),
        }
    }

    /// Whether it removes old messages to keep a limit.
    pub fn discards(&self) -> bool {
        self.max_age > 0
            || (self.discard == "old" && self.max_msgs.max(self.max_bytes) > 0)
            || (self.max_msgs_per_subject > 0 && !self.discard_new_per_subject)
    }

    /// Whether it stores this subject's messages under another.
    pub fn renames(&self, subject: &str) -> bool {
        let renames = |by: &Transform| by.src.is_empty() || subject::matches(&by.src, subject);
        self.subject_transform.as_ref().is_some_and(renames)
    }

    pub async fn count(&self, wire: &Wire, subject: &str) -> Result<u64> {
        let (path, filter) =
            (format!("STREAM.INFO.{}", self.name), json!({"subjects_filter": subject}));
        let info = api::find::<Info>(wire, &path, filter).await?;
        Ok(info.map_or(0, |info| info.state.subjects.values().sum()))
    }

    /// The subject's first message at `from` or later.
    pub async fn read(&self, wire: &Wire, subject: &str, from: u64) -> Result<Option<Stored>> {
        #[derive(Deserialize)]
        struct Answer {
            message: Raw,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Raw {
            seq: u64,
            hdrs: String,
            data: String,
            time: String,
        }
        let path = format!("STREAM.MSG.GET.{}", self.name);
        let request = json!({"seq": from, "next_by_subj": subject});
        let Some(Answer { message: raw }) = api::find(wire, &path, request).await? else {
            return Ok(None);
        };
        let decode = |text| STANDARD.decode(text).map_err(|e| unavailable("read a message", e));
        let (headers, body) = (decode(raw.hdrs)?, decode(raw.data)?);
        let time = humantime::parse_rfc3339(&raw.time).unwrap_or(UNIX_EPOCH);
        let millis = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64;
        let at = Position { stream: &self.name, sequence: raw.seq, millis };
        let message = codec::decode_raw(&headers, body.into(), at);
        Ok(Some(Stored { sequence: raw.seq, message, readable: codec::is_readable(&headers) }))
    }
}
