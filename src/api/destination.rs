use std::sync::Arc;

use tonic::{Request, Response};

use super::{Api, Call, Reply, open, page};
use crate::{
    access::{Right, Thing},
    connection,
    error::{Error, Reason, Result},
    message::{self, MAX_FRAME_WEIGHT, MAX_HEADER_BYTES, MAX_INLINE_BODY},
    proto::{destination_service_server::DestinationService, *},
    provider::{Backlog, Credit, Depth},
    receiver::subscription_spec,
};

/// A page may end with one more message of the largest size.
const BROWSE_BYTES: usize = MAX_FRAME_WEIGHT - MAX_INLINE_BODY - 2 * MAX_HEADER_BYTES;
/// How many destinations are read at once for a caller who may not see them all.
const LEAST_SIFTED: usize = 500;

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
        request: Request<ListConnectionsRequest>,
    ) -> Reply<ListConnectionsResponse> {
        let Call { caller, .. } = Call::of(&request)?;
        let all = self.context.connections.iter();
        let visible = all.filter(|found| caller.may(Right::Read, Thing::PartOf(&found.name)));
        let connections = visible.map(|connection| {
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
        let (Call { caller, .. }, asked) = open(request)?;
        let ListDestinationsRequest { connection, page_size, page_token: mut after } = asked;
        caller.check(Right::Read, Thing::PartOf(&connection))?;
        let (provider, size) =
            (&self.context.connections.get(&connection)?.provider, page::size(page_size));
        let visible = |depth: &Depth| {
            caller.may(Right::Read, Thing::Destination(&connection, &depth.destination))
        };
        // A page's token is a name, so it must end with one that the caller may see.
        let (mut destinations, mut more) = (Vec::<Destination>::new(), true);
        while more && destinations.len() <= size {
            let count = if caller.is_limited() { size.max(LEAST_SIFTED) } else { size } + 1;
            let depths = provider.destinations(&after, count).await?;
            more = depths.len() >= count;
            after = depths.last().map(|last| last.destination.to_string()).unwrap_or_default();
            destinations.extend(depths.into_iter().filter(visible).map(Destination::from));
        }
        let next_page_token = page::cut(&mut destinations, size, |destination| &destination.name);
        Ok(Response::new(ListDestinationsResponse { destinations, next_page_token }))
    }

    async fn get_destination(&self, request: Request<GetDestinationRequest>) -> Reply<Destination> {
        let (Call { caller, .. }, GetDestinationRequest { connection, destination }) =
            open(request)?;
        caller.check_field(Right::Read, &connection, &destination)?;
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
        let (Call { caller, .. }, asked) = open(request)?;
        caller.check_field(Right::Receive, &asked.connection, &asked.destination)?;
        let names = [&*asked.destination, &asked.selector, &asked.durable_subscription];
        let (connection, backlog) = self.backlog(&asked.connection, names)?;
        if let Some(name) = &backlog.durable {
            let own = caller.check_name(&asked.connection, &backlog.destination, name);
            own.map_err(|error| error.at("durable_subscription"))?;
        }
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
        let (call, asked) = open(request)?;
        call.caller.check_field(Right::Admin, &asked.connection, &asked.destination)?;
        let place = [&*asked.connection, &asked.destination, &asked.durable_subscription].join(" ");
        self.to_the_end(&call, Some(place.trim().to_owned()), async move |api| {
            let names = [&*asked.destination, &asked.selector, &asked.durable_subscription];
            let (connection, backlog) = api.backlog(&asked.connection, names)?;
            api.consumers.give_back(&backlog.destination);
            Ok(PurgeDestinationResponse { purged: connection.purge(&backlog).await? })
        })
        .await
    }
}
