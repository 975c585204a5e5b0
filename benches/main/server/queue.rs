//! `Publish` and `Listen`.

use std::{collections::VecDeque, time::Instant};

use anyhow::{Context, Result, ensure};
use tonic::transport::Channel;
use triggerd::proto::{
    Delivery, ListenRequest, Message, PublishRequest,
    consumer_service_client::ConsumerServiceClient, producer_service_client::ProducerServiceClient,
    property_value::Kind,
};

use super::{CONSUMER, Requests, Server};
use crate::{
    measure::{Amount, Latencies, Sample, measure},
    messages::{BATCH, BODY_BYTES, Ids, Tally, message_id, sized_body},
    process::next,
};

pub const QUEUE: &str = "orders";

/// What a message carries besides its body.
#[derive(Clone, Copy)]
pub enum Headers {
    None,
    /// An id of the sender's choosing.
    Id,
    Json,
    /// A `region` property.
    Region(&'static str),
    /// A property of this name that holds a UUID: scattered, but the same for the same id.
    Key(&'static str),
    /// So many properties, texts and numbers in turn.
    Properties(u32),
    /// Each of the ten in turn.
    Priority,
}

/// Messages to publish.
#[derive(Clone)]
pub struct Load {
    pub ids: Ids,
    pub headers: Headers,
    pub body_bytes: usize,
    /// Messages a request.
    pub batch: u64,
    /// They take the requests in turn.
    pub queues: Vec<String>,
}

impl Load {
    pub fn new(ids: Ids, headers: Headers) -> Self {
        Self { ids, headers, body_bytes: BODY_BYTES, batch: BATCH, queues: vec![QUEUE.into()] }
    }

    pub fn requests(&self) -> impl Iterator<Item = PublishRequest> {
        let starts = self.ids.clone().step_by(self.batch as usize);
        starts.zip(self.queues.iter().cycle()).map(|(start, queue)| {
            let ids = start..self.ids.end.min(start + self.batch);
            let messages = ids.map(|id| self.message(id)).collect();
            PublishRequest { destination: queue.clone(), messages, ..Default::default() }
        })
    }

    fn message(&self, id: u64) -> Message {
        let mut message = Message { body: sized_body(id, self.body_bytes), ..Default::default() };
        let text = Kind::StringValue;
        match self.headers {
            Headers::None => {}
            Headers::Id => message.id = message_id(id),
            Headers::Json => message.content_type = "application/json".into(),
            Headers::Region(region) => message.set_property("region", text(region.into())),
            Headers::Key(name) => message.set_property(name, text(scattered_uuid(id))),
            Headers::Properties(count) => {
                let value = |index: u32| match index % 2 {
                    0 => text(message_id(id)),
                    _ => Kind::LongValue(id as i64),
                };
                let name = |index| ["field", itoa::Buffer::new().format(index)].concat();
                message.properties = (0..count).map(|index| (name(index), value(index))).collect();
            }
            Headers::Priority => message.priority = Some(id as u32 % 10),
        }
        message
    }
}

fn scattered_uuid(id: u64) -> String {
    // An odd multiplier gives every id its own value.
    let bits = u128::from(id + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835);
    let hex = format!("{bits:032x}");
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}

pub fn amount(ids: &Ids) -> Amount {
    Amount::Messages(ids.end - ids.start)
}

pub fn body_of(delivery: &Delivery) -> &[u8] {
    delivery.message.as_ref().map_or(&[], |message| &message.body)
}

/// One connection, and how many messages each call on it keeps in flight.
pub struct Client {
    pub channel: Channel,
    pub window: u32,
}

impl Client {
    /// Returns when every message is confirmed.
    pub async fn publish(&self, load: &Load) -> Result<Latencies> {
        let (requests, outgoing) = Requests::new();
        let mut unsent = load.requests();
        let mut send_next = |unconfirmed: &mut VecDeque<_>| {
            if let Some(request) = unsent.next() {
                unconfirmed.push_back((request.messages.len(), Instant::now()));
                requests.send(request);
            }
        };
        let mut unconfirmed = VecDeque::new();
        for _ in 0..u64::from(self.window) / load.batch {
            send_next(&mut unconfirmed);
        }
        let mut client = ProducerServiceClient::new(self.channel.clone());
        let mut responses = client.publish(outgoing).await?.into_inner();
        let mut latencies = Vec::new();
        while let Some((count, sent)) = unconfirmed.pop_front() {
            let confirmed = next(&mut responses).await.context("Publish")?.message_ids.len();
            ensure!(confirmed == count, "{confirmed} of a request's {count} messages confirmed");
            latencies.push(sent.elapsed());
            send_next(&mut unconfirmed);
        }
        Ok(latencies)
    }

    /// Shows `take` exactly `count` bodies. Returns when their acknowledgements are durable.
    pub async fn listen(
        &self,
        consumer: &str,
        count: u64,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut ungranted = count;
        let mut grant = |wanted: u64| {
            let credit = wanted.min(ungranted);
            ungranted -= credit;
            credit as u32
        };
        let (requests, outgoing) = Requests::new();
        let credit = grant(self.window.into());
        requests.send(ListenRequest { consumer: consumer.into(), credit, ..Default::default() });
        let mut client = ConsumerServiceClient::new(self.channel.clone());
        let (mut responses, mut settled) = (client.listen(outgoing).await?.into_inner(), 0);
        while settled < count {
            let response = next(&mut responses).await;
            let response = response.with_context(|| format!("{settled} of {count} are settled"))?;
            ensure!(response.failures.is_empty(), "not acknowledged: {:?}", response.failures[0]);
            settled = response.settled.max(settled);
            let mut ack_ids = Vec::with_capacity(response.deliveries.len());
            for delivery in response.deliveries {
                take(body_of(&delivery))?;
                ack_ids.push(delivery.ack_id);
            }
            if !ack_ids.is_empty() {
                let credit = grant(ack_ids.len() as u64);
                requests.send(ListenRequest { credit, ack_ids, ..Default::default() });
            }
        }
        Ok(())
    }
}

impl Server {
    pub fn client(&self) -> Client {
        Client { channel: self.channel.clone(), window: self.window }
    }

    pub async fn publish(&self, load: &Load) -> Result<Latencies> {
        self.client().publish(load).await
    }

    /// Takes exactly `ids` from the consumer.
    pub async fn listen(&self, ids: Ids) -> Result<Latencies> {
        let mut tally = Tally::new(ids, self.window);
        self.client().listen(CONSUMER, tally.missing(), |body| tally.tick(body)).await?;
        tally.finish()
    }

    pub async fn measure_publish(&self, load: &Load) -> Result<Sample> {
        measure(&self.process, amount(&load.ids), self.publish(load)).await
    }

    /// With a consumer of its own, whose prefetching is therefore timed too.
    pub async fn measure_listen(&self, queue: &str, ids: Ids) -> Result<Sample> {
        let sample = measure(&self.process, amount(&ids), async {
            self.create_consumer(queue, "").await?;
            self.listen(ids).await
        });
        let sample = sample.await?;
        self.delete_consumer().await?;
        Ok(sample)
    }
}
