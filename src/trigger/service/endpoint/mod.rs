//! Services at configured addresses. Each is a worker inside the server, attached while its
//! address accepts connections, so that a trigger waits for it without using up attempts.

mod cloud_event;
mod grpc;
mod http;

use std::{str::FromStr, sync::Arc, time::Duration};

use ::http::{HeaderMap, Uri, uri::Authority};
use async_trait::async_trait;
use tokio::{task::JoinSet, time::sleep};
use tower::ServiceExt;

use super::{Answer, Loss, Worker};
use crate::{
    backoff,
    error::{Error, Reason, Result},
    proto::{Invocation, Outcome},
    tls::{self, Connector, TlsFiles},
    trigger::Triggers,
};

/// How soon a call notices that its trigger has stopped waiting for it.
const ABANDONED_CHECK: Duration = Duration::from_millis(250);

/// `grpc://host:port` or `http://host:port/path`; with TLS, `grpcs://` or `https://`.
#[derive(Clone)]
pub struct EndpointUrl {
    grpc: bool,
    pub secure: bool,
    /// With the scheme `http` or `https` for both.
    uri: Uri,
    host_and_port: Authority,
}

pub struct Endpoint {
    pub service: Arc<str>,
    pub url: EndpointUrl,
    pub max_in_flight: usize,
    /// Sent with every call.
    pub headers: HeaderMap,
    /// Used if the URL is secure.
    pub tls: TlsFiles,
}

/// Why a call has no outcome.
enum Failure {
    /// No connection could be made, so the service saw nothing.
    Unreachable,
    /// The service may have done the work.
    Unknown(String),
}

#[async_trait]
trait Caller: Send + Sync + 'static {
    async fn call(&self, invocation: Invocation) -> Result<Outcome, Failure>;
}

impl Endpoint {
    /// Serves the service until it is dropped.
    pub async fn run(self, triggers: Arc<Triggers>) {
        let caller: Arc<dyn Caller> = match self.url.grpc {
            true => Arc::new(grpc::Grpc::new(&self)),
            false => Arc::new(http::Http::new(&self, triggers.clone())),
        };
        let mut calls = JoinSet::new();
        loop {
            self.await_reachable().await;
            let worker = triggers.services().attach(vec![self.service.clone()], self.max_in_flight);
            while let Some(invocations) = worker.next(usize::MAX).await {
                while calls.try_join_next().is_some() {}
                for invocation in invocations {
                    calls.spawn(call(caller.clone(), worker.clone(), invocation));
                }
            }
        }
    }

    fn connector(&self) -> Connector {
        let protocol = if self.url.grpc { tls::HTTP2 } else { tls::HTTP1 };
        let files = self.url.secure.then(|| self.tls.clone());
        tls::connector(self.url.host_and_port.clone(), files, protocol)
    }

    async fn await_reachable(&self) {
        let mut last_cause = String::new();
        for delay in backoff::delays() {
            let Err(cause) = self.connector().oneshot(self.url.uri.clone()).await else { return };
            let cause = explain(&*cause);
            if cause != last_cause {
                tracing::info!(service = %self.service, cause, "waiting for its endpoint");
                last_cause = cause;
            }
            sleep(delay).await;
        }
    }
}

async fn call(caller: Arc<dyn Caller>, worker: Arc<Worker>, invocation: Invocation) {
    let invocation_id = invocation.id.clone();
    let abandoned = async {
        while worker.is_pending(&invocation_id) {
            sleep(ABANDONED_CHECK).await;
        }
    };
    let result = tokio::select! {
        result = caller.call(invocation) => result,
        () = abandoned => return,
    };
    let (error, crashed) = match result {
        Ok(outcome) => {
            match worker.report(vec![Outcome { invocation_id: invocation_id.clone(), ..outcome }]) {
                Ok(()) => return,
                Err(refusal) => (format!("its endpoint's answer is invalid: {refusal}"), false),
            }
        }
        Err(Failure::Unknown(error)) => (error, true),
        Err(Failure::Unreachable) => {
            worker.leave();
            return worker.give_up(&invocation_id, Answer::Unsent);
        }
    };
    worker.give_up(&invocation_id, Answer::Unknown(Loss { error, crashed }));
}

/// An error with its causes, since a transport's own text says little.
fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

impl FromStr for EndpointUrl {
    type Err = Error;

    /// The errors leave the URL out, since it may hold a secret.
    fn from_str(text: &str) -> Result<Self> {
        let refuse = |fault: &str| {
            let message =
                format!("the URL {fault}; write grpc[s]://host:port or http[s]://host:port/path");
            Reason::InvalidArgument.because(message)
        };
        let (scheme, rest) = text.split_once("://").ok_or_else(|| refuse("has no scheme"))?;
        let (grpc, secure) = match scheme.to_ascii_lowercase().as_str() {
            "grpc" => (true, false),
            "grpcs" => (true, true),
            "http" => (false, false),
            "https" => (false, true),
            _ => return Err(refuse("has an unsupported scheme")),
        };
        let (scheme, usual_port) = if secure { ("https", 443) } else { ("http", 80) };
        let uri: Uri = format!("{scheme}://{rest}").parse().map_err(|_| refuse("is malformed"))?;
        let authority = uri.authority().ok_or_else(|| refuse("has no host"))?;
        let port = match authority.port_u16() {
            _ if authority.as_str().contains('@') => {
                return Err(refuse("has credentials, which go in headers"));
            }
            _ if grpc && uri.path() != "/" => return Err(refuse("has a path")),
            Some(port) => port,
            None if !grpc && authority.as_str() == authority.host() => usual_port,
            None => return Err(refuse("has no valid port")),
        };
        let host_and_port =
            format!("{}:{port}", authority.host()).parse().map_err(|_| refuse("is malformed"))?;
        Ok(Self { grpc, secure, uri, host_and_port })
    }
}
