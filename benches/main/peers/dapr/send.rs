//! `BulkPublishEvent`, which answers when the broker has confirmed every entry.

use std::{cell::Cell, time::Instant};

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use http::uri::PathAndQuery;
use tonic::{Request, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use super::{
    Run, daprd,
    wire::{Entry, Publish, Published},
};
use crate::{
    measure::{Latencies, Sample, measure},
    messages::{BATCH, Ids, body, message_id},
    process::patiently,
    server::queue::amount,
};

const METHOD: &str = "/dapr.proto.runtime.v1.Dapr/BulkPublishEvent";

impl Run<'_> {
    /// Sends `0..=count`. As for the other contestants, the first is not timed.
    pub async fn measure_send(&self, count: u64) -> Result<Sample> {
        let mut daprd = self.start(self.settings.senders, &[])?;
        let channel = daprd.connect().await?;
        self.publish(&channel, 0..1).await?;
        let ids = 1..count + 1;
        measure(&daprd.process, amount(&ids), self.publish(&channel, ids)).await
    }

    /// Shares the window among concurrent callers, at least one for each component.
    async fn publish(&self, channel: &Channel, ids: Ids) -> Result<Latencies> {
        let (window, senders) = (u64::from(self.queue.window), self.settings.senders);
        let callers = (window / BATCH).max(senders);
        let batch = window.div_ceil(callers);
        let unsent = Cell::new(ids.start);
        let call = async |caller: u64| -> Result<Latencies> {
            let mut latencies = Vec::new();
            while unsent.get() < ids.end {
                let end = ids.end.min(unsent.get() + batch);
                let request = self.request(caller % senders, unsent.replace(end)..end);
                let sent = Instant::now();
                patiently(confirm(channel, request)).await?;
                latencies.push(sent.elapsed());
            }
            Ok(latencies)
        };
        Ok(try_join_all((0..callers).map(&call)).await?.concat())
    }

    fn request(&self, component: u64, ids: Ids) -> Publish {
        let entry = |id| Entry { id: message_id(id), body: body(id) };
        Publish {
            component: daprd::component_name(component),
            topic: self.queue.name.clone(),
            entries: ids.map(entry).collect(),
            metadata: self.metadata(),
        }
    }
}

async fn confirm(channel: &Channel, request: Publish) -> Result<()> {
    let mut grpc = Grpc::new(channel.clone());
    grpc.ready().await?;
    let (path, codec) = (PathAndQuery::from_static(METHOD), ProstCodec::default());
    let answer: Published = grpc.unary(Request::new(request), path, codec).await?.into_inner();
    if let Some(failure) = answer.failures.first() {
        bail!("a message was refused: {}", failure.error);
    }
    Ok(())
}
