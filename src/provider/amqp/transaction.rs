//! Local transactions. They also confirm acknowledgements, which the broker otherwise never answers.

use std::{mem, sync::Arc};

use fe2o3_amqp::types::{
    messaging::{Accepted, DeliveryState, Outcome, TargetArchetype},
    transaction::{Coordinator, TransactionId, TransactionalState, TxnCapability},
};
use parking_lot::Mutex;

use super::{
    mapping::{VALUE, value::Item},
    sender::accepted,
    wire::{self, Channel, Inbound, Outbound},
};
use crate::{
    error::{Confirmation, Result},
    provider::remote::unconfirmed,
};

const DECLARE: u64 = 0x31;
const DISCHARGE: u64 = 0x32;

#[derive(Clone)]
pub struct Controller {
    link: Outbound,
    acknowledgements: Arc<Group>,
}

/// Acknowledgements that come while one transaction commits share the next.
struct Group {
    waiting: Mutex<Vec<u32>>,
    /// Holds the first failure.
    turn: tokio::sync::Mutex<Result<()>>,
}

pub struct Transaction {
    link: Outbound,
    id: TransactionId,
}

impl Controller {
    pub async fn attach(channel: &Channel) -> Result<Self> {
        let capabilities = Some(vec![TxnCapability::LocalTransactions].into());
        let link = channel.outbound(TargetArchetype::Coordinator(Coordinator { capabilities }));
        let group = Group { waiting: Mutex::default(), turn: tokio::sync::Mutex::new(Ok(())) };
        Ok(Self { link: link.await?, acknowledgements: Arc::new(group) })
    }

    pub async fn declare(&self) -> Result<Transaction> {
        match command(&self.link, DECLARE, Vec::new()).await?.get().await? {
            DeliveryState::Declared(declared) => {
                Ok(Transaction { link: self.link.clone(), id: declared.txn_id })
            }
            other => accepted(other).and(Err(unconfirmed("it began no transaction"))),
        }
    }

    pub fn acknowledge(&self, from: &Inbound, ids: Vec<u32>) -> Confirmation {
        self.acknowledgements.waiting.lock().extend(ids);
        let (this, from) = (self.clone(), from.clone());
        Box::pin(async move {
            let Group { waiting, turn } = &*this.acknowledgements;
            let mut result = turn.lock().await;
            if result.is_ok() && !waiting.lock().is_empty() {
                // Stays if this is cancelled with others' acknowledgements in hand.
                *result = Err(unconfirmed("it took too long"));
                let commit = async {
                    let transaction = this.declare().await?;
                    let ids = mem::take(&mut *waiting.lock());
                    transaction.commit(&from, ids).await?.await
                };
                *result = commit.await;
            }
            result.clone()
        })
    }
}

impl Transaction {
    /// What a send within the transaction carries.
    pub fn state(&self, outcome: Option<Outcome>) -> DeliveryState {
        DeliveryState::TransactionalState(TransactionalState { txn_id: self.id.clone(), outcome })
    }

    /// Acknowledges the deliveries, and starts to commit.
    pub async fn commit(self, from: &Inbound, mut ids: Vec<u32>) -> Result<Confirmation> {
        ids.sort_unstable();
        from.settle(&ids, &self.state(Some(Outcome::Accepted(Accepted {}))))?;
        let (outcome, from) = (self.discharge(false).await?, from.clone());
        Ok(Box::pin(async move {
            accepted(outcome.get().await?)?;
            // Artemis ignores acknowledgements on a link that it has just closed.
            from.check().map_err(unconfirmed)
        }))
    }

    pub async fn roll_back(self) {
        if let Ok(outcome) = self.discharge(true).await {
            let _ = outcome.get().await;
        }
    }

    async fn discharge(&self, fail: bool) -> Result<wire::Outcome> {
        command(&self.link, DISCHARGE, vec![Item::Binary(&self.id), Item::Bool(fail)]).await
    }
}

async fn command(link: &Outbound, code: u64, fields: Vec<Item<'_>>) -> Result<wire::Outcome> {
    let mut payload = Vec::new();
    Item::Described(Box::new([Item::Ulong(code), Item::List(fields)]))
        .write_as(VALUE, &mut payload);
    link.send(payload.into(), None).await
}
