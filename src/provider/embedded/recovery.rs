//! Rebuilds the broker's memory from its directory.

use std::{collections::HashSet, io, sync::Arc};

use super::{
    catalog,
    files::{Files, INDEX, RESERVE, SegmentFile, SegmentName, TEMPORARY},
    record::{self, PREAMBLE, VERSION},
    scan::Scan,
    segments::Segment,
    shared::Limits,
    state::State,
    summary::Summary,
    writer::Tail,
};
use crate::{
    disk::Disk,
    error::{Error, Reason, Result},
    message::time,
};

pub fn recover(disk: Arc<dyn Disk>, limits: &Limits) -> Result<(Files, State, Tail)> {
    let names = disk.list().map_err(|cause| failure(&cause))?;
    let salt = read_salt(&*disk, &names)?;
    let recovered = Files::open(disk, salt, limits.reserve_bytes).and_then(|files| {
        let (state, tail) = replay(&files, &names)?;
        Ok((files, state, tail))
    });
    recovered.map_err(|cause| failure(&cause))
}

pub fn check_format(disk: &dyn Disk) -> Result<()> {
    read_salt(disk, &disk.list().map_err(|cause| failure(&cause))?).map(drop)
}

pub fn failure(cause: &io::Error) -> Error {
    Error::io(Reason::BrokerUnavailable, "open the message log", cause)
}

/// Checks every file's version, before anything is changed.
fn read_salt(disk: &dyn Disk, names: &[String]) -> Result<u64> {
    let is_data =
        |name: &str| SegmentName::parse(name).is_some() || catalog::parse_name(name).is_some();
    let mut salt = None;
    // The reserve comes last, so that it counts only when no other preamble is intact.
    let data = names.iter().filter(|name| is_data(name));
    for name in data.clone().chain(names.iter().filter(|name| *name == RESERVE)) {
        let mut bytes = [0; PREAMBLE];
        disk.open(name).and_then(|file| file.read(&mut bytes, 0)).map_err(|e| failure(&e))?;
        match record::parse_preamble(&bytes) {
            Some((VERSION, found)) => salt = salt.or(Some(found)),
            Some((version, _)) => {
                return Err(Reason::Unsupported.because(format!(
                    "the message log has format {version}, and this program reads format \
                     {VERSION}; run the version of triggerd that wrote it"
                )));
            }
            None => {}
        }
    }
    if salt.is_none() && data.count() > 0 {
        let text = "no file of the message log has an intact start; restore it or move it away";
        return Err(Reason::Internal.because(text));
    }
    Ok(salt.unwrap_or_else(rand::random))
}

/// Deletes what a crash left half done, and returns the sealed segments in the log's order and
/// the active one.
fn tidy(files: &Files, names: &[String]) -> io::Result<(Vec<SegmentName>, SegmentName)> {
    let mut found: Vec<_> = names.iter().filter_map(|name| SegmentName::parse(name)).collect();
    found.sort_unstable_by_key(|name| (name.first, std::cmp::Reverse(name.id)));
    let mut segments: Vec<SegmentName> = Vec::new();
    for name in found {
        if segments.last().is_some_and(|last| last.replaces(&name)) {
            files.disk.remove(&name.log())?;
        } else {
            segments.push(name);
        }
    }
    let active = segments.pop_if(|last| *last == SegmentName::original(last.id));
    let indexes: HashSet<_> = segments.iter().map(SegmentName::index).collect();
    for name in names {
        if name.ends_with(TEMPORARY) || name.ends_with(INDEX) && !indexes.contains(name) {
            files.disk.remove(name)?;
        }
    }
    if let Some(active) = active {
        return Ok((segments, active));
    }
    let active = SegmentName::original(segments.iter().map(|s| s.id).max().unwrap_or(0) + 1);
    files.with_reserve(|| files.publish(&active.log(), |_| Ok(())))?;
    Ok((segments, active))
}

fn replay(files: &Files, names: &[String]) -> io::Result<(State, Tail)> {
    let (sealed, active) = tidy(files, names)?;
    let mut state = State::default();
    for id in names.iter().filter_map(|name| catalog::parse_name(name)) {
        let (topic, subscriber) = catalog::load(files, id)?;
        state.subscribe(&topic, subscriber);
    }
    files.disk.sync()?;

    // The active segment is read whole, so it goes first, while the index takes no memory.
    let active = files.open_segment(active)?;
    let Scan { summary, end, .. } = files.scan(&active, false)?;
    active.file.truncate(end as u64)?;
    // After a kill, the last records may be in the page cache only.
    active.file.sync()?;

    let now = time::now_millis();
    let mut apply = |segment: &Arc<SegmentFile>, summary: &Summary| {
        state.segments.insert(Segment::new(segment.clone(), segment.file.size()?));
        state.apply(segment.name.id, summary.notes(), now);
        io::Result::Ok(())
    };
    for name in sealed {
        let segment = files.open_segment(name)?;
        apply(&segment, &files.summary(&segment)?)?;
    }
    apply(&active, &summary)?;
    state.segments.active = active.name.id;
    state.sweep_queues();
    let last_sequence = state.segments.last_sequence();
    Ok((state, Tail { segment: active, summary, end: end as u32, last_sequence }))
}
