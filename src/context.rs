use std::sync::Arc;

use tokio_util::task::TaskTracker;

use crate::{
    budget::Budget, connection::Connections, durables::Durables, producer::Producer,
    receiver::Receivers, state::State,
};

/// The parts that all consumers and triggers share. Cheap to clone.
#[derive(Clone)]
pub struct Context {
    pub connections: Connections,
    pub state: Arc<dyn State>,
    pub producer: Producer,
    pub durables: Durables,
    pub receivers: Receivers,
    pub budget: Budget,
    /// The server waits for these before it closes the brokers.
    pub tasks: TaskTracker,
}
