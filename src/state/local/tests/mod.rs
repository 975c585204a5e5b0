mod faults;
mod schedules;

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, time::Duration};

use proptest::prelude::*;
use redb::ReadableTableMetadata;
use tempfile::TempDir;

use super::*;
use crate::{
    disk::sim::SimDisk,
    message::time::now_millis,
    state::{
        conformance::{LATER, close, conformance_tests, define, join, mark},
        model::{self, Model},
    },
    testing::seeded,
};

/// Freezes a layer at every commit.
const TINY: usize = 1;

impl Local {
    pub fn simulated(disk: &SimDisk, layer_bytes: usize) -> Result<Self> {
        let (files, checksums) = (Arc::new(disk.clone()), Arc::default());
        Self::open_on(Disk { files, dir: "state".into(), checksums }, layer_bytes)
    }
}

struct Home {
    disk: Disk,
    _parent: TempDir,
}

impl Home {
    fn new() -> Self {
        let parent = TempDir::new().unwrap();
        Self { disk: Disk::new(&parent.path().join("state")).unwrap(), _parent: parent }
    }

    fn with_store(layer_bytes: usize) -> (Self, Local) {
        let home = Self::new();
        let state = home.open(layer_bytes);
        (home, state)
    }

    fn open(&self, layer_bytes: usize) -> Local {
        Local::open_on(self.disk.clone(), layer_bytes).unwrap()
    }

    fn refusal(&self) -> Error {
        Local::open(&self.disk.dir).err().unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.disk.dir.join(name)
    }

    fn last_journal(&self) -> PathBuf {
        self.path(&journal::file_name(journal::generations(&self.disk).unwrap().pop().unwrap()))
    }
}

/// Waits for `condition`, and spares the keeper its pause between retries.
async fn until(state: &Local, condition: impl Fn(&View) -> bool) {
    for _ in 0..30_000 {
        if condition(&state.view.read()) {
            return;
        }
        if state.view.read().stalled.is_some() {
            state.keeper.send(Signal::Flush).unwrap();
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    panic!("the store never got there");
}

fn is_flushed(view: &View) -> bool {
    view.frozen.is_none() && view.stalled.is_none() && view.snapshot.is_ok()
}

fn completed(keys: std::ops::Range<u32>, expires: i64) -> Vec<Change> {
    keys.map(|key| mark("t", &key.to_string(), Some(Mark::Completed), expires)).collect()
}

fn stored_blocks(view: &View) -> u64 {
    let transaction = &view.snapshot.as_ref().unwrap().transaction;
    let rows = |table| transaction.open_table(table).unwrap().len().unwrap();
    rows(runs::BLOCKS) + rows(runs::FILTERS)
}

mod in_memory {
    use super::*;
    conformance_tests!(Home::with_store(LAYER_BYTES));
}

mod flushed {
    use super::*;
    conformance_tests!(Home::with_store(TINY));
}

#[derive(Clone, Debug)]
enum Step {
    Commit(Vec<Change>),
    Reopen,
    /// A crash while this commit was written loses the byte at this place in it, and perhaps all after.
    Tear(Vec<Change>, prop::sample::Index, bool),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        12 => model::changes().prop_map(Step::Commit),
        1 => Just(Step::Reopen),
        1 => (model::changes(), any::<prop::sample::Index>(), any::<bool>())
            .prop_map(|(changes, place, cut)| Step::Tear(changes, place, cut)),
    ];
    prop::collection::vec(step, 20..50)
}

async fn tear(home: &Home, mut changes: Vec<Change>, place: prop::sample::Index, cut: bool) {
    let state = home.open(LAYER_BYTES);
    let mut before = None;
    changes.push(define(Kind::Setting, "a", Some("torn")));
    for commit in [vec![define(Kind::Setting, "unused", None)], changes] {
        before = journal::generations(&home.disk)
            .unwrap()
            .last()
            .map(|_| fs::read(home.last_journal()).unwrap());
        state.commit(&commit).await.unwrap();
    }
    drop(state);
    let (before, mut bytes) = (before.unwrap(), fs::read(home.last_journal()).unwrap());
    let written = (0..bytes.len()).filter(|&at| bytes[at] != *before.get(at).unwrap_or(&0));
    let lost = *place.get(&written.collect::<Vec<_>>());
    bytes[lost] = 0;
    bytes.truncate(if cut { lost } else { bytes.len() });
    fs::write(home.last_journal(), bytes).unwrap();
}

#[tokio::main(flavor = "current_thread")]
async fn follow(steps: Vec<Step>, layer_bytes: usize) {
    let (home, mut state) = Home::with_store(layer_bytes);
    let mut model = Model::default();
    for step in steps {
        match step {
            Step::Commit(changes) => {
                state.commit(&changes).await.unwrap();
                model.apply(changes);
            }
            Step::Reopen => {
                drop(state);
                state = home.open(layer_bytes);
            }
            Step::Tear(changes, place, cut) => {
                drop(state);
                tear(&home, changes, place, cut).await;
                state = home.open(layer_bytes);
            }
        }
        model.check(&state).await;
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 20, ..seeded(12) })]

    #[test]
    fn agrees_with_a_model_across_crashes(
        steps in steps(),
        layer_bytes in prop::sample::select(&[TINY, 2000, 30_000][..]),
    ) {
        follow(steps, layer_bytes);
    }
}

#[tokio::test]
async fn runs_are_merged_and_keep_every_entry() {
    let (_home, state) = Home::with_store(TINY);
    for batch in 0..40 {
        state.commit(&completed(batch * 100..batch * 100 + 100, LATER)).await.unwrap();
    }
    until(&state, |view| {
        let catalog = &view.snapshot.as_ref().unwrap().catalog;
        is_flushed(view) && catalog.runs("t").len() < 10 && catalog.garbage.is_empty()
    })
    .await;
    let marks = state.marks("t", (0..5000).map(|key| key.to_string()).collect(), 0).await.unwrap();
    assert!(marks.iter().enumerate().all(|(key, mark)| mark.is_some() == (key < 4000)));
}

#[tokio::test]
async fn the_filter_of_keys_grows_with_the_joins_and_misses_none() {
    let (home, mut state) = Home::with_store(TINY);
    let keys = Vec::from_iter([String::new()].into_iter().chain((1..600).map(|n| n.to_string())));
    for batch in keys.chunks(10) {
        let both = batch.iter().flat_map(|key| ["t", "u"].map(|name| join(name, key, None, None)));
        state.commit(&both.collect::<Vec<_>>()).await.unwrap();
    }
    for _ in 0..2 {
        state.commit(&[]).await.unwrap();
        until(&state, |view| is_flushed(view) && !view.join_keys.is_crowded()).await;
        for trigger in ["t", "u"] {
            assert!(state.joins(trigger, keys.clone()).await.unwrap().iter().all(Option::is_some));
        }
        let passing = keys.iter().filter(|key| state.view.read().join_keys.may_hold("v", key));
        assert!(passing.count() < keys.len() / 10);
        drop(state);
        state = home.open(TINY);
    }
}

#[tokio::test]
async fn a_join_that_opens_and_closes_in_one_layer_leaves_no_trace() {
    let (_home, state) = Home::with_store(LAYER_BYTES);
    state.commit(&[join("t", "k", None, None), close("t", "k")]).await.unwrap();
    assert_eq!(state.view.read().active.weight, 0);
}

#[tokio::test]
async fn expired_history_is_swept_with_no_further_commit() {
    let (_home, state) = Home::with_store(TINY);
    state.commit(&completed(0..1000, now_millis() + 1000)).await.unwrap();
    state.commit(&[]).await.unwrap();
    until(&state, |view| is_flushed(view) && stored_blocks(view) == 0).await;
}

#[tokio::test]
async fn forgotten_history_is_swept() {
    let (_home, state) = Home::with_store(TINY);
    state.commit(&completed(0..1000, LATER)).await.unwrap();
    state.commit(&[Change::Forget { trigger: "t".into() }]).await.unwrap();
    until(&state, |view| stored_blocks(view) > 0).await;
    state.commit(&[]).await.unwrap();
    until(&state, |view| stored_blocks(view) == 0).await;
}

#[tokio::test]
async fn damage_before_a_good_record_is_refused_untouched() {
    let (home, state) = Home::with_store(LAYER_BYTES);
    for key in 0..2 {
        state.commit(&completed(key..key + 1, LATER)).await.unwrap();
    }
    drop(state);
    let whole = fs::read(home.last_journal()).unwrap();
    for at in [0, 5, 9, 20] {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        fs::write(home.last_journal(), &bytes).unwrap();
        assert!(home.refusal().to_string().contains("bad record at byte 0"));
        assert_eq!(fs::read(home.last_journal()).unwrap(), bytes);
    }
}

#[tokio::test]
async fn a_missing_file_is_refused() {
    let (home, state) = Home::with_store(LAYER_BYTES);
    state.commit(&completed(0..1, LATER)).await.unwrap();
    drop(state);
    fs::rename(home.path("journal-1"), home.path("journal-2")).unwrap();
    assert!(home.refusal().to_string().contains("do not follow"));
    fs::remove_file(home.path("state.redb")).unwrap();
    assert!(home.refusal().to_string().contains("state.redb is missing"));
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let home = Home::new();
    fs::write(home.path("format"), "2\n").unwrap();
    assert_eq!(home.refusal().reason(), Reason::Unsupported);
    assert_eq!(fs::read_dir(&home.disk.dir).unwrap().count(), 1);
}

#[tokio::test]
async fn only_the_owner_can_read_the_files() {
    let (home, state) = Home::with_store(LAYER_BYTES);
    state.commit(&completed(0..1, LATER)).await.unwrap();
    let mode = |name| fs::metadata(home.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!([".", "format", "journal-1", "state.redb"].map(mode), [0o700, 0o600, 0o600, 0o600]);
}
