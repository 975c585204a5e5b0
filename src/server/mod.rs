//! The server: read the configuration, wire the parts, start, reload and drain.

mod accord;
mod agents;
mod check;
mod config;
mod connection_config;
mod connection_store;
mod connections;
mod data_dir;
mod declared;
mod fault;
mod file_config;
mod formats;
mod forward_config;
mod gather;
mod handshakes;
mod http;
mod listener;
mod listener_config;
#[cfg(feature = "postgres")]
mod outbox_config;
mod outline;
mod parts;
mod reading;
mod registry;
mod reload;
mod replicas;
mod runtime;
mod seats;
mod security;
mod security_config;
mod socket;
mod source_config;

use std::{path::PathBuf, time::Duration};

use futures_util::{Stream, StreamExt};
use tokio::{task::JoinSet, time::timeout};
use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;

pub use self::check::check;
pub use self::runtime::runtime;
use self::{
    config::Config,
    data_dir::DataDir,
    listener::{Door, Listener},
    parts::Parts,
    reload::Reloader,
    security::Security,
};
use crate::{
    api::{self, Guard, probes::Probes},
    console::Console,
    error::Result,
    telemetry::{LogFormat, Telemetry},
    tls,
    transport::{Address, DEFAULT_ADDRESS},
};

const DEFAULT_DATA_DIR: &str = "triggerd-data";
const DEFAULT_HTTP_ADDRESS: &str = "127.0.0.1:7421";
/// How long clients get to read their last responses.
const LAST_RESPONSES: Duration = Duration::from_millis(500);

// What the command line can set. A doc comment would become the command's help.
#[derive(clap::Args)]
pub struct Options {
    /// A YAML configuration file; the flags override it
    #[arg(long, value_name = "FILE", env = "TRIGGERD_CONFIG")]
    config: Option<PathBuf>,
    /// Where messages and definitions are kept [default: triggerd-data]
    #[arg(long, value_name = "DIR", env = "TRIGGERD_DATA_DIR")]
    data_dir: Option<PathBuf>,
    /// Where to serve gRPC: host:port or unix:PATH; may be repeated [default: 127.0.0.1:7420]
    #[arg(long, value_name = "ADDRESS", env = "TRIGGERD_LISTEN", value_delimiter = ',')]
    listen: Vec<Address>,
    /// Where to serve HTTP, with gRPC's TLS and users [default: 127.0.0.1:7421, or nowhere with --listen]
    #[arg(long, value_name = "ADDRESS", env = "TRIGGERD_HTTP_LISTEN")]
    http_listen: Option<Address>,
    /// Where to serve only the probes and metrics, to anybody and without TLS
    #[arg(long, value_name = "ADDRESS", env = "TRIGGERD_PROBES_LISTEN")]
    probes_listen: Option<Address>,
    /// Serve beyond loopback even without TLS or authentication
    #[arg(long)]
    allow_remote: bool,
    /// How to write the log [default: text]
    #[arg(long, value_name = "FORMAT", env = "TRIGGERD_LOG_FORMAT")]
    log_format: Option<LogFormat>,
    /// Whether to keep and serve metrics [default: true]
    #[arg(long, value_name = "BOOL", env = "TRIGGERD_METRICS")]
    metrics: Option<bool>,
}

/// Where the server listens.
struct Addresses {
    grpc: Vec<Address>,
    http: Option<Address>,
    probes: Option<Address>,
}

impl Options {
    fn addresses(&self, config: &mut Config) -> Result<Addresses> {
        let grpc = Some(self.listen.clone()).filter(|addresses| !addresses.is_empty());
        let grpc = grpc.or(config.listen.take().map(|addresses| addresses.0.0));
        let mut http = self.http_listen.clone().or(config.http_listen.take().map(|text| text.0));
        // A server that is moved off its usual port is likely to run beside one that is not.
        if grpc.is_none() && http.is_none() {
            http = Some(DEFAULT_HTTP_ADDRESS.parse()?);
        }
        let probes = self.probes_listen.clone().or(config.probes_listen.take().map(|text| text.0));
        Ok(Addresses { grpc: grpc.unwrap_or(vec![DEFAULT_ADDRESS.parse()?]), http, probes })
    }
}

/// Serves until the first of `signals`, then drains. A second one cuts the drain short.
pub async fn run(options: Options, mut signals: impl Stream<Item = ()> + Unpin) -> Result<()> {
    let (reloader, mut config, configuration) = Reloader::open(options.config.as_deref())?;
    let addresses = options.addresses(&mut config)?;
    let metrics = options.metrics.or(config.metrics).unwrap_or(true);
    let telemetry =
        Telemetry::start(options.log_format.unwrap_or(config.log_format), metrics).await;
    let data_dir = options.data_dir.or(config.data_dir.take().map(|dir| dir.0));
    let data_dir = DataDir::lock(&data_dir.unwrap_or(DEFAULT_DATA_DIR.into()))?;

    let calls_stopped = CancellationToken::new();
    let allow_remote = options.allow_remote || config.allow_remote;
    let security = Security::open(&config, allow_remote, calls_stopped.clone()).await?;
    let mut listeners = Vec::new();
    for address in addresses.grpc {
        listeners.push(Listener::bind(&address, &security.door, tls::HTTP2).await?);
    }
    let http = Listener::for_http(addresses.http, &security.door).await?;
    // The kubelet and Prometheus call from outside the pod, and have no credentials.
    let open_door = Door { tls: None, lacks: None, ..security.door };
    let probes_only = Listener::for_http(addresses.probes, &open_door).await?;

    let (draining, stopped) = (CancellationToken::new(), CancellationToken::new());
    let (probes, mut serving) = (Probes::new(draining.clone()), JoinSet::new());
    let guard = Guard(security.users.clone());
    if let Some(listener) = probes_only {
        tracing::info!(address = %listener.address(), "serving probes");
        serving.spawn(listener.serve_http(probes.router(), stopped.clone()));
    }
    let console = Console::default();
    if let Some(listener) = http {
        tracing::info!(address = %listener.address(), "serving HTTP");
        let hosts = config.console_hosts.iter().map(|host| host.0.clone()).collect();
        let router =
            console.router(guard.clone(), hosts).merge(probes.router().layer(guard.clone()));
        serving.spawn(listener.serve_http(router, stopped.clone()));
    }
    let parts = Parts::open(&config, &data_dir, configuration, calls_stopped).await?;
    let ready = reloader.start(&parts.api, security.users.clone(), draining.clone()).await;
    let (routes, health) = parts.api.clone().routes()?;
    let status =
        if ready.is_cancelled() { ServingStatus::Serving } else { ServingStatus::NotServing };
    api::report_health(&health, status).await;
    let budget = &parts.api.context.budget;
    let meter = api::Meter { budget: budget.clone(), dir: data_dir.path().into() };
    let intake = api::Intake::new(budget, meter);
    console.set_started(routes.clone(), budget.clone(), intake.clone());
    probes.set_started(&parts.api, data_dir.path(), ready.clone());
    for listener in listeners {
        tracing::info!(address = %listener.address(), "serving gRPC");
        serving.spawn(listener.serve_grpc(
            routes.clone(),
            guard.clone(),
            intake.clone(),
            parts.api.stopped.clone(),
        ));
    }

    tokio::select! {
        _ = signals.next() => {}
        () = ready.cancelled() => {
            api::report_health(&health, ServingStatus::Serving).await;
            signals.next().await;
        }
    }
    tracing::info!("draining");
    draining.cancel();
    api::report_health(&health, ServingStatus::NotServing).await;
    tokio::select! {
        drained = timeout(config.drain_timeout(), parts.drain()) => if drained.is_err() {
            tracing::warn!("invocations are still running; their messages will be delivered again");
        },
        _ = signals.next() => {}
    }
    parts.close().await;
    stopped.cancel();
    let _ = timeout(LAST_RESPONSES, serving.join_all()).await;
    telemetry.stop().await;
    tracing::info!("stopped");
    Ok(())
}
