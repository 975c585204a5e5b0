//! Going through a backlog under a selector, whether or not its broker can select.

use tokio::time::Instant;

use super::{Backlog, Credit, Page, Provider, Settlement, Subscription, Tag, selects};
use crate::{
    error::{Reason, Result},
    message::Message,
    selector::Selector,
};

const BATCH: Credit = Credit { count: 1000, bytes: 1 << 20 };

/// What the broker is asked for, and the selector that is left for the caller to apply.
pub fn split<'a>(
    provider: &(impl Provider + ?Sized),
    backlog: &'a Backlog,
) -> (Backlog, Option<&'a Selector>) {
    match provider.capabilities().selectors {
        true => (backlog.clone(), None),
        false => (Backlog { selector: None, ..backlog.clone() }, backlog.selector.as_ref()),
    }
}

/// A page of the messages that pass the backlog's selector.
pub async fn browse(
    provider: &dyn Provider,
    backlog: &Backlog,
    token: &str,
    credit: Credit,
) -> Result<Page> {
    let (_, Some(selector)) = split(provider, backlog) else {
        return provider.browse(backlog, token, credit).await;
    };
    let (mut found, mut bytes) = (Page { messages: Vec::new(), next: Some(token.to_owned()) }, 0);
    let is_full = |count, bytes| count >= credit.count || (count > 0 && bytes >= credit.bytes);
    while let Some(token) = found.next.take_if(|_| !is_full(found.messages.len(), bytes)) {
        let page = provider.browse(backlog, &token, BATCH).await?;
        let (length, mut seen) = (page.messages.len(), 0);
        for shown in page.messages {
            if is_full(found.messages.len(), bytes) {
                break;
            }
            seen += 1;
            if selector.matches(&shown.message) {
                bytes += shown.message.weight();
                found.messages.push(shown);
            }
        }
        found.next = page.next;
        if seen < length {
            // Only the broker can say where the rest of its page begins.
            found.next =
                provider.browse(backlog, &token, Credit { count: seen, ..BATCH }).await?.next;
        }
    }
    Ok(found)
}

/// Passes the backlog's messages to `take` in batches, acknowledges each batch after it, and counts
/// them. What arrives meanwhile may be left. Not cancel-safe.
pub async fn take_all<F: Future<Output = Result<()>>>(
    provider: &(impl Provider + ?Sized),
    backlog: &Backlog,
    take: impl Fn(Vec<Message>) -> F,
) -> Result<u64> {
    // A bound, or a busy sender would keep this going for ever. Statistics may lag, hence the slack.
    let most = match provider.backlog_depth(backlog).await {
        Ok(Some(messages)) => messages * 2 + BATCH.count as u64,
        Ok(None) => return Ok(0),
        Err(cause) if cause.reason() == Reason::Unsupported => u64::MAX,
        Err(cause) => return Err(cause),
    };
    let (asked, selector) = split(provider, backlog);
    let subscription = provider.subscribe(&asked).await?;
    let lease = provider.capabilities().lease;
    let mut sieve = Sieve { from: &*subscription, spared: Vec::new(), renewed: Instant::now() };
    let taking = async {
        let mut taken = 0;
        while taken + (sieve.spared.len() as u64) < most
            && let Some((tags, messages)) = sieve.next(selector, lease).await?
        {
            if !tags.is_empty() {
                taken += tags.len() as u64;
                take(messages).await?;
                subscription.settle(tags, Settlement::Acknowledge).await?;
            }
        }
        provider.check_reach(&asked).await.map(|()| taken)
    };
    let taken = taking.await;
    drop(subscription.settle(sieve.spared, Settlement::Return));
    subscription.close().await;
    taken
}

struct Sieve<'a> {
    from: &'a dyn Subscription,
    /// Held to the end, since they would come again at once.
    spared: Vec<Tag>,
    renewed: Instant,
}

impl Sieve<'_> {
    /// What the selector passes of the next batch; `None` at the end.
    async fn next(
        &mut self,
        selector: Option<&Selector>,
        lease: Option<std::time::Duration>,
    ) -> Result<Option<(Vec<Tag>, Vec<Message>)>> {
        if lease.is_some_and(|lease| self.renewed.elapsed() > lease / 3) {
            self.renewed = Instant::now();
            self.from.extend(self.spared.clone()).await?;
        }
        let mut batch = self.from.fetch(BATCH).await?;
        if batch.is_empty() {
            return Ok(None);
        }
        let spared = batch.extract_if(.., |received| !selects(selector, &received.message));
        self.spared.extend(spared.map(|received| received.tag));
        Ok(Some(batch.into_iter().map(|received| (received.tag, received.message)).unzip()))
    }
}
