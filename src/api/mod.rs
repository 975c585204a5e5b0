//! The gRPC and HTTP edges: they convert requests, and map errors to statuses.

mod agent;
mod consumer;
mod destination;
mod intake;
mod mask;
mod metering;
mod metrics;
mod page;
pub mod probes;
mod producer;
mod receiver;
mod status;
mod trigger;

use std::{sync::Arc, task::Poll};

use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming, server::NamedService, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};

pub use self::{intake::Intake, metering::meter, metrics::CountCalls, status::explain_oversize};
use crate::{
    consumer::Consumers,
    context::Context,
    error::{Error, Reason, Result},
    forward::Agents,
    message::MAX_REQUEST_BYTES,
    proto::{
        self, agent_service_server::AgentServiceServer,
        consumer_service_server::ConsumerServiceServer,
        destination_service_server::DestinationServiceServer,
        forward_service_server::ForwardServiceServer,
        producer_service_server::ProducerServiceServer,
        receiver_service_server::ReceiverServiceServer,
        trigger_service_server::TriggerServiceServer, worker_service_server::WorkerServiceServer,
    },
    trigger::Triggers,
};

const SERVICES: [&str; 8] = [
    AgentServiceServer::<Api>::NAME,
    ForwardServiceServer::<Api>::NAME,
    ProducerServiceServer::<Api>::NAME,
    ConsumerServiceServer::<Api>::NAME,
    DestinationServiceServer::<Api>::NAME,
    ReceiverServiceServer::<Api>::NAME,
    TriggerServiceServer::<Api>::NAME,
    WorkerServiceServer::<Api>::NAME,
];

type Reply<T> = Result<Response<T>, Status>;
type Responses<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Api {
    pub context: Context,
    pub consumers: Arc<Consumers>,
    pub triggers: Arc<Triggers>,
    pub agents: Arc<Agents>,
    /// Ends the streaming calls, which would otherwise hold up a shutdown.
    pub stopped: CancellationToken,
}

impl Api {
    /// All services, with health and both versions of reflection.
    pub fn routes(self) -> Result<(Routes, HealthReporter)> {
        let reflection = || {
            let builder = tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
                .register_encoded_file_descriptor_set(tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET)
                // So that tools can show an error's details.
                .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET);
            let others = ["grpc.health.v1.Health", "grpc.reflection.v1.ServerReflection"];
            SERVICES
                .iter()
                .chain(&others)
                .fold(builder, |builder, name| builder.with_service_name(*name))
        };
        let failed = |cause| Reason::Internal.because(format!("cannot set up reflection: {cause}"));
        let (reporter, health) = tonic_health::server::health_reporter();
        let api = Arc::new(self);
        let routes = Routes::new(health)
            .add_service(reflection().build_v1().map_err(failed)?)
            .add_service(reflection().build_v1alpha().map_err(failed)?)
            .add_service(
                ProducerServiceServer::from_arc(api.clone())
                    .max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(
                WorkerServiceServer::from_arc(api.clone())
                    .max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(
                ForwardServiceServer::from_arc(api.clone())
                    .max_decoding_message_size(MAX_REQUEST_BYTES),
            )
            .add_service(AgentServiceServer::from_arc(api.clone()))
            .add_service(ConsumerServiceServer::from_arc(api.clone()))
            .add_service(DestinationServiceServer::from_arc(api.clone()))
            .add_service(ReceiverServiceServer::from_arc(api.clone()))
            .add_service(TriggerServiceServer::from_arc(api));
        Ok((routes.prepare(), reporter))
    }

    /// Runs a change that must not stop halfway when its caller goes away.
    async fn to_the_end<T, F>(&self, change: impl FnOnce(Self) -> F) -> Reply<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.context.tasks.spawn(change(self.clone()));
        Ok(Response::new(task.await.unwrap_or_else(|_| Err(Error::shutting_down()))?))
    }

    /// Ends `items` with an error when the server stops.
    fn until_stopped<T: Send + 'static>(
        &self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let (mut items, mut stopped) =
            (Box::pin(items), Some(Box::pin(self.stopped.clone().cancelled_owned())));
        Box::pin(stream::poll_fn(move |cx| {
            match stopped.as_mut().map(|stopped| stopped.as_mut().poll(cx)) {
                Some(Poll::Pending) => items.poll_next_unpin(cx),
                _ => Poll::Ready(stopped.take().map(|_| Err(Error::shutting_down()))),
            }
        }))
    }
}

/// Sets the health of the server and of each of its services.
pub async fn report_health(reporter: &HealthReporter, status: ServingStatus) {
    for service in SERVICES.into_iter().chain([""]) {
        reporter.set_service_status(service, status).await;
    }
}

fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid(field, format!("give the {field}")))
}

fn requests<T>(request: Request<Streaming<T>>) -> impl Stream<Item = Result<T>> + Unpin {
    request.into_inner().map_err(status::unreadable)
}

async fn first_and_rest<T, S: Stream<Item = Result<T>> + Unpin>(mut requests: S) -> Result<(T, S)> {
    let first = requests.next().await.transpose()?;
    let empty = || Reason::InvalidArgument.because("the call ended before its first request");
    Ok((first.ok_or_else(empty)?, requests))
}

fn respond<T>(responses: impl Stream<Item = Result<T>> + Send + 'static) -> Response<Responses<T>> {
    Response::new(responses.map_err(Status::from).boxed())
}
