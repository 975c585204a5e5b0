use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use tonic::{Request, Response, Streaming};

use super::{Api, Call, Reply, Responses, first_and_rest, mask, open, page, required};
use crate::{
    access::{Caller, Right},
    consumer::{Act, check_batch, check_maker},
    declaration::check_undeclared,
    error::{Error, Result},
    message::{dead_letter::Cause, time},
    proto::{consumer_service_server::ConsumerService, receive_stream_request::Source, *},
    receiver::{
        AckId,
        stream::{Loan, Reading, frames},
    },
};

impl Api {
    async fn act(&self, caller: &Caller, ack_ids: &[String], act: Act) -> Result<()> {
        check_batch(ack_ids)?;
        batch(self.consumers.act(caller, ack_ids, &act).await)
    }

    async fn borrow(
        &self,
        caller: &Caller,
        request: &ReceiveStreamRequest,
        reading: &Reading,
    ) -> Result<Option<Loan>> {
        let timeout = time::duration("timeout", request.timeout)?;
        match &request.source {
            Some(Source::Consumer(name)) => {
                let consumer = self.consumers.for_taker(caller, name)?;
                self.unless_stopped(caller, consumer.stream_next(reading, timeout)).await
            }
            Some(Source::AckId(id)) => {
                let lend = async {
                    match id.parse::<AckId>()? {
                        id if id.lender.is_trigger() => {
                            self.triggers.check_holder(caller, id).await?;
                            self.triggers.lend(id).await
                        }
                        id => self.consumers.lender_of(caller, id)?.stream_held(id.number).await,
                    }
                };
                lend.await.map(Some).map_err(|error| error.at("ack_id"))
            }
            None => Err(Error::invalid("consumer", "give a consumer or an ack_id")),
        }
    }

    async fn extend_run(&self, caller: &Caller, id: AckId, lease: Option<Duration>) -> Result<()> {
        self.triggers.check_holder(caller, id).await?;
        self.triggers.extend(id, lease).await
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
        let (call, CreateConsumerRequest { consumer, validate_only }) = open(request)?;
        let (caller, mut consumer) = (call.caller.clone(), required("consumer", consumer)?);
        consumer.declared_in.clear();
        check_maker(&caller, &consumer).map_err(|error| error.at("consumer"))?;
        let subject = (!consumer.name.is_empty() && !validate_only).then(|| consumer.name.clone());
        self.to_the_end(&call, subject, async move |api| {
            let created = api.consumers.create(consumer, validate_only).await;
            let created = created.map_err(|error| error.at("consumer"))?;
            api.consumers.get(&created.name).iter().for_each(|made| made.give_to(&caller));
            Ok(created)
        })
        .await
    }

    async fn get_consumer(&self, request: Request<GetConsumerRequest>) -> Reply<Consumer> {
        let (Call { caller, .. }, GetConsumerRequest { name }) = open(request)?;
        if let Some(unfit) = self.consumers.unfit(&caller, Right::Read, &name) {
            return Ok(Response::new(unfit));
        }
        let consumer = self.consumers.get(&name).map_err(|error| error.at("name"))?;
        if !consumer.is_visible_to(&caller) && consumer.check_taker(&caller).is_err() {
            return Err(caller.lacks(Right::Read, "this consumer").at("name").into());
        }
        Ok(Response::new(consumer.describe()))
    }

    async fn list_consumers(
        &self,
        request: Request<ListConsumersRequest>,
    ) -> Reply<ListConsumersResponse> {
        let (Call { caller, .. }, ListConsumersRequest { page_size, page_token }) = open(request)?;
        let size = page::size(page_size);
        let mut consumers = self.consumers.list(&caller, &page_token, size + 1);
        let next_page_token = page::cut(&mut consumers, size, |consumer| &consumer.name);
        Ok(Response::new(ListConsumersResponse { consumers, next_page_token }))
    }

    async fn update_consumer(&self, request: Request<UpdateConsumerRequest>) -> Reply<Consumer> {
        let (call, UpdateConsumerRequest { consumer, update_mask, validate_only }) = open(request)?;
        let patch = required("consumer", consumer)?;
        mask::apply("Consumer", &patch, &patch, update_mask.as_ref())?;
        let found = self.consumers.get(&patch.name).map_err(|error| error.at("consumer"))?;
        found.check_keeper(&call.caller)?;
        let subject = (found.named && !validate_only).then(|| patch.name.clone());
        self.to_the_end(&call, subject, async move |api| {
            let change = |old: &Consumer| {
                check_undeclared(&old.declared_in)?;
                let new = mask::apply("Consumer", old, &patch, update_mask.as_ref())?;
                Ok(Consumer { declared_in: String::new(), ..new })
            };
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
        let (call, DeleteConsumerRequest { name, discard_backlog }) = open(request)?;
        let unfit = self.consumers.unfit(&call.caller, Right::Admin, &name);
        if let Some(unfit) = unfit.filter(|_| !discard_backlog) {
            check_undeclared(&unfit.declared_in).map_err(|error| error.at("name"))?;
            let deleting = async move |api: Self| {
                api.consumers.delete_unfit(&unfit).await.map(|()| DeleteConsumerResponse {})
            };
            return self.to_the_end(&call, Some(name), deleting).await;
        }
        let found = self.consumers.get(&name).map_err(|error| error.at("name"))?;
        found.check_keeper(&call.caller)?;
        check_undeclared(&found.definition().declared_in).map_err(|error| error.at("name"))?;
        let subject = (found.named || discard_backlog).then(|| name.clone());
        self.to_the_end(&call, subject, async move |api| {
            api.consumers.delete(&name, discard_backlog).await?;
            Ok(DeleteConsumerResponse {})
        })
        .await
    }

    async fn receive(&self, request: Request<ReceiveRequest>) -> Reply<ReceiveResponse> {
        let (Call { caller, .. }, ReceiveRequest { consumer, max_messages, timeout, ack_ids }) =
            open(request)?;
        let timeout = time::duration("timeout", timeout)?;
        let consumer = self.consumers.for_taker(&caller, &consumer)?;
        if !ack_ids.is_empty() {
            self.act(&caller, &ack_ids, Act::Acknowledge).await?;
        }
        let waiting = consumer.receive(max_messages as usize, timeout);
        let deliveries = self.unless_stopped(&caller, waiting).await?;
        Ok(Response::new(ReceiveResponse { deliveries }))
    }

    async fn listen(
        &self,
        request: Request<Streaming<ListenRequest>>,
    ) -> Reply<Self::ListenStream> {
        let (caller, requests) = self.requests(request)?;
        let (api, listener) = (self.clone(), caller.clone());
        // Headers go out first, since some clients wait for them before they send anything.
        let opened = stream::once(async move {
            let (first, rest) = first_and_rest(requests).await?;
            api.consumers.listen(listener, first, rest)
        });
        Ok(super::responses::deliver(self.until_stopped(&caller, opened.try_flatten())))
    }

    async fn acknowledge(
        &self,
        request: Request<AcknowledgeRequest>,
    ) -> Reply<AcknowledgeResponse> {
        let (Call { caller, .. }, request) = open(request)?;
        self.act(&caller, &request.ack_ids, Act::Acknowledge).await?;
        Ok(Response::new(AcknowledgeResponse {}))
    }

    async fn release(&self, request: Request<ReleaseRequest>) -> Reply<ReleaseResponse> {
        let (Call { caller, .. }, request) = open(request)?;
        self.act(&caller, &request.ack_ids, Act::Release).await?;
        Ok(Response::new(ReleaseResponse {}))
    }

    async fn reject(&self, request: Request<RejectRequest>) -> Reply<RejectResponse> {
        let (Call { caller, .. }, RejectRequest { ack_ids, error }) = open(request)?;
        self.act(&caller, &ack_ids, Act::Reject(Cause::new(DeadLetterReason::Rejected, &error)))
            .await?;
        Ok(Response::new(RejectResponse {}))
    }

    async fn extend_lease(
        &self,
        request: Request<ExtendLeaseRequest>,
    ) -> Reply<ExtendLeaseResponse> {
        let (Call { caller, .. }, ExtendLeaseRequest { ack_ids, lease }) = open(request)?;
        let lease = time::duration("lease", lease)?;
        check_batch(&ack_ids)?;
        let mut results = self.consumers.act(&caller, &ack_ids, &Act::Extend(lease)).await;
        let parsed = ack_ids
            .iter()
            .zip(&mut results)
            .filter_map(|(id, result)| Some((id.parse::<AckId>().ok()?, result)));
        let of_triggers = parsed.filter(|(id, _)| id.lender.is_trigger());
        let extensions = of_triggers
            .map(async |(id, result)| *result = self.extend_run(&caller, id, lease).await);
        join_all(extensions.collect::<Vec<_>>()).await;
        batch(results)?;
        Ok(Response::new(ExtendLeaseResponse {}))
    }

    async fn receive_stream(
        &self,
        request: Request<ReceiveStreamRequest>,
    ) -> Reply<Self::ReceiveStreamStream> {
        let (Call { caller, .. }, request) = open(request)?;
        let reading = Reading::new(&request)?;
        let Some(loan) = self.borrow(&caller, &request, &reading).await? else {
            return Ok(Response::new(stream::empty().boxed()));
        };
        let frames = frames(loan, reading, self.context.budget.clone());
        Ok(super::responses::deliver(
            self.until_stopped(&caller, frames)
                .map_ok(|frame| ReceiveStreamResponse { frame: Some(frame) }),
        ))
    }

    async fn close_stream(
        &self,
        request: Request<CloseStreamRequest>,
    ) -> Reply<CloseStreamResponse> {
        let (Call { caller, .. }, CloseStreamRequest { ack_id, discard }) = open(request)?;
        let close = async {
            match ack_id.parse::<AckId>()? {
                id if id.lender.is_trigger() => {
                    self.extend_run(&caller, id, None).await.map(|()| false)
                }
                id => self.consumers.lender_of(&caller, id)?.close_stream(id.number, discard).await,
            }
        };
        let dead_lettered = close.await.map_err(|error| error.at("ack_id"))?;
        Ok(Response::new(CloseStreamResponse { dead_lettered }))
    }
}
