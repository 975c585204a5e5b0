//! The clients that stream large messages. Each breaks off some transfers itself, and resumes.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::sleep;
use tonic::{Code, Status};
use triggerd::proto::{
    send_stream_request::{Frame, Open},
    *,
};

use super::{
    flow::Flow,
    record::{Act, Answer},
};
use crate::{clients::*, harness::millis};

const CHUNK: usize = 512 << 10;
/// Makes a transfer last, so that faults fall into it.
const BETWEEN_CHUNKS: Duration = Duration::from_millis(5);

pub async fn upload(flow: Arc<Flow>) {
    let mut dice = flow.dice(0);
    while let Some(numbers) = flow.next_batch(&mut dice).await {
        let (number, began) = (numbers.start, flow.stage.now());
        let gives_up = number.is_multiple_of(3);
        let mut sender = Sender { flow: &flow, number, durable: 0, gives_up, finishes: 0 };
        while let Err(status) = sender.attempt().await {
            assert_ne!(status.code(), Code::DataLoss, "upload {number}: {status}");
            flow.stage.recover().await;
        }
        (1..sender.finishes).for_each(|_| flow.note_sent(numbers.clone(), Answer::Unknown, began));
        flow.note_sent(numbers, Answer::Confirmed, began);
    }
}

struct Sender<'a> {
    flow: &'a Flow,
    number: u32,
    /// The most that the server has called durable.
    durable: usize,
    gives_up: bool,
    finishes: u32,
}

impl Sender<'_> {
    async fn attempt(&mut self) -> Result<(), Status> {
        let (flow, id) = (self.flow, self.number.to_string());
        let body = flow.body(self.number);
        self.ask_progress().await?;
        flow.stage.resumed_transfers.fetch_add(u32::from(self.durable > 0), Relaxed);
        let message = Some(Message { id: id.clone(), ..Default::default() });
        let open = Open { destination: flow.name.clone(), message, ..open(&id) };
        let upload = Upload::open(&flow.stage.relayed, open).await;
        for start in (self.durable..body.len()).step_by(CHUNK) {
            let data = body.slice(start..body.len().min(start + CHUNK));
            upload.send(Frame::Chunk(Chunk { offset: Some(start as u64), data })).await;
            sleep(BETWEEN_CHUNKS).await;
            self.ask_progress().await?;
            if start >= body.len() / 2 && std::mem::take(&mut self.gives_up) {
                return Err(upload.half_close().await.unwrap_err());
            }
        }
        self.finishes += 1;
        upload.finish(Some(crc32c(&body))).await.map(drop)
    }

    async fn ask_progress(&mut self) -> Result<(), Status> {
        let found = match self.flow.stage.relayed.upload_status(&self.number.to_string()).await {
            Err(status) if status.code() == Code::NotFound => GetUploadResponse::default(),
            found => found?,
        };
        let size = found.committed_size as usize;
        if size < self.durable {
            self.flow.note_seen(&[(self.number, Act::Shrunk)]);
        } else if self.flow.body(self.number).get(..size).map(crc32c) != Some(found.crc32c) {
            self.flow.note_seen(&[(self.number, Act::Garbled)]);
        }
        self.durable = size;
        Ok(())
    }
}

/// Takes the flow's messages, or its dead letters. It is never cut off alone, since a message whose
/// `Start` it missed could stay its own for five minutes.
pub async fn download(flow: Arc<Flow>, dead: bool) {
    let (server, mut dice) = (&flow.stage.direct, flow.dice(1));
    let consumer = if dead { flow.dead_letter_queue() } else { flow.name.clone() };
    let (timeout, chunk_size) = (millis(1000), CHUNK as u32);
    let mut request = ReceiveStreamRequest { timeout, chunk_size, ..next_of(&consumer) };
    loop {
        let Ok(opened) = Download::try_open(server.channel(), request.clone()).await else {
            flow.stage.recover().await;
            continue;
        };
        let Some(mut download) = opened else { continue };
        let (number, _) = flow.identify(delivery(&download.start));
        let asked = request.resume.take().filter(|point| point.message_id == number.to_string());
        let offset = download.start.offset;
        assert!(offset == 0 || asked.is_some_and(|point| point.offset == offset));
        flow.stage.resumed_transfers.fetch_add(u32::from(offset > 0), Relaxed);
        let act = match read(&flow, number, &mut download).await {
            None => {
                request = download.resumed(request);
                continue;
            }
            Some(false) => Act::Garbled,
            Some(true) if dead => Act::Buried,
            Some(true) => flow.decide(number, &mut dice),
        };
        flow.note_seen(&[(number, act)]);
        let settled = if act == Act::Rejected {
            let ack_ids = vec![delivery(&download.start).ack_id.clone()];
            server.consumers().reject(RejectRequest { ack_ids, error: "".into() }).await.is_ok()
        } else {
            server.close_stream(&download.start, false).await.is_ok()
        };
        if settled && !dead {
            flow.note_seen(&[(number, Act::Settled)]);
        }
    }
}

/// Whether the rest of the body is right; `None` if the call ended first.
async fn read(flow: &Flow, number: u32, download: &mut Download) -> Option<bool> {
    let body = flow.body(number);
    while let Some(data) = download.chunk().await.ok()? {
        let end = download.offset as usize;
        if body.get(end - data.len()..end) != Some(&data[..]) {
            return Some(false);
        }
        if number % 3 == 2 && download.start.offset == 0 && end >= body.len() / 2 {
            return None;
        }
        sleep(BETWEEN_CHUNKS).await;
    }
    Some(download.end.is_some_and(|end| end.crc32c == crc32c(&body)))
}
