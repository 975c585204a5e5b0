//! `SendStream` and `ReceiveStream`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use async_stream::stream;
use tonic::{Streaming, transport::Channel};
use triggerd::proto::{
    Chunk, CloseStreamRequest, ReceiveStreamRequest, ReceiveStreamResponse, ReleaseRequest,
    ResumePoint, SendStreamRequest,
    consumer_service_client::ConsumerServiceClient,
    producer_service_client::ProducerServiceClient,
    receive_stream_request::Source,
    receive_stream_response::Frame,
    send_stream_request::{self, Finish, Open},
};

use super::{CONSUMER, Server, queue::QUEUE};
use crate::{
    body::{Body, CHUNK_BYTES, Checksum},
    measure::{Sample, measure},
    process::next,
};

const MESSAGE_ID: &str = "large";

impl Server {
    /// Resumable, and with a checksum computed on the way.
    pub async fn measure_upload(&self, body: &Body) -> Result<Sample> {
        use send_stream_request::Frame;
        let open = Open {
            destination: QUEUE.into(),
            message: Some(triggerd::proto::Message { id: MESSAGE_ID.into(), ..Default::default() }),
            upload_id: "upload".into(),
            ..Default::default()
        };
        let (source, request) = (body.clone(), |frame| SendStreamRequest { frame: Some(frame) });
        let requests = stream! {
            yield request(Frame::Open(open));
            let mut sum = Checksum::default();
            for index in 0..source.chunks {
                let data = source.chunk(index);
                sum.update(&data);
                yield request(Frame::Chunk(Chunk { offset: Some(index * CHUNK_BYTES), data }));
            }
            yield request(Frame::Finish(Finish { crc32c: Some(sum.crc32c()) }));
        };
        measure(&self.process, body.amount(), async {
            let mut client = ProducerServiceClient::new(self.channel.clone());
            let size = client.send_stream(requests).await?.into_inner().size;
            ensure!(size == body.size(), "{size} of {} bytes confirmed", body.size());
            Ok(Vec::new())
        })
        .await
    }

    /// Reads and verifies the consumer's next message. Also returns its `ack_id`.
    pub async fn measure_download(&self, body: &Body, over: Channel) -> Result<(Sample, String)> {
        let mut ack_id = String::new();
        let sample = measure(&self.process, body.amount(), async {
            let (mut frames, mut sum) = (receive(over, None).await?, Checksum::default());
            loop {
                match next(&mut frames).await?.frame {
                    Some(Frame::Start(start)) => ack_id = start.delivery.unwrap_or_default().ack_id,
                    Some(Frame::Chunk(chunk)) => sum.update(&chunk.data),
                    _ => return body.verify(&sum).map(|()| Vec::new()),
                }
            }
        });
        Ok((sample.await?, ack_id))
    }

    /// Reads the consumer's next message so many times.
    pub async fn measure_last_download(
        &self,
        body: &Body,
        over: Channel,
        reads: usize,
    ) -> Result<(Sample, String)> {
        for _ in 1..reads {
            self.release(self.measure_download(body, over.clone()).await?.1).await?;
        }
        self.measure_download(body, over).await
    }

    /// How long a read that resumes at a chunk waits for it. The call is then broken off.
    pub async fn time_resume(&self, body: &Body, index: u64) -> Result<Duration> {
        // On a shared connection, the last call's chunks would be in the way.
        let channel = self.tuned_channel().await?;
        let offset = index * CHUNK_BYTES;
        let resume = ResumePoint { message_id: MESSAGE_ID.into(), offset, ..Default::default() };
        let started = Instant::now();
        let mut frames = receive(channel, Some(resume)).await?;
        let frames = (next(&mut frames).await?.frame, next(&mut frames).await?.frame);
        let waited = started.elapsed();
        let (Some(Frame::Start(_)), Some(Frame::Chunk(chunk))) = frames else {
            bail!("a resumed read did not begin with Start and a chunk");
        };
        let is_right = chunk.offset == Some(offset) && body.chunk(index).starts_with(&chunk.data);
        ensure!(is_right, "a read that resumed at {offset} got other bytes");
        Ok(waited)
    }

    pub async fn release(&self, ack_id: String) -> Result<()> {
        self.consumers().release(ReleaseRequest { ack_ids: vec![ack_id] }).await?;
        Ok(())
    }

    pub async fn close_stream(&self, ack_id: String) -> Result<()> {
        self.consumers().close_stream(CloseStreamRequest { ack_id, discard: false }).await?;
        self.emptied().await
    }

    /// Downloads, verifies and acknowledges what was uploaded.
    pub async fn take_upload(&self, body: &Body, reads: usize) -> Result<Sample> {
        self.create_consumer(QUEUE, "").await?;
        let (sample, ack_id) =
            self.measure_last_download(body, self.channel.clone(), reads).await?;
        self.close_stream(ack_id).await?;
        Ok(sample)
    }
}

async fn receive(
    channel: Channel,
    resume: Option<ResumePoint>,
) -> Result<Streaming<ReceiveStreamResponse>> {
    let request = ReceiveStreamRequest {
        source: Some(Source::Consumer(CONSUMER.into())),
        timeout: Some(prost_types::Duration { seconds: 30, nanos: 0 }),
        resume,
        ..Default::default()
    };
    Ok(ConsumerServiceClient::new(channel).receive_stream(request).await?.into_inner())
}
