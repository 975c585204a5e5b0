//! An OTLP collector that takes gRPC and HTTP on one port.

use std::{fs, path::Path, sync::Arc};

use bytes::Bytes;
use futures_util::StreamExt;
use http::HeaderMap;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{
        ExportTraceServiceRequest, ExportTraceServiceResponse,
        trace_service_server::{TraceService, TraceServiceServer},
    },
    common::v1::{KeyValue, any_value::Value},
    trace::v1::Span,
};
use parking_lot::Mutex;
use prost::Message as _;
use tokio::task::JoinSet;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        RootCertStore, ServerConfig, crypto::aws_lc_rs, pki_types::PrivateKeyDer,
        server::WebPkiClientVerifier,
    },
};
use tonic::{Request, Response, Status, service::Routes, transport::server::TcpIncoming};

use crate::harness::{Server, eventually};

pub struct Collector {
    pub url: String,
    taken: Taken,
    _server: JoinSet<()>,
}

#[derive(Clone, Default)]
struct Taken(Arc<Mutex<Vec<(HeaderMap, ExportTraceServiceRequest)>>>);

#[tonic::async_trait]
impl TraceService for Taken {
    async fn export(
        &self,
        request: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        let (metadata, _, request) = request.into_parts();
        self.0.lock().push((metadata.into_headers(), request));
        Ok(ExportTraceServiceResponse::default().into())
    }
}

impl Collector {
    pub fn start() -> Self {
        Self::serve(None)
    }

    /// It demands a certificate, and writes `collector.pem`, `exporter.pem` and `exporter.key`.
    pub fn with_mutual_tls(dir: &Path) -> Self {
        let new = |name: &str| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        let (server, client) = (new("127.0.0.1"), new("client"));
        fs::write(dir.join("collector.pem"), server.cert.pem()).unwrap();
        fs::write(dir.join("exporter.pem"), client.cert.pem()).unwrap();
        fs::write(dir.join("exporter.key"), client.signing_key.serialize_pem()).unwrap();
        let mut clients = RootCertStore::empty();
        clients.add(client.cert.der().clone()).unwrap();
        let key = PrivateKeyDer::Pkcs8(server.signing_key.serialize_der().into());
        let provider = Arc::new(aws_lc_rs::default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(clients.into(), provider.clone());
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(clients.build().unwrap())
            .with_single_cert(vec![server.cert.der().clone()], key)
            .unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Self::serve(Some(Arc::new(config).into()))
    }

    fn serve(tls: Option<TlsAcceptor>) -> Self {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let (url, taken) =
            (format!("{scheme}://{}", incoming.local_addr().unwrap()), Taken::default());
        let kept = taken.clone();
        let post = async move |headers: HeaderMap, body: Bytes| {
            kept.0.lock().push((headers, ExportTraceServiceRequest::decode(body).unwrap()));
        };
        let routes =
            Routes::from(axum::Router::new().route("/v1/traces", axum::routing::post(post)))
                .add_service(TraceServiceServer::new(taken.clone()));
        let router = tonic::transport::Server::builder().accept_http1(true).add_routes(routes);
        let mut server = JoinSet::new();
        server.spawn(async move {
            let served = match tls {
                None => router.serve_with_incoming(incoming).await,
                Some(tls) => {
                    let secured = incoming.then(move |socket| tls.accept(socket.unwrap()));
                    router.serve_with_incoming(secured).await
                }
            };
            served.unwrap();
        });
        Self { url, taken, _server: server }
    }

    /// Restarts the server so that it exports here, promptly.
    pub async fn watch(&self, server: &mut Server, more: &[(&str, &str)]) {
        let own = [("OTEL_EXPORTER_OTLP_ENDPOINT", &*self.url), ("OTEL_BSP_SCHEDULE_DELAY", "20")];
        server.restart_with(&[&own, more].concat()).await;
    }

    pub fn requests(&self) -> Vec<(HeaderMap, ExportTraceServiceRequest)> {
        self.taken.0.lock().clone()
    }

    pub fn spans(&self) -> Vec<Span> {
        let resources = self.requests().into_iter().flat_map(|(_, request)| request.resource_spans);
        resources.flat_map(|resource| resource.scope_spans).flat_map(|scope| scope.spans).collect()
    }

    /// Waits for `count` spans of this name, and returns them in the order of their starts.
    pub async fn all(&self, name: &str, count: usize) -> Vec<Span> {
        eventually(async || {
            let mut found: Vec<_> = self.spans().into_iter().filter(|s| s.name == name).collect();
            found.sort_by_key(|span| span.start_time_unix_nano);
            (found.len() >= count).then_some(found)
        })
        .await
    }

    pub async fn span(&self, name: &str) -> Span {
        self.all(name, 1).await.remove(0)
    }
}

/// Empty if there is none.
pub fn attribute(attributes: &[KeyValue], key: &str) -> String {
    let found = attributes.iter().find(|attribute| attribute.key == key);
    match found.and_then(|attribute| attribute.value.clone()?.value) {
        Some(Value::StringValue(text)) => text,
        Some(Value::IntValue(number)) => number.to_string(),
        other => other.map(|value| format!("{value:?}")).unwrap_or_default(),
    }
}

fn traceparent(trace: &[u8], span: &[u8]) -> String {
    let hex = |id: &[u8]| id.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    format!("00-{}-{}-01", hex(trace), hex(span))
}

/// The `traceparent` that names the span.
pub fn own(span: &Span) -> String {
    traceparent(&span.trace_id, &span.span_id)
}

pub fn parent(span: &Span) -> String {
    traceparent(&span.trace_id, &span.parent_span_id)
}

pub fn links(span: &Span) -> Vec<String> {
    span.links.iter().map(|link| traceparent(&link.trace_id, &link.span_id)).collect()
}
