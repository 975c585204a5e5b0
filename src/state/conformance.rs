//! What every [`State`] must do. Each check takes an empty store.

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::{Change, Kind, Mark, OpenJoin, Part, State};
use crate::message::{Manifest, Message};

/// A time that the clock has not reached, so that nothing is swept meanwhile.
pub const LATER: i64 = 1 << 50;

/// Makes a test of each check. `$open` gives a guard for the store's surroundings, and the store.
macro_rules! conformance_tests {
    (#[$attribute:meta] $open:expr) => {
        $crate::state::conformance::conformance_tests!(#[$attribute] $open;
            definitions_are_listed_by_kind_and_name,
            the_last_mark_counts_until_it_expires,
            commits_apply_in_order_without_being_awaited,
            a_join_keeps_its_parts_until_it_is_closed,
            joins_are_listed_by_key_and_by_expiry,
            a_body_is_needed_while_any_part_has_its_manifest,
            forgetting_a_trigger_leaves_the_others,
            any_text_is_a_key,
            closing_finishes_commits_and_refuses_more
        );
    };
    (#[$attribute:meta] $open:expr; $($check:ident),*) => {$(
        #[tokio::test]
        #[$attribute]
        async fn $check() {
            let (_guard, state) = $open;
            $crate::state::conformance::$check(&state).await;
        }
    )*};
    ($open:expr) => {
        $crate::state::conformance::conformance_tests!(#[cfg(test)] $open);
    };
}
pub(super) use conformance_tests;

pub fn define(kind: Kind, name: &str, value: Option<&str>) -> Change {
    Change::Define { kind, name: name.into(), value: value.map(|value| value.to_owned().into()) }
}

pub fn mark(trigger: &str, key: &str, mark: Option<Mark>, expires: i64) -> Change {
    Change::Mark { trigger: trigger.into(), key: key.into(), mark, expires }
}

pub fn join(trigger: &str, key: &str, expires: Option<i64>, part: Option<Part>) -> Change {
    let (join, part) = (open_join(expires), part.map(Box::new));
    Change::Join { trigger: trigger.into(), key: key.into(), join, part }
}

pub fn close(trigger: &str, key: &str) -> Change {
    Change::CloseJoin { trigger: trigger.into(), key: key.into() }
}

/// A part whose body is inline, or with `stored` is in a body store under that id.
pub fn part(source: &str, body: &str, stored: bool) -> Part {
    let mut message = Message { body: body.to_owned().into(), ..Message::default() };
    if stored {
        Manifest { body: body.into(), ..Manifest::default() }.attach(&mut message);
    }
    Part { source: source.into(), destination: "orders".into(), message, delivery_count: 1 }
}

fn open_join(expires: Option<i64>) -> OpenJoin {
    OpenJoin { opened: 1, expires, sources: vec!["a".into()], weight: 9, ..Default::default() }
}

pub async fn mark_of(state: &dyn State, trigger: &str, key: &str, now: i64) -> Option<Mark> {
    state.marks(trigger, vec![key.into()], now).await.unwrap().remove(0)
}

async fn join_of(state: &dyn State, trigger: &str, key: &str) -> (Option<OpenJoin>, Vec<Part>) {
    let join = state.joins(trigger, vec![key.into()]).await.unwrap().remove(0);
    let mut parts = state.parts(trigger, vec![key.into()]).await.unwrap().remove(0);
    parts.sort_by(|a, b| a.source.cmp(&b.source));
    (join, parts)
}

async fn commit_each(state: &dyn State, changes: impl IntoIterator<Item = Change>) {
    for change in changes {
        state.commit(&[change]).await.unwrap();
    }
}

pub async fn definitions_are_listed_by_kind_and_name(state: &dyn State) {
    let triggers =
        [("b", Some("1")), ("c", Some("2")), ("a", Some("")), ("b", Some("3")), ("c", None)];
    commit_each(state, triggers.map(|(name, value)| define(Kind::Trigger, name, value))).await;
    commit_each(state, [define(Kind::Consumer, "b", Some("4"))]).await;
    let expected = [("a".to_owned(), Bytes::new()), ("b".to_owned(), "3".into())];
    assert_eq!(state.definitions(Kind::Trigger).await.unwrap(), expected);
    assert_eq!(state.definitions(Kind::Setting).await.unwrap(), []);
}

pub async fn the_last_mark_counts_until_it_expires(state: &dyn State) {
    commit_each(state, [mark("t", "k", Some(Mark::Started), LATER + 9)]).await;
    assert_eq!(mark_of(state, "t", "k", LATER).await, Some(Mark::Started));
    assert_eq!(mark_of(state, "u", "k", LATER).await, None);
    commit_each(state, [mark("t", "k", Some(Mark::Completed), LATER)]).await;
    assert_eq!(mark_of(state, "t", "k", LATER - 1).await, Some(Mark::Completed));
    assert_eq!(mark_of(state, "t", "k", LATER).await, None);
    commit_each(state, [mark("t", "k", None, LATER)]).await;
    assert_eq!(mark_of(state, "t", "k", 0).await, None);
}

pub async fn commits_apply_in_order_without_being_awaited(state: &dyn State) {
    let write = |n: u32| state.commit(&[define(Kind::Setting, "n", Some(&n.to_string()))]);
    drop(state.commit(&[mark("t", "k", Some(Mark::Started), LATER)]));
    let confirmations: Vec<_> = (0..100).map(write).collect();
    try_join_all(confirmations.into_iter().rev()).await.unwrap();
    assert_eq!(state.definitions(Kind::Setting).await.unwrap()[0].1, "99");
    assert_eq!(mark_of(state, "t", "k", 0).await, Some(Mark::Started));
}

pub async fn a_join_keeps_its_parts_until_it_is_closed(state: &dyn State) {
    let parts = [part("a", "one", false), part("b", "two", false)];
    commit_each(state, parts.clone().map(|part| join("t", "k", None, Some(part)))).await;
    commit_each(state, [join("t", "k", Some(5), None)]).await;
    assert_eq!(join_of(state, "t", "k").await, (Some(open_join(Some(5))), parts.into()));
    commit_each(state, [close("t", "k")]).await;
    assert_eq!(join_of(state, "t", "k").await, (None, vec![]));
    commit_each(state, [join("t", "k", None, None)]).await;
    assert_eq!(join_of(state, "t", "k").await, (Some(open_join(None)), vec![]));
}

pub async fn joins_are_listed_by_key_and_by_expiry(state: &dyn State) {
    let joins = [("d", Some(1)), ("c", Some(10)), ("a", Some(20)), ("b", None), ("d", Some(30))];
    commit_each(state, joins.map(|(key, expires)| join("t", key, expires, None))).await;
    let page = [("b".to_owned(), open_join(None)), ("c".to_owned(), open_join(Some(10)))];
    assert_eq!(state.list_joins("t", "a", 2).await.unwrap(), page);
    assert_eq!(state.expired_joins("t", 20, 9).await.unwrap(), ["c", "a"]);
    assert_eq!(state.expired_joins("t", i64::MAX, 1).await.unwrap(), ["c"]);
    assert_eq!(state.count_joins("t").await.unwrap(), 4);
    commit_each(state, [close("t", "a"), close("t", "never open")]).await;
    assert_eq!(state.count_joins("t").await.unwrap(), 3);
    assert_eq!(state.count_joins("other").await.unwrap(), 0);
}

pub async fn a_body_is_needed_while_any_part_has_its_manifest(state: &dyn State) {
    commit_each(state, ["t", "u"].map(|t| join(t, "k", None, Some(part("a", "big", true))))).await;
    assert!(!state.needs_body("bi").await.unwrap());
    commit_each(state, [close("t", "k")]).await;
    assert!(state.needs_body("big").await.unwrap());
    commit_each(state, [close("u", "k")]).await;
    assert!(!state.needs_body("big").await.unwrap());
}

pub async fn forgetting_a_trigger_leaves_the_others(state: &dyn State) {
    for trigger in ["t", "t2"] {
        let join = join(trigger, "k", Some(1), Some(part("a", trigger, true)));
        commit_each(state, [mark(trigger, "k", Some(Mark::Completed), LATER), join]).await;
    }
    commit_each(state, [Change::Forget { trigger: "t".into() }]).await;
    for (trigger, kept) in [("t", false), ("t2", true)] {
        assert_eq!(mark_of(state, trigger, "k", 0).await.is_some(), kept);
        assert_eq!(join_of(state, trigger, "k").await.0.is_some(), kept);
        assert_eq!(state.expired_joins(trigger, 1, 9).await.unwrap().len(), usize::from(kept));
        assert_eq!(state.needs_body(trigger).await.unwrap(), kept);
    }
}

pub async fn any_text_is_a_key(state: &dyn State) {
    let long = "k".repeat((64 << 10) - 1);
    let keys = ["", "\0", "a\0b", "../é'%", &format!("{long}1"), &format!("{long}2")];
    for key in keys {
        assert_eq!(mark_of(state, "t", key, 0).await, None);
        let join = join("t", key, Some(1), Some(part("a", key, false)));
        commit_each(state, [mark("t", key, Some(Mark::Started), LATER), join]).await;
    }
    for key in keys {
        assert_eq!(mark_of(state, "t", key, 0).await, Some(Mark::Started));
        assert_eq!(join_of(state, "t", key).await.1, [part("a", key, false)]);
    }
}

pub async fn closing_finishes_commits_and_refuses_more(state: &dyn State) {
    let under_way = state.commit(&[close("t", "k")]);
    state.close().await;
    under_way.await.unwrap();
    assert!(state.commit(&[close("t", "k")]).await.is_err());
    state.close().await;
}
