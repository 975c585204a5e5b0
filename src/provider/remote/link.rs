//! The task that keeps a broker connected.

use std::{mem, sync::Arc, time::Duration};

use tokio::{
    sync::{SetOnce, watch},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Broker, Session, in_time, unavailable};
use crate::{
    backoff,
    error::{Error, Reason, Result},
};

const CONNECT_LIMIT: Duration = Duration::from_secs(10);
const CLOSE_LIMIT: Duration = Duration::from_secs(2);

/// One generation of the connection.
pub(super) struct Live {
    pub session: Arc<dyn Session>,
    loss: SetOnce<Error>,
}

/// `None` until the first attempt to connect ends.
type State = Option<Result<Arc<Live>>>;

#[derive(Clone)]
pub(super) struct Link(watch::Receiver<State>);

impl Live {
    /// Cancel-safe.
    pub async fn lost(&self) -> Error {
        self.loss.wait().await.clone()
    }

    /// Makes a call that ends with the connection, or with the broker's time to answer.
    pub async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            answer = in_time(call) => answer,
            cause = self.lost() => Err(cause),
        }
    }
}

impl Link {
    /// The link, and the task that serves it until `stop`.
    pub fn new(
        broker: Arc<dyn Broker>,
        stop: CancellationToken,
    ) -> (Self, impl Future<Output = ()>) {
        let (state, link) = watch::channel(None);
        (Self(link), run(broker, state, stop))
    }

    /// Waits only for the first attempt.
    pub async fn live(&self) -> Result<Arc<Live>> {
        let mut state = self.0.clone();
        let known = state.wait_for(Option::is_some).await.ok().and_then(|known| known.clone());
        known.unwrap_or_else(|| Err(Error::shutting_down()))
    }

    pub fn health(&self) -> Result<()> {
        match &*self.0.borrow() {
            Some(Ok(live)) => live.session.health(),
            Some(Err(cause)) => Err(cause.clone()),
            None => Err(Reason::BrokerUnavailable.because("still connecting to the broker")),
        }
    }
}

async fn run(broker: Arc<dyn Broker>, state: watch::Sender<State>, stop: CancellationToken) {
    let provider = broker.name();
    let mut pacing = backoff::Reconnection::default();
    // Whether the log last said so. A connection that keeps breaking must not fill it.
    let mut said_connected = false;
    while let Some(attempt) = stop.run_until_cancelled(connect(&*broker)).await {
        let (cause, since) = match attempt {
            Ok(session) => {
                if !mem::replace(&mut said_connected, true) {
                    tracing::info!(provider, "connected to the broker");
                }
                let since = Instant::now();
                (serve(session, &state, &stop).await, since)
            }
            Err(cause) => (cause, Instant::now()),
        };
        let (delay, news) = pacing.handle_failure(&cause, since.elapsed());
        if news && !stop.is_cancelled() {
            said_connected = false;
            tracing::warn!(provider, %cause, "not connected to the broker; retrying");
        }
        state.send_replace(Some(Err(cause)));
        stop.run_until_cancelled(sleep(delay)).await;
    }
    state.send_replace(Some(Err(Error::shutting_down())));
}

async fn connect(broker: &dyn Broker) -> Result<Arc<dyn Session>> {
    let late = |_| Err(unavailable("connect", format_args!("no answer in {CONNECT_LIMIT:?}")));
    timeout(CONNECT_LIMIT, broker.connect()).await.unwrap_or_else(late).map_err(passing)
}

/// Runs one connection to its end, and tells why it ended.
async fn serve(
    session: Arc<dyn Session>,
    state: &watch::Sender<State>,
    stop: &CancellationToken,
) -> Error {
    let live = Arc::new(Live { session, loss: SetOnce::new() });
    state.send_replace(Some(Ok(live.clone())));
    let lost = stop.run_until_cancelled(live.session.lost()).await;
    let cause = lost.map_or_else(Error::shutting_down, passing);
    state.send_replace(Some(Err(cause.clone())));
    let _ = live.loss.set(cause.clone());
    let _ = timeout(CLOSE_LIMIT, live.session.close()).await;
    cause
}

/// Even a refused password may be put right at the broker, so nobody should give up on it.
fn passing(cause: Error) -> Error {
    Reason::BrokerUnavailable.because(cause.to_string())
}
