//! A RabbitMQ quorum queue, through lapin.

use anyhow::{Context, Result, ensure};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ConnectionProperties,
    options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use url::Url;

use super::{Client, Queue, pipeline};
use crate::{
    measure::Latencies,
    messages::{BATCH, Ids, Tally, body, message_id},
    process::next,
};

const PERSISTENT: u8 = 2;

pub struct RabbitMq {
    queue: Queue,
    pub channel: Channel,
    _connection: Connection,
}

impl Client for RabbitMq {
    async fn open(url: &Url, queue: Queue) -> Result<Self> {
        let url = format!("amqp://{}/%2f", url.authority());
        let connection = Connection::connect(&url, ConnectionProperties::default()).await?;
        let channel = connection.create_channel().await?;
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
        let name = queue.name.as_str().into();
        channel.queue_declare(name, QueueDeclareOptions::durable(), arguments).await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self { queue, channel, _connection: connection })
    }

    async fn send(&mut self, ids: Ids) -> Result<Latencies> {
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        pipeline(ids, self.queue.window, async |id| {
            let mut properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
            if self.queue.with_ids {
                properties = properties.with_message_id(message_id(id).into());
            }
            let name = self.queue.name.as_str().into();
            let confirmation =
                self.channel.basic_publish("".into(), name, options, &body(id), properties).await?;
            Ok(async move {
                let is_queued = matches!(confirmation.await?, Confirmation::Ack(None));
                ensure!(is_queued, "message {id} was refused");
                Ok(())
            })
        })
        .await
    }

    async fn receive(&mut self, ids: Ids) -> Result<Latencies> {
        let (channel, name) = (&self.channel, self.queue.name.as_str().into());
        channel.basic_qos(self.queue.window.try_into()?, Default::default()).await?;
        let mut deliveries =
            channel.basic_consume(name, "".into(), Default::default(), Default::default()).await?;
        let mut tally = Tally::new(ids, self.queue.window);
        while tally.missing() > 0 {
            let delivery = next(&mut deliveries).await.with_context(|| tally.progress())?;
            tally.tick(&delivery.data)?;
            if tally.missing().is_multiple_of(BATCH) {
                delivery.ack(BasicAckOptions { multiple: true }).await?;
            }
        }
        // Acknowledgements have no answer, but this one follows them.
        channel.close(200, "done".into()).await?;
        tally.finish()
    }
}
