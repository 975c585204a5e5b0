//! Reads any message's body in chunks, verified, from any offset.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::{Buf, Bytes};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::{
    BLOCK_BYTES, Bodies, BodyStore, Extent, Key, Span, foreign,
    holds::Pin,
    in_place::InPlace,
    lost,
    record::{Progress, Stage},
};
use crate::{
    budget::{Budget, Charge},
    error::{Error, Reason, Result},
    message::{Manifest, Message},
};

pub(super) const MAX_CHUNK_BYTES: usize = 1 << 20;
/// The pauses between looks at a body that may be growing on another server.
const FIRST_POLL: Duration = Duration::from_millis(50);
const LONGEST_POLL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub struct ReadOptions {
    pub offset: u64,
    /// The largest chunk to return. 0 means 1 MiB, which is also the maximum.
    pub chunk_size: usize,
    /// How long to wait for a live sender or the store.
    pub read_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Chunk {
        offset: u64,
        data: Bytes,
    },
    /// The checksum covers the whole body, wherever the reader started.
    End {
        size: u64,
        crc32c: u32,
    },
}

/// Tells bodies apart, the same way after a restart or a redelivery, and gives no access to them.
pub fn token(message: &Message) -> String {
    let key = match Manifest::of(message) {
        Some(manifest) => Key::digest(&[manifest.store.as_bytes(), manifest.body.as_bytes()]),
        None => {
            // A cryptographic hash of the bytes would take longer than sending them.
            let sum = crc_fast::crc64_nvme(&message.body);
            let size = message.body.len() as u64;
            Key::digest(&[b"inline", &size.to_le_bytes(), &sum.to_le_bytes()])
        }
    };
    key.to_string()
}

/// Opens a message's body, inline or stored. Cancel-safe.
pub async fn read(
    bodies: Option<&Arc<Bodies>>,
    budget: &Budget,
    message: &Message,
    options: ReadOptions,
) -> Result<BodyReader> {
    let ReadOptions { offset, chunk_size, read_timeout } = options;
    let mut charge = budget.charge();
    let (source, ready) = match Manifest::of(message) {
        None => {
            let whole = Extent::of(&message.body);
            check_offset(offset, whole)?;
            charge.set(message.body.len());
            (Source::Inline(whole), message.body.slice(offset as usize..))
        }
        Some(manifest) => {
            let bodies = bodies.ok_or_else(|| {
                let message = "the message's body is in a store; set the connection's body_store";
                Reason::StoreUnavailable.because(message)
            })?;
            if manifest.is_in_place() {
                let lent = InPlace::open(bodies, &manifest, offset)?;
                check_offset(offset, Extent { size: lent.size, crc32c: 0 })?;
                (Source::InPlace(lent), Bytes::new())
            } else {
                let opening = Stored::open(bodies, &manifest, offset);
                (Source::Stored(within(read_timeout, offset, opening).await?), Bytes::new())
            }
        }
    };
    let chunk_size =
        if chunk_size == 0 { MAX_CHUNK_BYTES } else { chunk_size.min(MAX_CHUNK_BYTES) };
    Ok(BodyReader { source, ready, offset, chunk_size, read_timeout, charge })
}

/// Holds its body while it lives.
pub struct BodyReader {
    source: Source,
    /// Verified bytes from `offset` on.
    ready: Bytes,
    offset: u64,
    chunk_size: usize,
    read_timeout: Duration,
    charge: Charge,
}

enum Source {
    Inline(Extent),
    InPlace(InPlace),
    Stored(Stored),
}

impl BodyReader {
    /// `None` while a live upload is still running.
    pub fn size(&self) -> Option<u64> {
        match &self.source {
            Source::Inline(whole) => Some(whole.size),
            Source::InPlace(lent) => Some(lent.size),
            Source::Stored(stored) => {
                let progress = stored.pin.progress()?;
                (progress.stage == Stage::Complete).then_some(progress.extent.size)
            }
        }
    }

    /// The next chunk, or the end, which repeats. Cancel-safe, and may be called again after an
    /// error.
    pub async fn next(&mut self) -> Result<Piece> {
        let offset = self.offset;
        while self.ready.is_empty() {
            // Even when empty, it keeps its buffer.
            self.ready = Bytes::new();
            let (limit, charge) = (self.read_timeout, &mut self.charge);
            let next = match &mut self.source {
                Source::Inline(whole) => Next::End(*whole),
                Source::InPlace(lent) => {
                    let before = offset.saturating_sub(lent.done.size) as usize;
                    match within(limit, offset, lent.next(charge)).await? {
                        Some(data) => Next::Bytes(data.slice(before.min(data.len())..)),
                        None => Next::End(lent.done),
                    }
                }
                Source::Stored(stored) => {
                    within(limit, offset, stored.next_or_why(offset, charge)).await?
                }
            };
            match next {
                Next::Bytes(data) => self.ready = data,
                Next::End(Extent { size, crc32c }) => return Ok(Piece::End { size, crc32c }),
            }
        }
        let data = self.ready.split_to(self.chunk_size.min(self.ready.len()));
        self.offset += data.len() as u64;
        Ok(Piece::Chunk { offset, data })
    }
}

enum Next {
    Bytes(Bytes),
    End(Extent),
}

struct Stored {
    bodies: Arc<Bodies>,
    store: Arc<dyn BodyStore>,
    /// The identity of the store that should have the body.
    home: String,
    pin: Pin,
    progress: watch::Receiver<Option<Progress>>,
    /// How far the checksum has been followed; unknown until the starting block's is read.
    verified: Option<Extent>,
    /// Consecutive, from the end of `verified`.
    reads: VecDeque<Read>,
}

struct Read {
    end: u64,
    /// The checksum at `end`, if that is the end of what was durable rather than of a block.
    checksum: Option<u32>,
    span: AbortOnDropHandle<Result<Span>>,
}

impl Stored {
    async fn open(bodies: &Arc<Bodies>, manifest: &Manifest, offset: u64) -> Result<Self> {
        let pin = bodies.holds.pin_delivered(bodies.key_of(manifest).await?);
        let stored = Self {
            bodies: bodies.clone(),
            store: bodies.store.view(),
            home: manifest.store.clone(),
            progress: pin.watch(),
            pin,
            verified: None,
            reads: VecDeque::new(),
        };
        let error = match bodies.progress(&stored.pin).await {
            Ok(progress) if manifest.size.is_none_or(|size| size == progress.extent.size) => {
                return check_progress(offset, progress).map(|()| stored);
            }
            Ok(_) => lost("has another size"),
            Err(error) => error,
        };
        stored.rule_out_excuses(offset, &error).await.and(Err(error))
    }

    async fn next_or_why(&mut self, offset: u64, charge: &mut Charge) -> Result<Next> {
        match self.next(offset, charge).await {
            Err(error) => self.rule_out_excuses(offset, &error).await.and(Err(error)),
            next => next,
        }
    }

    /// A body is not lost if its store was replaced, or if an abort freed its bytes under a read.
    async fn rule_out_excuses(&self, offset: u64, error: &Error) -> Result<()> {
        if error.reason() != Reason::BodyLost {
            return Ok(());
        }
        if self.bodies.ask_identity().await? != self.home {
            return Err(foreign());
        }
        match self.bodies.progress(&self.pin).await? {
            aborted @ Progress { stage: Stage::Aborted, .. } => check_progress(offset, aborted),
            _ => Ok(()),
        }
    }

    async fn await_progress(&mut self, poll: Duration) -> Result<()> {
        tokio::select! {
            changed = self.progress.changed() => changed.map_err(|_| Error::shutting_down()),
            () = tokio::time::sleep(poll), if self.bodies.is_shared() => {
                self.bodies.progress(&self.pin).await.map(drop)
            }
        }
    }

    /// The verified bytes that start at `offset`. Cancel-safe.
    async fn next(&mut self, offset: u64, charge: &mut Charge) -> Result<Next> {
        let mut poll = FIRST_POLL;
        loop {
            let progress = self.progress.borrow_and_update().unwrap_or_default();
            check_progress(offset, progress)?;
            if offset >= progress.extent.size {
                charge.set(0);
                if progress.stage == Stage::Complete {
                    return Ok(Next::End(progress.extent));
                }
                self.await_progress(poll).await?;
                poll = LONGEST_POLL.min(poll * 2);
                continue;
            }
            let from = match self.verified {
                Some(verified) => verified,
                None => *self.verified.insert(self.block_start(offset).await?),
            };
            self.read_ahead(from.size, progress.extent, charge);
            match self.take_read(from).await {
                Ok(mut data) => {
                    data.advance(((offset.saturating_sub(from.size)) as usize).min(data.len()));
                    if !data.is_empty() {
                        return Ok(Next::Bytes(data));
                    }
                }
                Err(error) => {
                    self.reads.clear();
                    return Err(error);
                }
            }
        }
    }

    async fn block_start(&self, offset: u64) -> Result<Extent> {
        let size = offset - offset % BLOCK_BYTES;
        if size == 0 {
            return Ok(Extent::default());
        }
        let span = self.store.read(self.pin.body, size..size).await?;
        Ok(Extent { size, crc32c: span.checksum.ok_or_else(|| lost("lacks a checksum"))? })
    }

    /// Starts as many reads as the budget allows, and without any allowance one of one block.
    fn read_ahead(&mut self, from: u64, durable: Extent, charge: &mut Charge) {
        let mut start = self.reads.back().map_or(from, |read| read.end);
        charge.set((start - from) as usize);
        while start < durable.size && self.reads.len() < self.bodies.pace.read_ahead {
            let allowed = charge.allowance().min(MAX_CHUNK_BYTES) as u64;
            if allowed < BLOCK_BYTES && !self.reads.is_empty() {
                break;
            }
            // Reads that keep to whole chunks share no object in a shared store.
            let whole_chunk = (start + 1).next_multiple_of(MAX_CHUNK_BYTES as u64);
            let reach = whole_chunk.min(start + allowed.max(BLOCK_BYTES));
            let end = durable.size.min(reach - reach % BLOCK_BYTES);
            let (store, body) = (self.store.clone(), self.pin.body);
            let span = tokio::spawn(async move { store.read(body, start..end).await });
            let checksum = (end == durable.size).then_some(durable.crc32c);
            self.reads.push_back(Read { end, checksum, span: AbortOnDropHandle::new(span) });
            charge.set((end - from) as usize);
            start = end;
        }
    }

    async fn take_read(&mut self, from: Extent) -> Result<Bytes> {
        let read = self.reads.front_mut().ok_or_else(|| lost("is shorter than it was"))?;
        let span = (&mut read.span).await.map_err(|_| Error::shutting_down())??;
        let reached = from.followed_by(&span.data);
        if reached.size != read.end || Some(reached.crc32c) != read.checksum.or(span.checksum) {
            return Err(lost(&format!(
                "is corrupt between the offsets {} and {}",
                from.size, read.end
            )));
        }
        self.reads.pop_front();
        self.verified = Some(reached);
        Ok(span.data)
    }
}

fn check_progress(offset: u64, progress: Progress) -> Result<()> {
    match progress.stage {
        Stage::Growing => Ok(()),
        Stage::Complete => check_offset(offset, progress.extent),
        Stage::Aborted => Err(Reason::UploadAborted.because(
            "the sender abandoned this live upload or it failed its checksum; drop what you read",
        )),
    }
}

fn check_offset(offset: u64, Extent { size, .. }: Extent) -> Result<()> {
    if offset <= size {
        return Ok(());
    }
    let message = format!("the offset {offset} is past the end; the body has {size} bytes");
    Err(Reason::WrongOffset.because(message).with("size", size))
}

async fn within<T>(
    limit: Duration,
    offset: u64,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
        let waited = humantime::format_duration(limit);
        let message = format!("no more of the body came within {waited}; resume at {offset}");
        Err(Reason::ReadTimeout.because(message).with("offset", offset))
    })
}
