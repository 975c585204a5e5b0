//! The redb file: its catalog, its definitions and its transactions.

use std::collections::BTreeMap;

use bytes::Bytes;
use prost::Message as _;
use redb::{ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};

use super::{
    backend::Backend,
    disk::{Disk, Stored, damaged, decode},
    joins, journal,
    layer::{Definitions, Layer},
    runs::{self, Filters, Run, Secret},
};

const FILE: &str = "state.redb";
const CACHE_BYTES: usize = 3 << 20;

const CATALOG: TableDefinition<(), &[u8]> = TableDefinition::new("catalog");
const DEFINITIONS: TableDefinition<(u8, &str), &[u8]> = TableDefinition::new("definitions");

#[derive(Clone, PartialEq, prost::Message)]
pub struct Catalog {
    /// The number of the last journal that is in the database.
    #[prost(uint64, tag = "1")]
    pub flushed: u64,
    #[prost(fixed64, tag = "2")]
    secret_high: u64,
    #[prost(fixed64, tag = "3")]
    secret_low: u64,
    /// The last id given to a run or a part.
    #[prost(uint64, tag = "4")]
    last_id: u64,
    /// By trigger.
    #[prost(btree_map = "string, message", tag = "5")]
    pub histories: BTreeMap<String, History>,
    /// Runs that are retired or unfinished, and still have blocks.
    #[prost(uint64, repeated, tag = "6")]
    pub garbage: Vec<u64>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct History {
    /// Oldest first.
    #[prost(message, repeated, tag = "1")]
    pub runs: Vec<Run>,
}

impl Catalog {
    pub fn secret(&self) -> Secret {
        Secret(self.secret_high, self.secret_low)
    }

    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn runs(&self, trigger: &str) -> &[Run] {
        self.histories.get(trigger).map_or(&[], |history| &history.runs)
    }

    fn read(table: &impl ReadableTable<(), &'static [u8]>) -> Stored<Self> {
        decode(table.get(())?.ok_or_else(|| damaged("the catalog is missing"))?.value())
    }
}

/// How much of the file is verified when it is opened.
#[derive(Clone, Copy, PartialEq)]
pub enum Check {
    EveryPage,
    LastCommit,
}

pub struct Database(redb::Database);

/// The database as of one transaction.
pub struct Snapshot {
    pub transaction: ReadTransaction,
    pub catalog: Catalog,
    pub filters: Filters,
}

impl Database {
    pub fn open(disk: &Disk, check: Check) -> Stored<Self> {
        let on = |file, check| Self::on(Backend { file, checksums: disk.checksums.clone() }, check);
        if !disk.files.list()?.iter().any(|name| name == FILE) {
            if !journal::generations(disk)?.is_empty() {
                return Err(damaged(format!("{FILE} is missing")));
            }
            disk.publish(FILE, |file| on(file, Check::LastCommit)?.initialise())?;
        }
        let file = disk.files.open(FILE)?;
        // After a failed sync, the last commit may be visible and yet not durable.
        file.sync()?;
        on(file, check)
    }

    fn on(file: Backend, check: Check) -> Stored<Self> {
        let mut builder = redb::Builder::new();
        builder.set_cache_size(CACHE_BYTES).set_check_integrity_on_open(check == Check::EveryPage);
        Ok(Self(builder.create_with_backend(file)?))
    }

    fn initialise(self) -> Stored<()> {
        let transaction = self.0.begin_write()?;
        let (secret_high, secret_low) = rand::random();
        let catalog = Catalog { secret_high, secret_low, ..Catalog::default() };
        transaction.open_table(DEFINITIONS)?;
        runs::create_tables(&transaction)?;
        joins::create_tables(&transaction)?;
        commit(transaction, &catalog)
    }

    /// Keeps the filters that `before` has loaded.
    pub fn snapshot(&self, before: Option<&Snapshot>) -> Stored<Snapshot> {
        let transaction = self.0.begin_read()?;
        let catalog = Catalog::read(&transaction.open_table(CATALOG)?)?;
        let filters = Filters::new(&catalog, before.map(|before| &before.filters));
        Ok(Snapshot { transaction, catalog, filters })
    }

    pub fn write(
        &self,
        change: impl FnOnce(&WriteTransaction, &mut Catalog) -> Stored<()>,
    ) -> Stored<()> {
        let transaction = self.0.begin_write()?;
        let mut catalog = Catalog::read(&transaction.open_table(CATALOG)?)?;
        change(&transaction, &mut catalog)?;
        catalog.histories.retain(|_, history| !history.runs.is_empty());
        commit(transaction, &catalog)
    }

    pub fn flush(&self, layer: &Layer, now: i64) -> Stored<()> {
        self.write(|transaction, catalog| {
            let mut definitions = transaction.open_table(DEFINITIONS)?;
            for ((kind, name), value) in &layer.definitions {
                match value {
                    Some(value) => definitions.insert((*kind, &**name), &**value)?,
                    None => definitions.remove((*kind, &**name))?,
                };
            }
            for (trigger, edits) in &layer.triggers {
                runs::flush(transaction, catalog, trigger, edits, now)?;
                joins::flush(transaction, catalog, trigger, edits)?;
            }
            catalog.flushed = layer.generation;
            Ok(())
        })
    }
}

fn commit(mut transaction: WriteTransaction, catalog: &Catalog) -> Stored<()> {
    transaction.open_table(CATALOG)?.insert((), &*catalog.encode_to_vec())?;
    // Opening after a crash then takes no walk over the whole file.
    transaction.set_quick_repair(true);
    Ok(transaction.commit()?)
}

impl Snapshot {
    pub fn definitions(&self) -> Stored<Definitions<Bytes>> {
        let mut definitions = Definitions::new();
        for row in self.transaction.open_table(DEFINITIONS)?.iter()? {
            let (key, value) = row?;
            let (kind, name) = key.value();
            definitions.insert((kind, name.to_owned()), Bytes::copy_from_slice(value.value()));
        }
        Ok(definitions)
    }
}
