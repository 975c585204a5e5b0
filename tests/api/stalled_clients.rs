//! Clients that stop reading.

use tonic::transport::Channel;
use triggerd::proto::*;

use crate::{clients::*, harness::*};

/// The default budget.
const BUDGET: usize = 64 * MIB;
/// What a further connection may cost: its buffers and a message or two.
const CONNECTION: usize = 256 << 10;

/// Waits until the consumer has handed out something, and has stopped fetching for its takers.
async fn await_stall(server: &Server, name: &str) {
    server.await_status(name, |status| status.delivered > 0 && status.waiting > 0).await;
    server.await_status(name, |status| status.waiting == 0).await;
}

async fn stall(backlog: usize, clients: usize) {
    let (mut server, data) = (Server::with_consumer(|_| ()).await, noise(16 << 10));
    for _ in 0..backlog / (2 * MIB) {
        server.send("q", vec![carrying(&data); 2 * MIB / data.len()]).await;
    }
    server.crash().await;
    let (depth, idle) = (server.depth("q").await, server.memory("RssAnon"));
    let mut first = Listener::open(server.channel(), "c", u32::MAX).await;
    let taken = first.take(2).await;
    let mut others = Vec::new();
    for _ in 1..clients {
        others.push(Listener::open(stock_channel(&server.address), "c", u32::MAX).await);
    }
    await_stall(&server, "c").await;
    let grown = server.memory("RssAnon").saturating_sub(idle);
    assert!(grown < BUDGET + (clients - 1) * CONNECTION, "{} MiB", grown / MIB);

    server.acknowledge(&taken[..1]).await.unwrap();
    first.send(ListenRequest { ack_ids: ack_ids(&taken[1..2]), ..Default::default() });
    server.await_depth("q", depth - 2).await;
    server.create_consumer(consumer("other", "q")).await.unwrap();
    assert!(!server.receive("other", 10).await.is_empty());
    server.create_trigger(trigger("t", &["jobs"], "service")).await.unwrap();
    server.send("jobs", (0..20).map(message)).await;
    let mut worker = server.worker(&["service"], 1).await;
    for _ in 0..20 {
        worker.succeed().await;
    }
    drop((first, others));
    server.await_status("c", |status| status.in_flight == 0).await;
    assert_eq!(server.depth("q").await, depth - 2);
}

#[tokio::test]
async fn a_stalled_client_holds_up_nobody_and_memory_stays_within_the_budget() {
    stall(96 * MIB, 1).await;
}

#[tokio::test]
async fn many_stalled_clients_share_the_budget() {
    stall(192 * MIB, 50).await;
}

#[tokio::test]
#[ignore = "needs 2 GiB of disk and a release build"]
async fn full_size_backlog_and_stalled_clients() {
    stall(2048 * MIB, 1).await;
    stall(2048 * MIB, 300).await;
}

#[tokio::test]
async fn a_client_that_stalls_on_a_trickle_leaves_new_messages_to_others() {
    let server = Server::with_consumer(|_| ()).await;
    let narrow = Channel::from_shared(format!("http://{}", server.address)).unwrap();
    let narrow = narrow.initial_stream_window_size(1000).connect_lazy();
    let _stalled = Listener::open(narrow, "c", 1000).await;
    // The first fills the window, and the second waits for it.
    for delivered in 1..=2 {
        server.send("q", [carrying(&noise(2000))]).await;
        server.await_status("c", |status| status.delivered == delivered).await;
    }
    server.create_consumer(consumer("other", "q")).await.unwrap();
    for round in 0..5 {
        server.send("q", [message(round)]).await;
        assert_eq!(bodies(&server.receive("other", 1).await), [round.to_string()]);
    }
}

#[tokio::test]
async fn a_consumer_that_found_no_budget_goes_on_when_there_is_some() {
    let server = Server::with_config("memory_budget: 8MiB").await;
    for name in ["c", "hog", "glutton"] {
        server.create_consumer(consumer(name, name)).await.unwrap();
    }
    server.send("c", [carrying(&noise(MIB))]).await;
    let _open = Download::open(&server, next_of("c")).await;
    let mut hogs = Vec::new();
    for name in ["hog", "glutton"] {
        server.send(name, [carrying(&noise(3 * MIB))]).await;
        let mut download = Download::open(&server, next_of(name)).await;
        download.rest().await.unwrap();
        hogs.push(delivery(&download.start).clone());
    }
    server.send("c", [message("next")]).await;
    let mut listener = Listener::open(server.channel(), "c", 1).await;
    let now = ReceiveRequest { consumer: "c".into(), ..Default::default() };
    let refused = server.consumers().receive(now).await;
    assert_refused(refused, tonic::Code::ResourceExhausted, "TOO_MANY", "");
    server.acknowledge(&hogs).await.unwrap();
    assert_eq!(bodies(&listener.take(1).await), ["next"]);
}

#[tokio::test]
async fn stalled_downloads_do_not_keep_a_consumer_from_the_next() {
    let server = Server::with_config("memory_budget: 8MiB").await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    let (data, mut stalled) = (noise(6 * MIB), Vec::new());
    for _ in 0..10 {
        server.send("q", [carrying(&data)]).await;
        let download = Download::try_open(stock_channel(&server.address), next_of("c")).await;
        stalled.push(download.unwrap().unwrap());
    }
    stalled.last_mut().unwrap().expect(&data).await;
}
