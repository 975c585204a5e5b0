//! Following the changes of definitions.
//!
//! A removed definition leaves a row, which is swept once all replicas have passed it. One that was
//! given up for dead may have missed such rows, so each term begins by looking for what is gone.

use std::collections::BTreeSet;

use bytes::Bytes;
use tokio::time::sleep;
use tokio_postgres::Row;

use super::{Postgres, damaged, reads::column, sql::KINDS};
use crate::{
    backoff,
    error::Result,
    state::{Kind, Revised, Revision, Term},
};

const REVISIONS: &str = "
    SELECT kind, name, value, revision FROM definitions
    WHERE revision > $1 ORDER BY revision LIMIT 100";
const NAMES: &str = "SELECT kind, name FROM definitions WHERE value IS NOT NULL";

type Name = (Kind, String);

/// The definitions that this replica has been told of.
#[derive(Default)]
pub struct Known {
    names: BTreeSet<Name>,
    /// The term in which they were last compared with the store's.
    term: Term,
}

pub fn value(row: &Row, index: usize) -> Result<Option<Bytes>> {
    Ok(column::<Option<Vec<u8>>>(row, index)?.map(Bytes::from))
}

fn name(row: &Row) -> Result<Name> {
    let kind = KINDS.get(column::<i16>(row, 0)? as usize);
    Ok((*kind.ok_or_else(|| damaged("a definition is of no known kind"))?, column(row, 1)?))
}

impl Postgres {
    pub(super) async fn next_revisions(&self, followed: Revision) -> Vec<Revised> {
        let (mut latest, mut delays) = (self.inner.latest.subscribe(), backoff::delays());
        let mut standing = self.inner.standing.subscribe();
        loop {
            let (term, newest) = (self.inner.await_term().await, *latest.borrow_and_update());
            let is_new_term = self.known.lock().term != term;
            let found = if is_new_term {
                self.find_gone(term, followed).await
            } else if newest > Some(followed) {
                self.read_page(followed).await
            } else {
                self.inner.followed.send_replace(Some(followed));
                self.inner.beat_soon.notify_one();
                tokio::select! {
                    _ = latest.changed() => {}
                    _ = standing.wait_for(|now| now.term != term) => {}
                }
                continue;
            };
            match found {
                Ok(page) if !page.is_empty() => return page,
                Ok(_) if is_new_term => {}
                _ => sleep(delays.next().unwrap_or_default()).await,
            }
        }
    }

    async fn find_gone(&self, term: Term, revision: Revision) -> Result<Vec<Revised>> {
        let rows = self.inner.query("read definitions", (NAMES, vec![])).await?;
        let stored = rows.iter().map(name).collect::<Result<BTreeSet<_>>>()?;
        let mut known = self.known.lock();
        known.term = term;
        let gone = known.names.extract_if(.., |name| !stored.contains(name));
        Ok(gone.map(|(kind, name)| Revised { kind, name, value: None, revision }).collect())
    }

    async fn read_page(&self, after: Revision) -> Result<Vec<Revised>> {
        let rows = self.inner.query("read definitions", (REVISIONS, vec![&after])).await?;
        let revised = |row| {
            let (kind, name) = name(row)?;
            Ok(Revised { kind, name, value: value(row, 2)?, revision: column(row, 3)? })
        };
        let page = rows.iter().map(revised).collect::<Result<Vec<_>>>()?;
        let names = &mut self.known.lock().names;
        for Revised { kind, name, value, .. } in &page {
            let name = (*kind, name.clone());
            match value {
                Some(_) => names.insert(name),
                None => names.remove(&name),
            };
        }
        Ok(page)
    }
}
