//! Starts the real binary on loopback, and the small clients that the tests share.

// Which helpers are used depends on the features.
#![allow(dead_code)]

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use bytes::Bytes;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::{runtime::Handle, sync::mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, Streaming, transport::Channel};
use tonic_types::StatusExt;
use triggerd::{
    message::Value,
    proto::{
        consumer_service_client::ConsumerServiceClient,
        destination_service_client::DestinationServiceClient,
        producer_service_client::ProducerServiceClient,
        trigger_service_client::TriggerServiceClient, worker_service_client::WorkerServiceClient,
        *,
    },
};

use crate::pki::{Authority, MUTUAL_TLS, Pair, tls_channel};

pub const BINARY: &str = env!("CARGO_BIN_EXE_triggerd");
pub const BROKER_VARIABLE: &str = "TRIGGERD_TEST_CONNECTION";
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The `delivery_count` of a first delivery. Artemis and Kafka cannot know that it is the first.
pub fn first_count() -> u32 {
    let given = std::env::var(BROKER_VARIABLE).unwrap_or_default();
    u32::from(!given.contains("amqp://") && !given.contains("kafka://"))
}

/// A server with a data directory of its own. It is killed on drop.
pub struct Server {
    pub address: String,
    pub dir: TempDir,
    child: Option<Child>,
    channel: Channel,
}

impl Server {
    pub async fn start() -> Self {
        Self::with_connections("").await
    }

    /// With `others` beside the default connection, which [`BROKER_VARIABLE`] may give.
    pub async fn with_connections(others: &str) -> Self {
        let default = std::env::var(BROKER_VARIABLE).unwrap_or("{url: 'embedded://'}".into());
        let connections = format!("connections: {{default: {default}, {others}}}");
        Self::with_config(&format!("single_replica: true\n{connections}")).await
    }

    pub async fn with_config(yaml: &str) -> Self {
        let mut server = Self::unstarted(yaml);
        server.boot().await;
        server
    }

    /// It takes only clients with a certificate of `authority`. Its own clients show `cn:client`.
    pub async fn with_mutual_tls(authority: &Authority, yaml: &str) -> Self {
        let mut server = Self::unstarted(&format!("{MUTUAL_TLS}\n{yaml}"));
        authority.equip(server.dir.path(), &server.address);
        server.boot().await;
        server
    }

    /// For a test that has files to write before `boot`.
    pub fn unstarted(yaml: &str) -> Self {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("config.yaml"), yaml).unwrap();
        let address = free_address();
        Self { channel: stock_channel(&address), address, dir, child: None }
    }

    /// Only this server's clients, calling through `channel`.
    pub fn through(&self, channel: Channel) -> Self {
        Self { address: self.address.clone(), dir: TempDir::new().unwrap(), child: None, channel }
    }

    /// A connection of its own, with TLS if an authority has equipped the server.
    pub fn new_channel(&self) -> Channel {
        let dir = self.dir.path();
        if !dir.join("client.pem").exists() {
            return stock_channel(&self.address);
        }
        let ca = fs::read_to_string(dir.join("ca.pem")).unwrap();
        tls_channel(&self.address, &ca, Some(&Pair::read(dir, "client")))
    }

    pub fn data_dir(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    /// The command that starts this server.
    pub fn serve_command(&self) -> Command {
        let mut command = Command::new(BINARY);
        command.args(["serve", "--listen", &self.address, "--data-dir"]).arg(self.data_dir());
        command.arg("--config").arg(self.dir.path().join("config.yaml")).stdin(Stdio::null());
        command
    }

    /// Starts the server again, at the same address, after `kill` or `terminate`.
    pub async fn boot(&mut self) {
        self.boot_with(self.serve_command()).await;
    }

    pub async fn boot_with(&mut self, mut command: Command) {
        let log = File::create(self.dir.path().join("log")).unwrap();
        self.child = Some(command.stderr(log).spawn().unwrap());
        eventually(async || {
            let exited = self.child.as_mut().unwrap().try_wait().unwrap();
            assert!(exited.is_none(), "the server did not start: {}", self.log());
            self.log().contains("serving gRPC").then_some(())
        })
        .await;
        self.channel = self.new_channel();
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    /// `kill -9`, then start again.
    pub async fn crash(&mut self) {
        self.kill();
        self.boot().await;
    }

    pub fn pid(&self) -> u32 {
        self.child.as_ref().unwrap().id()
    }

    pub fn memory(&self, key: &str) -> usize {
        memory_of(self.pid(), key)
    }

    pub fn sigterm(&self) {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), Signal::TERM).unwrap();
    }

    /// Stops it until [`thaw`](Self::thaw). Its threads can run on for a while after the signal.
    pub async fn freeze(&self) {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), Signal::STOP).unwrap();
        let is_stopped = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("status")).is_ok_and(|s| s.contains("(stopped)"))
        };
        let threads = || fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
        eventually(async || threads().all(is_stopped).then_some(())).await;
    }

    pub fn thaw(&self) {
        kill_process(Pid::from_child(self.child.as_ref().unwrap()), Signal::CONT).unwrap();
    }

    pub async fn exited(&mut self) -> ExitStatus {
        let status = eventually(async || self.child.as_mut().unwrap().try_wait().unwrap()).await;
        self.child = None;
        status
    }

    /// SIGTERM, and wait for a clean exit.
    pub async fn terminate(&mut self) {
        self.sigterm();
        assert!(self.exited().await.success(), "{}", self.log());
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }

    pub async fn await_log(&self, text: &str) {
        eventually(async || self.log().contains(text).then_some(())).await;
    }

    pub fn channel(&self) -> Channel {
        self.channel.clone()
    }

    pub fn producer(&self) -> ProducerServiceClient<Channel> {
        ProducerServiceClient::new(self.channel())
    }

    pub fn consumers(&self) -> ConsumerServiceClient<Channel> {
        ConsumerServiceClient::new(self.channel())
    }

    pub fn destinations(&self) -> DestinationServiceClient<Channel> {
        DestinationServiceClient::new(self.channel())
    }

    pub fn triggers(&self) -> TriggerServiceClient<Channel> {
        TriggerServiceClient::new(self.channel())
    }

    pub async fn send(
        &self,
        destination: &str,
        messages: impl IntoIterator<Item = Message>,
    ) -> Vec<String> {
        let request = SendRequest {
            destination: destination.into(),
            messages: messages.into_iter().collect(),
            ..Default::default()
        };
        self.producer().send(request).await.unwrap().into_inner().message_ids
    }

    pub async fn create_consumer(&self, consumer: Consumer) -> Result<Consumer, Status> {
        let request = CreateConsumerRequest { consumer: Some(consumer), ..Default::default() };
        Ok(self.consumers().create_consumer(request).await?.into_inner())
    }

    /// What the consumer finds now.
    pub async fn receive(&self, consumer: &str, max_messages: u32) -> Vec<Delivery> {
        let request =
            ReceiveRequest { consumer: consumer.into(), max_messages, ..Default::default() };
        self.consumers().receive(request).await.unwrap().into_inner().deliveries
    }

    /// Unacknowledged messages; 0 for a destination that the broker does not know.
    pub async fn depth(&self, destination: &str) -> u64 {
        let request =
            GetDestinationRequest { destination: destination.into(), ..Default::default() };
        match self.destinations().get_destination(request).await {
            Err(status) if status.code() == Code::NotFound => 0,
            found => found.unwrap().into_inner().depth,
        }
    }

    pub async fn await_depth(&self, destination: &str, depth: u64) {
        eventually(async || (self.depth(destination).await == depth).then_some(())).await;
    }

    pub async fn create_trigger(&self, trigger: Trigger) -> Result<Trigger, Status> {
        let request = CreateTriggerRequest { trigger: Some(trigger), ..Default::default() };
        Ok(self.triggers().create_trigger(request).await?.into_inner())
    }

    pub async fn trigger_status(&self, name: &str) -> TriggerStatus {
        let trigger = self.triggers().get_trigger(GetTriggerRequest { name: name.into() }).await;
        trigger.unwrap().into_inner().status.unwrap()
    }

    pub async fn worker(&self, services: &[&str], max_in_flight: u32) -> Worker {
        Worker::attach(self.channel(), services, max_in_flight).await.unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("the server's log:\n{}", self.log());
        }
    }
}

/// A Work call. Dropping it is a worker's death, just after all that it has reported has gone out.
pub struct Worker {
    requests: mpsc::UnboundedSender<WorkRequest>,
    /// `None` only while it is dropped.
    responses: Option<Streaming<WorkResponse>>,
    received: std::collections::VecDeque<Invocation>,
}

impl Worker {
    pub async fn attach(
        channel: Channel,
        services: &[&str],
        max_in_flight: u32,
    ) -> Result<Self, Status> {
        let (requests, queued) = mpsc::unbounded_channel();
        let call =
            WorkerServiceClient::new(channel).work(UnboundedReceiverStream::new(queued)).await?;
        let responses = Some(call.into_inner());
        let worker = Self { requests, responses, received: Default::default() };
        let services = services.iter().map(|name| name.to_string()).collect();
        worker.send(work_request::Frame::Attach(work_request::Attach { services, max_in_flight }));
        Ok(worker)
    }

    pub fn send(&self, frame: work_request::Frame) {
        // A call that has ended shows in its responses.
        let _ = self.requests.send(WorkRequest { frame: Some(frame) });
    }

    /// The next invocation, or how the call ended. Cancel-safe.
    pub async fn try_next(&mut self) -> Result<Option<Invocation>, Status> {
        if self.received.is_empty() {
            let response = self.responses.as_mut().unwrap().message().await?;
            self.received.extend(response.unwrap_or_default().invocations);
        }
        Ok(self.received.pop_front())
    }

    pub async fn next(&mut self) -> Invocation {
        let next = tokio::time::timeout(PATIENCE, self.try_next()).await;
        next.expect("no invocation came").unwrap().expect("the call ended")
    }

    /// Checks that nothing comes for a moment.
    pub async fn assert_idle(&mut self) {
        let next = tokio::time::timeout(Duration::from_millis(300), self.try_next()).await;
        assert!(next.is_err(), "unexpected: {next:?}");
    }

    pub fn report(&self, outcome: Outcome) {
        self.send(work_request::Frame::Outcomes(work_request::Outcomes {
            outcomes: vec![outcome],
        }));
    }

    pub fn answer(&self, invocation: &Invocation, kind: OutcomeKind) {
        self.report(outcome(invocation, kind));
    }

    /// Takes the next invocation and reports success.
    pub async fn succeed(&mut self) -> Invocation {
        let invocation = self.next().await;
        self.answer(&invocation, OutcomeKind::Success);
        invocation
    }

    /// Resets the call, which may lose what it has just reported.
    pub fn cancel(mut self) {
        self.responses = None;
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // HTTP/2 resets a call that nobody reads, and discards the frames that it has yet to send.
        if let Some((mut responses, runtime)) =
            self.responses.take().zip(Handle::try_current().ok())
        {
            runtime.spawn(async move { while let Ok(Some(_)) = responses.message().await {} });
        }
    }
}

pub fn outcome(invocation: &Invocation, kind: OutcomeKind) -> Outcome {
    Outcome { invocation_id: invocation.id.clone(), kind: kind.into(), ..Default::default() }
}

/// Each server gets a loopback host of its own, so that no other test can take its port while it
/// restarts.
pub fn free_address() -> String {
    let own_host = format!(
        "127.{}.{}.{}:0",
        rand::random_range(1..255),
        rand::random::<u8>(),
        rand::random_range(1..255)
    );
    let host = if cfg!(target_os = "linux") { &own_host } else { "127.0.0.1:0" };
    std::net::TcpListener::bind(host).unwrap().local_addr().unwrap().to_string()
}

/// A client with the default settings, and so the usual 4 MiB limit.
pub fn stock_channel(address: &str) -> Channel {
    Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy()
}

/// Polls `check` until it has an answer.
pub async fn eventually<T>(mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        if let Some(answer) = check().await {
            return answer;
        }
        assert!(tokio::time::Instant::now() < deadline, "it never happened");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub fn message(body: impl ToString) -> Message {
    Message { body: Bytes::from(body.to_string()), ..Default::default() }
}

pub fn with_text(mut message: Message, property: &str, text: impl ToString) -> Message {
    message.set_property(property, Value::StringValue(text.to_string()));
    message
}

pub fn body(delivery: &Delivery) -> &str {
    std::str::from_utf8(&delivery.message.as_ref().unwrap().body).unwrap()
}

pub fn bodies(deliveries: &[Delivery]) -> Vec<&str> {
    deliveries.iter().map(body).collect()
}

pub fn consumer(name: &str, destination: &str) -> Consumer {
    Consumer { name: name.into(), destination: destination.into(), ..Default::default() }
}

/// A serial trigger with one rule.
pub fn trigger(name: &str, sources: &[&str], service: &str) -> Trigger {
    let source =
        |destination: &&str| Source { destination: destination.to_string(), ..Default::default() };
    Trigger {
        name: name.into(),
        sources: sources.iter().map(source).collect(),
        rules: vec![RoutingRule { service: service.into(), ..Default::default() }],
        ..Default::default()
    }
}

pub fn millis(millis: u64) -> Option<prost_types::Duration> {
    Duration::from_millis(millis).try_into().ok()
}

/// A failed call's code, `ErrorInfo` reason and field.
pub fn refusal<T: std::fmt::Debug>(result: Result<T, Status>) -> (Code, String, String) {
    let status = result.unwrap_err();
    let mut info = status.get_details_error_info().unwrap_or_else(|| panic!("{status:?}"));
    (status.code(), info.reason, info.metadata.remove("field").unwrap_or_default())
}

/// The bytes in a line of Linux's status of a process, such as `RssAnon`.
pub fn memory_of(pid: u32, key: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<usize>().unwrap() << 10
}

/// The bytes that the files below `dir` hold.
pub fn size_of_files(dir: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => size_of_files(&entry.path()),
        found => found.map_or(0, |found| found.len()),
    };
    fs::read_dir(dir).map_or(0, |entries| entries.flatten().map(size).sum())
}
