use std::sync::Arc;

use tonic::{Request, Response};

use super::{Api, Reply, page};
use crate::{
    connection,
    error::{Error, Reason, Result},
    message::{self, MAX_FRAME_WEIGHT, MAX_HEADER_BYTES, MAX_INLINE_BODY},
    proto::{destination_service_server::DestinationService, *},
    provider::{Backlog, Credit, Depth},
    receiver::subscription_spec,
};

/// A page may end with one more message of the largest size.
const BROWSE_BYTES: usize = MAX_FRAME_WEIGHT - MAX_INLINE_BODY - 2 * MAX_HEADER_BYTES;

impl From<Depth> for Destination {
    fn from(Depth { destination, messages, durable }: Depth) -> Self {
        let durable = durable.into_iter().map(|(name, depth)| DurableSubscription { name, depth });
        Self {
            name: destination.to_string(),
            depth: messages,
            durable_subscriptions: durable.collect(),
        }
    }
}

impl Api {
    fn backlog(
        &self,
        connection: &str,
        [destination, selector, durable]: [&str; 3],
    ) -> Result<(&Arc<connection::Connection>, Backlog)> {
        let connection = self.context.connections.get(connection)?;
        let backlog = subscription_spec(connection, destination, selector, durable)?;
        if backlog.destination.is_topic() && backlog.durable.is_none() {
            let message = "a topic keeps messages only in its durable subscriptions; name one";
            return Err(Error::invalid("durable_subscription", message));
        }
        Ok((connection, backlog))
    }
}

#[tonic::async_trait]
impl DestinationService for Api {
    async fn list_connections(
        &self,
        _: Request<ListConnectionsRequest>,
    ) -> Reply<ListConnectionsResponse> {
        let connections = self.context.connections.iter().map(|connection| {
            let cause = connection.provider.health().err().map(|cause| cause.to_string());
            Connection {
                name: connection.name.clone(),
                provider: connection.provider.name().to_owned(),
                healthy: cause.is_none(),
                cause: cause.unwrap_or_default(),
                transacted: connection.transacted,
            }
        });
        Ok(Response::new(ListConnectionsResponse { connections: connections.collect() }))
    }

    async fn list_destinations(
        &self,
        request: Request<ListDestinationsRequest>,
    ) -> Reply<ListDestinationsResponse> {
        let ListDestinationsRequest { connection, page_size, page_token } = request.into_inner();
        let (provider, size) =
            (&self.context.connections.get(&connection)?.provider, page::size(page_size));
        let depths = provider.destinations(&page_token, size + 1).await?;
        let mut destinations: Vec<Destination> = depths.into_iter().map(Into::into).collect();
        let next_page_token = page::cut(&mut destinations, size, |destination| &destination.name);
        Ok(Response::new(ListDestinationsResponse { destinations, next_page_token }))
    }

    async fn get_destination(&self, request: Request<GetDestinationRequest>) -> Reply<Destination> {
        let GetDestinationRequest { connection, destination } = request.into_inner();
        let provider = &self.context.connections.get(&connection)?.provider;
        let destination = message::Destination::parse_field(&destination)?;
        let depth = provider.depth(&destination).await?.ok_or_else(|| {
            let message =
                format!("the broker has no {destination}; a send or a subscription creates it");
            Reason::NotFound.because(message).at("destination")
        })?;
        Ok(Response::new(depth.into()))
    }

    async fn browse_destination(
        &self,
        request: Request<BrowseDestinationRequest>,
    ) -> Reply<BrowseDestinationResponse> {
        let asked = request.into_inner();
        let names = [&*asked.destination, &asked.selector, &asked.durable_subscription];
        let (connection, backlog) = self.backlog(&asked.connection, names)?;
        let credit = Credit { count: page::size(asked.page_size), bytes: BROWSE_BYTES };
        let page = connection.browse(&backlog, &asked.page_token, credit).await?;
        let messages = page.messages.into_iter().map(|browsed| Delivery {
            delivery_count: browsed.delivery_count,
            ..browsed.message.into_delivery(&backlog.destination, false)
        });
        let next_page_token = page.next.unwrap_or_default();
        Ok(Response::new(BrowseDestinationResponse {
            messages: messages.collect(),
            next_page_token,
        }))
    }

    async fn purge_destination(
        &self,
        request: Request<PurgeDestinationRequest>,
    ) -> Reply<PurgeDestinationResponse> {
        let asked = request.into_inner();
        self.to_the_end(async move |api| {
            let names = [&*asked.destination, &asked.selector, &asked.durable_subscription];
            let (connection, backlog) = api.backlog(&asked.connection, names)?;
            api.consumers.give_back(&backlog.destination);
            Ok(PurgeDestinationResponse { purged: connection.purge(&backlog).await? })
        })
        .await
    }
}
