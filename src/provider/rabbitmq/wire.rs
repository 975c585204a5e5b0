//! One connection to the broker, and what its errors mean.

use std::{fmt::Display, io, pin::pin, time::Duration};

use futures_util::StreamExt;
use lapin::{
    AsyncTcpStream, Channel, Connection, ConnectionProperties, ErrorKind, Event,
    protocol::{AMQPErrorKind, AMQPSoftError, constants::REPLY_SUCCESS},
    uri::{AMQPUri, AMQPUserInfo, SASLMechanism},
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::socket::{self, Stream};
use crate::{
    error::{Error, Reason, Result},
    provider::remote::{Credentials, Settings, unavailable},
};

const PORT: u16 = 5672;
const TLS_PORT: u16 = 5671;
/// Not every change of state comes with an event.
const WATCH_EVERY: Duration = Duration::from_secs(1);
const GOODBYE_LIMIT: Duration = Duration::from_secs(1);

pub struct Wire {
    connection: Connection,
    /// Ends the socket. The library writes nothing to a blocked connection, not even its goodbye,
    /// and would keep the socket and a thread until the alarm ends.
    plug: DropGuard,
}

impl Wire {
    /// `name` is what the broker's tools show.
    pub async fn connect(settings: &Settings, name: &str) -> Result<Self> {
        let secure = settings.url.scheme() == "rabbitmqs";
        let socket = settings.dial(if secure { TLS_PORT } else { PORT }, secure).await?;
        let plug = CancellationToken::new().drop_guard();
        let stream = Mutex::new(Some(Stream::new(socket, plug.token().clone())));
        let hand_over = async move |_, _| {
            let stream = stream.lock().take().map(AsyncTcpStream::Plain);
            stream.ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected).into())
        };
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let connected =
            Connection::connector(uri(settings), socket::runtime(), hand_over, properties);
        let connection =
            connected.await.map_err(|cause| unavailable("log in to RabbitMQ", cause))?;
        Ok(Self { connection, plug })
    }

    pub async fn channel(&self) -> Result<Channel> {
        self.connection.create_channel().await.map_err(failure("open a channel"))
    }

    /// The largest frame, which must hold all of a message's headers.
    pub fn frame_bytes(&self) -> usize {
        self.connection.configuration().frame_max() as usize
    }

    pub fn health(&self) -> Result<()> {
        match self.connection.status().blocked() {
            false => Ok(()),
            true => Err(Reason::BrokerUnavailable.because(
                "RabbitMQ has raised a memory or disk alarm, and takes no messages until it ends",
            )),
        }
    }

    /// Waits until an alarm holds up the connection.
    pub async fn stalled(&self) -> Error {
        loop {
            sleep(WATCH_EVERY).await;
            if let Err(alarm) = self.health() {
                return alarm;
            }
        }
    }

    pub async fn lost(&self) -> Error {
        let mut events = pin!(self.connection.events_listener());
        let mut cause = None;
        while self.connection.status().connected() {
            // A channel's error comes this way too.
            cause = match timeout(WATCH_EVERY, events.next()).await {
                Ok(Some(Event::Error(cause))) => Some(cause.to_string()),
                Ok(None) => break,
                _ => None,
            };
        }
        unavailable("reach the broker", cause.as_deref().unwrap_or("the connection was closed"))
    }

    pub async fn close(&self) {
        if self.health().is_ok() {
            let _ = timeout(GOODBYE_LIMIT, self.connection.close(REPLY_SUCCESS, "".into())).await;
        }
        self.plug.token().cancel();
    }
}

/// What the library needs once it has a socket.
fn uri(settings: &Settings) -> AMQPUri {
    let vhost = Some(settings.path()).filter(|path| !path.is_empty()).unwrap_or("/".into());
    let mut uri = AMQPUri { vhost, ..AMQPUri::default() };
    // The broker gives up after two silent intervals. Shorter ones end connections that are well.
    uri.query.heartbeat = Some((settings.lease.as_secs() / 2).clamp(5, 60) as u16);
    match settings.credentials() {
        Some(Credentials { username, password }) => {
            uri.authority.userinfo = AMQPUserInfo { username, password };
        }
        None if settings.tls.identity.is_some() => {
            uri.query.auth_mechanism = Some(SASLMechanism::External);
        }
        None => {}
    }
    uri
}

/// Why the broker closed a channel, if it did.
pub fn refusal(error: &lapin::Error) -> Option<&AMQPSoftError> {
    match error.kind() {
        ErrorKind::ProtocolError(error) => match error.kind() {
            AMQPErrorKind::Soft(refusal) => Some(refusal),
            AMQPErrorKind::Hard(_) => None,
        },
        _ => None,
    }
}

/// The error of a call that wrote no message.
pub fn failure(action: impl Display) -> impl FnOnce(lapin::Error) -> Error {
    move |cause| match refusal(&cause) {
        Some(AMQPSoftError::ACCESSREFUSED) => {
            Reason::PermissionDenied.because(format!("cannot {action}: {cause}"))
        }
        _ => unavailable(action, cause),
    }
}

/// Waits for the broker's answer. A channel that is dropped closes too, but later.
pub async fn close_channel(channel: &Channel) {
    let _ = channel.close(REPLY_SUCCESS, "".into()).await;
}
