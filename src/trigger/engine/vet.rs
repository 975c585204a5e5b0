//! An outcome sends only what its worker could send itself.

use super::dispatch::Run;
use crate::{
    access::Caller,
    connection::Connection,
    error::Result,
    message::Destination,
    proto::{Outcome, OutcomeKind, Outgoing},
    trigger::service::Answer,
};

impl Run {
    /// Turns an outcome with a send that is not allowed into a fatal error.
    pub(super) fn vet(&self, answer: Answer) -> Answer {
        let (Answer::Outcome(outcome), Some(job)) = (&answer, self.jobs.first()) else {
            return answer;
        };
        let (caller, own) = (&self.worker.caller, job.feed.connection());
        if outcome.sends.is_empty()
            || !caller.is_limited()
            || outcome.kind() != OutcomeKind::Success
        {
            return answer;
        }
        let parts = self.jobs.iter().flat_map(|job| job.parts());
        let reply_tos: Vec<_> = parts.map(|part| part.message.reply_to.as_str()).collect();
        let checked = outcome.sends.iter().enumerate().try_for_each(|(index, send)| {
            let reply_to = reply_tos.get(send.reply_index as usize).copied().unwrap_or_default();
            check(caller, own, reply_to, send).map_err(|error| error.at(format!("sends[{index}]")))
        });
        let Err(refusal) = checked else { return answer };
        Answer::Outcome(Outcome {
            kind: OutcomeKind::FatalError.into(),
            error: format!("its outcome cannot be sent: {refusal}"),
            ..Outcome::default()
        })
    }
}

fn check(caller: &Caller, own: &Connection, reply_to: &str, send: &Outgoing) -> Result<()> {
    let implied = send.connection.is_empty() && own.check_takes_sends().is_ok();
    let connection = if implied { &own.name } else { &send.connection };
    let replies = send.destination.is_empty();
    // A reply without an address is refused later, in better words.
    if replies && reply_to.is_empty() {
        return Ok(());
    }
    if replies
        && *connection == own.name
        && reply_to.parse().is_ok_and(|to: Destination| to.is_reply())
    {
        return caller.check_reply_tos(connection, &send.message);
    }
    let destination = if replies { reply_to } else { &send.destination };
    caller.check_messages(connection, destination, &send.message)
}
