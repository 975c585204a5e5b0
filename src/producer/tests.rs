use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use tempfile::TempDir;
use tokio::sync::watch;

use super::*;
use crate::{
    body::{self, Bodies, Directory, Piece, ReadOptions},
    connection::holder_of,
    error::Confirmation,
    message::{MAX_INLINE_BODY, Manifest, RESERVED_BYTES},
    proto::{
        Chunk, SendStreamResponse,
        send_stream_request::{Finish, Frame, Open},
    },
    provider::{embedded::Embedded, *},
};

const PATIENCE: Duration = Duration::from_secs(30);
const SMALL_BROKER: usize = 256 << 10;

/// The embedded broker posing as a small and plain one, whose sends can be held up or go unanswered.
struct Plain {
    inner: Arc<dyn Provider>,
    paused: watch::Sender<bool>,
    loses_answer: AtomicBool,
}

#[async_trait]
impl Provider for Plain {
    fn name(&self) -> &'static str {
        "plain"
    }

    fn capabilities(&self) -> Capabilities {
        let all = self.inner.capabilities();
        Capabilities {
            max_message_bytes: SMALL_BROKER,
            priorities: false,
            delays: false,
            shared: true,
            ..all
        }
    }

    fn health(&self) -> Result<()> {
        self.inner.health()
    }

    fn send(&self, destination: &Destination, messages: Vec<Message>) -> Confirmation {
        let (inner, destination) = (self.inner.clone(), destination.clone());
        let (mut paused, lost) = (self.paused.subscribe(), self.loses_answer.swap(false, SeqCst));
        Box::pin(async move {
            paused.wait_for(|paused| !paused).await.unwrap();
            inner.send(&destination, messages).await?;
            if lost { Err(Reason::OutcomeUnknown.because("no answer")) } else { Ok(()) }
        })
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Subscription>> {
        self.inner.subscribe(spec).await
    }

    async fn unsubscribe(&self, topic: &Destination, durable: &str) -> Result<()> {
        self.inner.unsubscribe(topic, durable).await
    }

    async fn destinations(&self, after: &str, limit: usize) -> Result<Vec<Depth>> {
        self.inner.destinations(after, limit).await
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<Depth>> {
        self.inner.depth(destination).await
    }

    async fn browse(&self, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
        self.inner.browse(backlog, token, credit).await
    }

    async fn purge(&self, backlog: &Backlog) -> Result<u64> {
        self.inner.purge(backlog).await
    }

    async fn holds_body(&self, body: &str) -> Result<Option<bool>> {
        self.inner.holds_body(body).await
    }

    async fn close(&self) {
        self.inner.close().await;
    }
}

struct Rig {
    broker: Arc<Plain>,
    bodies: Arc<Bodies>,
    connection: Arc<Connection>,
    producer: Producer,
    backlog: Backlog,
    dir: TempDir,
}

impl Rig {
    fn new() -> Self {
        let (dir, budget) = (TempDir::new().unwrap(), Budget::new(4 << 20));
        let inner = Arc::new(Embedded::open(&dir.path().join("broker")).unwrap());
        let broker =
            Arc::new(Plain { inner, paused: Default::default(), loses_answer: false.into() });
        let store = Arc::new(Directory::open(&dir.path().join("store")).unwrap());
        let bodies = Bodies::new(store, vec![holder_of(broker.clone())], budget.clone());
        let connection = connect("default", broker.clone(), Some(&bodies));
        let backlog =
            Backlog { destination: Destination::queue("q"), durable: None, selector: None };
        Self { broker, bodies, connection, producer: Producer::new(budget), backlog, dir }
    }

    async fn start_send(&self, messages: Vec<Message>) -> Result<Sending> {
        self.producer.send(&self.connection, &self.backlog.destination, messages).await
    }

    async fn send(&self, messages: Vec<Message>) -> Result<Vec<String>> {
        self.start_send(messages).await?.await
    }

    fn open(&self, upload_id: &str) -> Open {
        let destination = self.backlog.destination.to_string();
        Open { destination, upload_id: upload_id.into(), ..Open::default() }
    }

    async fn call(&self, open: Open, frames: &[Frame]) -> Result<SendStreamResponse> {
        let frames = stream::iter(frames.iter().cloned().map(Ok));
        self.producer.upload(&self.connection, open, frames).await
    }

    async fn waiting(&self) -> Vec<Message> {
        let all = Credit { count: 100, bytes: 1 << 30 };
        let page = self.broker.browse(&self.backlog, "", all).await.unwrap();
        page.messages.into_iter().map(|shown| shown.message).collect()
    }

    /// The waiting messages' bodies, each with whether it is stored.
    async fn bodies_waiting(&self) -> Vec<(Vec<u8>, bool)> {
        let (mut all, budget) = (Vec::new(), Budget::default());
        for message in self.waiting().await {
            let options = ReadOptions { offset: 0, chunk_size: 0, read_timeout: PATIENCE };
            let mut reader =
                body::read(Some(&self.bodies), &budget, &message, options).await.unwrap();
            let mut bytes = Vec::new();
            while let Piece::Chunk { data, .. } = reader.next().await.unwrap() {
                bytes.extend_from_slice(&data);
            }
            all.push((bytes, Manifest::of(&message).is_some()));
        }
        all
    }

    fn stored_files(&self) -> usize {
        std::fs::read_dir(self.dir.path().join("store/bodies")).unwrap().count()
    }
}

fn connect(
    name: &str,
    provider: Arc<dyn Provider>,
    bodies: Option<&Arc<Bodies>>,
) -> Arc<Connection> {
    Arc::new(Connection { bodies: bodies.cloned(), ..Connection::new(name, provider) })
}

fn sized(size: usize) -> Message {
    Message { body: vec![7; size].into(), ..Message::default() }
}

fn chunk(offset: Option<u64>, data: impl Into<Bytes>) -> Frame {
    Frame::Chunk(Chunk { offset, data: data.into() })
}

const FINISH: Frame = Frame::Finish(Finish { crc32c: None });

#[track_caller]
fn assert_refused<T>(result: Result<T>, reason: Reason, field: &str) -> Error {
    let error = result.err().expect("it should be refused");
    assert_eq!((error.reason(), error.field().unwrap_or("")), (reason, field), "{error}");
    error
}

#[tokio::test]
async fn a_batch_keeps_its_order_and_stores_only_what_does_not_fit() {
    let rig = Rig::new();
    let sizes = [0, SMALL_BROKER - RESERVED_BYTES - 100, SMALL_BROKER - RESERVED_BYTES, 5];
    let ids = rig.send(sizes.map(sized).to_vec()).await.unwrap();
    assert_eq!(rig.waiting().await.into_iter().map(|message| message.id).collect::<Vec<_>>(), ids);
    assert!(rig.bodies_waiting().await == sizes.map(|size| (vec![7; size], size == sizes[2])));
}

#[tokio::test]
async fn the_embedded_broker_stores_what_no_response_could_carry() {
    let rig = Rig::new();
    let embedded = connect("default", rig.broker.inner.clone(), Some(&rig.bodies));
    let batch = vec![sized(MAX_INLINE_BODY), sized(MAX_INLINE_BODY + 1)];
    let Staged { messages, holds } =
        rig.producer.stage(&embedded, &rig.backlog.destination, batch).await.unwrap();
    assert_eq!(
        messages.iter().map(|m| Manifest::of(m).is_some()).collect::<Vec<_>>(),
        [false, true]
    );
    for (holds, files) in [(Some(holds), 3), (None, 0)] {
        rig.bodies.sweep(0).await.unwrap();
        assert_eq!(rig.stored_files(), files);
        drop(holds);
    }
}

#[tokio::test]
async fn one_bad_message_refuses_its_whole_batch() {
    let mut rig = Rig::new();
    rig.connection = connect("default", rig.broker.clone(), None);
    let delivery_time = Some(time::timestamp(0));
    for (bad, reason, field) in [
        (Message { priority: Some(10), ..sized(0) }, Reason::InvalidArgument, "priority"),
        (Message { priority: Some(9), ..sized(0) }, Reason::Unsupported, "priority"),
        (Message { delivery_time, ..sized(0) }, Reason::Unsupported, "delivery_time"),
        (sized(SMALL_BROKER), Reason::Unsupported, "body"),
    ] {
        let result = rig.send(vec![sized(1), bad]).await;
        let error = assert_refused(result, reason, &format!("messages[1].{field}"));
        assert_eq!(error.items(), [Err(reason); 2]);
        assert_eq!(error.to_string().contains("body_store"), field == "body");
    }
    assert_refused(rig.send(Vec::new()).await, Reason::InvalidArgument, "messages");
    assert_refused(
        rig.send(vec![sized(0); MAX_BATCH + 1]).await,
        Reason::LimitExceeded,
        "messages",
    );
    assert!(rig.waiting().await.is_empty());
}

#[tokio::test]
async fn a_send_keeps_its_room_and_body_until_confirmed_whatever_the_caller_does() {
    for drops in [false, true] {
        let rig = Rig::new();
        rig.broker.paused.send_replace(true);
        let sending = rig.start_send(vec![sized(2 << 20)]).await.unwrap();
        let mut unread = Pipeline::start();
        if drops {
            drop(sending)
        } else {
            unread.push(sending)
        }
        rig.bodies.sweep(0).await.unwrap();
        assert!(rig.start_send(vec![sized(1)]).now_or_never().is_none());

        rig.broker.paused.send_replace(false);
        tokio::time::timeout(PATIENCE, rig.send(vec![sized(1)])).await.unwrap().unwrap();
        assert!(rig.bodies_waiting().await == [(vec![7; 2 << 20], true), (vec![7], false)]);
    }
}

#[tokio::test]
async fn a_broker_failure_gives_each_item_a_result() {
    let rig = Rig::new();
    rig.broker.loses_answer.store(true, SeqCst);
    let error = rig.send(vec![sized(1); 3]).await.unwrap_err();
    assert_eq!(error.items(), [Err(Reason::OutcomeUnknown); 3]);
}

#[tokio::test]
async fn an_upload_travels_inline_if_it_fits_and_only_after_finish() {
    for (id, size) in [("", 0), ("", 100_000), ("", 200_000), ("../ü\0", 100_000), ("a", 200_000)]
    {
        let (rig, stored) = (Rig::new(), 2 * size > SMALL_BROKER);
        let frames = [chunk(None, vec![1; size]), chunk(Some(size as u64), vec![2; size]), FINISH];
        let unfinished = rig.call(rig.open(&id.repeat(2)), &frames[..2]).await;
        assert_refused(unfinished, Reason::UploadIncomplete, "");
        let response = rig.call(rig.open(id), &frames).await.unwrap();
        assert_eq!(response.size, 2 * size as u64);
        assert_eq!(response.message_id, rig.waiting().await[0].id);
        assert!(rig.bodies_waiting().await == [([vec![1; size], vec![2; size]].concat(), stored)]);
        assert_eq!(rig.stored_files() == 0, id.is_empty() && !stored);
    }
}

#[tokio::test]
async fn an_upload_with_no_memory_to_spare_goes_through_the_store() {
    let mut rig = Rig::new();
    rig.producer = Producer::new(Budget::new(1000));
    let frames = [chunk(None, vec![1; 100_000]), FINISH];
    rig.call(rig.open(""), &frames).await.unwrap();
    assert!(rig.stored_files() > 0 && rig.bodies_waiting().await == [(vec![1; 100_000], false)]);
    rig.connection = connect("default", rig.broker.clone(), None);
    assert_refused(rig.call(rig.open(""), &frames).await, Reason::TooMany, "");
}

#[tokio::test]
async fn a_cancelled_upload_resumes_at_the_offset_it_is_told() {
    let rig = Rig::new();
    let frames = stream::iter([Ok(chunk(None, "hello "))]).chain(stream::pending());
    let status = async || rig.producer.upload_status(&rig.connection, "id").await;
    let committed = async { while !status().await.is_ok_and(|now| now.committed_size == 6) {} };
    tokio::select! {
        ended = rig.producer.upload(&rig.connection, rig.open("id"), frames) => panic!("{ended:?}"),
        waited = tokio::time::timeout(PATIENCE, committed) => waited.unwrap(),
    }
    for offset in [None, Some(0), Some(7)] {
        let result = rig.call(rig.open("id"), &[chunk(offset, "world"), FINISH]).await;
        let error = assert_refused(result, Reason::WrongOffset, "chunk.offset");
        assert_eq!(error.metadata(), [("offset", "6".to_owned())]);
    }
    let before = status().await.unwrap();
    let frames = [chunk(Some(6), "wor"), chunk(None, "ld"), FINISH];
    assert_eq!(rig.call(rig.open("id"), &frames).await.unwrap().message_id, before.message_id);
    assert_eq!((before.finished, status().await.unwrap().finished), (false, true));
    assert_eq!(rig.bodies_waiting().await, [(b"hello world".to_vec(), false)]);

    let other = connect("other", rig.broker.clone(), Some(&rig.bodies));
    assert_refused(rig.producer.upload_status(&other, "id").await, Reason::NotFound, "upload_id");
}

#[tokio::test]
async fn finish_after_a_lost_answer_finds_the_message_in_the_broker() {
    for (size, topic) in [(10, false), (10, true), (SMALL_BROKER, false), (SMALL_BROKER, true)] {
        let mut rig = Rig::new();
        if topic {
            rig.backlog.destination = Destination::topic("t");
            rig.backlog.durable = Some("d".into());
            rig.broker.subscribe(&rig.backlog).await.unwrap().close().await;
        }
        rig.broker.loses_answer.store(true, SeqCst);
        let first = rig.call(rig.open("id"), &[chunk(None, vec![1; size]), FINISH]).await;
        assert_refused(first, Reason::OutcomeUnknown, "");
        rig.call(rig.open("id"), &[FINISH]).await.unwrap();
        assert_eq!(rig.waiting().await.len(), 1);
    }
}

#[tokio::test]
async fn malformed_uploads_are_refused_by_field() {
    let mut rig = Rig::new();
    rig.call(rig.open("used"), &[]).await.unwrap_err();
    let (invalid, used) = (Reason::InvalidArgument, rig.open("used"));
    let typed = Some(Message { r#type: "other".into(), ..Message::default() });
    for (open, reason, field) in [
        (Open::default(), invalid, "open.destination"),
        (rig.open(&"x".repeat(201)), invalid, "open.upload_id"),
        (Open { message: Some(sized(1)), ..rig.open("") }, invalid, "open.message.body"),
        (Open { message: typed, ..used.clone() }, Reason::AlreadyExists, "open.upload_id"),
        (Open { destination: "r".into(), ..used }, Reason::AlreadyExists, "open.upload_id"),
    ] {
        assert_refused(rig.call(open, &[FINISH]).await, reason, field);
    }
    assert_refused(rig.call(rig.open(""), &[Frame::Open(rig.open(""))]).await, invalid, "open");
    let wrong = [chunk(None, "a"), Frame::Finish(Finish { crc32c: Some(1) })];
    assert_refused(rig.call(rig.open(""), &wrong).await, Reason::ChecksumMismatch, "finish.crc32c");

    rig.connection = connect("default", rig.broker.clone(), None);
    let live = Open { live: true, ..rig.open("") };
    for (open, field) in
        [(rig.open(""), ""), (rig.open("id"), "open.upload_id"), (live, "open.live")]
    {
        let result = rig.call(open, &[chunk(None, vec![0; SMALL_BROKER]), FINISH]).await;
        assert!(
            assert_refused(result, Reason::Unsupported, field).to_string().contains("body_store")
        );
    }
    assert!(rig.waiting().await.is_empty());
}
