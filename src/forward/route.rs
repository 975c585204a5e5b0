//! The way from an agent to its far side, and the one that leads to a broker.

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::{FutureExt, future::join_all};

use super::agent::Site;
use crate::{
    connection::Connection,
    error::{Confirmation, Error, Result},
    message::{DUPLICATE_ID, Destination, Value},
    producer::{BodyFrames, Staged},
    proto::{Parcel, send_stream_request::Open},
};

/// It is replaced after any failure.
#[async_trait]
pub trait Route: Send + Sync {
    /// Whether it has broken while idle.
    fn is_spent(&self) -> bool {
        false
    }

    /// Puts a window on its way, behind the earlier ones.
    async fn start(&mut self, parcels: Vec<Parcel>) -> Result<Confirmation>;

    /// Where a large message's body must begin; `None` if the far side has the message. No window
    /// may be under way.
    async fn begin_large(&mut self, parcel: &Parcel) -> Result<Option<u64>>;

    async fn finish_large(&mut self, parcel: Parcel, frames: BodyFrames) -> Result<()>;
}

pub struct ToBroker {
    pub site: Arc<Site>,
    pub connection: Arc<Connection>,
    pub sender: String,
}

impl ToBroker {
    /// Checks the parcels, and stores the bodies that do not fit the broker.
    pub async fn stage(&self, parcels: Vec<Parcel>) -> Result<(Vec<Destination>, Staged)> {
        let deduplicates = self.connection.provider.capabilities().deduplicates;
        let ids: Vec<_> = parcels.iter().filter(|_| deduplicates).map(|p| self.id_of(p)).collect();
        let mut destinations: Vec<Destination> = Vec::with_capacity(parcels.len());
        let mut messages = Vec::with_capacity(parcels.len());
        for Parcel { destination, message, .. } in parcels {
            let same = destinations.last().filter(|last| last.as_str() == destination).cloned();
            destinations.push(same.map_or_else(|| Destination::parse_field(&destination), Ok)?);
            messages.push(message.unwrap_or_default());
        }
        let (mut staged, mut messages) = (Staged::default(), messages.into_iter());
        for run in runs(&destinations).collect::<Vec<_>>() {
            let batch = messages.by_ref().take(run.len()).collect();
            let mut part = self.site.producer.stage(&self.connection, &run[0], batch).await?;
            staged.messages.append(&mut part.messages);
            staged.holds.append(&mut part.holds);
        }
        for (message, id) in staged.messages.iter_mut().zip(ids) {
            message.set_property(DUPLICATE_ID, Value::StringValue(id));
        }
        Ok((destinations, staged))
    }

    fn id_of(&self, parcel: &Parcel) -> String {
        format!("{}-{:x}-{:x}", self.sender, parcel.epoch, parcel.sequence)
    }
}

#[async_trait]
impl Route for ToBroker {
    async fn start(&mut self, parcels: Vec<Parcel>) -> Result<Confirmation> {
        let (destinations, Staged { messages, holds }) = self.stage(parcels).await?;
        let mut messages = messages.into_iter();
        let sends = runs(&destinations).map(|run| {
            let count = run.len();
            let sent =
                self.connection.provider.send(&run[0], messages.by_ref().take(count).collect());
            sent.map(move |result| (count, result.map_err(Error::lasting)))
        });
        let sends = join_all(sends.collect::<Vec<_>>());
        Ok(Box::pin(async move {
            let runs = sends.await;
            drop(holds);
            if runs.iter().all(|(_, result)| result.is_ok()) {
                return Ok(());
            }
            Error::batch(
                runs.into_iter().flat_map(|(count, run)| Error::each(run, count)).collect(),
            )
        }))
    }

    async fn begin_large(&mut self, parcel: &Parcel) -> Result<Option<u64>> {
        self.site.producer.resume_point(&self.connection, &self.id_of(parcel)).await
    }

    async fn finish_large(&mut self, parcel: Parcel, frames: BodyFrames) -> Result<()> {
        let resumable = self.connection.bodies.is_some();
        let upload_id = if resumable { self.id_of(&parcel) } else { String::new() };
        let Parcel { destination, message, .. } = parcel;
        let open = Open { destination, message, upload_id, ..Default::default() };
        self.site.producer.upload(&self.connection, open, frames).await.map(drop)
    }
}

fn runs(destinations: &[Destination]) -> impl Iterator<Item = &[Destination]> {
    destinations.chunk_by(|a, b| a == b)
}
