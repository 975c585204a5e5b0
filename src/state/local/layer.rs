//! The net effect of one journal, in memory. Changes that undo each other cancel here.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use rustc_hash::FxHashMap;

use super::{
    disk::{Stored, damaged},
    operation::{Decoder, Edit, Operation},
    runs::{Digest, Stamp},
};

/// What an entry costs in memory besides its text, with its share of a half-empty table.
const MARK_WEIGHT: usize = 80;
const ENTRY_WEIGHT: usize = 160;

/// By kind and name.
pub type Definitions<T> = BTreeMap<(u8, String), T>;

#[derive(Default)]
pub struct Layer {
    /// The number of its journal.
    pub generation: u64,
    /// About the memory that it takes.
    pub weight: usize,
    pub definitions: Definitions<Option<Bytes>>,
    pub triggers: HashMap<String, Edits>,
    /// The trigger and key of each join that was given a part with this body.
    pub bodies: HashMap<String, Vec<(String, String)>>,
}

/// What a layer changes of one trigger.
#[derive(Default)]
pub struct Edits {
    /// Nothing below this layer counts.
    pub forgotten: bool,
    pub marks: FxHashMap<Digest, Stamp>,
    pub joins: HashMap<Box<str>, JoinEdit>,
}

#[derive(Default)]
pub struct JoinEdit {
    /// The parts below this layer are gone.
    pub closed: bool,
    /// Encoded; absent if the join is closed now.
    pub join: Option<Box<[u8]>>,
    pub expires: Option<i64>,
    pub parts: Vec<NewPart>,
}

pub struct NewPart {
    pub source: Box<str>,
    pub body: Box<str>,
    pub encoded: Bytes,
}

impl JoinEdit {
    /// Whether it removes or replaces the part that `source` gave below this layer.
    pub fn hides(&self, source: &str) -> bool {
        self.closed || self.parts.iter().any(|part| &*part.source == source)
    }

    fn weight(&self) -> usize {
        let parts = self.parts.iter().map(|part| ENTRY_WEIGHT + part.encoded.len());
        self.join.as_ref().map_or(0, |join| join.len()) + parts.sum::<usize>()
    }
}

impl Layer {
    pub fn new(generation: u64) -> Self {
        Self { generation, ..Self::default() }
    }

    /// `may_be_below` is asked of a join's trigger and key. Closing any other leaves no trace.
    pub fn apply(
        &mut self,
        operations: &[u8],
        may_be_below: impl Fn(&str, &str) -> bool,
    ) -> Stored<()> {
        let mut decoder = Decoder(operations);
        let mut current = None;
        while let Some(operation) = decoder.next()? {
            match operation {
                Operation::Define { kind, name, value } => {
                    self.weight += ENTRY_WEIGHT + name.len() + value.map_or(0, <[u8]>::len);
                    let value = value.map(Bytes::copy_from_slice);
                    self.definitions.insert((kind, name.to_owned()), value);
                }
                Operation::Trigger(name) => {
                    current = Some((name, self.triggers.entry(name.to_owned()).or_default()));
                }
                Operation::Edit(edit) => {
                    let (trigger, edits) =
                        current.as_mut().ok_or_else(|| damaged("an edit names no trigger"))?;
                    if let Edit::Part { key, body, .. } = edit
                        && !body.is_empty()
                    {
                        self.weight += 2 * ENTRY_WEIGHT + trigger.len() + key.len();
                        let holders = self.bodies.entry(body.to_owned()).or_default();
                        holders.push((trigger.to_string(), key.to_owned()));
                    }
                    edits.apply(edit, &mut self.weight, |key| may_be_below(trigger, key));
                }
            }
        }
        Ok(())
    }
}

impl Edits {
    fn apply(&mut self, edit: Edit, weight: &mut usize, may_be_below: impl Fn(&str) -> bool) {
        match edit {
            Edit::Mark(digest, stamp) => {
                if self.marks.insert(digest, stamp).is_none() {
                    *weight += MARK_WEIGHT;
                }
            }
            Edit::Join { key, expires, join } => self.edit_join(key, weight, |edit| {
                edit.join = Some(join.into());
                edit.expires = expires;
            }),
            Edit::Part { key, source, body, part } => self.edit_join(key, weight, |edit| {
                edit.parts.retain(|part| &*part.source != source);
                edit.parts.reserve_exact(1);
                let (source, body) = (source.into(), body.into());
                edit.parts.push(NewPart { source, body, encoded: Bytes::copy_from_slice(part) });
            }),
            Edit::CloseJoin { key } => {
                let old = self.joins.remove(key);
                *weight -= old.as_ref().map_or(0, |old| ENTRY_WEIGHT + key.len() + old.weight());
                if may_be_below(key) {
                    self.edit_join(key, weight, |edit| edit.closed = true);
                }
            }
            Edit::Forget => {
                *weight += ENTRY_WEIGHT;
                *self = Self { forgotten: true, ..Self::default() };
            }
        }
    }

    fn edit_join(&mut self, key: &str, weight: &mut usize, change: impl FnOnce(&mut JoinEdit)) {
        let edit = match self.joins.get_mut(key) {
            Some(edit) => edit,
            None => {
                *weight += ENTRY_WEIGHT + key.len();
                self.joins.entry(key.into()).or_default()
            }
        };
        *weight -= edit.weight();
        change(edit);
        *weight += edit.weight();
    }
}
