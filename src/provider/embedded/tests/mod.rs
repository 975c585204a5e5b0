mod backlogs;
mod damage;
mod schedules;
mod space;

use std::{sync::Arc, time::Duration};

use super::{Embedded, cleaner::Cleaner, shared::Limits};
use crate::{
    disk::{Disk, sim::SimDisk},
    error::Result,
    message::{Message, Value},
    provider::{Backlog, Credit, Provider, Received, Settlement, Subscription, Tag},
    selector::Selector,
};

const ALL: Credit = Credit { count: usize::MAX, bytes: usize::MAX };
/// Small segments, and a cleaner that runs only when a test calls [`clean`].
const SMALL: Limits = Limits {
    segment_bytes: 8 << 10,
    reserve_bytes: 16 << 10,
    cleaning_pause: Duration::from_secs(3600),
};

impl Embedded {
    /// In the folder `log`, with tiny segments and a busy cleaner.
    pub fn simulated(disk: &SimDisk) -> Result<Self> {
        let disk = disk.folder("log").map_err(|cause| super::recovery::failure(&cause))?;
        let cleaning_pause = Duration::from_millis(1);
        Self::on(disk, Limits { segment_bytes: 1500, reserve_bytes: 1024, cleaning_pause })
    }
}

fn open(disk: &SimDisk) -> Embedded {
    Embedded::on(Arc::new(disk.clone()), SMALL).unwrap()
}

/// `name` is a queue, or `topic://name`, or `topic://name durable`.
fn backlog(name: &str) -> Backlog {
    let mut words = name.split(' ');
    let destination = words.next().unwrap().parse().unwrap();
    Backlog { destination, durable: words.next().map(str::to_owned), selector: None }
}

fn selecting(name: &str, selector: &str) -> Backlog {
    Backlog { selector: Selector::parse(selector).unwrap(), ..backlog(name) }
}

fn message(number: u32) -> Message {
    let body = format!("<{number}>{:.<100}", "").into();
    let mut message = Message { id: number.to_string(), body, ..Message::default() };
    message.set_property("n", Value::LongValue(number.into()));
    message
}

fn number(message: &Message) -> u32 {
    message.id.parse().unwrap()
}

fn numbers(received: &[Received]) -> Vec<u32> {
    received.iter().map(|received| number(&received.message)).collect()
}

fn tags<'a>(received: impl IntoIterator<Item = &'a Received>) -> Vec<Tag> {
    received.into_iter().map(|received| received.tag).collect()
}

async fn send(broker: &Embedded, to: &str, numbers: impl Iterator<Item = u32>) -> Result<()> {
    broker.send(&backlog(to).destination, numbers.map(message).collect()).await
}

/// Sends ten at a time, so that the messages spread over segments.
async fn fill(broker: &Embedded, to: &str, numbers: std::ops::Range<u32>) {
    for first in numbers.clone().step_by(10) {
        send(broker, to, first..numbers.end.min(first + 10)).await.unwrap();
    }
}

/// Subscribes, and holds all that there is.
async fn hold(broker: &Embedded, name: &str) -> (Arc<dyn Subscription>, Vec<Received>) {
    let subscription = broker.subscribe(&backlog(name)).await.unwrap();
    let received = subscription.fetch(ALL).await.unwrap();
    (subscription, received)
}

async fn waiting(broker: &Embedded, name: &str) -> Vec<u32> {
    numbers(&hold(broker, name).await.1)
}

async fn acknowledge(subscription: &Arc<dyn Subscription>, received: &[Received]) {
    subscription.settle(tags(received), Settlement::Acknowledge).await.unwrap();
}

/// Runs the cleaner until it rests.
async fn clean(broker: &Embedded) -> std::io::Result<()> {
    let mut cleaner = Cleaner::new(broker.shared.clone());
    let passes = move || (0..8).map(|_| cleaner.pass()).find(|again| !matches!(again, Ok(true)));
    tokio::task::spawn_blocking(passes).await.unwrap().transpose().map(drop)
}

async fn until(condition: impl Fn() -> bool) {
    let met = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), met).await.expect("the condition never held");
}

mod conformance {
    use super::*;
    use crate::provider::conformance::Harness;

    struct OnDisk(tempfile::TempDir);

    #[async_trait::async_trait]
    impl Harness for OnDisk {
        async fn open(&mut self) -> Arc<dyn Provider> {
            Arc::new(Embedded::open(self.0.path()).unwrap())
        }

        /// Closing the provider has stopped the broker, and opening one starts it.
        async fn restart(&mut self) {}
    }

    crate::conformance_tests!(OnDisk(tempfile::tempdir().unwrap()));
}
