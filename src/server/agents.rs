//! Giving each connection its store-and-forward agent.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    config::{Config, Text},
    connection_config::{BrokerUrl, ConnectionConfig},
    connections::Opened,
    data_dir::DataDir,
};
use crate::{
    body::{Bodies, Directory},
    budget::Budget,
    connection::{Connection, holder_of},
    error::{Error, Reason, Result, quote},
    forward::{Agent, Agents, Far, Outgoing, Record, Site, backlog_of},
    provider::{Provider, embedded::Embedded},
    state::State,
};

/// Also returns the locks on the agents' directories.
pub async fn open(
    config: &Config,
    dir: &DataDir,
    state: Arc<dyn State>,
    budget: &Budget,
    opened: &mut Opened,
) -> Result<(Agents, Vec<DataDir>)> {
    let site = Site::new(state, budget.clone(), opened.local.clone());
    let mut stored: BTreeMap<_, _> =
        site.records().await?.into_iter().map(|record| (record.name.clone(), record)).collect();
    let wanted =
        |name: &str| config.connections.iter().find(|(Text(n), _)| n.0 == name).map(|c| c.1);
    for record in stored.values().filter(|record| record.configured.is_some()) {
        let real = |paging: &str| home(dir, paging, &record.name).canonicalize().ok();
        let new = wanted(&record.name).and_then(paging_directory);
        if new.and_then(|paging| real(&paging)) != real(&record.paging_directory) {
            check_empty(dir, record).await?;
        }
    }
    let (mut agents, mut locks) = (Vec::new(), Vec::new());
    for connection in &mut opened.connections {
        let (name, wanted) = (connection.name.clone(), wanted(&connection.name));
        let place = |error: Error| error.at(format!("connections.{name}.forward"));
        let settings = wanted.and_then(ConnectionConfig::forward).map(|forward| forward.settings());
        let paging = wanted.and_then(paging_directory);
        let directory = paging.clone().unwrap_or_default();
        let agent = Agent::load(site.clone(), &name, stored.remove(&name), settings, directory);
        let agent = agent.await.map_err(place)?;
        if let Some((wanted, paging)) = wanted.zip(paging) {
            let home = home(dir, &paging, &name);
            let lock = DataDir::lock(&home).map_err(place)?;
            let log: Arc<dyn Provider> = Arc::new(Embedded::open(&lock.broker())?);
            let store = Arc::new(Directory::open(&lock.bodies())?);
            let bodies = Bodies::new(store, vec![holder_of(log.clone())], budget.clone());
            opened.providers.push(log.clone());
            opened.stores.push(bodies.clone());
            locks.push(lock);
            let far = far(wanted, connection).map_err(|e| e.at(format!("connections.{name}")))?;
            let outgoing = Outgoing { far, log, bodies, directory: home.display().to_string() };
            agent.attach(outgoing, connection).await?;
        }
        agents.push(agent);
    }
    Ok((Agents::new(agents), locks))
}

/// The directories of the agents that send.
pub fn homes(config: &Config, dir: &DataDir) -> impl Iterator<Item = PathBuf> {
    let all = config.connections.iter();
    all.filter_map(move |(Text(name), wanted)| Some(home(dir, &paging_directory(wanted)?, &name.0)))
}

fn far(wanted: &ConnectionConfig, connection: &Connection) -> Result<Far> {
    match &wanted.url.0 {
        _ if connection.transacted => {
            let message = "a stored send cannot be part of the broker's transaction; use two \
                           connections";
            Err(Reason::Unsupported.because(message).at("forward"))
        }
        BrokerUrl::Triggerd { address, secure, connection } => Ok(Far::Peer {
            target: wanted.target(address, *secure)?,
            connection: connection.clone(),
        }),
        _ => Ok(Far::Broker(Arc::new(connection.clone()))),
    }
}

/// Empty for the data directory; `None` for a connection that does not forward.
fn paging_directory(wanted: &ConnectionConfig) -> Option<String> {
    let given = wanted.forward()?.paging_directory.map(|Text(path)| path);
    let given = given.map(|path| std::path::absolute(&path).unwrap_or(path));
    Some(given.unwrap_or_default().display().to_string())
}

fn home(dir: &DataDir, paging_directory: &str, name: &str) -> PathBuf {
    let parent = if paging_directory.is_empty() { dir.path() } else { Path::new(paging_directory) };
    parent.join(format!("forward-{name}"))
}

/// Refuses a configuration under which nobody would forward what an agent has stored.
async fn check_empty(dir: &DataDir, record: &Record) -> Result<()> {
    let home = home(dir, &record.paging_directory, &record.name);
    if !home.exists() {
        return Ok(());
    }
    let lock = DataDir::lock(&home)?;
    match backlog_of(&Embedded::open(&lock.broker())?).await? {
        0 => Ok(()),
        waiting => Err(Reason::BacklogWouldBeLost.because(format!(
            "the agent {} has {waiting} messages in {}, and the configuration no longer forwards \
             from there; restore it, move that directory to the new paging_directory, or delete it",
            quote(&record.name),
            home.display()
        ))),
    }
}
