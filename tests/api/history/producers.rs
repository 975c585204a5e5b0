//! The clients that send small messages.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use prost::Message as _;
use rand::RngExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;
use triggerd::proto::*;

use super::{
    flow::{Flow, Kind},
    record::{Answer, Millis},
};

/// Sends each batch once. Now and then one has an invalid message, so that all of it is refused.
pub async fn send(flow: Arc<Flow>) {
    let (mut dice, destination) = (flow.dice(0), flow.destinations().remove(0));
    let mut batches = 0;
    while let Some(numbers) = flow.next_batch(&mut dice).await {
        let mut messages = messages(&flow, &numbers);
        batches += 1;
        if batches % 32 == 2 {
            messages.last_mut().unwrap().priority = Some(10);
        }
        attempt(&flow, &destination, numbers, messages).await;
    }
}

/// Sends each batch to each destination until it is confirmed, and now and then once more.
pub async fn insist(flow: Arc<Flow>) {
    let mut dice = flow.dice(0);
    while let Some(numbers) = flow.next_batch(&mut dice).await {
        for destination in flow.destinations() {
            while !attempt(&flow, &destination, numbers.clone(), messages(&flow, &numbers)).await
                || dice.random_ratio(1, 8)
            {}
        }
    }
}

async fn attempt(flow: &Flow, to: &str, numbers: Range<u32>, messages: Vec<Message>) -> bool {
    let (stage, began) = (&flow.stage, flow.stage.now());
    let server = if flow.kind == Kind::Forwarded { &stage.edge } else { &stage.relayed };
    let request = SendRequest { destination: to.into(), messages, ..Default::default() };
    match server.producer().send(request).await {
        Ok(_) => flow.note_sent(numbers, Answer::Confirmed, began),
        Err(status) => {
            note_failure(flow, numbers, began, &status);
            stage.recover().await;
            return false;
        }
    }
    true
}

/// Keeps a few batches under way on one call.
pub async fn publish(flow: Arc<Flow>) {
    let (mut dice, destination) = (flow.dice(0), flow.destinations().remove(0));
    let mut ended = false;
    while !ended {
        let (requests, queued) = mpsc::unbounded_channel();
        let mut producer = flow.stage.relayed.producer();
        let Ok(call) = producer.publish(UnboundedReceiverStream::new(queued)).await else {
            flow.stage.recover().await;
            continue;
        };
        let (mut responses, mut pending) = (call.into_inner(), VecDeque::new());
        while !ended || !pending.is_empty() {
            tokio::select! {
                next = flow.next_batch(&mut dice), if !ended && pending.len() < 3 => {
                    ended = next.is_none();
                    let Some(numbers) = next else { continue };
                    let (destination, messages) = (destination.clone(), messages(&flow, &numbers));
                    pending.push_back((numbers, flow.stage.now()));
                    let request = PublishRequest { destination, messages, ..Default::default() };
                    // A call that has ended shows in its responses.
                    let _ = requests.send(request);
                }
                response = responses.message(), if !pending.is_empty() => {
                    let (numbers, began) = pending.pop_front().unwrap();
                    match response {
                        Ok(Some(_)) => flow.note_sent(numbers, Answer::Confirmed, began),
                        Ok(None) => panic!("Publish ended well with a request unanswered"),
                        Err(status) => {
                            note_failure(&flow, numbers, began, &status);
                            break;
                        }
                    }
                }
            }
        }
        for (numbers, began) in pending {
            flow.note_sent(numbers, Answer::Unknown, began);
        }
        flow.stage.recover().await;
    }
}

fn messages(flow: &Flow, numbers: &Range<u32>) -> Vec<Message> {
    numbers.clone().map(|number| flow.message(number)).collect()
}

fn note_failure(flow: &Flow, numbers: Range<u32>, began: Millis, status: &Status) {
    let details = tonic_types::pb::Status::decode(status.details()).unwrap().details;
    let Some(results) = details.iter().find(|any| any.type_url.ends_with("BatchResults")) else {
        return flow.note_sent(numbers, Answer::Unknown, began);
    };
    let runs = BatchResults::decode(&results.value[..]).unwrap().runs;
    assert_eq!(runs.iter().map(|run| run.count as usize).sum::<usize>(), numbers.len());
    for run in runs {
        let answer = match run.result() {
            ItemResult::Confirmed => Answer::Confirmed,
            ItemResult::Refused => Answer::Refused,
            _ => Answer::Unknown,
        };
        let first = numbers.start + run.first;
        flow.note_sent(first..first + run.count, answer, began);
    }
}
