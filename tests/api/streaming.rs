//! SendStream and ReceiveStream.

use std::{fs, os::unix::fs::FileExt, time::Duration};

use bytes::Bytes;
use tonic::Code;
use triggerd::proto::{
    send_stream_request::{Frame, Open},
    *,
};

use crate::{clients::*, harness::*};

/// More than the buffers between the server and a client that does not read.
const LARGE: usize = 12 * MIB + 345;

/// A server with one large message, and a call that has read its first chunk.
async fn half_read(change: impl FnOnce(&mut Consumer)) -> (Server, Bytes, Download) {
    let (server, data) = (Server::with_consumer(change).await, noise(LARGE));
    server.upload(&data).await;
    let mut download = Download::open(&server, next_of("c")).await;
    download.chunk().await.unwrap().unwrap();
    (server, data, download)
}

#[tokio::test]
async fn only_closing_acknowledges_a_stream_of_any_size() {
    for mode in [AckMode::Client, AckMode::Auto] {
        let server = Server::with_consumer(|c| c.ack_mode = mode.into()).await;
        for size in [0, 1, 3 * MIB, 3 * MIB + 1] {
            let data = noise(size);
            server.upload(&data).await;
            let mut first = Download::open(&server, next_of("c")).await;
            assert_eq!(delivery(&first.start).body_size, size as u64);
            first.expect(&data).await;
            server.release(&[delivery(&first.start).clone()]).await.unwrap();
            let mut second = Download::open(&server, next_of("c")).await;
            assert_eq!(delivery(&second.start).delivery_count, 2);
            second.expect(&data).await;
            for _ in 0..2 {
                assert!(!server.close_stream(&second.start, false).await.unwrap());
            }
            assert_eq!(server.depth("q").await, 0);
        }
        server.await_no_bodies().await;
    }
}

#[tokio::test]
async fn a_stream_waits_for_its_first_part_and_can_close_itself() {
    let server = Server::with_consumer(|_| ()).await;
    let within = |wait| ReceiveStreamRequest { timeout: millis(wait), ..next_of("c") };
    for wait in [0, 30] {
        assert!(Download::try_open(server.channel(), within(wait)).await.unwrap().is_none());
    }
    let request = ReceiveStreamRequest { auto_close: true, chunk_size: 2, ..within(60_000) };
    let (mut download, _) =
        tokio::join!(Download::open(&server, request), server.send("q", [message("hello")]));
    assert_eq!(download.chunk().await.unwrap().unwrap(), "he");
    assert_eq!(download.rest().await.unwrap(), "llo");
    assert_eq!(server.depth("q").await, 0);
}

#[tokio::test]
async fn a_slow_reader_is_not_a_timeout() {
    let (server, data) = (Server::with_consumer(|c| c.lease = millis(200)).await, noise(LARGE));
    server.upload(&data).await;
    let request = ReceiveStreamRequest { read_timeout: millis(1000), ..next_of("c") };
    let mut download = Download::open(&server, request).await;
    tokio::time::sleep(Duration::from_millis(1500)).await;
    download.expect(&data).await;
}

#[tokio::test]
async fn a_download_resumes_while_held_after_a_cancel_and_after_a_crash() {
    let (mut server, data, mut dead) = half_read(|_| ()).await;
    let mut second = Download::open(&server, dead.resumed(next_of("c"))).await;
    assert_eq!(second.start.offset, dead.offset);
    assert_refused(dead.rest().await, Code::Aborted, "SUPERSEDED", "");
    assert!(server.close_stream(&dead.start, true).await.is_err());

    second.chunk().await.unwrap();
    let (request, offset) = (second.resumed(held(delivery(&second.start))), second.offset);
    drop(second);
    let mut third = Download::open(&server, request).await;
    assert_eq!(third.start.offset, offset);

    third.chunk().await.unwrap();
    server.crash().await;
    let stale = Download::try_open(server.channel(), held(delivery(&third.start))).await;
    assert_refused(stale, Code::FailedPrecondition, "STALE_ACK_ID", "ack_id");
    let mut fourth = Download::open(&server, third.resumed(next_of("c"))).await;
    assert_eq!(fourth.start.offset, third.offset);
    fourth.expect(&data).await;
    assert!(!server.close_stream(&fourth.start, false).await.unwrap());
    server.await_no_bodies().await;
}

#[tokio::test]
async fn a_resume_point_applies_to_its_own_body_and_within_it() {
    let server = Server::with_consumer(|_| ()).await;
    let twins = ["first", "second"].map(|body| Message { id: "same".into(), ..message(body) });
    server.send("q", twins).await;
    let mut first = Download::open(&server, next_of("c")).await;
    first.rest().await.unwrap();
    first.offset = 6;
    let past = Download::try_open(server.channel(), first.resumed(held(delivery(&first.start))));
    let past = past.await;
    assert_eq!(detail(past.as_ref().unwrap_err(), "size"), "5");
    assert_refused(past, Code::OutOfRange, "WRONG_OFFSET", "");
    server.close_stream(&first.start, false).await.unwrap();
    first.offset = 2;
    let mut second = Download::open(&server, first.resumed(next_of("c"))).await;
    assert_eq!(second.rest().await.unwrap(), "second");
}

#[tokio::test]
async fn resume_only_takes_its_own_message_and_leaves_another_first_in_line() {
    let mut server = Server::with_consumer(|_| ()).await;
    server.send("q", ["first", "second", "third"].map(message)).await;
    let only = ReceiveStreamRequest { resume_only: true, ..next_of("c") };
    let nameless = Download::try_open(server.channel(), only.clone()).await;
    assert_refused(nameless, Code::InvalidArgument, "INVALID_ARGUMENT", "resume.message_id");
    let mut first = Download::open(&server, next_of("c")).await;
    first.rest().await.unwrap();
    let again = first.resumed(only);

    server.crash().await;
    let mut resumed = Download::open(&server, again.clone()).await;
    assert_eq!(resumed.start.offset, 5);
    resumed.rest().await.unwrap();
    assert!(!server.close_stream(&resumed.start, false).await.unwrap());

    assert!(Download::try_open(server.channel(), again).await.unwrap().is_none());
    for body in ["second", "third"] {
        let mut next = Download::open(&server, next_of("c")).await;
        assert_eq!(next.rest().await.unwrap(), body);
        assert_eq!(delivery(&next.start).delivery_count, 1);
    }
}

#[tokio::test]
async fn a_cancelled_download_is_not_acknowledged_and_goes_to_others() {
    let (server, _, download) =
        half_read(|c| (c.lease, c.ack_mode) = (millis(300), AckMode::Auto.into())).await;
    server.create_consumer(consumer("other", "q")).await.unwrap();
    drop(download);
    let taken = server.next_delivery("other").await;
    assert_eq!((taken.body_size, taken.delivery_count), (LARGE as u64, 2));
}

#[tokio::test]
async fn a_message_that_keeps_breaking_its_reader_reaches_the_delivery_limit() {
    let (server, _, download) = half_read(|c| c.max_deliveries = 2).await;
    drop(download);
    let waiting = |wait| ReceiveStreamRequest { timeout: millis(wait), ..next_of("c") };
    assert_eq!(delivery(&Download::open(&server, waiting(60_000)).await.start).delivery_count, 2);
    eventually(async || {
        assert!(Download::try_open(server.channel(), waiting(50)).await.unwrap().is_none());
        (server.dead_reasons().await == ["DELIVERY_LIMIT"]).then_some(())
    })
    .await;
}

#[tokio::test]
async fn closing_early_keeps_a_whole_dead_letter() {
    let (mut server, data, mut download) = half_read(|_| ()).await;
    assert!(server.close_stream(&download.start, false).await.unwrap());
    assert_eq!(download.rest().await.unwrap_err().code(), Code::Aborted);
    server.crash().await;
    assert_eq!(server.depth("q").await, 0);
    assert_eq!(server.dead_reasons().await, ["CLOSED_EARLY"]);
    server.create_consumer(consumer("dead", "dead.consumer.c")).await.unwrap();
    let mut letter = Download::open(&server, next_of("dead")).await;
    letter.expect(&data).await;
    server.close_stream(&letter.start, false).await.unwrap();
    server.await_no_bodies().await;
}

#[tokio::test]
async fn closing_early_with_discard_keeps_nothing() {
    let (server, _, download) = half_read(|_| ()).await;
    assert!(!server.close_stream(&download.start, true).await.unwrap());
    assert_eq!((server.depth("q").await, server.depth("dead.consumer.c").await), (0, 0));
    drop(download);
    server.await_no_bodies().await;
}

#[tokio::test]
async fn a_corrupt_or_missing_body_is_data_loss_and_a_dead_letter() {
    for corrupt in [true, false] {
        let (server, data) = (Server::with_consumer(|_| ()).await, noise(4 * MIB));
        server.upload(&data).await;
        let mut files = server.body_files().into_iter();
        let path = files.find(|path| path.extension().unwrap() == "data").unwrap();
        if corrupt {
            let file = fs::File::options().write(true).open(path).unwrap();
            file.write_all_at(&[!data[2 * MIB]], 2 * MIB as u64).unwrap();
        } else {
            fs::remove_file(path).unwrap();
        }
        let mut download = Download::open(&server, next_of("c")).await;
        assert_refused(download.rest().await, Code::DataLoss, "BODY_LOST", "");
        assert!(download.offset <= 2 * MIB as u64);
        assert_eq!(server.dead_reasons().await, ["BODY_LOST"]);
        assert_eq!(server.depth("q").await, 0);
    }
}

#[tokio::test]
async fn dups_ok_and_transacted_consumers_cannot_stream() {
    let config = r#"connections: {tx: {url: "embedded://", transaction: local}}"#;
    let server = Server::with_config(config).await;
    server.send("q", [message("kept")]).await;
    for definition in [
        Consumer { ack_mode: AckMode::DupsOk.into(), ..consumer("lazy", "q") },
        Consumer { connection: "tx".into(), ..consumer("transacted", "q") },
    ] {
        let name = server.create_consumer(definition).await.unwrap().name;
        let result = Download::try_open(server.channel(), next_of(&name)).await;
        assert_refused(result, Code::FailedPrecondition, "UNSUPPORTED", "consumer");
    }
    assert_eq!(server.browse("q").await[0].delivery_count, 1);
}

#[tokio::test]
async fn a_live_upload_is_read_behind_its_sender_and_a_pause_times_out() {
    let (server, data) = (Server::with_consumer(|_| ()).await, noise(2000));
    let upload = Upload::open(&server, Open { live: true, ..open("u") }).await;
    upload.write(0, &data.slice(..700)).await;
    server.await_committed("u", 700).await;
    let request = ReceiveStreamRequest { read_timeout: millis(500), ..next_of("c") };
    let mut first = Download::open(&server, request).await;
    let paused = first.rest().await;
    assert_eq!(detail(paused.as_ref().unwrap_err(), "offset"), "700");
    assert_refused(paused, Code::DeadlineExceeded, "READ_TIMEOUT", "");
    assert!(server.receive("c", 1).await.is_empty());
    let mut second = Download::open(&server, first.resumed(held(delivery(&first.start)))).await;
    upload.write(700, &data.slice(700..)).await;
    upload.finish(Some(crc32c(&data))).await.unwrap();
    second.expect(&data).await;
    assert!(!server.close_stream(&second.start, false).await.unwrap());
}

#[tokio::test]
async fn an_abandoned_or_wrong_live_upload_leaves_the_queue() {
    let server = Server::with_consumer(|_| ()).await;
    for abandoned in [true, false] {
        let upload = Upload::open(&server, Open { live: true, ..open("") }).await;
        upload.write(0, &"part".into()).await;
        server.await_depth("q", 1).await;
        let mut download = Download::open(&server, next_of("c")).await;
        assert_eq!(download.chunk().await.unwrap().unwrap(), "part");
        match abandoned {
            true => upload.cancel().await,
            false => assert_eq!(upload.finish(Some(1)).await.unwrap_err().code(), Code::DataLoss),
        }
        assert_refused(download.rest().await, Code::Aborted, "UPLOAD_ABORTED", "");
        assert_eq!((server.depth("q").await, server.depth("dead.consumer.c").await), (0, 0));
        server.await_no_bodies().await;
    }
}

#[tokio::test]
async fn a_broken_upload_publishes_nothing_and_resumes_to_one_message() {
    let (mut server, data) = (Server::with_consumer(|_| ()).await, noise(5 * MIB));
    let part = async |server: &Server, index: usize| {
        let (upload, end) = (Upload::open(server, open("u")).await, (index + 1) * MIB);
        upload.write((index * MIB) as u64, &data.slice(index * MIB..end)).await;
        assert_eq!(server.await_committed("u", end).await.crc32c, crc32c(&data[..end]));
        upload
    };
    let half_closed = part(&server, 0).await.half_close().await;
    assert_refused(half_closed, Code::Aborted, "UPLOAD_INCOMPLETE", "");
    part(&server, 1).await.cancel().await;
    let fenced = part(&server, 2).await;
    let _killed = part(&server, 3).await;
    assert_refused(fenced.finish(None).await, Code::Aborted, "SUPERSEDED", "");
    server.crash().await;
    assert_eq!(server.depth("q").await, 0);

    for offset in [None, Some(0)] {
        let upload = Upload::open(&server, open("u")).await;
        upload.send(Frame::Chunk(Chunk { offset, data: "x".into() })).await;
        let wrong = upload.finish(None).await;
        assert_eq!(detail(wrong.as_ref().unwrap_err(), "offset"), (4 * MIB).to_string());
        assert_refused(wrong, Code::OutOfRange, "WRONG_OFFSET", "chunk.offset");
    }
    let other = Upload::open(&server, Open { destination: "other".into(), ..open("u") }).await;
    assert_eq!(other.finish(None).await.unwrap_err().code(), Code::AlreadyExists);

    let sent = part(&server, 4).await.finish(Some(crc32c(&data))).await.unwrap();
    server.crash().await;
    assert_eq!(Upload::open(&server, open("u")).await.finish(None).await.unwrap(), sent);
    assert_eq!(server.depth("q").await, 1);
    Download::open(&server, next_of("c")).await.expect(&data).await;
}

#[tokio::test]
async fn a_wrong_checksum_or_a_missing_finish_leaves_nothing() {
    let server = Server::start().await;
    for (id, size) in [("", 10), ("", 4 * MIB), ("u", 10)] {
        let (upload, data) = (Upload::open(&server, open(id)).await, noise(size));
        upload.write(0, &data).await;
        assert_eq!(upload.finish(Some(!crc32c(&data))).await.unwrap_err().code(), Code::DataLoss);
    }
    assert_eq!(server.upload_status("u").await.unwrap_err().code(), Code::NotFound);
    let upload = Upload::open(&server, open("")).await;
    upload.write(0, &noise(4 * MIB)).await;
    assert_eq!(upload.half_close().await.unwrap_err().code(), Code::Aborted);
    assert_eq!(server.depth("q").await, 0);
    server.await_no_bodies().await;
}
