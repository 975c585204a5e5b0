//! What the configuration file needs of consumers before any has started.

use super::spec::Spec;
use crate::{
    context::Context, definition, error::Result, message::check_name, proto::Consumer,
    provider::SubscriptionSpec, state::Kind,
};

/// Checks all of a named consumer that does not depend on what is stored.
pub fn check(consumer: &Consumer, context: &Context) -> Result<()> {
    check_name(&consumer.name).map_err(|error| error.at("name"))?;
    Spec::new(consumer, &context.connections).map(drop)
}

pub fn subscription(consumer: &Consumer, context: &Context) -> Result<SubscriptionSpec> {
    Spec::new(consumer, &context.connections).map(|spec| spec.subscription)
}

/// Removes the stored, declared consumers that no longer fit the configuration. Their backlogs stay.
pub async fn remove_unfit(context: &Context) -> Result<()> {
    for old in definition::load::<Consumer>(&*context.state, Kind::Consumer).await? {
        if !old.declared_in.is_empty() && check(&old, context).is_err() {
            definition::store(&*context.state, Kind::Consumer, &old.name, None).await?;
        }
    }
    Ok(())
}
