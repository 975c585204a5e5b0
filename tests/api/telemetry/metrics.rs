//! `/metrics` and the probes.

use std::{fs, net::TcpListener, process::Command};

use triggerd::proto::*;

use super::{
    scrape::{Port, Scrape},
    sent_ago,
};
use crate::{
    harness::*,
    trigger_rig::{Rig, fail, plain, retries},
};

/// Does a little of everything, and checks the counts.
pub async fn scrape_of_a_busy_server() -> Scrape {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let far = format!("far: {{url: 'triggerd://{}', forward: {{}}}}", silent.local_addr().unwrap());
    let mut server = Server::with_connections(&far).await;
    let port = Port::of(&mut server).await;
    let join = Some(Join { r#type: JoinType::And.into(), ..Default::default() });
    server.create_trigger(Trigger { join, ..trigger("j", &["left", "right"], "s") }).await.unwrap();
    server
        .create_trigger(Trigger { retry: retries(1, 1), ..trigger("t", &["in"], "s") })
        .await
        .unwrap();
    let mut worker = server.worker(&["s"], 0).await;
    server.send("left", (0..2).map(|key| with_text(message(""), "activation", key))).await;
    server.send("in", (0..3).map(message)).await;
    fail(&mut worker, OutcomeKind::TransientError, "").await;
    worker.succeed().await;
    fail(&mut worker, OutcomeKind::FatalError, "").await;
    worker.next().await;

    server.create_consumer(consumer("c", "q")).await.unwrap();
    server.send("q", [message(1), message(2)]).await;
    let taken = server.receive("c", 2).await;
    server.acknowledge(&taken[..1]).await.unwrap();
    server.send("idle", [sent_ago(3600), Message { priority: Some(9), ..sent_ago(60) }]).await;
    for (connection, priority) in [("far", 4), ("default", 10)] {
        let messages = vec![Message { priority: Some(priority), ..message("12345") }];
        let request =
            SendRequest { connection: connection.into(), destination: "q".into(), messages };
        assert_eq!(server.producer().send(request).await.is_ok(), priority == 4);
    }
    port.shows(
        r#"
        triggerd_sent_messages_total{connection="default",destination="q",outcome="confirmed"} 2
        triggerd_sent_messages_total{connection="default",destination="q",outcome="refused"} 1
        triggerd_send_duration_seconds_count{connection="default"} 4
        triggerd_rpc_calls_total{method="ProducerService/Send",code="Ok"} 5
        triggerd_rpc_calls_total{method="ProducerService/Send",code="InvalidArgument"} 1
        triggerd_rpc_duration_seconds_count{method="ProducerService/Send"} 6
        triggerd_rpc_open_calls{method="WorkerService/Work"} 1
        triggerd_trigger_received_messages_total{trigger="t"} 3
        triggerd_trigger_invocations_total{trigger="t"} 4
        triggerd_trigger_messages_total{trigger="t",outcome="succeeded"} 1
        triggerd_trigger_messages_total{trigger="t",outcome="dead_lettered"} 1
        triggerd_trigger_errors_total{trigger="t",kind="transient"} 1
        triggerd_trigger_errors_total{trigger="t",kind="fatal"} 1
        triggerd_trigger_running_invocations{trigger="t"} 1
        triggerd_trigger_state{trigger="t",state="enabled"} 1
        triggerd_handler_duration_seconds_count{trigger="t"} 3
        triggerd_open_joins{trigger="j"} 2
        triggerd_receivers{taker="trigger",name="j",state="running"} 2
        triggerd_receiver_in_flight_messages{taker="consumer",name="c"} 1
        triggerd_consumer_delivered_messages_total{consumer="c"} 2
        triggerd_consumer_messages_total{consumer="c",outcome="acknowledged"} 1
        triggerd_dead_letters{connection="default",destination="dead.trigger.t"} 1
        triggerd_backlog_messages{connection="default",destination="idle",subscription=""} 2
        triggerd_forward_backlog_messages{connection="far"} 1
        triggerd_forward_backlog_bytes{connection="far"} 5
        triggerd_connection_up{connection="default",provider="embedded"} 1
        "#,
    )
    .await
}

#[tokio::test]
async fn the_metrics_count_what_happened_and_the_oldest_age_ignores_priority() {
    let scrape = scrape_of_a_busy_server().await;
    let idle = r#"triggerd_backlog_oldest_age_seconds{connection="default",destination="idle""#;
    assert!((3600.0..4000.0).contains(&scrape.values(idle)[0]));
    let [size, available, used] = ["size", "available", "used"]
        .map(|what| scrape.values(&format!("triggerd_disk_{what}"))[0]);
    assert!(used > 0.0 && available > 0.0 && used + available <= size);
}

#[tokio::test]
async fn a_trigger_that_is_made_again_continues_its_counters() {
    let mut rig = Rig::empty().await;
    let port = Port::of(&mut rig).await;
    let mut worker = rig.attach().await;
    for (count, total) in [(3, 3), (1, 4)] {
        rig.create_trigger(plain()).await.unwrap();
        rig.feed(0..count).await;
        crate::trigger_rig::work(&mut worker, count).await;
        port.shows(&format!(
            r#"triggerd_trigger_invocations_total{{trigger="shop:orders"}} {total}
            triggerd_handler_duration_seconds_count{{trigger="shop:orders"}} {total}"#
        ))
        .await;
        rig.delete(false).await;
    }
}

#[tokio::test]
async fn replies_unnamed_consumers_and_many_destinations_make_few_series() {
    let mut rig = Rig::new(plain()).await;
    let port = Port::of(&mut rig).await;
    let mut worker = rig.attach().await;
    for _ in 0..3 {
        let request = RequestRequest {
            destination: "in".into(),
            message: Some(message("")),
            ..Default::default()
        };
        let mut producer = rig.producer();
        let (reply, ()) = tokio::join!(producer.request(request), async {
            let sends = vec![Outgoing { message: Some(message("")), ..Default::default() }];
            let invocation = worker.next().await;
            worker.report(Outcome { sends, ..outcome(&invocation, OutcomeKind::Success) });
        });
        reply.unwrap();
    }
    let requests = (0..1100).map(|n| PublishRequest {
        destination: format!("q{n}"),
        messages: vec![message("")],
        ..Default::default()
    });
    let mut confirmed =
        rig.producer().publish(tokio_stream::iter(requests)).await.unwrap().into_inner();
    while confirmed.message().await.unwrap().is_some() {}
    let shown = port.shows(
        r#"triggerd_consumer_delivered_messages_total{consumer="(unnamed)"} 3
        triggerd_sent_messages_total{connection="default",destination="(reply)",outcome="confirmed"} 3
        triggerd_sent_messages_total{connection="default",destination="(other)",outcome="confirmed"} 102
        triggerd_metrics_omitted{kind="backlogs"} 101"#,
    );
    let scrape = shown.await;
    assert_eq!(scrape.values("triggerd_backlog_messages").len(), 1000);
    assert_eq!(scrape.values("triggerd_consumer_delivered").len(), 1);
}

#[tokio::test]
async fn metrics_can_be_turned_off_and_the_file_can_ask_for_json_logs() {
    let port = Port(free_address());
    let config = format!("{{http_listen: '{}', metrics: false, log_format: json}}", port.0);
    let server = Server::with_config(&config).await;
    assert_eq!((port.get("/metrics").await.0, port.get("/readyz").await.0), (404, 200));
    let first: serde_json::Value = server.log().lines().next().unwrap().parse().unwrap();
    assert!(first["timestamp"].is_string() && first["message"].is_string());
}

#[tokio::test]
async fn while_the_stores_open_the_server_is_alive_and_not_ready() {
    let (mut server, port) = (Server::start().await, Port(free_address()));
    server.terminate().await;
    // Reading a pipe blocks the start until the test writes to it.
    let position = server.data_dir().join("source-old/position.0");
    fs::create_dir(position.parent().unwrap()).unwrap();
    assert!(Command::new("mkfifo").arg(&position).status().unwrap().success());
    let mut command = server.serve_command();
    command.env("TRIGGERD_HTTP_LISTEN", &port.0);
    tokio::join!(server.boot_with(command), async {
        assert_eq!(port.get("/healthz").await.0, 200);
        assert_eq!(port.get("/readyz").await, (503, "starting\n".into()));
        tokio::fs::write(&position, "").await.unwrap();
    });
    assert_eq!(port.get("/readyz").await.0, 200);
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn a_broker_that_never_answers_holds_up_no_scrape_and_no_probe() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, port) = (format!("redis://{}", silent.local_addr().unwrap()), Port(free_address()));
    let config =
        format!("{{http_listen: '{}', connections: {{default: {{url: '{url}'}}}}}}", port.0);
    let server = Server::with_config(&config).await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    port.shows(
        r#"triggerd_connection_up{connection="default",provider="redis"} 0
        triggerd_metrics_source_up{source="connection/default"} 0
        triggerd_receivers{taker="consumer",name="c",state="retrying"} 1"#,
    )
    .await;
    assert_eq!((port.get("/healthz").await.0, port.get("/readyz").await.0), (200, 200));
}
