//! The TCP and UDP sources.

use std::{net::UdpSocket, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use triggerd::{message::Scalar, proto::*};

use crate::{configuration::complaint, harness::*, trigger_rig::*};

/// A server whose trigger takes from a listener, and the listener's address.
async fn listening(scheme: &str, settings: &str, rule: RoutingRule) -> (Rig, String) {
    let address = free_address();
    let wire = format!("wire: {{url: '{scheme}://{address}', listener: {{{settings}}}}}");
    let rig = Rig(Server::with_config(&format!("connections: {{{wire}}}")).await);
    let trigger = trigger(NAME, &["messages"], "");
    let trigger = Trigger { connection: "wire".into(), rules: vec![rule], ..trigger };
    rig.create_trigger(trigger).await.unwrap();
    rig.create_consumer(consumer("reader", "out")).await.unwrap();
    (rig, address)
}

async fn piped(scheme: &str, settings: &str) -> (Rig, String) {
    listening(scheme, settings, send_to("", "out")).await
}

/// Nothing is acknowledged until [`pipe`].
async fn stuck(scheme: &str, settings: &str) -> (Rig, String) {
    listening(scheme, settings, rule(SERVICE, "")).await
}

async fn pipe(rig: &Rig) {
    let (trigger, rules) = (trigger(NAME, &["messages"], ""), vec![send_to("", "out")]);
    rig.replace(Trigger { connection: "wire".into(), rules, ..trigger }, false).await.unwrap();
}

async fn write(address: &str, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    stream.write_all(bytes).await.unwrap();
    stream
}

async fn await_close(stream: &mut TcpStream) {
    assert!(matches!(timeout(PATIENCE, stream.read(&mut [0])).await.unwrap(), Ok(0) | Err(_)));
}

/// The next messages in `out`, until `is_last`.
async fn take_until(rig: &Rig, mut is_last: impl FnMut(&Message) -> bool) -> Vec<Message> {
    let mut all = Vec::new();
    eventually(async || {
        let deliveries = rig.receive("reader", 10_000).await;
        let ack_ids: Vec<_> = deliveries.iter().map(|one| one.ack_id.clone()).collect();
        if !ack_ids.is_empty() {
            rig.consumers().acknowledge(AcknowledgeRequest { ack_ids }).await.unwrap();
        }
        let before = all.len();
        all.extend(deliveries.into_iter().filter_map(|delivery| delivery.message));
        all[before..].iter().any(&mut is_last).then_some(())
    })
    .await;
    all
}

async fn take(rig: &Rig, count: usize) -> Vec<Message> {
    let mut seen = 0..;
    take_until(rig, |_| seen.next() == Some(count - 1)).await
}

fn contents(messages: &[Message]) -> Vec<&[u8]> {
    messages.iter().map(|message| &message.body[..]).collect()
}

fn flags(messages: &[Message], name: &str) -> Vec<bool> {
    messages.iter().map(|one| one.property(name) == Some(Scalar::Bool(true))).collect()
}

fn framed(bodies: &[&[u8]]) -> Vec<u8> {
    bodies.iter().flat_map(|body| [&(body.len() as u32).to_be_bytes(), *body].concat()).collect()
}

/// Writes numbered lines until the peer is held back, and returns how many are whole.
async fn flood(stream: &mut TcpStream) -> usize {
    for count in 0..200_000 {
        let line = format!("{count:01023}\n");
        if timeout(Duration::from_secs(1), stream.write_all(line.as_bytes())).await.is_err() {
            return count;
        }
    }
    panic!("the peer was never held back");
}

fn number(message: &Message) -> usize {
    str::from_utf8(&message.body).unwrap().parse().unwrap()
}

#[tokio::test]
async fn odd_lines_arrive_intact_with_their_peer() {
    let (rig, address) = piped("tcp", "max_frame_size: 4").await;
    let peer = write(&address, b"a\r\n\n\xff\x00\rb\nsplit up\nlast").await.local_addr().unwrap();
    let all = take(&rig, 6).await;
    assert_eq!(contents(&all), [&b"a"[..], b"", b"\xff\x00\rb", b"spli", b"t up", b"last"]);
    assert_eq!(flags(&all, "partial"), [false, false, false, true, false, false]);
    assert_eq!(flags(&all, "truncated"), [false; 6]);
    assert_eq!(all[0].text_property("peer"), Some(&*peer.to_string()));
    rig.await_log("came in pieces").await;
}

#[tokio::test]
async fn an_oversized_length_ends_its_connection_alone_and_is_counted_in_few_lines() {
    let (mut rig, address) = piped("tcp", "framing: length, max_frame_size: 8").await;
    for _ in 0..30 {
        await_close(&mut write(&address, &framed(&[b"a\r\n", b"", b"far too long"])).await).await;
    }
    drop(write(&address, &framed(&[b"cut off"])[..7]).await);
    let all = take(&rig, 61).await;
    assert_eq!(contents(&all[58..]), [&b"a\r\n"[..], b"", b"cut"]);
    assert_eq!(flags(&all[58..], "truncated"), [false, false, true]);
    rig.terminate().await;
    let log = rig.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("were refused")).collect();
    assert!(lines.len() < 10 && lines.last().unwrap().contains("total=30"), "{log}");
}

#[tokio::test]
async fn a_stalled_frame_is_kept_and_frees_its_place_for_a_waiting_connection() {
    let (rig, address) = piped("tcp", "max_connections: 1, frame_timeout: 300ms").await;
    let mut stalled = write(&address, b"half").await;
    let _idle = write(&address, b"next\n").await;
    await_close(&mut stalled).await;
    let all = take(&rig, 2).await;
    assert_eq!(contents(&all), [b"half", b"next"]);
    assert_eq!(flags(&all, "truncated"), [true, false]);
    rig.await_log("max_connections was reached").await;
}

#[tokio::test]
async fn a_flood_is_held_back_loses_nothing_and_lets_another_peer_in() {
    let (rig, address) = stuck("tcp", "buffer_size: 64KiB").await;
    let mut stream = write(&address, b"").await;
    let count = flood(&mut stream).await;
    let _quiet = write(&address, b"quiet\n").await;
    tokio::time::sleep(Duration::from_millis(300)).await;
    pipe(&rig).await;
    let mut all = take(&rig, count + 1).await;
    let place = all.iter().position(|message| message.body == "quiet").unwrap();
    assert!(place < count / 2, "{place} of {count}");
    all.remove(place);
    assert!(all.iter().map(number).eq(0..count));
}

#[tokio::test]
async fn what_has_arrived_outlasts_a_disable_and_a_stop_in_order() {
    let (mut rig, address) = stuck("tcp", "buffer_size: 64KiB, max_connections: 1").await;
    let lines = |range: std::ops::Range<usize>| range.map(|n| format!("{n}\n")).collect::<String>();
    let mut open = write(&address, (lines(0..3000) + "3000").as_bytes()).await;
    let _unaccepted = write(&address, lines(3001..3010).as_bytes()).await;
    rig.until(|status| status.pending > 0).await;
    rig.disable().await;
    await_close(&mut open).await;
    rig.await_depth("triggerd.listener.wire", 3010).await;
    assert!(TcpStream::connect(&address).await.is_err());

    rig.enable().await;
    rig.until(|status| status.receivers[0].connected).await;
    let _open = write(&address, lines(3010..6000).as_bytes()).await;
    rig.terminate().await;
    rig.boot().await;
    pipe(&rig).await;
    let all = take(&rig, 6000).await;
    assert!(all.iter().map(number).eq(0..6000));
    assert_eq!(flags(&all[2999..3002], "truncated"), [false, true, false]);
    rig.await_depth("triggerd.listener.wire", 0).await;
}

#[tokio::test]
async fn a_datagram_is_one_message_or_is_cut_into_frames() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let lengths = framed(&[b"a\n", b""]);
    for (settings, sent, expected) in [
        ("", [&b"a\r\n\xff"[..], b""], &[&b"a\r\n\xff"[..], b""][..]),
        ("framing: line", [b"a\r\nb", b"\n"], &[b"a", b"b", b""]),
        ("framing: length", [&lengths, &lengths[..5]], &[b"a\n", b"", b"a"]),
    ] {
        let (rig, address) = piped("udp", settings).await;
        for bytes in sent {
            socket.send_to(bytes, &address).unwrap();
        }
        assert_eq!(contents(&take(&rig, expected.len()).await), expected);
    }
}

/// Whether no datagram waits in the kernel for the socket at `address`.
#[cfg(target_os = "linux")]
fn has_read_all(address: &str) -> bool {
    let address: std::net::SocketAddrV4 = address.parse().unwrap();
    let local =
        format!(" {:08X}:{:04X} ", u32::from_ne_bytes(address.ip().octets()), address.port());
    let table = std::fs::read_to_string("/proc/net/udp").unwrap();
    table.lines().any(|line| line.contains(&local) && line.contains(" 00000000:00000000 "))
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn every_datagram_of_a_flood_arrives_or_is_counted_and_another_peer_still_gets_in() {
    let (mut rig, address) = stuck("udp", "buffer_size: 64KiB").await;
    let [flooding, quiet] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let mut sent = 0;
    eventually(async || {
        (0..500).for_each(|_| sent += flooding.send_to(&[b'x'; 1000], &address).unwrap() / 1000);
        rig.log().contains("buffer_size was used up").then_some(())
    })
    .await;
    // The kernel's own buffer keeps no room for another peer.
    eventually(async || has_read_all(&address).then_some(())).await;
    quiet.send_to(b"quiet", &address).unwrap();
    rig.terminate().await;
    let log = rig.log();
    let counts = log.lines().filter_map(|line| line.split_once("dropped")?.1.split_once(" count="));
    let dropped: usize =
        counts.map(|(_, rest)| rest.split(' ').next().unwrap().parse::<usize>().unwrap()).sum();
    rig.boot().await;
    pipe(&rig).await;
    assert_eq!(take_until(&rig, |message| message.body == "quiet").await.len(), sent + 1 - dropped);
}

#[tokio::test]
async fn a_port_that_is_taken_shows_as_the_cause_until_it_is_free() {
    let (rig, address) = piped("tcp", "").await;
    rig.disable().await;
    let taken = eventually(async || std::net::TcpListener::bind(&address).ok()).await;
    rig.enable().await;
    rig.until(|status| status.cause.contains("cannot listen on")).await;
    drop(taken);
    rig.until(|status| status.cause.is_empty()).await;
    let elsewhere = Trigger { connection: "wire".into(), ..trigger("other", &["in"], SERVICE) };
    assert!(rig.create_trigger(elsewhere).await.unwrap_err().message().contains("write messages"));
}

#[tokio::test]
async fn a_failure_to_listen_is_forgotten_once_nobody_tries() {
    let (rig, address) = piped("tcp", "").await;
    rig.disable().await;
    let _taken = eventually(async || std::net::TcpListener::bind(&address).ok()).await;
    rig.enable().await;
    let is_failing = async || {
        let listed = rig.destinations().list_connections(ListConnectionsRequest {}).await.unwrap();
        listed.get_ref().connections.iter().any(|one| one.cause.contains("cannot listen on"))
    };
    eventually(async || is_failing().await.then_some(())).await;
    rig.delete(false).await;
    eventually(async || (!is_failing().await).then_some(())).await;
}

#[tokio::test]
async fn wrong_and_unsafe_settings_stop_the_server() {
    let mut server = Server::start().await;
    server.kill();
    for (connection, words) in [
        ("url: 'tcp://0.0.0.0:5140'", "listener.allow_remote"),
        ("url: 'udp://[::]:5140'", "no authentication"),
        ("url: 'tcp://127.0.0.1'", "a port"),
        ("url: 'tcp://127.0.0.1:1', listener: {framing: datagram}", "line or length"),
        ("url: 'tcp://127.0.0.1:1', listener: {max_frame_size: 4MiB}", "max_frame_size"),
        ("url: 'udp://127.0.0.1:1', listener: {max_connections: 1}", "only for TCP"),
        ("url: 'embedded://', listener: {}", "no such setting"),
    ] {
        let complaint = complaint(&server, &format!("connections: {{wire: {{{connection}}}}}"));
        assert!(complaint.contains(words), "{complaint}");
    }
}
