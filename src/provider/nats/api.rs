//! Calls of the JetStream API.

use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use super::wire::Wire;
use crate::{
    error::{Error, Reason, Result},
    provider::remote::unavailable,
};

#[derive(Deserialize)]
pub struct Refusal {
    /// An HTTP status.
    code: u16,
    #[serde(default)]
    err_code: u16,
    #[serde(default)]
    description: String,
}

#[derive(Deserialize)]
struct Outcome {
    error: Option<Refusal>,
}

#[derive(Deserialize)]
struct Listing<T> {
    total: usize,
    #[serde(alias = "streams", alias = "consumers")]
    items: Option<Vec<T>>,
}

impl From<Refusal> for Error {
    fn from(Refusal { code, err_code, description }: Refusal) -> Self {
        let reason = match (code, err_code) {
            (404, _) => Reason::NotFound,
            // A name is taken, or a subject belongs to another stream or consumer.
            (_, 10058 | 10065 | 10099 | 10100 | 10148) => Reason::AlreadyExists,
            // The message, or its headers, are too large for the stream.
            (_, 10054 | 10097) => Reason::LimitExceeded,
            (_, 10002 | 10023 | 10028 | 10047) => Reason::DiskFull,
            // The stream is at a limit of its own, or cannot keep up.
            (429, _) | (_, 10077) => Reason::TooMany,
            (500.., _) => Reason::BrokerUnavailable,
            _ => Reason::WrongState,
        };
        reason.because(format!("JetStream refused: {description}"))
    }
}

/// `path` follows `$JS.API.`. A null `request` is sent as nothing.
pub async fn call<T: DeserializeOwned>(wire: &Wire, path: &str, request: Value) -> Result<T> {
    let request = if request.is_null() { String::new() } else { request.to_string() };
    let answer = wire.request(format!("$JS.API.{path}").into(), request.into()).await?;
    let answer =
        answer.ok_or_else(|| unavailable("use JetStream", "the server does not run it"))?;
    let garbled = |cause| unavailable("read JetStream's answer", cause);
    match serde_json::from_slice::<Outcome>(&answer).map_err(garbled)?.error {
        Some(refusal) => Err(refusal.into()),
        None => serde_json::from_slice(&answer).map_err(garbled),
    }
}

/// Like [`call`], for something that may not exist.
pub async fn find<T: DeserializeOwned>(
    wire: &Wire,
    path: &str,
    request: Value,
) -> Result<Option<T>> {
    match call(wire, path, request).await {
        Err(cause) if cause.reason() == Reason::NotFound => Ok(None),
        answer => answer.map(Some),
    }
}

/// Every page of a list of streams or consumers.
pub async fn list<T: DeserializeOwned>(wire: &Wire, path: &str) -> Result<Vec<T>> {
    let mut all = Vec::new();
    loop {
        let page: Option<Listing<T>> = find(wire, path, json!({"offset": all.len()})).await?;
        let Some(Listing { total, items: Some(items) }) = page else { return Ok(all) };
        let last = items.is_empty() || all.len() + items.len() >= total;
        all.extend(items);
        if last {
            return Ok(all);
        }
    }
}

/// Returns once the server has read everything sent before, if the account has JetStream.
pub async fn round_trip(wire: &Wire) -> Result<()> {
    call::<IgnoredAny>(wire, "INFO", Value::Null).await.map(drop)
}
