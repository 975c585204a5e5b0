//! A gRPC status as JSON, and as an HTTP status.

use axum::{
    Json,
    http::{StatusCode, header::WWW_AUTHENTICATE},
    response::{IntoResponse, Response},
};
use prost::Message as _;
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::{StatusExt, pb};

use super::codec::Document;
use crate::{error::Error, proto};

pub struct Failure(Status);

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl Failure {
    pub fn json(&self) -> Value {
        let info = self.0.get_details_error_info();
        json!({"error": {
            "code": self.0.code() as i32,
            "message": self.0.message(),
            "reason": info.as_ref().map(|info| &info.reason),
            "metadata": info.as_ref().map(|info| &info.metadata),
            "batch_results": self.batch_results(),
        }})
    }

    fn batch_results(&self) -> Option<Document> {
        let descriptor = proto::descriptor("BatchResults")?;
        let details = pb::Status::decode(self.0.details()).ok()?.details;
        let found = details.iter().find(|any| any.type_url.ends_with(descriptor.full_name()))?;
        DynamicMessage::decode(descriptor, &*found.value).ok().map(Document)
    }

    fn http_status(&self) -> StatusCode {
        use Code::*;
        match self.0.code() {
            InvalidArgument | FailedPrecondition | OutOfRange => StatusCode::BAD_REQUEST,
            Unauthenticated => StatusCode::UNAUTHORIZED,
            PermissionDenied => StatusCode::FORBIDDEN,
            NotFound => StatusCode::NOT_FOUND,
            AlreadyExists | Aborted => StatusCode::CONFLICT,
            ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let challenge =
            (self.0.code() == Code::Unauthenticated).then_some([(WWW_AUTHENTICATE, "Bearer")]);
        (self.http_status(), challenge, Json(self.json())).into_response()
    }
}

/// The guard refuses in gRPC's headers, with no body.
pub async fn explain_refusal(response: Response) -> Response {
    Status::from_header_map(response.headers()).map_or(response, |s| Failure(s).into_response())
}
