//! An agent's settings and pauses, in the file, the API and the command line.

use std::{fs, time::Duration};

use serde_json::Value;
use tonic::Code;
use triggerd::proto::{AgentActivity::*, *};

use crate::{cli::Shell, clients::*, configuration::complaint, forward_rig::*, harness::*};

const MOMENT: Duration = Duration::from_millis(300);

fn settings(change: impl FnOnce(&mut AgentSettings)) -> AgentSettings {
    let mut settings = AgentSettings::default();
    change(&mut settings);
    settings
}

#[tokio::test]
async fn an_empty_section_has_every_default() {
    let yaml = "connections:\r\n  default:\r\n    url: embedded://\r\n    forward:\r\n";
    let agent = Server::with_config(yaml).await.agent().await;
    let expected = AgentSettings {
        maximum_message_size: Some(2_147_483_647),
        retry_delay_base: millis(20_000),
        retry_delay_multiplier: Some(1.0),
        retry_delay_maximum: millis(180_000),
        window_size: Some(10),
        window_interval: millis(0),
        time_to_live: millis(0),
        message_buffer_size: Some(8 << 20),
        logging_enabled: Some(true),
        expiry_policy: FailurePolicy::Redirect.into(),
        refusal_policy: FailurePolicy::Redirect.into(),
        ..Default::default()
    };
    assert_eq!(agent.settings.unwrap(), expected);
    assert_eq!(agent.status.unwrap().guarantee(), Guarantee::AtLeastOnce);
}

#[tokio::test]
async fn a_setting_out_of_range_is_refused_with_its_field() {
    let (edge, central) =
        Edge::paused("bytes_threshold_high: 10, messages_threshold_high: 10").await;
    let before = edge.agent().await;
    let slow = |s: &mut AgentSettings| {
        (s.retry_delay_multiplier, s.retry_delay_maximum) = (Some(2.0), millis(1));
    };
    for (field, wrong) in [
        ("bytes_maximum", settings(|s| s.bytes_maximum = Some(9))),
        ("messages_maximum", settings(|s| s.messages_maximum = Some(9))),
        ("bytes_threshold_low", settings(|s| s.bytes_threshold_low = Some(10))),
        ("messages_threshold_low", settings(|s| s.messages_threshold_low = Some(11))),
        ("retry_delay_base", settings(|s| s.retry_delay_base = millis(0))),
        ("retry_delay_maximum", settings(|s| s.retry_delay_maximum = millis(0))),
        ("retry_delay_maximum", settings(slow)),
        ("retry_delay_multiplier", settings(|s| s.retry_delay_multiplier = Some(0.9))),
        ("retry_delay_multiplier", settings(|s| s.retry_delay_multiplier = Some(f64::NAN))),
        ("window_size", settings(|s| s.window_size = Some(0))),
        ("message_buffer_size", settings(|s| s.message_buffer_size = Some(1 << 30))),
        ("refusal_policy", settings(|s| s.set_refusal_policy(FailurePolicy::Forward))),
    ] {
        let field = format!("agent.settings.{field}");
        assert_refused(
            edge.tune(wrong, &[]).await,
            Code::InvalidArgument,
            "INVALID_ARGUMENT",
            &field,
        );
    }
    assert_eq!(edge.agent().await, before);

    let stale = Some(Agent { etag: "stale".into(), ..Default::default() });
    let request = UpdateAgentRequest { agent: stale, ..Default::default() };
    assert_eq!(refusal(edge.agents().update_agent(request).await).1, "ETAG_MISMATCH");
    assert_eq!(
        refusal(central.tune(settings(|s| s.window_size = Some(2)), &[]).await).1,
        "UNSUPPORTED"
    );
    central.tune(settings(|s| s.notes = "<hq>\r\n".into()), &[]).await.unwrap();
    assert_eq!(central.agent().await.settings.unwrap().notes, "<hq>\r\n");
}

#[tokio::test]
async fn a_live_change_lasts_until_the_file_changes() {
    let (mut edge, central) = Edge::paused("window_size: 2, bytes_maximum: -1").await;
    let window = async |edge: &Edge| edge.agent().await.settings.unwrap().window_size;
    edge.tune(settings(|s| s.window_size = Some(3)), &[]).await.unwrap();
    edge.crash().await;
    assert_eq!(window(&edge).await, Some(3));
    let changed = config(&format!("triggerd://{}", central.address), "window_size: 4");
    fs::write(edge.dir.path().join("config.yaml"), changed).unwrap();
    edge.crash().await;
    assert_eq!(window(&edge).await, Some(4));
}

#[tokio::test]
async fn each_pause_stops_its_own_activity_also_after_a_crash() {
    let (mut edge, mut central) = Edge::paused("").await;
    edge.send("q", [message("one")]).await;
    edge.pause(Incoming).await;
    central.pause(Receiving).await;
    edge.crash().await;
    central.crash().await;
    assert_refused(edge.try_send("q", vec![message("no")]).await, Code::Unavailable, "PAUSED", "");
    tokio::time::sleep(MOMENT).await;
    assert_eq!(edge.agent().await.status.unwrap().last_error, "");
    assert_eq!(
        refusal(edge.agents().retry_agent(RetryAgentRequest::default()).await).1,
        "WRONG_STATE"
    );

    edge.unpause(Forwarding).await;
    edge.until(|status| status.last_error.contains("receiving is paused")).await;
    central.send("q", [message("local")]).await;
    central.unpause(Receiving).await;
    edge.flush().await;
    edge.unpause(Incoming).await;
    edge.send("q", [message("two")]).await;
    edge.flush().await;
    assert_eq!(bodies(&central.browse("q").await), ["local", "one", "two"]);
}

#[tokio::test]
async fn an_agent_that_no_longer_sends_keeps_only_its_pause_of_receiving() {
    let (mut edge, _central) = Edge::paused("").await;
    edge.pause(Receiving).await;
    fs::write(edge.dir.path().join("config.yaml"), "").unwrap();
    edge.crash().await;
    assert_eq!(edge.agent().await.status.unwrap().paused, [i32::from(Receiving)]);
}

#[tokio::test]
async fn a_retry_waits_for_its_delay_unless_it_is_asked_for() {
    let (edge, mut central) = Edge::paused("").await;
    edge.tune(settings(|s| s.retry_delay_base = millis(3_600_000)), &[]).await.unwrap();
    central.kill();
    edge.send("q", [message("one")]).await;
    edge.unpause(Forwarding).await;
    let status = edge.until(|status| status.next_retry_time.is_some()).await;
    assert!(status.next_retry_time.unwrap().seconds > in_millis(3_000_000).unwrap().seconds);
    let listed = edge.destinations().list_connections(ListConnectionsRequest {}).await.unwrap();
    assert_eq!(listed.get_ref().connections[0].cause, status.last_error);
    central.boot().await;
    tokio::time::sleep(MOMENT).await;
    assert_eq!(central.depth("q").await, 0);
    edge.agents().retry_agent(RetryAgentRequest::default()).await.unwrap();
    assert_eq!(edge.flush().await.next_retry_time, None);
    assert!(
        Shell::at(&edge.address)
            .text("agent list")
            .await
            .contains("earlier: the call to the far side")
    );

    // A link that breaks while it is idle costs no delay.
    central.crash().await;
    tokio::time::sleep(MOMENT).await;
    edge.send("q", [message("two")]).await;
    central.await_depth("q", 2).await;
}

#[tokio::test]
async fn a_window_leaves_when_it_is_full_or_its_interval_is_over() {
    let central = Server::start().await;
    let edge = Edge::to(&central.address, "window_size: 3, window_interval: 1h").await;
    edge.send("q", ["1", "2"].map(message)).await;
    tokio::time::sleep(MOMENT).await;
    assert_eq!(central.depth("q").await, 0);
    edge.send("q", [message("3")]).await;
    central.await_depth("q", 3).await;
    edge.send("q", [message("4")]).await;
    edge.tune(settings(|s| s.window_interval = millis(100)), &[]).await.unwrap();
    central.await_depth("q", 4).await;

    edge.tune(settings(|s| s.message_buffer_size = Some(0)), &[]).await.unwrap();
    edge.send("q", (0..20).map(message)).await;
    central.await_depth("q", 24).await;
}

#[tokio::test]
async fn the_server_does_not_start_where_a_backlog_would_be_left_behind() {
    let (mut edge, central) = Edge::paused("paging_directory: pages").await;
    edge.send("q", [message("kept"), carrying(&noise(4 * MIB))]).await;
    edge.terminate().await;
    let (dir, url) = (edge.dir.path().to_owned(), format!("triggerd://{}", central.address));
    assert!(size_of_files(&dir.join("pages")) > 4 * MIB as u64);
    for yaml in [String::new(), config(&url, "paging_directory: other")] {
        let complaint = complaint(&edge, &yaml);
        assert!(complaint.contains("has 2 messages"), "{complaint}");
    }
    fs::rename(dir.join("pages"), dir.join("other")).unwrap();
    edge.boot().await;
    fs::write(dir.join("config.yaml"), config(&url, "paging_directory: other/")).unwrap();
    edge.crash().await;
    assert_eq!(edge.flush().await.forwarded, 2);
    edge.terminate().await;

    for (yaml, expected) in [
        (config(&url, "window_size: 0"), "connections.default.forward.window_size"),
        (config(&url, "\n  windowsize: 1"), "line 2"),
        (config("triggerd://{host}", ""), "its host"),
        (config("triggerd://me:secret@127.0.0.1", ""), "triggerd://host:port"),
        (
            "connections: {a: {url: embedded, transaction: local, forward: {}}}".into(),
            "transaction",
        ),
    ] {
        let complaint = complaint(&edge, &yaml);
        assert!(complaint.contains(expected) && !complaint.contains("secret"), "{complaint}");
    }
}

#[tokio::test]
async fn the_commands_show_change_pause_and_retry_an_agent() {
    let (edge, central) = Edge::paused("").await;
    let shell = Shell::at(&edge.address);
    shell.text("send q --body hello").await;
    let listed = shell.text("agent list").await;
    assert!(
        listed.contains("forwarding  1      5 B") && listed.contains("only receives"),
        "{listed}"
    );
    shell
        .text("agent update default bytes_maximum=1KiB Expiry-Policy=log --clear retry_delay_base")
        .await;
    let agent: Value =
        serde_json::from_str(&shell.text("agent get default -o json").await).unwrap();
    assert_eq!(agent["settings"]["bytes_maximum"], 1024);
    assert_eq!(agent["settings"]["expiry_policy"], "FAILURE_POLICY_LOG");
    assert_eq!(agent["settings"]["retry_delay_base"], "20s");
    shell.text("agent pause default incoming").await;
    shell.text("agent resume default forwarding").await;
    shell.text("agent retry default").await;
    central.await_depth("q", 1).await;
    assert_eq!(edge.agent().await.status.unwrap().paused, [i32::from(Incoming)]);
}
