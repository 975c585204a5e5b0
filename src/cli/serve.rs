//! `triggerd serve`.

use std::pin::pin;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{
    failure::{Context, Result},
    signals::Signals,
    terminal::print,
};
use crate::{panics, server};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: server::Options,
    /// Only check the configuration; it leaves the data alone and listens nowhere
    #[arg(long, requires = "config")]
    check: bool,
}

pub fn run(Args { options, check }: Args) -> Result<()> {
    panics::make_fatal();
    // Every client and open upload takes descriptors. If the limit stays, it only serves fewer.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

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
