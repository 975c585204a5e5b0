//! Traces and metrics on a real broker.

use super::broker::Broker;
use crate::{
    harness::*,
    telemetry::{scrape::Port, sent_ago, traces::one_trace_runs_through},
};

pub async fn one_trace_runs_through_the_broker(name: &'static str) {
    let broker = Broker::take(name).await;
    let config = format!("connections: {{default: {}}}", broker.connection());
    let system = if name == "artemis" { "amqp" } else { name };
    one_trace_runs_through(Server::with_config(&config).await, system).await;
}

pub async fn a_scrape_shows_the_backlog_and_outlasts_the_broker(name: &'static str) {
    let (broker, port) = (Broker::take(name).await, Port(free_address()));
    let config =
        format!("{{http_listen: '{}', connections: {{default: {}}}}}", port.0, broker.connection());
    let server = Server::with_config(&config).await;
    server.create_consumer(consumer("c", "measured")).await.unwrap();
    server.send("measured", [sent_ago(3600), sent_ago(60)]).await;
    let labels = r#"{connection="default",destination="measured",subscription=""}"#;
    let scrape = port.shows(&format!("triggerd_backlog_messages{labels} 2")).await;
    let age = scrape.samples.get(&format!("triggerd_backlog_oldest_age_seconds{labels}"));
    assert_eq!(age.is_some_and(|&age| age >= 3600.0), matches!(name, "nats" | "redis"));
    assert!(server.next_delivery("c").await.delivery_count <= 1, "a scrape is no delivery");

    broker.kill().await;
    let scrape = port.shows(r#"triggerd_metrics_source_up{source="connection/default"} 0"#).await;
    assert!(scrape.values("triggerd_backlog_messages").is_empty());
    assert_eq!((port.get("/healthz").await.0, port.get("/readyz").await.0), (200, 200));
}
