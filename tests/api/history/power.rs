//! Power cuts for the real binary. `kill -9` keeps the page cache, so after it this takes from each
//! file what was appended, or written into its trailing zeros, since its last sync.
//!
//! Overwrites and changes to names are kept, as a disk may keep them.

use std::{
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    process::Command,
};

use rand::{RngExt, rngs::StdRng};
use tempfile::TempDir;

const SHIM_SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/api/history/sync_shim.rs");

/// As `sync_shim.rs` writes it.
type Note = [u64; 4];

pub struct Mains {
    dir: TempDir,
    /// The message log's syncs do nothing, and report success.
    skips_log_syncs: bool,
}

impl Mains {
    pub fn new(skips_log_syncs: bool) -> Self {
        let mains = Self { dir: TempDir::new().unwrap(), skips_log_syncs };
        let mut rustc = Command::new("rustc");
        rustc.args(["--edition=2024", "--crate-type=cdylib", "-O", SHIM_SOURCE, "-o"]);
        assert!(rustc.arg(mains.shim()).status().unwrap().success());
        mains
    }

    fn shim(&self) -> PathBuf {
        self.dir.path().join("shim.so")
    }

    pub fn plug_in(&self, command: &mut Command, data_dir: &Path) {
        command.env("LD_PRELOAD", self.shim()).env("SYNC_LEDGER", ledger(data_dir));
        if self.skips_log_syncs {
            command.env("SYNC_SKIPS_EXTENSION", "log");
        }
    }
}

fn ledger(data_dir: &Path) -> PathBuf {
    data_dir.with_extension("syncs")
}

/// For a server that has been killed. Tells whether any data went.
pub fn forget_unsynced(data_dir: &Path, rng: &mut StdRng) -> bool {
    let bytes = fs::read(ledger(data_dir)).unwrap();
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
    let mut notes: Vec<Note> = words.as_chunks().0.to_vec();
    notes.sort_unstable();
    let latest: HashMap<u64, Note> = notes.into_iter().map(|note| (note[0], note)).collect();
    let (mut forgot, mut durable) = (false, Vec::new());
    for path in files_below(data_dir) {
        let file = File::options().read(true).write(true).open(path).unwrap();
        let found = file.metadata().unwrap();
        let [_, _, written, size] = latest.get(&found.ino()).copied().unwrap_or_default();
        let mut length = found.len();
        if length > written {
            // Half the time, the disk had got through some of the rest.
            let kept = if rng.random() { written } else { rng.random_range(written..length) };
            let mut lost = vec![0; (length - kept) as usize];
            file.read_exact_at(&mut lost, kept).unwrap();
            forgot |= lost != vec![0; lost.len()];
            length = kept.max(size.min(length));
            file.set_len(kept).and_then(|()| file.set_len(length)).unwrap();
        }
        durable.extend([found.ino(), 0, length, length].map(u64::to_le_bytes).as_flattened());
    }
    fs::write(ledger(data_dir), durable).unwrap();
    forgot
}

/// Those that vanish meanwhile are left out.
pub fn files_below(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}
