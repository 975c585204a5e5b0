//! Counting and browsing a queue's messages.

use std::time::Duration;

use lapin::types::ShortString;
use tokio::time::{Instant, sleep};

use super::{
    intake::Intake,
    session::Client,
    topology::{self, Kind, shown},
};
use crate::{
    error::{Error, Reason, Result},
    message::Destination,
    provider::{Backlog, Browsed, Credit, Depth, Page, Received, selects},
};

const BROWSE_STEP: usize = 128;
const BROWSE_LIMIT: Duration = Duration::from_secs(10);
/// A consumer that has ended stays in the broker's count until its last settlement is stored.
const RECOUNTS: u32 = 6;
const FIRST_RECOUNT: Duration = Duration::from_millis(10);

pub async fn depth(client: &Client, destination: &Destination) -> Result<Option<Depth>> {
    let name = topology::native_name(destination.name());
    if !destination.is_topic() {
        let ready = topology::ready(&client.consuming, &name).await?;
        let messages = ready.map(|ready| ready + client.share_of(&name).0);
        let destination = destination.clone();
        Ok(messages.map(|messages| Depth { destination, messages, durable: Vec::new() }))
    } else if topology::has_exchange(&client.consuming, &name).await? {
        let text = "RabbitMQ does not show a topic's subscriptions over AMQP; use rabbitmqctl";
        Err(Reason::Unsupported.because(text))
    } else {
        Ok(None)
    }
}

/// The broker's count leaves out what consumers hold, and is 0 when a queue is slow to answer. So
/// only a consumer that gets nothing, and finds no stranger beside it, proves a queue empty.
pub async fn backlog_depth(client: &Client, queue: ShortString) -> Result<Option<u64>> {
    let Some(ready) = topology::ready(&client.consuming, &queue).await? else { return Ok(None) };
    if let known @ 1.. = ready + client.share_of(&queue).0 {
        return Ok(Some(known));
    }
    let kind = client.kind(&queue).await?;
    let mut intake = Intake::new(client, client.consuming.channel().await?, queue.clone(), kind);
    let counted = count_with_consumer(client, &mut intake, &queue).await;
    intake.close().await;
    counted.map(Some)
}

async fn count_with_consumer(
    client: &Client,
    intake: &mut Intake,
    queue: &ShortString,
) -> Result<u64> {
    intake.open(1).await?;
    for recount in 0..RECOUNTS {
        intake.fill(Credit { count: 1, bytes: 1 }).await?;
        let status = intake.tap.status().await?;
        let (held, consumers) = client.share_of(queue);
        let known = held + u64::from(status.message_count());
        if known > 0 || status.consumer_count() == consumers {
            return Ok(known);
        }
        sleep(FIRST_RECOUNT * (1 << recount)).await;
    }
    Err(Reason::Unsupported.because(format!(
        "RabbitMQ does not show whether other consumers of {} hold messages; stop them, or set force",
        shown("the queue", queue)
    )))
}

/// Takes the messages up to the page's end, and gives them all back. A token is a count of messages.
pub async fn browse(
    client: &Client,
    backlog: &Backlog,
    token: &str,
    credit: Credit,
) -> Result<Page> {
    let wrong = |_| Error::invalid("page_token", "give the token of an earlier page, or none");
    let skip: usize = if token.is_empty() { 0 } else { token.parse().map_err(wrong)? };
    let (client, backlog) = (client.clone(), backlog.clone());
    // In a task, since a browse that is cut short would leave its messages out of order.
    let browsing = tokio::spawn(async move {
        let queue = topology::queue_name(&backlog);
        let _alone = client.inspecting.lock().await;
        if topology::ready(&client.consuming, &queue).await?.is_none() {
            return Ok(Page::default());
        }
        let kind = client.kind(&queue).await?;
        if kind == Kind::Unknown {
            return Err(Reason::Unsupported.because(format!(
                "RabbitMQ counts browsing as delivering, and {} may have a delivery limit; \
                 browse a queue that is declared as triggerd declares them",
                shown("the queue", &queue)
            )));
        }
        let mut intake = Intake::new(&client, client.consuming.channel().await?, queue, kind);
        let page = read_page(&mut intake, &backlog, skip, credit).await;
        intake.close().await;
        page
    });
    browsing.await.unwrap_or_else(|_| Err(Error::shutting_down()))
}

async fn read_page(
    intake: &mut Intake,
    backlog: &Backlog,
    skip: usize,
    credit: Credit,
) -> Result<Page> {
    let deadline = Instant::now() + BROWSE_LIMIT;
    let (mut page, mut taken) = (Page::default(), Vec::new());
    let (mut position, mut bytes, mut ended) = (0, 0, false);
    while page.next.is_none() && !ended && Instant::now() < deadline {
        // One more than the page shows whether it is the last.
        let step = skip.saturating_add(credit.count).saturating_add(1).max(position);
        let step = step.min(BROWSE_STEP);
        let see = |Received { message, delivery_count, .. }| {
            if page.messages.len() >= credit.count || bytes >= credit.bytes.max(1) {
                page.next.get_or_insert_with(|| position.to_string());
            } else if position >= skip && selects(backlog.selector.as_ref(), &message) {
                bytes += message.weight();
                page.messages.push(Browsed { message, delivery_count });
            }
            position += 1;
        };
        let tags = intake.skim(step, see).await?;
        ended = tags.len() < step;
        taken.extend(tags);
    }
    intake.give_back(taken, false).await?;
    let late = page.next.is_none() && !ended;
    if late && page.messages.is_empty() {
        return Err(Reason::LimitExceeded.because(format!(
            "RabbitMQ is browsed from the head of the queue, and {BROWSE_LIMIT:?} reached only \
             {position} messages; consume or purge some"
        )));
    } else if late {
        page.next = Some(position.to_string());
    }
    Ok(page)
}
