//! `triggerd serve`.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    pin::pin,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::EnvFilter;

use super::{
    failure::{Context, Result},
    signals::Signals,
};
use crate::{panics, server, transport::Address};

const LEVELS: &str = "warn,triggerd=info";
/// These clients log each expected refusal as an error, and again at each retry.
const SILENCED: &str = "lapin=off,async_nats::connector=off";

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
    /// Where to serve /healthz and /readyz [default: 127.0.0.1:7421, or nowhere with --listen]
    #[arg(long, value_name = "ADDRESS", env = "TRIGGERD_HTTP_LISTEN")]
    http_listen: Option<Address>,
    /// Serve gRPC beyond loopback, although there is no TLS or authentication
    #[arg(long)]
    allow_remote: bool,
}

pub fn run(args: Args) -> Result<()> {
    let levels = std::env::var(EnvFilter::DEFAULT_ENV).ok().filter(|levels| !levels.is_empty());
    let filter = EnvFilter::new(format!("{SILENCED},{}", levels.as_deref().unwrap_or(LEVELS)));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).init();
    panics::make_fatal();
    // Every client and open upload takes descriptors. If the limit stays, it only serves fewer.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let Args { config, data_dir, listen, http_listen, allow_remote } = args;
    let options = server::Options { config, data_dir, listen, http_listen, allow_remote };
    let runtime = tokio::runtime::Runtime::new().context("start the runtime")?;
    runtime.block_on(async {
        let signals = futures_util::stream::unfold(Signals::catch()?, async |mut signals| {
            Some((signals.next().await, signals))
        });
        server::run(options, pin!(signals)).await.context("serve")
    })
}
