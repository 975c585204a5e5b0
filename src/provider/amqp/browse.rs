//! Reading copies of a queue's messages. A page token counts the messages before the page.

use fe2o3_amqp::types::messaging::{DistributionMode, Source};

use super::{
    mapping::decode,
    peer::{Peer, qualified},
    terminus,
};
use crate::{
    error::{Error, Result},
    provider::{Backlog, Browsed, Credit, Page},
};

pub async fn page(peer: &Peer, backlog: &Backlog, token: &str, credit: Credit) -> Result<Page> {
    let start: usize = match token {
        "" => 0,
        _ => token.parse().map_err(|_| Error::invalid("page_token", "give one from a response"))?,
    };
    let Some(address) = peer.address_of(&backlog.destination)? else { return Ok(Page::default()) };
    let Some(queue) = peer.artemis.queue(&address, backlog.durable.as_deref()).await? else {
        return Ok(Page::default());
    };
    let source = terminus::source(qualified(&queue.address, &queue.name), peer.filter(backlog)?);
    let source = Source { distribution_mode: Some(DistributionMode::Copy), ..source };
    let channel = peer.connection.begin()?;
    let (link, _) = terminus::attach(&channel, source, peer.largest).await?;
    let (mut page, mut position, mut bytes, mut empty_rounds) = (Page::default(), 0, 0, 0);
    // One drain may end early, as it does for a reader.
    while empty_rounds < 2 {
        let before = position;
        if position < start {
            link.drain(start - position, 0).await?;
            position += link.take_spilled()?.len();
        } else {
            // One more than fits tells that there is another page.
            link.drain(credit.count - page.messages.len() + 1, credit.bytes.max(1)).await?;
            for delivery in link.arrived()? {
                if page.messages.len() >= credit.count || bytes >= credit.bytes.max(1) {
                    return Ok(Page { next: Some(position.to_string()), ..page });
                }
                position += 1;
                let Some(payload) = delivery.payload else { continue };
                let message = decode(&payload, peer.dialect).message;
                bytes += message.weight();
                // A copy does not show the broker's count.
                page.messages.push(Browsed { message, delivery_count: 0 });
            }
            if link.has_spilled()? {
                return Ok(Page { next: Some(position.to_string()), ..page });
            }
        }
        empty_rounds = if position == before { empty_rounds + 1 } else { 0 };
    }
    Ok(page)
}
