//! NATS JetStream with its native client: a work queue and an object store, both in files.

use std::process::Command;

use anyhow::{Context as _, Result, anyhow};
use async_nats::{
    Subject,
    jetstream::{
        Context,
        consumer::pull,
        context::ContextBuilder,
        object_store::{self, ObjectMetadata},
        stream::{self, RetentionPolicy, StorageType},
    },
};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;

use super::{find, pipeline};
use crate::{
    Options,
    body::{Body, CHUNK_BYTES, Checksum},
    measure::{Amount, Sample, measure},
    messages::{Tally, body},
    process::{PATIENCE, Process, next, patiently, until},
};

/// Each is measured, and the fastest is the baseline.
pub const WINDOWS: [u32; 3] = [500, 2000, 10_000];
/// The client's default, and the most that a default server accepts.
pub const CHUNKS_KIB: [usize; 2] = [128, 1024];

const NAME: &str = "orders";

pub struct Nats {
    jetstream: Context,
    process: Process,
    _dir: TempDir,
}

impl Nats {
    pub async fn start(options: &Options) -> Result<Option<Self>> {
        let Some(program) = find(options, "nats-server") else { return Ok(None) };
        let dir = options.private_dir()?;
        let mut command = Command::new(program);
        command.args(["-a", "127.0.0.1", "-p", "-1", "-js", "-sd"]).arg(dir.path());
        let mut process = Process::spawn(&mut command, dir.path().join("log"))?;
        let address = process.logged(r"(?s)client connections on (\S+).*Server is ready").await?;
        let builder = ContextBuilder::new().timeout(PATIENCE).max_ack_inflight(u16::MAX.into());
        let jetstream = builder.build(async_nats::connect(address).await?);
        Ok(Some(Self { jetstream, process, _dir: dir }))
    }

    pub fn version(&self) -> String {
        self.jetstream.client().server_info().version
    }

    /// Measures publishing `count` messages, and then consuming them.
    pub async fn queue(&self, count: u64, window: u32) -> Result<(Sample, Sample)> {
        let config = stream::Config {
            name: NAME.into(),
            retention: RetentionPolicy::WorkQueue,
            storage: StorageType::File,
            ..Default::default()
        };
        let stream = self.jetstream.create_stream(config).await?;
        let publish = pipeline(0..count, window, async |id| {
            let confirmation = self.jetstream.publish(Subject::from_static(NAME), body(id)).await?;
            Ok(async { Ok(confirmation.await.map(drop)?) })
        });
        let published = measure(&self.process, Amount::Messages(count), publish).await?;
        let consume = async {
            let config = pull::Config {
                durable_name: Some(NAME.into()),
                ack_wait: PATIENCE,
                // The pulls bound the window. Bounded here too, it would wait for acknowledgements.
                max_ack_pending: -1,
                ..Default::default()
            };
            let consumer = stream.create_consumer(config).await?;
            let pulls = consumer.stream().max_messages_per_batch(window as usize);
            let (mut messages, mut tally) = (pulls.messages().await?, Tally::new(0..count, window));
            while tally.missing() > 0 {
                let message = next(&mut messages).await.with_context(|| tally.progress())?;
                tally.tick(&message.payload)?;
                message.ack().await.map_err(|cause| anyhow!(cause))?;
            }
            until(async || Ok((stream.get_info().await?.state.messages == 0).then_some(())))
                .await?;
            tally.finish()
        };
        Ok((published, measure(&self.process, Amount::Messages(count), consume).await?))
    }

    /// Measures putting `body` into the object store, and then getting it.
    pub async fn object(&self, body: &Body, chunk_kib: usize) -> Result<(Sample, Sample)> {
        let config = object_store::Config { bucket: NAME.into(), ..Default::default() };
        let store = self.jetstream.create_object_store(config).await?;
        let put = measure(&self.process, body.amount(), async {
            let object = ObjectMetadata { chunk_size: Some(chunk_kib << 10), ..NAME.into() };
            store.put(object, &mut body.reader()).await?;
            Ok(Vec::new())
        });
        let get = measure(&self.process, body.amount(), async {
            let mut object = store.get(NAME).await?;
            let (mut buffer, mut sum) = (vec![0; CHUNK_BYTES as usize], Checksum::default());
            loop {
                match patiently(object.read(&mut buffer)).await? {
                    0 => return body.verify(&sum).map(|()| Vec::new()),
                    length => sum.update(&buffer[..length]),
                }
            }
        });
        Ok((put.await?, get.await?))
    }
}
