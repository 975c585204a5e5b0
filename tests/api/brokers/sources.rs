//! Files and logs, sent to a real broker with no worker.

use super::broker::Broker;
use crate::{source_directory::a_large_file_reaches, source_log::a_rotating_log_reaches};

fn connection(broker: &Broker) -> String {
    format!("{{url: '{}'}}", broker.env("URL"))
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_log_rotated_under_load_reaches_nats_across_crashes() {
    let broker = Broker::take_empty("nats").await;
    a_rotating_log_reaches(&connection(&broker)).await;
}

#[tokio::test]
#[ignore = "needs scripts/broker"]
async fn a_large_file_reaches_nats() {
    let broker = Broker::take_empty("nats").await;
    a_large_file_reaches(&connection(&broker)).await;
}
