use std::{
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use proptest::prelude::*;
use redb::ReadableTableMetadata;
use tempfile::TempDir;

use super::*;
use crate::{
    message::time::now_millis,
    state::{
        conformance::{LATER, conformance_tests, define, mark, mark_of},
        model::{self, Model},
    },
    testing::seeded,
};

/// Freezes a layer at every commit.
const TINY: usize = 1;

#[derive(Debug, Default)]
pub struct Faults {
    /// How many more writes succeed before the disk is full.
    room: Mutex<Option<u32>>,
    syncs_fail: AtomicBool,
}

impl Faults {
    /// On a full disk, half of a write gets through.
    pub fn before_write(&self, file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
        match &mut *self.room.lock() {
            Some(0) if offset > 0 || bytes.len() > 512 || file.metadata()?.len() == 0 => {
                file.write_all_at(&bytes[..bytes.len() / 2], offset)?;
                return Err(io::ErrorKind::StorageFull.into());
            }
            Some(room) => *room = room.saturating_sub(1),
            None => {}
        }
        Ok(())
    }

    pub fn before_sync(&self) -> io::Result<()> {
        if self.syncs_fail.load(SeqCst) { Err(io::Error::other("bad sector")) } else { Ok(()) }
    }
}

struct Home {
    disk: Disk,
    _parent: TempDir,
}

impl Home {
    fn new() -> Self {
        let parent = TempDir::new().unwrap();
        Self { disk: Disk::new(&parent.path().join("state")), _parent: parent }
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
        Local::open(self.disk.dir()).err().unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.disk.dir().join(name)
    }

    fn last_journal(&self) -> PathBuf {
        self.path(&journal::file_name(journal::generations(&self.disk).unwrap().pop().unwrap()))
    }

    fn set_room(&self, writes: Option<u32>) {
        *self.disk.faults.room.lock() = writes;
    }
}

/// Waits for `condition`, and spares the keeper its pause between retries.
async fn until(state: &Local, condition: impl Fn(&View) -> bool) {
    for _ in 0..12_000 {
        if condition(&state.view.read()) {
            return;
        }
        if state.view.read().stalled.is_some() {
            state.keeper.send(Signal::Flush).unwrap();
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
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
    /// The disk fills after this many writes, amid these commits.
    Fill(u32, Vec<Vec<Change>>),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        12 => model::changes().prop_map(Step::Commit),
        1 => Just(Step::Reopen),
        1 => (model::changes(), any::<prop::sample::Index>(), any::<bool>())
            .prop_map(|(changes, place, cut)| Step::Tear(changes, place, cut)),
        1 => (0..30_u32, prop::collection::vec(model::changes(), 3))
            .prop_map(|(room, commits)| Step::Fill(room, commits)),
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
        state.commit(commit).await.unwrap();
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
                state.commit(changes.clone()).await.unwrap();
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
            Step::Fill(room, commits) => {
                home.set_room(Some(room));
                for changes in commits {
                    match state.commit(changes.clone()).await {
                        Ok(()) => model.apply(changes),
                        Err(error) => assert_eq!(error.reason(), Reason::DiskFull, "{error}"),
                    }
                }
                // A crash at this moment: nothing more reaches the disk.
                drop(state);
                home.set_room(None);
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
async fn a_full_disk_refuses_commits_until_there_is_space() {
    for room in [0, 1, 2, 4, 8, 16] {
        let (home, state) = Home::with_store(TINY);
        state.commit(vec![define(Kind::Trigger, "t", Some("kept"))]).await.unwrap();
        home.set_room(Some(room));
        let mut refused = 0;
        let error = loop {
            match state.commit(completed(refused..refused + 1, LATER)).await {
                Ok(()) => refused += 1,
                Err(error) => break error,
            }
        };
        assert_eq!(error.reason(), Reason::DiskFull, "{error}");
        assert_eq!(state.definitions(Kind::Trigger).await.unwrap()[0].1, "kept");

        home.set_room(None);
        until(&state, is_flushed).await;
        state.commit(completed(100..101, LATER)).await.unwrap();
        for key in (0..=refused).chain([100]) {
            let found = mark_of(&state, "t", &key.to_string(), 0).await;
            assert_eq!(found.is_some(), key != refused, "key {key} with room {room}");
        }
    }
}

#[tokio::test]
async fn a_failed_sync_is_never_confirmed() {
    let (home, state) = Home::with_store(LAYER_BYTES);
    home.disk.faults.syncs_fail.store(true, SeqCst);
    let error = state.commit(completed(0..1, LATER)).await.unwrap_err();
    assert_eq!(error.reason(), Reason::OutcomeUnknown);
    home.disk.faults.syncs_fail.store(false, SeqCst);
    state.commit(completed(1..2, LATER)).await.unwrap();
    drop(state);
    let marks = home.open(LAYER_BYTES).marks("t", vec!["0".into(), "1".into()], 0).await;
    assert_eq!(marks.unwrap(), [None, Some(Mark::Completed)]);
}

#[tokio::test]
async fn runs_are_merged_and_keep_every_entry() {
    let (_home, state) = Home::with_store(TINY);
    for batch in 0..40 {
        state.commit(completed(batch * 100..batch * 100 + 100, LATER)).await.unwrap();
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
async fn expired_history_is_swept_with_no_further_commit() {
    let (_home, state) = Home::with_store(TINY);
    state.commit(completed(0..1000, now_millis() + 1000)).await.unwrap();
    state.commit(vec![]).await.unwrap();
    until(&state, |view| is_flushed(view) && stored_blocks(view) == 0).await;
}

#[tokio::test]
async fn forgotten_history_is_swept() {
    let (_home, state) = Home::with_store(TINY);
    state.commit(completed(0..1000, LATER)).await.unwrap();
    state.commit(vec![Change::Forget { trigger: "t".into() }]).await.unwrap();
    until(&state, |view| stored_blocks(view) > 0).await;
    state.commit(vec![]).await.unwrap();
    until(&state, |view| stored_blocks(view) == 0).await;
}

#[tokio::test]
async fn damage_before_a_good_record_is_refused_untouched() {
    let (home, state) = Home::with_store(LAYER_BYTES);
    for key in 0..2 {
        state.commit(completed(key..key + 1, LATER)).await.unwrap();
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
    state.commit(completed(0..1, LATER)).await.unwrap();
    drop(state);
    fs::rename(home.path("journal-1"), home.path("journal-2")).unwrap();
    assert!(home.refusal().to_string().contains("do not follow"));
    fs::remove_file(home.path("state.redb")).unwrap();
    assert!(home.refusal().to_string().contains("state.redb is missing"));
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let home = Home::new();
    fs::create_dir(home.disk.dir()).unwrap();
    fs::write(home.path("format"), "2\n").unwrap();
    assert_eq!(home.refusal().reason(), Reason::Unsupported);
    assert_eq!(fs::read_dir(home.disk.dir()).unwrap().count(), 1);
}

#[tokio::test]
async fn only_the_owner_can_read_the_files() {
    let (home, state) = Home::with_store(LAYER_BYTES);
    state.commit(completed(0..1, LATER)).await.unwrap();
    let mode = |name| fs::metadata(home.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!([".", "format", "journal-1", "state.redb"].map(mode), [0o700, 0o600, 0o600, 0o600]);
}
