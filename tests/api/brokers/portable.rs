//! The same application on every broker: tests of the API, run again with only the URL changed.

use tokio::process::Command;
use triggerd::message::random_token;

use super::broker::{Broker, LEASE};
use crate::{
    cli::{MIB, Shell, assert_same, noise},
    harness::{BROKER_VARIABLE, Server},
};

/// Those that do not count on the broker having what was given back by the very next call.
const TESTS: &[&str] = &[
    "consumers::prefetch_follows_count_and_threshold_changes_live_and_is_given_back",
    "consumers::every_subscription_gets_a_topics_messages_and_a_durable_one_keeps_them",
    "receivers::standby_gives_back_what_it_holds_and_keeps_the_order",
    "receivers::a_disabled_receiver_disconnects_once_its_work_is_settled",
    "receiving::every_waiting_receive_is_woken_for_a_message_of_its_own",
    "receiving::released_messages_keep_their_order",
    "receiving::a_message_past_the_delivery_limit_is_a_dead_letter",
    "receiving::listen_pushes_under_credit_and_answers_every_settlement",
    "sending::publish_confirms_pipelined_batches_in_order_after_a_half_close",
    "streaming::closing_early_keeps_a_whole_dead_letter",
    "streaming::a_cancelled_download_is_not_acknowledged_and_goes_to_others",
    "trigger_dead_letters::dead_letters_are_listed_by_reason_in_pages",
    "trigger_dead_letters::a_dead_letter_keeps_its_message_and_can_be_read_from_an_offset",
    "trigger_dead_letters::a_purge_takes_only_the_reason_and_ids_that_it_names",
    "trigger_dead_letters::a_replay_by_reason_waits_durably_for_a_disabled_trigger",
    "trigger_dead_letters::a_dead_letter_of_a_hundred_megabytes_is_replayed_whole",
    "trigger_delivery::a_serial_trigger_delivers_in_order_one_at_a_time",
    "trigger_delivery::order_holds_in_each_group_through_random_errors_while_other_groups_go_on",
    "trigger_delivery::each_message_of_a_batch_has_its_own_route_and_outcome",
    "trigger_duplicates::a_failed_attempt_is_retried_and_only_completed_work_is_suppressed",
    "trigger_joins::a_thousand_early_parts_do_not_fill_a_small_prefetch",
    "trigger_joins::a_failed_join_dies_whole_and_is_replayed_whole",
    "trigger_outcomes::an_outcome_answers_a_request",
    "trigger_outcomes::a_message_that_always_fails_gets_one_schedule_and_nothing_overtakes_it",
    "trigger_outcomes::a_message_that_kills_its_workers_dies_alone",
    "trigger_routing::a_message_that_expires_while_it_waits_for_a_worker_is_a_dead_letter",
    "trigger_states::sigterm_lets_the_running_handler_finish_and_send_and_costs_the_rest_nothing",
    "trigger_states::serial_order_holds_through_updates_suspensions_and_restarts_under_load",
];

/// The broker, and the start of the name of a test that asks for more than its page promises.
const EXCEPTIONS: &[(&str, &str)] = &[
    // It expires what has not been fetched by itself.
    ("artemis", "trigger_routing::a_message_that_expires"),
    // A topic has no depth.
    ("rabbitmq", "consumers::every_subscription"),
    // Another process sees a prefetch in the delivery count, or sees no count.
    ("nats", "trigger_states::sigterm"),
    ("rabbitmq", "trigger_states::sigterm"),
    ("kafka", "trigger_states::sigterm"),
    ("artemis", "trigger_states::sigterm"),
];

/// Runs each test in a process of its own, on an empty broker.
pub async fn the_api_behaves_as_on_the_embedded_broker(name: &'static str) {
    let mut failed = Vec::new();
    let excepted = |test: &str| EXCEPTIONS.iter().any(|e| e.0 == name && test.starts_with(e.1));
    for test in TESTS.iter().filter(|test| !excepted(test)) {
        let broker = Broker::take_empty(name).await;
        let (url, store) = (broker.env("URL"), broker.file("bodies"));
        std::fs::create_dir(&store).unwrap();
        let store = format!("body_store: {{url: 'file://{}', grace: 1s}}", store.display());
        let connection = format!("{{url: '{url}', lease: {LEASE:?}, {store}}}");
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", test]).env(BROKER_VARIABLE, connection);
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
        shell.run(&format!("send {queue} huge")).await.fails(5, "body_store");
    }
}

pub async fn no_password_or_body_is_logged_at_any_level(name: &'static str) {
    use crate::security::secrets::{assert_clean, boot_tracing, exercise};
    let broker = Broker::take(name).await;
    let mut server =
        Server::unstarted(&format!("connections: {{default: {}}}", broker.connection()));
    boot_tracing(&mut server).await;
    let seen = exercise(&server).await;
    server.terminate().await;
    let seen = seen + &server.log();
    assert_clean(&seen);
    assert!(!seen.contains(&broker.settings("URL").credentials().unwrap().password));
}
