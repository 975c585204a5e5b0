//! What the body store must be told before a manifest enters a shared broker, and after it leaves.

use std::{sync::Arc, time::Duration};

use futures_util::future::{Either, join_all};
use tokio::{task::JoinHandle, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::needs_retention;
use crate::{
    backoff,
    body::Bodies,
    error::{Confirmation, Reason, Result},
    message::{Destination, Manifest, Message, dead_letter},
    provider::Provider,
};

const AT_ONCE: usize = 16;
/// How long the last sends and releases get.
const CLOSE_LIMIT: Duration = Duration::from_secs(2);

pub(super) struct Escort {
    pub connection: String,
    pub broker: Arc<dyn Provider>,
    pub bodies: Option<Arc<Bodies>>,
    pub retention: Option<Duration>,
    pub tasks: TaskTracker,
    pub stop: CancellationToken,
}

/// For each message, the manifest with the reference that it was given.
pub(super) type Copies = Vec<Option<Manifest>>;
/// A delivered manifest, with the task that checks its reference.
pub(super) type Held = (Manifest, Option<JoinHandle<()>>);

impl Escort {
    /// Whether a message must be [prepared](Self::prepare).
    pub fn concerns(&self, message: &Message) -> bool {
        !message.properties.is_empty()
            && (Manifest::of(message).is_some() || self.overflows(message))
    }

    /// Whether an acknowledgement there ends a reference. On a topic, others may still get the
    /// message.
    pub fn follows_copies_in(&self, source: &Destination) -> bool {
        self.bodies.is_some() && !source.is_topic()
    }

    /// A foreign message may have left no room for what a dead letter gains.
    fn overflows(&self, message: &Message) -> bool {
        self.bodies.is_some()
            && message.property(dead_letter::REASON).is_some()
            && self.broker.header_bytes(message) + message.body.len()
                > self.broker.capabilities().max_message_bytes
    }

    /// Gives each manifest a reference of its own, all or none.
    pub async fn prepare(&self, mut sends: Vec<(&Destination, &mut Message)>) -> Result<Copies> {
        let mut copies = Copies::new();
        for some in sends.chunks_mut(AT_ONCE) {
            let (mut preparing, mut outcome) = (Vec::new(), Ok(()));
            for (to, message) in some {
                preparing.push(match self.concerns(message) {
                    true => Either::Left(self.prepare_one(to, message)),
                    false => Either::Right(std::future::ready(Ok(None))),
                });
            }
            for prepared in join_all(preparing).await {
                outcome = outcome.and(prepared.map(|copy| copies.push(copy)));
            }
            if let Err(error) = outcome {
                copies.into_iter().flatten().for_each(|copy| self.release(copy, None));
                return Err(error);
            }
        }
        Ok(copies)
    }

    async fn prepare_one(
        &self,
        to: &Destination,
        message: &mut Message,
    ) -> Result<Option<Manifest>> {
        let retention = match to.is_topic() {
            true => Some(self.retention.ok_or_else(|| needs_retention(&self.connection))?),
            false => None,
        };
        let (manifest, _hold) = match (Manifest::of(message), &self.bodies) {
            (Some(manifest), _) => (manifest, None),
            (None, None) => return Ok(None),
            (None, Some(bodies)) => {
                let (manifest, hold) = bodies.put(message.body.clone()).await?;
                manifest.attach(message);
                (manifest, Some(hold))
            }
        };
        let copy = match &self.bodies {
            Some(bodies) => bodies.refer(&manifest, retention).await?,
            None => None,
        };
        match &copy {
            Some(copy) => copy.attach(message),
            // Two copies with one reference would lose the body when the first is acknowledged.
            // This way the original's reference stays for good, in the store that has it.
            None if manifest.version == Manifest::VERSION => {
                Manifest { reference: String::new(), ..manifest }.attach(message);
            }
            None => {}
        }
        Ok(copy)
    }

    /// Releases the copies that are known not to have reached the broker.
    pub fn release_refused(&self, copies: Copies, answer: &Result<()>) {
        let Err(error) = answer else { return };
        for (index, copy) in copies.into_iter().enumerate() {
            let result = error.items().get(index).copied().unwrap_or(Err(error.reason()));
            if let (Some(copy), Err(reason)) = (copy, result)
                && !matches!(reason, Reason::OutcomeUnknown | Reason::Internal)
            {
                self.release(copy, None);
            }
        }
    }

    /// Makes sure, in the background, that a delivered copy has its reference.
    pub fn restore(&self, copy: Manifest) -> Option<JoinHandle<()>> {
        let bodies = self.bodies.clone()?;
        Some(self.tasks.spawn(async move {
            if let Err(error) = bodies.restore(&copy).await {
                tracing::debug!(%error, "cannot check a delivered body's reference");
            }
        }))
    }

    /// Releases, in the background, the copies that were acknowledged in a queue.
    pub fn release_consumed(self: Arc<Self>, queue: Destination, held: Vec<Held>) {
        self.tasks.clone().spawn(async move {
            let asking = backoff::persist(|| self.has_other_readers(&queue), |_| ());
            let retention = match self.stop.run_until_cancelled(asking).await {
                Some(Ok(false)) => None,
                Some(Ok(true)) if self.retention.is_some() => self.retention,
                _ => {
                    let text = "a body stays stored, since the topic of this name may need it";
                    return tracing::warn!(%queue, "{text}; body_retention would limit that");
                }
            };
            for (copy, restoring) in held {
                if let Some(restoring) = restoring {
                    let _ = restoring.await;
                }
                self.release(copy, retention);
            }
        });
    }

    /// Where a queue is also the topic of its name, durable subscriptions get the same messages.
    async fn has_other_readers(&self, queue: &Destination) -> Result<bool> {
        if self.broker.capabilities().namespaces {
            return Ok(false);
        }
        let depth = self.broker.depth(&Destination::topic(queue.name())).await?;
        Ok(depth.is_some_and(|topic| topic.messages > 0))
    }

    /// Ends a copy's reference in the background, or trades it for a `retention`. It waits out a
    /// store that is away.
    fn release(&self, copy: Manifest, retention: Option<Duration>) {
        let Some(bodies) = self.bodies.clone() else { return };
        let stop = self.stop.clone();
        self.tasks.spawn(async move {
            let attempt = || async {
                if retention.is_some() {
                    bodies.refer(&copy, retention).await?;
                }
                bodies.release(&copy).await
            };
            let releasing = backoff::persist(attempt, |_| ());
            if !matches!(stop.run_until_cancelled(releasing).await, Some(Ok(()))) {
                tracing::warn!("cannot release a body that is no longer needed; it stays stored");
            }
        });
    }

    /// Runs `work` to its end, whether or not anybody waits for it.
    pub fn detach(&self, work: impl Future<Output = Result<()>> + Send + 'static) -> Confirmation {
        let task = self.tasks.spawn(work);
        let stopped = |_| Err(Reason::OutcomeUnknown.because("the server stopped; try again"));
        Box::pin(async move { task.await.unwrap_or_else(stopped) })
    }

    pub async fn close(&self) {
        self.tasks.close();
        let _ = timeout(CLOSE_LIMIT, self.tasks.wait()).await;
        self.broker.close().await;
        self.stop.cancel();
    }
}
