//! Every secret and body here holds a canary, which must show in no log, error or status.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use tokio::{net::TcpListener, task::JoinSet};

use super::{tokens::bearing, *};
use crate::{configuration::complaint, trigger_rig::rule};

const CANARY: &str = "CanaryCanaryCanary";

/// Also as a list of bytes, in hexadecimal and in Base64.
#[track_caller]
pub fn assert_clean(text: &str) {
    let word = &CANARY.as_bytes()[..6];
    let listed = format!("{word:?}");
    let hex: String = word.iter().map(|byte| format!("{byte:02x}")).collect();
    let encoded = (0..3).map(|skip| BASE64_STANDARD.encode(&CANARY[skip..skip + 9]));
    for form in
        ["Canary".into(), listed.trim_matches(['[', ']']).into(), hex].into_iter().chain(encoded)
    {
        assert_eq!(text.lines().find(|line| line.contains(&form)), None);
    }
}

/// Sends, receives and fails a body, and returns all that an operator could then see.
pub async fn exercise(server: &Server) -> String {
    let queue = format!("q{}", rand::random::<u32>());
    server.create_consumer(consumer("c", &queue)).await.unwrap();
    server.send(&queue, [message(CANARY)]).await;
    let taken = server.next_delivery("c").await;
    assert_eq!(body(&taken), CANARY);
    server.acknowledge(&[taken]).await.unwrap();
    let refused = server.offer(&queue, Message { priority: Some(99), ..message(CANARY) }).await;
    let unknown = bearing(&format!("unknown{CANARY}"), ListConnectionsRequest {});
    let unknown = server.destinations().list_connections(unknown).await;
    let connections = server.destinations().list_connections(ListConnectionsRequest {}).await;
    format!("{refused:?}\n{unknown:?}\n{connections:?}\n")
}

pub async fn boot_tracing(server: &mut Server) {
    let mut command = server.serve_command();
    command.env("RUST_LOG", "trace,lapin=trace,async_nats::connector=trace").env("SECRET", CANARY);
    server.boot_with(command).await;
}

#[tokio::test]
async fn no_secret_or_body_shows_at_any_level_of_logging() {
    let (echo, away) = (TcpListener::bind(free_address()).await.unwrap(), free_address());
    let central = Server::with_config("users: {}").await;
    let broker = |scheme: &str, built: bool| match built {
        true => format!("  {scheme}: {{url: '{scheme}://me:${{SECRET}}@{away}'}}\n"),
        false => String::new(),
    };
    let brokers = [
        broker("amqp", cfg!(feature = "amqp")),
        broker("nats", cfg!(feature = "nats")),
        broker("rabbitmq", cfg!(feature = "rabbitmq")),
        broker("redis", cfg!(feature = "redis")),
    ];
    let mut server = Server::unstarted(&format!(
        "{MUTUAL_TLS}
users: {{client: {{certificates: ['cn:client'], token: '${{SECRET}}', rights: [{{{ALL}}}]}}}}
services: {{echo: {{url: 'http://{}/?key=${{SECRET}}', headers: {{authorization: '${{SECRET}}'}}}}}}
connections:
  central: {{url: 'triggerd://{}', token: '${{SECRET}}'}}
{}",
        echo.local_addr().unwrap(),
        central.address,
        brokers.concat(),
    ));
    Authority::generate().equip(server.dir.path(), &server.address);
    let quoting = axum::routing::post(async |body: String| (http::StatusCode::BAD_REQUEST, body));
    let mut service = JoinSet::new();
    service.spawn(axum::serve(echo, axum::Router::new().route("/", quoting)).into_future());
    boot_tracing(&mut server).await;
    let mut seen = exercise(&server).await;

    let (destination, messages) = ("q".into(), vec![message(CANARY)]);
    let forwarded = SendRequest { connection: "central".into(), destination, messages };
    server.producer().send(bearing(CANARY, forwarded)).await.unwrap();
    server.await_log("cannot forward").await;
    for (name, filter) in [("quoted", ""), ("unreadable", "body.a == 1")] {
        let rules = vec![rule("echo", filter)];
        let definition = Trigger { rules, suspend_on_error: true, ..trigger(name, &[name], "") };
        server.create_trigger(definition).await.unwrap();
        server.send(name, [message(format!("{{{CANARY}"))]).await;
        server.await_depth(&format!("dead.trigger.{name}"), 1).await;
        seen += &format!("{:?}\n", server.trigger_status(name).await);
    }
    seen += &format!("{:?}\n", server.agents().list_agents(ListAgentsRequest {}).await);
    assert!(seen.contains("400 Bad Request") && seen.contains("token is no user's"), "{seen}");

    let key = format!("-----BEGIN PRIVATE KEY-----\\n{CANARY}\\n");
    fs::write(server.dir.path().join("server.key"), key).unwrap();
    server.await_log("cannot reload").await;
    server.terminate().await;
    assert_clean(&(seen + &server.log() + &central.log()));
}

#[tokio::test]
async fn a_wrong_setting_is_explained_without_its_secret() {
    let server = Server::unstarted("");
    fs::write(server.dir.path().join("spaced"), format!("{CANARY} x")).unwrap();
    let peer = |keys: &str| format!("connections: {{c: {{token: {CANARY}, {keys}}}}}");
    for (yaml, fault) in [
        ("users: {a: {token: Canary}}".into(), "at least 16"),
        (format!("users: {{a: {CANARY}}}"), "line 1"),
        (format!("users: {{a: {{token: [{CANARY}]}}}}"), "line 1"),
        (format!("users: {{a: {{token: {CANARY}}}, b: {{token: {CANARY}}}}}"), "a has the same"),
        ("users: {a: {token_file: spaced}}".into(), "users.a.token_file"),
        ("users: {a: {rights: []}}".into(), "give a token"),
        ("users: {a: {certificates: ['cn:a']}}".into(), "client_ca_file"),
        (format!("users: {{a.b: {{token: {CANARY}}}}}"), "without a dot"),
        (format!("users: {{a: {{token: {CANARY}, rights: [{{allow: [write]}}]}}}}"), "read, send"),
        (peer("url: 'embedded://'"), "connections.c.token"),
        (peer(&format!("url: 'triggerd://{}', tls: {{}}", server.address)), "connections.c.tls"),
    ] {
        let said = complaint(&server, &yaml);
        assert!(said.contains(fault), "{yaml}: {said}");
        assert_clean(&said);
    }
}
