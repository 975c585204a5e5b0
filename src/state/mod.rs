//! What must outlive the process besides messages: definitions, history and joins.
//!
//! Times are milliseconds since 1970.

#[cfg(test)]
mod conformance;
mod local;
#[cfg(test)]
mod model;
#[cfg(feature = "postgres")]
mod postgres;
mod shared;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

#[cfg(feature = "postgres")]
pub use self::postgres::Postgres;
pub use self::{
    local::Local,
    shared::{Claim, Key, NO_TERM, Offer, Revised, Revision, Shared, Standing, Term},
};
use crate::{
    body::BodyHolder,
    error::{Confirmation, Result},
    message::Message,
};

/// A store of state. Reads see every commit that was confirmed before they began. As a
/// [`BodyHolder`] it needs the bodies of its join parts.
#[async_trait]
pub trait State: BodyHolder {
    /// Applies the changes, all or none, in order within and across calls, and confirms once they
    /// are durable. It starts before it returns, and never blocks.
    fn commit(&self, changes: &[Change]) -> Confirmation;

    /// The definitions of one kind, in order of name.
    async fn definitions(&self, kind: Kind) -> Result<Vec<(String, Bytes)>>;

    /// What a trigger's history says of each key. An entry that has expired by `now` is absent.
    async fn marks(&self, trigger: &str, keys: Vec<String>, now: i64) -> Result<Vec<Option<Mark>>>;

    /// The open join of each key, expired or not.
    async fn joins(&self, trigger: &str, keys: Vec<String>) -> Result<Vec<Option<OpenJoin>>>;

    /// The stored parts of each key's join.
    async fn parts(&self, trigger: &str, keys: Vec<String>) -> Result<Vec<Vec<Part>>>;

    /// Up to `limit` open joins, in order of key, whose keys sort after `after`.
    async fn list_joins(
        &self,
        trigger: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, OpenJoin)>>;

    /// How many joins are open, expired or not.
    async fn count_joins(&self, trigger: &str) -> Result<u64>;

    /// The keys of up to `limit` joins that have expired by `now`, oldest first.
    async fn expired_joins(&self, trigger: &str, now: i64, limit: usize) -> Result<Vec<String>>;

    /// Finishes the commits under way and closes the store.
    async fn close(&self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Consumer,
    Trigger,
    Setting,
}

#[derive(Clone, Debug)]
pub enum Change {
    /// Stores a definition, or with no value removes it.
    Define { kind: Kind, name: String, value: Option<Bytes> },
    /// Sets a history entry, or with no mark removes it. The store sweeps it after `expires`.
    Mark { trigger: Arc<str>, key: String, mark: Option<Mark>, expires: i64 },
    /// Opens or rewrites a join, and adds `part` to those that it has.
    Join { trigger: Arc<str>, key: String, join: OpenJoin, part: Option<Box<Part>> },
    /// Removes a join with its parts.
    CloseJoin { trigger: Arc<str>, key: String },
    /// Removes a trigger's history and joins.
    Forget { trigger: Arc<str> },
}

/// How far a message's processing is known to have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    Started,
    Completed,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct OpenJoin {
    #[prost(int64, tag = "1")]
    pub opened: i64,
    /// Never, if absent.
    #[prost(int64, optional, tag = "2")]
    pub expires: Option<i64>,
    /// The sources that have given a message.
    #[prost(string, repeated, tag = "3")]
    pub sources: Vec<String>,
    /// Set for an XOR join, which has no parts: the key of the message that won, until it has
    /// finished, and then empty.
    #[prost(string, optional, tag = "4")]
    pub winner: Option<String>,
    /// The weight of its parts together.
    #[prost(uint64, tag = "5")]
    pub weight: u64,
    /// Identifies the join settings that it was opened under.
    #[prost(string, tag = "6")]
    pub shape: String,
}

/// An early message of an AND join. A join has at most one from each source.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Part {
    #[prost(string, tag = "1")]
    pub source: String,
    #[prost(string, tag = "2")]
    pub destination: String,
    #[prost(message, required, tag = "3")]
    pub message: Message,
    #[prost(uint32, tag = "4")]
    pub delivery_count: u32,
}
