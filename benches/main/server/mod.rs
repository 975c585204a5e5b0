//! triggerd in its own process, and lean clients for it.

mod agent;
mod paced;
pub mod queue;
pub mod stream;
pub mod trigger;

use std::{fs, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use rcgen::generate_simple_self_signed;
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use triggerd::{
    proto::{
        Consumer, CreateConsumerRequest, DeleteConsumerRequest, ListDestinationsRequest,
        ReceiveRequest, consumer_service_client::ConsumerServiceClient,
        destination_service_client::DestinationServiceClient,
    },
    transport::Address,
};
use url::Url;

use crate::{
    Options,
    process::{Process, command, patiently, until},
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_triggerd");
const HOST: &str = "127.0.0.1";
pub const CONSUMER: &str = "bench";

/// A gRPC server that has logged its address.
pub struct Server {
    pub process: Process,
    pub channel: Channel,
    pub address: Address,
    window: u32,
    /// Last, so that it outlives the process.
    dir: TempDir,
}

impl Server {
    pub async fn start(options: &Options) -> Result<Self> {
        let dir = options.private_dir()?;
        Self::run(serve(dir.path()), dir, options.window).await
    }

    /// With these environment variables.
    pub async fn with_variables(options: &Options, variables: &[(&str, &str)]) -> Result<Self> {
        let dir = options.private_dir()?;
        let mut command = serve(dir.path());
        command.envs(variables.iter().copied());
        Self::run(command, dir, options.window).await
    }

    /// Each of its syncs takes that much longer. It needs `strace`.
    pub async fn with_slow_syncs(options: &Options, delay: Duration) -> Result<Self> {
        let (dir, mut strace) = (options.private_dir()?, command("strace"));
        let slow = format!("--inject=fsync,fdatasync:delay_exit={}us", delay.as_micros());
        // As a daemon it leaves the process id to the server.
        strace.args(["--daemonize", "--follow-forks", "--seccomp-bpf", "--output=/dev/null"]);
        strace.args(["--trace=fsync,fdatasync", &slow, BINARY]);
        Self::run(serve_with(strace, dir.path()), dir, options.window).await
    }

    /// With a certificate of its own, which its channel trusts.
    pub async fn with_tls(options: &Options) -> Result<Self> {
        let (dir, made) = (options.private_dir()?, generate_simple_self_signed([HOST.into()])?);
        fs::write(dir.path().join("tls.crt"), made.cert.pem())?;
        fs::write(dir.path().join("tls.key"), made.signing_key.serialize_pem())?;
        let mut command = configure(dir.path(), "tls: {cert_file: tls.crt, key_file: tls.key}")?;
        let (process, address) = launch(&mut command, dir.path()).await?;
        let trust = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(made.cert.pem()));
        let endpoint = Endpoint::from_shared(format!("https://{address}"))?;
        let channel = endpoint.tls_config(trust)?.connect().await?;
        Ok(Self { process, channel, address, window: options.window, dir })
    }

    /// With another broker as its default connection.
    pub async fn connected(options: &Options, broker: &Url) -> Result<Self> {
        Self::configured(options, &format!("{{url: '{broker}'}}")).await
    }

    pub async fn configured(options: &Options, connection: &str) -> Result<Self> {
        Self::with_config(options, &format!("connections: {{default: {connection}}}\n")).await
    }

    pub async fn with_config(options: &Options, yaml: &str) -> Result<Self> {
        let dir = options.private_dir()?;
        Self::run(configure(dir.path(), yaml)?, dir, options.window).await
    }

    /// Kills the server with SIGKILL. The future that it returns starts another on the same data.
    pub fn crash(self) -> impl Future<Output = Result<Self>> {
        drop(self.process);
        Self::run(serve(self.dir.path()), self.dir, self.window)
    }

    pub async fn run(mut command: Command, dir: TempDir, window: u32) -> Result<Self> {
        let (process, address) = launch(&mut command, dir.path()).await?;
        let channel = address.endpoint()?.connect().await?;
        Ok(Self { process, channel, address, window, dir })
    }

    pub async fn tuned_channel(&self) -> Result<Channel> {
        Ok(self.address.endpoint()?.connect().await?)
    }

    pub async fn stock_channel(&self) -> Result<Channel> {
        Ok(Endpoint::from_shared(format!("http://{}", self.address))?.connect().await?)
    }

    /// The unacknowledged messages of all queues, dead letters too.
    pub async fn depth(&self) -> Result<u64> {
        let mut client = DestinationServiceClient::new(self.channel.clone());
        let mut request = ListDestinationsRequest { page_size: 1000, ..Default::default() };
        let mut depth = 0;
        loop {
            let page = client.list_destinations(request.clone()).await?.into_inner();
            depth += page.destinations.iter().map(|queue| queue.depth).sum::<u64>();
            if page.next_page_token.is_empty() {
                return Ok(depth);
            }
            request.page_token = page.next_page_token;
        }
    }

    pub async fn emptied(&self) -> Result<()> {
        let emptied = until(async || Ok((self.depth().await? == 0).then_some(())));
        emptied.await.context("messages stay unacknowledged")
    }

    /// Asks a new consumer, since not every broker tells its depth.
    pub async fn ensure_drained(&self, queue: &str) -> Result<()> {
        self.create_consumer(queue, "").await?;
        let request = ReceiveRequest { consumer: CONSUMER.into(), ..Default::default() };
        let left = patiently(self.consumers().receive(request)).await?.into_inner().deliveries;
        ensure!(left.is_empty(), "an acknowledged message came again");
        self.delete_consumer().await
    }

    /// The one that [`Self::listen`] takes from.
    pub async fn create_consumer(&self, queue: &str, selector: &str) -> Result<()> {
        let (name, destination, selector) = (CONSUMER.into(), queue.into(), selector.into());
        self.add_consumer(Consumer { name, destination, selector, ..Default::default() }).await
    }

    pub async fn add_consumer(&self, consumer: Consumer) -> Result<()> {
        let request = CreateConsumerRequest { consumer: Some(consumer), ..Default::default() };
        self.consumers().create_consumer(request).await?;
        Ok(())
    }

    pub async fn delete_consumer(&self) -> Result<()> {
        let request = DeleteConsumerRequest { name: CONSUMER.into(), ..Default::default() };
        self.consumers().delete_consumer(request).await?;
        Ok(())
    }

    fn consumers(&self) -> ConsumerServiceClient<Channel> {
        ConsumerServiceClient::new(self.channel.clone())
    }
}

async fn launch(command: &mut Command, dir: &Path) -> Result<(Process, Address)> {
    let mut process = Process::spawn(command, dir.join("log"))?;
    let address = process.logged(r"serving gRPC address=(\S+)\s").await?.parse()?;
    Ok((process, address))
}

fn configure(dir: &Path, yaml: &str) -> Result<Command> {
    let (config, mut command) = (dir.join("triggerd.yaml"), serve(dir));
    fs::write(&config, yaml)?;
    command.arg("--config").arg(config);
    Ok(command)
}

fn serve(dir: &Path) -> Command {
    serve_with(command(BINARY), dir)
}

fn serve_with(mut command: Command, dir: &Path) -> Command {
    // No variable may change the default settings.
    command.env_clear().args(["serve", "--listen", &format!("{HOST}:0"), "--data-dir"]);
    command.arg(dir.join("data"));
    command
}

/// The sending half of a call. The caller's window bounds it.
struct Requests<T>(UnboundedSender<T>);

impl<T> Requests<T> {
    fn new() -> (Self, UnboundedReceiverStream<T>) {
        let (sender, receiver) = unbounded_channel();
        (Self(sender), receiver.into())
    }

    fn send(&self, request: T) {
        // If the call has ended, its responses say why.
        let _ = self.0.send(request);
    }
}
