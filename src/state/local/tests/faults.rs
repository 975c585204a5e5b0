//! Full disks, failed syncs and flipped bits, one at a time.

use rand::{SeedableRng, rngs::StdRng};

use super::*;
use crate::{
    disk::schedule::interruptions,
    state::conformance::{join, part},
};

fn open(disk: &SimDisk) -> Local {
    Local::simulated(disk, TINY).unwrap()
}

fn setting(name: &str) -> Vec<Change> {
    vec![define(Kind::Setting, name, Some(&format!("<{name}>")))]
}

async fn settings(state: Local) -> Vec<String> {
    let all = state.definitions(Kind::Setting).await.unwrap();
    all.into_iter().map(|(_, value)| String::from_utf8_lossy(&value).into_owned()).collect()
}

/// A killed store with `<a>` in redb, and `<b>` in its journal.
async fn with_two_settings() -> SimDisk {
    let disk = SimDisk::default();
    let state = open(&disk);
    state.commit(&setting("a")).await.unwrap();
    state.commit(&setting("b")).await.unwrap();
    until(&state, |view| is_flushed(view) && disk.files("journal").len() == 1).await;
    disk.after_kill()
}

fn corrupt(disk: &SimDisk, path: &str, text: &str) {
    disk.edit(path, |bytes| {
        let places: Vec<_> = memchr::memmem::find_iter(bytes, text).collect();
        assert!(!places.is_empty());
        places.into_iter().for_each(|at| bytes[at + 1] ^= 2);
    });
}

#[tokio::test]
async fn a_full_disk_refuses_commits_until_there_is_space() {
    let disk = with_two_settings().await;
    let state = open(&disk);
    disk.machine().capacity = Some(0);
    assert_eq!(state.commit(&setting("c")).await.unwrap_err().reason(), Reason::DiskFull);
    assert_eq!(state.definitions(Kind::Setting).await.unwrap().len(), 2);
    disk.calm();
    until(&state, is_flushed).await;
    state.commit(&setting("d")).await.unwrap();
    assert_eq!(settings(state).await, ["<a>", "<b>", "<d>"]);
}

#[tokio::test]
async fn a_failed_sync_is_never_confirmed() {
    let disk = SimDisk::default();
    let state = Local::simulated(&disk, LAYER_BYTES).unwrap();
    state.commit(&setting("a")).await.unwrap();
    disk.machine().fail_next_sync = true;
    assert_eq!(state.commit(&setting("b")).await.unwrap_err().reason(), Reason::StoreUnavailable);
    state.commit(&setting("c")).await.unwrap();
    assert_eq!(settings(open(&disk.synced_only())).await, ["<a>", "<c>"]);
}

#[tokio::test]
async fn what_a_start_finds_is_durable() {
    let committing = async |disk: &SimDisk| {
        let Ok(state) = Local::simulated(disk, LAYER_BYTES) else { return };
        let _ = state.commit(&setting("c")).await;
    };
    for disk in interruptions(&with_two_settings().await, committing).await {
        let found = settings(open(&disk)).await;
        assert_eq!(settings(open(&disk.synced_only())).await, found);
    }
}

#[tokio::test]
async fn a_journal_never_outlasts_the_name_of_its_database() {
    let first_start = async |disk: &SimDisk| drop(Local::simulated(disk, TINY));
    let states = interruptions(&SimDisk::default(), first_start).await;
    let renamed = |disk: &&SimDisk| disk.files("redb").contains_key("state.redb");
    let disk = states.iter().find(renamed).unwrap();
    let state = open(disk);
    disk.machine().fuse = Some(1);
    state.commit(&setting("a")).await.unwrap_err();
    for seed in 0..16 {
        drop(open(&disk.after_power_cut(&mut StdRng::seed_from_u64(seed))));
    }
}

#[tokio::test]
async fn a_flipped_bit_in_the_database_refuses_the_start() {
    let disk = with_two_settings().await;
    corrupt(&disk, "state.redb", "<a>");
    let refusal = Local::simulated(&disk, TINY).err().expect("it served the damage");
    assert!(refusal.to_string().contains("damaged"), "{refusal}");
}

#[tokio::test]
async fn a_database_that_fell_back_to_an_older_commit_is_refused() {
    let disk = SimDisk::default();
    let state = open(&disk);
    state.commit(&setting("a")).await.unwrap();
    let older = disk.files("state.redb").pop_first().unwrap().1;
    state.commit(&[]).await.unwrap();
    until(&state, |_| disk.files("journal-1").is_empty()).await;
    let disk = disk.after_kill();
    disk.edit("state.redb", |bytes| *bytes = older);
    assert!(Local::simulated(&disk, TINY).is_err());
}

#[tokio::test]
async fn damage_that_looks_like_a_torn_record_leaves_a_copy() {
    let disk = with_two_settings().await;
    corrupt(&disk, "journal-2", "<b>");
    assert_eq!(settings(open(&disk)).await, ["<a>"]);
    assert_eq!(disk.files("trimmed/journal-2").len(), 1);
}

#[tokio::test]
async fn a_bit_that_flips_under_a_running_database_is_never_served() {
    let disk = SimDisk::default();
    let state = open(&disk);
    // Opening caches the root of each table, so the parts must fill more than that.
    for (key, body) in [("key", "<a>"), ("other", &"x".repeat(9000))] {
        state.commit(&[join("t", key, None, Some(part("s", body, false)))]).await.unwrap();
    }
    state.commit(&[]).await.unwrap();
    until(&state, is_flushed).await;
    drop(state);
    let state = open(&disk);
    corrupt(&disk, "state.redb", "<a>");
    // Each failure has the database reopened.
    for _ in 0..20 {
        let error = state.parts("t", vec!["key".into()]).await.expect_err("it served the damage");
        assert_eq!(error.reason(), Reason::StoreUnavailable);
    }
}
