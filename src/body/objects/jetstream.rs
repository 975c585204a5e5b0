//! Objects in a JetStream stream: each is the one message of its subject.

use std::{ops::Range, time::Duration};

use async_nats::{
    Client,
    connection::State,
    jetstream::{
        self, Context, ErrorCode,
        context::{GetStreamErrorKind, PublishErrorKind},
        message::PublishMessage,
        stream::{
            Config, DiscardPolicy, LastRawMessageErrorKind, RetentionPolicy, StorageType, Stream,
        },
    },
};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{TryStreamExt, future::BoxFuture};
use tokio::sync::OnceCell;

use super::{Object, Objects, Version, unavailable, within};
use crate::error::{Error, Result};

const ANSWER_LIMIT: Duration = Duration::from_secs(10);

pub struct JetStreamSettings {
    pub stream: String,
    pub replicas: usize,
    /// Whether a missing stream is created.
    pub create: bool,
    /// Makes one attempt, for a client that then reconnects by itself.
    pub connect: Box<dyn Fn() -> BoxFuture<'static, Result<Client>> + Send + Sync>,
}

pub struct JetStream {
    settings: JetStreamSettings,
    context: OnceCell<Context>,
}

impl JetStream {
    /// Checks the settings. It connects when it is first used.
    pub fn new(settings: JetStreamSettings) -> Result<Self> {
        let fit = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        if !(1..=64).contains(&settings.stream.len()) || !settings.stream.chars().all(fit) {
            let message = "name the stream with up to 64 letters, digits, - and _";
            return Err(Error::invalid("stream", message));
        }
        Ok(Self { settings, context: OnceCell::new() })
    }

    async fn context(&self) -> Result<&Context> {
        let connect = async || {
            let client = (self.settings.connect)().await;
            let mut context = jetstream::new(client.map_err(|cause| unavailable("reach", cause))?);
            context.set_timeout(ANSWER_LIMIT);
            Result::<_>::Ok(context)
        };
        let context = self.context.get_or_try_init(connect).await?;
        // The client would keep a request, and send it long after its caller gave up.
        match context.client().connection_state() {
            State::Connected => Ok(context),
            _ => Err(unavailable("reach", "the connection to NATS is lost")),
        }
    }

    async fn stream(&self) -> Result<Stream<()>> {
        let stream = self.context().await?.get_stream_no_info(&self.settings.stream).await;
        stream.map_err(|cause| unavailable("reach", cause))
    }

    fn subject(&self, name: &str) -> String {
        format!("$TRIGGERD.{}.{}", self.settings.stream, name.replace('/', "."))
    }

    fn config(&self) -> Config {
        Config {
            name: self.settings.stream.clone(),
            subjects: vec![self.subject(">")],
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            allow_direct: true,
            num_replicas: self.settings.replicas,
            ..Config::default()
        }
    }

    /// Refuses a stream that would drop objects by itself, or is meant for something else.
    fn check(&self, found: &Config) -> Result<()> {
        let fit = found.subjects == [self.subject(">")]
            && found.storage == StorageType::File
            && found.retention == RetentionPolicy::Limits
            && found.discard == DiscardPolicy::New
            && found.max_age.is_zero()
            && found.max_messages_per_subject == 1
            && found.allow_direct;
        if fit { Ok(()) } else { Err(self.unfit()) }
    }

    fn unfit(&self) -> Error {
        let (stream, subjects) = (&self.settings.stream, self.subject(">"));
        let advice = format_args!(
            "it needs a stream {stream} with the subjects {subjects}, file storage, limits \
             retention, no maximum age, discard new, one message a subject and direct gets"
        );
        unavailable("use", advice)
    }

    async fn publish(&self, name: &str, message: PublishMessage) -> Result<Option<Version>> {
        let context = self.context().await?;
        match async { context.send_publish(self.subject(name), message).await?.await }.await {
            Ok(stored) => Ok(Some(stored.sequence.to_string())),
            Err(cause) if cause.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
            Err(cause) => Err(unavailable("write to", cause)),
        }
    }
}

#[async_trait]
impl Objects for JetStream {
    /// A message stops at 1 MiB, headers included.
    fn part_bytes(&self) -> u64 {
        512 << 10
    }

    async fn reach(&self, create: bool) -> Result<bool> {
        let context = self.context().await?;
        let cause = match context.get_stream(&self.settings.stream).await {
            Ok(stream) => return self.check(&stream.cached_info().config).map(|()| true),
            Err(cause) => cause,
        };
        match cause.kind() {
            GetStreamErrorKind::JetStream(e) if e.error_code() == ErrorCode::STREAM_NOT_FOUND => {}
            _ => return Err(unavailable("reach", cause)),
        }
        match (create, self.settings.create) {
            (false, _) => Ok(false),
            (true, false) => Err(self.unfit()),
            (true, true) => {
                let created = context.create_stream(self.config()).await;
                created.map(|_| true).map_err(|cause| unavailable("create", cause))
            }
        }
    }

    async fn put(&self, name: &str, data: Bytes) -> Result<()> {
        let stored = self.publish(name, PublishMessage::build().payload(data)).await?;
        stored.map(drop).ok_or_else(|| unavailable("write to", "it refused the message"))
    }

    async fn replace(
        &self,
        name: &str,
        data: Bytes,
        expected: Option<&str>,
    ) -> Result<Option<Version>> {
        let sequence = expected.and_then(|version| version.parse().ok()).unwrap_or(0);
        let message = PublishMessage::build().expected_last_subject_sequence(sequence);
        self.publish(name, message.payload(data)).await
    }

    /// Asks the stream's leader, since a replica may be behind.
    async fn get(&self, name: &str) -> Result<Option<Object>> {
        match self.stream().await?.get_last_raw_message_by_subject(&self.subject(name)).await {
            Ok(found) => {
                Ok(Some(Object { data: found.payload, version: found.sequence.to_string() }))
            }
            Err(cause) if cause.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
            Err(cause) => Err(unavailable("read from", cause)),
        }
    }

    /// Any replica may answer, without the leader's JSON. Only the leader can deny the object.
    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        let data = match self.stream().await?.direct_get_last_for_subject(self.subject(name)).await
        {
            Ok(found) => found.payload,
            Err(_) => self.get(name).await?.map(|object| object.data).unwrap_or_default(),
        };
        Ok(within(&data, range))
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let (stream, start) = (self.stream().await?, self.subject(folder) + ".");
        let listing = async {
            let subjects = stream.info_with_subjects(format!("{start}>")).await?;
            let name = |(subject, _): (String, usize)| {
                subject.strip_prefix(&start).unwrap_or_default().replace('.', "/")
            };
            subjects.map_ok(name).try_collect::<Vec<_>>().await
        };
        listing.await.map_err(|cause| unavailable("list", cause))
    }

    async fn delete(&self, name: &str) -> Result<()> {
        let purged = self.stream().await?.purge().filter(self.subject(name)).await;
        purged.map(drop).map_err(|cause| unavailable("delete from", cause))
    }

    async fn clear(&self, folder: &str) -> Result<()> {
        self.delete(&format!("{folder}/>")).await
    }
}
