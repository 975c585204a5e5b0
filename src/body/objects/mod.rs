//! Places that keep named objects for several servers at once.

mod files;
#[cfg(feature = "nats")]
mod jetstream;
#[cfg(test)]
mod memory;
mod patient;
#[cfg(feature = "s3")]
mod s3;

use std::{fmt::Display, ops::Range};

use async_trait::async_trait;
use bytes::Bytes;

#[cfg(feature = "nats")]
pub use self::jetstream::{JetStream, JetStreamSettings};
#[cfg(test)]
pub(crate) use self::memory::Memory;
#[cfg(feature = "s3")]
pub use self::s3::{S3, S3Credentials, S3Settings};
pub use self::{files::Files, patient::Patient};
use crate::error::{Error, Reason, Result, clip};

/// Tells one content of an object from the others.
pub type Version = String;

pub struct Object {
    pub data: Bytes,
    pub version: Version,
}

/// A name is words of letters, digits and `-`, with `/` between them.
///
/// A write is durable and all or nothing, and every later call on any server sees it. Any call may
/// be repeated or cancelled. One that gets no clear answer fails with `StoreUnavailable`.
#[async_trait]
pub trait Objects: Send + Sync + 'static {
    /// How much of a body goes in one object: a multiple of [`BLOCK_BYTES`](super::BLOCK_BYTES).
    /// The place must take objects that are 64 KiB larger.
    fn part_bytes(&self) -> u64 {
        1 << 20
    }

    /// Whether the place exists. With `create` it is made, where a server can do that.
    async fn reach(&self, _create: bool) -> Result<bool> {
        Ok(true)
    }

    async fn put(&self, name: &str, data: Bytes) -> Result<()>;

    /// Writes only if the object has the `expected` version or, without one, does not exist.
    /// `None` if it wrote nothing.
    async fn replace(
        &self,
        name: &str,
        data: Bytes,
        expected: Option<&str>,
    ) -> Result<Option<Version>>;

    async fn get(&self, name: &str) -> Result<Option<Object>>;

    /// What an object that never changes has of a `range` that is not empty; nothing if it is
    /// missing.
    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes>;

    /// The rest of each name that starts with `folder/`. It may miss what changes meanwhile.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;

    /// Deleting nothing succeeds.
    async fn delete(&self, name: &str) -> Result<()>;

    /// Deletes all that is in a folder.
    async fn clear(&self, folder: &str) -> Result<()>;
}

/// What `data` has of `range`.
pub(super) fn within(data: &Bytes, range: Range<u64>) -> Bytes {
    let bounded = |offset: u64| offset.min(data.len() as u64) as usize;
    data.slice(bounded(range.start)..bounded(range.end))
}

fn unavailable(action: &str, cause: impl Display) -> Error {
    let cause = cause.to_string();
    let message = format!("cannot {action} the body store: {}", clip(&cause, 400));
    Reason::StoreUnavailable.because(message)
}
