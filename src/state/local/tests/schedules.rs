//! Random commits on a faulty disk, compared with a model of what must survive.

use std::collections::BTreeMap;

use rand::RngExt;

use super::*;
use crate::{
    disk::schedule::{self, MISMATCH, Schedule},
    state::conformance::{close, join, part},
};

const JOIN_KEYS: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Table {
    Definitions,
    History,
    Joins,
}

/// A number under each key: a definition's value, a join part's body, or 1 for a completed mark.
type Facts = BTreeMap<(Table, u32), u32>;

#[derive(Clone, Copy)]
enum Edit {
    Set(Table, u32, Option<u32>),
    Forget,
}

impl Edit {
    fn change(&self) -> Change {
        let Self::Set(table, key, value) = *self else {
            return Change::Forget { trigger: "t".into() };
        };
        let (key, text) = (key.to_string(), value.map(|value| value.to_string()));
        let progress = value.map(|value| if value == 1 { Mark::Completed } else { Mark::Started });
        match (table, text.as_deref()) {
            (Table::Definitions, text) => define(Kind::Trigger, &key, text),
            (Table::History, _) => mark("t", &key, progress, LATER),
            (Table::Joins, Some(text)) => join("t", &key, None, Some(part("s", text, false))),
            (Table::Joins, None) => close("t", &key),
        }
    }
}

fn apply(facts: &mut Facts, edits: &[Edit]) {
    for edit in edits {
        match *edit {
            Edit::Set(table, key, Some(value)) => _ = facts.insert((table, key), value),
            Edit::Set(table, key, None) => _ = facts.remove(&(table, key)),
            Edit::Forget => facts.retain(|key, _| key.0 == Table::Definitions),
        }
    }
}

struct Run {
    schedule: Schedule,
    disk: SimDisk,
    layer_bytes: usize,
    mark_keys: u32,
    model: Facts,
    /// The commits since the last confirmed one whose outcome is unknown, in order.
    doubts: Vec<Vec<Edit>>,
}

impl Run {
    fn edits(&mut self) -> Vec<Edit> {
        let rng = &mut self.schedule.rng;
        let first = rng.random_range(0..self.mark_keys);
        let marks = (first..self.mark_keys).take(self.mark_keys as usize / 3);
        let mut edits = Vec::from_iter(rng.random_bool(0.02).then_some(Edit::Forget));
        let progress = rng.random_bool(0.85).then(|| rng.random_range(0..2));
        edits.extend(marks.map(|key| Edit::Set(Table::History, key, progress)));
        for table in [Table::Definitions, Table::Joins] {
            let value = rng.random_bool(0.7).then(|| rng.random());
            edits.push(Edit::Set(table, rng.random_range(0..JOIN_KEYS), value));
        }
        edits
    }

    /// The commits may share a record.
    async fn commit(&mut self, state: &Local, count: usize) -> Result<()> {
        let mut commits = Vec::new();
        for _ in 0..count {
            let edits = self.edits();
            commits
                .push((state.commit(&edits.iter().map(Edit::change).collect::<Vec<_>>()), edits));
        }
        let mut outcome = Ok(());
        for (confirmation, edits) in commits {
            let result = confirmation.await;
            match &result {
                Ok(()) => {
                    apply(&mut self.model, &edits);
                    self.doubts.clear();
                    self.schedule.tally.add("confirmed writes", 1);
                }
                Err(error) if error.reason() == Reason::OutcomeUnknown => self.doubts.push(edits),
                Err(_) => self.schedule.tally.add("refused writes", 1),
            }
            outcome = outcome.and(result);
        }
        outcome
    }

    async fn work(&mut self, state: &Local) {
        for _ in 0..8 {
            let count = self.schedule.rng.random_range(1..3);
            let Err(error) = self.commit(state, count).await else { continue };
            if !self.schedule.survives(&self.disk, &error) {
                return;
            }
            let relieved = self.schedule.makes_room(&self.disk);
            if self.disk.machine().capacity.is_none() {
                until(state, |view| is_flushed(view) || self.disk.is_broken()).await;
            }
            if relieved && let Err(error) = self.commit(state, 1).await {
                assert!(self.disk.is_broken(), "it fails on a sound disk: {error}");
            }
            // It cannot be read while redb is closed.
            if let Ok(found) = self.read(state).await {
                assert!(found == self.model, "{MISMATCH}: {found:?}\nis not {:?}", self.model);
            }
        }
    }

    async fn read(&self, state: &Local) -> Result<Facts> {
        let number = |text: &[u8]| String::from_utf8_lossy(text).parse().expect(MISMATCH);
        let keys = |count: u32| (0..count).map(|key| key.to_string()).collect();
        let mut found = Facts::new();
        for (name, value) in state.definitions(Kind::Trigger).await? {
            found.insert((Table::Definitions, number(name.as_bytes())), number(&value));
        }
        for (key, mark) in (0..).zip(state.marks("t", keys(self.mark_keys), 0).await?) {
            found
                .extend(mark.map(|mark| ((Table::History, key), (mark == Mark::Completed).into())));
        }
        for (key, parts) in (0..).zip(state.parts("t", keys(JOIN_KEYS)).await?) {
            assert!(parts.len() <= 1, "{MISMATCH}: a part is there twice");
            found
                .extend(parts.iter().map(|part| ((Table::Joins, key), number(&part.message.body))));
        }
        Ok(found)
    }

    async fn start(&mut self) -> Local {
        let layer_bytes = self.layer_bytes;
        let open = async |disk: &SimDisk| Local::simulated(disk, layer_bytes);
        let state = self.schedule.start(&mut self.disk, 30, open).await;
        let found = self.read(&state).await.expect(MISMATCH);
        let mut possible = vec![self.model.clone()];
        for doubt in std::mem::take(&mut self.doubts) {
            let mut with_it = possible.clone();
            with_it.iter_mut().for_each(|facts| apply(facts, &doubt));
            possible.extend(with_it);
        }
        assert!(possible.contains(&found), "{MISMATCH}: {found:?}\nis not {:?}", self.model);
        self.model = found;
        state
    }
}

async fn follow(mut schedule: Schedule) {
    let mut run = Run {
        disk: schedule.disk(512),
        layer_bytes: [TINY, 1500, 3000][schedule.rng.random_range(0..3)],
        // With many, a merge takes several steps.
        mark_keys: if schedule.rng.random_bool(0.05) { 360 } else { 12 },
        schedule,
        model: Facts::new(),
        doubts: Vec::new(),
    };
    for _ in 0..2 {
        let state = run.start().await;
        run.schedule.arm(&run.disk, 90);
        run.work(&state).await;
        run.schedule.crash(&mut run.disk);
    }
    let state = run.start().await;
    let before_last = run.model.clone();
    run.commit(&state, 1).await.unwrap();
    run.schedule.crash(&mut run.disk);

    if run.schedule.rng.random_bool(0.3) {
        let state = run.start().await;
        let flip = run.schedule.flip(&run.disk, |path| path == "state.redb");
        return match run.read(&state).await {
            Ok(found) => assert!(found == run.model, "{MISMATCH}: {} was served", flip.place),
            Err(_) => run.schedule.tally.add("reads refused for a flip", 1),
        };
    }
    let flip = run.schedule.flip(&run.disk, |_| true);
    let Ok(state) = Local::simulated(&run.disk, run.layer_bytes) else {
        return run.schedule.tally.add("flips that refused a start", 1);
    };
    let found = run.read(&state).await.expect(&flip.place);
    if found != run.model {
        assert!(found == before_last, "{MISMATCH}: {} was served", flip.place);
        flip.check_set_aside(&run.disk, []);
        run.schedule.tally.add("flips that were set aside", 1);
    }
}

#[test]
fn survives_crash_schedules() {
    schedule::run("the state store", follow);
}

#[test]
fn the_model_notices_a_skipped_sync() {
    schedule::check_notices_skipped_syncs(|path| path.contains("journal-"), follow);
    schedule::check_notices_skipped_syncs(|path| path.ends_with("state.redb"), follow);
}
