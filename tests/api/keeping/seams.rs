//! A crash between two steps that belong together.
//!
//! No kill can be timed that well, so these let both steps happen and cut the second off the log.

use prost::Message as _;
use triggerd::proto::send_stream_request::Frame;

use super::*;
use crate::{
    clients::*,
    forward_rig::Edge,
    limits::{framed, raw_call},
};

/// Cuts off the acknowledgements after the last message in a stopped server's log.
fn forget_last_marks(broker: &Path) {
    const PREAMBLE: usize = 24;
    const HEADER: usize = 28;
    let log = ending_in(broker, "log").pop().unwrap();
    let bytes = fs::read(&log).unwrap();
    let number = |at: usize| u32::from_le_bytes(*bytes[at..].first_chunk().unwrap()) as usize;
    let (mut at, mut end, mut marks) = (PREAMBLE, 0, 0);
    while at + HEADER <= bytes.len() && number(at + 12) > 0 {
        let (length, note) = (number(at + 12), number(at + 24) & 0xff_ffff);
        at += length;
        marks += usize::from(note > 0);
        if length > HEADER + note {
            (end, marks) = (at, 0);
        }
    }
    assert!(end > 0 && marks > 0, "there is nothing to forget");
    fs::write(log, &bytes[..end]).unwrap();
}

#[tokio::test]
async fn stored_but_unanswered_is_kept_and_its_repeat_is_a_duplicate() {
    let mut rig = Rig::new(detecting()).await;
    let messages = vec![named("m")];
    let request = SendRequest { destination: "in".into(), messages, ..Default::default() };
    let endpoint = tonic::transport::Channel::from_shared(format!("http://{}", rig.address));
    let deaf = endpoint.unwrap().initial_stream_window_size(1).connect_lazy();
    let call = raw_call(deaf, "ProducerService/Send", framed(&request.encode_to_vec()), true);
    let answer = call.await.unwrap().into_body();
    rig.crash().await;
    assert!(http_body_util::BodyExt::collect(answer).await.is_err());

    assert_eq!(rig.depth("in").await, 1);
    rig.send("in", ["m", "next"].map(named)).await;
    assert_eq!(rig.depth("in").await, 3);
    assert_eq!(work(&mut rig.attach().await, 2).await, ["m", "next"]);
}

#[tokio::test]
async fn forwarded_but_unmarked_arrives_once_at_another_triggerd() {
    let (mut edge, mut central) = Edge::paused("").await;
    edge.send("q", ["a", "b"].map(message)).await;
    edge.flush().await;
    edge.kill();
    central.crash().await;
    forget_last_marks(&edge.data_dir().join("forward-default/broker"));
    edge.boot().await;
    edge.send("q", [message("c")]).await;
    assert_eq!(edge.flush().await.forwarded, 3);
    assert_eq!(bodies(&central.browse("q").await), ["a", "b", "c"]);
}

#[tokio::test]
async fn forwarded_but_unmarked_arrives_again_where_it_is_at_least_once() {
    let mut edge = Edge(Server::with_config(&crate::forward_rig::config("embedded://", "")).await);
    edge.send("q", [named("a")]).await;
    assert_eq!(edge.flush().await.guarantee(), Guarantee::AtLeastOnce);
    edge.kill();
    forget_last_marks(&edge.data_dir().join("forward-default/broker"));
    edge.boot().await;
    edge.flush().await;
    assert_eq!(bodies(&edge.browse("q").await), ["a", "a"]);
}

#[tokio::test]
async fn completed_but_unacknowledged_runs_again_unless_duplicates_are_detected() {
    for (trigger, runs) in [(plain(), &["m", "next"][..]), (detecting(), &["next"])] {
        let (mut rig, mut worker) = Rig::served(trigger).await;
        rig.send("in", [named("m")]).await;
        worker.succeed().await;
        rig.await_depth("in", 0).await;
        rig.terminate().await;
        forget_last_marks(&rig.data_dir().join("broker"));
        rig.boot().await;
        rig.send("in", [named("next")]).await;
        assert_eq!(work(&mut rig.attach().await, runs.len()).await, runs);
        rig.await_depth("in", 0).await;
        rig.dead_letters(0).await;
    }
}

#[tokio::test]
async fn dead_lettered_but_unacknowledged_is_in_both_queues_with_its_body() {
    let (mut server, data) = (Server::with_consumer(|_| ()).await, noise(4 * MIB));
    server.upload(&data).await;
    let ack_ids = ack_ids(&server.receive("c", 1).await);
    server.consumers().reject(RejectRequest { ack_ids, error: "no".into() }).await.unwrap();
    server.kill();
    forget_last_marks(&server.data_dir().join("broker"));
    server.boot().await;
    server.create_consumer(consumer("dead", "dead.consumer.c")).await.unwrap();
    for name in ["c", "dead"] {
        let mut download = Download::open(&server, next_of(name)).await;
        download.expect(&data).await;
        server.close_stream(&download.start, false).await.unwrap();
    }
    server.await_no_bodies().await;
}

#[tokio::test]
async fn a_kill_in_mid_chunk_resumes_at_the_end_of_the_chunk_before() {
    let (mut server, data) = (Server::with_consumer(|_| ()).await, noise(4 * MIB));
    let chunk = |start: usize| Chunk { offset: None, data: data.slice(start..start + 100_001) };
    let frames = [Frame::Open(open("u")), Frame::Chunk(chunk(0)), Frame::Chunk(chunk(100_001))];
    let encode = |frame| framed(&SendStreamRequest { frame: Some(frame) }.encode_to_vec());
    let mut bytes = frames.map(encode).concat();
    bytes.truncate(bytes.len() - 50_000);
    let call = raw_call(server.channel(), "ProducerService/SendStream", bytes.into(), false);
    let call = tokio::spawn(call);
    server.await_committed("u", 1).await;
    server.crash().await;
    assert!(call.await.unwrap().is_err());
    assert_eq!(server.upload_status("u").await.unwrap().committed_size, 100_001);
    let upload = Upload::open(&server, open("u")).await;
    upload.write(100_001, &data.slice(100_001..)).await;
    upload.finish(Some(crc32c(&data))).await.unwrap();
    Download::open(&server, next_of("c")).await.expect(&data).await;
}
