//! The receiving end of a Forward call.

use std::sync::Arc;

use async_stream::try_stream;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::sync::{Mutex, oneshot};
use tokio_util::task::TaskTracker;

use super::{
    Agent,
    agent::paused,
    marks::Ledger,
    route::{Route, ToBroker},
    send_only::divert,
    windows::Windows,
};
use crate::{
    body::{self, Key},
    connection::Connection,
    error::{Confirmation, Error, Result, quote},
    message::{Destination, MAX_BATCH, Message},
    proto::{
        AgentActivity, Parcel,
        forward_request::Frame,
        forward_response::Frame as Answer,
        send_stream_request::{self, Finish},
    },
};

/// One sender's way into one connection.
pub(super) struct Inbox {
    pub agent: Arc<Agent>,
    pub connection: Arc<Connection>,
    sender: String,
    pub ledger: Arc<Mutex<Ledger>>,
    pub tasks: TaskTracker,
}

impl Agent {
    /// Answers the frames that follow a sender's Hello. `user` is empty on a server without users.
    pub fn receive<S: Stream<Item = Result<Frame>> + Send + Unpin + 'static>(
        self: &Arc<Self>,
        connection: &Arc<Connection>,
        user: &str,
        mut sender: String,
        tasks: TaskTracker,
        frames: S,
    ) -> Result<impl Stream<Item = Result<Answer>> + use<S>> {
        if Key::parse(&sender).is_none() {
            return Err(Error::invalid("hello.sender", "give 32 hexadecimal digits"));
        }
        if self.desk.lock().record.sender == sender {
            let message = "this connection forwards to itself; give its url another server";
            return Err(Error::invalid("hello.sender", message));
        }
        if !user.is_empty() {
            // Under another's name, a user could make that sender's messages look like repeats.
            sender = Key::digest(&[user.as_bytes(), sender.as_bytes()]).to_string();
        }
        let ledger = self.site.senders.ledger(&self.site.local.provider, &sender);
        let connection = connection.for_sending().clone();
        let inbox = Arc::new(Inbox { agent: self.clone(), connection, sender, ledger, tasks });
        inbox.check_running()?;
        Ok(inbox.serve(frames))
    }
}

impl Inbox {
    fn serve<S: Stream<Item = Result<Frame>> + Send + Unpin + 'static>(
        self: Arc<Self>,
        frames: S,
    ) -> impl Stream<Item = Result<Answer>> {
        try_stream! {
            yield Answer::Welcome(self.is_atomic());
            let (mut frames, mut windows) = (frames.peekable(), Windows::new(&self));
            loop {
                let taken = if let Some(taken) = windows.next_answer(&mut frames).await {
                    taken
                } else {
                    let Some(frame) = frames.next().await.transpose()? else { break };
                    self.check_running()?;
                    let Frame::Large(parcel) = frame else { Err(unexpected_frame())? };
                    match self.begin_large(&parcel).await {
                        Ok(Some(offset)) => {
                            yield Answer::ResumeOffset(offset);
                            let (body, rest) = split_body(frames);
                            let taken = self.large_route(&parcel).finish_large(parcel, body.boxed()).await;
                            match (taken, rest.now_or_never()) {
                                (Ok(()), Some(Ok(rest))) => {
                                    frames = rest;
                                    Ok(())
                                }
                                (taken, _) => {
                                    yield self.answer(taken)?;
                                    break;
                                }
                            }
                        }
                        other => other.map(drop),
                    }
                };
                let refused = taken.is_err();
                yield self.answer(taken)?;
                if refused {
                    break;
                }
            }
        }
    }

    fn answer(&self, taken: Result<()>) -> Result<Answer> {
        match taken {
            Ok(()) => Ok(Answer::Confirmed(true)),
            Err(cause) if cause.reason().is_refusal() => {
                if self.agent.settings().logging {
                    let (agent, sender) = (&self.agent.name, quote(&self.sender));
                    tracing::warn!(agent, %sender, %cause, "refused a forwarded message");
                }
                Ok(Answer::Refused(cause.to_string()))
            }
            Err(cause) => Err(cause),
        }
    }

    pub fn check_running(&self) -> Result<()> {
        match self.agent.pauses(AgentActivity::Receiving) {
            true => Err(paused(&self.agent.name, "receiving")),
            false => Ok(()),
        }
    }

    /// Whether the messages go to the broker that has the marks.
    pub fn is_atomic(&self) -> bool {
        Arc::ptr_eq(&self.connection.provider, &self.agent.site.local.provider)
    }

    pub fn route(&self, connection: Arc<Connection>) -> ToBroker {
        ToBroker { site: self.agent.site.clone(), connection, sender: self.sender.clone() }
    }

    /// Runs to its end, since the next call must find the marks as the broker has them.
    fn detach(&self, work: impl Future<Output = Result<()>> + Send + 'static) -> Confirmation {
        self.tasks
            .spawn(work)
            .map(|done| done.unwrap_or_else(|_| Err(Error::shutting_down())))
            .boxed()
    }

    async fn begin_large(&self, parcel: &Parcel) -> Result<Option<u64>> {
        if !self.ledger.lock().await.marks().await?.advance(parcel) {
            self.count(0, 1);
            return Ok(None);
        }
        self.route(self.connection.clone()).begin_large(parcel).await
    }

    /// Uploads the body, and then takes the message with its mark.
    fn large_route(self: &Arc<Self>, parcel: &Parcel) -> ToBroker {
        let (inbox, position) = (self.clone(), Parcel { message: None, ..parcel.clone() });
        self.route(divert(&self.connection, move |to, messages| {
            inbox.detach(inbox.clone().take_large(position.clone(), to.clone(), messages))
        }))
    }

    async fn take_large(
        self: Arc<Self>,
        position: Parcel,
        to: Destination,
        messages: Vec<Message>,
    ) -> Result<()> {
        let mut ledger = self.ledger.lock().await;
        let mut marks = ledger.marks().await?;
        let fresh = marks.advance(&position);
        if fresh && self.is_atomic() {
            ledger.commit(marks, messages.into_iter().map(|m| (to.clone(), m)).collect()).await?;
        } else if fresh {
            self.connection.provider.send(&to, messages).await?;
            ledger.commit(marks, Vec::new()).await?;
        }
        self.count(fresh.into(), (!fresh).into());
        Ok(())
    }

    pub fn count(&self, received: usize, duplicates: usize) {
        let status = &mut self.agent.desk.lock().status;
        status.received += received as u64;
        status.duplicates += duplicates as u64;
    }
}

fn unexpected_frame() -> Error {
    Error::invalid("frame", format!("give a large message, or a window of 1 to {MAX_BATCH}"))
}

/// The frames of one body, and then the call's other frames.
fn split_body<S: Stream<Item = Result<Frame>> + Send + Unpin + 'static>(
    frames: S,
) -> (impl Stream<Item = Result<send_stream_request::Frame>>, oneshot::Receiver<S>) {
    let (give_back, rest) = oneshot::channel();
    let body = stream::unfold(Some((frames, give_back)), async |reading| {
        let (mut frames, give_back) = reading?;
        Some(match frames.next().await {
            Some(Ok(Frame::Chunk(chunk))) => {
                (Ok(send_stream_request::Frame::Chunk(chunk)), Some((frames, give_back)))
            }
            Some(Ok(Frame::Finish(crc32c))) => {
                let _ = give_back.send(frames);
                (Ok(send_stream_request::Frame::Finish(Finish { crc32c: Some(crc32c) })), None)
            }
            // A broken call is no fault of the message.
            _ => (Err(body::unfinished()), None),
        })
    });
    (body, rest)
}
