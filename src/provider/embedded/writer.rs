//! The thread that appends to the log: one write and one sync for all that is waiting.

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    files::{SegmentFile, SegmentName},
    record::{Batch, HEADER, PREAMBLE},
    segments::Segment,
    shared::{Inbox, Reply, Shared},
    summary::Summary,
    write::Write,
};
use crate::{
    disk::is_full,
    error::{Error, Reason, Result},
    message::time,
};

const MAX_GROUP_BYTES: usize = 8 << 20;
/// Bounds the memory of a segment's summary when its records are tiny.
const MAX_SUMMARY_BYTES: usize = 4 << 20;
/// The quiet after which the last write gets its [full stop](Batch::full_stop).
const FULL_STOP_DELAY: Duration = Duration::from_millis(50);
/// Marks that nobody waits for cause at most one sync in this time, as on a disk that is so slow.
const UNHURRIED_PERIOD: Duration = Duration::from_millis(1);
/// Syncing a write that grows the file also commits the file system's journal. So small writes
/// go into zeros written ahead of them; large ones would only be written twice.
const SMALL_WRITE: usize = 16 << 10;
static ZEROS: [u8; 256 << 10] = [0; _];

type Group = Vec<(Write, Reply)>;

/// The end of the log.
pub struct Tail {
    pub segment: Arc<SegmentFile>,
    pub summary: Summary,
    /// Everything before this offset is durable.
    pub end: u32,
    pub last_sequence: u64,
}

pub struct Writer {
    shared: Arc<Shared>,
    tail: Tail,
    /// How far the active segment is known to have been written, with records or zeros.
    filled: u64,
    needs_full_stop: bool,
    /// The reserve may have been used, so sends must wait until it is whole.
    short_of_space: bool,
    /// A sync has failed.
    broken: bool,
    next_unhurried: Instant,
}

impl Writer {
    pub fn new(shared: Arc<Shared>, tail: Tail) -> Self {
        let filled = tail.end.into();
        Self {
            shared,
            tail,
            filled,
            needs_full_stop: true,
            short_of_space: true,
            broken: false,
            next_unhurried: Instant::now(),
        }
    }

    pub fn run(mut self) {
        while let Some(group) = self.next_group() {
            self.commit(group);
        }
        if !self.broken {
            self.write_full_stop();
            if let Err(error) = self.tail.segment.file.sync() {
                tracing::warn!(%error, "cannot sync the log while closing it");
            }
        }
    }

    fn next_group(&mut self) -> Option<Group> {
        let shared = self.shared.clone();
        let mut inbox = shared.inbox.lock();
        inbox.busy = false;
        while inbox.writes.is_empty() {
            if inbox.closed.is_some() {
                return None;
            } else if !self.needs_full_stop {
                shared.inbox_filled.wait(&mut inbox);
            } else if shared.inbox_filled.wait_for(&mut inbox, FULL_STOP_DELAY).timed_out() {
                parking_lot::MutexGuard::unlocked(&mut inbox, || self.write_full_stop());
            }
        }
        let can_wait = |inbox: &mut Inbox| !inbox.urgent && inbox.closed.is_none();
        shared.inbox_filled.wait_while_until(&mut inbox, can_wait, self.next_unhurried);
        if !inbox.urgent {
            self.next_unhurried = Instant::now() + UNHURRIED_PERIOD;
        }
        inbox.busy = true;
        let limit = MAX_GROUP_BYTES.min(shared.limits.segment_bytes as usize);
        let mut bytes = 0;
        let fitting = inbox.writes.iter().take_while(|(write, _)| {
            let fits = bytes < limit;
            bytes += write.batch.bytes().len();
            fits
        });
        let count = fitting.count();
        inbox.urgent &= count < inbox.writes.len();
        Some(inbox.writes.drain(..count).collect())
    }

    /// Lets recovery tell damage in the last write from a torn one. The next write replaces it.
    fn write_full_stop(&mut self) {
        if std::mem::take(&mut self.needs_full_stop) && !self.broken {
            let (mut batch, tail) = (Batch::full_stop(), &self.tail);
            batch.place(tail.segment.stamper, tail.end, true, || 0);
            // Without it, such damage is still set aside, so a failure is no error.
            let _ = tail.segment.file.write(&[batch.bytes()], tail.end.into());
        }
    }

    fn commit(&mut self, mut group: Group) {
        let orphans: Group = group.extract_if(.., |(write, _)| write.follows_failure()).collect();
        if !orphans.is_empty() {
            let text = "an earlier write of this subscription failed; subscribe again";
            self.answer(orphans, &Err(Reason::BrokerUnavailable.because(text)));
        }
        let sends = group.iter().any(|(write, _)| write.sends);
        let mut result = self.append(&mut group, sends);
        if let Err(refusal) = &result
            && refusal.reason() == Reason::DiskFull
            && sends
        {
            let refused = group.extract_if(.., |(write, _)| write.sends).collect();
            self.note_refusal(Some(refusal));
            self.answer(refused, &result);
            result = self.append(&mut group, false);
        } else if sends {
            self.note_refusal(None);
        }
        self.answer(group, &result);
    }

    fn note_refusal(&self, refusal: Option<&Error>) {
        let before = std::mem::replace(&mut self.shared.inbox.lock().refusal, refusal.cloned());
        if let (None, Some(refusal)) = (before, refusal) {
            tracing::warn!("sends are refused: {refusal}");
        }
    }

    /// Makes a group durable, or leaves the log as it was, unless the outcome is unknown.
    fn append(&mut self, group: &mut Group, sends: bool) -> Result<()> {
        if self.broken {
            return self.shared.with(|state| state.check_running());
        }
        let shared = self.shared.clone();
        if sends && self.short_of_space {
            shared.files.refill_reserve().map_err(|cause| refusal(&cause))?;
            self.short_of_space = false;
        }
        let is_due = u64::from(self.tail.end) >= shared.limits.segment_bytes
            || self.tail.summary.bytes().len() >= MAX_SUMMARY_BYTES;
        if is_due || group.iter().any(|(write, _)| write.seals) {
            match self.roll() {
                Err(error) if !sends && !self.broken => tracing::warn!("{error}"),
                result => result?,
            }
        }
        let tail = &mut self.tail;
        let mut end = tail.end;
        for (write, _) in group.iter_mut() {
            end = write.batch.place(tail.segment.stamper, end, end == tail.end, || {
                tail.last_sequence += 1;
                tail.last_sequence
            });
        }
        if end == tail.end {
            return Ok(());
        }
        let parts: Vec<_> = group.iter().map(|(write, _)| write.batch.bytes()).collect();
        if let Err(cause) = self.write(&parts, end, sends) {
            // What was refused must not come back after a crash.
            self.trim()?;
            return Err(refusal(&cause));
        }
        if let Err(cause) = self.tail.segment.file.sync() {
            // The page cache may keep what the disk lost, and a restart would take it for durable.
            let _ = self.tail.segment.file.truncate(self.tail.end.into());
            return Err(self.fail("sync its log", &cause));
        }
        self.tail.end = end;
        self.needs_full_stop = true;
        Ok(())
    }

    fn write(&mut self, parts: &[&[u8]], end: u32, sends: bool) -> io::Result<()> {
        let (file, start) = (&self.tail.segment.file, u64::from(self.tail.end));
        let written = file.write(parts, start);
        if written.as_ref().is_err_and(is_full) {
            self.short_of_space = true;
        }
        match written {
            Err(_) if !sends => self.shared.files.with_reserve(|| file.write(parts, start))?,
            result => result?,
        }
        let end = u64::from(end);
        if end + HEADER as u64 > self.filled {
            self.filled = end;
            if end - start <= SMALL_WRITE as u64 && !self.short_of_space {
                let zeros = ZEROS.len().min(self.shared.limits.segment_bytes as usize / 16);
                self.filled += zeros as u64;
                // The records are written either way.
                let _ = file.write(&[&ZEROS[..zeros]], end);
            }
        }
        Ok(())
    }

    /// Durably cuts off whatever follows the last durable record.
    fn trim(&mut self) -> Result<()> {
        self.filled = self.tail.end.into();
        self.needs_full_stop = true;
        let file = &self.tail.segment.file;
        let trimmed = file.truncate(self.filled).and_then(|()| file.sync());
        trimmed.map_err(|cause| self.fail("trim its log", &cause))
    }

    fn fail(&mut self, action: &str, cause: &io::Error) -> Error {
        self.broken = true;
        self.shared.fail(action, cause)
    }

    /// Seals the active segment and begins the next.
    fn roll(&mut self) -> Result<()> {
        if self.tail.end as usize == PREAMBLE {
            return Ok(());
        }
        self.trim()?;
        // The cleaner may have drawn on the reserve.
        self.short_of_space = true;
        let shared = self.shared.clone();
        let files = &shared.files;
        let name = SegmentName::original(shared.with(|state| state.segments.new_id()));
        let file = files.with_reserve(|| files.publish(&name.log(), |_| Ok(())));
        let segment = files.segment(name, file.map_err(|cause| refusal(&cause))?);
        files.disk.sync().map_err(|cause| self.fail("sync its directory", &cause))?;
        files.write_index(self.tail.segment.name, &std::mem::take(&mut self.tail.summary));
        shared.with(|state| {
            state.segments.insert(Segment::new(segment.clone(), PREAMBLE as u64));
            state.segments.active = name.id;
        });
        (self.tail.segment, self.tail.end, self.filled) =
            (segment, PREAMBLE as u32, PREAMBLE as u64);
        Ok(())
    }

    fn answer(&mut self, group: Group, result: &Result<()>) {
        let (id, now) = (self.tail.segment.name.id, time::now_millis());
        let mut batches = Vec::with_capacity(group.len());
        let notes = || group.iter().flat_map(|(write, _)| write.batch.notes());
        self.shared.with(|state| {
            if result.is_ok() {
                state.apply(id, notes(), now);
                if let Some(segment) = state.segments.by_id.get_mut(&id) {
                    segment.size = self.tail.end.into();
                }
            }
            group.iter().for_each(|(write, _)| write.conclude(state, result));
        });
        for (write, reply) in group {
            let _ = reply.send(result.clone());
            batches.push(write.batch);
        }
        if result.is_ok() {
            let notes = batches.iter().flat_map(Batch::notes);
            notes.for_each(|(slot, note)| self.tail.summary.push(slot, note));
        }
        self.shared.request_cleaning();
    }
}

fn refusal(cause: &io::Error) -> Error {
    Error::io(Reason::BrokerUnavailable, "write to the message log", cause)
}
