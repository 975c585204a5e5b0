//! The responses of calls that last long and carry messages or bodies.
//!
//! They go around tonic, which would copy every chunk, and keep a buffer the size of the largest
//! response until the call ends.

use std::sync::Arc;

use async_stream::stream;
use bytes::{BufMut, Bytes};
use futures_util::{Stream, StreamExt, stream};
use http::HeaderMap;
use http_body_util::StreamBody;
use hyper::body::Frame;
use parking_lot::Mutex;
use prost::{
    Message,
    encoding::{WireType::LengthDelimited, encode_key, encode_varint, uint64},
};
use tonic::{Response, Status, body::Body};

use super::{Responses, intake::PREFIX};
use crate::{
    error::Result,
    proto::{ListenResponse, ReceiveStreamResponse, WorkResponse, receive_stream_response},
};

/// A smaller chunk is copied, so that it does not keep the larger buffer that it is a part of.
const LEAST_SHARED: usize = 512 << 10;

/// The real body of a response, in its extensions.
#[derive(Clone)]
struct Encoded(Arc<Mutex<Option<Body>>>);

pub(super) trait Encode: Message + Sized + 'static {
    /// As gRPC frames it, in one piece or two.
    fn into_pieces(self) -> (Bytes, Option<Bytes>) {
        (whole(&self), None)
    }
}

impl Encode for ListenResponse {}

impl Encode for WorkResponse {}

impl Encode for ReceiveStreamResponse {
    fn into_pieces(self) -> (Bytes, Option<Bytes>) {
        const CHUNK: u32 = 2;
        const OFFSET: u32 = 1;
        const DATA: u32 = 2;
        let length = self.encoded_len();
        match self.frame {
            Some(receive_stream_response::Frame::Chunk(chunk))
                if chunk.data.len() >= LEAST_SHARED =>
            {
                let mut head = begin(length, length - chunk.data.len());
                encode_key(CHUNK, LengthDelimited, &mut head);
                encode_varint(chunk.encoded_len() as u64, &mut head);
                chunk.offset.inspect(|offset| uint64::encode(OFFSET, offset, &mut head));
                encode_key(DATA, LengthDelimited, &mut head);
                encode_varint(chunk.data.len() as u64, &mut head);
                (head.into(), Some(chunk.data))
            }
            _ => (whole(&self), None),
        }
    }
}

pub(super) fn deliver<T: Encode>(
    responses: impl Stream<Item = Result<T>> + Send + 'static,
) -> Response<Responses<T>> {
    let frames = stream! {
        let mut responses = responses.boxed();
        let status = loop {
            let (first, second) = match responses.next().await {
                Some(Ok(response)) => response.into_pieces(),
                Some(Err(error)) => break error.into(),
                None => break Status::ok(""),
            };
            yield Ok(Frame::data(first));
            if let Some(second) = second {
                yield Ok(Frame::data(second));
            }
        };
        drop(responses);
        let mut trailers = HeaderMap::new();
        yield status.add_header(&mut trailers).map(|()| Frame::trailers(trailers));
    };
    let mut response = Response::new(stream::empty().boxed());
    let body = Body::new(StreamBody::new(frames));
    response.extensions_mut().insert(Encoded(Arc::new(Mutex::new(Some(body)))));
    response
}

/// Puts in place the body that [`deliver`] made, and tells whether it made this response.
pub fn restore_body(response: &mut http::Response<Body>) -> bool {
    let own = response.extensions_mut().remove::<Encoded>().and_then(|own| own.0.lock().take());
    own.map(|own| *response.body_mut() = own).is_some()
}

fn whole(response: &impl Message) -> Bytes {
    let length = response.encoded_len();
    let mut bytes = begin(length, length);
    response.encode_raw(&mut bytes);
    bytes.into()
}

/// The prefix of a response of this `length`, with `room` after it.
fn begin(length: usize, room: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(PREFIX + room);
    bytes.put_u8(0);
    bytes.put_u32(length as u32);
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::Chunk;

    #[test]
    fn a_large_chunk_is_not_copied_and_has_the_same_bytes() {
        for offset in [None, Some(0), Some(u64::MAX)] {
            let data = Bytes::from(vec![7; LEAST_SHARED]);
            let frame = receive_stream_response::Frame::Chunk(Chunk { offset, data: data.clone() });
            let response = ReceiveStreamResponse { frame: Some(frame) };
            let (head, rest) = response.clone().into_pieces();
            assert_eq!(rest.as_ref().unwrap().as_ptr(), data.as_ptr());
            assert!([head, rest.unwrap()].concat() == whole(&response));
        }
    }
}
