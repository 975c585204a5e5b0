//! The rows of PostgreSQL tables as messages.
//!
//! No position is kept: each claim takes the lowest rows that are free, so a row that commits late
//! is found like any other. A claim is a lease in the row, under a name that only one tap ever has,
//! and every later write to the row checks that name.

mod row;
mod table;

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;
use prost::Message as _;
use tokio::sync::{Mutex, watch};
use tokio_postgres::types::ToSql;
use tokio_util::task::AbortOnDropHandle;

use self::table::Statements;
pub use self::table::Table;
use super::{Item, Site, Source, Tap, blocking, checkpoint::Checkpoint};
use crate::{
    error::{Error, Reason, Result, quote},
    message::{Destination, random_token},
    postgres::Database,
    provider::Credit,
};

/// A claim measures each row that it looks at, so it looks at about this many bytes.
const CLAIM_BYTES: usize = 4 << 20;
const FIRST_CLAIM_ROWS: usize = 32;
const MAX_CLAIM_ROWS: usize = 2000;

pub struct Outbox {
    pub database: Database,
    pub tables: Vec<Table>,
    pub lease: Duration,
    pub poll_interval: Duration,
    pub site: Site,
    pub in_use: parking_lot::Mutex<Weak<InUse>>,
}

/// The database's connections close when nobody has this.
pub struct InUse(Database);

pub struct Reader {
    leases: Arc<Leases>,
    /// Starts the owner names of all this server's taps on the table.
    server: String,
    /// Starts the id of a message whose row gives none.
    id_prefix: String,
    poll_interval: Duration,
    claim_rows: parking_lot::Mutex<usize>,
    lost: watch::Receiver<Option<Error>>,
    _renewing: AbortOnDropHandle<()>,
    _in_use: Arc<InUse>,
}

struct Leases {
    database: Database,
    statements: Statements,
    table: String,
    owner: String,
    length: Duration,
    /// Locked during each write to them, since two such writes could deadlock.
    held: Mutex<BTreeSet<i64>>,
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.close_idle();
    }
}

impl Outbox {
    fn keep_connected(&self) -> Arc<InUse> {
        let mut known = self.in_use.lock();
        let in_use = known.upgrade().unwrap_or_else(|| Arc::new(InUse(self.database.clone())));
        *known = Arc::downgrade(&in_use);
        in_use
    }

    fn table(&self, destination: &Destination) -> Result<&Table> {
        self.tables.iter().find(|table| table.name == destination.as_str()).ok_or_else(|| {
            let known: Vec<_> = self.tables.iter().map(|table| &*table.name).collect();
            Reason::NotFound.because(format!(
                "{} is not among the outbox's tables; the configuration has: {}",
                quote(destination.as_str()),
                known.join(", ")
            ))
        })
    }

    /// The same after a restart, so that what an earlier run held is taken again first and at once.
    async fn server_name(&self, destination: &Destination) -> Result<String> {
        let (dir, destination) = (self.site.dir.clone(), destination.clone());
        blocking(move || match Checkpoint::open(&dir, Self::NAME, &destination)? {
            (_, Some(name)) => Ok(name),
            (mut checkpoint, None) => {
                let name = random_token()[..16].to_owned();
                checkpoint.save(name.encode_to_vec()).map(|()| name)
            }
        })
        .await
    }
}

#[async_trait]
impl Source for Outbox {
    type Tap = Reader;
    const NAME: &'static str = "outbox";
    const SHARED: bool = true;

    fn check(&self, destination: &Destination) -> Result<()> {
        self.table(destination).map(drop)
    }

    async fn open(&self, destination: &Destination) -> Result<Reader> {
        let (table, in_use) = (self.table(destination)?, self.keep_connected());
        let server = self.server_name(destination).await?;
        let leases = Arc::new(Leases {
            database: self.database.clone(),
            statements: table.statements(&self.database).await?,
            table: table.name.clone(),
            owner: format!("{server}-{}", &random_token()[..16]),
            length: self.lease,
            held: Mutex::default(),
        });
        // Without the right to acknowledge, the same rows would be delivered for ever.
        leases.write("acknowledge rows", &leases.statements.acknowledge, &[], &[]).await?;
        let (report, lost) = watch::channel(None);
        let renewing = leases.clone();
        let renewing = tokio::spawn(async move { drop(report.send(Some(renewing.renew().await))) });
        Ok(Reader {
            leases,
            server,
            id_prefix: format!("{}:{destination}:", self.site.name),
            poll_interval: self.poll_interval,
            claim_rows: FIRST_CLAIM_ROWS.into(),
            lost,
            _renewing: AbortOnDropHandle::new(renewing),
            _in_use: in_use,
        })
    }

    async fn depth(&self, destination: &Destination) -> Result<Option<u64>> {
        let _in_use = self.keep_connected();
        let count = self.table(destination)?.statements(&self.database).await?.count;
        let counting = self.database.run("count rows", |session| async move {
            session.query_one(&count, &[]).await?.try_get::<_, i64>(0)
        });
        Ok(Some(counting.await? as u64))
    }
}

impl Leases {
    /// Runs a statement on those of the rows that are still this owner's, and tells if all were.
    async fn write(
        &self,
        action: &str,
        statement: &str,
        ids: &[i64],
        more: &[&(dyn ToSql + Sync)],
    ) -> Result<bool> {
        let first: [&(dyn ToSql + Sync); 2] = [&self.owner, &ids];
        let values = [&first, more].concat();
        let action = format!("{action} of {}", self.table);
        let writing = self.database.run(&action, |session| async move {
            session.execute(&session.prepare_cached(statement).await?, &values).await
        });
        Ok(writing.await? == ids.len() as u64)
    }

    /// The last write to some rows.
    async fn end(
        &self,
        action: &str,
        statement: &str,
        ids: &[i64],
        more: &[&(dyn ToSql + Sync)],
    ) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let mut held = self.held.lock().await;
        for id in ids {
            held.remove(id);
        }
        self.write(action, statement, ids, more).await?.then_some(()).ok_or_else(|| self.lost())
    }

    /// Returns when a lease is lost. While the database is away nobody else can take one.
    async fn renew(&self) -> Error {
        let seconds = self.length.as_secs_f64();
        loop {
            tokio::time::sleep(self.length / 3).await;
            let held = self.held.lock().await;
            let ids: Vec<_> = held.iter().copied().collect();
            let renew = &self.statements.renew;
            if !ids.is_empty()
                && let Ok(false) = self.write("renew leases", renew, &ids, &[&seconds]).await
            {
                return self.lost();
            }
        }
    }

    fn lost(&self) -> Error {
        Reason::BrokerUnavailable.because(format!(
            "rows of {} that this server held were deleted, or taken by another when their lease \
             ran out; if that recurs, raise lease",
            self.table
        ))
    }
}

impl Reader {
    async fn claim(&self, credit: Credit) -> Result<Vec<tokio_postgres::Row>> {
        let Leases { database, statements, table, owner, length, .. } = &*self.leases;
        let rows = credit.count.min(*self.claim_rows.lock()) as i64;
        let (bytes, seconds) = (credit.bytes.min(CLAIM_BYTES) as i64, length.as_secs_f64());
        let action = format!("claim rows of {table}");
        let claiming = database.run(&action, |session| async move {
            let claim = session.prepare_cached(&statements.claim).await?;
            session.query(&claim, &[owner, &self.server, &rows, &bytes, &seconds]).await
        });
        claiming.await
    }
}

#[async_trait]
impl Tap for Reader {
    type Receipt = i64;
    const TAKES_BACK: bool = true;

    async fn wait(&self) -> Result<()> {
        tokio::time::sleep(self.poll_interval).await;
        Ok(())
    }

    async fn read(&self, credit: Credit) -> Result<Vec<Item<i64>>> {
        self.lost.borrow().clone().map_or(Ok(()), Err)?;
        let (leases, mut items, mut left) = (&self.leases, Vec::new(), Some(credit));
        while let Some(credit) = left {
            let rows = self.claim(credit).await?;
            if rows.is_empty() {
                break;
            }
            let (before, mut bytes) = (items.len(), 0);
            let (mut unreadable, mut faults) = (Vec::new(), Vec::new());
            for row in &rows {
                let (id, size, item) = row::read(row, &self.id_prefix)?;
                bytes += size;
                match item {
                    Ok(item) => {
                        left = left.and_then(|credit| credit.after(item.message.weight()));
                        items.push(item);
                    }
                    Err(fault) => {
                        unreadable.push(id);
                        faults.push(fault);
                    }
                }
            }
            *self.claim_rows.lock() =
                (CLAIM_BYTES * rows.len() / bytes.max(1)).clamp(1, MAX_CLAIM_ROWS);
            leases.held.lock().await.extend(items[before..].iter().map(|item| item.receipt));
            let set_aside = &leases.statements.set_aside;
            leases.end("set aside rows", set_aside, &unreadable, &[&faults]).await?;
            if let Some((id, fault)) = unreadable.first().zip(faults.first()) {
                let (table, count) = (&leases.table, unreadable.len());
                tracing::warn!(
                    table,
                    count,
                    id,
                    fault,
                    "rows cannot be read; see their error column"
                );
            }
        }
        Ok(items)
    }

    async fn acknowledge(&self, ids: Vec<i64>) -> Result<()> {
        self.leases.end("acknowledge rows", &self.leases.statements.acknowledge, &ids, &[]).await
    }

    async fn take_back(&self, items: Vec<Item<i64>>) -> Result<()> {
        let delivered = |item: &Item<i64>| (item.receipt, i64::from(item.delivery_count) - 1);
        let (ids, deliveries): (Vec<_>, Vec<_>) = items.iter().map(delivered).unzip();
        self.leases.end("release rows", &self.leases.statements.release, &ids, &[&deliveries]).await
    }

    async fn close(&self, unsettled: Vec<Item<i64>>) {
        if let Err(cause) = self.take_back(unsettled).await {
            tracing::debug!(%cause, "rows stay leased until their time is up");
        }
    }
}
