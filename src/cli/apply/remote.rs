//! Carrying out steps through the API.

use prost_types::FieldMask;

use crate::{
    cli::{
        client::Client,
        consumer,
        failure::{Failure, Result},
        trigger,
    },
    declaration::{Definition, Registry},
    error::Reason,
    proto::*,
};

pub struct Remote<'a> {
    pub client: &'a Client,
    pub force: bool,
    pub discard_backlog: bool,
}

/// The server's triggers and named consumers.
pub async fn list(client: &Client) -> Result<Vec<Definition>> {
    // A replica that has not read the shared ones lists only its own, but says so of any name.
    let probed = client.triggers().get_trigger(GetTriggerRequest::default()).await;
    if let Err(failure) = probed.map_err(Failure::from)
        && failure.is(Reason::StoreUnavailable)
    {
        return Err(failure);
    }
    Ok(Definition::of_listed(trigger::list(client, None).await?, consumer::list(client).await?))
}

impl Registry for Remote<'_> {
    type Error = Failure;

    async fn create(&self, new: Definition, validate_only: bool) -> Result<()> {
        match new {
            Definition::Trigger(trigger) => {
                let trigger = Some(trigger);
                let request = CreateTriggerRequest { trigger, validate_only, ..Default::default() };
                self.client.triggers().create_trigger(request).await?;
            }
            Definition::Consumer(consumer) => {
                let request = CreateConsumerRequest { consumer: Some(consumer), validate_only };
                self.client.consumers().create_consumer(request).await?;
            }
        }
        Ok(())
    }

    async fn update(&self, new: Definition, validate_only: bool) -> Result<()> {
        let update_mask = Some(FieldMask { paths: vec!["*".into()] });
        match new {
            Definition::Trigger(trigger) => {
                let (trigger, force) = (Some(trigger), self.force);
                let request = UpdateTriggerRequest { trigger, update_mask, validate_only, force };
                self.client.triggers().update_trigger(request).await?;
            }
            Definition::Consumer(consumer) => {
                let consumer = Some(consumer);
                let request = UpdateConsumerRequest { consumer, update_mask, validate_only };
                self.client.consumers().update_consumer(request).await?;
            }
        }
        Ok(())
    }

    async fn delete(&self, old: Definition, for_good: bool, dry: bool) -> Result<()> {
        let discard_backlog = self.discard_backlog && for_good;
        match old {
            // Whoever may change it may delete it, even if it no longer fits the configuration.
            _ if dry => match self.update(old, true).await {
                Err(failure) if !failure.is(Reason::Unsupported) => return Err(failure),
                _ => {}
            },
            Definition::Trigger(Trigger { name, etag, .. }) => {
                let request = DeleteTriggerRequest { name, etag, discard_backlog };
                self.client.triggers().delete_trigger(request).await?;
            }
            Definition::Consumer(Consumer { name, .. }) => {
                let request = DeleteConsumerRequest { name, discard_backlog };
                self.client.consumers().delete_consumer(request).await?;
            }
        }
        Ok(())
    }

    fn is_name_taken(failure: &Failure) -> bool {
        failure.is(Reason::AlreadyExists)
    }
}
