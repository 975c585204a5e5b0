//! How much waits, against the quotas and thresholds. No I/O.

use super::{parcel::Receipt, settings::Settings};
use crate::error::{Reason, Result};

#[derive(Default)]
pub struct Books {
    pub messages: u64,
    pub bytes: u64,
    /// Rises when the message quota changes.
    generation: u64,
    /// The messages of that generation.
    charged: u64,
    /// Of bytes, and of messages.
    over: [bool; 2],
}

impl Books {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Only later messages count against the message quota.
    pub fn begin_generation(&mut self, generation: u64) {
        if generation != self.generation {
            (self.generation, self.charged) = (generation, 0);
        }
    }

    /// Whether messages of these sizes may be added.
    pub fn check(&self, settings: &Settings, sizes: &[u64]) -> Result<()> {
        let most = settings.maximum_message_size;
        if let Some(size) = sizes.iter().find(|&&size| size > most) {
            return Err(Reason::MessageTooLarge.because(format!(
                "a message of {size} bytes is over the agent's maximum_message_size of {most}; \
                 send less, or raise it"
            )));
        }
        let (count, bytes) = (sizes.len() as u64, sizes.iter().sum());
        let quotas = [
            ("messages", settings.messages.maximum, self.charged, count),
            ("bytes", settings.bytes.maximum, self.bytes, bytes),
        ];
        for (unit, maximum, waiting, more) in quotas {
            let Some(maximum) = maximum.filter(|&most| waiting.saturating_add(more) > most) else {
                continue;
            };
            // Waiting cannot help what would not fit an empty quota.
            let (reason, advice) = match more > maximum {
                true => (Reason::MessageTooLarge, "send less at once"),
                false => (Reason::OverQuota, "try again when some are forwarded"),
            };
            return Err(reason.because(format!(
                "{waiting} {unit} wait, and {more} more would pass the agent's {unit}_maximum of \
                 {maximum}; {advice}, or raise it"
            )));
        }
        Ok(())
    }

    pub fn handle_stored(&mut self, receipt: Receipt) {
        self.messages += 1;
        self.bytes += receipt.size;
        self.charged += u64::from(receipt.quota_generation == self.generation);
    }

    pub fn absorb(&mut self, other: &Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.charged += if other.generation == self.generation { other.charged } else { 0 };
    }

    pub fn handle_gone(&mut self, receipt: Receipt) {
        self.messages = self.messages.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(receipt.size);
        let charged = u64::from(receipt.quota_generation == self.generation);
        self.charged = self.charged.saturating_sub(charged);
    }

    pub fn is_over_threshold(&self) -> bool {
        self.over.contains(&true)
    }

    /// Whether the backlog is over a threshold, if that is news.
    pub fn poll_threshold(&mut self, settings: &Settings) -> Option<bool> {
        let before = self.is_over_threshold();
        self.over = [
            settings.bytes.is_over(self.bytes, self.over[0]),
            settings.messages.is_over(self.messages, self.over[1]),
        ];
        Some(self.is_over_threshold()).filter(|&now| now != before)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;
    use crate::proto::AgentSettings;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]
        /// A step below 50 sends that many bytes, one below 95 forwards, and the rest change the
        /// message quota.
        #[test]
        fn a_send_is_refused_exactly_when_it_would_pass_a_quota(
            steps in prop::collection::vec(0..100u64, 0..200),
        ) {
            let given = AgentSettings {
                bytes_maximum: Some(200),
                messages_maximum: Some(5),
                messages_threshold_high: Some(4),
                messages_threshold_low: Some(1),
                ..Default::default()
            };
            let settings = Settings::new(&given, 1 << 20).unwrap();
            let (mut books, mut log, mut over) = (Books::default(), VecDeque::<Receipt>::new(), false);
            for step in steps {
                let quota_generation = books.generation();
                if step < 50 {
                    let charged = log.iter().filter(|r| r.quota_generation == quota_generation);
                    let bytes: u64 = log.iter().map(|receipt| receipt.size).sum();
                    let fits = charged.count() < 5 && bytes + step <= 200;
                    prop_assert_eq!(books.check(&settings, &[step]).is_ok(), fits);
                    if fits {
                        log.push_back(Receipt { tag: 0, size: step, quota_generation });
                        books.handle_stored(log[log.len() - 1]);
                    }
                } else if step < 95 {
                    log.pop_front().inspect(|&receipt| books.handle_gone(receipt));
                } else {
                    books.begin_generation(quota_generation + 1);
                }
                over = log.len() > 4 || (over && log.len() > 1);
                books.poll_threshold(&settings);
                prop_assert_eq!(books.is_over_threshold(), over);
            }
        }
    }
}
