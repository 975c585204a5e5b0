//! Sockets, health, reflection, probes and the data directory.

use std::{process::Command, time::Duration};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::{Code, transport::Endpoint};
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{clients::*, harness::*};

fn serve(data_dir: &std::path::Path, listen: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(["serve", "--listen", listen, "--data-dir"]).arg(data_dir);
    command
}

/// What a server that must not start says.
async fn complaint(command: Command) -> String {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output();
    let output = tokio::time::timeout(PATIENCE, output).await.expect("it started").unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

async fn health(channel: tonic::transport::Channel, service: &str) -> Result<ServingStatus, Code> {
    let answer =
        HealthClient::new(channel).check(HealthCheckRequest { service: service.into() }).await;
    answer.map(|answer| answer.get_ref().status()).map_err(|status| status.code())
}

async fn http_status(address: &str, path: &str) -> String {
    let mut socket = tokio::net::TcpStream::connect(address).await.unwrap();
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    response.split(' ').nth(1).unwrap().to_owned()
}

#[tokio::test]
async fn health_and_probes_follow_a_drain_in_which_clients_still_settle() {
    let http = free_address();
    let mut server = Server::with_config(&format!("http_listen: {http}")).await;
    for service in ["", "triggerd.v1.ConsumerService"] {
        assert_eq!(health(server.channel(), service).await, Ok(ServingStatus::Serving));
    }
    assert_eq!(health(server.channel(), "other").await, Err(Code::NotFound));
    for (path, status) in [("/healthz", "200"), ("/readyz", "200"), ("/other", "404")] {
        assert_eq!(http_status(&http, path).await, status);
    }
    server.create_consumer(consumer("c", "q")).await.unwrap();
    server.send("q", (0..3).map(message)).await;
    let taken = server.receive("c", 1).await;
    server.sigterm();
    let draining = Ok(ServingStatus::NotServing);
    eventually(async || (health(server.channel(), "").await == draining).then_some(())).await;
    assert_eq!(http_status(&http, "/readyz").await, "503");
    assert_eq!(http_status(&http, "/healthz").await, "200");
    server.acknowledge(&taken).await.unwrap();
    assert!(server.exited().await.success());
    server.boot().await;
    let rest = server.receive("c", 9).await;
    assert_eq!((bodies(&rest), rest[0].delivery_count), (vec!["1", "2"], 1));
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn a_server_is_ready_only_once_it_has_made_what_its_file_declares() {
    // Each consumer of a database that never answers takes 3 s to create.
    let (http, silent) = (free_address(), std::net::TcpListener::bind(free_address()).unwrap());
    let rows = format!("url: 'postgres://u@{}/d?sslmode=disable'", silent.local_addr().unwrap());
    let consumers = ["a", "b", "c", "d", "last"]
        .map(|name| format!("{name}: {{connection: rows, destination: t}}"));
    let server = Server::with_config(&format!(
        "http_listen: {http}\nconnections: {{rows: {{{rows}, outbox: {{tables: [t]}}}}}}\nconsumers: {{{}}}",
        consumers.join(", ")
    ))
    .await;
    eventually(async || {
        let by_grpc = health(server.channel(), "").await == Ok(ServingStatus::Serving);
        let by_http = http_status(&http, "/readyz").await == "200";
        let last = triggerd::proto::GetConsumerRequest { name: "last".into() };
        assert!(server.consumers().get_consumer(last).await.is_ok() || !(by_grpc || by_http));
        (by_grpc && by_http).then_some(())
    })
    .await;
}

#[tokio::test]
async fn an_idle_http_connection_is_closed() {
    let http = free_address();
    let _server = Server::with_config(&format!("http_listen: {http}")).await;
    let mut socket = tokio::net::TcpStream::connect(&http).await.unwrap();
    socket.write_all(&b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n".repeat(2)).await.unwrap();
    let mut responses = String::new();
    tokio::time::timeout(PATIENCE, socket.read_to_string(&mut responses)).await.unwrap().unwrap();
    assert_eq!(responses.matches("200 OK").count(), 2);
}

#[tokio::test]
async fn open_calls_do_not_hold_up_a_shutdown() {
    let mut server = Server::with_consumer(|_| ()).await;
    let mut listener = Listener::open(server.channel(), "c", 1).await;
    let upload = Upload::open(&server, open("u")).await;
    upload.write(0, &noise(MIB)).await;
    server.await_committed("u", MIB).await;
    server.terminate().await;
    assert_refused(listener.next().await, Code::Unavailable, "SHUTTING_DOWN", "");
    assert_refused(upload.half_close().await, Code::Unavailable, "SHUTTING_DOWN", "");
}

macro_rules! reflection_test {
    ($name:ident, $version:ident) => {
        #[tokio::test]
        async fn $name() {
            use tonic_reflection::pb::$version::{
                ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
                server_reflection_request::MessageRequest::*,
                server_reflection_response::MessageResponse::*,
            };
            let server = Server::start().await;
            let ask = async |request| {
                let request =
                    ServerReflectionRequest { host: String::new(), message_request: Some(request) };
                let mut client = ServerReflectionClient::new(server.channel());
                let call = client.server_reflection_info(tokio_stream::once(request)).await;
                call.unwrap().into_inner().message().await.unwrap().unwrap().message_response
            };
            let Some(ListServicesResponse(list)) = ask(ListServices(String::new())).await else {
                panic!("no list of services");
            };
            let names: Vec<_> = list.service.into_iter().map(|service| service.name).collect();
            assert!(names.contains(&"triggerd.v1.ProducerService".into()), "{names:?}");
            for name in names.into_iter().chain(["google.rpc.ErrorInfo".into()]) {
                let file = ask(FileContainingSymbol(name)).await;
                assert!(matches!(file, Some(FileDescriptorResponse(_))));
            }
            let import = ask(FileByFilename("google/protobuf/duration.proto".into())).await;
            assert!(matches!(import, Some(FileDescriptorResponse(_))));
        }
    };
}

reflection_test!(reflection_v1_describes_every_service, v1);
reflection_test!(reflection_v1alpha_describes_every_service, v1alpha);

#[tokio::test]
async fn a_unix_socket_is_replaced_only_when_it_is_stale() {
    let mut server = Server::start().await;
    let path = server.dir.path().join("s.sock");
    let listen = format!("unix:{}", path.display());
    let channel = || {
        let endpoint = Endpoint::from_shared(format!("unix://{}", path.display())).unwrap();
        endpoint.connect_timeout(Duration::from_secs(5)).connect_lazy()
    };
    for left_behind in [false, true] {
        server.kill();
        assert_eq!(path.exists(), left_behind);
        server.boot_with(serve(&server.data_dir(), &listen)).await;
        assert_eq!(health(channel(), "").await, Ok(ServingStatus::Serving));
    }
    let other = server.dir.path().join("other");
    assert!(complaint(serve(&other, &listen)).await.contains("in use"));
    assert_eq!(health(channel(), "").await, Ok(ServingStatus::Serving));
    server.terminate().await;
    assert!(!path.exists());

    std::fs::write(&path, "precious").unwrap();
    assert!(complaint(serve(&other, &listen)).await.contains("s.sock"));
    assert_eq!(std::fs::read_to_string(&path).unwrap(), "precious");
}

#[tokio::test]
async fn a_second_server_on_one_directory_is_refused() {
    let server = Server::start().await;
    server.send("q", [message("kept")]).await;
    let said = complaint(serve(&server.data_dir(), &free_address())).await;
    assert!(said.contains("another triggerd is using it"), "{said}");
    assert_eq!(bodies(&server.browse("q").await), ["kept"]);
}

#[tokio::test]
async fn an_address_beyond_loopback_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    assert!(complaint(serve(dir.path(), "0.0.0.0:0")).await.contains("--allow-remote"));
}
