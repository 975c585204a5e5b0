//! History and joins in PostgreSQL against the local state, for one server on NATS.

use anyhow::{Context, Result};
use triggerd::proto::Trigger;

use super::Row;
use crate::{
    Options,
    peers::{Broker, Kind},
    report::{Check, Figures, Target},
    server::{
        Server,
        queue::Headers,
        trigger::{JOIN_KEY, UUID, and_join, with_history},
    },
};

pub const ROW: Row = Row {
    number: 13,
    title: "State in PostgreSQL",
    repeat: |options, figures| Box::pin(repeat(options, figures)),
    checks,
};

/// For each source.
const MESSAGES: u64 = 50_000;
type Case = (&'static str, fn(u32) -> Trigger, Headers);
const CASES: [Case; 2] = [("History", with_history, UUID), ("AND join", and_join, JOIN_KEY)];

fn figure(case: &str, shared: bool) -> String {
    format!("{case}, {}", if shared { "PostgreSQL" } else { "local" })
}

async fn repeat(options: &Options, figures: &mut Figures) -> Result<()> {
    for (name, trigger, headers) in CASES {
        for shared in [false, true] {
            let Some(broker) = Broker::start(Kind::Nats, options, figures).await? else { continue };
            let database = match shared {
                true => Broker::start(Kind::Postgres, options, figures).await?,
                false => None,
            };
            let state = match &database {
                Some(database) => format!("state: {{url: '{}'}}", database.url),
                None if shared => continue,
                None => "single_replica: true".into(),
            };
            let config = format!("{state}\nconnections: {{default: {{url: '{}'}}}}", broker.url);
            let server = Server::with_config(options, &config).await?;
            let (trigger, figure) = (trigger(options.window), figure(name, shared));
            server.create_trigger(&trigger, true).await?;
            let sample =
                server.measure_trigger(&trigger, 0..options.scaled(MESSAGES), headers).await;
            figures.record(&figure, sample.with_context(|| figure.clone())?);
        }
    }
    Ok(())
}

fn checks() -> Vec<Check> {
    let check = |name| Check::ratio(&figure(name, true), &figure(name, false), Target::None);
    CASES.map(|(name, ..)| check(name)).into()
}
