//! Streaming subscriptions, on which each message is answered alone.

use anyhow::{Context, Result};
use futures_util::{TryStreamExt, stream::SelectAll};
use http::uri::PathAndQuery;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Streaming, client::Grpc, transport::Channel};
use tonic_prost::ProstCodec;

use super::{
    Run, daprd,
    wire::{Processed, StreamRequest, StreamResponse},
};
use crate::{
    measure::{Sample, measure},
    messages::{Ids, Tally},
    process::{next, patiently},
    server::queue::amount,
};

const METHOD: &str = "/dapr.proto.runtime.v1.Dapr/SubscribeTopicEventsAlpha1";

impl Run<'_> {
    pub async fn measure_streams(&self, count: u64, ids: Ids) -> Result<Sample> {
        let mut daprd = self.start(1, &[])?;
        let channel = daprd.connect().await?;
        // They outlive the clock, so that Dapr gets the last answers.
        let (mut answers, mut events) = (Vec::new(), SelectAll::new());
        let sample = measure(&daprd.process, amount(&ids), async {
            for index in 0..count as usize {
                let (requests, responses) = patiently(self.subscribe(&channel)).await?;
                answers.push(requests);
                events.push(responses.map_ok(move |response| (index, response.event)));
            }
            let mut tally = Tally::new(ids, self.queue.window);
            while tally.missing() > 0 {
                let (index, event) = next(&mut events).await.with_context(|| tally.progress())?;
                // A stream's first response has none.
                let Some(event) = event else { continue };
                tally.tick(&event.body)?;
                let processed = Some(Processed { id: event.id, success: Some(()) });
                answers[index].send(StreamRequest { subscription: None, processed })?;
            }
            tally.finish()
        });
        let sample = sample.await?;
        self.backlog.ensure_drained(&self.queue.name, daprd).await?;
        Ok(sample)
    }

    async fn subscribe(
        &self,
        channel: &Channel,
    ) -> Result<(UnboundedSender<StreamRequest>, Streaming<StreamResponse>)> {
        let (requests, outgoing) = unbounded_channel();
        let subscription = Some(self.subscription(daprd::component_name(0)));
        requests.send(StreamRequest { subscription, processed: None })?;
        let mut grpc = Grpc::new(channel.clone());
        grpc.ready().await?;
        let request = Request::new(UnboundedReceiverStream::new(outgoing));
        let (path, codec) = (PathAndQuery::from_static(METHOD), ProstCodec::default());
        Ok((requests, grpc.streaming(request, path, codec).await?.into_inner()))
    }
}
