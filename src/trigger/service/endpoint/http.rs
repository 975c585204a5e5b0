//! A service that takes CloudEvents over HTTP: one in binary mode, several in batched mode.

use std::{mem, pin::pin, sync::Arc, time::Duration};

use async_stream::try_stream;
use async_trait::async_trait;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri, header};
use http_body_util::{BodyExt, Limited, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame as HttpFrame;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use prost_reflect::DynamicMessage;

use super::{Caller, Endpoint, Failure, cloud_event::Attributes, explain};
use crate::{
    error::{Error, Reason, Result, clip},
    message::{MAX_REQUEST_BYTES, Message, random_token},
    proto::{
        self, Delivery, Invocation, InvocationKind, Outcome, OutcomeKind, Outgoing,
        receive_stream_response::Frame,
    },
    receiver::stream::{Reading, frames},
    telemetry::TraceContext,
    tls::Connector,
    trigger::Triggers,
};

const BATCH_TYPE: &str = "application/cloudevents-batch+json";
const BATCH_END: &str = "\"}]";
/// A response of this type is an `Outcome` in protobuf's JSON form.
const OUTCOME_TYPE: &str = "application/vnd.triggerd.outcome+json";

type Body = UnsyncBoxBody<Bytes, Error>;

pub struct Http {
    client: Client<Connector, Body>,
    uri: Uri,
    headers: HeaderMap,
    triggers: Arc<Triggers>,
}

impl Http {
    pub fn new(endpoint: &Endpoint, triggers: Arc<Triggers>) -> Self {
        let mut client = Client::builder(TokioExecutor::new());
        // A request that meets a connection just as the service closes it has an unknown result,
        // so connections are given up sooner than common servers give them up.
        client.pool_idle_timeout(Duration::from_secs(1)).pool_timer(TokioTimer::new());
        let (uri, headers) = (endpoint.url.uri.clone(), endpoint.headers.clone());
        Self { client: client.build(endpoint.connector()), uri, headers, triggers }
    }

    fn request(&self, mut invocation: Invocation) -> http::Result<Request<Body>> {
        let mut request = Request::post(&self.uri);
        request.headers_mut().into_iter().for_each(|headers| headers.extend(self.headers.clone()));
        if let Some((trace, headers)) =
            TraceContext::of_invocation(&invocation).zip(request.headers_mut())
        {
            trace.put_in_headers(headers);
        }
        let mut deliveries = mem::take(&mut invocation.deliveries);
        if deliveries.len() > 1 {
            let head = |(index, delivery): (usize, Delivery)| {
                let event = Attributes::new(&invocation, Some(&delivery), &random_token())
                    .json_head(content_type(&delivery));
                (format!("{}{event}", if index == 0 { "[" } else { "\"}," }), delivery)
            };
            let events: Vec<_> = deliveries.into_iter().enumerate().map(head).collect();
            let length = |(head, delivery): &(String, _)| {
                Some(head.len() as u64 + size(delivery)?.div_ceil(3) * 4)
            };
            let length =
                events.iter().map(length).sum::<Option<u64>>().map(|n| n + BATCH_END.len() as u64);
            let request = request.header(header::CONTENT_TYPE, BATCH_TYPE);
            return with_body(request, length, batch(self.triggers.clone(), events));
        }
        let delivery = deliveries.pop();
        for (name, value) in
            Attributes::new(&invocation, delivery.as_ref(), &random_token()).headers()
        {
            request = request.header(name, value);
        }
        let delivery = delivery.unwrap_or_default();
        let content_type = Some(content_type(&delivery)).filter(|text| !text.is_empty());
        let content_type = content_type.and_then(|text| HeaderValue::from_str(text).ok());
        let unknown = HeaderValue::from_static("application/octet-stream");
        request = request.header(header::CONTENT_TYPE, content_type.unwrap_or(unknown));
        with_body(request, size(&delivery), data(self.triggers.clone(), delivery))
    }
}

#[async_trait]
impl Caller for Http {
    async fn call(&self, invocation: Invocation) -> Result<Outcome, Failure> {
        let asks_for_reply = match (&invocation.deliveries[..], invocation.kind()) {
            ([only], InvocationKind::Handle) => {
                only.message.as_ref().is_some_and(|m| !m.reply_to.is_empty())
            }
            _ => false,
        };
        let request = match self.request(invocation) {
            Ok(request) => request,
            Err(cause) => {
                return Ok(failed(
                    OutcomeKind::FatalError,
                    format!("cannot be sent over HTTP: {cause}"),
                ));
            }
        };
        let broke = |cause: &(dyn std::error::Error + 'static)| {
            Failure::Unknown(format!("the call to its endpoint broke: {}", explain(cause)))
        };
        let response = match self.client.request(request).await {
            Ok(response) => response,
            Err(cause) if cause.is_connect() => return Err(Failure::Unreachable),
            Err(cause) => return unreadable_body(&cause).ok_or_else(|| broke(&cause)),
        };
        let (head, body) = response.into_parts();
        let body = Limited::new(body, MAX_REQUEST_BYTES)
            .collect()
            .await
            .map_err(|cause| broke(&*cause))?;
        let content_type =
            head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        outcome_of(head.status, content_type.unwrap_or_default(), body.to_bytes(), asks_for_reply)
    }
}

fn failed(kind: OutcomeKind, error: String) -> Outcome {
    Outcome { kind: kind.into(), error, ..Default::default() }
}

/// The outcome of a call that broke because the message's own body could not be read.
fn unreadable_body(error: &(dyn std::error::Error + 'static)) -> Option<Outcome> {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    let cause: &Error = causes.find_map(|cause| cause.downcast_ref())?;
    let lasting = matches!(cause.reason(), Reason::BodyLost | Reason::UploadAborted);
    lasting.then(|| failed(OutcomeKind::FatalError, cause.to_string()))
}

fn outcome_of(
    status: StatusCode,
    content_type: &str,
    body: Bytes,
    asks_for_reply: bool,
) -> Result<Outcome, Failure> {
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    if status.is_success() && media_type.eq_ignore_ascii_case(OUTCOME_TYPE) {
        return parse_outcome(&body).map_err(|cause| {
            Failure::Unknown(format!("its endpoint's outcome cannot be read: {cause}"))
        });
    }
    if status.is_success() {
        let reply = Message { body, content_type: content_type.to_owned(), ..Default::default() };
        let reply = Some(reply).filter(|reply| asks_for_reply && !reply.body.is_empty());
        let sends = reply.map(|reply| Outgoing { message: Some(reply), ..Default::default() });
        return Ok(Outcome {
            kind: OutcomeKind::Success.into(),
            sends: sends.into_iter().collect(),
            ..Default::default()
        });
    }
    // Error pages often quote the request. Below the headline, only the dead letter shows them.
    let page = String::from_utf8_lossy(&body);
    let error = format!("its endpoint answered {status}\n{}", clip(&page, 500).trim());
    match status.as_u16() {
        // A proxy lost the service's answer.
        502 | 504 => Err(Failure::Unknown(error)),
        408 | 425 | 429 | 500.. => Ok(failed(OutcomeKind::TransientError, error)),
        _ => Ok(failed(OutcomeKind::FatalError, error)),
    }
}

fn parse_outcome(json: &[u8]) -> Result<Outcome, Box<dyn std::error::Error>> {
    let descriptor = proto::descriptor("Outcome").ok_or("no descriptor")?;
    Ok(DynamicMessage::deserialize(descriptor, &mut serde_json::Deserializer::from_slice(json))?
        .transcode_to()?)
}

fn content_type(delivery: &Delivery) -> &str {
    delivery.message.as_ref().map_or("", |message| &message.content_type)
}

/// Unknown for a live upload.
fn size(delivery: &Delivery) -> Option<u64> {
    Some(delivery.body_size).filter(|&size| size > 0 || !delivery.body_omitted)
}

/// Gives the length where it is known, since simple servers cannot read a request without one.
fn with_body(
    mut request: http::request::Builder,
    length: Option<u64>,
    data: impl Stream<Item = Result<Bytes>> + Send + 'static,
) -> http::Result<Request<Body>> {
    if let Some(length) = length {
        request = request.header(header::CONTENT_LENGTH, length);
    }
    request.body(StreamBody::new(data.map_ok(HttpFrame::data)).boxed_unsync())
}

/// A delivery's body, read as a stream if it is omitted.
fn data(triggers: Arc<Triggers>, delivery: Delivery) -> impl Stream<Item = Result<Bytes>> {
    try_stream! {
        if !delivery.body_omitted {
            yield delivery.message.unwrap_or_default().body;
            return;
        }
        let loan = triggers.lend(delivery.ack_id.parse()?).await?;
        let reading = Reading::new(&Default::default())?;
        let mut frames = pin!(frames(loan, reading, triggers.context.budget.clone()));
        while let Some(frame) = frames.next().await {
            if let Frame::Chunk(chunk) = frame? {
                yield chunk.data;
            }
        }
    }
}

/// A JSON array of events, written as it is read so that large bodies need not fit in memory.
fn batch(
    triggers: Arc<Triggers>,
    events: Vec<(String, Delivery)>,
) -> impl Stream<Item = Result<Bytes>> {
    try_stream! {
        for (head, delivery) in events {
            yield Bytes::from(head);
            let mut chunks = pin!(data(triggers.clone(), delivery));
            // Base64 joins up only between groups of three bytes.
            let mut rest = Vec::new();
            while let Some(chunk) = chunks.next().await {
                rest.extend_from_slice(&chunk?);
                let whole = rest.len() / 3 * 3;
                yield Bytes::from(BASE64_STANDARD.encode(rest.drain(..whole)));
            }
            yield Bytes::from(BASE64_STANDARD.encode(rest));
        }
        yield Bytes::from(BATCH_END);
    }
}
