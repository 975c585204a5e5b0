//! Bounding the calls that are open, and the requests that are in memory at once.
//!
//! A request is read whole before it can wait for the byte budget. Making it wait unread would
//! fill its connection's window and stop the calls beside it, so past the limit it is refused.

mod assembler;
mod method;
mod share;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use async_stream::try_stream;
use bytes::Bytes;
use futures_util::{
    FutureExt, Stream, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream,
};
use http::{Request, Response};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tonic::{Code, Status, body::Body};
use tower::{Layer, Service};

pub(super) use self::assembler::PREFIX;
use self::{
    assembler::Assembler,
    method::Method,
    share::{Pool, Share},
};
use super::metering::Meter;
use crate::{
    budget::Budget,
    error::{Error, Reason, Result},
    message::MAX_REQUEST_BYTES,
};

/// Room for a client of each consumer, and for workers.
const MAX_CALLS: usize = 16_384;

/// The layer in front of the gRPC services. Cheap to clone.
#[derive(Clone)]
pub struct Intake(Arc<Limits>);

struct Limits {
    of_users: Room,
    /// Anybody may call for health, so those calls take nothing from users.
    open_to_all: Room,
    /// Apart, so that a crowd of uploads does not refuse plain sends.
    streamed: Arc<Pool>,
    meter: Meter,
}

struct Room {
    calls: Arc<Semaphore>,
    single: Arc<Pool>,
}

#[derive(Clone)]
pub struct Limited<S> {
    intake: Intake,
    inner: S,
}

/// A streaming call's encoded requests, in its extensions. They go around tonic, which would keep
/// a buffer the size of the largest for as long as the call lasts.
#[derive(Clone)]
struct Streamed(Arc<Mutex<Option<BoxStream<'static, Result<Bytes>>>>>);

impl Intake {
    pub fn new(budget: &Budget, meter: Meter) -> Self {
        let limit = budget.bytes().max(2 * MAX_REQUEST_BYTES);
        let room = || Room { calls: Semaphore::new(MAX_CALLS).into(), single: Pool::new(limit) };
        let streamed = Pool::new(2 * limit);
        Self(Arc::new(Limits { of_users: room(), open_to_all: room(), streamed, meter }))
    }

    fn room_for(&self, request: &Request<Body>) -> &Room {
        let has_caller = request.extensions().get::<super::Call>().is_some();
        if has_caller { &self.0.of_users } else { &self.0.open_to_all }
    }

    /// Counts a unary request that is not in gRPC's framing.
    pub fn count(&self, mut request: Request<Body>) -> Request<Body> {
        let share = Share::of(&self.0.of_users.single);
        request.extensions_mut().insert(share.clone());
        let count = move |frame: Result<Frame<Bytes>, Status>| {
            let frame = frame?;
            share.add(frame.data_ref().map_or(0, Bytes::len))?;
            Ok::<_, Status>(frame)
        };
        request.map(|body| Body::new(StreamBody::new(BodyStream::new(body).map(count))))
    }

    fn assemble(&self, method: &'static Method, request: Request<Body>) -> Request<Body> {
        let room = self.room_for(&request);
        let (mut head, body) = request.into_parts();
        if method.streams_requests {
            let requests = read(body, method, Share::of(&self.0.streamed));
            head.extensions.insert(Streamed(Arc::new(Mutex::new(Some(Box::pin(requests))))));
            return Request::from_parts(head, Body::empty());
        }
        let share = Share::of(&room.single);
        // A handler keeps the extensions for as long as the request is outside the budget.
        head.extensions.insert(share.clone());
        let frames = read(body, method, share).map_ok(Frame::data).map_err(Status::from);
        Request::from_parts(head, Body::new(StreamBody::new(frames)))
    }
}

/// The requests of a streaming call. A cancelled call ends like a half-closed one.
pub(super) fn requests<T: prost::Message + Default>(
    extensions: &http::Extensions,
) -> Result<impl Stream<Item = Result<T>> + use<T>> {
    let encoded = extensions.get::<Streamed>().and_then(|streamed| streamed.0.lock().take());
    let encoded = encoded.ok_or_else(|| Reason::Unsupported.because("this call needs gRPC"))?;
    let decode = |bytes: Bytes| T::decode(bytes.slice(PREFIX..)).map_err(unreadable);
    Ok(encoded.and_then(move |bytes| std::future::ready(decode(bytes))))
}

/// Whole requests, each with its prefix.
fn read(
    mut body: Body,
    method: &'static Method,
    share: Arc<Share>,
) -> impl Stream<Item = Result<Bytes>> + Send {
    try_stream! {
        let (mut assembler, mut over) = (Assembler::new(method.max_bytes), false);
        loop {
            let frame = match body.frame().await {
                None => break assembler.finish()?,
                Some(Err(status)) if status.code() == Code::Cancelled => break,
                Some(frame) => frame.map_err(|status| unreadable(status.message()))?,
            };
            let mut data = frame.into_data().unwrap_or_default();
            while !data.is_empty() {
                if over {
                    Err(unreadable("this call takes only one"))?;
                }
                let (before, whole) = (data.len(), assembler.take_from(&mut data)?);
                share.add(before - data.len())?;
                let Some(request) = whole else { continue };
                method.check(&request[PREFIX..])?;
                if data.is_empty() {
                    // An empty slice would still keep the connection's buffer.
                    data = Bytes::new();
                }
                yield request;
                over = method.takes_one;
                if !over {
                    share.clear();
                }
            }
        }
    }
}

fn unreadable(fault: impl std::fmt::Display) -> Error {
    Reason::InvalidArgument.because(format!("cannot read the request: {fault}"))
}

impl<S> Layer<S> for Intake {
    type Service = Limited<S>;

    fn layer(&self, inner: S) -> Limited<S> {
        Limited { intake: self.clone(), inner }
    }
}

impl<S> Service<Request<Body>> for Limited<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Future: Send, Error: Send> + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let intake = self.intake.clone();
        let Ok(place) = intake.room_for(&request).calls.clone().try_acquire_owned() else {
            let text = format!("the server has {MAX_CALLS} open calls; end some, and call again");
            return async { Ok(Status::from(Reason::TooMany.because(text)).into_http()) }.boxed();
        };
        let method = Method::at(request.uri().path());
        let response = self.inner.call(intake.assemble(method, request));
        async move { Ok(intake.0.meter.follow(response.await?, method.answers_once, place)) }
            .boxed()
    }
}
