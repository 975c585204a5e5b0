//! The queues and exchanges that stand for destinations.

use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    protocol::AMQPSoftError::{ACCESSREFUSED, NOTFOUND, PRECONDITIONFAILED, RESOURCELOCKED},
    types::{AMQPValue, FieldTable, MAX_SHORT_STRING_LENGTH, ShortString},
};

use super::wire::{Wire, failure, refusal};
use crate::{
    error::{Error, Reason, Result, quote},
    provider::{
        Backlog,
        remote::{missing, names},
    },
};

/// Never reached. With no limit at all, a quorum queue puts what is given back at its tail.
const DELIVERY_LIMIT: i32 = 2_000_000_000;
/// The broker cuts the text of a refusal to 255 characters, and ends the connection if those take
/// more than 255 bytes.
const MAX_UNICODE_NAME_BYTES: usize = 80;
/// One for each kind of exchange: `#` is everything on a topic exchange, and sends have no key.
const BINDING_KEYS: [&str; 2] = ["#", ""];

/// What a queue does with messages that are given back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A quorum queue, declared as triggerd declares them.
    Own,
    /// It puts them in their place, and does not count.
    Classic,
    /// It may be a quorum queue that drops them at a delivery limit.
    Unknown,
}

pub fn native_name(name: &str) -> ShortString {
    let short = name.len() <= MAX_UNICODE_NAME_BYTES;
    names::fit(name, MAX_SHORT_STRING_LENGTH, |c| !c.is_control() && (short || c.is_ascii())).into()
}

/// A durable name has no slash, so no two subscriptions share a queue.
pub fn queue_name(backlog: &Backlog) -> ShortString {
    let name = backlog.destination.name();
    match &backlog.durable {
        Some(durable) => native_name(&format!("triggerd.durable.{name}/{durable}")),
        None => native_name(name),
    }
}

pub fn shown(what: &str, name: &ShortString) -> String {
    format!("{what} {}", quote(name.as_str()))
}

/// How many messages are ready in a queue, and how many consumers it has.
pub async fn status(channel: &Channel, queue: &ShortString) -> lapin::Result<lapin::Queue> {
    let passive = QueueDeclareOptions::default().passive();
    channel.queue_declare(queue.clone(), passive, FieldTable::default()).await
}

/// The messages that are ready; `None` if there is no such queue.
pub async fn ready(wire: &Wire, queue: &ShortString) -> Result<Option<u64>> {
    match status(&wire.channel().await?, queue).await {
        Ok(status) => Ok(Some(status.message_count().into())),
        Err(cause) if refusal(&cause) == Some(&NOTFOUND) => Ok(None),
        Err(cause) => Err(failure(shown("look at the queue", queue))(cause)),
    }
}

pub async fn ensure_queue(wire: &Wire, queue: &ShortString, create: bool) -> Result<()> {
    let Err(cause) = status(&wire.channel().await?, queue).await else { return Ok(()) };
    match refusal(&cause) {
        // Another connection's exclusive queue, as a native requester has.
        Some(RESOURCELOCKED) => Ok(()),
        Some(NOTFOUND) if create => {
            let declared = declare(wire, queue, true, own_arguments()).await?;
            declared.map_err(failure(shown("create the queue", queue)))
        }
        Some(NOTFOUND) => Err(missing(shown("queue", queue))),
        _ => Err(failure(shown("look at the queue", queue))(cause)),
    }
}

pub async fn has_exchange(wire: &Wire, exchange: &ShortString) -> Result<bool> {
    let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
    match declare_exchange(&wire.channel().await?, exchange, passive).await {
        Ok(()) => Ok(true),
        Err(cause) if refusal(&cause) == Some(&NOTFOUND) => Ok(false),
        Err(cause) => Err(failure(shown("look at the exchange", exchange))(cause)),
    }
}

pub async fn ensure_exchange(wire: &Wire, exchange: &ShortString, create: bool) -> Result<()> {
    if has_exchange(wire, exchange).await? {
        return Ok(());
    } else if !create {
        return Err(missing(shown("exchange", exchange)));
    }
    let durable = ExchangeDeclareOptions { durable: true, ..Default::default() };
    let declared = declare_exchange(&wire.channel().await?, exchange, durable).await;
    declared.map_err(failure(shown("create the exchange", exchange)))
}

/// A queue that ends with the connection, if it is not deleted before.
pub async fn declare_private(channel: &Channel, queue: &ShortString) -> Result<()> {
    let options = QueueDeclareOptions::exclusive();
    let declared = channel.queue_declare(queue.clone(), options, of_type("classic")).await;
    declared.map(drop).map_err(failure(shown("create the queue", queue)))
}

pub async fn delete_queue(wire: &Wire, queue: &ShortString) -> Result<()> {
    let deleted = wire.channel().await?.queue_delete(queue.clone(), Default::default()).await;
    deleted.map(drop).map_err(failure(shown("delete the queue", queue)))
}

pub async fn bind(channel: &Channel, queue: &ShortString, exchange: &ShortString) -> Result<()> {
    for key in BINDING_KEYS {
        let (options, arguments) = Default::default();
        let bound =
            channel.queue_bind(queue.clone(), exchange.clone(), key.into(), options, arguments);
        bound.await.map_err(failure(shown("bind to the exchange", exchange)))?;
    }
    Ok(())
}

/// The protocol cannot show an existing queue's arguments, but the broker refuses a declaration
/// that differs from them, and changes nothing either way.
pub async fn kind(wire: &Wire, queue: &ShortString) -> Result<Kind> {
    let differs = |answer: &lapin::Result<()>, argument: &str| {
        let words = format!("inequivalent arg '{argument}'");
        answer.as_ref().is_err_and(|cause| cause.to_string().contains(&words))
    };
    let mut answer = declare(wire, queue, true, own_arguments()).await?;
    let transient = differs(&answer, "durable");
    if transient {
        answer = declare(wire, queue, false, of_type("classic")).await?;
    }
    if differs(&answer, "auto_delete") {
        // It would go, with its messages, whenever one consumer takes over from another.
        Err(unfit("the auto-delete queue", queue))
    } else if transient {
        Ok(Kind::Classic)
    } else if is_accepted(answer, queue)? {
        Ok(Kind::Own)
    } else if is_accepted(declare(wire, queue, true, of_type("classic")).await?, queue)? {
        Ok(Kind::Classic)
    } else {
        refuse_stream(wire, queue).await.map(|()| Kind::Unknown)
    }
}

/// A stream keeps no account of what was acknowledged, so its readers would miss messages.
async fn refuse_stream(wire: &Wire, queue: &ShortString) -> Result<()> {
    let mut arguments = FieldTable::default();
    arguments.insert("x-stream-offset".into(), AMQPValue::LongString("next".into()));
    let channel = wire.channel().await?;
    let consume = async {
        channel.basic_qos(1, Default::default()).await?;
        channel.basic_consume(queue.clone(), "".into(), Default::default(), arguments).await
    };
    match is_accepted(consume.await.map(drop), queue)? {
        true => Err(unfit("the stream", queue)),
        false => Ok(()),
    }
}

fn unfit(what: &str, queue: &ShortString) -> Error {
    let message =
        format!("consuming {} would lose messages; use a plain queue", shown(what, queue));
    Reason::Unsupported.because(message).at("destination")
}

fn is_accepted(answer: lapin::Result<()>, queue: &ShortString) -> Result<bool> {
    match answer {
        Ok(()) => Ok(true),
        Err(cause) if matches!(refusal(&cause), Some(PRECONDITIONFAILED | ACCESSREFUSED)) => {
            Ok(false)
        }
        Err(cause) => Err(failure(shown("look at the queue", queue))(cause)),
    }
}

/// The inner result is the broker's answer.
async fn declare(
    wire: &Wire,
    queue: &ShortString,
    durable: bool,
    arguments: FieldTable,
) -> Result<lapin::Result<()>> {
    let options = QueueDeclareOptions { durable, ..Default::default() };
    Ok(wire.channel().await?.queue_declare(queue.clone(), options, arguments).await.map(drop))
}

async fn declare_exchange(
    channel: &Channel,
    exchange: &ShortString,
    options: ExchangeDeclareOptions,
) -> lapin::Result<()> {
    let arguments = FieldTable::default();
    channel.exchange_declare(exchange.clone(), ExchangeKind::Fanout, options, arguments).await
}

fn of_type(kind: &str) -> FieldTable {
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
    arguments
}

fn own_arguments() -> FieldTable {
    let mut arguments = of_type("quorum");
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongInt(DELIVERY_LIMIT));
    arguments
}
