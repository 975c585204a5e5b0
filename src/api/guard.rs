//! The one layer in front of gRPC and HTTP: it finds out who calls, and applies [`rights`].
//!
//! An HTTP route that is served at an RPC's own path passes the same gate. If it hands its
//! request's extensions on to the gRPC routes, they find the [`Call`] there and check the rest.

use std::{
    future::{Ready, ready},
    sync::Arc,
    task::{Context, Poll},
};

use axum::extract::ConnectInfo;
use futures_util::future::Either;
use http::{HeaderValue, Request, Response, StatusCode, header};
use tonic::{Code, Status};
use tower::{Layer, Service};

use super::rights::{self, Need};
use crate::{
    access::{Caller, Peer, Thing, Users},
    error::{Reason, Result, quote},
};

/// A request that has passed the gate. It is in the request's extensions.
#[derive(Clone)]
pub struct Call {
    pub caller: Caller,
    pub(super) peer: Peer,
    pub(super) path: &'static str,
}

#[derive(Clone)]
pub struct Guard(pub Arc<Users>);

#[derive(Clone)]
pub struct Guarded<S> {
    users: Arc<Users>,
    inner: S,
}

impl Call {
    /// Fails for a request that did not come through the layer.
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self> {
        let unguarded = || Reason::Unauthenticated.because("the call has not been authenticated");
        request.extensions().get().cloned().ok_or_else(unguarded)
    }
}

impl<S> Layer<S> for Guard {
    type Service = Guarded<S>;

    fn layer(&self, inner: S) -> Guarded<S> {
        Guarded { users: self.0.clone(), inner }
    }
}

impl<S, B, R> Service<Request<B>> for Guarded<S>
where
    S: Service<Request<B>, Response = Response<R>>,
    R: Default,
{
    type Response = Response<R>;
    type Error = S::Error;
    type Future = Either<S::Future, Ready<Result<Response<R>, S::Error>>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        match admit(&self.users, &mut request) {
            Ok(()) => Either::Left(self.inner.call(request)),
            Err(status) => Either::Right(ready(Ok(refusal(&request, status)))),
        }
    }
}

fn admit<B>(users: &Users, request: &mut Request<B>) -> Result<(), Status> {
    // Nothing behind this layer has a use for the token, so nothing there can leak it.
    let authorization = request.headers_mut().remove(header::AUTHORIZATION);
    let path = request.uri().path();
    let unlisted = || Status::unimplemented(format!("nothing is served at {}", quote(path)));
    let (path, need) = rights::of(path).ok_or_else(unlisted)?;
    if let Need::Nothing = need {
        return Ok(());
    }
    let peer = request.extensions().get::<ConnectInfo<Peer>>();
    let peer = peer.map(|info| info.0.clone()).unwrap_or_default();
    let admitted = users.identify(authorization.as_ref(), &peer).and_then(|caller| match need {
        Need::OneOf(rights) if !rights.iter().any(|&right| caller.holds(right)) => {
            Err(caller.lacks(rights[0], "anything"))
        }
        Need::Everywhere(right) => caller.check(right, Thing::Server).map(|()| caller),
        _ => Ok(caller),
    });
    let caller = admitted.inspect_err(|cause| tracing::debug!(%peer, path, %cause, "refused"))?;
    request.extensions_mut().insert(Call { caller, peer, path });
    Ok(())
}

/// Other clients than gRPC's also get an HTTP status.
fn refusal<B, R: Default>(request: &Request<B>, status: Status) -> Response<R> {
    let (code, mut response) = (status.code(), status.into_http());
    let content_type = request.headers().get(header::CONTENT_TYPE);
    if content_type.is_some_and(|given| given.as_bytes().starts_with(b"application/grpc")) {
        return response;
    }
    response.headers_mut().remove(header::CONTENT_TYPE);
    *response.status_mut() = match code {
        Code::Unauthenticated => {
            let challenge = HeaderValue::from_static("Bearer");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
            StatusCode::UNAUTHORIZED
        }
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::NOT_FOUND,
    };
    response
}
