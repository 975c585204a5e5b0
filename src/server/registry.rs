//! Making the configuration file's changes to triggers and consumers.

use crate::{
    access::{Caller, Right},
    api::Api,
    declaration::{Definition, Registry},
    definition::check_etag,
    error::{Error, Reason, Result},
    trigger::Manner,
};

impl Registry for Api {
    type Error = Error;

    async fn create(&self, new: Definition, dry: bool) -> Result<()> {
        match new {
            Definition::Trigger(new) => {
                self.triggers.create(&Caller::unlimited(), new, false, dry).await.map(drop)
            }
            Definition::Consumer(new) => self.consumers.create(new, dry).await.map(drop),
        }
    }

    async fn update(&self, new: Definition, dry: bool) -> Result<()> {
        match new {
            Definition::Trigger(new) if self.triggers.is_unfit(&new.name) => {
                self.triggers.replace_unfit_shared(new, dry).await
            }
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
            Definition::Consumer(old) => {
                if self.consumers.unfit(&Caller::unlimited(), Right::Admin, &old.name).is_some() {
                    return self.consumers.delete_unfit(&old).await;
                }
                // Another replica may have replaced it already.
                check_etag(&old.etag, &self.consumers.get(&old.name)?.definition().etag)?;
                self.consumers.delete(&old.name, false).await
            }
        }
    }

    fn is_name_taken(error: &Error) -> bool {
        error.reason() == Reason::AlreadyExists
    }
}
