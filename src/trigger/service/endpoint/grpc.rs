//! A service that implements `HandlerService`.

use std::error::Error;

use async_trait::async_trait;
use tonic::{Code, ConnectError, Request, Status, metadata::MetadataMap, transport::Channel};

use super::{Caller, Endpoint, Failure, explain};
use crate::{
    message::MAX_REQUEST_BYTES,
    proto::{
        HandleRequest, Invocation, Outcome, OutcomeKind,
        handler_service_client::HandlerServiceClient,
    },
    telemetry::TraceContext,
    tls,
};

pub struct Grpc {
    client: HandlerServiceClient<Channel>,
    headers: http::HeaderMap,
}

impl Grpc {
    pub fn new(endpoint: &Endpoint) -> Self {
        let channel = tls::endpoint(endpoint.url.uri.clone());
        let client =
            HandlerServiceClient::new(channel.connect_with_connector_lazy(endpoint.connector()));
        Self {
            client: client.max_decoding_message_size(MAX_REQUEST_BYTES),
            headers: endpoint.headers.clone(),
        }
    }
}

#[async_trait]
impl Caller for Grpc {
    async fn call(&self, invocation: Invocation) -> Result<Outcome, Failure> {
        let mut headers = self.headers.clone();
        TraceContext::of_invocation(&invocation)
            .inspect(|trace| trace.put_in_headers(&mut headers));
        let mut request = Request::new(HandleRequest { invocation: Some(invocation) });
        *request.metadata_mut() = MetadataMap::from_headers(headers);
        match self.client.clone().handle(request).await {
            Ok(response) => Ok(response.into_inner().outcome.unwrap_or_default()),
            Err(status) => outcome_of(&status),
        }
    }
}

fn outcome_of(status: &Status) -> Result<Outcome, Failure> {
    // Only a status that this side made has a source.
    if let Some(source) = status.source() {
        let mut causes = std::iter::successors(Some(source), |&cause| cause.source());
        return Err(match causes.any(|cause| cause.is::<ConnectError>()) {
            true => Failure::Unreachable,
            false => {
                Failure::Unknown(format!("the call to its endpoint broke: {}", explain(source)))
            }
        });
    }
    let error = format!("its endpoint answered {:?}: {}", status.code(), status.message());
    let kind = match status.code() {
        Code::Cancelled | Code::DeadlineExceeded => return Err(Failure::Unknown(error)),
        Code::Unavailable
        | Code::ResourceExhausted
        | Code::Aborted
        | Code::Internal
        | Code::Unknown => OutcomeKind::TransientError,
        _ => OutcomeKind::FatalError,
    };
    Ok(Outcome { kind: kind.into(), error, ..Default::default() })
}
