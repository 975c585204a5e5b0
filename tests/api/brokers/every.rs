//! The tests that run unchanged on each broker.

macro_rules! on_each_broker {
    ($($feature:literal: $server:ident),*) => {$(
        #[cfg(feature = $feature)]
        mod $server {
            on_each_broker!(@tests $server:
                portable::the_api_behaves_as_on_the_embedded_broker
                outages::application_sidecar_and_broker_may_start_in_any_order
                outages::a_trigger_made_while_the_broker_is_down_shows_why_and_recovers
                outages::twenty_triggers_outlast_five_restarts_and_leak_nothing
                outages::a_slow_handler_keeps_its_message_until_its_sidecar_dies
                forwarding::stored_messages_reach_the_broker_over_a_breaking_link
                bridging::a_rule_waits_for_the_broker_and_brings_all_there_and_back_in_order
                portable::a_file_that_fits_the_broker_needs_no_body_store
                portable::no_password_or_body_is_logged_at_any_level
                telemetry::one_trace_runs_through_the_broker
                telemetry::a_scrape_shows_the_backlog_and_outlasts_the_broker
                outages::tls_and_credentials_come_from_the_configuration
            );
        }
    )*};
    (@tests $server:ident: $($module:ident::$test:ident)*) => {$(
        #[tokio::test]
        #[ignore = "needs scripts/broker"]
        async fn $test() {
            crate::brokers::$module::$test(stringify!($server)).await;
        }
    )*};
}

on_each_broker!("amqp": artemis, "kafka": kafka, "nats": nats, "rabbitmq": rabbitmq, "redis": redis);
