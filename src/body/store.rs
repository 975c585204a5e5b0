//! What triggerd needs from a place that keeps bodies.

use std::{fmt, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use sha2::{Digest, Sha256};

use crate::error::Result;

/// Names a body or an upload. It shows as 32 hexadecimal digits, so it is safe in any path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(u128);

impl Key {
    pub(super) fn random() -> Self {
        Self(rand::random())
    }

    /// The same for the same parts, and reveals nothing of them.
    pub fn digest(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        Self(hash.finalize()[..16].iter().fold(0, |key, &byte| key << 8 | u128::from(byte)))
    }

    /// Accepts exactly what [`Display`](fmt::Display) writes.
    pub fn parse(text: &str) -> Option<Self> {
        let digit = |byte: u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        let well_formed = text.len() == 32 && text.bytes().all(digit);
        u128::from_str_radix(text, 16).ok().filter(|_| well_formed).map(Self)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// The two sets of keys in a store. Each key has one small record, and a body also has bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shelf {
    Bodies,
    Uploads,
}

impl Shelf {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Bodies => "bodies",
            Self::Uploads => "uploads",
        }
    }
}

/// A run of a body's bytes as the store has them, not yet verified.
pub struct Span {
    pub data: Bytes,
    /// The checksum that was written for the block that ends where this run does, if one does.
    pub checksum: Option<u32>,
}

/// Keeps bytes and records without interpreting them.
///
/// A store that cannot be reached fails with `StoreUnavailable`, and a full one with `DiskFull`.
/// `BodyLost` says that the store answered and lacks the bytes.
#[async_trait]
pub trait BodyStore: Send + Sync + 'static {
    /// Random, made with the store and kept in it.
    async fn identity(&self) -> Result<String>;

    /// The same store, for the work on one body and its upload. Where other servers write too, a
    /// view changes a record or appends only if that record is as the view last saw it (missing, if
    /// it never looked), and fails with `Superseded` otherwise. So does removing an upload.
    fn view(&self) -> Arc<dyn BodyStore>;

    /// Opens a body for writing after its first `size` bytes, and drops any that follow them. With
    /// 0 it creates the body if need be. A body has one appender at a time.
    async fn append(&self, body: Key, size: u64) -> Result<Box<dyn Appender>>;

    /// Reads exactly `range`, which was synced. An empty one asks for a checksum alone.
    async fn read(&self, body: Key, range: Range<u64>) -> Result<Span>;

    /// Replaces a record, durably and all or nothing. Calls for one key do not overlap.
    async fn put_record(&self, shelf: Shelf, key: Key, record: Bytes) -> Result<()>;

    async fn get_record(&self, shelf: Shelf, key: Key) -> Result<Option<Bytes>>;

    /// Removes all that is kept under a key; an upload's removal is durable. Removing nothing
    /// succeeds.
    async fn remove(&self, shelf: Shelf, key: Key) -> Result<()>;

    /// Every key under which anything is kept, half-written things too.
    async fn list(&self, shelf: Shelf) -> Result<Vec<Key>>;
}

/// Adds to the end of one body. One write and one sync may be under way together.
#[async_trait]
pub trait Appender: Send + Sync {
    /// Adds bytes, and the checksum of each [block](super::BLOCK_BYTES) that they complete.
    async fn write(&self, data: Vec<Bytes>, checksums: Vec<u32>) -> Result<()>;

    /// Makes the body's first `size` bytes durable, at the latest with its next record. Their
    /// writes have returned.
    async fn sync(&self, size: u64) -> Result<()>;
}
