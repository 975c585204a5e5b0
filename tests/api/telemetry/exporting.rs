//! The `OTEL_*` variables, and collectors that do not answer.

use std::net::TcpListener;

use super::{collector::*, context};
use crate::harness::*;

const PROTOCOLS: [(&str, &str); 2] =
    [("grpc", "application/grpc"), ("http/protobuf", "application/x-protobuf")];

#[tokio::test]
async fn both_protocols_export_over_mutual_tls_and_flush_at_shutdown() {
    for (protocol, content_type) in PROTOCOLS {
        let mut server = Server::start().await;
        let dir = server.dir.path().display().to_string();
        let collector = Collector::with_mutual_tls(server.dir.path());
        let variables = [
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_CERTIFICATE", &format!("{dir}/collector.pem")),
            ("OTEL_EXPORTER_OTLP_TRACES_CLIENT_CERTIFICATE", &format!("{dir}/exporter.pem")),
            ("OTEL_EXPORTER_OTLP_CLIENT_KEY", &format!("{dir}/exporter.key")),
            ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20hush"),
            ("OTEL_SERVICE_NAME", "sidecar"),
            ("OTEL_RESOURCE_ATTRIBUTES", "service.name=other,k8s.pod.name=shop-1"),
            ("OTEL_BSP_SCHEDULE_DELAY", "600000"),
            ("RUST_LOG", "debug"),
        ];
        collector.watch(&mut server, &variables).await;
        server.send_in(&context('a'), "q", vec![message("")]).await;
        assert!(collector.spans().is_empty());
        server.terminate().await;

        let (headers, request) = collector.requests().pop().expect(protocol);
        assert_eq!(headers["content-type"], content_type);
        assert_eq!(headers["authorization"], "Bearer hush");
        let resource = &request.resource_spans[0].resource.as_ref().unwrap().attributes;
        assert_eq!(attribute(resource, "service.name"), "sidecar");
        assert_eq!(attribute(resource, "k8s.pod.name"), "shop-1");
        assert_eq!(parent(&collector.spans()[0]), context('a'));
        assert!(!server.log().contains("hush"));
    }
}

#[tokio::test]
async fn export_that_is_off_or_set_up_wrongly_connects_to_nothing_and_stops_no_message() {
    let (mut server, listener) = (Server::start().await, TcpListener::bind("127.0.0.1:0").unwrap());
    listener.set_nonblocking(true).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    for (variable, value, complaint) in [
        ("OTEL_SDK_DISABLED", "TRUE", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", None),
        ("OTEL_TRACES_EXPORTER", "zipkin", Some("to otlp or none")),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", Some("to grpc or http/protobuf")),
    ] {
        server.restart_with(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &url), (variable, value)]).await;
        server.send_in(&context('a'), "q", vec![message("")]).await;
        server.terminate().await;
        assert!(listener.accept().is_err(), "{variable}");
        let log = server.log();
        assert!(!log.contains("exporting traces"));
        assert_eq!(log.contains("cannot export traces"), complaint.is_some());
        assert!(complaint.is_none_or(|complaint| log.contains(complaint)));
    }
}

#[tokio::test]
async fn a_collector_that_never_answers_holds_up_neither_messages_nor_the_shutdown() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let stall = async |protocol| {
        let mut server = Server::start().await;
        let variables = [
            ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
            ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "600000"),
            ("OTEL_BSP_MAX_QUEUE_SIZE", "8"),
        ];
        server.restart_with(&variables).await;
        for _ in 0..50 {
            server.send_in(&context('a'), "q", vec![message("")]).await;
        }
        server.terminate().await;
        assert!(server.log().contains("dropp"), "the queue of spans is not bounded");
        assert!(server.log().contains("the last spans did not reach the collector"));
    };
    tokio::join!(stall("grpc"), stall("http/protobuf"));
}
