//! Reads a body from ReceiveStream so that each byte comes once, in order and checked, however
//! many calls it takes.

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use tonic::Streaming;

use super::{
    client::Client,
    failure::{Failure, Result, cut_short},
};
use crate::{
    error::quote,
    proto::{
        Delivery, ReceiveStreamRequest, ReceiveStreamResponse, ResumePoint,
        receive_stream_response::{Frame, Start},
    },
};

/// The length and CRC32C of a body's first bytes.
#[derive(Clone, Copy)]
pub struct Prefix(Digest);

impl Default for Prefix {
    fn default() -> Self {
        Self(Digest::new(CrcAlgorithm::Crc32Iscsi))
    }
}

impl Prefix {
    pub fn extend(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn size(&self) -> u64 {
        self.0.get_amount()
    }

    pub fn crc32c(&self) -> u32 {
        self.0.finalize() as u32
    }
}

/// How much of which body has been read.
#[derive(Clone)]
pub struct Position {
    pub message_id: String,
    pub body_token: String,
    pub read: Prefix,
}

impl Position {
    pub fn resume_point(&self) -> ResumePoint {
        ResumePoint {
            message_id: self.message_id.clone(),
            offset: self.read.size(),
            body_token: self.body_token.clone(),
        }
    }
}

pub fn message_id(delivery: &Delivery) -> &str {
    delivery.message.as_ref().map_or("", |message| &message.id)
}

/// One ReceiveStream call, past its Start.
pub struct Download {
    pub delivery: Delivery,
    body_token: String,
    offset: u64,
    frames: Streaming<ReceiveStreamResponse>,
}

impl Download {
    /// `None` if no message came in time.
    pub async fn open(client: &Client, request: ReceiveStreamRequest) -> Result<Option<Self>> {
        let mut frames = client.consumers().receive_stream(request).await?.into_inner();
        match frames.message().await?.map(|response| response.frame) {
            None => Ok(None),
            Some(Some(Frame::Start(Start { delivery: Some(delivery), offset, body_token }))) => {
                Ok(Some(Self { delivery, body_token, offset, frames }))
            }
            Some(_) => Err("the server's stream did not begin with Start".into()),
        }
    }

    /// The position before this body's first byte.
    pub fn beginning(&self) -> Position {
        Position {
            message_id: message_id(&self.delivery).to_owned(),
            body_token: self.body_token.clone(),
            read: Prefix::default(),
        }
    }

    pub fn continues(&self, position: &Position) -> bool {
        position.message_id == message_id(&self.delivery) && position.body_token == self.body_token
    }

    /// The bytes after `position`, which it advances; `None` once the whole body has passed its
    /// checksum. Cancel-safe.
    pub async fn next(&mut self, position: &mut Position) -> Result<Option<Bytes>> {
        let mismatch = |id: &str, fault: &str| {
            Failure::Mismatch(format!("message {} {fault}; it is not acknowledged", quote(id)))
        };
        if !self.continues(position) || self.offset > position.read.size() {
            return Err(mismatch(&position.message_id, "did not resume where it broke off"));
        }
        loop {
            match self.frames.message().await?.and_then(|response| response.frame) {
                Some(Frame::Chunk(chunk)) => {
                    // A call may begin before the position.
                    let seen = (position.read.size() - self.offset).min(chunk.data.len() as u64);
                    self.offset += chunk.data.len() as u64;
                    let fresh = chunk.data.slice(seen as usize..);
                    if !fresh.is_empty() {
                        position.read.extend(&fresh);
                        return Ok(Some(fresh));
                    }
                }
                Some(Frame::End(end)) => {
                    if (end.size, end.crc32c) != (position.read.size(), position.read.crc32c()) {
                        return Err(mismatch(&position.message_id, "failed its checksum"));
                    }
                    // Dropping the call before its status would look like a break to the server.
                    let _ = self.frames.message().await;
                    return Ok(None);
                }
                _ => return Err(cut_short()),
            }
        }
    }
}
