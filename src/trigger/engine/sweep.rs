//! Ending the joins that have timed out, or that belong to earlier settings.

use std::time::Duration;

use tokio::time::Instant;

use super::{Done, Engine, clerk::Clerk, job::join_turn};
use crate::{
    message::time,
    trigger::{join, plan::Plan},
};

const PAGE: usize = 512;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Takes turns on keys like a job. Jobs are numbered from 1.
const SWEEPER: u64 = 0;

#[derive(Default)]
pub struct Sweep {
    busy: bool,
    due: Option<Instant>,
    /// How far the search for joins of earlier settings has come.
    after: String,
    /// That search passed a join that a job was using, or began while such jobs were here.
    incomplete: bool,
}

/// The keys of joins that are over.
#[derive(Default)]
pub struct Findings {
    keys: Vec<String>,
    /// After a search: where its next page starts, or nothing at its end.
    searched: Option<Option<String>>,
}

impl Clerk {
    /// The joins that have expired, and with `after` a page's worth of those of earlier settings.
    async fn find_joins(&self, plan: &Plan, after: Option<&String>, limit: usize) -> Findings {
        let (state, name, now) = (&self.handle.state, &self.name, time::now_millis());
        let mut keys = self.insist(|| state.expired_joins(name, now, limit)).await;
        let mut searched = None;
        if let Some(after) = after {
            let page = self.insist(|| state.list_joins(name, after, PAGE)).await;
            searched = Some(page.last().map(|(key, _)| key.clone()));
            let over = page.into_iter().filter(|(_, j)| join::is_over(j, plan.join.as_ref(), now));
            keys.extend(over.map(|(key, _)| key));
            keys.sort_unstable();
            keys.dedup();
        }
        Findings { keys, searched }
    }
}

impl Engine {
    /// Starts the search for joins of earlier settings afresh.
    pub(super) fn restart_sweep(&mut self) {
        self.sweep = Sweep {
            busy: self.sweep.busy,
            incomplete: self.sweep.busy || self.held > 0,
            ..Sweep::default()
        };
    }

    /// Starts a sweep if one is due, and returns when the next is.
    pub(super) fn tend_sweep(&mut self) -> Option<Instant> {
        let search = self.record.stale_joins;
        if self.sweep.busy || self.inlets.is_empty() || !(search || self.plan.join.is_some()) {
            return None;
        }
        if self.sweep.due.is_some_and(|due| due > self.now) {
            return self.sweep.due;
        }
        self.sweep.busy = true;
        // The keys that jobs hold must not fill the page.
        let (plan, after, limit) = (self.plan.clone(), self.sweep.after.clone(), PAGE + self.held);
        self.hand_off(|clerk| async move {
            let finding = clerk.find_joins(&plan, search.then_some(&after), limit);
            Done::Found(clerk.while_leased(finding).await.unwrap_or_default())
        });
        None
    }

    pub(super) fn handle_findings(&mut self, Findings { mut keys, searched }: Findings) {
        let found = keys.len();
        keys.retain(|key| self.turns.is_free(join_turn(key)));
        self.sweep.incomplete |= keys.len() < found;
        let more = keys.len() >= PAGE || matches!(searched, Some(Some(_)));
        if let Some(next) = searched {
            if next.is_none() && !std::mem::take(&mut self.sweep.incomplete) {
                self.record.stale_joins = false;
                self.record_changed = true;
            }
            self.sweep.after = next.unwrap_or_default();
        }
        let timeout = self.plan.join.as_ref().and_then(|join| join.timeout);
        let pause =
            timeout.map_or(LONGEST_PAUSE, |t| (t / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        self.sweep.due = (!more).then(|| self.now + pause);
        keys.iter().for_each(|key| self.turns.join(join_turn(key), SWEEPER));
        let plan = self.plan.clone();
        self.hand_off(|clerk| async move {
            clerk.while_leased(clerk.sweep_joins(&plan, keys.clone())).await;
            Done::Swept(keys)
        });
    }

    pub(super) fn handle_swept(&mut self, keys: Vec<String>) {
        self.sweep.busy = false;
        keys.iter().for_each(|key| self.leave_turn(join_turn(key), SWEEPER));
    }
}
