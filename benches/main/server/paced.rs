//! Publishing at a set rate while a listener takes the messages.

use std::{cell::RefCell, time::Instant};

use anyhow::{Context, Result};
use tokio::time::{Duration, interval};
use triggerd::proto::producer_service_client::ProducerServiceClient;

use super::{CONSUMER, Requests, Server, queue::Load};
use crate::{
    measure::Latencies,
    messages::{Tally, id_in},
    process::next,
};

impl Server {
    /// The times from each request to its confirmation, and to the delivery of its first message.
    /// Requests go out when they are due, answered or not, so a stall delays all that it should.
    pub async fn paced(&self, load: &Load, messages_a_second: f64) -> Result<[Latencies; 2]> {
        let (sent, (requests, outgoing)) = (RefCell::new(Vec::new()), Requests::new());
        let count = load.ids.end - load.ids.start;
        let mut producer = ProducerServiceClient::new(self.channel.clone());
        let mut responses = producer.publish(outgoing).await?.into_inner();
        let sending = async {
            let (start, mut ticks) = (Instant::now(), interval(Duration::from_millis(1)));
            let mut now = start;
            for (index, request) in (0..).zip(load.requests()) {
                let due = (index * load.batch) as f64 / messages_a_second;
                while (now - start).as_secs_f64() < due {
                    now = ticks.tick().await.into_std();
                }
                sent.borrow_mut().push(Instant::now());
                requests.send(request);
            }
            Ok(())
        };
        let since = |index: u64| sent.borrow().get(index as usize).map(Instant::elapsed);
        let confirming = async {
            let mut latencies = Vec::new();
            for index in 0..count.div_ceil(load.batch) {
                next(&mut responses).await?;
                latencies.push(since(index).context("an unsent request was confirmed")?);
            }
            Ok(latencies)
        };
        let (mut tally, mut delivered) = (Tally::new(load.ids.clone(), self.window), Vec::new());
        let client = self.client();
        let listening = client.listen(CONSUMER, count, |body| {
            tally.tick(body)?;
            let position = id_in(body)? - load.ids.start;
            if position.is_multiple_of(load.batch) {
                delivered.extend(since(position / load.batch));
            }
            Ok(())
        });
        let ((), confirmed, ()) = tokio::try_join!(sending, confirming, listening)?;
        tally.finish()?;
        Ok([confirmed, delivered])
    }
}
