//! Moves an upload's bytes into the store, writing and syncing at the same time.

use bytes::{Bytes, BytesMut};
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::{Appender, Extent, Pace};
use crate::{budget::Admission, error::Result};

/// Smaller chunks are copied together, which costs less than writing each.
const SMALL_CHUNK: usize = 32 << 10;

pub(super) enum Command {
    Data(Bytes),
    /// Pays for the data before it, and is dropped when that is written.
    Room(OwnedSemaphorePermit, Admission),
    Finish(Finish),
}

#[derive(Clone, Copy)]
pub(super) struct Finish {
    pub crc32c: Option<u32>,
}

/// Adds `data` to a body that ends at `extent`.
pub(super) async fn write(
    appender: &dyn Appender,
    extent: &mut Extent,
    data: Vec<Bytes>,
) -> Result<()> {
    let mut checksums = Vec::new();
    data.iter().for_each(|part| extent.grow(part, &mut checksums));
    appender.write(data, checksums).await
}

/// Stores what arrives until Finish, the sender's end or `fence`, and calls `commit` whenever more
/// is durable, and at each heartbeat. Not cancel-safe: a write under way would outlast the
/// upload's claim.
pub(super) async fn pump<F: Future<Output = Result<()>>>(
    appender: &dyn Appender,
    start: Extent,
    commands: mpsc::UnboundedReceiver<Command>,
    fence: &CancellationToken,
    pace: Pace,
    commit: impl Fn(Extent) -> F,
) -> Result<(Extent, Option<Finish>)> {
    let (written, mut unsynced) = watch::channel(start);
    let syncing = async move {
        let mut durable = start;
        loop {
            let changed = match pace.heartbeat {
                Some(limit) => timeout(limit, unsynced.changed()).await.unwrap_or(Ok(())),
                None => unsynced.changed().await,
            };
            if changed.is_err() {
                return Result::<_>::Ok(durable);
            }
            let plenty =
                unsynced.wait_for(|now| now.size - durable.size >= pace.write_bytes as u64);
            drop(timeout(pace.linger, plenty).await);
            durable = *unsynced.borrow_and_update();
            appender.sync(durable.size).await?;
            commit(durable).await?;
        }
    };
    let writing = write_all(appender, commands, fence, pace.write_bytes, written);
    let (finish, durable) = tokio::join!(writing, syncing);
    Ok((durable?, finish?))
}

async fn write_all(
    appender: &dyn Appender,
    mut commands: mpsc::UnboundedReceiver<Command>,
    fence: &CancellationToken,
    batch_bytes: usize,
    written: watch::Sender<Extent>,
) -> Result<Option<Finish>> {
    let mut extent = *written.borrow();
    loop {
        let first = tokio::select! {
            biased;
            // A sync failed.
            () = written.closed() => None,
            () = fence.cancelled() => {
                commands.close();
                commands.recv().await
            }
            command = commands.recv() => command,
        };
        let Some(first) = first else {
            return Ok(None);
        };
        let batch = Batch::gather(first, &mut commands, batch_bytes);
        if !batch.data.is_empty() {
            write(appender, &mut extent, batch.data).await?;
            written.send_replace(extent);
        }
        if batch.finish.is_some() {
            return Ok(batch.finish);
        }
    }
}

#[derive(Default)]
struct Batch {
    data: Vec<Bytes>,
    room: Vec<(OwnedSemaphorePermit, Admission)>,
    finish: Option<Finish>,
}

impl Batch {
    fn gather(
        first: Command,
        commands: &mut mpsc::UnboundedReceiver<Command>,
        enough: usize,
    ) -> Self {
        let (mut batch, mut small, mut bytes) = (Self::default(), BytesMut::new(), 0);
        let mut next = Some(first);
        while let Some(command) = next {
            match command {
                Command::Data(data) => {
                    bytes += data.len();
                    if data.len() < SMALL_CHUNK {
                        small.extend_from_slice(&data);
                    } else {
                        batch.data.extend([small.split().freeze(), data]);
                    }
                }
                Command::Room(window, admission) => batch.room.push((window, admission)),
                Command::Finish(finish) => batch.finish = Some(finish),
            }
            next = if bytes < enough { commands.try_recv().ok() } else { None };
        }
        batch.data.push(small.freeze());
        batch.data.retain(|part| !part.is_empty());
        batch
    }
}
