//! The settings of a PostgreSQL outbox.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use url::Url;

use super::{config::Text, connection_config::ConnectionConfig};
use crate::{
    error::{Error, Reason, Result},
    postgres::{Database, Query},
    provider::{
        Provider,
        source::{
            self, Site,
            outbox::{Outbox, Table},
        },
    },
};

const DEFAULT_TABLE: &str = "outbox";
const DEFAULT_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// A table's claims go on beside the writes to the rows that it holds.
const CONNECTIONS_A_TABLE: usize = 2;
/// A plan made while the table was empty must still suit a backlog, and a stricter isolation would
/// fail the claims of replicas that meet.
const OPTIONS: &str =
    r"-c enable_seqscan=off -c jit=off -c default_transaction_isolation=read\ committed";

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OutboxConfig {
    /// The destinations: `table` or `schema.table`, in their exact case. No other can be read.
    /// Default: `[outbox]`.
    tables: Option<Vec<Text<String>>>,
    /// How soon an empty table is looked at again; `10ms` to `1h`. Default: `200ms`.
    poll_interval: Option<Text<humantime::Duration>>,
}

pub fn open(url: &Url, wanted: &ConnectionConfig, site: Site) -> Result<Arc<dyn Provider>> {
    let OutboxConfig { tables, poll_interval } = wanted.outbox.clone().unwrap_or_default();
    let tables = tables.unwrap_or_else(|| vec![Text(DEFAULT_TABLE.to_owned())]);
    let tables: Result<Vec<Table>, _> = tables.iter().map(|name| name.0.parse()).collect();
    let tables = tables.map_err(|fault| Error::invalid("outbox.tables", fault))?;
    if tables.is_empty() {
        return Err(Error::invalid("outbox.tables", "give at least one table"));
    }
    let poll_interval = poll_interval.map_or(DEFAULT_POLL_INTERVAL, |interval| *interval.0);
    if !(Duration::from_millis(10)..=Duration::from_secs(3600)).contains(&poll_interval) {
        return Err(Error::invalid("outbox.poll_interval", "give 10ms to 1h"));
    }
    let settings = wanted.to(url)?;
    let (Query { sslmode }, connections) =
        (settings.options()?, CONNECTIONS_A_TABLE * tables.len());
    let database = Database::with_options(
        &settings,
        sslmode,
        connections,
        Reason::BrokerUnavailable,
        OPTIONS,
    )?;
    let (lease, in_use) = (settings.lease, Default::default());
    let outbox = Outbox { database, tables, lease, poll_interval, site: site.clone(), in_use };
    Ok(source::provider(outbox, site))
}
