//! Passing on a body that lies in another store, in bounded memory.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use futures_util::{StreamExt, stream::BoxStream};

use super::Producer;
use crate::{
    body::{self, Bodies, Piece, ReadOptions},
    budget::Budget,
    connection::Connection,
    error::{Reason, Result},
    message::Message,
    proto::{
        Chunk,
        send_stream_request::{Finish, Frame},
    },
};

const READ_TIMEOUT: Duration = Duration::from_secs(60);

/// A body's chunks and its Finish.
pub type BodyFrames = BoxStream<'static, Result<Frame>>;

impl Producer {
    /// Where an upload must continue, or begin; `None` if its message has been sent. Cancel-safe.
    pub async fn resume_point(&self, connection: &Connection, id: &str) -> Result<Option<u64>> {
        match self.upload_status(connection, id).await {
            Ok(upload) => Ok((!upload.finished).then_some(upload.committed_size)),
            Err(unknown) if unknown.reason() == Reason::NotFound => Ok(Some(0)),
            Err(cause) => Err(cause),
        }
    }
}

/// Reads a message's body from `offset` on, as an upload takes it.
pub fn body_frames(
    bodies: Option<Arc<Bodies>>,
    budget: Budget,
    message: Message,
    offset: u64,
) -> BodyFrames {
    let frames = try_stream! {
        let options = ReadOptions { offset, chunk_size: 0, read_timeout: READ_TIMEOUT };
        let mut reader = body::read(bodies.as_ref(), &budget, &message, options).await?;
        loop {
            match reader.next().await? {
                Piece::Chunk { offset, data } => yield Frame::Chunk(Chunk { offset: Some(offset), data }),
                Piece::End { crc32c, .. } => {
                    yield Frame::Finish(Finish { crc32c: Some(crc32c) });
                    break;
                }
            }
        }
    };
    frames.boxed()
}
