//! What clients do with their deliveries.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{Consumer, Consumers, ledger::Fate};
use crate::{
    access::Caller,
    error::{Confirmation, Reason, Result},
    message::dead_letter::Cause,
    provider::Settlement,
    receiver::{AckId, Doomed, stale},
};

#[derive(Clone, Debug)]
pub enum Act {
    Acknowledge,
    Release,
    Reject(Cause),
    /// Restart the lease; with the consumer's own length if none is given.
    Extend(Option<Duration>),
}

/// One consumer's part of a batch.
struct Share {
    consumer: Arc<Consumer>,
    positions: Vec<usize>,
    numbers: Vec<u64>,
}

impl Consumers {
    /// Starts `act` on each delivery before it returns. The future gives each one's result.
    pub fn act(
        &self,
        caller: &Caller,
        ack_ids: &[String],
        act: &Act,
    ) -> BoxFuture<'static, Vec<Result<()>>> {
        let mut results = vec![Ok(()); ack_ids.len()];
        let mut shares: Vec<Share> = Vec::new();
        for (position, text) in ack_ids.iter().enumerate() {
            results[position] = text.parse().and_then(|id: AckId| {
                if shares.last().is_none_or(|share| share.consumer.lender != id.lender) {
                    let consumer = self.lender_of(caller, id)?;
                    shares.push(Share { consumer, positions: Vec::new(), numbers: Vec::new() });
                }
                if let Some(share) = shares.last_mut() {
                    share.positions.push(position);
                    share.numbers.push(id.number);
                }
                Ok(())
            });
        }
        let mut confirmations = Vec::with_capacity(shares.len());
        for Share { consumer, positions, numbers } in shares {
            let on_stale = |index: usize| results[positions[index]] = Err(stale());
            confirmations.push((consumer.act(&numbers, act, on_stale), positions));
        }
        Box::pin(async move {
            for (confirmation, positions) in confirmations {
                let Err(error) = confirmation.await else { continue };
                for position in positions {
                    if results[position].is_ok() {
                        results[position] = Err(error.clone());
                    }
                }
            }
            results
        })
    }

    /// The consumer that lent a delivery, if `caller` may take from it.
    pub fn lender_of(&self, caller: &Caller, id: AckId) -> Result<Arc<Consumer>> {
        if id.lender.is_trigger() {
            let message = "this delivery is a trigger's; settle it with its invocation's outcome";
            return Err(Reason::WrongState.because(message));
        }
        let lender = self.directory.read().by_lender.get(&id.lender).cloned().ok_or_else(stale)?;
        lender.check_taker(caller).map(|()| lender)
    }
}

impl Consumer {
    /// Starts `act` on the deliveries with these numbers, and reports the index of each stale one.
    pub(super) fn act(
        &self,
        numbers: &[u64],
        act: &Act,
        mut on_stale: impl FnMut(usize),
    ) -> Confirmation {
        self.with_books(|books| {
            books.last_used = Instant::now();
            if let Act::Extend(lease) = act {
                let until = books.last_used + lease.unwrap_or(books.lease);
                let gone = |&(_, &number): &(usize, &u64)| {
                    books.ledger.lent.renew(number, until).is_none()
                };
                numbers.iter().enumerate().filter(gone).for_each(|(index, _)| on_stale(index));
                return Box::pin(async { Ok(()) }) as Confirmation;
            }
            let acknowledging = matches!(act, Act::Acknowledge);
            let (mut tickets, mut doomed) = (Vec::with_capacity(numbers.len()), Vec::new());
            for (index, &number) in numbers.iter().enumerate() {
                match (books.ledger.end(number, acknowledging), act) {
                    (Fate::Held(lent), Act::Reject(cause)) => doomed.push(Doomed {
                        ticket: lent.ticket,
                        message: lent.message.map(|message| *message),
                        cause: cause.clone(),
                    }),
                    (Fate::Held(lent), _) => tickets.push(lent.ticket),
                    // A repeat still waits for the first, since settlements confirm in order.
                    (Fate::Acknowledged, Act::Acknowledge) => {}
                    _ => on_stale(index),
                }
            }
            match act {
                Act::Acknowledge => self.receiver.settle(&tickets, Settlement::Acknowledge),
                Act::Reject(_) => self.receiver.dead_letter(doomed),
                _ => self.receiver.settle(&tickets, Settlement::Release),
            }
        })
    }

    /// [`Self::act`] on one delivery.
    pub(super) async fn act_on(&self, number: u64, act: &Act) -> Result<()> {
        let mut found = Ok(());
        let confirmation = self.act(&[number], act, |_| found = Err(stale()));
        found?;
        confirmation.await
    }
}
