//! Depths, listing and browsing.

use std::collections::BTreeSet;

use futures_util::future::try_join_all;
use redis::cmd;

use super::{
    connection::{pipeline, read},
    entry::{self, Id},
    script::{BATCH, Stream},
    session::Shared,
};
use crate::{
    error::{Error, Result},
    message::Destination,
    provider::{Backlog, Browsed, Credit, Depth, Page},
};

/// How much more each read of a page may ask for than the last.
const GROWTH: usize = 4;

pub async fn depth(shared: &Shared, destination: &Destination) -> Result<Option<Depth>> {
    let (stream, destination) = (Stream::of(destination), destination.clone());
    if !destination.is_topic() {
        let call = stream.call("queue_depth").arg(&shared.queue_group).take();
        let messages: Option<u64> = shared.reading.ask(call).await?;
        return Ok(messages.map(|messages| Depth { destination, messages, durable: Vec::new() }));
    }
    let groups: Option<(Vec<Vec<u8>>, Vec<u64>)> =
        shared.reading.ask(stream.call("topic_depth")).await?;
    Ok(groups.map(|(names, depths)| {
        let names = names.iter().map(|name| String::from_utf8_lossy(name).into_owned());
        let durable: Vec<_> =
            names.zip(depths).filter(|(name, _)| *name != shared.queue_group).collect();
        Depth { destination, messages: durable.iter().map(|(_, depth)| depth).sum(), durable }
    }))
}

/// Redis keeps its keys in no order, so each page scans them all.
pub async fn destinations(shared: &Shared, after: &str, limit: usize) -> Result<Vec<Depth>> {
    let (mut first, mut cursor) = (BTreeSet::new(), 0);
    loop {
        let scan = cmd("SCAN").arg(cursor).arg("COUNT").arg(BATCH).arg("TYPE").arg("stream").take();
        let keys: Vec<Vec<u8>>;
        (cursor, keys) = shared.reading.ask::<(u64, _)>(scan).await?;
        let queues: Vec<_> = keys.iter().filter_map(|key| queue_named(key)).collect();
        let kinds = |queue| Stream::of(queue).call("kinds").arg(&shared.queue_group).take();
        let answers = shared.reading.begin(pipeline(queues.iter().map(kinds)));
        for (answer, queue) in answers.await?.into_iter().zip(queues) {
            let (is_queue, is_topic): (bool, bool) = match answer {
                // A scan shows keys that the user may not read.
                Err(cause) if !cause.reason().is_transient() => continue,
                answer => read(answer?)?,
            };
            let topic = is_topic.then(|| Destination::topic(queue.name()));
            let found = topic.into_iter().chain(is_queue.then_some(queue));
            first.extend(found.filter(|destination| destination.as_str() > after));
        }
        while first.len() > limit {
            first.pop_last();
        }
        if cursor == 0 {
            let depths = try_join_all(first.iter().map(|destination| depth(shared, destination)));
            return Ok(depths.await?.into_iter().flatten().collect());
        }
    }
}

fn queue_named(key: &[u8]) -> Option<Destination> {
    let queue: Destination = str::from_utf8(key).ok()?.parse().ok()?;
    (queue.name().as_bytes() == key).then_some(queue)
}

/// A backlog is its group's pending entries, and then those that the group has not had yet.
pub async fn browse(
    shared: &Shared,
    backlog: &Backlog,
    token: &str,
    credit: Credit,
) -> Result<Page> {
    let wrong = |()| Error::invalid("page_token", "give the token of an earlier page");
    let mut after = if token.is_empty() { Id::default() } else { token.parse().map_err(wrong)? };
    let (stream, mut page) = (Stream::of(&backlog.destination), Page::default());
    let Some(group) = shared.group_of(backlog) else { return Ok(page) };
    // Redis cannot stop at a number of bytes, so the reads start small.
    let (mut count, mut bytes, mut heaviest) = (1, 0, 1);
    loop {
        let call = stream.call("pending").arg(group).arg(stream.kind).arg(after).arg(count).take();
        let answer: Option<(Vec<Id>, Vec<u32>, Id)> = shared.reading.ask(call).await?;
        let Some((ids, deliveries, delivered)) = answer else { return Ok(page) };
        let last_pending = ids.last().copied();
        let entries = if last_pending.is_some() {
            let pending: Vec<_> = ids.into_iter().zip(deliveries).collect();
            entry::read_again(&shared.reading, &stream, &pending).await?
        } else {
            entry::read_after(&shared.reading, &stream, after.max(delivered), count).await?
        };
        if entries.is_empty() && last_pending.is_none() {
            return Ok(page);
        }
        for entry::Entry { id, message, deliveries } in entries {
            let shown = page.messages.len();
            if shown > 0 && (shown >= credit.count || bytes >= credit.bytes) {
                return Ok(Page { next: Some(after.to_string()), ..page });
            }
            let weight = message.weight();
            (after, bytes, heaviest) = (id, bytes + weight, weight.max(heaviest));
            page.messages.push(Browsed { message, delivery_count: deliveries });
        }
        after = last_pending.unwrap_or(after);
        let fitting = credit.bytes.saturating_sub(bytes) / heaviest;
        let room = fitting.min(credit.count.saturating_sub(page.messages.len()));
        // One more than fits shows whether there is a next page.
        count = (count * GROWTH).min(BATCH).min(room.saturating_add(1));
    }
}
