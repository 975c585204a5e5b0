//! The ranges of the sources' settings, and the largest frames and entries.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use triggerd::proto::Consumer;

use super::*;
use crate::{
    cli::Shell,
    source_rig::{EMBEDDED, Files, LOG, headers},
};

#[tokio::test]
async fn a_setting_is_taken_at_its_edge_and_refused_by_name_past_it() {
    let shell = Shell::at("unix:nowhere");
    let check = async |connection: String| {
        shell.write("c.yaml", format!("connections: {{{connection}}}"));
        shell.run("serve --check --config c.yaml").await
    };
    let (tcp, log) =
        (format!("tcp://{}", free_address()), format!("log://{}", shell.path(LOG).display()));
    let (listener, log) = ((&*tcp, "listener"), (&*log, "log"));
    let heartbeat = ("heartbeat://", "heartbeat");
    for ((url, section), key, edge, past) in [
        (listener, "max_frame_size", "3MiB", "3145729"),
        (listener, "buffer_size", "64KiB", "65535"),
        (listener, "buffer_size", "1GiB", "1073741825"),
        (listener, "max_connections", "100000", "100001"),
        (listener, "frame_timeout", "24h", "24h 1ms"),
        (log, "max_entry_size", "1KiB", "1023"),
        (log, "max_entry_size", "3MiB", "3145729"),
        (log, "poll_interval", "10ms", "9ms"),
        (heartbeat, "interval", "10ms", "9ms"),
        (heartbeat, "interval", "366d", "366d 1ms"),
    ] {
        let with = |value| format!("c: {{url: '{url}', {section}: {{{key}: {value}}}}}");
        check(with(edge)).await.ok();
        check(with(past)).await.fails(5, &format!("c.{section}.{key}"));
    }
    let named = |size| format!("{}: {{url: embedded}}", "x".repeat(size));
    check(named(128)).await.ok();
    check(named(129)).await.fails(5, "up to 128");
}

#[tokio::test]
async fn the_largest_frame_arrives_and_a_larger_one_ends_its_connection() {
    let (address, data) = (free_address(), noise(3 * MIB));
    let listener = "{framing: length, max_frame_size: 3MiB}";
    let wire = format!("connections: {{wire: {{url: 'tcp://{address}', listener: {listener}}}}}");
    let server = Server::capped_at(CAP_MIB, &wire).await;
    let definition = Consumer { connection: "wire".into(), ..consumer("c", "messages") };
    server.create_consumer(definition).await.unwrap();
    server.await_status("c", |status| status.connected).await;
    let mut peer = TcpStream::connect(&address).await.unwrap();
    let length = |size: usize| (size as u32).to_be_bytes();
    peer.write_all(&[&length(3 * MIB), &data[..], &length(3 * MIB + 1)].concat()).await.unwrap();
    assert!(headers(&server.next_delivery("c").await).body == data);
    assert!(matches!(timeout(PATIENCE, peer.read(&mut [0])).await.unwrap(), Ok(0) | Err(_)));
    server.await_log("frames over max_frame_size were refused").await;
    server.assert_serving().await;
}

#[tokio::test]
async fn the_largest_entry_arrives_whole_and_a_larger_one_in_two() {
    let log = format!("{{url: 'log://DIR/{LOG}', log: {{max_entry_size: 3MiB}}}}");
    let files = Files::start(&log, EMBEDDED).await;
    for size in [3 * MIB, 3 * MIB + 1] {
        files.append(LOG, "x".repeat(size) + "\n");
    }
    files.consume("c", "lines").await;
    for size in [3 * MIB, 3 * MIB, 1] {
        let entry = files.next_delivery("c").await;
        assert_eq!(entry.body_size, size as u64);
        files.acknowledge(&[entry]).await.unwrap();
    }
}
