//! Replies: one topic for all, whose records a session's one reader hands out by their keys.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, mpsc, oneshot};

use super::{cluster::closed, reader::KafkaReader, record::ADDRESS};
use crate::{
    error::{Confirmation, Error, Result},
    message::{Destination, Value},
    provider::{
        Credit, Received, Settlement, Tag,
        remote::{Reader, answered},
    },
};

const BATCH: Credit = Credit { count: 1000, bytes: 1 << 20 };
/// A request takes one reply. Past this weight of unsettled ones, more count as late.
const INBOX_BYTES: usize = 4 << 20;

pub struct Replies {
    inboxes: Mutex<HashMap<String, Arc<Inbox>>>,
    /// Each is answered once all that the topic holds has been handed out.
    catch_up: mpsc::UnboundedSender<oneshot::Sender<()>>,
    end: SetOnce<Error>,
}

#[derive(Default)]
struct Inbox {
    /// Unsettled replies, each with whether it is held.
    letters: Mutex<BTreeMap<Tag, (Received, bool)>>,
    arrived: Notify,
}

pub struct ReplyReader {
    replies: Arc<Replies>,
    address: String,
    inbox: Arc<Inbox>,
    granted: usize,
}

impl Replies {
    /// It runs until `reader` fails, at the latest with its session.
    pub fn start(mut reader: KafkaReader) -> Arc<Self> {
        let (catch_up, mut asked) = mpsc::unbounded_channel();
        let replies = Arc::new(Self { inboxes: Mutex::default(), catch_up, end: SetOnce::new() });
        let own = replies.clone();
        tokio::spawn(async move {
            let Err(cause) = own.route(&mut reader, &mut asked).await;
            let _ = own.end.set(cause);
        });
        replies
    }

    pub fn has_ended(&self) -> bool {
        self.end.initialized()
    }

    pub fn reader(self: &Arc<Self>, address: &Destination) -> ReplyReader {
        let address = address.to_string();
        let inbox = self.inboxes.lock().entry(address.clone()).or_default().clone();
        ReplyReader { replies: self.clone(), address, inbox, granted: 0 }
    }

    async fn route(
        &self,
        reader: &mut KafkaReader,
        asked: &mut mpsc::UnboundedReceiver<oneshot::Sender<()>>,
    ) -> Result<Infallible> {
        let mut askers = Vec::new();
        loop {
            reader.grant(BATCH).await?;
            tokio::select! {
                arrived = reader.arrivals() => {
                    self.hand_out(reader, arrived?).await?;
                }
                _ = asked.recv_many(&mut askers, usize::MAX) => {
                    loop {
                        let fetched = reader.fetch(BATCH).await?;
                        if !self.hand_out(reader, fetched).await? {
                            break;
                        }
                    }
                    askers.drain(..).for_each(|asker| _ = asker.send(()));
                }
            }
        }
    }

    /// Tells whether the replies filled a batch.
    async fn hand_out(&self, reader: &mut KafkaReader, replies: Vec<Received>) -> Result<bool> {
        let weight: usize = replies.iter().map(|reply| reply.message.weight()).sum();
        let full = replies.len() >= BATCH.count || weight >= BATCH.bytes;
        let tags = replies.iter().map(|reply| reply.tag).collect();
        for mut reply in replies {
            let address = reply.message.properties.take(ADDRESS);
            if let Some(Value::StringValue(address)) = address
                && let Some(inbox) = self.inboxes.lock().get(&address)
            {
                inbox.put(reply);
            }
        }
        reader.settle(tags, Settlement::Acknowledge).await?.await?;
        Ok(full)
    }
}

impl Inbox {
    fn put(&self, reply: Received) {
        let mut letters = self.letters.lock();
        if letters.values().map(|(letter, _)| letter.message.weight()).sum::<usize>() < INBOX_BYTES
        {
            letters.insert(reply.tag, (reply, false));
            self.arrived.notify_waiters();
        }
    }

    fn take(&self, count: usize) -> Vec<Received> {
        let mut letters = self.letters.lock();
        let free = letters.values_mut().filter(|(_, held)| !held).take(count);
        let copies = free.map(|(letter, held)| {
            *held = true;
            Received { message: letter.message.clone(), ..*letter }
        });
        copies.collect()
    }
}

#[async_trait]
impl Reader for ReplyReader {
    async fn grant(&mut self, credit: Credit) -> Result<()> {
        self.granted = credit.count;
        Ok(())
    }

    async fn arrivals(&mut self) -> Result<Vec<Received>> {
        loop {
            let arrived = self.inbox.arrived.notified();
            let taken = self.inbox.take(self.granted);
            if !taken.is_empty() {
                self.granted = 0;
                return Ok(taken);
            }
            tokio::select! {
                () = arrived => {}
                cause = self.replies.end.wait() => return Err(cause.clone()),
            }
        }
    }

    async fn fetch(&mut self, credit: Credit) -> Result<Vec<Received>> {
        self.granted = 0;
        let (asker, caught_up) = oneshot::channel();
        let _ = self.replies.catch_up.send(asker);
        caught_up.await.map_err(|_| self.replies.end.get().cloned().unwrap_or_else(closed))?;
        Ok(self.inbox.take(credit.count))
    }

    async fn rest(&mut self) -> Result<Vec<Received>> {
        self.granted = 0;
        Ok(Vec::new())
    }

    async fn settle(&mut self, tags: Vec<Tag>, settlement: Settlement) -> Result<Confirmation> {
        let mut letters = self.inbox.letters.lock();
        for tag in tags {
            if settlement == Settlement::Acknowledge {
                letters.remove(&tag);
            } else if let Some((letter, held)) = letters.get_mut(&tag) {
                letter.delivery_count += u32::from(settlement == Settlement::Release);
                *held = false;
            }
        }
        Ok(answered(Ok(())))
    }

    async fn close(self: Box<Self>) {}
}

impl Drop for ReplyReader {
    fn drop(&mut self) {
        let mut inboxes = self.replies.inboxes.lock();
        // The map's and this one's.
        if Arc::strong_count(&self.inbox) <= 2 {
            inboxes.remove(&self.address);
        }
    }
}
