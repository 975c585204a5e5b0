//! The checks that every [`Provider`] must pass. They assert the trait's contract and no more.
//!
//! Implement [`Harness`], then let [`conformance_tests!`](crate::conformance_tests) make a test of
//! each check. A check that needs a capability returns early on a provider without it. Destination
//! names are unique, so checks can share a broker as long as none of them restarts it meanwhile.

mod delivery;
mod features;
mod inspection;
mod outages;
mod topics;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

pub use self::{delivery::*, features::*, inspection::*, outages::*, topics::*};
use super::{
    Backlog, Capabilities, Credit, Provider, Received, Settlement, Subscription, SubscriptionSpec,
    Tag,
};
use crate::{
    message::{Destination, Message, Value, random_token},
    selector::Selector,
};

/// How long a check waits for something that must happen.
const PATIENCE: Duration = Duration::from_secs(60);
const PLENTY: Credit = Credit { count: 1000, bytes: 16 << 20 };

/// A broker to run checks against.
#[async_trait]
pub trait Harness: Send + 'static {
    /// Returns a provider that is connected to the broker.
    async fn open(&mut self) -> Arc<dyn Provider>;

    /// Stops the broker and starts it again on the same data. A provider that is not
    /// [shared](Capabilities::shared) has been closed.
    async fn restart(&mut self);

    /// Breaks every connection to a [shared](Capabilities::shared) broker, and allows new ones.
    async fn cut(&mut self) {
        panic!("the harness of a shared broker must be able to cut its connections");
    }
}

/// Makes a `#[tokio::test]` of each check. The expression gives a [`Harness`], and may `.await`.
/// Attributes before it, such as `#[ignore]`, go on every test.
///
/// ```ignore
/// triggerd::conformance_tests!(MyBroker::start().await);
/// ```
#[macro_export]
macro_rules! conformance_tests {
    (@each $attributes:tt $harness:expr; $($check:ident)*) => {
        $($crate::conformance_tests!(@one $attributes $harness; $check);)*
    };
    (@one [$(#[$attribute:meta])*] $harness:expr; $check:ident) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        $(#[$attribute])*
        async fn $check() {
            let mut rig = $crate::provider::conformance::Rig::new($harness).await;
            $crate::provider::conformance::$check(&mut rig).await;
            rig.close().await;
        }
    };
    (#[$attribute:meta] $harness:expr) => {
        $crate::conformance_tests!(@all [#[$attribute]] $harness);
    };
    (@all $attributes:tt $harness:expr) => {
        $crate::conformance_tests!(@each $attributes $harness;
            sends_keep_their_order_within_and_across_calls
            a_dropped_confirmation_does_not_stop_its_send
            headers_properties_and_body_arrive_unchanged
            empty_and_largest_bodies_arrive
            a_first_fetch_finds_a_confirmed_message
            a_fetch_keeps_to_its_credit_but_returns_one_message
            a_send_wakes_a_waiting_subscription
            a_cancelled_wait_loses_nothing
            a_wait_without_credit_does_not_return
            acknowledgements_may_come_in_any_order
            released_and_returned_messages_keep_their_place
            a_released_delivery_counts
            the_broker_never_drops_a_message_that_is_given_back
            an_empty_settlement_confirms_earlier_ones
            a_settlement_made_before_closing_takes_effect
            a_dropped_subscription_gives_its_messages_back
            a_closed_subscription_fails_and_settles_nothing
            competing_subscriptions_get_each_message_once
            a_restart_keeps_exactly_the_unacknowledged_messages
            closing_finishes_the_sends_under_way
            a_cut_connection_ends_subscriptions_and_loses_nothing
            sends_across_cuts_are_confirmed_only_if_stored
            the_provider_outlives_a_restart_of_its_broker
            each_subscriber_gets_what_is_sent_after_it_attached
            a_plain_subscription_keeps_nothing_once_closed
            a_queue_and_a_topic_may_share_a_name
            a_reply_reaches_only_the_subscription_that_waits_for_it
            durable_subscriptions_keep_their_own_backlogs_across_a_restart
            a_durable_name_belongs_to_its_topic
            attachments_to_one_durable_subscription_compete
            unsubscribing_drops_the_backlog_and_ends_attachments
            a_durable_subscription_keeps_its_backlog_under_a_new_selector
            a_selector_leaves_other_messages_in_the_queue
            a_selector_finds_what_another_subscription_releases
            higher_priorities_come_first
            a_delayed_message_comes_when_due_and_holds_up_no_other
            a_delay_survives_a_restart
            a_commit_acknowledges_and_sends_or_is_refused
            held_messages_are_read_again_in_the_order_asked
            an_extended_lease_keeps_a_message_held
            a_body_is_held_from_its_send_to_its_acknowledgement
            depth_counts_unacknowledged_messages
            a_topics_depth_is_that_of_its_durable_subscriptions
            destinations_are_listed_in_order_and_in_pages
            browsing_shows_every_message_and_takes_none
            purging_removes_for_good_what_nobody_holds
            purging_with_a_selector_spares_the_rest
            purging_a_durable_subscription_spares_the_others
        );
    };
    ($harness:expr) => {
        $crate::conformance_tests!(@all [] $harness);
    };
}

/// What a check works with. Its methods panic where the provider fails.
pub struct Rig {
    provider: Arc<dyn Provider>,
    harness: Box<dyn Harness>,
}

impl Rig {
    pub async fn new(mut harness: impl Harness) -> Self {
        Self { provider: harness.open().await, harness: Box::new(harness) }
    }

    pub async fn close(self) {
        self.provider.close().await;
    }

    async fn restart(&mut self) {
        self.provider.close().await;
        self.harness.restart().await;
        self.provider = self.harness.open().await;
    }

    fn can(&self) -> Capabilities {
        self.provider.capabilities()
    }

    async fn send(&self, to: &Backlog, messages: impl IntoIterator<Item = Message>) {
        let messages = messages.into_iter().collect();
        soon(self.provider.send(&to.destination, messages)).await.expect("send");
    }

    /// A new queue that holds the messages numbered from 0 to below `count`.
    async fn queue_of(&self, count: usize) -> Backlog {
        let queue = queue();
        self.send(&queue, (0..count).map(message)).await;
        queue
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Taker {
        Taker(soon(self.provider.subscribe(spec)).await.expect("subscribe"))
    }

    /// Asserts that a new subscription finds exactly these messages, in this order.
    async fn expect_left(&self, backlog: &Backlog, expected: impl IntoIterator<Item = usize>) {
        let taker = self.subscribe(backlog).await;
        taker.expect(expected).await;
        taker.expect_nothing().await;
        taker.0.close().await;
    }

    /// Brokers may take a moment to update their statistics.
    async fn expect_depth(&self, backlog: &Backlog, expected: u64) {
        let depth = async || self.provider.depth(&backlog.destination).await.expect("depth");
        soon(async {
            while depth().await.map(|depth| depth.messages) != Some(expected) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        })
        .await;
    }
}

struct Taker(Arc<dyn Subscription>);

impl Taker {
    /// Waits for exactly `count` messages.
    async fn take(&self, count: usize) -> Vec<Received> {
        let mut taken = Vec::new();
        soon(async {
            while let wanted @ 1.. = count - taken.len() {
                self.0.wait(wanted).await.expect("wait");
                let fetched =
                    self.0.fetch(Credit { count: wanted, ..PLENTY }).await.expect("fetch");
                assert!(fetched.len() <= wanted, "a fetch exceeded its credit");
                taken.extend(fetched);
                tokio::task::yield_now().await;
            }
        })
        .await;
        taken
    }

    async fn expect(&self, expected: impl IntoIterator<Item = usize>) -> Vec<Received> {
        let expected: Vec<_> = expected.into_iter().collect();
        let taken = self.take(expected.len()).await;
        assert_eq!(numbers(&taken), expected);
        taken
    }

    async fn expect_nothing(&self) {
        assert_eq!(numbers(&soon(self.0.fetch(PLENTY)).await.expect("fetch")), [0; 0]);
    }

    async fn settle(&self, taken: impl IntoIterator<Item = &Received>, settlement: Settlement) {
        soon(self.0.settle(tags(taken), settlement)).await.expect("settle");
    }

    async fn acknowledge(&self, taken: impl IntoIterator<Item = &Received>) {
        self.settle(taken, Settlement::Acknowledge).await;
    }
}

async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("the provider took too long")
}

fn unique_name() -> String {
    format!("check-{}", random_token())
}

fn queue() -> Backlog {
    Backlog { destination: Destination::queue(&unique_name()), durable: None, selector: None }
}

fn topic() -> Backlog {
    Backlog { destination: Destination::topic(&unique_name()), durable: None, selector: None }
}

fn durable(topic: &Backlog, name: &str) -> Backlog {
    Backlog { durable: Some(name.to_owned()), ..topic.clone() }
}

fn selecting(backlog: &Backlog, selector: &str) -> Backlog {
    Backlog { selector: Selector::parse(selector).expect("selector"), ..backlog.clone() }
}

/// A message whose body and property `n` are `number`.
fn message(number: usize) -> Message {
    let mut message =
        Message { id: random_token(), body: number.to_string().into(), ..Message::default() };
    message.set_property("n", Value::LongValue(number as i64));
    message
}

fn number(message: &Message) -> usize {
    String::from_utf8_lossy(&message.body).parse().expect("a numbered message")
}

fn numbers(taken: &[Received]) -> Vec<usize> {
    taken.iter().map(|received| number(&received.message)).collect()
}

fn tags<'a>(taken: impl IntoIterator<Item = &'a Received>) -> Vec<Tag> {
    taken.into_iter().map(|received| received.tag).collect()
}
