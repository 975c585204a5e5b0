//! Replaces neighbouring sealed segments with one that holds only what is still needed of them.
//!
//! The new segment takes their place in the log's order and messages keep their sequence numbers,
//! so tags and later marks stay valid, and the writer carries on meanwhile.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    ops::RangeInclusive,
    sync::Arc,
};

use prost::Message as _;

use super::{
    files::{SegmentFile, SegmentName},
    reader::Plan,
    record::{self, Address, Batch, LANES, Note, PREAMBLE, REMOVED, Slot},
    segments::Segment,
    shared::Shared,
    summary::Summary,
};
use crate::provider::Tag;

const FLUSH_BYTES: usize = 1 << 20;
/// Room for the marks and the file system's own blocks.
const SLACK_SHARE: u64 = 256;

/// One backlog's claim on a message.
struct Survivor {
    tag: Tag,
    len: u32,
    /// A position in [`Survivors::backlogs`].
    backlog: u32,
    deliveries: u16,
}

impl Survivor {
    fn sequence(&self) -> u64 {
        record::sequence_of(self.tag)
    }
}

/// The unacknowledged messages of some segments, in the log's order.
#[derive(Default)]
pub struct Survivors {
    backlogs: Vec<(u64, Address)>,
    claims: Vec<Survivor>,
    sequences: Option<RangeInclusive<u64>>,
}

impl Survivors {
    /// Takes the lock for one backlog at a time.
    pub fn of(shared: &Shared, run: &[SegmentName]) -> Self {
        let (sequences, ids) = shared.with(|state| {
            let segments = run.iter().filter_map(|name| state.segments.by_id.get(&name.id));
            let ranges = segments.filter_map(|segment| segment.sequences.clone());
            let span = ranges.reduce(|first, last| *first.start()..=*last.end());
            (span, Vec::from_iter(state.backlogs.keys().copied()))
        });
        let Some(sequences) = sequences else { return Self::default() };
        let (mut backlogs, mut claims) = (Vec::new(), Vec::new());
        for id in ids {
            shared.with(|state| {
                let Some(queue) = state.backlogs.get(&id) else { return };
                let (before, backlog) = (claims.len(), backlogs.len() as u32);
                let lanes = (0..LANES).map(|lane| record::lane_tags(lane, &sequences));
                claims.extend(lanes.flat_map(|tags| queue.entries.range(tags)).map(|found| {
                    let (len, deliveries) = (found.entry.len(), found.entry.deliveries);
                    Survivor { tag: found.tag, len, backlog, deliveries }
                }));
                if claims.len() > before {
                    backlogs.push((id, queue.address.clone()));
                }
            });
        }
        claims.sort_unstable_by_key(|claim| (claim.sequence(), claim.backlog));
        Self { backlogs, claims, sequences: Some(sequences) }
    }

    pub fn bytes(&self) -> u64 {
        self.claims.chunk_by(|a, b| a.tag == b.tag).map(|alike| u64::from(alike[0].len)).sum()
    }

    fn claims_on(&self, sequence: u64) -> &[Survivor] {
        let rest = &self.claims[self.claims.partition_point(|c| c.sequence() < sequence)..];
        &rest[..rest.partition_point(|claim| claim.sequence() == sequence)]
    }

    fn address(&self, claim: &Survivor) -> &Address {
        &self.backlogs[claim.backlog as usize].1
    }
}

/// Each marked message's number of deliveries, or [`REMOVED`].
type Marks = BTreeMap<Address, BTreeMap<Tag, u16>>;

/// The segment being written.
struct Output {
    segment: Arc<SegmentFile>,
    summary: Summary,
    batch: Batch,
    /// Those of the messages in `batch`.
    sequences: Vec<u64>,
    /// The messages written so far.
    slots: Vec<Slot>,
    end: u32,
}

impl Output {
    fn flush(&mut self) -> io::Result<()> {
        let (mut batch, start) = (std::mem::take(&mut self.batch), self.end);
        let messages = self.sequences.len();
        let mut sequences = self.sequences.drain(..);
        self.end =
            batch.place(self.segment.stamper, start, false, || sequences.next().unwrap_or(0));
        self.slots.extend(batch.notes().take(messages).map(|(slot, _)| slot));
        batch.notes().for_each(|(slot, note)| self.summary.push(slot, note));
        self.segment.file.write(&[batch.bytes()], start.into())
    }
}

/// Returns the new segment's id, or `None` if the disk has no room for it.
pub fn rewrite(shared: &Shared, run: &[SegmentName]) -> io::Result<Option<u64>> {
    let (Some(first), Some(last)) = (run.first(), run.last()) else { return Ok(None) };
    let old: Vec<_> = run.iter().map(|name| name.id).collect();
    let (id, as_of, inputs, marked) = shared.with(|state| {
        let id = state.segments.new_id();
        let segments = &state.segments.by_id;
        let inputs = old.iter().filter_map(|id| segments.get(id));
        let earlier =
            inputs.clone().flat_map(|input| &input.marks_on).filter(|id| !old.contains(id));
        let marked: BTreeMap<_, _> =
            earlier.filter_map(|id| Some((*id, segments.get(id)?.sequences.clone()?))).collect();
        (id, state.segments.active, Vec::from_iter(inputs.map(|input| input.file.clone())), marked)
    });
    let survivors = Survivors::of(shared, run);
    let files = &shared.files;
    if !files.make_room(survivors.bytes() + shared.limits.reserve_bytes / SLACK_SHARE)? {
        return Ok(None);
    }
    let name = SegmentName { first: first.first, last: last.last, id };
    let (plan, marks) = gather(shared, &inputs, &survivors, &Vec::from_iter(marked.values()))?;
    let mut written = None;
    files.publish(&name.log(), |file| {
        let segment = files.segment(name, file.clone());
        written = Some(copy(shared, segment, &plan, &survivors, marks)?);
        Ok(())
    })?;
    let Some(output) = written else { return Ok(None) };
    shared.sync_directory().map_err(io::Error::other)?;
    files.write_index(name, &output.summary);
    switch(shared, &output, &survivors, marked.into_keys().collect());
    shared.with(|state| state.segments.replace(&old, id, as_of));
    delete(shared, run)?;
    Ok(Some(id))
}

/// Finds the survivors' records, and the marks to keep: the survivors' own counts, and those on
/// the `earlier` messages that other segments still hold.
fn gather(
    shared: &Shared,
    inputs: &[Arc<SegmentFile>],
    survivors: &Survivors,
    earlier: &[&RangeInclusive<u64>],
) -> io::Result<(Plan, Marks)> {
    let (mut plan, mut marks) = (Plan::default(), Marks::new());
    let mut note = Note::default();
    for input in inputs {
        for (slot, encoded) in shared.files.summary(input)?.notes() {
            note.clear();
            note.merge(encoded)?;
            if !note.is_mark() {
                if !survivors.claims_on(slot.sequence).is_empty() {
                    plan.push(input, slot, false);
                }
                continue;
            }
            let is_earlier =
                |&tag: &Tag| earlier.iter().any(|range| range.contains(&record::sequence_of(tag)));
            let (kept, new) = (marks.entry(note.address()).or_default(), note.deliveries as u16);
            for tag in note.marked().filter(is_earlier) {
                let known = kept.entry(tag).or_insert(new);
                *known =
                    if *known == REMOVED || new == REMOVED { REMOVED } else { new.max(*known) };
            }
        }
    }
    for claim in survivors.claims.iter().filter(|claim| claim.deliveries > 0) {
        let kept = marks.entry(survivors.address(claim).clone()).or_default();
        kept.insert(claim.tag, claim.deliveries);
    }
    Ok((plan, marks))
}

fn copy(
    shared: &Shared,
    segment: Arc<SegmentFile>,
    plan: &Plan,
    survivors: &Survivors,
    marks: Marks,
) -> io::Result<Output> {
    let mut output = Output {
        segment,
        summary: Summary::default(),
        batch: Batch::default(),
        sequences: Vec::new(),
        slots: Vec::new(),
        end: PREAMBLE as u32,
    };
    plan.read(true, |raw| {
        let Some((note, payload)) = raw.verify() else {
            raw.set_aside(shared);
            return Ok(());
        };
        let mut note = Note::decode(note)?;
        let claims = survivors.claims_on(raw.slot.sequence).iter();
        note.subscriptions.clear();
        note.subscriptions.extend(claims.filter_map(|claim| match survivors.address(claim) {
            Address::Subscription(id) => Some(id),
            Address::Queue(_) => None,
        }));
        output.batch.push(&note.encode_to_vec(), |bytes| bytes.extend_from_slice(payload));
        output.sequences.push(raw.slot.sequence);
        if output.batch.bytes().len() < FLUSH_BYTES {
            Ok(())
        } else if shared.chores.lock().stopped {
            Err(io::ErrorKind::Interrupted.into())
        } else {
            output.flush()
        }
    })?;
    for (address, kept) in marks {
        output.batch.push_counts(&address, kept.into_iter().map(|(tag, n)| (n, tag)).collect());
    }
    output.flush().map(|()| output)
}

/// Points the survivors at the new segment.
fn switch(shared: &Shared, output: &Output, survivors: &Survivors, marks_on: BTreeSet<u64>) {
    let id = output.segment.name.id;
    let mut segment =
        Segment { marks_on, ..Segment::new(output.segment.clone(), output.end.into()) };
    segment.add(&output.slots, 0);
    shared.with(|state| state.segments.insert(segment));
    let Some(sequences) = &survivors.sequences else { return };
    let is_copied = |claim: &&Survivor| {
        output.slots.binary_search_by_key(&claim.sequence(), |slot| slot.sequence).is_ok()
    };
    for damaged in survivors.claims.iter().filter(|claim| !is_copied(claim)) {
        let backlog = survivors.backlogs[damaged.backlog as usize].0;
        shared.with(|state| state.remove(backlog, [damaged.tag]));
    }
    for (backlog, _) in &survivors.backlogs {
        shared.with(|state| {
            let Some(queue) = state.backlogs.get_mut(backlog) else { return };
            let lanes = (0..LANES).map(|lane| record::lane_tags(lane, sequences));
            let moved = lanes.map(|tags| queue.entries.relocate(tags, id, &output.slots));
            let bytes: u64 = moved.sum();
            state.segments.by_id.entry(id).and_modify(|segment| {
                segment.written += bytes;
                segment.live += bytes;
            });
        });
    }
}

/// Deletes segments durably. If one might come back, the marks on it would have to stay, so a
/// failure stops the broker.
pub fn delete(shared: &Shared, names: &[SegmentName]) -> io::Result<()> {
    let files = &shared.files;
    let mut doomed = names.iter().flat_map(|name| [name.index(), name.log()]);
    let deleted = doomed.try_for_each(|file| files.remove_if_present(&file));
    deleted
        .and_then(|()| files.disk.sync())
        .map_err(|cause| io::Error::other(shared.fail("delete a segment", &cause)))
}
