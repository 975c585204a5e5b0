//! One session's clients, and how their blocking calls and drops stay off the async threads.

use std::{fmt::Display, ops::Deref, sync::Arc, thread, time::Duration};

use parking_lot::Mutex;
use rdkafka::{
    ClientContext,
    config::{FromClientConfigAndContext, RDKafkaLogLevel},
    consumer::{BaseConsumer, ConsumerContext},
    error::{KafkaError, RDKafkaErrorCode as Code},
    producer::{Producer, PurgeConfig, ThreadedProducer},
};
use tokio::sync::SetOnce;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::config::Config;
use crate::{
    error::{Error, Reason, Result},
    provider::remote::unavailable,
};

/// How long one blocking call waits for the broker.
pub const CALL_LIMIT: Duration = Duration::from_secs(10);

pub struct Cluster {
    pub config: Arc<Config>,
    pub loss: Arc<Loss>,
    /// `None` once closed.
    clients: Mutex<Option<Arc<Owned<Clients>>>>,
    /// Counts the threads and clients that are left.
    alive: TaskTracker,
}

pub struct Clients {
    pub producer: ThreadedProducer<Watch>,
    /// Asks for offsets, which on a connection that fetches would wait behind its long polls.
    pub inspector: BaseConsumer<Quiet>,
}

/// Why the session ended, once it has.
#[derive(Default)]
pub struct Loss {
    pub cause: SetOnce<Error>,
    /// "All brokers are down" does not say why.
    last_trouble: Mutex<Option<String>>,
}

/// The context of the producer, whose connections stand for the session's.
pub struct Watch(Arc<Loss>);

/// The context of a client whose errors reach its callers.
pub struct Quiet;

/// A client that is dropped on a thread of its own.
pub struct Owned<T: Send + 'static>(Option<(T, TaskTrackerToken)>);

impl Cluster {
    /// Blocks. The clients connect when they are first asked something.
    pub fn new(config: Arc<Config>) -> Result<Self> {
        let (loss, alive) = (Arc::new(Loss::default()), TaskTracker::new());
        let clients = Clients {
            producer: create(&config.producer(), Watch(loss.clone()))?,
            inspector: create(config.plain(), Quiet)?,
        };
        let clients = Mutex::new(Some(Arc::new(Owned(Some((clients, alive.token()))))));
        Ok(Self { config, loss, clients, alive })
    }

    pub fn check(&self) -> Result<()> {
        self.loss.cause.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    pub fn clients(&self) -> Result<Arc<Owned<Clients>>> {
        self.check()?;
        self.clients.lock().clone().ok_or_else(closed)
    }

    pub fn own<T: Send>(&self, client: T) -> Owned<T> {
        Owned(Some((client, self.alive.token())))
    }

    /// Runs blocking work, which goes on if the caller gives up.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let cluster = self.clone();
        let done = self.alive.spawn_blocking(move || work(&cluster)).await;
        done.unwrap_or_else(|_| Err(Error::shutting_down()))
    }

    /// Starts a thread that [`close`](Self::close) waits for.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let alive = self.alive.token();
        let started = thread::Builder::new().name("kafka-member".into()).spawn(move || {
            work();
            drop(alive);
        });
        started.map(drop).map_err(|cause| unavailable("start a thread", cause))
    }

    /// Tells everything to stop.
    pub fn end(&self) {
        let _ = self.loss.cause.set(closed());
        self.clients.lock().take();
    }

    pub async fn close(&self) {
        let clients = self.clients.lock().take();
        self.end();
        if let Some(clients) = clients {
            // Or it would reconnect, and send behind the next session's back.
            let purge = PurgeConfig::default().queue().inflight();
            self.alive.spawn_blocking(move || clients.producer.purge(purge));
        }
        self.alive.close();
        self.alive.wait().await;
    }
}

/// Blocks.
pub fn create<C: ClientContext, T: FromClientConfigAndContext<C>>(
    config: &rdkafka::ClientConfig,
    context: C,
) -> Result<T> {
    config.create_with_context(context).map_err(|cause| match cause {
        // The whole error would show the value, which may be a password.
        KafkaError::ClientConfig(_, _, key, _) => unavailable("set up a Kafka client", key),
        cause => unavailable("set up a Kafka client", cause),
    })
}

impl Loss {
    pub fn handle_error(&self, error: &KafkaError, text: &str) {
        tracing::debug!(%error, text, "librdkafka");
        let cause = match error.rdkafka_error_code() {
            Some(Code::Authentication | Code::Fatal) => unavailable("use Kafka", text),
            Some(Code::AllBrokersDown) => {
                let trouble = self.last_trouble.lock().take();
                unavailable("reach Kafka", trouble.as_deref().unwrap_or(text))
            }
            _ => {
                // The timing at its end would make each repeat look like news.
                let steady = text.rsplit_once(" (after ").map_or(text, |(start, _)| start);
                *self.last_trouble.lock() = Some(steady.to_owned());
                return;
            }
        };
        let _ = self.cause.set(cause);
    }
}

impl ClientContext for Watch {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        Quiet.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, text: &str) {
        self.0.handle_error(&error, text);
    }
}

impl ClientContext for Quiet {
    fn log(&self, _: RDKafkaLogLevel, facility: &str, text: &str) {
        tracing::debug!(facility, text, "librdkafka");
    }

    fn error(&self, error: KafkaError, text: &str) {
        tracing::debug!(%error, text, "librdkafka");
    }
}

impl ConsumerContext for Quiet {}

impl<T: Send> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        match &self.0 {
            Some((client, _)) => client,
            None => unreachable!("it is taken only by the drop"),
        }
    }
}

impl<T: Send> Drop for Owned<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        // Where no thread can start, the client is dropped here.
        let _ = thread::Builder::new().name("kafka-drop".into()).spawn(move || drop(client));
    }
}

pub fn closed() -> Error {
    Reason::BrokerUnavailable.because("the connection to Kafka is closed")
}

/// The reason for an answer that asking again would not change.
pub fn refusal(code: Code) -> Option<Reason> {
    Some(match code {
        Code::UnknownTopic
        | Code::UnknownPartition
        | Code::UnknownTopicOrPartition
        | Code::UnknownTopicId => Reason::NotFound,
        Code::TopicAuthorizationFailed
        | Code::GroupAuthorizationFailed
        | Code::ClusterAuthorizationFailed
        | Code::PolicyViolation => Reason::PermissionDenied,
        Code::MessageSizeTooLarge
        | Code::MessageBatchTooLarge
        | Code::OffsetMetadataTooLarge
        | Code::InvalidCommitOffsetSize
        | Code::GroupMaxSizeReached => Reason::LimitExceeded,
        Code::InvalidTopic
        | Code::InvalidRecord
        | Code::InvalidTimestamp
        | Code::InvalidGroupId
        | Code::InvalidPartitions
        | Code::InvalidSessionTimeout => Reason::InvalidArgument,
        Code::InconsistentGroupProtocol => Reason::WrongState,
        _ => return None,
    })
}

pub fn answer_of(action: impl Display, code: Code) -> Error {
    refusal(code).unwrap_or(Reason::BrokerUnavailable).because(format!("cannot {action}: {code}"))
}

pub fn failure(action: impl Display, cause: KafkaError) -> Error {
    match cause.rdkafka_error_code() {
        Some(code) => answer_of(action, code),
        None => unavailable(action, cause),
    }
}
