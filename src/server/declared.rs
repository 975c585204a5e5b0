//! The triggers and consumers of the configuration file, and making the server match them.

use serde::Deserializer;

use super::config::{Config, expand};
use crate::{
    access::Caller,
    api::Api,
    consumer,
    context::Context,
    declaration::{Action, Definition, Kind, Owner, Registry, check_together, plan, read_section},
    error::{Error, Reason, Result},
    proto::Consumer,
    trigger::{self, Manner, service::Services},
};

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

    /// Checks every change, then makes them. Returns those that wait for other replicas. Not
    /// cancel-safe.
    pub async fn put_in_force(&self, api: &Api) -> Result<Vec<String>> {
        let anybody = Caller::unlimited();
        let triggers = api.triggers.list(&anybody, "", "", usize::MAX);
        let live = Definition::of_listed(triggers, api.consumers.list(&anybody, "", usize::MAX));
        self.check_sections(&live)?;
        let mut steps = plan(&self.definitions, &live, Owner::File, |_| true)?;
        steps.retain(|step| step.action != Action::Keep);
        for step in &steps {
            let checked = async {
                step.check_nothing_is_lost()?;
                step.carry_out(api, true).await
            };
            checked.await.map_err(|error| blame(&step.subject, &error))?;
        }
        for step in &steps {
            step.carry_out(api, false).await.map_err(|error| blame(&step.subject, &error))?;
            let (action, subject) = (format!("{:?}", step.action).to_lowercase(), &step.subject);
            tracing::info!(%action, %subject, "declared change");
        }
        Ok(Vec::new())
    }
}

fn blame(definition: &Definition, error: &Error) -> Error {
    // A file cannot force anything.
    let cause = definition.blame(error).to_string().replace(", or set force", ", or purge them");
    error.reason().because(format!("{}: {cause}", definition.declared_in()))
}

impl Registry for Api {
    type Error = Error;

    async fn create(&self, new: Definition, dry: bool) -> Result<()> {
        match new {
            Definition::Trigger(new) => self.triggers.create(new, false, dry).await.map(drop),
            Definition::Consumer(new) => self.consumers.create(new, dry).await.map(drop),
        }
    }

    async fn update(&self, new: Definition, dry: bool) -> Result<()> {
        match new {
            Definition::Trigger(new) => {
                let manner = Manner { validate_only: dry, force: false };
                self.triggers
                    .update(&new.name, &new.etag, |_| Ok(new.clone()), manner)
                    .await
                    .map(drop)
            }
            Definition::Consumer(new) => self
                .consumers
                .update(&new.name, &new.etag, |_| Ok(new.clone()), dry)
                .await
                .map(drop),
        }
    }

    async fn delete(&self, old: Definition, _: bool, dry: bool) -> Result<()> {
        match old {
            _ if dry => Ok(()),
            Definition::Trigger(old) => self.triggers.delete(&old.name, &old.etag, false).await,
            Definition::Consumer(Consumer { name, .. }) => {
                self.consumers.delete(&name, false).await
            }
        }
    }

    fn is_name_taken(error: &Error) -> bool {
        error.reason() == Reason::AlreadyExists
    }
}
