//! Publishing on a channel of its own, with confirms.

use std::sync::{
    Arc, LazyLock,
    atomic::{AtomicI64, Ordering},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use lapin::{
    BasicProperties, Channel, Confirmation as Answer,
    options::BasicPublishOptions,
    protocol::{AMQPSoftError, basic::gen_properties},
    types::ShortString,
};
use tokio::sync::oneshot;

use super::{
    codec,
    session::Client,
    started,
    topology::shown,
    wire::{failure, refusal},
};
use crate::{
    error::{Confirmation, Error, Reason, Result},
    message::Message,
    provider::{
        MAX_EXPANSION,
        remote::{Sender, missing, unavailable, unconfirmed},
    },
};

/// What a content header's frame takes besides the properties.
const HEADER_FRAMING: usize = 20;

pub enum Route {
    /// A message that it does not get is a failure.
    Queue(ShortString),
    /// A queue that may be gone.
    Reply(ShortString),
    Exchange(ShortString),
}

pub struct Publisher {
    outlet: Arc<Outlet>,
    /// Told once the latest batch has its answers, unless a message has been returned.
    all_routed: Option<oneshot::Receiver<()>>,
}

struct Outlet {
    client: Client,
    channel: Channel,
    route: Route,
}

impl Publisher {
    pub async fn open(client: &Client, route: Route) -> Result<Self> {
        client.publishing.health()?;
        let opening = async {
            let channel = client.publishing.channel().await?;
            channel
                .confirm_select(Default::default())
                .await
                .map_err(failure("ask for confirms"))?;
            Ok::<_, Error>(channel)
        };
        let channel = tokio::select! {
            channel = opening => channel?,
            alarm = client.publishing.stalled() => return Err(alarm),
        };
        let outlet = Arc::new(Outlet { client: client.clone(), channel, route });
        Ok(Self { outlet, all_routed: None })
    }

    pub fn publish(&mut self, messages: Vec<(BasicProperties, Bytes)>) -> Confirmation {
        let publish = |(properties, body): (_, Bytes)| {
            (body.len(), started(self.outlet.clone().publish(properties, body)))
        };
        let published: Vec<_> = messages.into_iter().map(publish).collect();
        let (routed, all_routed) = oneshot::channel();
        let (earlier, outlet) = (self.all_routed.replace(all_routed), self.outlet.clone());
        let confirming = async move {
            let mut doubtful = match earlier {
                Some(earlier) => earlier.await.is_err(),
                None => false,
            };
            let mut results = Vec::with_capacity(published.len());
            for (size, answer) in published {
                results.push(outlet.judge(answer.await, size, &mut doubtful));
            }
            if !doubtful {
                let _ = routed.send(());
            }
            Error::batch(results)
        };
        let client = self.outlet.client.clone();
        async move {
            tokio::select! {
                biased;
                result = confirming => result,
                alarm = client.publishing.stalled() => Err(unconfirmed(alarm)),
            }
        }
        .boxed()
    }
}

#[async_trait]
impl Sender for Publisher {
    async fn start(&mut self, messages: Vec<Message>) -> Result<Confirmation> {
        let numbered = (reserve_sequence(messages.len())..).zip(messages);
        let encoded = numbered.map(|(sequence, message)| self.outlet.encode(message, sequence));
        let encoded = encoded.collect::<Result<_>>()?;
        Ok(self.publish(encoded))
    }

    fn is_spent(&self) -> bool {
        !self.outlet.channel.status().connected()
    }
}

/// The first of `count` numbers.
fn reserve_sequence(count: usize) -> i64 {
    static NEXT: LazyLock<AtomicI64> =
        LazyLock::new(|| (rand::random_range(0..1_i64 << 22) << codec::COUNT_BITS).into());
    NEXT.fetch_add(count as i64, Ordering::Relaxed)
}

impl Outlet {
    /// Refuses what would close the channel, or the connection, under other messages.
    fn encode(&self, message: Message, sequence: i64) -> Result<(BasicProperties, Bytes)> {
        let over = |field: &str, size: usize, limit: usize| {
            let text = format!("{size} bytes is over RabbitMQ's limit of {limit}");
            Err(Reason::LimitExceeded.because(text).at(field))
        };
        let (size, limit) = (message.body.len(), self.client.config.max_message_bytes());
        if size > limit {
            return over("body", size, limit);
        }
        let properties = codec::encode(&message, sequence)?;
        let room = self.client.publishing.frame_bytes().saturating_sub(HEADER_FRAMING);
        if (message.weight() - size) * MAX_EXPANSION > room {
            let written = gen_properties(&properties)(Vec::new().into());
            let size = written.map_or(usize::MAX, |written| written.write.len());
            if size > room {
                return over("properties", size, room);
            }
        }
        Ok((properties, message.body))
    }

    async fn publish(self: Arc<Self>, with: BasicProperties, body: Bytes) -> lapin::Result<Answer> {
        let (exchange, key) = match &self.route {
            Route::Queue(queue) | Route::Reply(queue) => (ShortString::default(), queue.clone()),
            Route::Exchange(exchange) => (exchange.clone(), ShortString::default()),
        };
        let mandatory = matches!(self.route, Route::Queue(_));
        let options = BasicPublishOptions { mandatory, immediate: false };
        self.channel.basic_publish(exchange, key, options, &body, with).await?.await
    }

    /// The library pins a returned message on the next confirm, which may be an earlier message's.
    /// So after a return no confirm is believed: it is `doubtful`.
    fn judge(&self, answer: lapin::Result<Answer>, size: usize, doubtful: &mut bool) -> Result<()> {
        let (Route::Queue(name) | Route::Reply(name) | Route::Exchange(name)) = &self.route;
        match answer {
            Ok(Answer::Ack(None)) if !*doubtful => Ok(()),
            Ok(Answer::Ack(None)) => Err(unconfirmed("an earlier message failed")),
            Ok(Answer::Ack(Some(_)) | Answer::Nack(Some(_))) => {
                *doubtful = true;
                Err(match self.client.config.settings.create {
                    true => unavailable(shown("send to the queue", name), "it was deleted"),
                    false => missing(shown("queue", name)),
                })
            }
            Ok(_) => Err(unconfirmed("a queue is full or has failed")),
            Err(cause) => Err(match refusal(&cause) {
                Some(AMQPSoftError::ACCESSREFUSED) => failure(shown("send to", name))(cause),
                // The whole channel fails, and only the size tells which message was the cause.
                Some(_)
                    if cause.to_string().contains(&format!("message size {size} is larger")) =>
                {
                    let text = format!("{cause}; set max_message_size to the broker's limit");
                    Reason::LimitExceeded.because(text).at("body")
                }
                _ => unconfirmed(cause),
            }),
        }
    }
}
