//! The triggers as the metrics see them.

use std::sync::Arc;

use super::{Triggers, handle::Handle};
use crate::{connection::Connection, proto::TriggerStatus, provider::Backlog, receiver::Lender};

pub struct Sighting {
    pub name: String,
    /// Changes when its counters start again.
    pub lender: Lender,
    pub status: TriggerStatus,
    pub connection: Arc<Connection>,
    pub sources: Vec<Backlog>,
    pub joins: bool,
    pub shared: bool,
    pub drops_unmatched: bool,
}

impl Triggers {
    /// The first `limit` by name, and how many there are.
    pub fn census(&self, limit: usize) -> (Vec<Sighting>, usize) {
        let sight = |handle: &Arc<Handle>| {
            let plan = handle.plan();
            Sighting {
                name: plan.name.to_string(),
                lender: handle.lender,
                status: handle.describe().status.unwrap_or_default(),
                connection: plan.connection.clone(),
                sources: plan.sources.iter().map(|source| source.subscription.clone()).collect(),
                joins: plan.join.is_some(),
                shared: handle.shared.is_some(),
                drops_unmatched: !plan.dead_letter_unmatched,
            }
        };
        let all = self.all();
        (all.iter().take(limit).map(sight).collect(), all.len())
    }
}
