use futures_util::StreamExt;
use tonic::{Request, Response};

use super::{Api, Call, Reply, Responses, open, page, respond};
use crate::{
    access::{Caller, Right, Thing},
    error::Result,
    proto::{receiver_service_server::ReceiverService, *},
};

impl Api {
    fn receiver(&self, caller: &Caller, right: Right, name: &str) -> Result<Receiver> {
        let found = Some(self.context.receivers.get(name)?).filter(|r| may(caller, right, r));
        found.ok_or_else(|| caller.lacks(right, "this receiver").at("name"))
    }
}

/// A trigger's receiver counts as that trigger, and any other as its destination.
fn may(caller: &Caller, right: Right, receiver: &Receiver) -> bool {
    if let Some(trigger) = receiver.link.strip_prefix("triggers/") {
        return caller.may(right, Thing::Trigger(trigger));
    }
    let destination = receiver.status.as_ref().map_or("", |status| &status.destination);
    caller.check_field(right, &receiver.connection, destination).is_ok()
}

#[tonic::async_trait]
impl ReceiverService for Api {
    type WatchReceiversStream = Responses<WatchReceiversResponse>;

    async fn list_receivers(
        &self,
        request: Request<ListReceiversRequest>,
    ) -> Reply<ListReceiversResponse> {
        let (call, ListReceiversRequest { page_size, page_token, link }) = open(request)?;
        let size = page::size(page_size);
        let all = self.context.receivers.list(&link, &page_token);
        let mut receivers =
            all.filter(|r| may(&call.caller, Right::Read, r)).take(size + 1).collect();
        let next_page_token = page::cut(&mut receivers, size, |receiver: &Receiver| &receiver.name);
        Ok(Response::new(ListReceiversResponse { receivers, next_page_token }))
    }

    async fn get_receiver(&self, request: Request<GetReceiverRequest>) -> Reply<Receiver> {
        let (call, GetReceiverRequest { name }) = open(request)?;
        Ok(Response::new(self.receiver(&call.caller, Right::Read, &name)?))
    }

    async fn watch_receivers(
        &self,
        request: Request<WatchReceiversRequest>,
    ) -> Reply<Self::WatchReceiversStream> {
        let (Call { caller, .. }, WatchReceiversRequest { link }) = open(request)?;
        let (all, watcher) = (self.context.receivers.watch(link), caller.clone());
        let changes = all.filter(move |r| std::future::ready(may(&watcher, Right::Read, r)));
        let responses =
            changes.map(|receiver| Ok(WatchReceiversResponse { receiver: Some(receiver) }));
        Ok(respond(self.until_stopped(&caller, responses)))
    }

    async fn set_receiver_state(
        &self,
        request: Request<SetReceiverStateRequest>,
    ) -> Reply<Receiver> {
        let (call, request) = open(request)?;
        let subject = Some(self.receiver(&call.caller, Right::Admin, &request.name)?.name);
        self.to_the_end(&call, subject, async move |api| api.context.receivers.set(request).await)
            .await
    }
}
