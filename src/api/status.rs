//! Errors as gRPC statuses.

use prost::Message as _;
use prost_types::Any;
use tonic::{Code, Status};
use tonic_types::pb::{self, BadRequest, ErrorInfo, bad_request::FieldViolation};

use crate::{
    error::{Error, Reason, clip},
    proto::{BatchResults, ItemResult, batch_results::Run},
};

const DOMAIN: &str = "triggerd";
/// Stock clients refuse trailers over 8 KiB, and the text is in them twice, encoded.
const MAX_TEXT_BYTES: usize = 600;
const MAX_RUNS: usize = 100;

fn code(reason: Reason) -> Code {
    use Reason::*;
    match reason {
        InvalidArgument | InvalidSelector | InvalidFilter | LimitExceeded => Code::InvalidArgument,
        NotFound => Code::NotFound,
        AlreadyExists => Code::AlreadyExists,
        Unsupported | WrongState | StaleAckId | BacklogWouldBeLost | Declared => {
            Code::FailedPrecondition
        }
        EtagMismatch | UploadIncomplete | Superseded | UploadAborted => Code::Aborted,
        Unauthenticated => Code::Unauthenticated,
        PermissionDenied => Code::PermissionDenied,
        AccessChanged => Code::Unavailable,
        WrongOffset | Finished => Code::OutOfRange,
        ChecksumMismatch | BodyLost => Code::DataLoss,
        ReadTimeout | ReplyTimeout => Code::DeadlineExceeded,
        DiskFull | TooMany | OverQuota | MessageTooLarge => Code::ResourceExhausted,
        BrokerUnavailable | StoreUnavailable | ShuttingDown | Paused => Code::Unavailable,
        OutcomeUnknown => Code::Unknown,
        Internal => Code::Internal,
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let (code, text) = (code(error.reason()), error.to_string());
        let text = clip(&text, MAX_TEXT_BYTES);
        let field = error.field().map(|field| clip(field, 200).to_owned());
        let metadata = error.metadata().iter().cloned().chain(field.clone().map(|f| ("field", f)));
        let info = ErrorInfo {
            reason: error.reason().name(),
            domain: DOMAIN.into(),
            metadata: metadata.map(|(key, value)| (key.to_owned(), value)).collect(),
        };
        let mut details = vec![any("google.rpc.ErrorInfo", &info)];
        if let Some(field) = field {
            let violation = FieldViolation { field, reason: info.reason, ..Default::default() };
            details.push(any(
                "google.rpc.BadRequest",
                &BadRequest { field_violations: vec![violation] },
            ));
        }
        if !error.items().is_empty() {
            details.push(any("triggerd.v1.BatchResults", &batch_results(error.items())));
        }
        let status = pb::Status { code: code.into(), message: text.to_owned(), details };
        Status::with_details(code, text, status.encode_to_vec().into())
    }
}

fn any(name: &str, message: &impl prost::Message) -> Any {
    Any { type_url: format!("type.googleapis.com/{name}"), value: message.encode_to_vec() }
}

fn batch_results(items: &[Result<(), Reason>]) -> BatchResults {
    let mut runs: Vec<Run> = Vec::new();
    let mut first = 0;
    for alike in items.chunk_by(|a, b| a == b) {
        let overflows = runs.len() == MAX_RUNS;
        let (result, reason) = match alike[0] {
            _ if overflows => (ItemResult::Unknown, String::new()),
            Ok(()) => (ItemResult::Confirmed, String::new()),
            Err(reason @ Reason::OutcomeUnknown) => (ItemResult::Unknown, reason.name()),
            Err(reason) => (ItemResult::Refused, reason.name()),
        };
        let count = if overflows { items.len() as u32 - first } else { alike.len() as u32 };
        runs.push(Run { first, count, result: result.into(), reason });
        first += count;
        if overflows {
            break;
        }
    }
    BatchResults { runs }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_status_fits_a_stock_client() {
        let failure =
            || Err(Reason::BrokerUnavailable.because("é".repeat(5000)).at("f".repeat(900)));
        let items = (0..3000).map(|n| if n % 2 == 0 { Ok(()) } else { failure() });
        let error = Error::batch(items.collect()).unwrap_err();
        let runs = batch_results(error.items()).runs;
        assert_eq!(runs.iter().map(|run| run.count).sum::<u32>(), 3000);
        assert_eq!(runs.last().unwrap().result(), ItemResult::Unknown);
        let mut trailers = http::HeaderMap::new();
        Status::from(error).add_header(&mut trailers).unwrap();
        let size: usize =
            trailers.iter().map(|(key, value)| key.as_str().len() + value.len() + 32).sum();
        assert!(size < 8000, "{size}");
    }
}
