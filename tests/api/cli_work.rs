//! `work`, with shell scripts as services.

use std::{fs::Permissions, os::unix::fs::PermissionsExt};

use rustix::process::Signal;
use serde_json::Value;
use tokio::process::Child;

use crate::{
    cli::{Ended, MIB, Shell, assert_same, line_with, noise, signal, until},
    cli_trigger::{dead_letters, get},
    harness::Server,
};

/// Holds a script until the test creates the file `go`, or ends and removes its directory.
const WAIT: &str = "while [ ! -e go ] && [ -e script ]; do sleep 0.02; done";

/// Trigger `t` takes queue `q` to service `s`.
async fn with_trigger(flags: &str) -> (Shell, Server) {
    let (shell, server) = Shell::with_server().await;
    shell.text(&format!("trigger create t --source q --service s {flags}")).await;
    (shell, server)
}

fn work(shell: &Shell, flags: &str, script: &str) -> Child {
    shell.write("script", script);
    shell.spawn(&format!("work s {flags} -- sh script"))
}

async fn succeeded(shell: &Shell, count: u64) {
    until(async || get(shell, "t").await["status"]["counters"]["succeeded"] == count).await;
}

#[tokio::test]
async fn the_command_gets_the_body_and_headers_and_its_output_is_the_reply() {
    let (shell, _server) = with_trigger("").await;
    let script = r#"echo "$TRIGGERD_KIND $TRIGGERD_TYPE $TRIGGERD_PROPERTY_a_b"; tr a-z A-Z"#;
    let mut worker = work(&shell, "--reply", script);
    shell.text("send q --body hello --id ask --reply-to answers --type $(x) -p a.b:int=5").await;
    let reply = shell.json("receive answers --json").await.remove(0);
    assert_eq!(reply["body"], "handle $(x) 5\nHELLO");
    assert_eq!(reply["message"]["correlation_id"], "ask");
    shell.pipe("send q", b"no reply wanted\n").await.ok();
    line_with(&mut worker.stdout, "NO REPLY WANTED").await;
    succeeded(&shell, 2).await;
}

#[tokio::test]
async fn exit_codes_decide_between_a_retry_and_a_dead_letter() {
    let (shell, _server) = with_trigger("--max-retries 5").await;
    let script = "case $TRIGGERD_ATTEMPT in 1) exit 75;; 2) kill -9 $$;; esac
                  seq 5000 >&2; echo attempt $TRIGGERD_ATTEMPT failed >&2; exit 3";
    let _worker = work(&shell, "", script);
    shell.text("send q --body x").await;
    let letter = dead_letters(&shell, 1).await.remove(0);
    assert_eq!(letter["reason"], "DEAD_LETTER_REASON_FATAL_ERROR");
    let error = letter["error"].as_str().unwrap();
    assert!(error.starts_with("exit status: 3") && error.ends_with("attempt 3 failed"), "{error}");
}

#[tokio::test]
async fn a_large_body_is_streamed_and_need_not_be_read() {
    let (shell, _server) = with_trigger("").await;
    let _worker = work(&shell, "", r#"[ "$TRIGGERD_TYPE" = skip ] || cat > body"#);
    let body = noise(1, 20 * MIB);
    shell.pipe("send q", &body).await.ok();
    shell.pipe("send q --type skip", &body).await.ok();
    succeeded(&shell, 2).await;
    assert_same(&shell.read("body"), &body);
}

#[tokio::test]
async fn a_command_never_takes_part_of_a_body_for_the_whole() {
    let (shell, mut server) = with_trigger("").await;
    let script = format!("head -c 1 > began; {WAIT}; cat | (wc -c >> sizes)");
    let _worker = work(&shell, "", &script);
    shell.pipe("send q", &noise(1, 30 * MIB)).await.ok();
    until(async || !shell.read("began").is_empty()).await;
    server.crash().await;
    shell.write("go", "");
    succeeded(&shell, 1).await;
    let sizes = String::from_utf8(shell.read("sizes")).unwrap();
    assert_eq!(sizes.trim(), (30 * MIB - 1).to_string());
}

#[tokio::test]
async fn a_batch_is_one_run() {
    let (shell, _server) = with_trigger("--batch-size 3 --batch-wait 1m").await;
    shell.pipe("send q --lines", b"a\nbb\nccc\n").await.ok();
    let _worker =
        work(&shell, "--lines", "(echo $TRIGGERD_COUNT: $TRIGGERD_BODY_SIZES; cat) > run");
    succeeded(&shell, 3).await;
    assert_eq!(shell.read("run"), b"3: 1 2 3\na\nbb\nccc\n");
}

#[tokio::test]
async fn a_join_gives_its_parts_in_the_order_of_the_sources() {
    let (shell, _server) = with_trigger("--source r --join and").await;
    let mut worker = work(&shell, "--json", "cat");
    shell.text("send r --body right -p activation=1").await;
    shell.text("send q --body left -p activation=1").await;
    for (destination, body) in [("q", "left"), ("r", "right")] {
        let part: Value = serde_json::from_str(&line_with(&mut worker.stdout, "").await).unwrap();
        assert_eq!((&part["destination"], &part["body"]), (&destination.into(), &body.into()));
    }
}

#[tokio::test]
async fn a_monitor_resumes_its_trigger() {
    let flags = "--set retry.failure_action=suspend_and_retry_later \
                 --set resource_monitor_service=s --set resource_monitor_interval=50ms";
    let (shell, _server) = with_trigger(flags).await;
    let _worker = work(&shell, "", "touch $TRIGGERD_KIND; [ -e available ] || exit 75");
    shell.text("send q --body x").await;
    until(async || shell.path("monitor").exists()).await;
    assert_eq!(get(&shell, "t").await["status"]["state"], "TRIGGER_STATE_SUSPENDED");
    shell.write("available", "");
    succeeded(&shell, 1).await;
}

#[tokio::test]
async fn sigterm_finishes_what_runs_and_takes_no_more() {
    let (shell, _server) = with_trigger("--concurrency 8").await;
    shell.pipe("send q --lines", b"1\n2\n3\n").await.ok();
    let mut worker = work(&shell, "--concurrency 2", &format!("echo began; {WAIT}; echo ended"));
    for _ in 0..2 {
        line_with(&mut worker.stdout, "began").await;
    }
    signal(&worker, Signal::TERM);
    line_with(&mut worker.stderr, "finishing").await;
    shell.write("go", "");
    assert_eq!(Ended::of(worker).await.text(), "ended\nended\n");
    succeeded(&shell, 2).await;
}

#[tokio::test]
async fn a_second_signal_kills_the_command() {
    let (shell, _server) = with_trigger("").await;
    shell.text("send q --body x").await;
    let mut worker = work(&shell, "", &format!("echo began; ({WAIT})"));
    line_with(&mut worker.stdout, "began").await;
    signal(&worker, Signal::INT);
    line_with(&mut worker.stderr, "finishing").await;
    signal(&worker, Signal::INT);
    // The script shares the worker's output, which therefore ends only when both have gone.
    assert_eq!(Ended::of(worker).await.code, Some(130));
}

#[tokio::test]
async fn a_worker_waits_for_its_server() {
    let (shell, mut server) = with_trigger("").await;
    server.kill();
    let mut worker = work(&shell, "--lines", "cat");
    line_with(&mut worker.stderr, "retrying").await;
    server.boot().await;
    shell.text("send q --body hello").await;
    line_with(&mut worker.stdout, "hello").await;
    server.kill();
    line_with(&mut worker.stderr, "retrying").await;
    signal(&worker, Signal::TERM);
    Ended::of(worker).await.ok();
}

#[tokio::test]
async fn a_command_that_cannot_start_or_write_costs_no_message() {
    let (shell, _server) = with_trigger("").await;
    shell.text("send q --body kept").await;
    shell.write("broken", "#!/no/such/interpreter\n");
    std::fs::set_permissions(shell.path("broken"), Permissions::from_mode(0o755)).unwrap();
    for program in ["no-such-program", "./broken"] {
        let ended = shell.run(&format!("work s -- {program}")).await;
        ended.fails(1, &format!("cannot start {program}"));
    }
    let mut unheard = work(&shell, "", &format!("{WAIT}; cat"));
    drop(unheard.stdout.take());
    shell.write("go", "");
    assert_eq!(Ended::of(unheard).await.code, Some(141));
    let mut worker = work(&shell, "--lines", "cat");
    line_with(&mut worker.stdout, "kept").await;
    dead_letters(&shell, 0).await;
}

#[tokio::test]
async fn what_the_command_sends_continues_its_messages_trace() {
    let ((shell, server), context) = (with_trigger("").await, crate::telemetry::context('a'));
    let script = format!(r#"'{}' send next --body "$TRACEPARENT""#, crate::harness::BINARY);
    let _worker = work(&shell, "", &script);
    server.send_in(&context, "q", vec![Default::default()]).await;
    succeeded(&shell, 1).await;
    let sent = server.browse("next").await.remove(0).message.unwrap();
    assert_eq!(sent.body, context);
    assert_eq!(sent.text_property("traceparent"), Some(&*context));
    assert_eq!(sent.text_property("tracestate"), Some("vendor=1"));
}
