//! A server cut down to one agent, and the socket by which another reaches it.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Request, Response, Status, Streaming, transport::Server};

use super::queue;
use crate::{
    body::{Bodies, Directory},
    budget::Budget,
    connection::{Connection, holder_of},
    disk::sim::SimDisk,
    error::{Error, Result},
    forward::{Agent, Far, Outgoing, Site, backlog_of},
    message::{Destination, Message},
    proto::{
        AgentSettings, ForwardRequest, ForwardResponse,
        forward_request::Frame,
        forward_service_server::{ForwardService, ForwardServiceServer},
    },
    provider::{Backlog, Credit, Provider, Settlement, embedded::Embedded},
    state::Local,
    transport::{Address, Target},
};

pub const NAME: &str = "far";
const LAYER_BYTES: usize = 1 << 20;

/// An agent that only receives stores nothing, so all share one store, which saves opening it.
static UNUSED_STATE: LazyLock<Arc<Local>> =
    LazyLock::new(|| Arc::new(Local::simulated(&SimDisk::default(), LAYER_BYTES).unwrap()));

pub struct Node {
    agent: Arc<Agent>,
    /// To its log, which at a sender has the error queue too.
    local: Arc<Connection>,
    /// What takes sends.
    front: Arc<Connection>,
    pub stop: CancellationToken,
}

impl Drop for Node {
    fn drop(&mut self) {
        self.stop.cancel();
    }
}

impl Node {
    /// With a `target` it sends there.
    pub async fn open(disk: &SimDisk, target: Option<Target>) -> Result<Self> {
        let state = match target {
            Some(_) => Arc::new(Local::simulated(disk, LAYER_BYTES)?),
            None => UNUSED_STATE.clone(),
        };
        let log: Arc<dyn Provider> = Arc::new(Embedded::simulated(disk)?);
        let (store, budget) = (Arc::new(Directory::simulated(disk)?), Budget::default());
        let bodies = Bodies::new(store, vec![holder_of(log.clone())], budget.clone());
        let mut front =
            Connection { bodies: Some(bodies.clone()), ..Connection::new(NAME, log.clone()) };
        let local = Arc::new(front.clone());
        let site = Site::new(state, budget, local.clone());
        let settings = target.as_ref().map(|_| AgentSettings {
            retry_delay_base: Duration::from_millis(1).try_into().ok(),
            ..AgentSettings::default()
        });
        let stored = site.records().await?.pop();
        let agent = Agent::load(site, NAME, stored, settings, String::new()).await?;
        if let Some(target) = target {
            let far = Far::Peer { target, connection: NAME.into() };
            let outgoing = Outgoing { far, log, bodies, directory: String::new() };
            agent.attach(outgoing, &mut front).await?;
        }
        Ok(Self { agent, local, front: Arc::new(front), stop: CancellationToken::new() })
    }

    pub fn forward(&self) {
        tokio::spawn(self.agent.clone().run(self.stop.clone()));
    }

    /// If they are `large`, their bodies go to the store whatever their size.
    pub async fn send(&self, mut messages: Vec<Message>, large: bool) -> Result<()> {
        let (outbox, mut holds) = (self.front.for_sending(), Vec::new());
        for message in messages.iter_mut().filter(|_| large) {
            let body = std::mem::take(&mut message.body);
            let (manifest, hold) = outbox.bodies.as_ref().unwrap().put(body).await?;
            manifest.attach(message);
            holds.push(hold);
        }
        outbox.provider.send(&queue(), messages).await
    }

    /// Also if the log has failed.
    pub async fn has_backlog(&self) -> bool {
        !backlog_of(&*self.local.provider).await.is_ok_and(|waiting| waiting == 0)
    }

    pub async fn consume(&self, destination: Destination) -> Vec<Message> {
        let backlog = Backlog { destination, durable: None, selector: None };
        let subscription = self.local.provider.subscribe(&backlog).await.unwrap();
        let held = subscription.fetch(Credit { count: 10_000, bytes: usize::MAX }).await.unwrap();
        let (tags, messages) = held.into_iter().map(|held| (held.tag, held.message)).unzip();
        subscription.settle(tags, Settlement::Acknowledge).await.unwrap();
        messages
    }
}

#[derive(Clone)]
struct Receiver {
    agent: Arc<Agent>,
    connection: Arc<Connection>,
    /// Breaks its calls.
    gone: CancellationToken,
}

/// Every receiver so far. Calls go to the last.
#[derive(Clone, Default)]
struct Receivers(Arc<Mutex<Vec<Receiver>>>);

pub struct Wire {
    dir: TempDir,
    receivers: Receivers,
}

impl Wire {
    pub fn new() -> Self {
        let wire = Self { dir: TempDir::new().unwrap(), receivers: Receivers::default() };
        let listener = UnixListener::bind(wire.dir.path().join("socket")).unwrap();
        let service = ForwardServiceServer::new(wire.receivers.clone());
        let incoming = UnixListenerStream::new(listener);
        tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
        wire
    }

    pub fn target(&self) -> Target {
        Target::new(Address::Unix(self.dir.path().join("socket")), None, None, false).unwrap()
    }

    pub fn lead_to(&self, node: &Node) {
        let (agent, connection) = (node.agent.clone(), node.local.clone());
        let mut receivers = self.receivers.0.lock();
        receivers.retain(|known| !Arc::ptr_eq(&known.agent, &agent));
        receivers.push(Receiver { agent, connection, gone: node.stop.child_token() });
    }

    pub fn cut(&self) {
        self.receivers.0.lock().iter().for_each(|receiver| receiver.gone.cancel());
    }

    pub fn duplicates(&self) -> usize {
        let receivers = self.receivers.0.lock();
        receivers.iter().map(|known| known.agent.desk.lock().status.duplicates as usize).sum()
    }
}

#[tonic::async_trait]
impl ForwardService for Receivers {
    type ForwardStream = BoxStream<'static, Result<ForwardResponse, Status>>;

    async fn forward(
        &self,
        request: Request<Streaming<ForwardRequest>>,
    ) -> Result<Response<Self::ForwardStream>, Status> {
        let receiver = self.0.lock().last().cloned();
        let Receiver { agent, connection, gone } = receiver.ok_or(Status::unavailable("away"))?;
        let frames = request.into_inner().map(|request| {
            request.ok().and_then(|request| request.frame).ok_or_else(Error::shutting_down)
        });
        let answers = stream::once(frames.boxed().into_future()).map(move |(first, frames)| {
            let Some(Ok(Frame::Hello(hello))) = first else { return Err(Error::shutting_down()) };
            agent.receive(&connection, "", hello.sender, TaskTracker::new(), frames)
        });
        let answers =
            answers.try_flatten().map_ok(|answer| ForwardResponse { frame: Some(answer) });
        let answers = answers.map_err(|error| Status::unavailable(error.to_string()));
        Ok(Response::new(answers.take_until(gone.cancelled_owned()).boxed()))
    }
}
