//! One attachment to a consumer.

use std::{convert::Infallible, future::pending, mem, sync::Arc};

use async_trait::async_trait;
use rustc_hash::FxHashMap;
use tokio::sync::Mutex;

use super::{
    consumer::Consumer,
    holdings::{ACKNOWLEDGE, Holdings},
    pull::{self, Haul, Puller},
    recovery::{Presence, Suspects},
    wire::{Task, gone},
};
use crate::{
    error::{Confirmation, Result},
    message::Message,
    provider::{
        Credit, Received, Settlement, Tag,
        remote::{Reader, answered},
    },
};

pub struct ConsumerReader {
    holdings: Arc<Holdings>,
    puller: Arc<Mutex<Puller>>,
    suspects: Arc<Suspects>,
    /// Granted and not yet used.
    credit: Option<Credit>,
    pulling: Option<Task<Haul>>,
    /// Kept until the haul is in, and so also if the connection is lost over it.
    mid_pull: bool,
    /// The consumer had nothing more at the last pull.
    dry: bool,
    hint: Option<Task<()>>,
    /// A hint has come since the last pull.
    hinted: bool,
    keeper: Option<Task<Infallible>>,
    /// [Rescued](super::recovery::rescue) messages stay with us until they are acknowledged.
    rescued: FxHashMap<Tag, Message>,
    /// Those of them that wait to be delivered.
    ready: Vec<Received>,
}

impl ConsumerReader {
    pub async fn start(
        holdings: Arc<Holdings>,
        presence: Presence,
        rescued: Vec<Received>,
        suspects: Arc<Suspects>,
    ) -> Result<Self> {
        let kept = holdings.clone();
        let keeper = holdings.wire.spawn(async move {
            tokio::select! {
                failure = kept.keep() => failure,
                failure = presence.answer(&kept) => failure,
            }
        });
        Ok(Self {
            puller: Arc::new(Mutex::new(Puller::new(holdings.clone()).await?)),
            holdings,
            suspects,
            credit: None,
            pulling: None,
            mid_pull: false,
            dry: false,
            hint: None,
            hinted: false,
            keeper: Some(keeper),
            rescued: rescued.iter().map(|one| (one.tag, one.message.clone())).collect(),
            ready: rescued,
        })
    }

    fn start_pull(&mut self, credit: Credit) {
        let misfit = mem::take(&mut self.hinted) || self.hint.is_some();
        let puller = self.puller.clone();
        self.mid_pull = true;
        self.pulling = Some(self.holdings.wire.spawn(async move {
            let mut puller = puller.lock().await;
            if misfit {
                puller.line.handle_misfit();
            }
            puller.take(credit).await
        }));
    }

    fn handle_haul(&mut self, haul: Haul) -> Vec<Received> {
        (self.mid_pull, self.dry) = (false, haul.dry);
        haul.received
    }

    async fn finish_pull(&mut self) -> Result<Vec<Received>> {
        if self.pulling.is_none() {
            return Ok(Vec::new());
        }
        let haul = finish(&mut self.pulling).await?;
        Ok(self.handle_haul(haul))
    }

    /// Returns once the server has the messages, since a pull could overtake them there.
    async fn give_back(&mut self, mut tags: Vec<Tag>) -> Result<()> {
        for tag in tags.extract_if(.., |tag| self.rescued.contains_key(tag)) {
            let again =
                |message: &Message| Received { tag, message: message.clone(), delivery_count: 0 };
            self.ready.extend(self.rescued.get(&tag).map(again));
        }
        self.ready.sort_by_key(|received| received.tag);
        self.dry = false;
        let holdings = self.holdings.clone();
        let giving = self.holdings.wire.spawn(async move { holdings.give_back(tags).await });
        let given = giving.await.map_err(gone)??;
        self.puller.lock().await.line.handle_given_back(&given);
        Ok(())
    }
}

#[async_trait]
impl Reader for ConsumerReader {
    async fn grant(&mut self, credit: Credit) -> Result<()> {
        self.credit = Some(credit);
        Ok(())
    }

    async fn arrivals(&mut self) -> Result<Vec<Received>> {
        loop {
            match self.credit.filter(|_| self.pulling.is_none()) {
                Some(_) if !self.ready.is_empty() => {
                    self.credit = None;
                    return Ok(mem::take(&mut self.ready));
                }
                Some(credit) if !self.dry => self.start_pull(credit),
                Some(_) if self.hint.is_none() => {
                    self.hint = Some(self.holdings.wire.spawn(pull::hint(self.holdings.clone())));
                }
                _ => {}
            }
            tokio::select! {
                haul = finish(&mut self.pulling) => {
                    let received = self.handle_haul(haul?);
                    if !received.is_empty() {
                        self.credit = None;
                        return Ok(received);
                    }
                }
                hint = finish(&mut self.hint) => {
                    hint?;
                    (self.dry, self.hinted) = (false, true);
                }
                failure = finish(&mut self.keeper) => match failure? {},
            }
        }
    }

    async fn fetch(&mut self, credit: Credit) -> Result<Vec<Received>> {
        self.credit = None;
        let mut taken = mem::take(&mut self.ready);
        taken.extend(self.finish_pull().await?);
        let weight: usize = taken.iter().map(|received| received.message.weight()).sum();
        if taken.len() < credit.count && weight < credit.bytes {
            let (count, bytes) = (credit.count - taken.len(), credit.bytes - weight);
            self.start_pull(Credit { count, bytes });
            taken.extend(self.finish_pull().await?);
        }
        Ok(taken)
    }

    async fn rest(&mut self) -> Result<Vec<Received>> {
        self.credit = None;
        let late = self.finish_pull().await?;
        if let Some(hint) = self.hint.take() {
            // Left with the server, it would shuffle what is given back next. The server drops the
            // pulls that nobody waits for when it describes the consumer.
            hint.abort();
            self.hinted |= hint.await.is_ok();
            let Holdings { wire, consumer, .. } = &*self.holdings;
            Consumer::named(wire, &consumer.stream_name, &consumer.name).await?;
        }
        Ok(late)
    }

    async fn settle(&mut self, tags: Vec<Tag>, settlement: Settlement) -> Result<Confirmation> {
        if settlement != Settlement::Acknowledge {
            return self.give_back(tags).await.map(|()| answered(Ok(())));
        }
        if !self.rescued.is_empty() {
            tags.iter().for_each(|tag| drop(self.rescued.remove(tag)));
        }
        let (holdings, subjects) = (self.holdings.clone(), self.holdings.remove(&tags));
        let words = subjects.into_iter().map(|subject| (subject, ACKNOWLEDGE));
        let telling = self.holdings.wire.spawn(async move { holdings.tell(words).await });
        Ok(Box::pin(async move { telling.await.map_err(gone)? }))
    }

    async fn close(mut self: Box<Self>) {
        let holdings = self.holdings.clone();
        let Holdings { wire, consumer, .. } = &*holdings;
        // Whatever fails here, the server does by itself when the lease has passed.
        if consumer.is_plain() {
            let _ = consumer.delete(wire).await;
        } else {
            if (self.mid_pull && wire.is_lost()) || !self.rescued.is_empty() {
                self.suspects.lock().insert(consumer.path());
            }
            let _ = self.rest().await;
            let _ = self.give_back(holdings.tags()).await;
        }
        // The next reader must find this one gone.
        if let Some(keeper) = self.keeper.take() {
            keeper.abort();
            let _ = keeper.await;
        }
    }
}

/// Waits for a task, for ever if there is none. Cancel-safe.
async fn finish<T>(slot: &mut Option<Task<T>>) -> Result<T> {
    let Some(task) = slot else { return pending().await };
    let done = task.await;
    *slot = None;
    done.map_err(gone)?
}
