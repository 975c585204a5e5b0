//! Responses that are not read, and agents beside them.

use prost::Message as _;
use triggerd::proto::{AgentActivity::Forwarding, *};

use super::*;
use crate::forward_rig;

async fn with_backlog(count: usize, data: &Bytes) -> Server {
    let server = Server::capped().await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    for _ in 0..count {
        server.send("q", [carrying(data)]).await;
    }
    server
}

#[tokio::test]
async fn hundreds_of_stalled_calls_stay_within_the_budget_and_lose_nothing() {
    const CALLS: usize = 300;
    let data = noise(MIB);
    let server = with_backlog(CALLS + 50, &data).await;
    let mut stalled = Vec::new();
    for _ in 0..CALLS {
        stalled.push(Listener::open(narrow_channel(&server), "c", u32::MAX).await);
    }
    server.await_status("c", |status| status.delivered >= CALLS as u64).await;
    server.assert_serving().await;
    server.create_consumer(consumer("other", "q")).await.unwrap();
    assert!(server.next_delivery("other").await.message.unwrap().body == data);
    server.assert_peak("300 stalled Listen calls", 128);
    for listener in stalled.iter_mut().step_by(100) {
        assert!(listener.take(1).await[0].message.as_ref().unwrap().body == data);
    }
}

#[tokio::test]
async fn hundreds_of_unread_answers_stay_within_the_budget() {
    let server = with_backlog(200, &noise(MIB)).await;
    let request = ReceiveRequest { consumer: "c".into(), ..Default::default() };
    let (request, mut unread) = (framed(&request.encode_to_vec()), Vec::new());
    for _ in 0..200 {
        let channel = narrow_channel(&server);
        unread.push(raw_call(channel, "ConsumerService/Receive", request.clone(), true).await);
    }
    server.await_status("c", |status| status.delivered == 200).await;
    server.assert_serving().await;
    server.assert_peak("200 unread Receive calls", 128);
}

#[tokio::test]
async fn an_idle_call_keeps_nothing_of_its_large_response() {
    let server = with_backlog(100, &noise(2 * MIB)).await;
    let mut idle = Vec::new();
    for _ in 0..100 {
        let mut listener = Listener::open(server.channel(), "c", 1).await;
        server.acknowledge(&listener.take(1).await).await.unwrap();
        idle.push(listener);
    }
    server.assert_peak("100 idle Listen calls", 96);
}

#[tokio::test]
async fn an_agents_windows_count_against_the_budget() {
    let central = Server::start().await;
    let (http, url) = (free_address(), format!("triggerd://{}", central.address));
    let config = forward_rig::config(&url, "window_size: 1000, window_interval: 1h");
    let edge = Server::capped_at(CAP_MIB, &format!("http_listen: '{http}'\n{config}")).await;
    let outgoing = async || {
        let page = reqwest::get(format!("http://{http}/metrics")).await.unwrap().text().await;
        let series = r#"triggerd_memory_used_bytes{direction="outgoing"} "#;
        page.unwrap().lines().find_map(|line| line.strip_prefix(series)?.parse::<f64>().ok())
    };
    edge.send("q", [carrying(&noise(500_000))]).await;
    eventually(async || outgoing().await.filter(|&bytes| bytes >= 500_000.0)).await;
    edge.pause(Forwarding).await;
    eventually(async || outgoing().await.filter(|&bytes| bytes == 0.0)).await;
}

#[tokio::test]
async fn an_agent_goes_on_while_stalled_clients_fill_the_budget() {
    let central = Server::start().await;
    let far = format!("far: {{url: 'triggerd://{}', forward: {{}}}}", central.address);
    let config = format!("memory_budget: 8MiB\nconnections: {{{far}}}");
    let (edge, mut stalled) = (Server::capped_at(CAP_MIB, &config).await, Vec::new());
    edge.create_consumer(consumer("c", "q")).await.unwrap();
    for delivered in 1..=3 {
        edge.send("q", [carrying(&noise(3 * MIB))]).await;
        stalled.push(Listener::open(narrow_channel(&edge), "c", 1).await);
        edge.await_status("c", |status| status.delivered == delivered).await;
    }
    let messages = vec![carrying(&noise(100_000)); 30];
    let request = SendRequest { connection: "far".into(), destination: "q".into(), messages };
    edge.producer().send(request).await.unwrap();
    central.await_depth("q", 30).await;
}
