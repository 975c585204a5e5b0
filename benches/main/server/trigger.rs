//! Triggers, and a worker that succeeds at once.

use anyhow::{Context, Result, ensure};
use triggerd::proto::{
    CreateTriggerRequest, DisableTriggerRequest, DuplicateDetection, EnableTriggerRequest, Join,
    JoinType, Outcome, OutcomeKind, RoutingRule, Source, Trigger, WorkRequest,
    trigger_service_client::TriggerServiceClient,
    work_request::{Attach, Frame, Outcomes},
    worker_service_client::WorkerServiceClient,
};

use super::{
    Requests, Server,
    queue::{Headers, Load, QUEUE, amount, body_of},
};
use crate::{
    measure::{Amount, Latencies, Sample, measure},
    messages::{Ids, Tally},
    process::next,
};

pub const SERVICE: &str = "handle";
const SECOND_QUEUE: &str = "payments";
pub const JOIN_KEY: Headers = Headers::Key("activation");
pub const UUID: Headers = Headers::Key("uuid");

/// Takes the queue of the same name.
pub fn concurrent(name: &str, max_concurrency: u32) -> Trigger {
    Trigger {
        name: name.into(),
        sources: vec![source(name)],
        rules: vec![RoutingRule { service: SERVICE.into(), ..Default::default() }],
        max_concurrency,
        ..Default::default()
    }
}

pub fn filtered(window: u32, filter: &str) -> Trigger {
    let mut trigger = concurrent(QUEUE, window);
    trigger.rules[0].filter = filter.into();
    trigger
}

pub fn with_history(window: u32) -> Trigger {
    let duplicate_detection = Some(DuplicateDetection { enabled: true, ..Default::default() });
    Trigger { duplicate_detection, ..concurrent(QUEUE, window) }
}

/// An invocation holds two messages, so half as many fill the window.
pub fn and_join(window: u32) -> Trigger {
    Trigger {
        sources: vec![source(QUEUE), source(SECOND_QUEUE)],
        join: Some(Join { r#type: JoinType::And.into(), ..Default::default() }),
        ..concurrent(QUEUE, window / 2)
    }
}

fn source(queue: &str) -> Source {
    Source { destination: queue.into(), ..Default::default() }
}

impl Server {
    pub async fn create_trigger(&self, trigger: &Trigger, disabled: bool) -> Result<()> {
        let trigger = Some(trigger.clone());
        let request = CreateTriggerRequest { trigger, disabled, ..Default::default() };
        TriggerServiceClient::new(self.channel.clone()).create_trigger(request).await?;
        Ok(())
    }

    /// Runs `work` while a trigger is enabled, and disables it again.
    pub async fn enabled<T>(
        &self,
        trigger: &Trigger,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let mut client = TriggerServiceClient::new(self.channel.clone());
        client.enable_trigger(EnableTriggerRequest { name: trigger.name.clone() }).await?;
        let done = work.await?;
        let request = DisableTriggerRequest { name: trigger.name.clone() };
        client.disable_trigger(request).await?;
        Ok(done)
    }

    /// Fills each source of a disabled trigger with `ids`, then times their draining.
    pub async fn measure_trigger(
        &self,
        trigger: &Trigger,
        ids: Ids,
        headers: Headers,
    ) -> Result<Sample> {
        for source in &trigger.sources {
            let queues = vec![source.destination.clone()];
            self.publish(&Load { queues, ..Load::new(ids.clone(), headers) }).await?;
        }
        let parts = trigger.sources.len();
        let amount = Amount::Messages((ids.end - ids.start) * parts as u64);
        let window = trigger.max_concurrency * trigger.batch_size.max(1);
        let work = self.work(Tally::new(ids, window), parts);
        measure(&self.process, amount, self.enabled(trigger, work)).await
    }

    /// Sends the second parts of open joins, which proves that the first ones were kept.
    pub async fn complete_joins(&self, trigger: &Trigger, ids: Ids) -> Result<()> {
        let queues = vec![SECOND_QUEUE.into()];
        self.publish(&Load { queues, ..Load::new(ids.clone(), JOIN_KEY) }).await?;
        self.enabled(trigger, self.work(Tally::new(ids, self.window), 2)).await.map(drop)
    }

    /// Creates `count` triggers, then times `ids` from publishing to acknowledgement, spread evenly.
    pub async fn measure_triggers(&self, count: u64, ids: Ids) -> Result<Sample> {
        let queues: Vec<_> = (0..count).map(|index| format!("{QUEUE}-{index}")).collect();
        for queue in &queues {
            self.create_trigger(&concurrent(queue, 100), false).await?;
        }
        let load = Load { queues, ..Load::new(ids.clone(), Headers::None) };
        ensure!(ids.end - ids.start >= count * load.batch, "some triggers would get no message");
        measure(&self.process, amount(&ids), async {
            let work = self.work(Tally::new(ids, self.window), 1);
            Ok(tokio::try_join!(self.publish(&load), work)?.1)
        })
        .await
    }

    /// Serves until the tally is complete and the broker has every acknowledgement. The `parts` of
    /// a join have the same id.
    async fn work(&self, mut tally: Tally, parts: usize) -> Result<Latencies> {
        let (requests, outgoing) = Requests::new();
        let send = |frame| requests.send(WorkRequest { frame: Some(frame) });
        send(Frame::Attach(Attach { services: vec![SERVICE.into()], max_in_flight: self.window }));
        let mut client = WorkerServiceClient::new(self.channel.clone());
        let mut responses = client.work(outgoing).await?.into_inner();
        while tally.missing() > 0 {
            let response = next(&mut responses).await.with_context(|| tally.progress())?;
            let mut outcomes = Vec::with_capacity(response.invocations.len());
            for invocation in response.invocations {
                for joined in invocation.deliveries.chunks(parts) {
                    let body = body_of(&joined[0]);
                    let matching = joined[1..].iter().filter(|part| body_of(part) == body).count();
                    ensure!(matching + 1 == parts, "a join has the wrong parts");
                    tally.tick(body)?;
                }
                let kind = OutcomeKind::Success.into();
                outcomes.push(Outcome { invocation_id: invocation.id, kind, ..Default::default() });
            }
            send(Frame::Outcomes(Outcomes { outcomes }));
        }
        self.emptied().await?;
        tally.finish()
    }
}
