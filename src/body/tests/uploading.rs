use tokio_util::sync::CancellationToken;

use super::*;
use crate::body::collector::LIVE_SILENCE;

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test]
async fn a_pause_or_a_drop_commits_all_that_was_received() {
    let (rig, data) = (Rig::new(), noise(BLOCK + 500));
    let committed = async |size| rig.status("id").await.unwrap().committed_size == size as u64;
    let mut upload = rig.open("id", false).await;
    for byte in 0..300 {
        upload.append(data.slice(byte..=byte)).await.unwrap();
    }
    until(async || committed(300).await).await;
    upload.append(data.slice(300..)).await.unwrap();
    drop(upload);
    until(async || committed(data.len()).await).await;
    assert!(rig.queue.messages.lock().is_empty());
}

#[tokio::test]
async fn reopening_fences_a_stuck_call() {
    let (rig, data) = (Rig::new(), noise(3000));
    let mut stuck = rig.open("id", false).await;
    stuck.append(data.slice(..2000)).await.unwrap();
    let mut next = rig.open("id", false).await;
    assert_eq!(next.start(), 2000);
    assert_eq!(reason(stuck.append(noise(10)).await), Reason::Superseded);
    assert_eq!(reason(stuck.finish(None).await), Reason::Superseded);
    next.append(data.slice(2000..)).await.unwrap();
    next.finish(None).await.unwrap();
    assert_eq!(rig.body_of(&rig.only_message()).await.unwrap(), data);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_calls_make_one_message() {
    let (rig, data) = (Rig::new(), noise(3 * BLOCK));
    let calls = (0..8).map(|_| async {
        loop {
            match rig.upload("id", false, &data, 5000).await {
                Ok(id) => return id,
                Err(error) => assert_eq!(error.reason(), Reason::Superseded),
            }
            tokio::time::sleep(Duration::from_millis(rand::random_range(0..100))).await;
        }
    });
    let ids = futures_util::future::join_all(calls).await;
    let message = rig.only_message();
    assert!(ids.iter().all(|id| *id == message.id));
    assert_eq!(rig.body_of(&message).await.unwrap(), data);
}

#[tokio::test]
async fn other_headers_are_refused_without_ending_the_rightful_call() {
    let rig = Rig::new();
    let rightful = rig.open("id", false).await;
    assert_eq!(reason(rig.bodies.open_upload(rig.spec("id", true)).await), Reason::AlreadyExists);
    rightful.finish(None).await.unwrap();
}

#[tokio::test]
async fn a_finished_id_repeats_its_answer_and_refuses_other_content() {
    let (mut rig, data) = (Rig::new(), noise(5000));
    let id = rig.upload("id", false, &data, 5000).await.unwrap();
    rig.queue.messages.lock().clear();
    rig.sweep_after(Duration::ZERO).await;
    assert_eq!(rig.count_files("bodies"), 0);
    rig.restart().await;

    assert_eq!(reason(rig.open("id", false).await.finish(Some(1)).await), Reason::AlreadyExists);
    assert_eq!(reason(rig.upload("id", false, &noise(6000), 500).await), Reason::AlreadyExists);
    assert_eq!(rig.upload("id", false, &data, 5000).await.unwrap(), id);
    assert!(rig.queue.messages.lock().is_empty());
}

#[tokio::test]
async fn a_message_consumed_while_its_send_is_in_doubt_is_not_sent_again() {
    for restarts in [false, true] {
        let (mut rig, data) = (Rig::new(), noise(5000));
        rig.queue.loses_answer.store(true, SeqCst);
        assert_eq!(reason(rig.upload("id", false, &data, 5000).await), Reason::OutcomeUnknown);
        rig.restart().await;
        let hold = rig.bodies.hold(&Manifest::of(&rig.only_message()).unwrap());
        rig.queue.messages.lock().clear();
        drop(hold);
        if restarts {
            rig.sweep_after(Duration::ZERO).await;
            rig.restart().await;
        }
        rig.upload("id", false, &data, 5000).await.unwrap();
        assert!(rig.queue.messages.lock().is_empty());
    }
}

#[tokio::test]
async fn a_wrong_checksum_discards_the_upload() {
    let rig = Rig::new();
    let mut upload = rig.open("id", false).await;
    upload.append(noise(5000)).await.unwrap();
    assert_eq!(reason(upload.finish(Some(1)).await), Reason::ChecksumMismatch);
    assert_eq!(reason(rig.status("id").await), Reason::NotFound);
    rig.sweep_after(Duration::ZERO).await;
    assert_eq!((rig.count_files("bodies"), rig.queue.messages.lock().len()), (0, 0));
    assert_eq!(rig.open("id", false).await.start(), 0);
}

#[tokio::test]
async fn an_upload_whose_bytes_vanished_is_lost_and_can_start_again() {
    let rig = Rig::new();
    let mut upload = rig.open("id", true).await;
    upload.append(noise(5000)).await.unwrap();
    upload.suspend().await;
    std::fs::write(rig.file(&rig.only_message(), "data"), b"short").unwrap();
    assert_eq!(reason(rig.bodies.open_upload(rig.spec("id", true)).await), Reason::BodyLost);
    assert_eq!(rig.open("id", true).await.start(), 0);
}

#[tokio::test]
async fn stopping_commits_and_ends_running_uploads() {
    let (rig, stop) = (Rig::new(), CancellationToken::new());
    let mut upload = rig.open("id", false).await;
    upload.append(noise(5000)).await.unwrap();
    stop.cancel();
    rig.bodies.clone().run(stop).await;
    assert_eq!(rig.status("id").await.unwrap().committed_size, 5000);
    assert_eq!(upload.failed().await.reason(), Reason::ShuttingDown);
}

#[tokio::test]
async fn a_live_reader_follows_the_sender_through_a_timeout_and_a_resume() {
    let (rig, data) = (Rig::new(), noise(2 * BLOCK + 10));
    let mut upload = rig.open("id", true).await;
    let message = rig.only_message();
    let mut reader = rig.reader(&message, 0).await.unwrap();
    for (start, end) in [(0, 3), (3, BLOCK), (BLOCK, BLOCK + 5)] {
        upload.append(data.slice(start..end)).await.unwrap();
        let chunk = Piece::Chunk { offset: start as u64, data: data.slice(start..end) };
        assert_eq!((reader.next().await.unwrap(), reader.size()), (chunk, None));
    }
    assert_eq!(upload.suspend().await.reason(), Reason::UploadIncomplete);

    let hasty = ReadOptions { read_timeout: Duration::from_millis(5), ..options(BLOCK + 5) };
    let mut hasty = read(Some(&rig.bodies), &rig.budget, &message, hasty).await.unwrap();
    let error = hasty.next().await.unwrap_err();
    assert_eq!(error.reason(), Reason::ReadTimeout);
    assert_eq!(error.metadata(), [("offset", (BLOCK + 5).to_string())]);

    let mut rest = Vec::new();
    let (end, sent) =
        tokio::join!(drain(&mut reader, &mut rest), rig.upload("id", true, &data, 999));
    assert_eq!((end.unwrap(), sent.unwrap()), (Extent::of(&data), rig.only_message().id));
    assert_eq!((&rest[..], reader.size()), (&data[BLOCK + 5..], Some(data.len() as u64)));
}

#[tokio::test]
async fn a_live_upload_aborts_when_it_cannot_finish() {
    for (id, crc32c) in [("", None), ("", Some(1)), ("id", Some(1)), ("id", None)] {
        let mut rig = Rig::new();
        let mut upload = rig.open(id, true).await;
        upload.append(noise(5000)).await.unwrap();
        let message = rig.only_message();
        let manifest = Manifest::of(&message).unwrap();
        let mut reader = rig.reader(&message, 0).await.unwrap();
        rig.sweep_after(LIVE_SILENCE * 2).await;
        assert!(!rig.bodies.is_aborted(&manifest).await, "its call is still open");
        match crc32c {
            Some(_) => assert_eq!(reason(upload.finish(crc32c).await), Reason::ChecksumMismatch),
            None => drop(upload.suspend().await),
        }
        if (id, crc32c) == ("id", None) {
            rig.sweep_after(LIVE_SILENCE - MINUTE).await;
            assert!(!rig.bodies.is_aborted(&manifest).await, "it can still resume");
            rig.sweep_after(LIVE_SILENCE).await;
        }
        assert_eq!(reason(drain(&mut reader, &mut Vec::new()).await), Reason::UploadAborted);
        assert_eq!(std::fs::metadata(rig.file(&message, "data")).unwrap().len(), 0);
        rig.restart().await;
        assert!(rig.bodies.is_aborted(&manifest).await);
        assert_eq!(reason(rig.body_of(&message).await), Reason::UploadAborted);
    }
}
