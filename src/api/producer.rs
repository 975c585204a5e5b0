use async_stream::try_stream;
use futures_util::StreamExt;
use tonic::{Request, Response, Streaming};

use super::{Api, Call, Reply, Responses, first_and_rest, open};
use crate::{
    access::{Caller, Right, Thing},
    error::{Error, Reason, Result},
    message::{Destination, MAX_FRAME_WEIGHT, Message},
    producer::{Pipeline, Sending},
    proto::{producer_service_server::ProducerService, send_stream_request::Frame, *},
    telemetry::{TraceContext, Watch},
};

/// How many requests of a Publish call may wait for their confirmation.
const MAX_PIPELINED: usize = 4096;

impl Api {
    async fn begin_send(
        &self,
        caller: &Caller,
        trace: Option<&TraceContext>,
        connection: &str,
        destination: &str,
        messages: Vec<Message>,
    ) -> Result<Sending> {
        let allowed = caller.check_messages(connection, destination, &messages);
        allowed.map_err(|error| error.for_all(messages.len()))?;
        let connection = self.context.connections.get(connection)?;
        let destination = Destination::parse_field(destination)?;
        if messages.iter().map(|message| message.id.len().max(64)).sum::<usize>() > MAX_FRAME_WEIGHT
        {
            let message = "their ids would not fit in one response; send fewer at once";
            return Err(Reason::LimitExceeded.because(message).at("messages"));
        }
        let connection = connection.way_to(&destination);
        self.context.producer.send_for(trace, connection, &destination, messages).await
    }
}

#[tonic::async_trait]
impl ProducerService for Api {
    type PublishStream = Responses<PublishResponse>;

    async fn send(&self, request: Request<SendRequest>) -> Reply<SendResponse> {
        let trace = TraceContext::of_call(request.metadata());
        let Call { caller, .. } = Call::of(&request)?;
        let (_, intake, SendRequest { connection, destination, messages }) = request.into_parts();
        let sending =
            self.begin_send(&caller, trace.as_ref(), &connection, &destination, messages).await?;
        drop(intake);
        Ok(Response::new(SendResponse { message_ids: sending.await? }))
    }

    async fn publish(
        &self,
        request: Request<Streaming<PublishRequest>>,
    ) -> Reply<Self::PublishStream> {
        enum Event {
            Confirmed(Result<Vec<String>>),
            Read(Option<Result<PublishRequest>>),
        }
        let (api, trace) = (self.clone(), TraceContext::of_call(request.metadata()));
        let (caller, mut requests) = self.requests(request)?;
        let responses = try_stream! {
            let mut sent = Pipeline::start();
            // Reported only after the confirmations of everything before it.
            let mut ending: Option<Result<()>> = None;
            while ending.is_none() || sent.unanswered() > 0 {
                let reading = ending.is_none() && sent.unanswered() < MAX_PIPELINED;
                let event = tokio::select! {
                    biased;
                    result = sent.next_answer(), if sent.unanswered() > 0 => Event::Confirmed(result),
                    request = requests.next(), if reading => Event::Read(request),
                };
                match event {
                    Event::Confirmed(ids) => yield PublishResponse { message_ids: ids? },
                    Event::Read(Some(Ok(PublishRequest { connection, destination, messages }))) => {
                        match api.begin_send(&caller, trace.as_ref(), &connection, &destination, messages).await {
                            Ok(sending) => sent.push(sending),
                            Err(error) => ending = Some(Err(error)),
                        }
                    }
                    Event::Read(end) => ending = Some(end.transpose().map(drop)),
                }
            }
            ending.transpose()?;
        };
        Ok(super::respond(responses))
    }

    async fn request(&self, request: Request<RequestRequest>) -> Reply<RequestResponse> {
        let trace = TraceContext::of_call(request.metadata());
        let Call { caller, .. } = Call::of(&request)?;
        let (_, intake, request) = request.into_parts();
        caller.check_field(Right::Send, &request.connection, &request.destination)?;
        let asking = self.consumers.request(&caller, request, trace, || drop(intake));
        Ok(Response::new(self.unless_stopped(&caller, asking).await?))
    }

    async fn send_stream(
        &self,
        request: Request<Streaming<SendStreamRequest>>,
    ) -> Reply<SendStreamResponse> {
        let trace = TraceContext::of_call(request.metadata());
        let (caller, requests) = self.requests(request)?;
        let (first, rest) = first_and_rest(requests).await?;
        let Some(Frame::Open(mut open)) = first.frame else {
            return Err(Error::invalid("open", "send Open first").into());
        };
        let allowed = caller.check_messages(&open.connection, &open.destination, &open.message);
        allowed.map_err(|error| error.at("open"))?;
        let connection = self.context.connections.get(&open.connection)?;
        let empty = || Error::invalid("frame", "give a chunk or Finish");
        let frames = rest.map(move |request| request?.frame.ok_or_else(empty));
        let frames = self.agents.of(connection).guard_upload(&open, frames)?;
        let connection = connection.for_sending();
        let to = Destination::parse_field(&open.destination)?;
        let message = std::slice::from_mut(open.message.get_or_insert_default());
        let mut watch = Watch::send(trace.as_ref(), connection, &to, message).untimed();
        let sent =
            self.context.producer.of_user(caller.name()).upload(connection, open, frames).await;
        sent.iter().for_each(|sent| watch.identify(&sent.message_id));
        watch.end(sent.as_ref().err());
        Ok(Response::new(sent?))
    }

    async fn get_upload(&self, request: Request<GetUploadRequest>) -> Reply<GetUploadResponse> {
        let (Call { caller, .. }, GetUploadRequest { connection, upload_id }) = open(request)?;
        if !caller.may(Right::Receive, Thing::PartOf(&connection)) {
            caller.check(Right::Send, Thing::PartOf(&connection))?;
        }
        let connection = self.context.connections.get(&connection)?.for_sending();
        let producer = self.context.producer.of_user(caller.name());
        Ok(Response::new(producer.upload_status(connection, &upload_id).await?))
    }
}
