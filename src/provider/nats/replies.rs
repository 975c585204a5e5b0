//! Reply topics: plain subjects, on which the server keeps nothing.

use std::{collections::BTreeMap, sync::Arc};

use async_nats::{Subject, Subscriber};
use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt};

use super::{
    api, codec,
    wire::{Wire, gone},
};
use crate::{
    error::{Confirmation, Result},
    message::{Message, new_message_id},
    provider::{
        Credit, Received, Settlement, Tag,
        remote::{Reader, Sender, answered, unconfirmed},
    },
};

/// The server has no flow control for a plain subject, so it is told to stop after this many.
const MOST_REPLIES: u64 = 64;

pub struct ReplySender {
    pub wire: Arc<Wire>,
    pub subject: Subject,
}

pub struct ReplyReader {
    incoming: Subscriber,
    granted: bool,
    seen: Tag,
    /// The unacknowledged replies, with their delivery counts.
    kept: BTreeMap<Tag, (Message, u32)>,
    /// Those that wait to be delivered.
    ready: Vec<Tag>,
}

#[async_trait]
impl Sender for ReplySender {
    async fn start(&mut self, messages: Vec<Message>) -> Result<Confirmation> {
        let (wire, denial) = (self.wire.clone(), self.wire.denial(&self.subject));
        for (headers, body) in codec::encode(messages, wire.client.max_payload())? {
            let sent = wire.client.publish_with_headers(self.subject.clone(), headers, body).await;
            sent.map_err(|cause| unconfirmed(gone(cause)))?;
        }
        Ok(Box::pin(async move {
            tokio::select! {
                biased;
                denial = denial => Err(denial),
                read = api::round_trip(&wire) => read.map_err(unconfirmed),
            }
        }))
    }
}

impl ReplyReader {
    pub async fn new(wire: &Wire, subject: Subject) -> Result<Self> {
        let mut incoming = wire.client.subscribe(subject).await.map_err(gone)?;
        incoming.unsubscribe_after(MOST_REPLIES).await.map_err(gone)?;
        api::round_trip(wire).await?;
        Ok(Self { incoming, granted: false, seen: 0, kept: BTreeMap::new(), ready: Vec::new() })
    }

    fn keep(&mut self, reply: Option<async_nats::Message>) -> Result<()> {
        let reply = reply.ok_or_else(|| gone(()))?;
        let mut message = codec::decode(reply.headers.as_ref(), reply.payload, None);
        if message.id.is_empty() {
            message.id = new_message_id();
        }
        self.seen += 1;
        self.kept.insert(self.seen, (message, 0));
        self.ready.push(self.seen);
        Ok(())
    }

    fn deliver(&mut self) -> Vec<Received> {
        self.granted = false;
        self.ready.sort_unstable();
        let deliver = |tag| {
            let (message, count) = self.kept.get_mut(&tag)?;
            *count += 1;
            Some(Received { tag, message: message.clone(), delivery_count: *count })
        };
        self.ready.drain(..).filter_map(deliver).collect()
    }
}

#[async_trait]
impl Reader for ReplyReader {
    async fn grant(&mut self, _: Credit) -> Result<()> {
        self.granted = true;
        Ok(())
    }

    async fn arrivals(&mut self) -> Result<Vec<Received>> {
        while !self.granted || self.ready.is_empty() {
            if self.seen == MOST_REPLIES {
                std::future::pending::<()>().await;
            }
            let reply = self.incoming.next().await;
            self.keep(reply)?;
        }
        Ok(self.deliver())
    }

    async fn fetch(&mut self, _: Credit) -> Result<Vec<Received>> {
        while self.seen < MOST_REPLIES
            && let Some(reply) = tokio::task::unconstrained(self.incoming.next()).now_or_never()
        {
            self.keep(reply)?;
        }
        Ok(self.deliver())
    }

    async fn rest(&mut self) -> Result<Vec<Received>> {
        self.granted = false;
        Ok(Vec::new())
    }

    async fn settle(&mut self, tags: Vec<Tag>, settlement: Settlement) -> Result<Confirmation> {
        match settlement {
            Settlement::Acknowledge => self.kept.retain(|tag, _| !tags.contains(tag)),
            Settlement::Release | Settlement::Return => self.ready.extend(tags),
        }
        Ok(answered(Ok(())))
    }

    async fn close(self: Box<Self>) {}
}
