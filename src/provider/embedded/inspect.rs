//! Browsing and purging: walks over a backlog that hold the lock for one short step at a time.

use std::sync::Arc;

use super::{
    entries::Located,
    reader::{Allowance, Found, Plan, SEARCH_STEP, discard},
    record::{self, LANES},
    shared::Shared,
    write::Write,
};
use crate::{
    error::{Error, Result, quote},
    provider::{Backlog, Browsed, Credit, Page, Tag},
};

/// How many messages a purge without a selector removes with one record.
const PURGE_STEP: Credit = Credit { count: 16_384, bytes: usize::MAX };

fn find(shared: &Shared, backlog: &Backlog) -> Result<Option<u64>> {
    shared.with(|state| state.check_running().map(|()| state.find(backlog)))
}

/// The first of a backlog's messages from `first` to `last`.
fn step(shared: &Shared, id: u64, first: Tag, last: Tag, credit: Credit) -> (Vec<Located>, Plan) {
    shared.with(|state| {
        let mut allowance = Allowance::new(credit);
        let queue = state.backlogs.get(&id);
        let all = queue.into_iter().flat_map(|queue| queue.entries.range(first..=last));
        let wanted: Vec<_> = all.take_while(|found| allowance.take_unread(found)).collect();
        let plan = Plan::of(&state.segments, &wanted);
        (wanted, plan)
    })
}

/// Cancel-safe.
pub async fn browse(
    shared: &Arc<Shared>,
    backlog: &Backlog,
    token: &str,
    credit: Credit,
) -> Result<Page> {
    let mut next: Tag = if token.is_empty() { Ok(0) } else { token.parse() }.map_err(|_| {
        let text = format!("{} is not a page token; pass the one of the last page", quote(token));
        Error::invalid("page_token", text)
    })?;
    let (mut page, mut allowance) = (Page::default(), Allowance::new(credit));
    let Some(id) = find(shared, backlog)? else { return Ok(page) };
    let size = match backlog.selector {
        Some(_) => SEARCH_STEP,
        // One more than fits shows whether there is another page.
        None => {
            Credit { count: credit.count.saturating_add(1).min(SEARCH_STEP.count), ..SEARCH_STEP }
        }
    };
    loop {
        let (wanted, plan) = step(shared, id, next, Tag::MAX, size);
        let Some(last) = wanted.last() else { return Ok(page) };
        next = last.tag + 1;
        let found = plan.messages(shared, backlog.selector.as_ref()).await?;
        discard(shared, id, &wanted, &found);
        for (wanted, found) in wanted.iter().zip(found) {
            if allowance.is_spent() {
                page.next = Some(wanted.tag.to_string());
                return Ok(page);
            }
            if let Found::Message(message) = found {
                allowance.take(message.weight());
                let delivery_count = u32::from(wanted.entry.deliveries) + 1;
                page.messages.push(Browsed { message, delivery_count });
            }
        }
        tokio::task::yield_now().await;
    }
}

/// Reads the first message of each priority. Cancel-safe.
pub async fn oldest(shared: &Arc<Shared>, backlog: &Backlog) -> Result<Option<i64>> {
    let Some(id) = find(shared, backlog)? else { return Ok(None) };
    let (newest, mut times) = (shared.with(|state| state.segments.last_sequence()), Vec::new());
    for lane in 0..LANES {
        let (_, plan) =
            step(shared, id, record::tag(lane, 0), record::tag(lane, newest), Credit::ONE);
        if let Some(Found::Message(message)) = plan.messages(shared, None).await?.pop() {
            times.extend(message.waiting_since());
        }
    }
    Ok(times.into_iter().min())
}

/// If it is cancelled, some of the messages are removed and the others stay.
pub async fn purge(shared: &Arc<Shared>, backlog: &Backlog) -> Result<u64> {
    let Some(id) = find(shared, backlog)? else { return Ok(0) };
    // What arrives meanwhile stays, or a busy queue's purge would never end.
    let newest = shared.with(|state| state.segments.last_sequence());
    let size = if backlog.selector.is_some() { SEARCH_STEP } else { PURGE_STEP };
    let mut purged = 0;
    for lane in 0..LANES {
        let mut next = record::tag(lane, 0);
        loop {
            let (mut wanted, plan) = step(shared, id, next, record::tag(lane, newest), size);
            let Some(last) = wanted.last() else { break };
            next = last.tag + 1;
            if let Some(selector) = &backlog.selector {
                let found = plan.messages(shared, Some(selector)).await?;
                discard(shared, id, &wanted, &found);
                let mut found = found.iter();
                wanted.retain(|_| matches!(found.next(), Some(Found::Message(_))));
            }
            purged += remove(shared, id, &wanted).await?;
            tokio::task::yield_now().await;
        }
    }
    Ok(purged)
}

/// Removes those of the messages that nobody holds, and counts them.
async fn remove(shared: &Arc<Shared>, id: u64, wanted: &[Located]) -> Result<u64> {
    let taken = shared.with(|state| {
        let queue = state.backlogs.get_mut(&id)?;
        Some((queue.address.clone(), queue.take(wanted.iter().map(|found| found.tag))))
    });
    let Some((address, taken)) = taken else { return Ok(0) };
    let mut write = Write::default();
    write.remove(id, &address, taken.iter().map(|&(tag, _)| tag).collect());
    shared.submit(write).await.map(|()| taken.len() as u64)
}
