//! A trigger's definition, checked and compiled.

use std::{sync::Arc, time::Duration};

use prost::Message as _;

use super::{
    dead_letters::replay_queue,
    history::{Detection, digest, optional_service},
    join::Join,
    retry::Retry,
    service::Services,
    target::Target,
};
use crate::{
    connection::{Connection, Connections},
    error::{Error, Reason, Result},
    filter::{Fields, Filter, Subject},
    message::{
        Destination, MAX_BATCH, Message, check_name,
        dead_letter::{Origin, queue_of_trigger},
        time,
    },
    proto::{self, AckMode},
    provider::SubscriptionSpec,
    receiver::{DEFAULT_LEASE, Tuning, ack_mode, subscription_spec},
};

const MAX_SOURCES: usize = 32;
const MAX_RULES: usize = 64;
const MAX_PATTERN_BYTES: usize = 64 << 20;
const MAX_CONCURRENCY: u32 = 10_000;
const DEFAULT_SEND_BATCH: usize = 1000;
const MAX_DEFINITION_BYTES: usize = 256 << 10;
const DEFAULT_MONITOR_INTERVAL: Duration = Duration::from_secs(60);

pub struct Plan {
    pub name: Arc<str>,
    pub connection: Arc<Connection>,
    pub sources: Vec<Source>,
    rules: Vec<Rule>,
    body_fields: Fields,
    pub ack_mode: AckMode,
    pub tuning: Tuning,
    pub concurrency: usize,
    pub batch_size: usize,
    /// The most messages in one send to a target; 0 if no rule has one.
    pub send_batch: usize,
    pub batch_wait: Option<Duration>,
    pub retry: Retry,
    pub join: Option<Join>,
    pub detection: Option<Detection>,
    pub execute_user: String,
    pub suspend_on_error: bool,
    pub monitor: Option<Arc<str>>,
    pub monitor_interval: Duration,
    pub handler_timeout: Duration,
    pub dead_letter_unmatched: bool,
}

pub struct Source {
    pub subscription: SubscriptionSpec,
    pub origin: Arc<Origin>,
}

struct Rule {
    /// With a target, its label.
    service: Arc<str>,
    filter: Option<Filter>,
    target: Option<Arc<Target>>,
}

impl Plan {
    pub fn new(trigger: &proto::Trigger, connections: &Connections) -> Result<Self> {
        check_name(&trigger.name).map_err(|error| error.at("name"))?;
        optional_service("package", &trigger.package)?;
        if trigger.encoded_len() > MAX_DEFINITION_BYTES {
            let message =
                format!("the definition is over {MAX_DEFINITION_BYTES} bytes; shorten it");
            return Err(Reason::LimitExceeded.because(message));
        }
        let connection = connections.get(&trigger.connection)?.clone();
        let sources = sources(trigger, &connection)?;
        let labels = sources.iter().map(|source| source.origin.source.clone()).collect();
        let ack_mode = ack_mode(trigger.ack_mode)?;
        let detection = trigger.duplicate_detection.clone().unwrap_or_default();
        let monitor_interval = trigger.resource_monitor_interval;
        let mut pattern_bytes = 0;
        let rule = |rule: &_| {
            let rule = Rule::new(rule, &connection, connections)?;
            pattern_bytes += rule.filter.as_ref().map_or(0, |filter| filter.pattern_bytes);
            if pattern_bytes > MAX_PATTERN_BYTES {
                let message = format!(
                    "the trigger's regular expressions take over {MAX_PATTERN_BYTES} bytes when \
                     compiled; simplify them, or use ASCII classes"
                );
                return Err(Reason::LimitExceeded.because(message).at("filter"));
            }
            Ok(rule)
        };
        let rules = each("rules", &trigger.rules, MAX_RULES, rule)?;
        let plan = Self {
            name: trigger.name.as_str().into(),
            send_batch: match trigger.batch_size {
                _ if rules.iter().all(|rule| rule.target.is_none()) => 0,
                0 => DEFAULT_SEND_BATCH,
                size => size as usize,
            },
            body_fields: Filter::fields_of(rules.iter().flat_map(|rule| &rule.filter)),
            rules,
            ack_mode,
            tuning: Tuning::new(trigger.prefetch, trigger.max_deliveries)?,
            concurrency: up_to("max_concurrency", trigger.max_concurrency, MAX_CONCURRENCY)?,
            batch_size: up_to("batch_size", trigger.batch_size, MAX_BATCH as u32)?,
            batch_wait: time::duration("batch_wait", trigger.batch_wait)?,
            retry: Retry::new(trigger.retry.unwrap_or_default(), connection.transacted)
                .map_err(|error| error.at("retry"))?,
            join: Join::new(&trigger.join.clone().unwrap_or_default(), labels)
                .map_err(|error| error.at("join"))?,
            detection: Detection::new(&detection, ack_mode)
                .map_err(|error| error.at("duplicate_detection"))?,
            execute_user: check_user(&trigger.execute_user)?,
            suspend_on_error: trigger.suspend_on_error,
            monitor: optional_service(
                "resource_monitor_service",
                &trigger.resource_monitor_service,
            )?,
            monitor_interval: time::duration("resource_monitor_interval", monitor_interval)?
                .unwrap_or(DEFAULT_MONITOR_INTERVAL),
            handler_timeout: time::duration("handler_timeout", trigger.handler_timeout)?
                .unwrap_or(DEFAULT_LEASE),
            dead_letter_unmatched: trigger.dead_letter_unmatched,
            sources,
            connection,
        };
        plan.check_combinations()?;
        each("rules", &plan.rules, MAX_RULES, |rule| {
            rule.target.iter().try_for_each(|target| target.check(&plan))
        })?;
        Ok(plan)
    }

    fn check_combinations(&self) -> Result<()> {
        let (batches, transacted) = (self.batch_size > 1, self.connection.transacted);
        let refusal = if batches && self.join.is_some() {
            ("batch_size", "batches cannot go with an AND or XOR join; set this to 1")
        } else if batches && transacted {
            ("batch_size", "batches cannot go with a transacted connection; set this to 1")
        } else if !batches && self.batch_wait.is_some() {
            ("batch_wait", "there are no batches to wait for; raise batch_size or clear this")
        } else if transacted && self.ack_mode != AckMode::Client {
            ("ack_mode", "a transaction acknowledges when it commits; set this to CLIENT")
        } else {
            return Ok(());
        };
        Err(Error::invalid(refusal.0, refusal.1))
    }

    /// Refuses what would go wrong in silence if another replica took some of the messages.
    pub fn check_rivals(&self) -> Result<()> {
        let (field, loss) = match (&self.join, &self.detection) {
            _ if !self.connection.has_rivals => return Ok(()),
            (Some(_), _) => ("join", "split its joins"),
            (_, Some(detection)) if detection.ttl.is_some() => {
                ("duplicate_detection", "miss duplicates")
            }
            _ => return Ok(()),
        };
        let message = format!(
            "this server keeps its state to itself, so a second one on the broker would {loss}; \
             share it through state.url in the configuration, or set single_replica: true there"
        );
        Err(Reason::Unsupported.because(message).at(field))
    }

    /// Checks that the execute user may run every service.
    pub fn check_access(&self, services: &Services) -> Result<()> {
        let resolver = self.detection.as_ref().and_then(|detection| detection.resolver.as_ref());
        let mut all = self.services().chain(resolver).chain(&self.monitor);
        all.try_for_each(|service| services.check_user(service, &self.execute_user))
    }

    /// The services of the routing rules.
    pub fn services(&self) -> impl Iterator<Item = &Arc<str>> {
        self.rules.iter().filter(|rule| rule.target.is_none()).map(|rule| &rule.service)
    }

    /// The target that [`route`](Self::route) means, if it does not mean a service.
    pub fn target(&self, label: &str) -> Option<&Arc<Target>> {
        self.rules.iter().flat_map(|rule| &rule.target).find(|target| *target.label == *label)
    }

    pub fn has_targets(&self) -> bool {
        self.send_batch > 0
    }

    /// Whether it has joins or a history.
    pub fn keeps_state(&self) -> bool {
        self.join.is_some() || self.detection.as_ref().is_some_and(|d| d.ttl.is_some())
    }

    pub fn is_serial(&self) -> bool {
        self.concurrency == 1
    }

    /// The service of the first rule that holds for one of `messages`, or why a filter failed.
    pub fn route<'a>(
        &self,
        messages: impl Iterator<Item = (&'a Message, &'a Destination)>,
    ) -> Result<Option<&Arc<str>>, String> {
        if let Some(Rule { service, filter: None, .. }) = self.rules.first() {
            return Ok(Some(service));
        }
        let subjects: Vec<_> = messages
            .map(|(message, from)| Subject::new(message, from, &self.body_fields))
            .collect();
        for (index, Rule { service, filter, .. }) in self.rules.iter().enumerate() {
            let Some(filter) = filter else { return Ok(Some(service)) };
            // One part that the filter holds for is enough, whatever it makes of the others.
            let mut failure = None;
            for subject in &subjects {
                match filter.holds(subject) {
                    Ok(true) => return Ok(Some(service)),
                    Ok(false) => {}
                    Err(cause) => failure = Some(cause),
                }
            }
            if let Some(cause) = failure {
                return Err(format!("the filter of rules[{index}] failed: {cause}"));
            }
        }
        Ok(None)
    }
}

impl Rule {
    fn new(rule: &proto::RoutingRule, own: &Arc<Connection>, all: &Connections) -> Result<Self> {
        let target = Target::of(rule, own, all)?.map(Arc::new);
        let service = match &target {
            Some(target) => target.label.clone(),
            None => {
                check_name(&rule.service).map_err(|error| error.at("service"))?;
                rule.service.as_str().into()
            }
        };
        let filter = Filter::compile(&rule.filter).map_err(|error| error.at("filter"))?;
        Ok(Self { service, filter, target })
    }
}

fn sources(trigger: &proto::Trigger, connection: &Connection) -> Result<Vec<Source>> {
    let mut earlier: Vec<SubscriptionSpec> = Vec::new();
    each("sources", &trigger.sources, MAX_SOURCES, |source| {
        let proto::Source { destination, selector, durable_subscription, non_durable } = source;
        let mut spec = subscription_spec(connection, destination, selector, durable_subscription)?;
        if [queue_of_trigger(&trigger.name), replay_queue(&trigger.name)]
            .contains(&spec.destination)
        {
            let message = "this queue is the trigger's own; replay its dead letters instead";
            return Err(Error::invalid("destination", message));
        }
        let siblings: Vec<_> =
            earlier.iter().filter(|e| e.destination == spec.destination).collect();
        if *non_durable && (spec.durable.is_some() || !spec.destination.is_topic()) {
            let message = "this is only for a topic with no durable_subscription; clear it";
            return Err(Error::invalid("non_durable", message));
        }
        if spec.destination.is_topic() && !non_durable {
            spec.durable.get_or_insert_with(|| match siblings.len() {
                0 => format!("trigger.{}", trigger.name),
                n => format!("trigger{}.{}", n + 1, trigger.name),
            });
        }
        let same_backlog =
            |other: &SubscriptionSpec| spec.durable.is_some() && other.durable == spec.durable;
        if siblings.iter().any(|other| other.selector == spec.selector || same_backlog(other)) {
            let message = "an earlier source takes the same messages; remove one, or give them \
                           different selectors and subscriptions";
            return Err(Error::invalid("destination", message));
        }
        let mut origin = Origin::new(spec.destination.clone());
        if let Some(selector) = &spec.selector {
            origin.source = format!("{} {}", origin.source, &digest([selector.text()])[..16]);
        }
        earlier.push(spec.clone());
        Ok(Source { subscription: spec, origin: Arc::new(origin) })
    })
}

/// Converts 1 to `limit` items of a repeated field.
fn each<A, B>(
    field: &str,
    items: &[A],
    limit: usize,
    mut convert: impl FnMut(&A) -> Result<B>,
) -> Result<Vec<B>> {
    if !(1..=limit).contains(&items.len()) {
        return Err(Error::invalid(field, format!("give 1 to {limit} {field}")));
    }
    let convert =
        |(index, item)| convert(item).map_err(|error| error.at(format!("{field}[{index}]")));
    items.iter().enumerate().map(convert).collect()
}

/// A count that is 1 when unset.
fn up_to(field: &str, value: u32, limit: u32) -> Result<usize> {
    if value > limit {
        return Err(Error::invalid(field, format!("give at most {limit}")));
    }
    Ok(value.max(1) as usize)
}

fn check_user(user: &str) -> Result<String> {
    if user.len() > 128 || user.contains(char::is_control) {
        return Err(Error::invalid(
            "execute_user",
            "give up to 128 bytes with no control characters",
        ));
    }
    Ok(user.to_owned())
}
