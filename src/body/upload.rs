//! The caller's end of an upload. The work is done by a [`Session`] in a task of its own, so a
//! caller that is cancelled or stuck neither loses bytes nor holds up its successor.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use prost::Message as _;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::{
    Bodies, Key,
    record::{Stage, UploadRecord},
    session::{Session, other_content},
    writer::{Command, Finish},
};
use crate::{
    error::{Error, Reason, Result, quote},
    message::{Destination, Message},
    proto::{GetUploadResponse, SendStreamResponse},
};

const MAX_ID_BYTES: usize = 200;
/// Each has files open, or a part in memory.
const MAX_OPEN: usize = 2000;
/// Room is taken in steps of at least this, so that tiny chunks do not each wait for it.
const ROOM_STEP: usize = 64 << 10;
/// What a queued chunk costs besides its bytes.
const CHUNK_OVERHEAD: usize = 128;

/// Where an upload's message goes.
#[async_trait]
pub trait Outlet: Send + Sync + 'static {
    /// Returns once the broker has confirmed the message.
    async fn send(&self, message: Message) -> Result<()>;

    /// Whether the broker has this very message. Any doubt answers `false`.
    async fn has(&self, message: &Message) -> Result<bool>;
}

/// An upload id within its scope.
pub struct UploadName {
    pub(super) key: Key,
    id: String,
}

impl UploadName {
    /// The same id in another `scope` is another upload.
    pub fn new(scope: &[&str], id: &str) -> Result<Self> {
        if id.is_empty() || id.len() > MAX_ID_BYTES {
            let message = format!("it has {} bytes; give 1 to {MAX_ID_BYTES}", id.len());
            return Err(Error::invalid("upload_id", message));
        }
        let parts: Vec<&[u8]> = scope.iter().chain([&id]).map(|part| part.as_bytes()).collect();
        Ok(Self { key: Key::digest(&parts), id: id.to_owned() })
    }
}

pub struct UploadSpec {
    /// Without one, the upload cannot resume.
    pub name: Option<UploadName>,
    pub live: bool,
    /// From [`UploadSpec::fingerprint`].
    pub fingerprint: Key,
    /// The checked headers, with an id and a send time.
    pub message: Message,
    /// A body up to this size travels in the message, unless it is live.
    pub inline_limit: usize,
    pub outlet: Box<dyn Outlet>,
}

impl UploadSpec {
    /// What a resuming call must repeat. `message` is as the client gave it.
    pub fn fingerprint(destination: &Destination, message: &Message, live: bool) -> Key {
        Key::digest(&[destination.as_str().as_bytes(), &message.encode_to_vec(), &[live.into()]])
    }
}

/// An open upload. Dropping it is like [`suspend`](Self::suspend) without the wait.
pub struct Upload {
    bodies: Arc<Bodies>,
    start: u64,
    commands: mpsc::UnboundedSender<Command>,
    window: Arc<Semaphore>,
    unpaid: usize,
    outcome: Shared<BoxFuture<'static, Result<SendStreamResponse>>>,
}

impl Bodies {
    /// Starts or resumes an upload. A live one's message is confirmed when this returns.
    /// Cancel-safe.
    pub async fn open_upload(self: &Arc<Self>, spec: UploadSpec) -> Result<Upload> {
        if self.stopping.is_cancelled() {
            return Err(Error::shutting_down());
        }
        // First, since it makes a store that is new.
        let identity = self.ask_identity().await?;
        // Checked before fencing too, so that a mistaken call does not end the rightful one.
        if let Some(name) = &spec.name
            && let Some(record) = self.store.load_intact::<UploadRecord>(name.key).await?
            && record.fingerprint != spec.fingerprint.to_string()
        {
            return Err(other_content());
        }
        if self.sessions.len() >= MAX_OPEN {
            let message = format!("{MAX_OPEN} uploads are open; finish or end some, and try again");
            return Err(Reason::TooMany.because(message));
        }
        let (commands, inbox) = mpsc::unbounded_channel();
        let (opened, start) = oneshot::channel();
        let task = self.sessions.spawn(Session::run(self.clone(), identity, spec, opened, inbox));
        let outcome = task.map(|ended| ended.unwrap_or_else(|_| Err(Error::shutting_down())));
        let outcome = outcome.boxed().shared();
        let Ok(start) = start.await else {
            return Err(failure(outcome.await));
        };
        let window = Arc::new(Semaphore::new(self.window_bytes()));
        Ok(Upload { bodies: self.clone(), start, commands, window, unpaid: 0, outcome })
    }

    /// The most that one upload has received and not yet written.
    fn window_bytes(&self) -> usize {
        2 * self.pace.write_bytes
    }

    /// Cancel-safe.
    pub async fn upload_status(&self, name: &UploadName) -> Result<GetUploadResponse> {
        let unknown = || {
            let id = quote(&name.id);
            let message =
                format!("the upload {id} is unknown or has lapsed; send it from the start");
            Reason::NotFound.because(message).at("upload_id")
        };
        let load =
            async || self.store.load_intact::<UploadRecord>(name.key).await?.ok_or_else(unknown);
        self.ask_identity().await?;
        let mut record = load().await?;
        let extent = loop {
            if let Some(whole) = record.whole {
                break whole;
            }
            let progress = self.progress(&self.holds.pin(record.body()?)).await;
            match progress {
                Ok(progress) if progress.stage != Stage::Aborted => break progress.extent,
                Err(error) if error.reason() != Reason::BodyLost => return Err(error),
                // The upload may have finished or begun again since its record was read.
                _ => match load().await? {
                    newer if newer != record => record = newer,
                    _ => return Err(unknown()),
                },
            }
        };
        Ok(GetUploadResponse {
            committed_size: extent.size,
            crc32c: extent.crc32c,
            finished: record.finished().is_some(),
            message_id: record.message_id,
        })
    }
}

impl Upload {
    /// How many bytes were durable when it was opened.
    pub fn start(&self) -> u64 {
        self.start
    }

    /// Takes `data` at once, and then waits until there is room for more. Cancel-safe.
    pub async fn append(&mut self, data: Bytes) -> Result<()> {
        self.unpaid += data.len() + CHUNK_OVERHEAD;
        if self.commands.send(Command::Data(data)).is_err() {
            return Err(self.failed().await);
        }
        if self.unpaid >= ROOM_STEP {
            let share = self.unpaid.min(self.bodies.window_bytes()) as u32;
            let window = self.window.clone().acquire_many_owned(share).await;
            let window = window.map_err(|_| Error::shutting_down())?;
            let admission = self.bodies.budget.admit(std::mem::take(&mut self.unpaid)).await;
            // If the session has ended, the next call says why.
            drop(self.commands.send(Command::Room(window, admission)));
        }
        Ok(())
    }

    /// Returns if the upload ends by itself, as when it is superseded. Cancel-safe.
    pub async fn failed(&self) -> Error {
        failure(self.outcome.clone().await)
    }

    /// Completes the upload and returns once its message is confirmed. Cancelling it does not stop
    /// that.
    pub async fn finish(self, crc32c: Option<u32>) -> Result<SendStreamResponse> {
        drop(self.commands.send(Command::Finish(Finish { crc32c })));
        self.outcome.await
    }

    /// Ends the call without Finish, once what it brought is durable. The error is
    /// `UploadIncomplete` unless something else went wrong first.
    pub async fn suspend(self) -> Error {
        drop(self.commands);
        failure(self.outcome.await)
    }
}

fn failure(outcome: Result<SendStreamResponse>) -> Error {
    outcome.err().unwrap_or_else(|| Reason::Internal.because("an upload completed without Finish"))
}
