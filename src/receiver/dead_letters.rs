//! Moving a receiver's messages to its dead-letter queue.

use super::{Ticket, shared::Shared};
use crate::{
    error::{Reason, Result},
    message::{Message, dead_letter::Cause, time},
    provider::Settlement,
    telemetry,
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
    let (mut refusal, mut passed_over) = (None, 0);
    while passed_over < doomed.len() {
        let mut bytes = 0;
        let fits = |letter: &&Doomed| {
            bytes += letter.ticket.weight();
            // After a refusal they go one by one, so that the one at fault holds up no other.
            bytes <= BATCH_BYTES && refusal.is_none()
        };
        let count = doomed[passed_over..].iter().take_while(fits).count().max(1);
        let batch = passed_over..passed_over + count;
        match send(shared, &doomed[batch.clone()]).await {
            Ok(()) => {
                let tickets: Vec<_> = doomed.drain(batch).map(|letter| letter.ticket).collect();
                shared.state.lock().counters.dead_lettered += count as u64;
                shared.settle_plainly(&tickets, Settlement::Acknowledge).await?;
            }
            Err(cause) if cause.reason() == Reason::LimitExceeded => {
                passed_over += usize::from(count == 1);
                refusal = Some(cause);
            }
            Err(cause) => return Err(cause),
        }
    }
    refusal.filter(|_| !doomed.is_empty()).map_or(Ok(()), Err)
}

async fn send(shared: &Shared, batch: &[Doomed]) -> Result<()> {
    let options = &shared.options;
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
    let (connection, queue) = (&options.connection, &options.dead_letter_queue);
    let watch = telemetry::dead_letters(connection, queue, &letters);
    watch.over(connection.provider.send(queue, letters)).await
}
