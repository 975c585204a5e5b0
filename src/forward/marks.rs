//! The highest position taken from each sender, kept as a message in the embedded broker so that it
//! is stored in one transaction with the messages that it covers.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use prost::Message as _;

use crate::{
    error::{Confirmation, Reason, Result},
    message::{Destination, Message},
    proto::Parcel,
    provider::{Backlog, Credit, Provider, Subscription},
};

/// The messages of a backup that is older than this many starts would arrive again.
const EPOCHS_KEPT: usize = 100;
const FEW: Credit = Credit { count: 1000, bytes: 1 << 20 };

/// The senders that are calling.
#[derive(Default)]
pub struct Senders(Mutex<HashMap<String, Weak<tokio::sync::Mutex<Ledger>>>>);

/// Latest last.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Marks {
    #[prost(message, repeated, tag = "1")]
    epochs: Vec<Mark>,
}

#[derive(Clone, Copy, PartialEq, prost::Message)]
struct Mark {
    #[prost(fixed64, tag = "1")]
    epoch: u64,
    #[prost(uint64, tag = "2")]
    sequence: u64,
}

/// One sender's stored marks.
pub struct Ledger {
    broker: Arc<dyn Provider>,
    queue: Backlog,
    /// As they will be once the writes under way have succeeded.
    known: Option<(Marks, Arc<dyn Subscription>)>,
}

impl Senders {
    pub fn ledger(
        &self,
        broker: &Arc<dyn Provider>,
        sender: &str,
    ) -> Arc<tokio::sync::Mutex<Ledger>> {
        let mut all = self.0.lock();
        all.get(sender).and_then(Weak::upgrade).unwrap_or_else(|| {
            let destination = Destination::queue(&format!("triggerd.sender.{sender}"));
            let queue = Backlog { destination, durable: None, selector: None };
            let ledger = Arc::new(Ledger { broker: broker.clone(), queue, known: None }.into());
            all.retain(|_, ledger| ledger.strong_count() > 0);
            all.insert(sender.to_owned(), Arc::downgrade(&ledger));
            ledger
        })
    }
}

impl Marks {
    /// Whether the parcel is new, and if so notes it.
    pub fn advance(&mut self, &Parcel { epoch, sequence, .. }: &Parcel) -> bool {
        match self.epochs.iter().rposition(|mark| mark.epoch == epoch) {
            Some(known) if self.epochs[known].sequence >= sequence => return false,
            Some(known) => drop(self.epochs.remove(known)),
            None if self.epochs.len() == EPOCHS_KEPT => drop(self.epochs.remove(0)),
            None => {}
        }
        self.epochs.push(Mark { epoch, sequence });
        true
    }
}

impl Ledger {
    pub async fn marks(&mut self) -> Result<Marks> {
        Ok(self.load().await?.0.clone())
    }

    /// Stores the marks and makes the sends, all or nothing. Not cancel-safe.
    pub async fn commit(&mut self, marks: Marks, sends: Vec<(Destination, Message)>) -> Result<()> {
        let committed = async { self.start_commit(marks, sends).await?.await }.await;
        committed.inspect_err(|_| self.forget())
    }

    /// As [`commit`](Self::commit), which fails if an earlier one does. After any failure, the
    /// caller waits for all and then has the ledger [`forget`](Self::forget).
    pub async fn start_commit(
        &mut self,
        marks: Marks,
        mut sends: Vec<(Destination, Message)>,
    ) -> Result<Confirmation> {
        let (known, subscription) = self.load().await?;
        let outdated = subscription.fetch(FEW).await?.iter().map(|old| old.tag).collect();
        let message = Message { body: marks.encode_to_vec().into(), ..Message::default() };
        *known = marks;
        let subscription = subscription.clone();
        sends.push((self.queue.destination.clone(), message));
        Ok(subscription.commit(outdated, sends))
    }

    /// A write that has failed may have taken effect.
    pub fn forget(&mut self) {
        self.known = None;
    }

    async fn load(&mut self) -> Result<&mut (Marks, Arc<dyn Subscription>)> {
        let known = match self.known.take() {
            Some(known) => known,
            None => {
                let newest = self.broker.browse(&self.queue, "", FEW).await?.messages.pop();
                let marks =
                    Marks::decode(newest.map(|shown| shown.message.body).unwrap_or_default());
                let marks = marks.map_err(|_| {
                    let queue = &self.queue.destination;
                    Reason::Internal.because(format!("the queue {queue} has a foreign message"))
                })?;
                (marks, self.broker.subscribe(&self.queue).await?)
            }
        };
        Ok(self.known.insert(known))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]
        /// The sender's log has three epochs of ten, and each call sends a run of it that begins at
        /// or before the first message that was not taken.
        #[test]
        fn each_message_is_taken_once_however_calls_repeat(
            calls in prop::collection::vec((0..30u64, 0..15u64), 0..30),
        ) {
            let (mut marks, mut taken) = (Marks::default(), BTreeSet::new());
            for (back, length) in calls {
                let first = (taken.len() as u64).saturating_sub(back);
                for n in (first..30).take(length as usize) {
                    let parcel = Parcel { epoch: 9 - n / 10, sequence: 1 + n % 10, ..Default::default() };
                    prop_assert_eq!(marks.advance(&parcel), taken.insert(n));
                }
                marks = Marks::decode(&marks.encode_to_vec()[..]).unwrap();
            }
        }
    }
}
