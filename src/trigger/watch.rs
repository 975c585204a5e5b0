//! Following triggers as they change.

use std::sync::Arc;

use futures_util::{Stream, StreamExt};

use super::Triggers;
use crate::{
    changes::{Change, changes},
    error::Result,
    proto::{Trigger, WatchTriggersRequest, WatchTriggersResponse},
};

impl Triggers {
    pub fn watch(
        self: &Arc<Self>,
        request: WatchTriggersRequest,
    ) -> Result<impl Stream<Item = WatchTriggersResponse> + use<>> {
        if !request.name.is_empty() {
            self.handle(&request.name).map_err(|error| error.at("name"))?;
        }
        let triggers = self.clone();
        let look = move || {
            let watched = match request.name.as_str() {
                "" => triggers.all(),
                name => triggers.handle(name).into_iter().collect(),
            };
            let described = watched.iter().map(|handle| handle.describe());
            described
                .filter(|trigger| request.package.is_empty() || request.package == trigger.package)
                .map(|trigger| (trigger.name.clone(), trigger))
                .collect()
        };
        let changes = changes(self.services.changes.subscribe(), None, look, facts);
        Ok(changes.map(|Change { item, gone }| {
            let trigger =
                if gone { Trigger { name: item.name, ..Default::default() } } else { item };
            WatchTriggersResponse { trigger: Some(trigger), deleted: gone }
        }))
    }
}

/// What a watcher hears about when it changes.
fn facts(trigger: &Trigger) -> (String, Option<(i32, String, String)>) {
    let status = trigger.status.as_ref();
    (trigger.etag.clone(), status.map(|s| (s.state, s.cause.clone(), s.last_error.clone())))
}
