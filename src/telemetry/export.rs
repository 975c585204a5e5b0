//! Sending spans to a collector, as the `OTEL_*` variables say.

use std::{env, fs, time::Duration};

use opentelemetry::{InstrumentationScope, KeyValue, trace::TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::{
    Resource,
    resource::{EnvResourceDetector, ResourceDetector},
    trace::{Config, SdkTracerProvider},
};
use tonic::transport::{Certificate, ClientTlsConfig, Identity};

use super::span::{self, FollowLead};

const NAME: &str = "triggerd";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const DEFAULT_TIMEOUT_MILLIS: u64 = 10_000;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// PEM text.
struct Tls {
    /// The system's are trusted without these.
    authorities: Option<Vec<u8>>,
    certificate_and_key: Option<(Vec<u8>, Vec<u8>)>,
}

/// `None` unless an endpoint or the exporter is set. It blocks, and connects to nothing yet.
pub fn start() -> Result<Option<SdkTracerProvider>> {
    if variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    let endpoint = otlp("ENDPOINT");
    match variable("OTEL_TRACES_EXPORTER").map(|names| names.to_lowercase()).as_deref() {
        None if endpoint.is_some() => {}
        None | Some("none") => return Ok(None),
        Some(names) if names.split(',').any(|name| name.trim() == "otlp") => {}
        Some(_) => return Err("set OTEL_TRACES_EXPORTER to otlp or none".into()),
    }
    if endpoint.as_ref().is_some_and(|endpoint| endpoint.contains('@')) {
        return Err("move the endpoint's credentials to OTEL_EXPORTER_OTLP_HEADERS".into());
    }
    let tls =
        endpoint.filter(|url| !url.starts_with("http://")).map(|_| Tls::read()).transpose()?;
    let protocol = otlp("PROTOCOL").unwrap_or("http/protobuf".into()).to_lowercase();
    let exporter = match protocol.as_str() {
        "grpc" => over_grpc(tls)?,
        "http/protobuf" => over_http(tls)?,
        _ => return Err("set OTEL_EXPORTER_OTLP_PROTOCOL to grpc or http/protobuf".into()),
    };
    let provider = SdkTracerProvider::builder()
        .with_batch_exporter(exporter)
        .with_sampler(FollowLead(Config::default().sampler))
        .with_resource(resource())
        .build();
    let scope = InstrumentationScope::builder(NAME).with_version(VERSION).build();
    let sampler = variable("OTEL_TRACES_SAMPLER");
    let overrules = matches!(sampler.as_deref(), Some("always_on" | "traceidratio"));
    span::install(provider.tracer_with_scope(scope), overrules);
    tracing::info!(protocol, "exporting traces");
    Ok(Some(provider))
}

fn over_grpc(tls: Option<Tls>) -> Result<SpanExporter> {
    let mut builder = SpanExporter::builder().with_tonic();
    if let Some(Tls { authorities, certificate_and_key }) = tls {
        let mut config = match authorities {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = certificate_and_key {
            config = config.identity(Identity::from_pem(certificate, key));
        }
        builder = builder.with_tls_config(config);
    }
    Ok(builder.build()?)
}

fn over_http(tls: Option<Tls>) -> Result<SpanExporter> {
    let millis = otlp("TIMEOUT").and_then(|millis| millis.parse().ok());
    let timeout = Duration::from_millis(millis.unwrap_or(DEFAULT_TIMEOUT_MILLIS));
    let mut client = reqwest::blocking::Client::builder().timeout(timeout);
    match tls {
        // A small image may have no system certificates to load.
        None => client = client.tls_certs_only([]),
        Some(Tls { authorities, certificate_and_key }) => {
            if let Some(pem) = authorities {
                client = client.tls_certs_only(reqwest::Certificate::from_pem_bundle(&pem)?);
            }
            if let Some((certificate, key)) = certificate_and_key {
                let pem = [certificate, key].join(&b'\n');
                client = client.identity(reqwest::Identity::from_pem(&pem)?);
            }
        }
    }
    Ok(SpanExporter::builder().with_http().with_http_client(client.build()?).build()?)
}

impl Tls {
    fn read() -> Result<Self> {
        let file = |setting: &str| {
            let read = |path: String| {
                fs::read(&path).map_err(|cause| format!("cannot read {path}: {cause}"))
            };
            otlp(setting).map(read).transpose()
        };
        let certificate_and_key = match (file("CLIENT_CERTIFICATE")?, file("CLIENT_KEY")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => {
                let both =
                    "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY";
                return Err(format!("set {both} together").into());
            }
        };
        Ok(Self { authorities: file("CERTIFICATE")?, certificate_and_key })
    }
}

fn resource() -> Resource {
    let given = EnvResourceDetector::new().detect();
    let attribute = |key: &'static str| given.get(&key.into());
    let name = variable("OTEL_SERVICE_NAME").map(Into::into).or_else(|| attribute("service.name"));
    let version = attribute("service.version").unwrap_or(VERSION.into());
    Resource::builder()
        .with_service_name(name.unwrap_or(NAME.into()))
        .with_attribute(KeyValue::new("service.version", version))
        .build()
}

/// An exporter's setting: that for traces, or else that for all signals.
fn otlp(setting: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{setting}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{setting}")))
}

/// An empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
