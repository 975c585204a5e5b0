//! Sessions and links, on fe2o3-amqp's transport and frames.
//!
//! The library's own links do not tell when a drain has ended, which a fetch must know. They also
//! buffer without a bound in bytes, and keep no message that they cannot decode.

mod channel;
mod handshake;
mod link;
mod state;

use std::{sync::Arc, time::Duration};

use fe2o3_amqp::{
    frames::amqp::{Frame, FrameBody},
    types::{
        definitions::{self, AmqpError, ErrorCondition, LinkError},
        performatives::Close,
    },
};
use futures_util::{SinkExt, StreamExt, stream::SplitSink, stream::SplitStream};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::{
    sync::{SetOnce, mpsc},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

pub use self::{
    channel::Channel,
    link::{Inbound, Outbound, Outcome},
    state::Delivery,
};
use self::{channel::Shared, handshake::Framed, state::State};
use crate::{
    error::{Error, Reason, Result, clip},
    provider::remote::{Settings, unavailable},
};

/// Frames are read and written this many at a time, with one wake-up and one flush.
const BURST: usize = 128;
/// More than a transfer's own fields take of a frame.
const TRANSFER_BYTES: usize = 200;

pub struct Connection {
    /// What the broker calls itself, in lower case.
    pub product: String,
    channel_max: u16,
    payload_bytes: usize,
    out: mpsc::UnboundedSender<Frame>,
    channels: Arc<Mutex<Channels>>,
    loss: Arc<SetOnce<Error>>,
    stop: CancellationToken,
}

/// By each side's own number. An entry stays until the broker has ended its session.
#[derive(Default)]
struct Channels {
    local: FxHashMap<u16, Arc<Shared>>,
    remote: FxHashMap<u16, u16>,
}

impl Connection {
    pub async fn open(settings: &Settings, hostname: String) -> Result<Self> {
        let (framed, open) = handshake::open(settings, hostname).await?;
        let (out, queued) = mpsc::unbounded_channel();
        let connection = Self {
            product: handshake::product(&open),
            channel_max: open.channel_max.0,
            payload_bytes: handshake::frame_bytes(&open) - TRANSFER_BYTES,
            out,
            channels: Arc::default(),
            loss: Arc::default(),
            stop: CancellationToken::new(),
        };
        let patience = open.idle_time_out.filter(|&millis| millis > 0).unwrap_or(u32::MAX);
        let heartbeat = Duration::from_millis(patience.into()) / 2;
        let (channels, loss) = (connection.channels.clone(), connection.loss.clone());
        let stop = connection.stop.clone();
        tokio::spawn(async move {
            let (sink, stream) = framed.split();
            let cause = tokio::select! {
                cause = read(stream, &channels) => cause,
                Err(cause) = write(sink, queued, heartbeat) => unavailable("reach the broker", cause),
                () = stop.cancelled() => Error::shutting_down(),
            };
            let mut channels = channels.lock();
            let _ = loss.set(cause.clone());
            channels
                .local
                .drain()
                .for_each(|(_, shared)| shared.change(|state| state.fail(&cause)));
        });
        Ok(connection)
    }

    /// Begins a session, and does not wait for the broker.
    pub fn begin(&self) -> Result<Channel> {
        let mut channels = self.channels.lock();
        if let Some(cause) = self.loss.get() {
            return Err(cause.clone());
        }
        let free = (0..=self.channel_max).find(|number| !channels.local.contains_key(number));
        let number = free.ok_or_else(|| {
            let most = u32::from(self.channel_max) + 1;
            Reason::TooMany.because(format!(
                "the broker allows {most} sessions on a connection, and each subscription or \
                 destination in use takes one; raise its limit"
            ))
        })?;
        let channel = Channel::new(State::begin(number, self.out.clone(), self.payload_bytes));
        channels.local.insert(number, channel.shared());
        Ok(channel)
    }

    pub async fn lost(&self) -> Error {
        self.loss.wait().await.clone()
    }

    /// Frees the socket, also if it is cancelled.
    pub async fn close(&self) {
        let _stop = self.stop.clone().drop_guard();
        let _ = self.out.send(Frame::new(0u16, FrameBody::Close(Close { error: None })));
        self.lost().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

async fn write(
    mut sink: SplitSink<Framed, Frame>,
    mut queued: mpsc::UnboundedReceiver<Frame>,
    heartbeat: Duration,
) -> Result<(), fe2o3_amqp::transport::Error> {
    let mut burst = Vec::new();
    loop {
        match timeout(heartbeat, queued.recv_many(&mut burst, BURST)).await {
            Ok(0) => return Ok(()),
            Ok(_) => {}
            Err(_) => burst.push(Frame::empty()),
        }
        for frame in burst.drain(..) {
            let last = matches!(frame.body, FrameBody::Close(_));
            sink.feed(frame).await?;
            if last {
                return sink.flush().await;
            }
        }
        sink.flush().await?;
    }
}

/// Hands frames to their sessions, and tells why the connection ended.
async fn read(stream: SplitStream<Framed>, channels: &Mutex<Channels>) -> Error {
    let mut bursts = stream.ready_chunks(BURST);
    while let Some(burst) = bursts.next().await {
        let mut touched: Vec<Arc<Shared>> = Vec::new();
        let mut channels = channels.lock();
        for frame in burst {
            let Frame { channel, body } = match frame {
                Ok(frame) => frame,
                Err(cause) => return unavailable("reach the broker", cause),
            };
            if let FrameBody::Close(close) = body {
                return unavailable("stay connected", fault("close", close.error));
            }
            let Some(shared) = channels.route(channel, &body) else { continue };
            shared.state.lock().handle(body);
            if !touched.iter().any(|other| Arc::ptr_eq(other, &shared)) {
                touched.push(shared);
            }
        }
        touched.iter().for_each(|shared| shared.changed.notify_waiters());
    }
    unavailable("reach the broker", "it closed the connection")
}

impl Channels {
    fn route(&mut self, channel: u16, body: &FrameBody) -> Option<Arc<Shared>> {
        match body {
            FrameBody::Begin(begin) => drop(self.remote.insert(channel, begin.remote_channel?)),
            FrameBody::End(_) => return self.local.remove(&self.remote.remove(&channel)?),
            _ => {}
        }
        self.local.get(self.remote.get(&channel)?).cloned()
    }
}

/// What the broker said with a `frame` that ends or refuses something.
pub fn fault(frame: &str, error: Option<definitions::Error>) -> Error {
    let Some(definitions::Error { condition, description, .. }) = error else {
        return Reason::BrokerUnavailable.because(format!("the broker sent {frame}"));
    };
    let reason = match condition {
        ErrorCondition::AmqpError(AmqpError::NotFound) => Reason::NotFound,
        ErrorCondition::AmqpError(AmqpError::UnauthorizedAccess) => Reason::PermissionDenied,
        ErrorCondition::AmqpError(AmqpError::InvalidField) => Reason::InvalidArgument,
        ErrorCondition::AmqpError(AmqpError::NotImplemented) => Reason::Unsupported,
        ErrorCondition::LinkError(LinkError::MessageSizeExceeded) => Reason::LimitExceeded,
        _ => Reason::BrokerUnavailable,
    };
    let said = description.unwrap_or_else(|| format!("{condition:?}"));
    // Artemis may go on to print a message with its properties.
    let said = said.split("Message(").next().unwrap_or_default();
    reason.because(format!("the broker says: {}", clip(said, 400).replace(char::is_control, " ")))
}
