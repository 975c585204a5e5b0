//! Checks the order and the offsets of an upload's frames.

use bytes::Bytes;
use futures_util::{Stream, StreamExt};

use crate::{
    error::{Error, Reason, Result},
    proto::send_stream_request::Frame,
};

pub(super) enum Step {
    /// Never empty.
    Data(Bytes),
    Finish(Option<u32>),
    /// The call ended without Finish.
    End,
}

pub(super) struct Frames<S> {
    stream: S,
    offset: u64,
    /// The next chunk must say where it goes, or a sender that starts again would append a copy.
    resuming: bool,
    /// The size that the body may not pass, and why.
    ceiling: Option<(u64, Error)>,
}

impl<S: Stream<Item = Result<Frame>> + Unpin> Frames<S> {
    pub fn new(stream: S, offset: u64, ceiling: Option<(u64, Error)>) -> Self {
        Self { stream, offset, resuming: offset > 0, ceiling }
    }

    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Step> {
        loop {
            let chunk = match self.stream.next().await.transpose()? {
                None => return Ok(Step::End),
                Some(Frame::Finish(finish)) => return Ok(Step::Finish(finish.crc32c)),
                Some(Frame::Open(_)) => {
                    return Err(Error::invalid("open", "send Open once, as the first frame"));
                }
                Some(Frame::Chunk(chunk)) => chunk,
            };
            self.check(chunk.offset)?;
            self.resuming = false;
            self.offset += chunk.data.len() as u64;
            if let Some((_, refusal)) = self.ceiling.take_if(|(size, _)| self.offset > *size) {
                return Err(refusal);
            }
            if !chunk.data.is_empty() {
                return Ok(Step::Data(chunk.data));
            }
        }
    }

    fn check(&self, given: Option<u64>) -> Result<()> {
        let right = self.offset;
        let fault = match given {
            Some(given) if given != right => format!("{given} is not where the upload stands"),
            None if self.resuming => "the first chunk after resuming must give one".to_owned(),
            _ => return Ok(()),
        };
        let error = Reason::WrongOffset.because(format!("{fault}; continue at {right}"));
        Err(error.at("chunk.offset").with("offset", right))
    }
}
