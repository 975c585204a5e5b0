//! Transfers through `kill -9` of the server or of the command.

use std::sync::Arc;

use rustix::process::Signal;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    process::Child,
    sync::watch,
    task::JoinSet,
};

use crate::{
    cli::{Ended, MIB, Shell, assert_same, line_with, noise, numbered_lines, signal, soon, until},
    harness::Server,
};

const SIZE: usize = 40 * MIB;
/// Past what the server and the sockets buffer, so that some of it is surely stored.
const HALFWAY: usize = 24 * MIB;

/// A relay that stalls a transfer at a known byte, so that a kill falls in its middle.
struct Valve {
    stalled: watch::Receiver<bool>,
    _relay: JoinSet<()>,
}

impl Valve {
    /// The first connection to carry `HALFWAY` bytes one way carries no more; later ones are free.
    async fn before(server: &Server) -> (Shell, Self) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shell = Shell::at(listener.local_addr().unwrap());
        let (upstream, stall) = (server.address.clone(), Arc::new(watch::Sender::new(false)));
        let (stalled, mut relay) = (stall.subscribe(), JoinSet::new());
        relay.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut near, _)) = listener.accept().await {
                let Ok(mut far) = TcpStream::connect(&upstream).await else { continue };
                let stall = stall.clone();
                connections.spawn(async move {
                    let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
                    tokio::select! {
                        _ = pass(from_near, to_far, &stall) => {}
                        _ = pass(from_far, to_near, &stall) => {}
                    }
                });
            }
        });
        (shell, Self { stalled, _relay: relay })
    }

    async fn stalled(&mut self) {
        soon(self.stalled.wait_for(|stalled| *stalled)).await.unwrap();
    }
}

async fn pass(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    stall: &watch::Sender<bool>,
) -> std::io::Result<u64> {
    let passed = tokio::io::copy(&mut (&mut from).take(HALFWAY as u64), &mut to).await?;
    if passed == HALFWAY as u64 && !stall.send_replace(true) {
        return tokio::io::copy(&mut from, &mut tokio::io::sink()).await;
    }
    tokio::io::copy(&mut from, &mut to).await
}

/// A queue `q` with one large message, and `receive q -o out` stalled in the middle of it.
async fn stalled_download(server: &Server) -> (Shell, Valve, Vec<u8>, Child) {
    let body = noise(1, SIZE);
    Shell::at(&server.address).pipe("send q", &body).await.ok();
    let (shell, mut valve) = Valve::before(server).await;
    let receiver = shell.spawn("receive q -o out");
    valve.stalled().await;
    until(async || shell.path("out.triggerd-part").metadata().unwrap().len() > 0).await;
    assert!(!shell.path("out").exists());
    (shell, valve, body, receiver)
}

/// A file `in`, and `send q in` stalled in the middle of it.
async fn stalled_upload(server: &Server) -> (Shell, Valve, Vec<u8>, Child) {
    let (body, (shell, mut valve)) = (noise(1, SIZE), Valve::before(server).await);
    shell.write("in", &body);
    let sender = shell.spawn("send q in");
    valve.stalled().await;
    (shell, valve, body, sender)
}

/// Succeeded, after going on from the middle rather than from the start.
#[track_caller]
fn assert_resumed(ended: Ended) -> Ended {
    assert!(
        ended.stderr.contains("at byte") && !ended.stderr.contains("byte 0"),
        "{}",
        ended.stderr
    );
    ended.ok()
}

async fn assert_only_message(shell: &Shell, body: &[u8]) {
    assert_same(&shell.run("receive q --follow --timeout 0").await.ok().stdout, body);
}

async fn read_exactly(child: &mut Child, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    soon(child.stdout.as_mut().unwrap().read_exact(&mut bytes)).await.unwrap();
    bytes
}

#[tokio::test]
async fn a_file_upload_outlives_the_server() {
    let mut server = Server::start().await;
    let (shell, _valve, body, sender) = stalled_upload(&server).await;
    server.crash().await;
    assert_resumed(Ended::of(sender).await);
    assert_only_message(&shell, &body).await;
}

#[tokio::test]
async fn a_pipe_upload_outlives_the_server_after_its_start_is_forgotten() {
    let (shell, mut server) = Shell::with_server().await;
    let body = noise(1, 80 * MIB);
    let mut sender = shell.spawn("send q");
    let mut stdin = sender.stdin.take().unwrap();
    for part in [&body[..HALFWAY], &body[HALFWAY..79 * MIB]] {
        soon(stdin.write_all(part)).await.unwrap();
        server.crash().await;
    }
    soon(stdin.write_all(&body[79 * MIB..])).await.unwrap();
    drop(stdin);
    assert_resumed(Ended::of(sender).await);
    assert_only_message(&shell, &body).await;
}

#[tokio::test]
async fn a_killed_send_resumes_once_and_then_sends_anew() {
    let server = Server::start().await;
    let (shell, _valve, body, mut sender) = stalled_upload(&server).await;
    sender.kill().await.unwrap();
    shell.assert_empty("q").await;
    let first = assert_resumed(shell.run("send q in").await).text();
    assert_only_message(&shell, &body).await;
    assert_ne!(shell.text("send q in").await, first);
    assert_only_message(&shell, &body).await;
}

#[tokio::test]
async fn a_file_that_changed_since_the_kill_is_sent_from_its_start() {
    let server = Server::start().await;
    let (shell, _valve, mut body, mut sender) = stalled_upload(&server).await;
    sender.kill().await.unwrap();
    body[7] ^= 1;
    shell.write("in", &body);
    shell.run("send q in").await.fails(0, "starting again");
    assert_only_message(&shell, &body).await;
}

#[tokio::test]
async fn an_upload_gives_up_after_the_stated_time() {
    let (shell, mut server) = Shell::with_server().await;
    let mut sender = shell.spawn("send q --retry-for 200ms");
    let mut stdin = sender.stdin.take().unwrap();
    soon(stdin.write_all(&noise(1, 2 * MIB))).await.unwrap();
    server.kill();
    Ended::of(sender).await.fails(7, "gave up after retrying for 200ms");
}

#[tokio::test]
async fn lines_go_on_after_a_restart() {
    let (shell, mut server) = Shell::with_server().await;
    let mut sender = shell.spawn("send q --lines");
    sender.stdin.as_mut().unwrap().write_all(b"before\n").await.unwrap();
    line_with(&mut sender.stdout, "").await;
    server.kill();
    sender.stdin.as_mut().unwrap().write_all(b"during\n").await.unwrap();
    line_with(&mut sender.stderr, "retrying").await;
    server.boot().await;
    Ended::of(sender).await.ok();
    assert_only_message(&shell, b"beforeduring").await;
}

#[tokio::test]
async fn a_download_to_a_file_outlives_the_server() {
    let mut server = Server::start().await;
    let (shell, _valve, body, receiver) = stalled_download(&server).await;
    server.crash().await;
    assert_resumed(Ended::of(receiver).await);
    assert_same(&shell.read("out"), &body);
    shell.assert_empty("q").await;
}

#[tokio::test]
async fn a_download_to_a_pipe_outlives_the_server_and_passes_over_a_newcomer() {
    let (shell, mut server) = Shell::with_server().await;
    let body = noise(1, SIZE);
    shell.pipe("send q", &body).await.ok();
    let mut receiver = shell.spawn("receive q");
    let start = read_exactly(&mut receiver, MIB).await;
    signal(&receiver, Signal::STOP);
    server.crash().await;
    shell.text("send q --body urgent --priority 9").await;
    signal(&receiver, Signal::CONT);
    let rest = assert_resumed(Ended::of(receiver).await).stdout;
    assert_same(&[start, rest].concat(), &body);
    assert_only_message(&shell, b"urgent").await;
}

#[tokio::test]
async fn another_body_with_the_same_id_is_never_spliced_on() {
    let (shell, mut server) = Shell::with_server().await;
    let (body, other) = (noise(1, SIZE), noise(2, SIZE));
    shell.pipe("send q --id same", &body).await.ok();
    let mut receiver = shell.spawn("receive q");
    let start = read_exactly(&mut receiver, MIB).await;
    signal(&receiver, Signal::STOP);
    server.crash().await;
    shell.text("receive q -o taken").await;
    shell.pipe("send q --id same", &other).await.ok();
    signal(&receiver, Signal::CONT);
    let ended = Ended::of(receiver).await;
    ended.fails(1, "did not come again");
    assert!(body.starts_with(&[start, ended.stdout].concat()));
    assert_only_message(&shell, &other).await;
}

#[tokio::test]
async fn a_stopped_receive_continues_its_partial_file() {
    for how in [Signal::KILL, Signal::INT] {
        let server = Server::start().await;
        let (shell, _valve, body, receiver) = stalled_download(&server).await;
        shell.run("receive q -o out").await.fails(1, "another receive is writing");
        signal(&receiver, how);
        assert_ne!(Ended::of(receiver).await.code, Some(0));
        assert_resumed(shell.run("receive q -o out").await);
        assert_same(&shell.read("out"), &body);
        assert_eq!(shell.path("").read_dir().unwrap().count(), 1);
        shell.assert_empty("q").await;
    }
}

#[tokio::test]
async fn a_damaged_partial_file_is_downloaded_again() {
    let server = Server::start().await;
    let (shell, _valve, body, mut receiver) = stalled_download(&server).await;
    receiver.kill().await.unwrap();
    shell.write("out.triggerd-part", "not the start of the body");
    shell.run("receive q -o out").await.fails(0, "starting again");
    assert_same(&shell.read("out"), &body);
}

#[tokio::test]
async fn a_partial_file_whose_message_has_gone_gives_way_to_the_next() {
    let mut server = Server::start().await;
    let (shell, _valve, _, mut receiver) = stalled_download(&server).await;
    receiver.kill().await.unwrap();
    server.crash().await;
    shell.text("receive q -o elsewhere").await;
    shell.text("send q --body next").await;
    shell.text("receive q -o out").await;
    assert_eq!(shell.read("out"), b"next");
}

#[tokio::test]
async fn a_message_whose_acknowledgement_is_lost_is_not_written_twice() {
    // The first is inline. The second is streamed, and has all arrived when the server dies.
    for (size, unread) in [(MIB, MIB / 2), (4 * MIB, MIB / 4)] {
        let (shell, mut server) = Shell::with_server().await;
        let body = noise(1, size);
        shell.pipe("send q", &body).await.ok();
        shell.text("send q --body next").await;
        let mut receiver = shell.spawn("receive q");
        let start = read_exactly(&mut receiver, size - unread).await;
        server.crash().await;
        let rest = Ended::of(receiver).await.ok().stdout;
        assert_same(&[start, rest].concat(), &body);
        assert_only_message(&shell, b"next").await;
    }
}

#[tokio::test]
async fn a_run_of_small_messages_outlives_the_server_without_a_repeat() {
    let (shell, mut server) = Shell::with_server().await;
    let lines = numbered_lines(3000).replace('\n', &format!("{:200}\n", ""));
    shell.pipe("send q --lines", lines.as_bytes()).await.ok();
    let mut receiver = shell.spawn("receive q --lines --count 3000");
    let start = read_exactly(&mut receiver, lines.len() / 4).await;
    server.crash().await;
    let rest = Ended::of(receiver).await.ok().stdout;
    assert_same(&[start, rest].concat(), lines.as_bytes());
    shell.assert_empty("q").await;
}
