//! Which changes to shared definitions a replica may make for its file, while others may have
//! another file. No I/O.

use std::collections::BTreeSet;

use crate::declaration::{Action, Definition, Kind};

/// What a replica has learnt since it read its file.
#[derive(Default)]
pub struct Accord {
    /// The declared definitions at the first look. Later ones are of a file that may be newer.
    found: Option<BTreeSet<(Kind, String)>>,
    /// All that the file declares has existed, so what is missing now was deleted for another file.
    pub has_created_all: bool,
    is_unanimous: bool,
}

/// Why a change is not made.
#[derive(Debug, PartialEq)]
pub enum Hold {
    Disagreement,
    AddedSince,
}

impl Accord {
    /// `own` and `others` are digests: empty for a replica that takes no part, and `None` for one
    /// that has not told yet.
    pub fn handle_look(&mut self, live: &[Definition], own: &str, others: &[Option<String>]) {
        let declared = live.iter().filter(|definition| !definition.declared_in().is_empty());
        self.found.get_or_insert_with(|| declared.map(key).collect());
        self.is_unanimous = others
            .iter()
            .all(|other| other.as_deref().is_some_and(|it| it.is_empty() || it == own));
    }

    pub fn hold(&self, action: Action, subject: &Definition) -> Option<Hold> {
        let was_found = || self.found.as_ref().is_some_and(|found| found.contains(&key(subject)));
        match action {
            Action::Create if !self.has_created_all => None,
            _ if !self.is_unanimous => Some(Hold::Disagreement),
            Action::Delete if !was_found() => Some(Hold::AddedSince),
            _ => None,
        }
    }
}

impl Hold {
    pub fn describe(&self, action: Action, subject: &Definition) -> String {
        match self {
            Self::Disagreement => format!("{} {subject}", action.verb()),
            Self::AddedSince => {
                format!("delete {subject} (another file added it; reload to do so)")
            }
        }
    }
}

fn key(definition: &Definition) -> (Kind, String) {
    (definition.kind(), definition.name().to_owned())
}

#[cfg(test)]
mod tests {
    use super::{Action::*, Hold::*, *};
    use crate::proto::Trigger;

    fn declared(name: &str) -> Definition {
        Definition::Trigger(Trigger {
            name: name.into(),
            declared_in: "f".into(),
            ..Trigger::default()
        })
    }

    #[test]
    fn only_a_first_creation_goes_ahead_while_another_replica_may_differ() {
        let (live, mut accord) = ([declared("a")], Accord::default());
        for (other, hold) in [
            (Some("new"), Some(Disagreement)),
            (None, Some(Disagreement)),
            (Some(""), None),
            (Some("old"), None),
        ] {
            accord.handle_look(&live, "old", &[Some("old".into()), other.map(Into::into)]);
            accord.has_created_all = false;
            assert_eq!(accord.hold(Create, &declared("b")), None);
            accord.has_created_all = true;
            for action in [Create, Update, Replace, Delete] {
                assert_eq!(accord.hold(action, &live[0]), hold, "{action:?} beside {other:?}");
            }
        }
    }

    #[test]
    fn what_came_after_the_file_was_read_is_never_deleted_for_it() {
        let mut accord = Accord::default();
        accord.handle_look(&[], "old", &[]);
        accord.handle_look(&[declared("a")], "old", &[]);
        assert_eq!(accord.hold(Delete, &declared("a")), Some(AddedSince));
    }
}
