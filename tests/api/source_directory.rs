//! A directory as a source.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::symlink},
    time::{Duration, UNIX_EPOCH},
};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use tonic::Code;
use triggerd::{message::Value, proto::*};

use crate::{
    clients::*,
    harness::*,
    source_rig::*,
    trigger_rig::{NAME, SERVICE, fail, send_to, work},
};

const LARGE: usize = 24 * MIB + 345;
const RECEIVER: &str = "triggers/shop:orders/*";

pub async fn inbox_with(settings: &str, default: &str) -> Files {
    let settings = format!("directory: {{poll_interval: 20ms, {settings}}}");
    Files::start(&format!("{{url: 'file://DIR', {settings}}}"), default).await
}

async fn inbox(settings: &str) -> Files {
    inbox_with(&format!("quiet_time: 0s, {settings}"), EMBEDDED).await
}

fn names(deliveries: &[Delivery]) -> Vec<&str> {
    deliveries.iter().map(|delivery| text(delivery, "file_name")).collect()
}

fn contents(files: &Files, dir: &str) -> Vec<String> {
    let entries = fs::read_dir(files.path(dir)).unwrap();
    let mut all: Vec<_> = entries.flat_map(|e| fs::read_to_string(e.unwrap().path())).collect();
    all.sort();
    all
}

fn date(files: &Files, name: impl AsRef<std::path::Path>, second: u64) {
    let time = UNIX_EPOCH + Duration::from_secs(second);
    File::open(files.path(name)).unwrap().set_modified(time).unwrap();
}

#[tokio::test]
async fn odd_files_arrive_intact_and_oldest_first() {
    let files = inbox("").await;
    let all: [(&[u8], &[u8]); 3] =
        [("z é.csv".as_bytes(), b"a\r\nb"), (b"m\xff.csv", b"\xff\0"), (b"a.csv", b"")];
    for (second, (name, data)) in all.iter().enumerate() {
        files.put(OsStr::from_bytes(name), data);
        date(&files, OsStr::from_bytes(name), second as u64 + 1);
    }
    files.consume("c", "*.csv").await;
    let taken = files.take("c", 3).await;
    assert_eq!(names(&taken), ["z é.csv", "m\u{fffd}.csv", "a.csv"]);
    let property = |name| headers(&taken[1]).property(name).map(Value::from).unwrap();
    assert_eq!(property("file_name_bytes"), Value::BytesValue(all[1].0.into()));
    assert_eq!(property("file_size"), Value::LongValue(2));
    assert_eq!(property("file_modified"), Value::LongValue(2000));
    files.acknowledge(&taken).await.unwrap();
    for ((name, data), delivery) in all.iter().zip(&taken) {
        assert_eq!(headers(delivery).body, data[..]);
        assert_eq!(fs::read(files.path("done").join(OsStr::from_bytes(name))).unwrap(), *data);
    }
}

#[tokio::test]
async fn a_file_stays_until_it_is_acknowledged_and_keeps_its_id() {
    let mut files = inbox("delete: true").await;
    files.put("a", "data");
    files.consume("c", "*").await;
    let first = files.take("c", 1).await;
    files.release(&first).await.unwrap();
    assert_eq!(files.take("c", 1).await[0].delivery_count, 2);
    files.crash().await;
    let again = files.take("c", 1).await;
    assert_eq!((&headers(&again[0]).id, again[0].delivery_count), (&headers(&first[0]).id, 0));
    files.acknowledge(&again).await.unwrap();
    assert!(contents(&files, "").is_empty() && !files.path("done").exists());
}

#[tokio::test]
async fn an_earlier_file_of_the_same_name_is_not_overwritten() {
    let files = inbox("move_to: archive").await;
    files.consume("c", "*").await;
    for data in ["one", "two"] {
        files.put("a.csv", data);
        files.acknowledge(&files.take("c", 1).await).await.unwrap();
    }
    assert_eq!(contents(&files, "archive"), ["one", "two"]);
}

#[tokio::test]
async fn a_file_that_is_being_written_is_not_taken() {
    let slow = inbox_with("quiet_time: 1h", EMBEDDED).await;
    slow.put("a", "young");
    date(&slow, "a", 1);
    slow.consume("c", "*").await;
    assert_eq!(slow.receive("c", 9).await, []);

    let files = inbox("").await;
    let mut locked = vec![File::create(files.path("locked")).unwrap()];
    locked[0].lock().unwrap();
    [".hidden", "b.part", "whole"].iter().for_each(|name| files.put(name, ""));
    files.consume("c", "*").await;
    assert_eq!(names(&files.receive("c", 9).await), ["whole"]);
    locked.clear();
    assert_eq!(names(&files.take("c", 1).await), ["locked"]);
}

#[tokio::test]
async fn a_file_that_changes_while_held_stays_and_comes_again() {
    let files = inbox("delete: true").await;
    files.put("a", "one");
    files.consume("c", "*").await;
    let first = files.take("c", 1).await;
    files.append("a", " two");
    files.acknowledge(&first).await.unwrap();
    let second = files.take("c", 1).await;
    files.put("a", "another");
    files.acknowledge(&second).await.unwrap();
    let third = files.take("c", 1).await;
    assert_eq!([body(&second[0]), body(&third[0])], ["one two", "another"]);
    assert_ne!(headers(&second[0]).id, headers(&third[0]).id);
}

#[tokio::test]
async fn a_file_that_a_crash_left_aside_comes_back() {
    let files = inbox("").await;
    fs::create_dir(files.path(".triggerd")).unwrap();
    files.put(".triggerd/a.csv", "aside");
    files.put("a.csv", "newer");
    files.consume("c", "*.csv").await;
    let taken = files.take("c", 2).await;
    assert!(bodies(&taken).contains(&"aside") && bodies(&taken).contains(&"newer"));
}

#[tokio::test]
async fn an_acknowledged_file_that_a_crash_left_aside_does_not_come_again() {
    let mut files = inbox("").await;
    files.put("a", "data");
    files.consume("c", "*").await;
    files.acknowledge(&files.take("c", 1).await).await.unwrap();
    files.kill();
    fs::rename(files.path("done/a"), files.path(".triggerd/a")).unwrap();
    files.put("b", "later");
    files.boot().await;
    assert_eq!(names(&files.take("c", 1).await), ["b"]);
    assert_eq!(contents(&files, "done"), ["data"]);
}

#[tokio::test]
async fn links_pipes_and_patterns_lead_nowhere_else() {
    let (files, outside) = (inbox("").await, tempfile::tempdir().unwrap());
    fs::write(outside.path().join("secret"), "secret").unwrap();
    symlink(outside.path().join("secret"), files.path("link")).unwrap();
    assert!(
        std::process::Command::new("mkfifo").arg(files.path("pipe")).status().unwrap().success()
    );
    fs::create_dir(files.path("sub")).unwrap();
    files.put("sub/deep", "deep");
    files.put("plain", "plain");
    symlink(outside.path(), files.path("done")).unwrap();
    files.consume("c", "**").await;
    files.await_status("c", |status| status.cause.contains("done")).await;
    fs::remove_file(files.path("done")).unwrap();
    files.await_status("c", |status| status.connected).await;
    assert_eq!(bodies(&files.receive("c", 9).await), ["plain"]);
    for pattern in ["../*", "/etc/*", "sub/*", ".*", "[a"] {
        let definition = Consumer { connection: "files".into(), ..consumer("d", pattern) };
        let refused = files.create_consumer(definition).await;
        assert_refused(refused, Code::InvalidArgument, "INVALID_ARGUMENT", "consumer.destination");
    }
}

#[tokio::test]
async fn overlapping_patterns_compete_and_a_second_server_waits_its_turn() {
    let mut files = inbox("delete: true").await;
    files.put("a.csv", "data");
    files.consume("c", "*.csv").await;
    files.consume("d", "a.*").await;
    files.take("c", 1).await;
    assert_eq!(files.receive("d", 1).await, []);
    let config = fs::read_to_string(files.dir.path().join("config.yaml")).unwrap();
    let second = Server::with_config(&config).await;
    let definition = Consumer { connection: "files".into(), ..consumer("c", "*") };
    second.create_consumer(definition).await.unwrap();
    second.await_status("c", |status| status.cause.contains("another server")).await;
    files.kill();
    second.await_status("c", |status| status.connected).await;
    assert_eq!(body(&second.next_delivery("c").await), "data");
}

#[tokio::test]
async fn a_large_file_streams_in_place_and_resumes_after_a_crash() {
    let (mut files, data) = (inbox("").await, noise(LARGE));
    files.put("big", &data);
    files.consume("c", "*").await;
    let mut first = Download::open(&files, next_of("c")).await;
    assert_eq!(delivery(&first.start).body_size, LARGE as u64);
    first.chunk().await.unwrap();
    first.offset += MIB as u64 / 2 + 7;
    let mut second = Download::open(&files, first.resumed(next_of("c"))).await;
    assert_eq!(second.start.offset, first.offset);
    second.expect(&data).await;
    files.crash().await;
    let mut third = Download::open(&files, first.resumed(next_of("c"))).await;
    assert_eq!(third.start.offset, first.offset);
    third.expect(&data).await;
    assert!(files.body_files().is_empty() && files.path("big").exists());
    assert!(!files.close_stream(&third.start, false).await.unwrap());
    assert!(files.path("done/big").exists());
}

#[tokio::test]
async fn a_large_file_that_changes_under_its_reader_is_aborted_and_comes_again() {
    let (files, data) = (inbox("delete: true").await, noise(LARGE));
    files.put("big", &data[..LARGE - 9]);
    files.consume("c", "*").await;
    let stale = files.take("c", 1).await.remove(0);
    files.append("big", &data[LARGE - 9..]);
    let read = Download::open(&files, held(&stale)).await.rest().await;
    assert_refused(read, Code::Aborted, "UPLOAD_ABORTED", "");
    Download::open(&files, held(&files.take("c", 1).await[0])).await.expect(&data).await;
}

#[tokio::test]
async fn a_rule_sends_the_new_version_of_a_large_file_that_changed_while_held() {
    let (files, data) = (inbox("delete: true").await, noise(4 * MIB));
    files.put("big", &data[..4 * MIB - 9]);
    files.create_trigger(watching(&["*"])).await.unwrap();
    files.until(|status| status.pending == 1).await;
    files.append("big", &data[4 * MIB - 9..]);
    let bridge = Trigger { rules: vec![send_to("default", "filed")], ..watching(&["*"]) };
    files.replace(bridge, false).await.unwrap();
    eventually(async || (!files.path("big").exists()).then_some(())).await;
    assert_eq!(files.depth("filed").await, 1);
    files.create_consumer(consumer("c", "filed")).await.unwrap();
    Download::open(&files, held(&files.next_delivery("c").await)).await.expect(&data).await;
}

/// The size of the only dead letter's frames. Its body must be readable.
async fn read_dead_letter(files: &Files) -> usize {
    let message_id = files.dead_letter(DeadLetterReason::FatalError).await.message.unwrap().id;
    let request = ReadDeadLetterRequest { trigger: NAME.into(), message_id, ..Default::default() };
    let mut frames = files.triggers().read_dead_letter(request).await.unwrap().into_inner();
    let mut size = 0;
    while let Some(frame) = frames.message().await.unwrap() {
        size += prost::Message::encoded_len(&frame);
    }
    size
}

#[tokio::test]
async fn a_large_dead_letter_has_its_body_though_the_directory_failed_meanwhile() {
    let files = inbox("").await;
    files.put("big", noise(4 * MIB));
    files.create_trigger(Trigger { max_concurrency: 2, ..watching(&["*"]) }).await.unwrap();
    let mut worker = files.worker(&[SERVICE], 2).await;
    let running = worker.next().await;
    // A file takes the place of `done` in one step, before the server can make it anew.
    files.put(".file", "");
    renameat_with(CWD, files.path(".file"), CWD, files.path("done"), RenameFlags::EXCHANGE)
        .unwrap();
    files.await_receiver(RECEIVER, ReceiverState::Retrying).await;
    worker.answer(&running, OutcomeKind::FatalError);
    assert!(read_dead_letter(&files).await > 4 * MIB);
}

#[tokio::test]
async fn a_large_dead_letter_outlives_its_file() {
    let (mut files, data) = (inbox("delete: true").await, noise(4 * MIB));
    files.put("big", &data);
    files.create_trigger(watching(&["*"])).await.unwrap();
    let mut worker = files.attach().await;
    fail(&mut worker, OutcomeKind::FatalError, "no").await;
    eventually(async || (!files.path("big").exists()).then_some(())).await;
    files.crash().await;
    assert!(read_dead_letter(&files).await > data.len());
    assert_eq!(files.replay(DeadLetterReason::Unspecified).await, 1);
    let mut worker = files.attach().await;
    let replayed = worker.next().await;
    assert!(files.read(&replayed.deliveries[0]).await.unwrap() == data);
    worker.answer(&replayed, OutcomeKind::Success);
    files.await_no_bodies().await;
}

#[tokio::test]
async fn a_large_join_part_outlives_its_file() {
    let (files, data) = (inbox("delete: true").await, noise(4 * MIB));
    let join = Join { r#type: JoinType::And.into(), key: "file_size".into(), ..Default::default() };
    files.create_trigger(Trigger { join: Some(join), ..watching(&["*.a", "*.b"]) }).await.unwrap();
    files.put("x.a", &data);
    eventually(async || (!files.path("x.a").exists()).then_some(())).await;
    files.put("x.b", &data);
    let mut worker = files.attach().await;
    let parts = worker.next().await.deliveries;
    assert_eq!(names(&parts), ["x.a", "x.b"]);
    for part in &parts {
        assert!(files.read(part).await.unwrap() == data);
    }
}

#[tokio::test]
async fn a_one_shot_run_stops_and_lets_go_of_the_directory() {
    let files = inbox("once: true").await;
    ["a", "b"].iter().for_each(|name| files.put(name, name));
    files.create_trigger(watching(&["*"])).await.unwrap();
    let mut worker = files.attach().await;
    assert_eq!(work(&mut worker, 2).await, ["a", "b"]);
    files.await_receiver(RECEIVER, ReceiverState::Stopped).await;
    assert_eq!(contents(&files, "done"), ["a", "b"]);
    eventually(async || File::open(files.path(".triggerd")).unwrap().try_lock().ok()).await;
    files.put("c", "c");
    worker.assert_idle().await;
    files.set_receiver(RECEIVER, ReceiverState::Running).await.unwrap();
    assert_eq!(work(&mut worker, 1).await, ["c"]);
}

#[tokio::test]
async fn a_directory_is_counted_and_browsed_but_not_purged() {
    let files = inbox("").await;
    ["a", "b é", "c"].iter().for_each(|name| files.put(name, name));
    let (connection, destination) = ("files".to_owned(), "*".to_owned());
    let request =
        GetDestinationRequest { connection: connection.clone(), destination: destination.clone() };
    assert_eq!(files.destinations().get_destination(request).await.unwrap().into_inner().depth, 3);
    let purge = PurgeDestinationRequest {
        connection: connection.clone(),
        destination: destination.clone(),
        ..Default::default()
    };
    assert!(files.destinations().purge_destination(purge).await.is_err());
    let mut request =
        BrowseDestinationRequest { connection, destination, page_size: 1, ..Default::default() };
    for name in ["a", "b é", "c"] {
        let page = files.destinations().browse_destination(request.clone()).await.unwrap();
        assert_eq!(bodies(&page.get_ref().messages), [name]);
        request.page_token = page.into_inner().next_page_token;
    }
    assert_eq!(request.page_token, "");
}

pub async fn a_large_file_reaches(default: &str) {
    let (files, data) = (inbox_with("quiet_time: 0s, delete: true", default).await, noise(LARGE));
    files.put("big", &data);
    let bridge = Trigger { rules: vec![send_to("default", "filed")], ..watching(&["*"]) };
    files.create_trigger(bridge).await.unwrap();
    eventually(async || (!files.path("big").exists()).then_some(())).await;
    files.create_consumer(consumer("c", "filed")).await.unwrap();
    let arrived = files.next_delivery("c").await;
    assert_eq!(text(&arrived, "file_name"), "big");
    Download::open(&files, held(&arrived)).await.expect(&data).await;
}

#[tokio::test]
async fn a_large_file_reaches_the_embedded_broker_with_no_worker() {
    a_large_file_reaches(EMBEDDED).await;
}

async fn many_files_pass(count: u64) {
    let files = inbox("once: true").await;
    (0..count).for_each(|number| fs::write(files.path(number.to_string()), "x").unwrap());
    let bridge = Trigger { rules: vec![send_to("default", "out")], ..watching(&["*"]) };
    files.create_trigger(bridge).await.unwrap();
    for part in 1..=10 {
        eventually(async || (files.depth("out").await >= count * part / 10).then_some(())).await;
    }
    files.await_receiver(RECEIVER, ReceiverState::Stopped).await;
    assert_eq!(files.depth("out").await, count);
    assert_eq!(fs::read_dir(files.path("done")).unwrap().count() as u64, count);
}

#[tokio::test]
async fn each_of_many_files_passes_once() {
    many_files_pass(1000).await;
}

#[tokio::test]
#[ignore = "makes 100,000 files"]
async fn full_size_directory() {
    many_files_pass(100_000).await;
}
