//! Joins in redb. Each trigger has three tables of its own, so forgetting it drops them whole.
//!
//! Rows are small, and the parts lie apart under ascending ids. Random keys therefore rewrite few
//! pages, and a lookup reads no message.

use std::ops::Bound;

use prost::Message as _;
use redb::{
    ReadOnlyTable, ReadTransaction, ReadableTable, ReadableTableMetadata, TableDefinition,
    TableError, TableHandle, WriteTransaction,
};

use super::{
    database::Catalog,
    disk::{Stored, damaged, decode},
    layer::{Edits, JoinEdit},
};
use crate::state::Part;

/// A body, and the trigger and key of a join that needs it.
const BODIES: TableDefinition<(&str, &str, &str), ()> = TableDefinition::new("bodies");

const ROWS: &str = "joins";

type Bytes = &'static [u8];

/// The names of a trigger's tables.
struct Tables([String; 3]);

impl Tables {
    fn of(trigger: &str) -> Self {
        Self([ROWS, "expiries", "parts"].map(|table| format!("{table}/{trigger}")))
    }

    fn rows(&self) -> TableDefinition<'_, Bytes, Bytes> {
        TableDefinition::new(&self.0[0])
    }

    fn expiries(&self) -> TableDefinition<'_, (i64, Bytes), ()> {
        TableDefinition::new(&self.0[1])
    }

    fn parts(&self) -> TableDefinition<'_, u64, Bytes> {
        TableDefinition::new(&self.0[2])
    }
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Row {
    #[prost(bytes = "vec", tag = "1")]
    pub join: Vec<u8>,
    #[prost(int64, optional, tag = "2")]
    expires: Option<i64>,
    #[prost(message, repeated, tag = "3")]
    pub parts: Vec<StoredPart>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct StoredPart {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(string, tag = "2")]
    pub source: String,
    /// The id in its manifest, or empty.
    #[prost(string, tag = "3")]
    pub body: String,
}

impl Row {
    fn bodies(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|part| &*part.body).filter(|body| !body.is_empty())
    }
}

pub fn create_tables(transaction: &WriteTransaction) -> Stored<()> {
    transaction.open_table(BODIES)?;
    Ok(())
}

/// Writes a layer's joins, each table in order of its keys.
pub fn flush(
    transaction: &WriteTransaction,
    catalog: &mut Catalog,
    trigger: &str,
    edits: &Edits,
) -> Stored<()> {
    let tables = Tables::of(trigger);
    let mut bodies = transaction.open_table(BODIES)?;
    if edits.forgotten {
        transaction.delete_table(tables.rows())?;
        transaction.delete_table(tables.expiries())?;
        transaction.delete_table(tables.parts())?;
        bodies.retain(|(_, holder, _), ()| holder != trigger)?;
    }
    if edits.joins.is_empty() {
        return Ok(());
    }
    let mut joins: Vec<(&str, &JoinEdit)> =
        edits.joins.iter().map(|(key, edit)| (&**key, edit)).collect();
    joins.sort_unstable_by_key(|(key, _)| *key);

    let mut rows = transaction.open_table(tables.rows())?;
    let (mut expiries, mut old_parts, mut new_parts) = (Vec::new(), Vec::new(), Vec::new());
    for (key, edit) in joins {
        let old = match edit.join {
            Some(_) => rows.get(key.as_bytes())?.map(|row| decode::<Row>(row.value())),
            None => rows.remove(key.as_bytes())?.map(|row| decode(row.value())),
        };
        let mut row = old.transpose()?.unwrap_or_default();
        for body in row.bodies() {
            bodies.remove((body, trigger, key))?;
        }
        if row.expires != edit.expires {
            expiries.extend(row.expires.map(|expires| (expires, key, false)));
            expiries.extend(edit.expires.map(|expires| (expires, key, true)));
        }
        let gone = row.parts.extract_if(.., |part| edit.hides(&part.source));
        old_parts.extend(gone.map(|part| part.id));
        let Some(join) = &edit.join else { continue };
        for part in &edit.parts {
            let (id, source, body) = (catalog.new_id(), (*part.source).into(), (*part.body).into());
            row.parts.push(StoredPart { id, source, body });
            new_parts.push((id, &*part.encoded));
        }
        for body in row.bodies() {
            bodies.insert((body, trigger, key), ())?;
        }
        (row.join, row.expires) = (join.to_vec(), edit.expires);
        rows.insert(key.as_bytes(), &*row.encode_to_vec())?;
    }

    let mut table = transaction.open_table(tables.expiries())?;
    expiries.sort_unstable();
    for (expires, key, is_new) in expiries {
        let key = (expires, key.as_bytes());
        if is_new {
            table.insert(key, ())?
        } else {
            table.remove(key)?
        };
    }
    let mut table = transaction.open_table(tables.parts())?;
    old_parts.sort_unstable();
    for ids in old_parts.chunk_by(|id, next| id + 1 == *next) {
        table.retain_in(ids[0]..=ids[ids.len() - 1], |_, _| false)?;
    }
    let mut end = table.upper_bound_mut(Bound::<u64>::Unbounded)?;
    for (id, part) in new_parts {
        end.insert_before(id, part)?;
    }
    Ok(end.close()?)
}

/// The trigger and key of each stored join that needs `body`.
pub fn holders(transaction: &ReadTransaction, body: &str) -> Stored<Vec<(String, String)>> {
    let mut holders = Vec::new();
    for row in transaction.open_table(BODIES)?.range((body, "", "")..)? {
        let (row, _) = row?;
        let (found, trigger, key) = row.value();
        if found != body {
            break;
        }
        holders.push((trigger.to_owned(), key.to_owned()));
    }
    Ok(holders)
}

/// The triggers that have stored a join.
pub fn triggers(transaction: &ReadTransaction) -> Stored<Vec<String>> {
    let owner = |name: &str| Some(name.strip_prefix(ROWS)?.strip_prefix('/')?.to_owned());
    Ok(transaction.list_tables()?.filter_map(|table| owner(table.name())).collect())
}

/// One trigger's stored joins.
pub struct StoredJoins {
    rows: ReadOnlyTable<Bytes, Bytes>,
    expiries: ReadOnlyTable<(i64, Bytes), ()>,
    parts: ReadOnlyTable<u64, Bytes>,
}

fn text(key: &[u8]) -> Stored<String> {
    Ok(str::from_utf8(key).map_err(damaged)?.to_owned())
}

impl StoredJoins {
    /// Absent if the trigger has never stored one.
    pub fn open(transaction: &ReadTransaction, trigger: &str) -> Stored<Option<Self>> {
        let tables = Tables::of(trigger);
        let rows = match transaction.open_table(tables.rows()) {
            Err(TableError::TableDoesNotExist(_)) => return Ok(None),
            rows => rows?,
        };
        let expiries = transaction.open_table(tables.expiries())?;
        Ok(Some(Self { rows, expiries, parts: transaction.open_table(tables.parts())? }))
    }

    pub fn row(&self, key: &str) -> Stored<Option<Row>> {
        self.rows.get(key.as_bytes())?.map(|row| decode(row.value())).transpose()
    }

    pub fn count(&self) -> Stored<u64> {
        Ok(self.rows.len()?)
    }

    /// `keys` must differ from each other.
    pub fn count_without<'k>(&self, mut keys: impl Iterator<Item = &'k str>) -> Stored<u64> {
        keys.try_fold(self.count()?, |count, key| {
            Ok(count - u64::from(self.rows.get(key.as_bytes())?.is_some()))
        })
    }

    pub fn part(&self, id: u64) -> Stored<Part> {
        decode(self.parts.get(id)?.ok_or_else(|| damaged("a join lacks a part"))?.value())
    }

    pub fn keys(
        &self,
        from: Bound<&str>,
    ) -> Stored<impl Iterator<Item = Stored<String>> + use<'_>> {
        let rows = self.rows.range((from.map(str::as_bytes), Bound::Unbounded))?;
        Ok(rows.map(|row| text(row?.0.value())))
    }

    /// Expiry times and keys, oldest first.
    pub fn expiries(&self) -> Stored<impl Iterator<Item = Stored<(i64, String)>>> {
        Ok(self.expiries.iter()?.map(|row| {
            let (row, _) = row?;
            let (expires, key) = row.value();
            Ok((expires, text(key)?))
        }))
    }
}
