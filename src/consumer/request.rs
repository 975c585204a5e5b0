//! Sending a message and waiting for its reply.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{Consumer, Consumers};
use crate::{
    access::Caller,
    error::{Error, Reason, Result},
    message::{Destination, prepare, time},
    proto::{self, AckMode, RequestRequest, RequestResponse},
    telemetry::TraceContext,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

impl Consumers {
    /// The reply comes on a topic of its own, so that it needs no correlation id to be found, and
    /// one that comes too late leaves nothing behind. `admitted` is called once the byte budget
    /// counts the request.
    pub async fn request(
        self: &Arc<Self>,
        caller: &Caller,
        request: RequestRequest,
        trace: Option<TraceContext>,
        admitted: impl FnOnce(),
    ) -> Result<RequestResponse> {
        let connection = self.context.connections.get(&request.connection)?;
        connection.check_takes_sends()?;
        let destination = Destination::parse_field(&request.destination)?;
        let timeout = time::duration("timeout", request.timeout)?.unwrap_or(DEFAULT_TIMEOUT);
        let missing = || Error::invalid("message", "give the message to send");
        let mut message = request.message.ok_or_else(missing)?;
        if !message.reply_to.is_empty() {
            return Err(Error::invalid("message.reply_to", "the server sets this; leave it empty"));
        }
        message.reply_to = Destination::reply().to_string();
        prepare(&mut message, time::timestamp(time::now_millis()))
            .map_err(|error| error.at("message"))?;
        let answered = CancellationToken::new();
        let guard = answered.clone().drop_guard();
        let definition = proto::Consumer {
            connection: request.connection,
            destination: message.reply_to.clone(),
            ack_mode: AckMode::Auto.into(),
            ..Default::default()
        };
        let inbox: Arc<Consumer> = self.start_unnamed(definition, answered)?;
        inbox.give_to(caller);
        inbox.receiver.attached().await?;
        let sending = self
            .context
            .producer
            .send_for(trace.as_ref(), connection, &destination, vec![message])
            .await?;
        admitted();
        let message_id = sending.await?.pop().unwrap_or_default();
        let Some(reply) = inbox.receive(1, Some(timeout)).await?.pop() else {
            let waited = humantime::format_duration(timeout);
            let message =
                format!("no reply came in {waited}; the request was sent and may still be handled");
            return Err(Reason::ReplyTimeout.because(message).with("message_id", message_id));
        };
        if reply.body_omitted {
            // The caller reads it by its ack id; the consumer ends once it is idle.
            guard.disarm();
        }
        Ok(RequestResponse { message_id, reply: Some(reply) })
    }
}
