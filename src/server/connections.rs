//! Opening the configured connections, with their brokers and body stores.

use std::sync::Arc;

use super::{
    config::{Config, Text},
    connection_config::{BrokerUrl, ConnectionConfig, Transaction},
    connection_store::Store,
    data_dir::DataDir,
    replicas::Joins,
};
use crate::{
    body::{Bodies, BodyHolder, Directory, Sharing},
    budget::Budget,
    connection::{Connection, DEFAULT_CONNECTION, holder_of},
    error::{Error, Reason, Result},
    provider::{Provider, embedded::Embedded, registry, remote::Settings, source::Site},
};

const SPARE_CONNECTION: &str = "embedded";

pub struct Opened {
    pub connections: Vec<Connection>,
    /// One of them that leads to the embedded broker.
    pub local: Arc<Connection>,
    /// Each once, as are the stores.
    pub providers: Vec<Arc<dyn Provider>>,
    pub stores: Vec<Arc<Bodies>>,
}

/// Blocks while the embedded broker recovers. It does not wait for any other.
pub fn open(config: &Config, dir: &DataDir, joins: Joins, budget: &Budget) -> Result<Opened> {
    let embedded: Arc<dyn Provider> = Arc::new(Embedded::open(&dir.broker())?);
    let directory = Arc::new(Directory::open(&dir.bodies())?);
    let holders = vec![holder_of(embedded.clone()), joins.0.clone()];
    let joins: Arc<dyn BodyHolder> = Arc::new(joins);
    let bodies = Bodies::new(directory.clone(), holders, budget.clone());
    let mut shared: Vec<(Store, Arc<Bodies>)> = Vec::new();
    // The name tells apart two ways to one store or broker, which cannot see each other's holds.
    let owner = |name: &str| format!("{} {name}", directory.id());
    let mut share = |name: &str, store: Store| {
        if let Some((_, bodies)) = shared.iter().find(|(known, _)| *known == store) {
            return Ok(bodies.clone());
        }
        let sharing = Sharing { server: owner(name), grace: store.grace };
        let bodies = Bodies::shared(store.open()?, sharing, vec![joins.clone()], budget.clone());
        shared.push((store, bodies.clone()));
        Result::<_>::Ok(bodies)
    };
    let local = |name: &str| Connection {
        bodies: Some(bodies.clone()),
        ..Connection::new(name, embedded.clone())
    };
    let mut providers = vec![embedded.clone()];
    let mut connect = |name: &str, wanted: &ConnectionConfig| {
        let mut connection = match (wanted.settings()?, &wanted.url.0) {
            (_, BrokerUrl::Source(kind, url)) => {
                let (dir, bodies) = (dir.source(name), bodies.clone());
                let site = Site { name: name.to_owned(), dir, local: embedded.clone(), bodies };
                let provider = (kind.open)(url, wanted, site)?;
                providers.push(provider.clone());
                let has_rivals = provider.capabilities().shared && !config.single_replica;
                Connection { provider, broker: format!("source {name}"), has_rivals, ..local(name) }
            }
            (None, _) => local(name),
            (Some(settings), _) => {
                let broker = registry::identity(&settings);
                let bodies = Store::of(wanted.body_store.as_ref(), &settings)
                    .and_then(|store| store.map(|store| share(name, store)).transpose())
                    .map_err(|error| error.at("body_store"))?;
                let body_retention = wanted.body_retention.as_ref().map(|length| *length.0);
                if body_retention.is_some_and(|length| length.is_zero() || bodies.is_none()) {
                    let message = "give a time above zero, and a body_store for it to apply to";
                    return Err(Error::invalid("body_retention", message));
                }
                let settings = Settings { owner: Some(owner(name)), ..settings };
                let plain = Connection::new(name, registry::open(settings)?);
                let has_rivals = !config.single_replica;
                let remote =
                    Connection { broker, has_rivals, bodies, body_retention, ..plain }.escorted();
                providers.push(remote.provider.clone());
                remote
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
    let (mut connections, mut local_name) = (Vec::new(), None);
    for (Text(name), wanted) in &config.connections {
        let place = format!("connections.{}", name.0);
        connections.push(connect(&name.0, wanted).map_err(|error| error.at(place))?);
        if matches!(wanted.url.0, BrokerUrl::Embedded) {
            local_name.get_or_insert(name.0.as_str());
        }
    }
    let is_free = |name: &&str| connections.iter().all(|connection| connection.name != *name);
    // Agents keep their error queues in the embedded broker, which must then have a name.
    let forwards = config.connections.values().any(|wanted| wanted.forward().is_some());
    let spare = (forwards && local_name.is_none()).then_some(SPARE_CONNECTION);
    let added = [Some(DEFAULT_CONNECTION), spare].into_iter().flatten().find(is_free);
    connections.extend(added.map(local));
    let local = Arc::new(local(added.or(local_name).unwrap_or_default()));
    let stores = shared.into_iter().map(|(_, bodies)| bodies).chain([bodies]).collect();
    Ok(Opened { connections, local, providers, stores })
}
