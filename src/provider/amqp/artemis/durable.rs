//! Durable subscriptions as queues on a topic's address.
//!
//! A queue's filter is fixed. A link that names another makes Artemis delete the queue with its
//! backlog, and a filter that is updated by management is forgotten at the next restart. So a new
//! selector gets a new generation of the queue, and the backlog moves there.

use serde_json::{Value as Json, json};

use super::{Artemis, MULTICAST, Queue};
use crate::{
    error::{Reason, Result, quote},
    provider::{
        amqp::address::{Address, plain_name},
        remote::unavailable,
    },
};

impl Artemis {
    /// A subscription's queues, the newest last.
    pub(super) async fn generations(&self, topic: &Address, durable: &str) -> Result<Vec<Queue>> {
        let mut queues = self.queues_of(&topic.text).await?;
        queues.retain(Queue::is_subscription);
        let name = plain_name(durable);
        let is_own = |queue: &mut Queue| queue.own_name().is_some_and(|(own, _)| own == name);
        let mut own: Vec<_> = queues.extract_if(.., is_own).collect();
        own.sort_by_key(Queue::generation);
        // A JMS client's shared subscription has no suffix, and escapes its dots.
        queues.retain(|queue| queue.name == durable || queue.name == durable.replace('.', "\\."));
        queues.truncate(1);
        Ok(if own.is_empty() { queues } else { own })
    }

    /// Gives the subscription this filter, and returns its queue's name.
    pub async fn subscribe(&self, topic: &Address, durable: &str, filter: &str) -> Result<String> {
        // Listing again shows what another server may have done at the same time.
        for _ in 0..3 {
            let mut older = self.generations(topic, durable).await?;
            let suffix = match older.pop().map(|newest| (newest.generation(), newest)) {
                None => String::new(),
                Some((None, foreign)) => return foreign.as_it_is(filter),
                Some((_, newest)) if newest.filter == filter => {
                    self.retire(older, &newest).await?;
                    return Ok(newest.name);
                }
                Some((Some(generation), _)) => format!("~{}", generation + 1),
            };
            let name = format!("{}{suffix}@{}", plain_name(durable), topic.text);
            self.create_queue(&name, &topic.text, MULTICAST, filter).await?;
        }
        let cause = "another queue has its name, or another server keeps changing it";
        Err(unavailable(format_args!("make the subscription {}", quote(durable)), cause))
    }

    /// Fails while an older generation has a reader, which may still give messages back to it.
    async fn retire(&self, older: Vec<Queue>, heir: &Queue) -> Result<()> {
        for queue in &older {
            if queue.enabled == "true" {
                let change = json!({"name": queue.name, "enabled": false});
                self.ask::<Json>("updateQueue", json!([change.to_string()])).await?;
            } else if queue.count() == 0 && queue.consumer_count == "0" {
                // Not at once, since a sender's open transaction may still add to it.
                self.ask::<Json>("destroyQueue", json!([queue.name, true, false])).await?;
                continue;
            }
            let resource = format!("queue.{}", queue.name);
            self.0.call::<Json>(&resource, "moveMessages", json!(["", heir.name])).await?;
        }
        older.iter().try_for_each(Queue::check_unread)
    }

    pub async fn backlog_depth(&self, topic: &Address, durable: &str) -> Result<Option<u64>> {
        Ok(self.generations(topic, durable).await?.iter().map(Queue::count).reduce(|a, b| a + b))
    }

    pub async fn unsubscribe(&self, topic: &Address, durable: &str) -> Result<()> {
        for queue in self.generations(topic, durable).await? {
            self.ask::<Json>("destroyQueue", json!([queue.name, true, false])).await?;
        }
        Ok(())
    }
}

impl Queue {
    pub(super) fn count(&self) -> u64 {
        // A count that has drifted below zero does not show that the queue is empty.
        self.message_count.parse().unwrap_or(1)
    }

    pub(super) fn is_subscription(&self) -> bool {
        self.routing_type == MULTICAST && self.durable == "true"
    }

    pub(super) fn subscription_name(&self) -> &str {
        self.own_name().map_or(&self.name, |(name, _)| name)
    }

    /// Reads `NAME@TOPIC` or `NAME~GENERATION@TOPIC`. A subscription's name has neither sign.
    fn own_name(&self) -> Option<(&str, u64)> {
        let name = self.name.strip_suffix(&self.address)?.strip_suffix('@')?;
        match name.split_once('~') {
            Some((name, generation)) => Some((name, generation.parse::<u32>().ok()?.into())),
            None => Some((name, 0)),
        }
    }

    fn generation(&self) -> Option<u64> {
        self.own_name().map(|(_, generation)| generation)
    }

    fn as_it_is(&self, filter: &str) -> Result<String> {
        if filter.is_empty() || self.filter == filter {
            return Ok(self.name.clone());
        }
        let message = format!(
            "another client made the subscription {}, so its selector stays; give none",
            quote(&self.name)
        );
        Err(Reason::Unsupported.because(message).at("selector"))
    }

    fn check_unread(&self) -> Result<()> {
        if self.consumer_count == "0" {
            return Ok(());
        }
        Err(Reason::BrokerUnavailable.because(format!(
            "the subscription {} is still being read with its earlier selector; give all its \
             readers the same one",
            quote(self.subscription_name())
        )))
    }
}
