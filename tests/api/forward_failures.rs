//! Quotas, and messages that expire or are refused on their way.

use std::{fs, time::Duration};

use tonic::Code;
use triggerd::proto::*;

use crate::{clients::*, forward_rig::*, harness::*};

fn sized(size: usize) -> Message {
    message("x".repeat(size))
}

#[tokio::test]
async fn a_full_quota_refuses_sends_also_after_a_crash_until_forwarding_frees_it() {
    for quota in ["messages_maximum: 3", "bytes_maximum: 300"] {
        let (mut edge, central) = Edge::paused(quota).await;
        edge.send("q", [sized(100), sized(100)]).await;
        edge.crash().await;
        let full = edge.try_send("q", vec![sized(100); 2]).await;
        assert_eq!(runs(full.as_ref().unwrap_err()), [(2, ItemResult::Refused)]);
        assert_refused(full, Code::ResourceExhausted, "OVER_QUOTA", "");
        let never = edge.try_send("q", vec![sized(100); 4]).await;
        assert_refused(never, Code::ResourceExhausted, "MESSAGE_TOO_LARGE", "");
        edge.send("q", [sized(100)]).await;
        edge.flush().await;
        edge.send("q", vec![sized(100); 3]).await;
        central.await_depth("q", 6).await;
    }
}

#[tokio::test]
async fn after_a_change_only_later_messages_count_against_the_message_quota() {
    let (mut edge, _central) = Edge::paused("messages_maximum: 3").await;
    edge.send("q", vec![sized(1); 3]).await;
    edge.tune(AgentSettings { messages_maximum: Some(2), ..Default::default() }, &[])
        .await
        .unwrap();
    edge.send("q", [sized(1)]).await;
    edge.crash().await;
    edge.send("q", [sized(1)]).await;
    assert_eq!(refusal(edge.try_send("q", vec![sized(1)]).await).1, "OVER_QUOTA");
}

#[tokio::test]
async fn the_maximum_size_counts_properties_and_spares_what_is_stored() {
    let (edge, central) = Edge::paused("maximum_message_size: 20").await;
    let headed = |size| Message {
        correlation_id: "cc".into(),
        r#type: "ttt".into(),
        group_id: "not counted".into(),
        ..with_text(sized(size), "k", "vvvv")
    };
    edge.send("q", [headed(10)]).await;
    assert_eq!(refusal(edge.try_send("q", vec![headed(11)]).await).1, "MESSAGE_TOO_LARGE");
    let upload = Upload::open(&edge, open("u")).await;
    upload.write(0, &noise(21)).await;
    assert_eq!(refusal(upload.half_close().await).1, "MESSAGE_TOO_LARGE");
    let live = Upload::open(&edge, send_stream_request::Open { live: true, ..open("v") }).await;
    assert_refused(live.half_close().await, Code::FailedPrecondition, "UNSUPPORTED", "open.live");
    edge.tune(AgentSettings { maximum_message_size: Some(0), ..Default::default() }, &[])
        .await
        .unwrap();
    edge.flush().await;
    assert_eq!(central.depth("q").await, 1);
}

#[tokio::test]
async fn a_threshold_is_shown_and_logged_once_each_way() {
    let (edge, _central) = Edge::paused("bytes_threshold_high: 200, bytes_threshold_low: 50").await;
    for over in [false, false, true, true] {
        edge.send("q", [sized(100)]).await;
        assert_eq!(edge.agent().await.status.unwrap().over_threshold, over);
    }
    assert!(!edge.flush().await.over_threshold);
    let log = edge.log();
    assert_eq!(["over its threshold", "low again"].map(|line| log.matches(line).count()), [1, 1]);
}

#[tokio::test]
async fn refused_messages_are_redirected_whole_and_the_rest_keep_their_order() {
    let central = picky_central().await;
    let edge = Edge::to(&central.address, "").await;
    edge.pause(AgentActivity::Forwarding).await;
    let large = noise(5 * MIB);
    let one = |n: usize| match n {
        300 => carrying(&large),
        0 | 77 | 78 | 499 => sized(2000),
        _ => message(n),
    };
    edge.send("q", (0..500).map(one)).await;
    let status = edge.flush().await;
    assert_eq!((status.forwarded, status.refused), (495, 5));

    central.await_depth("q", 495).await;
    central.create_consumer(consumer("c", "q")).await.unwrap();
    let good = (0..500).filter(|n| ![0, 77, 78, 300, 499].contains(n)).map(|n| n.to_string());
    assert_eq!(bodies(&central.receive("c", 1000).await), good.collect::<Vec<_>>());
    let errors = edge.errors().await;
    let sizes: Vec<_> = errors.iter().map(|letter| letter.body_size as usize).collect();
    assert_eq!(sizes, [2000, 2000, 2000, large.len(), 2000]);
    for letter in &errors {
        assert_eq!(
            [text(letter, "triggerd_reason"), text(letter, "triggerd_origin")],
            ["REFUSED", "q"]
        );
        assert!(text(letter, "triggerd_error").contains("maximum_message_size"));
    }
    let selector = format!("JMSMessageID = '{}'", errors[3].message.as_ref().unwrap().id);
    let connection = status.error_connection;
    let reader = Consumer { connection, selector, ..consumer("e", &status.error_queue) };
    edge.create_consumer(reader).await.unwrap();
    Download::open(&edge, next_of("e")).await.expect(&large).await;
}

#[tokio::test]
async fn each_policy_decides_the_fate_of_an_expired_message() {
    for (settings, redirected, logged, forwarded) in [
        ("", 2, true, 0),
        ("logging_enabled: false", 2, false, 0),
        ("expiry_policy: log, logging_enabled: false", 0, true, 0),
        ("expiry_policy: Discard", 0, false, 0),
        ("expiry_policy: forward", 0, false, 2),
    ] {
        let (edge, central) = Edge::paused(&format!("time_to_live: 1ms, {settings}")).await;
        edge.send("q", [Message { id: "by-agent".into(), ..message("") }]).await;
        edge.tune(AgentSettings::default(), &["settings.time_to_live"]).await.unwrap();
        edge.send("q", [Message { expire_time: in_millis(1), ..message("") }, message("lasting")])
            .await;
        tokio::time::sleep(Duration::from_millis(10)).await;
        assert_eq!(edge.flush().await.expired, 2 - forwarded, "{settings}");
        assert_eq!(central.depth("q").await, 1 + forwarded, "{settings}");
        let errors = edge.errors().await;
        assert_eq!(errors.len(), redirected, "{settings}");
        assert!(errors.iter().all(|letter| text(letter, "triggerd_reason") == "EXPIRED"));
        assert_eq!(edge.log().contains("by-agent"), logged, "{settings}");
    }
}

#[tokio::test]
async fn a_refused_message_is_dropped_only_on_request() {
    let central = picky_central().await;
    for (policy, logged) in [("log", true), ("discard", false)] {
        let edge = Edge::to(&central.address, &format!("refusal_policy: {policy}")).await;
        edge.send("q", [Message { id: "too-big".into(), ..sized(2000) }]).await;
        assert_eq!(edge.flush().await.refused, 1);
        assert_eq!((edge.errors().await.len(), edge.log().contains("too-big")), (0, logged));
    }
    assert!(central.log().contains("refused a forwarded message"));
}

#[tokio::test]
async fn messages_expire_while_the_far_side_is_away() {
    let edge = Edge::to(&free_address(), "time_to_live: 50ms").await;
    edge.send("q", [message("stale")]).await;
    assert_eq!(edge.flush().await.expired, 1);
}

#[tokio::test]
async fn a_far_side_without_the_connection_is_no_fault_of_a_message() {
    let central = Server::start().await;
    let edge = Edge::to(&format!("{}/typo", central.address), "").await;
    edge.send("q", [message("kept")]).await;
    let status = edge.until(|status| status.last_error.contains("no connection \"typo\"")).await;
    assert_eq!((status.depth, status.refused), (1, 0));
}

#[tokio::test]
async fn a_backlog_counts_against_a_new_quota_after_a_start_with_forwarding_paused() {
    let (mut edge, _central) = Edge::paused("").await;
    edge.send("q", [sized(100), sized(100)]).await;
    edge.crash().await;
    edge.until(|status| status.bytes == 200).await;
    edge.tune(AgentSettings { bytes_maximum: Some(250), ..Default::default() }, &[]).await.unwrap();
    assert_eq!(refusal(edge.try_send("q", vec![sized(100)]).await).1, "OVER_QUOTA");
}

#[tokio::test]
async fn pauses_among_expiring_messages_leave_the_books_right() {
    let settings = "time_to_live: 1ms, expiry_policy: discard, message_buffer_size: 0";
    let (edge, _central) = Edge::paused(settings).await;
    edge.send("q", vec![sized(10); 200]).await;
    tokio::time::sleep(Duration::from_millis(10)).await;
    for _ in 0..30 {
        edge.unpause(AgentActivity::Forwarding).await;
        edge.pause(AgentActivity::Forwarding).await;
    }
    assert_eq!(edge.flush().await.expired, 200);
}

#[tokio::test]
async fn an_expired_message_that_waits_for_the_error_queue_never_meets_the_refusal_policy() {
    let (edge, central) = Edge::paused("refusal_policy: discard").await;
    let (store, away) = (edge.data_dir().join("bodies/bodies"), edge.dir.path().join("away"));
    fs::rename(&store, &away).unwrap();
    fs::write(&store, "").unwrap();
    let stale = Message { expire_time: in_millis(0), ..carrying(&noise(4 * MIB)) };
    edge.send("q", [stale, message("next")]).await;
    edge.unpause(AgentActivity::Forwarding).await;
    central.await_depth("q", 1).await;

    let expiry_policy = FailurePolicy::Forward.into();
    edge.tune(AgentSettings { expiry_policy, ..Default::default() }, &[]).await.unwrap();
    fs::remove_file(&store).unwrap();
    fs::rename(&away, &store).unwrap();
    assert_eq!(edge.flush().await.refused, 0);
    assert_eq!(edge.errors().await[0].body_size, 4 * MIB as u64);
}

#[tokio::test]
async fn a_body_that_the_sender_has_lost_holds_up_no_other_message() {
    let (edge, central) = Edge::paused("").await;
    edge.send("q", [carrying(&noise(4 * MIB)), message("next")]).await;
    for file in fs::read_dir(edge.data_dir().join("forward-default/bodies/bodies")).unwrap() {
        fs::remove_file(file.unwrap().path()).unwrap();
    }
    edge.flush().await;
    assert_eq!(bodies(&central.browse("q").await), ["next"]);
    assert_eq!(text(&edge.errors().await[0], "triggerd_reason"), "BODY_LOST");
}
