//! The configuration file.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use triggerd::proto::*;

use crate::harness::*;

/// What the server says when it refuses to start with `yaml`.
pub fn complaint(server: &Server, yaml: &str) -> String {
    fs::write(server.dir.path().join("config.yaml"), yaml).unwrap();
    let mut command = server.serve_command();
    let mut child = command.env("SECRET", "hunter2").stderr(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let said: Vec<_> = lines.take_while(|line| !line.contains("serving gRPC")).collect();
    // It has ended by now, unless it took the file.
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1), "{yaml}: {said:?}");
    said.join("\n")
}

async fn connections(server: &Server) -> Vec<(String, bool)> {
    let listed = server.destinations().list_connections(ListConnectionsRequest {}).await.unwrap();
    listed.into_inner().connections.into_iter().map(|c| (c.name, c.transacted)).collect()
}

#[tokio::test]
async fn a_fault_is_named_with_its_line_and_no_secret() {
    let server = Server::unstarted("");
    for (yaml, expected) in [
        ("# comment\n\nlisten_on: x\n", ["listen_on", "line 3"]),
        (
            "connections:\n  a:\n    url: embedded://\n    transacted: yes\n",
            ["transacted", "line 4"],
        ),
        (
            "connections:\n  a: {url: 'embedded://', transaction: XA}\n",
            ["XA transactions", "line 2"],
        ),
        ("connections:\n  a:\n    url: \"ftp://me:${SECRET}@host\"\n", ["no provider", "line 3"]),
        ("connections:\n  a:\n    url: ${NOT_SET_ANYWHERE}\n", ["NOT_SET_ANYWHERE", "line 3"]),
        ("connections:\n  a b: {url: 'embedded://'}\n", ["contains ' '", "line 2"]),
        ("services:\n  s:\n    url: http://me:${SECRET}@127.0.0.1/\n", ["credentials", "line 3"]),
        ("services:\n  s: {max_in_flight: 3}\n", ["services.s", "no url"]),
        ("memory_budget: 64\n", ["at least", "line 1"]),
        ("\ndrain_timeout: 30\n", ["unit", "line 2"]),
        ("allow_remote: false\nallow_remote: true\n", ["allow_remote", "line 2"]),
    ] {
        let said = complaint(&server, yaml);
        assert!(expected.iter().all(|part| said.contains(part)), "{yaml}: {said}");
        assert!(said.contains("config.yaml") && !said.contains("hunter2"), "{said}");
    }
}

#[tokio::test]
async fn a_file_saved_on_windows_works_and_takes_environment_variables() {
    let mut server = Server::start().await;
    server.kill();
    let yaml = "\u{feff}connections:\r\n\r\n  orders:\r\n    url: \"${BROKER}\"\r\n    transaction: LOCAL\r\nservices:\r\n";
    fs::write(server.dir.path().join("config.yaml"), yaml).unwrap();
    let mut command = server.serve_command();
    command.env("BROKER", "embedded://");
    server.boot_with(command).await;
    assert_eq!(connections(&server).await, [("default".into(), false), ("orders".into(), true)]);
}

#[tokio::test]
async fn a_stored_trigger_whose_connection_is_gone_is_named() {
    let mut server = Server::with_config("connections: {orders: {url: 'embedded://'}}").await;
    let definition = Trigger { connection: "orders".into(), ..trigger("shop:new", &["q"], "s") };
    server.create_trigger(definition).await.unwrap();
    server.kill();
    let said = complaint(&server, "");
    assert!(said.contains("shop:new") && said.contains("\"orders\""), "{said}");
}

#[tokio::test]
async fn an_allow_list_whose_entries_are_commented_out_admits_nobody() {
    let server = Server::with_config("services:\n  s:\n    allow:\n    # - alice\n").await;
    let refused = server.create_trigger(trigger("t", &["q"], "s")).await;
    assert_eq!(refusal(refused).1, "PERMISSION_DENIED");
}
