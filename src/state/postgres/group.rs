//! Many commits, folded into a few statements. No I/O.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use prost::Message as _;

use super::sql::{self, DEFINE, Step};
use crate::{
    message::Manifest,
    state::{Change, Mark},
};

const UNMARK: &str = "DELETE FROM history WHERE id = ANY($1)";
const MARK: &str = "
    INSERT INTO history SELECT * FROM unnest($1::bytea[], $2::boolean[], $3::bigint[])
    ON CONFLICT (id) DO UPDATE SET completed = excluded.completed, expires = excluded.expires";
const CLOSE: &str = "
    WITH gone AS (DELETE FROM parts WHERE id = ANY($1)) DELETE FROM joins WHERE id = ANY($1)";
const JOIN: &str = "
    INSERT INTO joins
    SELECT * FROM unnest($1::bytea[], $2::text[], $3::bytea[], $4::bigint[], $5::bytea[])
    ON CONFLICT (id) DO UPDATE SET expires = excluded.expires, value = excluded.value";
const PART: &str = "
    INSERT INTO parts SELECT * FROM unnest($1::bytea[], $2::bytea[], $3::bytea[], $4::bytea[])
    ON CONFLICT (id, source) DO UPDATE SET body = excluded.body, value = excluded.value";

type Blob = Vec<u8>;

/// What the changes come to, by id.
#[derive(Default)]
pub struct Group {
    definitions: BTreeMap<(i16, String), Option<Bytes>>,
    marks: BTreeMap<Blob, Option<(bool, i64)>>,
    joins: BTreeMap<Blob, JoinChange>,
    forgotten: Vec<Arc<str>>,
}

#[derive(Default)]
struct JoinChange {
    /// What was stored goes first.
    closed: bool,
    /// The trigger, the key, the expiry and the value.
    row: Option<(String, Blob, Option<i64>, Blob)>,
    /// The body and the value, by source.
    parts: BTreeMap<Blob, (Option<Blob>, Blob)>,
}

/// A group as the statements take it.
#[derive(Default)]
pub struct Columns {
    /// Their rows must be removed before the statements run.
    pub forgotten: Vec<Arc<str>>,
    definitions: Vec<(i16, String, Option<Blob>)>,
    unmarked: Vec<Blob>,
    marks: (Vec<Blob>, Vec<bool>, Vec<i64>),
    closed: Vec<Blob>,
    joins: (Vec<Blob>, Vec<String>, Vec<Blob>, Expiries, Vec<Blob>),
    parts: (Vec<Blob>, Vec<Blob>, Bodies, Vec<Blob>),
}

type Expiries = Vec<Option<i64>>;
type Bodies = Vec<Option<Blob>>;

/// Roughly the bytes that a change is sent in.
pub fn weight(change: &Change) -> usize {
    256 + match change {
        Change::Join { part: Some(part), .. } => part.message.weight(),
        _ => 0,
    }
}

impl Group {
    pub fn add(&mut self, change: &Change) {
        match change {
            Change::Define { kind, name, value } => {
                self.definitions.insert((sql::code(*kind), name.clone()), value.clone());
            }
            Change::Mark { trigger, key, mark, expires } => {
                let entry = mark.map(|mark| (mark == Mark::Completed, *expires));
                self.marks.insert(sql::id(trigger, key), entry);
            }
            Change::Join { trigger, key, join, part } => {
                let change = self.joins.entry(sql::id(trigger, key)).or_default();
                let key = key.clone().into_bytes();
                change.row = Some((trigger.to_string(), key, join.expires, join.encode_to_vec()));
                if let Some(part) = part {
                    let body = Manifest::of(&part.message).map(|stored| sql::digest(&stored.body));
                    change.parts.insert(sql::digest(&part.source), (body, part.encode_to_vec()));
                }
            }
            Change::CloseJoin { trigger, key } => {
                let closed = JoinChange { closed: true, ..Default::default() };
                self.joins.insert(sql::id(trigger, key), closed);
            }
            Change::Forget { trigger } => {
                let [first, last] = sql::id_range(trigger);
                self.marks.retain(|id, _| !(&first..=&last).contains(&id));
                self.joins.retain(|id, _| !(&first..=&last).contains(&id));
                self.forgotten.push(trigger.clone());
            }
        }
    }

    pub fn into_columns(self) -> Columns {
        let mut columns = Columns { forgotten: self.forgotten, ..Default::default() };
        for ((kind, name), value) in self.definitions {
            columns.definitions.push((kind, name, value.map(Into::into)));
        }
        for (id, entry) in self.marks {
            match entry {
                Some((completed, expires)) => columns.marks.extend([(id, completed, expires)]),
                None => columns.unmarked.push(id),
            }
        }
        for (id, JoinChange { closed, row, parts }) in self.joins {
            columns.closed.extend(closed.then(|| id.clone()));
            for (source, (body, value)) in parts {
                columns.parts.extend([(id.clone(), source, body, value)]);
            }
            if let Some((trigger, key, expires, value)) = row {
                columns.joins.extend([(id, trigger, key, expires, value)]);
            }
        }
        columns
    }
}

impl Columns {
    pub fn add_steps<'a>(&'a self, steps: &mut Vec<Step<'a>>) {
        let Self { unmarked, marks, closed, joins, parts, .. } = self;
        let all: [(usize, Step); 5] = [
            (unmarked.len(), (UNMARK, vec![unmarked])),
            (marks.0.len(), (MARK, vec![&marks.0, &marks.1, &marks.2])),
            (closed.len(), (CLOSE, vec![closed])),
            (joins.0.len(), (JOIN, vec![&joins.0, &joins.1, &joins.2, &joins.3, &joins.4])),
            (parts.0.len(), (PART, vec![&parts.0, &parts.1, &parts.2, &parts.3])),
        ];
        steps.extend(all.into_iter().filter(|(rows, _)| *rows > 0).map(|(_, step)| step));
        for (kind, name, value) in &self.definitions {
            steps.push((DEFINE, vec![kind, name, value, &None::<i64>]));
        }
    }
}
