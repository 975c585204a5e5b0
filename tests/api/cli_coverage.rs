//! Each RPC in the descriptor set, and a command that the server's own counters show to call it.

use std::collections::BTreeSet;

use prost_reflect::DescriptorPool;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    cli::{Ended, MIB, Shell, until},
    harness::{Server, free_address},
};

/// Another server calls the first, and triggerd itself calls the second.
const NOT_FOR_CLIENTS: [&str; 2] = ["Forward", "Handle"];

/// In an order in which each succeeds. `ACK` is a fresh ack id, and `&` leaves a command running.
const COMMANDS: &[(&str, &str)] = &[
    ("Send", "send q --body x"),
    ("Publish", "send q lines --lines"),
    ("SendStream", "send big large"),
    ("GetUpload", "send other lines --upload-id u"),
    ("ReceiveStream", "receive big -o copy"),
    ("Work", "work echo --reply -- cat &"),
    ("CreateTrigger", "trigger create t --source in --service echo"),
    ("Request", "request in --body x"),
    ("CloseStream", "request in --body-file large"),
    ("GetTrigger", "trigger get t"),
    ("ListTriggers", "trigger list"),
    ("WatchTriggers", "trigger watch &"),
    ("UpdateTrigger", "trigger update t --concurrency 2"),
    ("SuspendTrigger", "trigger suspend t"),
    ("ResumeTrigger", "trigger resume t"),
    ("DisableTrigger", "trigger disable t"),
    ("EnableTrigger", "trigger enable t"),
    ("GetThrottle", "trigger throttle"),
    ("UpdateThrottle", "trigger throttle --percent 50"),
    ("ListOpenJoins", "trigger joins t"),
    ("DeleteTrigger", "trigger delete t"),
    ("CreateConsumer", "consumer create c --destination q"),
    ("GetConsumer", "consumer get c"),
    ("ListConsumers", "consumer list"),
    ("UpdateConsumer", "consumer update c --lease 10m"),
    ("Receive", "consumer take c"),
    ("Acknowledge", "consumer ack ACK"),
    ("Release", "consumer release ACK"),
    ("ExtendLease", "consumer extend ACK --lease 1h"),
    ("Reject", "consumer reject ACK --error no"),
    ("ListDeadLetters", "consumer dead-letters list c"),
    ("ReadDeadLetter", "consumer dead-letters read c m --headers"),
    ("ReplayDeadLetters", "consumer dead-letters replay c --all"),
    ("PurgeDeadLetters", "consumer dead-letters purge c --all"),
    ("Listen", "consumer listen c &"),
    ("ListReceivers", "receiver list"),
    ("GetReceiver", "receiver get consumers/c"),
    ("WatchReceivers", "receiver watch &"),
    ("SetReceiverState", "receiver set consumers/c paused"),
    ("DeleteConsumer", "consumer delete c"),
    ("ListConnections", "connection list"),
    ("ListDestinations", "destination list"),
    ("GetDestination", "destination depth q"),
    ("BrowseDestination", "destination browse q"),
    ("PurgeDestination", "destination purge q --all"),
    ("ListAgents", "agent list"),
    ("GetAgent", "agent get far"),
    ("UpdateAgent", "agent update far window_size=5"),
    ("PauseAgent", "agent pause far forwarding"),
    ("ResumeAgent", "agent resume far forwarding"),
    ("RetryAgent", "agent retry far"),
    ("Diagnose", "status unused"),
    ("GetConfigurationStatus", "config status"),
    ("ReloadConfiguration", "config reload"),
];

#[test]
fn every_rpc_has_a_command() {
    let pool = DescriptorPool::decode(triggerd::proto::DESCRIPTORS).unwrap();
    let methods = pool.services().flat_map(|service| service.methods().collect::<Vec<_>>());
    let methods: BTreeSet<_> = methods.map(|method| method.name().to_owned()).collect();
    let listed = COMMANDS.iter().map(|(rpc, _)| *rpc).chain(NOT_FOR_CLIENTS);
    assert_eq!(methods, listed.map(String::from).collect());
}

/// How many calls of `rpc` have begun.
async fn calls(http: &str, rpc: &str) -> f64 {
    let mut socket = tokio::net::TcpStream::connect(http).await.unwrap();
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    let mut page = String::new();
    socket.read_to_string(&mut page).await.unwrap();
    let counts = |line: &&str| {
        (line.starts_with("triggerd_rpc_calls") || line.starts_with("triggerd_rpc_open_calls"))
            && line.contains(&format!("/{rpc}\""))
    };
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    page.lines().filter(counts).map(value).sum()
}

#[tokio::test]
async fn each_command_calls_its_rpc_and_can_print_json() {
    let http = free_address();
    let far = "connections: {far: {url: embedded, forward: {}}}";
    let server = Server::with_config(&format!("http_listen: {http}\n{far}")).await;
    let (shell, mut running) = (Shell::at(&server.address), Vec::new());
    shell.write("lines", "a\nb\n");
    shell.write("large", vec![b'x'; 4 * MIB]);
    for (rpc, line) in COMMANDS {
        let mut line = line.to_string();
        if line.contains("ACK") {
            shell.text("destination purge q --all").await;
            shell.text("send q --id m --body x").await;
            let taken = shell.json("consumer take c --timeout 1m -o json").await;
            line = line.replace("ACK", taken[0]["ack_id"].as_str().unwrap());
        }
        let before = calls(&http, rpc).await;
        if let Some(line) = line.strip_suffix('&') {
            running.push(shell.spawn(line));
        } else {
            let format = if line.starts_with("receive ") { "--json" } else { "--output json" };
            let ended = Ended::of(shell.spawn(&format!("{line} {format}"))).await;
            assert_eq!(ended.code, Some(0), "{line}: {}", ended.stderr);
            for printed in ended.text().lines() {
                assert!(serde_json::from_str::<serde_json::Value>(printed).is_ok(), "{line}");
            }
        }
        eprintln!("waiting for {line} to call {rpc}");
        until(async || calls(&http, rpc).await > before).await;
    }
}

#[tokio::test]
async fn completions_know_the_commands_and_flags() {
    let shell = Shell::at("unix:nowhere");
    for name in ["bash", "zsh", "fish"] {
        let script = shell.text(&format!("completions {name}")).await;
        assert!(script.contains("dead-letters") && script.contains("prune-all"), "{name}");
    }
}
