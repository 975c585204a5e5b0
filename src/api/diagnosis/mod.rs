//! Finding out why messages wait: this gathers the facts, and [`findings`] judges them.

mod findings;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tokio::time::timeout;

use self::findings::{Depths, Taker};
use super::Api;
use crate::{
    access::{Caller, Right, Thing},
    connection::{Connection, DEFAULT_CONNECTION},
    error::{Reason, Result},
    message::{Destination, dead_letter},
    proto::{DiagnoseResponse, Finding},
    provider::Backlog,
};

const MAX_FINDINGS: usize = 1000;
/// How many of a broker's destinations, and of a trigger's joins, are looked at.
const MAX_DESTINATIONS: usize = 10_000;
const MAX_JOINS: usize = 1000;
/// A broker or store that hangs must not hide what else is wrong.
const PATIENCE: Duration = Duration::from_secs(10);

impl Api {
    /// With `only`, what bears on that destination. Cancel-safe.
    pub(super) async fn find_trouble(
        &self,
        caller: &Caller,
        only: Option<&Destination>,
    ) -> DiagnoseResponse {
        let takers = self.takers();
        let mut brokers = BTreeMap::new();
        // One that only forwards counts as on the embedded broker, but cannot look into it.
        let mut connections: Vec<_> = self.context.connections.iter().collect();
        connections
            .sort_by_key(|c| (c.provider.capabilities().send_only, c.name != DEFAULT_CONNECTION));
        for connection in connections {
            brokers.entry(&connection.broker).or_insert(connection);
        }
        let brokers: Vec<_> = brokers.into_values().collect();
        let surveys: Vec<_> = brokers.iter().map(|c| in_time(survey(c, &takers))).collect();
        let surveys = join_all(surveys).await;
        let names = brokers.iter().map(|connection| connection.broker.as_str());
        let surveys: BTreeMap<_, _> = names.zip(surveys).collect();

        let reads = |thing: Thing| caller.may(Right::Read, thing);
        let mut found = Vec::new();
        for connection in self.context.connections.iter() {
            let trouble = connection.provider.health().err();
            let trouble = trouble.as_ref().or(surveys[&*connection.broker].as_ref().err());
            let trouble = trouble.filter(|_| reads(Thing::PartOf(&connection.name)));
            found.extend(trouble.map(|cause| findings::of_connection(&connection.name, cause)));
        }
        let (unknown, mut joining) = (Depths::new(), Vec::new());
        let depths = |of: &Connection| surveys[&*of.broker].as_ref().unwrap_or(&unknown);
        for taker in takers.iter().filter(|taker| taker.concerns(only)) {
            let connection = &taker.connection;
            if reads(taker.thing()) {
                found.extend(findings::of_taker(taker, depths(connection)));
                joining.extend(taker.joins.then_some(taker));
            }
        }
        found.extend(self.open_joins(joining).await);
        for connection in brokers {
            let on_broker = |taker: &&Taker| taker.connection.broker == connection.broker;
            let own: Vec<_> = takers.iter().filter(on_broker).collect();
            let is_shown = |destination: &Destination| {
                let is_asked = |only: &Destination| {
                    [only, &dead_letter::queue_of_destination(only)].contains(&destination)
                };
                only.is_none_or(is_asked)
                    && reads(Thing::Destination(&connection.name, destination))
            };
            found.extend(findings::of_broker(connection, depths(connection), &own, is_shown));
        }
        for agent in self.agents.iter().filter(|agent| reads(Thing::Connection(&agent.name))) {
            found.extend(match in_time(agent.describe()).await {
                Ok(agent) => findings::of_agent(&agent),
                Err(cause) => Some(findings::of_connection(&agent.name, &cause)),
            });
        }
        if only.is_none() && reads(Thing::Server) {
            found.extend(findings::of_configuration(&self.configuration.status()));
        }
        found.sort_by_key(|finding| finding.severity);
        let omitted = found.len().saturating_sub(MAX_FINDINGS) as u32;
        found.truncate(MAX_FINDINGS);
        DiagnoseResponse { findings: found, omitted }
    }

    fn takers(&self) -> Vec<Taker> {
        let triggers = self.triggers.census(usize::MAX).0.into_iter().map(|trigger| Taker {
            dead_letters: dead_letter::queue_of_trigger(&trigger.name),
            name: trigger.name,
            named: true,
            connection: trigger.connection,
            sources: trigger.sources,
            receivers: trigger.status.receivers.clone(),
            trigger: Some(trigger.status),
            joins: trigger.joins,
            drops_unmatched: trigger.drops_unmatched,
        });
        let consumers = self.consumers.census().0.into_iter().map(|(consumer, status)| {
            let options = consumer.options();
            Taker {
                name: consumer.name.clone(),
                named: consumer.named,
                connection: options.connection.clone(),
                sources: vec![options.subscription.clone()],
                dead_letters: options.dead_letter_queue.clone(),
                receivers: vec![status],
                trigger: None,
                joins: false,
                drops_unmatched: false,
            }
        });
        let is_for_reply = |taker: &Taker| taker.sources.iter().any(|s| s.destination.is_reply());
        triggers.chain(consumers.filter(|consumer| !is_for_reply(consumer))).collect()
    }

    async fn open_joins(&self, triggers: Vec<&Taker>) -> Vec<Finding> {
        let mut found = Vec::new();
        for trigger in triggers {
            // A store that is away shows in the trigger's own cause.
            let joins = in_time(self.triggers.open_joins(&trigger.name, "", MAX_JOINS)).await;
            let Ok(joins) = joins else { break };
            found.extend(findings::of_joins(trigger, &joins, joins.len() == MAX_JOINS));
        }
        found
    }
}

async fn in_time<T>(answer: impl Future<Output = Result<T>>) -> Result<T> {
    let late = format!("it did not answer within {}", humantime::format_duration(PATIENCE));
    timeout(PATIENCE, answer).await.unwrap_or_else(|_| Err(Reason::BrokerUnavailable.because(late)))
}

/// The depths of what the broker lists, and of what `takers` use there.
async fn survey(connection: &Arc<Connection>, takers: &[Taker]) -> Result<Depths> {
    let (provider, mut depths) = (&connection.provider, Depths::new());
    let can = provider.capabilities();
    if can.send_only || provider.health().is_err() {
        return Ok(depths);
    }
    if can.listing && !can.receive_only {
        let listed = provider.destinations("", MAX_DESTINATIONS).await?;
        let is_all = listed.len() < MAX_DESTINATIONS;
        for depth in listed {
            let durable = depth.durable.into_iter().map(|(name, count)| (Some(name), count));
            let whole = (!depth.destination.is_topic()).then_some((None, depth.messages));
            let backlogs = durable.chain(whole);
            depths.extend(backlogs.map(|(name, n)| ((depth.destination.clone(), name), n)));
        }
        if is_all && !can.shared {
            return Ok(depths);
        }
    }
    let mut used = BTreeSet::new();
    for taker in takers.iter().filter(|taker| taker.connection.broker == connection.broker) {
        used.extend(taker.sources.iter().filter_map(findings::place_of));
        used.insert((taker.dead_letters.clone(), None));
    }
    used.retain(|place| !depths.contains_key(place));
    for (destination, durable) in used {
        let backlog = Backlog { destination, durable, selector: None };
        // One queue that may not be looked at must not hide the others.
        let depth = match provider.backlog_depth(&backlog).await {
            Err(error) if error.reason().is_transient() => return Err(error),
            depth => depth.ok().flatten(),
        };
        depths.extend(depth.map(|depth| ((backlog.destination, backlog.durable), depth)));
    }
    Ok(depths)
}
