//! A store in plain maps, and random changes on which a real one must agree with it.

use std::collections::BTreeMap;

use bytes::Bytes;
use proptest::{option, prelude::*, sample::select};

use super::{
    Change, Kind, Mark, OpenJoin, Part, State,
    conformance::{LATER, close, define, join, mark, part},
};
use crate::message::Manifest;

const TRIGGERS: &[&str] = &["t", "t2"];
const KINDS: &[Kind] = &[Kind::Consumer, Kind::Trigger, Kind::Setting];
const NAMES: &[&str] = &["a", "b", "c"];
const MARK_KEYS: u32 = 900;
const JOIN_KEYS: u32 = 8;

/// Some changes that belong together.
pub fn changes() -> impl Strategy<Value = Vec<Change>> {
    let (trigger, name) = (|| select(TRIGGERS), || select(NAMES));
    let key = || (0..JOIN_KEYS).prop_map(|key| key.to_string());
    let progress = option::weighted(0.8, select(&[Mark::Started, Mark::Completed][..]));
    let marks =
        (trigger(), 0..MARK_KEYS, 1..400_usize, progress, select(&[1, LATER, LATER + 1][..]))
            .prop_map(|(trigger, first, count, progress, expires)| {
                let keys = (first..MARK_KEYS).take(count);
                keys.map(|key| mark(trigger, &key.to_string(), progress, expires)).collect()
            });
    let parts = (name(), name(), any::<bool>()).prop_map(|(s, body, stored)| part(s, body, stored));
    let single = prop_oneof![
        3 => (select(KINDS), name(), option::of(name())).prop_map(|(k, n, v)| define(k, n, v)),
        20 => (trigger(), key(), option::of(0..4_i64), option::weighted(0.7, parts))
            .prop_map(|(trigger, key, expires, part)| join(trigger, &key, expires, part)),
        10 => (trigger(), key()).prop_map(|(trigger, key)| close(trigger, &key)),
        1 => trigger().prop_map(|trigger| Change::Forget { trigger: trigger.into() }),
    ];
    prop_oneof![marks, prop::collection::vec(single, 0..5)]
}

#[derive(Default)]
pub struct Model {
    definitions: BTreeMap<(Kind, String), Bytes>,
    triggers: BTreeMap<String, Trigger>,
}

#[derive(Default)]
struct Trigger {
    marks: BTreeMap<String, (Option<Mark>, i64)>,
    joins: BTreeMap<String, (OpenJoin, BTreeMap<String, Part>)>,
}

impl Model {
    fn trigger(&mut self, name: &str) -> &mut Trigger {
        self.triggers.entry(name.into()).or_default()
    }

    pub fn apply(&mut self, changes: Vec<Change>) {
        for change in changes {
            match change {
                Change::Define { kind, name, value } => {
                    self.definitions.remove(&(kind, name.clone()));
                    self.definitions.extend(value.map(|value| ((kind, name), value)));
                }
                Change::Mark { trigger, key, mark, expires } => {
                    self.trigger(&trigger).marks.insert(key, (mark, expires));
                }
                Change::Join { trigger, key, join, part } => {
                    let entry = self.trigger(&trigger).joins.entry(key).or_default();
                    entry.0 = join;
                    entry.1.extend(part.map(|part| (part.source.clone(), *part)));
                }
                Change::CloseJoin { trigger, key } => {
                    drop(self.trigger(&trigger).joins.remove(&key))
                }
                Change::Forget { trigger } => *self.trigger(&trigger) = Trigger::default(),
            }
        }
    }

    /// Asserts that every read of `state` gives what the model holds.
    pub async fn check(&mut self, state: &dyn State) {
        for &kind in KINDS {
            let of_kind = self.definitions.iter().filter(|(key, _)| key.0 == kind);
            let expected: Vec<_> =
                of_kind.map(|(key, value)| (key.1.clone(), value.clone())).collect();
            assert_eq!(state.definitions(kind).await.unwrap(), expected);
        }
        for name in TRIGGERS {
            self.trigger(name).check(name, state).await;
        }
        for &body in NAMES {
            let joins = self.triggers.values().flat_map(|trigger| trigger.joins.values());
            let parts = joins.flat_map(|(_, parts)| parts.values());
            let needed =
                parts.filter_map(|part| Manifest::of(&part.message)).any(|m| m.body == body);
            assert_eq!(state.needs_body(body).await.unwrap(), needed, "{body}");
        }
    }
}

impl Trigger {
    async fn check(&self, name: &str, state: &dyn State) {
        let keys = |count| (0..count).map(|key: u32| key.to_string()).collect::<Vec<_>>();
        for now in [LATER - 1, LATER] {
            let marks = state.marks(name, keys(MARK_KEYS), now).await.unwrap();
            let live = |key| self.marks.get(key).filter(|entry| entry.1 > now)?.0;
            assert_eq!(marks, keys(MARK_KEYS).iter().map(live).collect::<Vec<_>>());
        }
        let joins = state.joins(name, keys(JOIN_KEYS)).await.unwrap();
        let parts = state.parts(name, keys(JOIN_KEYS)).await.unwrap();
        for (index, key) in keys(JOIN_KEYS).iter().enumerate() {
            let expected = self.joins.get(key);
            assert_eq!(joins[index].as_ref(), expected.map(|entry| &entry.0));
            let mut parts: Vec<_> = parts[index].iter().collect();
            parts.sort_by_key(|part| &part.source);
            assert_eq!(parts, Vec::from_iter(expected.iter().flat_map(|entry| entry.1.values())));
        }
        assert_eq!(state.count_joins(name).await.unwrap(), self.joins.len() as u64);
        let open = self.joins.iter().map(|(key, entry)| (key.clone(), entry.0.clone()));
        let page: Vec<_> = open.clone().filter(|(key, _)| &**key > "1").take(3).collect();
        assert_eq!(state.list_joins(name, "1", 3).await.unwrap(), page);
        let mut expired: Vec<_> =
            open.filter(|(_, join)| matches!(join.expires, Some(..=2))).collect();
        expired.sort_by_key(|(_, join)| join.expires);
        let expired: Vec<_> = expired.into_iter().map(|(key, _)| key).take(3).collect();
        assert_eq!(state.expired_joins(name, 2, 3).await.unwrap(), expired);
    }
}
