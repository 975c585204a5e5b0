//! A subscription: one seat at a [member](super::member).

use std::{mem, sync::Arc, time::Duration};

use async_trait::async_trait;
use rdkafka::Offset;
use tokio::time::timeout;

use super::{ledger::Seat, member::Member, topics};
use crate::{
    error::{Confirmation, Result, quote},
    provider::{
        Credit, Received, Settlement, Tag,
        remote::{Reader, unavailable},
    },
};

const NO_CREDIT: Credit = Credit { count: 0, bytes: 0 };
/// How long a fetch waits for its group to settle, and for messages that are known to be there.
const FETCH_LIMIT: Duration = Duration::from_secs(20);

pub struct KafkaReader {
    member: Arc<Member>,
    seat: Seat,
    granted: Credit,
}

impl KafkaReader {
    /// Returns once what is sent will reach it.
    pub async fn start((member, seat): (Arc<Member>, Seat)) -> Result<Self> {
        let reader = Self { member, seat, granted: NO_CREDIT };
        reader.member.until(seat, |books| books.started.then_some(())).await?;
        Ok(reader)
    }

    /// Takes until the credit is spent, which it tells, or all that is known of has been read.
    async fn fill(&self, credit: &mut Credit, taken: &mut Vec<Received>) -> Result<bool> {
        let filling = self.member.until(self.seat, |books| {
            self.member.take(books, self.seat, credit, taken);
            let spent = credit.count == 0 || credit.bytes == 0;
            let done = spent || books.has_caught_up();
            books.partitions.values_mut().for_each(|share| share.seen |= done);
            done.then_some(spent)
        });
        filling.await
    }

    async fn learn_ends(&self) -> Result<()> {
        let member = self.member.clone();
        let learning = self.member.cluster.run(move |cluster| {
            let owned: Vec<_> = member.books.lock().partitions.keys().copied().collect();
            let ends = topics::offsets(cluster, &member.topic, &owned, Offset::End)?;
            let mut books = member.books.lock();
            for (partition, end) in owned.into_iter().zip(ends) {
                books
                    .partitions
                    .entry(partition)
                    .and_modify(|share| share.end = share.end.max(end));
            }
            Ok(())
        });
        learning.await
    }
}

#[async_trait]
impl Reader for KafkaReader {
    async fn grant(&mut self, credit: Credit) -> Result<()> {
        self.granted = credit;
        Ok(())
    }

    async fn arrivals(&mut self) -> Result<Vec<Received>> {
        let arriving = self.member.until(self.seat, |books| {
            let (mut credit, mut taken) = (self.granted, Vec::new());
            if credit.count > 0 {
                self.member.take(books, self.seat, &mut credit, &mut taken);
            }
            Some(taken).filter(|taken| !taken.is_empty())
        });
        let arrived = arriving.await?;
        self.granted = NO_CREDIT;
        Ok(arrived)
    }

    async fn fetch(&mut self, mut credit: Credit) -> Result<Vec<Received>> {
        self.granted = NO_CREDIT;
        let mut taken = Vec::new();
        let fetching = async {
            if !self.fill(&mut credit, &mut taken).await? {
                self.learn_ends().await?;
                self.fill(&mut credit, &mut taken).await?;
            }
            Ok(mem::take(&mut taken))
        };
        timeout(FETCH_LIMIT, fetching).await.unwrap_or_else(|_| {
            let mut books = self.member.books.lock();
            books.linger();
            let cause = match books.assigned {
                true => "its messages do not arrive",
                false => "its group is rebalancing, or waits for a member that has gone silent",
            };
            Err(unavailable(format_args!("read the topic {}", quote(&self.member.topic)), cause))
        })
    }

    async fn rest(&mut self) -> Result<Vec<Received>> {
        self.granted = NO_CREDIT;
        Ok(Vec::new())
    }

    async fn settle(&mut self, tags: Vec<Tag>, settlement: Settlement) -> Result<Confirmation> {
        self.member.settle(self.seat, &tags, settlement)
    }

    async fn close(self: Box<Self>) {
        if self.member.detach(self.seat) && self.member.group.is_some() {
            self.member.gone.cancelled().await;
        }
    }
}

impl Drop for KafkaReader {
    fn drop(&mut self) {
        self.member.detach(self.seat);
    }
}
