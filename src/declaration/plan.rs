//! What must change for a server to have the wanted definitions. Planning does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use super::{Definition, Kind, check_undeclared};
use crate::{
    connection::or_default,
    error::{Reason, Result, quote},
    message::Destination,
    proto::{AckMode, Consumer},
};

/// On whose behalf definitions are changed.
#[derive(Clone, Copy)]
pub enum Owner {
    /// A client of the API. It leaves alone what a configuration file declares.
    Client,
    /// The configuration file. It takes over a client's definition only if that is the same.
    File,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Keep,
    Create,
    Update,
    /// A consumer's source cannot change, so it is deleted and created again.
    Replace,
    Delete,
}

impl Action {
    pub fn verb(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug)]
pub struct Step {
    pub action: Action,
    /// As it is to be, with the etag that it has now. For a deletion, as it is.
    pub subject: Definition,
    pub old: Option<Definition>,
}

/// Where steps are carried out. With `dry`, a change is only checked.
pub trait Registry: Sync {
    type Error;

    fn create(
        &self,
        new: Definition,
        dry: bool,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    fn update(
        &self,
        new: Definition,
        dry: bool,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// `for_good` unless it is about to be created again.
    fn delete(
        &self,
        old: Definition,
        for_good: bool,
        dry: bool,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    fn is_name_taken(error: &Self::Error) -> bool;
}

/// One step for each wanted definition, and then a deletion for each other that is `pruned`.
pub fn plan(
    wanted: &[Definition],
    live: &[Definition],
    owner: Owner,
    pruned: impl Fn(&Definition) -> bool,
) -> Result<Vec<Step>> {
    check_together(wanted)?;
    let mut live: BTreeMap<_, _> = live.iter().map(|old| (key(old), old)).collect();
    let mut steps = Vec::new();
    for new in wanted {
        let old = live.remove(&key(new));
        let action = old.map_or(Ok(Action::Create), |old| action(old, new, owner));
        let action = action.map_err(|error| new.blame(&error))?;
        let mut subject = new.clone();
        old.map_or("", Definition::etag).clone_into(subject.etag_mut());
        steps.push(Step { action, subject, old: old.cloned() });
    }
    let is_own = |old: &Definition| old.declared_in().is_empty() == matches!(owner, Owner::Client);
    let unwanted = live.into_values().filter(|old| is_own(old) && pruned(old)).cloned();
    steps.extend(unwanted.map(|old| Step {
        action: Action::Delete,
        subject: old.clone(),
        old: Some(old),
    }));
    Ok(steps)
}

/// Finds what is wrong among definitions that are each valid alone.
pub fn check_together(wanted: &[Definition]) -> Result<()> {
    let (mut names, mut subscriptions) = (BTreeMap::new(), BTreeMap::new());
    for definition in wanted {
        if let Some(first) = names.insert(key(definition), definition) {
            let files = BTreeSet::from([first.declared_in(), definition.declared_in()]);
            let files = Vec::from_iter(files).join(" and ");
            let message = format!("the {definition} is defined twice, in {files}; remove one");
            return Err(Reason::InvalidArgument.because(message));
        }
        for [topic, name, selector] in named_subscriptions(definition) {
            let place = (or_default(definition.connection()), topic, name);
            let (other, its_selector) =
                *subscriptions.entry(place).or_insert((definition, selector));
            if its_selector.trim() != selector.trim() {
                return Err(Reason::InvalidArgument.because(format!(
                    "the {other} and the {definition} share the durable subscription {}; give \
                     them the same selector, or another subscription name",
                    quote(name)
                )));
            }
        }
    }
    Ok(())
}

fn key(definition: &Definition) -> (Kind, &str) {
    (definition.kind(), definition.name())
}

fn named_subscriptions(definition: &Definition) -> Vec<[&str; 3]> {
    let mut all: Vec<[&str; 3]> = match definition {
        Definition::Consumer(c) => vec![[&c.destination, &c.durable_subscription, &c.selector]],
        Definition::Trigger(trigger) => {
            let sources = trigger.sources.iter();
            sources.map(|s| [&*s.destination, &s.durable_subscription, &s.selector]).collect()
        }
    };
    all.retain(|[_, name, _]| !name.is_empty());
    all
}

fn action(old: &Definition, new: &Definition, owner: Owner) -> Result<Action> {
    let text = |d: &Definition| d.yaml().map_err(|cause| Reason::Internal.because(cause));
    let (same, is_declared) = (text(old)? == text(new)?, !old.declared_in().is_empty());
    match owner {
        Owner::File if !is_declared && same => return Ok(Action::Update),
        Owner::File if !is_declared => {
            return Err(Reason::AlreadyExists.because(
                "another of this name was made through the API; delete it, or first declare it as \
                 `triggerd export` prints it",
            ));
        }
        _ if same => return Ok(Action::Keep),
        Owner::Client => check_undeclared(old.declared_in())?,
        Owner::File => {}
    }
    Ok(match (old, new) {
        (Definition::Consumer(old), Definition::Consumer(new)) if source(old) != source(new) => {
            Action::Replace
        }
        _ => Action::Update,
    })
}

/// What an update of a consumer cannot change.
fn source(consumer: &Consumer) -> impl PartialEq {
    (
        or_default(&consumer.connection),
        consumer.destination.parse::<Destination>().ok(),
        (&consumer.selector, &consumer.durable_subscription),
        Some(consumer.ack_mode())
            .filter(|mode| ![AckMode::Unspecified, AckMode::Client].contains(mode)),
    )
}

impl Step {
    /// Refuses to replace a consumer that holds the only copy of some messages. A trigger's
    /// update is checked by the server.
    pub fn check_nothing_is_lost(&self) -> Result<()> {
        let (Action::Replace, Some(Definition::Consumer(old))) = (self.action, &self.old) else {
            return Ok(());
        };
        let held = old.status.as_ref().map_or(0, |status| status.waiting + status.in_flight);
        let on_topic = old.destination.parse::<Destination>().is_ok_and(|from| from.is_topic());
        if held == 0 || !on_topic || !old.durable_subscription.is_empty() {
            return Ok(());
        }
        Err(Reason::BacklogWouldBeLost.because(format!(
            "this would discard {held} messages from {}; let its clients finish them, or set force",
            old.destination
        )))
    }

    pub async fn carry_out<R: Registry>(&self, registry: &R, dry: bool) -> Result<(), R::Error> {
        let subject = self.subject.clone();
        match (self.action, self.old.clone()) {
            (Action::Keep, _) => Ok(()),
            (Action::Update, _) => registry.update(subject, dry).await,
            (Action::Delete, _) => registry.delete(subject, true, dry).await,
            (Action::Replace, Some(old)) => {
                registry.delete(old, false, dry).await?;
                match registry.create(subject, dry).await {
                    // The name is checked after the settings.
                    Err(error) if dry && R::is_name_taken(&error) => Ok(()),
                    created => created,
                }
            }
            (Action::Create | Action::Replace, _) => registry.create(subject, dry).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Action::*, *};
    use crate::declaration::read_documents;

    fn read(text: &str, file: &str) -> Vec<Definition> {
        let mut all = read_documents(text.as_bytes()).unwrap().unwrap();
        all.iter_mut().for_each(|definition| definition.declare_in(file));
        all
    }

    fn actions(wanted: &str, live: &[Definition], owner: Owner) -> Result<Vec<Action>, Reason> {
        let steps = plan(&read(wanted, "new.yaml"), live, owner, |_| true);
        Ok(steps.map_err(|error| error.reason())?.iter().map(|step| step.action).collect())
    }

    #[test]
    fn a_consumer_is_replaced_only_if_its_source_changes() {
        let live = read("{name: c, destination: q}", "");
        for (wanted, action) in [
            ("{name: c, destination: q, prefetch: {}}", Keep),
            ("{name: c, destination: 'queue://q', connection: default, ack_mode: client}", Update),
            ("{name: c, destination: q, lease: 1s}", Update),
            ("{name: c, destination: q, selector: a = 1}", Replace),
            ("{name: c, destination: q, ack_mode: auto}", Replace),
        ] {
            assert_eq!(actions(wanted, &live, Owner::Client), Ok(vec![action]), "{wanted}");
        }
    }

    #[test]
    fn each_owner_changes_and_prunes_only_its_own() {
        let live =
            [read("triggers: {made: {}}", ""), read("triggers: {declared: {}}", "f")].concat();
        for (wanted, by_client, by_file) in [
            ("made: {}", Ok(vec![Keep]), Ok(vec![Update, Delete])),
            ("made: {batch_size: 2}", Ok(vec![Update]), Err(Reason::AlreadyExists)),
            ("declared: {}", Ok(vec![Keep, Delete]), Ok(vec![Keep])),
            ("declared: {batch_size: 2}", Err(Reason::Declared), Ok(vec![Update])),
        ] {
            let wanted = format!("triggers: {{{wanted}}}");
            assert_eq!(actions(&wanted, &live, Owner::Client), by_client, "{wanted}");
            assert_eq!(actions(&wanted, &live, Owner::File), by_file, "{wanted}");
        }
    }

    #[test]
    fn definitions_that_contradict_each_other_are_refused() {
        let shared = "destination: 'topic://t', durable_subscription: d";
        for wanted in [
            "name: a\n---\nname: a".to_owned(),
            format!(
                "[{{name: a, {shared}}}, {{name: b, sources: [{{{shared}, selector: n = 1}}]}}]"
            ),
        ] {
            assert_eq!(actions(&wanted, &[], Owner::Client), Err(Reason::InvalidArgument));
        }
    }
}
