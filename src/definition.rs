//! What stored consumers, triggers and settings have in common.

use bytes::Bytes;

use crate::{
    error::{Error, Reason, Result, quote},
    state::{Change, Kind, State},
};

pub async fn load<T: prost::Message + Default>(state: &dyn State, kind: Kind) -> Result<Vec<T>> {
    load_prefixed(state, kind, "").await
}

/// Those whose names begin with `prefix`.
pub async fn load_prefixed<T: prost::Message + Default>(
    state: &dyn State,
    kind: Kind,
    prefix: &str,
) -> Result<Vec<T>> {
    let all = state.definitions(kind).await?;
    all.into_iter().filter(|(name, _)| name.starts_with(prefix)).map(decode).collect()
}

pub async fn get<T: prost::Message + Default>(
    state: &dyn State,
    kind: Kind,
    name: &str,
) -> Result<Option<T>> {
    let all = state.definitions(kind).await?;
    all.into_iter().find(|(stored, _)| stored == name).map(decode).transpose()
}

fn decode<T: prost::Message + Default>((name, bytes): (String, Bytes)) -> Result<T> {
    T::decode(bytes).map_err(|cause| {
        let message = format!("the stored definition of {} is damaged: {cause}", quote(&name));
        Reason::Internal.because(message)
    })
}

/// Stores a definition, or with no value removes it.
pub async fn store(
    state: &dyn State,
    kind: Kind,
    name: &str,
    value: Option<Vec<u8>>,
) -> Result<()> {
    let (name, value) = (name.to_owned(), value.map(Into::into));
    state.commit(vec![Change::Define { kind, name, value }]).await
}

pub fn new_etag() -> String {
    format!("{:016x}", rand::random::<u64>())
}

/// An empty etag in a request is not checked.
pub fn check_etag(given: &str, actual: &str) -> Result<()> {
    if given.is_empty() || given == actual {
        return Ok(());
    }
    let message = "it has changed since this etag was read; get it again and repeat the change";
    Err(Reason::EtagMismatch.because(message).at("etag"))
}

/// The error for a name that no `noun` has.
pub fn unknown(noun: &str, name: &str) -> Error {
    match name {
        "" => Reason::InvalidArgument.because(format!("give the {noun}'s name")),
        _ => {
            Reason::NotFound.because(format!("there is no {noun} {}; create it first", quote(name)))
        }
    }
}

/// The error for a stored definition that the present configuration cannot run.
pub fn unusable(noun: &str, name: &str, cause: &Error) -> Error {
    cause.reason().because(format!(
        "the stored {noun} {} does not fit the configuration ({cause}); restore the configuration, \
         then change or delete the {noun}",
        quote(name)
    ))
}
