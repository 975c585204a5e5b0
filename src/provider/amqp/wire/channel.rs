//! One session.

use std::sync::Arc;

use fe2o3_amqp::types::{
    definitions::{ReceiverSettleMode, Role, SenderSettleMode},
    messaging::{Source, Target, TargetArchetype},
    performatives::Attach,
};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Inbound, Outbound, link::Handle, state::State};
use crate::error::Result;

/// Dropping it ends the session and its links.
pub struct Channel(Arc<Shared>);

pub struct Shared {
    pub state: Mutex<State>,
    pub changed: Notify,
}

impl Shared {
    pub fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_waiters();
    }

    /// Cancel-safe.
    pub async fn until<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            let found = ready(&mut self.state.lock());
            match found {
                Some(found) => return found,
                None => changed.await,
            }
        }
    }
}

impl Channel {
    pub(super) fn new(state: State) -> Self {
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Notify::new() }))
    }

    pub(super) fn shared(&self) -> Arc<Shared> {
        self.0.clone()
    }

    pub async fn outbound(&self, target: TargetArchetype) -> Result<Outbound> {
        let (handle, theirs) = self.attach(Role::Sender, Source::default(), target).await?;
        Ok(Outbound::new(handle, &theirs))
    }

    /// Returns the source as the broker applies it, too. The link starts with no credit.
    pub async fn inbound(&self, source: Source, largest: usize) -> Result<(Inbound, Source)> {
        let target = TargetArchetype::Target(Target::default());
        let (handle, theirs) = self.attach(Role::Receiver, source, target).await?;
        Ok((Inbound::new(handle, largest), *theirs.source.unwrap_or_default()))
    }

    async fn attach(
        &self,
        role: Role,
        source: Source,
        target: TargetArchetype,
    ) -> Result<(Handle, Attach)> {
        let index = self.0.state.lock().attach(Attach {
            name: String::new(),
            handle: Default::default(),
            initial_delivery_count: (role == Role::Sender).then_some(0),
            role,
            snd_settle_mode: SenderSettleMode::Unsettled,
            rcv_settle_mode: ReceiverSettleMode::First,
            source: Some(Box::new(source)),
            target: Some(Box::new(target)),
            unsettled: None,
            incomplete_unsettled: false,
            max_message_size: None,
            offered_capabilities: None,
            desired_capabilities: None,
            properties: None,
        });
        let handle = Handle { shared: self.shared(), index };
        let theirs = handle.until(|state| state.links[index].theirs.take()).await?;
        Ok((handle, theirs))
    }

    /// Returns once the broker has dealt with everything that was sent on the session.
    pub async fn end(&self) {
        self.0.change(State::end);
        self.0.until(|state| state.gone.then_some(())).await;
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.0.change(State::end);
    }
}
