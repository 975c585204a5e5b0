//! `send` and `receive` as a user runs them, and what all tests of the commands share.

use std::{
    path::PathBuf,
    process::{Output, Stdio},
};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader},
    process::{Child, Command},
    time::timeout,
};
use triggerd::proto::{AckMode, Consumer, ListConsumersRequest};

use crate::harness::{BINARY, PATIENCE, Server, consumer, eventually};

pub const MIB: usize = 1 << 20;

/// Runs commands against one address, in a directory of its own.
pub struct Shell {
    address: String,
    directory: TempDir,
}

impl Shell {
    pub fn at(address: impl ToString) -> Self {
        Self { address: address.to_string(), directory: TempDir::new().unwrap() }
    }

    pub async fn with_server() -> (Self, Server) {
        let server = Server::start().await;
        (Self::at(&server.address), server)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    /// Empty if the file is missing.
    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap_or_default()
    }

    /// `line` is split at spaces, except between double quotes.
    pub fn spawn(&self, line: &str) -> Child {
        let words = line.split('"').enumerate().flat_map(|(index, part)| match index % 2 {
            0 => part.split_whitespace().collect(),
            _ => vec![part],
        });
        let mut command = Command::new(BINARY);
        command
            .args(words)
            .current_dir(self.directory.path())
            .env("TRIGGERD_SERVER", &self.address)
            .env("XDG_STATE_HOME", self.path("state"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command.spawn().unwrap()
    }

    pub async fn pipe(&self, line: &str, input: &[u8]) -> Ended {
        let mut child = self.spawn(line);
        let mut stdin = child.stdin.take().unwrap();
        // A command that fails does not read it all.
        tokio::join!(async move { stdin.write_all(input).await }, Ended::of(child)).1
    }

    pub async fn run(&self, line: &str) -> Ended {
        self.pipe(line, b"").await
    }

    /// The standard output of a command that must succeed.
    pub async fn text(&self, line: &str) -> String {
        self.run(line).await.text()
    }

    pub async fn json(&self, line: &str) -> Vec<Value> {
        self.text(line).await.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub async fn assert_empty(&self, queue: &str) {
        self.run(&format!("receive {queue} --timeout 0")).await.fails(3, "no message");
    }
}

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ended {
    pub async fn of(child: Child) -> Self {
        let Output { status, stdout, stderr } = soon(child.wait_with_output()).await.unwrap();
        Self { code: status.code(), stdout, stderr: String::from_utf8_lossy(&stderr).into() }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.ok().stdout).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, code: i32, saying: &str) {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert!(self.stderr.contains(saying), "{}", self.stderr);
    }
}

pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    timeout(PATIENCE, future).await.expect("it did not happen in time")
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    eventually(async || condition().await.then_some(())).await;
}

/// Reads up to a line that contains `text`, and no further.
pub async fn line_with(output: &mut Option<impl AsyncRead + Unpin>, text: &str) -> String {
    let mut lines = BufReader::with_capacity(1, output.as_mut().unwrap()).lines();
    loop {
        let line = soon(lines.next_line()).await.unwrap();
        let line = line.unwrap_or_else(|| panic!("no line has {text:?}"));
        if line.contains(text) {
            return line;
        }
    }
}

pub fn signal(child: &Child, signal: rustix::process::Signal) {
    let id = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(id, signal).unwrap();
}

/// Bytes in which any misplaced run shows. The period is a prime, so it fits no chunk size.
pub fn noise(seed: u8, length: usize) -> Vec<u8> {
    let blocks = (0..32_000u32).map(|n| Sha256::digest([&n.to_le_bytes()[..], &[seed]].concat()));
    let period = &blocks.collect::<Vec<_>>().concat()[..1_000_003];
    let mut bytes = period.repeat(length.div_ceil(period.len()));
    bytes.truncate(length);
    bytes
}

#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!((found.len(), Sha256::digest(found)), (expected.len(), Sha256::digest(expected)));
}

pub fn numbered_lines(count: usize) -> String {
    (0..count).map(|n| format!("{n}\n")).collect()
}

async fn consumer_count(server: &Server) -> usize {
    let listed = server.consumers().list_consumers(ListConsumersRequest::default()).await;
    listed.unwrap().into_inner().consumers.len()
}

async fn create_consumer(server: &Server, name: &str, mode: AckMode) {
    let consumer = Consumer { ack_mode: mode.into(), ..consumer(name, name) };
    server.create_consumer(consumer).await.unwrap();
}

#[tokio::test]
async fn headers_and_typed_properties_arrive_as_sent() {
    let (shell, _server) = Shell::with_server().await;
    let send = "send q --body -é --type t --priority 7 --ttl 1h -p zip=007 -p n:long=5";
    let id = shell.text(send).await;
    let received = shell.json("receive q --json").await.remove(0);
    let message = &received["message"];
    assert_eq!((&received["body"], &message["id"]), (&json!("-é"), &json!(id.trim())));
    assert_eq!((&message["type"], &message["priority"]), (&json!("t"), &json!(7)));
    assert!(message["expire_time"].as_str() > message["send_time"].as_str());
    let properties = json!({"zip": {"string_value": "007"}, "n": {"long_value": 5}});
    assert_eq!(message["properties"], properties);
    shell.assert_empty("q").await;
}

#[tokio::test]
async fn a_selector_and_a_delay_leave_other_messages_where_they_are() {
    let (shell, _server) = Shell::with_server().await;
    shell.text("send q --body late -p n:int=9 --delay 1h").await;
    shell.text("send q --body low -p n:int=1").await;
    shell.text("send q --body high -p n:int=9").await;
    assert_eq!(shell.text(r#"receive q --selector "n > 5" --follow --timeout 0"#).await, "high");
    assert_eq!(shell.text("receive q --follow --timeout 0").await, "low");
}

#[tokio::test]
async fn many_lines_keep_their_order_and_count_takes_no_more() {
    let (shell, _server) = Shell::with_server().await;
    let lines = numbered_lines(10_000);
    let ids = shell.pipe("send q --lines", (lines.replace('\n', "\r\n") + "end").as_bytes()).await;
    assert_eq!(ids.text().lines().count(), 10_001);
    assert!(shell.text("receive q --lines --count 10000").await == lines);
    let rest = shell.run("receive q --count 2 --timeout 0").await;
    rest.fails(3, "no message");
    assert_eq!(rest.stdout, b"end");
}

#[tokio::test]
async fn a_line_goes_out_before_its_pipe_ends_and_ctrl_c_deletes_the_consumer() {
    let (shell, server) = Shell::with_server().await;
    let mut receiver = shell.spawn("receive q --lines --follow");
    let mut sender = shell.spawn("send q --lines");
    for line in ["first", "second"] {
        sender.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).await.unwrap();
        line_with(&mut receiver.stdout, line).await;
    }
    Ended::of(sender).await.ok();
    assert_eq!(consumer_count(&server).await, 1);
    signal(&receiver, rustix::process::Signal::INT);
    Ended::of(receiver).await.ok();
    assert_eq!(consumer_count(&server).await, 0);
    shell.assert_empty("q").await;
}

#[tokio::test]
async fn small_large_and_empty_files_arrive_in_order() {
    let (shell, _server) = Shell::with_server().await;
    let large = noise(1, 5 * MIB);
    shell.write("small", "small");
    shell.write("large", &large);
    shell.write("empty", "");
    let ids = shell.text("send q small large empty large small").await;
    assert_eq!(ids.lines().collect::<std::collections::HashSet<_>>().len(), 5);
    shell.write("all", "kept\n");
    shell.text("receive q --count 5 --lines -o all").await;
    let expected = [b"kept", &b"small"[..], &large, b"", &large, b"small", b""].join(&b'\n');
    assert_same(&shell.read("all"), &expected);
    shell.assert_empty("q").await;
}

#[tokio::test]
async fn one_message_replaces_a_file_and_no_message_leaves_it_alone() {
    let (shell, _server) = Shell::with_server().await;
    shell.write("out", "the old content");
    shell.run("receive q -o out --timeout 0").await.fails(3, "no message");
    assert_eq!(shell.read("out"), b"the old content");
    shell.text("send q --body new --id one").await;
    assert_eq!(shell.json("receive q -o out --json").await[0]["message"]["id"], "one");
    assert_eq!(shell.read("out"), b"new");
    assert_eq!(shell.path("").read_dir().unwrap().count(), 1);
}

#[tokio::test]
async fn a_named_upload_is_sent_once_and_refuses_other_content() {
    let (shell, _server) = Shell::with_server().await;
    let send = "send q --upload-id daily --ttl 1h";
    let id = shell.pipe(send, b"report").await.text();
    assert_eq!(shell.pipe(send, b"report").await.text(), id);
    for other in ["rep", "REPORT", "report and more"] {
        shell.pipe(send, other.as_bytes()).await.fails(1, "other bytes");
    }
    shell.pipe("send elsewhere --upload-id daily", b"report").await.fails(5, "ALREADY_EXISTS");
    assert_eq!(shell.text("receive q --follow --timeout 0").await, "report");
}

#[tokio::test]
async fn a_live_message_is_read_while_it_is_sent() {
    let (shell, _server) = Shell::with_server().await;
    let mut sender = shell.spawn("send q --live");
    sender.stdin.as_mut().unwrap().write_all(b"early\n").await.unwrap();
    shell.run("receive q --read-timeout 200ms").await.fails(1, "READ_TIMEOUT");
    let mut receiver = shell.spawn("receive q");
    line_with(&mut receiver.stdout, "early").await;
    sender.stdin.take().unwrap().write_all(b"late").await.unwrap();
    assert_eq!(Ended::of(receiver).await.text(), "late");
    Ended::of(sender).await.ok();
}

#[tokio::test]
async fn a_durable_subscription_keeps_messages_between_runs() {
    let (shell, _server) = Shell::with_server().await;
    let receive = "receive topic://prices --durable audit --timeout 0";
    shell.run(receive).await.fails(3, "no message");
    shell.text("send topic://prices --body 42").await;
    assert_eq!(shell.text(receive).await, "42");
}

#[tokio::test]
async fn a_closed_output_acknowledges_nothing_in_any_mode() {
    let (shell, server) = Shell::with_server().await;
    create_consumer(&server, "client", AckMode::Client).await;
    create_consumer(&server, "auto", AckMode::Auto).await;
    for (queue, from) in [("q", "q"), ("client", "--consumer client"), ("auto", "--consumer auto")]
    {
        for body in [b"small".to_vec(), noise(2, 4 * MIB)] {
            let mut receiver = shell.spawn(&format!("receive {from}"));
            drop(receiver.stdout.take());
            shell.pipe(&format!("send {queue}"), &body).await.ok();
            let ended = Ended::of(receiver).await;
            assert_eq!((ended.code, &*ended.stderr), (Some(141), ""));
            assert_same(&shell.run(&format!("receive {from}")).await.ok().stdout, &body);
            shell.assert_empty(from).await;
        }
    }
}

#[tokio::test]
async fn mistakes_are_named_and_send_nothing() {
    let (shell, server) = Shell::with_server().await;
    create_consumer(&server, "lazy", AckMode::DupsOk).await;
    shell.write("present", "x");
    for (line, code, saying) in [
        ("send q present absent", 1, "cannot read absent"),
        ("send q .", 1, "is a directory"),
        ("send q --body x --connection nowhere", 4, "(NOT_FOUND)"),
        ("send q --body x -p triggerd_x=1", 5, "(INVALID_ARGUMENT)"),
        ("send q --body x --ttl 30", 2, "30s"),
        ("send jms://q --body x", 2, "unknown scheme"),
        ("receive q --selector ((", 5, "(INVALID_SELECTOR)"),
        ("receive q -o absent/out", 1, "cannot write absent/out"),
        ("receive --consumer absent", 4, "(NOT_FOUND)"),
        ("receive --consumer lazy", 5, "DUPS_OK"),
    ] {
        shell.run(line).await.fails(code, saying);
    }
    shell.assert_empty("q").await;
}

#[tokio::test]
async fn the_lines_before_an_overlong_one_are_confirmed() {
    let (shell, _server) = Shell::with_server().await;
    let input = [&b"short\n"[..], &vec![b'x'; 16 * MIB + 1]].concat();
    let ended = shell.pipe("send q --lines", &input).await;
    ended.fails(1, "line 2 is longer");
    assert!(ended.stderr.contains("confirmed before the error: 1"));
    assert_eq!(shell.text("receive q --follow --timeout 0").await, "short");
}

#[tokio::test]
async fn a_server_that_is_not_there_is_named() {
    let shell = Shell::at("unix:from-environment");
    for (line, address) in [
        ("send q --body x", "unix:from-environment"),
        ("--server unix:before receive q", "unix:before"),
        ("trigger dead-letters list t --server unix:after", "unix:after"),
    ] {
        shell.run(line).await.fails(7, &format!("cannot reach the server at {address}"));
    }
}

#[tokio::test]
async fn serve_neither_lists_nor_takes_the_flags_of_clients() {
    let shell = Shell::at("unix:nowhere");
    assert!(!shell.text("serve --help").await.contains("--cert-file"));
    shell.run("serve --check --config c --cert-file tls.crt").await.fails(2, "unexpected argument");
}
