//! What a directory store makes of a kill, a failed sync or a power cut at each step.

use super::*;
use crate::disk::{schedule::interruptions, sim::SimDisk};

async fn record_on(disk: &SimDisk, key: Key) -> Option<Bytes> {
    Directory::simulated(disk).unwrap().get_record(Shelf::Bodies, key).await.unwrap()
}

#[tokio::test]
async fn a_record_that_a_start_finds_is_durable() {
    let key = Key::random();
    let saving = async |disk: &SimDisk| {
        let Ok(store) = Directory::simulated(disk) else { return };
        let _ = store.put_record(Shelf::Bodies, key, "record".into()).await;
    };
    for disk in interruptions(&SimDisk::default(), saving).await {
        let found = record_on(&disk, key).await;
        assert_eq!(record_on(&disk.synced_only(), key).await, found);
    }
}

#[tokio::test]
async fn a_record_that_is_read_after_its_sync_failed_is_durable() {
    for changes in 0..5 {
        let (disk, key) = (SimDisk::default(), Key::random());
        let store = Directory::simulated(&disk).unwrap();
        assert_eq!(store.get_record(Shelf::Bodies, key).await.unwrap(), None);
        disk.machine().failing_in = Some(changes);
        store.put_record(Shelf::Bodies, key, "record".into()).await.unwrap_err();
        let found = store.get_record(Shelf::Bodies, key).await.unwrap();
        assert_eq!(record_on(&disk.synced_only(), key).await, found);
    }
}

#[tokio::test]
async fn synced_bytes_keep_their_files_without_a_record() {
    let (disk, key) = (SimDisk::default(), Key::random());
    let appender = Directory::simulated(&disk).unwrap().append(key, 0).await.unwrap();
    appender.write(vec!["body".into()], Vec::new()).await.unwrap();
    appender.sync(4).await.unwrap();
    let store = Directory::simulated(&disk.synced_only()).unwrap();
    assert_eq!(store.read(key, 0..4).await.unwrap().data, "body");
}

#[tokio::test]
async fn shelves_never_outlast_the_identity() {
    let opening = async |disk: &SimDisk| drop(Directory::simulated(disk));
    let first_starts = interruptions(&SimDisk::default(), opening).await;
    let renamed = |disk: &&SimDisk| disk.files("identity").contains_key("store/identity");
    for disk in interruptions(first_starts.iter().find(renamed).unwrap(), opening).await {
        for seed in 0..32 {
            Directory::simulated(&disk.after_power_cut(&mut StdRng::seed_from_u64(seed))).unwrap();
        }
    }
}
