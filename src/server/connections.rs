//! Opening the configured connections, with their brokers and body stores.

use std::sync::Arc;

use super::{
    config::{Config, Text},
    connection_config::{ConnectionConfig, Transaction},
    data_dir::DataDir,
};
use crate::{
    body::{Bodies, BodyHolder, Directory},
    budget::Budget,
    connection::{Connection, Connections, DEFAULT_CONNECTION, holder_of},
    error::{Reason, Result},
    provider::{Provider, embedded::Embedded, registry},
};

pub struct Opened {
    pub connections: Connections,
    /// Each once, as are the stores.
    pub providers: Vec<Arc<dyn Provider>>,
    pub stores: Vec<Arc<Bodies>>,
}

/// Blocks while the embedded broker recovers. It does not wait for any other.
pub fn open(
    config: &Config,
    dir: &DataDir,
    joins: Arc<dyn BodyHolder>,
    budget: &Budget,
) -> Result<Opened> {
    let embedded: Arc<dyn Provider> = Arc::new(Embedded::open(&dir.broker())?);
    let holders = vec![holder_of(embedded.clone()), joins];
    let bodies = Bodies::new(Arc::new(Directory::open(&dir.bodies())?), holders, budget.clone());
    let local = |name: &str| Connection {
        bodies: Some(bodies.clone()),
        ..Connection::new(name, embedded.clone())
    };
    let mut providers = vec![embedded.clone()];
    let mut connect = |name: &str, wanted: &ConnectionConfig| {
        let mut connection = match wanted.settings()? {
            None => local(name),
            Some(settings) => {
                let broker = registry::identity(&settings);
                let provider = registry::open(settings)?;
                providers.push(provider.clone());
                let has_rivals = !config.single_replica;
                Connection { broker, has_rivals, ..Connection::new(name, provider) }
            }
        };
        connection.transacted = wanted.transaction == Some(Text(Transaction::Local));
        if connection.transacted && !connection.provider.capabilities().transactions {
            let provider = connection.provider.name();
            let message = format!("{provider} has no transactions; use duplicate detection");
            return Err(Reason::Unsupported.because(message).at("transaction"));
        }
        Ok(connection)
    };
    let mut connections = vec![local(DEFAULT_CONNECTION)];
    for (Text(name), wanted) in &config.connections {
        let place = format!("connections.{}", name.0);
        connections.push(connect(&name.0, wanted).map_err(|error| error.at(place))?);
    }
    Ok(Opened { connections: Connections::new(connections), providers, stores: vec![bodies] })
}
