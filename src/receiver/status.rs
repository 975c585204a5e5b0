//! What a receiver shows of itself.

use std::time::Duration;

use super::{
    Level,
    shared::{Shared, State},
};
use crate::proto::{self, ReceiverState, ReceiverStatus};

/// A client that calls again within this time keeps its receiver running.
const BUSY_FOR: Duration = Duration::from_secs(2);

impl Shared {
    pub fn describe(&self) -> proto::Receiver {
        let (options, share) = (&self.options, self.state.lock().share);
        let is_topic = options.subscription.destination.is_topic();
        proto::Receiver {
            name: options.name.clone(),
            operation: if is_topic { "subscribe" } else { "receive" }.into(),
            link: options.link().into(),
            capacity: share.capacity as u32,
            partition: share.partition as u32,
            ack_mode: share.ack_mode.into(),
            connection: options.connection.name.clone(),
            provider: options.connection.provider.name().into(),
            status: Some(self.status()),
        }
    }

    pub fn status(&self) -> ReceiverStatus {
        let state = self.state.lock();
        let (count, threshold) = state.window.count_and_threshold();
        let (shown, cause) = match self.stopped.is_cancelled() {
            true => (ReceiverState::Closed, String::new()),
            false => state.shown(),
        };
        ReceiverStatus {
            destination: self.options.subscription.destination.to_string(),
            state: shown.into(),
            connected: matches!(state.link, Some(Ok(_))),
            cause,
            waiting: state.window.waiting() as u32,
            in_flight: state.window.in_flight() as u32,
            prefetch_count: count as u32,
            prefetch_threshold: threshold as u32,
            ..state.counters.clone()
        }
    }
}

impl State {
    /// A state that says "disconnected" is shown only once that is so.
    fn shown(&self) -> (ReceiverState, String) {
        let leaving = self.restraints.disconnect();
        match (&self.link, self.restraints.shown()) {
            (Some(Ok(_)) | None, Some(restraint)) if leaving => {
                let gave_back = self.restraints.level().is_some_and(Level::gives_back);
                let cause = "it disconnects once its messages are settled";
                let level = if gave_back { Level::Standby } else { Level::Paused };
                (level.state(), format!("{}; {cause}", restraint.cause))
            }
            (link, Some(restraint)) if leaving || matches!(link, Some(Ok(_))) => {
                (restraint.level.state(), restraint.cause)
            }
            (Some(Ok(_)), _) if self.following => {
                (ReceiverState::Standby, "the receiver that it replaces still has messages".into())
            }
            (Some(Ok(_)), _) if self.is_busy() => (ReceiverState::Running, String::new()),
            (Some(Ok(_)), _) => (ReceiverState::Ready, String::new()),
            (Some(Err(cause)), _) => (ReceiverState::Retrying, cause.to_string()),
            (None, _) => (ReceiverState::Retrying, String::new()),
        }
    }

    fn is_busy(&self) -> bool {
        let lately = self.counters.delivered > 0 && self.last_taken.elapsed() < BUSY_FOR;
        lately || self.window.demand + self.window.in_flight() > 0
    }
}
