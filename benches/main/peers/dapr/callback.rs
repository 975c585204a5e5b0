//! The application that Dapr calls with batches of messages.

use std::{convert::Infallible, future::ready, sync::Arc};

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio::sync::{
    Barrier,
    mpsc::{UnboundedSender, unbounded_channel},
};
use tokio_util::task::AbortOnDropHandle;
use tonic::{
    Request, Response, Status,
    body::Body,
    server::Grpc,
    transport::{self, server::TcpIncoming},
};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::{
    Run, daprd,
    wire::{Bulk, Deliveries, Outcome, Outcomes, Subscription, Subscriptions},
};
use crate::{
    measure::{Sample, measure},
    messages::{Ids, Tally},
    peers::bare,
    process::patiently,
    server::queue::amount,
};

const BATCH: u32 = 500;
/// Short, since the last batch is not full and waits this long.
const BATCH_WAIT_MS: u32 = 10;

struct Application {
    subscriptions: Subscriptions,
    /// Holds the subscriptions back until the clock starts.
    start: Barrier,
    /// The broker's window bounds it.
    bodies: UnboundedSender<Vec<Bytes>>,
}

impl Run<'_> {
    pub async fn measure_callback(&self, ids: Ids) -> Result<Sample> {
        let (bodies, mut batches) = unbounded_channel();
        let subscriptions = self.subscriptions();
        let application = Arc::new(Application { subscriptions, start: Barrier::new(2), bodies });
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into())?.with_nodelay(Some(true));
        let port = format!("--app-port={}", incoming.local_addr()?.port());
        // On JetStream it would log an error for every message.
        let daprd = self.start(1, &["--app-protocol=grpc", &port, "--log-level=fatal"])?;
        let _serving = AbortOnDropHandle::new(tokio::spawn(application.clone().serve(incoming)));
        let asked = patiently(async { anyhow::Ok(application.start.wait().await) }).await;
        asked.with_context(|| format!("Dapr did not call:\n{}", daprd.process.log_tail()))?;
        let sample = measure(&daprd.process, amount(&ids), async {
            let mut tally = Tally::new(ids, self.queue.window);
            while tally.missing() > 0 {
                let batch = patiently(async { batches.recv().await.context("no application") });
                for body in batch.await.with_context(|| tally.progress())? {
                    tally.tick(&body)?;
                }
            }
            tally.finish()
        });
        let sample = sample.await?;
        self.backlog.ensure_drained(&self.queue.name, daprd).await?;
        Ok(sample)
    }

    fn subscriptions(&self) -> Subscriptions {
        let most_messages = BATCH.min(self.queue.window / 2);
        let bulk = Some(Bulk { enabled: true, most_messages, most_wait_ms: BATCH_WAIT_MS });
        Subscriptions {
            all: vec![Subscription { bulk, ..self.subscription(daprd::component_name(0)) }],
        }
    }
}

impl Application {
    async fn serve(self: Arc<Self>, incoming: TcpIncoming) -> Result<(), transport::Error> {
        let service = service_fn(move |request| self.clone().answer(request));
        bare::tuned().serve_with_incoming(service, incoming).await
    }

    async fn answer(
        self: Arc<Self>,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>, Infallible> {
        Ok(match request.uri().path().rsplit('/').next() {
            Some("ListTopicSubscriptions") => {
                self.start.wait().await;
                let list = service_fn(move |_: Request<()>| {
                    ready(Ok::<_, Status>(Response::new(self.subscriptions.clone())))
                });
                Grpc::new(ProstCodec::default()).unary(list, request).await
            }
            Some("OnBulkTopicEvent") => {
                let take = service_fn(move |request: Request<Deliveries>| {
                    ready(self.take(request.into_inner()).map(Response::new))
                });
                Grpc::new(ProstCodec::default()).unary(take, request).await
            }
            _ => Status::unimplemented("only subscriptions").into_http(),
        })
    }

    fn take(&self, deliveries: Deliveries) -> Result<Outcomes, Status> {
        let (all, bodies) =
            deliveries.all.into_iter().map(|one| (Outcome { id: one.id }, one.body)).unzip();
        self.bodies.send(bodies).map_err(|_| Status::unavailable("the run has ended"))?;
        Ok(Outcomes { all })
    }
}
