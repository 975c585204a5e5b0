//! A RabbitMQ quorum queue, through lapin.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use lapin::{
    BasicProperties, Connection, ConnectionProperties,
    options::{BasicAckOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use regex::Regex;
use tempfile::TempDir;
use tokio::net::TcpStream;

use super::{find, pipeline};
use crate::{
    Options,
    measure::{Amount, Sample, measure},
    messages::{Tally, body},
    process::{Process, free_ports, next, until},
};

/// Each is measured, and the fastest is the baseline.
pub const WINDOWS: [u32; 2] = [500, 2000];

const QUEUE: &str = "orders";
const ACK_EVERY: u64 = 100;
const PERSISTENT: u8 = 2;

pub struct RabbitMq {
    connection: Connection,
    process: Process,
    _epmd: Process,
    _dir: TempDir,
}

impl RabbitMq {
    pub async fn start(options: &Options) -> Result<Option<Self>> {
        let programs = find(options, "rabbitmq-server").zip(find(options, "epmd"));
        let Some((server, epmd)) = programs else { return Ok(None) };
        let dir = options.private_dir()?;
        let path = |name| dir.path().join(name);
        let [amqp_port, epmd_port, node_port] = free_ports()?;
        // Left to itself, the server would start an epmd that outlives it.
        let mut command = Command::new(epmd);
        command.args(["-address", "127.0.0.1", "-port", &epmd_port.to_string()]);
        let epmd = Process::spawn(&mut command, path("epmd.log"))?;
        until(async || Ok(TcpStream::connect(("127.0.0.1", epmd_port)).await.ok())).await?;

        let config = format!(
            "listeners.tcp.default = 127.0.0.1:{amqp_port}\n\
             distribution.listener.interface = 127.0.0.1\n"
        );
        fs::write(path("rabbitmq.conf"), config)?;
        let mut command = Command::new(server);
        command
            .env("HOME", dir.path())
            .env("ERL_CRASH_DUMP", path("crash.dump"))
            .env("ERL_EPMD_ADDRESS", "127.0.0.1")
            .env("ERL_EPMD_PORT", epmd_port.to_string())
            // Also covers the short-lived nodes that the server runs while it starts.
            .env("ERL_AFLAGS", "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}")
            .env("RABBITMQ_NODENAME", "bench@localhost")
            .env("RABBITMQ_DIST_PORT", node_port.to_string())
            .env("RABBITMQ_CONF_ENV_FILE", path("rabbitmq-env.conf"))
            .env("RABBITMQ_CONFIG_FILE", path("rabbitmq.conf"))
            .env("RABBITMQ_ADVANCED_CONFIG_FILE", path("advanced.config"))
            .env("RABBITMQ_ENABLED_PLUGINS_FILE", path("plugins"))
            .env("RABBITMQ_MNESIA_BASE", path("data"))
            .env("RABBITMQ_LOG_BASE", dir.path())
            .env("RABBITMQ_LOGS", "-")
            .env("RABBITMQ_PID_FILE", path("pid"));
        let mut process = Process::spawn(&mut command, path("log"))?;
        process.logged("(Server startup complete)").await?;
        process.pid = fs::read_to_string(path("pid"))?.trim().parse()?;
        let url = format!("amqp://127.0.0.1:{amqp_port}/%2f");
        let connection = Connection::connect(&url, ConnectionProperties::default()).await?;
        Ok(Some(Self { connection, process, _epmd: epmd, _dir: dir }))
    }

    pub fn version(&self) -> Result<String> {
        let log = self.process.log();
        let found = Regex::new(r"Starting RabbitMQ (\S+ on Erlang \S+)")?.captures(&log);
        Ok(found.map_or("unknown version".into(), |groups| groups[1].to_owned()))
    }

    /// Measures publishing `count` messages, and then consuming them.
    pub async fn queue(&self, count: u64, window: u32) -> Result<(Sample, Sample)> {
        let channel = self.connection.create_channel().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        channel.queue_declare(QUEUE.into(), QueueDeclareOptions::durable(), arguments).await?;
        channel.confirm_select(Default::default()).await?;
        let publish = pipeline(0..count, window, async |id| {
            let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
            let confirmation = channel
                .basic_publish("".into(), QUEUE.into(), Default::default(), &body(id), properties)
                .await?;
            Ok(async move {
                ensure!(confirmation.await?.is_ack(), "message {id} was refused");
                Ok(())
            })
        });
        let published = measure(&self.process, Amount::Messages(count), publish).await?;
        let consume = async {
            channel.basic_qos(window.try_into()?, Default::default()).await?;
            let mut deliveries = channel
                .basic_consume(QUEUE.into(), "".into(), Default::default(), Default::default())
                .await?;
            let mut tally = Tally::new(0..count, window);
            while tally.missing() > 0 {
                let delivery = next(&mut deliveries).await.with_context(|| tally.progress())?;
                tally.tick(&delivery.data)?;
                if tally.missing().is_multiple_of(ACK_EVERY) {
                    delivery.ack(BasicAckOptions { multiple: true }).await?;
                }
            }
            // Acknowledgements have no answer, but this one follows them.
            channel.close(200, "done".into()).await?;
            tally.finish()
        };
        Ok((published, measure(&self.process, Amount::Messages(count), consume).await?))
    }
}
