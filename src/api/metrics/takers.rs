//! The metrics of triggers and consumers, and of their receivers.

use std::sync::Arc;

use super::{report_omitted, steady::Steady};
use crate::{
    api::Api,
    connection::Connection,
    message::{Destination, dead_letter},
    proto::{ReceiverStatus, TriggerState, TriggerStatus},
    provider::Backlog,
    receiver::Lender,
    telemetry::{
        meters::{self, MAX_NAMED},
        sheet::Sheet,
    },
};

/// Stands for all consumers without a name, those of requests too.
const UNNAMED: &str = "(unnamed)";

/// What is worth asking the brokers and the state about.
#[derive(Default)]
pub struct Interests {
    pub backlogs: Vec<Interest>,
    /// The triggers that join: this server's own, and those that replicas share.
    pub joins: Vec<String>,
    pub shared_joins: Vec<String>,
}

pub struct Interest {
    pub connection: Arc<Connection>,
    pub backlog: Backlog,
    /// It is a dead-letter queue that this server has not used, so it may well not exist.
    pub doubtful: bool,
}

impl Interests {
    fn add<'a>(
        &mut self,
        connection: &Arc<Connection>,
        sources: impl IntoIterator<Item = &'a Backlog>,
        (dead_letters, used): (Destination, bool),
    ) {
        let kept = |source: &&Backlog| !source.destination.is_topic() || source.durable.is_some();
        let sources = sources.into_iter().filter(kept);
        let sources = sources.map(|source| (Backlog { selector: None, ..source.clone() }, false));
        let dead = Backlog { destination: dead_letters, durable: None, selector: None };
        self.backlogs.extend(sources.chain([(dead, !used)]).map(|(backlog, doubtful)| Interest {
            connection: connection.clone(),
            backlog,
            doubtful,
        }));
    }
}

pub fn report(sheet: &mut Sheet, api: &Api, steady: &mut Steady) -> Interests {
    let mut interests = Interests::default();
    let (triggers, total) = api.triggers.census(MAX_NAMED);
    report_omitted(sheet, "triggers", total - triggers.len());
    for trigger in triggers {
        report_trigger(sheet, steady, &trigger.name, trigger.lender, &trigger.status);
        let used = trigger.status.counters.is_some_and(|counters| counters.dead_lettered > 0);
        let dead_letters = (dead_letter::queue_of_trigger(&trigger.name), used);
        interests.add(&trigger.connection, &trigger.sources, dead_letters);
        let joins = if trigger.shared { &mut interests.shared_joins } else { &mut interests.joins };
        joins.extend(trigger.joins.then_some(trigger.name));
    }

    let (consumers, mut unnamed) = api.consumers.census();
    let mut named = 0;
    for (consumer, status) in consumers {
        named += usize::from(consumer.named);
        let name = match consumer.named {
            true if named > MAX_NAMED => continue,
            true => {
                report_consumer(sheet, steady, &consumer.name, Some(consumer.lender), &status);
                &consumer.name
            }
            false => {
                unnamed.add_counters(&status);
                UNNAMED
            }
        };
        report_receiver(sheet, "consumer", name, &status);
        let options = consumer.options();
        if !options.subscription.destination.is_reply() {
            let dead_letters = (options.dead_letter_queue.clone(), status.dead_lettered > 0);
            interests.add(&options.connection, [&options.subscription], dead_letters);
        }
    }
    report_consumer(sheet, steady, UNNAMED, None, &unnamed);
    report_omitted(sheet, "consumers", named.saturating_sub(MAX_NAMED));
    steady.turn();
    interests
}

fn report_trigger(
    sheet: &mut Sheet,
    steady: &mut Steady,
    name: &str,
    lender: Lender,
    status: &TriggerStatus,
) {
    let (trigger, c) = (("trigger", name), status.counters.unwrap_or_default());
    let outcomes = [
        ("succeeded", c.succeeded),
        ("dead_lettered", c.dead_lettered),
        ("unmatched", c.unmatched),
        ("duplicate", c.duplicates),
        ("join_dropped", c.join_dropped),
        ("join_stored", c.join_stored),
    ];
    let shown = steady.of(("outcomes", name), Some(lender), outcomes.map(|(_, count)| count));
    for ((outcome, _), count) in outcomes.into_iter().zip(shown) {
        let help = "Messages that a trigger has finished with.";
        sheet.counter("triggerd_trigger_messages", help, &[trigger, ("outcome", outcome)], count);
    }
    let counted =
        [c.received, c.invocations, c.transient_errors, c.fatal_errors, c.unknown_results];
    let [received, invocations, errors @ ..] = steady.of(trigger, Some(lender), counted);
    let help = "Messages that a trigger has taken from its sources.";
    sheet.counter("triggerd_trigger_received_messages", help, &[trigger], received);
    sheet.counter("triggerd_trigger_invocations", "Calls to services.", &[trigger], invocations);
    for (kind, count) in ["transient", "fatal", "unknown"].into_iter().zip(errors) {
        let help = "Attempts at a message that did not succeed.";
        sheet.counter("triggerd_trigger_errors", help, &[trigger, ("kind", kind)], count);
    }
    meters::report_handler(sheet, name);

    for (label, state) in [
        ("enabled", TriggerState::Enabled),
        ("suspended", TriggerState::Suspended),
        ("disabled", TriggerState::Disabled),
    ] {
        let (help, holds) = ("1 for the state that a trigger is in.", status.state() == state);
        sheet.gauge("triggerd_trigger_state", help, &[trigger, ("state", label)], holds.into());
    }
    for (metric, help, value) in [
        ("triggerd_trigger_running_invocations", "Invocations running now.", status.running),
        ("triggerd_trigger_concurrency", "How many may run.", status.throttled_concurrency),
        (
            "triggerd_trigger_pending_messages",
            "Messages that wait for their turn, a service or a retry.",
            status.pending,
        ),
    ] {
        sheet.gauge(metric, help, &[trigger], value.into());
    }
    status.receivers.iter().for_each(|receiver| report_receiver(sheet, "trigger", name, receiver));
}

fn report_consumer(
    sheet: &mut Sheet,
    steady: &mut Steady,
    name: &str,
    lender: Option<Lender>,
    status: &ReceiverStatus,
) {
    let consumer = ("consumer", name);
    let counted = [status.delivered, status.acknowledged, status.dead_lettered];
    let [delivered, acknowledged, dead] = steady.of(consumer, lender, counted);
    let help = "Messages handed to a consumer's clients.";
    sheet.counter("triggerd_consumer_delivered_messages", help, &[consumer], delivered);
    // The status counts a dead letter as acknowledged too.
    let [by_clients] =
        steady.of(("acknowledged", name), None, [(acknowledged - dead).max(0.) as u64]);
    for (outcome, count) in [("acknowledged", by_clients), ("dead_lettered", dead)] {
        let help = "Messages that a consumer has finished with.";
        sheet.counter("triggerd_consumer_messages", help, &[consumer, ("outcome", outcome)], count);
    }
}

/// A taker's receivers are added up.
fn report_receiver(sheet: &mut Sheet, taker: &str, name: &str, status: &ReceiverStatus) {
    let labels = [("taker", taker), ("name", name)];
    for (metric, help, value) in [
        ("triggerd_receiver_waiting_messages", "Prefetched and not handed out.", status.waiting),
        ("triggerd_receiver_in_flight_messages", "Handed out and not settled.", status.in_flight),
        ("triggerd_receiver_prefetch_messages", "The prefetch count.", status.prefetch_count),
    ] {
        sheet.gauge(metric, help, &labels, value.into());
    }
    let state = status.state().as_str_name().trim_start_matches("RECEIVER_STATE_").to_lowercase();
    let help = "How many of a taker's receivers are in a state.";
    sheet.gauge("triggerd_receivers", help, &[labels[0], labels[1], ("state", &state)], 1.0);
}
