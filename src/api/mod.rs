//! The gRPC and HTTP edges: they convert requests, and map errors to statuses.

mod agent;
mod consumer;
mod dead_letters;
mod destination;
mod diagnosis;
mod guard;
mod intake;
mod mask;
mod metering;
mod metrics;
mod page;
pub mod probes;
mod producer;
mod receiver;
mod responses;
mod rights;
mod server;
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

pub use self::{
    guard::{Call, Guard},
    intake::Intake,
    metering::{Meter, meter},
    metrics::CountCalls,
    responses::restore_body,
    server::Configuration,
};
use crate::{
    access::Caller,
    consumer::Consumers,
    context::Context,
    error::{Error, Reason, Result, quote},
    forward::Agents,
    message::MAX_REQUEST_BYTES,
    proto::{
        self, agent_service_server::AgentServiceServer,
        consumer_service_server::ConsumerServiceServer,
        destination_service_server::DestinationServiceServer,
        forward_service_server::ForwardServiceServer,
        producer_service_server::ProducerServiceServer,
        receiver_service_server::ReceiverServiceServer, server_service_server::ServerServiceServer,
        trigger_service_server::TriggerServiceServer, worker_service_server::WorkerServiceServer,
    },
    trigger::Triggers,
};

const SERVICES: [&str; 9] = [
    AgentServiceServer::<Api>::NAME,
    ForwardServiceServer::<Api>::NAME,
    ProducerServiceServer::<Api>::NAME,
    ConsumerServiceServer::<Api>::NAME,
    DestinationServiceServer::<Api>::NAME,
    ReceiverServiceServer::<Api>::NAME,
    ServerServiceServer::<Api>::NAME,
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
    pub configuration: Configuration,
    /// Ends every [`Caller`], and so the streaming calls, which would otherwise hold up a shutdown.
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
            .add_service(WorkerServiceServer::from_arc(api.clone()))
            .add_service(ForwardServiceServer::from_arc(api.clone()))
            .add_service(AgentServiceServer::from_arc(api.clone()))
            .add_service(ConsumerServiceServer::from_arc(api.clone()))
            .add_service(DestinationServiceServer::from_arc(api.clone()))
            .add_service(ServerServiceServer::from_arc(api.clone()))
            .add_service(ReceiverServiceServer::from_arc(api.clone()))
            .add_service(TriggerServiceServer::from_arc(api));
        Ok((routes.prepare(), reporter))
    }

    /// Runs an administrative change to its end, even if its caller goes away, and logs who made
    /// it. `subject` is what it changes; `None` for a dry run or a change that is nobody's concern.
    async fn to_the_end<T, F>(
        &self,
        call: &Call,
        subject: Option<String>,
        change: impl FnOnce(Self) -> F,
    ) -> Reply<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (Call { caller, peer, path }, changing) = (call.clone(), change(self.clone()));
        let task = self.context.tasks.spawn(async move {
            let result = changing.await;
            if let Some(subject) = subject.as_deref().map(quote) {
                let (user, call) = (caller.name(), path.rsplit('/').next());
                let failure = result.as_ref().err().map(|error| error.reason().name());
                tracing::info!(target: "triggerd::audit", user, %peer, call, %subject, failure, "administrative change");
            }
            result
        });
        Ok(Response::new(task.await.unwrap_or_else(|_| Err(Error::shutting_down()))?))
    }

    /// Ends `items` with an error when the server stops or the caller's access changes.
    fn until_stopped<T: Send + 'static>(
        &self,
        caller: &Caller,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let (mut items, stopped) = (Box::pin(items), self.stopped.clone());
        let mut ended = Some(Box::pin(caller.ended().clone().cancelled_owned()));
        Box::pin(stream::poll_fn(move |cx| {
            match ended.as_mut().map(|ended| ended.as_mut().poll(cx)) {
                Some(Poll::Pending) => items.poll_next_unpin(cx),
                _ => Poll::Ready(ended.take().map(|_| Err(why_ended(&stopped)))),
            }
        }))
    }

    /// A streaming call's caller, and its requests for as long as that caller lasts.
    fn requests<T: prost::Message + Default + 'static>(
        &self,
        request: Request<Streaming<T>>,
    ) -> Result<(Caller, BoxStream<'static, Result<T>>)> {
        let Call { caller, .. } = Call::of(&request)?;
        let requests = self.until_stopped(&caller, intake::requests(request.extensions())?);
        Ok((caller, requests))
    }

    /// Like [`Self::until_stopped`], for a wait for messages, which must be cancel-safe.
    async fn unless_stopped<T>(
        &self,
        caller: &Caller,
        wait: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            result = wait => result,
            () = caller.ended().cancelled() => Err(why_ended(&self.stopped)),
        }
    }
}

fn why_ended(stopped: &CancellationToken) -> Error {
    match stopped.is_cancelled() {
        true => Error::shutting_down(),
        false => {
            Reason::AccessChanged.because("the user's credentials or rights changed; call again")
        }
    }
}

/// A request's message, and who sent it.
fn open<T>(request: Request<T>) -> Result<(Call, T)> {
    Ok((Call::of(&request)?, request.into_inner()))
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

async fn first_and_rest<T, S: Stream<Item = Result<T>> + Unpin>(mut requests: S) -> Result<(T, S)> {
    let first = requests.next().await.transpose()?;
    let empty = || Reason::InvalidArgument.because("the call ended before its first request");
    Ok((first.ok_or_else(empty)?, requests))
}

fn respond<T>(responses: impl Stream<Item = Result<T>> + Send + 'static) -> Response<Responses<T>> {
    Response::new(responses.map_err(Status::from).boxed())
}
