//! What the configuration file needs of triggers before any has started.

use prost::Message as _;

use super::{plan::Plan, record::Record, service::Services, stamped};
use crate::{context::Context, definition, error::Result, proto::Trigger, state::Kind};

/// Checks all of a trigger that does not depend on what is stored.
pub fn check(trigger: &Trigger, context: &Context, services: &Services) -> Result<()> {
    Plan::new(trigger, &context.connections)?.check_access(services)
}

/// Replaces each stored, declared trigger that no longer fits the configuration with what that
/// declares now, if anything. Its state and its backlog stay.
pub async fn replace_unfit(
    context: &Context,
    services: &Services,
    declared: impl Fn(&str) -> Option<Trigger>,
) -> Result<()> {
    for record in definition::load::<Record>(&*context.state, Kind::Trigger).await? {
        let old = &record.trigger;
        if !old.declared_in.is_empty() && check(old, context, services).is_err() {
            let replaced =
                |new| Record { trigger: stamped(new), stale_joins: true, ..record.clone() };
            let value = declared(&old.name).map(|new| replaced(new).encode_to_vec());
            definition::store(&*context.state, Kind::Trigger, &old.name, value).await?;
        }
    }
    Ok(())
}
