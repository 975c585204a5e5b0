//! Finding what would stop a start, short of what is stored and what brokers say.

use std::{fs, path::Path, sync::Arc};

use tokio_util::sync::CancellationToken;

use super::{
    Options, agents, config::Config, connections, data_dir::DataDir, declared::Declared,
    outline::Outline, parts, replicas::Joins, security::Security,
};
use crate::{
    error::{Error, Reason, Result},
    message::random_token,
    state::Local,
};

/// Checks the configuration as a start does, but on scratch data, and listens nowhere.
pub async fn check(options: Options) -> Result<()> {
    let path = options.config.as_deref();
    let mut config = path.map(read).transpose()?.unwrap_or_default();
    let allow_remote = options.allow_remote || config.allow_remote;
    let door = Security::open(&config, allow_remote, CancellationToken::new()).await?.door;
    let addresses = options.addresses(&mut config)?;
    for address in addresses.grpc.iter().chain(&addresses.http) {
        door.check(address).await?;
    }
    config.endpoints()?;
    if let Some(state) = &config.state {
        state.check().map_err(|error| error.at("state"))?;
        // The scratch state stands in for the shared one, which makes joins and history safe.
        config.single_replica = true;
    }
    config.connections.values_mut().for_each(|connection| connection.page_in_data_dir());
    let scratch = std::env::temp_dir().join(format!("triggerd-check-{}", random_token()));
    let checked = check_parts(&config, &DataDir::lock(&scratch)?).await;
    let _ = fs::remove_dir_all(scratch);
    checked
}

fn read(path: &Path) -> Result<Config> {
    let text = Config::text(path)?;
    let config = Config::parse(path, &text)?;
    Outline::of_filled(path, &text).map(|_| config)
}

async fn check_parts(config: &Config, dir: &DataDir) -> Result<()> {
    let (budget, state) = (parts::budget(config), Arc::new(Local::open(&dir.state())?));
    // Providers connect in tasks of their own, which never run on a runtime that nobody drives.
    let idle = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let idle = idle.map_err(|cause| Error::io(Reason::Internal, "start a runtime", &cause))?;
    let opened = {
        let _entered = idle.enter();
        connections::open(config, dir, Joins(state.clone(), None), &budget)
    };
    let checking = async {
        let mut opened = opened?;
        agents::open(config, dir, state.clone(), &budget, &mut opened).await?;
        let context = parts::context(opened.connections, state, None, budget).await?;
        Declared::of(config).check(&context, &parts::services(config))
    };
    let checked = checking.await;
    idle.shutdown_background();
    checked
}
