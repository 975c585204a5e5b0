//! The commands, agents and endpoints as clients with TLS and tokens.

use std::{
    fs,
    process::{Output, Stdio},
    sync::Arc,
};

use tokio::{net::TcpListener, process::Command, sync::mpsc, task::JoinSet};
use tonic::transport::{Certificate, Identity, ServerTlsConfig, server::TcpIncoming};
use triggerd::{
    proto::handler_service_server::{HandlerService, HandlerServiceServer},
    tls::{HTTP1, ServerFiles, ServerTls},
};

use super::*;
use crate::forward_rig::Edge;

fn command(server: &Server, line: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.current_dir(server.dir.path()).env("TRIGGERD_SERVER", &server.address);
    command.args(line.split(' ')).kill_on_drop(true);
    command
}

async fn run(command: &mut Command) -> Result<(), String> {
    let Output { status, stderr, .. } = command.output().await.unwrap();
    if status.success() { Ok(()) } else { Err(String::from_utf8(stderr).unwrap()) }
}

fn token_user() -> String {
    format!("  ann: {{token: {TOKEN}, rights: [{{allow: [send], destinations: [q]}}]}}")
}

#[tokio::test]
async fn a_command_shows_a_certificate_or_a_token() {
    let rig = Rig::with_config(&[], &token_user()).await;
    fs::write(rig.dir.path().join("token"), format!("{TOKEN}\n")).unwrap();
    let send = |flags: &str| command(&rig, &format!("send q --body m --retry-for 0s {flags}"));
    run(&mut send("--ca-file ca.pem --cert-file client.pem --key-file client.key")).await.unwrap();
    run(&mut send("--ca-file ca.pem --token-file token")).await.unwrap();
    run(send("--ca-file ca.pem").env("TRIGGERD_TOKEN", TOKEN)).await.unwrap();
    assert_eq!(rig.depth("q").await, 3);
    for (flags, fault) in [
        ("--ca-file ca.pem", "UNAUTHENTICATED"),
        ("--ca-file ca.pem --cert-file client.pem", "--key-file"),
        ("--ca-file missing.pem", "missing.pem"),
        (&format!("--server https://{}", rig.address), "UnknownIssuer"),
    ] {
        let said = run(&mut send(flags)).await.unwrap_err();
        assert!(said.contains(fault), "{flags}: {said}");
    }
}

#[tokio::test]
async fn the_command_of_a_worker_calls_as_the_worker_does() {
    let rig = Rig::new(&[]).await;
    rig.create_trigger(trigger("t", &["in"], "s")).await.unwrap();
    rig.send("in", [message("m")]).await;
    let line = "work s --ca-file ca.pem --cert-file client.pem --key-file client.key --";
    let mut work = command(&rig, line);
    work.args([BINARY, "send", "out"]).stdout(Stdio::null()).stderr(Stdio::null());
    let _worker = work.spawn().unwrap();
    rig.await_depth("out", 1).await;
}

#[tokio::test]
async fn an_agent_waits_for_a_valid_token_and_sets_aside_what_it_may_not_send() {
    let central = Rig::with_config(&[], &token_user()).await;
    let (url, ca) = (&central.address, central.dir.path().join("ca.pem"));
    let mut edge = Server::unstarted(&format!(
        "connections: {{default: {{url: 'triggerds://{url}', token_file: token, \
         tls: {{ca_file: {ca:?}}}, forward: {{retry_delay_base: 20ms}}}}}}"
    ));
    let file = edge.dir.path().join("token");
    fs::write(&file, "wrong-0123456789abcdef").unwrap();
    edge.boot().await;
    let edge = Edge(edge);
    for (queue, text) in [("q", "1"), ("bank", "2"), ("q", "3")] {
        edge.send(queue, [message(text)]).await;
    }
    assert_eq!(edge.until(|status| status.last_error.contains("token")).await.depth, 3);
    fs::write(&file, TOKEN).unwrap();
    edge.flush().await;
    assert_eq!(bodies(&central.browse("q").await), ["1", "3"]);
    assert_eq!(bodies(&edge.errors().await), ["2"]);
}

struct Handler(mpsc::UnboundedSender<()>);

#[tonic::async_trait]
impl HandlerService for Handler {
    async fn handle(
        &self,
        _: tonic::Request<HandleRequest>,
    ) -> Result<tonic::Response<HandleResponse>, Status> {
        self.0.send(()).unwrap();
        let outcome = Outcome { kind: OutcomeKind::Success.into(), ..Default::default() };
        Ok(HandleResponse { outcome: Some(outcome) }.into())
    }
}

/// Serves at `address` with the files that `Authority::equip` wrote, and tells of each call.
async fn serve(
    scheme: &str,
    address: &str,
    dir: &std::path::Path,
    calls: mpsc::UnboundedSender<()>,
) {
    if scheme == "grpcs" {
        let (own, ca) = (Pair::read(dir, "server"), fs::read(dir.join("ca.pem")).unwrap());
        let tls = ServerTlsConfig::new()
            .identity(Identity::from_pem(own.certificate, own.key))
            .client_ca_root(Certificate::from_pem(ca));
        let mut builder = tonic::transport::Server::builder().tls_config(tls).unwrap();
        let router = builder.add_service(HandlerServiceServer::new(Handler(calls)));
        let incoming = TcpIncoming::bind(address.parse().unwrap()).unwrap();
        return router.serve_with_incoming(incoming).await.unwrap();
    }
    let files = ServerFiles {
        chain: dir.join("server.pem"),
        key: dir.join("server.key"),
        client_ca: Some(dir.join("ca.pem")),
        client_certificate_optional: false,
    };
    let (tls, listener) =
        (ServerTls::open(files).unwrap(), TcpListener::bind(address).await.unwrap());
    loop {
        let accepted = tls.acceptor(HTTP1).accept(listener.accept().await.unwrap().0).await;
        let Ok(mut socket) = accepted else { continue };
        let mut request = Vec::new();
        while !request.ends_with(b"the end")
            && socket.read_buf(&mut request).await.is_ok_and(|n| n > 0)
        {}
        if request.starts_with(b"POST / ") {
            calls.send(()).unwrap();
            socket
                .write_all(b"HTTP/1.1 204 No Content\r\nconnection: close\r\n\r\n")
                .await
                .unwrap();
            socket.shutdown().await.unwrap();
        }
    }
}

#[tokio::test]
async fn an_endpoint_is_called_over_mutual_tls_once_it_is_trusted() {
    for scheme in ["https", "grpcs"] {
        let (address, own) = (free_address(), Arc::new(tempfile::tempdir().unwrap()));
        let mut server = Server::unstarted(&format!(
            "services: {{s: {{url: '{scheme}://{address}', \
             tls: {{ca_file: trusted.pem, cert_file: me.pem, key_file: me.key}}}}}}"
        ));
        let (authority, trusted) = (Authority::generate(), server.dir.path().join("trusted.pem"));
        authority.equip(own.path(), &address);
        authority.issue("triggerd", &[]).write(server.dir.path(), "me");
        fs::write(&trusted, Authority::generate().pem()).unwrap();
        let ((calls, mut called), mut service) = (mpsc::unbounded_channel(), JoinSet::new());
        service.spawn(async move { serve(scheme, &address, own.path(), calls).await });
        server.boot().await;
        server.create_trigger(trigger("t", &["q"], "s")).await.unwrap();
        server.send("q", [message("the end")]).await;
        server.await_log("UnknownIssuer").await;
        assert!(called.is_empty());

        fs::write(&trusted, authority.pem()).unwrap();
        server.await_depth("q", 0).await;
        called.try_recv().unwrap();
        let counters = server.trigger_status("t").await.counters.unwrap();
        assert_eq!((counters.invocations, counters.dead_lettered), (1, 0), "{scheme}");
    }
}
