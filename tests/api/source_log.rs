//! A followed log as a source.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    os::unix::fs::symlink,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use triggerd::{message::Scalar, proto::*};

use crate::{
    configuration::complaint,
    harness::*,
    source_rig::*,
    trigger_rig::{send_to, work},
};

async fn log_with(settings: &str, default: &str) -> Files {
    let settings = format!("log: {{poll_interval: 20ms, {settings}}}");
    Files::start(&format!("{{url: 'log://DIR/{LOG}', {settings}}}"), default).await
}

async fn log(settings: &str) -> Files {
    log_with(settings, EMBEDDED).await
}

#[tokio::test]
async fn odd_and_overlong_lines_arrive_whole() {
    let files = log("max_entry_size: 1KiB, flush_after: 50ms").await;
    let long = [b'x'; 1500];
    files.append(LOG, [&b"crlf\r\n\n\xff\xfe\n"[..], &long, b"\nunended"].concat());
    files.consume("c", "lines").await;
    let taken = files.take("c", 6).await;
    let found: Vec<_> = taken.iter().map(|delivery| &headers(delivery).body[..]).collect();
    assert_eq!(found, [&b"crlf"[..], b"", b"\xff\xfe", &long[..1024], &long[1024..], b"unended"]);
    let partial = |d: &Delivery| headers(d).property("partial") == Some(Scalar::Bool(true));
    assert_eq!(
        taken.iter().map(partial).collect::<Vec<_>>(),
        [false, false, false, true, false, false]
    );
}

#[tokio::test]
async fn an_entry_of_several_lines_is_one_message_and_waits_for_its_end() {
    let files = log(r"entry_start: '^\d', flush_after: 1h").await;
    files.create_trigger(watching(&["lines"])).await.unwrap();
    let mut worker = files.attach().await;
    files.append(LOG, "1 boom\n  at a\n");
    worker.assert_idle().await;
    files.append(LOG, "  at b\n2 fine\n");
    fs::rename(files.path(LOG), files.path("app.log-20260101")).unwrap();
    files.append(LOG, "3 next\n4 held\n");
    assert_eq!(work(&mut worker, 3).await, ["1 boom\n  at a\n  at b", "2 fine", "3 next"]);
}

#[tokio::test]
async fn only_what_was_not_acknowledged_comes_again_after_a_crash() {
    let mut files = log("").await;
    files.append(LOG, "a\nb\nc\nd\n");
    files.consume("c", "lines").await;
    files.consume("other", "again").await;
    let taken = files.take("c", 4).await;
    files.acknowledge(&[taken[2].clone(), taken[0].clone()]).await.unwrap();
    files.kill();
    fs::rename(files.path(LOG), files.path("app.log.1")).unwrap();
    files.append(LOG, "e\n");
    files.boot().await;
    let again = files.take("c", 3).await;
    assert_eq!(bodies(&again), ["b", "d", "e"]);
    assert_eq!(headers(&again[0]).id, headers(&taken[1]).id);
    assert_eq!(again.iter().map(|d| d.delivery_count).collect::<Vec<_>>(), [0, 0, 1]);
    assert_eq!(bodies(&files.take("other", 5).await), ["a", "b", "c", "d", "e"]);
}

#[tokio::test]
async fn a_new_destination_passes_over_rotated_files_and_if_told_the_live_one() {
    for (settings, expected) in [("", &["old", "new"][..]), ("from_end: true", &["new"])] {
        let files = log(settings).await;
        files.append("app.log.1", "older\n");
        files.append(LOG, "old\n");
        files.consume("c", "lines").await;
        files.await_status("c", |status| status.connected).await;
        files.append(LOG, "new\n");
        assert_eq!(bodies(&files.take("c", expected.len()).await), expected);
    }
}

#[tokio::test]
async fn a_file_that_vanished_unread_is_reported() {
    let mut files = log("").await;
    files.append(LOG, "a\n");
    files.consume("c", "lines").await;
    files.take("c", 1).await;
    files.kill();
    fs::rename(files.path(LOG), files.path("app.log.1.gz")).unwrap();
    files.boot().await;
    files.await_log("had not been read are lost").await;
}

#[tokio::test]
async fn the_gap_that_a_writer_leaves_after_a_truncation_is_no_entry() {
    let files = log("").await;
    let mut writer = File::create(files.path(LOG)).unwrap();
    files.consume("c", "lines").await;
    for line in ["first".to_owned(), "x".repeat(10_000), "third".into(), "fourth".into()] {
        writer.write_all(format!("{line}\n").as_bytes()).unwrap();
        assert!(headers(&files.take("c", 1).await[0]).body == line);
        writer.set_len(0).unwrap();
    }
}

#[tokio::test]
async fn a_link_is_not_followed() {
    let files = log("").await;
    files.append("elsewhere", "secret\n");
    symlink(files.path("elsewhere"), files.path(LOG)).unwrap();
    files.consume("c", "lines").await;
    files.await_status("c", |status| status.cause.contains("link")).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_disabled_trigger_has_the_file_closed() {
    let files = log("").await;
    files.append(LOG, "a\n");
    let is_open = || {
        let mut all = fs::read_dir(format!("/proc/{}/fd", files.pid())).unwrap().flatten();
        all.any(|fd| fs::read_link(fd.path()).is_ok_and(|path| path.ends_with(LOG)))
    };
    files.create_trigger(watching(&["lines"])).await.unwrap();
    eventually(async || is_open().then_some(())).await;
    files.disable().await;
    eventually(async || (!is_open()).then_some(())).await;
}

#[tokio::test]
async fn wrong_settings_stop_the_server() {
    let mut server = Server::start().await;
    server.terminate().await;
    for (connection, expected) in [
        ("url: 'log://var/log/a'", "log:///full/path"),
        ("url: 'log:///var/log/'", "name the log's file"),
        ("url: 'log:///a', log: {entry_start: '('}", "regex"),
        ("url: 'log:///a', log: {max_entry_size: 1GiB}", "c.log.max_entry_size"),
        ("url: 'log:///a', directory: {}", "c.directory"),
        ("url: 'file:///a', directory: {delete: true, move_to: b}", "c.directory.delete"),
        ("url: 'file:///a', directory: {recursive: true}", "unknown key"),
    ] {
        let said = complaint(&server, &format!("connections: {{c: {{{connection}}}}}"));
        assert!(said.contains(expected), "{connection}: {said}");
    }
}

/// Writes numbers until told to stop, and returns how many. It rotates by renaming, writing on to
/// the old file for a moment, and by copying and truncating.
fn write_and_rotate(path: PathBuf, stop: &AtomicBool) -> u64 {
    let open = || File::options().create(true).append(true).open(&path).unwrap();
    let numbered = |number: u64| path.with_extension(format!("log.{number}"));
    let (mut file, mut next) = (open(), 0);
    let mut write = |file: &mut File| {
        let text: String = (next..next + 50).map(|number| format!("<{number}>\n")).collect();
        // Lines are torn, as a buffered writer tears them.
        text.as_bytes().chunks(97).for_each(|part| file.write_all(part).unwrap());
        next += 50;
        std::thread::sleep(Duration::from_millis(10));
    };
    for rotations in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
        (0..8).for_each(|_| write(&mut file));
        (1..=rotations).rev().for_each(|n| fs::rename(numbered(n), numbered(n + 1)).unwrap());
        if rotations % 3 == 2 {
            fs::copy(&path, numbered(1)).unwrap();
            file.set_len(0).unwrap();
        } else {
            fs::rename(&path, numbered(1)).unwrap();
            let mut new = open();
            write(&mut new);
            write(&mut file);
            file = new;
        }
    }
    next
}

pub async fn a_rotating_log_reaches(default: &str) {
    let mut files = log_with("flush_after: 1h", default).await;
    files.create_trigger(watching(&["lines"])).await.unwrap();
    files.until(|status| status.receivers.iter().any(|receiver| receiver.connected)).await;
    let stop = Arc::new(AtomicBool::new(false));
    let (path, stopping) = (files.path(LOG), stop.clone());
    let writer = std::thread::spawn(move || write_and_rotate(path, &stopping));
    // With no worker, the first crash is sure to find lines that are read and not yet sent.
    files.until(|status| status.pending > 0).await;
    files.crash().await;
    let bridge = Trigger { rules: vec![send_to("default", "logged")], ..watching(&["lines"]) };
    files.replace(bridge, false).await.unwrap();
    for downtime in [0, 400, 50, 250] {
        files.counted(|counters| counters.succeeded > 500).await;
        files.kill();
        tokio::time::sleep(Duration::from_millis(downtime)).await;
        files.boot().await;
    }
    stop.store(true, Ordering::Relaxed);
    let written = writer.join().unwrap();
    let mut ids: BTreeMap<_, Option<String>> =
        (0..written).map(|number| (format!("<{number}>"), None)).collect();
    files.create_consumer(consumer("c", "logged")).await.unwrap();
    eventually(async || {
        let taken = files.receive("c", 10_000).await;
        for delivery in &taken {
            let (first, id) = (ids.get_mut(body(delivery)), &headers(delivery).id);
            let first = first.expect("a torn line arrived").get_or_insert_with(|| id.clone());
            assert_eq!(first, id, "a line came again under another id");
        }
        if !taken.is_empty() {
            files.acknowledge(&taken).await.unwrap();
        }
        ids.values().all(Option::is_some).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_log_rotated_under_load_reaches_the_embedded_broker_across_crashes() {
    a_rotating_log_reaches(EMBEDDED).await;
}
