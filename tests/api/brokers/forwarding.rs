//! Store-and-forward to a real broker.

use std::collections::BTreeSet;

use triggerd::proto::Guarantee;

use super::broker::Broker;
use crate::{forward_outages::Weekend, forward_rig::Edge, harness::Server};

pub async fn stored_messages_reach_the_broker_over_a_breaking_link(name: &'static str) {
    weekend(name, Weekend { count: 6000, large_mib: 20 }).await;
}

#[cfg(feature = "rabbitmq")]
#[tokio::test]
#[ignore = "needs scripts/broker, 10 GiB of disk and a release build"]
async fn full_size_weekend_outage_of_rabbitmq() {
    weekend("rabbitmq", Weekend::FULL).await;
}

async fn weekend(name: &'static str, weekend: Weekend) {
    let (mut broker, bodies) = (Broker::take_empty(name).await, tempfile::tempdir().unwrap());
    broker.stop().await;
    let (link, url) = broker.relay(broker.settings("URL").url).await;
    let config = |url: &str, more: &str| {
        let store = format!("body_store: {{url: 'file://{}'}}", bodies.path().display());
        format!("connections: {{default: {{url: '{url}', {store}, {more}}}}}")
    };
    let forward = "forward: {retry_delay_base: 50ms, message_buffer_size: 1MiB}";
    let mut edge = Edge(Server::with_config(&config(url.as_str(), forward)).await);
    weekend.pass(&mut edge).await;

    broker.start().await;
    for eighth in 1..8 {
        edge.until(|status| status.forwarded >= (weekend.count * eighth / 8) as u64).await;
        link.cut().await;
    }
    let reader = Server::with_config(&config(broker.env("URL"), "")).await;
    let arrived = weekend.collect(&edge, &reader).await;
    let status = edge.agent().await.status.unwrap();
    assert_eq!((status.refused, status.expired), (0, 0));
    if status.guarantee() == Guarantee::Deduplicated {
        assert!(arrived == weekend.in_order());
    } else {
        assert!(BTreeSet::from_iter(arrived) == BTreeSet::from_iter(weekend.in_order()));
    }
}
