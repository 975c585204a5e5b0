//! A follower on real files, with each kind of rotation.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use globset::Glob;
use proptest::{prelude::*, test_runner::RngSeed};
use tempfile::TempDir;

use super::{
    Settings,
    follower::{Follower, SURVEY_INTERVAL},
    ledger::{Ledger, Receipt},
};
use crate::{
    message::Destination,
    provider::{
        Credit,
        source::{Item, framing::Lines},
    },
};

struct Rig {
    dir: TempDir,
    running: Option<(Follower, Arc<Ledger>)>,
    rotations: u32,
    linger: Duration,
}

impl Rig {
    fn new() -> Self {
        Self::lingering(Duration::from_secs(3600))
    }

    fn lingering(linger: Duration) -> Self {
        let mut rig = Self { dir: TempDir::new().unwrap(), running: None, rotations: 0, linger };
        rig.start();
        rig
    }

    fn path(&self, number: u32) -> PathBuf {
        self.dir.path().join(if number == 0 { "app".into() } else { format!("app.{number}") })
    }

    fn start(&mut self) -> &mut (Follower, Arc<Ledger>) {
        let (dir, linger) = (self.dir.path(), self.linger);
        self.running.get_or_insert_with(|| {
            let settings = Settings {
                dir: dir.into(),
                name: "app".into(),
                rotated: Glob::new("app.[0-9]*").unwrap().compile_matcher(),
                lines: Lines::new(4096, None),
                from_end: false,
                flush_after: Duration::from_secs(3600),
                linger,
                poll_interval: Duration::ZERO,
            };
            let (ledger, is_new) =
                Ledger::open(&dir.join("state"), &Destination::queue("a")).unwrap();
            let ledger = Arc::new(ledger);
            (Follower::open(settings, ledger.clone(), is_new).unwrap(), ledger)
        })
    }

    fn append(&self, number: u32, text: &str) {
        let mut file = File::options().create(true).append(true).open(self.path(number)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    fn shift(&mut self) {
        self.append(0, "");
        for number in (1..=self.rotations).rev() {
            fs::rename(self.path(number), self.path(number + 1)).unwrap();
        }
        self.rotations += 1;
    }

    fn rename(&mut self) {
        self.shift();
        fs::rename(self.path(0), self.path(1)).unwrap();
    }

    fn copy(&mut self) {
        self.shift();
        fs::copy(self.path(0), self.path(1)).unwrap();
    }

    fn truncate(&self) {
        File::create(self.path(0)).unwrap();
    }

    fn read(&mut self, count: usize) -> Vec<Item<Receipt>> {
        self.start().0.read(Credit { count, bytes: usize::MAX }).unwrap()
    }

    fn acknowledge(&mut self, items: impl IntoIterator<Item = Item<Receipt>>) {
        let receipts: Vec<_> = items.into_iter().map(|item| item.receipt).collect();
        self.start().1.acknowledge(&receipts).unwrap();
    }

    /// Reads and acknowledges all there is.
    fn drain(&mut self) -> Vec<String> {
        let items = self.read(usize::MAX);
        let texts = items.iter().map(text).collect();
        self.acknowledge(items);
        texts
    }
}

fn text(item: &Item<Receipt>) -> String {
    String::from_utf8(item.message.body.to_vec()).unwrap()
}

#[test]
fn a_writer_may_go_on_in_a_renamed_or_deleted_file() {
    let mut rig = Rig::new();
    rig.append(0, "one\ntw");
    assert_eq!(rig.drain(), ["one"]);
    let mut writer = File::options().append(true).open(rig.path(0)).unwrap();
    rig.rename();
    rig.append(0, "new\n");
    assert_eq!(rig.drain(), ["new"]);
    writer.write_all(b"o\n").unwrap();
    assert_eq!(rig.drain(), ["two"]);
    fs::remove_file(rig.path(1)).unwrap();
    writer.write_all(b"three\n").unwrap();
    assert_eq!(rig.drain(), ["three"]);
}

#[test]
fn a_file_that_was_deleted_or_renamed_during_a_long_pause_is_read_to_its_end() {
    for deleted in [true, false] {
        let mut rig = Rig::lingering(Duration::ZERO);
        rig.append(0, "a\n");
        rig.drain();
        rig.append(0, "b\n");
        rig.rename();
        if deleted {
            fs::remove_file(rig.path(1)).unwrap();
        }
        rig.append(0, "c\n");
        std::thread::sleep(SURVEY_INTERVAL);
        assert_eq!(rig.drain(), ["b", "c"]);
    }
}

#[test]
fn files_rotated_while_it_was_down_come_in_order() {
    let mut rig = Rig::new();
    rig.append(0, "a\n");
    rig.drain();
    rig.running = None;
    for text in ["b\n", "c\n", "d\n"] {
        rig.append(0, text);
        rig.rename();
    }
    rig.append(0, "e\n");
    fs::write(rig.dir.path().join("app.9.gz"), "packed\n").unwrap();
    assert_eq!(rig.drain(), ["b", "c", "d", "e"]);
}

#[test]
fn a_file_rewritten_to_any_size_is_read_from_its_start() {
    let banner = format!("{}\n", "=".repeat(2000));
    for down in [false, true] {
        let mut rig = Rig::new();
        for text in ["first\n", "other\n", "a longer one\n", "x\n"] {
            rig.truncate();
            rig.append(0, &format!("{banner}{text}"));
            rig.running.take_if(|_| down);
            assert_eq!(rig.drain(), [banner.trim(), text.trim()]);
        }
    }
}

#[test]
fn a_copy_is_not_read_twice_even_if_it_lacks_the_last_lines() {
    let mut rig = Rig::new();
    rig.append(0, &format!("{}\n", "a".repeat(2000)));
    rig.drain();
    rig.copy();
    rig.running = None;
    rig.append(0, "between\n");
    assert_eq!(rig.drain(), ["between"]);
    rig.truncate();
    rig.append(0, "after\n");
    assert_eq!(rig.drain(), ["after"]);
    rig.running = None;
    assert!(rig.drain().is_empty());
}

#[derive(Clone, Debug)]
enum Step {
    Write(usize),
    WriteToOld,
    Rename,
    CopyTruncate,
    Read(usize),
    /// Those that are held whose position is a multiple of this.
    Acknowledge(usize),
    Crash,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (1..6usize).prop_map(Step::Write),
        1 => Just(Step::WriteToOld),
        1 => Just(Step::Rename),
        1 => Just(Step::CopyTruncate),
        4 => (1..9usize).prop_map(Step::Read),
        2 => (1..4usize).prop_map(Step::Acknowledge),
        1 => Just(Step::Crash),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn each_line_is_acknowledged_exactly_once_and_keeps_its_id(
        steps in prop::collection::vec(step(), 0..40),
        linger in prop::sample::select(&[0, 3600][..]),
    ) {
        let mut rig = Rig::lingering(Duration::from_secs(linger));
        let (mut written, mut acknowledged, mut held) = (Vec::new(), Vec::new(), Vec::new());
        let mut ids = BTreeMap::new();
        let mut write = |rig: &Rig, file| {
            let line = format!("{:03}{}", written.len(), "x".repeat(written.len() % 4 * 200));
            rig.append(file, &format!("{line}\n"));
            written.push(line);
        };
        let mut renamed = false;
        for step in steps {
            match step {
                Step::Write(count) => (0..count).for_each(|_| write(&rig, 0)),
                Step::WriteToOld => write(&rig, renamed.into()),
                Step::Rename => {
                    rig.rename();
                    renamed = true;
                }
                Step::CopyTruncate => {
                    rig.copy();
                    rig.truncate();
                    renamed = false;
                }
                Step::Read(count) => {
                    for item in rig.read(count) {
                        let id = ids.entry(text(&item)).or_insert(item.message.id.clone());
                        prop_assert_eq!(&*id, &item.message.id);
                        held.push(item);
                    }
                }
                Step::Acknowledge(every) => {
                    let mut position = 0;
                    let chosen: Vec<_> = held.extract_if(.., |_| { position += 1; position % every == 0 }).collect();
                    acknowledged.extend(chosen.iter().map(text));
                    rig.acknowledge(chosen);
                }
                Step::Crash => (rig.running, held) = (None, Vec::new()),
            }
        }
        rig.running = None;
        acknowledged.extend(rig.drain());
        acknowledged.sort();
        prop_assert_eq!(acknowledged, written);
    }
}
