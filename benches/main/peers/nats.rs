//! NATS JetStream with its native client: a work queue and an object store, both in files.

use anyhow::{Context as _, Result, anyhow};
use async_nats::{
    ConnectOptions, Subject,
    jetstream::{
        Context,
        consumer::pull,
        context::ContextBuilder,
        message::PublishMessage,
        object_store::{self, ObjectMetadata},
        stream::{self, RetentionPolicy, StorageType, Stream},
    },
};
use tokio::io::AsyncReadExt;
use url::Url;

use super::{Broker, Client, Queue, pipeline};
use crate::{
    body::{Body, CHUNK_BYTES, Checksum},
    measure::{Latencies, Sample, measure},
    messages::{Ids, Tally, body, message_id},
    process::{PATIENCE, next, patiently, until},
};

/// The client's default, and the most that a default server accepts.
pub const CHUNKS_KIB: [usize; 2] = [128, 1024];

const NAME: &str = "bench";

pub struct Nats {
    queue: Queue,
    jetstream: Context,
    pub stream: Stream,
}

impl Client for Nats {
    async fn open(url: &Url, queue: Queue) -> Result<Self> {
        let jetstream = connect(url).await?;
        let config = stream::Config {
            name: queue.name.clone(),
            retention: RetentionPolicy::WorkQueue,
            storage: StorageType::File,
            ..Default::default()
        };
        Ok(Self { queue, stream: jetstream.create_stream(config).await?, jetstream })
    }

    async fn send(&mut self, ids: Ids) -> Result<Latencies> {
        let subject = Subject::from(self.queue.name.as_str());
        pipeline(ids, self.queue.window, async |id| {
            let mut message = PublishMessage::build().payload(body(id));
            if self.queue.with_ids {
                message = message.message_id(message_id(id));
            }
            let confirmation = self.jetstream.send_publish(subject.clone(), message).await?;
            Ok(async { Ok(confirmation.await.map(drop)?) })
        })
        .await
    }

    async fn receive(&mut self, ids: Ids) -> Result<Latencies> {
        let config = pull::Config {
            durable_name: Some(NAME.into()),
            ack_wait: PATIENCE,
            // The pulls bound the window. Bounded here too, it would wait for acknowledgements.
            max_ack_pending: -1,
            ..Default::default()
        };
        let (stream, window) = (&self.stream, self.queue.window);
        let consumer = stream.create_consumer(config).await?;
        let pulls = consumer.stream().max_messages_per_batch(window as usize);
        let (mut messages, mut tally) = (pulls.messages().await?, Tally::new(ids, window));
        while tally.missing() > 0 {
            let message = next(&mut messages).await.with_context(|| tally.progress())?;
            tally.tick(&message.payload)?;
            message.ack().await.map_err(|cause| anyhow!(cause))?;
        }
        until(async || Ok((stream.get_info().await?.state.messages == 0).then_some(()))).await?;
        tally.finish()
    }
}

/// Measures putting `body` into the object store, and then the last of so many `gets`.
pub async fn object(
    nats: &Broker,
    body: &Body,
    chunk_kib: usize,
    gets: usize,
) -> Result<(Sample, Sample)> {
    let config = object_store::Config { bucket: NAME.into(), ..Default::default() };
    let store = connect(&nats.url).await?.create_object_store(config).await?;
    let put = measure(&nats.process, body.amount(), async {
        let object = ObjectMetadata { chunk_size: Some(chunk_kib << 10), ..NAME.into() };
        store.put(object, &mut body.reader()).await?;
        Ok(Vec::new())
    });
    let get = async || {
        let mut object = store.get(NAME).await?;
        let (mut buffer, mut sum) = (vec![0; CHUNK_BYTES as usize], Checksum::default());
        loop {
            match patiently(object.read(&mut buffer)).await? {
                0 => return body.verify(&sum).map(|()| Vec::new()),
                length => sum.update(&buffer[..length]),
            }
        }
    };
    let (put, mut got) = (put.await?, Sample::default());
    for _ in 0..gets {
        got = measure(&nats.process, body.amount(), get()).await?;
    }
    Ok((put, got))
}

async fn connect(url: &Url) -> Result<Context> {
    let (user, password) = (url.username().into(), url.password().unwrap_or_default().into());
    let client = ConnectOptions::with_user_and_password(user, password).connect(url.as_str());
    let builder = ContextBuilder::new().timeout(PATIENCE).max_ack_inflight(u16::MAX.into());
    Ok(builder.build(client.await?))
}
