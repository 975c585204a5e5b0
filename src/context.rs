use std::sync::Arc;

use tokio_util::task::TaskTracker;

use crate::{
    budget::Budget,
    connection::{Connection, Connections},
    definition,
    durables::Durables,
    error::{Error, Reason, Result},
    producer::Producer,
    receiver::Receivers,
    state::{Shared, State},
};

/// The parts that all consumers and triggers share. Cheap to clone.
#[derive(Clone)]
pub struct Context {
    pub connections: Connections,
    /// This server's own.
    pub state: Arc<dyn State>,
    pub shared: Option<Arc<dyn Shared>>,
    pub producer: Producer,
    pub durables: Durables,
    pub receivers: Receivers,
    pub budget: Budget,
    /// The server waits for these before it closes the brokers.
    pub tasks: TaskTracker,
}

impl Context {
    /// Where replicas share what is defined on `connection`. They share nothing whose messages only
    /// one of them can see.
    pub fn shared_for(&self, connection: &Connection) -> Option<&Arc<dyn Shared>> {
        self.shared.as_ref().filter(|_| connection.provider.capabilities().shared)
    }

    /// Checks that a shared definition means the same here as where it was made.
    pub fn check_shareable(&self, connection: &Connection, name_is_taken: bool) -> Result<()> {
        if name_is_taken {
            let message = "one of its own has this name; delete that one, and restart it";
            return Err(Reason::AlreadyExists.because(message));
        }
        let message = "here it leads to nothing that other replicas can see";
        let unshared = || Reason::Unsupported.because(message).at("connection");
        self.shared_for(connection).map(drop).ok_or_else(unshared)
    }

    /// Waits a little for the changes that other replicas have made.
    pub async fn catch_up(&self) {
        if let Some(shared) = &self.shared {
            shared.catch_up().await;
        }
    }

    /// The error for a name that no `noun` is known to have.
    pub fn unknown(&self, noun: &str, name: &str) -> Error {
        let unloaded = self.shared.as_ref().and_then(|shared| shared.check_loaded().err());
        unloaded.unwrap_or_else(|| definition::unknown(noun, name))
    }
}
