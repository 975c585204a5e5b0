//! Delivery counts that the broker does not keep.
//!
//! A broker takes a message out of its queue after a few failed deliveries. So only the first
//! release is reported as a failure, which marks the message as redelivered for everybody. Later
//! ones are counted here, for the latest messages, and so are deliveries that a lost connection or
//! a crashed broker may have forgotten.

use std::{hash::BuildHasher, sync::Arc};

use rustc_hash::FxBuildHasher;

use crate::{
    error::Confirmation,
    message::{Message, time},
    provider::{SubscriptionSpec, remote::Refunds},
};

/// The count of each message's next delivery, by its [`identity`].
pub type Counts = Refunds;

/// Tells a message from others when it comes again.
pub fn identity(spec: &SubscriptionSpec, message: &Message) -> u64 {
    let sent = message.send_time.as_ref().map(time::millis);
    let body = message.id.is_empty().then_some(&message.body);
    FxBuildHasher.hash_one((&spec.destination, &spec.durable, &message.id, sent, body))
}

/// The next counts of messages that may come again. They are noted when this is dropped.
pub struct Unconfirmed {
    counts: Arc<Counts>,
    next: Vec<(u64, u32)>,
}

impl Unconfirmed {
    pub fn new(counts: Arc<Counts>, next: Vec<(u64, u32)>) -> Self {
        Self { counts, next }
    }

    /// Notes nothing if the messages' removal is confirmed.
    pub fn until(mut self, removal: Confirmation) -> Confirmation {
        Box::pin(async move {
            removal.await?;
            self.next.clear();
            drop(self);
            Ok(())
        })
    }
}

impl Drop for Unconfirmed {
    fn drop(&mut self) {
        self.next.iter().for_each(|&(identity, count)| self.counts.put(identity, count));
    }
}
