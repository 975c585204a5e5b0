//! Depths, listing and browsing.

use super::{
    api,
    consumer::Consumer,
    stream::{Info, Retention, Stream},
    subject,
    wire::Wire,
};
use crate::{
    error::{Error, Result},
    message::Destination,
    provider::{Backlog, Browsed, Credit, Depth, Page},
};

/// Each message takes a round trip.
const PAGE_MESSAGES: usize = 200;

/// The subjects that streams name without a wildcard: a work queue's as queues, others as topics.
pub async fn destinations(wire: &Wire, after: &str, limit: usize) -> Result<Vec<Depth>> {
    let streams = api::list::<Info>(wire, "STREAM.LIST").await?;
    let mut all = Vec::new();
    for Info { config: stream, .. } in &streams {
        let topic = stream.retention != Retention::WorkQueue;
        let named = stream.subjects.iter().filter_map(|name| subject::destination(name, topic));
        all.extend(named.filter(|name| name.as_str() > after).map(|name| (name, stream)));
    }
    all.sort_by(|a, b| a.0.cmp(&b.0));
    let mut depths = Vec::new();
    for (destination, stream) in all.into_iter().take(limit) {
        depths.extend(depth_in(wire, stream, &destination).await?);
    }
    Ok(depths)
}

pub async fn depth(wire: &Wire, destination: &Destination) -> Result<Option<Depth>> {
    match Stream::find(wire, &subject::of(destination)).await? {
        Some(stream) => depth_in(wire, &stream, destination).await,
        None => Ok(None),
    }
}

async fn depth_in(wire: &Wire, stream: &Stream, of: &Destination) -> Result<Option<Depth>> {
    let (subject, mut durable) = (subject::of(of), Vec::new());
    let messages = match (of.is_topic(), stream.retention) {
        (true, Retention::WorkQueue) => return Ok(None),
        (true, _) => {
            let all = Consumer::all(wire, stream, &subject).await?;
            let named = |one: &Consumer| Some((one.durable()?.to_owned(), one.unacknowledged()));
            durable.extend(all.iter().filter_map(named));
            durable.sort();
            durable.iter().map(|(_, count)| count).sum()
        }
        (false, Retention::WorkQueue) => stream.count(wire, &subject).await?,
        (false, retention) => {
            let queue = Backlog { destination: of.clone(), durable: None, selector: None };
            match Consumer::find(wire, stream, &queue).await? {
                Some(consumer) => consumer.unacknowledged(),
                None if retention == Retention::Interest => return Ok(None),
                None => stream.count(wire, &subject).await?,
            }
        }
    };
    Ok(Some(Depth { destination: of.clone(), messages, durable }))
}

/// A token is the stream sequence to go on from.
pub async fn browse(wire: &Wire, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
    let wrong = |_| Error::invalid("page_token", "give the token of the page before");
    let from: u64 = if token.is_empty() { 1 } else { token.parse().map_err(wrong)? };
    let (subject, mut page) = (subject::of(&backlog.destination), Page::default());
    let Some(stream) = Stream::find(wire, &subject).await? else { return Ok(page) };
    let consumer = match Consumer::find(wire, &stream, backlog).await? {
        Some(consumer) => consumer,
        None if backlog.destination.is_topic() => return Ok(page),
        None if stream.retention == Retention::Interest => return Ok(page),
        None => Consumer::default(),
    };
    let (mut from, mut bytes) = (from.max(consumer.first_open()), 0);
    while let Some(stored) = stream.read(wire, &subject, from).await? {
        let count = page.messages.len();
        if count > 0 && (count >= credit.count.min(PAGE_MESSAGES) || bytes >= credit.bytes) {
            page.next = Some(from.to_string());
            break;
        }
        (from, bytes) = (stored.sequence + 1, bytes + stored.message.weight());
        // The server does not tell how often it has delivered a message.
        let delivery_count = u32::from(stored.sequence > consumer.delivered.stream_seq);
        page.messages.push(Browsed { message: stored.message, delivery_count });
    }
    Ok(page)
}
