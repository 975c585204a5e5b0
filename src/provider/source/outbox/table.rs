//! What an outbox table must look like, and the statements that work on it.
//!
//! The table's name is the only text of a user's in them, and it is quoted.

use std::{collections::HashMap, str::FromStr};

use super::row::{HEADERS, MAX_ROW_BYTES};
use crate::{
    error::{Error, Reason, Result},
    message::Destination,
    postgres::{Database, identifier},
};

/// PostgreSQL would cut a longer one short, and so mean another.
const MAX_NAME_BYTES: usize = 63;
const INTEGER: &[&str] = &["bigint", "integer"];
const TEXT: &[&str] = &["text", "character varying"];
const TIME: &[&str] = &["timestamp with time zone"];

/// Each with the types that it may have.
const REQUIRED: &[(&str, &[&str])] = &[
    ("id", INTEGER),
    ("body", &["bytea", "text", "character varying", "jsonb", "json"]),
    ("lease_owner", TEXT),
    ("lease_until", TIME),
    ("deliveries", INTEGER),
    ("error", &["text"]),
];
const OPTIONAL: &[(&str, &[&str])] =
    &[("properties", &["jsonb", "json"]), ("created_at", TIME), ("acknowledged_at", TIME)];

const COLUMNS: &str = "
    SELECT attname::text, format_type(atttypid, NULL), attnotnull, EXISTS (
        SELECT FROM pg_constraint WHERE conrelid = attrelid AND contype = 'p' AND conkey = ARRAY[attnum]
    )
    FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped";

/// `table` or `schema.table`, in the case that the database has.
#[derive(Clone)]
pub struct Table {
    pub name: String,
    quoted: String,
}

/// All but `claim` and `count` take the owner and the rows' ids first.
pub struct Statements {
    /// Takes the owner, its server, the most rows, the most bytes and the lease in seconds.
    pub claim: String,
    /// Then the lease in seconds.
    pub renew: String,
    pub acknowledge: String,
    /// Then how often each row has been delivered.
    pub release: String,
    /// Then why each row cannot be read.
    pub set_aside: String,
    pub count: String,
}

struct Column {
    kind: String,
    not_null: bool,
    is_key: bool,
}

type Columns = HashMap<String, Column>;

impl FromStr for Table {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let parts: Vec<_> = name.split('.').collect();
        let fits =
            parts.len() <= 2 && parts.iter().all(|p| (1..=MAX_NAME_BYTES).contains(&p.len()));
        if !fits || !name.parse().is_ok_and(|queue: Destination| queue.name() == name) {
            return Err("write table or schema.table, each of up to 63 bytes with no space");
        }
        let quoted: Vec<_> = parts.into_iter().map(identifier).collect();
        Ok(Self { name: name.to_owned(), quoted: quoted.join(".") })
    }
}

impl Table {
    /// Looks at the table as it is now.
    pub async fn statements(&self, database: &Database) -> Result<Statements> {
        let action = format!("look at the table {}", self.name);
        let describing = database.run(&action, |session| async move {
            let column = |row: tokio_postgres::Row| {
                let (kind, not_null, is_key) = (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
                Ok((row.try_get(0)?, Column { kind, not_null, is_key }))
            };
            session.query(COLUMNS, &[&self.quoted]).await?.into_iter().map(column).collect()
        });
        let columns: Columns = describing.await?;
        check(&columns).map_err(|fault| self.unfit(&fault))?;
        Ok(Statements::new(&self.quoted, &columns))
    }

    fn unfit(&self, fault: &str) -> Error {
        Reason::BrokerUnavailable.because(format!("the table {} {fault}", self.name))
    }
}

fn check(columns: &Columns) -> Result<(), String> {
    if columns.is_empty() {
        return Err("does not exist; create it, or give its schema and its case".into());
    }
    let missing = REQUIRED.iter().filter(|(name, _)| !columns.contains_key(*name));
    let missing: Vec<_> = missing.map(|(name, kinds)| format!("{name} {}", kinds[0])).collect();
    if !missing.is_empty() {
        return Err(format!("lacks columns; add {}", missing.join(", ")));
    }
    for (name, kinds) in REQUIRED.iter().chain(OPTIONAL) {
        let Some(Column { kind, not_null, is_key }) = columns.get(*name) else { continue };
        let is_cleared =
            matches!(*name, "lease_owner" | "lease_until" | "error" | "acknowledged_at");
        if !kinds.contains(&kind.as_str()) {
            return Err(format!("has {name} as {kind}; make it {}", kinds.join(" or ")));
        } else if *not_null && is_cleared {
            return Err(format!("has {name} as NOT NULL; drop that"));
        } else if *name == "id" && !is_key {
            return Err("does not have id alone as its primary key; make it so".into());
        }
    }
    Ok(())
}

impl Statements {
    fn new(table: &str, columns: &Columns) -> Self {
        let marks = columns.contains_key("acknowledged_at");
        let unacknowledged = if marks { "acknowledged_at IS NULL" } else { "true" };
        let own = "lease_owner = $1::text AND id = ANY($2::bigint[])";
        let unleased = "lease_owner = NULL, lease_until = NULL";
        let end_each = |column: &str, kind: &str| {
            format!(
                "UPDATE {table} AS t SET {unleased}, {column} = given.value
                 FROM unnest($2::bigint[], $3::{kind}[]) AS given (id, value)
                 WHERE t.lease_owner = $1::text AND t.id = given.id"
            )
        };
        Self {
            claim: claim(table, columns, unacknowledged),
            renew: format!(
                "UPDATE {table} SET lease_until = now() + make_interval(secs => $3) WHERE {own}"
            ),
            acknowledge: match marks {
                true => {
                    format!("UPDATE {table} SET {unleased}, acknowledged_at = now() WHERE {own}")
                }
                false => format!("DELETE FROM {table} WHERE {own}"),
            },
            release: end_each("deliveries", "bigint"),
            set_aside: end_each("error", "text"),
            count: format!("SELECT count(*) FROM {table} WHERE {unacknowledged}"),
        }
    }
}

/// Its rows have the id, the deliveries, the size, the time, the body, whether that is text or
/// JSON, the properties and the headers. One that is too large has no content.
fn claim(table: &str, columns: &Columns, unacknowledged: &str) -> String {
    let text = |name: &str| match columns.contains_key(name) {
        true => format!("t.{name}::text"),
        false => "NULL::text".to_owned(),
    };
    let texts: Vec<_> = ["properties"].into_iter().chain(HEADERS).map(text).collect();
    let (body, measured, kind) = match columns.get("body").map_or("", |body| &body.kind) {
        "bytea" => ("t.body", "t.body", "bytes"),
        "json" | "jsonb" => ("convert_to(t.body::text, 'UTF8')", "t.body::text", "json"),
        _ => ("convert_to(t.body, 'UTF8')", "t.body", "text"),
    };
    let measure = |value| format!("coalesce(octet_length({value}), 0)::bigint");
    let size: Vec<_> = texts.iter().map(String::as_str).chain([measured]).map(measure).collect();
    let capped = |value: &str| format!("CASE WHEN c.size <= {MAX_ROW_BYTES} THEN {value} END");
    let texts: Vec<_> = texts.iter().map(|text| capped(text)).collect();
    let (size, body, texts) = (size.join(" + "), capped(body), texts.join(", "));
    let time =
        if columns.contains_key("created_at") { "t.created_at" } else { "NULL::timestamptz" };
    format!(
        "WITH free AS MATERIALIZED (
            SELECT t.id FROM {table} AS t
            WHERE {unacknowledged} AND error IS NULL AND lease_owner IS DISTINCT FROM $1::text
                AND (lease_until IS NULL OR lease_until < now() OR starts_with(lease_owner, $2::text))
            ORDER BY t.id LIMIT $3 FOR NO KEY UPDATE SKIP LOCKED
        ), sized AS MATERIALIZED (
            SELECT t.id, {size} AS size FROM {table} AS t WHERE t.id = ANY(ARRAY(SELECT id FROM free))
        ), summed AS (
            SELECT id, size, sum(size) OVER (ORDER BY id) - size AS ahead FROM sized
        ), claimed (id) AS (
            UPDATE {table} AS t SET lease_owner = $1::text,
                lease_until = now() + make_interval(secs => $5),
                deliveries = coalesce(t.deliveries, 0) + 1
            FROM summed AS c
            WHERE t.id = ANY(ARRAY(SELECT id FROM free)) AND t.id = c.id AND c.ahead < $4::bigint
            RETURNING t.id::bigint, t.deliveries::bigint, c.size,
                (extract(epoch FROM {time}) * 1000)::float8, {body}, '{kind}'::text, {texts}
        )
        SELECT * FROM claimed ORDER BY 1"
    )
}
