//! What readers see: the layers over a snapshot of redb.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    ops::Bound,
    sync::Arc,
};

use bytes::Bytes;
use prost::Message as _;

use super::{
    database::Snapshot,
    disk::{Stored, damaged, decode},
    join_keys::KeyFilter,
    joins::{self, Row, StoredJoins, StoredPart},
    layer::{Definitions, Edits, JoinEdit, Layer, NewPart},
    operation::kind_code,
    runs::{self, Digest},
};
use crate::{
    error::{Error, Result},
    state::{Kind, Mark, OpenJoin, Part},
};

pub struct View {
    pub active: Layer,
    pub frozen: Option<Arc<Layer>>,
    /// An error while redb is closed.
    pub snapshot: Result<Arc<Snapshot>>,
    /// A copy of those in redb, which stays readable while redb is not.
    pub definitions: Definitions<Bytes>,
    /// Holds the key of every join in redb.
    pub join_keys: KeyFilter,
    /// Why the keeper's last step failed.
    pub stalled: Option<Error>,
}

impl View {
    /// Shows a newer snapshot. If that holds the frozen layer, the layer is returned.
    pub fn advance(&mut self, snapshot: Snapshot) -> Option<Arc<Layer>> {
        let flushed = self.frozen.take_if(|layer| layer.generation <= snapshot.catalog.flushed);
        self.snapshot = Ok(Arc::new(snapshot));
        flushed.iter().for_each(|layer| self.join_keys.add_layer(layer));
        for (key, value) in flushed.iter().flat_map(|layer| &layer.definitions) {
            match value {
                Some(value) => self.definitions.insert(key.clone(), value.clone()),
                None => self.definitions.remove(key),
            };
        }
        flushed
    }

    /// Changes the active layer.
    pub fn apply(&mut self, operations: &[u8]) -> Stored<()> {
        self.active.apply(operations, |trigger, key| {
            let frozen = self.frozen.as_ref().and_then(|layer| layer.triggers.get(trigger));
            frozen.is_some_and(|edits| edits.joins.contains_key(key))
                || self.join_keys.may_hold(trigger, key)
        })
    }

    /// Newest first.
    fn layers(&self) -> impl DoubleEndedIterator<Item = &Layer> {
        iter::once(&self.active).chain(self.frozen.as_deref())
    }

    /// The trigger's edits that count, newest first, and whether what redb has of it does.
    fn edits(&self, trigger: &str) -> (Vec<&Edits>, bool) {
        let mut found = Vec::new();
        for edits in self.layers().filter_map(|layer| layer.triggers.get(trigger)) {
            found.push(edits);
            if edits.forgotten {
                return (found, false);
            }
        }
        (found, true)
    }

    pub fn definitions(&self, kind: Kind) -> Vec<(String, Bytes)> {
        let stored = self.definitions.iter().map(|(key, value)| (key, Some(value)));
        let edited = self.layers().rev().flat_map(|layer| &layer.definitions);
        let mut newest = BTreeMap::new();
        for ((code, name), value) in stored.chain(edited.map(|(key, value)| (key, value.as_ref())))
        {
            if *code == kind_code(kind) {
                newest.insert(name, value);
            }
        }
        newest
            .into_iter()
            .filter_map(|(name, value)| Some((name.clone(), value?.clone())))
            .collect()
    }

    pub fn marks(
        &self,
        snapshot: &Snapshot,
        trigger: &str,
        digests: &[Digest],
        now: i64,
    ) -> Stored<Vec<Option<Mark>>> {
        let (edits, stored_counts) = self.edits(trigger);
        let edited = |digest| edits.iter().find_map(|edits| edits.marks.get(digest).copied());
        let mut stamps: Vec<_> = digests.iter().map(edited).collect();
        if stored_counts {
            runs::look_up(snapshot, trigger, digests, &mut stamps)?;
        }
        Ok(stamps.into_iter().map(|stamp| stamp?.mark(now)).collect())
    }

    pub fn joins<'a>(&'a self, snapshot: &Snapshot, trigger: &'a str) -> Stored<Joins<'a>> {
        let (edits, stored_counts) = self.edits(trigger);
        let stored =
            if stored_counts { StoredJoins::open(&snapshot.transaction, trigger)? } else { None };
        Ok(Joins { trigger, edits, stored_keys: &self.join_keys, stored })
    }

    /// As [`joins`](Self::joins), as if redb had none.
    pub fn joins_in_layers<'a>(&'a self, trigger: &'a str) -> Joins<'a> {
        Joins { trigger, edits: self.edits(trigger).0, stored_keys: &self.join_keys, stored: None }
    }

    pub fn needs_body(&self, snapshot: &Snapshot, body: &str) -> Stored<bool> {
        let stored = joins::holders(&snapshot.transaction, body)?;
        let edited = self.layers().filter_map(|layer| layer.bodies.get(body)).flatten();
        for (trigger, key) in stored.iter().chain(edited) {
            let (old, new) = self.joins(snapshot, trigger)?.locate_parts(key)?;
            if old.iter().any(|part| part.body == body)
                || new.iter().any(|part| &*part.body == body)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// One trigger's joins.
pub struct Joins<'a> {
    trigger: &'a str,
    /// Newest first.
    edits: Vec<&'a Edits>,
    stored_keys: &'a KeyFilter,
    stored: Option<StoredJoins>,
}

impl<'a> Joins<'a> {
    fn edits_of(&self, key: &str) -> impl DoubleEndedIterator<Item = &'a JoinEdit> {
        self.edits.iter().filter_map(move |edits| edits.joins.get(key))
    }

    fn is_edited(&self, key: &str) -> bool {
        self.edits_of(key).next().is_some()
    }

    /// Whether redb is known to have nothing of it that counts.
    pub fn is_in_layers(&self, key: &str) -> bool {
        !self.stored_keys.may_hold(self.trigger, key) || self.edits_of(key).any(|edit| edit.closed)
    }

    fn stored_row(&self, key: &str) -> Stored<Option<Row>> {
        let stored = self.stored.as_ref().filter(|_| !self.is_in_layers(key));
        stored.map_or(Ok(None), |stored| stored.row(key))
    }

    /// The joins that are open by the word of a layer, and are `wanted`.
    fn edited(
        &self,
        wanted: impl Fn(&str, &JoinEdit) -> bool + Copy,
    ) -> impl Iterator<Item = (&'a str, &'a JoinEdit)> {
        self.edits.iter().enumerate().flat_map(move |(depth, edits)| {
            let newer = &self.edits[..depth];
            edits.joins.iter().map(|(key, edit)| (&**key, edit)).filter(move |(key, edit)| {
                edit.join.is_some()
                    && wanted(key, edit)
                    && !newer.iter().any(|edits| edits.joins.contains_key(*key))
            })
        })
    }

    pub fn get(&self, key: &str) -> Stored<Option<OpenJoin>> {
        match self.edits_of(key).next() {
            Some(edit) => edit.join.as_deref().map(decode).transpose(),
            None => self.stored_row(key)?.map(|row| decode(&row.join)).transpose(),
        }
    }

    /// A join's parts in redb, and those in the layers.
    fn locate_parts(&self, key: &str) -> Stored<(Vec<StoredPart>, Vec<&'a NewPart>)> {
        let row = self.stored_row(key)?;
        let (mut old, mut new) = (row.unwrap_or_default().parts, Vec::<&NewPart>::new());
        for edit in self.edits_of(key).rev() {
            old.retain(|part| !edit.hides(&part.source));
            new.retain(|part| !edit.hides(&part.source));
            new.extend(&edit.parts);
        }
        Ok((old, new))
    }

    pub fn parts(&self, key: &str) -> Stored<Vec<Part>> {
        let (old, new) = self.locate_parts(key)?;
        let old = self.stored.iter().flat_map(|stored| old.iter().map(|part| stored.part(part.id)));
        let new = new.iter().map(|part| Part::decode(part.encoded.clone()).map_err(damaged));
        old.chain(new).collect()
    }

    pub fn list(&self, after: &str, limit: usize) -> Stored<Vec<(String, OpenJoin)>> {
        let mut unedited = Vec::new();
        if let Some(stored) = &self.stored {
            let keys = stored.keys(Bound::Excluded(after))?;
            let keys = keys.filter(|key| !key.as_ref().is_ok_and(|key| self.is_edited(key)));
            unedited = keys.take(limit).collect::<Stored<_>>()?;
        }
        let edited = self.edited(|key, _| key > after).map(|(key, _)| key);
        let mut joins = Vec::new();
        for key in least(unedited.iter().map(|key| &**key).chain(edited), limit) {
            joins.extend(self.get(key)?.map(|join| (key.to_owned(), join)));
        }
        Ok(joins)
    }

    /// It looks up the layers' keys, and so costs the same however many are stored.
    pub fn count(&self) -> Stored<u64> {
        let mut count = self.edited(|_, _| true).count() as u64;
        if let Some(stored) = &self.stored {
            let keys: BTreeSet<_> =
                self.edits.iter().flat_map(|edits| edits.joins.keys()).collect();
            count += stored.count_without(keys.into_iter().map(|key| &**key))?;
        }
        Ok(count)
    }

    pub fn expired(&self, now: i64, limit: usize) -> Stored<Vec<String>> {
        let mut unedited = Vec::new();
        if let Some(stored) = &self.stored {
            for row in stored.expiries()? {
                let (expires, key) = row?;
                if expires > now || unedited.len() == limit {
                    break;
                }
                if !self.is_edited(&key) {
                    unedited.push((Some(expires), key));
                }
            }
        }
        let edited = self.edited(|_, edit| edit.expires.is_some_and(|expires| expires <= now));
        let edited = edited.map(|(key, edit)| (edit.expires, key));
        let all = unedited.iter().map(|(expires, key)| (*expires, &**key)).chain(edited);
        Ok(least(all, limit).into_iter().map(|(_, key)| key.to_owned()).collect())
    }
}

/// The `limit` least items, in order.
fn least<T: Ord>(items: impl Iterator<Item = T>, limit: usize) -> Vec<T> {
    let mut items: Vec<T> = items.collect();
    if limit < items.len() {
        items.select_nth_unstable(limit);
        items.truncate(limit);
    }
    items.sort_unstable();
    items
}
