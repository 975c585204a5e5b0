//! Following triggers as they change.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_stream::stream;
use futures_util::Stream;

use super::Triggers;
use crate::{
    error::Result,
    proto::{Trigger, WatchTriggersRequest, WatchTriggersResponse},
};

/// A trigger that fails fast changes its last error all the time.
const LEAST_PAUSE: Duration = Duration::from_millis(50);

impl Triggers {
    pub fn watch(
        self: &Arc<Self>,
        request: WatchTriggersRequest,
    ) -> Result<impl Stream<Item = WatchTriggersResponse> + use<>> {
        if !request.name.is_empty() {
            self.handle(&request.name).map_err(|error| error.at("name"))?;
        }
        let triggers = self.clone();
        let mut changes = self.services.changes.subscribe();
        Ok(stream! {
            let mut seen = BTreeMap::new();
            loop {
                let looked = tokio::time::Instant::now();
                let mut before = std::mem::take(&mut seen);
                let watched = match request.name.as_str() {
                    "" => triggers.all(),
                    name => triggers.handle(name).into_iter().collect(),
                };
                for trigger in watched.iter().map(|handle| handle.describe()) {
                    if request.package.is_empty() || request.package == trigger.package {
                        let facts = facts(&trigger);
                        let changed = before.remove(&trigger.name).as_ref() != Some(&facts);
                        seen.insert(trigger.name.clone(), facts);
                        if changed {
                            yield WatchTriggersResponse { trigger: Some(trigger), deleted: false };
                        }
                    }
                }
                for name in before.into_keys() {
                    let trigger = Some(Trigger { name, ..Default::default() });
                    yield WatchTriggersResponse { trigger, deleted: true };
                }
                if changes.changed().await.is_err() {
                    break;
                }
                tokio::time::sleep(LEAST_PAUSE.saturating_sub(looked.elapsed())).await;
            }
        })
    }
}

/// What a watcher hears about when it changes.
fn facts(trigger: &Trigger) -> (String, Option<(i32, String, String)>) {
    let status = trigger.status.as_ref();
    (trigger.etag.clone(), status.map(|s| (s.state, s.cause.clone(), s.last_error.clone())))
}
