//! What stored consumers, triggers and settings have in common.

use bytes::Bytes;

use crate::{
    error::{Error, Reason, Result, quote},
    state::{Change, Kind, Shared, State},
};

/// A shared definition that this replica cannot run.
#[derive(Clone)]
pub struct Unfit<T> {
    pub definition: T,
    pub cause: Error,
}

impl<T> Unfit<T> {
    /// Logs it too.
    pub fn new(noun: &str, name: &str, definition: T, cause: &Error) -> Self {
        let message = format!("this replica cannot run the {noun} {} ({cause})", quote(name));
        tracing::error!("{message}");
        Self { definition, cause: Reason::Unsupported.because(message) }
    }
}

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

pub fn decode<T: prost::Message + Default>((name, bytes): (String, Bytes)) -> Result<T> {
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
    state.commit(&[Change::Define { kind, name, value }]).await
}

/// Stores what `edit` makes of a shared definition, or with `None` removes it. It is repeated if
/// another replica's change comes first. Then it waits a little for all replicas to follow.
pub async fn amend<T: prost::Message + Default>(
    store: &dyn Shared,
    kind: Kind,
    name: &str,
    edit: impl Fn(Option<T>) -> Result<Option<T>>,
) -> Result<()> {
    loop {
        let (old, revision) = store.definition(kind, name).await?;
        // A damaged one can still be removed.
        let new = edit(old.clone().map(|bytes| T::decode(bytes).unwrap_or_default()))?;
        let new = new.map(|definition| definition.encode_to_vec());
        let stored = match new.as_deref() == old.as_deref() {
            true => Some(revision),
            false => store.swap(kind, name, revision, new).await?,
        };
        if let Some(revision) = stored {
            store.spread(revision).await;
            return Ok(());
        }
    }
}

/// Up to `limit` of the definitions in two lists, in order of name. The first list prevails.
pub fn first_of<T>(mut own: Vec<T>, unfit: Vec<T>, limit: usize, name: fn(&T) -> &str) -> Vec<T> {
    own.extend(unfit);
    own.sort_by(|a, b| name(a).cmp(name(b)));
    own.dedup_by(|a, b| name(a) == name(b));
    own.truncate(limit);
    own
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
