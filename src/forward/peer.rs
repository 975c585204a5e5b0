//! The route to another triggerd.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};
use tokio::{
    sync::{mpsc, oneshot},
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Streaming;

use super::route::Route;
use crate::{
    error::{Confirmation, Error, Reason, Result},
    producer::BodyFrames,
    proto::{
        ForwardRequest, ForwardResponse, Parcel,
        forward_request::{Frame, Hello, Window},
        forward_response::Frame as Answer,
        forward_service_client::ForwardServiceClient,
        send_stream_request,
    },
    transport::Target,
};

const WELCOME_LIMIT: Duration = Duration::from_secs(20);

type Asker = oneshot::Sender<Result<Answer>>;

/// One Forward call.
pub struct ToPeer {
    requests: mpsc::Sender<ForwardRequest>,
    askers: mpsc::UnboundedSender<Asker>,
    listening: AbortOnDropHandle<()>,
}

impl ToPeer {
    /// Also tells whether the far side drops every repeat.
    pub async fn open(target: &Target, hello: Hello) -> Result<(Self, bool)> {
        let opening = async {
            let unreachable = |cause| broken(format!("{}: {cause}", target.address));
            let channel = target.connect().await.map_err(unreachable)?;
            let (requests, queued) = mpsc::channel(1);
            let mut client = ForwardServiceClient::new(channel);
            let call = client.forward(ReceiverStream::new(queued)).await;
            let answers = call.map_err(|status| broken(status.message()))?.into_inner();
            let (askers, asking) = mpsc::unbounded_channel();
            let listening = AbortOnDropHandle::new(tokio::spawn(listen(answers, asking)));
            let peer = Self { requests, askers, listening };
            let answer = peer.expect();
            peer.tell(Frame::Hello(hello)).await;
            match answer.await? {
                Answer::Welcome(exactly_once) => Ok((peer, exactly_once)),
                _ => Err(out_of_turn()),
            }
        };
        timeout(WELCOME_LIMIT, opening).await.unwrap_or_else(|_| Err(broken("it does not answer")))
    }

    /// The next answer that nobody waits for yet.
    fn expect(&self) -> impl Future<Output = Result<Answer>> + use<> {
        let (asker, answer) = oneshot::channel();
        let _ = self.askers.send(asker);
        answer.map(|answer| answer.unwrap_or_else(|_| Err(broken("the call has ended"))))
    }

    /// A call that has ended shows in its answers.
    async fn tell(&self, frame: Frame) {
        tokio::select! {
            _ = self.requests.send(ForwardRequest { frame: Some(frame) }) => {}
            () = self.askers.closed() => {}
        }
    }
}

#[async_trait]
impl Route for ToPeer {
    fn is_spent(&self) -> bool {
        self.listening.is_finished()
    }

    async fn start(&mut self, parcels: Vec<Parcel>) -> Result<Confirmation> {
        let answer = self.expect();
        self.tell(Frame::Window(Window { parcels })).await;
        Ok(answer.map(confirmed).boxed())
    }

    async fn begin_large(&mut self, parcel: &Parcel) -> Result<Option<u64>> {
        let answer = self.expect();
        self.tell(Frame::Large(parcel.clone())).await;
        match answer.await {
            Ok(Answer::ResumeOffset(offset)) => Ok(Some(offset)),
            other => confirmed(other).map(|()| None),
        }
    }

    async fn finish_large(&mut self, _: Parcel, mut frames: BodyFrames) -> Result<()> {
        let sending = async {
            while let Some(frame) = frames.next().await {
                self.tell(match frame? {
                    send_stream_request::Frame::Chunk(chunk) => Frame::Chunk(chunk),
                    send_stream_request::Frame::Finish(end) => Frame::Finish(end.crc32c()),
                    send_stream_request::Frame::Open(_) => return Err(out_of_turn()),
                })
                .await;
            }
            Ok(())
        };
        tokio::try_join!(self.expect().map(confirmed), sending).map(drop)
    }
}

/// Gives each answer to the asker whose turn it is, until the call ends.
async fn listen(
    mut answers: Streaming<ForwardResponse>,
    mut askers: mpsc::UnboundedReceiver<Asker>,
) {
    let cause = loop {
        match answers.message().await {
            Ok(Some(ForwardResponse { frame: Some(answer) })) => match askers.recv().await {
                Some(asker) => drop(asker.send(Ok(answer))),
                None => return,
            },
            Ok(_) => break broken("it ended the call"),
            Err(status) => break broken(status.message()),
        }
    };
    askers.close();
    while let Some(asker) = askers.recv().await {
        let _ = asker.send(Err(cause.clone()));
    }
}

fn confirmed(answer: Result<Answer>) -> Result<()> {
    match answer? {
        Answer::Confirmed(true) => Ok(()),
        Answer::Refused(cause) => {
            Err(Reason::InvalidArgument.because(format!("the far side refused it: {cause}")))
        }
        _ => Err(out_of_turn()),
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Reason::BrokerUnavailable.because(format!("the call to the far side failed: {cause}"))
}

fn out_of_turn() -> Error {
    broken("its answer does not fit the request")
}
