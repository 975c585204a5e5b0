//! The triggers and consumers of the configuration file, and making the server match them.

use std::time::Duration;

use futures_util::future::join_all;
use serde::Deserializer;
use tokio::time::timeout;

use super::{
    accord::Accord,
    config::{Config, expand},
};
use crate::{
    access::Caller,
    api::Api,
    body::Key,
    consumer,
    context::Context,
    declaration::{
        Action, Definition, Kind, Listing, Owner, Step, check_together, plan, read_section,
    },
    error::{Error, Reason, Result},
    state::{Revision, Term},
    trigger::{self, service::Services},
};

/// How often changes are planned in a row, when other replicas make them first.
const ROUNDS: usize = 3;
/// How long the start waits for another machine to create subscriptions.
const SUBSCRIBING: Duration = Duration::from_secs(3);

pub type Section = Option<Vec<Definition>>;

pub fn triggers<'de, D: Deserializer<'de>>(section: D) -> Result<Section, D::Error> {
    read_section(section, Kind::Trigger, expand)
}

pub fn consumers<'de, D: Deserializer<'de>>(section: D) -> Result<Section, D::Error> {
    read_section(section, Kind::Consumer, expand)
}

#[derive(Default)]
pub struct Declared {
    definitions: Vec<Definition>,
    /// The sections that the file has. Only one of those can remove anything.
    sections: Vec<Kind>,
    accord: Accord,
    /// Where the shared state stood when the definitions were last compared with it.
    compared_at: Option<(Term, Revision)>,
}

impl Declared {
    pub fn of(config: &Config) -> Self {
        let mut declared = Self::default();
        for (kind, section) in Kind::ALL.into_iter().zip([&config.triggers, &config.consumers]) {
            declared.sections.extend(section.as_ref().map(|_| kind));
            declared.definitions.extend(section.iter().flatten().cloned());
        }
        declared
    }

    /// Checks all that does not depend on what is stored.
    pub fn check(&self, context: &Context, services: &Services) -> Result<()> {
        check_together(&self.definitions)?;
        self.definitions.iter().try_for_each(|definition| {
            let checked = match definition {
                Definition::Trigger(new) => trigger::declared::check(new, context, services),
                Definition::Consumer(new) => consumer::declared::check(new, context),
            };
            checked.map_err(|error| blame(definition, &error))
        })
    }

    /// Lets the server start although a definition has left the file along with its connection.
    pub async fn clear_the_way(&self, context: &Context, services: &Services) -> Result<()> {
        if self.sections.contains(&Kind::Trigger) {
            let declared = |name: &str| {
                self.definitions.iter().find_map(|definition| match definition {
                    Definition::Trigger(new) if new.name == name => Some(new.clone()),
                    _ => None,
                })
            };
            trigger::declared::replace_unfit(context, services, declared).await?;
        }
        if self.sections.contains(&Kind::Consumer) {
            consumer::declared::remove_unfit(context).await?;
        }
        Ok(())
    }

    /// Lets topics keep messages for the definitions that are still to be created, which may take
    /// long, or wait for another change or for the shared state. Their creation reports failures.
    pub async fn subscribe_ahead(&self, api: &Api) {
        join_all(self.definitions.iter().map(|new| subscribe_ahead(new, api))).await;
    }

    /// Refuses a file that has lost a whole section, as one that is being written has.
    pub fn check_follows(&self, earlier: &Self) -> Result<()> {
        self.check_sections(&earlier.definitions)
    }

    fn check_sections<'a>(&self, all: impl IntoIterator<Item = &'a Definition>) -> Result<()> {
        let is_orphan = |old: &&Definition| {
            !old.declared_in().is_empty() && !self.sections.contains(&old.kind())
        };
        let Some(orphan) = all.into_iter().find(is_orphan) else { return Ok(()) };
        let (file, section) = (orphan.declared_in(), orphan.kind().section());
        Err(Reason::WrongState.because(format!(
            "the configuration has no {section}, and {file} declared the {orphan}; restore them, or \
             write `{section}: {{}}` to delete them all"
        )))
    }

    /// Whether other replicas may have changed something, or have forgotten this one's file.
    pub fn is_outdated(&self, context: &Context) -> bool {
        self.compared_at != position(context)
    }

    /// Checks every change, then makes them. Returns those that wait for other replicas. Not
    /// cancel-safe.
    pub async fn put_in_force(&mut self, api: &Api) -> Result<Vec<String>> {
        for _ in 1..ROUNDS {
            match self.make_round(api).await {
                Err(error) if is_race(&error) => {}
                made => return made,
            }
        }
        self.make_round(api).await
    }

    async fn make_round(&mut self, api: &Api) -> Result<Vec<String>> {
        let (live, sharing) = self.look(api).await;
        let (mut steps, mut awaiting) = (Vec::new(), Vec::new());
        for step in plan(&self.definitions, &live, Owner::File, |_| true)? {
            let (action, subject) = (step.action, &step.subject);
            let is_own = is_own(&step, api);
            if action == Action::Keep || !is_own && sharing.is_err() {
                continue;
            }
            match self.accord.hold(action, subject).filter(|_| !is_own) {
                None => steps.push(step),
                Some(hold) if self.sections.contains(&subject.kind()) => {
                    awaiting.push(hold.describe(action, subject));
                }
                Some(_) => {}
            }
        }
        self.check_sections(steps.iter().map(|step| &step.subject))?;
        let made = carry_out(&steps, api).await;
        if sharing.is_ok() {
            // A failure may have come between a consumer's deletion and its creation.
            self.accord.has_created_all = made.is_ok();
        }
        made?;
        match sharing {
            Err(cause) if !self.sections.is_empty() => {
                Err(cause.reason().because(format!("the shared definitions wait: {cause}")))
            }
            _ => Ok(awaiting),
        }
    }

    /// The definitions that exist, and whether the shared ones are known and can be changed.
    async fn look(&mut self, api: &Api) -> (Vec<Definition>, Result<()>) {
        let (context, anybody) = (&api.context, Caller::unlimited());
        context.catch_up().await;
        let position = position(context);
        let loaded = context.shared.as_ref().map_or(Ok(()), |store| store.check_loaded());
        let triggers = api.triggers.list(&anybody, "", "", usize::MAX);
        let live = Definition::of_listed(triggers, api.consumers.list(&anybody, "", usize::MAX));
        let Some(store) = &context.shared else { return (live, Ok(())) };
        // Each replica tells before it changes anything, and asks after it has listed. So it knows
        // the file of every running replica whose work it has seen.
        let asking = async {
            loaded?;
            let digest = self.digest(context)?;
            let others = store.declare(&digest).await?;
            self.accord.handle_look(&live, &digest, &others);
            Ok(())
        };
        let sharing: Result<()> = asking.await;
        self.compared_at = position.filter(|_| sharing.is_ok());
        (live, sharing)
    }

    /// Of the sections and the shared definitions. Empty for a file with neither section.
    fn digest(&self, context: &Context) -> Result<String> {
        if self.sections.is_empty() {
            return Ok(String::new());
        }
        let shared = self.definitions.iter().filter(|new| is_shareable(new, context));
        let text = Listing(&Vec::from_iter(shared.cloned())).yaml();
        let text = text.map_err(|cause| Reason::Internal.because(cause))?;
        let sections: String = self.sections.iter().map(|kind| kind.section()).collect();
        Ok(Key::digest(&[sections.as_bytes(), text.as_bytes()]).to_string())
    }
}

async fn subscribe_ahead(new: &Definition, api: &Api) -> Result<()> {
    let context = &api.context;
    let specs = match new {
        Definition::Trigger(new) if api.triggers.get(&new.name).is_err() => {
            trigger::declared::subscriptions(new, context)?
        }
        Definition::Consumer(new) if api.consumers.get(&new.name).is_err() => {
            vec![consumer::declared::subscription(new, context)?]
        }
        _ => return Ok(()),
    };
    let connection = context.connections.get(new.connection())?;
    let subscribing = async {
        for spec in specs.iter().filter(|spec| spec.durable.is_some()) {
            // One that exists keeps its selector.
            if connection.provider.backlog_depth(spec).await?.is_none() {
                connection.subscribe(spec).await?.close().await;
            }
        }
        Ok(())
    };
    let is_remote = connection.provider.capabilities().shared;
    timeout(if is_remote { SUBSCRIBING } else { Duration::MAX }, subscribing)
        .await
        .unwrap_or(Ok(()))
}

fn position(context: &Context) -> Option<(Term, Revision)> {
    let store = context.shared.as_ref()?;
    let term = store.standing().borrow().term;
    Some((term, store.followed()?))
}

fn is_shareable(definition: &Definition, context: &Context) -> bool {
    let connection = context.connections.get(definition.connection());
    connection.is_ok_and(|connection| context.shared_for(connection).is_some())
}

/// Whether the step concerns no other replica.
fn is_own(step: &Step, api: &Api) -> bool {
    match &step.old {
        _ if api.context.shared.is_none() => true,
        None => !is_shareable(&step.subject, &api.context),
        Some(Definition::Trigger(old)) => api.triggers.is_own(&old.name),
        Some(Definition::Consumer(old)) => api.consumers.is_own(&old.name),
    }
}

/// Goes on after a step that another replica has made first, and then fails with its error.
async fn carry_out(steps: &[Step], api: &Api) -> Result<()> {
    let mut raced = Ok(());
    for dry in [true, false] {
        for step in steps {
            let subject = &step.subject;
            let made = async {
                step.check_nothing_is_lost()?;
                step.carry_out(api, dry).await
            };
            match made.await.map_err(|error| blame(subject, &error)) {
                Ok(()) if dry => {}
                Ok(()) => tracing::info!(action = %step.action.verb(), %subject, "declared change"),
                Err(error) if is_race(&error) => raced = Err(error),
                Err(error) => return Err(error),
            }
        }
    }
    raced
}

fn is_race(error: &Error) -> bool {
    matches!(error.reason(), Reason::AlreadyExists | Reason::EtagMismatch | Reason::NotFound)
}

fn blame(definition: &Definition, error: &Error) -> Error {
    // A file cannot force anything.
    let cause = definition.blame(error).to_string().replace(", or set force", ", or purge them");
    error.reason().because(format!("{}: {cause}", definition.declared_in()))
}
