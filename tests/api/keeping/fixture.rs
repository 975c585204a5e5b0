//! A data directory that every later version must open.
//!
//! Never replace an archive once its format is released: add one for the new format.

use bytes::Bytes;
use prost::encoding::int64;
use prost_types::Timestamp;
use triggerd::proto::send_stream_request::Open;

use super::*;
use crate::clients::*;

const ARCHIVE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/formats/1.tar.gz");
/// The start of the year 2200, so that nothing in it lapses.
const FAR_SECONDS: i64 = 7_258_118_400;
const LINES: &str = "first\nsecond\nthird\n";

fn stored_body() -> Bytes {
    pattern(70_000)
}

fn configure(server: &Server, central: &Server) {
    let log = server.dir.path().join("app.log");
    fs::write(&log, LINES).unwrap();
    let far = format!("{{url: 'triggerd://{}', forward: {{}}}}", central.address);
    let yaml = format!("connections: {{far: {far}, files: {{url: 'log://{}'}}}}", log.display());
    fs::write(server.dir.path().join("config.yaml"), yaml).unwrap();
}

/// A server that has not yet started on a copy of the archive.
pub fn unpacked(central: &Server) -> Server {
    let server = Server::unstarted("");
    configure(&server, central);
    // The log has another inode now, so it is known again only as a rotated copy.
    fs::rename(server.dir.path().join("app.log"), server.dir.path().join("app.log.1")).unwrap();
    run(Command::new("tar")
        .args(["--no-same-owner", "-xzf", ARCHIVE, "-C"])
        .arg(server.dir.path()));
    server
}

async fn triggers_with_state(rig: &Rig) {
    let duplicate_detection = detection(90 * 365 * 24 * HOUR, "");
    rig.create_trigger(Trigger { duplicate_detection, ..plain() }).await.unwrap();
    rig.create_trigger(joining("join")).await.unwrap();
    for name in ["suspended", "disabled"] {
        rig.create_trigger(trigger(name, &[name], name)).await.unwrap();
    }
    let suspend = SuspendTriggerRequest { name: "suspended".into(), until_restart: false };
    rig.triggers().suspend_trigger(suspend).await.unwrap();
    rig.triggers()
        .disable_trigger(DisableTriggerRequest { name: "disabled".into() })
        .await
        .unwrap();
}

/// A history entry, a dead letter and a join part.
async fn traffic(rig: &Rig, age: &str) {
    let mut worker = rig.attach().await;
    rig.send("in", [named(age), named(&format!("{age} failure"))]).await;
    worker.succeed().await;
    fail(&mut worker, OutcomeKind::FatalError, age).await;
    rig.send("left", [part(age, age)]).await;
    for queue in ["in", "left"] {
        rig.await_depth(queue, 0).await;
    }
}

/// Until the state has moved to its database, and the log has a sealed segment with an index.
async fn age(rig: &Rig) {
    let selector = format!("a = '{}'", "x".repeat(60_000));
    while rig.data_dir().join("state/journal-1").exists() {
        let filler = Consumer { selector: selector.clone(), ..consumer("filler", "filler") };
        rig.create_consumer(filler).await.unwrap();
        let request = DeleteConsumerRequest { name: "filler".into(), discard_backlog: false };
        rig.consumers().delete_consumer(request).await.unwrap();
    }
    rig.send("filler", [carrying(&vec![0; 2 * MIB].into())]).await;
    let purge = PurgeDestinationRequest { destination: "filler".into(), ..Default::default() };
    rig.destinations().purge_destination(purge).await.unwrap();
    let broker = rig.data_dir().join("broker");
    eventually(async || (size_of_files(&broker) < 9 * MIB as u64).then_some(())).await;
    assert!(!ending_in(&broker, "index").is_empty());
}

#[tokio::test]
#[ignore = "makes the archive; TRIGGERD_TEST_ARCHIVE says where to keep it"]
async fn make() {
    let (central, mut rig) = (Server::start().await, Rig(Server::unstarted("")));
    configure(&rig, &central);
    rig.boot().await;
    triggers_with_state(&rig).await;
    traffic(&rig, "old").await;
    let urgent = Message { priority: Some(9), ..with_text(named("urgent"), "colour", "rød") };
    let delivery_time = Some(Timestamp { seconds: FAR_SECONDS, nanos: 0 });
    let delayed = Message { delivery_time, ..named("delayed") };
    rig.send("orders", ["held", "done", "waiting"].map(named).into_iter().chain([delayed])).await;
    let (durable_subscription, selector) = ("audit".into(), "kind = 'a'".into());
    let audit = Consumer { durable_subscription, selector, ..consumer("audit", "topic://news") };
    rig.create_consumer(audit).await.unwrap();
    rig.send("topic://news", [with_text(named("news"), "kind", "a")]).await;
    age(&rig).await;

    traffic(&rig, "new").await;
    rig.create_consumer(consumer("orders", "orders")).await.unwrap();
    rig.acknowledge(&rig.receive("orders", 2).await[1..]).await.unwrap();
    rig.send("orders", [urgent]).await;
    rig.set_receiver("consumers/audit", ReceiverState::Paused).await.unwrap();
    let live = Upload::open(&rig, Open { live: true, ..open("") }).await;
    live.write(0, &stored_body()).await;
    live.finish(None).await.unwrap();
    let unfinished = Upload::open(&rig, open("unfinished")).await;
    unfinished.write(0, &stored_body().slice(..1000)).await;
    unfinished.half_close().await.unwrap_err();
    let pause =
        PauseAgentRequest { name: "far".into(), activity: AgentActivity::Forwarding.into() };
    rig.agents().pause_agent(pause).await.unwrap();
    let (connection, messages) = ("far".into(), ["one", "two"].map(named).into());
    rig.producer()
        .send(SendRequest { connection, destination: "q".into(), messages })
        .await
        .unwrap();
    let lines = Consumer { connection: "files".into(), ..consumer("lines", "lines") };
    rig.create_consumer(lines).await.unwrap();
    rig.acknowledge(&[rig.next_delivery("lines").await]).await.unwrap();
    rig.kill();

    // The one edit by hand: the upload's last use moves into the future.
    let record = ending_in(&rig.data_dir().join("bodies/uploads"), "record").remove(0);
    let mut bytes = fs::read(&record).unwrap();
    bytes.truncate(bytes.len() - 4);
    int64::encode(8, &(FAR_SECONDS * 1000), &mut bytes);
    bytes.extend(crc32c(&bytes).to_le_bytes());
    fs::write(record, bytes).unwrap();
    let archive = std::env::var_os("TRIGGERD_TEST_ARCHIVE");
    let archive = archive.map_or(rig.dir.path().join("archive"), PathBuf::from);
    let mut tar = Command::new("tar");
    tar.args(["--numeric-owner", "--sparse", "-czf"]).arg(archive);
    run(tar.arg("-C").arg(rig.dir.path()).arg("data"));
}

async fn opened() -> (Rig, Server) {
    let central = Server::start().await;
    let mut server = unpacked(&central);
    server.boot().await;
    (Rig(server), central)
}

#[tokio::test]
async fn its_queues_subscriptions_and_bodies_are_found() {
    let (rig, _central) = opened().await;
    let orders = rig.receive("orders", 10).await;
    assert_eq!(bodies(&orders), ["urgent", "held", "waiting"]);
    assert_eq!(orders.iter().map(|each| each.delivery_count).collect::<Vec<_>>(), [1, 2, 1]);
    assert_eq!(crate::clients::text(&orders[0], "colour"), "rød");
    rig.acknowledge(&orders).await.unwrap();
    assert_eq!(rig.depth("orders").await, 1);

    assert_eq!(rig.receiver_status("consumers/audit").await.state(), ReceiverState::Paused);
    rig.send("topic://news", ["a", "b"].map(|kind| with_text(named(kind), "kind", kind))).await;
    rig.set_receiver("consumers/audit", ReceiverState::Running).await.unwrap();
    assert_eq!(bodies(&rig.receive("audit", 10).await), ["news", "a"]);

    assert_eq!(rig.upload_status("unfinished").await.unwrap().committed_size, 1000);
    let upload = Upload::open(&rig, open("unfinished")).await;
    upload.write(1000, &stored_body().slice(1000..)).await;
    upload.finish(Some(crc32c(&stored_body()))).await.unwrap();
    rig.create_consumer(consumer("c", "q")).await.unwrap();
    for _ in 0..2 {
        Download::open(&rig, next_of("c")).await.expect(&stored_body()).await;
    }
    assert!(!rig.log().contains("ERROR") && !rig.log().contains("WARN"), "{}", rig.log());
}

#[tokio::test]
async fn its_triggers_history_joins_and_dead_letters_are_found() {
    let (rig, _central) = opened().await;
    assert_eq!(rig.trigger_status("suspended").await.state(), TriggerState::Suspended);
    assert_eq!(rig.trigger_status("disabled").await.state(), TriggerState::Disabled);
    let letters = rig.dead_letters(2).await;
    assert_eq!([&letters[0].error, &letters[1].error], ["old", "new"]);
    rig.send("in", ["old", "new", "fresh"].map(named)).await;
    let mut worker = rig.attach().await;
    assert_eq!(work(&mut worker, 1).await, ["fresh"]);
    assert_eq!(rig.replay(DeadLetterReason::Unspecified).await, 2);
    assert_eq!(work(&mut worker, 2).await, ["old failure", "new failure"]);
    rig.send("right", [part("old", "1"), part("new", "2")]).await;
    assert_eq!(work(&mut rig.worker(&["joined"], 0).await, 2).await, ["old,1", "new,2"]);
}

#[tokio::test]
async fn its_agents_backlog_and_its_logs_offset_are_found() {
    let (rig, central) = opened().await;
    assert_eq!(body(&rig.next_delivery("lines").await), "second");
    assert_eq!(central.depth("q").await, 0);
    let resume =
        ResumeAgentRequest { name: "far".into(), activity: AgentActivity::Forwarding.into() };
    rig.agents().resume_agent(resume).await.unwrap();
    central.await_depth("q", 2).await;
    assert_eq!(bodies(&central.browse("q").await), ["one", "two"]);
}
