//! Seeded crash schedules: when each fault strikes, and how many schedules run.

use std::{
    collections::BTreeMap,
    ops::Range,
    panic::{self, AssertUnwindSafe},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::{
    DAMAGED, TRIMMED,
    sim::{SimDisk, Tally},
};
use crate::error::{Error, Result};

const USUAL_COUNT: u64 = 75;
const PATIENCE: Duration = Duration::from_secs(60);
/// Starts the message of every check that compares a store with its model.
pub const MISMATCH: &str = "the model disagrees";
/// Each must strike in a run of the usual length, or the run proves too little.
const FAULTS: [&str; 8] = [
    "kills",
    "power cuts",
    "crashes in recovery",
    "lost writes",
    "lost directory changes",
    "failed syncs",
    "writes to a full disk",
    "flipped bits",
];

pub struct Schedule {
    pub rng: StdRng,
    pub tally: Tally,
    skips_sync: Option<fn(&str) -> bool>,
}

impl Schedule {
    pub fn disk(&mut self, sector: usize) -> SimDisk {
        let disk = SimDisk::default();
        let mut machine = disk.machine();
        (machine.sector, machine.seed) = (sector, self.rng.random());
        (machine.tally, machine.skips_sync) = (self.tally.clone(), self.skips_sync);
        drop(machine);
        disk
    }

    /// Plans a death within `changes` to the disk, and before it perhaps a failed sync or a lack
    /// of space.
    pub fn arm(&mut self, disk: &SimDisk, changes: usize) {
        let (rng, mut machine) = (&mut self.rng, disk.machine());
        let fuse = rng.random_range(0..changes);
        machine.fuse = Some(fuse);
        if rng.random_bool(0.35) {
            machine.failing_in = Some(rng.random_range(0..=fuse));
            machine.fuse_after_failure = rng.random_bool(0.4).then(|| rng.random_range(0..2));
        }
        if rng.random_bool(0.3) {
            machine.filling_in = Some((rng.random_range(0..=fuse / 2), rng.random_range(0..300)));
        }
    }

    /// Checks that a fault explains `error`, and says whether the process carries on.
    pub fn survives(&mut self, disk: &SimDisk, error: &Error) -> bool {
        let explained = disk.is_broken() || disk.machine().was_full;
        assert!(explained && error.reason().is_transient(), "no fault explains this: {error}");
        !disk.is_off() && (!disk.is_broken() || self.rng.random_bool(0.7))
    }

    /// Sometimes frees the space of a full disk, and says whether it did.
    pub fn makes_room(&mut self, disk: &SimDisk) -> bool {
        let freed = self.rng.random_bool(0.4) && disk.machine().capacity.take().is_some();
        self.tally.add("full disks relieved", freed.into());
        freed
    }

    /// Kills the process or cuts the power. The old process can change nothing after that.
    pub fn crash(&mut self, disk: &mut SimDisk) {
        let power_cut = self.rng.random_bool(0.6);
        self.stop(disk, power_cut);
    }

    pub fn stop(&mut self, disk: &mut SimDisk, power_cut: bool) {
        let mut machine = disk.machine();
        (machine.fuse, machine.fuse_after_failure) = (Some(0), None);
        let tidying = matches!(machine.died_in.as_deref(), Some("log-cleaner" | "state-keeper"));
        drop(machine);
        self.tally.add("crashes in cleaning or compaction", tidying.into());
        self.tally.add(if power_cut { "power cuts" } else { "kills" }, 1);
        *disk = if power_cut { disk.after_power_cut(&mut self.rng) } else { disk.after_kill() };
        disk.calm();
    }

    /// Starts a process, perhaps after some starts that meet faults within `changes`.
    pub async fn start<T>(
        &mut self,
        disk: &mut SimDisk,
        changes: usize,
        open: impl AsyncFn(&SimDisk) -> Result<T>,
    ) -> T {
        while self.rng.random_bool(0.35) {
            self.arm(disk, changes);
            let opened = open(disk).await;
            if let Err(error) = &opened {
                self.survives(disk, error);
                self.tally.add("crashes in recovery", 1);
            }
            self.crash(disk);
        }
        open(disk).await.unwrap_or_else(|error| panic!("{MISMATCH}: it cannot start: {error}"))
    }

    /// Flips one bit of a file whose path is `wanted`, most likely a bit that means something.
    pub fn flip(&mut self, disk: &SimDisk, wanted: fn(&str) -> bool) -> Flip {
        let mut files = Vec::from_iter(disk.files(""));
        files.retain(|(path, bytes)| wanted(path) && !is_copy(path) && !bytes.is_empty());
        let rng = &mut self.rng;
        let (path, bytes) = files.choose(rng).expect("there is a file to damage");
        let reach = if rng.random_bool(0.2) { bytes.len().min(320) } else { bytes.len() };
        let offset = (0..200).map(|_| rng.random_range(0..reach)).find(|&at| bytes[at] != 0);
        let (offset, bit) = (offset.unwrap_or(0), rng.random_range(0..8));
        disk.edit(path, |bytes| bytes[offset] ^= 1 << bit);
        self.tally.add("flipped bits", 1);
        let place = format!("bit {bit} at {offset} of {path}");
        Flip { place, path: path.clone(), copies_before: copies(disk) }
    }
}

fn is_copy(path: &str) -> bool {
    path.split('/').any(|folder| folder == DAMAGED || folder == TRIMMED)
}

fn copies(disk: &SimDisk) -> BTreeMap<String, Vec<u8>> {
    disk.files("/").into_iter().filter(|(path, _)| is_copy(path)).collect()
}

pub struct Flip {
    pub place: String,
    pub path: String,
    copies_before: BTreeMap<String, Vec<u8>>,
}

impl Flip {
    /// Checks that bytes have been set aside since, and that they have the text `<N>` of each
    /// `missing` message. The flip may have hit one of those texts.
    pub fn check_set_aside(&self, disk: &SimDisk, missing: impl IntoIterator<Item = u32>) {
        let mut new = copies(disk);
        new.retain(|path, bytes| self.copies_before.get(path) != Some(bytes));
        assert!(!new.is_empty(), "{MISMATCH}: {} changed things in silence", self.place);
        let text: String = new.values().map(|bytes| String::from_utf8_lossy(bytes)).collect();
        let mut lost = Vec::from_iter(missing);
        lost.retain(|number| !text.contains(&format!("<{number}>")));
        lost.sort_unstable();
        lost.dedup();
        assert!(lost.len() <= 1, "{MISMATCH}: {} lost {lost:?} with no copy", self.place);
    }
}

/// The seed and the message of each schedule that fails.
fn failures(
    seeds: Range<u64>,
    tally: &Tally,
    skips_sync: Option<fn(&str) -> bool>,
    follow: impl AsyncFn(Schedule),
) -> impl Iterator<Item = (u64, String)> {
    seeds.filter_map(move |seed| {
        let rng = StdRng::seed_from_u64(seed);
        let schedule = Schedule { rng, tally: tally.clone(), skips_sync };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let limited = async { tokio::time::timeout(PATIENCE, follow(schedule)).await };
        let run = || runtime.block_on(limited).expect("the schedule is stuck");
        let cause = panic::catch_unwind(AssertUnwindSafe(run)).err()?;
        let text = cause.downcast_ref::<String>().map(String::as_str);
        Some((seed, text.or(cause.downcast_ref::<&str>().copied()).unwrap_or_default().to_owned()))
    })
}

/// Follows `TRIGGERD_SCHEDULES` schedules from `TRIGGERD_FIRST_SEED` on, and prints what struck.
pub fn run(part: &str, follow: impl AsyncFn(Schedule)) {
    let setting = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let count = setting("TRIGGERD_SCHEDULES").unwrap_or(USUAL_COUNT);
    let (first, tally) = (setting("TRIGGERD_FIRST_SEED").unwrap_or(0), Tally::default());
    let failed = failures(first..first + count, &tally, None, follow).take(5);
    let failed: String = failed.map(|(seed, text)| format!("\nseed {seed}: {text}")).collect();
    assert!(failed.is_empty(), "{part} failed{failed}");
    let tally = tally.0.lock();
    let figures: String = tally.iter().map(|(event, n)| format!("\n{n:>9} {event}")).collect();
    println!("\n{part}: {count} schedules from seed {first}{figures}");
    for fault in FAULTS.iter().filter(|_| count >= USUAL_COUNT) {
        assert!(tally.get(fault).is_some_and(|&count| count > 0), "there were no {fault}");
    }
}

/// Checks that the model objects if the syncs of some paths do nothing. A directory's path ends
/// with a slash.
pub fn check_notices_skipped_syncs(paths: fn(&str) -> bool, follow: impl AsyncFn(Schedule)) {
    let tally = Tally::default();
    let mut failed = failures(0..USUAL_COUNT, &tally, Some(paths), follow);
    assert!(failed.any(|(_, text)| text.contains(MISMATCH)), "the model noticed nothing");
}

/// Every state that a kill or a failed sync can leave of `work`, with the page cache intact.
pub async fn interruptions(disk: &SimDisk, work: impl AsyncFn(&SimDisk)) -> Vec<SimDisk> {
    let mut left = Vec::new();
    for changes in 0.. {
        for failure in [Some(0), Some(1), Some(2), Some(3), None] {
            let disk = disk.after_kill();
            {
                let machine = &mut *disk.machine();
                (machine.seed, machine.fuse_after_failure) = (failure.unwrap_or(0), Some(0));
                *(if failure.is_some() { &mut machine.failing_in } else { &mut machine.fuse }) =
                    Some(changes);
            }
            work(&disk).await;
            left.push(disk.after_kill());
            left[left.len() - 1].calm();
            if failure.is_none() && !disk.is_off() {
                return left;
            }
        }
    }
    left
}
