//! The data directory over time: old and new formats, backups, and crashes between two writes.

mod backup;
mod fixture;
mod formats;
mod seams;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use triggerd::proto::*;

use crate::{harness::*, trigger_rig::*};

const HOUR: u64 = 3_600_000;

fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}

fn copy(from: &Path, to: &Path) {
    run(Command::new("cp").arg("-a").args([from, to]));
}

/// Every file below `dir`, in order.
fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let below = |path: PathBuf| if path.is_dir() { files(&path) } else { vec![path] };
    let mut all: Vec<_> = entries.flat_map(below).collect();
    all.sort();
    all
}

fn ending_in(dir: &Path, extension: &str) -> Vec<PathBuf> {
    files(dir).into_iter().filter(|file| file.extension().is_some_and(|e| e == extension)).collect()
}

fn named(id: &str) -> Message {
    Message { id: id.into(), ..message(id) }
}

fn part(key: &str, body: &str) -> Message {
    with_text(message(body), "activation", key)
}

fn detecting() -> Trigger {
    Trigger { duplicate_detection: detection(HOUR, ""), ..plain() }
}

fn joining(name: &str) -> Trigger {
    let join = Join { r#type: JoinType::And.into(), never_expires: true, ..Default::default() };
    Trigger { join: Some(join), ..trigger(name, &["left", "right"], "joined") }
}
