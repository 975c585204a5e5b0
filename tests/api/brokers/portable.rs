//! The same application on every broker: tests of the API, run again with only the URL changed.

use tokio::process::Command;

use super::broker::Broker;
use crate::harness::BROKER_VARIABLE;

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
