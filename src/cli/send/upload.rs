//! Sends one message of any size through SendStream, resuming after every break.

use std::time::{Duration, Instant};

use tokio::{sync::mpsc, time::sleep};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    Args,
    input::{CHUNK_BYTES, Input},
    journal::Entry,
    print_ids,
};
use crate::{
    cli::{
        client::{Client, Retry},
        failure::{Failure, Result},
        terminal::{Progress, note},
    },
    error::{Reason, quote},
    message::{Message, random_token, time},
    proto::{
        Chunk, GetUploadRequest, GetUploadResponse, SendStreamRequest,
        send_stream_request::{Finish, Frame, Open},
    },
};

/// How far a pipe is read ahead of what the server has made durable.
const MAX_KEPT_BYTES: u64 = 64 << 20;
const DURABILITY_POLL: Duration = Duration::from_millis(20);
/// A call that lasted this long was healthy, even if its pipe had nothing to send.
const HEALTHY_CALL: Duration = Duration::from_secs(5);

pub async fn send(client: &Client, args: &Args, mut input: Input) -> Result<()> {
    let path = input.file_path();
    let Args { connection, destination, upload_id, live, headers, .. } = args;
    let command = format!("{:?}", (&path, connection, destination, upload_id, live, headers));
    let repeatable = path.is_some() || upload_id.is_some();
    let mut entry = repeatable.then(|| Entry::claim(&command)).flatten();
    let mut unfinished = entry.as_mut().and_then(Entry::unfinished).filter(|open| !expired(open));
    if let Some(open) = &unfinished
        && let Ok(None) = status(client, open).await
    {
        unfinished = None;
    }
    // A repeat must open a named upload with the very same times.
    let keep_entry = upload_id.is_some() && headers.depend_on_the_clock();
    loop {
        let inherited = unfinished.is_some();
        let open = unfinished.take().unwrap_or_else(|| Open {
            connection: connection.clone(),
            destination: destination.to_string(),
            // The server assigns the id, so that a rerun with no journal opens the same message.
            message: Some(Message {
                id: headers.id.clone().unwrap_or_default(),
                ..headers.message()
            }),
            upload_id: upload_id.clone().unwrap_or_else(random_token),
            live: *live,
        });
        if let Some(entry) = &entry {
            entry.record(&open);
        }
        let upload = Upload {
            client,
            open,
            progress: Progress::new(input.size()),
            input: &mut input,
            retry: client.retry(args.retry.retry_for),
            durable: 0,
            needs_id: upload_id.is_some(),
        };
        match upload.run().await {
            Ok(id) => {
                if let Some(entry) = entry.filter(|_| !keep_entry) {
                    entry.remove();
                }
                return print_ids(args, &[id]);
            }
            Err(failure) if inherited && upload_id.is_none() && cannot_resume(&failure) => {
                note("the earlier upload no longer fits this file; starting again");
            }
            Err(failure) => return Err(failure),
        }
    }
}

/// `None` if the server does not know the upload.
async fn status(client: &Client, open: &Open) -> Result<Option<GetUploadResponse>> {
    if open.upload_id.is_empty() {
        return Ok(None);
    }
    let request =
        GetUploadRequest { connection: open.connection.clone(), upload_id: open.upload_id.clone() };
    match client.producer().get_upload(request).await.map_err(Failure::from) {
        Err(failure) if failure.is(Reason::NotFound) => Ok(None),
        response => Ok(Some(response?.into_inner())),
    }
}

fn expired(open: &Open) -> bool {
    let expiry = open.message.as_ref().and_then(|message| message.expire_time);
    expiry.is_some_and(|expiry| time::millis(&expiry) <= time::now_millis())
}

fn cannot_resume(failure: &Failure) -> bool {
    matches!(failure, Failure::Mismatch(_)) || failure.is(Reason::UploadAborted)
}

struct Upload<'a> {
    client: &'a Client,
    open: Open,
    input: &'a mut Input,
    progress: Progress,
    retry: Retry,
    /// The most that the server has reported durable.
    durable: u64,
    /// The user chose the upload id.
    needs_id: bool,
}

impl Upload<'_> {
    /// Returns the message's id.
    async fn run(mut self) -> Result<String> {
        let mut demanded = None;
        loop {
            let failure = match self.attempt(demanded).await {
                Ok(id) => return Ok(id),
                Err(failure) => failure,
            };
            demanded = None;
            let keeps_no_uploads = failure.is(Reason::Unsupported)
                && failure.metadata("field").is_some_and(|field| field == "open.upload_id");
            if keeps_no_uploads && !self.needs_id {
                // It may still fit the broker.
                self.open.upload_id.clear();
            } else if failure.is(Reason::WrongOffset) {
                demanded = failure.metadata("offset").and_then(|offset| offset.parse().ok());
                self.retry.pause(failure).await?;
            } else {
                self.retry.after(failure).await?;
            }
        }
    }

    /// One call, from the durable size or from the offset that the server `demanded` last time.
    async fn attempt(&mut self, demanded: Option<u64>) -> Result<String> {
        let stored = self.stored().await?;
        let size = stored.committed_size;
        self.input.seek(size, size).await?;
        let ours = self.input.taken();
        if (ours.size(), ours.crc32c()) != (size, stored.crc32c)
            || (stored.finished && self.input.next(1).await?.is_some())
        {
            return Err(Failure::Mismatch(format!(
                "upload {} holds other bytes than this input; send it again under a new upload id",
                quote(&self.open.upload_id)
            )));
        }
        // A finished upload is opened all the same: the server checks that it is this message.
        self.input.seek(demanded.unwrap_or(size).max(size), size).await?;
        if size > 0 && !stored.finished {
            note(format_args!("resuming the upload at byte {}", self.input.taken().size()));
        }

        let began = Instant::now();
        let (frames, outgoing) = mpsc::channel(2);
        let mut producer = self.client.producer();
        let result = tokio::select! {
            response = producer.send_stream(ReceiverStream::new(outgoing)) => {
                response.map_err(Failure::from)
            }
            Err(failure) = self.feed(frames) => Err(failure),
        };
        if result.as_ref().is_err_and(Failure::is_break) && began.elapsed() > HEALTHY_CALL {
            self.retry.progressed();
        }
        Ok(result?.into_inner().message_id)
    }

    /// Stops quietly if the call ends first, since the call has the reason.
    async fn feed(&mut self, frames: mpsc::Sender<SendStreamRequest>) -> Result<()> {
        let mut frame = Frame::Open(self.open.clone());
        loop {
            let last = matches!(frame, Frame::Finish(_));
            if frames.send(SendStreamRequest { frame: Some(frame) }).await.is_err() || last {
                return Ok(());
            }
            self.make_room().await?;
            let sent = self.input.taken();
            self.progress.reach(sent.size());
            frame = match self.input.next(CHUNK_BYTES).await? {
                Some(data) => Frame::Chunk(Chunk { offset: Some(sent.size()), data }),
                None => Frame::Finish(Finish { crc32c: Some(sent.crc32c()) }),
            };
        }
    }

    async fn make_room(&mut self) -> Result<()> {
        while self.input.kept_bytes() >= MAX_KEPT_BYTES {
            let durable = self.stored().await?.committed_size;
            self.input.forget(durable);
            if self.input.kept_bytes() >= MAX_KEPT_BYTES {
                sleep(DURABILITY_POLL).await;
            }
        }
        Ok(())
    }

    /// What the server has; nothing, if it does not know the upload.
    async fn stored(&mut self) -> Result<GetUploadResponse> {
        let stored = status(self.client, &self.open).await?.unwrap_or_default();
        if stored.committed_size > self.durable {
            self.durable = stored.committed_size;
            self.retry.progressed();
        }
        Ok(stored)
    }
}
