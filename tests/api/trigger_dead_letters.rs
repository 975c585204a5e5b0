//! Listing, reading, purging and replaying a trigger's dead letters.

use tonic::{Code, Status};
use triggerd::proto::{DeadLetterReason as Why, OutcomeKind::*, *};

use crate::{
    harness::*,
    trigger_rig::{NAME, Rig, SERVICE, detection, fail, pattern, plain, work},
};

/// Dead letters with the ids and bodies `0` to `5`. The even ones had fatal errors, and the odd
/// ones used up their retries.
async fn six_dead() -> (Rig, Worker) {
    let (rig, mut worker) = Rig::served(plain()).await;
    rig.send("in", (0..6).map(|n| Message { id: n.to_string(), ..message(n) })).await;
    for kind in [FatalError, TransientError].repeat(3) {
        fail(&mut worker, kind, "").await;
    }
    rig.dead_letters(6).await;
    (rig, worker)
}

fn ids(letters: Vec<DeadLetter>) -> String {
    letters.into_iter().map(|letter| letter.message.unwrap().id).collect()
}

async fn read(rig: &Rig, id: &str, offset: u64) -> Result<Vec<u8>, Status> {
    use read_dead_letter_response::Frame;
    let request =
        ReadDeadLetterRequest { trigger: NAME.into(), message_id: id.into(), offset, queue: None };
    let mut frames = rig.triggers().read_dead_letter(request).await?.into_inner();
    assert!(matches!(frames.message().await?.unwrap().frame, Some(Frame::DeadLetter(_))));
    let mut body = Vec::new();
    while let Some(Frame::Chunk(chunk)) = frames.message().await?.and_then(|next| next.frame) {
        assert_eq!(chunk.offset, Some(offset + body.len() as u64));
        body.extend_from_slice(&chunk.data);
    }
    Ok(body)
}

#[tokio::test]
async fn dead_letters_are_listed_by_reason_in_pages() {
    let (rig, _) = six_dead().await;
    let (trigger, reason) = (NAME.into(), Why::FatalError.into());
    let mut request =
        ListDeadLettersRequest { trigger, reason, page_size: 2, ..Default::default() };
    for expected in ["02", "4"] {
        let page = rig.triggers().list_dead_letters(request.clone()).await.unwrap().into_inner();
        assert_eq!(ids(page.dead_letters), expected);
        request.page_token = page.next_page_token;
    }
    assert_eq!(request.page_token, "");
}

#[tokio::test]
async fn a_dead_letter_keeps_its_message_and_can_be_read_from_an_offset() {
    let (rig, mut worker) = Rig::served(plain()).await;
    let sent = Message { id: "it's".into(), group_id: "g".into(), ..message("the body") };
    rig.send("in", [with_text(sent, "colour", "rød")]).await;
    let delivered = fail(&mut worker, FatalError, "").await.deliveries.remove(0).message.unwrap();
    let letter = rig.dead_letter(Why::FatalError).await;
    assert_eq!(letter.message.unwrap(), Message { body: Default::default(), ..delivered });
    assert!(letter.body_size == 8 && letter.dead_time.is_some());
    assert_eq!(read(&rig, "it's", 4).await.unwrap(), b"body");
    assert_eq!(refusal(read(&rig, "it's", 9).await).0, Code::OutOfRange);
    assert_eq!(refusal(read(&rig, "absent", 0).await).0, Code::NotFound);
    let (code, _, field) = refusal(read(&rig, "", 0).await);
    assert_eq!((code, &*field), (Code::InvalidArgument, "message_id"));
    rig.dead_letters(1).await;
}

#[tokio::test]
async fn a_purge_takes_only_the_reason_and_ids_that_it_names() {
    let (rig, _) = six_dead().await;
    let purge = async |reason: Why, ids: &[&str]| {
        let message_ids = ids.iter().map(|id| id.to_string()).collect();
        let request = PurgeDeadLettersRequest {
            trigger: NAME.into(),
            reason: reason.into(),
            message_ids,
            queue: None,
        };
        rig.triggers().purge_dead_letters(request).await.map(|done| done.into_inner().purged)
    };
    assert_eq!(refusal(purge(Why::Unspecified, &["0"; 101]).await).2, "message_ids");
    assert_eq!(purge(Why::Unspecified, &["') OR TRUE OR JMSType IN ('"]).await.unwrap(), 0);
    assert_eq!(purge(Why::FatalError, &["0", "1"]).await.unwrap(), 1);
    assert_eq!(purge(Why::RetriesExhausted, &[]).await.unwrap(), 3);
    assert_eq!(ids(rig.dead_letters(2).await), "24");
    assert_eq!(purge(Why::Unspecified, &[]).await.unwrap(), 2);
}

#[tokio::test]
async fn a_replay_by_reason_waits_durably_for_a_disabled_trigger() {
    let (mut rig, _) = six_dead().await;
    rig.disable().await;
    assert_eq!(rig.replay(Why::RetriesExhausted).await, 3);
    rig.crash().await;
    rig.enable().await;
    let mut worker = rig.attach().await;
    assert_eq!(work(&mut worker, 3).await, ["1", "3", "5"]);
    assert_eq!(ids(rig.dead_letters(3).await), "024");
    assert_eq!(rig.status().await.receivers.len(), 1);
}

#[tokio::test]
async fn a_replay_reaches_its_trigger_alone_and_passes_its_history() {
    let on_topic = |name, service| trigger(name, &["topic://news"], service);
    let detecting = Trigger { duplicate_detection: detection(0, ""), ..on_topic(NAME, SERVICE) };
    let (rig, mut worker) = Rig::served(detecting).await;
    rig.create_trigger(on_topic("bystander", "audit")).await.unwrap();
    rig.send("topic://news", [message("m")]).await;
    let first = fail(&mut worker, FatalError, "first").await;
    for (earlier, kind) in [("first", FatalError), ("again", Success)] {
        let letter = rig.dead_letter(Why::FatalError).await;
        assert_eq!((&*letter.error, &*letter.origin), (earlier, "topic://news"));
        assert_eq!(rig.replay(Why::Unspecified).await, 1);
        let replayed = fail(&mut worker, kind, "again").await.deliveries.remove(0);
        assert_eq!(
            replayed,
            Delivery { ack_id: replayed.ack_id.clone(), ..first.deliveries[0].clone() }
        );
    }
    rig.await_depth("topic://news", 1).await;
    rig.dead_letters(0).await;
}

#[tokio::test]
async fn a_dead_letter_of_a_hundred_megabytes_is_replayed_whole() {
    let (mut rig, mut worker) = Rig::served(plain()).await;
    let body = pattern(100_000_000);
    rig.send_large("in", Message { id: "large".into(), ..Default::default() }, body.clone()).await;
    fail(&mut worker, FatalError, "").await;
    assert_eq!(rig.dead_letter(Why::FatalError).await.body_size, 100_000_000);
    rig.terminate().await;
    rig.boot().await;
    assert!(read(&rig, "large", 99_000_000).await.unwrap() == body[99_000_000..]);
    rig.replay(Why::Unspecified).await;
    let mut worker = rig.attach().await;
    assert!(rig.read(&worker.next().await.deliveries[0]).await.unwrap() == body);
}
