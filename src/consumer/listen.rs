//! A Listen call: deliveries pushed under credit, and settlements coming back.
//!
//! The requests are read by a task of their own, so that a client that has stopped reading can
//! still settle.

use std::{mem, sync::Arc};

use async_stream::try_stream;
use futures_util::{Stream, StreamExt, stream::FuturesOrdered};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Consumer, Consumers,
    instance::{Call, MAX_IN_FLIGHT},
    settle::Act,
};
use crate::{
    access::Caller,
    error::{Error, Reason, Result, clip},
    message::{MAX_BATCH, dead_letter::Cause},
    proto::{DeadLetterReason, ListenRequest, ListenResponse, listen_response::Failure},
    receiver::Filled,
};

/// Smaller frames than the limit let the client work while the next is read.
const FRAME_BYTES: usize = 512 << 10;
/// Reading requests pauses while this many ids wait for their confirmation.
const MAX_UNCONFIRMED: usize = MAX_IN_FLIGHT;
const FAILURES_IN_A_FRAME: usize = 5000;

struct Listener {
    caller: Caller,
    consumer: Arc<Consumer>,
    id: u64,
    state: Mutex<State>,
    changed: Notify,
    _call: Call,
}

#[derive(Default)]
struct State {
    credit: usize,
    /// The most credit that the client has had open.
    appetite: usize,
    settled: u64,
    failures: Vec<Failure>,
    /// Set once every request has been read and answered.
    ending: Option<Result<()>>,
}

impl Consumers {
    /// Serves a Listen call whose first request is `first`.
    pub fn listen<R: Stream<Item = Result<ListenRequest>> + Send + Unpin + 'static>(
        self: &Arc<Self>,
        caller: Caller,
        first: ListenRequest,
        rest: R,
    ) -> Result<impl Stream<Item = Result<ListenResponse>> + Send + use<R>> {
        let consumer = self.for_taker(&caller, &first.consumer)?;
        let listener = Arc::new(Listener {
            _call: consumer.begin_call(),
            consumer,
            caller,
            id: rand::random(),
            state: Mutex::default(),
            changed: Notify::new(),
        });
        let requests = futures_util::stream::iter([Ok(first)]).chain(rest);
        let (consumers, reader, ended) = (self.clone(), listener.clone(), CancellationToken::new());
        let guard = ended.clone().drop_guard();
        self.context.tasks.spawn(async move {
            let ending = reader.read(&consumers, requests, ended).await;
            reader.state.lock().ending = Some(ending);
            reader.changed.notify_one();
        });
        Ok(try_stream! {
            let _guard = guard;
            let mut reported = 0;
            while let Some(response) = listener.next_response(&mut reported).await? {
                yield response;
                // The transport reads ahead while responses are ready, but stops polling once the
                // client's window is full. Pausing here keeps a stalled call from being left in
                // the middle of a wait, where it would hold demand and swallow others' wake-ups.
                tokio::task::yield_now().await;
            }
        })
    }
}

impl Listener {
    async fn read(
        &self,
        consumers: &Consumers,
        mut requests: impl Stream<Item = Result<ListenRequest>> + Unpin,
        ended: CancellationToken,
    ) -> Result<()> {
        let mut answers = FuturesOrdered::new();
        let (mut open, mut unconfirmed) = (true, 0);
        while open || !answers.is_empty() {
            tokio::select! {
                // Settlements that have arrived count even if the call has just ended.
                biased;
                Some((ids, results, settles)) = answers.next() => {
                    unconfirmed -= Vec::len(&ids);
                    self.record(ids, results, settles)?;
                }
                request = requests.next(), if open && unconfirmed < MAX_UNCONFIRMED => {
                    let Some(request) = request.transpose()? else {
                        open = false;
                        continue;
                    };
                    for (ids, act) in self.accept(request)? {
                        let results = consumers.act(&self.caller, &ids, &act);
                        let settles = !matches!(act, Act::Extend(_));
                        unconfirmed += ids.len();
                        answers.push_back(async move { (ids, results.await, settles) });
                    }
                }
                () = ended.cancelled() => break,
            }
        }
        Ok(())
    }

    /// Takes a request's credit, and returns what it asks to be done.
    fn accept(
        &self,
        request: ListenRequest,
    ) -> Result<impl Iterator<Item = (Vec<String>, Act)> + use<>> {
        if !request.consumer.is_empty() && request.consumer != self.consumer.name {
            let message = "a call listens to one consumer; open another call";
            return Err(Error::invalid("consumer", message));
        }
        let rejection = Cause::new(DeadLetterReason::Rejected, &request.reject_error);
        let acts = [
            (request.ack_ids, Act::Acknowledge),
            (request.release_ids, Act::Release),
            (request.reject_ids, Act::Reject(rejection)),
            (request.extend_ids, Act::Extend(None)),
        ];
        acts.iter().try_for_each(|(ids, _)| super::check_batch(ids))?;
        if request.credit > 0 {
            let mut state = self.state.lock();
            state.credit = state.credit.saturating_add(request.credit as usize);
            state.appetite = state.appetite.max(state.credit.min(MAX_BATCH));
            self.changed.notify_one();
        }
        Ok(acts.into_iter().filter(|(ids, _)| !ids.is_empty()))
    }

    fn record(&self, ids: Vec<String>, results: Vec<Result<()>>, settles: bool) -> Result<()> {
        let mut state = self.state.lock();
        state.settled += if settles { ids.len() as u64 } else { 0 };
        state.failures.extend(ids.iter().zip(results).filter_map(|(id, result)| {
            let reason = result.err()?.reason().name();
            Some(Failure { ack_id: clip(id, 64).to_owned(), reason })
        }));
        self.changed.notify_one();
        if state.failures.len() > 2 * MAX_IN_FLIGHT {
            let message = "too many failed settlements are unread; read the responses";
            return Err(Reason::TooMany.because(message));
        }
        Ok(())
    }

    /// `None` ends the call. `reported` is the count of settlements that the client has been told.
    async fn next_response(&self, reported: &mut u64) -> Result<Option<ListenResponse>> {
        let (consumer, receiver) = (&self.consumer, &self.consumer.receiver);
        let mut demand = receiver.demand(0);
        loop {
            let vacancy = consumer.vacancy.notified();
            let (credit, appetite, ending) = {
                let state = self.state.lock();
                (state.credit.min(MAX_BATCH), state.appetite, state.ending.clone())
            };
            let open = consumer.check_open();
            let mut response = self.news(reported);
            let mut wanted =
                if open.is_ok() && !matches!(ending, Some(Err(_))) { credit } else { 0 };
            let mut drained = wanted == 0;
            if wanted > 0 && response.as_ref().is_none_or(|news| news.failures.is_empty()) {
                receiver.set_appetite(appetite);
                consumer.requeue_broken();
                if ending.is_some() {
                    // A cancelled call looks half-closed at first. This lets the transport drop it.
                    tokio::task::yield_now().await;
                    demand.set(wanted);
                    drained = !matches!(consumer.fill(wanted).await, Ok(Filled::Enough));
                }
                let bytes = consumer.budget.charge().allowance().min(FRAME_BYTES);
                match consumer.lend(wanted, bytes, Some(self.id)) {
                    Ok(deliveries) if deliveries.is_empty() => {}
                    Ok(deliveries) => {
                        self.state.lock().credit -= deliveries.len();
                        let news = ListenResponse { settled: *reported, ..Default::default() };
                        response.get_or_insert(news).deliveries = deliveries;
                    }
                    Err(_) => (wanted, drained) = (0, true),
                }
            }
            match ending {
                _ if response.is_some() => return Ok(response),
                Some(ending) if drained => return ending.map(|()| None),
                Some(_) => continue,
                // While the server drains, the client may still settle what it holds.
                None if open.is_err() && !self.holds_any() => return open.map(|()| None),
                None => demand.set(wanted),
            }
            tokio::select! {
                () = self.changed.notified() => {}
                () = receiver.options().taker.notified(), if wanted > 0 => {}
                () = vacancy => {}
                () = consumer.closing.cancelled(), if open.is_ok() => {}
            }
        }
    }

    /// The answers to settlements that the client has not been told.
    fn news(&self, reported: &mut u64) -> Option<ListenResponse> {
        let mut state = self.state.lock();
        let count = state.failures.len().min(FAILURES_IN_A_FRAME);
        let failures: Vec<_> = state.failures.drain(..count).collect();
        // A settlement counts as durable unless reported, so the count waits for its failures.
        let settled = if state.failures.is_empty() { state.settled } else { *reported };
        (mem::replace(reported, settled) != settled || count > 0).then(|| ListenResponse {
            deliveries: Vec::new(),
            settled,
            failures,
        })
    }

    fn holds_any(&self) -> bool {
        let mine = Some(self.id);
        self.consumer
            .with_books(|books| books.ledger.lent.iter().any(|(_, lent)| lent.listener == mine))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let consumer = &self.consumer;
        consumer.with_books(|books| {
            consumer.release(books.ledger.end_if(|lent| lent.listener == Some(self.id)));
        });
    }
}
