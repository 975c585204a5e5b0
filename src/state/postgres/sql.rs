//! Sending statements, and turning keys into ids.

use futures_util::future::try_join_all;
use sha2::{Digest, Sha256};
use tokio_postgres::{Error, Row, types::ToSql};

use crate::{
    postgres::Session,
    state::{Key, Kind},
};

/// A statement with its parameters.
pub type Step<'a> = (&'static str, Vec<&'a (dyn ToSql + Sync)>);

/// Stores a definition if it is at the revision `$4`, or that is null.
pub const DEFINE: &str = "
    WITH next AS (UPDATE counters SET revision = revision + 1 RETURNING revision)
    INSERT INTO definitions AS old SELECT $1::smallint, $2::text, $3::bytea, revision FROM next
    WHERE coalesce($4::bigint, 0) = 0
       OR EXISTS (SELECT FROM definitions WHERE kind = $1::smallint AND name = $2::text)
    ON CONFLICT (kind, name) DO UPDATE SET value = excluded.value, revision = excluded.revision
    WHERE coalesce($4::bigint = CASE WHEN old.value IS NULL THEN 0 ELSE old.revision END, true)
    RETURNING revision, pg_notify(current_schema(), '')";
/// Tells the replicas on standby to try again.
pub const TURN_OVER: &str =
    "UPDATE counters SET turnover = turnover + 1 RETURNING pg_notify(current_schema(), '')";

/// A kind is stored as its place here.
pub const KINDS: [Kind; 3] = [Kind::Consumer, Kind::Trigger, Kind::Setting];

const TRIGGER_BYTES: usize = 12;
const KEY_BYTES: usize = 16;

/// Runs a few statements in order, in one round trip. After a failure in a transaction, its COMMIT
/// rolls back.
pub async fn pipeline(session: &Session, steps: &[Step<'_>]) -> Result<Vec<Vec<Row>>, Error> {
    let mut statements = Vec::with_capacity(steps.len());
    for (text, _) in steps {
        statements.push(session.prepare_cached(text).await?);
    }
    let mut queries = Vec::with_capacity(steps.len());
    for (statement, (_, values)) in statements.iter().zip(steps) {
        queries.push(session.query(statement, values));
    }
    try_join_all(queries).await
}

pub fn code(kind: Kind) -> i16 {
    KINDS.iter().take_while(|other| **other != kind).count() as i16
}

/// Stands for any text, however long and whatever it holds.
pub fn digest(text: &str) -> Vec<u8> {
    Sha256::digest(text)[..KEY_BYTES].to_vec()
}

pub fn id(trigger: &str, key: &str) -> Vec<u8> {
    [&Sha256::digest(trigger)[..TRIGGER_BYTES], &Sha256::digest(key)[..KEY_BYTES]].concat()
}

/// The lowest and the highest id that a trigger can have.
pub fn id_range(trigger: &str) -> [Vec<u8>; 2] {
    let start = Sha256::digest(trigger);
    [0, u8::MAX].map(|filler| [&start[..TRIGGER_BYTES], &[filler; KEY_BYTES]].concat())
}

/// A collision only makes two replicas take turns needlessly.
pub fn claim_key(trigger: &str, key: &Key) -> i64 {
    let (tag, text) = match key {
        Key::Trigger => (0, ""),
        Key::History(text) => (1, text.as_str()),
        Key::Join(text) => (2, text.as_str()),
    };
    let hash = Sha256::new().chain_update(trigger).chain_update([tag]).chain_update(text);
    hash.finalize()[..8].iter().fold(0, |number, &byte| number << 8 | i64::from(byte))
}
