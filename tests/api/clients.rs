//! Stock clients for consumers and streams.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use prost::Message as _;
use tokio::{sync::mpsc, task::JoinHandle, time::timeout};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::{Code, Status, Streaming, transport::Channel};
use tonic_types::StatusExt;
use triggerd::{
    body::Extent,
    proto::{
        consumer_service_client::ConsumerServiceClient,
        receive_stream_request::Source,
        receive_stream_response::{self, End, Start},
        send_stream_request::{Finish, Frame, Open},
        *,
    },
};

use crate::harness::*;

pub const MIB: usize = 1 << 20;

impl Server {
    /// A server whose consumer `c` takes from the queue `q`.
    pub async fn with_consumer(change: impl FnOnce(&mut Consumer)) -> Self {
        let server = Self::start().await;
        let mut definition = consumer("c", "q");
        change(&mut definition);
        server.create_consumer(definition).await.unwrap();
        server
    }

    pub async fn describe(&self, name: &str) -> Result<Consumer, Status> {
        let request = GetConsumerRequest { name: name.into() };
        Ok(self.consumers().get_consumer(request).await?.into_inner())
    }

    pub async fn await_status(&self, name: &str, test: impl Fn(&ReceiverStatus) -> bool) {
        eventually(async || self.describe(name).await.unwrap().status.filter(&test)).await;
    }

    /// Waits for the consumer's next message.
    pub async fn next_delivery(&self, consumer: &str) -> Delivery {
        let timeout = PATIENCE.try_into().ok();
        let request = ReceiveRequest { consumer: consumer.into(), timeout, ..Default::default() };
        let received = self.consumers().receive(request).await.unwrap();
        received.into_inner().deliveries.pop().expect("nothing came")
    }

    pub async fn acknowledge(&self, deliveries: &[Delivery]) -> Result<(), Status> {
        let request = AcknowledgeRequest { ack_ids: ack_ids(deliveries) };
        self.consumers().acknowledge(request).await.map(drop)
    }

    pub async fn release(&self, deliveries: &[Delivery]) -> Result<(), Status> {
        self.consumers().release(ReleaseRequest { ack_ids: ack_ids(deliveries) }).await.map(drop)
    }

    pub async fn browse(&self, destination: &str) -> Vec<Delivery> {
        let request =
            BrowseDestinationRequest { destination: destination.into(), ..Default::default() };
        self.destinations().browse_destination(request).await.unwrap().into_inner().messages
    }

    /// The reason of each dead letter of the consumer `c`.
    pub async fn dead_reasons(&self) -> Vec<String> {
        let reason = |letter: &Delivery| text(letter, "triggerd_reason").to_owned();
        self.browse("dead.consumer.c").await.iter().map(reason).collect()
    }

    /// Whether a dead letter was kept.
    pub async fn close_stream(&self, start: &Start, discard: bool) -> Result<bool, Status> {
        let request = CloseStreamRequest { ack_id: delivery(start).ack_id.clone(), discard };
        Ok(self.consumers().close_stream(request).await?.into_inner().dead_lettered)
    }

    pub async fn upload_status(&self, upload_id: &str) -> Result<GetUploadResponse, Status> {
        let request = GetUploadRequest { upload_id: upload_id.into(), ..Default::default() };
        Ok(self.producer().get_upload(request).await?.into_inner())
    }

    pub async fn await_committed(&self, upload_id: &str, least: usize) -> GetUploadResponse {
        let enough = |status: &GetUploadResponse| status.committed_size >= least as u64;
        eventually(async || self.upload_status(upload_id).await.ok().filter(enough)).await
    }

    /// Streams `data` to the queue `q`, and returns the message's id.
    pub async fn upload(&self, data: &Bytes) -> String {
        let upload = Upload::open(self, open("")).await;
        upload.write(0, data).await;
        upload.finish(Some(crc32c(data))).await.unwrap().message_id
    }

    pub fn body_files(&self) -> Vec<std::path::PathBuf> {
        let entries = std::fs::read_dir(self.data_dir().join("bodies/bodies")).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    pub async fn await_no_bodies(&self) {
        eventually(async || self.body_files().is_empty().then_some(())).await;
    }
}

/// A Listen call. Dropping it cancels the call.
pub struct Listener {
    responses: Streaming<ListenResponse>,
    requests: Option<mpsc::UnboundedSender<ListenRequest>>,
}

impl Listener {
    pub async fn open(channel: Channel, consumer: &str, credit: u32) -> Self {
        let (requests, queued) = mpsc::unbounded_channel();
        let mut client = ConsumerServiceClient::new(channel);
        let call = client.listen(UnboundedReceiverStream::new(queued)).await.unwrap();
        let listener = Self { responses: call.into_inner(), requests: Some(requests) };
        listener.send(ListenRequest { consumer: consumer.into(), credit, ..Default::default() });
        listener
    }

    pub fn send(&self, request: ListenRequest) {
        self.requests.as_ref().unwrap().send(request).unwrap();
    }

    pub fn half_close(&mut self) {
        self.requests = None;
    }

    pub async fn next(&mut self) -> Result<Option<ListenResponse>, Status> {
        timeout(PATIENCE, self.responses.message()).await.expect("no response came")
    }

    /// The next `count` deliveries.
    pub async fn take(&mut self, count: usize) -> Vec<Delivery> {
        let mut taken = Vec::new();
        while taken.len() < count {
            taken.extend(self.next().await.unwrap().unwrap().deliveries);
        }
        taken
    }

    /// All further responses as one.
    pub async fn rest(mut self) -> ListenResponse {
        let mut all = ListenResponse::default();
        while let Some(response) = self.next().await.unwrap() {
            all.merge(&response.encode_to_vec()[..]).unwrap();
        }
        all
    }
}

/// A SendStream call.
pub struct Upload {
    frames: mpsc::Sender<SendStreamRequest>,
    answer: JoinHandle<Result<SendStreamResponse, Status>>,
}

impl Upload {
    pub async fn open(server: &Server, open: Open) -> Self {
        let (frames, queued) = mpsc::channel(1);
        let mut client = server.producer();
        let answer = tokio::spawn(async move {
            Ok(client.send_stream(ReceiverStream::new(queued)).await?.into_inner())
        });
        let upload = Self { frames, answer };
        upload.send(Frame::Open(open)).await;
        upload
    }

    pub async fn send(&self, frame: Frame) {
        // A call that has ended shows in its answer.
        let _ = self.frames.send(SendStreamRequest { frame: Some(frame) }).await;
    }

    pub async fn write(&self, offset: u64, data: &Bytes) {
        for start in (0..data.len()).step_by(MIB) {
            let data = data.slice(start..data.len().min(start + MIB));
            self.send(Frame::Chunk(Chunk { offset: Some(offset + start as u64), data })).await;
        }
    }

    pub async fn finish(self, crc32c: Option<u32>) -> Result<SendStreamResponse, Status> {
        self.send(Frame::Finish(Finish { crc32c })).await;
        self.half_close().await
    }

    pub async fn half_close(self) -> Result<SendStreamResponse, Status> {
        drop(self.frames);
        timeout(PATIENCE, self.answer).await.expect("no answer came").unwrap()
    }

    pub async fn cancel(self) {
        self.answer.abort();
        assert!(self.answer.await.unwrap_err().is_cancelled());
    }
}

/// A ReceiveStream call. Dropping it cancels the call.
#[derive(Debug)]
pub struct Download {
    pub start: Start,
    pub offset: u64,
    pub end: Option<End>,
    frames: Streaming<ReceiveStreamResponse>,
}

impl Download {
    /// `None` if there is no message.
    pub async fn try_open(
        channel: Channel,
        request: ReceiveStreamRequest,
    ) -> Result<Option<Self>, Status> {
        let mut frames =
            ConsumerServiceClient::new(channel).receive_stream(request).await?.into_inner();
        Ok(frames.message().await?.map(|first| match first.frame {
            Some(receive_stream_response::Frame::Start(start)) => {
                Self { offset: start.offset, start, end: None, frames }
            }
            other => panic!("not Start: {other:?}"),
        }))
    }

    pub async fn open(server: &Server, request: ReceiveStreamRequest) -> Self {
        Self::try_open(server.channel(), request).await.unwrap().expect("there is no message")
    }

    /// The next bytes; `None` at the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Status> {
        let next = timeout(PATIENCE, self.frames.message()).await.expect("no frame came")?;
        match next.and_then(|response| response.frame) {
            Some(receive_stream_response::Frame::Chunk(chunk)) => {
                assert_eq!(chunk.offset, Some(self.offset));
                self.offset += chunk.data.len() as u64;
                Ok(Some(chunk.data))
            }
            Some(receive_stream_response::Frame::End(end)) => {
                assert_eq!(end.size, self.offset);
                self.end = Some(end);
                Ok(None)
            }
            other => panic!("neither a chunk nor End: {other:?}"),
        }
    }

    pub async fn rest(&mut self) -> Result<Bytes, Status> {
        let mut all = Vec::new();
        while let Some(data) = self.chunk().await? {
            all.extend_from_slice(&data);
        }
        Ok(all.into())
    }

    /// Reads on to the end, and checks that this is the rest of `data`.
    pub async fn expect(&mut self, data: &Bytes) {
        let expected = data.slice(self.offset as usize..);
        assert!(self.rest().await.unwrap() == expected, "the bytes differ");
        assert_eq!(self.end.unwrap().crc32c, crc32c(data));
    }

    /// `request`, continued where this call has got to.
    pub fn resumed(&self, request: ReceiveStreamRequest) -> ReceiveStreamRequest {
        let resume = ResumePoint {
            message_id: delivery(&self.start).message.as_ref().unwrap().id.clone(),
            offset: self.offset,
            body_token: self.start.body_token.clone(),
        };
        ReceiveStreamRequest { resume: Some(resume), ..request }
    }
}

pub fn open(upload_id: &str) -> Open {
    Open { destination: "q".into(), upload_id: upload_id.into(), ..Default::default() }
}

pub fn next_of(consumer: &str) -> ReceiveStreamRequest {
    ReceiveStreamRequest { source: Some(Source::Consumer(consumer.into())), ..Default::default() }
}

pub fn held(delivery: &Delivery) -> ReceiveStreamRequest {
    let source = Some(Source::AckId(delivery.ack_id.clone()));
    ReceiveStreamRequest { source, ..Default::default() }
}

pub fn delivery(start: &Start) -> &Delivery {
    start.delivery.as_ref().unwrap()
}

pub fn ack_ids(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(|delivery| delivery.ack_id.clone()).collect()
}

pub fn text<'a>(delivery: &'a Delivery, property: &str) -> &'a str {
    delivery.message.as_ref().unwrap().text_property(property).unwrap()
}

/// Bytes in which a misplaced chunk shows.
pub fn noise(size: usize) -> Bytes {
    let period: Vec<u8> = (0..4099).map(|_| rand::random()).collect();
    Bytes::from(period.repeat(size / period.len() + 1)).slice(..size)
}

pub fn carrying(body: &Bytes) -> Message {
    Message { body: body.clone(), ..Default::default() }
}

pub fn crc32c(data: &[u8]) -> u32 {
    Extent::of(data).crc32c
}

pub fn in_millis(millis: u64) -> Option<prost_types::Timestamp> {
    Some((SystemTime::now() + Duration::from_millis(millis)).into())
}

/// Checks a failed call's code, reason and field.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, Status>, code: Code, reason: &str, field: &str) {
    assert_eq!(refusal(result.map(drop)), (code, reason.into(), field.into()));
}

/// A value in a status's `ErrorInfo`.
pub fn detail(status: &Status, key: &str) -> String {
    status.get_details_error_info().unwrap().metadata[key].clone()
}

/// The count and result of each run in a status's `BatchResults`.
pub fn runs(status: &Status) -> Vec<(u32, ItemResult)> {
    let details = tonic_types::pb::Status::decode(status.details()).unwrap().details;
    let found = details.iter().find(|any| any.type_url.ends_with("BatchResults")).unwrap();
    let results = BatchResults::decode(&found.value[..]).unwrap();
    results.runs.iter().map(|run| (run.count, run.result())).collect()
}
