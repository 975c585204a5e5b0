//! The thread that wins space back. It deletes spent segments, and rewrites those that are mostly
//! waste once they have stopped draining. It sleeps without a timer when there is nothing to win.

use std::{io, ops::Range, sync::Arc};

use rustc_hash::FxHashMap;

use super::{
    files::SegmentName,
    rewrite::{Survivors, delete, rewrite},
    segments::Segment,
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

impl Seen {
    fn of(segment: &Segment) -> Self {
        let Segment { size, written, live, .. } = *segment;
        Self { name: segment.file.name, size, written, live }
    }

    /// A segment that is still draining or filling is not worth copying yet.
    fn is_much_like(&self, before: &Self) -> bool {
        before.live.saturating_sub(self.live) <= before.live / 16
            && self.size - before.size <= self.size / 64
    }
}

pub struct Cleaner {
    shared: Arc<Shared>,
    previous: FxHashMap<u64, Seen>,
    /// Each segment as it was when it last proved not worth rewriting.
    reviewed: FxHashMap<u64, Seen>,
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
                let spent = self.shared.with(|state| state.segments.by_id.remove(&name.id));
                if let Some(unread) = spent.and_then(|spent| Arc::into_inner(spent.file)) {
                    unread.file.wear_away();
                }
            }
        }
        let mut seen = self.look();
        let previous =
            std::mem::replace(&mut self.previous, seen.iter().map(|s| (s.name.id, *s)).collect());
        self.reviewed.retain(|id, _| self.previous.contains_key(id));
        let urgent = self.shared.inbox.lock().refusal.is_some();
        let (mut again, mut next) = (false, 0);
        while let Some(&segment) = seen.get(next) {
            let (at, id) = (next, segment.name.id);
            next += 1;
            if !self.may_be_wasteful(&segment) {
                continue;
            }
            if !urgent && !previous.get(&id).is_some_and(|before| segment.is_much_like(before)) {
                again = true;
                continue;
            }
            let needed = Survivors::of(&self.shared, &[segment.name]).bytes();
            if needed > segment.size / 2 {
                self.reviewed.insert(id, segment);
            } else if next == seen.len() {
                again |= self.seal(id);
            } else {
                let sealed = &seen[..seen.len() - 1];
                let run = if urgent { at..next } else { self.with_neighbours(sealed, at, needed) };
                let names: Vec<_> = seen[run.clone()].iter().map(|seen| seen.name).collect();
                let Some(id) = rewrite(&self.shared, &names)? else { continue };
                let new = self.shared.with(|state| state.segments.by_id.get(&id).map(Seen::of));
                self.reviewed.extend(new.map(|new| (id, new)));
                next = run.start + 1;
                seen.splice(run, new);
                again = true;
            }
        }
        if urgent && self.shared.files.has_room_for_sends()? {
            self.shared.inbox.lock().refusal = None;
        }
        // Space that another program frees is noticed only by looking.
        Ok(again || urgent)
    }

    fn look(&self) -> Vec<Seen> {
        self.shared.with(|state| state.segments.in_log_order().into_iter().map(Seen::of).collect())
    }

    /// Has the writer move on from the active segment, and says whether it could.
    fn seal(&self, id: u64) -> bool {
        let mut write = Write::default();
        write.seals = true;
        let _ = self.shared.enqueue(write).blocking_recv();
        self.shared.with(|state| state.segments.active) != id
    }

    fn small(&self) -> u64 {
        self.shared.limits.segment_bytes / 64
    }

    /// A cheap guess. It cannot be exact, since a topic's message is live once for each subscriber.
    fn may_be_wasteful(&self, segment: &Seen) -> bool {
        let reviewed = self.reviewed.get(&segment.name.id);
        segment.size >= self.small()
            && segment.live <= segment.size.max(segment.written) / 2
            && reviewed
                .is_none_or(|then| segment.size > then.size || segment.live < then.live * 3 / 4)
    }

    /// Adds neighbours no larger than twice the result so far. That keeps the files few, and
    /// copies a message only a few times.
    fn with_neighbours(&self, sealed: &[Seen], at: usize, mut bytes: u64) -> Range<usize> {
        let mut joins = |neighbour: &&Seen| {
            let fits = neighbour.size <= self.small().max(2 * bytes)
                && bytes + neighbour.size <= self.shared.limits.segment_bytes / 2;
            bytes += if fits { neighbour.size } else { 0 };
            fits
        };
        let before = sealed[..at].iter().rev().take_while(&mut joins).count();
        let after = sealed[at + 1..].iter().take_while(&mut joins).count();
        at - before..at + 1 + after
    }
}
