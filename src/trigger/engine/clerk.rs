//! The I/O that the engine hands off, so that it never waits itself.

use std::sync::Arc;

use crate::{
    backoff,
    body::BodyHold,
    connection::Connection,
    context::Context,
    error::Result,
    message::{Message, dead_letter},
    state::{Change, Term},
    telemetry,
    trigger::{engine::job::JobPart, handle::Handle},
};

/// Cheap to clone. Its work waits out a store or broker that is away, and shows the cause as the
/// trigger's last error; the messages stay unacknowledged meanwhile.
#[derive(Clone)]
pub struct Clerk {
    pub context: Context,
    pub handle: Arc<Handle>,
    pub name: Arc<str>,
}

impl Clerk {
    /// Repeats `attempt` until it succeeds.
    pub async fn insist<T, F: Future<Output = Result<T>>>(
        &self,
        mut attempt: impl FnMut() -> F,
    ) -> T {
        let mut delays = backoff::delays();
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => self.handle.note_error(&error.to_string()),
            }
            tokio::time::sleep(delays.next().unwrap_or_default()).await;
        }
    }

    /// Fails only if the changes were made under claims of a `term` that is over.
    pub async fn commit(&self, changes: Vec<Change>, term: Option<Term>) -> bool {
        match self.handle.shared.as_ref().zip(term) {
            _ if changes.is_empty() => true,
            Some((store, term)) => store.commit_in(term, changes).await.is_ok(),
            None => {
                self.insist(|| self.handle.state.commit(&changes)).await;
                true
            }
        }
    }

    pub async fn send_dead_letters(&self, connection: &Connection, letters: Vec<Message>) {
        if !letters.is_empty() {
            let queue = dead_letter::queue_of_trigger(&self.name);
            let watch = telemetry::dead_letters(connection, &queue, &letters);
            self.insist(|| connection.provider.send(&queue, letters.clone())).await;
            watch.end(None);
        }
    }

    /// The stored parts of each key's join, with holds on their bodies.
    pub async fn parts(
        &self,
        connection: &Connection,
        keys: Vec<String>,
    ) -> Vec<(Vec<JobPart>, Vec<BodyHold>)> {
        if keys.is_empty() {
            return Vec::new();
        }
        let joins = self.insist(|| self.handle.state.parts(&self.name, keys.clone())).await;
        let hold = |part: &JobPart| connection.hold_body(&part.message);
        let with_holds = |parts: Vec<_>| {
            let parts: Vec<_> = parts.into_iter().map(JobPart::from).collect();
            let holds = parts.iter().filter_map(hold).collect();
            (parts, holds)
        };
        joins.into_iter().map(with_holds).collect()
    }
}
