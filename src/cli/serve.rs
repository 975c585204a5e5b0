//! `triggerd serve`.

use std::{path::PathBuf, pin::pin};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    failure::{Context, Result},
    signals::Signals,
    terminal::print,
};
use crate::{panics, server, telemetry::LogFormat, transport::Address};

#[derive(clap::Args)]
pub struct Args {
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
    /// Only check the configuration; it leaves the data alone and listens nowhere
    #[arg(long, requires = "config")]
    check: bool,
}

pub fn run(args: Args) -> Result<()> {
    panics::make_fatal();
    // Every client and open upload takes descriptors. If the limit stays, it only serves fewer.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let Args {
        config,
        data_dir,
        listen,
        http_listen,
        probes_listen,
        allow_remote,
        log_format,
        metrics,
        check,
    } = args;
    let options = server::Options {
        config,
        data_dir,
        listen,
        http_listen,
        probes_listen,
        allow_remote,
        log_format,
        metrics,
    };
    let runtime = server::runtime().context("start the runtime")?;
    if check {
        runtime.block_on(server::check(options))?;
        return print("the configuration is valid\n");
    }
    runtime.block_on(async {
        let signals = futures_util::stream::unfold(Signals::catch()?, async |mut signals| {
            Some((signals.next().await, signals))
        });
        server::run(options, pin!(signals)).await.context("serve")
    })
}
