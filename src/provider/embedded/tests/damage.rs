//! Torn writes, flipped bits, failed syncs and foreign formats.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::{disk::schedule::interruptions, error::Reason, provider::embedded::record};

/// The file and offset of a message's body.
fn locate(disk: &SimDisk, number: u32) -> (String, usize) {
    let text = format!("<{number}>").into_bytes();
    let mut segments = disk.files(".log").into_iter().filter(|(name, _)| name.ends_with(".log"));
    let search = |(name, bytes): (String, Vec<u8>)| {
        Some((name, bytes.windows(text.len()).position(|window| window == text)?))
    };
    segments.find_map(search).unwrap()
}

fn corrupt(disk: &SimDisk, number: u32) {
    let (file, offset) = locate(disk, number);
    disk.edit(&file, |bytes| bytes[offset + 20] ^= 1);
}

fn is_set_aside(disk: &SimDisk, number: u32) -> bool {
    let copies = disk.files("damaged/");
    copies.values().any(|copy| String::from_utf8_lossy(copy).contains(&format!("<{number}>")))
}

async fn closed_with(count: u32) -> SimDisk {
    let disk = SimDisk::default();
    fill(&open(&disk), "q", 0..count).await;
    disk
}

fn without(missing: u32, count: u32) -> Vec<u32> {
    (0..count).filter(|&number| number != missing).collect()
}

#[tokio::test]
async fn any_flipped_byte_costs_at_most_its_own_record_and_is_set_aside() {
    let disk = closed_with(3).await;
    let (file, bytes) = disk.files(".log").pop_first().unwrap();
    let end = locate(&disk, 2).1 + message(2).body.len();
    let record_len = (end - record::PREAMBLE) / 3;
    assert!(bytes.len() > end);
    for offset in 0..end {
        let disk = disk.after_kill();
        disk.edit(&file, |bytes| bytes[offset] ^= 0x10);
        let hit = offset.checked_sub(record::PREAMBLE).map_or(3, |at| at / record_len);
        assert_eq!(waiting(&open(&disk), "q").await, without(hit as u32, 3), "at {offset}");
        assert_eq!(disk.files("damaged/").len(), 1, "at {offset}");
    }
}

#[tokio::test]
async fn a_torn_batch_is_trimmed_whole_and_is_no_damage() {
    let disk = closed_with(20).await;
    let (file, offset) = locate(&disk, 15);
    disk.edit(&file, |bytes| bytes.truncate(offset));
    fill(&open(&disk), "q", 10..12).await;
    assert_eq!(waiting(&open(&disk), "q").await, Vec::from_iter(0..12));
    assert!(disk.files("damaged/").is_empty());
}

#[tokio::test]
async fn damage_found_by_a_fetch_is_set_aside_once_and_blocks_nothing() {
    let disk = closed_with(200).await;
    corrupt(&disk, 7);
    assert_eq!(waiting(&open(&disk), "q").await, without(7, 200));
    assert!(is_set_aside(&disk, 7));
    let depth = open(&disk).depth(&backlog("q").destination).await.unwrap();
    assert_eq!(depth.unwrap().messages, 199);
}

#[tokio::test]
async fn damage_found_by_a_rewrite_is_set_aside() {
    let disk = closed_with(200).await;
    let broker = open(&disk);
    let (subscription, held) = hold(&broker, "q").await;
    acknowledge(&subscription, &held[3..]).await;
    corrupt(&disk, 1);
    clean(&broker).await.unwrap();
    drop(subscription);
    assert!(is_set_aside(&disk, 1));
    assert_eq!(waiting(&broker, "q").await, [0, 2]);
}

#[tokio::test]
async fn a_damaged_held_message_fails_its_reread() {
    let disk = closed_with(3).await;
    let broker = open(&disk);
    let (subscription, held) = hold(&broker, "q").await;
    corrupt(&disk, 1);
    assert_eq!(subscription.reread(tags(&held)).await.unwrap_err().reason(), Reason::BodyLost);
    assert_eq!(waiting(&broker, "q").await, [0, 2]);
}

#[tokio::test]
async fn records_inside_a_body_are_not_taken_for_records() {
    let disk = closed_with(2).await;
    let (file, log) = disk.files(".log").pop_first().unwrap();
    let broker = open(&disk);
    let start = locate(&disk, 1).1 + message(1).body.len();
    let copy = Message { body: log.into(), ..message(2) };
    broker.send(&backlog("q").destination, vec![copy, message(3)]).await.unwrap();
    drop(broker);
    disk.edit(&file, |bytes| bytes[start..start + record::HEADER].fill(0xff));
    assert_eq!(waiting(&open(&disk), "q").await, [0, 1, 3]);
}

#[tokio::test]
async fn indexes_spare_a_scan_and_are_rebuilt_when_lost() {
    let disk = closed_with(1000).await;
    let indexes = disk.files(".index");
    disk.machine().bytes_read = 0;
    drop(open(&disk));
    assert!(disk.machine().bytes_read < 1000 * 100 / 4);

    let names: Vec<_> = indexes.keys().collect();
    disk.remove(names[0]).unwrap();
    disk.edit(names[1], |bytes| bytes[40] ^= 1);
    disk.edit(names[2], |bytes| bytes.clone_from(&indexes[names[3]]));
    assert_eq!(waiting(&open(&disk), "q").await, Vec::from_iter(0..1000));
    assert_eq!(disk.files(".index"), indexes);
}

#[tokio::test]
async fn a_damaged_subscription_file_loses_no_message() {
    let disk = SimDisk::default();
    let broker = open(&disk);
    hold(&broker, "topic://t x").await;
    fill(&broker, "topic://t", 0..2).await;
    drop(broker);
    let file = disk.files(".subscription").pop_first().unwrap().0;
    disk.edit(&file, |bytes| bytes[record::PREAMBLE + 2] ^= 1);
    assert_eq!(waiting(&open(&disk), "topic://t x").await, [0, 1]);

    disk.edit(&file, |bytes| bytes.fill(0));
    let adopted = format!("topic://damaged {}", file.split('.').next().unwrap());
    assert_eq!(waiting(&open(&disk), &adopted).await, [0, 1]);
}

#[tokio::test]
async fn after_a_failed_sync_nothing_is_confirmed() {
    let disk = closed_with(1).await;
    let broker = open(&disk);
    let (subscription, held) = hold(&broker, "q").await;
    disk.machine().fail_next_sync = true;
    assert_eq!(send(&broker, "q", 1..2).await.unwrap_err().reason(), Reason::OutcomeUnknown);
    assert_eq!(send(&broker, "q", 2..3).await.unwrap_err().reason(), Reason::BrokerUnavailable);
    assert!(subscription.settle(tags(&held), Settlement::Acknowledge).await.is_err());
    assert!(broker.health().is_err());
    assert!(broker.holds_body("any").await.is_err());
    drop(broker);
    assert_eq!(waiting(&open(&disk), "q").await, [0]);
}

#[tokio::test]
async fn a_newer_format_is_refused_untouched() {
    let disk = closed_with(200).await;
    let file = disk.files(".log").pop_last().unwrap().0;
    disk.edit(&file, |bytes| {
        bytes[8] += 1;
        let newer = record::with_checksum(bytes[..record::PREAMBLE - 4].to_vec());
        bytes[..record::PREAMBLE].copy_from_slice(&newer);
    });
    let before = disk.files("");
    let refusal = Embedded::on(Arc::new(disk.clone()), SMALL).err().unwrap();
    assert_eq!(refusal.reason(), Reason::Unsupported);
    assert!(disk.files("") == before);
}

#[tokio::test]
async fn files_are_for_their_owner_alone() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("log");
    hold(&Embedded::open(&dir).unwrap(), "topic://t x").await;
    let mode = |path: &std::path::Path| path.metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&dir), 0o700);
    let modes: Vec<_> = dir.read_dir().unwrap().map(|file| mode(&file.unwrap().path())).collect();
    assert_eq!(modes, [0o600; 3]);
}

#[tokio::test]
async fn what_a_start_finds_is_durable() {
    let sending = async |disk: &SimDisk| {
        let Ok(broker) = Embedded::on(Arc::new(disk.clone()), SMALL) else { return };
        let _ = send(&broker, "q", 1..9).await;
    };
    for disk in interruptions(&closed_with(1).await, sending).await {
        let found = waiting(&open(&disk), "q").await;
        assert_eq!(waiting(&open(&disk.synced_only()), "q").await, found);
    }
}

#[tokio::test]
async fn damage_that_looks_like_a_torn_write_leaves_a_copy() {
    let disk = closed_with(3).await;
    let (file, offset) = locate(&disk, 2);
    // A power cut takes the full stop.
    disk.edit(&file, |bytes| bytes.truncate(offset + message(2).body.len()));
    corrupt(&disk, 2);
    assert_eq!(waiting(&open(&disk), "q").await, [0; 0]);
    let copy = disk.files("trimmed/").pop_first().unwrap().1;
    assert!((0..3).all(|n| String::from_utf8_lossy(&copy).contains(&format!("<{n}>"))));
}
