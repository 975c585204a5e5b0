//! One connection, which is never repaired.
//!
//! The library cannot be told not to reconnect, and would then send what it had queued, behind a
//! gap. So it runs on a thread of its own, which ends with the connection. Loops over many messages
//! run there too, where they fill whole writes and wake no other thread.

use std::{
    future::pending,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use async_nats::{Client, ConnectOptions, Event, RequestErrorKind, ServerError, Subject};
use bytes::Bytes;
use tokio::{
    runtime::{Builder, Handle},
    sync::{broadcast, oneshot},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::AbortOnDropHandle,
};

use super::client;
use crate::{
    error::{Error, Reason, Result, quote},
    provider::remote::{Settings, unavailable},
};

/// The library drops what does not fit. Our own credit and budget are the real bound.
const INBOX_MESSAGES: usize = 1 << 20;
const DENIALS_KEPT: usize = 256;

/// Work on the connection's thread. It ends when this is dropped, and with the connection.
pub type Task<T> = AbortOnDropHandle<Result<T>>;

pub struct Wire {
    pub client: Client,
    runtime: Handle,
    signals: Arc<Signals>,
    freed: CancellationToken,
    _end: DropGuard,
}

struct Signals {
    ended: CancellationToken,
    /// What the server said before it hung up.
    farewell: OnceLock<String>,
    denials: broadcast::Sender<String>,
}

impl Wire {
    pub async fn open(settings: &Settings) -> Result<Arc<Self>> {
        let signals = Arc::new(Signals {
            ended: CancellationToken::new(),
            farewell: OnceLock::new(),
            denials: broadcast::Sender::new(DENIALS_KEPT),
        });
        let (options, settings) = (signals.attach(client::options(settings)?), settings.clone());
        let (ended, freed) = (signals.ended.clone(), CancellationToken::new());
        let (end, freeing) = (ended.clone().drop_guard(), freed.clone().drop_guard());
        let (answer, answered) = oneshot::channel();
        let serve = move || {
            let runtime = match Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime,
                Err(cause) => return drop(answer.send(Err(unavailable("connect", cause)))),
            };
            runtime.block_on(ended.run_until_cancelled(async {
                let client = client::connect_with(options, &settings).await;
                let _ = answer.send(client.map(|client| (client, Handle::current())));
                pending::<()>().await;
            }));
            runtime.shutdown_background();
            drop(freeing);
        };
        let thread = thread::Builder::new().name("nats".into());
        thread.spawn(serve).map_err(|cause| unavailable("connect", cause))?;
        let (client, runtime) = answered.await.map_err(gone)??;
        Ok(Arc::new(Self { client, runtime, signals, freed, _end: end }))
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Task<T> {
        AbortOnDropHandle::new(self.runtime.spawn(work))
    }

    /// `None` if nothing listens on the subject.
    pub async fn request(&self, subject: Subject, payload: Bytes) -> Result<Option<Bytes>> {
        let denial = self.denial(&subject);
        tokio::select! {
            answer = self.client.request(subject, payload) => match answer {
                Ok(answer) => Ok(Some(answer.payload)),
                Err(cause) if cause.kind() == RequestErrorKind::NoResponders => Ok(None),
                Err(cause) => Err(gone(cause)),
            },
            denial = denial => Err(denial),
        }
    }

    /// Waits until the server forbids a message to `subject` that is sent after this call.
    pub fn denial(&self, subject: &str) -> impl Future<Output = Error> + Send + use<> {
        let (mut denials, subject) = (self.signals.denials.subscribe(), subject.to_owned());
        async move {
            loop {
                match denials.recv().await {
                    Ok(text) if text.contains(&format!("Publish to {subject:?}")) => break,
                    Err(broadcast::error::RecvError::Closed) => pending().await,
                    _ => {}
                }
            }
            let message = format!("this NATS user may not publish to {}", quote(&subject));
            Reason::PermissionDenied.because(message)
        }
    }

    pub fn is_lost(&self) -> bool {
        self.signals.ended.is_cancelled()
    }

    pub async fn lost(&self) -> Error {
        self.signals.ended.cancelled().await;
        self.signals.farewell.get().map_or_else(|| gone(()), |said| unavailable("use NATS", said))
    }

    pub async fn close(&self) {
        self.signals.ended.cancel();
        self.freed.cancelled().await;
    }
}

impl Signals {
    fn attach(self: &Arc<Self>, options: ConnectOptions) -> ConnectOptions {
        let (signals, ended, tried) = (self.clone(), self.ended.clone(), AtomicBool::new(false));
        options
            .request_timeout(None)
            .subscription_capacity(INBOX_MESSAGES)
            .event_callback(move |event| {
                signals.handle_event(event);
                async {}
            })
            // Asked before every attempt. Events can be dropped, and this cannot.
            .reconnect_delay_callback(move |_| {
                if !tried.swap(true, Ordering::Relaxed) {
                    return Duration::ZERO;
                }
                ended.cancel();
                Duration::MAX
            })
    }

    fn handle_event(&self, event: Event) {
        match event {
            Event::ServerError(ServerError::Other(text)) if text.starts_with("Permissions") => {
                drop(self.denials.send(text));
            }
            Event::ServerError(cause) => drop(self.farewell.set(cause.to_string())),
            _ => {}
        }
    }
}

/// Stands for any error of the library or a [`Task`] that only the connection's end can cause.
pub fn gone<E>(_: E) -> Error {
    unavailable("reach NATS", "the connection was lost")
}
