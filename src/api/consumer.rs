use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use tonic::{Request, Response, Streaming};

use super::{Api, Reply, Responses, first_and_rest, mask, page, required, respond};
use crate::{
    consumer::{Act, check_batch},
    error::{Error, Result},
    message::{dead_letter::Cause, time},
    proto::{consumer_service_server::ConsumerService, receive_stream_request::Source, *},
    receiver::{
        AckId,
        stream::{Loan, Reading, frames},
    },
};

impl Api {
    async fn act(&self, ack_ids: &[String], act: Act) -> Result<()> {
        check_batch(ack_ids)?;
        batch(self.consumers.act(ack_ids, &act).await)
    }

    async fn borrow(
        &self,
        request: &ReceiveStreamRequest,
        reading: &Reading,
    ) -> Result<Option<Loan>> {
        let timeout = time::duration("timeout", request.timeout)?;
        match &request.source {
            Some(Source::Consumer(name)) => {
                let consumer = self.consumers.get(name).map_err(|error| error.at("consumer"))?;
                consumer.stream_next(reading, timeout).await
            }
            Some(Source::AckId(id)) => {
                let lend = async {
                    match id.parse::<AckId>()? {
                        id if id.lender.is_trigger() => self.triggers.lend(id).await,
                        id => self.consumers.lender_of(id)?.stream_held(id.number).await,
                    }
                };
                lend.await.map(Some).map_err(|error| error.at("ack_id"))
            }
            None => Err(Error::invalid("consumer", "give a consumer or an ack_id")),
        }
    }
}

/// The result of a batch of ack ids, which names the first that failed.
fn batch(mut results: Vec<Result<()>>) -> Result<()> {
    if let Some(index) = results.iter().position(Result::is_err) {
        results[index] =
            results[index].clone().map_err(|error| error.at(format!("ack_ids[{index}]")));
    }
    Error::batch(results)
}

#[tonic::async_trait]
impl ConsumerService for Api {
    type ListenStream = Responses<ListenResponse>;
    type ReceiveStreamStream = Responses<ReceiveStreamResponse>;

    async fn create_consumer(&self, request: Request<CreateConsumerRequest>) -> Reply<Consumer> {
        let CreateConsumerRequest { consumer, validate_only } = request.into_inner();
        let consumer = required("consumer", consumer)?;
        self.to_the_end(async move |api| {
            api.consumers
                .create(consumer, validate_only)
                .await
                .map_err(|error| error.at("consumer"))
        })
        .await
    }

    async fn get_consumer(&self, request: Request<GetConsumerRequest>) -> Reply<Consumer> {
        let consumer =
            self.consumers.get(&request.get_ref().name).map_err(|error| error.at("name"))?;
        Ok(Response::new(consumer.describe()))
    }

    async fn list_consumers(
        &self,
        request: Request<ListConsumersRequest>,
    ) -> Reply<ListConsumersResponse> {
        let size = page::size(request.get_ref().page_size);
        let mut consumers = self.consumers.list(&request.get_ref().page_token, size + 1);
        let next_page_token = page::cut(&mut consumers, size, |consumer| &consumer.name);
        Ok(Response::new(ListConsumersResponse { consumers, next_page_token }))
    }

    async fn update_consumer(&self, request: Request<UpdateConsumerRequest>) -> Reply<Consumer> {
        let UpdateConsumerRequest { consumer, update_mask, validate_only } = request.into_inner();
        let patch = required("consumer", consumer)?;
        mask::apply("Consumer", &patch, &patch, update_mask.as_ref())?;
        self.to_the_end(async move |api| {
            let change =
                |old: &Consumer| mask::apply("Consumer", old, &patch, update_mask.as_ref());
            let updated =
                api.consumers.update(&patch.name, &patch.etag, change, validate_only).await;
            updated.map_err(|error| error.at("consumer"))
        })
        .await
    }

    async fn delete_consumer(
        &self,
        request: Request<DeleteConsumerRequest>,
    ) -> Reply<DeleteConsumerResponse> {
        let DeleteConsumerRequest { name, discard_backlog } = request.into_inner();
        self.to_the_end(async move |api| {
            api.consumers.delete(&name, discard_backlog).await?;
            Ok(DeleteConsumerResponse {})
        })
        .await
    }

    async fn receive(&self, request: Request<ReceiveRequest>) -> Reply<ReceiveResponse> {
        let ReceiveRequest { consumer, max_messages, timeout, ack_ids } = request.into_inner();
        let timeout = time::duration("timeout", timeout)?;
        let consumer = self.consumers.get(&consumer).map_err(|error| error.at("consumer"))?;
        if !ack_ids.is_empty() {
            self.act(&ack_ids, Act::Acknowledge).await?;
        }
        let deliveries = consumer.receive(max_messages as usize, timeout).await?;
        Ok(Response::new(ReceiveResponse { deliveries }))
    }

    async fn listen(
        &self,
        request: Request<Streaming<ListenRequest>>,
    ) -> Reply<Self::ListenStream> {
        let (api, requests) = (self.clone(), super::requests(request));
        // Headers go out first, since some clients wait for them before they send anything.
        let opened = stream::once(async move {
            let (first, rest) = first_and_rest(requests).await?;
            api.consumers.listen(first, rest)
        });
        Ok(respond(self.until_stopped(opened.try_flatten())))
    }

    async fn acknowledge(
        &self,
        request: Request<AcknowledgeRequest>,
    ) -> Reply<AcknowledgeResponse> {
        self.act(&request.get_ref().ack_ids, Act::Acknowledge).await?;
        Ok(Response::new(AcknowledgeResponse {}))
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Reply<ReleaseResponse> {
        self.act(&request.get_ref().ack_ids, Act::Release).await?;
        Ok(Response::new(ReleaseResponse {}))
    }

    async fn reject(&self, request: Request<RejectRequest>) -> Reply<RejectResponse> {
        let RejectRequest { ack_ids, error } = request.into_inner();
        self.act(&ack_ids, Act::Reject(Cause::new(DeadLetterReason::Rejected, &error))).await?;
        Ok(Response::new(RejectResponse {}))
    }

    async fn extend_lease(
        &self,
        request: Request<ExtendLeaseRequest>,
    ) -> Reply<ExtendLeaseResponse> {
        let ExtendLeaseRequest { ack_ids, lease } = request.into_inner();
        let lease = time::duration("lease", lease)?;
        check_batch(&ack_ids)?;
        let mut results = self.consumers.act(&ack_ids, &Act::Extend(lease)).await;
        let parsed = ack_ids
            .iter()
            .zip(&mut results)
            .filter_map(|(id, result)| Some((id.parse::<AckId>().ok()?, result)));
        let of_triggers = parsed.filter(|(id, _)| id.lender.is_trigger());
        let extensions =
            of_triggers.map(async |(id, result)| *result = self.triggers.extend(id, lease).await);
        join_all(extensions.collect::<Vec<_>>()).await;
        batch(results)?;
        Ok(Response::new(ExtendLeaseResponse {}))
    }

    async fn receive_stream(
        &self,
        request: Request<ReceiveStreamRequest>,
    ) -> Reply<Self::ReceiveStreamStream> {
        let reading = Reading::new(request.get_ref())?;
        let Some(loan) = self.borrow(request.get_ref(), &reading).await? else {
            return Ok(Response::new(stream::empty().boxed()));
        };
        let frames = frames(loan, reading, self.context.budget.clone());
        Ok(respond(
            self.until_stopped(frames).map_ok(|frame| ReceiveStreamResponse { frame: Some(frame) }),
        ))
    }

    async fn close_stream(
        &self,
        request: Request<CloseStreamRequest>,
    ) -> Reply<CloseStreamResponse> {
        let CloseStreamRequest { ack_id, discard } = request.into_inner();
        let close = async {
            match ack_id.parse::<AckId>()? {
                id if id.lender.is_trigger() => {
                    self.triggers.extend(id, None).await.map(|()| false)
                }
                id => self.consumers.lender_of(id)?.close_stream(id.number, discard).await,
            }
        };
        let dead_lettered = close.await.map_err(|error| error.at("ack_id"))?;
        Ok(Response::new(CloseStreamResponse { dead_lettered }))
    }
}
