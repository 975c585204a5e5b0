use async_stream::try_stream;
use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{Request, Response, Streaming};

use super::{Api, Reply, Responses, first_and_rest, mask, page, required, respond};
use crate::{
    body::Piece,
    proto::{
        read_dead_letter_response::Frame, trigger_service_server::TriggerService,
        worker_service_server::WorkerService, *,
    },
    trigger::{Choice, Manner, Order},
};

impl Api {
    async fn order(&self, name: String, order: Order) -> Reply<Trigger> {
        let ordered = self.triggers.order(&name, order).await;
        Ok(Response::new(ordered.map_err(|error| error.at("name"))?))
    }
}

#[tonic::async_trait]
impl TriggerService for Api {
    type WatchTriggersStream = Responses<WatchTriggersResponse>;
    type ReadDeadLetterStream = Responses<ReadDeadLetterResponse>;

    async fn create_trigger(&self, request: Request<CreateTriggerRequest>) -> Reply<Trigger> {
        let CreateTriggerRequest { trigger, template, validate_only, disabled } =
            request.into_inner();
        let mut trigger = required("trigger", trigger)?;
        if !template.is_empty() {
            let template =
                self.triggers.template(&template).map_err(|error| error.at("template"))?;
            trigger = mask::apply("Trigger", &template, &trigger, None)?;
        }
        self.to_the_end(async move |api| {
            api.triggers
                .create(trigger, disabled, validate_only)
                .await
                .map_err(|error| error.at("trigger"))
        })
        .await
    }

    async fn get_trigger(&self, request: Request<GetTriggerRequest>) -> Reply<Trigger> {
        Ok(Response::new(
            self.triggers.get(&request.get_ref().name).map_err(|error| error.at("name"))?,
        ))
    }

    async fn list_triggers(
        &self,
        request: Request<ListTriggersRequest>,
    ) -> Reply<ListTriggersResponse> {
        let ListTriggersRequest { page_size, page_token, package } = request.into_inner();
        let size = page::size(page_size);
        let mut triggers = self.triggers.list(&package, &page_token, size + 1);
        let next_page_token = page::cut(&mut triggers, size, |trigger| &trigger.name);
        let throttle = Some(self.triggers.throttle());
        Ok(Response::new(ListTriggersResponse { triggers, next_page_token, throttle }))
    }

    async fn update_trigger(&self, request: Request<UpdateTriggerRequest>) -> Reply<Trigger> {
        let UpdateTriggerRequest { trigger, update_mask, validate_only, force } =
            request.into_inner();
        let patch = required("trigger", trigger)?;
        mask::apply("Trigger", &patch, &patch, update_mask.as_ref())?;
        self.to_the_end(async move |api| {
            let change = |old: &Trigger| mask::apply("Trigger", old, &patch, update_mask.as_ref());
            let manner = Manner { validate_only, force };
            let updated = api.triggers.update(&patch.name, &patch.etag, change, manner).await;
            updated.map_err(|error| error.at("trigger"))
        })
        .await
    }

    async fn delete_trigger(
        &self,
        request: Request<DeleteTriggerRequest>,
    ) -> Reply<DeleteTriggerResponse> {
        let DeleteTriggerRequest { name, etag, discard_backlog } = request.into_inner();
        self.to_the_end(async move |api| {
            api.triggers.delete(&name, &etag, discard_backlog).await?;
            Ok(DeleteTriggerResponse {})
        })
        .await
    }

    async fn enable_trigger(&self, request: Request<EnableTriggerRequest>) -> Reply<Trigger> {
        self.order(request.into_inner().name, Order::Enable).await
    }

    async fn disable_trigger(&self, request: Request<DisableTriggerRequest>) -> Reply<Trigger> {
        self.order(request.into_inner().name, Order::Disable).await
    }

    async fn suspend_trigger(&self, request: Request<SuspendTriggerRequest>) -> Reply<Trigger> {
        let SuspendTriggerRequest { name, until_restart } = request.into_inner();
        self.order(name, Order::Suspend { until_restart }).await
    }

    async fn resume_trigger(&self, request: Request<ResumeTriggerRequest>) -> Reply<Trigger> {
        self.order(request.into_inner().name, Order::Resume).await
    }

    async fn watch_triggers(
        &self,
        request: Request<WatchTriggersRequest>,
    ) -> Reply<Self::WatchTriggersStream> {
        Ok(respond(self.until_stopped(self.triggers.watch(request.into_inner())?.map(Ok))))
    }

    async fn get_throttle(&self, _: Request<GetThrottleRequest>) -> Reply<Throttle> {
        Ok(Response::new(self.triggers.throttle()))
    }

    async fn update_throttle(&self, request: Request<UpdateThrottleRequest>) -> Reply<Throttle> {
        let UpdateThrottleRequest { throttle, update_mask } = request.into_inner();
        let patch = throttle.unwrap_or_default();
        self.to_the_end(async move |api| {
            let change =
                |old: &Throttle| mask::apply("Throttle", old, &patch, update_mask.as_ref());
            api.triggers.update_throttle(change).await
        })
        .await
    }

    async fn list_open_joins(
        &self,
        request: Request<ListOpenJoinsRequest>,
    ) -> Reply<ListOpenJoinsResponse> {
        let ListOpenJoinsRequest { trigger, page_size, page_token } = request.into_inner();
        let size = page::size(page_size);
        let mut joins = self.triggers.open_joins(&trigger, &page_token, size + 1).await?;
        let next_page_token = page::cut(&mut joins, size, |join| &join.key);
        Ok(Response::new(ListOpenJoinsResponse { joins, next_page_token }))
    }

    async fn list_dead_letters(
        &self,
        request: Request<ListDeadLettersRequest>,
    ) -> Reply<ListDeadLettersResponse> {
        let ListDeadLettersRequest { trigger, reason, page_size, page_token } =
            request.into_inner();
        let choice = Choice { trigger, reason, message_ids: Vec::new() };
        let listed = self.triggers.list_dead_letters(&choice, &page_token, page::size(page_size));
        let (dead_letters, next) = listed.await?;
        Ok(Response::new(ListDeadLettersResponse {
            dead_letters,
            next_page_token: next.unwrap_or_default(),
        }))
    }

    async fn read_dead_letter(
        &self,
        request: Request<ReadDeadLetterRequest>,
    ) -> Reply<Self::ReadDeadLetterStream> {
        let ReadDeadLetterRequest { trigger, message_id, offset } = request.into_inner();
        let (letter, mut reader) =
            self.triggers.read_dead_letter(trigger, &message_id, offset).await?;
        let frames = try_stream! {
            yield ReadDeadLetterResponse { frame: Some(Frame::DeadLetter(letter)) };
            while let Piece::Chunk { offset, data } = reader.next().await? {
                yield ReadDeadLetterResponse { frame: Some(Frame::Chunk(Chunk { offset: Some(offset), data })) };
            }
        };
        Ok(respond(self.until_stopped(frames)))
    }

    async fn purge_dead_letters(
        &self,
        request: Request<PurgeDeadLettersRequest>,
    ) -> Reply<PurgeDeadLettersResponse> {
        let PurgeDeadLettersRequest { trigger, reason, message_ids } = request.into_inner();
        self.to_the_end(async move |api| {
            let purged =
                api.triggers.purge_dead_letters(&Choice { trigger, reason, message_ids }).await?;
            Ok(PurgeDeadLettersResponse { purged })
        })
        .await
    }

    async fn replay_dead_letters(
        &self,
        request: Request<ReplayDeadLettersRequest>,
    ) -> Reply<ReplayDeadLettersResponse> {
        let ReplayDeadLettersRequest { trigger, reason, message_ids } = request.into_inner();
        self.to_the_end(async move |api| {
            let replayed =
                api.triggers.replay_dead_letters(&Choice { trigger, reason, message_ids }).await?;
            Ok(ReplayDeadLettersResponse { replayed })
        })
        .await
    }
}

#[tonic::async_trait]
impl WorkerService for Api {
    type WorkStream = Responses<WorkResponse>;

    async fn work(&self, request: Request<Streaming<WorkRequest>>) -> Reply<Self::WorkStream> {
        let (api, requests) = (self.clone(), self.until_stopped(super::requests(request)));
        // Headers go out first, since some clients wait for them before they send anything.
        let attached = stream::once(async move {
            let (first, rest) = first_and_rest(requests).await?;
            api.triggers.services().work(first, rest, &api.context.tasks)
        });
        Ok(respond(attached.try_flatten()))
    }
}
