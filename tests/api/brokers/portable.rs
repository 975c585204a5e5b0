//! The same application on every broker: tests of the API, run again with only the URL changed.

use tokio::process::Command;
use triggerd::message::random_token;

use super::broker::Broker;
use crate::{
    cli::{MIB, Shell, assert_same, noise},
    harness::{BROKER_VARIABLE, Server},
};

const TESTS: &[&str] = &[
    "consumers::prefetch_follows_count_and_threshold_changes_live_and_is_given_back",
    "consumers::every_subscription_gets_a_topics_messages_and_a_durable_one_keeps_them",
];

/// Runs each test in a process of its own, on an empty broker.
pub async fn the_api_behaves_as_on_the_embedded_broker(name: &'static str) {
    let chosen = std::env::var("TRIGGERD_TEST_PORTABLE").ok();
    let tests =
        chosen.as_deref().map_or(TESTS.to_vec(), |chosen| chosen.split_whitespace().collect());
    let mut failed = Vec::new();
    for test in tests {
        let broker = Broker::take_empty(name).await;
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", test]).env(BROKER_VARIABLE, broker.connection());
        let output = command.output().await.unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        if !report.contains("test result: ok. 1 passed") {
            println!("{report}");
            failed.push(test);
        }
    }
    assert!(failed.is_empty(), "{failed:#?}");
}

pub async fn a_file_that_fits_the_broker_needs_no_body_store(name: &'static str) {
    let broker = Broker::take(name).await;
    let server =
        Server::with_config(&format!("connections: {{default: {}}}", broker.connection())).await;
    let (shell, queue) = (Shell::at(&server.address), random_token());
    let content = noise(1, if matches!(name, "kafka" | "nats") { 900_000 } else { 15 * MIB });
    shell.write("sent", &content);
    shell.text(&format!("send {queue} sent")).await;
    shell.text(&format!("receive {queue} -o received")).await;
    assert_same(&shell.read("received"), &content);
    if name != "nats" {
        shell.write("huge", noise(1, 17 * MIB));
        shell.run(&format!("send {queue} huge")).await.fails(1, "body_store");
    }
}
