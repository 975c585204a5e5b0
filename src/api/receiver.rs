use futures_util::StreamExt;
use tonic::{Request, Response};

use super::{Api, Reply, Responses, page, respond};
use crate::proto::{receiver_service_server::ReceiverService, *};

#[tonic::async_trait]
impl ReceiverService for Api {
    type WatchReceiversStream = Responses<WatchReceiversResponse>;

    async fn list_receivers(
        &self,
        request: Request<ListReceiversRequest>,
    ) -> Reply<ListReceiversResponse> {
        let ListReceiversRequest { page_size, page_token, link } = request.into_inner();
        let size = page::size(page_size);
        let mut receivers =
            self.context.receivers.list(&link, &page_token).take(size + 1).collect();
        let next_page_token = page::cut(&mut receivers, size, |receiver: &Receiver| &receiver.name);
        Ok(Response::new(ListReceiversResponse { receivers, next_page_token }))
    }

    async fn get_receiver(&self, request: Request<GetReceiverRequest>) -> Reply<Receiver> {
        Ok(Response::new(self.context.receivers.get(&request.into_inner().name)?))
    }

    async fn watch_receivers(
        &self,
        request: Request<WatchReceiversRequest>,
    ) -> Reply<Self::WatchReceiversStream> {
        let changes = self.context.receivers.watch(request.into_inner().link);
        let responses =
            changes.map(|receiver| Ok(WatchReceiversResponse { receiver: Some(receiver) }));
        Ok(respond(self.until_stopped(responses)))
    }

    async fn set_receiver_state(
        &self,
        request: Request<SetReceiverStateRequest>,
    ) -> Reply<Receiver> {
        let request = request.into_inner();
        self.to_the_end(async move |api| api.context.receivers.set(request).await).await
    }
}
