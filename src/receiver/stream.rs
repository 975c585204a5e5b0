//! Reading a lent message as Start, chunks and End.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use async_trait::async_trait;
use futures_util::Stream;

use crate::{
    body::{self, Piece, ReadOptions},
    budget::Budget,
    connection::Connection,
    error::{Error, Result},
    message::{Destination, Message, time},
    proto::{
        Chunk, Delivery, ReceiveStreamRequest, ResumePoint,
        receive_stream_response::{End, Frame, Start},
    },
};

pub const DEFAULT_READ_TIMEOUT: Duration = Duration::from_secs(30);

/// How a client wants to read.
pub struct Reading {
    pub resume: Option<ResumePoint>,
    pub resume_only: bool,
    pub auto_close: bool,
    chunk_size: usize,
    read_timeout: Duration,
}

/// A delivery that one call is reading.
pub struct Loan {
    pub message: Message,
    pub connection: Arc<Connection>,
    pub destination: Destination,
    pub ack_id: String,
    pub delivery_count: u32,
    pub lease: Box<dyn StreamLease>,
}

/// The lender's side of a call. It is dropped without [`end`](Self::end) when the call breaks.
#[async_trait]
pub trait StreamLease: Send + 'static {
    /// Renews the lease. Fails if the delivery is no longer this call's.
    fn progress(&mut self) -> Result<()>;

    /// The body has been read to its end, or failed with `failure`.
    async fn end(&mut self, failure: Option<&Error>, close: bool) -> Result<()>;
}

impl Reading {
    pub fn new(request: &ReceiveStreamRequest) -> Result<Self> {
        let read_timeout = time::duration("read_timeout", request.read_timeout)?;
        Ok(Self {
            resume: request.resume.clone(),
            resume_only: request.resume_only,
            auto_close: request.auto_close,
            chunk_size: request.chunk_size as usize,
            read_timeout: read_timeout.unwrap_or(DEFAULT_READ_TIMEOUT),
        })
    }

    /// Whether the resume point, if there is one, is for this message and body.
    pub fn resumes(&self, message_id: &str, token: &str) -> Option<u64> {
        let agrees = |given: &str, actual: &str| given.is_empty() || given == actual;
        let resume = self.resume.as_ref()?;
        (agrees(&resume.message_id, message_id) && agrees(&resume.body_token, token))
            .then_some(resume.offset)
    }
}

pub fn frames(loan: Loan, reading: Reading, budget: Budget) -> impl Stream<Item = Result<Frame>> {
    try_stream! {
        let Loan { message, connection, destination, ack_id, delivery_count, mut lease } = loan;
        let body_token = body::token(&message);
        let offset = reading.resumes(&message.id, &body_token).unwrap_or(0);
        let Reading { chunk_size, read_timeout, auto_close, .. } = reading;
        let options = ReadOptions { offset, chunk_size, read_timeout };
        let opened = body::read(connection.bodies.as_ref(), &budget, &message, options).await;
        let mut reader = end_if_failed(opened, &mut *lease).await?;
        let headers = message.into_delivery(&destination, true);
        let body_size = reader.size().unwrap_or(0);
        let delivery = Some(Delivery { ack_id, delivery_count, body_size, ..headers });
        yield Frame::Start(Start { delivery, offset, body_token });
        loop {
            let piece = end_if_failed(reader.next().await, &mut *lease).await?;
            lease.progress()?;
            match piece {
                Piece::Chunk { offset, data } => {
                    yield Frame::Chunk(Chunk { offset: Some(offset), data });
                }
                Piece::End { size, crc32c } => {
                    lease.end(None, auto_close).await?;
                    yield Frame::End(End { size, crc32c });
                    break;
                }
            }
        }
    }
}

async fn end_if_failed<T>(result: Result<T>, lease: &mut dyn StreamLease) -> Result<T> {
    if let Err(failure) = &result
        && let Err(cause) = lease.end(Some(failure), false).await
    {
        tracing::warn!(%failure, %cause, "cannot settle a message whose stream failed");
    }
    result
}
