//! The store as a [`State`].

use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::timeout;
use tokio_postgres::{Row, types::FromSqlOwned};

use super::{Postgres, damaged, sql, writer::Request};
use crate::{
    body::BodyHolder,
    error::{Confirmation, Result},
    state::{Change, Kind, Mark, NO_TERM, OpenJoin, Part, State},
};

/// How long each step of closing gets.
const CLOSE_GRACE: Duration = Duration::from_secs(2);

const DEFINITIONS: &str =
    "SELECT name, value FROM definitions WHERE kind = $1 AND value IS NOT NULL ORDER BY name";
const MARKS: &str = "
    SELECT (SELECT completed FROM history WHERE id = wanted AND expires > $2)
    FROM unnest($1::bytea[]) WITH ORDINALITY AS keys (wanted, place) ORDER BY place";
const JOINS: &str = "
    SELECT (SELECT value FROM joins WHERE id = wanted)
    FROM unnest($1::bytea[]) WITH ORDINALITY AS keys (wanted, place) ORDER BY place";
const PARTS: &str = "
    SELECT ARRAY(SELECT value FROM parts WHERE id = wanted)
    FROM unnest($1::bytea[]) WITH ORDINALITY AS keys (wanted, place) ORDER BY place";
const LIST_JOINS: &str = "
    SELECT key, value FROM joins
    WHERE trigger = $1 AND substr(key, 1, 1024) >= substr($2::bytea, 1, 1024) AND key > $2
    ORDER BY substr(key, 1, 1024), key LIMIT $3";
const COUNT_JOINS: &str = "SELECT count(*) FROM joins WHERE trigger = $1";
const EXPIRED_JOINS: &str =
    "SELECT key FROM joins WHERE trigger = $1 AND expires <= $2 ORDER BY expires, key LIMIT $3";
const PINS: &str = "SELECT 1 FROM parts WHERE body = $1 LIMIT 1";

pub fn column<T: FromSqlOwned>(row: &Row, index: usize) -> Result<T> {
    row.try_get(index).map_err(damaged)
}

fn key(row: &Row) -> Result<String> {
    String::from_utf8(column(row, 0)?).map_err(damaged)
}

fn decode<T: prost::Message + Default>(value: Vec<u8>) -> Result<T> {
    T::decode(Bytes::from(value)).map_err(damaged)
}

fn ids(trigger: &str, keys: &[String]) -> Vec<Vec<u8>> {
    keys.iter().map(|key| sql::id(trigger, key)).collect()
}

fn count(limit: usize) -> i64 {
    limit.try_into().unwrap_or(i64::MAX)
}

#[async_trait]
impl BodyHolder for Postgres {
    async fn needs_body(&self, body: &str) -> Result<bool> {
        let body = sql::digest(body);
        Ok(!self.inner.query("look for a body", (PINS, vec![&body])).await?.is_empty())
    }
}

#[async_trait]
impl State for Postgres {
    fn commit(&self, changes: &[Change]) -> Confirmation {
        self.submit(None, changes.to_vec())
    }

    async fn definitions(&self, kind: Kind) -> Result<Vec<(String, Bytes)>> {
        let kind = sql::code(kind);
        let rows = self.inner.query("read definitions", (DEFINITIONS, vec![&kind])).await?;
        rows.iter().map(|row| Ok((column(row, 0)?, column::<Vec<u8>>(row, 1)?.into()))).collect()
    }

    async fn marks(&self, trigger: &str, keys: Vec<String>, now: i64) -> Result<Vec<Option<Mark>>> {
        let ids = ids(trigger, &keys);
        let rows = self.inner.query("read the history", (MARKS, vec![&ids, &now])).await?;
        let mark = |completed| if completed { Mark::Completed } else { Mark::Started };
        rows.iter().map(|row| Ok(column::<Option<bool>>(row, 0)?.map(mark))).collect()
    }

    async fn joins(&self, trigger: &str, keys: Vec<String>) -> Result<Vec<Option<OpenJoin>>> {
        let ids = ids(trigger, &keys);
        let rows = self.inner.query("read joins", (JOINS, vec![&ids])).await?;
        rows.iter().map(|row| column::<Option<_>>(row, 0)?.map(decode).transpose()).collect()
    }

    async fn parts(&self, trigger: &str, keys: Vec<String>) -> Result<Vec<Vec<Part>>> {
        let ids = ids(trigger, &keys);
        let rows = self.inner.query("read joins' parts", (PARTS, vec![&ids])).await?;
        rows.iter().map(|row| column::<Vec<_>>(row, 0)?.into_iter().map(decode).collect()).collect()
    }

    async fn list_joins(
        &self,
        trigger: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<(String, OpenJoin)>> {
        let (after, limit) = (after.as_bytes(), count(limit));
        let step: sql::Step = (LIST_JOINS, vec![&trigger, &after, &limit]);
        let rows = self.inner.query("list joins", step).await?;
        rows.iter().map(|row| Ok((key(row)?, decode(column(row, 1)?)?))).collect()
    }

    async fn count_joins(&self, trigger: &str) -> Result<u64> {
        let rows = self.inner.query("count joins", (COUNT_JOINS, vec![&trigger])).await?;
        rows.iter().map(|row| Ok(column::<i64>(row, 0)?.unsigned_abs())).sum()
    }

    async fn expired_joins(&self, trigger: &str, now: i64, limit: usize) -> Result<Vec<String>> {
        let limit = count(limit);
        let step: sql::Step = (EXPIRED_JOINS, vec![&trigger, &now, &limit]);
        self.inner.query("list joins", step).await?.iter().map(key).collect()
    }

    async fn close(&self) {
        let Some(mut tasks) = self.tasks.lock().take() else { return };
        let _ = self.inner.writer.send(Request::Stop);
        // Only the writer ends by itself.
        let _ = timeout(CLOSE_GRACE, tasks.join_next()).await;
        tasks.shutdown().await;
        let term = self.inner.standing.borrow().term;
        if term != NO_TERM {
            // Otherwise the others take over after the lease.
            let _ = timeout(CLOSE_GRACE, self.inner.remove_replica(term, None)).await;
        }
        self.inner.database.close();
    }
}
