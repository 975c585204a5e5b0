//! Sending on a link, and receiving under manual credit.

use std::{mem, sync::Arc, time::Duration};

use bytes::Bytes;
use fe2o3_amqp::{
    frames::amqp::FrameBody,
    types::{
        definitions::Role,
        messaging::DeliveryState,
        performatives::{Attach, Disposition},
    },
};
use tokio::{sync::oneshot, time::timeout};

use super::{
    Delivery,
    channel::Shared,
    state::{State, ahead},
};
use crate::{
    error::{Error, Reason, Result},
    provider::remote::unconfirmed,
};

/// Artemis overlooks a drain that comes while it is finishing the last one.
const REPEAT_DRAIN: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Handle {
    pub shared: Arc<Shared>,
    pub index: usize,
}

#[derive(Clone)]
pub struct Outbound {
    handle: Handle,
    largest: u64,
}

#[derive(Clone)]
pub struct Inbound(Handle);

/// The broker's answer to one message.
pub struct Outcome(oneshot::Receiver<Result<Option<DeliveryState>>>);

impl Handle {
    /// Fails with the link. Cancel-safe.
    pub async fn until<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> Result<T> {
        let checked = |state: &mut State| match &state.links[self.index].failure {
            Some(cause) => Some(Err(cause.clone())),
            None => ready(state).map(Ok),
        };
        self.shared.until(checked).await
    }

    fn with<T>(&self, action: impl FnOnce(&mut State) -> T) -> Result<T> {
        let mut state = self.shared.state.lock();
        state.links[self.index].failure.clone().map_or(Ok(()), Err)?;
        Ok(action(&mut state))
    }
}

impl Outbound {
    pub(super) fn new(handle: Handle, theirs: &Attach) -> Self {
        let largest = theirs.max_message_size.filter(|&size| size > 0).unwrap_or(u64::MAX);
        Self { handle, largest }
    }

    pub fn is_attached(&self) -> bool {
        self.handle.with(|_| ()).is_ok()
    }

    /// Waits for credit. An `Err` says that the message did not leave.
    pub async fn send(&self, payload: Bytes, state: Option<DeliveryState>) -> Result<Outcome> {
        let (size, largest, index) = (payload.len() as u64, self.largest, self.handle.index);
        if size > largest {
            return Err(Reason::LimitExceeded.because(format!(
                "the message takes {size} bytes and the broker allows {largest}; set \
                 max_message_size on the connection"
            )));
        }
        let mut message = Some((payload, state));
        let start = |session: &mut State| {
            let link = &session.links[index];
            let (payload, state) = message.take_if(|_| ahead(link.count, link.limit) > 0)?;
            let (answer, outcome) = oneshot::channel();
            session.transfer(index, payload, state, answer);
            Some(Outcome(outcome))
        };
        self.handle.until(start).await
    }

    /// Frees the handle for another link, so no clone may be used again.
    pub fn detach(self) {
        self.handle.shared.change(|state| {
            state.detach(self.handle.index, &Error::shutting_down());
            state.links[self.handle.index].abandoned = true;
        });
    }
}

impl Outcome {
    /// An `Err` says that the outcome is unknown.
    pub async fn get(self) -> Result<DeliveryState> {
        let answer = self.0.await.map_err(|_| unconfirmed("the link is closed"))?;
        answer.map_err(unconfirmed)?.ok_or_else(|| unconfirmed("it gave no outcome"))
    }
}

impl Inbound {
    pub(super) fn new(handle: Handle, largest: usize) -> Self {
        handle.shared.state.lock().links[handle.index].largest = largest;
        Self(handle)
    }

    /// Why the link has ended, if it has.
    pub fn check(&self) -> Result<()> {
        self.0.with(|_| ())
    }

    /// Lets `count` messages come, and keeps them until they fill `room` bytes. Credit is never
    /// lowered: the broker may have used it already, and we could not tell when the last is here.
    pub fn grant(&self, count: usize, room: usize) -> Result<()> {
        self.0.with(|state| {
            state.links[self.0.index].spill_is_news = true;
            if self.raise(state, count, room) {
                state.flow(self.0.index, false);
            }
        })
    }

    /// As [`grant`](Self::grant), and then waits until no credit is left. Tells whether the broker
    /// is surely done with the drain, having given up credit for lack of messages.
    pub async fn drain(&self, count: usize, room: usize) -> Result<bool> {
        let index = self.0.index;
        self.0.with(|state| {
            self.raise(state, count, room);
            state.links[index].ran_dry = false;
        })?;
        let done = |state: &mut State| {
            let link = &state.links[index];
            (ahead(link.count, link.limit) == 0).then_some(link.ran_dry)
        };
        let mut once = true;
        loop {
            self.0.with(|state| done(state).is_none().then(|| state.flow(index, true)))?;
            if let Ok(ran_dry) = timeout(REPEAT_DRAIN, self.0.until(done)).await {
                return Ok(ran_dry? && once);
            }
            once = false;
        }
    }

    fn raise(&self, state: &mut State, count: usize, room: usize) -> bool {
        let link = &mut state.links[self.0.index];
        link.room = room;
        // What nobody has collected yet counts against the credit.
        let wanted = count.saturating_sub(link.inbox.len()).min(1 << 30) as u32;
        let raised = wanted > ahead(link.count, link.limit);
        if raised {
            link.limit = link.count.wrapping_add(wanted);
        }
        raised
    }

    pub fn has_credit(&self) -> Result<bool> {
        let index = self.0.index;
        self.0.with(|state| ahead(state.links[index].count, state.links[index].limit) > 0)
    }

    /// Waits until something has arrived or, once a grant, has spilled: a delivery that began
    /// without room spills whatever is granted later, and holds up all behind it. Cancel-safe.
    pub async fn arrival(&self) -> Result<()> {
        let news = |state: &mut State| {
            let link = &mut state.links[self.0.index];
            let spilled = !link.spilled.is_empty();
            (!link.inbox.is_empty() || spilled && mem::take(&mut link.spill_is_news)).then_some(())
        };
        self.0.until(news).await
    }

    /// Waits for an [`arrival`](Self::arrival). Cancel-safe.
    pub async fn arrivals(&self) -> Result<Vec<Delivery>> {
        self.arrival().await?;
        self.arrived()
    }

    pub fn arrived(&self) -> Result<Vec<Delivery>> {
        self.0.with(|state| mem::take(&mut state.links[self.0.index].inbox))
    }

    /// Whether a delivery found no room. All later ones follow it until they are taken.
    pub fn has_spilled(&self) -> Result<bool> {
        self.0.with(|state| !state.links[self.0.index].spilled.is_empty())
    }

    pub fn take_spilled(&self) -> Result<Vec<u32>> {
        self.0.with(|state| mem::take(&mut state.links[self.0.index].spilled))
    }

    /// One frame for each run of deliveries.
    pub fn settle(&self, ids: &[u32], outcome: &DeliveryState) -> Result<()> {
        self.0.with(|state| {
            for run in ids.chunk_by(|one, next| one.checked_add(1) == Some(*next)) {
                state.emit(FrameBody::Disposition(Disposition {
                    role: Role::Receiver,
                    first: run[0],
                    last: run.last().copied(),
                    settled: true,
                    state: Some(outcome.clone()),
                    batchable: false,
                }));
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use fe2o3_amqp::types::messaging::Source;
    use futures_util::FutureExt;
    use tokio::sync::mpsc;

    use super::{super::Channel, *};

    #[test]
    fn a_delivery_that_began_without_room_wakes_the_taker_once() {
        let (out, mut frames) = mpsc::unbounded_channel();
        let channel = Channel::new(State::begin(0, out, 100));
        // The session hears its own frames, and so is its own broker.
        let mut echo = || {
            let frame = frames.try_recv().unwrap();
            channel.shared().change(|state| state.handle(frame.body));
        };
        let mut attaching = Box::pin(channel.inbound(Source::default(), 1000));
        assert!(attaching.as_mut().now_or_never().is_none());
        echo();
        echo();
        let (link, _) = attaching.now_or_never().unwrap().unwrap();
        let two_frames = Bytes::from(vec![0; 150]);
        channel.shared().change(|state| state.transfer(0, two_frames, None, oneshot::channel().0));
        echo();
        link.grant(10, 1000).unwrap();
        assert!(link.arrivals().now_or_never().is_none());
        echo();
        assert!(link.arrivals().now_or_never().unwrap().unwrap().is_empty());
        assert!(link.has_spilled().unwrap() && link.arrivals().now_or_never().is_none());
    }
}
