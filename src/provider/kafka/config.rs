//! What the URL means: librdkafka's settings, and the names of topics and groups.

use std::{num::NonZeroU16, time::Duration};

use rdkafka::ClientConfig;
use serde::Deserialize;

use crate::{
    error::{Error, Result},
    message::Destination,
    provider::remote::{Settings, names},
};

/// Carries every reply.
pub const REPLY_TOPIC: &str = "triggerd.reply";

const USUAL_PORT: u16 = 9092;
/// A little under the broker's default `message.max.bytes`.
const USUAL_BATCH_BYTES: usize = 1 << 20;
const MAX_TOPIC_BYTES: usize = 249;
/// The broker's defaults for `group.min.session.timeout.ms` and `group.max.session.timeout.ms`.
const SESSION_LIMITS: [Duration; 2] = [Duration::from_secs(6), Duration::from_secs(1800)];
const SEND_BUFFER_BYTES: usize = 16 << 20;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    servers: Option<String>,
    sasl: Option<Mechanism>,
    group: Option<String>,
    partitions: Option<NonZeroU16>,
}

#[derive(Deserialize)]
enum Mechanism {
    #[serde(rename = "plain")]
    Plain,
    #[serde(rename = "scram-sha-256")]
    ScramSha256,
    #[serde(rename = "scram-sha-512")]
    ScramSha512,
}

pub struct Config {
    common: ClientConfig,
    queue_group: String,
    pub session_timeout: Duration,
    pub create: bool,
    /// For a topic that is created.
    pub partitions: i32,
    pub max_batch_bytes: usize,
}

impl Config {
    pub fn new(settings: &Settings) -> Result<Self> {
        let options: Options = settings.options()?;
        if !settings.path().is_empty() {
            return Err(Error::invalid("url", "a Kafka URL has no path"));
        }
        if options.group.as_ref().is_some_and(|group| group.is_empty() || group.contains('\0')) {
            return Err(Error::invalid("url", "group must name a consumer group"));
        }
        let url = &settings.url;
        let (host, port) = (url.host_str().unwrap_or_default(), url.port().unwrap_or(USUAL_PORT));
        let more = options.servers.map(|servers| format!(",{servers}")).unwrap_or_default();
        let mut common = ClientConfig::new();
        common
            .set("bootstrap.servers", format!("{host}:{port}{more}"))
            .set("client.id", "triggerd")
            .set("allow.auto.create.topics", "false")
            .set("enable.metrics.push", "false")
            .set("socket.keepalive.enable", "true")
            .set("reconnect.backoff.max.ms", "2000")
            .set("topic.metadata.refresh.interval.ms", "30000")
            // Topics are checked before use, so one that is unknown for longer has been deleted.
            .set("topic.metadata.propagation.max.ms", "2000");
        secure(&mut common, settings, options.sasl)?;
        Ok(Self {
            common,
            queue_group: options.group.unwrap_or_else(|| "triggerd.{queue}".to_owned()),
            session_timeout: settings.lease.clamp(SESSION_LIMITS[0], SESSION_LIMITS[1]),
            create: settings.create,
            partitions: options.partitions.map_or(1, |count| count.get().into()),
            max_batch_bytes: settings.max_message_bytes.unwrap_or(USUAL_BATCH_BYTES),
        })
    }

    /// For a client that only asks and administers.
    pub fn plain(&self) -> &ClientConfig {
        &self.common
    }

    pub fn producer(&self) -> ClientConfig {
        let buffer = SEND_BUFFER_BYTES.max(2 * self.max_batch_bytes);
        let mut config = self.common.clone();
        config
            .set("enable.idempotence", "true")
            .set("acks", "all")
            .set("partitioner", "murmur2_random")
            // Batches form while earlier ones are under way.
            .set("linger.ms", "0")
            .set("message.max.bytes", self.max_batch_bytes.to_string())
            .set("queue.buffering.max.kbytes", (buffer >> 10).to_string())
            // It gives up before the caller does, who may then send again.
            .set("message.timeout.ms", "25000");
        config
    }

    pub fn consumer(&self, group: &str) -> ClientConfig {
        let mut config = self.common.clone();
        config
            .set("group.id", group)
            .set("group.protocol", "classic")
            // A member that joins takes away only the partitions that it gets.
            .set("partition.assignment.strategy", "cooperative-sticky")
            .set("session.timeout.ms", self.session_timeout.as_millis().to_string())
            .set("heartbeat.interval.ms", "1000")
            .set("enable.auto.commit", "false")
            .set("enable.auto.offset.store", "false")
            .set("auto.offset.reset", "error")
            .set("isolation.level", "read_committed")
            .set("enable.partition.eof", "true")
            .set("queued.max.messages.kbytes", "2048")
            // The limit in bytes counts no headers.
            .set("queued.min.messages", "2000")
            .set("fetch.max.bytes", "1048576")
            .set("fetch.queue.backoff.ms", "1")
            .set("fetch.error.backoff.ms", "100")
            // A seek waits for the fetch under way.
            .set("fetch.wait.max.ms", "250");
        config
    }

    /// The group that keeps a backlog's offsets; `None` for a plain subscription.
    pub fn group(&self, of: &Destination, topic: &str, durable: Option<&str>) -> Option<String> {
        match of.is_topic() {
            true => durable.map(|name| durable_prefix(topic) + name),
            false => Some(self.queue_group(topic)),
        }
    }

    pub fn queue_group(&self, topic: &str) -> String {
        self.queue_group.replace("{queue}", topic)
    }
}

/// Starts the name of each durable subscription's group. No topic's name has a colon.
pub fn durable_prefix(topic: &str) -> String {
    format!("triggerd:{topic}:")
}

pub fn topic_of(destination: &Destination) -> Result<String> {
    if destination.is_reply() {
        return Ok(REPLY_TOPIC.to_owned());
    }
    if destination.name() == REPLY_TOPIC {
        let message = format!("{REPLY_TOPIC} carries the server's replies; choose another name");
        return Err(Error::invalid("destination", message));
    }
    let takes = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    Ok(names::fit(destination.name(), MAX_TOPIC_BYTES, takes))
}

fn secure(config: &mut ClientConfig, settings: &Settings, sasl: Option<Mechanism>) -> Result<()> {
    let (tls, credentials) = (settings.url.scheme() == "kafkas", settings.credentials());
    let protocol = match (credentials.is_some(), tls) {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    };
    config.set("security.protocol", protocol);
    if let Some(credentials) = credentials {
        let mechanism = match sasl {
            None | Some(Mechanism::Plain) => "PLAIN",
            Some(Mechanism::ScramSha256) => "SCRAM-SHA-256",
            Some(Mechanism::ScramSha512) => "SCRAM-SHA-512",
        };
        config
            .set("sasl.mechanism", mechanism)
            .set("sasl.username", credentials.username)
            .set("sasl.password", credentials.password);
    } else if sasl.is_some() {
        return Err(Error::invalid("url", "sasl needs a user name and a password"));
    }
    if tls {
        let ca = settings.tls.ca.as_ref().map(|path| path.to_string_lossy());
        config.set("ssl.ca.location", ca.as_deref().unwrap_or("probe"));
    }
    if let Some((certificate, key)) = &settings.tls.identity {
        config
            .set("ssl.certificate.location", certificate.to_string_lossy())
            .set("ssl.key.location", key.to_string_lossy());
    }
    Ok(())
}
