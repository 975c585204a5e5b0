//! From a socket to an open connection.

use std::{fmt::Display, time::Duration};

use fe2o3_amqp::{
    connection::{Connection, OpenError},
    frames::amqp::{Frame, FrameBody},
    sasl_profile::SaslProfile,
    transport::{Transport, protocol_header::ProtocolHeaderCodec},
    types::{
        performatives::{ChannelMax, MaxFrameSize, Open},
        primitives::{Symbol, Value},
        states::ConnectionState,
    },
};
use futures_util::{SinkExt, StreamExt};
use tokio_util::codec::{FramedRead, FramedWrite};

use super::fault;
use crate::{
    error::{Error, Result},
    message::random_token,
    provider::remote::{Credentials, Settings, Socket, unavailable},
};

pub type Framed = Transport<Box<dyn Socket>, Frame>;

const FRAME_BYTES: u32 = 128 << 10;
/// Every peer takes frames of this size.
const LEAST_FRAME_BYTES: u32 = 512;
/// A broker that sends nothing for this long, not even a heartbeat, is dead.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

/// Returns the broker's `Open` too.
pub async fn open(settings: &Settings, hostname: String) -> Result<(Framed, Open)> {
    let secure = settings.url.scheme() == "amqps";
    let socket = settings.dial(if secure { 5671 } else { 5672 }, secure).await?;
    let profile = match settings.credentials() {
        Some(Credentials { username, password }) => SaslProfile::Plain { username, password },
        None if settings.tls.identity.is_some() => SaslProfile::External,
        None => SaslProfile::Anonymous,
    };
    let mut framed = log_in(socket, profile).await.map_err(|cause| match cause {
        OpenError::SaslError { .. } => failed("the broker refused the user name or password"),
        other => failed(other),
    })?;
    let ours = Open {
        container_id: format!("triggerd-{}", random_token()),
        hostname: Some(hostname),
        max_frame_size: MaxFrameSize(FRAME_BYTES),
        channel_max: ChannelMax(u16::MAX),
        idle_time_out: Some(SILENCE_LIMIT.as_millis() as u32 / 2),
        outgoing_locales: None,
        incoming_locales: None,
        offered_capabilities: None,
        desired_capabilities: None,
        properties: None,
    };
    framed.set_decoder_max_frame_size(FRAME_BYTES as usize);
    framed.send(Frame::new(0u16, FrameBody::Open(ours))).await.map_err(failed)?;
    match framed.next().await.transpose().map_err(failed)?.map(Frame::into_body) {
        Some(FrameBody::Open(theirs)) => {
            framed.set_encoder_max_frame_size(frame_bytes(&theirs));
            Ok((framed, theirs))
        }
        Some(FrameBody::Close(close)) => Err(failed(fault("close", close.error))),
        _ => Err(failed("the broker did not open the connection")),
    }
}

async fn log_in(socket: Box<dyn Socket>, profile: SaslProfile) -> Result<Framed, OpenError> {
    let (reader, writer) = tokio::io::split(socket);
    let writer = FramedWrite::new(writer, ProtocolHeaderCodec::new());
    let reader = FramedRead::with_capacity(reader, ProtocolHeaderCodec::new(), 32 << 10);
    let mut sasl = Transport::negotiate_sasl_header(writer, reader).await?;
    Connection::builder().container_id("").negotiate_sasl(&mut sasl, profile).await?;
    let (writer, reader) = sasl.into_framed_codec();
    let mut writer = writer.map_encoder(|_| ProtocolHeaderCodec::new());
    writer.set_backpressure_boundary(FRAME_BYTES as usize);
    let reader = reader.map_decoder(|_| ProtocolHeaderCodec::new());
    let mut state = ConnectionState::Start;
    Ok(Transport::negotiate_amqp_header(writer, reader, &mut state, Some(SILENCE_LIMIT)).await?)
}

/// The largest frame that we send.
pub fn frame_bytes(theirs: &Open) -> usize {
    theirs.max_frame_size.0.clamp(LEAST_FRAME_BYTES, FRAME_BYTES) as usize
}

pub fn product(theirs: &Open) -> String {
    match theirs.properties.as_ref().and_then(|all| all.get(&Symbol::from("product"))) {
        Some(Value::String(name) | Value::Symbol(Symbol(name))) => name.to_lowercase(),
        _ => String::new(),
    }
}

fn failed(cause: impl Display) -> Error {
    unavailable("open an AMQP 1.0 connection", cause)
}
