//! JSON over HTTP at each RPC's own path. It calls the gRPC routes in-process, as the caller whom
//! the guard found, so rights, limits and the audit log are those of gRPC.

use std::{
    convert::Infallible,
    sync::{Arc, OnceLock},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, Bytes, to_bytes},
    extract::Request,
    http::{header::CONTENT_TYPE, uri::PathAndQuery},
    response::{IntoResponse, Response},
    routing::post,
};
use futures_util::StreamExt;
use prost_reflect::MethodDescriptor;
use serde::Serialize;
use tokio::time::timeout;
use tonic::{Status, Streaming, client::Grpc, service::Routes};
use tower::ServiceExt;

use super::{
    codec::{Document, Expecting},
    failure::Failure,
};
use crate::{
    api::{self, CountCalls, Intake},
    budget::Budget,
    error::Reason,
    proto,
};

/// A response is bounded by the API's own frames, of which one at a time is in memory.
const MAX_REQUEST_BYTES: usize = 1 << 20;
const REQUEST_PATIENCE: Duration = Duration::from_secs(30);

/// Cheap to clone.
#[derive(Clone, Default)]
pub struct Bridge(Arc<OnceLock<(Routes, Budget, Intake)>>);

#[derive(Serialize)]
struct Frame {
    result: Document,
}

impl Bridge {
    pub fn set_started(&self, routes: Routes, budget: Budget, intake: Intake) {
        self.0.get_or_init(|| (routes, budget, intake));
    }

    pub fn router(&self) -> Router {
        let mut router = Router::new();
        for service in proto::pool().iter().flat_map(|pool| pool.services()) {
            for method in service.methods() {
                let (bridge, path) = (self.clone(), path_of(&method));
                let handler = move |http: Request| bridge.clone().call(method.clone(), http);
                router = router.route(&path, post(handler));
            }
        }
        router
    }

    async fn call(self, method: MethodDescriptor, http: Request) -> Result<Response, Failure> {
        let starting = || Status::unavailable("the server is starting");
        let (routes, budget, intake) = self.0.get().ok_or_else(starting)?.clone();
        let (head, body) = intake.count(http.map(tonic::body::Body::new)).into_parts();
        let mut request = tonic::Request::new(read(&method, Body::new(body)).await?);
        *request.extensions_mut() = head.extensions;
        let path = PathAndQuery::try_from(path_of(&method));
        let path = path.map_err(|cause| Status::internal(cause.to_string()))?;
        let routes =
            ServiceExt::<Request<tonic::body::Body>>::map_response(routes, |mut response| {
                api::restore_body(&mut response);
                response
            });
        // A router is always ready.
        let (mut client, codec) = (Grpc::new(CountCalls(routes)), Expecting(method.output()));
        let (media_type, body) = if method.is_server_streaming() {
            let frames = client.server_streaming(request, path, codec).await?.into_inner();
            ("application/x-ndjson", lines(frames))
        } else {
            let response = client.unary(request, path, codec).await?.into_inner();
            ("application/json", Body::from(line(&response)?))
        };
        let response = ([(CONTENT_TYPE, media_type)], body).into_response();
        Ok(api::meter(response.map(tonic::body::Body::new), budget).into_response())
    }
}

fn path_of(method: &MethodDescriptor) -> String {
    format!("/{}/{}", method.parent_service().full_name(), method.name())
}

async fn read(method: &MethodDescriptor, body: Body) -> Result<Document, Failure> {
    if method.is_client_streaming() {
        return Err(Status::unimplemented("this call streams its requests; use gRPC").into());
    }
    let limit = "a request in JSON must come whole, within 1 MiB and 30 s; use gRPC for more";
    let exceeded = || Status::from(Reason::LimitExceeded.because(limit));
    let json = timeout(REQUEST_PATIENCE, to_bytes(body, MAX_REQUEST_BYTES)).await;
    // The intake refuses with a status of its own.
    let refusal = |cause: axum::Error| {
        Status::try_from_error(cause.into_inner()).unwrap_or_else(|_| exceeded())
    };
    let json = json.map_err(|_| exceeded())?.map_err(refusal)?;
    Ok(Document::parse(method.input(), &json)?)
}

/// A line for each frame. An error is the last line, since the HTTP status has been sent.
fn lines(frames: Streaming<Document>) -> Body {
    Body::from_stream(frames.scan(false, |failed, frame| {
        let next = (!*failed).then(|| {
            let written = frame.and_then(|result| line(&Frame { result }));
            *failed = written.is_err();
            let error = |status: Status| Bytes::from(format!("{}\n", Failure::from(status).json()));
            Ok::<_, Infallible>(written.unwrap_or_else(error))
        });
        std::future::ready(next)
    }))
}

fn line(value: &impl Serialize) -> Result<Bytes, Status> {
    let unfit = |cause| Status::internal(format!("the response has no form in JSON: {cause}"));
    let mut json = serde_json::to_vec(value).map_err(unfit)?;
    json.push(b'\n');
    Ok(json.into())
}
