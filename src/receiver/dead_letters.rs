//! Moving a receiver's messages to its dead-letter queue.

use super::{Ticket, shared::Shared};
use crate::{
    error::Result,
    message::{Message, dead_letter::Cause, time},
    provider::Settlement,
};

/// How much is read back and sent at once.
const BATCH_BYTES: usize = 1 << 20;

/// A message on its way to the dead-letter queue.
pub struct Doomed {
    pub ticket: Ticket,
    /// Read again from the broker if absent.
    pub message: Option<Message>,
    pub cause: Cause,
}

/// Sends the dead letters and then acknowledges their messages. On an error, `doomed` keeps those
/// that are still unsettled. Not cancel-safe.
pub(super) async fn bury(shared: &Shared, doomed: &mut Vec<Doomed>) -> Result<()> {
    let options = &shared.options;
    while !doomed.is_empty() {
        let mut bytes = 0;
        let fits = |letter: &&Doomed| {
            bytes += letter.ticket.weight();
            bytes <= BATCH_BYTES
        };
        let batch = &doomed[..doomed.iter().take_while(fits).count().max(1)];
        let absent = batch.iter().filter(|letter| letter.message.is_none());
        let absent: Vec<_> = absent.map(|letter| letter.ticket).collect();
        let reread = if absent.is_empty() { Vec::new() } else { shared.reread(&absent).await? };
        let mut reread = reread.into_iter();
        let now = time::now_millis();
        let letters = batch.iter().map(|letter| {
            let mut message = letter.message.clone().or_else(|| reread.next())?;
            letter.cause.stamp(&mut message, options.origin.as_ref(), now);
            Some(message)
        });
        let letters = letters.collect::<Option<Vec<_>>>().ok_or_else(super::stale)?;
        let count = letters.len();
        options.connection.provider.send(&options.dead_letter_queue, letters).await?;
        let tickets: Vec<_> = doomed.drain(..count).map(|letter| letter.ticket).collect();
        shared.state.lock().counters.dead_lettered += count as u64;
        shared.settle_plainly(&tickets, Settlement::Acknowledge).await?;
    }
    Ok(())
}
