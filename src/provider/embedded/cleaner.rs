//! The thread that wins space back. It deletes spent segments, and rewrites those that are mostly
//! waste once they have stopped draining. It sleeps without a timer when there is nothing to win.

use std::{io, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    files::SegmentName,
    rewrite::{Survivors, delete, rewrite},
    shared::Shared,
    write::Write,
};

/// A segment as one pass saw it.
#[derive(Clone, Copy)]
struct Seen {
    name: SegmentName,
    size: u64,
    written: u64,
    live: u64,
}

pub struct Cleaner {
    shared: Arc<Shared>,
    previous: FxHashMap<u64, Seen>,
    /// The live bytes that a segment had when it last proved not worth rewriting.
    reviewed: FxHashMap<u64, u64>,
}

impl Cleaner {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, previous: FxHashMap::default(), reviewed: FxHashMap::default() }
    }

    pub fn run(mut self) {
        let shared = self.shared.clone();
        loop {
            let mut chores = shared.chores.lock();
            let changed = &shared.chores_changed;
            changed.wait_while(&mut chores, |chores| !chores.pending && !chores.stopped);
            changed.wait_while_for(&mut chores, |c| !c.stopped, shared.limits.cleaning_pause);
            if chores.stopped {
                return;
            }
            chores.pending = false;
            drop(chores);
            match self.pass() {
                Ok(true) => shared.request_cleaning(),
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    tracing::warn!(%error, "cannot reclaim space in the message log");
                }
                _ => {}
            }
        }
    }

    /// Returns whether another pass may find more to do.
    pub fn pass(&mut self) -> io::Result<bool> {
        // Oldest first, since each deletion can leave a later segment's marks without a purpose.
        for Seen { name, .. } in self.look() {
            if self.shared.with(|state| state.segments.is_spent(name.id)) {
                delete(&self.shared, &[name])?;
                let _closed_outside_the_lock =
                    self.shared.with(|state| state.segments.by_id.remove(&name.id));
            }
        }
        let seen = self.look();
        let previous =
            std::mem::replace(&mut self.previous, seen.iter().map(|s| (s.name.id, *s)).collect());
        self.reviewed.retain(|id, _| self.previous.contains_key(id));
        let urgent = self.shared.inbox.lock().refusal.is_some();
        let (mut again, mut untouched) = (false, 0);
        for (position, segment) in seen.iter().enumerate() {
            if position < untouched || !self.may_be_wasteful(segment) {
                continue;
            }
            let is_quiet = previous.get(&segment.name.id).is_some_and(|before| {
                before.live.saturating_sub(segment.live) <= before.live / 16
                    && segment.size - before.size <= segment.size / 64
            });
            if !is_quiet && !urgent {
                again = true;
                continue;
            }
            let needed = Survivors::of(&self.shared, &[segment.name]).bytes();
            if needed > segment.size / 2 {
                self.reviewed.insert(segment.name.id, segment.live);
            } else if position + 1 == seen.len() {
                let mut write = Write::default();
                write.seals = true;
                let _ = self.shared.enqueue(write).blocking_recv();
                again |= self.shared.with(|state| state.segments.active) != segment.name.id;
            } else {
                let sealed = &seen[untouched..seen.len() - 1];
                let run = match urgent {
                    true => std::slice::from_ref(segment),
                    false => self.with_small_neighbours(sealed, position - untouched, needed),
                };
                let names: Vec<_> = run.iter().map(|segment| segment.name).collect();
                if let Some((id, live)) = rewrite(&self.shared, &names)? {
                    self.reviewed.insert(id, live);
                    untouched = seen.partition_point(|s| Some(&s.name) <= names.last());
                    again = true;
                }
            }
        }
        if urgent && self.shared.files.has_room_for_sends()? {
            self.shared.inbox.lock().refusal = None;
        }
        // Space that another program frees is noticed only by looking.
        Ok(again || urgent)
    }

    fn look(&self) -> Vec<Seen> {
        self.shared.with(|state| {
            let segments = state.segments.in_log_order().into_iter();
            segments
                .map(|s| Seen { name: s.file.name, size: s.size, written: s.written, live: s.live })
                .collect()
        })
    }

    fn small(&self) -> u64 {
        self.shared.limits.segment_bytes / 64
    }

    /// A cheap guess. It cannot be exact, since a topic's message is live once for each subscriber.
    fn may_be_wasteful(&self, segment: &Seen) -> bool {
        let reviewed = self.reviewed.get(&segment.name.id);
        segment.size >= self.small()
            && segment.live <= segment.size.max(segment.written) / 2
            && reviewed.is_none_or(|&live| segment.live < live - live / 4)
    }

    /// Adds neighbours no larger than twice the result so far. That keeps the files few, and
    /// copies a message only a few times.
    fn with_small_neighbours<'a>(
        &self,
        sealed: &'a [Seen],
        at: usize,
        mut bytes: u64,
    ) -> &'a [Seen] {
        let mut joins = |neighbour: &&Seen| {
            let fits = neighbour.size <= self.small().max(2 * bytes)
                && bytes + neighbour.size <= self.shared.limits.segment_bytes / 2;
            bytes += if fits { neighbour.size } else { 0 };
            fits
        };
        let before = sealed[..at].iter().rev().take_while(&mut joins).count();
        let after = sealed[at + 1..].iter().take_while(&mut joins).count();
        &sealed[at - before..=at + after]
    }
}
