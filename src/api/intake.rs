//! Bounding the large unary requests that are in memory at once.
//!
//! A request is read whole before it can wait for the byte budget. Making it wait unread would
//! fill its connection's window and stop the calls beside it, so past the limit it is refused.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use tonic::{Status, body::Body};

use crate::{
    budget::Budget,
    error::{Reason, Result},
    message::MAX_REQUEST_BYTES,
};

const CALLS: [&str; 2] =
    ["/triggerd.v1.ProducerService/Send", "/triggerd.v1.ProducerService/Request"];
/// Smaller requests are never refused, so large ones cannot crowd them out.
const LEAST_COUNTED: usize = 64 << 10;

/// Cheap to clone.
#[derive(Clone)]
pub struct Intake {
    limit: usize,
    used: Arc<AtomicUsize>,
}

/// What one request has brought. It is in the request's extensions: keep those with the message.
struct Share {
    intake: Intake,
    bytes: AtomicUsize,
}

impl Intake {
    pub fn new(budget: &Budget) -> Self {
        Self { limit: budget.bytes().max(2 * MAX_REQUEST_BYTES), used: Arc::default() }
    }

    pub fn count(&self, mut request: http::Request<Body>) -> http::Request<Body> {
        if !CALLS.contains(&request.uri().path()) {
            return request;
        }
        let share = Arc::new(Share { intake: self.clone(), bytes: AtomicUsize::new(0) });
        request.extensions_mut().insert(share.clone());
        request.map(|body| {
            Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
                let frame = frame?;
                frame.data_ref().map(|data| share.add(data)).transpose()?;
                Ok::<_, Status>(frame)
            })))
        })
    }
}

impl Share {
    /// Only bytes that have come count, so a client that stalls holds no more than it sent.
    fn add(&self, data: &Bytes) -> Result<()> {
        let own = self.bytes.fetch_add(data.len(), Relaxed) + data.len();
        let used = self.intake.used.fetch_add(data.len(), Relaxed) + data.len();
        if own <= LEAST_COUNTED || used <= self.intake.limit {
            return Ok(());
        }
        // At once, or the requests beside it would be refused for bytes that are gone.
        self.intake.used.fetch_sub(self.bytes.swap(0, Relaxed), Relaxed);
        Err(Reason::TooMany.because(
            "large requests fill the memory budget and nothing of this one was sent; try again, \
             send fewer at once, or use Publish",
        ))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.intake.used.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::{BodyExt, Full};
    use tonic::Code;

    use super::*;

    async fn read(intake: &Intake, size: usize) -> Result<http::request::Parts, Code> {
        let body = Body::new(Full::new(Bytes::from(vec![0; size])));
        let request = http::Request::post(CALLS[0]).body(body).unwrap();
        let (kept, body) = intake.count(request).into_parts();
        body.collect().await.map(|_| kept).map_err(|status| status.code())
    }

    #[tokio::test]
    async fn past_the_limit_only_large_requests_are_refused_until_others_end() {
        let intake = Intake::new(&Budget::new(40 << 20));
        let first = read(&intake, 40 << 20).await.unwrap();
        assert_eq!(read(&intake, 1 << 20).await.unwrap_err(), Code::ResourceExhausted);
        read(&intake, 1 << 10).await.unwrap();
        drop(first);
        read(&intake, 40 << 20).await.unwrap();
    }
}
