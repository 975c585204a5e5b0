use async_stream::try_stream;
use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{Request, Response, Streaming};

use super::{
    Api, Call, Reply, Responses, dead_letters::subject, first_and_rest, mask, open, page, required,
    respond,
};
use crate::{
    access::{Right, Thing},
    body::Piece,
    dead_letters::Choice,
    declaration::check_undeclared,
    error::Result,
    proto::{
        read_dead_letter_response::Frame, trigger_service_server::TriggerService,
        worker_service_server::WorkerService, *,
    },
    trigger::{Manner, Order, check_author, check_sources},
};

impl Api {
    async fn order(&self, call: Call, name: String, order: Order) -> Reply<Trigger> {
        check(&call, Right::Admin, "name", &name)?;
        self.to_the_end(&call, Some(name.clone()), async move |api| {
            api.triggers.order(&name, order).await.map_err(|error| error.at("name"))
        })
        .await
    }
}

/// Checks a right over the trigger that `field` names.
fn check(call: &Call, right: Right, field: &str, name: &str) -> Result<()> {
    call.caller.check(right, Thing::Trigger(name)).map_err(|error| error.at(field))
}

#[tonic::async_trait]
impl TriggerService for Api {
    type WatchTriggersStream = Responses<WatchTriggersResponse>;
    type ReadDeadLetterStream = Responses<ReadDeadLetterResponse>;

    async fn create_trigger(&self, request: Request<CreateTriggerRequest>) -> Reply<Trigger> {
        let (call, CreateTriggerRequest { trigger, template, validate_only, disabled }) =
            open(request)?;
        let mut trigger = required("trigger", trigger)?;
        if !template.is_empty() {
            check(&call, Right::Read, "template", &template)?;
            let template =
                self.triggers.template(&template).map_err(|error| error.at("template"))?;
            trigger = mask::apply("Trigger", &template, &trigger, None)?;
        }
        trigger.declared_in.clear();
        check_author(&call.caller, &trigger, &self.context.connections)
            .map_err(|error| error.at("trigger"))?;
        let caller = call.caller.clone();
        self.to_the_end(&call, (!validate_only).then(|| trigger.name.clone()), async move |api| {
            api.triggers
                .create(&caller, trigger, disabled, validate_only)
                .await
                .map_err(|error| error.at("trigger"))
        })
        .await
    }

    async fn get_trigger(&self, request: Request<GetTriggerRequest>) -> Reply<Trigger> {
        let (call, GetTriggerRequest { name }) = open(request)?;
        check(&call, Right::Read, "name", &name)?;
        Ok(Response::new(self.triggers.get(&name).map_err(|error| error.at("name"))?))
    }

    async fn list_triggers(
        &self,
        request: Request<ListTriggersRequest>,
    ) -> Reply<ListTriggersResponse> {
        let (call, ListTriggersRequest { page_size, page_token, package }) = open(request)?;
        let size = page::size(page_size);
        let mut triggers = self.triggers.list(&call.caller, &package, &page_token, size + 1);
        let next_page_token = page::cut(&mut triggers, size, |trigger| &trigger.name);
        let throttle = Some(self.triggers.throttle());
        Ok(Response::new(ListTriggersResponse { triggers, next_page_token, throttle }))
    }

    async fn update_trigger(&self, request: Request<UpdateTriggerRequest>) -> Reply<Trigger> {
        let (call, UpdateTriggerRequest { trigger, update_mask, validate_only, force }) =
            open(request)?;
        let (caller, patch) = (call.caller.clone(), required("trigger", trigger)?);
        check(&call, Right::Admin, "trigger.name", &patch.name)?;
        mask::apply("Trigger", &patch, &patch, update_mask.as_ref())?;
        self.to_the_end(&call, (!validate_only).then(|| patch.name.clone()), async move |api| {
            let change = |old: &Trigger| {
                check_sources(&caller, old)?;
                check_undeclared(&old.declared_in)?;
                let mut new = mask::apply("Trigger", old, &patch, update_mask.as_ref())?;
                new.declared_in.clear();
                check_author(&caller, &new, &api.context.connections).map(|()| new)
            };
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
        let (call, DeleteTriggerRequest { name, mut etag, discard_backlog }) = open(request)?;
        check(&call, Right::Admin, "name", &name)?;
        let checked = self.triggers.get(&name).map_err(|error| error.at("name"))?;
        check_sources(&call.caller, &checked)?;
        check_undeclared(&checked.declared_in).map_err(|error| error.at("name"))?;
        if etag.is_empty() && call.caller.is_limited() {
            etag = checked.etag;
        }
        self.to_the_end(&call, Some(name.clone()), async move |api| {
            api.triggers.delete(&name, &etag, discard_backlog).await?;
            Ok(DeleteTriggerResponse {})
        })
        .await
    }

    async fn enable_trigger(&self, request: Request<EnableTriggerRequest>) -> Reply<Trigger> {
        let (call, request) = open(request)?;
        self.order(call, request.name, Order::Enable).await
    }

    async fn disable_trigger(&self, request: Request<DisableTriggerRequest>) -> Reply<Trigger> {
        let (call, request) = open(request)?;
        self.order(call, request.name, Order::Disable).await
    }

    async fn suspend_trigger(&self, request: Request<SuspendTriggerRequest>) -> Reply<Trigger> {
        let (call, SuspendTriggerRequest { name, until_restart }) = open(request)?;
        self.order(call, name, Order::Suspend { until_restart }).await
    }

    async fn resume_trigger(&self, request: Request<ResumeTriggerRequest>) -> Reply<Trigger> {
        let (call, request) = open(request)?;
        self.order(call, request.name, Order::Resume).await
    }

    async fn watch_triggers(
        &self,
        request: Request<WatchTriggersRequest>,
    ) -> Reply<Self::WatchTriggersStream> {
        let (call, request) = open(request)?;
        if !request.name.is_empty() {
            check(&call, Right::Read, "name", &request.name)?;
        }
        let caller = call.caller.clone();
        let visible = self.triggers.watch(request)?.filter(move |news| {
            let shown = |trigger: &Trigger| caller.may(Right::Read, Thing::Trigger(&trigger.name));
            std::future::ready(news.trigger.as_ref().is_some_and(shown))
        });
        Ok(respond(self.until_stopped(&call.caller, visible.map(Ok))))
    }

    async fn get_throttle(&self, _: Request<GetThrottleRequest>) -> Reply<Throttle> {
        Ok(Response::new(self.triggers.throttle()))
    }

    async fn update_throttle(&self, request: Request<UpdateThrottleRequest>) -> Reply<Throttle> {
        let (call, UpdateThrottleRequest { throttle, update_mask }) = open(request)?;
        let patch = throttle.unwrap_or_default();
        self.to_the_end(&call, Some("throttle".into()), async move |api| {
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
        let (call, ListOpenJoinsRequest { trigger, page_size, page_token }) = open(request)?;
        check(&call, Right::Read, "trigger", &trigger)?;
        let size = page::size(page_size);
        let mut joins = self.triggers.open_joins(&trigger, &page_token, size + 1).await?;
        let next_page_token = page::cut(&mut joins, size, |join| &join.key);
        Ok(Response::new(ListOpenJoinsResponse { joins, next_page_token }))
    }

    async fn list_dead_letters(
        &self,
        request: Request<ListDeadLettersRequest>,
    ) -> Reply<ListDeadLettersResponse> {
        let (call, ListDeadLettersRequest { trigger, queue, reason, page_size, page_token }) =
            open(request)?;
        let letters =
            self.dead_letters(&call.caller, &[Right::Receive], &trigger, queue.as_ref())?;
        let choice = Choice { reason, message_ids: Vec::new() };
        let listed = letters.list(&choice, &page_token, page::size(page_size));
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
        let (call, ReadDeadLetterRequest { trigger, queue, message_id, offset }) = open(request)?;
        let letters =
            self.dead_letters(&call.caller, &[Right::Receive], &trigger, queue.as_ref())?;
        let (letter, mut reader) = letters.read(&self.context, &message_id, offset).await?;
        let frames = try_stream! {
            yield ReadDeadLetterResponse { frame: Some(Frame::DeadLetter(letter)) };
            while let Piece::Chunk { offset, data } = reader.next().await? {
                yield ReadDeadLetterResponse { frame: Some(Frame::Chunk(Chunk { offset: Some(offset), data })) };
            }
        };
        Ok(respond(self.until_stopped(&call.caller, frames)))
    }

    async fn purge_dead_letters(
        &self,
        request: Request<PurgeDeadLettersRequest>,
    ) -> Reply<PurgeDeadLettersResponse> {
        let (call, PurgeDeadLettersRequest { trigger, queue, reason, message_ids }) =
            open(request)?;
        let letters = self.dead_letters(&call.caller, &[Right::Admin], &trigger, queue.as_ref())?;
        self.to_the_end(&call, subject(&trigger, &letters), async move |_| {
            let purged = letters.purge(&Choice { reason, message_ids }).await?;
            Ok(PurgeDeadLettersResponse { purged })
        })
        .await
    }

    async fn replay_dead_letters(
        &self,
        request: Request<ReplayDeadLettersRequest>,
    ) -> Reply<ReplayDeadLettersResponse> {
        let (call, asked) = open(request)?;
        // They may be of an earlier trigger of this name, and go to a service of the caller's.
        let (caller, rights) = (call.caller.clone(), [Right::Admin, Right::Receive]);
        let letters = self.dead_letters(&caller, &rights, &asked.trigger, asked.queue.as_ref())?;
        self.to_the_end(&call, subject(&asked.trigger, &letters), async move |api| {
            let replayed = api.replay(&caller, letters, asked).await?;
            Ok(ReplayDeadLettersResponse { replayed })
        })
        .await
    }
}

#[tonic::async_trait]
impl WorkerService for Api {
    type WorkStream = Responses<WorkResponse>;

    async fn work(&self, request: Request<Streaming<WorkRequest>>) -> Reply<Self::WorkStream> {
        let (api, (caller, requests)) = (self.clone(), self.requests(request)?);
        // Headers go out first, since some clients wait for them before they send anything.
        let attached = stream::once(async move {
            let (first, rest) = first_and_rest(requests).await?;
            api.triggers.services().work(caller, first, rest, &api.context.tasks)
        });
        Ok(super::responses::deliver(attached.try_flatten()))
    }
}
