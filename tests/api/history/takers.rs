//! The consumers and workers that take small messages. Each records its act before it answers.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use rand::rngs::StdRng;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use triggerd::proto::*;

use super::{
    flow::{Flow, Kind},
    record::{Act, Fault},
};
use crate::harness::{Worker, millis, outcome};

type Acts = Vec<(u32, Act)>;

/// A client that the faults can pause and kill.
struct Mortal {
    flow: Arc<Flow>,
    dice: StdRng,
    deaths: u32,
}

impl Mortal {
    fn new(flow: &Arc<Flow>) -> Self {
        Self { flow: flow.clone(), dice: flow.dice(1), deaths: 0 }
    }

    /// `None` if it dies with the batch in hand: by turns before its work, and before its answer.
    async fn handle(&mut self, deliveries: &[Delivery]) -> Option<Acts> {
        let (flow, stage) = (&*self.flow, &self.flow.stage);
        drop(stage.awake.read().await);
        let dies = stage.kills.load(Relaxed) > self.deaths;
        self.deaths += u32::from(dies);
        let idle = dies && self.deaths % 2 == 1;
        let decide = |number| if idle { Act::Dropped } else { flow.decide(number, &mut self.dice) };
        let mut acts = inspect(flow, deliveries, decide);
        if flow.kind == Kind::Joined {
            acts = vec![joined(flow, deliveries, &acts)];
        }
        flow.note_seen(&acts);
        if dies {
            stage.note_outage(Fault::KillClients, stage.now());
        }
        (!dies).then_some(acts)
    }
}

fn inspect(flow: &Flow, deliveries: &[Delivery], mut decide: impl FnMut(u32) -> Act) -> Acts {
    let act = |delivery| match flow.identify(delivery) {
        (number, true) => (number, decide(number)),
        (number, false) => (number, Act::Garbled),
    };
    deliveries.iter().map(act).collect()
}

/// A join has one part of each source, in their order, all with one number.
fn joined(flow: &Flow, deliveries: &[Delivery], acts: &Acts) -> (u32, Act) {
    let whole = deliveries.iter().map(|part| &part.destination).eq(&flow.destinations())
        && acts.iter().all(|(number, act)| *number == acts[0].0 && *act != Act::Garbled);
    if whole { acts[0] } else { (acts[0].0, Act::Garbled) }
}

/// The ids to acknowledge, release and reject.
fn sorted_ids(deliveries: Vec<Delivery>, acts: &Acts) -> ListenRequest {
    let mut ids = ListenRequest::default();
    for (delivery, (_, act)) in deliveries.into_iter().zip(acts) {
        match act {
            Act::Deferred => ids.release_ids.push(delivery.ack_id),
            Act::Rejected => ids.reject_ids.push(delivery.ack_id),
            _ => ids.ack_ids.push(delivery.ack_id),
        }
    }
    ids
}

fn note_settled(flow: &Flow, mut acts: Acts) {
    acts.retain(|(_, act)| matches!(act, Act::Processed | Act::Rejected));
    acts.iter_mut().for_each(|(_, act)| *act = Act::Settled);
    flow.note_seen(&acts);
}

/// Takes the flow's messages, or its dead letters. It is never cut off alone, since the order does
/// not hold past a response that waits for its lease to end.
pub async fn receive(flow: Arc<Flow>, dead: bool) {
    let (mut consumers, mut dice) = (flow.stage.direct.consumers(), flow.dice(1));
    let request = ReceiveRequest {
        consumer: if dead { flow.dead_letter_queue() } else { flow.name.clone() },
        max_messages: flow.batch_size().max(100),
        timeout: millis(1000),
        ..Default::default()
    };
    loop {
        let Ok(received) = consumers.receive(request.clone()).await else {
            flow.stage.recover().await;
            continue;
        };
        let deliveries = received.into_inner().deliveries;
        let decide = |number| if dead { Act::Buried } else { flow.decide(number, &mut dice) };
        let acts = inspect(&flow, &deliveries, decide);
        flow.note_seen(&acts);
        let ListenRequest { ack_ids, reject_ids, .. } = sorted_ids(deliveries, &acts);
        let rejection = RejectRequest { ack_ids: reject_ids, ..Default::default() };
        let rejected = rejection.ack_ids.is_empty() || consumers.reject(rejection).await.is_ok();
        if (ack_ids.is_empty()
            || consumers.acknowledge(AcknowledgeRequest { ack_ids }).await.is_ok())
            && rejected
        {
            note_settled(&flow, acts);
        }
    }
}

pub async fn listen(flow: Arc<Flow>) {
    let mut mortal = Mortal::new(&flow);
    loop {
        listen_once(&flow, &mut mortal).await;
        flow.stage.recover().await;
    }
}

async fn listen_once(flow: &Flow, mortal: &mut Mortal) -> Option<()> {
    let (requests, queued) = mpsc::unbounded_channel();
    let (consumer, credit) = (flow.name.clone(), 2 * flow.batch_size());
    requests.send(ListenRequest { consumer, credit, ..Default::default() }).ok()?;
    let call = flow.stage.relayed.consumers().listen(UnboundedReceiverStream::new(queued)).await;
    let mut responses = call.ok()?.into_inner();
    // Each request's acts, with the count of settlements up to its end.
    let (mut unconfirmed, mut asked) = (VecDeque::<(u64, Acts)>::new(), 0);
    loop {
        let response = responses.message().await.ok()??;
        if !response.failures.is_empty() {
            unconfirmed.clear();
        }
        if !response.deliveries.is_empty() {
            let acts = mortal.handle(&response.deliveries).await?;
            let (credit, ids) = (acts.len() as u32, sorted_ids(response.deliveries, &acts));
            requests.send(ListenRequest { credit, ..ids }).ok()?;
            asked += u64::from(credit);
            unconfirmed.push_back((asked, acts));
        }
        while let Some((_, acts)) = unconfirmed.pop_front_if(|(end, _)| *end <= response.settled) {
            note_settled(flow, acts);
        }
    }
}

/// Serves the flow's trigger, as its resolver too.
pub async fn work(flow: Arc<Flow>) {
    let mut mortal = Mortal::new(&flow);
    loop {
        work_once(&flow, &mut mortal).await;
        flow.stage.recover().await;
    }
}

async fn work_once(flow: &Flow, mortal: &mut Mortal) -> Option<()> {
    let mut worker = Worker::attach(flow.stage.relayed.channel(), &[&flow.name], 0).await.ok()?;
    loop {
        let invocation = worker.try_next().await.ok()??;
        let mut answer = outcome(&invocation, OutcomeKind::Success);
        if invocation.kind() == InvocationKind::Resolve {
            let (number, _) = flow.identify(&invocation.deliveries[0]);
            let done = flow.log.lock().processed[number as usize];
            answer.set_resolution(if done { Resolution::Duplicate } else { Resolution::New });
        } else {
            let Some(acts) = mortal.handle(&invocation.deliveries).await else {
                worker.cancel();
                return None;
            };
            for ((_, act), index) in acts.into_iter().zip(0..) {
                let kind = match act {
                    Act::Deferred => OutcomeKind::TransientError,
                    Act::Rejected => OutcomeKind::FatalError,
                    _ => continue,
                };
                answer.messages.push(MessageOutcome { index, kind: kind.into(), error: "".into() });
            }
        }
        worker.report(answer);
    }
}
