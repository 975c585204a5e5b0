//! Recovery of real directories. Each six bytes of an input are one piece of damage to a file.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::run;
use crate::{
    message::{Destination, Message},
    provider::{Backlog, Credit, Provider, embedded::Embedded},
    state::{Change, Kind, Local, State},
};

const COUNT: usize = 12;

/// A closed store's files, less the zeros that they end with.
struct Template(Vec<(PathBuf, Vec<u8>)>);

impl Template {
    fn of(dir: &Path, is_padded: impl Fn(&str) -> bool) -> Self {
        let read = |entry: fs::DirEntry| {
            let mut bytes = fs::read(entry.path()).unwrap();
            if is_padded(&entry.file_name().to_string_lossy()) {
                bytes.truncate(bytes.iter().rposition(|&byte| byte != 0).map_or(0, |at| at + 64));
            }
            (entry.file_name().into(), bytes)
        };
        Self(fs::read_dir(dir).unwrap().flatten().map(read).collect())
    }

    /// Also returns the damaged file's content.
    fn damaged(&self, is_victim: impl Fn(&str) -> bool, script: &[u8]) -> (TempDir, Vec<u8>) {
        let (dir, mut victim) = (TempDir::new().unwrap(), None);
        for (name, bytes) in &self.0 {
            let bytes = match is_victim(&name.to_string_lossy()) {
                true => &*victim.insert(damage(bytes.clone(), script)),
                false => bytes,
            };
            fs::write(dir.path().join(name), bytes).unwrap();
        }
        (dir, victim.unwrap())
    }
}

fn damage(mut bytes: Vec<u8>, script: &[u8]) -> Vec<u8> {
    for &[kind, a, b, c, d, value] in script.as_chunks::<6>().0.iter().take(4) {
        let place = |high, low| usize::from(u16::from_be_bytes([high, low])) % (bytes.len() + 1);
        let span = |start: usize| start..bytes.len().min(start + usize::from(value));
        let (here, there) = (span(place(a, b)), span(place(c, d)));
        match kind % 6 {
            0 => bytes[here].iter_mut().take(1).for_each(|byte| *byte ^= value),
            1 => bytes[here].fill(c),
            2 => bytes.truncate(here.start),
            3 => bytes.extend_from_within(here),
            4 => drop(bytes.drain(here)),
            _ => {
                let copied = bytes[there].to_vec();
                bytes.splice(here, copied);
            }
        }
    }
    bytes
}

fn numbered(number: usize) -> Message {
    let body = format!("<body {number:02}>").into();
    Message { id: number.to_string(), body, ..Message::default() }
}

#[test]
fn fuzz_log_recovery() {
    let (runtime, dir) = (Runtime::new().unwrap(), TempDir::new().unwrap());
    let queue = Backlog { destination: Destination::queue("q"), durable: None, selector: None };
    runtime.block_on(async {
        let log = Embedded::open(dir.path()).unwrap();
        for number in 0..COUNT {
            log.send(&queue.destination, vec![numbered(number)]).await.unwrap();
        }
        log.close().await;
    });
    let template = Template::of(dir.path(), |_| true);
    let recover = async |dir: &Path| {
        let log = Embedded::open(dir).unwrap();
        let page = log.browse(&queue, "", Credit { count: 100, bytes: 1 << 20 }).await.unwrap();
        log.send(&queue.destination, vec![numbered(COUNT)]).await.unwrap();
        log.close().await;
        page.messages.into_iter().map(|shown| shown.message).collect::<Vec<_>>()
    };
    run("damage", 40, 4 << 20, |script| {
        let (dir, _) = template.damaged(|name| name.ends_with(".log"), script);
        let mut found = runtime.block_on(recover(dir.path()));
        let numbers: Vec<usize> = found.iter().map(|each| each.id.parse().unwrap()).collect();
        assert!(numbers.is_sorted_by(|a, b| a < b));
        assert!(numbers.iter().map(|&number| numbered(number)).eq(found.iter().cloned()));
        // Only the end can pass for a torn write. Any other gap is set aside.
        let has_gap = !numbers.iter().copied().eq(0..numbers.len());
        assert!(!has_gap || dir.path().join("damaged").exists());
        found.push(numbered(COUNT));
        assert_eq!(runtime.block_on(recover(dir.path())), found);
        !numbers.is_empty()
    });
}

#[test]
fn fuzz_journal_recovery() {
    let (runtime, dir) = (Runtime::new().unwrap(), TempDir::new().unwrap());
    let definition = |number: usize| (format!("{number:02}"), numbered(number).body);
    let is_journal = |name: &str| name.starts_with("journal-");
    let template = runtime.block_on(async {
        let state = Local::open(dir.path()).unwrap();
        for (name, value) in (0..COUNT).map(definition) {
            let change = Change::Define { kind: Kind::Trigger, name, value: Some(value) };
            state.commit(&[change]).await.unwrap();
        }
        state.close().await;
        Template::of(dir.path(), is_journal)
    });
    run("damage", 40, 16 << 20, |script| {
        let (dir, journal) = template.damaged(is_journal, script);
        let state = match Local::open(dir.path()) {
            Ok(state) => state,
            Err(refusal) => {
                assert!(refusal.to_string().contains("bad record"), "{refusal}");
                assert_eq!(fs::read(dir.path().join("journal-1")).unwrap(), journal);
                return false;
            }
        };
        let found = runtime.block_on(state.definitions(Kind::Trigger)).unwrap();
        assert!((0..found.len()).map(definition).eq(found));
        runtime.block_on(state.close());
        true
    });
}
