//! Which bodies are in use in this process, and what the collector should look at next.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{
    Key,
    record::{Progress, Stage},
};

/// Lets the acknowledgement that follows a release become durable, and gathers releases.
const RELEASE_DELAY: Duration = Duration::from_millis(20);

/// While this exists, its body is not deleted.
pub struct BodyHold(pub(super) Option<Pin>);

impl Clone for BodyHold {
    fn clone(&self) -> Self {
        Self(self.0.as_ref().map(|pin| pin.holds.pin(pin.body)))
    }
}

impl std::fmt::Debug for BodyHold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("BodyHold")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) enum Chore {
    /// A body's last hold was dropped.
    Released(Key),
    /// A released body was still needed, perhaps only by an acknowledgement under way.
    Recheck(Key),
    /// A live upload may have been silent for too long.
    Upload(Key),
    Sweep,
}

#[derive(Default)]
pub(super) struct Holds {
    /// An entry outlasts its pins until the collector has dealt with it.
    entries: Mutex<HashMap<Key, Entry>>,
    agenda: Mutex<HashMap<Chore, Instant>>,
    agenda_changed: Notify,
}

#[derive(Default)]
struct Entry {
    pins: usize,
    /// The collector is asking the holders, and nobody has pinned the body since it began.
    undisturbed: bool,
    /// Its manifest came back from a holder, which proves that its message was sent.
    delivered: bool,
    progress: watch::Sender<Option<Progress>>,
}

/// A hold on a body, through which its writer and its readers share its progress.
pub(super) struct Pin {
    pub body: Key,
    holds: Arc<Holds>,
    progress: watch::Sender<Option<Progress>>,
}

impl Holds {
    pub fn pin(self: &Arc<Self>, body: Key) -> Pin {
        self.pin_as(body, false)
    }

    pub fn pin_delivered(self: &Arc<Self>, body: Key) -> Pin {
        self.pin_as(body, true)
    }

    fn pin_as(self: &Arc<Self>, body: Key, delivered: bool) -> Pin {
        let mut entries = self.entries.lock();
        let entry = entries.entry(body).or_default();
        entry.pins += 1;
        entry.undisturbed = false;
        entry.delivered |= delivered;
        Pin { body, holds: self.clone(), progress: entry.progress.clone() }
    }

    pub fn was_delivered(&self, body: Key) -> bool {
        self.entries.lock().get(&body).is_some_and(|entry| entry.delivered)
    }

    /// Starts a check, unless the body is pinned. A body has one check at a time.
    pub fn begin_check(&self, body: Key) -> bool {
        let mut entries = self.entries.lock();
        let entry = entries.entry(body).or_default();
        entry.undisturbed = entry.pins == 0;
        entry.undisturbed
    }

    /// Whether the check's answer stands. A pin taken meanwhile may have moved the manifest to a
    /// holder that had already been asked.
    pub fn end_check(&self, body: Key) -> bool {
        let mut entries = self.entries.lock();
        entries.get(&body).is_some_and(|entry| entry.undisturbed) && entries.remove(&body).is_some()
    }

    /// Has a chore done after `delay`, or sooner if it is already planned.
    pub fn plan(&self, chore: Chore, delay: Duration) {
        let due = Instant::now() + delay;
        let mut agenda = self.agenda.lock();
        agenda.entry(chore).and_modify(|planned| *planned = due.min(*planned)).or_insert(due);
        self.agenda_changed.notify_one();
    }

    /// Waits until chores are due, and takes them. Cancel-safe.
    pub async fn due_chores(&self) -> Vec<Chore> {
        loop {
            let next = {
                let (mut agenda, now) = (self.agenda.lock(), Instant::now());
                let due: Vec<_> = agenda.extract_if(|_, due| *due <= now).map(|(c, _)| c).collect();
                if !due.is_empty() {
                    return due;
                }
                agenda.values().min().copied()
            };
            let changed = self.agenda_changed.notified();
            match next {
                Some(next) => drop(tokio::time::timeout_at(next, changed).await),
                None => changed.await,
            }
        }
    }
}

impl Pin {
    pub fn progress(&self) -> Option<Progress> {
        *self.progress.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<Option<Progress>> {
        self.progress.subscribe()
    }

    pub fn show(&self, progress: Progress) {
        self.progress.send_replace(Some(progress));
    }

    /// What was read from the store must not replace what a writer has shown since.
    pub fn show_unless_known(&self, mut progress: Progress) -> Progress {
        self.progress.send_if_modified(|known| {
            let unknown = known.is_none();
            progress = *known.get_or_insert(progress);
            unknown
        });
        progress
    }

    /// Takes in what a writer on another server has recorded, and returns the furthest known.
    pub fn show_if_further(&self, mut progress: Progress) -> Progress {
        self.progress.send_if_modified(|known| {
            let further = known.is_none_or(|known| {
                known.stage == Stage::Growing
                    && (progress.stage != Stage::Growing
                        || progress.extent.size > known.extent.size)
            });
            progress = known.filter(|_| !further).unwrap_or(progress);
            *known = Some(progress);
            further
        });
        progress
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let last = self.holds.entries.lock().get_mut(&self.body).is_some_and(|entry| {
            entry.pins -= 1;
            entry.pins == 0
        });
        if last {
            self.holds.plan(Chore::Released(self.body), RELEASE_DELAY);
        }
    }
}
